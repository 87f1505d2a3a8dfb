//! Moving the processes of a shared job.

use std::collections::BTreeMap;

use pinfold_backend::kernel::{Errno, OsResult, ProcessEntry};
use pinfold_backend::{Backend, BackendError, Pid};
use pinfold_placement::{Grant, Plan, Task};
use pinfold_topo_model::{CpuSet, Topology};

/// The name of a process that looks after a job of the ledger. A move passes over all below it.
pub const KEEPER: &str = "pf-keeper";

const MOST_PASSES: u32 = 64;

/// A shared job's way from one share of the pool to the next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// The plan from now on.
    pub plan: Plan,
    /// The machine that it is for.
    pub topology: Topology,
    /// Each task's CPUs before and after, by rank.
    shares: Vec<(CpuSet, CpuSet)>,
    /// What is held by jobs that were admitted from inside this one. Their processes stay there.
    pub spared: CpuSet,
}

impl Move {
    pub(super) fn new(from: &Grant, to: &Grant, topology: &Topology, spared: CpuSet) -> Self {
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
            spared,
        }
    }

    /// The CPUs that the job has both before and after.
    pub(super) fn kept(&self) -> CpuSet {
        let before: CpuSet = self.shares.iter().map(|(old, _)| old).collect();
        &before & &self.shares.iter().map(|(_, new)| new).collect()
    }

    /// Moves every thread of the `tasks`, which are given by rank, and of their descendants. A
    /// `reaper` has adopted the job's orphans, so all processes below it are moved.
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
        // Where each process is headed is settled when it is first met, before it has moved.
        let mut met: BTreeMap<Pid, usize> = tasks.iter().copied().zip(0..).collect();
        let mut failure = None;
        // A thread that has yet to move can start others, so it ends on a pass that moves none.
        for _ in 0..MOST_PASSES {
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
                    let rank = *met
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

    fn rank_by_cpus(&self, cpus: &CpuSet) -> usize {
        let find = |test: &dyn Fn(&(CpuSet, CpuSet)) -> bool| self.shares.iter().position(test);
        find(&|(_, new)| new == cpus)
            .or_else(|| find(&|(old, _)| !old.is_disjoint(cpus)))
            .unwrap_or(0)
    }

    /// Says whether its affinity has changed.
    fn move_thread(&self, backend: &dyn Backend, thread: Pid, rank: usize) -> OsResult<bool> {
        let Some((old, new)) = self.shares.get(rank) else {
            return Ok(false);
        };
        let now = backend.affinity(thread)?;
        let kept = &now & new;
        let target = match old.is_subset(&now) {
            false if now.is_subset(&self.spared) => return Ok(false),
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
