//! The result of one scan, and the [`Ledger`] that a job is planned on, which is built from it.
//!
//! Jobs nest. A job that is started inside an exclusive job divides that job's grant. Its *parent*
//! is the nearest such job, and its *siblings* are the jobs with the same parent.
//! The jobs without a parent are all siblings.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::take;

use pinfold_placement::{Ledger, Plan};
use pinfold_topo_model::{CpuSet, Topology};

use super::directory::Directory;
use super::record::{Id, MAX_NESTING, Record, Resources, memory_grant};
use super::{Damage, Entry, ROOT};

/// The entry of a live job.
#[derive(Clone, Debug)]
pub(super) struct LiveEntry {
    /// The owner of its file.
    pub(super) user: u32,
    pub(super) record: Record,
    /// Whether the entry has a recent heartbeat.
    pub(super) responsive: bool,
    /// The bytes that this entry counts towards the limit on one user's entries.
    pub(super) counted_bytes: usize,
    /// Only for a job of a version 1 file, which has no entry to read it from.
    pub(super) plan: Option<Plan>,
}

pub(super) struct Snapshot {
    /// The user who scanned.
    pub(super) user: u32,
    /// Oldest first.
    pub(super) entries: Vec<LiveEntry>,
    pub(super) damaged: Vec<Damage>,
}

/// Whether a job of user `inner` may divide one of user `outer`. Root may be on either side, since
/// root's jobs start tasks as other users, and users start jobs through `sudo`.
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

    pub(super) fn get(&self, id: &Id) -> Option<&LiveEntry> {
        self.entries.iter().find(|live| live.record.id == *id)
    }

    /// The jobs that have claimed or been granted resources.
    pub(super) fn jobs(&self) -> impl Iterator<Item = (&LiveEntry, &Resources)> {
        self.entries
            .iter()
            .filter_map(|live| Some((live, live.record.resources()?)))
    }

    /// The jobs with this name. Names are per user, so the caller's own job hides those of others.
    pub(super) fn named(&self, name: &str) -> Vec<&LiveEntry> {
        let jobs = self.jobs().map(|(live, _)| live);
        let named = jobs.filter(|live| live.record.name == name);
        let (own, others): (Vec<_>, _) = named.partition(|live| live.user == self.user);
        if own.is_empty() { others } else { own }
    }

    /// The `inside` list for a job that is started in the job `name`: that job and its live
    /// ancestors, innermost first.
    pub(super) fn ancestry(&self, name: &str) -> Vec<Id> {
        let outer = self
            .named(name)
            .into_iter()
            .find(|outer| may_nest(self.user, outer.user));
        let ancestry =
            outer.map(|LiveEntry { record, .. }| [&record.id].into_iter().chain(&record.inside));
        let live = ancestry
            .into_iter()
            .flatten()
            .filter(|id| self.get(id).is_some());
        live.take(MAX_NESTING).cloned().collect()
    }

    /// The live exclusive jobs among `inside`, for a job of `user`. The first is its parent.
    fn ancestors<'a>(
        &'a self,
        user: u32,
        inside: &'a [Id],
    ) -> impl Iterator<Item = (&'a LiveEntry, &'a Resources)> {
        let ancestors = inside.iter().filter_map(|id| self.get(id));
        let ancestors = ancestors.filter(move |outer| may_nest(user, outer.user));
        ancestors.filter_map(|outer| Some((outer, outer.record.exclusive()?)))
    }

    pub(super) fn parent<'a>(&'a self, user: u32, record: &'a Record) -> Option<&'a Id> {
        Some(&self.ancestors(user, &record.inside).next()?.0.record.id)
    }

    /// The nearest ancestor that holds memory. The job's memory counts against that ancestor's or,
    /// without one, against the machine's.
    fn memory_parent<'a>(
        &'a self,
        user: u32,
        record: &'a Record,
    ) -> Option<(&'a Id, &'a Resources)> {
        let mut ancestors = self.ancestors(user, &record.inside);
        let (ancestor, held) = ancestors.find(|(_, held)| !held.memory.is_empty())?;
        Some((&ancestor.record.id, held))
    }

    /// The other jobs with the same parent as `own`, which compete with it for CPUs and devices.
    pub(super) fn siblings<'a>(&'a self, own: &'a Record) -> impl Iterator<Item = &'a LiveEntry> {
        let parent = self.parent(self.user, own);
        self.entries.iter().filter(move |other| {
            other.record.id != own.id && self.parent(other.user, &other.record) == parent
        })
    }

    /// The siblings of `own` that are not waiting, as public entries.
    pub(super) fn holders(&self, own: &Record) -> Vec<Entry> {
        let siblings = self.siblings(own);
        siblings
            .filter_map(|sibling| self.entry(sibling, None))
            .collect()
    }

    /// A ledger without jobs, limited to the parent's grant if `own` has a parent.
    pub(super) fn empty_ledger(&self, topology: &Topology, own: &Record) -> Ledger {
        let Some((_, outer)) = self.ancestors(self.user, &own.inside).next() else {
            return Ledger::default();
        };
        let memory = self
            .memory_parent(self.user, own)
            .map(|(_, resources)| resources.memory.clone());
        let outer_grant = Resources {
            memory: memory.unwrap_or_default(),
            ..outer.clone()
        };
        Ledger::default().confined_to(topology, &outer_grant.into_grant())
    }

    /// The ledger that `own` is planned on: [`empty_ledger`](Self::empty_ledger) plus the other
    /// jobs.
    pub(super) fn ledger(&self, topology: &Topology, own: &Record) -> Ledger {
        let mut ledger = self.empty_ledger(topology, own);
        let parent = self.parent(self.user, own);
        let memory_parent = self.memory_parent(self.user, own);
        for (other, resources) in self.jobs() {
            let (user, record) = (other.user, &other.record);
            if record.id == own.id || resources.pool.is_none() && own.inside.contains(&record.id) {
                continue;
            }
            let is_sibling = self.parent(user, record) == parent;
            let mut resources = resources.clone();
            let pool = resources.pool.take();
            if !is_sibling {
                resources.devices.clear();
            }
            if self.memory_parent(user, record) != memory_parent {
                resources.memory.clear();
            } else if user != self.user || pool.is_some() && !is_sibling {
                // A grant without CPUs counts against its NUMA nodes, but not against our cgroup's
                // memory limit. So enter this job's memory as such a grant.
                ledger.count_as_held(&memory_grant(take(&mut resources.memory)));
            }
            match pool {
                None => ledger.count_as_held(&resources.into_grant()),
                Some(mut pool) if is_sibling => {
                    pool.movable &= user != ROOT || self.user == ROOT;
                    let _ = ledger.rejoin(&record.id.0, pool.with(resources.into_grant()));
                }
                Some(_) => {}
            }
        }
        ledger
    }

    /// A snapshot of only the jobs that `own` is inside. They never end before it does.
    pub(super) fn only_ancestors(&self, own: &Record) -> Self {
        let ancestors = own.inside.iter().filter_map(|id| self.get(id));
        Self {
            entries: ancestors.cloned().collect(),
            ..Self::new(self.user)
        }
    }

    /// The machine as a process `inside` these jobs would see it if all other jobs had ended. It
    /// gets back the CPUs that partitions hide, and those that an outer shared job has given up.
    pub(super) fn idle_machine<'t>(
        &self,
        topology: &'t Topology,
        inside: &[Id],
    ) -> Cow<'t, Topology> {
        let partitions = self.jobs().filter(|(_, resources)| resources.partition);
        let partitioned: CpuSet = partitions.map(|(_, resources)| &resources.cpus).collect();
        let hidden = &partitioned - topology.allowed_cpus();
        let vacated = inside.first().and_then(|outer| self.vacated_by(outer));
        let regained = &hidden | &vacated.unwrap_or_default();
        if regained.is_empty() {
            return Cow::Borrowed(topology);
        }
        let mut machine = topology.description();
        machine.allowed_cpus = Some(topology.allowed_cpus() | &hidden);
        machine.inherited_cpus = Some(topology.inherited_cpus() | &regained);
        Topology::new(machine).map_or(Cow::Borrowed(topology), Cow::Owned)
    }

    /// The CPUs that a shared job has given up to other jobs, or is about to.
    fn vacated_by(&self, id: &Id) -> Option<CpuSet> {
        let job = &self.get(id)?.record;
        let resources = job.resources()?;
        let pool = resources.pool.as_ref().filter(|pool| pool.movable)?;
        let held = self
            .siblings(job)
            .filter_map(|sibling| sibling.record.exclusive());
        let held: CpuSet = held.map(|held| &held.cpus).collect();
        Some(&pool.scope - &(&resources.cpus - &held))
    }

    /// A hash that changes when a job comes or goes, or a waiter is stopped or continued.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for LiveEntry {
            record, responsive, ..
        } in &self.entries
        {
            (&record.id, record.wants().map(|_| responsive)).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Wakes the waiters and the shared jobs.
    pub(super) fn wake_sleepers(&self, directory: &Directory) {
        self.wake_waiters(directory);
        self.wake_shared(directory);
    }

    pub(super) fn wake_shared(&self, directory: &Directory) {
        let shared = self.jobs().filter(|(live, _)| live.record.needs_wakeups());
        shared.for_each(|(live, _)| directory.wake(live));
    }

    /// The public entry for a job, with `plan` if that is known; `None` for a waiter.
    pub(super) fn entry(&self, live: &LiveEntry, plan: Option<Plan>) -> Option<Entry> {
        let LiveEntry { user, record, .. } = live;
        let resources = record.resources()?;
        let mut grant = resources.clone().into_grant();
        grant.plan = plan.or_else(|| live.plan.clone()).unwrap_or(grant.plan);
        let outer = self.ancestors(*user, &record.inside).next();
        Some(Entry {
            name: record.name.clone(),
            program: record.program.clone(),
            user: *user,
            inside: outer.map(|(outer, _)| outer.record.name.clone()),
            holder: record.holder.clone(),
            movable: resources.pool.as_ref().map(|pool| pool.movable),
            grant,
        })
    }
}
