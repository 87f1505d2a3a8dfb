//! Finds the hosts of a gang with few calls of the solver.
//!
//! Each host's room starts as an upper bound, and the best hosts by those bounds are solved. If all
//! can take their tasks, no other choice is better. If not, bounds are lowered and it chooses again.

use std::collections::{BTreeSet, HashMap};
use std::ptr;

use pinfold_topo_model::{CpuSet, Topology};

use super::demand::Demand;
use super::{Member, alike, distinct};
use crate::plan::ranks::deal;
use crate::{Grant, JobSpec, Ledger, Reason};

/// After so many choices in vain, all hosts of the chosen racks are solved.
const ROUNDS_BY_HOST: usize = 3;
/// And after so many, those of all racks.
const ROUNDS_BY_RACK: usize = 6;

/// What a host has free: its GPUs in the high half, and its millicpus in the low one.
pub(super) type Cost = u128;

/// A host that may have room.
pub(super) struct Candidate {
    pub(super) host: usize,
    pub(super) rack: usize,
    pub(super) room: u32,
    pub(super) cost: Cost,
}

/// A host's place in a gang.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Pick {
    host: usize,
    kind: usize,
    /// How much of its room the job takes.
    room: u32,
}

/// What the hosts have, where that is too little.
pub(super) struct Shortage {
    /// At most, as [`Demand::room`] counts.
    pub(super) room: u64,
    /// A kind of which there is too little.
    kind: usize,
}

pub(super) struct Search<'a> {
    members: &'a [Member],
    /// What stands in for every host's ledger, if anything.
    ledger: Option<&'a Ledger>,
    job: &'a JobSpec,
    demand: &'a Demand,
    racks: Vec<usize>,
    costs: Vec<Cost>,
    /// By kind, then host: the room that it has at most.
    most: Vec<Vec<u32>>,
    /// The same: the room that it is known to have.
    least: Vec<Vec<u32>>,
    grants: HashMap<Pick, Grant>,
}

/// The CPUs that a job could get on each host, worked out once for neighbours of one machine.
fn reaches<'a>(members: &'a [Member], job: &JobSpec) -> impl Iterator<Item = CpuSet> + use<'a> {
    let mut plain = JobSpec::default();
    (plain.within, plain.reserve) = (job.within.clone(), job.reserve.clone());
    plain.cpu_list.clone_from(&job.cpu_list);
    let mut last: Option<(&Topology, CpuSet)> = None;
    members.iter().map(
        move |Member {
                  alike: topology, ..
              }| {
            last.take_if(|(known, _)| !ptr::eq(*known, &**topology));
            let reach = || (&**topology, Ledger::permitted(topology, &plain));
            last.get_or_insert_with(reach).1.clone()
        },
    )
}

impl<'a> Search<'a> {
    pub(super) fn new(
        members: &'a [Member],
        ledger: Option<&'a Ledger>,
        job: &'a JobSpec,
        demand: &'a Demand,
    ) -> Self {
        let ledger_of = |member: &'a Member| ledger.unwrap_or(&member.ledger);
        let bounds = |kind: usize| {
            let job = &demand.kinds[kind].job;
            let bound = |(member, reach): (&'a Member, CpuSet)| {
                let tasks = ledger_of(member).most_tasks(member.for_bounds(job), job, &reach);
                demand.room_of(kind, &member.host, tasks)
            };
            Vec::from_iter(members.iter().zip(reaches(members, job)).map(bound))
        };
        let most = Vec::from_iter((0..demand.kinds.len()).map(bounds));

        // Such a job leaves nothing anywhere, and is best off where it gets the most.
        let takes_all = job.size().is_none()
            && job.millicpus.or(job.gpus).or(job.nics).is_none()
            && job.cpu_list.is_empty();
        let cost = |(host, (member, reach)): (usize, (&'a Member, CpuSet))| {
            if most.iter().all(|most| most[host] == 0) {
                return 0;
            }
            let (ledger, topology) = (ledger_of(member), &member.alike);
            let free = ledger.millicpus_left(topology, &reach);
            let free = if takes_all {
                u64::from(u32::MAX).saturating_sub(free)
            } else {
                free
            };
            (ledger.free_gpus(topology).count() as Cost) << 64 | Cost::from(free)
        };
        let reaches = reaches(members, &JobSpec::default());
        let costs = members.iter().zip(reaches).enumerate().map(cost).collect();

        let mut numbers = HashMap::new();
        let rack = |member: &'a Member| {
            let next = numbers.len();
            *numbers
                .entry(member.host.labels.get("rack"))
                .or_insert(next)
        };
        Self {
            racks: members.iter().map(rack).collect(),
            least: vec![vec![0; members.len()]; most.len()],
            grants: HashMap::new(),
            members,
            ledger,
            job,
            demand,
            costs,
            most,
        }
    }

    /// The hosts in the gang's order, each with its grant unless it has no task.
    pub(super) fn run(&mut self) -> Result<Vec<(usize, Option<Grant>)>, Shortage> {
        let mut rounds = 0;
        loop {
            let picks = self.choose()?;
            // Each failure lowers a bound, so this ends.
            let failures = picks.iter().filter(|&&pick| !self.solve(pick)).count();
            if failures == 0 {
                let with_grant = |pick: &Pick| (pick.host, self.grants.remove(pick));
                return Ok(picks.iter().map(with_grant).collect());
            }
            rounds += 1;
            if rounds >= ROUNDS_BY_HOST {
                let chosen = BTreeSet::from_iter(picks.iter().map(|pick| self.racks[pick.host]));
                for host in 0..self.members.len() {
                    if rounds >= ROUNDS_BY_RACK || chosen.contains(&self.racks[host]) {
                        (0..self.most.len()).for_each(|kind| self.settle(host, kind));
                    }
                }
            }
        }
    }

    /// Why the roomiest host that the job could use more of has no more.
    pub(super) fn reason(&self, Shortage { kind, .. }: Shortage) -> Option<Box<Reason>> {
        let (job, most) = (&self.demand.kinds[kind].job, &self.most[kind]);
        let hosts = self
            .members
            .iter()
            .zip(reaches(self.members, job))
            .enumerate();
        let (host, _) = hosts
            .filter(|(host, (member, _))| {
                most[*host] < self.demand.room_of(kind, &member.host, u32::MAX)
            })
            .min_by_key(|(host, (member, reach))| {
                u32::MAX
                    - self
                        .ledger(*host)
                        .most_tasks(member.for_bounds(job), job, reach)
            })?;
        let room = most[host] + 1;
        Some(Box::new(Reason::OnHost {
            host: self.members[host].host.name.clone(),
            reason: Box::new(self.attempt(Pick { host, kind, room }, true).err()?),
        }))
    }

    fn ledger(&self, host: usize) -> &Ledger {
        self.ledger.unwrap_or(&self.members[host].ledger)
    }

    /// The best hosts by their bounds, in the gang's order: rack by rack, where the job leaves it open.
    fn choose(&self) -> Result<Vec<Pick>, Shortage> {
        let mut chosen = match &self.most[..] {
            [most] => self.choose_alike(most)?,
            _ => self.choose_distinct()?,
        };
        chosen.sort_unstable_by_key(|&(host, _)| (self.racks[host], host));
        if self.demand.hosts.is_empty() {
            let limits = Vec::from_iter(chosen.iter().map(|&(host, kind)| self.most[kind][host]));
            let counts = deal(
                self.demand.room as u32,
                &limits,
                self.job.host_order.dealt_at_once(),
            );
            let pick = |((host, kind), room)| Pick { host, kind, room };
            return Ok(chosen.into_iter().zip(counts).map(pick).collect());
        }
        let mut by_kind = vec![Vec::new(); self.most.len()];
        chosen
            .iter()
            .rev()
            .for_each(|&(host, kind)| by_kind[kind].push(host));
        let pick = |&kind: &usize| {
            let host = by_kind[kind].pop()?;
            Some(Pick {
                host,
                kind,
                room: 1,
            })
        };
        Ok(self.demand.hosts.iter().filter_map(pick).collect())
    }

    fn candidate(&self, host: usize, room: u32) -> Candidate {
        Candidate {
            host,
            rack: self.racks[host],
            room,
            cost: self.costs[host],
        }
    }

    fn choose_alike(&self, most: &[u32]) -> Result<distinct::Matching, Shortage> {
        let roomy = most.iter().enumerate().filter(|&(_, &room)| room > 0);
        let candidates = roomy.map(|(host, &room)| self.candidate(host, room));
        let hosts =
            alike::choose(candidates.collect(), self.demand.room).ok_or_else(|| Shortage {
                room: most.iter().copied().map(u64::from).sum(),
                kind: 0,
            })?;
        Ok(hosts.into_iter().map(|host| (host, 0)).collect())
    }

    fn choose_distinct(&self) -> Result<distinct::Matching, Shortage> {
        let with_kinds = |host: usize| {
            let kinds =
                Vec::from_iter((0..self.most.len()).filter(|&kind| self.most[kind][host] > 0));
            (!kinds.is_empty()).then(|| (self.candidate(host, 1), kinds))
        };
        let mut wanted = vec![0; self.most.len()];
        self.demand.hosts.iter().for_each(|&kind| wanted[kind] += 1);
        let candidates = (0..self.members.len()).filter_map(with_kinds).collect();
        distinct::choose(candidates, &wanted).map_err(|largest| {
            largest.iter().for_each(|&(_, kind)| wanted[kind] -= 1);
            Shortage {
                room: largest.len() as u64,
                kind: wanted.iter().position(|&left| left > 0).unwrap_or(0),
            }
        })
    }

    /// `None` for a host without tasks.
    fn attempt(&self, pick: Pick, any_fit: bool) -> Result<Option<Grant>, Reason> {
        let Member { host, topology, .. } = &self.members[pick.host];
        let job = self.demand.job_of(pick.kind, host, pick.room);
        let attempt = || self.ledger(pick.host).try_job(topology, &job, any_fit);
        (job.tasks != Some(0)).then(attempt).transpose()
    }

    /// Whether a host can take its tasks. If not, its room is worked out.
    fn solve(&mut self, pick: Pick) -> bool {
        let Pick { host, kind, room } = pick;
        if self.grants.contains_key(&pick) {
            return true;
        }
        // Where ledgers are stood in for, only the answer is of use.
        match self.attempt(pick, self.ledger.is_some()) {
            Ok(grant) => {
                self.grants.extend(grant.map(|grant| (pick, grant)));
                self.least[kind][host] = room.max(self.least[kind][host]);
                true
            }
            Err(_) => {
                self.most[kind][host] = room - 1;
                self.settle(host, kind);
                false
            }
        }
    }

    /// Makes a host's bound exact. It is most often exact already, so that is tried first.
    fn settle(&mut self, host: usize, kind: usize) {
        let (mut least, mut most) = (self.least[kind][host], self.most[kind][host]);
        let mut room = most;
        while least < most {
            match self.attempt(Pick { host, kind, room }, true) {
                Ok(_) => least = room,
                Err(_) => most = room - 1,
            }
            room = (least + most).div_ceil(2);
        }
        (self.least[kind][host], self.most[kind][host]) = (most, most);
    }
}
