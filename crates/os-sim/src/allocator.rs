//! Allocating and moving pages: which node a memory policy picks.

use std::collections::BTreeMap;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{Id, NodeId, NodeSet};

use crate::kernel::Kernel;
use crate::state::memory::{PAGE, StoredPolicy};
use crate::state::space::Page;

/// The nodes that a policy tries for one thread's pages, in order. An interleave cycles through
/// several orders, one for each slot.
pub(crate) struct NodeOrder {
    orders: Vec<Vec<NodeId>>,
    cycle: Vec<usize>,
    /// The bits of a page's number that choose its slot.
    mask: usize,
}

impl NodeOrder {
    pub(crate) fn nodes(&self, page_number: usize) -> &[NodeId] {
        let slot = (page_number & self.mask).checked_rem(self.cycle.len());
        slot.map_or(&[], |slot| &self.orders[self.cycle[slot]])
    }
}

impl Kernel {
    pub(crate) fn take(&mut self, node: NodeId, bytes: u64, pooled: bool) -> bool {
        match self
            .node_states
            .get_mut(&node)
            .and_then(|state| state.free_and_cost(bytes, pooled))
        {
            Some((left, cost)) => left.checked_sub(cost).map(|rest| *left = rest).is_some(),
            None => !pooled,
        }
    }

    pub(crate) fn give_back(&mut self, node: NodeId, bytes: u64, pooled: bool) {
        if let Some((left, cost)) = self
            .node_states
            .get_mut(&node)
            .and_then(|state| state.free_and_cost(bytes, pooled))
        {
            *left += cost;
        }
    }

    /// Takes a page from the first of `nodes` that has one.
    pub(crate) fn take_first(
        &mut self,
        nodes: &[NodeId],
        bytes: usize,
        pooled: bool,
    ) -> Option<NodeId> {
        nodes
            .iter()
            .copied()
            .find(|&node| self.take(node, bytes as u64, pooled))
    }

    /// Moves one of the real process's pages, and returns false if `nodes` are all full.
    pub(crate) fn relocate(&mut self, address: usize, page: Page, nodes: &[NodeId]) -> bool {
        let Some(node) = self.take_first(nodes, page.bytes, page.pooled) else {
            return false;
        };
        self.give_back(page.node, page.bytes as u64, page.pooled);
        self.space.pages.insert(address, Page { node, ..page });
        true
    }

    pub(crate) fn require_policy_support(&self, memory: &Memory) -> Result<(), Errno> {
        let since = match memory.policy {
            MemoryPolicy::Prefer if memory.nodes.len() != 1 => (5, 15),
            MemoryPolicy::Weighted => (6, 9),
            _ => (0, 0),
        };
        let too_wide = memory.policy.takes_nodes()
            && memory
                .nodes
                .last()
                .is_some_and(|node| node.0 >= NodeId::LIMIT);
        if self.release < since || too_wide {
            Err(Errno::EINVAL)
        } else {
            Ok(())
        }
    }

    /// Checks a policy, and narrows it to the nodes that the thread may use.
    pub(crate) fn validate_policy(
        &self,
        thread: Pid,
        memory: &Memory,
    ) -> Result<StoredPolicy, Errno> {
        self.require_policy_support(memory)?;
        let mut stored = StoredPolicy::default();
        stored.memory.policy = memory.policy;
        if memory.policy.takes_nodes() {
            stored.memory.nodes = &memory.nodes & &self.process_of(thread)?.1.cpuset.nodes;
            stored.prefers_many = memory.policy == MemoryPolicy::Prefer && memory.nodes.len() > 1;
            if stored.memory.nodes.is_empty() {
                return Err(Errno::EINVAL);
            }
        }
        Ok(stored)
    }

    pub(crate) fn policy(&self, thread: Pid) -> Result<Memory, Errno> {
        Ok(self.thread(thread)?.policy.memory.clone())
    }

    pub(crate) fn set_policy(&mut self, thread: Pid, memory: &Memory) -> Result<(), Errno> {
        let stored = self.validate_policy(thread, memory)?;
        self.threads
            .entry(thread)
            .and_modify(|thread| thread.policy = stored);
        Ok(())
    }

    fn by_distance(&self, from: NodeId, nodes: &NodeSet) -> Vec<NodeId> {
        let order = self.node_states[&from].fallback.iter().copied();
        order.filter(|&node| nodes.contains(node)).collect()
    }

    pub(crate) fn node_order(
        &self,
        thread: Pid,
        stored: &StoredPolicy,
    ) -> Result<NodeOrder, Errno> {
        let Memory { policy, nodes } = stored.memory.clone();
        let allowed = &self.process_of(thread)?.1.cpuset.nodes;
        let cpu = self.cpu_of(thread);
        let local = self
            .machine
            .nodes()
            .iter()
            .find(|node| cpu.is_some_and(|cpu| node.home_cpus.contains(cpu)));
        let home = local.unwrap_or(&self.machine.nodes()[0]).id;
        let orders = match policy {
            MemoryPolicy::Bind => vec![self.by_distance(home, &nodes)],
            MemoryPolicy::Prefer if stored.prefers_many => {
                vec![
                    [&nodes & allowed, allowed - &nodes]
                        .iter()
                        .flat_map(|part| self.by_distance(home, part))
                        .collect(),
                ]
            }
            _ if policy.takes_nodes() => nodes
                .iter()
                .map(|node| self.by_distance(node, allowed))
                .collect(),
            _ => vec![self.by_distance(home, allowed)],
        };
        let cycle = match policy {
            MemoryPolicy::Weighted => {
                let weights = nodes
                    .iter()
                    .map(|node| self.node_states[&node].weight.into());
                weights
                    .enumerate()
                    .flat_map(|(slot, weight)| std::iter::repeat_n(slot, weight))
                    .collect()
            }
            _ => (0..orders.len()).collect(),
        };
        let mask = if self.release < (6, 7) {
            u32::MAX as usize
        } else {
            usize::MAX
        };
        Ok(NodeOrder {
            orders,
            cycle,
            mask,
        })
    }

    pub(crate) fn resident(&self, process: Pid) -> BTreeMap<NodeId, u64> {
        let mut resident = self
            .processes
            .get(&process)
            .map(|process| process.resident.clone())
            .unwrap_or_default();
        if process == self.real_process {
            for page in self.space.pages.values() {
                *resident.entry(page.node).or_default() += page.bytes as u64;
            }
        }
        resident.retain(|_, bytes| *bytes > 0);
        resident
    }

    /// Moves pages from the n-th node of `from` to the n-th of `to`, wrapping around. Between sets
    /// of different sizes, pages that are already within `to` stay.
    pub(crate) fn migrate(&mut self, process: Pid, from: &NodeSet, to: &NodeSet) {
        let stays = |node| from.len() != to.len() && to.contains(node);
        let pairs = from.iter().zip(to.iter().cycle());
        let moves = pairs.filter(|&(source, target)| source != target && !stays(source));
        self.move_pages(
            process,
            &moves
                .map(|(source, target)| (source, vec![target]))
                .collect(),
        );
    }

    /// Moves the pages of a node that has gone offline to the nearest other nodes.
    pub(crate) fn evacuate(&mut self, node: NodeId) {
        let processes: Vec<Pid> = self.processes.keys().copied().collect();
        for process in processes {
            let targets = self.by_distance(node, &self.processes[&process].cpuset.nodes);
            self.move_pages(process, &[(node, targets)].into());
        }
    }

    fn move_pages(&mut self, id: Pid, targets: &BTreeMap<NodeId, Vec<NodeId>>) {
        if id == self.real_process {
            for (address, page) in self.space.pages_in(0..usize::MAX) {
                targets
                    .get(&page.node)
                    .map(|nodes| self.relocate(address, page, nodes));
            }
        }
        let mut after = BTreeMap::<NodeId, u64>::new();
        for (source, mut bytes) in self.processes[&id].resident.clone() {
            for &target in targets.get(&source).into_iter().flatten() {
                let moved = self.take_up_to(target, bytes);
                self.give_back(source, moved, false);
                *after.entry(target).or_default() += moved;
                bytes -= moved;
            }
            *after.entry(source).or_default() += bytes;
        }
        self.processes
            .entry(id)
            .and_modify(|process| process.resident = after);
    }

    pub(crate) fn take_up_to(&mut self, node: NodeId, bytes: u64) -> u64 {
        let taken = self.node_states[&node]
            .available
            .map_or(bytes, |left| bytes.min(left - left % PAGE as u64));
        self.take(node, taken, false);
        taken
    }

    /// Allocates memory for a thread's process, counted by node and without addresses. Returns
    /// false if the nodes or the cgroup's limit are too small.
    pub(crate) fn grow(&mut self, thread: Pid, bytes: u64) -> Result<bool, Errno> {
        let node_order = self.node_order(thread, &self.thread(thread)?.policy)?;
        let (id, _) = self.process_of(thread)?;
        let (pages, slots) = (bytes.div_ceil(PAGE as u64), node_order.cycle.len() as u64);
        for slot in 0..slots {
            let mut needed =
                (pages / slots + u64::from(slot < pages % slots)).saturating_mul(PAGE as u64);
            for &node in node_order.nodes(slot as usize) {
                let taken = self.take_up_to(node, needed);
                needed -= taken;
                self.processes.entry(id).and_modify(|process| {
                    let resident = process.resident.entry(node).or_default();
                    *resident = resident.saturating_add(taken);
                });
            }
            if needed > 0 {
                return Ok(false);
            }
        }
        Ok(!self.exceeds_memory_limit(id))
    }
}
