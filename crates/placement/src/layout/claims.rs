//! Finds which CPUs and tasks need an arena on which node.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, MemoryKind, NodeId, NodeSet};

use crate::solve::Context;
use crate::solve::memory_policy::{NearestNodes, spill_nodes};
use crate::{Arena, ArenaScope, NodeChoice, Task};

/// The weight of one CPU or task. It is large so that it can be divided among CPUs and nodes.
const UNIT_WEIGHT: u64 = 1 << 20;

/// The CPUs and tasks that would share one arena.
#[derive(Clone, Default)]
pub(super) struct Claim {
    pub(super) cpus: CpuSet,
    /// Ascending.
    pub(super) tasks: Vec<u32>,
    /// Its part of the budget is proportional to this.
    pub(super) weight: u64,
}

impl Claim {
    pub(super) fn merge(&mut self, other: &Self) {
        self.cpus |= &other.cpus;
        self.tasks.extend(&other.tasks);
        self.tasks.sort_unstable();
        self.tasks.dedup();
        self.weight += other.weight;
    }

    pub(super) fn into_arena(self, nodes: NodeSet, bytes: u64) -> Arena {
        Arena {
            nodes,
            bytes,
            cpus: self.cpus,
            tasks: self.tasks,
            ..Arena::default()
        }
    }
}

/// Claims by node, then by owner. The owner is a local rank or a domain's index, or 0 if each node
/// has one arena.
pub(super) type Claims = BTreeMap<NodeId, BTreeMap<usize, Claim>>;

/// Finds the nodes for the arenas and banks of a task's CPU.
pub(super) struct ArenaNodes<'a> {
    nearest: NearestNodes<'a>,
    /// Whether the job's memory policy names its nodes. Arenas then stay on those nodes too.
    pub(super) named: bool,
}

impl<'a> ArenaNodes<'a> {
    pub(super) fn new(context: Context<'a>, kind: Option<MemoryKind>) -> Self {
        let job = context.job;
        let chosen = job
            .mem_policy
            .as_ref()
            .is_some_and(|request| request.nodes != NodeChoice::Own);
        Self {
            nearest: NearestNodes::new(context.topology, kind),
            named: kind.is_none() && (chosen || !job.node_list.is_empty()),
        }
    }

    pub(super) fn of<'b>(&'b self, task: &'b Task, cpu: CpuId) -> &'b NodeSet {
        let nearest = self.nearest.to_cpu(cpu);
        let within = !nearest.is_empty() && nearest.is_subset(&task.memory.nodes);
        if self.named && !within {
            &task.memory.nodes
        } else {
            nearest
        }
    }
}

/// The claims of each CPU on its nearest nodes, of `kind` if there is one.
pub(super) fn nearest(
    context: Context,
    scope: ArenaScope,
    kind: Option<MemoryKind>,
    tasks: &[Task],
) -> Claims {
    let arena_nodes = ArenaNodes::new(context, kind);
    let mut claims = Claims::new();
    for task in tasks {
        let cpus = task
            .cpus
            .as_ref()
            .unwrap_or(context.topology.inherited_cpus());
        let weight = if scope == ArenaScope::Task {
            UNIT_WEIGHT / cpus.len().max(1) as u64
        } else {
            UNIT_WEIGHT
        };
        for cpu in cpus {
            let owner = match scope {
                ArenaScope::Task => task.local_rank as usize,
                ArenaScope::Group(level) => context
                    .topology
                    .index_of(level, cpu)
                    .map_or(usize::MAX, |index| index.0),
                _ => 0,
            };
            let nodes = if scope == ArenaScope::Interleave && arena_nodes.named {
                &task.memory.nodes
            } else {
                arena_nodes.of(task, cpu)
            };
            for node in nodes {
                let claim = claims.entry(node).or_default().entry(owner).or_default();
                if claim.cpus.insert(cpu) {
                    claim.weight += weight.div_ceil(nodes.len() as u64);
                }
                if claim.tasks.last() != Some(&task.local_rank) {
                    claim.tasks.push(task.local_rank);
                }
            }
        }
    }
    claims
}

/// The tiers for what the job's own nodes cannot hold: one for each other node, nearest first, with
/// all `claims` repeated on it.
pub(super) fn spill_tiers(context: Context, claims: &[Claims]) -> Vec<Claims> {
    let own: NodeSet = claims.iter().flat_map(Claims::keys).copied().collect();
    let mut owners: BTreeMap<usize, Claim> = BTreeMap::new();
    for (&owner, claim) in claims.iter().flat_map(Claims::values).flatten() {
        owners.entry(owner).or_default().merge(claim);
    }
    spill_nodes(context.topology, &own)
        .into_iter()
        .map(|node| Claims::from([(node, owners.clone())]))
        .collect()
}
