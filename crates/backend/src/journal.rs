//! The undo log that makes a sequence of calls a transaction.

use std::path::PathBuf;

use pinfold_placement::Memory;
use pinfold_topo_model::CpuSet;

use crate::cgroup::write_patiently;
use crate::kernel::{Errno, OsResult, Region, Resident};
use crate::{Backend, BackendError, Pid};

/// How to take back one change.
#[derive(Debug)]
pub(crate) enum Undo {
    Affinity(Pid, CpuSet),
    Policy(Memory),
    RangePolicy(Region, Memory),
    Membership(Pid, PathBuf),
    Write(PathBuf, String),
    RemoveCgroup(PathBuf),
}

#[derive(Debug)]
pub(crate) struct Journal<'b> {
    pub(crate) backend: &'b dyn Backend,
    undos: Vec<Undo>,
}

impl<'b> Journal<'b> {
    /// Runs `body`, and takes back what it recorded if it fails.
    pub(crate) fn transact<T>(
        backend: &'b dyn Backend,
        body: impl FnOnce(&mut Self) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        let mut journal = Self {
            backend,
            undos: Vec::new(),
        };
        body(&mut journal).map_err(|cause| match journal.roll_back() {
            Ok(()) => cause,
            Err(undo) => BackendError::NotUndone {
                cause: Box::new(cause),
                undo,
            },
        })
    }

    pub(crate) fn record(&mut self, undo: Undo) {
        self.undos.push(undo);
    }

    /// Records a change that can only be taken back once all the others have been.
    pub(crate) fn record_first(&mut self, undo: Undo) {
        self.undos.insert(0, undo);
    }

    /// Forgets the latest changes, which turned out not to have happened.
    pub(crate) fn forget(&mut self, count: usize) {
        self.undos.truncate(self.undos.len().saturating_sub(count));
    }

    /// Moves what has been recorded to a journal that can outlive the transaction.
    pub(crate) fn detach(&mut self) -> Self {
        Self {
            backend: self.backend,
            undos: std::mem::take(&mut self.undos),
        }
    }

    /// Takes back every change, newest first, going on after a failure and returning the first.
    pub(crate) fn roll_back(mut self) -> OsResult<()> {
        let mut outcome = Ok(());
        while let Some(undo) = self.undos.pop() {
            match self.undo(undo) {
                Err(error) if error.errno != Errno::ESRCH => outcome = outcome.and(Err(error)),
                _ => {}
            }
        }
        outcome
    }

    fn undo(&self, undo: Undo) -> OsResult<()> {
        let backend = self.backend;
        match undo {
            // An empty affinity, which offline CPUs cause, cannot be asked for.
            Undo::Affinity(thread, cpus)
                if cpus.is_empty() || backend.affinity(thread).as_ref() == Ok(&cpus) =>
            {
                Ok(())
            }
            Undo::Affinity(thread, cpus) => backend.set_affinity(thread, &cpus),
            Undo::Policy(memory) => backend.set_policy(&memory),
            Undo::RangePolicy(region, memory) => {
                backend.bind_range(region, &memory, Resident::Leave)
            }
            Undo::Write(file, text) => write_patiently(backend, &file, &text),
            Undo::Membership(process, cgroup) => {
                backend.write_control(&cgroup.join("cgroup.procs"), &process.to_string())
            }
            Undo::RemoveCgroup(cgroup) => backend.remove_cgroup(&cgroup),
        }
    }
}
