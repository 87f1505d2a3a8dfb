//! Binds a step's tasks to CPUs and memory.

use pinfold_topo_model::{CpuId, CpuSet, Level, NodeId, NodeSet, Topology};

use super::layout::lay_out;
use super::step::Step;
use super::{CpuBind, MemBind};
use crate::LaunchRefusal;
use crate::machine_view::ThreadRange;

pub(super) struct Binding {
    pub(super) bind: CpuBind,
    pub(super) cause: Cause,
}

/// What decided the binding. srun takes the first of these that names one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Flags,
    Node,
    Partition,
    Site,
    /// Automatic binding, by the step's counts of sockets, cores and threads.
    Counts,
    Autobind,
}

/// `of_nodes` is the `CpuBind` that all nodes have in common.
pub(super) fn binding(step: &Step, of_nodes: Option<&CpuBind>) -> Binding {
    let (srun, site) = (step.node.srun, step.node.srun.site());
    let candidates = [
        (srun.cpu_bind.clone(), Cause::Flags),
        (of_nodes.cloned(), Cause::Node),
        (step.node.settings.partition_bind.clone(), Cause::Partition),
        (site.cpu_bind.clone(), Cause::Site),
        (automatic(step).map(CpuBind::To), Cause::Counts),
        (site.autobind.map(CpuBind::To), Cause::Autobind),
    ];
    let found = candidates
        .into_iter()
        .find_map(|(bind, cause)| Some((bind?, cause)));
    let (bind, cause) = found.unwrap_or((CpuBind::None, Cause::Counts));
    Binding { bind, cause }
}

/// Each task's CPUs under a binding.
pub(super) fn cpus(step: &Step, bind: &CpuBind) -> Result<Vec<CpuSet>, LaunchRefusal> {
    let step_cpus = step.cpus();
    if matches!(bind, CpuBind::RankLdom | CpuBind::Ldoms(_)) && step.has_thread.contains(&false) {
        return Err(LaunchRefusal::PartialHost(step_cpus));
    }
    let list = match *bind {
        CpuBind::To(level) => lay_out(step, level).map(|tasks| widen(step, level, &tasks)),
        _ => {
            let view = &step.node.view;
            bind.list(view.topology, &view.cpus(view.whole()), step.tasks)
        }
    };
    let Some(list) = list else {
        return Ok(vec![step_cpus; step.tasks]);
    };
    if !matches!(bind, CpuBind::To(_)) {
        let outside = &list.iter().collect::<CpuSet>() - &step_cpus;
        if !outside.is_empty() {
            return Err(LaunchRefusal::OutsideStep {
                cpus: outside,
                step: step_cpus,
            });
        }
    }
    Ok(list.iter().cycle().take(step.tasks).cloned().collect())
}

impl CpuBind {
    /// The CPUs of each entry of a `map_`, `mask_` or `rank` binding. NUMA nodes are cut down to
    /// the CPUs `among`. `None` for a binding that lists nothing, such as `cores`.
    pub(crate) fn list(
        &self,
        topology: &Topology,
        among: &CpuSet,
        tasks: usize,
    ) -> Option<Vec<CpuSet>> {
        let mut domains: Vec<_> = topology.domains(Level::Numa).iter().collect();
        domains.sort_by_key(|domain| domain.os_id);
        // An "ldom" is a NUMA node. A number past the last one wraps around.
        let ldom = |number: usize| {
            let domain = domains.get(number % domains.len().max(1));
            domain.map_or(topology.cpus(), |domain| &domain.cpus) & among
        };
        let ldoms = |numbers: &NodeSet| {
            numbers
                .iter()
                .flat_map(|node| Vec::from_iter(&ldom(node.0 as usize)))
                .collect()
        };
        match self {
            Self::None | Self::To(_) => None,
            Self::Rank => Some((0..tasks as u32).map(|rank| CpuId(rank).into()).collect()),
            Self::RankLdom => Some((0..tasks).map(ldom).collect()),
            Self::Cpus(list) => Some(list.clone()),
            Self::Ldoms(list) => Some(list.iter().map(ldoms).collect()),
        }
    }
}

/// srun's automatic binding. It counts the CPUs that all tasks ask for, and binds to sockets, cores
/// or threads if the step has exactly that many of them. So 4 tasks of 2 CPUs on 8 cores are bound
/// to cores.
fn automatic(step: &Step) -> Option<Level> {
    let (srun, view) = (step.node.srun, &step.node.view);
    let touched = |domains: &[ThreadRange]| {
        domains
            .iter()
            .filter(|&span| step.has_thread[span.clone()].contains(&true))
            .count()
    };
    let whole_sockets = view.packages.iter().all(|socket| {
        step.has_thread[socket.clone()]
            .windows(2)
            .all(|pair| pair[0] == pair[1])
    });
    let lacks_threads = srun.spec_counts().is_some_and(|(_, threads)| threads > 0);
    let sockets = (whole_sockets || lacks_threads).then(|| touched(&view.packages));
    [
        (Level::Package, sockets),
        (Level::Core, Some(touched(&view.cores))),
        (Level::Thread, Some(step.threads().count())),
    ]
    .into_iter()
    .find(|&(_, count)| count == Some(step.tasks * step.cpus_per_task))
    .map(|(level, _)| level)
}

/// Extends each task's threads to the whole domains of `level` that they lie in.
fn widen(step: &Step, level: Level, tasks: &[Vec<usize>]) -> Vec<CpuSet> {
    let view = &step.node.view;
    let units = match level {
        Level::Package => view.packages.clone(),
        _ => view.domains(level),
    };
    // A task gets a whole NUMA node, even CPUs outside the step, unless a cgroup confines the step.
    // Other domains are cut down to the step.
    let allowed = if level == Level::Numa && !step.node.srun.site().constrains_cores {
        &step.node.usable
    } else {
        &step.has_thread
    };
    let unit = |&thread: &usize| {
        let unit = units.get(units.partition_point(|unit| unit.end <= thread));
        unit.filter(|unit| unit.contains(&thread))
            .cloned()
            .unwrap_or(thread..thread + 1)
    };
    let widened = |threads: &Vec<usize>| {
        let threads = threads.iter().flat_map(unit);
        view.cpus(threads.filter(|&thread| allowed[thread]))
    };
    tasks.iter().map(widened).collect()
}

/// Each task's NUMA nodes under `--mem-bind`. Empty if memory is not bound, or is bound to each
/// task's local nodes.
pub(super) fn memory(step: &Step, cpus: &[CpuSet]) -> Vec<NodeSet> {
    let (srun, topology) = (step.node.srun, step.node.view.topology);
    let with_memory = |&node: &NodeId| topology.node(node).is_some_and(|node| node.has_memory());
    let nearest_memory = |cpu| {
        let node = NodeId(topology.domain_of(Level::Numa, cpu)?.os_id?);
        (topology.nodes_by_distance(node).into_iter()).find(with_memory)
    };
    let own = |cpus: &CpuSet| cpus.iter().filter_map(nearest_memory).collect();
    let mut nodes: Vec<NodeSet> = match &srun.mem_bind {
        Some(MemBind::Local) if srun.prefer => cpus.iter().map(own).collect(),
        None | Some(MemBind::Local) => Vec::new(),
        Some(MemBind::Rank) => (0..step.tasks as u32)
            .map(|rank| NodeId(rank).into())
            .collect(),
        Some(MemBind::Nodes(list)) => list.iter().cycle().take(step.tasks).cloned().collect(),
    };
    if srun.prefer {
        nodes
            .iter_mut()
            .for_each(|nodes| *nodes = nodes.first().into_iter().collect());
    }
    nodes
}
