//! Solves a job inside one part of the machine.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::links::{Links, Rating};
use super::minimise::{Miss, Solution, minimise};
use super::pools::Memory;
use super::problem::Problem;
use super::scope::Scope;
use super::shelf::Shelf;
use super::units::Units;
use super::{Context, fractional, ordered, pairing, without_size};
use crate::Note;
use crate::explain::{Choice, CpuRule, GpuRule};

pub(super) struct Request<'a> {
    pub(super) context: Context<'a>,
    pub(super) scope: &'a Scope,
    pub(super) count: usize,
    pub(super) gpus: Option<&'a Shelf<'a>>,
    pub(super) nics: Option<&'a Shelf<'a>>,
    /// Each task's CPUs, if the job lists them.
    pub(super) listed: Option<Vec<CpuSet>>,
}

/// The part of the machine to which a search is bound: a run of the logical order, and its CPUs.
pub(super) type Fence = (Range<usize>, CpuSet);

pub(super) struct Selection<'a> {
    pub(super) solution: Solution,
    pub(super) devices: Devices<'a>,
    /// The CPUs that its tasks may be widened to.
    pub(super) usable: CpuSet,
    pub(super) notes: Vec<Note>,
    links: Rating,
}

impl Selection<'_> {
    pub(super) fn beats(&self, other: &Self) -> bool {
        (self.links.bandwidth, self.solution.cost) < (other.links.bandwidth, other.solution.cost)
    }

    /// The most tasks on one of its GPUs, other jobs' too, and the tasks to a CPU.
    pub(super) fn crowding(&self) -> (usize, usize) {
        let Solution { cpus, gpus, .. } = &self.solution;
        let shelf = self.devices.gpus.iter().flat_map(|shelf| &shelf.free);
        let mut users: Vec<usize> = shelf.map(|gpu| gpu.users).collect();
        let join = |&gpu: &usize| {
            users[gpu] += 1;
            users[gpu]
        };
        let uses: usize = cpus.iter().map(CpuSet::len).sum();
        (
            gpus.iter().flatten().map(join).fold(1, usize::max),
            uses.div_ceil(cpus.iter().collect::<CpuSet>().len().max(1)),
        )
    }

    fn rated(mut self, links: &Links) -> Self {
        self.links = links.rate(&self.solution.gpus);
        self.solution.cost.broken_links = self.links.broken;
        self
    }
}

impl<'a> Request<'a> {
    /// The cheapest selection inside a fence, or anywhere.
    pub(super) fn inside(
        &self,
        fence: Option<&Fence>,
        with_layout: bool,
    ) -> Result<Selection<'a>, Miss> {
        let Self { context, count, .. } = *self;
        let devices = Devices::new(
            context,
            self.gpus,
            self.nics,
            fence.map(|fence| &fence.1),
            count,
        )
        .ok_or(Miss::NoRoom)?;
        // Any GPUs will do for a task, so this fits if any choice of them does.
        let mut best = self.with(devices.clone(), fence, with_layout)?;
        let Some(shelf) = self.gpus else {
            return Ok(best);
        };

        let mut rule = match devices.open_gpus.len() < count * shelf.each {
            _ if shelf.ranked => GpuRule::Ranked,
            true => GpuRule::Shared,
            false => GpuRule::Nearest { linked: false },
        };
        if let Some(links) = Links::new(context, &devices) {
            best = best.rated(&links);
            if let GpuRule::Nearest { linked } = &mut rule {
                *linked = links.are_linked(std::slice::from_ref(&devices.open_gpus));
            }
            if devices.has_choice(count) && !links.are_uniform() {
                let (sets, proven) = links.best_sets(count, shelf.each);
                best = self.best_linked(best, &links, sets, |devices| {
                    self.with(devices, fence, with_layout)
                });
                let (in_tasks, in_job) = best.links.bandwidth.0;
                rule = GpuRule::Links {
                    in_tasks,
                    in_job,
                    proven,
                };
            }
            if context.job.require_linked && !links.are_linked(&best.solution.gpus) {
                let cut_off = matches!(rule, GpuRule::Links { proven: false, .. });
                return Err(if cut_off {
                    Miss::CutOff
                } else {
                    Miss::Unlinked
                });
            }
        }
        best.solution.choices.insert(0, Choice::Gpus(rule));
        Ok(best)
    }

    /// The cheapest of `nearest`, which is blind to links, and of the best linked `choices`.
    fn best_linked(
        &self,
        nearest: Selection<'a>,
        links: &Links,
        choices: Vec<(Rating, Vec<Vec<usize>>)>,
        solve: impl Fn(Devices<'a>) -> Result<Selection<'a>, Miss>,
    ) -> Selection<'a> {
        let context = self.context;
        let (least, devices) = (
            nearest.solution.cost.between_spans(),
            nearest.devices.clone(),
        );
        let mut best = nearest;
        for (rating, fixed) in choices {
            let valid = !context.job.require_linked || links.are_linked(&best.solution.gpus);
            // No CPUs make a choice better than its GPUs alone are, and later ones are no better.
            let cost = &best.solution.cost;
            let so_far = Rating {
                span: [
                    cost.task_packages,
                    cost.task_nodes,
                    cost.job[0],
                    cost.job[1],
                ],
                ..best.links
            };
            if valid && so_far <= rating && cost.between_spans() <= least && self.listed.is_none() {
                break;
            }
            let Ok(mut found) = solve(Devices {
                fixed,
                by_links: true,
                ..devices.clone()
            }) else {
                continue;
            };
            if self.listed.is_none() && !context.resizes() {
                found.solution.sort(context);
            }
            let found = found.rated(links);
            if !valid || found.beats(&best) {
                best = found;
            }
        }
        best
    }

    /// The cheapest selection out of these devices, by all terms but their links.
    fn with(
        &self,
        devices: Devices<'a>,
        fence: Option<&Fence>,
        with_layout: bool,
    ) -> Result<Selection<'a>, Miss> {
        let Self { context, count, .. } = *self;
        let job = context.job;
        let (positions, usable) = match fence {
            Some((positions, cpus)) => (positions.clone(), cpus & &self.scope.usable),
            None => (0..context.topology.order().len(), self.scope.usable.clone()),
        };
        let units = Units::new(context, &usable, count);
        let problem = || {
            // Memory that spills would leave the one domain.
            let spills = job.may_spill() && fence.is_none();
            let mut problem = Problem::new(
                context,
                &units,
                &devices,
                positions.clone(),
                &usable,
                spills,
                count,
            );
            if with_layout {
                let layout = Memory::of_layout(
                    context,
                    &problem.tree,
                    &usable,
                    count,
                    problem.most_sites(),
                    fence.is_some(),
                );
                problem.memory.extend(layout);
            }
            problem
        };
        let has_room = match (&self.listed, job.millicpus) {
            (_, Some(each)) => {
                fractional::has_room(context, &usable, count, each)
                    && (fence.is_none() || problem().holds(&vec![usable.clone(); count]))
            }
            (Some(_), _) if fence.is_none() => true,
            (Some(listed), _) => {
                listed.iter().all(|cpus| cpus.is_subset(&usable)) && problem().holds(listed)
            }
            (None, _) => units.suffice(job, count),
        };
        if !has_room || (fence.is_some() && context.resizes() && problem().strands_pages()) {
            return Err(Miss::NoRoom);
        }

        let mut notes = Vec::new();
        let (mut solution, rule) = match (&self.listed, job.size()) {
            (Some(listed), _) => (
                pairing::beside_cpus(context, &devices, listed.clone()),
                CpuRule::Listed,
            ),
            (None, None) if job.millicpus.is_some() => (
                fractional::place(context, &devices, &usable, count),
                CpuRule::Pool,
            ),
            (None, None) => without_size::share(context, &usable, &devices, count, problem)?,
            (None, Some(_)) => {
                let mut problem = problem();
                let solution = match ordered::interleave(&problem, count, &mut notes) {
                    Some(cpus) => Solution {
                        cpus,
                        ..Solution::default()
                    },
                    None => minimise(&mut problem, count, &job.distribute)?,
                };
                let beside = devices.first().map(|shelf| CpuRule::Beside(shelf.class));
                (
                    solution,
                    beside.unwrap_or_else(|| CpuRule::Dealt(job.distribute.clone())),
                )
            }
        };
        if job.size().is_none() && job.millicpus.is_none() && fence.is_some() {
            // A job without a size takes the domain that has the most for it.
            let cpus: CpuSet = solution.cpus.iter().collect();
            solution.cost.fragmentation = u64::MAX - cpus.len() as u64;
        }
        solution.choices.insert(
            0,
            Choice::Cpus {
                size: job.size(),
                rule,
            },
        );
        Ok(Selection {
            solution,
            devices,
            usable,
            notes,
            links: Rating::default(),
        })
    }
}
