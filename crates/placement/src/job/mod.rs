//! What a job asks for.

mod arenas;
pub(crate) mod bytes;
pub(crate) mod device;
mod hosts;
pub(crate) mod key;
mod options;
pub(crate) mod text;
mod validate;

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Devices, Level, Location, NodeSet, PciAddress};

pub use self::arenas::{ArenaMemory, ArenaScope, ArenaSpec, BankSpec, Budget, HugePageChoice};
pub use self::hosts::{HostLists, HostOrder, HostSet, Runs};
pub use self::options::{Binding, Distribution, GpuVisibility, MemoryRequest, NodeChoice, Order};
pub use self::validate::JobError;
use crate::stored::{self, FileError, Version, is_default};
use crate::{ByteSize, DeviceId, MemoryPolicy, Unit};

/// A job: how many tasks, and what each needs.
///
/// Each field is the flag and the job-file key of the same name. The commonest have a method that
/// sets them:
///
/// ```
/// use pinfold::job::Distribution;
/// use pinfold::{JobSpec, MemoryPolicy};
///
/// let mut job = JobSpec::tasks(4).cores(2).mem_policy(MemoryPolicy::Bind);
/// job.distribute = Distribution::Spread;
///
/// let file = "tasks = 4\ncores = 2\nmem_policy = 'bind'\ndistribute = 'spread'";
/// assert_eq!(job, JobSpec::parse(file)?);
/// # Ok::<(), pinfold::job::FileError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct JobSpec {
    version: Version,
    /// The number of tasks on all hosts together. By default each host gets one task per entry of
    /// `cpu_list`, or as many tasks as its GPUs allow, or else one task.
    #[serde(skip_serializing_if = "is_default")]
    pub tasks: Option<u32>,
    /// The number of tasks on each host; the list repeats if it is too short. If `tasks` is set,
    /// these numbers are upper limits.
    #[serde(alias = "tasks-per-host", skip_serializing_if = "is_default")]
    pub tasks_per_host: Runs,
    /// The order in which hosts get ranks.
    #[serde(alias = "host-order", skip_serializing_if = "is_default")]
    pub host_order: HostOrder,
    /// Whole cores per task. A job without `cores`, `cpus` or `millicpus` divides up the machine.
    #[serde(skip_serializing_if = "is_default")]
    pub cores: Option<u32>,
    /// Hardware threads per task.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Option<u32>,
    /// Thousandths of a CPU per task. The job holds no CPU for itself: its tasks run on the CPUs
    /// that no job holds, and a ledger keeps enough of those free.
    #[serde(skip_serializing_if = "is_default")]
    pub millicpus: Option<u32>,
    /// A quota on each task's CPU time, in thousandths of a CPU. A ledger does not count it.
    #[serde(alias = "max-millicpus", skip_serializing_if = "is_default")]
    pub max_millicpus: Option<u32>,
    /// No task shares a core with anything else; threads that `cpus` leaves over stay idle.
    #[serde(alias = "whole-cores", skip_serializing_if = "is_default")]
    pub whole_cores: bool,
    /// Use at most this many threads of a core.
    #[serde(skip_serializing_if = "is_default")]
    pub smt: Option<u32>,
    /// The order in which tasks get CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub distribute: Distribution,
    /// Widen each task's CPUs to this level.
    #[serde(skip_serializing_if = "is_default")]
    pub bind: Option<Binding>,
    /// Use only these CPUs, in place of the inherited affinity.
    #[serde(skip_serializing_if = "is_default")]
    pub within: Option<Location>,
    /// Never use these CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub reserve: Option<Location>,
    /// Each task's CPUs by local rank, starting over when the list runs out.
    #[serde(alias = "cpu-list", skip_serializing_if = "is_default")]
    pub cpu_list: Vec<Location>,
    /// Memory per task, counted against its nodes.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<ByteSize>,
    /// Memory in huge pages per task, counted against the pools of its nodes.
    #[serde(alias = "huge-memory", skip_serializing_if = "is_default")]
    pub huge_memory: Option<ByteSize>,
    /// The size of the huge pages. The default is 2 MiB.
    #[serde(alias = "huge-page-size", skip_serializing_if = "is_default")]
    pub huge_page_size: Option<ByteSize>,
    /// The memory policy and its NUMA nodes. The default is first-touch.
    #[serde(alias = "mem-policy", skip_serializing_if = "is_default")]
    pub mem_policy: Option<MemoryRequest>,
    /// The policy's nodes by local rank, starting over when the list runs out.
    #[serde(alias = "node-list", skip_serializing_if = "is_default")]
    pub node_list: Vec<NodeSet>,
    /// Other values of `cpu_list`, `node_list`, `gpu_list` and `task_gpus` for some hosts.
    #[serde(alias = "host-lists", skip_serializing_if = "is_default")]
    pub host_lists: Vec<HostLists>,
    /// GPUs per task, which gets the CPUs and memory nearest to them.
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: Option<u32>,
    /// NICs per task. A task gets the NICs nearest to its GPUs. A task without GPUs gets the CPUs
    /// nearest to its NICs.
    #[serde(skip_serializing_if = "is_default")]
    pub nics: Option<u32>,
    /// The GPUs that the job may use, in the order in which their runtime numbers them. Ranks
    /// follow this order if it is not the runtime's own.
    #[serde(alias = "gpu-list", skip_serializing_if = "is_default")]
    pub gpu_list: Option<Vec<DeviceId>>,
    /// Each task's GPUs by local rank, starting over when the list runs out. Tasks may have GPUs
    /// in common. The job holds these and all others of its `gpu_list`.
    #[serde(alias = "task-gpus", skip_serializing_if = "is_default")]
    pub task_gpus: Vec<Vec<DeviceId>>,
    /// Which GPUs a task sees. By default it sees only its own.
    #[serde(alias = "gpu-visibility", skip_serializing_if = "is_default")]
    pub gpu_visibility: Option<GpuVisibility>,
    /// Refuse the job unless every two GPUs of a task are linked, directly or through a switch of
    /// their own fabric.
    #[serde(alias = "require-linked", skip_serializing_if = "is_default")]
    pub require_linked: bool,
    /// The CPUs to which a device is local, where the firmware does not say or is wrong.
    #[serde(alias = "device-near", skip_serializing_if = "is_default")]
    pub device_near: BTreeMap<PciAddress, Location>,
    /// Let tasks share devices when there are too few.
    #[serde(alias = "share-devices", skip_serializing_if = "is_default")]
    pub share_devices: bool,
    /// Named parts to split off the end of each task's CPUs. Each is a number of cores, or of CPUs
    /// if the job sets `cpus`. The remaining CPUs are the role [`MAIN_ROLE`](Self::MAIN_ROLE).
    #[serde(skip_serializing_if = "is_default")]
    pub roles: BTreeMap<String, u32>,
    /// The job's tasks on a host, and their devices, must lie in one domain of this level.
    #[serde(alias = "require-one", skip_serializing_if = "is_default")]
    pub require_one: Option<Level>,
    /// As `require_one`, but the job goes on without it where no domain has room.
    #[serde(alias = "prefer-one", skip_serializing_if = "is_default")]
    pub prefer_one: Option<Level>,
    /// Let tasks share CPUs when there are too few.
    #[serde(skip_serializing_if = "is_default")]
    pub oversubscribe: bool,
    /// Go on without what cannot be had, and say what was dropped.
    #[serde(alias = "best-effort", skip_serializing_if = "is_default")]
    pub best_effort: bool,
    /// A budget of memory on each host, cut into arenas.
    #[serde(skip_serializing_if = "is_default")]
    pub arenas: Option<ArenaSpec>,
    /// Payload banks for each locality group.
    #[serde(skip_serializing_if = "is_default")]
    pub banks: Option<BankSpec>,
}

impl JobSpec {
    /// The role of a task's CPUs that are in none of the job's `roles`.
    pub const MAIN_ROLE: &str = "main";

    /// A job of `count` tasks that divide up the machine.
    pub fn tasks(count: u32) -> Self {
        Self {
            tasks: Some(count),
            ..Self::default()
        }
    }

    /// Gives each task `count` whole cores.
    #[must_use]
    pub fn cores(self, count: u32) -> Self {
        Self {
            cores: Some(count),
            cpus: None,
            millicpus: None,
            ..self
        }
    }

    /// Gives each task `count` hardware threads.
    #[must_use]
    pub fn cpus(self, count: u32) -> Self {
        Self {
            cpus: Some(count),
            cores: None,
            millicpus: None,
            ..self
        }
    }

    /// Makes the job fractional: each task asks for `count` thousandths of a CPU.
    #[must_use]
    pub fn millicpus(self, count: u32) -> Self {
        Self {
            millicpus: Some(count),
            cores: None,
            cpus: None,
            ..self
        }
    }

    /// Limits each task's CPU time to `count` thousandths of a CPU.
    #[must_use]
    pub fn max_millicpus(self, count: u32) -> Self {
        Self {
            max_millicpus: Some(count),
            ..self
        }
    }

    /// Gives each task `count` GPUs.
    #[must_use]
    pub fn gpus(self, count: u32) -> Self {
        Self {
            gpus: Some(count),
            ..self
        }
    }

    /// Says that each task needs `size` of memory, which is counted against its NUMA nodes.
    #[must_use]
    pub fn memory(self, size: ByteSize) -> Self {
        Self {
            memory: Some(size),
            ..self
        }
    }

    /// Sets the memory policy; a bare [`MemoryPolicy`] applies to each task's own nodes.
    #[must_use]
    pub fn mem_policy(self, request: impl Into<MemoryRequest>) -> Self {
        Self {
            mem_policy: Some(request.into()),
            ..self
        }
    }

    /// Gives each host arenas; a bare size is cut into one for each node.
    #[must_use]
    pub fn arenas(self, spec: impl Into<ArenaSpec>) -> Self {
        Self {
            arenas: Some(spec.into()),
            ..self
        }
    }

    /// Reads a job file: JSON if it starts with a brace, which TOML never does, or else TOML.
    ///
    /// # Errors
    /// On an empty file, bad syntax, an unknown key, a bad value or a newer format version.
    pub fn parse(text: &str) -> Result<Self, FileError> {
        let text = stored::content(text)?;
        if text.trim_start().starts_with('{') {
            stored::from_json(text)
        } else {
            stored::from_toml(text)
        }
    }

    /// What each task gets, if the job has a size.
    pub fn size(&self) -> Option<(u32, Unit)> {
        self.cores
            .map(|count| (count, Unit::Core))
            .or(self.cpus.map(|count| (count, Unit::Cpu)))
    }

    /// Whether its tasks get GPUs, by `gpus` or by `task_gpus`.
    pub fn has_gpus(&self) -> bool {
        self.gpus.is_some() || !self.task_gpus.is_empty()
    }

    /// The GPUs that `task_gpus` lists for a local rank.
    pub(crate) fn listed_gpus(&self, local_rank: usize) -> Option<&[DeviceId]> {
        Some(&self.task_gpus[local_rank.checked_rem(self.task_gpus.len())?])
    }

    /// Whether planning the job needs a topology that was read with its devices.
    pub fn needs_devices(&self) -> bool {
        self.devices() != Devices::Skip
    }

    /// How much of a machine's devices must be read to plan the job. Even a job with one GPU needs
    /// the links, because the planner leaves linked GPUs free for later jobs.
    pub fn devices(&self) -> Devices {
        let lists_gpus = (self.host_lists.iter()).any(|lists| !lists.task_gpus.is_empty());
        let own = match (self.has_gpus() || lists_gpus, self.nics) {
            (true, _) => Devices::Read,
            (false, Some(_)) => Devices::WithoutLinks,
            (false, None) => Devices::Skip,
        };
        self.within
            .iter()
            .chain(&self.reserve)
            .chain(&self.cpu_list)
            .chain(self.host_lists.iter().flat_map(|lists| &lists.cpu_list))
            .map(Location::devices)
            .fold(own, Devices::max)
    }

    pub(crate) fn policy(&self) -> MemoryPolicy {
        self.mem_policy
            .as_ref()
            .map(|request| request.policy)
            .unwrap_or_default()
    }

    /// Whether a task's memory may be counted on other nodes than its own.
    pub(crate) fn may_spill(&self) -> bool {
        self.best_effort || self.policy() == MemoryPolicy::Prefer
    }

    /// The ordinary and huge-page memory of one task, each as its huge page size and its bytes.
    pub(crate) fn demands(&self) -> impl Iterator<Item = (Option<ByteSize>, u64)> + use<> {
        let page = self.huge_page_size.unwrap_or(ByteSize::mib(2));
        let huge = self.huge_memory.map(|size| {
            (
                Some(page),
                size.0.checked_next_multiple_of(page.0).unwrap_or(u64::MAX),
            )
        });
        self.memory
            .map(|size| (None, size.0))
            .into_iter()
            .chain(huge)
    }
}
