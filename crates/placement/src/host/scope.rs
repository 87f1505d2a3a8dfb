//! Works out which CPUs a job may use.

use pinfold_topo_model::{CpuSet, Level, Location};

use super::Context;
use super::pool::cores_of;
use crate::note::Notes;
use crate::{Note, Obstacle, Reason};

pub(super) struct Scope {
    /// Allowed, inherited or named by `within`, and not reserved.
    permitted: CpuSet,
    reserved: CpuSet,
    /// Those of `permitted` that nobody holds, in whole cores if the job needs them.
    free: CpuSet,
    /// Those of `free` within the SMT limit.
    pub(super) usable: CpuSet,
}

pub(super) fn resolve(
    context: Context,
    option: &'static str,
    location: &Location,
) -> Result<CpuSet, Reason> {
    location
        .resolve(context.topology)
        .map_err(|error| Reason::NoSuchLocation { option, error })
}

impl Scope {
    pub(super) fn new(context: Context, notes: &mut Notes) -> Result<Self, Reason> {
        let Context {
            topology,
            job,
            held,
        } = context;
        let mut permitted = topology.inherited_cpus().clone();
        if let Some(within) = &job.within {
            let named = resolve(context, "within", within)?;
            permitted = &named & topology.allowed_cpus();
            if permitted != named && named != *topology.cpus() {
                notes.add(Note::OutsideCgroup {
                    cpus: &named - &permitted,
                });
            }
        }
        let reserved = match &job.reserve {
            Some(reserve) => resolve(context, "reserve", reserve)?,
            None => CpuSet::new(),
        };
        permitted -= &reserved;

        let mut free = &permitted - &held.cpus;
        let limit = job.smt.map_or(usize::MAX, |smt| smt as usize);
        let whole_only = job.cores.is_some() || job.whole_cores;
        if !whole_only && job.smt.is_none() {
            return Ok(Self {
                permitted,
                reserved,
                usable: free.clone(),
                free,
            });
        }

        // Where the job may use only one thread of every core, as under `taskset` with SMT's
        // first threads, that thread is as whole as a core gets.
        let (threads, cores) = cores_of(topology, &permitted);
        let widest = cores.iter().map(|core| core.len()).max().unwrap_or(0);
        let mut usable = CpuSet::new();
        for core in cores {
            let threads = &threads[core];
            let online = topology
                .domain_of(Level::Core, threads[0])
                .map_or(1, |core| core.cpus.len());
            let cut = whole_only && threads.len() < online.min(widest).min(limit);
            if cut || threads.iter().any(|&cpu| held.cpus.contains(cpu)) {
                threads.iter().for_each(|&cpu| _ = free.remove(cpu));
            } else {
                usable.extend(threads.iter().copied().take(limit));
            }
        }
        Ok(Self {
            permitted,
            reserved,
            free,
            usable,
        })
    }

    /// Why the job cannot use each unusable one of `cpus`.
    pub(super) fn obstacles(&self, context: Context, cpus: &CpuSet) -> Vec<(Obstacle, CpuSet)> {
        let outside = if context.job.within.is_some() {
            Obstacle::Within
        } else {
            Obstacle::Affinity
        };
        let hurdles = [
            (Obstacle::Cgroup, context.topology.allowed_cpus()),
            (outside, &(&self.permitted | &self.reserved)),
            (Obstacle::Reserved, &self.permitted),
            (Obstacle::Held, &(&self.permitted - &context.held.cpus)),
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
