//! Searches for the fewest packages, then nodes, of several tasks that must span sites.
//!
//! A *footprint* is the sites in which a task has units, and the pools from which it has GPUs. Once
//! every task has one, flows tell whether there is enough for all. So this is a branch and bound
//! over footprints, the narrowest first.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::draft::{Draft, Share};
use super::flow::Flow;
use super::problem::{Demand, Problem};
use super::tape;

/// The work after which a search is cut off, counted so that it ends alike on any machine.
pub(super) const STEPS: u64 = 4_000_000;
/// The most footprints that are listed, and the most tasks that a search is begun for.
const FOOTPRINTS: usize = 10_000;
const TASKS: usize = 256;

/// Packages and nodes.
pub(super) type Span = (u32, u32);

pub(super) struct Outcome<'a> {
    /// The narrowest placement that was found, if it beats the one that was known.
    pub(super) draft: Option<Draft<'a>>,
    /// Whether the search ran to its end, so that nothing narrower exists.
    pub(super) complete: bool,
}

#[derive(Clone, Default)]
struct Footprint {
    sites: Vec<usize>,
    /// The subtrees of the sites and of further GPUs, with all above them.
    subtrees: Vec<usize>,
    gpu_pools: Vec<usize>,
}

/// Tasks with the same demand.
struct Kind {
    demand: Demand,
    /// The footprints that would hold one of them alone, narrowest first.
    options: Vec<(Span, usize)>,
}

/// `tasks` are local ranks, or `None` each if all are alike. `known` is the span to beat.
pub(super) fn search<'a>(
    problem: &'a Problem<'a>,
    tasks: &[Option<usize>],
    known: Option<Span>,
) -> Outcome<'a> {
    let demands: Vec<Demand> = tasks.iter().map(|&task| problem.demand(task)).collect();
    let resident = problem.memory.iter().any(|memory| !memory.spills);
    let (mut footprints, all_listed) = match tasks.len() {
        ..=TASKS => footprints(problem, resident, &demands),
        _ => (Vec::new(), false),
    };
    let listed = footprints.len();
    footprints.extend(end_to_end(problem));
    let mut search = Search {
        problem,
        footprints: &footprints,
        resident,
        draft: Draft::new(problem),
        units: Flow::new(
            problem
                .tree
                .sites
                .iter()
                .map(|site| site.units.into())
                .collect(),
        ),
        path: Vec::new(),
        best: None,
        to_beat: known.unwrap_or((u32::MAX, 0)),
        steps: 0,
    };
    let mut kinds: Vec<Kind> = Vec::new();
    let mut queue: Vec<(usize, Option<usize>)> = Vec::new();
    for (demand, &task) in demands.into_iter().zip(tasks) {
        let kind = kinds.iter().position(|kind| kind.demand == demand);
        queue.push((kind.unwrap_or(kinds.len()), task));
        if kind.is_none() {
            kinds.push(search.kind(demand, listed));
        }
    }
    queue.sort_by_key(|&(kind, _)| kind);
    let queued: Vec<&Kind> = queue.iter().map(|&(kind, _)| &kinds[kind]).collect();
    search.try_in_turn(&queued, listed..footprints.len());
    if queued.iter().all(|kind| !kind.options.is_empty()) {
        search.descend(&queued, 0, (0, 0), Room::new(problem, &queued));
    }
    let complete = all_listed && !search.is_spent();
    let tasks = queue
        .iter()
        .zip(&queued)
        .map(|(&(_, task), kind)| (task, &kind.demand));
    let draft = search
        .best
        .take()
        .map(|best| search.realise(tasks.collect(), &best));
    Outcome { draft, complete }
}

/// Two footprints for each task of the [`tape`]: with the GPUs beside it, and with all.
fn end_to_end(problem: &Problem) -> impl Iterator<Item = Footprint> {
    let laid = tape::lay(problem).filter(|_| !problem.context.resizes());
    laid.into_iter().flatten().flat_map(|sites| {
        [&[][..], &problem.gpus.subtrees].map(|further| {
            let own = sites.iter().map(|&site| problem.tree.sites[site].subtree);
            let subtrees = problem
                .tree
                .with_ancestors(own.chain(further.iter().copied()));
            Footprint {
                sites: sites.clone(),
                gpu_pools: problem.gpus.in_subtrees(&subtrees),
                subtrees,
            }
        })
    })
}

/// The footprints by their number of sites and pools, and whether that is all of them.
fn footprints(problem: &Problem, resident: bool, demands: &[Demand]) -> (Vec<Footprint>, bool) {
    let (tree, gpus) = (&problem.tree, &problem.gpus);
    let most_gpus = demands.iter().map(|demand| demand.gpus).max().unwrap_or(0) as usize;
    // Without memory a task need have no unit in a site, which then stands for its GPUs too.
    let most_sites =
        (problem.most_sites() as usize).saturating_add(if resident { 0 } else { most_gpus });
    let has_units = |site: usize| tree.sites[site].units > 0;
    let sites = (0..tree.sites.len()).filter(|&site| has_units(site));
    let mut items: Vec<(Option<usize>, usize)> = sites
        .map(|site| (Some(site), tree.sites[site].subtree))
        .collect();
    let apart = |&&subtree: &&usize| {
        most_gpus > 0 && (resident || !tree.site_of(subtree).is_some_and(has_units))
    };
    items.extend(
        gpus.subtrees
            .iter()
            .filter(apart)
            .map(|&subtree| (None, subtree)),
    );

    // Each with the next item that it can take, and how many more pools.
    let mut listed = vec![(Footprint::default(), 0, most_gpus)];
    let mut next = 0;
    while next < listed.len() && listed.len() < FOOTPRINTS {
        let (base, first, pools_left) = listed[next].clone();
        for (index, &(site, subtree)) in items.iter().enumerate().skip(first) {
            let fits = match site {
                Some(_) => base.sites.len() < most_sites,
                None => {
                    pools_left > 0 && !base.sites.is_empty() && !base.subtrees.contains(&subtree)
                }
            };
            if fits {
                let subtrees = tree.with_ancestors(base.subtrees.iter().copied().chain([subtree]));
                let footprint = Footprint {
                    sites: base.sites.iter().copied().chain(site).collect(),
                    gpu_pools: gpus.in_subtrees(&subtrees),
                    subtrees,
                };
                listed.push((
                    footprint,
                    index + 1,
                    pools_left - usize::from(site.is_none()),
                ));
            }
        }
        next += 1;
    }
    let complete = next == listed.len();
    (
        listed.into_iter().skip(1).map(|entry| entry.0).collect(),
        complete,
    )
}

/// How many more tasks can lie in one node, and in one package, at most.
#[derive(Clone, Copy)]
struct Room {
    in_node: u32,
    in_package: u32,
}

impl Room {
    fn new(problem: &Problem, tasks: &[&Kind]) -> Self {
        let tree = &problem.tree;
        let slots = |tier: usize| {
            let domains = tree
                .subtrees
                .iter()
                .filter(|subtree| subtree.opening.job[tier] == 1);
            let slots = domains.map(|domain| {
                let units: u32 = tree.sites[domain.sites.clone()]
                    .iter()
                    .map(|site| site.units)
                    .sum();
                let alike = |_: &_| tasks.iter().all(|kind| kind.demand == problem.demand(None));
                let pools = problem
                    .hard_pools()
                    .filter(alike)
                    .filter(|pools| !pools.shared);
                pools
                    .map(|pools| pools.slots(domain.sites.clone()))
                    .fold(units / problem.units.each, u32::min)
            });
            slots.sum()
        };
        Self {
            in_node: slots(1),
            in_package: slots(0),
        }
    }

    fn after(self, (packages, nodes): Span) -> Self {
        Self {
            in_node: self.in_node.saturating_sub(u32::from(nodes == 1)),
            in_package: self.in_package.saturating_sub(u32::from(packages == 1)),
        }
    }
}

struct Search<'s, 'a> {
    problem: &'a Problem<'a>,
    footprints: &'s [Footprint],
    /// Whether a task must have a unit in each site of its footprint, to reach the memory there.
    resident: bool,
    /// The tasks' memory and GPUs, and their units by site.
    draft: Draft<'a>,
    units: Flow,
    /// Each task's footprint so far, and its first claim on `units`.
    path: Vec<(usize, usize)>,
    best: Option<Vec<usize>>,
    to_beat: Span,
    steps: u64,
}

impl<'a> Search<'_, 'a> {
    /// Its options are out of the first `listed` footprints.
    fn kind(&mut self, demand: Demand, listed: usize) -> Kind {
        let mut options = Vec::new();
        for (index, footprint) in self.footprints[..listed].iter().enumerate() {
            let keeps = demand
                .required
                .iter()
                .all(|site| footprint.sites.contains(site));
            if keeps && !self.is_spent() && self.push(&demand, index) {
                self.pop();
                options.push((self.span(&demand, index), index));
            }
        }
        options.sort_unstable();
        Kind { demand, options }
    }

    fn span(&self, demand: &Demand, footprint: usize) -> Span {
        let subtrees = &self.footprints[footprint].subtrees;
        let further = demand
            .subtrees
            .iter()
            .filter(|subtree| !subtrees.contains(subtree));
        self.problem.tree.span(subtrees.iter().chain(further))
    }

    /// Gives each task one of the next two footprints, for a placement to beat.
    fn try_in_turn(&mut self, tasks: &[&Kind], footprints: Range<usize>) {
        let mut spent = (0, 0);
        for (kind, first) in tasks.iter().zip(footprints.step_by(2)) {
            match (first..first + 2).find(|&footprint| self.push(&kind.demand, footprint)) {
                Some(footprint) => spent = plus(spent, self.span(&kind.demand, footprint)),
                None => break,
            }
        }
        if self.path.len() == tasks.len() {
            self.keep_if_best(spent);
        }
        while !self.path.is_empty() {
            self.pop();
        }
    }

    fn keep_if_best(&mut self, spent: Span) {
        let chosen = self.path.iter().map(|&(footprint, _)| footprint);
        let sites = chosen
            .clone()
            .flat_map(|footprint| &self.footprints[footprint].sites);
        if spent < self.to_beat && self.problem.has_total(sites.copied()) {
            self.best = Some(chosen.collect());
            self.to_beat = if self.problem.context.any_fit {
                (0, 0)
            } else {
                spent
            };
        }
    }

    fn is_spent(&self) -> bool {
        let flows = self
            .draft
            .memory
            .iter()
            .chain([&self.draft.gpus, &self.units]);
        self.steps + flows.map(|flow| flow.steps).sum::<u64>() > STEPS
    }

    /// Gives footprints to `tasks`, to the first from its option `first` on: tasks of one kind
    /// take theirs in order, since any other order is the same placement.
    fn descend(&mut self, tasks: &[&Kind], first: usize, spent: Span, room: Room) {
        let [kind, later @ ..] = tasks else {
            return self.keep_if_best(spent);
        };
        let twins = tasks
            .iter()
            .take_while(|other| std::ptr::eq(**other, *kind))
            .count();
        for (option, &(span, footprint)) in kind.options.iter().enumerate().skip(first) {
            self.steps += tasks.len() as u64;
            let least = |(task, other): (usize, &&Kind)| {
                let (packages, nodes) = if task < twins {
                    span
                } else {
                    other.options[0].0
                };
                let wider = |room: u32| 1 + u32::from(task as u32 >= room && twins == tasks.len());
                match packages.max(wider(room.in_package)) {
                    same if same == packages => (packages, nodes.max(wider(room.in_node))),
                    more => (more, 1),
                }
            };
            if tasks.iter().enumerate().map(least).fold(spent, plus) >= self.to_beat
                || self.is_spent()
            {
                return;
            }
            if self.push(&kind.demand, footprint) {
                self.descend(
                    later,
                    if twins > 1 { option } else { 0 },
                    plus(spent, span),
                    room.after(span),
                );
                self.pop();
            }
        }
    }

    /// Adds a task with a footprint, if there is then enough for all.
    fn push(&mut self, demand: &Demand, footprint: usize) -> bool {
        let Footprint {
            sites, gpu_pools, ..
        } = &self.footprints[footprint];
        let first = self.units.len();
        let residences = if self.resident { &sites[..] } else { &[] };
        let rest = u64::from(self.problem.units.each).saturating_sub(residences.len() as u64);
        let served = residences
            .iter()
            .all(|&site| self.units.claim(&[site], 1) == 0)
            && self.units.claim(sites, rest) == 0
            && self.draft.claim(demand, sites, gpu_pools);
        if served {
            self.draft.add(Share::default());
            self.path.push((footprint, first));
        } else {
            self.units.truncate(first);
        }
        served
    }

    fn pop(&mut self) {
        let (_, first) = self.path.pop().unwrap_or_default();
        self.units.truncate(first);
        self.draft.truncate(self.path.len());
    }

    /// Gives tasks the units of their footprints, and finds them cells.
    fn realise(mut self, tasks: Vec<(Option<usize>, &Demand)>, footprints: &[usize]) -> Draft<'a> {
        for (&(_, demand), &footprint) in tasks.iter().zip(footprints) {
            self.push(demand, footprint);
        }
        let ends = self
            .path
            .iter()
            .skip(1)
            .map(|&(_, first)| first)
            .chain([self.units.len()]);
        for (index, (&(_, first), end)) in self.path.iter().zip(ends).enumerate() {
            let mut by_site: Vec<_> = (first..end)
                .flat_map(|claim| self.units.parts(claim))
                .collect();
            by_site.sort_unstable();
            let task = tasks[index].0;
            let had = task.and_then(|task| self.problem.context.had(task));
            for claims in by_site.chunk_by(|a, b| a.0 == b.0) {
                let units = claims.iter().map(|claim| claim.1 as u32).sum();
                let parts = self
                    .draft
                    .carve(claims[0].0, units, had.unwrap_or(&CpuSet::new()));
                parts
                    .iter()
                    .for_each(|&(cell, units)| self.draft.free[cell] -= units);
                self.draft.shares[index].parts.extend(parts);
            }
            self.draft.shares[index].task = task;
        }
        self.draft
    }
}

pub(super) fn plus(one: Span, other: Span) -> Span {
    (one.0 + other.0, one.1 + other.1)
}
