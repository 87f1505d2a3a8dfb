//! Running an audit, and its result.

use std::time::Duration;

use pinfold_placement::Plan;
use pinfold_topo_model::Devices;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::{AuditError, Finding, Process, analyze, observe, quota};
use crate::{Backend, BackendError, Pid};

/// The processes that an audit saw, and the faults in their placement.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audit {
    /// Whether the audit ran on a simulator.
    pub simulated: bool,
    /// The processes, by ascending id.
    pub processes: Vec<Process>,
    /// The named processes that had ended, or ended during the audit.
    pub gone: Vec<Pid>,
    /// The faults. It is empty if the placement is sound.
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub(super) named: Vec<Pid>,
}

/// Audits `processes` and their descendants, or all of the user's processes if none is named. The
/// calling process is only audited if it is named. With a `plan`, any drift from that plan is a
/// finding too.
///
/// To tell busy threads from idle ones, the audit samples each thread five times. It calls `sleep`
/// between the samples, for 0.2 s in all: pass [`std::thread::sleep`].
///
/// # Errors
/// If no named process exists, or none can be matched to the plan. A process that ends during the
/// audit is left out, and is no error.
pub fn audit(
    backend: &dyn Backend,
    processes: &[Pid],
    plan: Option<&Plan>,
    sleep: impl FnMut(Duration),
) -> Result<Audit, AuditError> {
    let topology = backend.topology(Devices::Skip)?;
    let entries = observe::select(backend, processes)?;
    let ranks = observe::ranks(
        backend,
        &entries,
        processes,
        plan.map(|plan| plan.tasks.len()),
    )?;
    let quotas = quota::ThrottleWatch::start(backend, entries.iter().map(|entry| entry.pid));
    let seen = observe::sample(backend, entries, &ranks, sleep).map_err(BackendError::from)?;
    let throttled = quotas.finish(backend);

    let mut findings = analyze::findings(&topology, &seen, processes, plan);
    findings.extend(throttled);
    let is_gone = |pid: &Pid| {
        seen.binary_search_by_key(pid, |process| process.pid)
            .is_err()
    };
    Ok(Audit {
        simulated: backend.is_simulated(),
        gone: processes.iter().copied().filter(is_gone).collect(),
        processes: seen,
        findings,
        named: processes.to_vec(),
    })
}
