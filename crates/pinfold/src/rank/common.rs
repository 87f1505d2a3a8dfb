//! Finds the CPUs that all ranks of a host share out, whatever the launcher bound each to.

use std::iter;

use pinfold_backend::Pid;
use pinfold_launchers::{CommonCpus, Rank, openmp_pins};
use pinfold_topo_model::{CpuSet, Topology};

use super::launched::Launched;
use super::process::{self, Process};
use super::{Error, Note};
use crate::environment::TASK_CPUS;

/// How the files of GCC's, LLVM's, Intel's and NVIDIA's runtimes start.
const OPENMP_RUNTIMES: [&str; 4] = ["/libgomp", "/libomp", "/libiomp", "/libnvomp"];

impl Launched<'_> {
    /// The machine with those CPUs as the inherited ones.
    pub(super) fn widen(&mut self, topology: Topology) -> Result<Topology, Error> {
        let own = topology.inherited_cpus();
        let (cpus, holder) = match self.ranks.first() {
            None => (own.clone(), self.backend.current_process()),
            Some(rank) => {
                let unknown = || Error::UnknownCpus {
                    own: own.clone(),
                    launcher: rank.launcher,
                };
                self.common_cpus(rank, self.launcher(), &topology)
                    .ok_or_else(unknown)?
            }
        };
        let cpus = self.before_openmp(cpus, holder, &topology)?;
        let note = self.overlap(&cpus, &topology);
        self.notes.extend(note);

        if cpus == *own {
            return Ok(topology);
        }
        let mut description = topology.description();
        description.inherited_cpus = Some(cpus);
        Ok(Topology::new(description)?)
    }

    /// With the process that they were read from.
    fn common_cpus(
        &self,
        rank: &Rank,
        launcher: Option<&Process>,
        topology: &Topology,
    ) -> Option<(CpuSet, Pid)> {
        let (own, this) = (topology.inherited_cpus(), self.backend.current_process());
        let is_alone = rank.local_tasks.get() == 1;
        let found = match rank.common_cpus(topology) {
            CommonCpus::Known(cpus) => Some((cpus, this)),
            CommonCpus::OfLauncher if self.backend.is_simulated() => Some((own.clone(), this)),
            CommonCpus::OfLauncher => launcher.and_then(|launcher| {
                Some((self.backend.affinity(launcher.pid).ok()?, launcher.pid))
            }),
            CommonCpus::Unknown => return is_alone.then(|| (own.clone(), this)),
        };
        found
            .filter(|(cpus, _)| !cpus.is_disjoint(topology.allowed_cpus()))
            .or_else(|| (is_alone || !topology.is_bound(own)).then(|| (own.clone(), this)))
    }

    fn overlap(&self, cpus: &CpuSet, topology: &Topology) -> Option<Note> {
        let [inner, outer, ..] = &self.ranks[..] else {
            return None;
        };
        let tasks = Some(outer.local_tasks.get()).filter(|&tasks| tasks > 1)?;
        // Shares may be uneven, so only twice an even share is taken for an overlap.
        let by_size = || {
            let launcher = Process::of_launcher(outer.launcher, self.variable);
            let all = self.common_cpus(outer, launcher.as_ref(), topology);
            all.is_none_or(|(all, _)| cpus.len() * usize::from(tasks) >= 2 * all.len())
        };
        (!inner.is_placed && outer.overlaps_another(topology).unwrap_or_else(by_size)).then_some(
            Note::NestedOverlap {
                outer: outer.launcher,
                tasks,
                inner: inner.launcher,
            },
        )
    }

    /// What the job had, if `holder` has only `cpus` because an OpenMP runtime has pinned it or an
    /// ancestor. Importing torch is enough for that, so it happens to torchrun.
    fn before_openmp(
        &self,
        cpus: CpuSet,
        holder: Pid,
        topology: &Topology,
    ) -> Result<CpuSet, Error> {
        let Some(pinned) = self.pinned_by_openmp(&cpus, holder, topology) else {
            return Ok(cpus);
        };
        // The parent's CPUs are no answer, since a `taskset` in between leaves no trace.
        let threads = self.backend.threads(pinned).unwrap_or_default().into_iter();
        let affinities = threads.filter_map(|thread| self.backend.affinity(thread).ok());
        let of_older_thread = affinities.filter(|older| cpus.is_subset(older) && *older != cpus);

        let given = self
            .ranks
            .iter()
            .filter_map(|rank| rank.given_cpus(topology));
        let given = given.chain((self.variable)(TASK_CPUS).and_then(|cpus| cpus.parse().ok()));
        // The main thread goes to the first place, unless something else has narrowed it since.
        let starts_here = |given: &CpuSet| {
            let first = given.iter().min_by_key(|&cpu| topology.position(cpu));
            cpus.is_subset(given)
                && [first, given.first()]
                    .into_iter()
                    .flatten()
                    .any(|cpu| cpus.contains(cpu))
        };
        let found = of_older_thread.max_by_key(CpuSet::len);
        let found = found.or_else(|| given.filter(starts_here).min_by_key(CpuSet::len));
        found.ok_or_else(|| Error::PinnedByOpenMp {
            program: process::read(pinned, "comm").trim_end().to_owned(),
            cpus,
        })
    }

    /// The first process to have only these CPUs, if OpenMP may be why.
    fn pinned_by_openmp(&self, cpus: &CpuSet, holder: Pid, topology: &Topology) -> Option<Pid> {
        let place = openmp_pins(self.variable)?;
        let is_one_place = place
            .is_none_or(|level| cpus.len() == 1 || topology.indexes_in(level, cpus).len() <= 1);
        if self.backend.is_simulated() || !topology.is_bound(cpus) || !is_one_place {
            return None;
        }
        let line = iter::successors(Some(holder), |&child| process::parent(child));
        let has_them = |process: &Pid| {
            process.0 > 0
                && self
                    .backend
                    .affinity(*process)
                    .is_ok_and(|own| own == *cpus)
        };
        let first = line.take_while(has_them).last()?;
        let maps = process::read(first, "maps");
        OPENMP_RUNTIMES
            .iter()
            .any(|file| maps.contains(file))
            .then_some(first)
    }
}
