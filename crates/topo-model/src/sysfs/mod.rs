//! Reads a machine from Linux's `sys/` and `proc/`.

mod caches;
mod capture;
mod cgroup;
mod completeness;
mod cpus;
mod devices;
mod files;
mod gpu_memory;
mod gpus;
mod kinds;
mod nics;
mod nodes;
mod nvml;
mod snapshot;
mod xgmi;

use std::io;

use crate::{CpuSet, Description, PciAddress, ReadError, Topology};
use files::Files;
pub use nvml::{MigInstance, NvLink, NvmlGpu};
pub use snapshot::{Entry, Snapshot};

/// A file system root that holds `sys/` and `proc/`.
///
/// Paths are relative to the root, as in `sys/devices/system/cpu/online`. A missing or forbidden
/// file is `None`. An error stops discovery, since the topology could be wrong without that file.
pub trait FileTree {
    /// A file's text.
    ///
    /// # Errors
    /// If the file is there but cannot be read, or is past
    /// [`SYSFS_FILE_BYTES`](crate::limits::SYSFS_FILE_BYTES).
    fn read(&self, path: &str) -> io::Result<Option<String>>;

    /// The names in a directory, in any order.
    ///
    /// # Errors
    /// If the directory is there but cannot be read.
    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>>;

    /// The target of a symbolic link.
    fn link(&self, path: &str) -> Option<String>;

    /// Whether the reading process may open the device file at `path`. A tree without `dev/null`
    /// has no record of device files, and permits all.
    fn may_open(&self, path: &str) -> bool;

    /// What NVIDIA's management library says of these GPUs, where the tree is a running machine's.
    fn ask_nvml(&self, _gpus: &[PciAddress]) -> Option<Vec<NvmlGpu>> {
        None
    }
}

/// Whether to read a machine's PCI devices, which can take longer than all the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Devices {
    /// Leave them out.
    Skip,
    /// Read them, but not the links and MIG instances of GPUs, for which NVML would be loaded.
    WithoutLinks,
    /// Read them.
    Read,
}

impl Devices {
    /// [`Read`](Self::Read) if they are needed, and otherwise [`Skip`](Self::Skip).
    pub fn read_if(needed: bool) -> Self {
        if needed { Self::Read } else { Self::Skip }
    }
}

impl Topology {
    /// Reads a machine from its `sys/` and `proc/`.
    ///
    /// For a live tree, `affinity` is that of the reading process. If there is no `sys/`, its CPUs
    /// are taken as the whole machine. For a copy, pass `None`: the affinity then comes from
    /// `proc/self/status`, and the copy is checked for missing parts.
    ///
    /// # Errors
    /// If a file is malformed or unreadable, no CPU is found, or a copy lacks a CPU or node that
    /// it lists. The error names the file.
    pub fn from_sysfs(
        tree: &dyn FileTree,
        affinity: Option<&CpuSet>,
        devices: Devices,
    ) -> Result<Self, ReadError> {
        let files = Files::new(tree);
        let facts = describe(&files, affinity, devices);
        // Only copies are checked. A live tree can be inconsistent during hotplug or in a sandbox.
        if affinity.is_none() && !facts.cpus.is_empty() {
            completeness::check(&files, &facts);
        }
        files.finish()?;
        if facts.cpus.is_empty() {
            return Err(ReadError::invalid(
                cpus::DIRECTORY,
                "no online CPU is described there; name the directory that holds sys/",
            ));
        }
        Ok(Self::new(facts)?)
    }
}

fn describe(files: &Files<'_>, affinity: Option<&CpuSet>, devices: Devices) -> Description {
    let affinity = affinity
        .cloned()
        .or_else(|| files.status("Cpus_allowed_list"));
    let mut facts = Description::new(cpus::online(files));
    if facts.cpus.is_empty() {
        facts.cpus = affinity.clone().unwrap_or_default();
    } else {
        cpus::describe(files, &mut facts);
    }
    nodes::describe(files, &mut facts);
    cgroup::describe(files, &mut facts);
    // An affinity with no CPU in the cgroup is stale, since the cgroup has changed: ignore it.
    let allowed = facts.allowed_cpus.as_ref().unwrap_or(&facts.cpus);
    facts.inherited_cpus = affinity.filter(|cpus| !cpus.is_disjoint(allowed));
    if devices != Devices::Skip {
        devices::describe(files, devices, &mut facts);
    }
    facts
}
