//! Greedily places tasks that may span several sites. [`super::minimise`] calls this if the tasks
//! do not all fit in single sites, and in every resize.
//!
//! Each task is one run of the tree [`knapsack`](super::knapsack), over units instead of tasks.
//! That is exact for the one task, given the tasks before it, but not for the job as a whole.

use pinfold_topo_model::{CpuId, CpuSet, Level};

use super::cost::Cost;
use super::knapsack::{Amount, Candidate, GPUS, Knapsack, Origin, Picks, REQUIRED};
use super::placement::{CellUnits, Placement, Share};
use super::problem::{Demand, Problem};
use super::resources;

/// With more sites than this, `cheapest_by_distance` does not try each site as the centre from
/// which it measures NUMA distances.
const MAX_CENTRES: usize = 16;

/// Adds tasks to a placement one by one, each at the lowest cost given the earlier ones.
pub(super) struct MultiSitePlacer<'d, 'a> {
    placement: &'d mut Placement<'a>,
    /// By subtree, whether the job has paid its fixed cost already.
    in_use: Vec<bool>,
    /// In a resize, the old CPUs of the tasks that are still to be placed.
    pending_cpus: CpuSet,
    /// Whether the knapsack thinned a frontier. A failure then does not prove that nothing fits.
    pub(super) thinned: bool,
}

impl<'d, 'a> MultiSitePlacer<'d, 'a> {
    pub(super) fn new(placement: &'d mut Placement<'a>) -> Self {
        let problem = placement.problem;
        let Problem { tree, tasks, .. } = problem;
        let mut in_use = vec![false; tree.subtrees.len()];
        for subtree in (0..placement.shares.len()).flat_map(|share| placement.subtrees_of(share)) {
            in_use[subtree] = true;
        }
        let old_cpus = |&task: &usize| problem.context.old_cpus(task);
        let pending_cpus: CpuSet = tasks.iter().filter_map(old_cpus).collect();
        // In a resize, other tasks will return to their old subtrees, so those cost nothing extra.
        if tasks.len() > 1 {
            let cells = tree.cells.iter();
            for cell in cells.filter(|cell| !cell.cpus.is_disjoint(&pending_cpus)) {
                tree.path_to(tree.sites[cell.site].subtree)
                    .for_each(|subtree| in_use[subtree] = true);
            }
        }
        Self {
            placement,
            in_use,
            pending_cpus,
            thinned: false,
        }
    }

    /// Places the task with this local rank, or any task if they are interchangeable. Returns how
    /// many packages and nodes it is in.
    pub(super) fn place(&mut self, task: Option<usize>) -> Option<(u32, u32)> {
        let problem = self.placement.problem;
        let (tree, demand) = (&problem.tree, problem.demand(task));
        let old_cpus = task.and_then(|task| problem.context.old_cpus(task));
        let old_cpus = old_cpus.cloned().unwrap_or_default();
        self.pending_cpus -= &old_cpus;
        let (_, picks) = self.cheapest_by_distance(task, &demand, &old_cpus)?;

        let (mut parts, mut subtrees) = (CellUnits::new(), demand.subtrees.clone());
        for (origin, units) in picks {
            match origin {
                Origin::Cell(cell) if units > 0 => parts.push((cell, units)),
                Origin::Cell(cell) => subtrees.push(tree.sites[tree.cells[cell].site].subtree),
                Origin::Gpus(subtree) => subtrees.push(subtree),
                _ => {}
            }
        }
        let mut sites = Vec::from_iter(parts.iter().map(|&(cell, _)| tree.cells[cell].site));
        sites.dedup();
        subtrees.extend(sites.iter().map(|&site| tree.sites[site].subtree));
        let subtrees = tree.with_ancestors(subtrees);
        self.placement
            .claim(&demand, &sites, &problem.gpus.sources_in(&subtrees))
            .then_some(())?;
        self.placement.add(Share {
            task,
            parts,
            ..Share::default()
        });
        subtrees
            .iter()
            .for_each(|&subtree| self.in_use[subtree] = true);
        Some(tree.span(&subtrees))
    }

    /// The cheapest solution, counting NUMA distances. The knapsack can add up a cost for each
    /// site, but not one for each pair of sites. So distances are measured from one centre: the
    /// task's GPU, or else each site in turn.
    fn cheapest_by_distance(
        &mut self,
        task: Option<usize>,
        demand: &Demand,
        old_cpus: &CpuSet,
    ) -> Option<Picks> {
        let problem = self.placement.problem;
        let near_gpu = task.and_then(|task| problem.devices.cpu_near_fixed_gpus(task));
        let first = self.cheapest(demand, old_cpus, near_gpu)?;
        let sites = &problem.tree.sites;
        if near_gpu.is_some()
            || first.0.task_nodes < 2
            || sites.len() > MAX_CENTRES
            || !has_uneven_distances(problem)
        {
            return Some(first);
        }
        let around = sites
            .iter()
            .filter_map(|site| self.cheapest(demand, old_cpus, Some(site.cpu)));
        around.min_by_key(|(cost, _)| *cost)
    }

    /// One run of the knapsack, with distances measured from `centre`.
    fn cheapest(
        &mut self,
        demand: &Demand,
        old_cpus: &CpuSet,
        centre: Option<CpuId>,
    ) -> Option<Picks> {
        let (placement, problem) = (&*self.placement, self.placement.problem);
        let mut need = Amount {
            count: problem.units.per_task,
            sites: problem.max_sites(),
            resources: [0, 0, 0, demand.gpus, demand.required.len() as u64],
        };
        let kinds = problem.memory.iter().enumerate();
        for (kind, memory) in kinds.filter(|(_, memory)| !memory.spills) {
            // Each remaining task must bring an equal part of the memory that the arenas still
            // lack.
            let lacking = memory.job_total.map_or(0, |total| {
                total.saturating_sub(memory.supply.capacity_of_any(placement.sites()))
            });
            let remaining = (problem.tasks.len() - placement.shares.len()) as u64;
            need.resources[kind] = demand.memory[kind].max(lacking.div_ceil(remaining));
        }
        let mut knapsack = Knapsack::new(need);
        let picks = knapsack.solve(&problem.tree, &|knapsack, subtree, stack, start| {
            if let Some(site) = problem.tree.site_of(subtree) {
                self.add_site_candidates(site, demand, old_cpus, knapsack, (stack, start));
            }
            self.apply_resources(subtree, demand, knapsack, (stack, start));
            self.add_subtree_cost(subtree, demand, centre, &mut stack[start..]);
        });
        self.thinned |= knapsack.thinned;
        picks
    }

    /// Lists the lowest cost for each number of units that the task can take from a site.
    fn add_site_candidates(
        &self,
        site: usize,
        demand: &Demand,
        old_cpus: &CpuSet,
        knapsack: &mut Knapsack,
        (stack, start): (&mut Vec<Candidate>, usize),
    ) {
        let (placement, problem) = (&*self.placement, self.placement.problem);
        let (tree, is_resize) = (&problem.tree, problem.context.is_resize());
        let mut taken_here = 0;
        for index in tree.sites[site].cells.clone() {
            let (cell, free) = (&tree.cells[index], placement.free[index]);
            let taken = cell.units - free;
            taken_here += taken;
            let count = |cpus: &CpuSet| match is_resize {
                true => problem.units.count(&(cpus & &cell.cpus)),
                false => 0,
            };
            let (own, others) = (count(old_cpus), count(&self.pending_cpus));
            let fixed_cost = match taken + others {
                0 => cell.fixed_cost,
                _ => Cost::default(),
            };
            let cost = |units: u32| {
                let mut cost = problem
                    .cell_cost(index, taken + units)
                    .increase_over(problem.cell_cost(index, taken));
                if is_resize {
                    // Units that are new to this task, plus those that it takes from later tasks.
                    cost.moved = units.saturating_sub(own)
                        + (units + others).saturating_sub(free.max(others));
                }
                cost + fixed_cost + cell.fixed_cost.as_task_span()
            };
            let is_constant = problem.has_constant_cost(index) && !is_resize;
            knapsack.add_cell((stack, start), (index, free), is_constant, cost);
        }
        let so_far = problem.site_cost(site, taken_here);
        knapsack.add_cost(stack, start, |units| {
            problem
                .site_cost(site, taken_here + units)
                .increase_over(so_far)
        });

        // Start from all the memory that is needed. `apply_resources` lowers it to what the site
        // has.
        let need = knapsack.need;
        for Candidate { amount, .. } in &mut stack[start..] {
            amount.resources[..GPUS].copy_from_slice(&need.resources[..GPUS]);
            amount.resources[REQUIRED] = u64::from(demand.required.contains(&site));
            amount.sites = u32::from(amount.resources != [0; 5]);
        }
    }

    /// Limits a subtree's candidates to the memory that it reaches, and adds its GPUs to them.
    fn apply_resources(
        &self,
        index: usize,
        demand: &Demand,
        knapsack: &mut Knapsack,
        (stack, start): (&mut Vec<Candidate>, usize),
    ) {
        let (placement, problem) = (&*self.placement, self.placement.problem);
        let sites = &problem.tree.subtrees[index].sites;
        let is_site = problem.tree.site_of(index).is_some();
        for (kind, (memory, flow)) in problem.memory.iter().zip(&placement.memory).enumerate() {
            if !is_site && !memory.supply.shared {
                continue;
            }
            let mut free = memory
                .supply
                .reachable_amount(&flow.unclaimed, sites.clone());
            // The memory of a site that the job already uses has been counted towards its arenas.
            // So offer only what this task itself needs, or it would count twice.
            if is_site && self.in_use[index] && knapsack.need.resources[kind] > demand.memory[kind]
            {
                free = free.min(demand.memory[kind]);
            }
            for Candidate { amount, .. } in &mut stack[start..] {
                amount.resources[kind] = amount.resources[kind].min(free);
            }
        }
        let gpus = match demand.gpus {
            0 => 0,
            _ => resources::sum(
                &placement.gpus.unclaimed,
                &problem.gpus.sources_in(&[index]),
            ),
        };
        if gpus > 0 {
            stack.push(Candidate::new(Origin::Gpus(index), 0, Cost::default()));
            for Candidate { amount, .. } in &mut stack[start..] {
                amount.resources[GPUS] = demand.gpus.min(amount.resources[GPUS] + gpus);
            }
            knapsack.prune(stack, start);
        }
    }

    /// Adds the cost of being in a subtree to each candidate of its `frontier`.
    fn add_subtree_cost(
        &self,
        index: usize,
        demand: &Demand,
        centre: Option<CpuId>,
        frontier: &mut [Candidate],
    ) {
        let problem = self.placement.problem;
        let (subtree, site) = (&problem.tree.subtrees[index], problem.tree.site_of(index));
        let has_gpu_here = demand.subtrees.contains(&index);
        let mut cost = subtree.fixed_cost.as_task_span();
        if has_gpu_here {
            (cost.task_packages, cost.task_nodes) = (0, 0);
        } else if !self.in_use[index] {
            cost = cost + subtree.fixed_cost;
        }
        if let Some((site, centre)) = site.zip(centre) {
            cost.distance += problem.distance(centre, problem.tree.sites[site].cpu);
        }
        // Taking only GPUs uses no L3. A site that gives the task only GPUs or only CPUs adds 1 to
        // the distance, so that within a node the task prefers a site that gives both.
        let mut gpus_only = cost;
        (gpus_only.task_l3s, gpus_only.job_span[2]) = (0, 0);
        gpus_only.distance += u32::from(site.is_some());
        cost.distance += u32::from(site.is_some() && !has_gpu_here && !demand.subtrees.is_empty());
        for candidate in frontier {
            let has_cpus = candidate.amount.count > 0;
            candidate.cost = candidate.cost + if has_cpus { cost } else { gpus_only };
        }
    }
}

/// Whether NUMA distances say more than packages do. They do not if all pairs of nodes within a
/// package have one distance, and all pairs across packages have one too.
fn has_uneven_distances(problem: &Problem) -> bool {
    let (topology, sites) = (problem.context.topology, &problem.tree.sites);
    let package = |cpu| topology.index_of(Level::Package, cpu);
    let mut usual = [None; 2];
    let mut pairs = sites
        .iter()
        .flat_map(|from| sites.iter().map(move |to| (from, to)));
    pairs.any(|(from, to)| {
        let distance = problem.distance(from.cpu, to.cpu);
        let usual = &mut usual[usize::from(package(from.cpu) == package(to.cpu))];
        from.node != to.node && *usual.get_or_insert(distance) != distance
    })
}
