//! A placement in the making: the tasks that have their cells, and what they leave.

use pinfold_topo_model::CpuSet;

use super::cost::Cost;
use super::flow::Flow;
use super::problem::{Demand, Problem};

/// Units by cell.
pub(super) type Parts = Vec<(usize, u32)>;

/// What one task gets.
#[derive(Default)]
pub(super) struct Share {
    /// Its local rank. Tasks that are all alike get theirs last.
    pub(super) task: Option<usize>,
    pub(super) parts: Parts,
    /// Empty until its units are dealt.
    pub(super) cpus: CpuSet,
}

pub(super) struct Draft<'a> {
    pub(super) problem: &'a Problem<'a>,
    /// Each has the claim with its index in every flow.
    pub(super) shares: Vec<Share>,
    /// The units that are left in each cell.
    pub(super) free: Vec<u32>,
    pub(super) memory: Vec<Flow>,
    pub(super) gpus: Flow,
}

impl<'a> Draft<'a> {
    pub(super) fn new(problem: &'a Problem<'a>) -> Self {
        let memory = problem
            .memory
            .iter()
            .map(|memory| Flow::new(memory.pools.supply.clone()));
        Self {
            problem,
            shares: Vec::new(),
            free: problem.tree.cells.iter().map(|cell| cell.units).collect(),
            memory: memory.collect(),
            gpus: Flow::new(problem.gpus.pools.supply.clone()),
        }
    }

    /// Claims a task's memory from what `sites` reach and its GPUs from `gpu_pools`, or nothing if
    /// they lack some of that. A claim that succeeds must be followed by [`add`](Self::add).
    pub(super) fn claim(&mut self, demand: &Demand, sites: &[usize], gpu_pools: &[usize]) -> bool {
        let mut kinds = self
            .problem
            .memory
            .iter()
            .zip(&mut self.memory)
            .zip(demand.memory);
        let served = kinds.all(|((memory, flow), bytes)| {
            let missing = match sites {
                &[site] => flow.claim(&memory.pools.reach[site], bytes),
                _ => flow.claim(&memory.pools.of(sites.iter().copied()), bytes),
            };
            missing == 0 || memory.spills
        }) && (self.problem.devices.gpus.is_none()
            || self.gpus.claim(gpu_pools, demand.gpus) == 0);
        if !served {
            self.truncate(self.shares.len());
        }
        served
    }

    /// As [`claim`](Self::claim), for any one task that lies whole in a site.
    pub(super) fn claim_site(&mut self, site: usize) -> bool {
        let gpus = self.problem.gpus.pools.reach.get(site);
        self.claim(
            &self.problem.demand(None),
            &[site],
            gpus.map_or(&[], Vec::as_slice),
        )
    }

    pub(super) fn add(&mut self, share: Share) {
        share
            .parts
            .iter()
            .for_each(|&(cell, units)| self.free[cell] -= units);
        self.shares.push(share);
    }

    /// Takes back all tasks but the first `kept`.
    pub(super) fn truncate(&mut self, kept: usize) {
        for (cell, units) in self.shares.drain(kept..).flat_map(|share| share.parts) {
            self.free[cell] += units;
        }
        self.memory.iter_mut().for_each(|flow| flow.truncate(kept));
        self.gpus.truncate(kept);
    }

    /// Where tasks have fixed GPUs, names the one that each whole share has taken.
    pub(super) fn name_tasks(&mut self) {
        let gpus = &self.problem.gpus;
        let mut waiting: Vec<_> = gpus.members.iter().map(|tasks| tasks.iter()).collect();
        for (claim, share) in self.shares.iter_mut().enumerate().filter(|_| gpus.by_task) {
            let pool = self.gpus.parts(claim).iter().find(|&&(_, taken)| taken > 0);
            share.task = pool.and_then(|&(pool, _)| waiting[pool].next().copied());
        }
    }

    /// Finds free `units` in a site: the fullest cell that holds them, or else the emptiest ones.
    /// Cells in which the task `had` CPUs come first.
    pub(super) fn carve(&self, site: usize, mut units: u32, had: &CpuSet) -> Parts {
        let tree = &self.problem.tree;
        let mut parts = Parts::new();
        while units > 0 {
            let is_open =
                |&cell: &usize| self.free[cell] > 0 && parts.iter().all(|part| part.0 != cell);
            let best = tree.sites[site]
                .cells
                .clone()
                .filter(is_open)
                .min_by_key(|&index| {
                    let (cell, free) = (&tree.cells[index], self.free[index]);
                    (
                        cell.outside_l3,
                        free < units,
                        cell.cpus.is_disjoint(had),
                        free.abs_diff(units),
                    )
                });
            let Some(cell) = best else { break };
            parts.push((cell, units.min(self.free[cell])));
            units -= units.min(self.free[cell]);
        }
        parts
    }

    /// The sites of all tasks, with repeats.
    pub(super) fn sites(&self) -> impl Iterator<Item = usize> + Clone {
        let parts = self.shares.iter().flat_map(|share| &share.parts);
        parts.map(|&(cell, _)| self.problem.tree.cells[cell].site)
    }

    /// The subtrees that a share is in, by its units or its GPUs.
    pub(super) fn subtrees_of(&self, index: usize) -> Vec<usize> {
        let (
            Problem {
                tree,
                gpus,
                devices,
                ..
            },
            share,
        ) = (self.problem, &self.shares[index]);
        let mut subtrees: Vec<usize> = (share.parts.iter())
            .map(|&(cell, _)| tree.sites[tree.cells[cell].site].subtree)
            .collect();
        if devices.gpus.is_some() {
            let pools = self
                .gpus
                .parts(index)
                .iter()
                .filter(|&&(_, taken)| taken > 0);
            subtrees.extend(pools.map(|&(pool, _)| gpus.subtrees[pool]));
            subtrees.extend(self.problem.demand(share.task).subtrees);
        }
        tree.with_ancestors(subtrees)
    }

    /// What the whole placement costs.
    pub(super) fn cost(&self) -> Cost {
        let (problem, tree) = (self.problem, &self.problem.tree);
        let (mut cost, mut opened) = (Cost::default(), vec![false; tree.subtrees.len()]);
        for (index, share) in self.shares.iter().enumerate() {
            for subtree in self.subtrees_of(index) {
                opened[subtree] = true;
                cost = cost + tree.subtrees[subtree].opening.of_a_task();
            }
            for &(cell, _) in &share.parts {
                cost = cost + tree.cells[cell].opening.of_a_task();
            }
            if let Some(had) = share.task.and_then(|task| problem.context.had(task)) {
                cost.moved += (&share.cpus - had).len() as u32;
            }
        }
        let taken = |cell: usize| tree.cells[cell].units - self.free[cell];
        let subtrees = tree
            .subtrees
            .iter()
            .zip(opened)
            .filter(|&(_, opened)| opened);
        let cells = (0..tree.cells.len()).filter(|&cell| taken(cell) > 0);
        let of_site =
            |site: usize| problem.site_cost(site, tree.sites[site].cells.clone().map(taken).sum());
        (subtrees.map(|(subtree, _)| subtree.opening))
            .chain(
                cells.map(|cell| tree.cells[cell].opening + problem.cell_cost(cell, taken(cell))),
            )
            .chain((0..tree.sites.len()).map(of_site))
            .fold(cost, |sum, part| sum + part)
    }
}
