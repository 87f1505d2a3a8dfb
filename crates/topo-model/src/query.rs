//! Queries on a topology that take more than one look-up.

use crate::{CpuId, CpuSet, Level, LogicalIndex, Node, NodeId, Topology};

impl Topology {
    /// Every NUMA node in hwloc's logical order. A node comes after the nodes whose CPUs it
    /// contains, and nodes without CPUs come last.
    pub fn nodes_in_logical_order(&self) -> Vec<&Node> {
        let mut nodes = Vec::from_iter(self.nodes());
        nodes.sort_by_cached_key(|node| {
            let end = node.cpus.iter().filter_map(|cpu| self.position(cpu)).max();
            (end.unwrap_or(usize::MAX), node.cpus.len())
        });
        nodes
    }

    /// Which of a level's domains hold any of `cpus`, in logical order.
    pub fn indexes_in(&self, level: Level, cpus: &CpuSet) -> Vec<LogicalIndex> {
        let mut indexes: Vec<_> = cpus
            .iter()
            .filter_map(|cpu| self.index_of(level, cpu))
            .collect();
        indexes.sort_unstable();
        indexes.dedup();
        indexes
    }

    /// A CPU's package and its core, where cores count from 0 in each package.
    pub fn package_and_core(&self, cpu: CpuId) -> Option<(LogicalIndex, usize)> {
        let package = self.index_of(Level::Package, cpu)?;
        let first = self.cores_before(self.spans(Level::Package)[package.0].start);
        Some((package, self.index_of(Level::Core, cpu)?.0 - first))
    }

    fn cores_before(&self, position: usize) -> usize {
        self.spans(Level::Core)
            .partition_point(|span| span.end <= position)
    }

    /// Every node, from `from` itself to the farthest; none if there is no such node.
    ///
    /// Where distances tie or are unknown, nodes that share CPUs with `from` come first, then
    /// those in its package, then the lower id.
    pub fn nodes_by_distance(&self, from: NodeId) -> Vec<NodeId> {
        let Some(origin) = self.node(from) else {
            return Vec::new();
        };
        let package = |cpus: &CpuSet| self.index_of(Level::Package, cpus.first()?);
        let mut nodes: Vec<_> = self.nodes().iter().collect();
        nodes.sort_by_cached_key(|node| {
            (
                node.id != from,
                self.distance(from, node.id),
                node.cpus.is_disjoint(&origin.cpus),
                package(&node.cpus) != package(&origin.cpus),
            )
        });
        nodes.into_iter().map(|node| node.id).collect()
    }

    /// Whether an affinity restricts a task, by leaving out an allowed CPU. Isolated CPUs do not
    /// count, since no task starts on them, unless every allowed CPU is isolated.
    pub fn is_bound(&self, affinity: &CpuSet) -> bool {
        let ordinary = self.allowed_cpus() - self.isolated_cpus();
        let unbound = if ordinary.is_empty() {
            self.allowed_cpus()
        } else {
            &ordinary
        };
        !unbound.is_subset(affinity)
    }
}
