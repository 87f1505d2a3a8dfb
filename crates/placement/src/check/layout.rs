//! Checks the arenas and banks of one host.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::{CpuId, CpuSet, Level, MemoryKind, NodeId, NodeSet};

use super::memory::{capacity, overfull, totals};
use super::{Fault, Host};
use crate::{
    Arena, ArenaMemory, ArenaScope, ArenaSpec, BankSpec, Budget, ByteSize, Layout, LayoutFault,
    NodeChoice, Task,
};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    let Some(index) = host.tasks.first().map(|task| task.host) else {
        return;
    };
    let own: Vec<&Layout> = host
        .plan
        .layouts
        .iter()
        .filter(|layout| layout.is_on(index))
        .collect();
    let found = match own[..] {
        [] if host.job.arenas.is_none() && host.job.banks.is_none() => return,
        [layout] => Checker { host, layout }.faults(),
        _ => vec![LayoutFault::Count(own.len())],
    };
    faults.extend(
        found
            .into_iter()
            .map(|fault| Fault::Layout { host: index, fault }),
    );
}

#[derive(Clone, Copy)]
struct Checker<'a> {
    host: Host<'a>,
    layout: &'a Layout,
}

impl<'a> Checker<'a> {
    fn faults(self) -> Vec<LayoutFault> {
        let (job, layout) = (self.host.job, self.layout);
        let asked = job.arenas.as_ref();
        let differences = [
            ("arenas", asked.is_none() && !layout.arenas.is_empty()),
            ("banks", job.banks.is_none() && !layout.banks.is_empty()),
            (
                "huge pages",
                asked.and_then(|spec| spec.huge_pages) != layout.huge_pages,
            ),
            (
                "strictness",
                asked.is_some_and(|spec| spec.strict) != layout.strict,
            ),
            (
                "prefaulting",
                asked.is_some_and(|spec| spec.prefault) != layout.prefault,
            ),
            ("best effort", job.best_effort != layout.best_effort),
        ];
        let differing = differences.into_iter().filter(|&(_, differs)| differs);
        let mut faults: Vec<_> = differing
            .map(|(what, _)| LayoutFault::NotAsAsked(what.to_owned()))
            .collect();
        if layout.arenas.len() > Layout::MAX_ARENAS {
            faults.push(LayoutFault::TooManyArenas(layout.arenas.len()));
        } else if let Some(spec) = asked {
            let used: NodeSet = layout
                .arenas
                .iter()
                .flat_map(|arena| &arena.nodes)
                .collect();
            faults.extend(self.check_total(spec, &used));
            for (index, arena) in layout.arenas.iter().enumerate() {
                faults.extend(self.check_size(spec, index, arena));
                faults.extend(self.check_nodes(spec, index, arena));
                faults.extend(self.check_sharers(spec, index, arena));
                faults.extend(self.check_fallback(spec, &used, index, arena));
            }
            self.check_every_task_served(&mut faults);
        }
        if let Some(spec) = &job.banks {
            self.check_banks(spec, &mut faults);
            self.check_bank_groups(spec, &mut faults);
        }
        self.check_capacity(&mut faults);
        faults
    }

    fn task(self, local_rank: u32) -> Option<&'a Task> {
        self.host.tasks.get(local_rank as usize).copied()
    }

    /// The kind of a node that the job may use.
    fn kind(self, id: NodeId) -> Option<MemoryKind> {
        let topology = self.host.topology;
        let node = topology
            .node(id)
            .filter(|node| node.bytes != Some(0) && topology.allowed_nodes().contains(id))?;
        Some(node.kind.unwrap_or(MemoryKind::Dram))
    }

    fn names_nodes(self) -> bool {
        let job = self.host.job;
        !job.node_list.is_empty()
            || job
                .mem_policy
                .as_ref()
                .is_some_and(|request| request.nodes != NodeChoice::Own)
    }

    /// Whether a node can be used without asking for its kind.
    fn is_ordinary(self, id: NodeId) -> bool {
        self.kind(id)
            .is_some_and(|kind| kind != MemoryKind::Gpu || self.names_nodes())
    }

    /// The node on which a CPU's arena must be: its own, unless that is unusable or the job names
    /// other nodes.
    fn home(self, cpu: CpuId) -> Option<NodeId> {
        let home = NodeId(self.host.topology.domain_of(Level::Numa, cpu)?.os_id?);
        (self.is_ordinary(home) && !self.names_nodes()).then_some(home)
    }

    fn check_total(self, spec: &ArenaSpec, used: &NodeSet) -> Option<LayoutFault> {
        let (topology, layout) = (self.host.topology, self.layout);
        let planned = layout
            .arenas
            .iter()
            .fold(0, |sum: u64, arena| sum.saturating_add(arena.bytes));
        let (least, most) = match spec.budget {
            Budget::Bytes(ByteSize(budget)) => {
                let rounding = layout.page_bytes().saturating_mul(used.len().max(1) as u64);
                (budget.saturating_sub(rounding - 1), budget)
            }
            // The free memory at the time of planning is unknown, so only the upper limit can be
            // checked.
            Budget::Percent(percent) => {
                let reserved = layout.reserved_page();
                let allowed = topology
                    .nodes()
                    .iter()
                    .filter(|node| self.kind(node.id).is_some());
                let whole = allowed
                    .map(|node| capacity(node, reserved).unwrap_or(u64::MAX))
                    .fold(0, u64::saturating_add);
                let limit = topology.memory_limit().filter(|_| reserved.is_none());
                (
                    0,
                    (u128::from(whole.min(limit.unwrap_or(u64::MAX))) * u128::from(percent) / 100)
                        as u64,
                )
            }
        };
        (!(least..=most).contains(&planned)).then_some(LayoutFault::WrongTotal {
            planned: ByteSize(planned),
            budget: ByteSize(most),
        })
    }

    fn check_size(self, spec: &ArenaSpec, index: usize, arena: &Arena) -> Option<LayoutFault> {
        let page = self.layout.page_bytes();
        if arena.bytes == 0 || !arena.bytes.is_multiple_of(page) {
            return Some(LayoutFault::Misaligned {
                arena: index,
                bytes: ByteSize(arena.bytes),
                page: ByteSize(page),
            });
        }
        if spec.per == ArenaScope::Replica && arena.bytes != self.layout.arenas[0].bytes {
            return Some(LayoutFault::NotAsAsked("equal replicas".to_owned()));
        }
        let by_size = arena.bytes / spec.min_shard.unwrap_or(ArenaSpec::MIN_SHARD).0;
        let most = by_size
            .min(arena.cpus.len() as u64)
            .min(Layout::MAX_SHARDS.into())
            .max(1);
        (!(1..=most).contains(&arena.shards.into())).then_some(LayoutFault::WrongShards {
            arena: index,
            shards: arena.shards,
            most,
        })
    }

    fn check_nodes(self, spec: &ArenaSpec, index: usize, arena: &Arena) -> Option<LayoutFault> {
        let best_effort = self.host.job.best_effort;
        let only = matches!(spec.kind, Some(ArenaMemory::Only(_))) && !best_effort;
        let permitted = |node| {
            spec.kind
                .is_some_and(|memory| self.kind(node) == Some(memory.kind()))
                || (!only && self.is_ordinary(node))
        };
        let most = if spec.per == ArenaScope::Interleave {
            usize::MAX
        } else {
            1
        };
        if !(1..=most).contains(&arena.nodes.len()) || !arena.nodes.iter().all(permitted) {
            return Some(LayoutFault::WrongNodes {
                arena: index,
                nodes: arena.nodes.clone(),
            });
        }
        let mut homes = arena.cpus.iter().filter_map(|cpu| self.home(cpu));
        let home = homes.find(|&home| !arena.nodes.contains(home))?;
        (spec.kind.is_none() && !best_effort).then_some(LayoutFault::Remote { arena: index, home })
    }

    fn check_sharers(self, spec: &ArenaSpec, index: usize, arena: &Arena) -> Option<LayoutFault> {
        let mut theirs = CpuSet::new();
        let mut is_valid =
            !arena.cpus.is_empty() && arena.tasks.is_sorted_by(|one, next| one < next);
        for &rank in &arena.tasks {
            match self.task(rank).map(|task| self.host.cpus(task)) {
                Some(cpus) if !cpus.is_disjoint(&arena.cpus) => theirs |= cpus,
                _ => is_valid = false,
            }
        }
        let domain = |level, cpu| self.host.topology.index_of(level, cpu);
        is_valid &= arena.cpus.is_subset(&theirs)
            && match (spec.per, arena.cpus.first()) {
                (ArenaScope::Task, _) => arena.tasks.len() == 1,
                (ArenaScope::Group(level), Some(first)) => arena
                    .cpus
                    .iter()
                    .all(|cpu| domain(level, cpu) == domain(level, first)),
                _ => true,
            };
        (!is_valid).then_some(LayoutFault::WrongSharers { arena: index })
    }

    fn check_fallback(
        self,
        spec: &ArenaSpec,
        used: &NodeSet,
        index: usize,
        arena: &Arena,
    ) -> Option<LayoutFault> {
        let home = arena.nodes.first()?;
        let spills = !spec.strict && spec.per != ArenaScope::Replica;
        let others = if spills {
            used - &arena.nodes
        } else {
            NodeSet::new()
        };
        let is_valid = arena.fallback.len() == others.len()
            && arena.fallback.iter().copied().collect::<NodeSet>() == others
            && arena
                .fallback
                .is_sorted_by_key(|&node| self.host.topology.distance(home, node));
        (!is_valid).then_some(LayoutFault::WrongFallback { arena: index })
    }

    fn check_every_task_served(self, faults: &mut Vec<LayoutFault>) {
        let mut unserved: BTreeSet<u32> = (0..self.host.tasks.len() as u32).collect();
        for rank in self.layout.arenas.iter().flat_map(|arena| &arena.tasks) {
            unserved.remove(rank);
        }
        faults.extend(
            unserved
                .into_iter()
                .map(|local_rank| LayoutFault::Unserved { local_rank }),
        );
    }

    fn check_banks(self, spec: &BankSpec, faults: &mut Vec<LayoutFault>) {
        let rounded = |planned: u32, asked: u32| {
            planned.is_power_of_two() && (asked..2 * asked).contains(&planned)
        };
        let (count, buffers, buffer_bytes) = spec.shape();
        for (index, set) in self.layout.banks.iter().enumerate() {
            let padding = set.buffer_bytes.checked_sub(buffer_bytes);
            let is_padded = set.buffer_bytes.is_multiple_of(BankSpec::CACHE_LINE)
                && padding.is_some_and(|bytes| bytes < BankSpec::CACHE_LINE);
            if !(is_padded && rounded(set.banks, count) && rounded(set.buffers, buffers)) {
                faults.push(LayoutFault::WrongBanks { set: index });
            }
            let leader = set.tasks.first().and_then(|&rank| self.task(rank));
            let near = leader.is_some_and(|task| {
                self.host
                    .cpus(task)
                    .iter()
                    .any(|cpu| self.home(cpu).is_none_or(|home| home == set.node))
            });
            if !near || !self.is_ordinary(set.node) {
                faults.push(LayoutFault::MisplacedBanks {
                    set: index,
                    node: set.node,
                });
            }
        }
    }

    /// Checks that each task is in exactly one set of banks, together with its neighbours.
    fn check_bank_groups(self, spec: &BankSpec, faults: &mut Vec<LayoutFault>) {
        let mut sets_of: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for (index, set) in self.layout.banks.iter().enumerate() {
            for &rank in &set.tasks {
                sets_of.entry(rank).or_default().push(index);
            }
        }

        // Two tasks that each lie inside one domain must share a set exactly if it is the same
        // domain.
        let (mut set_of_domain, mut domain_of_set) = (BTreeMap::new(), BTreeMap::new());
        for (&task, local_rank) in self.host.tasks.iter().zip(0..) {
            let cpus = self.host.cpus(task);
            let domain = cpus
                .first()
                .and_then(|cpu| self.host.topology.domain_of(spec.per, cpu));
            let domain = domain
                .filter(|domain| cpus.is_subset(&domain.cpus))
                .and_then(|domain| domain.cpus.first());
            let is_valid = match (sets_of.remove(&local_rank).as_deref(), domain) {
                (Some(&[set]), Some(domain)) => {
                    *set_of_domain.entry(domain).or_insert(set) == set
                        && *domain_of_set.entry(set).or_insert(domain) == domain
                }
                (sets, _) => matches!(sets, Some([_])),
            };
            faults.extend((!is_valid).then_some(LayoutFault::WrongGroup { local_rank }));
        }
        faults.extend(
            sets_of
                .into_keys()
                .map(|local_rank| LayoutFault::WrongGroup { local_rank }),
        );
    }

    fn check_capacity(self, faults: &mut Vec<LayoutFault>) {
        let topology = self.host.topology;
        let totals = totals(self.host, self.layout.charges());
        faults.extend(overfull(self.host, &totals).map(|(node, taken, capacity)| {
            LayoutFault::NodeOverfull {
                node,
                taken,
                capacity,
            }
        }));
        let ordinary = totals
            .iter()
            .filter(|((_, page_size), _)| page_size.is_none());
        let taken = ordinary.fold(0, |sum: u64, (_, &bytes)| sum.saturating_add(bytes));
        if let Some(limit) = topology.memory_limit().filter(|&limit| taken > limit) {
            faults.push(LayoutFault::PastLimit {
                taken: ByteSize(taken),
                limit: ByteSize(limit),
            });
        }
    }
}
