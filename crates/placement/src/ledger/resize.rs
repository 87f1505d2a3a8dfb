//! Plans a job of a ledger again: a resize if the job has changed, and a repair if the machine has.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeId, NodeSet, Topology};

use super::{Entry, Grant, Ledger, LedgerError, with_suggestions};
use crate::{Charge, DeviceClass, DeviceId, JobError, JobSpec, Layout, Refusal, Task};

/// A grant that refers to things the machine no longer has, and its replacement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repair {
    /// The job's name.
    pub name: String,
    /// Its CPUs that are offline or no longer allowed.
    pub lost_cpus: CpuSet,
    /// Its nodes that are gone, no longer allowed, or now too small for what is held on them.
    pub lost_nodes: NodeSet,
    /// Its devices that are gone, or are now partitioned differently.
    pub lost_devices: Vec<DeviceId>,
    /// How many of its `millicpus` no longer fit in the pool, after those of other jobs.
    pub lost_millicpus: u64,
    /// What [`Ledger::resize`] grants for the same job, once the repairs before this one are made.
    #[serde(with = "pinfold_topo_model::wire::result")]
    pub offer: Result<Grant, Refusal>,
}

/// The parts of a job's old grant that the solver must respect in a resize.
#[derive(Default)]
pub(super) struct Previous {
    /// The old tasks, with only the charges whose pages will not move.
    pub(super) tasks: Vec<Task>,
    pub(super) arenas: Vec<Charge>,
}

/// What a grant can no longer have, as in [`Repair`].
#[derive(Default, PartialEq)]
struct Losses {
    cpus: CpuSet,
    nodes: NodeSet,
    devices: Vec<DeviceId>,
    millicpus: u64,
}

impl Ledger {
    /// Plans a running job again. Each task keeps its devices, and its memory stays charged to the
    /// nodes that have its pages. Among the cheapest placements it takes one that changes the
    /// fewest CPUs. Passing the same job changes nothing, unless a change of the machine has broken
    /// its grant. A job can gain, change or lose its `millicpus`. A job without a size that came by
    /// [`join`](Self::join) cannot be resized.
    ///
    /// # Errors
    /// If there is no such job, or the new one does not fit. The old grant then stays.
    pub fn resize(
        &mut self,
        topology: &Topology,
        name: &str,
        job: &JobSpec,
    ) -> Result<&Grant, LedgerError> {
        self.replace(topology, name, |others, old| {
            others.resized(topology, old, job)
        })
    }

    /// As [`resize`](Self::resize), but the job's memory may go to any nodes. The caller must then
    /// move its pages there.
    ///
    /// # Errors
    /// As for [`resize`](Self::resize).
    pub fn migrate(
        &mut self,
        topology: &Topology,
        name: &str,
        job: &JobSpec,
    ) -> Result<&Grant, LedgerError> {
        self.replace(topology, name, |others, old| {
            others.replan(topology, old.grant(), job, |_| false)
        })
    }

    /// The grants that a change of the machine has broken, each with an offer that keeps what is
    /// left of it. To accept them, [`resize`](Self::resize) each job to its own `plan.job`, in
    /// order.
    ///
    /// Fractional jobs come last. Release each one whose offer is a refusal: the later offers
    /// assume that it is gone.
    pub fn repairs(&self, topology: &Topology) -> Vec<Repair> {
        let mut repaired = self.clone();
        let repair = |name: &String| {
            let old = repaired.take(name)?;
            let losses = repaired.losses(topology, &old);
            if losses == Losses::default() {
                repaired.insert(name, old);
                return None;
            }
            let offer = repaired.resized(topology, &old, &old.grant().plan.job);
            match (&offer, old) {
                (Ok(new), old) => _ = repaired.insert(name, old.with_grant(topology, new.clone())),
                (Err(_), old @ Entry::Exclusive(_)) => _ = repaired.insert(name, old),
                (Err(_), Entry::Shared(_)) => {}
            }
            Some(Repair {
                name: name.clone(),
                lost_cpus: losses.cpus,
                lost_nodes: losses.nodes,
                lost_devices: losses.devices,
                lost_millicpus: losses.millicpus,
                offer,
            })
        };
        let fractional = self.shared.keys().filter(|name| self.has_size(name));
        self.grants
            .keys()
            .chain(fractional)
            .filter_map(repair)
            .collect()
    }

    fn has_size(&self, name: &str) -> bool {
        self.grants.contains_key(name) || self.grant(name).is_some_and(Grant::is_fractional)
    }

    /// Replaces a job's grant. `plan` gets the ledger without the job, and the job's old entry.
    fn replace(
        &mut self,
        topology: &Topology,
        name: &str,
        plan: impl FnOnce(&Self, &Entry) -> Result<Grant, Refusal>,
    ) -> Result<&Grant, LedgerError> {
        if self.grant(name).is_some() && !self.has_size(name) {
            return Err(LedgerError::HasNoSize(name.to_owned()));
        }
        let old = self
            .take(name)
            .ok_or_else(|| LedgerError::NoSuchJob(name.to_owned()))?;
        match plan(self, &old) {
            Ok(new) => Ok(self.insert(name, old.with_grant(topology, new))),
            Err(refusal) => {
                self.insert(name, old);
                Err(refusal.into())
            }
        }
    }

    fn resized(&self, topology: &Topology, old: &Entry, job: &JobSpec) -> Result<Grant, Refusal> {
        let (losses, old) = (self.losses(topology, old), old.grant());
        let mut counted = job.clone();
        counted.tasks = job.tasks.or(old.plan.job.tasks);
        if counted == old.plan.job && losses == Losses::default() {
            return Ok(old.clone());
        }
        // The kernel moves the pages of a node that it takes away.
        self.replan(topology, old, job, |node| !losses.nodes.contains(node))
    }

    /// Plans the job again. `stays` is as in [`Previous::new`]. A host's part of a gang keeps its
    /// ranks and its number of tasks, since the other hosts do not change.
    fn replan(
        &self,
        topology: &Topology,
        old: &Grant,
        job: &JobSpec,
        stays: impl Fn(NodeId) -> bool,
    ) -> Result<Grant, Refusal> {
        let (previous, tasks) = (Previous::new(old, job, stays), &old.plan.tasks);
        let (Some(gang), Some(first)) = (old.plan.gang, tasks.first()) else {
            return self.grant_for(topology, job, &previous);
        };
        let (mut job, count) = (job.clone(), tasks.len() as u32);
        job.tasks.get_or_insert(count);
        let mut new = with_suggestions(&job, |job, any_fit| match job.tasks == Some(count) {
            true => self.attempt(topology, job, &previous, any_fit),
            false => {
                let needs = format!("to stay {count} on this host of a gang");
                Err(JobError::Needs("tasks".into(), needs).into())
            }
        })?;
        new.plan
            .renumber(Some(gang), first.host, tasks.iter().map(|task| task.rank));
        Ok(new)
    }

    /// What an entry has lost to a change of the machine. The entry must already be out of this
    /// ledger.
    fn losses(&self, topology: &Topology, entry: &Entry) -> Losses {
        let grant = entry.grant();
        let tasks = grant.plan.tasks.iter();
        let nodes: NodeSet = tasks.map(|task| &task.memory.nodes).collect();
        let serves = |id: NodeId| {
            topology
                .node(id)
                .is_some_and(|node| node.has_memory() && topology.allowed_nodes().contains(id))
        };
        let charged = grant.charges().map(|charge| charge.node);
        let mut lost_nodes: NodeSet = nodes
            .iter()
            .chain(charged)
            .filter(|&id| !serves(id))
            .collect();
        lost_nodes |= &self.held.nodes_too_small_for(topology, grant);
        let gone = |&id: &DeviceId| {
            topology.devices().is_some()
                && DeviceClass::all_on(topology).all(|present| present != id)
        };
        let left = match entry {
            Entry::Shared(job) => self.held.millicpus_left(topology, job.usable_cpus()),
            Entry::Exclusive(_) => u64::MAX,
        };
        Losses {
            cpus: &grant.cpus - topology.allowed_cpus(),
            nodes: lost_nodes,
            devices: grant.devices().filter(gone).collect(),
            millicpus: grant.millicpus().saturating_sub(left),
        }
    }
}

impl Entry {
    /// The entry of the same job with another grant.
    fn with_grant(self, topology: &Topology, grant: Grant) -> Self {
        if *self.grant() == grant {
            return self;
        }
        let mut new = Self::new(topology, grant);
        if let (Self::Shared(new), Self::Shared(old)) = (&mut new, self) {
            new.movable = old.movable;
        }
        new
    }
}

impl Previous {
    /// `stays` says whether the pages on a node stay there. Arenas cannot be resized, so they are
    /// laid out afresh if their spec has changed or one of their nodes is lost.
    fn new(old: &Grant, job: &JobSpec, stays: impl Fn(NodeId) -> bool) -> Self {
        let mut tasks = old.plan.tasks.clone();
        for task in &mut tasks {
            task.charges.retain(|charge| stays(charge.node));
            task.cpus = Some(
                task.cpus
                    .as_ref()
                    .map_or_else(|| old.cpus.clone(), |cpus| cpus & &old.cpus),
            );
        }
        let mut arenas = Vec::from_iter(old.plan.layouts.iter().flat_map(Layout::arena_charges));
        if job.arenas != old.plan.job.arenas || !arenas.iter().all(|charge| stays(charge.node)) {
            arenas.clear();
        }
        Self { tasks, arenas }
    }
}
