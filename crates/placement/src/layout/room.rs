//! The memory that a layout can have.

use pinfold_topo_model::NodeId;

use crate::ledger::Bytes;
use crate::solve::{Context, memory};
use crate::{Budget, ByteSize, Charge, Layout, Task};

/// What other jobs, other programs and the job's own tasks leave of each node and of the cgroup.
pub(super) struct Room<'a> {
    context: Context<'a>,
    /// The memory that the job has been given so far, which is not in use yet.
    promised: Bytes,
    cgroup: Option<u64>,
}

impl<'a> Room<'a> {
    pub(super) fn new(context: Context<'a>, tasks: &[Task]) -> Self {
        let mut room = Self {
            context,
            promised: Bytes::new(),
            cgroup: context.held.left_in_cgroup(context.topology),
        };
        tasks
            .iter()
            .flat_map(|task| &task.charges)
            .for_each(|&charge| room.take(charge));
        room
    }

    pub(super) fn take(&mut self, charge: Charge) {
        let promised = self
            .promised
            .entry((charge.node, charge.page_size))
            .or_default();
        *promised = promised.saturating_add(charge.bytes);
        if charge.page_size.is_none() {
            self.cgroup = self.cgroup.map(|left| left.saturating_sub(charge.bytes));
        }
    }

    /// What can be had of so many free bytes.
    fn usable(&self, free: u64) -> u64 {
        match &self.context.job.arenas {
            Some(spec) if spec.strict || spec.prefault => Layout::safe_to_prefault(free),
            _ => free,
        }
    }

    /// What is left on a node; `None` where its size is unknown.
    pub(super) fn on(&self, id: NodeId, page_size: Option<ByteSize>) -> Option<u64> {
        let node = self
            .context
            .topology
            .node(id)
            .filter(|node| node.bytes.is_some())?;
        let available = match self.context.held.idle {
            true => node.available_bytes().and(node.bytes),
            false => node.available_bytes(),
        };
        let available = available.filter(|_| page_size.is_none());
        let left = memory::room(self.context, node, page_size)
            .min(available.map_or(u64::MAX, |free| self.usable(free)));
        Some(left.saturating_sub(self.promised.get(&(id, page_size)).copied().unwrap_or(0)))
    }

    /// As [`on`](Self::on), but arenas whose pages stay have just what they had on each node.
    pub(super) fn for_arenas(&self, id: NodeId, page_size: Option<ByteSize>) -> Option<u64> {
        match self.context.kept_arenas {
            [] => self.on(id, page_size),
            kept => Some(
                kept.iter()
                    .filter(|kept| kept.node == id)
                    .map(|kept| kept.bytes)
                    .sum(),
            ),
        }
    }

    /// The budget that a job asks for or, if its arenas' pages stay, what they come to.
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
            .map(|left| self.usable(left))
    }
}
