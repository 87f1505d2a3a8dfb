//! Each NUMA node's free memory, and memory policies as the kernel stores them.

use std::collections::BTreeMap;

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{HugePages, Node, NodeId, NodeSet, Topology};

pub(crate) const PAGE: usize = 4096;

/// One node's memory.
#[derive(Clone, Debug)]
pub(crate) struct NodeState {
    /// The free bytes of ordinary memory. It is `None` for a node of unknown size, which is never
    /// full.
    pub(crate) available: Option<u64>,
    pub(crate) pools: Vec<HugePages>,
    pub(crate) weight: u8,
    /// Every node, in the order in which an allocation that starts here tries them.
    pub(crate) fallback: Vec<NodeId>,
}

impl NodeState {
    /// Linux tries other nodes by distance. At equal distances it puts last the nodes with lower
    /// ids, those with CPUs, and those that other nodes already try first.
    pub(crate) fn all_of(machine: &Topology) -> BTreeMap<NodeId, Self> {
        let nodes = machine.nodes();
        let mut load = vec![0; nodes.len()];
        let mut node_states = BTreeMap::new();
        for from in nodes {
            let distance = |to: usize| {
                machine
                    .distance(from.id, nodes[to].id)
                    .unwrap_or(if nodes[to].id == from.id { 10 } else { 20 })
            };
            let mut order: Vec<usize> = (0..nodes.len()).collect();
            order.sort_by_cached_key(|&to| {
                let penalty =
                    u64::from(nodes[to].id < from.id) + u64::from(!nodes[to].home_cpus.is_empty());
                (
                    nodes[to].id != from.id,
                    u64::from(distance(to)) + penalty,
                    load[to],
                )
            });
            for pair in order
                .windows(2)
                .filter(|pair| distance(pair[0]) != distance(pair[1]))
            {
                load[pair[1]] += 1;
            }
            node_states.insert(
                from.id,
                Self::of(from, order.iter().map(|&to| nodes[to].id).collect()),
            );
        }
        node_states
    }

    fn of(node: &Node, fallback: Vec<NodeId>) -> Self {
        let pooled: u64 = node
            .huge_pages
            .iter()
            .map(|pool| pool.page_bytes.saturating_mul(pool.total))
            .fold(0, u64::saturating_add);
        Self {
            available: node
                .available_bytes()
                .or(node.bytes.map(|bytes| bytes.saturating_sub(pooled))),
            pools: node.huge_pages.clone(),
            weight: 1,
            fallback,
        }
    }

    /// Updates a node's free memory and huge pages in a description.
    pub(crate) fn describe(&self, node: &mut Node) {
        if let Some((free, available)) = node.free_bytes.zip(self.available) {
            node.free_bytes = Some(free.min(available));
            node.reclaimable_bytes = node
                .reclaimable_bytes
                .map(|_| available.saturating_sub(free));
        }
        node.huge_pages.clone_from(&self.pools);
    }

    /// The counter of free memory for a page of this size, and how much one page takes from it.
    /// That is bytes for ordinary memory, and pages for a huge-page pool.
    pub(crate) fn free_and_cost(&mut self, bytes: u64, pooled: bool) -> Option<(&mut u64, u64)> {
        if pooled {
            Some((
                &mut self
                    .pools
                    .iter_mut()
                    .find(|pool| pool.page_bytes == bytes)?
                    .free,
                1,
            ))
        } else {
            Some((self.available.as_mut()?, bytes))
        }
    }
}

/// A policy as the kernel keeps it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StoredPolicy {
    pub(crate) memory: Memory,
    /// Whether it was asked for as a preference for several nodes, however few were allowed.
    pub(crate) prefers_many: bool,
}

impl StoredPolicy {
    /// Remaps a bind or an interleave by position: the n-th node of `old` becomes the n-th of
    /// `new`, wrapping around. A preference does not change.
    pub(crate) fn rebind(&mut self, old: &NodeSet, new: &NodeSet) {
        let Memory { policy, nodes } = &mut self.memory;
        if *policy != MemoryPolicy::Prefer {
            let pairs = old.iter().zip(new.iter().cycle());
            *nodes = pairs
                .filter_map(|(from, to)| nodes.contains(from).then_some(to))
                .collect();
        }
    }
}
