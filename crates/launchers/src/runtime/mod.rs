//! Models how CUDA, ROCm and Level Zero number GPUs. The model is used both to read which GPUs an
//! environment leaves visible, and to write the variables that make given GPUs visible.

mod cuda;
mod level_zero;
mod list;
mod rocm;

use std::collections::BTreeMap;

use pinfold_placement::{DeviceId, JobSpec};
use pinfold_topo_model::{Device, DeviceKind, ErrorKind, GpuPartition, Topology, Vendor};

use crate::variables::{Lookup, Variables};

/// Why the GPUs that the environment names cannot be determined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VisibilityError {
    /// An entry matches no GPU or several, or repeats an earlier entry's GPU.
    #[error(
        "{variable} holds {entry:?}, which is not the index or UUID of exactly one more GPU of this machine"
    )]
    Unknown {
        /// The variable.
        variable: &'static str,
        /// Its entry.
        entry: String,
    },
    /// CUDA numbers GPUs of different models by a guess at their speed.
    #[error(
        "this machine has NVIDIA GPUs of different models, so CUDA's order is unknown: set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs in CUDA_VISIBLE_DEVICES"
    )]
    UnknownOrder,
}

impl VisibilityError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// Lets a [`JobSpec`] follow the variables of the GPU runtimes.
pub trait SeeGpus {
    /// Limits a job with GPUs to those that an environment leaves visible, by setting `gpu_list`.
    ///
    /// `variable` looks up an environment variable. It is asked for `CUDA_VISIBLE_DEVICES`,
    /// `ROCR_VISIBLE_DEVICES`, `HIP_VISIBLE_DEVICES` and `ZE_AFFINITY_MASK`, and for the variables
    /// that change their meaning. Each applies only to its own runtime's GPUs. If the job has a
    /// `gpu_list` already, that is narrowed.
    ///
    /// # Errors
    /// If a variable cannot be matched to the machine's GPUs without guessing.
    fn see_gpus(
        &mut self,
        topology: &Topology,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), VisibilityError>;
}

impl SeeGpus for JobSpec {
    fn see_gpus(
        &mut self,
        topology: &Topology,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), VisibilityError> {
        if !self.has_gpus() {
            return Ok(());
        }
        let mut visible = Vec::new();
        for group in GpuGroup::all(topology) {
            let gpus = match group.runtime {
                // Without a list, every GPU can be used. CUDA's own numbering would drop all but
                // the first MIG instance of a GPU, and fail on GPUs of mixed models.
                Some(Runtime::Cuda) if variable(cuda::LIST).is_none() => group.gpus,
                _ => group.visible(&variable)?,
            };
            let assignable = gpus.iter().filter(|gpu| gpu.device.computes());
            visible.extend(assignable.map(|gpu| gpu.id));
        }
        let all = DeviceId::gpus(topology).map(|(id, _)| id);
        if !all.eq(visible.iter().copied()) {
            if let Some(listed) = &self.gpu_list {
                visible.retain(|id| listed.contains(id));
            } else if !self.task_gpus.is_empty() {
                // A job with `task_gpus` holds its whole `gpu_list`, so list only the GPUs that its
                // tasks use.
                visible.retain(|id| self.task_gpus.iter().any(|own| own.contains(id)));
            }
            self.gpu_list = Some(visible);
        }
        Ok(())
    }
}

/// The index by which a task's variables name each GPU. The indexes count all GPUs that the process
/// may open. A MIG instance has the index of its GPU, as in `nvidia-smi`.
pub fn gpu_indexes(topology: &Topology) -> BTreeMap<DeviceId, u32> {
    let mut indexes = BTreeMap::new();
    for mut group in GpuGroup::all(topology) {
        let numbered = match group.runtime {
            Some(Runtime::Rocm) => rocm::numbered(&group),
            Some(Runtime::LevelZero) => level_zero::numbered(&group, false),
            Some(Runtime::Cuda) | None => {
                group.gpus.sort_by_key(|gpu| gpu.id);
                group.gpus
            }
        };
        let is_cuda = group.runtime == Some(Runtime::Cuda);
        let counted = numbered.chunk_by(|a, b| is_cuda && a.id.pci == b.id.pci);
        for (gpus, index) in counted.zip(0..) {
            let assignable = gpus.iter().filter(|gpu| gpu.device.computes());
            indexes.extend(assignable.map(|gpu| (gpu.id, index)));
        }
    }
    indexes
}

/// Sets each runtime's variables so that it sees exactly its GPUs among `wanted`, in that order.
pub(crate) fn make_visible(
    topology: &Topology,
    wanted: &[DeviceId],
    inherited: Lookup,
    out: &mut Variables,
) {
    for group in GpuGroup::all(topology) {
        group.make_visible(&group.with_ids(wanted), inherited, out);
    }
}

/// As [`make_visible`], but sets nothing for a runtime that already sees exactly `wanted`, in that
/// order. The task will select its `own` GPUs among them by index.
pub(crate) fn make_visible_if_needed(
    topology: &Topology,
    wanted: &[DeviceId],
    own: &[DeviceId],
    inherited: Lookup,
    out: &mut Variables,
) {
    for group in GpuGroup::all(topology) {
        let wanted = group.with_ids(wanted);
        let is_seen_already = |variable: Lookup| {
            group.visible(variable).is_ok_and(|mut visible| {
                while visible.pop_if(|gpu| !gpu.device.computes()).is_some() {}
                visible == wanted
            })
        };
        if group.runtime == Some(Runtime::LevelZero)
            && level_zero::lack_indexes(&group.with_ids(own), inherited)
        {
            group.make_visible(&wanted, &|_| None, out);
        } else if !(is_seen_already(&|_| None) && is_seen_already(inherited)) {
            group.make_visible(&wanted, inherited, out);
        }
    }
}

/// `None` if all of these GPUs can be named by index. Otherwise, whether the topology has the UUID
/// of every GPU that needs one.
#[cfg(feature = "flags")]
pub(crate) fn has_needed_uuids(topology: &Topology, wanted: &[DeviceId]) -> Option<bool> {
    let mut groups = GpuGroup::all(topology).into_iter();
    let group = groups.find(|group| group.runtime == Some(Runtime::Cuda))?;
    let wanted = group.with_ids(wanted).into_iter();
    let by_uuid = wanted.filter(|gpu| cuda::index(&group.gpus, gpu).is_none());
    by_uuid
        .map(|gpu| gpu.uuid().is_some())
        .reduce(|a, b| a && b)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Runtime {
    Cuda,
    Rocm,
    LevelZero,
}

impl Runtime {
    /// `None` for other vendors' accelerators, and for WSL's adapters, whose vendor is not known.
    fn of(device: &Device) -> Option<Self> {
        match (device.vendor, device.kind) {
            (Some(Vendor::AMD), _) => Some(Self::Rocm),
            (Some(Vendor::NVIDIA), _) | (None, DeviceKind::Gpu) => Some(Self::Cuda),
            (Some(Vendor::INTEL), DeviceKind::Gpu) => Some(Self::LevelZero),
            _ => None,
        }
    }
}

/// What a runtime gives one index: a whole GPU, a MIG instance or a tile.
#[derive(Clone, Copy)]
struct Gpu<'a> {
    id: DeviceId,
    device: &'a Device,
}

impl<'a> Gpu<'a> {
    /// `None` for an integrated GPU, which has an index but is given to no task.
    fn partition(&self) -> Option<&'a GpuPartition> {
        let partition = self.id.partition.unwrap_or(0);
        self.device.partitions.get(partition as usize)
    }

    fn index(&self) -> Option<usize> {
        Some(self.partition()?.index? as usize)
    }

    fn uuid(&self) -> Option<&'a str> {
        self.partition()?.uuid.as_deref()
    }
}

impl PartialEq for Gpu<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// The GPUs of one runtime.
struct GpuGroup<'a> {
    runtime: Option<Runtime>,
    /// The GPUs that tasks can get, sorted by the index that the topology has for them and then by
    /// PCI address.
    gpus: Vec<Gpu<'a>>,
    /// Integrated GPUs, which no task gets but which take up an index.
    integrated: Vec<Gpu<'a>>,
    /// Whether the machine also has CUDA's GPUs, to which `CUDA_VISIBLE_DEVICES` then belongs.
    machine_has_cuda: bool,
}

impl<'a> GpuGroup<'a> {
    fn all(topology: &'a Topology) -> Vec<Self> {
        let gpus = DeviceId::gpus(topology).map(|(id, device)| Gpu { id, device });
        let gpus: Vec<Gpu> = gpus.collect();
        let mut runtimes = Vec::new();
        for runtime in gpus.iter().map(|gpu| Runtime::of(gpu.device)) {
            if !runtimes.contains(&runtime) {
                runtimes.push(runtime);
            }
        }
        let devices = topology.devices().unwrap_or_default().iter();
        let integrated = devices
            .filter(|device| device.is_integrated() && !device.hidden && !device.computes())
            .map(|device| Gpu {
                id: device.pci.into(),
                device,
            });
        let group = |&runtime: &Option<Runtime>| {
            let is_own = |gpu: &Gpu| Runtime::of(gpu.device) == runtime;
            Self {
                runtime,
                gpus: gpus.iter().copied().filter(is_own).collect(),
                integrated: integrated.clone().filter(is_own).collect(),
                machine_has_cuda: runtimes.contains(&Some(Runtime::Cuda)),
            }
        };
        runtimes.iter().map(group).collect()
    }

    fn with_ids(&self, ids: &[DeviceId]) -> Vec<Gpu<'a>> {
        let find = |id: &DeviceId| self.gpus.iter().find(|gpu| gpu.id == *id).copied();
        ids.iter().filter_map(find).collect()
    }

    /// The GPUs that a program sees in an environment, in the order of their indexes there.
    fn visible(&self, variable: Lookup) -> Result<Vec<Gpu<'a>>, VisibilityError> {
        match self.runtime {
            Some(Runtime::Cuda) => cuda::visible(&self.gpus, variable),
            Some(Runtime::Rocm) => rocm::visible(self, variable),
            Some(Runtime::LevelZero) => level_zero::visible(self, variable),
            None => Ok(self.gpus.clone()),
        }
    }

    fn make_visible(&self, wanted: &[Gpu], inherited: Lookup, out: &mut Variables) {
        match self.runtime {
            Some(Runtime::Cuda) => cuda::make_visible(&self.gpus, wanted, out),
            Some(Runtime::Rocm) => rocm::make_visible(self, wanted, inherited, out),
            Some(Runtime::LevelZero) => level_zero::make_visible(self, wanted, inherited, out),
            None => {}
        }
    }
}
