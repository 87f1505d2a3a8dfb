//! Placing the calling process after it has started threads, and taking that back.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_backend::kernel::{Errno, OsResult};
use pinfold_backend::{Backend, BackendError, Outcome, Pid, Place, Placement, Report};
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{CpuSet, NodeSet};

const MOST_PASSES: u32 = 64;

/// A placement in force on every thread of the calling process. Dropping it leaves them placed.
///
/// No call sets another thread's memory policy, so only the calling thread gets it, and the
/// threads that it starts later. Pages stay where they are.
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
    /// What each thread had.
    affinities: BTreeMap<Pid, CpuSet>,
    /// What the caller had, if it was replaced.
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
        // What cannot be read here cannot be set below either, which says why.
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
            // Threads that started meanwhile have the new CPUs, which no journal knows.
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

    /// Gives each thread the CPUs that it had, and those that have started since the CPUs of the
    /// thread that placed them. Only that thread can take back its policy.
    ///
    /// In a forked child it restores the child, and leaves the parent alone.
    ///
    /// # Errors
    /// If the kernel no longer grants them. It restores what it can all the same.
    pub fn undo(self) -> Result<(), BackendError> {
        let backend = &*self.backend;
        let has_the_policy =
            backend.current_thread() == self.caller || backend.current_process() != self.process;
        let cpus = self.restore_affinities();
        let policy = match self.policy.as_ref().filter(|_| has_the_policy) {
            // A dropped policy may have been granted in part, or never set.
            Some(policy) if backend.policy().unwrap_or_default() != *policy => {
                backend.set_policy(policy)
            }
            _ => Ok(()),
        };
        Ok(cpus.and(policy)?)
    }

    fn restore_affinities(&self) -> OsResult<()> {
        let backend = &*self.backend;
        let Some(callers) = self.affinities.get(&self.caller) else {
            return Ok(());
        };
        let mut outcome = Ok(());
        // Each pass finds the threads that started during the one before.
        for _ in 0..MOST_PASSES {
            let mut changed = false;
            for thread in backend.threads(backend.current_process())? {
                let cpus = self.affinities.get(&thread).unwrap_or(callers);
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
