//! Gives each task its CPUs and devices, inside one domain if the job asks for that.

use std::cmp::Ordering;

use pinfold_topo_model::{CpuSet, Level};

use super::devices::Devices;
use super::minimise::Miss;
use super::pools::Memory;
use super::problem::Problem;
use super::request::{Fence, Request, Selection};
use super::scope::Scope;
use super::shelf::Shelf;
use super::units::Units;
use super::{Context, Log, fractional, listed, memory, pairing, search};
use crate::explain::{Choice, TaskCount};
use crate::{DeviceClass, JobSpec, Note, Reason, Task};

/// Makes `count` tasks, or as many as the job implies. Also says which CPUs they may be widened to.
pub(super) fn select(
    context: Context,
    scope: &Scope,
    count: Option<u32>,
    log: &mut Log,
) -> Result<(Vec<Task>, CpuSet), Reason> {
    let Context { topology, job, .. } = context;
    let (gpus, nics) = (
        Shelf::new(context, DeviceClass::Gpu)?,
        Shelf::new(context, DeviceClass::Nic)?,
    );
    let count = count.map_or_else(
        || implied_count(job, gpus.as_ref(), log),
        |count| count as usize,
    );
    if count > JobSpec::MAX_PER_HOST as usize {
        return Err(Reason::TooManyTasks {
            tasks: count as u32,
        });
    }
    let context = context.with_tasks(count);
    gpus.iter()
        .chain(&nics)
        .try_for_each(|shelf| shelf.must_serve(context, count))?;
    memory::within_cgroup_limit(context, count)?;
    note_idle_options(context, log)?;
    let listed_gpus = listed::gpus(context, count)?;
    let request = Request {
        context,
        scope,
        count,
        gpus: gpus.as_ref(),
        nics: nics.as_ref(),
        listed: listed::give(context, scope, count, log)?,
    };

    // A job that fits nowhere with its arenas is placed without them, so that their layout can
    // say what is short.
    let has_layout = job.arenas.is_some() || job.banks.is_some();
    let (mut selection, bound) = match request.best(has_layout) {
        Err(_) if has_layout => request.best(false),
        best => best,
    }
    .map_err(|miss| request.refusal(miss))?;

    for level in [job.prefer_one, job.require_one].into_iter().flatten() {
        if bound.contains(&level) {
            log.choices.push(Choice::InOne(level));
        } else if !topology.domains(level).is_empty() {
            log.note(Note::NotInOne { level });
        }
    }
    log.choices.append(&mut selection.solution.choices);
    log.notes.append(&mut selection.notes);
    let mut tasks = pairing::equip(context, &selection.devices, selection.solution, log);
    for (task, gpus) in tasks.iter_mut().zip(listed_gpus) {
        task.devices.splice(..0, gpus);
    }
    Ok((tasks, selection.usable))
}

fn implied_count(job: &JobSpec, gpus: Option<&Shelf>, log: &mut Log) -> usize {
    let (count, source) = match (job.cpu_list.len(), gpus) {
        (0, Some(gpus)) => (gpus.free.len() / gpus.each, TaskCount::Gpus),
        (0, None) => (1, TaskCount::One),
        (entries, _) => (entries, TaskCount::Listed),
    };
    log.choices.push(Choice::Tasks(source));
    count.max(1)
}

/// Notes the options that this job or this machine gives nothing to do.
fn note_idle_options(context: Context, log: &mut Log) -> Result<(), Reason> {
    let job = context.job;
    let ordered = context
        .orders()
        .into_iter()
        .flat_map(|orders| orders.keys().copied());
    let named = job
        .require_one
        .into_iter()
        .chain(job.prefer_one)
        .chain(ordered);
    for level in named.filter(|&level| context.lacks(level)) {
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
    /// The best selection, and the levels of which it keeps to one domain. Keeping to them comes
    /// before every term of the cost.
    fn best(&self, with_layout: bool) -> Result<(Selection<'a>, Vec<Level>), Miss> {
        let Context { topology, job, .. } = self.context;
        let present = |level: &Level| !topology.domains(*level).is_empty();
        let (required, preferred) = (
            job.require_one.filter(present),
            job.prefer_one.filter(present),
        );
        let mut bound: Vec<Level> = required.into_iter().chain(preferred).collect();
        let mut best = self.best_inside(&bound, with_layout);
        if preferred.is_some() {
            // A preference is no reason to share a CPU or a GPU.
            let crowding = best.as_ref().ok().map(Selection::crowding);
            if crowding != Some((1, 1)) {
                let looser = self.best_inside(required.as_slice(), with_layout);
                let is_roomier = |looser: &Selection| Some(looser.crowding()) < crowding;
                if best.is_err() || looser.as_ref().is_ok_and(is_roomier) {
                    (best, _) = (looser, bound.pop());
                }
            }
        }
        if best.is_err() && required.is_some() && job.best_effort {
            (best, bound) = (self.inside(None, with_layout), Vec::new());
        }
        Ok((best?, bound))
    }

    /// The best selection that lies in one domain of each of `levels`.
    fn best_inside(&self, levels: &[Level], with_layout: bool) -> Result<Selection<'a>, Miss> {
        if levels.is_empty() {
            return self.inside(None, with_layout);
        }
        let (mut best, mut miss) = (None::<Selection>, Miss::NoRoom);
        for fence in self.fences(levels) {
            match self.inside(Some(&fence), with_layout) {
                Ok(found) => {
                    let is_better = |best: &Selection| match found.crowding().cmp(&best.crowding())
                    {
                        Ordering::Equal => found.beats(best),
                        order => order.is_lt(),
                    };
                    if best.as_ref().is_none_or(is_better) {
                        best = Some(found);
                    }
                }
                Err(this) => miss = miss.max(this),
            }
        }
        best.ok_or(miss)
    }

    /// The parts of the machine that lie in one domain of each of `levels`.
    fn fences(&self, levels: &[Level]) -> impl Iterator<Item = Fence> {
        let topology = self.context.topology;
        let domains = move |cpu| {
            levels
                .iter()
                .map(move |&level| topology.index_of(level, cpu))
        };
        let runs = topology
            .order()
            .chunk_by(move |&a, &b| domains(a).eq(domains(b)));
        runs.filter(move |run| domains(run[0]).all(|domain| domain.is_some()))
            .map(|run| {
                let start = topology.position(run[0]).unwrap_or(0);
                (start..start + run.len(), run.iter().copied().collect())
            })
    }

    /// What the job needs and cannot have.
    fn refusal(&self, miss: Miss) -> Reason {
        let Self {
            context,
            scope,
            count,
            ..
        } = *self;
        let Context { topology, job, .. } = context;
        if miss == Miss::CutOff {
            return Reason::SearchCutOff {
                steps: search::STEPS,
            };
        }
        if let Some(reason) = fractional::too_few(context, &scope.usable, count) {
            return reason;
        }
        let anywhere = || {
            Request {
                context: Context {
                    any_fit: true,
                    ..context
                },
                listed: self.listed.clone(),
                ..*self
            }
            .inside(None, false)
        };
        let miss = job
            .require_one
            .map_or(Err(miss), |_| anywhere().map(drop))
            .err();
        if let Some(level) = job.require_one.filter(|_| miss.is_none()) {
            let free = topology
                .domains(level)
                .iter()
                .map(|domain| (&domain.cpus & &scope.usable).len());
            return Reason::NotInOne {
                level,
                most_cpus: free.max().unwrap_or(0) as u32,
            };
        }
        if let (Some(Miss::Unlinked), Some(each)) = (miss, job.gpus) {
            return Reason::NotLinked {
                sets: if each == 1 { 1 } else { count as u32 },
                size: if each == 1 { count as u32 } else { each },
                links: topology.links().len(),
            };
        }
        let units = Units::new(context, &scope.usable, count);
        let devices = Devices::default();
        let problem = Problem::new(
            context,
            &units,
            &devices,
            0..topology.order().len(),
            &scope.usable,
            false,
            count,
        );
        let has_cpus = job.millicpus.is_some() || units.suffice(job, count);
        let all = 0..problem.tree.sites.len();
        let scarcest = problem
            .memory
            .iter()
            .min_by_key(|memory| memory.pools.slots(all.clone()));
        if let Some(Memory {
            pools, page_size, ..
        }) = scarcest.filter(|_| has_cpus)
        {
            return memory::too_little(
                context,
                count,
                *page_size,
                pools.each,
                &pools.of(all),
                &pools.supply,
            );
        }
        let (each, unit, available) = units.in_words(context, &scope.usable);
        Reason::TooFewCpus {
            tasks: count as u32,
            each,
            unit,
            available,
            unusable: scope.obstacles(context, topology.cpus()),
        }
    }
}
