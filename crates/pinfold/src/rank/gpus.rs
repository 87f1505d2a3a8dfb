//! Plans a host whose ranks each see only their own GPUs.
//!
//! Such ranks cannot share out what they see. So each plans a task for every GPU of the job on its
//! host, and takes the one that has its own.

use pinfold_launchers::{GpuBinding, Launch, Rank, SeeGpus};
use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, JobSpec, Plan, Task, plan};
use pinfold_topo_model::{Device, DeviceKind, GpuPartition, Topology, Vendor};

use super::Error;
use super::launched::Launched;
use crate::environment::Lookup;

const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";

/// A plan that all ranks arrive at.
pub(super) struct Agreed {
    /// The machine that it is for, if this rank sees another.
    pub(super) topology: Option<Topology>,
    pub(super) plan: Plan,
    /// Which of its tasks is this rank's.
    pub(super) index: usize,
}

impl Launched<'_> {
    /// Limits another launcher's flags to the GPUs that this rank sees, which all ranks must see.
    pub(super) fn show_gpus(&self, launch: &mut Launch, seen: &Topology) -> Result<(), Error> {
        match self.ranks.first().filter(|_| launch.needs_devices()) {
            Some(rank) if matches!(rank.gpus, GpuBinding::OwnOf(_) | GpuBinding::Overlapping) => {
                Err(Error::UnknownGpus(rank.launcher))
            }
            _ => Ok(launch.see_gpus(seen, self.variable)?),
        }
    }

    /// `None` if the ranks see the same GPUs.
    pub(super) fn around_own_gpus(
        &self,
        seen: &Topology,
        job: &JobSpec,
    ) -> Result<Option<Agreed>, Error> {
        let (Some(rank), Some(each)) = (self.ranks.first(), job.gpus) else {
            return Ok(None);
        };
        let own = || visible(seen, job, self.variable);
        match &rank.gpus {
            GpuBinding::Common => Ok(None),
            GpuBinding::Overlapping => Err(Error::UnknownGpus(rank.launcher)),
            GpuBinding::Torchrun => {
                let list = self
                    .launcher()
                    .and_then(|torchrun| torchrun.variable(CUDA_LIST));
                if list == (self.variable)(CUDA_LIST)
                    || job.share_devices
                    || own()?.len() != each as usize
                {
                    return Ok(None);
                }
                let of_torchrun = |name: &str| match name {
                    CUDA_LIST => list.clone(),
                    _ => (self.variable)(name),
                };
                let mut gpus = visible(seen, job, &of_torchrun)?;
                gpus.truncate(usize::from(rank.local_tasks.get()) * each as usize);
                agree(rank, seen, job, gpus, &own()?, true).map(Some)
            }
            GpuBinding::OwnOf(step) => {
                let own = own()?;
                if own.len() != each as usize {
                    return Err(Error::OtherGpuCount {
                        asked: each,
                        given: own.len(),
                    });
                }
                let whole = without_confinement(seen, &own)?;
                let machine = whole.as_ref().unwrap_or(seen);
                let all = Vec::from_iter(DeviceId::gpus(machine).map(|(id, _)| id));
                let gpus = match step {
                    Some(step) => step.iter().map(|&index| all.get(index).copied()).collect(),
                    None => Some(all),
                };
                let gpus = gpus.ok_or(Error::UnknownGpus(rank.launcher))?;
                let is_doubtful = DeviceId::gpus(seen)
                    .any(|(id, device)| own.contains(&id) && may_hide_partitions(device));
                let has_a_part =
                    step.is_none() && gpus.len() > own.len() * usize::from(rank.local_tasks.get());
                // With less than three quarters of the CPUs, Slurm has sized the step for its ranks.
                if has_a_part && 4 * seen.inherited_cpus().len() < 3 * seen.cpus().len() {
                    return by_local_rank(rank, seen, job, own).map(Some);
                }
                let agreed = match agree(rank, machine, job, gpus, &own, is_doubtful) {
                    Err(Error::Refused(_)) if has_a_part => {
                        return by_local_rank(rank, seen, job, own).map(Some);
                    }
                    agreed => agreed?,
                };
                Ok(Some(Agreed {
                    topology: whole,
                    ..agreed
                }))
            }
        }
    }
}

fn visible(topology: &Topology, job: &JobSpec, variable: Lookup) -> Result<Vec<DeviceId>, Error> {
    let mut job = job.clone();
    job.see_gpus(topology, variable)?;
    let all = || DeviceId::gpus(topology).map(|(id, _)| id).collect();
    Ok(job.gpu_list.unwrap_or_else(all))
}

/// Where two ranks could take the same GPUs for their `own`, each must have those of its number:
/// it is `in_order`.
fn agree(
    rank: &Rank,
    topology: &Topology,
    job: &JobSpec,
    gpus: Vec<DeviceId>,
    own: &[DeviceId],
    in_order: bool,
) -> Result<Agreed, Error> {
    let tasks = gpus.len() / own.len().max(1);
    if tasks < rank.local_tasks.get().into() {
        return Err(Error::UnknownGpus(rank.launcher));
    }
    let mut job = job.clone();
    (job.tasks, job.gpu_list) = (Some(tasks as u32), Some(gpus));
    job.tasks_per_host = Default::default();
    // Task r then gets entry r of the list.
    job.gpu_visibility = Some(GpuVisibility::All);
    let mut plan = plan(topology, &job)?;
    plan.job.gpu_visibility = Some(GpuVisibility::Own);

    let has_own = |task: &Task| {
        let mut gpus = task
            .devices
            .iter()
            .filter(|device| device.class() == DeviceClass::Gpu);
        gpus.all(|gpu| own.contains(&gpu.id()))
    };
    let index = plan.tasks.iter().position(has_own);
    let index = index.filter(|&index| !in_order || index == rank.local_rank as usize);
    let index = index.ok_or(Error::UnknownGpus(rank.launcher))?;
    Ok(Agreed {
        topology: None,
        plan,
        index,
    })
}

/// Divides the CPUs as if there were no GPUs, for a step whose other GPUs cannot be known.
fn by_local_rank(
    rank: &Rank,
    seen: &Topology,
    job: &JobSpec,
    own: Vec<DeviceId>,
) -> Result<Agreed, Error> {
    let mut without = job.clone();
    (without.gpus, without.gpu_list, without.gpu_visibility) = (None, None, None);
    without.require_linked = false;
    let (mut whole, index) = (plan(seen, &without)?, rank.local_rank as usize);
    let task = whole
        .tasks
        .get_mut(index)
        .ok_or(Error::NoTask(rank.local_rank))?;

    // The solver names this rank's GPUs, and notes if they are far from its CPUs.
    let mut alone = JobSpec::tasks(1);
    (alone.gpus, alone.gpu_list) = (job.gpus, Some(own));
    (alone.within, alone.device_near) =
        (task.cpus.clone().map(Into::into), job.device_near.clone());
    let alone = plan(seen, &alone)?;
    task.devices
        .extend(alone.tasks.into_iter().flat_map(|task| task.devices));
    whole.notes.extend(alone.notes);
    (whole.job.gpus, whole.job.gpu_list) = (alone.job.gpus, alone.job.gpu_list);
    Ok(Agreed {
        topology: None,
        plan: whole,
        index,
    })
}

/// A cgroup can show each of two ranks one partition of a GPU, and both then take it for the first.
fn may_hide_partitions(device: &Device) -> bool {
    let is_instinct = device.vendor == Some(Vendor::AMD) && device.kind == DeviceKind::Accel;
    is_instinct || device.partitions.iter().any(GpuPartition::is_mig_instance)
}

/// The machine with the GPUs that a cgroup hides, if there are any. What only their owners can read
/// is left out of all, so that every rank gets the same.
fn without_confinement(seen: &Topology, own: &[DeviceId]) -> Result<Option<Topology>, Error> {
    let devices = seen.devices().unwrap_or_default();
    if !devices.iter().any(|device| device.hidden) {
        return Ok(None);
    }
    let is_own = |device: &&Device| own.iter().any(|id| id.pci == device.pci);
    let partitions = devices
        .iter()
        .find(is_own)
        .map_or(1, |gpu| gpu.partitions.len());
    let mut facts = seen.description();
    facts.links.clear();
    let devices = facts.devices.iter_mut().flatten();
    for gpu in
        devices.filter(|device| device.computes() || (device.hidden && !device.is_integrated()))
    {
        (gpu.hidden, gpu.model) = (false, None);
        gpu.partitions = vec![GpuPartition::default(); partitions];
    }
    Ok(Some(Topology::new(facts)?))
}
