//! Binds the ranks of one host in turn, each to CPUs that earlier ranks have left free.

use pinfold_topo_model::{CpuSet, Level};

use super::MapBy;
use super::policy::Policy;
use crate::LaunchRefusal;
use crate::machine_view::{MachineView, ThreadRange};

pub(super) struct Binder<'a> {
    policy: &'a Policy<'a>,
    view: &'a MachineView<'a>,
    /// The objects of the level that `--bind-to` names.
    targets: Vec<ThreadRange>,
    /// For each thread, whether it is still free.
    free: Vec<bool>,
    /// How many ranks are bound so far.
    bound: usize,
}

impl<'a> Binder<'a> {
    pub(super) fn new(policy: &'a Policy<'a>, view: &'a MachineView<'a>) -> Self {
        let targets = policy
            .bind_to
            .map(|level| view.domains(level))
            .unwrap_or_default();
        Self {
            policy,
            view,
            targets,
            free: vec![true; view.threads.len()],
            bound: 0,
        }
    }

    /// Whether an object has free CPUs for so many ranks.
    pub(super) fn has_room(&self, object: &ThreadRange, ranks: usize) -> bool {
        let unit = match (self.policy.bind_to, &self.policy.map_by) {
            (_, MapBy::Ppr(..))
                if self.policy.cpu_level == Level::Thread && self.policy.cpus_per_rank == 1 =>
            {
                Level::Thread
            }
            (Some(level), _) if level <= Level::Core => level,
            _ => self.policy.cpu_level,
        };
        self.free_units(unit, object.clone())
            .nth(ranks * self.policy.cpus_per_rank - 1)
            .is_some()
    }

    /// Binds a rank that is mapped to an object, or to the whole host.
    pub(super) fn bind(
        &mut self,
        object: Option<&ThreadRange>,
    ) -> Result<Option<CpuSet>, LaunchRefusal> {
        if self.policy.bind_to.is_none() {
            return Ok(None);
        }
        let cpus = match (self.policy.cpus_per_rank, object) {
            (1, _) => self.bind_to_one(object.unwrap_or(&self.view.whole()))?,
            (_, Some(object)) => self.bind_to_several(object)?,
            (_, None) => {
                let has_room = |package: &&ThreadRange| {
                    self.free_targets(package).count() >= self.policy.cpus_per_rank
                };
                let package = self.view.packages.iter().find(has_room);
                self.bind_to_several(package.ok_or(LaunchRefusal::AcrossPackages {
                    local_rank: self.bound,
                })?)?
            }
        };
        self.bound += 1;
        Ok(Some(cpus))
    }

    /// Binds a rank to a whole target, such as a package, although the rank uses up only one CPU of
    /// it.
    fn bind_to_one(&mut self, object: &ThreadRange) -> Result<CpuSet, LaunchRefusal> {
        let with_cpu = |target: &ThreadRange| {
            let common = target.start.max(object.start)..target.end.min(object.end);
            Some((
                target.clone(),
                self.free_units(self.policy.cpu_level, common).next()?,
            ))
        };
        let found = self.overlapping_targets(object).iter().find_map(with_cpu);
        let (target, cpu) = found.ok_or_else(|| self.no_free_cpu())?;
        self.free[cpu].fill(false);
        if self.policy.flags.overload && !self.free.contains(&true) {
            self.free.fill(true);
        }
        Ok(self.view.cpus(target))
    }

    /// Binds a rank with `PE=N` to the object's first N free targets, or to as many as are left.
    fn bind_to_several(&mut self, object: &ThreadRange) -> Result<CpuSet, LaunchRefusal> {
        let threads: Vec<usize> = self
            .free_targets(object)
            .take(self.policy.cpus_per_rank)
            .flatten()
            .collect();
        if threads.is_empty() {
            return Err(self.no_free_cpu());
        }
        threads.iter().for_each(|&thread| self.free[thread] = false);
        Ok(self.view.cpus(threads))
    }

    /// The targets that overlap an object.
    fn overlapping_targets(&self, object: &ThreadRange) -> &[ThreadRange] {
        let first = (self.targets).partition_point(|target| target.end <= object.start);
        let end = (self.targets).partition_point(|target| target.start < object.end);
        &self.targets[first..end]
    }

    fn free_targets(&self, object: &ThreadRange) -> impl Iterator<Item = ThreadRange> {
        let inside =
            move |target: &&ThreadRange| object.start <= target.start && target.end <= object.end;
        self.overlapping_targets(object)
            .iter()
            .filter(inside)
            .filter(|target| self.is_free(target))
            .cloned()
    }

    /// The wholly free threads or cores inside a span.
    fn free_units(&self, unit: Level, range: ThreadRange) -> impl Iterator<Item = ThreadRange> {
        let end = range.end;
        let starting_at = move |thread: usize| match unit {
            Level::Thread => Some(thread..thread + 1),
            _ => Some(self.view.cores[self.view.core_of[thread]].clone())
                .filter(|core| core.start == thread && core.end <= end),
        };
        range
            .filter(|&thread| self.free[thread])
            .filter_map(starting_at)
            .filter(|unit| self.is_free(unit))
    }

    fn is_free(&self, range: &ThreadRange) -> bool {
        !self.free[range.clone()].contains(&false)
    }

    fn no_free_cpu(&self) -> LaunchRefusal {
        let hint =
            if self.policy.bind_to == Some(Level::Thread) && self.policy.cpu_level == Level::Core {
                "binding to hardware threads needs --use-hwthread-cpus or the HWTCPUS qualifier"
            } else {
                "use fewer ranks, a larger object to map by, or --bind-to none"
            };
        LaunchRefusal::NoFreeCpu {
            local_rank: self.bound,
            hint,
        }
    }
}
