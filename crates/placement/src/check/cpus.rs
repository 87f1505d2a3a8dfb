//! Checks the CPUs of one host's tasks.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, Level, Location, LocationError};

use super::{Fault, Host, order};
use crate::{Binding, JobSpec, Unit};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    match Judge::new(host) {
        Ok(judge) => judge.check(faults),
        Err(error) => faults.push(Fault::NoSuchLocation(error)),
    }
}

struct Judge<'a> {
    host: Host<'a>,
    within: CpuSet,
    reserved: CpuSet,
    /// The isolated CPUs that the job must keep off.
    unnamed: CpuSet,
    /// What the job may use.
    open: CpuSet,
    listed: Vec<CpuSet>,
    /// The most threads of one core that the job may use.
    threads_per_core: usize,
}

impl<'a> Judge<'a> {
    fn new(host: Host<'a>) -> Result<Self, LocationError> {
        let Host {
            topology,
            job,
            tasks,
            ..
        } = host;
        let resolve = |location: &Location| location.resolve(topology);
        let within = job
            .within
            .as_ref()
            .map_or_else(|| Ok(topology.inherited_cpus().clone()), resolve)?;
        let reserved = job
            .reserve
            .as_ref()
            .map(resolve)
            .transpose()?
            .unwrap_or_default();
        let listed = job.cpu_list.iter().take(tasks.len());
        let listed: Vec<CpuSet> = listed.map(resolve).collect::<Result<_, _>>()?;
        let mut open = &(&within & topology.allowed_cpus()) - &reserved;
        let named = job
            .within
            .iter()
            .chain(&job.cpu_list)
            .flat_map(|location| location.named_cpus(topology));
        let mut unnamed = named.fold(topology.isolated_cpus().clone(), |left, named| {
            &left - &named
        });
        let no_others = |cpus: &CpuSet| (cpus & &open).is_subset(&unnamed);
        if no_others(&open) || (!listed.is_empty() && listed.iter().all(no_others)) {
            unnamed = CpuSet::new();
        }
        open -= &unnamed;
        let widest = topology
            .domains(Level::Core)
            .iter()
            .map(|core| (&core.cpus & &open).len())
            .max()
            .unwrap_or(1);
        Ok(Self {
            host,
            within,
            reserved,
            open,
            listed: listed.iter().map(|cpus| cpus - &unnamed).collect(),
            unnamed,
            threads_per_core: job.smt.map_or(widest, |smt| widest.min(smt as usize)),
        })
    }

    fn check(&self, faults: &mut Vec<Fault>) {
        let Host {
            topology,
            job,
            tasks,
            ..
        } = self.host;
        let mut used = CpuSet::new();
        for (place, task) in tasks.iter().enumerate() {
            let rank = task.rank;
            if task.cpus.is_none() && job.bind != Some(Binding::None) {
                faults.push(Fault::Unbound { rank });
                continue;
            }
            let cpus = self.host.cpus(task);
            used |= cpus;
            let misplaced = self.misplaced(rank, cpus);
            faults.extend(misplaced.or_else(|| self.misshapen(rank, place, cpus)));
        }
        let free = &(&self.open - &used) - &self.host.plan.held;
        faults.extend(order::check(self.host, &free).err());
        if let Some(limit) = job.smt {
            let crowded = topology
                .domains(Level::Core)
                .iter()
                .map(|core| &core.cpus & &used);
            faults.extend(
                crowded
                    .filter(|cpus| cpus.len() > limit as usize)
                    .map(|cpus| Fault::PastSmt { cpus, limit }),
            );
        }
        if let Some(level) = job
            .require_one
            .filter(|&level| !job.best_effort && !topology.domains(level).is_empty())
            && !topology
                .domains(level)
                .iter()
                .any(|domain| used.is_subset(&domain.cpus))
        {
            faults.push(Fault::NotInOne { level, cpus: used });
        }
        if let Some(each) = job.millicpus {
            faults.extend(self.too_few_millicpus(each));
        } else if !job.oversubscribe && self.listed.is_empty() && !self.may_widen() {
            self.overlaps(faults);
        }
    }

    /// All tasks have the same CPUs, and those are enough for all.
    fn too_few_millicpus(&self, each: u32) -> Option<Fault> {
        let tasks = self.host.tasks;
        let all: CpuSet = tasks.iter().map(|task| self.host.cpus(task)).collect();
        if let Some(task) = tasks.iter().find(|task| *self.host.cpus(task) != all) {
            return Some(Fault::NotOnPool {
                rank: task.rank,
                missing: &all - self.host.cpus(task),
            });
        }
        let asked = tasks.len() as u64 * u64::from(each);
        (asked > all.len() as u64 * u64::from(JobSpec::MILLICPUS_PER_CPU))
            .then_some(Fault::TooFewMillicpus { asked, cpus: all })
    }

    fn misplaced(&self, rank: u32, cpus: &CpuSet) -> Option<Fault> {
        let topology = self.host.topology;
        let outside = |fence: &CpuSet| (!cpus.is_subset(fence)).then(|| cpus - fence);
        if cpus.is_empty() {
            Some(Fault::NoCpus { rank })
        } else if let Some(cpus) = outside(topology.cpus()) {
            Some(Fault::Offline { rank, cpus })
        } else if let Some(cpus) = outside(topology.allowed_cpus()) {
            Some(Fault::OutsideCgroup { rank, cpus })
        } else if let Some(cpus) = outside(&self.within) {
            Some(Fault::OutsideAffinity { rank, cpus })
        } else if !cpus.is_disjoint(&self.unnamed) {
            Some(Fault::Isolated {
                rank,
                cpus: cpus & &self.unnamed,
            })
        } else {
            (!cpus.is_disjoint(&self.reserved)).then(|| Fault::Reserved {
                rank,
                cpus: cpus & &self.reserved,
            })
        }
    }

    fn misshapen(&self, rank: u32, place: usize, cpus: &CpuSet) -> Option<Fault> {
        let job = self.host.job;
        let cores = self.host.cores(cpus);
        if let Some(asked) = self.listed.get(place % self.listed.len().max(1)) {
            let enough = job.best_effort || asked.is_subset(cpus);
            if !enough || !cpus.is_subset(&self.reach(asked)) {
                return Some(Fault::NotAsListed {
                    rank,
                    asked: asked.clone(),
                    planned: cpus.clone(),
                });
            }
        }
        if let Some((asked, unit)) = job.size() {
            let planned = if unit == Unit::Core {
                cores.len()
            } else {
                cpus.len()
            } as u32;
            let widens = if unit == Unit::Core {
                self.may_widen()
            } else {
                !matches!(job.bind, None | Some(Binding::To(Level::Thread)))
            };
            if planned < asked || (planned > asked && !widens) {
                return Some(Fault::WrongSize {
                    rank,
                    unit,
                    asked,
                    planned,
                });
            }
        }
        if job.cores.is_some() || job.whole_cores {
            // A size in CPUs may leave threads of its cores idle, but they must be the job's to leave.
            let had = if job.cpus.is_some() { &self.open } else { cpus };
            if let Some(core) = cores
                .iter()
                .find(|&core| (core & had).len() < core.len().min(self.threads_per_core))
            {
                return Some(Fault::PartialCore {
                    rank,
                    core: core.clone(),
                });
            }
        }
        let Some(Binding::To(level)) = job.bind else {
            return None;
        };
        let missing = self.not_widened_to(cpus);
        (!missing.is_empty()).then_some(Fault::NotWidened {
            rank,
            level,
            missing,
        })
    }

    /// The CPUs that a task lacks of the domains that it is bound to, and could have had.
    fn not_widened_to(&self, cpus: &CpuSet) -> CpuSet {
        let Host {
            topology,
            job,
            plan,
            ..
        } = self.host;
        let whole = job.cores.is_some() || job.whole_cores;
        let mut missing = &(&(&self.reach(cpus) & &self.open) - cpus) - &plan.held;
        for core in self.host.cores(&missing) {
            let open = (&core & &self.open).len();
            let cut = open < core.len().min(self.threads_per_core);
            let shared = !core.is_disjoint(&plan.held);
            if (whole && (cut || shared))
                || job.smt.is_some_and(|smt| shared || open > smt as usize)
            {
                missing -= &core;
            }
        }
        // A job that is kept in one domain is not widened out of it.
        for fence in job.require_one.into_iter().chain(job.prefer_one) {
            let own = cpus.first().and_then(|cpu| topology.index_of(fence, cpu));
            missing = missing
                .iter()
                .filter(|&cpu| topology.index_of(fence, cpu) == own)
                .collect();
        }
        missing
    }

    /// Whether the binding level lets tasks share what they were given.
    fn may_widen(&self) -> bool {
        let Host {
            topology,
            job,
            tasks,
            ..
        } = self.host;
        match job.bind {
            None | Some(Binding::To(Level::Thread)) => false,
            Some(Binding::To(Level::Core)) => {
                // Tasks share a core rather than leave their devices, their memory or one domain.
                let cores_suffice = job.cpus.is_none()
                    && self.host.may_go_anywhere()
                    && self.host.plan.held.is_empty()
                    && tasks.len() <= topology.domains(Level::Core).len()
                    && self.open == *topology.cpus();
                !(job.cores.is_some() || job.whole_cores || cores_suffice)
            }
            Some(_) => true,
        }
    }

    /// The most that `cpus` may have been widened to.
    fn reach(&self, cpus: &CpuSet) -> CpuSet {
        let topology = self.host.topology;
        match self.host.job.bind {
            None => cpus.clone(),
            Some(Binding::To(level))
                if level < Level::Package || !topology.domains(level).is_empty() =>
            {
                let touched = topology
                    .domains(level)
                    .iter()
                    .map(|domain| &domain.cpus)
                    .filter(|domain| !domain.is_disjoint(cpus));
                touched.chain([cpus]).collect()
            }
            Some(_) => topology.cpus().clone(),
        }
    }

    fn overlaps(&self, faults: &mut Vec<Fault>) {
        let mut owners: BTreeMap<CpuId, u32> = BTreeMap::new();
        for task in self.host.tasks {
            let Some(cpus) = &task.cpus else { continue };
            let claimed = if self.host.job.whole_cores {
                self.host.cores(cpus).iter().collect()
            } else {
                cpus.clone()
            };
            let mut shared: BTreeMap<u32, CpuSet> = BTreeMap::new();
            for cpu in &claimed {
                if let Some(other) = owners.insert(cpu, task.rank) {
                    shared.entry(other).or_default().insert(cpu);
                }
            }
            faults.extend(shared.into_iter().map(|(other, cpus)| Fault::Overlap {
                rank: task.rank,
                other,
                cpus,
            }));
        }
    }
}
