//! Comparing what was asked with what the kernel answered.

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::{CpuSet, NodeSet};

use crate::kernel::{Errno, Readback};
use crate::{Backend, BackendError, Outcome, Part, Placement, Shortfall};

/// An outcome, or why the part is not granted.
pub(super) type Verdict = Result<Outcome, Box<Shortfall>>;

pub(super) fn not_granted(shortfall: impl Into<Shortfall>) -> Verdict {
    Err(Box::new(shortfall.into()))
}

/// Turns a shortfall into an error or, with best effort, into a dropped part.
pub(super) fn enforce(
    placement: &Placement,
    part: Part,
    verdict: Verdict,
) -> Result<Outcome, BackendError> {
    verdict.or_else(|shortfall| match *shortfall {
        // The process has ended, which is an error even with best effort.
        Shortfall::Failed(error) if error.errno == Errno::ESRCH => Err(error.into()),
        _ if placement.best_effort => Ok(Outcome::Dropped(shortfall)),
        _ => Err(BackendError::NotGranted { part, shortfall }),
    })
}

pub(super) fn cpus(backend: &dyn Backend, asked: &CpuSet, readback: Readback<CpuSet>) -> Verdict {
    let granted = match readback {
        Readback::Got(granted) if granted == *asked => return Ok(Outcome::Applied),
        Readback::Got(granted) => granted,
        Readback::Failed(error) if error.errno == Errno::EINVAL => CpuSet::new(),
        Readback::Failed(error) => return not_granted(error),
        Readback::Unread(error) => return Ok(Outcome::Unverified(error)),
    };
    let offline = backend.online_cpus().map(|online| asked - &online);
    not_granted(Shortfall::Cpus {
        asked: asked.clone(),
        granted,
        offline: offline.unwrap_or_default(),
    })
}

/// `allowed` holds the nodes of the cpuset in which the policy was set, where they are known.
pub(super) fn memory(
    asked: &Memory,
    allowed: Option<&NodeSet>,
    readback: Readback<Memory>,
) -> Verdict {
    let none_allowed =
        asked.policy.takes_nodes() && allowed.is_some_and(|nodes| nodes.is_disjoint(&asked.nodes));
    let granted = match readback {
        Readback::Got(granted) if granted == *asked => return Ok(Outcome::Applied),
        Readback::Unread(error) => return Ok(Outcome::Unverified(error)),
        _ if changes_nothing(asked, allowed) => return Ok(Outcome::NotNeeded),
        Readback::Got(granted) => granted.nodes,
        Readback::Failed(error) if error.errno != Errno::EINVAL => return not_granted(error),
        Readback::Failed(_) if none_allowed => NodeSet::new(),
        Readback::Failed(error) => return not_granted(Shortfall::Unsupported(error)),
    };
    not_granted(Shortfall::Nodes {
        asked: asked.clone(),
        granted,
    })
}

/// Whether the cpuset alone already puts pages where the policy would.
pub(super) fn changes_nothing(asked: &Memory, allowed: Option<&NodeSet>) -> bool {
    allowed.is_some_and(|allowed| match asked.policy {
        MemoryPolicy::Bind => asked.nodes == *allowed,
        policy => allowed.len() == 1 && (!policy.takes_nodes() || asked.nodes == *allowed),
    })
}
