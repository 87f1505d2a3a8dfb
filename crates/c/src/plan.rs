//! Planning a job, and reading a plan as a whole.

use std::ffi::{OsString, c_char};
use std::ptr::NonNull;
use std::sync::Arc;

use pinfold::{ErrorKind, Plan, Task, Topology};

use crate::arguments::{required, utf8, write_text};
use crate::error::{Result, free, new_handle, pinfold_error, pinfold_status, status};
use crate::machine::pinfold_topology;

/// What each task of a job gets. Tasks are numbered by rank, from 0.
pub struct pinfold_plan {
    pub(crate) machine: Arc<Topology>,
    pub(crate) plan: Plan,
    /// `PINFOLD_JOB` and `PINFOLD_LEDGER`, if a ledger in files granted the plan.
    pub(crate) ledger_variables: Vec<(&'static str, OsString)>,
}

impl pinfold_plan {
    pub(crate) fn new(topology: &pinfold_topology, plan: Plan) -> Self {
        Self {
            machine: Arc::clone(&topology.machine),
            plan,
            ledger_variables: Vec::new(),
        }
    }
}

pub(crate) fn task(plan: Option<&pinfold_plan>, rank: usize) -> Result<&Task> {
    let tasks = &required(plan, "plan")?.plan.tasks;
    tasks.get(rank).ok_or_else(|| {
        let last = tasks.len().saturating_sub(1);
        pinfold_error::invalid(format!("the plan has no rank {rank}: its last is {last}"))
    })
}

/// Plans a job that has the machine to itself. `job` is the text of a job file, TOML or JSON in
/// UTF-8. If it does not fit, the error's message says what would.
///
/// On a topology from `pinfold_topology_read` it reads the environment, and gives out only the GPUs
/// that `CUDA_VISIBLE_DEVICES` and its like leave visible.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_plan_new(
    topology: Option<&pinfold_topology>,
    job: *const c_char,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_plan>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            let topology = required(topology, "topology")?;
            let job = topology.job(utf8(job, "job")?)?;
            let plan = pinfold::plan(&*topology.machine, &job)?;
            Ok(pinfold_plan::new(topology, plan))
        })
    }
}

/// Stores the number of tasks in `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_plan_task_count(
    plan: Option<&pinfold_plan>,
    count: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    // SAFETY: the crate's contract.
    unsafe {
        status(error, || {
            let count = required(NonNull::new(count), "count")?;
            count.write(required(plan, "plan")?.plan.tasks.len());
            Ok(())
        })
    }
}

/// The plan's notes, one on each line: where it departs from what the job asked for. Show them to
/// the user. Usually there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_plan_notes(
    plan: Option<&pinfold_plan>,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || {
        let notes = required(plan, "plan")?.plan.notes.iter();
        Ok(notes.map(|note| format!("{note}\n")).collect::<String>())
    };
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// The whole plan as JSON, with memory policies, roles and arenas. `pinfold check` reads it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_plan_json(
    plan: Option<&pinfold_plan>,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || {
        serde_json::to_string(&required(plan, "plan")?.plan)
            .map_err(|error| pinfold_error::new(ErrorKind::System, error.to_string()))
    };
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// Frees a plan. If a ledger granted it, the job stays in the ledger.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_plan_free(plan: Option<Box<pinfold_plan>>) {
    free(plan);
}
