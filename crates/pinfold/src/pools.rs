//! Shortcuts for pools and buffers on the process's backend.

use std::env;
use std::sync::{Arc, OnceLock};

use pinfold_arena::{Buffer, Pool, PoolError};
#[cfg(target_os = "linux")]
use pinfold_arena::{SharedBank, SharedReplica};
use pinfold_backend::{Backend, BackendError};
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
    let invalid = |problem| BackendError::Environment {
        variable: LAYOUT,
        problem,
    };
    let text = env::var(LAYOUT)
        .ok()
        .filter(|text| !text.is_empty())
        .ok_or_else(|| {
            invalid("it is not set; start this program with `pinfold run --arenas SIZE`".into())
        })?;
    serde_json::from_str(&text).map_err(|error| invalid(error.to_string()))
}

/// The pool of [`task_layout`]. Each call makes a pool of its own, so call it once and clone that.
///
/// # Errors
/// As [`task_layout`] and [`Pool::with_layout`]. Also if the job has no arenas, or [`task_replica`]
/// has used them.
pub fn task_pool() -> Result<Pool, PoolError> {
    use_arenas_for(Purpose::Pool, || pool_of(backend()?, &task_layout()?))
}

fn pool_of(backend: Arc<dyn Backend>, layout: &Layout) -> Result<Pool, PoolError> {
    if layout.arenas.is_empty() {
        return Err(PoolError::Invalid(
            "a pool needs arenas, and this task has none (banks are not arenas): add `--arenas SIZE` to `pinfold run`",
        ));
    }
    Pool::with_layout(backend, layout)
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

/// The read-only bytes that the tasks on this NUMA node share under
/// `pinfold run --arena-per replica`. One of the tasks is asked to `fill` them: see
/// [`SharedReplica::inherited`].
///
/// # Errors
/// As [`SharedReplica::inherited`], and if [`task_pool`] has used the arenas.
#[cfg(target_os = "linux")]
pub fn task_replica<E: From<PoolError>>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<SharedReplica, E> {
    use_arenas_for(Purpose::Replica, || {
        SharedReplica::inherited(backend().map_err(PoolError::from)?, len, fill)
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Pool,
    #[cfg(target_os = "linux")]
    Replica,
}

/// A pool and a replica together would take twice the task's budget, so whichever comes second is
/// refused before it takes a page. A call that fails does not use up the arenas.
fn use_arenas_for<T, E: From<PoolError>>(
    purpose: Purpose,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    static USED_FOR: OnceLock<Purpose> = OnceLock::new();

    if USED_FOR.get().is_none_or(|&used_for| used_for == purpose) {
        let made = make()?;
        if *USED_FOR.get_or_init(|| purpose) == purpose {
            return Ok(made);
        }
    }
    let problem = "a task's arenas hold either its pool or a shared replica: give the pool a budget of its own with `pinfold::pool`";
    Err(PoolError::Invalid(problem).into())
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::{ByteSize, JobSpec, Sim, Topology};

    #[test]
    fn a_task_with_only_banks_is_told_the_flag_that_gives_it_a_pool() {
        let machine: Topology = "numa:1(memory=1GiB) core:2 pu:1".parse().unwrap();
        let pool = |job: &JobSpec| {
            let plan = crate::plan(&machine, job).unwrap();
            let part = plan.layout(0).unwrap().part_of(&plan.tasks[0]);
            pool_of(Arc::new(Sim::new(machine.clone())), &part)
        };
        let job = JobSpec::parse(r#"{"tasks": 2, "banks": {}}"#).unwrap();
        let message = pool(&job).unwrap_err().to_string();
        assert!(message.contains("`--arenas SIZE`"), "{message}");
        pool(&job.arenas(ByteSize::mib(16))).unwrap();
    }
}
