//! Finding the CPUs that all ranks of a host divide among them, although the launcher may have
//! bound each rank to only some.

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
    /// The machine with the ranks' common CPUs as its inherited ones.
    pub(super) fn with_common_cpus(&mut self, topology: Topology) -> Result<Topology, Error> {
        let own = topology.inherited_cpus();
        let (cpus, source) = match self.ranks.first() {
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
        let cpus = self.cpus_before_openmp(cpus, source, &topology)?;
        let note = self.overlap_note(&cpus, &topology);
        self.notes.extend(note);

        if cpus == *own {
            return Ok(topology);
        }
        let mut description = topology.description();
        description.inherited_cpus = Some(cpus);
        Ok(Topology::new(description)?)
    }

    /// The common CPUs, and the process whose affinity they stand for.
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

    /// Notes if an outer launcher started several copies of the inner one on the same CPUs.
    fn overlap_note(&self, cpus: &CpuSet, topology: &Topology) -> Option<Note> {
        let [inner, outer, ..] = &self.ranks[..] else {
            return None;
        };
        let tasks = Some(outer.local_tasks.get()).filter(|&tasks| tasks > 1)?;
        // Shares may be uneven, so report an overlap only if this one is at least twice the average.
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

    /// Usually `cpus`, the affinity of `source`. But an OpenMP runtime may have pinned `source` or
    /// an ancestor to one place, and this then recovers the CPUs from before. Importing torch loads
    /// such a runtime, so it happens to torchrun.
    fn cpus_before_openmp(
        &self,
        cpus: CpuSet,
        source: Pid,
        topology: &Topology,
    ) -> Result<CpuSet, Error> {
        let Some(pinned) = self.pinned_by_openmp(&cpus, source, topology) else {
            return Ok(cpus);
        };
        // A thread that started before the runtime still has the old CPUs. The parent's affinity
        // cannot be used, since a `taskset` may have come in between.
        let threads = self.backend.threads(pinned).unwrap_or_default().into_iter();
        let affinities = threads.filter_map(|thread| self.backend.affinity(thread).ok());
        let of_older_thread = affinities.filter(|older| cpus.is_subset(older) && *older != cpus);

        let given = self
            .ranks
            .iter()
            .filter_map(|rank| rank.given_cpus(topology));
        let given = given.chain((self.variable)(TASK_CPUS).and_then(|cpus| cpus.parse().ok()));
        // Otherwise try the CPUs that a launcher says it gave. OpenMP pins the main thread to the
        // first place, so a set fits only if `cpus` includes its first CPU.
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

    /// The oldest of `source` and its ancestors to have exactly these CPUs, if an OpenMP runtime
    /// may have pinned it.
    fn pinned_by_openmp(&self, cpus: &CpuSet, source: Pid, topology: &Topology) -> Option<Pid> {
        let place = openmp_pins(self.variable)?;
        let is_one_place = place
            .is_none_or(|level| cpus.len() == 1 || topology.indexes_in(level, cpus).len() <= 1);
        if self.backend.is_simulated() || !topology.is_bound(cpus) || !is_one_place {
            return None;
        }
        let lineage = iter::successors(Some(source), |&child| process::parent(child));
        let has_them = |process: &Pid| {
            process.0 > 0
                && self
                    .backend
                    .affinity(*process)
                    .is_ok_and(|own| own == *cpus)
        };
        let first = lineage.take_while(has_them).last()?;
        let maps = process::read(first, "maps");
        OPENMP_RUNTIMES
            .iter()
            .any(|file| maps.contains(file))
            .then_some(first)
    }
}
