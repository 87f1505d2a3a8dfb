//! Places single-site tasks under `spread` or an order such as `numa=cyclic`. [`super::minimise`]
//! calls this in place of the knapsack, because the order replaces term 5 of the cost.
//!
//! A *slot* is the room for one task in a site. The higher terms of the cost decide how many slots
//! each site must give, and how many it may. The order then goes through the slots of all sites and
//! skips those past these quotas.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, Level};

use super::placement::{CellUnits, Placement, Share};
use super::problem::Problem;
use super::{assign_cpus, distribution, single_site};
use crate::{Note, Order};

/// The tasks in the sequence in which the order placed them, if each fits in a single site.
pub(super) fn place<'a>(
    problem: &'a Problem<'a>,
    orders: &BTreeMap<Level, Order>,
) -> Option<Placement<'a>> {
    let (topology, tree, tasks) = (problem.context.topology, &problem.tree, problem.tasks.len());
    let costs = Vec::from_iter((0..tree.sites.len()).map(|site| slot_costs(problem, site)));
    let mut all = costs.concat();
    (all.len() >= tasks).then_some(())?;
    let (_, &mut worst, _) = all.select_nth_unstable(tasks - 1);

    // The job must take every slot that is cheaper than `worst`. The order chooses the remaining
    // `open` ones among those that cost exactly `worst`.
    let (mut quotas, mut slots, mut open) = (Vec::new(), Vec::new(), tasks);
    for (site, costs) in costs.iter().enumerate() {
        let must = costs.partition_point(|&cost| cost < worst) as u32;
        let may = costs.partition_point(|&cost| cost <= worst) as u32;
        let unsplit = single_site::unsplit_tasks(problem, site);
        let count = if may > 0 { may.max(unsplit) } else { 0 };
        let shares = single_site::cells_for(problem, site, count);
        quotas.push(quotas_by_class(problem, &shares, [must, may]));
        open -= must as usize;
        slots.extend(shares.into_iter().map(Share::in_cells));
    }
    assign_cpus::assign(problem, &mut slots);
    let first = |slot: &Share| distribution::first_cpu(topology, &slot.cpus);
    // `spread` keeps a cell's slots in the sequence in which they got their CPUs. That uses one
    // thread of every core before any second thread.
    match problem.context.orders() {
        Some(_) => slots.sort_by_cached_key(|slot| topology.position(first(slot))),
        None => slots.sort_by_key(|slot| slot.parts[0].0),
    }

    let mut placement = Placement::new(problem);
    let firsts: Vec<CpuId> = slots.iter().map(first).collect();
    distribution::visit_in_order(topology, orders, &firsts, tasks, |slot| {
        let site = tree.cells[slots[slot].parts[0].0].site;
        let [must, may] = &mut quotas[site][l3_class(problem, &slots[slot].parts)];
        let accepted = *may > 0 && (*must > 0 || open > 0) && placement.claim_site(site);
        if accepted {
            open -= usize::from(*must == 0);
            (*must, *may) = (must.saturating_sub(1), *may - 1);
            placement.add(std::mem::take(&mut slots[slot]));
        }
        accepted
    });
    placement.assign_ranks();
    let fits = placement.shares.len() == tasks && problem.has_layout_memory(placement.sites());
    fits.then_some(placement)
}

/// `quota` is how many tasks a site must take, and how many it may. This divides both numbers among
/// the three values of [`l3_class`]. Class 0 gets as many as it has `slots`, then class 1, then
/// class 2.
fn quotas_by_class(problem: &Problem, slots: &[CellUnits], quota: [u32; 2]) -> [[u32; 2]; 3] {
    let mut so_far = 0;
    [0, 1, 2].map(|class| {
        let is_of_class = |parts: &&CellUnits| l3_class(problem, parts) == class;
        let before = so_far;
        so_far += slots.iter().filter(is_of_class).count() as u32;
        quota.map(|tasks| tasks.min(so_far).saturating_sub(before))
    })
}

/// Each task's CPUs under an `fcyclic` order. Such an order asks for tasks that span domains, so it
/// overrides the cost. Returns `None` for other jobs, and if devices or memory must keep each task
/// in one site.
pub(super) fn interleave(
    problem: &Problem,
    count: usize,
    notes: &mut Vec<Note>,
) -> Option<Vec<CpuSet>> {
    let (context, units, tree) = (&problem.context, problem.units, &problem.tree);
    let orders = context
        .orders()
        .filter(|orders| distribution::interleaves(orders) && !context.is_resize())?;
    if problem.devices.primary().is_none() {
        let cached = || tree.cells.iter().filter(|cell| !cell.outside_l3);
        let cpus = match cached().map(|cell| cell.units as usize).sum::<usize>() {
            enough if enough >= count * units.per_task as usize => {
                cached().map(|cell| &cell.cpus).collect()
            }
            _ => units.cpus.clone(),
        };
        let sizes = std::iter::repeat_n(units.per_task as usize, count.min(units.slots()));
        let picker = assign_cpus::CpuPicker::new(*context, units.unit, &cpus);
        let round = distribution::distribute_units(orders, picker, sizes);
        let shares: Vec<CpuSet> = round.into_iter().cycle().take(count).collect();
        if problem.accepts(&shares) {
            let bound = |cpus| units.bound_cpus(*context, cpus);
            return Some(shares.into_iter().map(bound).collect());
        }
    }
    for (&level, _) in orders.iter().filter(|&(_, &order)| order == Order::Fcyclic) {
        let domains = |cpus| context.topology.indexes_in(level, &cpus).len();
        let in_a_site = (0..tree.sites.len()).map(|site| domains(tree.cpus_of(site)));
        if domains(units.cpus.clone()) > 1 && in_a_site.max() < Some(2) {
            notes.push(Note::DroppedOrder { level });
        }
    }
    None
}

/// 0 for a slot in one L3, 1 for a slot in several, and 2 for a slot with CPUs outside every L3.
fn l3_class(problem: &Problem, parts: &CellUnits) -> usize {
    let cells = &problem.tree.cells;
    match parts.iter().any(|&(cell, _)| cells[cell].outside_l3) {
        true => 2,
        false => usize::from(parts.len() > 1),
    }
}

/// What one more task adds to the cost: bytes that spill, far NICs, and its [`l3_class`].
type SlotCost = (u64, u32, u8);

/// The cost of the first, second and each further task in a site. The costs ascend.
fn slot_costs(problem: &Problem, site: usize) -> Vec<SlotCost> {
    let per_task = problem.units.per_task;
    let unsplit = single_site::unsplit_tasks(problem, site);
    let cells = &problem.tree.cells[problem.tree.sites[site].cells.clone()];
    let in_l3s = cells.iter().filter(|cell| !cell.outside_l3);
    let in_l3s: u32 = in_l3s.map(|cell| cell.units).sum();
    let cost_of = |tasks: u32| problem.site_cost(site, tasks * per_task);
    let slot_cost = |tasks: u32| {
        let more = cost_of(tasks).increase_over(cost_of(tasks - 1));
        let class = u8::from(tasks > unsplit) + u8::from(tasks * per_task > in_l3s);
        (more.spill, more.far_nics, class)
    };
    (1..=problem.slots(site)).map(slot_cost).collect()
}
