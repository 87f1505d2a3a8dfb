//! Admitting and releasing jobs.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard};
use std::{mem, path, process};

use pinfold::ledger::LedgerError;
use pinfold::ledger_file::{JOB_VARIABLE, Lease, LedgerFile, Request};
use pinfold::{ErrorKind, Ledger};

use crate::arguments::{os_str, required, utf8};
use crate::error::{Result, free, new_handle, pinfold_error, pinfold_status, status};
use crate::machine::{Origin, pinfold_topology};
use crate::plan::pinfold_plan;

/// The record of which job holds which CPUs, memory and devices of one machine.
pub struct pinfold_ledger(Mutex<Store>);

enum Store {
    Memory(Box<Ledger>),
    Files(Files),
}

struct Files {
    file: LedgerFile,
    /// By the job's name, with the id of the process that admitted it.
    leases: BTreeMap<String, (Lease, u32)>,
}

impl Files {
    fn admit(
        &mut self,
        topology: &pinfold_topology,
        name: &str,
        job: &str,
    ) -> Result<pinfold_plan> {
        if self.file.is_machine_wide() && topology.origin != Origin::ThisSystem {
            return Err(pinfold_error::invalid(
                "the machine's ledger takes only a topology that was read from the native backend",
            ));
        }
        let mut request = Request::of_this_process();
        request.name = Some(name.to_owned());
        // This library never moves a job, so a fractional job must keep its CPUs from later grants.
        request.pinned = true;
        let lease = (self.file).admit(&topology.machine, &topology.job(job)?, &request)?;
        let mut plan = pinfold_plan::new(topology, lease.grant().plan.clone());
        plan.ledger_variables = vec![
            (JOB_VARIABLE, name.into()),
            ("PINFOLD_LEDGER", self.file.path().into()),
        ];
        self.leases.insert(name.to_owned(), (lease, process::id()));
        Ok(plan)
    }
}

impl Drop for Files {
    /// A child of `fork` that frees its copy of the ledger must not end its parent's grants.
    fn drop(&mut self) {
        let leases = mem::take(&mut self.leases).into_values();
        let inherited = leases.filter(|(_, owner)| *owner != process::id());
        inherited.for_each(mem::forget);
    }
}

fn lock(ledger: Option<&pinfold_ledger>) -> Result<MutexGuard<'_, Store>> {
    required(ledger, "ledger")?.0.lock().map_err(|_| {
        let message = "an earlier bug in pinfold may have left the ledger half changed";
        pinfold_error::new(ErrorKind::System, message)
    })
}

/// An empty ledger in memory, for a scheduler that is the only one on its machine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ledger_new(
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_ledger>> {
    let ledger = || Ok(pinfold_ledger(Mutex::new(Store::Memory(Box::default()))));
    // SAFETY: the crate's contract.
    unsafe { new_handle(error, ledger) }
}

/// A ledger in files, which other processes and `pinfold run` share: the one at `path`, or for NULL
/// the machine's.
///
/// Its grants last until they are released, the handle is freed, or the process has ended. In a
/// child of `fork`, freeing the handle or releasing through it does not end the parent's grants.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ledger_open(
    path: *const c_char,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_ledger>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            // Make the path absolute, since the caller or its tasks may change directory.
            let path = os_str(path).map(path::absolute).transpose();
            let path = path.map_err(|error| {
                pinfold_error::new(error.kind().into(), format!("the ledger's path: {error}"))
            })?;
            let file = path.map_or_else(LedgerFile::machine, LedgerFile::at);
            // A ledger that cannot be read fails here, and not at the first job.
            file.list()?;
            let leases = BTreeMap::new();
            Ok(pinfold_ledger(Mutex::new(Store::Files(Files {
                file,
                leases,
            }))))
        })
    }
}

/// Plans a job on what no other job holds, and enters it in the ledger under `name`. `job` and the
/// environment are read as by `pinfold_plan_new`. A job without a size takes all that is free.
///
/// It does not wait for room. Without room the error is `PINFOLD_DOES_NOT_FIT`. With a ledger in
/// files it is `PINFOLD_IN_USE` if the job would fit once others have ended, and the call can take
/// up to 5 s while shared jobs of `pinfold run` move off the granted CPUs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ledger_admit(
    ledger: Option<&pinfold_ledger>,
    topology: Option<&pinfold_topology>,
    name: *const c_char,
    job: *const c_char,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_plan>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            let topology = required(topology, "topology")?;
            let (name, job) = (utf8(name, "name")?, utf8(job, "job")?);
            match &mut *lock(ledger)? {
                Store::Memory(ledger) => {
                    let job = topology.job(job)?;
                    if job.millicpus.is_some() {
                        let why = "a job with `millicpus` must move when others come, and a ledger in memory moves none";
                        return Err(pinfold_error::new(ErrorKind::Unsupported, why));
                    }
                    let grant = ledger.admit(&topology.machine, name, &job)?;
                    Ok(pinfold_plan::new(topology, grant.plan.clone()))
                }
                Store::Files(files) => files.admit(topology, name, job),
            }
        })
    }
}

/// Releases the job that was admitted through this handle under `name`. Its processes keep running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_ledger_release(
    ledger: Option<&pinfold_ledger>,
    name: *const c_char,
    error: *mut *mut pinfold_error,
) -> pinfold_status {
    // SAFETY: the crate's contract.
    unsafe {
        status(error, || {
            let name = utf8(name, "name")?;
            let released =
                match &mut *lock(ledger)? {
                    Store::Memory(ledger) => ledger.release(name).map(drop),
                    Store::Files(files) => files.leases.remove(name).map(|(lease, owner)| {
                        match owner == process::id() {
                            true => lease.release(),
                            false => mem::forget(lease),
                        }
                    }),
                };
            released.ok_or_else(|| LedgerError::NoSuchJob(name.to_owned()).into())
        })
    }
}

/// Frees a ledger, and releases the jobs that this process admitted through it.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_ledger_free(ledger: Option<Box<pinfold_ledger>>) {
    free(ledger);
}
