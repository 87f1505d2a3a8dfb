//! What torch.distributed needs of tasks that we start ourselves.

use std::collections::HashSet;
use std::net::SocketAddr;

use pinfold_placement::{DeviceClass, GpuVisibility, JobSpec, Plan, Task};
use pinfold_topo_model::{Topology, Vendor};

use crate::runtime::gpu_indexes;
use crate::variables::{Variables, ids};

/// A plan's job as its tasks are to see it under torch.distributed: each is shown the GPUs of all,
/// in the order of their `LOCAL_RANK`. A job that has chosen its visibility keeps that.
pub fn torch_job(topology: &Topology, plan: &Plan) -> JobSpec {
    let mut job = plan.job.clone();
    if job.has_gpus() && job.gpu_visibility.is_none() {
        let tasks = by_local_rank(topology, plan).into_iter();
        let (gpus, mut seen) = (
            tasks.flat_map(|task| ids(task, DeviceClass::Gpu)),
            HashSet::new(),
        );
        job.gpu_list = Some(gpus.filter(|&gpu| seen.insert(gpu)).collect());
        job.gpu_visibility = Some(GpuVisibility::All);
    }
    job
}

/// Tells `exec` and `pin_rank` in a task that `LOCAL_RANK` has its share already.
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
    // Under an outer torchrun, rank 0 would otherwise wait for that to listen.
    out.remove("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned());
    out
}

/// Level Zero cannot reorder its GPUs, so there the local ranks follow them.
fn by_local_rank<'a>(topology: &Topology, plan: &'a Plan) -> Vec<&'a Task> {
    let mut tasks = Vec::from_iter(&plan.tasks);
    let devices = topology.devices().unwrap_or_default();
    if devices
        .iter()
        .any(|gpu| gpu.computes() && gpu.vendor == Some(Vendor::INTEL))
    {
        let indexes = gpu_indexes(topology);
        let index = |gpu| indexes.get(&gpu).copied();
        tasks.sort_by_cached_key(|task| ids(task, DeviceClass::Gpu).into_iter().map(index).min());
    }
    tasks
}
