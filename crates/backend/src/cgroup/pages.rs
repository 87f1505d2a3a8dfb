//! Memory policies and pages while a group's nodes change.

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::NodeSet;

use super::Migrated;
use super::resize::Change;
use super::tree::{Result, Tree};
use crate::Pid;
use crate::journal::Journal;

/// What Linux makes of a policy's nodes when its cpuset's change: the n-th of `old` becomes the
/// n-th of `new`, wrapping around.
fn remap(nodes: &NodeSet, old: &NodeSet, new: &NodeSet) -> NodeSet {
    let pairs = old.iter().zip(new.iter().cycle());
    pairs
        .filter_map(|(from, to)| nodes.contains(from).then_some(to))
        .collect()
}

impl Tree {
    /// Gaining node 0 would turn a bind to node 1, the first of one, into a bind to node 0.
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

    /// The kernel remaps a policy by position, but moves pages only off the nodes that go. So a
    /// bound process's pages are sent to where its policy will point. As when the kernel moves
    /// pages, those that cannot be moved stay.
    pub(super) fn drop_nodes(&self, journal: &mut Journal, changes: &[Change]) -> Result<()> {
        for change @ Change {
            group, old, new, ..
        } in changes.iter().rev()
        {
            let (both, moves) = (&old.nodes | &new.nodes, self.page_moves(change));
            for (process, from, to) in &moves {
                let _ = self.backend.migrate_pages(*process, from, to);
            }
            self.change(journal, self.file(&group.path, "mems"), &both, &new.nodes)?;
            // The processes have gone on taking pages meanwhile.
            for (process, from, to) in &moves {
                let _ = self.backend.migrate_pages(*process, &(from - to), to);
            }
        }
        Ok(())
    }

    /// The processes whose policy a change shifts, with its old and new nodes. The group must have
    /// both sets of nodes.
    fn page_moves(&self, change: &Change) -> Vec<(Pid, NodeSet, NodeSet)> {
        let (old, new) = (&change.old.nodes, &change.new.nodes);
        if old == new {
            return Vec::new();
        }
        let both = old | new;
        let shifted = |&process| {
            let nodes = self.remapped_nodes(process)?;
            let (from, to) = (remap(&nodes, &both, old), remap(&nodes, &both, new));
            (from != to).then_some((process, from, to))
        };
        change.members.iter().filter_map(shifted).collect()
    }

    /// Moves a process's pages to `nodes`. What does not move, for whatever reason, is counted.
    pub(super) fn migrate(&self, process: Pid, nodes: NodeSet) -> Migrated {
        let look = || self.backend.footprint(process).ok();
        let mut footprint = look();
        let resident = footprint
            .iter()
            .flat_map(|found| found.bytes.keys().copied());
        let elsewhere = &resident.collect() - &nodes;
        if !elsewhere.is_empty() {
            let _ = self.backend.migrate_pages(process, &elsewhere, &nodes);
            footprint = look();
        }
        let policy = footprint.as_ref().map(|found| &found.policy);
        Migrated {
            process,
            stray_bytes: footprint.as_ref().map(|found| {
                let strays = found
                    .bytes
                    .iter()
                    .filter(|(node, _)| !nodes.contains(**node));
                strays.map(|(_, bytes)| bytes).sum()
            }),
            stale_policy: policy
                .is_some_and(|own| own.policy.takes_nodes() && !own.nodes.is_subset(&nodes)),
            nodes,
        }
    }
}
