//! The environment that torch.distributed needs in tasks that `pinfold run --torch` starts.

use std::collections::HashSet;
use std::net::SocketAddr;

use pinfold_placement::{DeviceClass, GpuVisibility, JobSpec, Plan, Task};
use pinfold_topo_model::{Topology, Vendor};

use crate::runtime::gpu_indexes;
use crate::variables::{Variables, device_ids};

/// The plan's job, changed so that every task sees the GPUs of all tasks in the order of their
/// `LOCAL_RANK`. A task's own GPU is then `cuda:LOCAL_RANK`. A job that sets `gpu_visibility` is
/// not changed.
pub fn torch_job(topology: &Topology, plan: &Plan) -> JobSpec {
    let mut job = plan.job.clone();
    if job.has_gpus() && job.gpu_visibility.is_none() {
        let tasks = by_local_rank(topology, plan).into_iter();
        let gpus = tasks.flat_map(|task| device_ids(task, DeviceClass::Gpu));
        let mut seen = HashSet::new();
        job.gpu_list = Some(gpus.filter(|&gpu| seen.insert(gpu)).collect());
        job.gpu_visibility = Some(GpuVisibility::All);
    }
    job
}

/// Tells `exec` and `pin_rank` inside a task that the task is placed already, although `LOCAL_RANK`
/// is set.
pub(crate) const PLACED: &str = "PINFOLD_TORCH";

/// What `torch.distributed.init_process_group` reads, for a task of a plan on one host.
/// Rank 0 listens at `master`.
pub fn torch_variables(
    topology: &Topology,
    plan: &Plan,
    task: &Task,
    master: SocketAddr,
) -> Variables {
    let tasks = by_local_rank(topology, plan);
    let local_rank = tasks.iter().position(|other| other.rank == task.rank);
    let mut out = Variables::default();
    out.set(PLACED, 1);
    out.set("RANK", task.rank);
    out.set("LOCAL_RANK", local_rank.unwrap_or_default());
    out.set("WORLD_SIZE", tasks.len());
    out.set("LOCAL_WORLD_SIZE", tasks.len());
    out.set("MASTER_ADDR", master.ip());
    out.set("MASTER_PORT", master.port());
    // An outer torchrun sets this, and rank 0 would then wait for torchrun to listen at `master`.
    out.remove("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned());
    out
}

/// The tasks in the order of `LOCAL_RANK`. Level Zero cannot reorder GPUs, so with Intel's GPUs the
/// tasks are sorted by their GPU's index.
fn by_local_rank<'a>(topology: &Topology, plan: &'a Plan) -> Vec<&'a Task> {
    let mut tasks = Vec::from_iter(&plan.tasks);
    let devices = topology.devices().unwrap_or_default();
    if devices
        .iter()
        .any(|gpu| gpu.computes() && gpu.vendor == Some(Vendor::INTEL))
    {
        let indexes = gpu_indexes(topology);
        let index = |gpu| indexes.get(&gpu).copied();
        tasks.sort_by_cached_key(|task| {
            device_ids(task, DeviceClass::Gpu)
                .into_iter()
                .map(index)
                .min()
        });
    }
    tasks
}
