//! What a job, a step and a task have in common.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pinfold_topo_model::{CpuSet, NodeSet};

use super::group::Group;
use super::name::{self, Level};
use super::tree::Tree;
use super::{CgroupError, Limits, Resized, ResourceUsage};
use crate::error::Result;
use crate::kernel::OsResult;
use crate::{Pid, Signal};

/// The cgroup of a task, a [`Step`](super::Step) or a [`Job`](super::Job). Steps and jobs
/// dereference to it. [`Placement::cgroup`](crate::Placement::cgroup) puts processes in a step or a
/// task.
#[derive(Clone, Debug)]
pub struct Cgroup {
    pub(super) tree: Arc<Tree>,
    pub(super) group: Group,
    /// Whether its processes belong in cgroups below it.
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

    /// The limits that the kernel grants it now, which hotplug or an administrator may have
    /// changed.
    ///
    /// # Errors
    /// If it has ended.
    pub fn granted(&self) -> Result<Limits> {
        self.tree.granted(self.path())
    }

    /// Changes the cgroup's limits while it runs. They must stay within its parent's.
    ///
    /// A step, task or thread that had all of its parent's CPUs, nodes, memory or CPU time gets all
    /// of the new amount. Any other cgroup keeps the part of its share that is still within the
    /// limits.
    ///
    /// A pinned thread keeps its CPUs if they stay. Otherwise it gets the CPUs that replace them,
    /// and is listed in the result. The kernel remaps a bind or an interleave by position, and the
    /// process's pages move to the remapped nodes.
    ///
    /// # Errors
    /// If the limits are not granted exactly, would leave a step or task without a CPU or a node,
    /// or are below the memory in use. Everything is then as before, except for pages that have
    /// moved.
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
    pub fn usage(&self) -> Result<ResourceUsage> {
        self.tree.usage(&self.group)
    }

    /// Signals each process in it and below it once, including those that are forked meanwhile, but
    /// never the caller. [`Signal::KILL`] also ends frozen processes.
    ///
    /// # Errors
    /// If there is no such signal, or a process may not be signalled. The other processes are still
    /// signalled.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.tree.signal(&self.group, signal)
    }

    /// Stops its processes until [`thaw`](Self::thaw). This waits at most 0.1 s for them to stop;
    /// [`is_frozen`](Self::is_frozen) says when the last one has.
    ///
    /// # Errors
    /// If there is no freezer, or the caller is in the cgroup.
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

    /// Whether all its processes have stopped because it, or a cgroup above it, was frozen.
    ///
    /// # Errors
    /// If its files cannot be read.
    pub fn is_frozen(&self) -> Result<bool> {
        self.tree.is_frozen(&self.group)
    }

    /// Fails for a frozen cgroup. A child that joined it would never exec, and `spawn` would never
    /// return.
    pub(crate) fn require_thawed(&self) -> Result<()> {
        if self.tree.is_freezing_or_frozen(&self.group)? {
            return Err(CgroupError::Frozen(self.path().to_owned()).into());
        }
        Ok(())
    }

    pub(crate) fn destination(&self) -> Result<Destination> {
        if self.divided.load(Ordering::Relaxed) {
            return Err(CgroupError::Divided(self.path().to_owned()).into());
        }
        let cpuset = self.tree.effective(self.path())?;
        for mirror in &self.group.mirrors {
            self.tree.require_no_escape(mirror)?;
        }
        Ok(Destination {
            cgroups: self.group.directories().cloned().collect(),
            cpus: cpuset.cpus,
            nodes: cpuset.nodes,
            tree: self.tree.clone(),
        })
    }
}

/// The directories that a process joins to enter a [`Cgroup`], and the cgroup's effective cpuset.
pub(crate) struct Destination {
    pub(crate) cgroups: Vec<PathBuf>,
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
    tree: Arc<Tree>,
}

impl Destination {
    /// A process's current cgroups, in the same trees as `cgroups`.
    pub(crate) fn cgroups_of(&self, process: Pid) -> OsResult<Vec<PathBuf>> {
        self.tree.cgroups_in(process, |mount| {
            (self.cgroups.iter()).any(|cgroup| cgroup.starts_with(&mount.point))
        })
    }
}
