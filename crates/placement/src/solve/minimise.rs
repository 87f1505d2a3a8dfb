//! Finds the cheapest placement for a [`Problem`] by trying these methods in order:
//!
//! 1. [`single_site`] or [`single_site_ordered`], if every task fits in one site.
//! 2. [`multi_site`](super::multi_site), which places the remaining tasks greedily.
//! 3. [`multi_site_search`], unless the greedy placement is provably the best.
//!
//! It then has [`assign_cpus`] pick the CPUs, and gives each task its GPUs.

use pinfold_topo_model::{CpuSet, NodeSet};

use super::cost::Cost;
use super::multi_site::MultiSitePlacer;
use super::multi_site_search::{self, Span, plus};
use super::placement::{Placement, Share};
use super::problem::Problem;
use super::{Context, assign_cpus, distribution, single_site, single_site_ordered, tree};
use crate::explain::Choice;
use crate::{DeviceClass, Distribution, Order};

/// Why there is no placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Failure {
    /// No placement exists.
    NoRoom,
    /// No placement has linked GPUs, which the job requires.
    Unlinked,
    /// The search was cut off before it found a placement.
    CutOff,
}

/// The CPUs and GPUs of every task, by local rank.
#[derive(Default)]
pub(super) struct Solution {
    pub(super) cpus: Vec<CpuSet>,
    /// Indexes into the inventory. Empty for a job without GPUs.
    pub(super) gpus: Vec<Vec<usize>>,
    /// Computed only if there are several solutions to compare.
    pub(super) cost: Cost,
    pub(super) choices: Vec<Choice>,
}

impl Solution {
    /// Tasks on these CPUs, without GPUs.
    pub(super) fn on(cpus: Vec<CpuSet>) -> Self {
        Self {
            cpus,
            ..Self::default()
        }
    }

    /// Renumbers the tasks in the job's order.
    pub(super) fn sort(&mut self, context: Context) {
        let mut gpus = std::mem::take(&mut self.gpus).into_iter();
        let with_gpus = |cpus| (cpus, gpus.next().unwrap_or_default());
        let mut tasks = self.cpus.drain(..).map(with_gpus).collect();
        distribution::sort_shares(context, &mut tasks, |(cpus, _)| cpus);
        (self.cpus, self.gpus) = tasks.into_iter().unzip();
    }
}

/// Places `count` tasks. An oversubscribed job that does not fit is placed in rounds. Each round
/// uses all CPUs again, but only the memory and GPUs that earlier rounds left.
pub(super) fn minimise(
    problem: &mut Problem,
    count: usize,
    order: &Distribution,
) -> Result<Solution, Failure> {
    let (context, units, devices) = (problem.context, problem.units, problem.devices);
    let mut free_gpus = devices.eligible_gpus.clone();
    free_gpus.retain(|gpu| !devices.fixed.iter().any(|fixed| fixed.contains(gpu)));
    let mut solution = Solution::on(vec![CpuSet::new(); count]);
    if devices.gpus.is_some() {
        solution.gpus = Vec::from_iter((0..count).map(|task| devices.fixed_gpus_of(task).to_vec()));
    }
    let mut ranks = Vec::from_iter(0..count);
    if !devices.fixed.is_empty() {
        // Neighbouring ranks have neighbouring GPUs, but each round uses the CPUs of the whole
        // machine. So with n rounds, a round takes every nth rank: with 2, the first takes ranks 0,
        // 2, 4 and so on.
        ranks.sort_by_key(|rank| rank % count.div_ceil(units.slots().max(1)));
    }

    let (mut waiting, mut rounds) = (&ranks[..], 0);
    let mut size = match context.job.oversubscribe {
        true => count.min(units.slots()),
        false => count,
    };
    while !waiting.is_empty() {
        size = size.min(waiting.len());
        problem.set_tasks(waiting[..size].to_vec(), &free_gpus);
        let (placement, spans) = match solve(problem, order) {
            Ok(solved) => solved,
            Err(_) if context.job.oversubscribe && size > 1 => {
                size -= size.div_ceil(8);
                continue;
            }
            Err(failure) => return Err(failure),
        };
        if rounds == 0 {
            solution
                .choices
                .extend(limiting_resources(problem).chain(spans));
        }
        let left = commit(placement, &mut solution, &mut free_gpus);
        for (memory, left) in problem.memory.iter_mut().zip(left) {
            (memory.supply.capacity, memory.job_total) = (left, memory.job_total.map(|_| 0));
        }
        (waiting, rounds) = (&waiting[size..], rounds + 1);
    }
    solution
        .choices
        .extend((rounds > 1).then_some(Choice::Rounds(rounds)));
    Ok(solution)
}

/// Places the tasks of one round. Also returns an explanation if some of them span nodes.
fn solve<'a>(
    problem: &'a Problem<'a>,
    order: &Distribution,
) -> Result<(Placement<'a>, Option<Choice>), Failure> {
    let (context, count) = (problem.context, problem.tasks.len());
    if count == 0 || !problem.may_fit() {
        return Err(Failure::NoRoom);
    }
    let in_single_sites = match order {
        _ if context.is_resize() || context.any_fit => None,
        Distribution::Pack => single_site::cheapest(problem),
        Distribution::Spread => {
            let cyclic = tree::TIERS.map(|tier| (tier, Order::Cyclic));
            single_site_ordered::place(problem, &cyclic.into())
        }
        Distribution::Levels(orders) => single_site_ordered::place(problem, orders),
    };
    if let Some(placement) = in_single_sites {
        return Ok((placement, None));
    }

    let tasks_differ = context.is_resize() || problem.gpus.counts_tasks;
    let ranks = problem.tasks.iter();
    let ranks = Vec::from_iter(ranks.map(|&task| tasks_differ.then_some(task)));
    let (greedy, mut proven) = place_greedily(problem, &ranks, tasks_differ);
    let (mut best, known) = greedy.unzip();
    if !proven {
        let outcome = multi_site_search::search(problem, &ranks, known);
        (best, proven) = (outcome.placement.or(best), outcome.complete);
    }
    let placement = best.ok_or(match proven {
        true => Failure::NoRoom,
        false => Failure::CutOff,
    })?;
    let spans = |&share: &usize| problem.tree.span(&placement.subtrees_of(share)) != (1, 1);
    let tasks = (0..count).filter(spans).count();
    let choice = (tasks > 0).then_some(Choice::Spanning { tasks, proven });
    Ok((placement, choice))
}

/// Puts as many tasks as possible in single sites, then places the others one by one. Returns the
/// placement with its total span, and whether a search could not improve on this result.
fn place_greedily<'a>(
    problem: &'a Problem<'a>,
    ranks: &[Option<usize>],
    tasks_differ: bool,
) -> (Option<(Placement<'a>, Span)>, bool) {
    let (context, count) = (problem.context, ranks.len());
    let mut placement = match !context.is_resize() && count > 1 {
        true => single_site::fill(problem),
        false => Placement::new(problem),
    };
    if placement.shares.len() == count && !problem.has_layout_memory(placement.sites()) {
        placement.truncate(0);
    }
    let placed = placement.shares.len();
    let is_waiting = |&task: &_| placement.shares.iter().all(|share| share.task != task);
    let waiting: Vec<Option<usize>> = match tasks_differ {
        true => ranks.iter().copied().filter(is_waiting).collect(),
        false => ranks[placed..].to_vec(),
    };
    let mut placer = MultiSitePlacer::new(&mut placement);
    let spans: Option<Vec<Span>> = waiting.into_iter().map(|task| placer.place(task)).collect();
    let exact = !placer.thinned && problem.memory.iter().all(|memory| !memory.supply.shared);
    let Some(spans) = spans.filter(|_| problem.has_layout_memory(placement.sites())) else {
        return (None, exact && count == 1);
    };

    let lower_bound = || match placed {
        // The first task had the free machine to choose from, so no equal task can do better.
        0 if exact && !tasks_differ => spans[0],
        // No site has room for another task, so each further task needs two.
        1.. if problem.hard_supplies().all(|supply| !supply.shared) => (1, 2),
        _ => (1, 1),
    };
    let proven = count == 1 || context.any_fit || spans.iter().all(|&span| span <= lower_bound());
    let total = spans.into_iter().fold((placed as u32, placed as u32), plus);
    (Some((placement, total)), proven)
}

/// Writes one round's CPUs and GPUs into `solution`, and updates `free_gpus`. Returns what is left
/// of each kind of memory, by node.
fn commit(
    mut placement: Placement,
    solution: &mut Solution,
    free_gpus: &mut Vec<usize>,
) -> Vec<Vec<u64>> {
    let problem = placement.problem;
    let (context, devices) = (problem.context, problem.devices);
    if placement.shares.iter().any(|share| share.cpus.is_empty()) {
        assign_cpus::assign(problem, &mut placement.shares);
    }
    let has_links = devices.gpus.is_some() && !context.topology.links().is_empty();
    if has_links || context.job.require_one.or(context.job.prefer_one).is_some() {
        solution.cost = solution.cost + placement.cost();
    }
    let mut shares: Vec<(usize, Share)> = placement.shares.into_iter().enumerate().collect();
    if shares.len() > 1 {
        distribution::sort_shares(context, &mut shares, |(_, share)| &share.cpus);
    }

    let mut members = problem.gpus.members.clone();
    for ((claim, share), &next) in shares.into_iter().zip(&problem.tasks) {
        let task = share.task.unwrap_or(next);
        solution.cpus[task] = problem.units.bound_cpus(context, share.cpus);
        let Some(inventory) = devices.gpus.filter(|_| !problem.gpus.counts_tasks) else {
            continue;
        };
        for &(source, count) in placement.gpus.parts(claim) {
            solution.gpus[task]
                .extend(inventory.take_neighbours(&mut members[source], count as usize));
        }
        solution.gpus[task].sort_unstable();
    }
    *free_gpus = members.concat();
    placement
        .memory
        .into_iter()
        .map(|flow| flow.unclaimed)
        .collect()
}

/// For `--explain`: the nodes where memory or GPUs allow fewer tasks than the CPUs would.
fn limiting_resources(problem: &Problem) -> impl Iterator<Item = Choice> {
    let memory = problem.memory.iter().map(|memory| (None, &memory.supply));
    let gpus = problem.devices.gpus.filter(|_| !problem.gpus.counts_tasks);
    let gpus = gpus.map(|_| (Some(DeviceClass::Gpu), &problem.gpus.supply));
    memory.chain(gpus).filter_map(|(class, supply)| {
        let sites = problem.tree.sites.iter().enumerate();
        let short = sites.filter(|(index, site)| {
            let by_cpus = (site.units / problem.units.per_task).min(problem.tasks.len() as u32);
            supply.slots(*index..index + 1) < by_cpus
        });
        let nodes: NodeSet = short.filter_map(|(_, site)| site.node).collect();
        (!nodes.is_empty()).then_some(Choice::Limited { nodes, class })
    })
}
