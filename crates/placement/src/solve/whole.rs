//! Places tasks that each lie whole in one site. This is exact: a knapsack over the tree, in which
//! a site offers its best cost for each number of tasks that it has everything for.

use super::chains;
use super::cost::Cost;
use super::draft::{Draft, Parts, Share};
use super::knapsack::{Amount, Knapsack, Source, Way};
use super::problem::Problem;

/// The cheapest placement in which no task leaves a site, if there is one.
///
/// For one task, none is found that would span cells: [`super::spanning`] is as exact for it, and
/// chooses better among equal cells.
pub(super) fn cheapest<'a>(problem: &'a Problem<'a>) -> Option<Draft<'a>> {
    let (tree, tasks) = (&problem.tree, problem.tasks.len() as u32);
    let slots: u32 = (0..tree.sites.len()).map(|site| problem.slots(site)).sum();
    let spare = slots.checked_sub(tasks)?;
    let mut need = Amount {
        count: tasks,
        sites: tasks,
        ..Amount::default()
    };
    for (kind, memory) in problem.memory.iter().enumerate() {
        need.goods[kind] = memory.total.unwrap_or(0);
    }
    let (cost, picks) = Knapsack::new(need).solve(tree, &|knapsack, subtree, ways, start| {
        if let Some(site) = tree.site_of(subtree) {
            offer_site(problem, site, spare, knapsack, ways, start);
        }
        offer_subtree(problem, subtree, knapsack, ways, start);
    })?;
    if tasks == 1 && (cost.spill, cost.far_nics, cost.outside_l3) != (0, 0, 0) {
        return None;
    }

    let mut draft = Draft::new(problem);
    for (source, tasks) in picks {
        let shares = match source {
            Source::Cell(cell) => vec![vec![(cell, problem.units.each)]; tasks as usize],
            Source::Site(site) => fit(problem, site, tasks),
            _ => Vec::new(),
        };
        for parts in shares {
            // The subtrees' limits miss only pools that cut across the tree.
            draft
                .claim_site(tree.cells[parts[0].0].site)
                .then_some(())?;
            draft.add(Share {
                parts,
                ..Share::default()
            });
        }
    }
    draft.name_tasks();
    problem.has_total(draft.sites()).then_some(draft)
}

/// The best cost for each number of tasks in a site. The other sites have room for all but `spare`
/// of its slots, so fewer tasks than that need no price.
fn offer_site(
    problem: &Problem,
    site: usize,
    spare: u32,
    knapsack: &mut Knapsack,
    ways: &mut Vec<Way>,
    start: usize,
) {
    let (tree, each, slots) = (&problem.tree, problem.units.each, problem.slots(site));
    let most = slots.min(knapsack.need.count);
    for cell in tree.sites[site].cells.clone() {
        let tasks = most.min(tree.cells[cell].units / each);
        let cost = |tasks| tree.cells[cell].opening + problem.cell_cost(cell, tasks * each);
        knapsack.add_cell((ways, start), (cell, tasks), problem.is_flat(cell), cost);
    }
    let least = (uncut(problem, site) + 1).max(slots.saturating_sub(spare));
    for tasks in (least..=most).filter(|_| knapsack.need.count > 1) {
        let mut parts = fit(problem, site, tasks).concat();
        parts.sort_unstable();
        let cuts = Cost {
            task_l3s: parts.len() as u32 - tasks,
            ..Cost::default()
        };
        let cost = parts.chunk_by(|a, b| a.0 == b.0).fold(cuts, |cost, parts| {
            let (cell, units) = (parts[0].0, parts.iter().map(|part| part.1).sum());
            cost + tree.cells[cell].opening + problem.cell_cost(cell, units)
        });
        ways.push(Way::new(Source::Site(site), tasks, cost));
    }
    ways[start..]
        .iter_mut()
        .for_each(|way| way.amount.count = way.amount.count.min(most));
    knapsack.prune(ways, start);
    knapsack.add_cost(ways, start, |tasks| problem.site_cost(site, tasks * each));
}

/// Charges for opening a subtree, and counts each pool that its sites share once.
fn offer_subtree(
    problem: &Problem,
    index: usize,
    knapsack: &mut Knapsack,
    ways: &mut Vec<Way>,
    start: usize,
) {
    let subtree = &problem.tree.subtrees[index];
    let shared = problem.hard_pools().filter(|pools| pools.shared);
    let most = shared.map(|pools| pools.slots(subtree.sites.clone())).min();
    for way in &mut ways[start..] {
        way.cost = way.cost + subtree.opening;
        way.amount.count = way.amount.count.min(most.unwrap_or(u32::MAX));
    }
    if let Some(kind) = problem
        .memory
        .iter()
        .position(|memory| memory.total > Some(0))
    {
        let pools = &problem.memory[kind].pools;
        let room = pools.within(&pools.supply, subtree.sites.clone());
        for Way { amount, .. } in &mut ways[start..] {
            if subtree.sites.len() == 1 {
                (amount.sites, amount.goods[kind]) = (1, knapsack.need.goods[kind]);
            }
            amount.goods[kind] = amount.goods[kind].min(room);
        }
    }
    if most.is_some() {
        let possible = ways.split_off(start).into_iter();
        ways.extend(possible.filter(|way| way.amount.count >= way.amount.sites.max(1)));
        knapsack.prune(ways, start);
    }
}

/// How many tasks a site holds with each in one L3.
pub(super) fn uncut(problem: &Problem, site: usize) -> u32 {
    let cells = &problem.tree.cells[problem.tree.sites[site].cells.clone()];
    let inside = cells.iter().filter(|cell| !cell.outside_l3);
    inside.map(|cell| cell.units / problem.units.each).sum()
}

/// The cells of so many tasks in a site that has the units: the fewest outside every L3, then the
/// fewest cuts, then the fewest cells.
pub(super) fn fit(problem: &Problem, site: usize, tasks: u32) -> Vec<Parts> {
    let (cells, each) = (problem.tree.sites[site].cells.clone(), problem.units.each);
    let members = &problem.tree.cells[cells.clone()];
    let inside = members.iter().filter(|cell| !cell.outside_l3);
    let mut missing = (tasks * each).saturating_sub(inside.map(|cell| cell.units).sum());
    let mut free: Vec<u32> = members.iter().map(|cell| cell.units).collect();
    for (free, _) in free
        .iter_mut()
        .zip(members)
        .filter(|(_, cell)| cell.outside_l3)
    {
        *free = missing.min(*free);
        missing -= *free;
    }
    let mut shares = chains::fit(&free, each, tasks);
    shares
        .iter_mut()
        .flatten()
        .for_each(|part| part.0 += cells.start);
    shares
}

/// As many of the tasks as lie whole in sites, without regard to the rest of the cost.
pub(super) fn fill<'a>(problem: &'a Problem<'a>) -> Draft<'a> {
    let mut draft = Draft::new(problem);
    for site in 0..problem.tree.sites.len() {
        for _ in 0..problem.slots(site) {
            if draft.shares.len() == problem.tasks.len() || !draft.claim_site(site) {
                break;
            }
            draft.add(Share {
                parts: draft.carve(site, problem.units.each, &Default::default()),
                ..Share::default()
            });
        }
    }
    draft.name_tasks();
    draft
}
