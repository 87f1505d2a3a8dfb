//! Memory policies and pages while a cgroup's nodes change.

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::NodeSet;

use super::Migrated;
use super::resize::Change;
use super::tree::Tree;
use crate::Pid;
use crate::error::Result;
use crate::journal::Journal;

/// Remaps a policy's nodes as Linux does when a cpuset changes from `old` to `new`: the n-th node
/// of `old` becomes the n-th of `new`, wrapping around.
fn remap(nodes: &NodeSet, old: &NodeSet, new: &NodeSet) -> NodeSet {
    let pairs = old.iter().zip(new.iter().cycle());
    pairs
        .filter_map(|(from, to)| nodes.contains(from).then_some(to))
        .collect()
}

impl Tree {
    /// Whether merely adding nodes would remap a member's policy. If a cpuset grows from node 1 to
    /// nodes 0-1, a bind to node 1 becomes a bind to node 0.
    pub(super) fn growth_would_rebind(&self, change: &Change, new: &NodeSet) -> bool {
        let old = &change.old.nodes;
        let members = change.members.iter();
        let mut bound = members.filter_map(|&process| self.remapped_nodes(process));
        old != new && old.is_subset(new) && bound.any(|nodes| remap(&nodes, old, new) != nodes)
    }

    /// The nodes of a process's policy, if it can be read and is one that the kernel remaps.
    fn remapped_nodes(&self, process: Pid) -> Option<NodeSet> {
        let Memory { policy, nodes } = self.backend.footprint(process).ok()?.policy;
        (policy.takes_nodes() && policy != MemoryPolicy::Prefer).then_some(nodes)
    }

    /// Removes the old nodes from each cgroup, children first.
    ///
    /// The kernel remaps a policy by position, but only moves pages off the removed nodes. So this
    /// also moves a bound process's pages to its remapped nodes. Pages that cannot be moved stay.
    pub(super) fn drop_nodes(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        for change @ Change {
            group, old, new, ..
        } in changes.iter().rev()
        {
            let (both, moves) = (&old.nodes | &new.nodes, self.page_moves(change));
            for (process, from, to) in &moves {
                let _ = self.backend.migrate_pages(*process, from, to);
            }
            self.change(
                journal,
                group.path.join(self.names().mems),
                &both,
                &new.nodes,
            )?;
            // The processes may have allocated more pages on the old nodes meanwhile.
            for (process, from, to) in &moves {
                let _ = self.backend.migrate_pages(*process, from, to);
            }
        }
        Ok(())
    }

    /// The processes whose policy a change remaps, each with the nodes that its pages must leave
    /// and those that they go to. Pages on a node that stays in the policy do not move. The
    /// cgroup must have both its old and its new nodes at this point.
    fn page_moves(&self, change: &Change) -> Vec<(Pid, NodeSet, NodeSet)> {
        let (old, new) = (&change.old.nodes, &change.new.nodes);
        if old == new {
            return Vec::new();
        }
        let both = old | new;
        let shifted = |&process| {
            let nodes = self.remapped_nodes(process)?;
            let (before, after) = (remap(&nodes, &both, old), remap(&nodes, &both, new));
            let (lost, gained) = (&before - &after, &after - &before);
            let to = if gained.is_empty() { after } else { gained };
            (!lost.is_empty()).then_some((process, lost, to))
        };
        change.members.iter().filter_map(shifted).collect()
    }

    /// Moves a process's pages to `nodes`, if its cgroup has those among its `allowed` nodes. A
    /// failure is no error: the result counts the bytes that stayed.
    pub(super) fn migrate(&self, process: Pid, nodes: NodeSet, allowed: &NodeSet) -> Migrated {
        let read_footprint = || self.backend.footprint(process).ok();
        let mut footprint = read_footprint();
        let resident = footprint
            .iter()
            .flat_map(|found| found.bytes.keys().copied());
        let elsewhere = &resident.collect() - &nodes;
        if !elsewhere.is_empty() && nodes.is_subset(allowed) {
            let _ = self.backend.migrate_pages(process, &elsewhere, &nodes);
            footprint = read_footprint();
        }
        let policy = footprint.as_ref().map(|found| &found.policy);
        Migrated {
            process,
            stray_bytes: footprint.as_ref().map(|found| {
                let misplaced = found
                    .bytes
                    .iter()
                    .filter(|(node, _)| !nodes.contains(**node));
                misplaced.map(|(_, bytes)| bytes).sum()
            }),
            stale_policy: policy
                .is_some_and(|own| own.policy.takes_nodes() && !own.nodes.is_subset(&nodes)),
            nodes,
        }
    }
}
