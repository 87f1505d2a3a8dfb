//! Read-only queries for a scheduler: what is free, whether a job fits, and which jobs to preempt.

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeId, Topology};

use super::{Hold, Ledger};
use crate::solve::{Context, memory};
use crate::{ByteSize, Charge, DeviceClass, DeviceId, JobSpec};

/// What the jobs of a [`Ledger`] leave of a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Free {
    /// The CPUs that no job holds. It lists only those that a job gets by default, so it normally
    /// leaves out isolated CPUs.
    pub cpus: CpuSet,
    /// How many of `cpus` a job could hold and still leave shared jobs what they need.
    pub spare_cpus: u32,
    /// The `millicpus` that further fractional jobs could get on `cpus`.
    pub millicpus: u64,
    /// Ordinary memory, on each allowed node whose size is known.
    #[serde(with = "pinfold_topo_model::wire::by_node")]
    pub memory: BTreeMap<NodeId, ByteSize>,
    /// Memory in huge pages, for each of those nodes and each page size.
    pub huge_memory: Vec<Charge>,
    /// What is left of the cgroup's memory limit, if it has one.
    pub memory_limit: Option<ByteSize>,
    /// The GPUs that no job has.
    pub gpus: Vec<DeviceId>,
    /// The NICs that are up and that no job has. Jobs share fabric NICs, so those stay free.
    pub nics: Vec<DeviceId>,
}

/// Whether a job fits, or could.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Availability {
    /// It fits now.
    Now,
    /// It would fit if other jobs ended.
    Busy,
    /// It would not fit even then.
    Never,
}

impl Ledger {
    /// What is left for more jobs.
    pub fn free(&self, topology: &Topology) -> Free {
        let (job, held) = (JobSpec::default(), &self.held);
        let cpus = &Self::usable_cpus(topology, &job) - &held.cpus;
        let mut free = Free {
            spare_cpus: (&cpus - &self.kept_for_shared_jobs(topology, &cpus)).len() as u32,
            millicpus: held.millicpus_left(topology, &cpus),
            memory_limit: held.left_in_cgroup(topology).map(ByteSize),
            gpus: self.free_gpus(topology).collect(),
            cpus,
            ..Free::default()
        };

        let room = |node, page_size| {
            memory::unallocated(Context::new(topology, &job, held), node, page_size)
        };
        let nodes = topology.nodes().iter().filter(|node| node.bytes > Some(0));
        for node in nodes.filter(|node| topology.allowed_nodes().contains(node.id)) {
            free.memory.insert(node.id, ByteSize(room(node, None)));
            for pool in &node.huge_pages {
                let page_size = Some(ByteSize(pool.page_bytes));
                free.huge_memory.push(Charge {
                    node: node.id,
                    bytes: room(node, page_size),
                    page_size,
                });
            }
        }

        let devices = topology.devices().unwrap_or_default().iter();
        for device in devices.filter(|device| !device.down) {
            let is_open = |hold| hold != Hold::Exclusive && device.is_fabric();
            let nics = DeviceClass::Nic.ids(device);
            free.nics
                .extend(nics.filter(|&id| held.hold_on(id).is_none_or(is_open)));
        }
        free
    }

    /// Whether [`admit`](Self::admit) would grant the job. It builds no suggestions.
    pub fn fits(&self, topology: &Topology, job: &JobSpec) -> bool {
        self.try_job(topology, job, true).is_ok()
    }

    /// Whether a job fits now, only once others have ended, or never. Memory and huge pages that
    /// were in use when the machine was read count as busy.
    pub fn availability(&self, topology: &Topology, job: &JobSpec) -> Availability {
        if self.fits(topology, job) {
            Availability::Now
        } else if self.idle().fits(topology, job) {
            Availability::Busy
        } else {
            Availability::Never
        }
    }

    /// Which of the `candidates` to release so that a job fits. The list is empty if the job fits
    /// now, and `None` if releasing them does not help. No listed job could be spared. Earlier
    /// candidates are preferred: one is chosen only if all before it are not enough. Unknown names
    /// are skipped.
    ///
    /// ```
    /// use pinfold::{JobSpec, Ledger, Topology};
    ///
    /// let machine = Topology::from_synthetic("core:8 pu:1")?;
    /// let mut ledger = Ledger::default();
    /// for (name, cores) in [("small", 1), ("medium", 3), ("large", 4)] {
    ///     ledger.admit(&machine, name, &JobSpec::tasks(1).cores(cores))?;
    /// }
    /// let urgent = JobSpec::tasks(1).cores(3);
    /// let victims = ledger.victims(&machine, &urgent, ["small", "medium", "large"]);
    /// assert_eq!(victims.unwrap(), ["medium"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn victims(
        &self,
        topology: &Topology,
        job: &JobSpec,
        candidates: impl IntoIterator<Item: AsRef<str>>,
    ) -> Option<Vec<String>> {
        if self.fits(topology, job) {
            return Some(Vec::new());
        }
        let (mut rest, mut victims) = (self.clone(), Vec::new());
        candidates.into_iter().find(|name| {
            let Some(entry) = rest.take(name.as_ref()) else {
                return false;
            };
            victims.push((name.as_ref().to_owned(), entry));
            rest.fits(topology, job)
        })?;
        // Put back each victim that is not needed. That can make another unnecessary: a job without
        // `tasks` gets smaller when fewer GPUs are free. So repeat until nothing changes.
        loop {
            let before = victims.len();
            for index in (0..before).rev() {
                let (name, entry) = victims.remove(index);
                rest.insert(&name, entry);
                if !rest.fits(topology, job) {
                    let entry = rest.take(&name)?;
                    victims.insert(index, (name, entry));
                }
            }
            if victims.len() == before {
                return Some(victims.into_iter().map(|(name, _)| name).collect());
            }
        }
    }

    /// This ledger as it would be if all its jobs had ended and nothing else used memory.
    pub(crate) fn idle(&self) -> Self {
        let mut idle = Self::default();
        idle.held.clone_from(&self.held);
        self.grants
            .values()
            .for_each(|grant| idle.held.remove(grant));
        self.shared
            .values()
            .for_each(|job| idle.held.remove_shared(job));
        idle.held.assume_idle = true;
        idle
    }
}
