//! The entries of a ledger at one look, and the [`Ledger`] that they make for one job.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;

use pinfold_placement::{Ledger, Plan};
use pinfold_topo_model::{CpuSet, Topology};

use super::directory::Directory;
use super::record::{DEEPEST_NESTING, Id, Record, Stake};
use super::{Damage, Entry, ROOT};

/// A live entry.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    /// The owner of its file.
    pub(super) user: u32,
    pub(super) record: Record,
    /// Whether it has been written or touched lately.
    pub(super) awake: bool,
    /// What it counts for in its user's quota.
    pub(super) cost: usize,
    /// Only for a job of a version 1 file, which has no entry to read it from.
    pub(super) plan: Option<Plan>,
}

pub(super) struct Snapshot {
    /// Who looked.
    pub(super) user: u32,
    /// Oldest first.
    pub(super) entries: Vec<Seen>,
    pub(super) damaged: Vec<Damage>,
}

/// Root's jobs start tasks as other users, and users start jobs through `sudo`.
fn may_nest(inner: u32, outer: u32) -> bool {
    inner == outer || inner == ROOT || outer == ROOT
}

impl Snapshot {
    pub(super) fn new(user: u32) -> Self {
        Self {
            user,
            entries: Vec::new(),
            damaged: Vec::new(),
        }
    }

    pub(super) fn get(&self, id: &Id) -> Option<&Seen> {
        self.entries.iter().find(|seen| seen.record.id == *id)
    }

    /// The entries that do not wait.
    pub(super) fn jobs(&self) -> impl Iterator<Item = (&Seen, &Stake)> {
        self.entries
            .iter()
            .filter_map(|seen| Some((seen, seen.record.stake()?)))
    }

    /// The jobs of a name. Each user has names of their own, so it is ours if we have one.
    pub(super) fn named(&self, name: &str) -> Vec<&Seen> {
        let jobs = self.jobs().map(|(seen, _)| seen);
        let named = jobs.filter(|seen| seen.record.name == name);
        let (own, others): (Vec<_>, _) = named.partition(|seen| seen.user == self.user);
        if own.is_empty() { others } else { own }
    }

    /// What a job that is started in the job `name` is inside, innermost first.
    pub(super) fn lineage(&self, name: &str) -> Vec<Id> {
        let outer = self
            .named(name)
            .into_iter()
            .find(|outer| may_nest(self.user, outer.user));
        let lineage =
            outer.map(|Seen { record, .. }| [&record.id].into_iter().chain(&record.inside));
        let live = lineage
            .into_iter()
            .flatten()
            .filter(|id| self.get(id).is_some());
        live.take(DEEPEST_NESTING).cloned().collect()
    }

    /// The live jobs that hold CPUs, of those that a user's job was started in. It divides the
    /// grant of the first.
    fn outers<'a>(
        &'a self,
        user: u32,
        inside: &'a [Id],
    ) -> impl Iterator<Item = (&'a Seen, &'a Stake)> {
        let outers = inside.iter().filter_map(|id| self.get(id));
        let outers = outers.filter(move |outer| may_nest(user, outer.user));
        outers.filter_map(|outer| Some((outer, outer.record.held()?)))
    }

    pub(super) fn parent<'a>(&'a self, user: u32, record: &'a Record) -> Option<&'a Id> {
        Some(&self.outers(user, &record.inside).next()?.0.record.id)
    }

    /// The job whose memory a job's own is a part of. Without one it is a part of the machine's.
    fn payer<'a>(&'a self, user: u32, record: &'a Record) -> Option<(&'a Id, &'a Stake)> {
        let mut outers = self.outers(user, &record.inside);
        let (payer, stake) = outers.find(|(_, stake)| !stake.memory.is_empty())?;
        Some((&payer.record.id, stake))
    }

    /// The jobs that divide the same grant as `own`, or the machine if it does.
    pub(super) fn rivals<'a>(&'a self, own: &'a Record) -> impl Iterator<Item = &'a Seen> {
        let parent = self.parent(self.user, own);
        self.entries.iter().filter(move |other| {
            other.record.id != own.id && self.parent(other.user, &other.record) == parent
        })
    }

    /// The same as callers see them, without those that wait.
    pub(super) fn holders(&self, own: &Record) -> Vec<Entry> {
        let rivals = self.rivals(own);
        rivals.filter_map(|rival| self.entry(rival, None)).collect()
    }

    /// All that `own` could ever get: the machine, or the grant that it divides.
    pub(super) fn empty_ledger(&self, topology: &Topology, own: &Record) -> Ledger {
        let Some((_, outer)) = self.outers(self.user, &own.inside).next() else {
            return Ledger::default();
        };
        let memory = self
            .payer(self.user, own)
            .map(|(_, stake)| stake.memory.clone());
        let fence = Stake {
            memory: memory.unwrap_or_default(),
            ..outer.clone()
        };
        Ledger::default().inside(topology, &fence.into_grant())
    }

    /// The same, with the other jobs in it.
    pub(super) fn ledger(&self, topology: &Topology, own: &Record) -> Ledger {
        let mut ledger = self.empty_ledger(topology, own);
        let (parent, payer) = (self.parent(self.user, own), self.payer(self.user, own));
        for (
            &Seen {
                user, ref record, ..
            },
            stake,
        ) in self.jobs()
        {
            if record.id == own.id || stake.pool.is_none() && own.inside.contains(&record.id) {
                continue;
            }
            let (mut stake, is_rival) = (stake.clone(), self.parent(user, record) == parent);
            let pool = stake.pool.take();
            if !is_rival {
                stake.devices.clear();
            }
            if self.payer(user, record) != payer {
                stake.memory.clear();
            } else if user != self.user || pool.is_some() && !is_rival {
                // Without CPUs, it counts against its nodes and not against our cgroup's limit.
                let memory = take(&mut stake.memory);
                ledger.count(
                    &Stake {
                        memory,
                        ..Stake::default()
                    }
                    .into_grant(),
                );
            }
            match pool {
                None => ledger.count(&stake.into_grant()),
                Some(mut pool) if is_rival => {
                    pool.movable &= user != ROOT || self.user == ROOT;
                    let _ = ledger.rejoin(&record.id.0, pool.with(stake.into_grant()));
                }
                Some(_) => {}
            }
        }
        ledger
    }

    /// Only the jobs that `own` is inside. They last as long as it does.
    pub(super) fn around(&self, own: &Record) -> Self {
        let outers = own.inside.iter().filter_map(|id| self.get(id));
        Self {
            entries: outers.cloned().collect(),
            ..Self::new(self.user)
        }
    }

    /// The machine as a process `inside` these jobs would find it, had the others ended. Their
    /// partitions hide CPUs, and a shared job that has made way for them has fewer to pass on.
    pub(super) fn undisturbed<'t>(
        &self,
        topology: &'t Topology,
        inside: &[Id],
    ) -> Cow<'t, Topology> {
        let partitions = self.jobs().filter(|(_, stake)| stake.partition);
        let partitioned: CpuSet = partitions.map(|(_, stake)| &stake.cpus).collect();
        let hidden = &partitioned - topology.allowed_cpus();
        let yielded = inside.first().and_then(|outer| self.yielded_by(outer));
        let regained = &hidden | &yielded.unwrap_or_default();
        if regained.is_empty() {
            return Cow::Borrowed(topology);
        }
        let mut machine = topology.description();
        machine.allowed_cpus = Some(topology.allowed_cpus() | &hidden);
        machine.inherited_cpus = Some(topology.inherited_cpus() | &regained);
        Topology::new(machine).map_or(Cow::Borrowed(topology), Cow::Owned)
    }

    /// The CPUs that a shared job has left, or is leaving, to others.
    fn yielded_by(&self, id: &Id) -> Option<CpuSet> {
        let job = &self.get(id)?.record;
        let stake = job.stake()?;
        let pool = stake.pool.as_ref().filter(|pool| pool.movable)?;
        let held = self.rivals(job).filter_map(|rival| rival.record.held());
        let held: CpuSet = held.map(|held| &held.cpus).collect();
        Some(&pool.scope - &(&stake.cpus - &held))
    }

    /// Changes when a job comes or goes, or a waiter stops or wakes.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for Seen { record, awake, .. } in &self.entries {
            (&record.id, record.wants().map(|_| awake)).hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(super) fn ring_shared(&self, directory: &Directory) {
        let shared = self.jobs().filter(|(seen, _)| seen.record.listens());
        shared.for_each(|(seen, _)| directory.ring(seen));
    }

    /// A job as callers see it, with `plan` if that is known.
    pub(super) fn entry(&self, seen: &Seen, plan: Option<Plan>) -> Option<Entry> {
        let Seen { user, record, .. } = seen;
        let stake = record.stake()?;
        let mut grant = stake.clone().into_grant();
        grant.plan = plan.or_else(|| seen.plan.clone()).unwrap_or(grant.plan);
        let outer = self.outers(*user, &record.inside).next();
        Some(Entry {
            name: record.name.clone(),
            program: record.program.clone(),
            user: *user,
            inside: outer.map(|(outer, _)| outer.record.name.clone()),
            holder: record.holder.clone(),
            movable: stake.pool.as_ref().map(|pool| pool.movable),
            grant,
        })
    }
}
