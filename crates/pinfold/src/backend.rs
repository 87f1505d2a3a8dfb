//! Choosing the process's backend, and shortcuts that use it.

use std::env;
use std::sync::{Arc, LazyLock};

use pinfold_backend::{Backend, BackendError, Place, Placed, Placement};
use pinfold_topo_model::NodeId;

use crate::words::none_of;

const BACKEND: &str = "PINFOLD_BACKEND";

/// The kernel that tasks are placed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// Parsed and printed by name.
#[derive(strum::Display, strum::EnumString, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = none_of::<BackendChoice>)]
#[non_exhaustive]
#[cfg_attr(not(feature = "settings"), allow(unreachable_pub))]
pub enum BackendChoice {
    /// This system's, written `auto` or `linux`.
    #[strum(to_string = "auto", serialize = "linux")]
    Native,
    /// The simulator, written `sim`.
    Sim,
}

static CHOSEN: LazyLock<Result<Arc<dyn Backend>, BackendError>> = LazyLock::new(choose);

/// The process's backend: this system's, or with `PINFOLD_BACKEND=sim` a simulator of the machine
/// that `PINFOLD_TOPOLOGY` names (of this one, if it names none).
///
/// The choice is made once, so all callers share one simulator.
///
/// # Errors
/// If the variables name no backend or no machine. It never falls back to the real system.
pub fn backend() -> Result<Arc<dyn Backend>, BackendError> {
    CHOSEN.clone()
}

/// This system's backend, whatever the environment says: Linux, or else one that reports
/// everything as unsupported.
pub fn native_backend() -> Arc<dyn Backend> {
    #[cfg(target_os = "linux")]
    let native = pinfold_os_linux::Linux::new();
    #[cfg(not(target_os = "linux"))]
    let native = {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        pinfold_backend::Unsupported::new(cpus.try_into().unwrap_or(u16::MAX))
    };
    Arc::new(native)
}

/// Places the calling thread with [`backend`]: see [`Place::place_thread`].
///
/// # Errors
/// If there is no backend, or a part is not granted.
pub fn place_thread(placement: impl Into<Placement>) -> Result<Placed<'static>, BackendError> {
    chosen()?.place_thread(placement)
}

/// Binds the calling thread to a node's CPUs and memory with [`backend`], until [`Placed::undo`].
///
/// # Errors
/// If there is no backend or no such node, or its CPUs or memory are not granted.
pub fn bind_to_node(node: NodeId) -> Result<Placed<'static>, BackendError> {
    chosen()?.bind_to_node(node)
}

fn chosen() -> Result<&'static dyn Backend, BackendError> {
    CHOSEN.as_deref().map_err(Clone::clone)
}

fn choose() -> Result<Arc<dyn Backend>, BackendError> {
    let native = native_backend();
    let Some(name) = env::var_os(BACKEND).filter(|name| !name.is_empty()) else {
        return Ok(native);
    };
    let choice =
        name.to_string_lossy()
            .trim()
            .parse()
            .map_err(|problem| BackendError::Environment {
                variable: BACKEND,
                problem,
            })?;
    match choice {
        BackendChoice::Native => Ok(native),
        BackendChoice::Sim => simulator(&*native),
    }
}

#[cfg(feature = "sim")]
fn simulator(native: &dyn Backend) -> Result<Arc<dyn Backend>, BackendError> {
    const TOPOLOGY: &str = "PINFOLD_TOPOLOGY";
    let devices = pinfold_topo_model::Devices::Read;
    let machine = match env::var_os(TOPOLOGY).filter(|source| !source.is_empty()) {
        Some(source) => {
            crate::load(&source, devices).map_err(|error| BackendError::Environment {
                variable: TOPOLOGY,
                problem: error.to_string(),
            })?
        }
        None => native.topology(devices)?,
    };
    Ok(Arc::new(pinfold_os_sim::Sim::new(machine)))
}

#[cfg(not(feature = "sim"))]
fn simulator(_: &dyn Backend) -> Result<Arc<dyn Backend>, BackendError> {
    Err(BackendError::Environment {
        variable: BACKEND,
        problem: "this program was built without pinfold's feature `sim`".to_owned(),
    })
}
