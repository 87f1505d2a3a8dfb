//! What a backend can do, found by making each call.

use std::{panic, thread};

use pinfold_placement::{Memory, MemoryPolicy};
use pinfold_topo_model::NodeSet;
use pinfold_topo_model::wire::{Deserialize, Serialize, result};

use crate::kernel::{Call, Errno, OsError, OsResult, Region, Resident};
use crate::{Backend, BackendError};

/// The kernel's answer to each kind of call, made for real by this process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// Binding a thread to CPUs.
    #[serde(with = "result")]
    pub affinity: OsResult<()>,
    /// The local policy, for a thread.
    #[serde(with = "result")]
    pub local: OsResult<()>,
    /// The bind policy.
    #[serde(with = "result")]
    pub bind: OsResult<()>,
    /// Preferring one node.
    #[serde(with = "result")]
    pub prefer: OsResult<()>,
    /// Preferring several nodes; `None` where only one node is allowed.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "if_tried")]
    pub prefer_many: Option<OsResult<()>>,
    /// The interleave policy.
    #[serde(with = "result")]
    pub interleave: OsResult<()>,
    /// The weighted interleave policy.
    #[serde(with = "result")]
    pub weighted: OsResult<()>,
    /// Reading a policy back. Without it, policies are reported as unverified.
    #[serde(with = "result")]
    pub read_policy: OsResult<()>,
    /// Giving a range of memory its own policy.
    #[serde(with = "result")]
    pub bind_range: OsResult<()>,
    /// Finding and moving single pages.
    #[serde(with = "result")]
    pub move_pages: OsResult<()>,
    /// Moving all pages of a process.
    #[serde(with = "result")]
    pub migrate_pages: OsResult<()>,
}

impl Capabilities {
    /// Makes the calls on a new thread, so that the caller's placement does not change.
    pub(crate) fn probe(backend: &dyn Backend) -> Result<Self, BackendError> {
        thread::scope(|scope| {
            let prober = thread::Builder::new()
                .spawn_scoped(scope, || Self::probe_here(backend))
                .map_err(|_| OsError::new(Call::Fork, "a thread", Errno::EAGAIN))?;
            Ok(prober
                .join()
                .unwrap_or_else(|bug| panic::resume_unwind(bug)))
        })
    }

    fn probe_here(backend: &dyn Backend) -> Self {
        let all = backend.allowed_nodes().unwrap_or_default();
        let one: NodeSet = all.first().into_iter().collect();
        let memory = |policy, nodes: &NodeSet| Memory {
            policy,
            nodes: nodes.clone(),
        };
        let set = |policy, nodes| backend.set_policy(&memory(policy, nodes));
        let thread = backend.current_thread();
        let nothing = Region::new(0, 0);
        Self {
            affinity: backend
                .affinity(thread)
                .and_then(|cpus| backend.set_affinity(thread, &cpus)),
            bind: set(MemoryPolicy::Bind, &all),
            prefer: set(MemoryPolicy::Prefer, &one),
            prefer_many: (all != one).then(|| set(MemoryPolicy::Prefer, &all)),
            interleave: set(MemoryPolicy::Interleave, &all),
            weighted: set(MemoryPolicy::Weighted, &all),
            local: set(MemoryPolicy::Local, &all),
            read_policy: backend.policy().map(drop),
            bind_range: backend.bind_range(
                nothing,
                &memory(MemoryPolicy::Bind, &all),
                Resident::Leave,
            ),
            move_pages: backend.locate(nothing).map(drop),
            migrate_pages: backend.migrate_pages(backend.current_process(), &NodeSet::new(), &all),
        }
    }
}

/// As [`result`], for a field that is left out if its call was not made.
mod if_tried {
    use serde::{Deserializer, Serializer};

    use super::{OsResult, result};

    pub(super) fn serialize<S: Serializer>(
        answer: &Option<OsResult<()>>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        result::serialize(answer.as_ref().unwrap_or(&Ok(())), to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<OsResult<()>>, D::Error> {
        result::deserialize(from).map(Some)
    }
}
