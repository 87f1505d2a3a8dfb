//! One-line pools and buffers on the chosen backend.

use std::env;
use std::sync::OnceLock;

use pinfold_arena::{Buffer, Pool, PoolError};
#[cfg(target_os = "linux")]
use pinfold_arena::{SharedBank, SharedReplica};
use pinfold_backend::BackendError;
use pinfold_placement::{ArenaSpec, Layout};
use pinfold_topo_model::NodeId;

use crate::backend;
use crate::environment::LAYOUT;

/// A pool on the nodes that this process runs on, with [`backend`]: see [`Pool::new`].
///
/// ```
/// let pool = pinfold::pool(pinfold::ByteSize::mib(16))?;
/// let mut message = pool.buffer(5)?;
/// message.copy_from_slice(b"hello");
/// # Ok::<(), pinfold::PoolError>(())
/// ```
///
/// # Errors
/// If there is no backend, the budget does not fit, or the kernel will not bind the arenas.
pub fn pool(spec: impl Into<ArenaSpec>) -> Result<Pool, PoolError> {
    Pool::new(backend()?, spec)
}

/// `len` zero bytes on one node, with [`backend`]: see [`Buffer::on_node`].
///
/// # Errors
/// If there is no backend, or the node cannot hold them.
pub fn buffer_on(node: NodeId, len: usize) -> Result<Buffer, PoolError> {
    Buffer::on_node(backend()?, node, len)
}

/// The arenas and banks that `pinfold run` or `pinfold exec` planned for this process.
///
/// # Errors
/// If its job asked for neither, or something else started it.
pub fn task_layout() -> Result<Layout, BackendError> {
    let fault = |problem| BackendError::Environment {
        variable: LAYOUT,
        problem,
    };
    let text = env::var(LAYOUT)
        .ok()
        .filter(|text| !text.is_empty())
        .ok_or_else(|| {
            fault("it is not set; start this program with `pinfold run --arenas SIZE`".into())
        })?;
    serde_json::from_str(&text).map_err(|error| fault(error.to_string()))
}

/// The pool of [`task_layout`]. Each call makes a pool of its own, so call it once and clone that.
///
/// # Errors
/// As [`task_layout`] and [`Pool::with_layout`], and if the arenas hold a shared replica.
pub fn task_pool() -> Result<Pool, PoolError> {
    spend_arenas_on(Purpose::Pool, || {
        Pool::with_layout(backend()?, &task_layout()?)
    })
}

/// The banks that this task shares with its locality group under `pinfold run --banks`: see
/// [`SharedBank::inherited`].
///
/// # Errors
/// If its job asked for none, or something else started it.
#[cfg(target_os = "linux")]
pub fn task_bank() -> Result<SharedBank, PoolError> {
    SharedBank::inherited(backend()?)
}

/// The read-only bytes that the tasks on this node share under `pinfold run --arena-per replica`.
/// One of them is asked to `fill` them: see [`SharedReplica::inherited`].
///
/// # Errors
/// As that, and if the arenas are this process's [`task_pool`].
#[cfg(target_os = "linux")]
pub fn task_replica<E: From<PoolError>>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<SharedReplica, E> {
    spend_arenas_on(Purpose::Replica, || {
        SharedReplica::inherited(backend().map_err(PoolError::from)?, len, fill)
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Pool,
    #[cfg(target_os = "linux")]
    Replica,
}

/// Both together would take twice the budget, so the second is refused before it takes a page. One
/// that fails spends nothing.
fn spend_arenas_on<T, E: From<PoolError>>(
    purpose: Purpose,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    static SPENT_ON: OnceLock<Purpose> = OnceLock::new();

    if SPENT_ON.get().is_none_or(|&spent_on| spent_on == purpose) {
        let made = make()?;
        if *SPENT_ON.get_or_init(|| purpose) == purpose {
            return Ok(made);
        }
    }
    let fault = "a task's arenas hold either its pool or a shared replica: give the pool a budget of its own with `pinfold::pool`";
    Err(PoolError::Invalid(fault).into())
}
