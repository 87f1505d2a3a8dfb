//! The memory that is still free for arenas and banks.

use pinfold_topo_model::NodeId;

use crate::ledger::Bytes;
use crate::solve::{Context, memory};
use crate::{Budget, ByteSize, Charge, Layout, Task};

/// What other jobs, other programs and the job's own tasks leave of each node and of the cgroup's
/// limit.
pub(super) struct FreeMemory<'a> {
    context: Context<'a>,
    /// The memory that is charged to this job so far. The kernel still counts it as free.
    charged: Bytes,
    cgroup: Option<u64>,
}

impl<'a> FreeMemory<'a> {
    pub(super) fn new(context: Context<'a>, tasks: &[Task]) -> Self {
        let mut free = Self {
            context,
            charged: Bytes::new(),
            cgroup: context.held.left_in_cgroup(context.topology),
        };
        tasks
            .iter()
            .flat_map(|task| &task.charges)
            .for_each(|&charge| free.take(charge));
        free
    }

    pub(super) fn take(&mut self, charge: Charge) {
        let charged = self
            .charged
            .entry((charge.node, charge.page_size))
            .or_default();
        *charged = charged.saturating_add(charge.bytes);
        if charge.page_size.is_none() {
            self.cgroup = self.cgroup.map(|left| left.saturating_sub(charge.bytes));
        }
    }

    /// How much of `free` the arenas may take. If they fault in their pages at once, they leave a
    /// margin.
    fn safe_amount(&self, free: u64) -> u64 {
        match &self.context.job.arenas {
            Some(spec) if spec.strict || spec.prefault => Layout::safe_to_prefault(free),
            _ => free,
        }
    }

    /// The free bytes of a node, or `None` if its size is unknown.
    pub(super) fn on_node(&self, id: NodeId, page_size: Option<ByteSize>) -> Option<u64> {
        let node = self
            .context
            .topology
            .node(id)
            .filter(|node| node.bytes.is_some())?;
        let available = match self.context.held.assume_idle {
            true => node.available_bytes().and(node.bytes),
            false => node.available_bytes(),
        };
        let available = available.filter(|_| page_size.is_none());
        let left = memory::unallocated(self.context, node, page_size)
            .min(available.map_or(u64::MAX, |free| self.safe_amount(free)));
        Some(left.saturating_sub(self.charged.get(&(id, page_size)).copied().unwrap_or(0)))
    }

    /// As [`on_node`](Self::on_node), except in a resize that keeps the arenas: they then get
    /// exactly what they had on the node.
    pub(super) fn for_arenas(&self, id: NodeId, page_size: Option<ByteSize>) -> Option<u64> {
        match self.context.kept_arenas {
            [] => self.on_node(id, page_size),
            kept => Some(
                kept.iter()
                    .filter(|kept| kept.node == id)
                    .map(|kept| kept.bytes)
                    .sum(),
            ),
        }
    }

    /// The job's budget or, in a resize that keeps the arenas, their total size.
    pub(super) fn budget(&self, asked: Budget) -> Budget {
        match self.context.kept_arenas {
            [] => asked,
            kept => Budget::Bytes(ByteSize(kept.iter().map(|kept| kept.bytes).sum())),
        }
    }

    /// What is left of the cgroup's limit, which does not count reserved huge pages.
    pub(super) fn in_cgroup(&self, page_size: Option<ByteSize>) -> Option<u64> {
        self.cgroup
            .filter(|_| page_size.is_none())
            .map(|left| self.safe_amount(left))
    }
}
