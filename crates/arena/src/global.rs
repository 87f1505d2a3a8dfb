//! A pool as the program's allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::thread;

use allocator_api2::alloc::Allocator;
use pinfold_backend::kernel::PageSize;

use crate::{Pool, PoolError};

/// A global allocator that serves from the system until it is given a [`Pool`], and from that pool
/// afterwards. It frees either kind of block.
///
/// ```standalone_crate
/// # use std::sync::Arc;
/// use pinfold::{ByteSize, GlobalPool, Pool};
///
/// #[global_allocator]
/// static ALLOCATOR: GlobalPool = GlobalPool::new();
///
/// # let backend = Arc::new(pinfold::Sim::new("core:4 pu:1".parse()?));
/// let pool = Pool::new(backend, ByteSize::mib(64))?;
/// ALLOCATOR.set(pool.clone())?;
/// let greeting = String::from("hello");
/// assert_eq!(pool.arena_of(greeting.as_ptr()), Some(0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The pool's budget is then the cap of the whole heap. A request past it fails as one that the
/// system refuses does: `try_reserve` gives an error, and `push` aborts. Only a thread that is
/// panicking goes on to the system, so that it can print its backtrace.
///
/// If a program forks while it has other threads, the child must not allocate or free before it execs.
#[derive(Debug, Default)]
pub struct GlobalPool(OnceLock<Pool>);

impl GlobalPool {
    /// An allocator that has no pool yet.
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Serves every later request from `pool`. Keep a clone for its [`usage`](Pool::usage) and to
    /// [`trim`](Pool::trim) it.
    ///
    /// A simulator allocates, and so cannot be asked where a thread is. On one, all threads are
    /// served as its first CPU.
    ///
    /// # Errors
    /// If it has a pool already, or this one is made of reserved huge pages.
    pub fn set(&'static self, mut pool: Pool) -> Result<(), PoolError> {
        let mapping = &pool.inner.mapping;
        // A child that is forked to run a command reads the heap. While it shares a huge page, a
        // write to that page needs another, and the writer dies if there is none.
        if let PageSize::Huge(_) = mapping.pages {
            return Err(PoolError::Invalid(
                "a global allocator cannot use reserved huge pages, which a fork may run out of: use transparent ones",
            ));
        }
        let taken = || PoolError::Invalid("the global allocator has a pool already");
        if self.0.get().is_some() {
            return Err(taken());
        }
        mapping.let_children_inherit(true)?;
        pool.bypass_backend();
        self.0.set(pool).map_err(|_| taken())
    }

    /// The pool, if this block is one of its own.
    #[inline]
    fn pool_of(&self, block: *mut u8) -> Option<(&Pool, NonNull<u8>)> {
        let pool = self.0.get()?;
        pool.inner.arena_near(block.addr())?;
        // SAFETY: it lies in the pool's mapping.
        Some((pool, unsafe { NonNull::new_unchecked(block) }))
    }

    /// Copies a block into a new one and frees it, which can move it into or out of the pool.
    ///
    /// # Safety
    /// As [`GlobalAlloc::realloc`].
    #[cold]
    unsafe fn relocate(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: both blocks are live and at least this long, and the caller gives up the old one.
        unsafe {
            let moved = self.alloc(new);
            if !moved.is_null() {
                block.copy_to_nonoverlapping(moved, old.size().min(new.size()));
                self.dealloc(block, old);
            }
            moved
        }
    }
}

/// The pool's block. If it has none, a panicking thread gets one `from_system`: printing a backtrace
/// takes tens of MiB under a lock, and a failed allocation would wait for that same lock for ever.
#[inline]
fn or_in_a_panic<E>(
    block: Result<NonNull<[u8]>, E>,
    from_system: impl FnOnce() -> *mut u8,
) -> *mut u8 {
    match block {
        Ok(block) => block.as_ptr().cast(),
        Err(_) if thread::panicking() => from_system(),
        Err(_) => ptr::null_mut(),
    }
}

// SAFETY: a block goes back to the allocator whose addresses it lies in, and the pool is never replaced. The
// pool does not allocate through the global allocator while it serves or holds a lock.
unsafe impl GlobalAlloc for GlobalPool {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        let from_system = move || unsafe { System.alloc(layout) };
        match self.0.get() {
            Some(pool) => or_in_a_panic(pool.allocate(layout), from_system),
            None => from_system(),
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        let from_system = move || unsafe { System.alloc_zeroed(layout) };
        match self.0.get() {
            Some(pool) => or_in_a_panic(pool.allocate_zeroed(layout), from_system),
            None => from_system(),
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe {
            if let Some(pool) = self.0.get()
                && pool.free_quickly(block.addr(), layout).is_some()
            {
                return;
            }
            match self.pool_of(block) {
                Some((pool, _)) => pool.free_slowly(block.addr(), layout),
                None => System.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the block is live in the layout `old`, and that `size`
        // makes a layout.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            match self.pool_of(block) {
                Some((pool, own)) => or_in_a_panic(pool.reallocate(own, old, new), || {
                    self.relocate(block, old, new)
                }),
                None if self.0.get().is_some() => self.relocate(block, old, new),
                None => System.realloc(block, old, size),
            }
        }
    }
}
