//! Divides a job's budget into arenas.
//!
//! [`claims`] finds which CPUs want memory on which node. The nodes form *tiers* that are filled in
//! order, such as HBM, then DRAM, then remote nodes. Within a tier, the budget is divided by weight
//! among the nodes, and then among the claims on each node.

use std::collections::BTreeMap;

use pinfold_topo_model::{NodeId, NodeSet, Topology};

use super::claims::{self, Claim, Claims};
use super::divide::by_weight;
use super::free_memory::FreeMemory;
use crate::explain::Choice;
use crate::solve::Context;
use crate::solve::Log;
use crate::solve::memory_policy::usable_nodes;
use crate::{
    Arena, ArenaMemory, ArenaScope, ArenaSpec, Budget, ByteSize, Layout, LayoutError, Note, Reason,
    Task,
};

/// The arenas that `spec` asks for, in the page size of `layout`.
pub(super) fn lay_out(
    context: Context,
    spec: &ArenaSpec,
    layout: &Layout,
    tasks: &[Task],
    free: &FreeMemory,
    log: &mut Log,
) -> Result<Vec<Arena>, Reason> {
    let divider = Divider {
        topology: context.topology,
        scope: scope(context, spec, log)?,
        free,
        page: layout.page_bytes(),
        reserved: layout.reserved_page(),
    };
    let mut tiers = tiers(context, spec, divider.scope, tasks, log)?;
    let own_tiers = tiers.len();
    let budget = divider.budget(free.budget(spec.budget), &tiers)?;
    if context.job.best_effort && !divider.scope.is_even() && !spec.strict {
        tiers.extend(claims::spill_tiers(context, &tiers));
    }
    let pages = budget.0 / divider.page;
    let free_pages = divider.pages_in(&tiers);
    if pages > free_pages {
        return Err(LayoutError::TooLittleMemory {
            needed: budget,
            nodes: nodes_of(&tiers),
            available: ByteSize(free_pages * divider.page),
            page_size: divider.reserved,
        }
        .into());
    }

    let (mut arenas, mut left) = (Vec::new(), pages);
    for (tier, claims) in tiers.into_iter().enumerate() {
        let share = left.min(divider.pages_in(std::slice::from_ref(&claims)));
        left -= share;
        if tier >= own_tiers && share > 0 {
            log.note(Note::ArenasSpilled {
                bytes: ByteSize(share * divider.page),
                nodes: claims.keys().copied().collect(),
            });
        }
        let of_tier = divider.divide(share, claims).into_iter();
        arenas.extend(of_tier.filter(|arena| arena.bytes > 0));
    }
    require_page_per_task(&arenas, tasks, budget, divider.page)?;
    set_shards_and_fallbacks(context.topology, spec, &mut arenas);
    log.choices.push(Choice::Arenas {
        count: arenas.len(),
        bytes: ByteSize(arenas.iter().map(|arena| arena.bytes).sum()),
        per: divider.scope,
    });
    Ok(arenas)
}

fn scope(context: Context, spec: &ArenaSpec, log: &mut Log) -> Result<ArenaScope, Reason> {
    match spec.per {
        ArenaScope::Group(level) if context.topology.domains(level).is_empty() => {
            if !context.job.best_effort {
                return Err(Reason::NoSuchLevel(level));
            }
            log.note(Note::DroppedLevel { level });
            Ok(ArenaScope::Node)
        }
        scope => Ok(scope),
    }
}

/// The claims on each kind of memory that the job may use. A tier is filled before the next.
fn tiers(
    context: Context,
    spec: &ArenaSpec,
    scope: ArenaScope,
    tasks: &[Task],
    log: &mut Log,
) -> Result<Vec<Claims>, Reason> {
    let ordinary = || claims::nearest(context, scope, None, tasks);
    let Some(memory) = spec.kind else {
        return Ok(vec![ordinary()]);
    };
    let kind = memory.kind();
    if usable_nodes(context.topology, Some(kind)).next().is_none() {
        if memory == ArenaMemory::Only(kind) && !context.job.best_effort {
            return Err(LayoutError::NoSuchMemory(kind).into());
        }
        log.note(Note::DroppedMemoryKind { kind });
        return Ok(vec![ordinary()]);
    }
    let mut tiers = vec![claims::nearest(context, scope, Some(kind), tasks)];
    // Replicas and interleaved arenas need equal parts on all nodes, so they use only one kind of
    // memory.
    if memory == ArenaMemory::First(kind) && !scope.is_even() {
        let mut rest = ordinary();
        rest.retain(|node, _| !tiers[0].contains_key(node));
        tiers.push(rest);
    }
    Ok(tiers)
}

fn nodes_of(tiers: &[Claims]) -> NodeSet {
    tiers.iter().flat_map(Claims::keys).copied().collect()
}

struct Divider<'a> {
    topology: &'a Topology,
    scope: ArenaScope,
    free: &'a FreeMemory<'a>,
    page: u64,
    reserved: Option<ByteSize>,
}

impl Divider<'_> {
    fn pages_on(&self, node: NodeId) -> u64 {
        self.free
            .for_arenas(node, self.reserved)
            .unwrap_or(u64::MAX)
            / self.page
    }

    fn pages_in(&self, tiers: &[Claims]) -> u64 {
        let nodes = nodes_of(tiers);
        let pages = nodes.iter().map(|node| self.pages_on(node));
        let sum = if self.scope.is_even() {
            pages.min().unwrap_or(0) * nodes.len() as u64
        } else {
            pages.sum()
        };
        sum.min(u64::MAX / self.page)
    }

    fn budget(&self, budget: Budget, tiers: &[Claims]) -> Result<ByteSize, LayoutError> {
        let limit = self.free.in_cgroup(self.reserved);
        match budget {
            Budget::Bytes(needed) => match limit.filter(|&limit| needed.0 > limit) {
                Some(limit) => Err(LayoutError::PastLimit {
                    needed,
                    available: ByteSize(limit),
                }),
                None => Ok(needed),
            },
            Budget::Percent(percent) => {
                let nodes = nodes_of(tiers);
                let unknown = nodes
                    .iter()
                    .find(|&node| self.free.for_arenas(node, self.reserved).is_none());
                if let (Some(node), None) = (unknown, limit) {
                    return Err(LayoutError::UnknownSize(node));
                }
                let whole = (self.pages_in(tiers) * self.page).min(limit.unwrap_or(u64::MAX));
                if whole < self.page {
                    return Err(LayoutError::TooLittleMemory {
                        needed: ByteSize(self.page),
                        nodes,
                        available: ByteSize(whole),
                        page_size: self.reserved,
                    });
                }
                Ok(ByteSize(
                    (u128::from(whole) * u128::from(percent) / 100) as u64,
                ))
            }
        }
    }

    /// Divides `pages`, which fit, among nodes and then among the claims on each.
    fn divide(&self, pages: u64, claims: Claims) -> Vec<Arena> {
        let shares = if self.scope.is_even() {
            vec![pages / claims.len().max(1) as u64; claims.len()]
        } else {
            by_weight(pages, &self.weights_and_limits(&claims))
        };
        if self.scope == ArenaScope::Interleave {
            let mut all = Claim::default();
            claims
                .values()
                .flat_map(|owners| owners.values())
                .for_each(|claim| all.merge(claim));
            return vec![all.into_arena(
                claims.into_keys().collect(),
                shares.iter().sum::<u64>() * self.page,
            )];
        }
        let on_node = |((node, owners), share): ((NodeId, BTreeMap<usize, Claim>), u64)| {
            let recipients: Vec<_> = owners.values().map(|claim| (claim.weight, share)).collect();
            let parts = owners.into_values().zip(by_weight(share, &recipients));
            parts.map(move |(claim, pages)| claim.into_arena(node.into(), pages * self.page))
        };
        claims.into_iter().zip(shares).flat_map(on_node).collect()
    }

    /// Each node's weight and free pages. With one arena per node, the weight is the node's size
    /// times the fraction of its CPUs that the job has. Using the size instead of the free memory
    /// gives equal nodes equal arenas. Otherwise the weight is that of the node's claims.
    fn weights_and_limits(&self, claims: &Claims) -> Vec<(u64, u64)> {
        let by_claims =
            |node: &NodeId| claims[node].values().map(|claim| claim.weight).sum::<u64>();
        let sizes = claims
            .keys()
            .filter_map(|&id| self.topology.node(id)?.bytes);
        let largest = sizes.max().unwrap_or(0);
        // The kernel and the firmware reserve more of some nodes than of others. So a node within
        // an eighth of the largest counts as equally large.
        let nominal = |bytes: u64| {
            if bytes >= largest - largest / 8 {
                largest
            } else {
                bytes
            }
        };
        let by_size = |id: &NodeId| {
            let node = self
                .topology
                .node(*id)
                .filter(|_| self.scope == ArenaScope::Node)?;
            let size = match self.reserved {
                Some(size) => node
                    .huge_pages
                    .iter()
                    .find(|pool| pool.page_bytes == size.0)
                    .map_or(0, |pool| pool.total.saturating_mul(size.0)),
                None => nominal(node.bytes?),
            };
            let cpus = &claims[id].values().next()?.cpus;
            let part = u128::from(size) * cpus.len() as u128 / (&node.cpus | cpus).len() as u128;
            Some((part as u64).max(1))
        };
        let weights: Option<Vec<u64>> = claims.keys().map(by_size).collect();
        let weights = weights.unwrap_or_else(|| claims.keys().map(by_claims).collect());
        weights
            .into_iter()
            .zip(claims.keys().map(|&node| self.pages_on(node)))
            .collect()
    }
}

/// Fails if there are too many arenas, or a task would get no page. Each task needs a page of its
/// own, since it may be a separate process.
fn require_page_per_task(
    arenas: &[Arena],
    tasks: &[Task],
    budget: ByteSize,
    page: u64,
) -> Result<(), LayoutError> {
    if arenas.len() > Layout::MAX_ARENAS {
        return Err(LayoutError::TooManyArenas(arenas.len()));
    }
    let mut served = vec![false; tasks.len()];
    for arena in arenas {
        let pages = arena.bytes / page / arena.nodes.len() as u64;
        let pages = pages.try_into().unwrap_or(usize::MAX);
        for &task in arena.tasks.iter().take(pages) {
            served[task as usize] = true;
        }
    }
    match tasks.iter().zip(served).find(|&(_, served)| !served) {
        Some((task, _)) => Err(LayoutError::Unserved {
            local_rank: task.local_rank,
            budget,
            page: ByteSize(page),
        }),
        None => Ok(()),
    }
}

/// Gives arenas their shards and their fallback order.
fn set_shards_and_fallbacks(topology: &Topology, spec: &ArenaSpec, arenas: &mut [Arena]) {
    let min_shard = spec.min_shard.unwrap_or(ArenaSpec::MIN_SHARD).0;
    let used: NodeSet = arenas.iter().flat_map(|arena| &arena.nodes).collect();
    for arena in arenas {
        let most = (arena.bytes / min_shard).clamp(1, Layout::MAX_SHARDS.into());
        arena.shards = most.min(arena.cpus.len() as u64) as u32;
        let has_fallback = !spec.strict && spec.per != ArenaScope::Replica;
        if let Some(home) = arena.nodes.first().filter(|_| has_fallback) {
            arena.fallback = topology.nodes_by_distance(home);
            arena
                .fallback
                .retain(|&node| used.contains(node) && !arena.nodes.contains(node));
        }
    }
}
