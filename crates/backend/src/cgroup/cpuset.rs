//! The CPUs and NUMA nodes of a cpuset.

use std::str::FromStr;

use pinfold_topo_model::cgroup::ControlFiles;
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use super::files::GroupFiles;
use super::{Limits, mounts};
use crate::kernel::{Errno, OsResult};
use crate::{Backend, Pid};

/// The CPUs and NUMA nodes of a cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CpusAndNodes {
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
}

impl CpusAndNodes {
    /// What a process's cpuset allows it, whatever its affinity is now. If that cpuset is not
    /// visible, it is taken to be the caller's, which `own` has.
    pub(crate) fn of_process(
        backend: &dyn Backend,
        own: &Topology,
        process: Pid,
    ) -> OsResult<Self> {
        let memberships = match backend.memberships(process) {
            Err(error) if error.errno == Errno::ESRCH => return Err(error),
            memberships => memberships.unwrap_or_default(),
        };
        let mounts = backend.cgroup_mounts().unwrap_or_default();
        // A cgroup without the controller has the sets of its nearest ancestor with it.
        let groups = mounts::own_and_ancestors(backend, &mounts, &memberships, "cpuset");
        let visible = groups.iter().find_map(|group| {
            Some(Self {
                cpus: nonempty_list(group, group.names().effective_cpus)?,
                nodes: nonempty_list(group, group.names().effective_mems)?,
            })
        });
        Ok(visible.unwrap_or_else(|| Self {
            cpus: own.allowed_cpus().clone(),
            nodes: own.allowed_nodes().clone(),
        }))
    }

    pub(super) fn union(&self, other: &Self) -> Self {
        Self {
            cpus: &self.cpus | &other.cpus,
            nodes: &self.nodes | &other.nodes,
        }
    }

    pub(super) fn is_subset(&self, other: &Self) -> bool {
        self.cpus.is_subset(&other.cpus) && self.nodes.is_subset(&other.nodes)
    }

    pub(super) fn has_empty_list(&self) -> bool {
        self.cpus.is_empty() || self.nodes.is_empty()
    }
}

impl Limits {
    pub(super) fn cpuset(&self) -> CpusAndNodes {
        CpusAndNodes {
            cpus: self.cpus.clone(),
            nodes: self.nodes.clone(),
        }
    }
}

fn nonempty_list<T: FromStr>(group: &GroupFiles, file: &str) -> Option<T> {
    let text = group.text(file).ok()??;
    Some(text.trim())
        .filter(|list| !list.is_empty())?
        .parse()
        .ok()
}
