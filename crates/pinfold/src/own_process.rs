//! Placing the calling process after it has started threads, and undoing that.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_backend::kernel::{Errno, OsResult};
use pinfold_backend::{Backend, BackendError, Outcome, Pid, Place, Placement, Report};
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{CpuSet, NodeSet};

/// The most passes over a set of threads that keeps growing while it is being moved.
pub(crate) const MAX_PASSES: u32 = 64;

/// A placement in force on every thread of the calling process. Dropping it leaves them placed.
///
/// Linux has no call that sets another thread's memory policy. So only the calling thread, and the
/// threads that it starts later, get the policy. Existing pages are not moved.
///
/// ```
/// use pinfold::kernel::Threads;
/// use pinfold::{OwnProcess, Placement, Sim};
///
/// let sim = Sim::new("core:4 pu:1".parse()?);
/// let earlier = sim.start_thread(sim.current_thread())?;
///
/// let placement = Placement::new().cpus("2-3".parse()?);
/// let placed = OwnProcess::place(std::sync::Arc::new(sim.clone()), placement)?;
/// let later = sim.start_thread(earlier)?;
/// assert_eq!(sim.affinity(later)?, "2-3".parse()?);
///
/// placed.undo()?;
/// assert_eq!(sim.affinity(later)?, "0-3".parse()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct OwnProcess {
    backend: Arc<dyn Backend>,
    report: Report,
    process: Pid,
    caller: Pid,
    /// Each thread's affinity before the placement.
    affinities: BTreeMap<Pid, CpuSet>,
    /// The calling thread's memory policy before the placement, if that replaced it.
    policy: Option<Memory>,
}

impl OwnProcess {
    /// Places the process as a transaction, as the methods of [`Place`] do. A cgroup that the
    /// placement names is joined for good.
    ///
    /// # Errors
    /// If a part is not granted.
    pub fn place(
        backend: Arc<dyn Backend>,
        placement: impl Into<Placement>,
    ) -> Result<Self, BackendError> {
        let placement = placement.into();
        let (process, caller) = (backend.current_process(), backend.current_thread());
        // Ignore errors here: placing will fail for the same reason, and report it.
        let threads = backend.threads(process).unwrap_or_default().into_iter();
        let affinities = threads
            .filter_map(|thread| Some((thread, backend.affinity(thread).ok()?)))
            .collect();
        let policy = backend.policy().unwrap_or_default();

        let placed = backend.place_thread(placement.clone())?;
        let report = placed.report().clone();
        let mut own = Self {
            policy: (report.memory != Outcome::NotNeeded).then_some(policy),
            backend: backend.clone(),
            report,
            process,
            caller,
            affinities,
        };
        let without_policy = placement.memory(MemoryPolicy::FirstTouch, NodeSet::new());
        match backend.place_process(process, without_policy) {
            Ok(all) => own.report.cpus = all.cpus,
            // `place_process` has undone its own changes, but threads that started meanwhile have
            // inherited the new CPUs. `own.undo` restores those too.
            Err(error) => return placed.undo().and(own.undo()).and(Err(error)),
        }
        Ok(own)
    }

    /// What the kernel granted.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// How many threads were running already, and so keep their old memory policy.
    pub fn threads_without_the_policy(&self) -> usize {
        match self.report.memory {
            Outcome::NotNeeded | Outcome::Dropped(_) => 0,
            _ => self.affinities.len().saturating_sub(1),
        }
    }

    /// Restores each thread's affinity. A thread that started after the placement gets the old
    /// affinity of the thread that called [`place`](Self::place). The memory policy is restored
    /// only if that same thread calls this.
    ///
    /// In a forked child it restores the child, and leaves the parent alone.
    ///
    /// # Errors
    /// If the kernel no longer grants the old CPUs or policy. The rest is still restored.
    pub fn undo(self) -> Result<(), BackendError> {
        let backend = &*self.backend;
        let has_the_policy =
            backend.current_thread() == self.caller || backend.current_process() != self.process;
        let cpus = self.restore_affinities();
        let policy = match self.policy.as_ref().filter(|_| has_the_policy) {
            // Best effort may have left the policy unchanged, so restore it only if it differs.
            Some(policy) if backend.policy().unwrap_or_default() != *policy => {
                backend.set_policy(policy)
            }
            _ => Ok(()),
        };
        Ok(cpus.and(policy)?)
    }

    fn restore_affinities(&self) -> OsResult<()> {
        let backend = &*self.backend;
        let Some(of_caller) = self.affinities.get(&self.caller) else {
            return Ok(());
        };
        let mut outcome = Ok(());
        // Each pass finds the threads that started during the one before.
        for _ in 0..MAX_PASSES {
            let mut changed = false;
            for thread in backend.threads(backend.current_process())? {
                let cpus = self.affinities.get(&thread).unwrap_or(of_caller);
                if cpus.is_empty() || backend.affinity(thread).as_ref() == Ok(cpus) {
                    continue;
                }
                match backend.set_affinity(thread, cpus) {
                    Err(error) if error.errno == Errno::ESRCH => {}
                    Err(error) => outcome = outcome.and(Err(error)),
                    Ok(()) => changed = true,
                }
            }
            if !changed {
                break;
            }
        }
        outcome
    }
}
