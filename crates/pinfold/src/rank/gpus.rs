//! Plans a host whose ranks each see only their own GPUs.
//!
//! Such ranks see different machines, so their plans would differ. Instead each rank plans tasks
//! for all of the job's GPUs on the host, and takes the task that has its own GPUs.

use pinfold_launchers::{GpuBinding, Launch, Rank, SeeGpus};
use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, JobSpec, Plan, Task, plan};
use pinfold_topo_model::{Device, DeviceKind, GpuPartition, Topology, Vendor};

use super::Error;
use super::launched::Launched;
use crate::environment::Lookup;

const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";

/// The plan that every rank of a host computes, and this rank's place in it.
pub(super) struct HostPlan {
    /// The machine that the plan is for, if that has GPUs which this rank cannot see.
    pub(super) topology: Option<Topology>,
    pub(super) plan: Plan,
    /// Which of its tasks is this rank's.
    pub(super) index: usize,
}

impl Launched<'_> {
    /// Limits another launcher's flags to the visible GPUs. Fails unless all ranks see the same
    /// ones.
    pub(super) fn limit_to_visible_gpus(
        &self,
        launch: &mut Launch,
        seen: &Topology,
    ) -> Result<(), Error> {
        match self.ranks.first().filter(|_| launch.needs_devices()) {
            Some(rank) if matches!(rank.gpus, GpuBinding::PerRank(_) | GpuBinding::Overlapping) => {
                Err(Error::UnknownGpus(rank.launcher))
            }
            _ => Ok(launch.see_gpus(seen, self.variable)?),
        }
    }

    /// The plan for ranks that each see their own GPUs; `None` if all ranks see the same ones.
    pub(super) fn plan_around_own_gpus(
        &self,
        seen: &Topology,
        job: &JobSpec,
    ) -> Result<Option<HostPlan>, Error> {
        let (Some(rank), Some(each)) = (self.ranks.first(), job.gpus) else {
            return Ok(None);
        };
        match &rank.gpus {
            GpuBinding::Common => Ok(None),
            GpuBinding::Overlapping => Err(Error::UnknownGpus(rank.launcher)),
            GpuBinding::Torchrun => self.plan_under_torchrun(rank, seen, job, each as usize),
            GpuBinding::PerRank(step) => {
                let own = visible(seen, job, self.variable)?;
                if own.len() != each as usize {
                    return Err(Error::OtherGpuCount {
                        asked: each,
                        given: own.len(),
                    });
                }
                plan_under_srun(rank, seen, job, own, step.as_deref()).map(Some)
            }
        }
    }

    /// With `--virtual-local-rank`, torchrun shows each worker only its own GPUs, and the job's are
    /// those that torchrun itself sees. `None` if this worker's list was not narrowed in that way.
    fn plan_under_torchrun(
        &self,
        rank: &Rank,
        seen: &Topology,
        job: &JobSpec,
        gpus_per_task: usize,
    ) -> Result<Option<HostPlan>, Error> {
        let list = (self.launcher()).and_then(|torchrun| torchrun.variable(CUDA_LIST));
        if list == (self.variable)(CUDA_LIST) || job.share_devices {
            return Ok(None);
        }
        let own = visible(seen, job, self.variable)?;
        if own.len() != gpus_per_task {
            return Ok(None);
        }
        let of_torchrun = |name: &str| match name {
            CUDA_LIST => list.clone(),
            _ => (self.variable)(name),
        };
        let mut gpus = visible(seen, job, &of_torchrun)?;
        gpus.truncate(usize::from(rank.local_tasks.get()) * gpus_per_task);
        plan_for_all_gpus(rank, seen, job, gpus, &own, true).map(Some)
    }
}

/// Plans under `srun --gpus-per-task`. `step` has the indexes of the step's GPUs on this host. If
/// Slurm does not give them, all of the host's GPUs are assumed.
fn plan_under_srun(
    rank: &Rank,
    seen: &Topology,
    job: &JobSpec,
    own: Vec<DeviceId>,
    step: Option<&[usize]>,
) -> Result<HostPlan, Error> {
    let whole = with_hidden_gpus(seen, &own)?;
    let machine = whole.as_ref().unwrap_or(seen);
    let all = Vec::from_iter(DeviceId::gpus(machine).map(|(id, _)| id));
    let gpus = match step {
        Some(step) => step.iter().map(|&index| all.get(index).copied()).collect(),
        None => Some(all),
    };
    let gpus = gpus.ok_or(Error::UnknownGpus(rank.launcher))?;
    let in_order =
        DeviceId::gpus(seen).any(|(id, device)| own.contains(&id) && may_hide_partitions(device));
    let has_unused_gpus =
        step.is_none() && gpus.len() > own.len() * usize::from(rank.local_tasks.get());
    // A step with less than three quarters of the host's CPUs was sized for its own ranks, so no
    // CPUs should be set aside for the other GPUs.
    if has_unused_gpus && 4 * seen.inherited_cpus().len() < 3 * seen.cpus().len() {
        return plan_by_local_rank(rank, seen, job, own);
    }
    match plan_for_all_gpus(rank, machine, job, gpus, &own, in_order) {
        Err(Error::Refused(_)) if has_unused_gpus => plan_by_local_rank(rank, seen, job, own),
        planned => Ok(HostPlan {
            topology: whole,
            ..planned?
        }),
    }
}

/// The GPUs that the variables leave visible to the job.
pub(super) fn visible(
    topology: &Topology,
    job: &JobSpec,
    variable: Lookup,
) -> Result<Vec<DeviceId>, Error> {
    let mut job = job.clone();
    job.see_gpus(topology, variable)?;
    let all = || DeviceId::gpus(topology).map(|(id, _)| id).collect();
    Ok(job.gpu_list.unwrap_or_else(all))
}

/// Plans as many tasks as `gpus` allow, and finds the task that has this rank's `own` GPUs. With
/// `in_order`, that task's index must be the local rank. Use it where two ranks could mistake the
/// same GPUs for their own.
fn plan_for_all_gpus(
    rank: &Rank,
    topology: &Topology,
    job: &JobSpec,
    gpus: Vec<DeviceId>,
    own: &[DeviceId],
    in_order: bool,
) -> Result<HostPlan, Error> {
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
    Ok(HostPlan {
        topology: None,
        plan,
        index,
    })
}

/// Divides the CPUs as if there were no GPUs, for a step whose other GPUs cannot be known.
fn plan_by_local_rank(
    rank: &Rank,
    seen: &Topology,
    job: &JobSpec,
    own: Vec<DeviceId>,
) -> Result<HostPlan, Error> {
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
    Ok(HostPlan {
        topology: None,
        plan: whole,
        index,
    })
}

/// Whether a device may have partitions that a cgroup hides. Two ranks can then each see one
/// partition, and both take theirs for the first.
fn may_hide_partitions(device: &Device) -> bool {
    let is_instinct = device.vendor == Some(Vendor::AMD) && device.kind == DeviceKind::Accel;
    is_instinct || device.partitions.iter().any(GpuPartition::is_mig_instance)
}

/// The machine including the GPUs that a cgroup hides, or `None` if none is hidden. Links and
/// models can be read only for a rank's own GPUs, so they are dropped for all. Every rank then gets
/// the same topology.
fn with_hidden_gpus(seen: &Topology, own: &[DeviceId]) -> Result<Option<Topology>, Error> {
    let devices = seen.devices().unwrap_or_default();
    if !devices.iter().any(|device| device.hidden) {
        return Ok(None);
    }
    let is_own = |device: &&Device| own.iter().any(|id| id.pci == device.pci);
    let partitions = devices
        .iter()
        .find(is_own)
        .map_or(1, |gpu| gpu.partitions.len());
    let mut description = seen.description();
    description.links.clear();
    let devices = description.devices.iter_mut().flatten();
    for gpu in
        devices.filter(|device| device.computes() || (device.hidden && !device.is_integrated()))
    {
        (gpu.hidden, gpu.model) = (false, None);
        gpu.partitions = vec![GpuPartition::default(); partitions];
    }
    Ok(Some(Topology::new(description)?))
}
