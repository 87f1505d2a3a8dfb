//! Gives each group of neighbouring tasks a set of banks, on a node of its first task.

use pinfold_topo_model::NodeId;

use super::claims::ArenaNodes;
use super::free_memory::FreeMemory;
use crate::plan::task::sharing;
use crate::solve::Context;
use crate::{BankSet, BankSpec, ByteSize, Charge, LayoutError, Reason, Task};

/// A set of banks with the counts and sizes of `spec`. Its node and tasks are not filled in.
pub(super) fn set(spec: &BankSpec) -> BankSet {
    let (count, buffers, buffer_bytes) = spec.shape();
    BankSet {
        node: NodeId(0),
        tasks: Vec::new(),
        banks: count.next_power_of_two(),
        buffers: buffers.next_power_of_two(),
        buffer_bytes: buffer_bytes.next_multiple_of(BankSpec::CACHE_LINE),
    }
}

pub(super) fn lay_out(
    context: Context,
    spec: &BankSpec,
    tasks: &[Task],
    free: &mut FreeMemory,
) -> Result<Vec<BankSet>, Reason> {
    let topology = context.topology;
    let arena_nodes = ArenaNodes::new(context, None);
    let mut sets = Vec::new();
    // Tasks are indexed by local rank.
    for group in sharing(topology, spec.per, tasks) {
        let leader = &tasks[group[0] as usize];
        let cpus = leader.cpus.as_ref().unwrap_or(topology.inherited_cpus());
        let mut set = set(spec);
        let bytes = set.bytes();
        // The first of the leader's nodes that has room.
        let nodes = cpus.iter().flat_map(|cpu| {
            arena_nodes
                .of(leader, cpu)
                .iter()
                .map(move |node| (cpu, node))
        });
        let is_full = |node| free.on_node(node, None).is_some_and(|left| left < bytes);
        let first = nodes.min_by_key(|&(cpu, node)| (is_full(node), topology.position(cpu)));
        let (_, node) = first.ok_or(LayoutError::NoMemory)?;
        (set.node, set.tasks) = (node, group);
        let left = free
            .on_node(node, None)
            .into_iter()
            .chain(free.in_cgroup(None))
            .min();
        if let Some(left) = left.filter(|&left| left < bytes) {
            return Err(LayoutError::NoRoomForBanks {
                needed: ByteSize(bytes),
                node,
                available: ByteSize(left),
            }
            .into());
        }
        free.take(Charge {
            node,
            bytes,
            page_size: None,
        });
        sets.push(set);
    }
    Ok(sets)
}
