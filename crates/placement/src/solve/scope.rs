//! Works out which CPUs a job may use.

use pinfold_topo_model::{CpuSet, Level, Location, Topology};

use super::cores::Cores;
use super::{Context, Log};
use crate::explain::Choice;
use crate::{Note, Obstacle, Reason, Task};

pub(super) struct Scope {
    /// Allowed, and inherited or named by `within`.
    named: CpuSet,
    /// Those of `named` that are not reserved.
    unreserved: CpuSet,
    /// Those of `unreserved` that are not isolated, or that the job means to have although they are.
    pub(super) permitted: CpuSet,
    /// Those of `permitted` that nobody holds, in whole cores if the job needs them.
    free: CpuSet,
    /// Those of `free` within the SMT limit.
    pub(super) usable: CpuSet,
}

pub(super) fn resolve(
    context: Context,
    key: &'static str,
    location: &Location,
) -> Result<CpuSet, Reason> {
    location
        .resolve(context.topology)
        .map_err(|error| Reason::NoSuchLocation {
            key: key.into(),
            error,
        })
}

/// `cpus` less the isolated ones that no location names outright, unless that leaves none. The
/// kernel does not balance threads over isolated CPUs, and they are set aside for somebody.
pub(super) fn without_isolated<'a>(
    context: Context,
    cpus: CpuSet,
    locations: impl IntoIterator<Item = &'a Location>,
) -> CpuSet {
    let mut unnamed = &cpus & context.topology.isolated_cpus();
    if unnamed.is_empty() || unnamed == cpus {
        return cpus;
    }
    for location in locations {
        unnamed -= &location.named_cpus(context.topology).unwrap_or_default();
    }
    &cpus - &unnamed
}

pub(super) fn note_isolated(topology: &Topology, tasks: &[Task], log: &mut Log) {
    let isolated = topology.isolated_cpus();
    let shares = tasks
        .iter()
        .take_while(|_| !isolated.is_empty())
        .flat_map(|task| &task.cpus);
    let cpus = &shares.filter(|cpus| cpus.len() > 1).collect::<CpuSet>() & isolated;
    log.notes
        .extend((!cpus.is_empty()).then_some(Note::Unbalanced { cpus }));
}

impl Scope {
    pub(super) fn new(context: Context, log: &mut Log) -> Result<Self, Reason> {
        let Context {
            topology,
            job,
            held,
            ..
        } = context;
        let location = |key, location: &Option<Location>| {
            location
                .as_ref()
                .map(|location| resolve(context, key, location))
                .transpose()
        };
        let within =
            location("within", &job.within)?.unwrap_or_else(|| topology.inherited_cpus().clone());
        let named = &within & topology.allowed_cpus();
        if named != within && within != *topology.cpus() {
            log.note(Note::OutsideCgroup {
                cpus: &within - &named,
            });
        }
        let unreserved = &named - &location("reserve", &job.reserve)?.unwrap_or_default();
        let mut permitted = without_isolated(context, unreserved.clone(), &job.within);
        for entry in job
            .cpu_list
            .iter()
            .take_while(|_| !topology.isolated_cpus().is_empty())
        {
            let listed = entry.resolve(topology).unwrap_or_default();
            permitted |= &(&without_isolated(context, listed, [entry]) & &unreserved);
        }
        let mut scope = Self {
            named,
            unreserved,
            free: permitted.clone(),
            usable: permitted.clone(),
            permitted,
        };
        if scope.permitted != *topology.cpus() && !context.shared {
            log.choices.push(Choice::Scope {
                permitted: scope.permitted.len(),
                barred: scope.obstacles(context, topology.cpus()),
            });
        }
        scope.free -= &held.cpus;
        scope.usable -= &held.cpus;
        if job.cores.is_some() || job.whole_cores || job.smt.is_some() {
            scope.keep_to_cores(context, log);
        }
        Ok(scope)
    }

    /// Leaves out cores that others have a part of, and threads past the SMT limit.
    fn keep_to_cores(
        &mut self,
        Context {
            topology,
            job,
            held,
            ..
        }: Context,
        log: &mut Log,
    ) {
        let limit = job.smt.map_or(usize::MAX, |smt| smt as usize);
        let whole_only = job.cores.is_some() || job.whole_cores;
        // Where the job may use only one thread of every core, as under `taskset` with SMT's
        // first threads, that thread is as whole as a core gets.
        let Cores { threads, runs, .. } = Cores::new(topology, &self.permitted);
        let widest = runs.iter().map(|core| core.len()).max().unwrap_or(0);
        log.choices
            .extend(job.smt.filter(|_| limit < widest).map(Choice::Smt));
        self.usable = CpuSet::new();
        for core in runs {
            let threads = &threads[core];
            let online = topology
                .domain_of(Level::Core, threads[0])
                .map_or(1, |core| core.cpus.len());
            let cut = whole_only && threads.len() < online.min(widest).min(limit);
            if cut || threads.iter().any(|&cpu| held.cpus.contains(cpu)) {
                threads.iter().for_each(|&cpu| _ = self.free.remove(cpu));
            } else {
                self.usable.extend(threads.iter().copied().take(limit));
            }
        }
    }

    /// Why the job cannot use each unusable one of `cpus`.
    pub(super) fn obstacles(&self, context: Context, cpus: &CpuSet) -> Vec<(Obstacle, CpuSet)> {
        let outside = if context.job.within.is_some() {
            Obstacle::Within
        } else {
            Obstacle::Affinity
        };
        let granted = &context.held.cpus - &context.held.kept;
        let hurdles = [
            (Obstacle::Cgroup, context.topology.allowed_cpus()),
            (outside, &self.named),
            (Obstacle::Reserved, &self.unreserved),
            (Obstacle::Isolated, &self.permitted),
            (Obstacle::Held, &(&self.permitted - &granted)),
            (Obstacle::Kept, &(&self.permitted - &context.held.cpus)),
            (Obstacle::PartialCore, &self.free),
            (Obstacle::Smt, &self.usable),
        ];
        let mut left = cpus.clone();
        let mut found = Vec::new();
        for (obstacle, passing) in hurdles {
            if !left.is_subset(passing) {
                found.push((obstacle, &left - passing));
                left &= passing;
            }
        }
        found
    }
}
