//! Finds the hosts of a gang with few calls of the solver, by lazy evaluation.
//!
//! Each host's room starts as a cheap upper bound. The best hosts by those bounds are chosen and
//! solved. If they all take their tasks, no other choice can be better. Otherwise the bounds of the
//! hosts that failed are made exact, and the choice is made again.

use std::collections::{BTreeSet, HashMap};
use std::ptr;

use pinfold_topo_model::{CpuSet, Topology};

use super::demand::Demand;
use super::{Member, mixed, uniform};
use crate::plan::ranks::divide_ranks;
use crate::{Grant, JobSpec, Ledger, Reason};

/// After this many failed choices, the bounds of all hosts in the chosen racks are made exact.
const ROUNDS_BY_HOST: usize = 3;
/// After this many, the bounds of all hosts are.
const ROUNDS_BY_RACK: usize = 6;

/// What a host has free: GPUs in the high 64 bits and millicpus in the low ones. Less is better
/// (best fit).
pub(super) type Cost = u128;

/// A host that may have room.
pub(super) struct Candidate {
    pub(super) host: usize,
    pub(super) rack: usize,
    pub(super) room: u32,
    pub(super) cost: Cost,
}

/// A host that was chosen for the gang.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Pick {
    host: usize,
    kind: usize,
    /// How much of its room the job takes.
    room: u32,
}

/// The result of a search that found too little room.
pub(super) struct Shortage {
    /// An upper bound on the hosts' room, in the unit of [`Demand::room`].
    pub(super) room: u64,
    /// A kind of which there is too little.
    kind: usize,
}

pub(super) struct Search<'a> {
    members: &'a [Member],
    /// If set, this replaces every host's ledger. It serves to ask whether the job would fit on
    /// idle hosts.
    ledger: Option<&'a Ledger>,
    job: &'a JobSpec,
    demand: &'a Demand,
    racks: Vec<usize>,
    costs: Vec<Cost>,
    /// By kind, then host: an upper bound on the room.
    upper: Vec<Vec<u32>>,
    /// By kind, then host: the room that the solver has confirmed.
    lower: Vec<Vec<u32>>,
    grants: HashMap<Pick, Grant>,
}

/// The CPUs that a job may use on each host. Consecutive hosts with the same machine reuse the
/// result.
fn permitted_cpus<'a>(
    members: &'a [Member],
    job: &JobSpec,
) -> impl Iterator<Item = CpuSet> + use<'a> {
    let mut plain = JobSpec::default();
    (plain.within, plain.reserve) = (job.within.clone(), job.reserve.clone());
    plain.cpu_list.clone_from(&job.cpu_list);
    let mut last: Option<(&Topology, CpuSet)> = None;
    members.iter().map(move |member| {
        let topology = &*member.interned;
        last.take_if(|(known, _)| !ptr::eq(*known, topology));
        let compute = || (topology, Ledger::permitted(topology, &plain));
        last.get_or_insert_with(compute).1.clone()
    })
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
            let bound = |(member, permitted): (&'a Member, CpuSet)| {
                let tasks = ledger_of(member).max_tasks(member.for_bounds(job), job, &permitted);
                demand.room_of(kind, &member.host, tasks)
            };
            Vec::from_iter(members.iter().zip(permitted_cpus(members, job)).map(bound))
        };
        let upper = Vec::from_iter((0..demand.kinds.len()).map(bounds));

        // A job that takes all free CPUs prefers the hosts that have the most.
        let takes_all = job.size().is_none()
            && job.millicpus.or(job.gpus).or(job.nics).is_none()
            && job.cpu_list.is_empty();
        let cost = |(host, (member, permitted)): (usize, (&'a Member, CpuSet))| {
            if upper.iter().all(|upper| upper[host] == 0) {
                return 0;
            }
            let (ledger, topology) = (ledger_of(member), &member.interned);
            let free = ledger.millicpus_left(topology, &permitted);
            let free = if takes_all {
                u64::from(u32::MAX).saturating_sub(free)
            } else {
                free
            };
            (ledger.free_gpus(topology).count() as Cost) << 64 | Cost::from(free)
        };
        let permitted = permitted_cpus(members, &JobSpec::default());
        let costs = members
            .iter()
            .zip(permitted)
            .enumerate()
            .map(cost)
            .collect();

        let mut numbers = HashMap::new();
        let rack = |member: &'a Member| {
            let next = numbers.len();
            *numbers
                .entry(member.host.labels.get("rack"))
                .or_insert(next)
        };
        Self {
            racks: members.iter().map(rack).collect(),
            lower: vec![vec![0; members.len()]; upper.len()],
            grants: HashMap::new(),
            members,
            ledger,
            job,
            demand,
            costs,
            upper,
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
                        (0..self.upper.len()).for_each(|kind| self.make_exact(host, kind));
                    }
                }
            }
        }
    }

    /// For a refusal: why the host with the most room cannot take more. Hosts that have reached
    /// their slots or the job's own limit per host are skipped.
    pub(super) fn reason(&self, Shortage { kind, .. }: Shortage) -> Option<Box<Reason>> {
        let (job, upper) = (&self.demand.kinds[kind].job, &self.upper[kind]);
        let hosts = self.members.iter().zip(permitted_cpus(self.members, job));
        let limited = hosts.enumerate().filter(|(host, (member, _))| {
            upper[*host] < self.demand.room_of(kind, &member.host, u32::MAX)
        });
        let (host, _) = limited.min_by_key(|(host, (member, permitted))| {
            let ledger = self.ledger(*host);
            u32::MAX - ledger.max_tasks(member.for_bounds(job), job, permitted)
        })?;
        let room = upper[host] + 1;
        Some(Box::new(Reason::OnHost {
            host: self.members[host].host.name.clone(),
            reason: Box::new(self.attempt(Pick { host, kind, room }, true).err()?),
        }))
    }

    fn ledger(&self, host: usize) -> &Ledger {
        self.ledger.unwrap_or(&self.members[host].ledger)
    }

    /// The best hosts by their upper bounds. They are sorted by rack, unless the job's kinds fix
    /// their order.
    fn choose(&self) -> Result<Vec<Pick>, Shortage> {
        let mut chosen = match &self.upper[..] {
            [upper] => self.choose_uniform(upper)?,
            _ => self.choose_mixed()?,
        };
        chosen.sort_unstable_by_key(|&(host, _)| (self.racks[host], host));
        if self.demand.hosts.is_empty() {
            let limits = Vec::from_iter(chosen.iter().map(|&(host, kind)| self.upper[kind][host]));
            let counts = divide_ranks(
                self.demand.room as u32,
                &limits,
                self.job.host_order.ranks_per_turn(),
            );
            let pick = |((host, kind), room)| Pick { host, kind, room };
            return Ok(chosen.into_iter().zip(counts).map(pick).collect());
        }
        let mut by_kind = vec![Vec::new(); self.upper.len()];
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

    fn choose_uniform(&self, upper: &[u32]) -> Result<mixed::Matching, Shortage> {
        let with_room = upper.iter().enumerate().filter(|&(_, &room)| room > 0);
        let candidates = with_room.map(|(host, &room)| self.candidate(host, room));
        let hosts =
            uniform::choose(candidates.collect(), self.demand.room).ok_or_else(|| Shortage {
                room: upper.iter().copied().map(u64::from).sum(),
                kind: 0,
            })?;
        Ok(hosts.into_iter().map(|host| (host, 0)).collect())
    }

    fn choose_mixed(&self) -> Result<mixed::Matching, Shortage> {
        let with_kinds = |host: usize| {
            let kinds =
                Vec::from_iter((0..self.upper.len()).filter(|&kind| self.upper[kind][host] > 0));
            (!kinds.is_empty()).then(|| (self.candidate(host, 1), kinds))
        };
        let mut wanted = vec![0; self.upper.len()];
        self.demand.hosts.iter().for_each(|&kind| wanted[kind] += 1);
        let candidates = (0..self.members.len()).filter_map(with_kinds).collect();
        mixed::choose(candidates, &wanted).map_err(|largest| {
            largest.iter().for_each(|&(_, kind)| wanted[kind] -= 1);
            Shortage {
                room: largest.len() as u64,
                kind: wanted.iter().position(|&left| left > 0).unwrap_or(0),
            }
        })
    }

    /// Runs the solver on one host. `None` if the host gets no task.
    fn attempt(&self, pick: Pick, any_fit: bool) -> Result<Option<Grant>, Reason> {
        let Member { host, topology, .. } = &self.members[pick.host];
        let job = self.demand.job_of(pick.kind, host, pick.room);
        let attempt = || self.ledger(pick.host).try_job(topology, &job, any_fit);
        (job.tasks != Some(0)).then(attempt).transpose()
    }

    /// Whether a host can take its tasks. If not, its bound is made exact.
    fn solve(&mut self, pick: Pick) -> bool {
        let Pick { host, kind, room } = pick;
        if self.grants.contains_key(&pick) {
            return true;
        }
        // With a replaced ledger the grant is not used, so any placement will do.
        match self.attempt(pick, self.ledger.is_some()) {
            Ok(grant) => {
                self.grants.extend(grant.map(|grant| (pick, grant)));
                self.lower[kind][host] = room.max(self.lower[kind][host]);
                true
            }
            Err(_) => {
                self.upper[kind][host] = room - 1;
                self.make_exact(host, kind);
                false
            }
        }
    }

    /// Makes a host's bound exact by bisection. The upper bound is usually right, so it is tried
    /// first.
    fn make_exact(&mut self, host: usize, kind: usize) {
        let (mut lower, mut upper) = (self.lower[kind][host], self.upper[kind][host]);
        let mut room = upper;
        while lower < upper {
            match self.attempt(Pick { host, kind, room }, true) {
                Ok(_) => lower = room,
                Err(_) => upper = room - 1,
            }
            room = (lower + upper).div_ceil(2);
        }
        (self.lower[kind][host], self.upper[kind][host]) = (upper, upper);
    }
}
