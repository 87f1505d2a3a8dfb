//! What each GPU runtime enumerates. Both directions follow from that: which GPUs an environment
//! shows, and which variables show given GPUs.

mod cuda;
mod level_zero;
mod list;
mod rocm;

use std::collections::BTreeMap;

use pinfold_placement::{DeviceId, JobSpec};
use pinfold_topo_model::{Device, DeviceKind, ErrorKind, GpuPartition, Topology, Vendor};

use crate::variables::{Lookup, Variables};

/// Why it cannot be told which GPUs the environment names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VisibilityError {
    /// An entry matches no GPU, or several, or one that is named before it.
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
    /// `variable` looks one up. It is asked for `CUDA_VISIBLE_DEVICES`, `ROCR_VISIBLE_DEVICES`,
    /// `HIP_VISIBLE_DEVICES` and `ZE_AFFINITY_MASK`, and for those that change their meaning. Each
    /// applies to its own runtime's GPUs. A `gpu_list` that the job has already is narrowed.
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
        for family in Family::all(topology) {
            let gpus = match family.runtime {
                // Only a list reaches the MIG instances after a GPU's first, and only a list's
                // indexes depend on CUDA's order.
                Some(Runtime::Cuda) if variable(cuda::LIST).is_none() => family.gpus,
                _ => family.shown(&variable)?,
            };
            let handed_out = gpus.iter().filter(|gpu| gpu.device.computes());
            visible.extend(handed_out.map(|gpu| gpu.id));
        }
        let all = DeviceId::gpus(topology).map(|(id, _)| id);
        if !all.eq(visible.iter().copied()) {
            if let Some(listed) = &self.gpu_list {
                visible.retain(|id| listed.contains(id));
            } else if !self.task_gpus.is_empty() {
                // Such a job holds all of its `gpu_list`.
                visible.retain(|id| self.task_gpus.iter().any(|own| own.contains(id)));
            }
            self.gpu_list = Some(visible);
        }
        Ok(())
    }
}

/// Each GPU's index in the variables that a task gets, which count all that the process may open.
/// A MIG instance has its GPU's, as in `nvidia-smi`.
pub fn gpu_indexes(topology: &Topology) -> BTreeMap<DeviceId, u32> {
    let mut indexes = BTreeMap::new();
    for mut family in Family::all(topology) {
        let numbered = match family.runtime {
            Some(Runtime::Rocm) => rocm::numbered(&family),
            Some(Runtime::LevelZero) => level_zero::numbered(&family, false),
            Some(Runtime::Cuda) | None => {
                family.gpus.sort_by_key(|gpu| gpu.id);
                family.gpus
            }
        };
        let is_cuda = family.runtime == Some(Runtime::Cuda);
        let counted = numbered.chunk_by(|a, b| is_cuda && a.id.pci == b.id.pci);
        for (gpus, index) in counted.zip(0..) {
            let handed_out = gpus.iter().filter(|gpu| gpu.device.computes());
            indexes.extend(handed_out.map(|gpu| (gpu.id, index)));
        }
    }
    indexes
}

/// Makes each runtime show those of `wanted` that are its own, in that order, and no others.
pub(crate) fn show(
    topology: &Topology,
    wanted: &[DeviceId],
    inherited: Lookup,
    out: &mut Variables,
) {
    for family in Family::all(topology) {
        family.show(&family.pick(wanted), inherited, out);
    }
}

/// As [`show`], but writes nothing for a runtime that numbers `wanted` from 0 by itself.
/// The task finds its `own` among them by number.
pub(crate) fn renumber(
    topology: &Topology,
    wanted: &[DeviceId],
    own: &[DeviceId],
    inherited: Lookup,
    out: &mut Variables,
) {
    for family in Family::all(topology) {
        let wanted = family.pick(wanted);
        let agrees = |variable: Lookup| {
            family.shown(variable).is_ok_and(|mut shown| {
                while shown.pop_if(|gpu| !gpu.device.computes()).is_some() {}
                shown == wanted
            })
        };
        if family.runtime == Some(Runtime::LevelZero)
            && level_zero::lack_numbers(&family.pick(own), inherited)
        {
            family.show(&wanted, &|_| None, out);
        } else if !(agrees(&|_| None) && agrees(inherited)) {
            family.show(&wanted, inherited, out);
        }
    }
}

/// Whether any of these GPUs can be named only by a UUID, and if so whether all those are known.
#[cfg(feature = "flags")]
pub(crate) fn needs_uuids(topology: &Topology, wanted: &[DeviceId]) -> Option<bool> {
    let mut families = Family::all(topology).into_iter();
    let family = families.find(|family| family.runtime == Some(Runtime::Cuda))?;
    let wanted = family.pick(wanted).into_iter();
    let by_uuid = wanted.filter(|gpu| cuda::index(&family.gpus, gpu).is_none());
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
    /// `None` for other makers' accelerators, and for WSL's adapters, whose maker is not known.
    fn of(device: &Device) -> Option<Self> {
        match (device.vendor, device.kind) {
            (Some(Vendor::AMD), _) => Some(Self::Rocm),
            (Some(Vendor::NVIDIA), _) | (None, DeviceKind::Gpu) => Some(Self::Cuda),
            (Some(Vendor::INTEL), DeviceKind::Gpu) => Some(Self::LevelZero),
            _ => None,
        }
    }
}

/// One thing that a runtime counts.
#[derive(Clone, Copy)]
struct Gpu<'a> {
    id: DeviceId,
    device: &'a Device,
}

impl<'a> Gpu<'a> {
    /// `None` for an integrated GPU that is counted but not handed out.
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
struct Family<'a> {
    runtime: Option<Runtime>,
    /// Those that tasks can get, by the index that their source gave them and then by address.
    gpus: Vec<Gpu<'a>>,
    /// Those that only take up an index.
    integrated: Vec<Gpu<'a>>,
    /// Whether any GPU of the machine is CUDA's.
    beside_cuda: bool,
}

impl<'a> Family<'a> {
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
        let family = |&runtime: &Option<Runtime>| {
            let is_own = |gpu: &Gpu| Runtime::of(gpu.device) == runtime;
            Self {
                runtime,
                gpus: gpus.iter().copied().filter(is_own).collect(),
                integrated: integrated.clone().filter(is_own).collect(),
                beside_cuda: runtimes.contains(&Some(Runtime::Cuda)),
            }
        };
        runtimes.iter().map(family).collect()
    }

    fn pick(&self, ids: &[DeviceId]) -> Vec<Gpu<'a>> {
        let find = |id: &DeviceId| self.gpus.iter().find(|gpu| gpu.id == *id).copied();
        ids.iter().filter_map(find).collect()
    }

    /// What a program finds in an environment, in the order in which it finds it.
    fn shown(&self, variable: Lookup) -> Result<Vec<Gpu<'a>>, VisibilityError> {
        match self.runtime {
            Some(Runtime::Cuda) => cuda::shown(&self.gpus, variable),
            Some(Runtime::Rocm) => rocm::shown(self, variable),
            Some(Runtime::LevelZero) => level_zero::shown(self, variable),
            None => Ok(self.gpus.clone()),
        }
    }

    fn show(&self, wanted: &[Gpu], inherited: Lookup, out: &mut Variables) {
        match self.runtime {
            Some(Runtime::Cuda) => cuda::show(&self.gpus, wanted, out),
            Some(Runtime::Rocm) => rocm::show(self, wanted, inherited, out),
            Some(Runtime::LevelZero) => level_zero::show(self, wanted, inherited, out),
            None => {}
        }
    }
}
