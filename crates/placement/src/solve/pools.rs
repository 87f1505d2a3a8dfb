//! Memory and GPUs as the solver sees them: pools, each of which some sites reach.

use std::ops::Range;

use pinfold_topo_model::{CpuSet, NodeSet};

use super::nodes::Nearest;
use super::shelf::Shelf;
use super::tree::Tree;
use super::{Context, memory, shape};
use crate::{Binding, ByteSize, NodeChoice, layout};

#[derive(Default)]
pub(super) struct Pools {
    /// What a task takes.
    pub(super) each: u64,
    pub(super) supply: Vec<u64>,
    /// By site, the pools that a task with a CPU there can draw on.
    pub(super) reach: Vec<Vec<usize>>,
    /// Whether several sites reach one pool.
    pub(super) shared: bool,
}

impl Pools {
    fn new(each: u64, supply: Vec<u64>, reach: Vec<Vec<usize>>) -> Self {
        let mut reached = vec![false; supply.len()];
        let again = |&pool: &usize| std::mem::replace(&mut reached[pool], true);
        Self {
            shared: reach.iter().flatten().any(again),
            each,
            supply,
            reach,
        }
    }

    /// The pools that some sites reach, each once.
    pub(super) fn of(&self, sites: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let pools = sites.into_iter().flat_map(|site| &self.reach[site]);
        let mut pools: Vec<usize> = pools.copied().collect();
        pools.sort_unstable();
        pools.dedup();
        pools
    }

    /// What is `left` in the pools that a run of sites reach, each counted once.
    pub(super) fn within(&self, left: &[u64], sites: Range<usize>) -> u64 {
        match &self.reach[sites.clone()] {
            [pools] => sum(left, pools),
            _ => sum(left, &self.of(sites)),
        }
    }

    /// How many tasks a run of sites has enough for.
    pub(super) fn slots(&self, sites: Range<usize>) -> u32 {
        let slots = self.within(&self.supply, sites).checked_div(self.each);
        slots.map_or(u32::MAX, |slots| slots.try_into().unwrap_or(u32::MAX))
    }
}

pub(super) fn sum(left: &[u64], pools: &[usize]) -> u64 {
    pools
        .iter()
        .map(|&pool| left[pool])
        .fold(0, u64::saturating_add)
}

/// One kind of memory, in bytes, with a pool for each of the topology's nodes.
pub(super) struct Memory {
    pub(super) pools: Pools,
    /// The size of its pages, if they are huge.
    pub(super) page_size: Option<ByteSize>,
    /// Whether a task may go without, and spill.
    pub(super) spills: bool,
    /// For the room of arenas and banks, what the job's sites must reach together.
    pub(super) total: Option<u64>,
}

impl Memory {
    /// The kinds of memory whose fit depends on a task's CPUs, which are out of `usable`.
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
            None | Some(NodeChoice::Own) => Nearest::new(topology, None),
            Some(&NodeChoice::Kind(kind)) => Nearest::new(topology, Some(kind)),
            Some(_) => return Vec::new(),
        };
        if nearest.to_cpu(tree.sites[0].cpu).is_empty() {
            nearest = Nearest::new(topology, None);
        }
        let reach = reach(context, tree, usable, |cpus| {
            nearest.to_cpus(cpus).into_owned()
        });
        let of_demand = |(page_size, bytes)| Self {
            pools: Pools::new(bytes, memory::left(context, page_size), reach.clone()),
            page_size,
            spills,
            total: None,
        };
        job.demands().map(of_demand).collect()
    }

    /// The room that the arenas and banks of so many tasks need on their nodes.
    pub(super) fn of_layout(
        context: Context,
        tree: &Tree,
        usable: &CpuSet,
        tasks: usize,
        most_sites: u32,
        fenced: bool,
    ) -> Option<Self> {
        let needs = layout::Needs::new(context, tasks)?;
        let reach = reach(context, tree, usable, |cpus| needs.nodes_for(cpus));
        let pools = Pools::new(needs.each, needs.room.clone(), reach);
        // A job that cannot reach enough is placed to reach the most, so that its layout can say
        // what is really short. Inside a fence it misses, since another domain may have the room.
        let sites = (0..tree.sites.len()).filter(|&site| tree.sites[site].units > 0);
        let mut rooms: Vec<u64> = (sites
            .clone()
            .map(|site| sum(&pools.supply, &pools.reach[site])))
        .collect();
        rooms.sort_unstable();
        let largest = rooms
            .into_iter()
            .rev()
            .take(tasks.saturating_mul(most_sites as usize));
        let reachable = largest
            .fold(0, u64::saturating_add)
            .min(sum(&pools.supply, &pools.of(sites)));
        Some(Self {
            pools,
            page_size: None,
            spills: false,
            total: Some(needs.total.min(if fenced { u64::MAX } else { reachable })),
        })
    }
}

/// By site, the indexes of the nodes that a task there has once it is widened.
fn reach(
    context: Context,
    tree: &Tree,
    usable: &CpuSet,
    nodes_for: impl Fn(&CpuSet) -> NodeSet,
) -> Vec<Vec<usize>> {
    let of_site = |site: usize| {
        let nodes = nodes_for(&match context.job.bind {
            // What such a job roams over is not known until it is placed.
            Some(Binding::None) if context.shared => tree.cpus_of(site),
            _ => shape::widened(context, usable, tree.cpus_of(site)),
        });
        memory::indexes(context.topology, &nodes)
    };
    (0..tree.sites.len()).map(of_site).collect()
}

/// GPUs, with a pool for those that are local to the same CPUs.
#[derive(Default)]
pub(super) struct Gpus {
    pub(super) pools: Pools,
    /// Each pool's indexes into the shelf or, `by_task`, its tasks.
    pub(super) members: Vec<Vec<usize>>,
    /// The smallest subtree around each pool.
    pub(super) subtrees: Vec<usize>,
    /// Whether every task has its GPUs already. A pool is then the tasks whose GPUs are all local
    /// to the same CPUs, and a site that takes one of it takes one of those tasks.
    pub(super) by_task: bool,
}

impl Gpus {
    /// The `open` GPUs of a shelf, of which each task takes its number.
    pub(super) fn free(tree: &Tree, shelf: &Shelf, open: &[usize]) -> Self {
        let members = open
            .iter()
            .map(|&gpu| (gpu, shelf.free[gpu].near.as_ref().clone()));
        Self::new(tree, shelf.each as u64, members, false)
    }

    /// The GPUs that `tasks` have, by their local ranks in `fixed`.
    pub(super) fn fixed(tree: &Tree, shelf: &Shelf, fixed: &[Vec<usize>], tasks: &[usize]) -> Self {
        let common = |&task: &usize| {
            let near = fixed[task]
                .iter()
                .map(|&gpu| shelf.free[gpu].near.as_ref().clone());
            (
                task,
                near.reduce(|all, near| &all & &near).unwrap_or_default(),
            )
        };
        Self::new(tree, 1, tasks.iter().map(common), true)
    }

    fn new(
        tree: &Tree,
        each: u64,
        things: impl Iterator<Item = (usize, CpuSet)>,
        by_task: bool,
    ) -> Self {
        let (mut localities, mut members): (Vec<CpuSet>, Vec<Vec<usize>>) = Default::default();
        for (member, near) in things {
            match localities.iter().rposition(|known| *known == near) {
                Some(pool) => members[pool].push(member),
                None => {
                    localities.push(near);
                    members.push(vec![member]);
                }
            }
        }
        let mut reach = vec![Vec::new(); tree.sites.len()];
        for (pool, near) in localities.iter().enumerate() {
            tree.sites_in(near).for_each(|site| reach[site].push(pool));
        }
        let supply = members.iter().map(|members| members.len() as u64).collect();
        Self {
            pools: Pools::new(each, supply, reach),
            members,
            subtrees: localities
                .iter()
                .map(|near| tree.subtree_around(near))
                .collect(),
            by_task,
        }
    }

    /// The pools that a task in these subtrees, and in all above them, has at no further cost.
    pub(super) fn in_subtrees(&self, subtrees: &[usize]) -> Vec<usize> {
        let pools = 0..self.subtrees.len();
        pools
            .filter(|&pool| subtrees.contains(&self.subtrees[pool]))
            .collect()
    }
}
