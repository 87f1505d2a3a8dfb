//! Placing the calling thread, or a running process.

use std::ffi::c_int;
use std::ptr::null_mut;

use pinfold::place::Outcome;
use pinfold::strings::warnings;
use pinfold::{Backend, Pid, Place, Placement, Report};

use crate::arguments::{required, store};
use crate::error::{Result, pinfold_error, pinfold_status, status};
use crate::machine::pinfold_backend;
use crate::plan::{pinfold_plan, task};

/// Gives the calling thread a task's CPUs and memory policy, and reads both back. The threads and
/// programs that it starts later inherit them, so call it between `fork` and `exec`. It creates no
/// cgroup, so a job's `max_millicpus` is for the caller to enforce.
///
/// If the kernel grants less than the plan says, the call undoes everything and fails. If `dropped`
/// is not NULL, or the job has `best_effort`, the call instead keeps what was granted and succeeds.
/// `*dropped` then gets an error that says what is missing, which the caller frees, or NULL if
/// nothing is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_place_thread(
    backend: Option<&pinfold_backend>,
    plan: Option<&pinfold_plan>,
    rank: usize,
    dropped: *mut *mut pinfold_error,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    // SAFETY: the crate's contract.
    unsafe {
        place(backend, plan, rank, dropped, error, |backend, placement| {
            Ok(backend.place_thread(placement)?.report().clone())
        })
    }
}

/// Gives a task's CPUs to every thread of the running process `pid`; 0 means this process.
/// `dropped` is as for `pinfold_place_thread`.
///
/// Linux cannot set the memory policy of a running process, so a policy that would change anything
/// is not granted. With `dropped`, the process's pages are moved to the task's nodes instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_place_process(
    backend: Option<&pinfold_backend>,
    plan: Option<&pinfold_plan>,
    rank: usize,
    pid: c_int,
    dropped: *mut *mut pinfold_error,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    // SAFETY: the crate's contract.
    unsafe {
        place(backend, plan, rank, dropped, error, |backend, placement| {
            let process = match u32::try_from(pid) {
                Ok(0) => backend.current_process(),
                Ok(pid) => Pid(pid),
                Err(_) => return Err(pinfold_error::invalid(format!("{pid} is no process id"))),
            };
            Ok(backend.place_process(process, placement)?)
        })
    }
}

unsafe fn place(
    backend: Option<&pinfold_backend>,
    plan: Option<&pinfold_plan>,
    rank: usize,
    dropped: *mut *mut pinfold_error,
    error: *mut *mut pinfold_error,
    apply: impl FnOnce(&dyn Backend, Placement) -> Result<Report>,
) -> pinfold_status {
    // SAFETY: both out-parameters are null or writable.
    unsafe {
        store(dropped, null_mut);
        status(error, || {
            let pinfold_backend(backend) = required(backend, "backend")?;
            let best_effort = !dropped.is_null() || required(plan, "plan")?.plan.job.best_effort;
            let placement = Placement::from(task(plan, rank)?).best_effort(best_effort);
            if let Some(missing) = missing_parts(&apply(&**backend, placement)?) {
                store(dropped, || Box::into_raw(Box::new(missing)));
            }
            Ok(())
        })
    }
}

/// The parts that were dropped or could not be verified, as one error.
fn missing_parts(report: &Report) -> Option<pinfold_error> {
    let kind = report.warnings().find_map(|(_, outcome)| match outcome {
        Outcome::Dropped(shortfall) => Some(shortfall.kind()),
        Outcome::Unverified(error) => Some(error.kind()),
        _ => None,
    })?;
    Some(pinfold_error::new(kind, warnings(report).join("\n")))
}
