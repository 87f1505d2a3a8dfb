//! Memory and GPUs as the searches see them: *sources*, each of which some sites can reach.
//!
//! For memory, a source is one NUMA node. For GPUs, it is all those that are local to the same
//! CPUs. Several sites can reach one source, as when a node without memory uses its neighbour's.

use std::ops::Range;

use pinfold_topo_model::{CpuSet, NodeSet};

use super::inventory::Inventory;
use super::memory_policy::NearestNodes;
use super::problem::Problem;
use super::tree::Tree;
use super::{Context, binding, memory};
use crate::{Binding, ByteSize, NodeChoice, layout};

/// The sources of one resource.
#[derive(Default)]
pub(super) struct Supply {
    /// How much one task needs.
    pub(super) per_task: u64,
    /// How much each source has.
    pub(super) capacity: Vec<u64>,
    /// By site, the sources that a task with a CPU there can use.
    pub(super) reachable: Vec<Vec<usize>>,
    /// Whether several sites reach the same source.
    pub(super) shared: bool,
}

impl Supply {
    fn new(per_task: u64, capacity: Vec<u64>, reachable: Vec<Vec<usize>>) -> Self {
        let mut reached = vec![false; capacity.len()];
        let again = |&source: &usize| std::mem::replace(&mut reached[source], true);
        Self {
            shared: reachable.iter().flatten().any(again),
            per_task,
            capacity,
            reachable,
        }
    }

    /// The sources that some sites reach, without repeats.
    pub(super) fn sources_of(&self, sites: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let sources = sites.into_iter().flat_map(|site| &self.reachable[site]);
        let mut sources: Vec<usize> = sources.copied().collect();
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    /// Sums `amounts` over the sources that a range of sites reach, counting each source once.
    pub(super) fn reachable_amount(&self, amounts: &[u64], sites: Range<usize>) -> u64 {
        match &self.reachable[sites.clone()] {
            [sources] => sum(amounts, sources),
            _ => sum(amounts, &self.sources_of(sites)),
        }
    }

    /// The capacity that a range of sites reach.
    pub(super) fn capacity_of(&self, sites: Range<usize>) -> u64 {
        self.reachable_amount(&self.capacity, sites)
    }

    /// As [`capacity_of`](Self::capacity_of), for sites in any order and with repeats.
    pub(super) fn capacity_of_any(&self, sites: impl Iterator<Item = usize>) -> u64 {
        sum(&self.capacity, &self.sources_of(sites))
    }

    /// How many tasks a range of sites has enough for.
    pub(super) fn slots(&self, sites: Range<usize>) -> u32 {
        let slots = self.capacity_of(sites).checked_div(self.per_task);
        slots.map_or(u32::MAX, |slots| slots.try_into().unwrap_or(u32::MAX))
    }
}

/// The sum of the `amounts` of some sources.
pub(super) fn sum(amounts: &[u64], sources: &[usize]) -> u64 {
    let amounts = sources.iter().map(|&source| amounts[source]);
    amounts.fold(0, u64::saturating_add)
}

/// One kind of memory, in bytes. Its sources are the topology's nodes, by index.
pub(super) struct MemoryResource {
    pub(super) supply: Supply,
    /// The size of its pages, if they are huge.
    pub(super) page_size: Option<ByteSize>,
    /// Whether a task that finds too little may take the rest from other nodes.
    pub(super) spills: bool,
    /// For arenas and banks only: how much the sites of all tasks must reach together.
    pub(super) job_total: Option<u64>,
}

impl MemoryResource {
    /// The job's `memory` and `huge_memory`. Empty if the job names its nodes, because the choice
    /// of CPUs then has no effect on whether memory fits.
    pub(super) fn of_tasks(
        context: Context,
        tree: &Tree,
        usable: &CpuSet,
        spills: bool,
    ) -> Vec<Self> {
        let Context { topology, job, .. } = context;
        if job.demands().next().is_none() || !job.node_list.is_empty() {
            return Vec::new();
        }
        let mut nearest = match job.mem_policy.as_ref().map(|request| &request.nodes) {
            None | Some(NodeChoice::Own) => NearestNodes::new(topology, None),
            Some(&NodeChoice::Kind(kind)) => NearestNodes::new(topology, Some(kind)),
            Some(_) => return Vec::new(),
        };
        if nearest.to_cpu(tree.sites[0].cpu).is_empty() {
            nearest = NearestNodes::new(topology, None);
        }
        let nodes_for = |cpus: &CpuSet| nearest.to_cpus(cpus).into_owned();
        let reachable = reachable_nodes(context, tree, usable, nodes_for);
        let of_demand = |(page_size, bytes)| {
            let capacity = memory::unallocated_by_node(context, page_size);
            Self {
                supply: Supply::new(bytes, capacity, reachable.clone()),
                page_size,
                spills,
                job_total: None,
            }
        };
        job.demands().map(of_demand).collect()
    }

    /// The memory for the job's arenas and banks. `confined` says that the problem is one domain
    /// of `require_one` or `prefer_one`.
    pub(super) fn of_layout(
        problem: &Problem,
        usable: &CpuSet,
        tasks: usize,
        confined: bool,
    ) -> Option<Self> {
        let (context, tree) = (problem.context, &problem.tree);
        let needs = layout::Needs::new(context, tasks)?;
        let reachable = reachable_nodes(context, tree, usable, |cpus| needs.nodes_for(cpus));
        let supply = Supply::new(needs.per_task, needs.free_by_node.clone(), reachable);
        // If no placement reaches `needs.total`, ask only for the most that one can reach. The
        // layout pass then reports the real shortfall. A confined job asks for the full total, so
        // that it fails in this domain and another is chosen.
        let sites = (0..tree.sites.len()).filter(|&site| tree.sites[site].units > 0);
        let of_site = |site: usize| supply.capacity_of(site..site + 1);
        let mut by_site: Vec<u64> = sites.clone().map(of_site).collect();
        by_site.sort_unstable();
        let max_sites = tasks.saturating_mul(problem.max_sites() as usize);
        let largest = by_site.into_iter().rev().take(max_sites);
        let most = largest.fold(0, u64::saturating_add);
        let most = most.min(supply.capacity_of_any(sites));
        Some(Self {
            supply,
            page_size: None,
            spills: false,
            job_total: Some(needs.total.min(if confined { u64::MAX } else { most })),
        })
    }
}

/// By site, the indexes of the nodes that a task there can use after binding has widened it.
fn reachable_nodes(
    context: Context,
    tree: &Tree,
    usable: &CpuSet,
    nodes_for: impl Fn(&CpuSet) -> NodeSet,
) -> Vec<Vec<usize>> {
    let of_site = |site: usize| {
        let nodes = nodes_for(&match context.job.bind {
            // An unbound job in a ledger widens to the CPUs that it holds, which are not known yet.
            Some(Binding::None) if context.in_ledger => tree.cpus_of(site),
            _ => binding::widened(context, usable, tree.cpus_of(site)),
        });
        memory::indexes(context.topology, &nodes)
    };
    (0..tree.sites.len()).map(of_site).collect()
}

/// GPUs, with one source for each set of local CPUs.
#[derive(Default)]
pub(super) struct GpuResource {
    pub(super) supply: Supply,
    /// By source, its GPUs as indexes into the inventory. With `counts_tasks`, its local ranks instead.
    pub(super) members: Vec<Vec<usize>>,
    /// By source, the smallest subtree that contains its local CPUs.
    pub(super) subtrees: Vec<usize>,
    /// Whether every task's GPUs are fixed already. A source then counts tasks instead of GPUs:
    /// those whose GPUs are all local to the same CPUs. Taking 1 from it places one of these tasks.
    pub(super) counts_tasks: bool,
}

impl GpuResource {
    /// The resource for tasks that may take any of the `eligible` GPUs.
    pub(super) fn free(tree: &Tree, inventory: &Inventory, eligible: &[usize]) -> Self {
        let with_cpus = |&gpu: &usize| (gpu, inventory.free[gpu].local_cpus.as_ref().clone());
        let members = eligible.iter().map(with_cpus);
        Self::new(tree, inventory.per_task as u64, members, false)
    }

    /// The resource for `tasks` whose GPUs are listed in `fixed`, by local rank.
    pub(super) fn fixed(
        tree: &Tree,
        inventory: &Inventory,
        fixed: &[Vec<usize>],
        tasks: &[usize],
    ) -> Self {
        let local_cpus = |&gpu: &usize| inventory.free[gpu].local_cpus.as_ref().clone();
        let with_common_cpus = |&task: &usize| {
            let common = fixed[task].iter().map(local_cpus).reduce(|a, b| &a & &b);
            (task, common.unwrap_or_default())
        };
        Self::new(tree, 1, tasks.iter().map(with_common_cpus), true)
    }

    fn new(
        tree: &Tree,
        per_task: u64,
        with_cpus: impl Iterator<Item = (usize, CpuSet)>,
        counts_tasks: bool,
    ) -> Self {
        let (mut localities, mut members): (Vec<CpuSet>, Vec<Vec<usize>>) = Default::default();
        for (member, cpus) in with_cpus {
            match localities.iter().rposition(|known| *known == cpus) {
                Some(source) => members[source].push(member),
                None => {
                    localities.push(cpus);
                    members.push(vec![member]);
                }
            }
        }
        let mut reachable = vec![Vec::new(); tree.sites.len()];
        for (source, cpus) in localities.iter().enumerate() {
            for site in tree.sites_in(cpus) {
                reachable[site].push(source);
            }
        }
        let capacity = members.iter().map(|members| members.len() as u64).collect();
        let subtrees = localities.iter().map(|cpus| tree.subtree_around(cpus));
        Self {
            supply: Supply::new(per_task, capacity, reachable),
            members,
            subtrees: subtrees.collect(),
            counts_tasks,
        }
    }

    /// The sources that belong to one of `subtrees`. A task in those subtrees can use them without
    /// adding a package or a node.
    pub(super) fn sources_in(&self, subtrees: &[usize]) -> Vec<usize> {
        let is_inside = |&source: &usize| subtrees.contains(&self.subtrees[source]);
        (0..self.subtrees.len()).filter(is_inside).collect()
    }
}
