//! What one task of a plan gets.

use std::ffi::{c_char, c_ulong};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use pinfold::plan::DeviceClass;
use pinfold::strings::device_ids;
use pinfold::{CpuSet, Task};

use crate::arguments::{required, write_mask, write_text};
use crate::error::{pinfold_error, pinfold_status};
use crate::plan::{pinfold_plan, task};

/// A task's CPUs as a cpulist, such as `"0-3,8"`. It is empty for an unbound task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_cpulist(
    plan: Option<&pinfold_plan>,
    rank: usize,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || Ok(cpus(task(plan, rank)?).to_string());
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// A task's CPUs as a mask for `sched_setaffinity`. `mask` may point to a `cpu_set_t`. All `size`
/// bytes are written. No bit is set for an unbound task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_cpumask(
    plan: Option<&pinfold_plan>,
    rank: usize,
    mask: *mut c_ulong,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let set = || Ok(cpus(task(plan, rank)?));
    // SAFETY: the crate's contract.
    unsafe { write_mask(mask, size, needed, error, set) }
}

/// The NUMA nodes that a task's memory should come from, as a list such as `"0-1"`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_nodelist(
    plan: Option<&pinfold_plan>,
    rank: usize,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || Ok(task(plan, rank)?.memory.nodes.to_string());
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// The same nodes as a mask for `mbind` and `set_mempolicy`. All `size` bytes are written. Pass
/// those calls `8 * size + 1` as `maxnode`, since they read one bit fewer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_nodemask(
    plan: Option<&pinfold_plan>,
    rank: usize,
    mask: *mut c_ulong,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let set = || Ok(task(plan, rank)?.memory.nodes.clone());
    // SAFETY: the crate's contract.
    unsafe { write_mask(mask, size, needed, error, set) }
}

/// A task's GPUs as PCI addresses with commas between them, such as `"0000:13:00.0,0000:53:00.0"`.
/// A partition of a GPU is `ADDRESS/N`. It is empty for a task without any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_gpus(
    plan: Option<&pinfold_plan>,
    rank: usize,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || Ok(device_ids(task(plan, rank)?, DeviceClass::Gpu).join(","));
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// A task's NICs, in the form of `pinfold_task_gpus`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_nics(
    plan: Option<&pinfold_plan>,
    rank: usize,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || Ok(device_ids(task(plan, rank)?, DeviceClass::Nic).join(","));
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

/// The changes to make to this process's environment for a task, as strings one after another. Each
/// ends in NUL, and an empty one ends the list. `NAME=VALUE` sets a variable, and `NAME` alone
/// removes one. It reads the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_task_variables(
    plan: Option<&pinfold_plan>,
    rank: usize,
    buffer: *mut c_char,
    size: usize,
    needed: *mut usize,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    let text = || Ok(variables(required(plan, "plan")?, task(plan, rank)?));
    // SAFETY: the crate's contract.
    unsafe { write_text(buffer, size, needed, error, text) }
}

fn cpus(task: &Task) -> CpuSet {
    task.cpus.clone().unwrap_or_default()
}

fn variables(plan: &pinfold_plan, task: &Task) -> Vec<u8> {
    // This command is never run. It only collects the variables to set and remove.
    let mut command = Command::new("");
    pinfold::set_environment(&mut command, &plan.machine, &plan.plan, task);
    command.envs(plan.ledger_variables.iter().cloned());
    let entries = command.get_envs().flat_map(|(name, value)| match value {
        Some(value) => [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat(),
        None => [name.as_bytes(), b"\0"].concat(),
    });
    entries.collect()
}
