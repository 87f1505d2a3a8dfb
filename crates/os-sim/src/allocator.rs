//! What each node has left, and which node a policy picks.

use std::collections::BTreeMap;

use pinfold_backend::Pid;
use pinfold_backend::kernel::Errno;
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{HugePages, Id, Node, NodeId, NodeSet, Topology};

use crate::kernel::Kernel;
use crate::space::Page;

pub(crate) const PAGE: usize = 4096;

/// One node's memory.
#[derive(Clone, Debug)]
pub(crate) struct Bank {
    /// A node of unknown size is never full.
    pub(crate) available: Option<u64>,
    pub(crate) pools: Vec<HugePages>,
    pub(crate) weight: u8,
    /// Every node, in the order in which an allocation that starts here tries them.
    fallback: Vec<NodeId>,
}

impl Bank {
    /// Linux falls back by distance. Among equals it avoids lower nodes, nodes with CPUs, and
    /// nodes that others already try first.
    pub(crate) fn all_of(machine: &Topology) -> BTreeMap<NodeId, Self> {
        let nodes = machine.nodes();
        let mut load = vec![0; nodes.len()];
        let mut banks = BTreeMap::new();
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
            banks.insert(
                from.id,
                Self::of(from, order.iter().map(|&to| nodes[to].id).collect()),
            );
        }
        banks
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

    /// Brings the figures that a node has up to date.
    pub(crate) fn describe(&self, node: &mut Node) {
        if let Some((free, available)) = node.free_bytes.zip(self.available) {
            node.free_bytes = Some(free.min(available));
            node.reclaimable_bytes = node
                .reclaimable_bytes
                .map(|_| available.saturating_sub(free));
        }
        node.huge_pages.clone_from(&self.pools);
    }

    /// What is left of ordinary memory or of one pool, and what a page takes of it.
    fn stock(&mut self, bytes: u64, pooled: bool) -> Option<(&mut u64, u64)> {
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
pub(crate) struct Stored {
    pub(crate) memory: Memory,
    /// Whether it was asked for as a preference for several nodes, however few were allowed.
    prefers_many: bool,
}

impl Stored {
    /// Gives a bind or an interleave the nodes that have the same positions in `new` as its own
    /// had in `old`, wrapping around. A preference stays.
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

/// A policy worked out for one thread: for each slot of a cycle, the nodes to try in order.
pub(crate) struct Route {
    orders: Vec<Vec<NodeId>>,
    cycle: Vec<usize>,
    /// The bits of a page's number that choose its slot.
    mask: usize,
}

impl Route {
    pub(crate) fn nodes(&self, page_number: usize) -> &[NodeId] {
        let slot = (page_number & self.mask).checked_rem(self.cycle.len());
        slot.map_or(&[], |slot| &self.orders[self.cycle[slot]])
    }
}

impl Kernel {
    pub(crate) fn take(&mut self, node: NodeId, bytes: u64, pooled: bool) -> bool {
        match self
            .banks
            .get_mut(&node)
            .and_then(|bank| bank.stock(bytes, pooled))
        {
            Some((left, cost)) => left.checked_sub(cost).map(|rest| *left = rest).is_some(),
            None => !pooled,
        }
    }

    pub(crate) fn give_back(&mut self, node: NodeId, bytes: u64, pooled: bool) {
        if let Some((left, cost)) = self
            .banks
            .get_mut(&node)
            .and_then(|bank| bank.stock(bytes, pooled))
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

    /// What the kernel stores of a policy: only the nodes that the thread may use.
    pub(crate) fn admit(&self, thread: Pid, memory: &Memory) -> Result<Stored, Errno> {
        self.require_policy_support(memory)?;
        let mut stored = Stored::default();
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
        let stored = self.admit(thread, memory)?;
        self.threads
            .entry(thread)
            .and_modify(|thread| thread.policy = stored);
        Ok(())
    }

    fn by_distance(&self, from: NodeId, nodes: &NodeSet) -> Vec<NodeId> {
        let order = self.banks[&from].fallback.iter().copied();
        order.filter(|&node| nodes.contains(node)).collect()
    }

    pub(crate) fn route(&self, thread: Pid, stored: &Stored) -> Result<Route, Errno> {
        let Memory { policy, nodes } = stored.memory.clone();
        let allowed = &self.process_of(thread)?.1.cpuset.nodes;
        let cpu = self.cpu_of(thread);
        let housed = self
            .machine
            .nodes()
            .iter()
            .find(|node| cpu.is_some_and(|cpu| node.home_cpus.contains(cpu)));
        let home = housed.unwrap_or(&self.machine.nodes()[0]).id;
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
                let weights = nodes.iter().map(|node| self.banks[&node].weight.into());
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
        Ok(Route {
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
        if process == self.own {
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
        self.shift(
            process,
            &moves
                .map(|(source, target)| (source, vec![target]))
                .collect(),
        );
    }

    /// Empties a node that has gone offline into the nearest others.
    pub(crate) fn evacuate(&mut self, node: NodeId) {
        let processes: Vec<Pid> = self.processes.keys().copied().collect();
        for process in processes {
            let targets = self.by_distance(node, &self.processes[&process].cpuset.nodes);
            self.shift(process, &[(node, targets)].into());
        }
    }

    fn shift(&mut self, id: Pid, targets: &BTreeMap<NodeId, Vec<NodeId>>) {
        if id == self.own {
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
        let taken = self.banks[&node]
            .available
            .map_or(bytes, |left| bytes.min(left - left % PAGE as u64));
        self.take(node, taken, false);
        taken
    }

    /// Gives a process memory that has no addresses, and returns false if there is too little.
    pub(crate) fn grow(&mut self, thread: Pid, bytes: u64) -> Result<bool, Errno> {
        let route = self.route(thread, &self.thread(thread)?.policy)?;
        let (id, _) = self.process_of(thread)?;
        let (pages, slots) = (bytes.div_ceil(PAGE as u64), route.cycle.len() as u64);
        for slot in 0..slots {
            let mut needed =
                (pages / slots + u64::from(slot < pages % slots)).saturating_mul(PAGE as u64);
            for &node in route.nodes(slot as usize) {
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
