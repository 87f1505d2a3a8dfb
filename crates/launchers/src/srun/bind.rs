//! Binds a step's tasks to CPUs and memory.

use pinfold_topo_model::{CpuId, CpuSet, Level, NodeId, NodeSet, Topology};

use super::layout::lay_out;
use super::step::Step;
use super::{CpuBind, MemBind};
use crate::LaunchRefusal;
use crate::shape::Span;

pub(super) struct Binding {
    pub(super) bind: CpuBind,
    pub(super) cause: Cause,
}

/// What can decide the binding, in the order in which srun asks.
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

/// Each task's CPUs.
pub(super) fn cpus(step: &Step, bind: &CpuBind) -> Result<Vec<CpuSet>, LaunchRefusal> {
    let held = step.cpus();
    if matches!(bind, CpuBind::RankLdom | CpuBind::Ldoms(_)) && step.held.contains(&false) {
        return Err(LaunchRefusal::PartialHost(held));
    }
    let list = match *bind {
        CpuBind::To(level) => lay_out(step, level).map(|tasks| widen(step, level, &tasks)),
        _ => {
            let shape = &step.node.shape;
            bind.list(shape.topology, &shape.cpus(shape.whole()), step.tasks)
        }
    };
    let Some(list) = list else {
        return Ok(vec![held; step.tasks]);
    };
    if !matches!(bind, CpuBind::To(_)) {
        let outside = &list.iter().collect::<CpuSet>() - &held;
        if !outside.is_empty() {
            return Err(LaunchRefusal::OutsideStep {
                cpus: outside,
                step: held,
            });
        }
    }
    Ok(list.iter().cycle().take(step.tasks).cloned().collect())
}

impl CpuBind {
    /// The CPUs of each entry, for the bindings that do not depend on the step.
    pub(crate) fn list(
        &self,
        topology: &Topology,
        among: &CpuSet,
        tasks: usize,
    ) -> Option<Vec<CpuSet>> {
        let mut homes: Vec<_> = topology.domains(Level::Numa).iter().collect();
        homes.sort_by_key(|home| home.os_id);
        let ldom = |number: usize| {
            &homes
                .get(number % homes.len().max(1))
                .map_or(topology.cpus(), |home| &home.cpus)
                .clone()
                & among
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

/// Binds to whatever the step has as many of as the tasks have CPUs.
fn automatic(step: &Step) -> Option<Level> {
    let (srun, shape) = (step.node.srun, &step.node.shape);
    let touched = |spans: &[Span]| {
        spans
            .iter()
            .filter(|&span| step.held[span.clone()].contains(&true))
            .count()
    };
    let whole_sockets = shape.packages.iter().all(|socket| {
        step.held[socket.clone()]
            .windows(2)
            .all(|pair| pair[0] == pair[1])
    });
    let lacks_threads = srun.specialises().is_some_and(|(_, threads)| threads > 0);
    let sockets = (whole_sockets || lacks_threads).then(|| touched(&shape.packages));
    [
        (Level::Package, sockets),
        (Level::Core, Some(touched(&shape.cores))),
        (Level::Thread, Some(step.threads().count())),
    ]
    .into_iter()
    .find(|&(_, count)| count == Some(step.tasks * step.cpus_per_task))
    .map(|(level, _)| level)
}

fn widen(step: &Step, level: Level, tasks: &[Vec<usize>]) -> Vec<CpuSet> {
    let shape = &step.node.shape;
    let units = match level {
        Level::Package => shape.packages.clone(),
        _ => shape.spans(level),
    };
    // A NUMA node is given whole, even beyond the step, unless a cgroup prevents that.
    let fence = if level == Level::Numa && !step.node.srun.site().confines {
        &step.node.usable
    } else {
        &step.held
    };
    let unit = |&thread: &usize| {
        let unit = units.get(units.partition_point(|unit| unit.end <= thread));
        unit.filter(|unit| unit.contains(&thread))
            .cloned()
            .unwrap_or(thread..thread + 1)
    };
    let widened = |threads: &Vec<usize>| {
        shape.cpus(
            threads
                .iter()
                .flat_map(unit)
                .filter(|&thread| fence[thread]),
        )
    };
    tasks.iter().map(widened).collect()
}

/// Each task's memory nodes; none where they are its own, or memory is not bound.
pub(super) fn memory(step: &Step, cpus: &[CpuSet]) -> Vec<NodeSet> {
    let (srun, topology) = (step.node.srun, step.node.shape.topology);
    let with_memory = |&node: &NodeId| topology.node(node).is_some_and(|node| node.has_memory());
    let home = |cpu| {
        topology
            .domain_of(Level::Numa, cpu)
            .and_then(|home| home.os_id)
            .map(NodeId)
    };
    let own = |cpus: &CpuSet| {
        cpus.iter()
            .filter_map(|cpu| {
                topology
                    .nodes_by_distance(home(cpu)?)
                    .into_iter()
                    .find(with_memory)
            })
            .collect()
    };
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
