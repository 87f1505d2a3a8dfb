//! Places one task that may span sites, beside those of a draft. This is the knapsack of
//! [`super::whole`] over units in place of tasks, and as exact.

use pinfold_topo_model::{CpuId, CpuSet, Level};

use super::cost::Cost;
use super::draft::{Draft, Parts, Share};
use super::knapsack::{Amount, GPUS, Knapsack, Picks, REQUIRED, Source, Way};
use super::pools;
use super::problem::{Demand, Problem};

/// The most sites around each of which a task is tried, where nodes lie at uneven distances.
const CENTRES: usize = 16;

/// Adds tasks to a draft one by one, each at the least cost given those before it.
pub(super) struct Spanner<'d, 'a> {
    draft: &'d mut Draft<'a>,
    /// The subtrees that the job is in, or was in before a resize.
    opened: Vec<bool>,
    /// The CPUs that tasks still to be placed had before a resize.
    promised: CpuSet,
    /// Whether a way may have been lost, so that a miss proves nothing.
    pub(super) thinned: bool,
}

impl<'d, 'a> Spanner<'d, 'a> {
    pub(super) fn new(draft: &'d mut Draft<'a>) -> Self {
        let Problem {
            context,
            tree,
            tasks,
            ..
        } = draft.problem;
        let mut opened = vec![false; tree.subtrees.len()];
        for index in 0..draft.shares.len() {
            draft
                .subtrees_of(index)
                .into_iter()
                .for_each(|subtree| opened[subtree] = true);
        }
        let promised: CpuSet = tasks.iter().filter_map(|&task| context.had(task)).collect();
        // Other tasks will be back in these, so they add nothing to the job.
        if tasks.len() > 1 {
            for cell in tree
                .cells
                .iter()
                .filter(|cell| !cell.cpus.is_disjoint(&promised))
            {
                tree.path_to(tree.sites[cell.site].subtree)
                    .for_each(|subtree| opened[subtree] = true);
            }
        }
        Self {
            draft,
            opened,
            promised,
            thinned: false,
        }
    }

    /// Places the task with this local rank, or any if all are alike. Says how many packages and
    /// nodes it is in.
    pub(super) fn place(&mut self, task: Option<usize>) -> Option<(u32, u32)> {
        let problem = self.draft.problem;
        let (tree, demand) = (&problem.tree, problem.demand(task));
        let had = task
            .and_then(|task| problem.context.had(task))
            .cloned()
            .unwrap_or_default();
        self.promised -= &had;
        let (_, picks) = self.nearest(task, &demand, &had)?;

        let (mut parts, mut subtrees) = (Parts::new(), demand.subtrees.clone());
        for (source, units) in picks {
            match source {
                Source::Cell(cell) if units > 0 => parts.push((cell, units)),
                Source::Cell(cell) => subtrees.push(tree.sites[tree.cells[cell].site].subtree),
                Source::Gpus(subtree) => subtrees.push(subtree),
                _ => {}
            }
        }
        let mut sites: Vec<usize> = parts
            .iter()
            .map(|&(cell, _)| tree.cells[cell].site)
            .collect();
        sites.dedup();
        subtrees.extend(sites.iter().map(|&site| tree.sites[site].subtree));
        let subtrees = tree.with_ancestors(subtrees);
        self.draft
            .claim(&demand, &sites, &problem.gpus.in_subtrees(&subtrees))
            .then_some(())?;
        self.draft.add(Share {
            task,
            parts,
            ..Share::default()
        });
        subtrees
            .iter()
            .for_each(|&subtree| self.opened[subtree] = true);
        Some(tree.span(&subtrees))
    }

    /// The distances among a task's nodes are no sum over them, but those from one centre are.
    fn nearest(&mut self, task: Option<usize>, demand: &Demand, had: &CpuSet) -> Option<Picks> {
        let problem = self.draft.problem;
        let beside_gpu = task.and_then(|task| problem.devices.beside(task));
        let first = self.cheapest(demand, had, beside_gpu)?;
        let sites = &problem.tree.sites;
        if beside_gpu.is_some()
            || first.0.task_nodes < 2
            || sites.len() > CENTRES
            || !is_uneven(problem)
        {
            return Some(first);
        }
        let around = sites
            .iter()
            .filter_map(|site| self.cheapest(demand, had, Some(site.cpu)));
        around.min_by_key(|(cost, _)| *cost)
    }

    fn cheapest(&mut self, demand: &Demand, had: &CpuSet, centre: Option<CpuId>) -> Option<Picks> {
        let (draft, problem) = (&*self.draft, self.draft.problem);
        let mut need = Amount {
            count: problem.units.each,
            sites: problem.most_sites(),
            goods: [0, 0, 0, demand.gpus, demand.required.len() as u64],
        };
        for (kind, memory) in problem
            .memory
            .iter()
            .enumerate()
            .filter(|(_, memory)| !memory.spills)
        {
            // Each task that is still to come brings its part of the room that the arenas lack.
            let lacking = memory.total.map_or(0, |total| {
                total.saturating_sub(pools::sum(
                    &memory.pools.supply,
                    &memory.pools.of(draft.sites()),
                ))
            });
            let to_come = (problem.tasks.len() - draft.shares.len()) as u64;
            need.goods[kind] = demand.memory[kind].max(lacking.div_ceil(to_come));
        }
        let mut knapsack = Knapsack::new(need);
        let picks = knapsack.solve(&problem.tree, &|knapsack, subtree, ways, start| {
            if let Some(site) = problem.tree.site_of(subtree) {
                self.offer_site(site, demand, had, knapsack, (ways, start));
            }
            self.offer_subtree(subtree, demand, centre, knapsack, (ways, start));
        });
        self.thinned |= knapsack.thinned;
        picks
    }

    fn offer_site(
        &self,
        site: usize,
        demand: &Demand,
        had: &CpuSet,
        knapsack: &mut Knapsack,
        (ways, start): (&mut Vec<Way>, usize),
    ) {
        let (draft, problem) = (&*self.draft, self.draft.problem);
        let (tree, resizes) = (&problem.tree, problem.context.resizes());
        let mut taken_here = 0;
        for index in tree.sites[site].cells.clone() {
            let (cell, free) = (&tree.cells[index], draft.free[index]);
            let taken = cell.units - free;
            taken_here += taken;
            let count = |cpus: &CpuSet| match resizes {
                true => problem.units.count(&(cpus & &cell.cpus)),
                false => 0,
            };
            let (own, others) = (count(had), count(&self.promised));
            let opening = if taken + others == 0 {
                cell.opening
            } else {
                Cost::default()
            };
            let cost = |units: u32| {
                let mut cost = problem
                    .cell_cost(index, taken + units)
                    .minus(problem.cell_cost(index, taken));
                if resizes {
                    cost.moved = units.saturating_sub(own)
                        + (units + others).saturating_sub(free.max(others));
                }
                cost + opening + cell.opening.of_a_task()
            };
            knapsack.add_cell(
                (ways, start),
                (index, free),
                problem.is_flat(index) && !resizes,
                cost,
            );
        }
        let so_far = problem.site_cost(site, taken_here);
        knapsack.add_cost(ways, start, |units| {
            problem.site_cost(site, taken_here + units).minus(so_far)
        });

        let need = knapsack.need;
        for Way { amount, .. } in &mut ways[start..] {
            amount.goods[..GPUS].copy_from_slice(&need.goods[..GPUS]);
            amount.goods[REQUIRED] = u64::from(demand.required.contains(&site));
            amount.sites = u32::from(amount.goods != [0; 5]);
        }
    }

    /// Limits a subtree's ways to the memory that it reaches, and gives them its GPUs and its cost.
    fn offer_subtree(
        &self,
        index: usize,
        demand: &Demand,
        centre: Option<CpuId>,
        knapsack: &mut Knapsack,
        (ways, start): (&mut Vec<Way>, usize),
    ) {
        let (draft, problem) = (&*self.draft, self.draft.problem);
        let (subtree, site) = (&problem.tree.subtrees[index], problem.tree.site_of(index));
        let kinds = problem.memory.iter().zip(&draft.memory).enumerate();
        for (kind, (memory, flow)) in
            kinds.filter(|(_, (memory, _))| site.is_some() || memory.pools.shared)
        {
            let mut room = memory.pools.within(&flow.left, subtree.sites.clone());
            // Room that the arenas lack is not to be found where the job is already.
            if site.is_some()
                && self.opened[index]
                && knapsack.need.goods[kind] > demand.memory[kind]
            {
                room = room.min(demand.memory[kind]);
            }
            for Way { amount, .. } in &mut ways[start..] {
                amount.goods[kind] = amount.goods[kind].min(room);
            }
        }
        let gpus = match demand.gpus {
            0 => 0,
            _ => pools::sum(&draft.gpus.left, &problem.gpus.in_subtrees(&[index])),
        };
        if gpus > 0 {
            ways.push(Way::new(Source::Gpus(index), 0, Cost::default()));
            for Way { amount, .. } in &mut ways[start..] {
                amount.goods[GPUS] = demand.gpus.min(amount.goods[GPUS] + gpus);
            }
            knapsack.prune(ways, start);
        }

        let has_gpu_here = demand.subtrees.contains(&index);
        let mut cost = subtree.opening.of_a_task();
        if has_gpu_here {
            (cost.task_packages, cost.task_nodes) = (0, 0);
        } else if !self.opened[index] {
            cost = cost + subtree.opening;
        }
        if let Some((site, centre)) = site.zip(centre) {
            cost.distance += problem.distance(centre, problem.tree.sites[site].cpu);
        }
        // A GPU uses no L3. Of the sites of one node, those with both CPUs and GPUs are the nearer.
        let mut without_cpus = cost;
        (without_cpus.task_l3s, without_cpus.job[2]) = (0, 0);
        without_cpus.distance += u32::from(site.is_some());
        cost.distance += u32::from(site.is_some() && !has_gpu_here && !demand.subtrees.is_empty());
        for way in &mut ways[start..] {
            way.cost = way.cost
                + if way.amount.count == 0 {
                    without_cpus
                } else {
                    cost
                };
        }
    }
}

/// Whether the distances between nodes say more than whether they are in one package.
fn is_uneven(problem: &Problem) -> bool {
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
