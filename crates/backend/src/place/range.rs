//! Placing a range of the caller's memory.

use pinfold_topo_model::NodeSet;

use super::verify::{self, Verdict, enforce};
use crate::journal::{Journal, Undo};
use crate::kernel::{Call, Errno, OsError, Readback, Region, Resident};
use crate::{Backend, BackendError, Outcome, Part, Placement, Report, Shortfall};

pub(super) fn place(
    journal: &mut Journal,
    region: Region,
    placement: &Placement,
) -> Result<Report, BackendError> {
    let backend = journal.backend;
    placement.validate()?;
    if !region
        .address
        .is_multiple_of(region.page_bytes(backend.page_size()))
        || region.address.checked_add(region.len).is_none()
    {
        return Err(OsError::new(Call::BindRange, region, Errno::EINVAL).into());
    }
    let mut report = Report::new(backend.is_simulated());
    let Some(asked) = placement.policy().filter(|_| region.len > 0) else {
        return Ok(report);
    };

    let before = backend.range_policy(region.address);
    let resident = if asked.policy.takes_nodes() {
        Resident::Move
    } else {
        Resident::Leave
    };
    let set = backend.bind_range(region, &asked, resident);
    if set.is_ok() {
        journal.record(Undo::RangePolicy(region, before.unwrap_or_default()));
    }
    let readback = Readback::after(set, || backend.range_policy(region.address));
    let allowed = backend.allowed_nodes().ok();
    let verdict = match verify::memory(&asked, allowed.as_ref(), readback) {
        Ok(Outcome::Applied)
            if resident == Resident::Move && allowed.as_ref() != Some(&asked.nodes) =>
        {
            verify_pages(backend, region, &asked.nodes)
        }
        verdict => verdict,
    };
    report.memory = enforce(placement, Part::Memory, verdict)?;
    Ok(report)
}

/// Checks that the pages are on `nodes`. The kernel reports success even when no page could move.
fn verify_pages(backend: &dyn Backend, region: Region, nodes: &NodeSet) -> Verdict {
    let located = match backend.locate(region) {
        Ok(located) => located,
        Err(error) => return Ok(Outcome::Unverified(error)),
    };
    match located
        .iter()
        .flatten()
        .filter(|node| !nodes.contains(**node))
        .count()
    {
        0 => Ok(Outcome::Applied),
        pages => verify::not_granted(Shortfall::StrayPages { pages }),
    }
}
