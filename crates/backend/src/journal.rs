//! The undo log that makes a sequence of calls a transaction.

use std::path::PathBuf;

use pinfold_placement::Memory;
use pinfold_topo_model::CpuSet;

use crate::kernel::{Errno, OsResult, Region, Resident};
use crate::{Backend, BackendError, Pid, retry};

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

    /// Records a change that must be undone after all the others.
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

    /// Undoes every change, newest first. It goes on after a failure, and returns the first one.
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
            // A thread whose CPUs are all offline has an empty affinity, which cannot be set.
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
            Undo::Write(file, text) => retry::write(backend, &file, &text, retry::LIMIT),
            Undo::Membership(process, cgroup) => {
                backend.write_control(&cgroup.join("cgroup.procs"), &process.to_string())
            }
            Undo::RemoveCgroup(cgroup) => backend.remove_cgroup(&cgroup),
        }
    }
}
