//! Placing children, threads, processes and ranges, as transactions.

mod attach;
mod process;
mod range;
pub mod running;
mod spawn;
mod thread;
mod verify;

use std::marker::PhantomData;
use std::process::Command;

use pinfold_topo_model::{Devices, NodeId};

use crate::journal::Journal;
use crate::kernel::Region;
use crate::{Backend, BackendError, Capabilities, Child, Pid, Placement, Report};

/// Verified placement, on every [`Backend`].
///
/// Each method takes a plan's `&Task` or a [`Placement`]. It applies the cgroup, the CPUs and the
/// memory policy in that order and reads each back. If the kernel grants less than was asked, it
/// undoes everything and fails with [`BackendError::NotGranted`], or with
/// [best effort](Placement::best_effort) goes on and says so in the [`Report`].
pub trait Place: Backend {
    /// Starts a program that is placed before its first instruction. If that fails, the program
    /// does not run.
    ///
    /// # Errors
    /// If a part is not granted, the cgroup is frozen, or the program cannot be run.
    fn spawn(
        &self,
        placement: impl Into<Placement>,
        command: Command,
    ) -> Result<Child, BackendError> {
        spawn::spawn(self.erase(), &placement.into(), command)
    }

    /// Places the calling thread, and so the threads and processes that it starts later. Pages
    /// that it has touched stay where they are.
    ///
    /// # Errors
    /// If a part is not granted.
    fn place_thread(&self, placement: impl Into<Placement>) -> Result<Placed<'_>, BackendError> {
        Journal::transact(self.erase(), |journal| {
            Ok(Placed {
                report: thread::place(journal, &placement.into())?,
                journal: journal.detach(),
                same_thread: PhantomData,
            })
        })
    }

    /// Binds the calling thread to a node's CPUs and memory, until [`Placed::undo`].
    ///
    /// # Errors
    /// If the node does not exist, or its CPUs or memory are not granted.
    fn bind_to_node(&self, node: NodeId) -> Result<Placed<'_>, BackendError> {
        self.place_thread(Placement::on_node(&self.topology(Devices::Skip)?, node)?)
    }

    /// Places every thread of a running process, including those that start meanwhile, and counts
    /// the memory that it has on other nodes.
    ///
    /// No system call sets the memory policy of another process. So a bind is only granted through
    /// a cgroup that has exactly the bind's nodes. Otherwise, with best effort, the pages are moved
    /// and the policy is reported as dropped.
    ///
    /// # Errors
    /// If a part is not granted, or there is no such process.
    fn place_process(
        &self,
        process: Pid,
        placement: impl Into<Placement>,
    ) -> Result<Report, BackendError> {
        Journal::transact(self.erase(), |journal| {
            process::place(journal, process, &placement.into())
        })
    }

    /// Gives a range of the caller's memory the placement's policy, moves the pages that it has on
    /// other nodes, and checks that they arrived. The placement's other parts are ignored.
    ///
    /// # Errors
    /// If the policy is not granted or pages stay behind. The range then has the policy that its
    /// first page had before; pages that moved stay moved.
    fn place_range(
        &self,
        region: Region,
        placement: impl Into<Placement>,
    ) -> Result<Report, BackendError> {
        Journal::transact(self.erase(), |journal| {
            range::place(journal, region, &placement.into())
        })
    }

    /// Tries each kind of call, without changing the caller.
    ///
    /// # Errors
    /// If no thread can be started to try them on.
    fn capabilities(&self) -> Result<Capabilities, BackendError> {
        Capabilities::probe(self.erase())
    }
}

impl<B: Backend + ?Sized> Place for B {}

/// A placement in force on the calling thread. Dropping it leaves the thread placed.
#[derive(Debug)]
pub struct Placed<'b> {
    report: Report,
    journal: Journal<'b>,
    /// Only the thread itself can restore its policy.
    same_thread: PhantomData<*const ()>,
}

impl Placed<'_> {
    /// What the kernel granted.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Gives the thread back the cgroup, CPUs and memory policy that it had.
    ///
    /// # Errors
    /// If the kernel no longer grants them.
    pub fn undo(self) -> Result<(), BackendError> {
        Ok(self.journal.roll_back()?)
    }
}
