//! The cgroup part of a placement.

use pinfold_topo_model::{CpuSet, NodeSet};

use super::verify::{self, Verdict};
use crate::cgroup::{Cgroup, Destination};
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsResult};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Shortfall};

/// The cgroup and the CPUs that a placement asks for.
pub(super) struct Target {
    pub(super) destination: Option<Destination>,
    /// Always set with a cgroup, because a process keeps its old affinity when it joins a cpuset.
    pub(super) cpus: Option<CpuSet>,
}

impl Target {
    pub(super) fn of(placement: &Placement) -> Result<Self, BackendError> {
        placement.validate()?;
        let destination = placement
            .cgroup
            .as_ref()
            .map(Cgroup::destination)
            .transpose()?;
        let whole_group = || Some(destination.as_ref()?.cpus.clone());
        Ok(Self {
            cpus: placement.cpus.clone().or_else(whole_group),
            destination,
        })
    }

    /// As `of`, but refuses a frozen cgroup, in which the caller or its child would stop.
    pub(super) fn thawed(placement: &Placement) -> Result<Self, BackendError> {
        let target = Self::of(placement)?;
        placement
            .cgroup
            .iter()
            .try_for_each(Cgroup::require_thawed)?;
        Ok(target)
    }

    /// The nodes that the caller or its child may use, given the outcome of joining the cgroup.
    pub(super) fn allowed_nodes(&self, backend: &dyn Backend, cgroup: &Outcome) -> Option<NodeSet> {
        match (&self.destination, cgroup) {
            (Some(destination), Outcome::Applied | Outcome::Unverified(_)) => {
                Some(destination.nodes.clone())
            }
            _ => backend.allowed_nodes().ok(),
        }
    }

    /// Moves a running process into the cgroup, if there is one.
    pub(super) fn attach(
        &self,
        journal: &mut Journal,
        process: Pid,
        placement: &Placement,
    ) -> Result<Outcome, BackendError> {
        let Some(destination) = &self.destination else {
            return Ok(Outcome::NotNeeded);
        };
        let verdict = enter(journal, destination, process).unwrap_or_else(verify::not_granted);
        verify::enforce(placement, Part::Cgroup, verdict)
    }
}

fn enter(journal: &mut Journal, destination: &Destination, process: Pid) -> OsResult<Verdict> {
    let backend = journal.backend;
    // Moving to another cpuset can change every thread's affinity, and moving back does not restore
    // it.
    for thread in backend.threads(process)? {
        match backend.affinity(thread) {
            Err(error) if error.errno == Errno::ESRCH => {}
            cpus => journal.record(Undo::Affinity(thread, cpus?)),
        }
    }
    let origins = destination.cgroups_of(process)?;
    for (cgroup, origin) in destination.cgroups.iter().zip(&origins) {
        backend.write_control(&cgroup.join("cgroup.procs"), &process.to_string())?;
        journal.record(Undo::Membership(process, origin.clone()));
    }
    Ok(match destination.cgroups_of(process) {
        Ok(now) if now == destination.cgroups => Ok(Outcome::Applied),
        Ok(now) => {
            // The kernel accepts a zombie but leaves it in its old cgroup. That cgroup may have
            // been removed, so the move must not be undone.
            if now == origins {
                journal.forget(origins.len());
            }
            verify::not_granted(Shortfall::NotMember(destination.cgroups[0].clone()))
        }
        Err(error) => Ok(Outcome::Unverified(error)),
    })
}
