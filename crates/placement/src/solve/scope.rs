//! The first pass: works out which CPUs a job may use.
//!
//! Each field of [`Scope`] is a subset of the one before it. Keeping them all lets a refusal say
//! which rule excluded each CPU.

use pinfold_topo_model::{CpuSet, Level, Location, Topology};

use super::cores::Cores;
use super::{Context, Log};
use crate::explain::Choice;
use crate::{Note, Obstacle, Reason, Task};

pub(super) struct Scope {
    /// The CPUs that the cgroup allows, out of `within` or else the inherited affinity.
    requested: CpuSet,
    /// `requested` without the reserved CPUs.
    unreserved: CpuSet,
    /// `unreserved` without the isolated CPUs that the job does not ask for.
    pub(super) permitted: CpuSet,
    /// `permitted` without other jobs' CPUs, and without partial cores if the job needs whole ones.
    free: CpuSet,
    /// `free` without the threads past the `smt` limit.
    pub(super) usable: CpuSet,
}

/// The CPUs of a location. A refusal names the job's `key`.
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

/// Removes the isolated CPUs that none of `locations` names explicitly, unless all `cpus` are
/// isolated. The kernel does not balance threads over them, and they are usually meant for one
/// particular program.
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

/// Adds a note if a task with several CPUs has isolated ones.
pub(super) fn note_isolated(topology: &Topology, tasks: &[Task], log: &mut Log) {
    let isolated = topology.isolated_cpus();
    let tasks = tasks.iter().take_while(|_| !isolated.is_empty());
    let shares = tasks.flat_map(|task| &task.cpus);
    let cpus = &shares.filter(|cpus| cpus.len() > 1).collect::<CpuSet>() & isolated;
    log.notes
        .extend((!cpus.is_empty()).then_some(Note::Unbalanced { cpus }));
}

impl Scope {
    pub(super) fn new(context: Context, log: &mut Log) -> Result<Self, Reason> {
        let (topology, job, held) = (context.topology, context.job, context.held);
        let location = |key, location: &Option<Location>| {
            let resolve = |location| resolve(context, key, location);
            location.as_ref().map(resolve).transpose()
        };
        let within =
            location("within", &job.within)?.unwrap_or_else(|| topology.inherited_cpus().clone());
        let requested = &within & topology.allowed_cpus();
        if requested != within && within != *topology.cpus() {
            log.note(Note::OutsideCgroup {
                cpus: &within - &requested,
            });
        }
        let unreserved = &requested - &location("reserve", &job.reserve)?.unwrap_or_default();
        let mut permitted = without_isolated(context, unreserved.clone(), &job.within);
        let has_isolated = !topology.isolated_cpus().is_empty();
        for entry in job.cpu_list.iter().take_while(|_| has_isolated) {
            let listed = entry.resolve(topology).unwrap_or_default();
            permitted |= &(&without_isolated(context, listed, [entry]) & &unreserved);
        }
        let mut scope = Self {
            requested,
            unreserved,
            free: permitted.clone(),
            usable: permitted.clone(),
            permitted,
        };
        if scope.permitted != *topology.cpus() && !context.in_ledger {
            log.choices.push(Choice::Scope {
                permitted: scope.permitted.len(),
                excluded: scope.obstacles(context, topology.cpus()),
            });
        }
        scope.free -= &held.cpus;
        scope.usable -= &held.cpus;
        if job.cores.is_some() || job.whole_cores || job.smt.is_some() {
            scope.restrict_to_cores(context, log);
        }
        Ok(scope)
    }

    /// Removes each core of which another job holds a thread, and the threads past `smt`. With
    /// `cores` or `whole_cores`, it also removes the cores that are not whole.
    fn restrict_to_cores(&mut self, context: Context, log: &mut Log) {
        let (topology, job, held) = (context.topology, context.job, context.held);
        let limit = job.smt.map_or(usize::MAX, |smt| smt as usize);
        let whole_only = job.cores.is_some() || job.whole_cores;
        // A core is whole if the job may use all of its threads, or `smt` of them, or as many as it
        // may use of any core. So under a `taskset` of each core's first thread, that thread counts
        // as the core.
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
            let is_partial = whole_only && threads.len() < online.min(widest).min(limit);
            if is_partial || threads.iter().any(|&cpu| held.cpus.contains(cpu)) {
                threads.iter().for_each(|&cpu| _ = self.free.remove(cpu));
            } else {
                self.usable.extend(threads.iter().copied().take(limit));
            }
        }
    }

    /// The unusable ones of `cpus`, each under the first rule that excludes it.
    pub(super) fn obstacles(&self, context: Context, cpus: &CpuSet) -> Vec<(Obstacle, CpuSet)> {
        let outside = if context.job.within.is_some() {
            Obstacle::Within
        } else {
            Obstacle::Affinity
        };
        let granted = &context.held.cpus - &context.held.kept;
        let filters = [
            (Obstacle::Cgroup, context.topology.allowed_cpus()),
            (outside, &self.requested),
            (Obstacle::Reserved, &self.unreserved),
            (Obstacle::Isolated, &self.permitted),
            (Obstacle::Held, &(&self.permitted - &granted)),
            (Obstacle::Kept, &(&self.permitted - &context.held.cpus)),
            (Obstacle::PartialCore, &self.free),
            (Obstacle::Smt, &self.usable),
        ];
        let mut left = cpus.clone();
        let mut found = Vec::new();
        for (obstacle, passing) in filters {
            if !left.is_subset(passing) {
                found.push((obstacle, &left - passing));
                left &= passing;
            }
        }
        found
    }
}
