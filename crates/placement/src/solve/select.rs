//! The second pass: gives each task its CPUs and devices, or says why the job does not fit.
//!
//! This file handles `require_one` and `prefer_one`: it has [`super::request`] solve the job once
//! in each domain of that level, and keeps the best result. Other jobs are solved once, on the
//! whole machine.

use std::cmp::Ordering;

use pinfold_topo_model::{CpuSet, Level};

use super::devices::Devices;
use super::minimise::Failure;

use super::inventory::Inventory;
use super::problem::Problem;
use super::request::{Region, Request, Selection};
use super::scope::Scope;
use super::units::Units;
use super::{Context, Log, assign_devices, fractional, listed, memory};
use crate::explain::{Choice, TaskCount};
use crate::{DeviceClass, JobSpec, Note, Reason, Task};

/// Makes `count` tasks, or as many as the job implies. Also returns the CPUs that binding may widen
/// them to.
pub(super) fn select(
    context: Context,
    scope: &Scope,
    count: Option<u32>,
    log: &mut Log,
) -> Result<(Vec<Task>, CpuSet), Reason> {
    let job = context.job;
    let gpus = Inventory::new(context, DeviceClass::Gpu)?;
    let nics = Inventory::new(context, DeviceClass::Nic)?;
    let count = count.unwrap_or_else(|| implied_count(job, gpus.as_ref(), log));
    if count > JobSpec::MAX_PER_HOST {
        return Err(Reason::TooManyTasks { tasks: count });
    }
    let count = count as usize;
    let context = context.with_tasks(count);
    for inventory in gpus.iter().chain(&nics) {
        inventory.require_enough(context, count)?;
    }
    memory::within_cgroup_limit(context, count)?;
    note_unused_options(context, log)?;
    let listed_gpus = listed::gpus(context, count)?;
    let request = Request {
        context,
        scope,
        count,
        gpus: gpus.as_ref(),
        nics: nics.as_ref(),
        listed: listed::cpus(context, scope, count, log)?,
    };

    // If the job fits nowhere with its arenas and banks, place it without them. The layout pass
    // then fails with a refusal that says how much memory is missing.
    let has_layout = job.arenas.is_some() || job.banks.is_some();
    let best = match request.best(has_layout) {
        Err(_) if has_layout => request.best(false),
        best => best,
    };
    let (mut selection, met_levels) = best.map_err(|failure| request.refusal(failure))?;

    for level in [job.prefer_one, job.require_one].into_iter().flatten() {
        if met_levels.contains(&level) {
            log.choices.push(Choice::InOne(level));
        } else if !context.topology.domains(level).is_empty() {
            log.note(Note::NotInOne { level });
        }
    }
    log.choices.append(&mut selection.solution.choices);
    log.notes.append(&mut selection.notes);
    let mut tasks =
        assign_devices::build_tasks(context, &selection.devices, selection.solution, log);
    for (task, gpus) in tasks.iter_mut().zip(listed_gpus) {
        task.devices.splice(..0, gpus);
    }
    Ok((tasks, selection.usable))
}

/// The number of tasks of a job that does not state one.
fn implied_count(job: &JobSpec, gpus: Option<&Inventory>, log: &mut Log) -> u32 {
    let (count, source) = match (job.cpu_list.len(), gpus) {
        (0, Some(gpus)) => (gpus.free.len() / gpus.per_task, TaskCount::Gpus),
        (0, None) => (1, TaskCount::One),
        (entries, _) => (entries, TaskCount::Listed),
    };
    log.choices.push(Choice::Tasks(source));
    count.max(1) as u32
}

/// Adds a note for each option that has no effect on this job or machine. Fails if `require_one`
/// names a level that the machine lacks.
fn note_unused_options(context: Context, log: &mut Log) -> Result<(), Reason> {
    let job = context.job;
    let ordered = context.orders().into_iter().flat_map(|all| all.keys());
    let named = job.require_one.iter().chain(&job.prefer_one).chain(ordered);
    for level in named.copied().filter(|&level| context.lacks_level(level)) {
        if job.require_one == Some(level) && !job.best_effort {
            return Err(Reason::NoSuchLevel(level));
        }
        log.note(Note::DroppedLevel { level });
    }
    let (gpus, devices) = (job.has_gpus(), job.has_gpus() || job.nics.is_some());
    let idle = [
        ("gpu-list", job.gpu_list.is_some() && !gpus),
        ("gpu-visibility", job.gpu_visibility.is_some() && !gpus),
        ("device-near", !job.device_near.is_empty() && !devices),
        ("share-devices", job.share_devices && !devices),
    ];
    for (option, _) in idle.into_iter().filter(|&(_, idle)| idle) {
        log.note(Note::NoEffect {
            option: option.to_owned(),
        });
    }
    Ok(())
}

impl<'a> Request<'a> {
    /// The best selection, and the levels of `require_one` and `prefer_one` that it satisfies.
    /// Satisfying them outranks every term of the cost.
    fn best(&self, with_layout: bool) -> Result<(Selection<'a>, Vec<Level>), Failure> {
        let Context { topology, job, .. } = self.context;
        let present = |level: &Level| !topology.domains(*level).is_empty();
        let required = job.require_one.filter(present);
        let preferred = job.prefer_one.filter(present);
        let mut met_levels: Vec<Level> = required.into_iter().chain(preferred).collect();
        let mut best = self.best_in_one_domain(&met_levels, with_layout);
        if preferred.is_some() {
            // Drop `prefer_one` if no domain holds the job, or if its tasks would share fewer CPUs
            // or GPUs without it.
            let oversubscription = best.as_ref().ok().map(Selection::oversubscription);
            if oversubscription != Some((1, 1)) {
                let looser = self.best_in_one_domain(required.as_slice(), with_layout);
                let shares_less =
                    |looser: &Selection| Some(looser.oversubscription()) < oversubscription;
                if best.is_err() || looser.as_ref().is_ok_and(shares_less) {
                    (best, _) = (looser, met_levels.pop());
                }
            }
        }
        if best.is_err() && required.is_some() && job.best_effort {
            (best, met_levels) = (self.solve_in(None, with_layout), Vec::new());
        }
        Ok((best?, met_levels))
    }

    /// The best selection that lies in one domain of each of `levels`.
    fn best_in_one_domain(
        &self,
        levels: &[Level],
        with_layout: bool,
    ) -> Result<Selection<'a>, Failure> {
        if levels.is_empty() {
            return self.solve_in(None, with_layout);
        }
        let (mut best, mut failure) = (None::<Selection>, Failure::NoRoom);
        for region in self.regions(levels) {
            match self.solve_in(Some(&region), with_layout) {
                Ok(found) => {
                    let is_better = |best: &Selection| match found
                        .oversubscription()
                        .cmp(&best.oversubscription())
                    {
                        Ordering::Equal => found.beats(best),
                        order => order.is_lt(),
                    };
                    if best.as_ref().is_none_or(is_better) {
                        best = Some(found);
                    }
                }
                Err(this) => failure = failure.max(this),
            }
        }
        best.ok_or(failure)
    }

    /// The largest regions that lie in one domain of each of `levels`.
    fn regions(&self, levels: &[Level]) -> impl Iterator<Item = Region> {
        let topology = self.context.topology;
        let domains = move |cpu| (levels.iter()).map(move |&level| topology.index_of(level, cpu));
        let runs = (topology.order()).chunk_by(move |&a, &b| domains(a).eq(domains(b)));
        runs.filter(move |run| domains(run[0]).all(|domain| domain.is_some()))
            .map(|run| {
                let start = topology.position(run[0]).unwrap_or(0);
                Region {
                    positions: start..start + run.len(),
                    cpus: run.iter().copied().collect(),
                }
            })
    }

    /// Works out which of the job's needs cannot be met.
    fn refusal(&self, mut failure: Failure) -> Reason {
        let (context, usable, count) = (self.context, &self.scope.usable, self.count);
        let Context { topology, job, .. } = context;
        if failure == Failure::CutOff {
            return Reason::SearchCutOff;
        }
        if let Some(reason) = fractional::too_few(context, usable, count) {
            return reason;
        }
        if let Some(level) = job.require_one {
            // `require_one` is the reason, unless the job is known not to fit without it either.
            let listed = self.listed.clone();
            let mut anywhere = Request { listed, ..*self };
            anywhere.context.any_fit = true;
            let remaining = anywhere.solve_in(None, false).err();
            let Some(remaining) = remaining.filter(|&it| it != Failure::CutOff) else {
                let domains = topology.domains(level).iter();
                let free = domains.map(|domain| (&domain.cpus & usable).len());
                let most_cpus = free.max().unwrap_or(0) as u32;
                return Reason::NotInOne { level, most_cpus };
            };
            failure = remaining;
        }
        match (failure, job.gpus) {
            (Failure::Unlinked, Some(each)) => Reason::NotLinked {
                sets: if each == 1 { 1 } else { count as u32 },
                size: if each == 1 { count as u32 } else { each },
                links: topology.links().len(),
            },
            _ => self.shortage(),
        }
    }

    /// Blames the scarcest kind of memory if there are enough CPUs, and otherwise the CPUs.
    fn shortage(&self) -> Reason {
        let (context, usable, count) = (self.context, &self.scope.usable, self.count);
        let Context { topology, job, .. } = context;
        let (units, devices) = (Units::new(context, usable, count), Devices::default());
        let positions = 0..topology.order().len();
        let problem = Problem::new(context, &units, &devices, positions, usable, false, count);
        let has_cpus = job.millicpus.is_some() || units.suffice(job, count);
        let sites = 0..problem.tree.sites.len();
        let scarcest = (problem.memory.iter()).min_by_key(|kind| kind.supply.slots(sites.clone()));
        if let Some(kind) = scarcest.filter(|_| has_cpus) {
            let (each, free) = (kind.supply.per_task, &kind.supply.capacity);
            let nodes = kind.supply.sources_of(sites);
            return memory::too_little(context, count, kind.page_size, each, &nodes, free);
        }
        let (each, unit, available) = units.for_refusal(context, usable);
        Reason::TooFewCpus {
            tasks: count as u32,
            each,
            unit,
            available,
            unusable: self.scope.obstacles(context, topology.cpus()),
        }
    }
}
