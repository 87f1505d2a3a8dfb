//! Backends and topologies.

use std::ffi::c_char;
use std::sync::Arc;

use pinfold::{Backend, Devices, JobSpec, SeeGpus, Sim, Topology};

use crate::arguments::{os_str, required};
use crate::error::{Result, free, new_handle, pinfold_error};

/// A kernel to place things on: this system's, or a simulated one.
pub struct pinfold_backend(pub(crate) Arc<dyn Backend>);

/// A machine's CPUs, memory and devices at one moment.
#[derive(Clone)]
pub struct pinfold_topology {
    pub(crate) machine: Arc<Topology>,
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    ThisSystem,
    Simulator,
    Description,
}

impl pinfold_topology {
    /// Parses a job. This process's GPU variables apply only to a topology that a backend read.
    pub(crate) fn job(&self, text: &str) -> Result<JobSpec> {
        let mut job = JobSpec::parse(text)?;
        if self.origin != Origin::Description {
            job.see_gpus(&self.machine, |name| std::env::var(name).ok())?;
        }
        Ok(job)
    }
}

/// This system's backend.
///
/// The first call records the process's affinity, and every later topology uses that. So a process
/// that places itself can still plan for all the CPUs that it started with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_backend_native(
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_backend>> {
    // SAFETY: the crate's contract.
    unsafe { new_handle(error, || Ok(pinfold_backend(pinfold::native_backend()))) }
}

/// A simulated Linux kernel on `topology`. Nothing that it is asked to do reaches this system.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_backend_simulated(
    topology: Option<&pinfold_topology>,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_backend>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            let machine = Topology::clone(&required(topology, "topology")?.machine);
            Ok(pinfold_backend(Arc::new(Sim::new(machine))))
        })
    }
}

/// Frees a backend. What it placed stays placed.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_backend_free(backend: Option<Box<pinfold_backend>>) {
    free(backend);
}

/// Reads a backend's machine as it is now. It is quicker without `devices`, but only jobs that name
/// no GPU or NIC can then be planned on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_topology_read(
    backend: Option<&pinfold_backend>,
    devices: bool,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_topology>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            let pinfold_backend(backend) = required(backend, "backend")?;
            Ok(pinfold_topology {
                machine: Arc::new(backend.topology(Devices::read_if(devices))?),
                origin: if backend.is_simulated() {
                    Origin::Simulator
                } else {
                    Origin::ThisSystem
                },
            })
        })
    }
}

/// Loads a machine, with its devices, from any source that `pinfold -t` takes: the path of a
/// capture, of hwloc's XML or of pinfold's JSON, or a description such as `"pack:2 core:8 pu:2"`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_topology_load(
    source: *const c_char,
    error: *mut *mut pinfold_error,
) -> Option<Box<pinfold_topology>> {
    // SAFETY: the crate's contract.
    unsafe {
        new_handle(error, || {
            let machine = pinfold::load(required(os_str(source), "source")?, Devices::Read)?;
            Ok(pinfold_topology {
                machine: Arc::new(machine),
                origin: Origin::Description,
            })
        })
    }
}

/// Frees a topology.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_topology_free(topology: Option<Box<pinfold_topology>>) {
    free(topology);
}
