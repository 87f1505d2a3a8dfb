//! Places a job whose tasks each fit in a single site. [`super::minimise`] tries this first.
//!
//! The method is exact. Each site lists its lowest cost for every number of tasks that it has the
//! units, memory and GPUs for, and the tree [`knapsack`](super::knapsack) combines these lists.

use super::cost::Cost;
use super::knapsack::{Amount, Candidate, Knapsack, Origin};
use super::l3_split;
use super::placement::{CellUnits, Placement, Share};
use super::problem::Problem;

/// The cheapest placement in which no task leaves a site, if there is one.
///
/// It also returns `None` for a job of one task that would span cells, spill, or have a far NIC or
/// a unit outside every L3. [`super::multi_site`] is as exact for one task, and chooses better
/// among equal cells.
pub(super) fn cheapest<'a>(problem: &'a Problem<'a>) -> Option<Placement<'a>> {
    let (tree, tasks) = (&problem.tree, problem.tasks.len() as u32);
    let slots: u32 = (0..tree.sites.len()).map(|site| problem.slots(site)).sum();
    let spare = slots.checked_sub(tasks)?;
    let mut need = Amount {
        count: tasks,
        sites: tasks,
        ..Amount::default()
    };
    for (kind, memory) in problem.memory.iter().enumerate() {
        need.resources[kind] = memory.job_total.unwrap_or(0);
    }
    let (cost, picks) = Knapsack::new(need).solve(tree, &|knapsack, subtree, stack, start| {
        if let Some(site) = tree.site_of(subtree) {
            add_site_candidates(problem, site, spare, knapsack, stack, start);
        }
        finish_subtree(problem, subtree, knapsack, stack, start);
    })?;
    if tasks == 1 && (cost.spill, cost.far_nics, cost.outside_l3) != (0, 0, 0) {
        return None;
    }

    let mut placement = Placement::new(problem);
    for (origin, tasks) in picks {
        let shares = match origin {
            Origin::Cell(cell) => vec![vec![(cell, problem.units.per_task)]; tasks as usize],
            Origin::Site(site) => cells_for(problem, site, tasks),
            _ => Vec::new(),
        };
        for parts in shares {
            // The knapsack limits a shared source subtree by subtree. If the sites that share one
            // do not form a subtree, it can overfill that source, and this claim fails.
            let site = tree.cells[parts[0].0].site;
            placement.claim_site(site).then_some(())?;
            placement.add(Share::in_cells(parts));
        }
    }
    placement.assign_ranks();
    problem
        .has_layout_memory(placement.sites())
        .then_some(placement)
}

/// Lists the lowest cost for each number of tasks in a site. `spare` is the slots of the whole tree
/// less the job's tasks. No solution leaves more than `spare` of this site's slots unused, so the
/// search for L3 splits is skipped for lower counts.
fn add_site_candidates(
    problem: &Problem,
    site: usize,
    spare: u32,
    knapsack: &mut Knapsack,
    stack: &mut Vec<Candidate>,
    start: usize,
) {
    let (tree, per_task, slots) = (&problem.tree, problem.units.per_task, problem.slots(site));
    let most = slots.min(knapsack.need.count);
    // First the counts at which every task stays in one cell.
    for cell in tree.sites[site].cells.clone() {
        let tasks = most.min(tree.cells[cell].units / per_task);
        let cost = |tasks| tree.cells[cell].fixed_cost + problem.cell_cost(cell, tasks * per_task);
        knapsack.add_cell(
            (stack, start),
            (cell, tasks),
            problem.has_constant_cost(cell),
            cost,
        );
    }
    // Then the higher counts, at which some tasks are split over cells.
    let least = (unsplit_tasks(problem, site) + 1).max(slots.saturating_sub(spare));
    for tasks in (least..=most).filter(|_| knapsack.need.count > 1) {
        let mut parts = cells_for(problem, site, tasks).concat();
        parts.sort_unstable();
        let splits = Cost {
            task_l3s: parts.len() as u32 - tasks,
            ..Cost::default()
        };
        let cost = parts
            .chunk_by(|a, b| a.0 == b.0)
            .fold(splits, |cost, parts| {
                let (cell, units) = (parts[0].0, parts.iter().map(|part| part.1).sum());
                cost + tree.cells[cell].fixed_cost + problem.cell_cost(cell, units)
            });
        stack.push(Candidate::new(Origin::Site(site), tasks, cost));
    }
    for Candidate { amount, .. } in &mut stack[start..] {
        amount.count = amount.count.min(most);
    }
    knapsack.prune(stack, start);
    knapsack.add_cost(stack, start, |tasks| {
        problem.site_cost(site, tasks * per_task)
    });
}

/// Adds a subtree's fixed cost to its candidates, and limits them to the memory and GPUs that the
/// subtree reaches. A source that several of its sites share counts once.
fn finish_subtree(
    problem: &Problem,
    index: usize,
    knapsack: &mut Knapsack,
    stack: &mut Vec<Candidate>,
    start: usize,
) {
    let subtree = &problem.tree.subtrees[index];
    let shared = problem.hard_supplies().filter(|supply| supply.shared);
    let most = shared
        .map(|supply| supply.slots(subtree.sites.clone()))
        .min();
    for candidate in &mut stack[start..] {
        candidate.cost = candidate.cost + subtree.fixed_cost;
        candidate.amount.count = candidate.amount.count.min(most.unwrap_or(u32::MAX));
    }
    let mut kinds = problem.memory.iter();
    if let Some(kind) = kinds.position(|memory| memory.job_total > Some(0)) {
        let supply = &problem.memory[kind].supply;
        let room = supply.capacity_of(subtree.sites.clone());
        for Candidate { amount, .. } in &mut stack[start..] {
            if subtree.sites.len() == 1 {
                (amount.sites, amount.resources[kind]) = (1, knapsack.need.resources[kind]);
            }
            amount.resources[kind] = amount.resources[kind].min(room);
        }
    }
    if most.is_some() {
        let possible = stack.split_off(start).into_iter();
        stack.extend(
            possible.filter(|candidate| candidate.amount.count >= candidate.amount.sites.max(1)),
        );
        knapsack.prune(stack, start);
    }
}

/// How many tasks fit in a site if each stays in one L3.
pub(super) fn unsplit_tasks(problem: &Problem, site: usize) -> u32 {
    let cells = &problem.tree.cells[problem.tree.sites[site].cells.clone()];
    let inside = cells.iter().filter(|cell| !cell.outside_l3);
    inside.map(|cell| cell.units / problem.units.per_task).sum()
}

/// The cells of each of `tasks` tasks in a site, which must have enough units. It minimises the
/// units outside every L3, then the splits of tasks over cells, then the cells.
pub(super) fn cells_for(problem: &Problem, site: usize, tasks: u32) -> Vec<CellUnits> {
    let (cells, per_task) = (
        problem.tree.sites[site].cells.clone(),
        problem.units.per_task,
    );
    let members = &problem.tree.cells[cells.clone()];
    let inside = members.iter().filter(|cell| !cell.outside_l3);
    let mut missing = (tasks * per_task).saturating_sub(inside.map(|cell| cell.units).sum());
    let mut free: Vec<u32> = members.iter().map(|cell| cell.units).collect();
    let cells_with_free = free.iter_mut().zip(members);
    for (free, _) in cells_with_free.filter(|(_, cell)| cell.outside_l3) {
        *free = missing.min(*free);
        missing -= *free;
    }
    let mut shares = l3_split::fit(&free, per_task, tasks);
    for (cell, _) in shares.iter_mut().flatten() {
        *cell += cells.start;
    }
    shares
}

/// Places as many tasks as fit in single sites, by first fit. The other terms of the cost are
/// ignored.
pub(super) fn fill<'a>(problem: &'a Problem<'a>) -> Placement<'a> {
    let mut placement = Placement::new(problem);
    for site in 0..problem.tree.sites.len() {
        for _ in 0..problem.slots(site) {
            if placement.shares.len() == problem.tasks.len() || !placement.claim_site(site) {
                break;
            }
            let parts = placement.pick_cells(site, problem.units.per_task, &Default::default());
            placement.add(Share::in_cells(parts));
        }
    }
    placement.assign_ranks();
    placement
}
