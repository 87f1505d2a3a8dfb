//! Moving the processes of a shared job.

use std::collections::BTreeMap;

use pinfold_backend::kernel::{Errno, OsResult, ProcessEntry};
use pinfold_backend::{Backend, BackendError, Pid};
use pinfold_placement::{Grant, Plan, Task};
use pinfold_topo_model::{CpuSet, Topology};

use crate::own_process::MAX_PASSES;

/// The name of the process that maintains a job's entry in the ledger. A [`Move`] skips such a
/// process and its descendants, since they are another job.
pub const KEEPER: &str = "pf-keeper";

/// A change of a shared job's CPUs, from one share of the pool to another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// The plan from now on.
    pub plan: Plan,
    /// The machine that it is for.
    pub topology: Topology,
    /// Each task's CPUs before and after, by rank.
    shares: Vec<(CpuSet, CpuSet)>,
    /// The CPUs held by jobs that were started inside this one. Threads on those CPUs are not
    /// moved.
    pub inner_job_cpus: CpuSet,
}

impl Move {
    pub(super) fn new(
        from: &Grant,
        to: &Grant,
        topology: &Topology,
        inner_job_cpus: CpuSet,
    ) -> Self {
        let cpus = |grant: &Grant, task: &Task| {
            task.cpus.as_ref().unwrap_or(&grant.cpus) & topology.allowed_cpus()
        };
        let tasks = from.plan.tasks.iter().zip(&to.plan.tasks);
        Self {
            shares: tasks
                .map(|(old, new)| (cpus(from, old), cpus(to, new)))
                .collect(),
            plan: to.plan.clone(),
            topology: topology.clone(),
            inner_job_cpus,
        }
    }

    /// The CPUs that the job has both before and after.
    pub(super) fn kept(&self) -> CpuSet {
        let before: CpuSet = self.shares.iter().map(|(old, _)| old).collect();
        &before & &self.shares.iter().map(|(_, new)| new).collect()
    }

    /// Moves every thread of `tasks`, which are in rank order, and of their descendants. `reaper`
    /// is the process that adopts the job's orphans, if any: all of its descendants are moved.
    ///
    /// A thread that has narrowed its own affinity keeps as much of it as lies in its task's new
    /// share. A process whose task has ended goes with the task whose CPUs it has.
    ///
    /// # Errors
    /// If a thread cannot be moved, as after it has become another user. The others still are.
    pub fn apply(
        &self,
        backend: &dyn Backend,
        reaper: Option<Pid>,
        tasks: &[Pid],
    ) -> Result<(), BackendError> {
        // A process's rank is fixed when it is first seen, since moving it would change the guess.
        let mut ranks: BTreeMap<Pid, usize> = tasks.iter().copied().zip(0..).collect();
        let mut failure = None;
        // A thread that has not moved yet can start others, so repeat until a pass moves none.
        for _ in 0..MAX_PASSES {
            let mut children = BTreeMap::<_, Vec<_>>::new();
            for ProcessEntry {
                pid, parent, name, ..
            } in backend.process_table()?
            {
                let is_root = reaper.map_or(tasks.contains(&pid), |reaper| parent == reaper);
                let parent = Some(parent).filter(|_| !is_root);
                children.entry(parent).or_default().push((pid, name));
            }
            let mut moved = false;
            let mut parents = vec![(None, None)];
            while let Some((parent, rank)) = parents.pop() {
                for (process, name) in children.remove(&parent).unwrap_or_default() {
                    if name == KEEPER {
                        continue;
                    }
                    let guess =
                        || self.rank_by_cpus(&backend.affinity(process).unwrap_or_default());
                    let rank = *ranks
                        .entry(process)
                        .or_insert_with(|| rank.unwrap_or_else(guess));
                    for thread in backend.threads(process).unwrap_or_default() {
                        match self.move_thread(backend, thread, rank) {
                            Ok(changed) => moved |= changed,
                            Err(error) if error.errno == Errno::ESRCH => moved = true,
                            Err(error) => failure = Some(error),
                        }
                    }
                    parents.push((Some(process), Some(rank)));
                }
            }
            if !moved {
                break;
            }
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Guesses the task of an orphan from its affinity.
    fn rank_by_cpus(&self, cpus: &CpuSet) -> usize {
        let find = |test: &dyn Fn(&(CpuSet, CpuSet)) -> bool| self.shares.iter().position(test);
        find(&|(_, new)| new == cpus)
            .or_else(|| find(&|(old, _)| !old.is_disjoint(cpus)))
            .unwrap_or(0)
    }

    /// Returns whether the thread's affinity changed.
    fn move_thread(&self, backend: &dyn Backend, thread: Pid, rank: usize) -> OsResult<bool> {
        let Some((old, new)) = self.shares.get(rank) else {
            return Ok(false);
        };
        let now = backend.affinity(thread)?;
        let kept = &now & new;
        let target = match old.is_subset(&now) {
            false if now.is_subset(&self.inner_job_cpus) => return Ok(false),
            false if !kept.is_empty() => &kept,
            _ => new,
        };
        if *target == now {
            return Ok(false);
        }
        backend.set_affinity(thread, target)?;
        Ok(backend.affinity(thread)? != now)
    }
}
