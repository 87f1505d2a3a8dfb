//! The fifth pass: sets each task's memory policy and its NUMA nodes. Other passes also use this
//! file to find the memory nearest to a CPU.

use std::borrow::Cow;
use std::cell::OnceCell;

use pinfold_topo_model::{CpuId, CpuSet, Level, MemoryKind, Node, NodeId, NodeSet, Topology};

use super::{Context, Log, tree};
use crate::explain::Choice;
use crate::{NodeChoice, Note, Reason, Task};

/// Whether a policy can name the node.
pub(super) fn is_usable(topology: &Topology, node: &Node) -> bool {
    node.has_memory() && topology.allowed_nodes().contains(node.id)
}

/// The usable nodes of a kind. Without a kind, all except GPU memory, which a job must ask for.
pub(crate) fn usable_nodes(
    topology: &Topology,
    kind: Option<MemoryKind>,
) -> impl Iterator<Item = &Node> {
    topology.nodes().iter().filter(move |node| {
        let its_kind = node.kind.unwrap_or(MemoryKind::Dram);
        is_usable(topology, node)
            && kind.map_or(its_kind != MemoryKind::Gpu, |kind| kind == its_kind)
    })
}

/// The nodes that memory may spill to from `own`, nearest first. A node of unknown kind without
/// local CPUs is left out, because it may be GPU memory.
pub(crate) fn spill_nodes(topology: &Topology, own: &NodeSet) -> Vec<NodeId> {
    let known =
        usable_nodes(topology, None).filter(|node| node.kind.is_some() || !node.cpus.is_empty());
    let mut others: Vec<NodeId> = known
        .map(|node| node.id)
        .filter(|&id| !own.contains(id))
        .collect();
    others.sort_by_key(|&other| own.iter().map(|node| topology.distance(node, other)).min());
    others
}

/// The nearest usable nodes for each CPU, computed on first use.
pub(crate) struct NearestNodes<'a> {
    topology: &'a Topology,
    kind: Option<MemoryKind>,
    /// By the logical index of the CPU's own node. The last entry is for CPUs in no node.
    by_node: Vec<OnceCell<NodeSet>>,
}

impl<'a> NearestNodes<'a> {
    pub(crate) fn new(topology: &'a Topology, kind: Option<MemoryKind>) -> Self {
        Self {
            topology,
            kind,
            by_node: vec![OnceCell::new(); topology.domains(Level::Numa).len() + 1],
        }
    }

    pub(crate) fn to_cpu(&self, cpu: CpuId) -> &NodeSet {
        let own_node = self.topology.index_of(Level::Numa, cpu);
        let own_node = own_node.map_or(self.by_node.len() - 1, |index| index.0);
        self.by_node[own_node].get_or_init(|| self.search(cpu))
    }

    pub(crate) fn to_cpus(&self, cpus: &CpuSet) -> Cow<'_, NodeSet> {
        let Some(last) = cpus.last() else {
            return Cow::default();
        };
        let own_node = self.topology.domain_of(Level::Numa, last);
        if own_node.is_some_and(|own_node| cpus.is_subset(&own_node.cpus)) {
            return Cow::Borrowed(self.to_cpu(last));
        }
        Cow::Owned(cpus.iter().map(|cpu| self.to_cpu(cpu)).collect())
    }

    fn search(&self, cpu: CpuId) -> NodeSet {
        let topology = self.topology;
        let own_node = tree::node_of(topology, cpu);
        let candidates = || usable_nodes(topology, self.kind);
        if let Some(own_node) =
            own_node.filter(|&own_node| candidates().any(|node| node.id == own_node))
        {
            return own_node.into();
        }
        let remoteness = |node: &Node| {
            let distance = own_node.and_then(|own_node| topology.distance(own_node, node.id));
            (
                own_node.is_some() && !node.cpus.contains(cpu),
                distance,
                node.kind.unwrap_or(MemoryKind::Dram),
            )
        };
        let least = candidates().map(remoteness).min();
        candidates()
            .filter(|node| Some(remoteness(node)) == least)
            .map(|node| node.id)
            .collect()
    }
}

/// Sets the memory policy and nodes of tasks that have their CPUs.
pub(crate) fn set_policies(
    context: Context,
    tasks: &mut [Task],
    log: &mut Log,
) -> Result<(), Reason> {
    let Context { topology, job, .. } = context;
    let policy = job.policy();
    let own = NearestNodes::new(topology, None);
    let choice = (job.mem_policy.as_ref()).map_or(&NodeChoice::Own, |request| &request.nodes);
    let of_kind = match *choice {
        NodeChoice::Kind(kind) => Some(NearestNodes::new(topology, Some(kind))),
        _ => None,
    };
    let usable = || -> NodeSet {
        let nodes = topology.nodes().iter();
        let usable = nodes.filter(|node| is_usable(topology, node));
        usable.map(|node| node.id).collect()
    };
    let mut list = job.node_list.iter().cycle();

    for task in tasks.iter_mut() {
        let Some(cpus) = &task.cpus else { continue };
        let listed = list.next().or(match choice {
            NodeChoice::Listed(nodes) => Some(nodes),
            _ => None,
        });
        let nodes = match (listed, choice) {
            (Some(listed), _) => Cow::Owned(listed & &usable()),
            (None, NodeChoice::All) => {
                Cow::Owned(usable_nodes(topology, None).map(|node| node.id).collect())
            }
            (None, _) => of_kind.as_ref().unwrap_or(&own).to_cpus(cpus),
        };
        let lost = listed.filter(|&listed| *listed != *nodes);
        let emptied = nodes.is_empty() && policy.takes_nodes();
        if (lost.is_some() || emptied) && !job.best_effort {
            let asked =
                listed.map_or_else(|| choice.clone(), |nodes| NodeChoice::Listed(nodes.clone()));
            return Err(Reason::UnusableNodes {
                asked,
                usable: usable(),
            });
        }
        if let Some(listed) = lost {
            log.note(Note::DroppedNodes {
                nodes: listed - &nodes,
            });
        }
        if emptied {
            log.note(Note::DroppedPolicy { policy });
            task.memory.nodes |= &own.to_cpus(cpus);
        } else {
            task.memory.policy = policy;
            task.memory.nodes |= &nodes;
        }
    }
    let mut policies = tasks.iter().map(|task| task.memory.policy);
    log.choices.push(Choice::Memory {
        policy: policies.find(|&kept| kept == policy).unwrap_or_default(),
        nodes: job.node_list.is_empty().then(|| choice.clone()),
    });
    Ok(())
}
