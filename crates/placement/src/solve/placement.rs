//! A placement while it is being built: the tasks that have their cells so far, and what they leave
//! free. Every search produces one. It counts units by cell, and [`super::assign_cpus`] picks the
//! actual CPUs afterwards.

use pinfold_topo_model::CpuSet;

use super::cost::Cost;
use super::flow::Flow;
use super::problem::{Demand, Problem};

/// Pairs of a cell and the number of units taken from it.
pub(super) type CellUnits = Vec<(usize, u32)>;

/// What one task gets.
#[derive(Default)]
pub(super) struct Share {
    /// The local rank. It is `None` while tasks are interchangeable; they get their ranks last.
    pub(super) task: Option<usize>,
    pub(super) parts: CellUnits,
    /// Empty until [`super::assign_cpus`] has run.
    pub(super) cpus: CpuSet,
}

impl Share {
    /// A share without a rank or CPUs yet.
    pub(super) fn in_cells(parts: CellUnits) -> Self {
        Self {
            parts,
            ..Self::default()
        }
    }
}

pub(super) struct Placement<'a> {
    pub(super) problem: &'a Problem<'a>,
    /// Share `i` owns claim `i` in each of the flows.
    pub(super) shares: Vec<Share>,
    /// The units that are left in each cell.
    pub(super) free: Vec<u32>,
    pub(super) memory: Vec<Flow>,
    pub(super) gpus: Flow,
}

impl<'a> Placement<'a> {
    pub(super) fn new(problem: &'a Problem<'a>) -> Self {
        let memory = (problem.memory.iter()).map(|kind| Flow::new(kind.supply.capacity.clone()));
        Self {
            problem,
            shares: Vec::new(),
            free: problem.tree.cells.iter().map(|cell| cell.units).collect(),
            memory: memory.collect(),
            gpus: Flow::new(problem.gpus.supply.capacity.clone()),
        }
    }

    /// Claims a task's memory from the nodes that `sites` reach, and its GPUs from `gpu_sources`.
    /// If anything is short, it claims nothing and returns `false`. Otherwise [`add`](Self::add)
    /// must follow.
    pub(super) fn claim(
        &mut self,
        demand: &Demand,
        sites: &[usize],
        gpu_sources: &[usize],
    ) -> bool {
        let kinds = self.problem.memory.iter().zip(&mut self.memory);
        let served = kinds.zip(demand.memory).all(|((memory, flow), bytes)| {
            let missing = match sites {
                &[site] => flow.claim(&memory.supply.reachable[site], bytes),
                _ => flow.claim(&memory.supply.sources_of(sites.iter().copied()), bytes),
            };
            missing == 0 || memory.spills
        }) && (self.problem.devices.gpus.is_none()
            || self.gpus.claim(gpu_sources, demand.gpus) == 0);
        if !served {
            self.truncate(self.shares.len());
        }
        served
    }

    /// As [`claim`](Self::claim), for a task that lies in a single site.
    pub(super) fn claim_site(&mut self, site: usize) -> bool {
        let gpus = self.problem.gpus.supply.reachable.get(site);
        let gpus = gpus.map_or(&[][..], Vec::as_slice);
        self.claim(&self.problem.demand(None), &[site], gpus)
    }

    pub(super) fn add(&mut self, share: Share) {
        for &(cell, units) in &share.parts {
            self.free[cell] -= units;
        }
        self.shares.push(share);
    }

    /// Removes all tasks but the first `kept`.
    pub(super) fn truncate(&mut self, kept: usize) {
        for (cell, units) in self.shares.drain(kept..).flat_map(|share| share.parts) {
            self.free[cell] += units;
        }
        self.memory.iter_mut().for_each(|flow| flow.truncate(kept));
        self.gpus.truncate(kept);
    }

    /// If tasks have fixed GPUs, gives each single-site share the rank of a task whose GPUs are
    /// local to that site.
    pub(super) fn assign_ranks(&mut self) {
        let gpus = &self.problem.gpus;
        let mut waiting: Vec<_> = gpus.members.iter().map(|tasks| tasks.iter()).collect();
        for (claim, share) in self
            .shares
            .iter_mut()
            .enumerate()
            .filter(|_| gpus.counts_tasks)
        {
            let source = self.gpus.parts(claim).iter().find(|&&(_, taken)| taken > 0);
            share.task = source.and_then(|&(source, _)| waiting[source].next().copied());
        }
    }

    /// Finds `units` free units in a site by best fit: the fullest cell that holds them all, or
    /// else the emptiest cells. Among either, cells with some of `old_cpus` come first.
    pub(super) fn pick_cells(&self, site: usize, mut units: u32, old_cpus: &CpuSet) -> CellUnits {
        let tree = &self.problem.tree;
        let mut parts = CellUnits::new();
        while units > 0 {
            let is_open =
                |&cell: &usize| self.free[cell] > 0 && parts.iter().all(|part| part.0 != cell);
            let open = tree.sites[site].cells.clone().filter(is_open);
            let best = open.min_by_key(|&index| {
                let (cell, free) = (&tree.cells[index], self.free[index]);
                let is_new = cell.cpus.is_disjoint(old_cpus);
                (cell.outside_l3, free < units, is_new, free.abs_diff(units))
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

    /// The subtrees in which a share has a unit or a GPU, and their ancestors.
    pub(super) fn subtrees_of(&self, index: usize) -> Vec<usize> {
        let (problem, share) = (self.problem, &self.shares[index]);
        let Problem { tree, gpus, .. } = problem;
        let mut subtrees: Vec<usize> = (share.parts.iter())
            .map(|&(cell, _)| tree.sites[tree.cells[cell].site].subtree)
            .collect();
        if problem.devices.gpus.is_some() {
            let used = self.gpus.parts(index).iter().filter(|part| part.1 > 0);
            subtrees.extend(used.map(|&(source, _)| gpus.subtrees[source]));
            subtrees.extend(problem.demand(share.task).subtrees);
        }
        tree.with_ancestors(subtrees)
    }

    /// What the whole placement costs.
    pub(super) fn cost(&self) -> Cost {
        let (problem, tree) = (self.problem, &self.problem.tree);
        let (mut cost, mut in_use) = (Cost::default(), vec![false; tree.subtrees.len()]);
        for (index, share) in self.shares.iter().enumerate() {
            for subtree in self.subtrees_of(index) {
                in_use[subtree] = true;
                cost = cost + tree.subtrees[subtree].fixed_cost.as_task_span();
            }
            for &(cell, _) in &share.parts {
                cost = cost + tree.cells[cell].fixed_cost.as_task_span();
            }
            if let Some(old_cpus) = share.task.and_then(|task| problem.context.old_cpus(task)) {
                cost.moved += (&share.cpus - old_cpus).len() as u32;
            }
        }
        let taken = |cell: usize| tree.cells[cell].units - self.free[cell];
        let subtrees = (0..tree.subtrees.len()).filter(|&subtree| in_use[subtree]);
        let cells = (0..tree.cells.len()).filter(|&cell| taken(cell) > 0);
        let of_cell =
            |cell: usize| tree.cells[cell].fixed_cost + problem.cell_cost(cell, taken(cell));
        let of_site =
            |site: usize| problem.site_cost(site, tree.sites[site].cells.clone().map(taken).sum());
        (subtrees.map(|subtree| tree.subtrees[subtree].fixed_cost))
            .chain(cells.map(of_cell))
            .chain((0..tree.sites.len()).map(of_site))
            .fold(cost, |sum, part| sum + part)
    }
}
