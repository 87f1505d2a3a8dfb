//! Checks the CPUs of one host's tasks.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, Level, Location, LocationError};

use super::{Fault, Host, order};
use crate::{Binding, JobSpec, Unit};

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    match Checker::new(host) {
        Ok(checker) => checker.check(faults),
        Err(error) => faults.push(Fault::NoSuchLocation(error)),
    }
}

struct Checker<'a> {
    host: Host<'a>,
    within: CpuSet,
    reserved: CpuSet,
    /// The isolated CPUs that the job does not name, and so must not use.
    isolated: CpuSet,
    /// The CPUs that the job may use.
    permitted: CpuSet,
    listed: Vec<CpuSet>,
    /// The most threads of one core that the job may use.
    threads_per_core: usize,
}

impl<'a> Checker<'a> {
    fn new(host: Host<'a>) -> Result<Self, LocationError> {
        let (topology, job, tasks) = (host.topology, host.job, host.tasks);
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
        let mut permitted = &(&within & topology.allowed_cpus()) - &reserved;
        let named = job
            .within
            .iter()
            .chain(&job.cpu_list)
            .flat_map(|location| location.named_cpus(topology));
        let mut isolated = named.fold(topology.isolated_cpus().clone(), |left, named| {
            &left - &named
        });
        let no_others = |cpus: &CpuSet| (cpus & &permitted).is_subset(&isolated);
        if no_others(&permitted) || (!listed.is_empty() && listed.iter().all(no_others)) {
            isolated = CpuSet::new();
        }
        permitted -= &isolated;
        let widest = topology
            .domains(Level::Core)
            .iter()
            .map(|core| (&core.cpus & &permitted).len())
            .max()
            .unwrap_or(1);
        Ok(Self {
            host,
            within,
            reserved,
            permitted,
            listed: listed.iter().map(|cpus| cpus - &isolated).collect(),
            isolated,
            threads_per_core: job.smt.map_or(widest, |smt| widest.min(smt as usize)),
        })
    }

    fn check(&self, faults: &mut Vec<Fault>) {
        let (topology, job, tasks) = (self.host.topology, self.host.job, self.host.tasks);
        let mut used = CpuSet::new();
        for (place, task) in tasks.iter().enumerate() {
            let rank = task.rank;
            if task.cpus.is_none() && job.bind != Some(Binding::None) {
                faults.push(Fault::Unbound { rank });
                continue;
            }
            let cpus = self.host.cpus(task);
            used |= cpus;
            let forbidden = self.forbidden_cpus(rank, cpus);
            faults.extend(forbidden.or_else(|| self.wrong_shape(rank, place, cpus)));
        }
        let free = &(&self.permitted - &used) - &self.host.plan.held;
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

    /// Checks that all tasks of a fractional job have the same CPUs, and that those cover their
    /// `millicpus`.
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

    /// Checks that a task has CPUs, and only ones that the job may use.
    fn forbidden_cpus(&self, rank: u32, cpus: &CpuSet) -> Option<Fault> {
        let topology = self.host.topology;
        let outside = |limit: &CpuSet| (!cpus.is_subset(limit)).then(|| cpus - limit);
        if cpus.is_empty() {
            Some(Fault::NoCpus { rank })
        } else if let Some(cpus) = outside(topology.cpus()) {
            Some(Fault::Offline { rank, cpus })
        } else if let Some(cpus) = outside(topology.allowed_cpus()) {
            Some(Fault::OutsideCgroup { rank, cpus })
        } else if let Some(cpus) = outside(&self.within) {
            Some(Fault::OutsideAffinity { rank, cpus })
        } else if !cpus.is_disjoint(&self.isolated) {
            Some(Fault::Isolated {
                rank,
                cpus: cpus & &self.isolated,
            })
        } else {
            (!cpus.is_disjoint(&self.reserved)).then(|| Fault::Reserved {
                rank,
                cpus: cpus & &self.reserved,
            })
        }
    }

    /// Checks a task's CPUs against `cpu_list`, its size, whole cores and the binding level.
    fn wrong_shape(&self, rank: u32, place: usize, cpus: &CpuSet) -> Option<Fault> {
        let job = self.host.job;
        let cores = self.host.cores(cpus);
        if let Some(asked) = self.listed.get(place % self.listed.len().max(1)) {
            let enough = job.best_effort || asked.is_subset(cpus);
            if !enough || !cpus.is_subset(&self.widened(asked)) {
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
            // With `cpus`, a task may leave threads of its cores idle. The job must still be
            // permitted to use them.
            let available = if job.cpus.is_some() {
                &self.permitted
            } else {
                cpus
            };
            if let Some(core) = cores
                .iter()
                .find(|&core| (core & available).len() < core.len().min(self.threads_per_core))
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

    /// The CPUs that widening to the binding level should have added to `cpus`.
    fn not_widened_to(&self, cpus: &CpuSet) -> CpuSet {
        let (topology, job, plan) = (self.host.topology, self.host.job, self.host.plan);
        let whole = job.cores.is_some() || job.whole_cores;
        let mut missing = &(&(&self.widened(cpus) & &self.permitted) - cpus) - &plan.held;
        for core in self.host.cores(&missing) {
            let permitted = (&core & &self.permitted).len();
            let partial = permitted < core.len().min(self.threads_per_core);
            let shared = !core.is_disjoint(&plan.held);
            if (whole && (partial || shared))
                || job
                    .smt
                    .is_some_and(|smt| shared || permitted > smt as usize)
            {
                missing -= &core;
            }
        }
        // A job that is kept in one domain is not widened out of it.
        for level in job.require_one.into_iter().chain(job.prefer_one) {
            let domain = |cpu| topology.index_of(level, cpu);
            let own = cpus.first().and_then(domain);
            missing = missing.iter().filter(|&cpu| domain(cpu) == own).collect();
        }
        missing
    }

    /// Whether widening to the binding level may make tasks overlap.
    fn may_widen(&self) -> bool {
        let (topology, job, tasks) = (self.host.topology, self.host.job, self.host.tasks);
        match job.bind {
            None | Some(Binding::To(Level::Thread)) => false,
            Some(Binding::To(Level::Core)) => {
                // Tasks may share a core if that keeps them near their devices or memory, or in one
                // domain.
                let cores_suffice = job.cpus.is_none()
                    && self.host.needs_only_cpus()
                    && self.host.plan.held.is_empty()
                    && tasks.len() <= topology.domains(Level::Core).len()
                    && self.permitted == *topology.cpus();
                !(job.cores.is_some() || job.whole_cores || cores_suffice)
            }
            Some(_) => true,
        }
    }

    /// The largest set that binding could widen `cpus` to.
    fn widened(&self, cpus: &CpuSet) -> CpuSet {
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
