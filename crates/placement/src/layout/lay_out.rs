//! The solver's last pass: lays out the banks and arenas of tasks that have their CPUs and memory.

use super::free_memory::FreeMemory;
use super::{arenas, banks};
use crate::solve::Context;
use crate::solve::Log;
use crate::{Layout, Reason, Task};

/// The layout of one host, if the job asks for arenas or banks. The caller fills in its `hosts`.
pub(crate) fn lay_out(
    context: Context,
    tasks: &[Task],
    log: &mut Log,
) -> Result<Option<Layout>, Reason> {
    let job = context.job;
    if job.arenas.is_none() && job.banks.is_none() {
        return Ok(None);
    }
    let mut free = FreeMemory::new(context, tasks);
    let mut layout = Layout {
        best_effort: job.best_effort,
        ..Layout::default()
    };
    // Banks go first: their size is fixed, and a budget in percent refers to what they leave.
    if let Some(spec) = &job.banks {
        layout.banks = banks::lay_out(context, spec, tasks, &mut free)?;
    }
    if let Some(spec) = &job.arenas {
        layout.huge_pages = spec.huge_pages;
        layout.strict = spec.strict;
        layout.prefault = spec.prefault;
        layout.arenas = arenas::lay_out(context, spec, &layout, tasks, &free, log)?;
    }
    Ok(Some(layout))
}
