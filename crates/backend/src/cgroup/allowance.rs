//! What the cpuset of another process lets it use.

use std::path::Path;
use std::str::FromStr;

use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use super::mounts;
use crate::kernel::{Errno, OsResult, Version};
use crate::{Backend, Pid};

/// The CPUs and nodes that a process can be given, whatever its affinity is now.
pub(crate) struct Allowance {
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
}

impl Allowance {
    /// `own` is the machine as the caller finds it. Where a process's cpuset cannot be seen, it is
    /// taken to be the caller's.
    pub(crate) fn of(backend: &dyn Backend, own: &Topology, process: Pid) -> OsResult<Self> {
        let memberships = match backend.memberships(process) {
            Err(error) if error.errno == Errno::ESRCH => return Err(error),
            memberships => memberships.unwrap_or_default(),
        };
        let mounts = backend.cgroup_mounts().unwrap_or_default();
        let seen = mounts::resolve(&mounts, &memberships, "cpuset").and_then(|(mount, cgroup)| {
            let unprefixed = mount.options.iter().any(|option| option == "noprefix");
            let file = |set| match mount.version {
                Version::V1 if unprefixed => format!("effective_{set}"),
                Version::V1 => format!("cpuset.effective_{set}"),
                Version::V2 => format!("cpuset.{set}.effective"),
            };
            // A group without the controller has the sets of the nearest one above it.
            let mut upwards =
                (cgroup.ancestors()).take_while(|group| group.starts_with(&mount.point));
            upwards.find_map(|group| {
                Some(Self {
                    cpus: read(backend, &group.join(file("cpus")))?,
                    nodes: read(backend, &group.join(file("mems")))?,
                })
            })
        });
        Ok(seen.unwrap_or_else(|| Self {
            cpus: own.allowed_cpus().clone(),
            nodes: own.allowed_nodes().clone(),
        }))
    }
}

fn read<T: FromStr>(backend: &dyn Backend, file: &Path) -> Option<T> {
    let text = backend.read_control(file).ok()?;
    Some(text.trim())
        .filter(|list| !list.is_empty())?
        .parse()
        .ok()
}
