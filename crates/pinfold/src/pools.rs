//! One-line pools and buffers on the chosen backend.

use std::env;

use pinfold_arena::{Buffer, Pool, PoolError};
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
/// As [`task_layout`] and [`Pool::with_layout`].
pub fn task_pool() -> Result<Pool, PoolError> {
    Pool::with_layout(backend()?, &task_layout()?)
}
