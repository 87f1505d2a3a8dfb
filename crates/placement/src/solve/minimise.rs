//! Solves a problem: whole tasks if all can be, and otherwise as few and as narrow spans as it finds.

use pinfold_topo_model::{CpuSet, NodeSet};

use super::cost::Cost;
use super::draft::{Draft, Share};
use super::problem::Problem;
use super::search::{self, plus};
use super::spanning::Spanner;
use super::{Context, deal, dealer, ordered, tree, whole};
use crate::explain::Choice;
use crate::{DeviceClass, Distribution, Order};

/// Why there is no placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Miss {
    /// None exists.
    NoRoom,
    /// None has its GPUs linked, as the job requires.
    Unlinked,
    /// The search for one was cut off.
    CutOff,
}

/// The CPUs and GPUs of every task, by local rank.
#[derive(Default)]
pub(super) struct Solution {
    pub(super) cpus: Vec<CpuSet>,
    /// Indexes into the shelf; empty for a job without GPUs.
    pub(super) gpus: Vec<Vec<usize>>,
    /// Worked out only where solutions are compared.
    pub(super) cost: Cost,
    pub(super) choices: Vec<Choice>,
}

impl Solution {
    /// Numbers the tasks anew, in the job's order.
    pub(super) fn sort(&mut self, context: Context) {
        let mut gpus = std::mem::take(&mut self.gpus).into_iter();
        let with_gpus = |cpus| (cpus, gpus.next().unwrap_or_default());
        let mut tasks = self.cpus.drain(..).map(with_gpus).collect();
        dealer::sort(context, &mut tasks, |(cpus, _)| cpus);
        (self.cpus, self.gpus) = tasks.into_iter().unzip();
    }
}

/// Places `count` tasks. A job that may oversubscribe and does not fit goes round the CPUs again
/// and again, with the memory and GPUs that earlier rounds have left.
pub(super) fn minimise(
    problem: &mut Problem,
    count: usize,
    order: &Distribution,
) -> Result<Solution, Miss> {
    let Problem {
        context,
        units,
        devices,
        ..
    } = *problem;
    let mut open = devices.open_gpus.clone();
    open.retain(|gpu| !devices.fixed.iter().any(|fixed| fixed.contains(gpu)));
    let mut solution = Solution {
        cpus: vec![CpuSet::new(); count],
        gpus: devices.gpus.map_or_else(Vec::new, |_| {
            (0..count)
                .map(|task| devices.fixed_for(task).to_vec())
                .collect()
        }),
        ..Solution::default()
    };
    let mut ranks = Vec::from_iter(0..count);
    if !devices.fixed.is_empty() {
        // Neighbouring ranks have neighbouring GPUs, so each round takes some from all along.
        ranks.sort_by_key(|rank| rank % count.div_ceil(units.slots().max(1)));
    }

    let (mut waiting, mut rounds) = (&ranks[..], 0);
    let mut size = if context.job.oversubscribe {
        count.min(units.slots())
    } else {
        count
    };
    while !waiting.is_empty() {
        size = size.min(waiting.len());
        problem.pose(waiting[..size].to_vec(), &open);
        let (draft, spans) = match solve(problem, order) {
            Ok(solved) => solved,
            Err(_) if context.job.oversubscribe && size > 1 => {
                size -= size.div_ceil(8);
                continue;
            }
            Err(miss) => return Err(miss),
        };
        if rounds == 0 {
            solution.choices.extend(limits(problem).chain(spans));
        }
        let left = enter(draft, &mut solution, &mut open);
        for (memory, left) in problem.memory.iter_mut().zip(left) {
            (memory.pools.supply, memory.total) = (left, memory.total.map(|_| 0));
        }
        (waiting, rounds) = (&waiting[size..], rounds + 1);
    }
    solution
        .choices
        .extend((rounds > 1).then_some(Choice::Rounds(rounds)));
    Ok(solution)
}

/// The placement of a problem's tasks and, if some span nodes, why.
fn solve<'a>(
    problem: &'a Problem<'a>,
    order: &Distribution,
) -> Result<(Draft<'a>, Option<Choice>), Miss> {
    let (context, count) = (problem.context, problem.tasks.len());
    if count == 0 || !problem.may_fit() {
        return Err(Miss::NoRoom);
    }
    let alike = !context.resizes();
    let all_whole = match order {
        _ if !alike || context.any_fit => None,
        Distribution::Pack => whole::cheapest(problem),
        Distribution::Spread => ordered::choose(
            problem,
            &tree::TIERS.map(|tier| (tier, Order::Cyclic)).into(),
        ),
        Distribution::Levels(orders) => ordered::choose(problem, orders),
    };
    if let Some(draft) = all_whole {
        return Ok((draft, None));
    }

    // A first answer: the most tasks that can be whole, and the others one by one.
    let mut draft = if alike && count > 1 {
        whole::fill(problem)
    } else {
        Draft::new(problem)
    };
    if draft.shares.len() == count && !problem.has_total(draft.sites()) {
        draft.truncate(0);
    }
    let named = !alike || problem.gpus.by_task;
    let tasks: Vec<Option<usize>> = problem
        .tasks
        .iter()
        .map(|&task| named.then_some(task))
        .collect();
    let whole = draft.shares.len();
    let waiting: Vec<Option<usize>> = match named {
        true => (tasks.iter().copied())
            .filter(|&task| draft.shares.iter().all(|share| share.task != task))
            .collect(),
        false => tasks[whole..].to_vec(),
    };
    let mut spanner = Spanner::new(&mut draft);
    let spans: Option<Vec<_>> = waiting
        .into_iter()
        .map(|task| spanner.place(task))
        .collect();
    let exact = !spanner.thinned && problem.memory.iter().all(|memory| !memory.pools.shared);
    let spans = spans.filter(|_| problem.has_total(draft.sites()));

    // It is the best if no task is wider than one must be that finds no room in a site.
    let narrowest = |spans: &[(u32, u32)]| match (whole, named) {
        (0, false) if exact => spans[0],
        (1.., _) if problem.hard_pools().all(|pools| !pools.shared) => (1, 2),
        _ => (1, 1),
    };
    let mut proven = match &spans {
        Some(spans) => {
            spans
                .iter()
                .all(|&span| span <= narrowest(spans) || count == 1)
                || context.any_fit
        }
        None => exact && count == 1,
    };
    let known = spans.map(|spans| spans.into_iter().fold((whole as u32, whole as u32), plus));
    let mut best = known.map(|_| draft);
    if !proven {
        let outcome = search::search(problem, &tasks, known);
        (best, proven) = (outcome.draft.or(best), outcome.complete);
    }
    let draft = best.ok_or(if proven { Miss::NoRoom } else { Miss::CutOff })?;
    let spanning = (0..count)
        .filter(|&share| problem.tree.span(&draft.subtrees_of(share)) != (1, 1))
        .count();
    Ok((
        draft,
        (spanning > 0).then_some(Choice::Spanning {
            tasks: spanning,
            proven,
        }),
    ))
}

/// Deals a draft's CPUs and GPUs to its ranks, and says what it leaves of each kind of memory.
fn enter(mut draft: Draft, solution: &mut Solution, open: &mut Vec<usize>) -> Vec<Vec<u64>> {
    let problem = draft.problem;
    let Problem {
        context, devices, ..
    } = *problem;
    if draft.shares.iter().any(|share| share.cpus.is_empty()) {
        deal::deal(problem, &mut draft.shares);
    }
    let has_links = devices.gpus.is_some() && !context.topology.links().is_empty();
    if has_links || context.job.require_one.or(context.job.prefer_one).is_some() {
        solution.cost = solution.cost + draft.cost();
    }
    let mut shares: Vec<(usize, Share)> = draft.shares.into_iter().enumerate().collect();
    if shares.len() > 1 {
        dealer::sort(context, &mut shares, |(_, share)| &share.cpus);
    }

    let mut members = problem.gpus.members.clone();
    for ((claim, share), &next) in shares.into_iter().zip(&problem.tasks) {
        let task = share.task.unwrap_or(next);
        solution.cpus[task] = problem.units.bound_cpus(context, share.cpus);
        let Some(shelf) = devices.gpus.filter(|_| !problem.gpus.by_task) else {
            continue;
        };
        for &(pool, count) in draft.gpus.parts(claim) {
            solution.gpus[task].extend(shelf.take_neighbours(&mut members[pool], count as usize));
        }
        solution.gpus[task].sort_unstable();
    }
    *open = members.concat();
    draft.memory.into_iter().map(|flow| flow.left).collect()
}

/// The nodes that have the CPUs for more of the tasks than they have the memory or the GPUs for.
fn limits(problem: &Problem) -> impl Iterator<Item = Choice> {
    let memory = problem.memory.iter().map(|memory| (None, &memory.pools));
    let gpus = problem
        .devices
        .gpus
        .filter(|_| !problem.gpus.by_task)
        .map(|_| (Some(DeviceClass::Gpu), &problem.gpus.pools));
    memory.chain(gpus).filter_map(|(class, pools)| {
        let sites = problem.tree.sites.iter().enumerate();
        let short = sites.filter(|(index, site)| {
            let by_cpus = (site.units / problem.units.each).min(problem.tasks.len() as u32);
            pools.slots(*index..index + 1) < by_cpus
        });
        let nodes: NodeSet = short.filter_map(|(_, site)| site.node).collect();
        (!nodes.is_empty()).then_some(Choice::Limited { nodes, class })
    })
}
