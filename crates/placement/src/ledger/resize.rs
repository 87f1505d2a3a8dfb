//! Plans a job of a ledger anew, because it asks for something else or the machine has changed.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeId, NodeSet, Topology};

use super::{Entry, Grant, Ledger, LedgerError, suggesting};
use crate::{Charge, DeviceClass, DeviceId, JobError, JobSpec, Layout, Refusal, Task};

/// A grant that names things which the machine no longer has, and a new one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repair {
    /// The job's name.
    pub name: String,
    /// Its CPUs that are offline or no longer allowed.
    pub lost_cpus: CpuSet,
    /// Its nodes that are gone, no longer allowed, or now too small for what is held on them.
    pub lost_nodes: NodeSet,
    /// Its devices that are gone, or partitioned otherwise.
    pub lost_devices: Vec<DeviceId>,
    /// How many of its `millicpus` the pool no longer has beside those of other jobs.
    pub lost_millicpus: u64,
    /// What [`Ledger::resize`] grants for the same job, once the repairs before this one are made.
    #[serde(with = "pinfold_topo_model::wire::result")]
    pub offer: Result<Grant, Refusal>,
}

/// What a job has that bears on its next grant.
#[derive(Default)]
pub(super) struct Before {
    /// With only the charges whose pages stay where they are.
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
    /// Plans a job anew while it runs. Each task keeps its devices, and its memory stays counted
    /// on the nodes where its pages are. Of the cheapest ways, it takes one that moves the fewest
    /// CPUs. The same job again changes nothing, unless the machine has broken its grant. A job can
    /// gain, change or lose its `millicpus`; one that came by [`join`](Self::join) has no size to change.
    ///
    /// # Errors
    /// If there is no such job, or the new one does not fit. The old grant then stands.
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

    /// As [`resize`](Self::resize), for a caller that then moves the job's pages to the nodes of
    /// the new grant. Its memory can so go anywhere.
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
            others.renew(topology, old.grant(), job, |_| false)
        })
    }

    /// The grants that a change of the machine has broken, each with an offer that keeps what is
    /// left of it. To accept them, [`resize`](Self::resize) each job to its own `plan.job`, in order.
    ///
    /// Fractional jobs come last. Release one that has no offer: the later offers count on that.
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
                (Ok(new), old) => _ = repaired.insert(name, old.with(topology, new.clone())),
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

    /// Gives a job what `plan` makes of the ledger without it and of its old entry.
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
            Ok(new) => Ok(self.insert(name, old.with(topology, new))),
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
        self.renew(topology, old, job, |node| !losses.nodes.contains(node))
    }

    /// `stays` is that of [`Before::new`]. A part of a gang keeps its ranks, since the other hosts do.
    fn renew(
        &self,
        topology: &Topology,
        old: &Grant,
        job: &JobSpec,
        stays: impl Fn(NodeId) -> bool,
    ) -> Result<Grant, Refusal> {
        let (before, tasks) = (Before::new(old, job, stays), &old.plan.tasks);
        let (Some(gang), Some(first)) = (old.plan.gang, tasks.first()) else {
            return self.offer(topology, job, &before);
        };
        let (mut job, count) = (job.clone(), tasks.len() as u32);
        job.tasks.get_or_insert(count);
        let mut new = suggesting(&job, |job, any_fit| match job.tasks == Some(count) {
            true => self.attempt(topology, job, &before, any_fit),
            false => {
                let needs = format!("to stay {count} on this host of a gang");
                Err(JobError::Needs("tasks".into(), needs).into())
            }
        })?;
        new.plan
            .renumber(Some(gang), first.host, tasks.iter().map(|task| task.rank));
        Ok(new)
    }

    /// What the machine no longer has for a job that is not in this ledger.
    fn losses(&self, topology: &Topology, entry: &Entry) -> Losses {
        let grant = entry.grant();
        let nodes: NodeSet = grant
            .plan
            .tasks
            .iter()
            .map(|task| &task.memory.nodes)
            .collect();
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
        lost_nodes |= &self.held.too_small_for(topology, grant);
        let gone = |&id: &DeviceId| {
            topology.devices().is_some()
                && DeviceClass::all_on(topology).all(|present| present != id)
        };
        let left = match entry {
            Entry::Shared(job) => self.held.millicpus_left(topology, job.range()),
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
    fn with(self, topology: &Topology, grant: Grant) -> Self {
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

impl Before {
    /// `stays` says whether the pages on a node do. A pool cannot change, so arenas that are asked
    /// for otherwise, or have lost a node, are made anew.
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
        let mut arenas: Vec<Charge> = old
            .plan
            .layouts
            .iter()
            .flat_map(Layout::arena_charges)
            .collect();
        if job.arenas != old.plan.job.arenas || !arenas.iter().all(|charge| stays(charge.node)) {
            arenas.clear();
        }
        Self { tasks, arenas }
    }
}
