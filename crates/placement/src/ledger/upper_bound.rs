//! A cheap upper bound on how many tasks of a job fit in what a ledger leaves free.
//!
//! It only counts free CPUs, memory and GPUs, and ignores where they are. A gang uses it to rank
//! hosts before it runs the solver on any.

use pinfold_topo_model::{CpuSet, DeviceId, Level, Node, Topology};

use super::Ledger;
use crate::solve::memory_policy::usable_nodes;
use crate::solve::{self, Context, memory};
use crate::{DeviceClass, JobSpec, NodeChoice};

impl Ledger {
    /// The CPUs that a job may use on the empty machine.
    pub(crate) fn permitted(topology: &Topology, job: &JobSpec) -> CpuSet {
        solve::permitted(topology, job).unwrap_or_default()
    }

    pub(crate) fn millicpus_left(&self, topology: &Topology, cpus: &CpuSet) -> u64 {
        self.held.millicpus_left(topology, cpus)
    }

    pub(crate) fn free_gpus(&self, topology: &Topology) -> impl Iterator<Item = DeviceId> {
        let gpus = DeviceClass::Gpu.on(topology);
        gpus.filter(|&id| self.held.hold_on(id).is_none())
    }

    /// An upper bound on the job's tasks, given its [`permitted`](Self::permitted) CPUs.
    pub(crate) fn max_tasks(&self, topology: &Topology, job: &JobSpec, permitted: &CpuSet) -> u32 {
        let free = permitted - &self.held.cpus;
        let mut most = match job.gpus.filter(|_| !job.share_devices) {
            Some(each) => self.free_gpus(topology).count() as u64 / u64::from(each),
            None => u64::MAX,
        };
        if most > 0 {
            most = most.min(self.max_tasks_by_cpus(topology, job, permitted, &free));
        }
        if most > 0 {
            most = most.min(self.max_tasks_by_memory(topology, job, &free));
        }
        most.try_into().unwrap_or(u32::MAX)
    }

    fn max_tasks_by_cpus(
        &self,
        topology: &Topology,
        job: &JobSpec,
        permitted: &CpuSet,
        free: &CpuSet,
    ) -> u64 {
        let required = job.require_one.filter(|_| !job.best_effort);
        let domains = required.iter().flat_map(|&level| topology.domains(level));
        let in_one = domains.map(|domain| self.millicpus_left(topology, &(&domain.cpus & free)));
        let millicpus = in_one
            .max()
            .unwrap_or_else(|| self.millicpus_left(topology, free));
        if let Some(each) = job.millicpus {
            return millicpus / u64::from(each);
        }
        let cpus = millicpus / u64::from(JobSpec::MILLICPUS_PER_CPU);
        let tasks = match (job.cores, job.cpus) {
            (Some(each), _) if cpus >= each.into() => {
                let (cores, narrowest) = whole_cores(topology, free, &(permitted - free));
                cores.min(cpus / narrowest) / u64::from(each)
            }
            (cores, threads) => cpus / u64::from(cores.or(threads).unwrap_or(1)),
        };
        let tasks_may_overlap = job.oversubscribe || !job.cpu_list.is_empty();
        if tasks > 0 && tasks_may_overlap {
            u64::MAX
        } else {
            tasks
        }
    }

    fn max_tasks_by_memory(&self, topology: &Topology, job: &JobSpec, free: &CpuSet) -> u64 {
        if job.demands().next().is_none() {
            return u64::MAX;
        }
        // Tasks whose memory must be on their own nodes can only use nodes that have a free CPU.
        let is_own = |node: &&Node| !node.home_cpus.is_disjoint(free);
        let homes = usable_nodes(topology, None).filter(is_own);
        let keeps_to_own = !job.may_spill()
            && job.node_list.is_empty()
            && job
                .mem_policy
                .iter()
                .all(|request| request.nodes == NodeChoice::Own)
            && free.is_subset(&homes.map(|node| &node.home_cpus).collect());
        let context = Context::new(topology, job, &self.held);
        let by_nodes = job.demands().map(|(page_size, each)| {
            let nodes = topology
                .nodes()
                .iter()
                .filter(|node| !keeps_to_own || is_own(node));
            let rooms = nodes.map(|node| memory::unallocated(context, node, page_size));
            rooms.fold(0, u64::saturating_add) / each
        });
        let limit = job.memory.zip(self.held.left_in_cgroup(topology));
        let by_limit = limit.map(|(each, left)| left / each.0);
        by_nodes.chain(by_limit).min().unwrap_or(u64::MAX)
    }
}

/// The number of cores with some `free` threads and no `held` one, and the fewest free threads of
/// such a core.
fn whole_cores(topology: &Topology, free: &CpuSet, held: &CpuSet) -> (u64, u64) {
    let (mut cores, mut narrowest, mut coreless) = (0, usize::MAX, free.len());
    for core in topology.spans(Level::Core) {
        let threads = &topology.order()[core.clone()];
        let width = threads.iter().filter(|&&cpu| free.contains(cpu)).count();
        coreless -= width;
        if width == threads.len() || (width > 0 && !threads.iter().any(|&cpu| held.contains(cpu))) {
            (cores, narrowest) = (cores + 1, narrowest.min(width));
        }
    }
    let narrowest = if coreless > 0 { 1 } else { narrowest };
    (cores + coreless as u64, narrowest as u64)
}
