//! A memory allocator over a plan's arenas: each thread allocates on its own NUMA node, within a
//! fixed budget.
//!
//! ```
//! use std::sync::Arc;
//!
//! use pinfold::allocator_api2::vec::Vec;
//! use pinfold::{ByteSize, NodeId, Pool, Sim};
//!
//! let backend = Arc::new(Sim::new("pack:2 numa:1 core:4 pu:1".parse()?));
//! let pool = Pool::new(backend, ByteSize::mib(64))?;
//!
//! let mut squares = Vec::new_in(&pool);
//! squares.extend((0..1000_u64).map(|n| n * n));
//!
//! let remote = pool.on(NodeId(1))?.buffer(4096)?;
//! assert_eq!(pool.node_of(remote.as_ptr()), Some(NodeId(1)));
//! assert!(pool.buffer(100 << 20).is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Layers
//!
//! A request goes down until a layer has room:
//!
//! 1. the caller's **cache**, a stack of freed blocks for each size class;
//! 2. the arena's **depot**, through which threads that free hand batches to threads that allocate;
//! 3. the **shard** of the caller's CPU, which has slabs for blocks of up to 1 KiB, chunks for those
//!    of up to 64 KiB, and borrowed pages for larger ones;
//! 4. the arena's **pages**;
//! 5. the same again, once the layers above have given back all that they hold;
//! 6. the next arena by distance.
//!
//! The caches belong to the pool and not to their threads, so nothing is lost when a thread ends.
//! The layers pass addresses as plain numbers and keep their metadata outside the arenas; only
//! chunks have headers. No pointer comes from a backend, so a faulty one cannot corrupt memory.

mod allocator;
mod arena;
mod backing;
mod bank;
mod buffer;
mod cache;
mod chunks;
mod class;
mod error;
mod gate;
mod global;
mod heap;
mod inner;
mod mapping;
mod max_tree;
mod pages;
mod pool;
mod recent;
mod refusals;
mod replicated;
mod route;
#[cfg(target_os = "linux")]
mod shared;
mod slabs;
mod sync;
mod thread_index;
mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allocator_api2;
pub use bank::{Bank, BankBuffer, BankCounts};
pub use buffer::Buffer;
pub use error::PoolError;
pub use global::GlobalPool;
pub use pool::Pool;
pub use replicated::Replicated;
#[cfg(target_os = "linux")]
pub use shared::{BufferHandle, SharedBank, SharedBuffer, SharedMemory, SharedReplica};
pub use usage::ArenaUsage;

/// The unit in which an arena's memory is counted, whatever the size of the system's pages.
const PAGE: usize = 4096;

/// A list that may grow while a lock is held. It uses the system's allocator, because the global
/// one may be this pool.
type SystemVec<T> = allocator_api2::vec::Vec<T, std::alloc::System>;

/// Ignores poisoning. Only a backend can panic, and none is called while metadata is half written.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);
