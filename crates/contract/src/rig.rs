//! The backend that a check runs on, with helpers and with cleanup after the check.

use std::cell::RefCell;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use pinfold_backend::cgroup::{CgroupError, Hierarchy, Limits};
use pinfold_backend::kernel::{Errno, Mount, OsResult, Region, Version};
use pinfold_backend::{Backend, BackendError, Child, Pid, Place, Placement, Shortfall, Signal};
use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{CpuId, CpuSet, Devices, Id, NodeId, NodeSet, Topology};

/// What the checks may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// Only the checks' own threads, memory and children.
    OwnProcesses,
    /// Cgroups too. The checks make cgroups at the top of the tree, move the calling process and
    /// take CPUs away from other processes. Use this as root on a machine that can be thrown away.
    WholeMachine,
}

pub(super) type Check = fn(&Rig) -> Checked;
pub(super) type Checked<T = ()> = Result<T, Stop>;

/// Why a check did not pass.
pub(super) enum Stop {
    Needs(&'static str),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Ids that no machine under test has.
pub(super) const NO_CPU: CpuId = CpuId(CpuId::LIMIT - 1);
pub(super) const NO_NODE: NodeId = NodeId(63);
pub(super) const NO_PROCESS: Pid = Pid(1 << 30);

/// A backend under test, with what one check has made on it.
pub(super) struct Rig {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) topology: Topology,
    reach: Reach,
    children: RefCell<Vec<Arc<Child>>>,
    sandbox: RefCell<Option<PathBuf>>,
    blocks: RefCell<Vec<(Vec<u8>, Region)>>,
}

impl Deref for Rig {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}

pub(super) fn errno<T>(result: OsResult<T>) -> Option<Errno> {
    result.err().map(|error| error.errno)
}

pub(super) fn shortfall<T>(result: Result<T, BackendError>) -> Option<Shortfall> {
    match result {
        Err(BackendError::NotGranted { shortfall, .. }) => Some(*shortfall),
        _ => None,
    }
}

pub(super) fn refusal<T>(result: Result<T, BackendError>) -> Option<CgroupError> {
    match result {
        Err(BackendError::Cgroup(error)) => Some(*error),
        _ => None,
    }
}

pub(super) fn memory(policy: MemoryPolicy, nodes: &NodeSet) -> Memory {
    Memory {
        policy,
        nodes: nodes.clone(),
    }
}

pub(super) fn sleeper() -> Command {
    let mut command = Command::new("sleep");
    command.arg("600");
    command
}

impl Rig {
    pub(super) fn new(backend: Arc<dyn Backend>, reach: Reach) -> Checked<Self> {
        Ok(Self {
            topology: backend.topology(Devices::Skip)?,
            backend,
            reach,
            children: RefCell::default(),
            sandbox: RefCell::default(),
            blocks: RefCell::default(),
        })
    }

    /// Some of the usable CPUs, by index: 0 is the lowest CPU in the inherited affinity.
    pub(super) fn cpus(&self, indexes: impl IntoIterator<Item = usize>) -> Checked<CpuSet> {
        let cpu = |index| self.topology.inherited_cpus().iter().nth(index);
        indexes
            .into_iter()
            .map(cpu)
            .collect::<Option<_>>()
            .ok_or(Stop::Needs("more CPUs"))
    }

    /// Some of the usable nodes, by index: 0 is the lowest allowed node.
    pub(super) fn nodes(&self, indexes: impl IntoIterator<Item = usize>) -> Checked<NodeSet> {
        indexes.into_iter().map(|index| self.node(index)).collect()
    }

    pub(super) fn node(&self, index: usize) -> Checked<NodeId> {
        self.allowed_nodes()?
            .iter()
            .nth(index)
            .ok_or(Stop::Needs("more nodes"))
    }

    pub(super) fn need_policies(&self) -> Checked {
        let can = self.capabilities()?;
        can.bind
            .and(can.move_pages)
            .map_err(|_| Stop::Needs("the memory policy calls"))
    }

    /// Limits with these CPUs, by index, and the first node.
    pub(super) fn limits(&self, indexes: impl IntoIterator<Item = usize>) -> Checked<Limits> {
        Ok(Limits::new(self.cpus(indexes)?, self.nodes([0])?))
    }

    pub(super) fn child(&self, placement: Placement) -> Result<Arc<Child>, BackendError> {
        Ok(self.kill_on_drop(self.spawn(placement, sleeper())?))
    }

    /// Has a child killed when the check ends.
    pub(super) fn kill_on_drop(&self, child: Child) -> Arc<Child> {
        let child = Arc::new(child);
        self.children.borrow_mut().push(child.clone());
        child
    }

    /// 4 MiB that nothing has touched, aligned so that transparent huge pages change no count.
    pub(super) fn region(&self) -> Region {
        let block = Vec::<u8>::with_capacity(64 << 20);
        let region = Region::new(
            (block.as_ptr().addr() + (2 << 20)).next_multiple_of(2 << 20),
            4 << 20,
        );
        self.blocks.borrow_mut().push((block, region));
        region
    }

    /// The nodes that a region's pages are on.
    pub(super) fn nodes_of_pages(&self, region: Region) -> Checked<NodeSet> {
        Ok(self.locate(region)?.into_iter().flatten().collect())
    }

    pub(super) fn mount(&self) -> Checked<Mount> {
        let mut mounts = match self.reach {
            Reach::OwnProcesses => Vec::new(),
            Reach::WholeMachine => self.cgroup_mounts()?,
        };
        mounts.sort_by_key(|mount| mount.version == Version::V2);
        let has_cpusets = |mount: &Mount| {
            mount.version == Version::V2 || mount.options.iter().any(|option| option == "cpuset")
        };
        mounts
            .into_iter()
            .find(has_cpusets)
            .ok_or(Stop::Needs("cgroups"))
    }

    pub(super) fn need(&self, version: Version) -> Checked {
        match version {
            _ if self.mount()?.version == version => Ok(()),
            Version::V1 => Err(Stop::Needs("cgroup version 1")),
            Version::V2 => Err(Stop::Needs("cgroup version 2")),
        }
    }

    /// A cpuset file, by its name on version 2 without `cpuset.`. This does not use the product's
    /// table of names, so that the checks test that table.
    fn file(&self, cgroup: &Path, name: &str) -> Checked<PathBuf> {
        let mount = self.mount()?;
        let name = match name.strip_suffix(".effective") {
            Some(list) if mount.version == Version::V1 => format!("effective_{list}"),
            _ => name.to_owned(),
        };
        let prefix = if mount.options.iter().any(|option| option == "noprefix") {
            ""
        } else {
            "cpuset."
        };
        Ok(cgroup.join(format!("{prefix}{name}")))
    }

    pub(super) fn get(&self, cgroup: &Path, name: &str) -> Checked<String> {
        Ok(self.read_control(&self.file(cgroup, name)?)?)
    }

    /// Writes a cpuset file, and returns the errno if that fails.
    pub(super) fn try_set(
        &self,
        cgroup: &Path,
        name: &str,
        value: impl ToString,
    ) -> Checked<Option<Errno>> {
        Ok(errno(self.write_control(
            &self.file(cgroup, name)?,
            &value.to_string(),
        )))
    }

    pub(super) fn set(&self, cgroup: &Path, name: &str, value: impl ToString) -> Checked {
        Ok(self.write_control(&self.file(cgroup, name)?, &value.to_string())?)
    }

    pub(super) fn attach(&self, cgroup: &Path, process: Pid) -> OsResult<()> {
        self.write_control(&cgroup.join("cgroup.procs"), &process.to_string())
    }

    /// Makes a cpuset with raw calls.
    pub(super) fn group(&self, path: PathBuf, limits: &Limits, marked: bool) -> Checked<PathBuf> {
        if let (Version::V2, Some(parent)) = (self.mount()?.version, path.parent()) {
            self.write_control(&parent.join("cgroup.subtree_control"), "+cpuset")?;
        }
        self.make_cgroup(&path, marked)?;
        self.set(&path, "cpus", &limits.cpus)?;
        self.set(&path, "mems", &limits.nodes)?;
        Ok(path)
    }

    /// A cpuset at the top of the tree, which is removed with everything in it.
    pub(super) fn sandbox(&self, limits: &Limits) -> Checked<PathBuf> {
        let path = self.mount()?.point.join("pinfold-contract");
        self.sandbox.replace(Some(path.clone()));
        self.group(path, limits, false)
    }

    /// The hierarchy at the top of the tree.
    pub(super) fn hierarchy(&self) -> Checked<Hierarchy> {
        let hierarchy = Hierarchy::under(self.backend.clone(), &self.mount()?.point)?;
        self.sandbox.replace(Some(hierarchy.base().join("pinfold")));
        Ok(hierarchy)
    }

    /// Whether any tree still has the hierarchy's root.
    pub(super) fn has_leftovers(&self) -> Checked<bool> {
        Ok(self
            .cgroup_mounts()?
            .iter()
            .any(|mount| self.is_marked(&mount.point.join("pinfold")).is_ok()))
    }

    fn remove_all(&self, cgroup: &Path) -> OsResult<()> {
        self.child_cgroups(cgroup)?
            .iter()
            .try_for_each(|child| self.remove_all(child))?;
        self.remove_cgroup(cgroup)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // A failure here makes the next check fail, since its sandbox then exists already.
        for child in self.children.take() {
            let _ = child.signal(Signal::KILL).and_then(|()| child.wait());
        }
        for (_, region) in self.blocks.take() {
            self.note_unmapped(region);
        }
        if let (Some(sandbox), Ok(mount)) = (self.sandbox.take(), self.mount()) {
            let _ = self.attach(&mount.point, self.current_process());
            if self.remove_all(&sandbox).is_ok() {
                // The kernel takes a moment to finish removing a cpuset, which could fail the next
                // check.
                self.sleep(Duration::from_millis(50));
            }
        }
    }
}
