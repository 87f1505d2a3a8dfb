//! Placing the calling thread.

use super::attach::Target;
use super::verify::{self, enforce};
use crate::journal::{Journal, Undo};
use crate::kernel::Readback;
use crate::{BackendError, Part, Placement, Report};

pub(super) fn place(journal: &mut Journal, placement: &Placement) -> Result<Report, BackendError> {
    let backend = journal.backend;
    let target = Target::thawed(placement)?;
    let mut report = Report::new(backend.is_simulated());

    let policy = placement.policy();
    // Joining a cpuset remaps the policy's nodes, and leaving it again does not restore them.
    let before = (policy.is_some() || target.destination.is_some()).then(|| backend.policy());
    let before = before.and_then(Result::ok).unwrap_or_default();
    let is_remapped = target.destination.is_some() && !before.nodes.is_empty();
    if is_remapped {
        journal.record_first(Undo::Policy(before.clone()));
    }
    report.cgroup = target.attach(journal, backend.current_process(), placement)?;

    if let Some(asked) = &target.cpus {
        let thread = backend.current_thread();
        let set = backend.affinity(thread).and_then(|before| {
            backend.set_affinity(thread, asked)?;
            journal.record(Undo::Affinity(thread, before));
            Ok(())
        });
        let readback = Readback::after(set, || backend.affinity(thread));
        report.cpus = enforce(
            placement,
            Part::Cpus,
            verify::cpus(backend, asked, readback),
        )?;
    }

    if let Some(asked) = policy {
        let set = backend.set_policy(&asked);
        if set.is_ok() && !is_remapped {
            // If the old policy could not be read, the undo sets the default.
            journal.record_first(Undo::Policy(before));
        }
        let readback = Readback::after(set, || backend.policy());
        let allowed = target.allowed_nodes(backend, &report.cgroup);
        let verdict = verify::memory(&asked, allowed.as_ref(), readback);
        report.memory = enforce(placement, Part::Memory, verdict)?;
    }
    Ok(report)
}
