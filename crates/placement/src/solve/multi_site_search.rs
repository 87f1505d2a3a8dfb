//! A branch and bound for the fewest packages, then nodes, of several tasks that must span sites.
//! [`super::minimise`] runs it last, if the greedy placement failed or may not be the best.
//!
//! A *footprint* is a set of sites for a task's units, and of sources for its GPUs. The search
//! gives each task a footprint, trying those with the fewest packages and nodes first. After each
//! one, maximum flows test whether there are enough units, memory and GPUs for all tasks so far.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::flow::Flow;
use super::placement::{Placement, Share};
use super::problem::{Demand, Problem};
use super::tree::Subtree;
use super::wrap_around;

/// The search is cut off after this many steps. Counting steps instead of time makes plans repeat.
const MAX_STEPS: u64 = 4_000_000;
/// Past these numbers of footprints or tasks, the search is incomplete.
const MAX_FOOTPRINTS: usize = 10_000;
const MAX_TASKS: usize = 256;

/// A number of packages and a number of nodes.
pub(super) type Span = (u32, u32);

pub(super) struct Outcome<'a> {
    /// The best placement found, if it beats the known one.
    pub(super) placement: Option<Placement<'a>>,
    /// Whether the search ran to its end, so that no better placement exists.
    pub(super) complete: bool,
}

#[derive(Clone, Default)]
struct Footprint {
    sites: Vec<usize>,
    /// The subtrees of the sites and of any GPUs outside them, with their ancestors.
    subtrees: Vec<usize>,
    gpu_sources: Vec<usize>,
}

/// Tasks with the same demand.
struct TaskClass {
    demand: Demand,
    /// The footprints that could hold one such task, by span and index, in ascending order.
    options: Vec<(Span, usize)>,
}

/// Searches for a placement with a smaller total span than `known`. `tasks` has the local ranks, or
/// `None` for each task if they are interchangeable.
pub(super) fn search<'a>(
    problem: &'a Problem<'a>,
    tasks: &[Option<usize>],
    known: Option<Span>,
) -> Outcome<'a> {
    let demands: Vec<Demand> = tasks.iter().map(|&task| problem.demand(task)).collect();
    let needs_unit_per_site = problem.memory.iter().any(|memory| !memory.spills);
    let (mut footprints, all_listed) = match tasks.len() {
        ..=MAX_TASKS => list_footprints(problem, needs_unit_per_site, &demands),
        _ => (Vec::new(), false),
    };
    let listed = footprints.len();
    footprints.extend(wrap_around_footprints(problem));
    let units_by_site = problem.tree.sites.iter().map(|site| site.units.into());
    let mut search = Search {
        problem,
        footprints: &footprints,
        needs_unit_per_site,
        placement: Placement::new(problem),
        units: Flow::new(units_by_site.collect()),
        path: Vec::new(),
        best: None,
        to_beat: known.unwrap_or((u32::MAX, 0)),
        steps: 0,
    };
    let mut classes: Vec<TaskClass> = Vec::new();
    let mut queue: Vec<(usize, Option<usize>)> = Vec::new();
    for (demand, &task) in demands.into_iter().zip(tasks) {
        let class = classes.iter().position(|class| class.demand == demand);
        queue.push((class.unwrap_or(classes.len()), task));
        if class.is_none() {
            classes.push(search.new_class(demand, listed));
        }
    }
    queue.sort_by_key(|&(class, _)| class);
    let queued: Vec<&TaskClass> = queue.iter().map(|&(class, _)| &classes[class]).collect();
    search.try_wrap_around(&queued, listed..footprints.len());
    if queued.iter().all(|class| !class.options.is_empty()) {
        search.branch(&queued, 0, (0, 0), Slots::new(problem, &queued));
    }
    let complete = all_listed && !search.is_cut_off();
    let tasks = (queue.iter()).map(|&(class, task)| (task, &classes[class].demand));
    let best = search.best.take();
    let placement = best.map(|best| search.into_placement(tasks.collect(), &best));
    Outcome {
        placement,
        complete,
    }
}

/// Two footprints for each task of [`wrap_around`]: one with only its local GPUs, and one with all
/// GPUs.
fn wrap_around_footprints(problem: &Problem) -> impl Iterator<Item = Footprint> {
    let laid = wrap_around::sites_by_task(problem).filter(|_| !problem.context.is_resize());
    laid.into_iter().flatten().flat_map(|sites| {
        [&[][..], &problem.gpus.subtrees].map(|further| {
            let own = sites.iter().map(|&site| problem.tree.sites[site].subtree);
            let subtrees = problem
                .tree
                .with_ancestors(own.chain(further.iter().copied()));
            Footprint {
                sites: sites.clone(),
                gpu_sources: problem.gpus.sources_in(&subtrees),
                subtrees,
            }
        })
    })
}

/// Lists footprints breadth first, so those with fewer sites and GPU sources come first. Also
/// returns whether the list is complete.
fn list_footprints(
    problem: &Problem,
    needs_unit_per_site: bool,
    demands: &[Demand],
) -> (Vec<Footprint>, bool) {
    let (tree, gpus) = (&problem.tree, &problem.gpus);
    let max_gpus = demands.iter().map(|demand| demand.gpus).max().unwrap_or(0) as usize;
    // If a task needs no unit in each site, a footprint can include a site just for its GPUs.
    let gpu_sites = if needs_unit_per_site { 0 } else { max_gpus };
    let max_sites = (problem.max_sites() as usize).saturating_add(gpu_sites);

    // An item is a site and its subtree, or just the subtree of a GPU source.
    let has_units = |site: usize| tree.sites[site].units > 0;
    let sites = (0..tree.sites.len()).filter(|&site| has_units(site));
    let mut items = Vec::from_iter(sites.map(|site| (Some(site), tree.sites[site].subtree)));
    let is_separate = |&&subtree: &&usize| {
        max_gpus > 0 && (needs_unit_per_site || !tree.site_of(subtree).is_some_and(has_units))
    };
    let separate = gpus.subtrees.iter().filter(is_separate);
    items.extend(separate.map(|&subtree| (None, subtree)));

    // Each footprint, the first item that may extend it, and how many more GPU sources it may take.
    let mut listed = vec![(Footprint::default(), 0, max_gpus)];
    let mut next = 0;
    while next < listed.len() && listed.len() < MAX_FOOTPRINTS {
        let (base, first, sources_left) = listed[next].clone();
        for (index, &(site, subtree)) in items.iter().enumerate().skip(first) {
            let fits = match site {
                Some(_) => base.sites.len() < max_sites,
                None => {
                    sources_left > 0 && !base.sites.is_empty() && !base.subtrees.contains(&subtree)
                }
            };
            if fits {
                let subtrees = tree.with_ancestors(base.subtrees.iter().copied().chain([subtree]));
                let footprint = Footprint {
                    sites: base.sites.iter().copied().chain(site).collect(),
                    gpu_sources: gpus.sources_in(&subtrees),
                    subtrees,
                };
                let sources_left = sources_left - usize::from(site.is_none());
                listed.push((footprint, index + 1, sources_left));
            }
        }
        next += 1;
    }
    let complete = next == listed.len();
    let footprints = listed.into_iter().skip(1).map(|entry| entry.0);
    (footprints.collect(), complete)
}

/// Upper bounds on how many more tasks fit inside a single node, and inside a single package.
#[derive(Clone, Copy)]
struct Slots {
    in_node: u32,
    in_package: u32,
}

impl Slots {
    fn new(problem: &Problem, tasks: &[&TaskClass]) -> Self {
        let tree = &problem.tree;
        let slots_in = |domain: &Subtree| {
            let sites = &tree.sites[domain.sites.clone()];
            let units: u32 = sites.iter().map(|site| site.units).sum();
            let are_equal = || tasks.iter().all(|task| task.demand == problem.demand(None));
            let supplies = problem.hard_supplies();
            let limiting = supplies.filter(|supply| are_equal() && !supply.shared);
            let slots = limiting.map(|supply| supply.slots(domain.sites.clone()));
            slots.fold(units / problem.units.per_task, u32::min)
        };
        let slots = |tier: usize| {
            let is_domain = |subtree: &&Subtree| subtree.fixed_cost.job_span[tier] == 1;
            tree.subtrees.iter().filter(is_domain).map(slots_in).sum()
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
    needs_unit_per_site: bool,
    /// Holds the claims on memory and GPUs.
    placement: Placement<'a>,
    /// Holds the claims on units. Its sources are the sites.
    units: Flow,
    /// Each task's footprint so far, and its first claim on `units`.
    path: Vec<(usize, usize)>,
    best: Option<Vec<usize>>,
    to_beat: Span,
    steps: u64,
}

impl<'a> Search<'_, 'a> {
    /// The class of tasks with this demand. Its options come from the first `listed` footprints.
    fn new_class(&mut self, demand: Demand, listed: usize) -> TaskClass {
        let mut options = Vec::new();
        for (index, footprint) in self.footprints[..listed].iter().enumerate() {
            let keeps = (demand.required.iter()).all(|site| footprint.sites.contains(site));
            if keeps && !self.is_cut_off() && self.push(&demand, index) {
                self.pop();
                options.push((self.span(&demand, index), index));
            }
        }
        options.sort_unstable();
        TaskClass { demand, options }
    }

    fn span(&self, demand: &Demand, footprint: usize) -> Span {
        let subtrees = &self.footprints[footprint].subtrees;
        let further = (demand.subtrees.iter()).filter(|subtree| !subtrees.contains(subtree));
        self.problem.tree.span(subtrees.iter().chain(further))
    }

    /// Tries the wrap-around placement as a first answer. Each task has two consecutive
    /// `footprints`, and gets the first that fits.
    fn try_wrap_around(&mut self, tasks: &[&TaskClass], footprints: Range<usize>) {
        let mut so_far = (0, 0);
        for (class, first) in tasks.iter().zip(footprints.step_by(2)) {
            match (first..first + 2).find(|&footprint| self.push(&class.demand, footprint)) {
                Some(footprint) => so_far = plus(so_far, self.span(&class.demand, footprint)),
                None => break,
            }
        }
        if self.path.len() == tasks.len() {
            self.keep_if_best(so_far);
        }
        while !self.path.is_empty() {
            self.pop();
        }
    }

    fn keep_if_best(&mut self, so_far: Span) {
        let chosen = self.path.iter().map(|&(footprint, _)| footprint);
        let sites = (chosen.clone()).flat_map(|footprint| &self.footprints[footprint].sites);
        if so_far < self.to_beat && self.problem.has_layout_memory(sites.copied()) {
            self.best = Some(chosen.collect());
            // Nothing beats a span of 0, so this ends a search that needs only one answer.
            let any_fit = self.problem.context.any_fit;
            self.to_beat = if any_fit { (0, 0) } else { so_far };
        }
    }

    fn is_cut_off(&self) -> bool {
        let Placement { memory, gpus, .. } = &self.placement;
        let flows = memory.iter().chain([gpus, &self.units]);
        self.steps + flows.map(|flow| flow.steps).sum::<u64>() > MAX_STEPS
    }

    /// Tries each footprint for the first of `tasks`, from its option `first` on, and recurses.
    /// Tasks of one class take their options in ascending order, since a permutation is the same
    /// placement.
    fn branch(&mut self, tasks: &[&TaskClass], first: usize, so_far: Span, slots: Slots) {
        let [class, later @ ..] = tasks else {
            return self.keep_if_best(so_far);
        };
        let is_same = |other: &&&TaskClass| std::ptr::eq(**other, *class);
        let same_class = tasks.iter().take_while(is_same).count();
        for (option, &(span, footprint)) in class.options.iter().enumerate().skip(first) {
            self.steps += tasks.len() as u64;
            let lower_bound = |(task, other): (usize, &&TaskClass)| {
                let (packages, nodes) = match task < same_class {
                    true => span,
                    false => other.options[0].0,
                };
                // `slots` bounds how many more tasks fit inside one node or package. Each task past
                // that number spans at least two.
                let least =
                    |slots| 1 + u32::from(task as u32 >= slots && same_class == tasks.len());
                match packages.max(least(slots.in_package)) {
                    same if same == packages => (packages, nodes.max(least(slots.in_node))),
                    more => (more, 1),
                }
            };
            let bound = tasks.iter().enumerate().map(lower_bound).fold(so_far, plus);
            if bound >= self.to_beat || self.is_cut_off() {
                return;
            }
            if self.push(&class.demand, footprint) {
                let first = if same_class > 1 { option } else { 0 };
                self.branch(later, first, plus(so_far, span), slots.after(span));
                self.pop();
            }
        }
    }

    /// Adds a task with a footprint. Returns `false` and changes nothing if the tasks would then
    /// not all fit.
    fn push(&mut self, demand: &Demand, footprint: usize) -> bool {
        let Footprint {
            sites, gpu_sources, ..
        } = &self.footprints[footprint];
        let first = self.units.len();
        let with_own_unit = if self.needs_unit_per_site {
            &sites[..]
        } else {
            &[]
        };
        let rest =
            u64::from(self.problem.units.per_task).saturating_sub(with_own_unit.len() as u64);
        let served = with_own_unit
            .iter()
            .all(|&site| self.units.claim(&[site], 1) == 0)
            && self.units.claim(sites, rest) == 0
            && self.placement.claim(demand, sites, gpu_sources);
        if served {
            self.placement.add(Share::default());
            self.path.push((footprint, first));
        } else {
            self.units.truncate(first);
        }
        served
    }

    fn pop(&mut self) {
        let (_, first) = self.path.pop().unwrap_or_default();
        self.units.truncate(first);
        self.placement.truncate(self.path.len());
    }

    /// Replays the best `footprints`, and turns each task's units by site into units by cell.
    fn into_placement(
        mut self,
        tasks: Vec<(Option<usize>, &Demand)>,
        footprints: &[usize],
    ) -> Placement<'a> {
        for (&(_, demand), &footprint) in tasks.iter().zip(footprints) {
            self.push(demand, footprint);
        }
        let (mut placement, no_cpus) = (self.placement, CpuSet::new());
        let starts = self.path.iter().map(|&(_, first)| first);
        let ends = starts.clone().skip(1).chain([self.units.len()]);
        for (index, (first, end)) in starts.zip(ends).enumerate() {
            let mut by_site =
                Vec::from_iter((first..end).flat_map(|claim| self.units.parts(claim)));
            by_site.sort_unstable();
            let task = tasks[index].0;
            let old_cpus = task.and_then(|task| self.problem.context.old_cpus(task));
            for claims in by_site.chunk_by(|a, b| a.0 == b.0) {
                let units = claims.iter().map(|claim| claim.1 as u32).sum();
                let parts = placement.pick_cells(claims[0].0, units, old_cpus.unwrap_or(&no_cpus));
                for &(cell, units) in &parts {
                    placement.free[cell] -= units;
                }
                placement.shares[index].parts.extend(parts);
            }
            placement.shares[index].task = task;
        }
        placement
    }
}

pub(super) fn plus(one: Span, other: Span) -> Span {
    (one.0 + other.0, one.1 + other.1)
}
