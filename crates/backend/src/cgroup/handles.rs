//! What a job, a step and a task have in common.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pinfold_topo_model::{CpuSet, NodeSet};

use super::group::Group;
use super::name::{self, Level};
use super::tree::{Result, Tree};
use super::{CgroupError, Limits, Resized, Usage};
use crate::kernel::OsResult;
use crate::{Pid, Signal};

/// The group of a task, a [`Step`](super::Step) or a [`Job`](super::Job); the last two dereference
/// to it. [`Placement::cgroup`](crate::Placement::cgroup) puts processes in a step or a task.
#[derive(Clone, Debug)]
pub struct Cgroup {
    pub(super) tree: Arc<Tree>,
    pub(super) group: Group,
    /// Whether its processes belong in groups below it.
    pub(super) divided: Arc<AtomicBool>,
}

impl Cgroup {
    pub(super) fn new(tree: Arc<Tree>, group: Group) -> Self {
        let divided = Arc::new(Level::Job.is_of(&group.path).into());
        Self {
            tree,
            group,
            divided,
        }
    }

    /// The name that it was started with.
    pub fn name(&self) -> &str {
        name::of(self.path())
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.group.path
    }

    /// What the kernel grants it now, which hotplug or an administrator may have changed.
    ///
    /// # Errors
    /// If it has ended.
    pub fn granted(&self) -> Result<Limits> {
        self.tree.granted(self.path())
    }

    /// Changes its limits while it runs, within its parent's.
    ///
    /// A step, task or thread that had all of its parent's CPUs, nodes, memory or CPU time gets all
    /// of the new. Any other group keeps what is left of its share. A pinned thread keeps its CPUs
    /// or gets those that replace them, and is then listed in the result. The kernel remaps a bind
    /// or an interleave by position, and the process's pages go with it.
    ///
    /// # Errors
    /// If the limits cannot be had exactly, would leave a step or task with nothing, or are below
    /// the memory in use. Everything is then as before, but for pages that have moved.
    pub fn resize(&self, limits: &Limits) -> Result<Resized> {
        self.tree.resize(&self.group, limits)
    }

    /// The live processes in it and below it, in ascending order. They include those that
    /// version 1 has moved out because their CPUs went offline.
    ///
    /// # Errors
    /// If its files cannot be read.
    pub fn processes(&self) -> Result<Vec<Pid>> {
        self.tree.processes(&self.group)
    }

    /// Whether any process is left in it or below it. On version 2 this reads one file.
    ///
    /// # Errors
    /// If its files cannot be read.
    pub fn has_processes(&self) -> Result<bool> {
        self.tree.is_populated(&self.group)
    }

    /// What its processes have used, including those of steps and tasks that have ended.
    ///
    /// # Errors
    /// If it has ended.
    pub fn usage(&self) -> Result<Usage> {
        self.tree.usage(&self.group)
    }

    /// Signals each process in it and below it once, including those that fork meanwhile, but never
    /// the caller. [`Signal::KILL`] also ends frozen processes.
    ///
    /// # Errors
    /// If there is no such signal, or a process may not be signalled. The others still are.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.tree.signal(&self.group, signal)
    }

    /// Stops its processes until [`thaw`](Self::thaw). This waits at most 0.1 s for them to stop;
    /// [`is_frozen`](Self::is_frozen) says when the last one has.
    ///
    /// # Errors
    /// If there is no freezer, or the caller is in the group.
    pub fn freeze(&self) -> Result<()> {
        self.tree.freeze(&self.group)
    }

    /// Undoes [`freeze`](Self::freeze). A step stays frozen while its job is, and a step that was
    /// frozen itself stays so when its job is thawed.
    ///
    /// # Errors
    /// If there is no freezer.
    pub fn thaw(&self) -> Result<()> {
        self.tree.set_frozen(&self.group, false)
    }

    /// Whether all its processes have stopped because it, or a group above it, was frozen.
    ///
    /// # Errors
    /// If its files cannot be read.
    pub fn is_frozen(&self) -> Result<bool> {
        self.tree.is_frozen(&self.group)
    }

    /// A child that joined a frozen group would never exec, and the caller would never return.
    pub(crate) fn require_thawed(&self) -> Result<()> {
        if self.tree.stops_newcomers(&self.group)? {
            return Err(CgroupError::Frozen(self.path().to_owned()).into());
        }
        Ok(())
    }

    pub(crate) fn entrance(&self) -> Result<Entrance> {
        if self.divided.load(Ordering::Relaxed) {
            return Err(CgroupError::Divided(self.path().to_owned()).into());
        }
        let sets = self.tree.effective(self.path())?;
        for twin in &self.group.twins {
            self.tree.require_no_escape(twin)?;
        }
        Ok(Entrance {
            cgroups: self.group.directories().cloned().collect(),
            cpus: sets.cpus,
            nodes: sets.nodes,
            tree: self.tree.clone(),
        })
    }
}

/// The directories that a process joins to enter a [`Cgroup`], and what it finds there.
pub(crate) struct Entrance {
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
    tree: Arc<Tree>,
}

impl Entrance {
    /// Where a process is, in the trees of `cgroups`.
    pub(crate) fn whereabouts(&self, process: Pid) -> OsResult<Vec<PathBuf>> {
        self.tree.whereabouts_in(process, |mount| {
            (self.cgroups.iter()).any(|cgroup| cgroup.starts_with(&mount.point))
        })
    }
}
