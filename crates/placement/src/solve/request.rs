//! Solves a job inside one region of the machine, for [`super::select`].
//!
//! It first places the job without looking at GPU links, by the method that suits the job: listed
//! CPUs, `millicpus`, no size, or a size. If some GPUs are better linked than others, it then
//! places the job again on each of the best sets that [`super::links`] finds.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::inventory::Inventory;
use super::links::{Links, Rating};
use super::minimise::{Failure, Solution, minimise};
use super::problem::Problem;
use super::resources::MemoryResource;
use super::scope::Scope;
use super::units::Units;
use super::{Context, assign_devices, fractional, single_site_ordered, without_size};
use crate::Note;
use crate::explain::{Choice, CpuRule, GpuRule};

/// A job's tasks on one host, and the CPUs and devices that they can choose from.
pub(super) struct Request<'a> {
    pub(super) context: Context<'a>,
    pub(super) scope: &'a Scope,
    pub(super) count: usize,
    pub(super) gpus: Option<&'a Inventory<'a>>,
    pub(super) nics: Option<&'a Inventory<'a>>,
    /// Each task's CPUs, if the job lists them.
    pub(super) listed: Option<Vec<CpuSet>>,
}

/// The part of the machine to which `require_one` or `prefer_one` confines one attempt.
pub(super) struct Region {
    /// Its range of the logical CPU order.
    pub(super) positions: Range<usize>,
    pub(super) cpus: CpuSet,
}

/// The result of one attempt.
pub(super) struct Selection<'a> {
    pub(super) solution: Solution,
    pub(super) devices: Devices<'a>,
    /// The CPUs that binding may widen the tasks to.
    pub(super) usable: CpuSet,
    pub(super) notes: Vec<Note>,
    links: Rating,
}

impl Selection<'_> {
    pub(super) fn beats(&self, other: &Self) -> bool {
        (self.links.bandwidth, self.solution.cost) < (other.links.bandwidth, other.solution.cost)
    }

    /// The number of tasks on the busiest chosen GPU, counting other jobs, and the average number
    /// on a CPU, rounded up. `(1, 1)` means that nothing is shared.
    pub(super) fn oversubscription(&self) -> (usize, usize) {
        let Solution { cpus, gpus, .. } = &self.solution;
        let free = self.devices.gpus.iter().flat_map(|gpus| &gpus.free);
        let mut users: Vec<usize> = free.map(|gpu| gpu.users).collect();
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

    fn with_link_rating(mut self, links: &Links) -> Self {
        self.links = links.rate(&self.solution.gpus);
        self.solution.cost.broken_links = self.links.lost_bandwidth;
        self
    }
}

/// Places a job that has `cores` or `cpus`.
fn place_sized(
    mut problem: Problem,
    count: usize,
    notes: &mut Vec<Note>,
) -> Result<(Solution, CpuRule), Failure> {
    let order = &problem.context.job.distribute;
    let solution = match single_site_ordered::interleave(&problem, count, notes) {
        Some(cpus) => Solution::on(cpus),
        None => minimise(&mut problem, count, order)?,
    };
    let rule = match problem.devices.primary() {
        Some(inventory) => CpuRule::NearDevices(inventory.class),
        None => CpuRule::Distributed(order.clone()),
    };
    Ok((solution, rule))
}

impl<'a> Request<'a> {
    /// The cheapest selection inside `region`, or on the whole machine. With `with_layout`, the
    /// tasks must also reach enough memory for the job's arenas and banks.
    pub(super) fn solve_in(
        &self,
        region: Option<&Region>,
        with_layout: bool,
    ) -> Result<Selection<'a>, Failure> {
        let Self { context, count, .. } = *self;
        let cpus = region.map(|region| &region.cpus);
        let devices = Devices::new(context, self.gpus, self.nics, cpus, count);
        let devices = devices.ok_or(Failure::NoRoom)?;
        let solve = |devices| self.solve_with(devices, region, with_layout);
        // This attempt may use any GPUs. So if it fails, no particular set of them fits either.
        let mut best = solve(devices.clone())?;
        let Some(gpus) = self.gpus else {
            return Ok(best);
        };

        let mut rule = match devices.eligible_gpus.len() < count * gpus.per_task {
            _ if gpus.in_rank_order => GpuRule::Ranked,
            true => GpuRule::Shared,
            false => GpuRule::Nearest { linked: false },
        };
        if let Some(links) = Links::new(context, &devices) {
            best = best.with_link_rating(&links);
            if let GpuRule::Nearest { linked } = &mut rule {
                *linked = links.are_linked(std::slice::from_ref(&devices.eligible_gpus));
            }
            if devices.has_choice(count) && !links.are_uniform() {
                let (sets, proven) = links.best_sets(count, gpus.per_task);
                best = self.best_linked(best, &links, sets, solve);
                let (in_tasks, in_job) = best.links.bandwidth.0;
                rule = GpuRule::Links {
                    in_tasks,
                    in_job,
                    proven,
                };
            }
            if context.job.require_linked && !links.are_linked(&best.solution.gpus) {
                return Err(match rule {
                    GpuRule::Links { proven: false, .. } => Failure::CutOff,
                    _ => Failure::Unlinked,
                });
            }
        }
        best.solution.choices.insert(0, Choice::Gpus(rule));
        Ok(best)
    }

    /// Places the job on each of the best-linked `choices` of GPUs, and returns the cheapest
    /// result. `nearest` is the selection to beat, which was made without looking at links.
    fn best_linked(
        &self,
        nearest: Selection<'a>,
        links: &Links,
        choices: Vec<(Rating, Vec<Vec<usize>>)>,
        solve: impl Fn(Devices<'a>) -> Result<Selection<'a>, Failure>,
    ) -> Selection<'a> {
        let context = self.context;
        let least = nearest.solution.cost.spill_nics_and_l3s();
        let devices = nearest.devices.clone();
        let mut best = nearest;
        for (rating, fixed) in choices {
            let valid = !context.job.require_linked || links.are_linked(&best.solution.gpus);
            // A choice's rating is a lower bound, since CPUs can only add packages and nodes.
            // Choices are sorted, so once one cannot win, no later one can.
            let (cost, mut so_far) = (&best.solution.cost, best.links);
            so_far.span = cost.packages_and_nodes();
            if valid
                && so_far <= rating
                && cost.spill_nics_and_l3s() <= least
                && self.listed.is_none()
            {
                break;
            }
            let Ok(mut found) = solve(Devices {
                fixed,
                chosen_by_links: true,
                ..devices.clone()
            }) else {
                continue;
            };
            if self.listed.is_none() && !context.is_resize() {
                found.solution.sort(context);
            }
            let found = found.with_link_rating(links);
            if !valid || found.beats(&best) {
                best = found;
            }
        }
        best
    }

    /// The cheapest selection with these devices, by every term of the cost except links.
    fn solve_with(
        &self,
        devices: Devices<'a>,
        region: Option<&Region>,
        with_layout: bool,
    ) -> Result<Selection<'a>, Failure> {
        let Self { context, count, .. } = *self;
        let (job, confined) = (context.job, region.is_some());
        let (positions, usable) = match region {
            Some(Region { positions, cpus }) => (positions.clone(), cpus & &self.scope.usable),
            None => (0..context.topology.order().len(), self.scope.usable.clone()),
        };
        let units = Units::new(context, &usable, count);
        // Many jobs need no tree, so the problem is built on demand.
        let problem = || {
            // Memory that spills would leave the required domain.
            let (spills, range) = (job.may_spill() && !confined, positions.clone());
            let mut problem =
                Problem::new(context, &units, &devices, range, &usable, spills, count);
            if with_layout {
                let layout = MemoryResource::of_layout(&problem, &usable, count, confined);
                problem.memory.extend(layout);
            }
            problem
        };
        if !self.has_room(&units, &usable, confined, problem) {
            return Err(Failure::NoRoom);
        }

        let mut notes = Vec::new();
        let (mut solution, rule) = match (&self.listed, job.size()) {
            (Some(listed), _) => {
                let solution = assign_devices::with_nearest_gpus(context, &devices, listed.clone());
                (solution, CpuRule::Listed)
            }
            (None, None) if job.millicpus.is_some() => {
                let solution = fractional::place(context, &devices, &usable, count);
                (solution, CpuRule::Pool)
            }
            (None, None) => without_size::place(context, &usable, &devices, count, problem)?,
            (None, Some(_)) => place_sized(problem(), count, &mut notes)?,
        };
        let size = job.size();
        if size.is_none() && job.millicpus.is_none() && confined {
            // Among domains, a job without a size prefers the one that gives it the most CPUs.
            let cpus: CpuSet = solution.cpus.iter().collect();
            solution.cost.fragmentation = u64::MAX - cpus.len() as u64;
        }
        solution.choices.insert(0, Choice::Cpus { size, rule });
        Ok(Selection {
            solution,
            devices,
            usable,
            notes,
            links: Rating::default(),
        })
    }

    /// Rules out a region without searching it. For listed CPUs and `millicpus` this is the only
    /// test, since those jobs have no choice of CPUs.
    fn has_room<'p>(
        &self,
        units: &Units,
        usable: &CpuSet,
        confined: bool,
        problem: impl Fn() -> Problem<'p>,
    ) -> bool {
        let Self { context, count, .. } = *self;
        let has_room = match (&self.listed, context.job.millicpus) {
            (_, Some(each)) => {
                fractional::has_room(context, usable, count, each)
                    && (!confined || problem().accepts(&vec![usable.clone(); count]))
            }
            (Some(_), _) if !confined => true,
            (Some(listed), _) => {
                listed.iter().all(|cpus| cpus.is_subset(usable)) && problem().accepts(listed)
            }
            (None, _) => units.suffice(context.job, count),
        };
        has_room && !(confined && context.is_resize() && problem().has_unreachable_pages())
    }
}
