//! A shortcut to a thread's cache in the arena that its last allocation tried first.
//!
//! Finding a cache through its pool, its arena and the thread's index takes five loads, each of
//! which waits for the one before. Most threads use one arena, and find its cache here with one.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Pool;
use crate::cache::Cache;

/// Tells a pool from all others, even from an earlier one that had the same addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PoolId(u64);

impl PoolId {
    const NONE: Self = Self(0);

    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

#[derive(Clone, Copy)]
struct Recent {
    pool: PoolId,
    arena: usize,
    start: usize,
    len: usize,
    cache: *const Cache,
}

impl Recent {
    const NONE: Self = Self {
        pool: PoolId::NONE,
        arena: 0,
        start: 0,
        len: 0,
        cache: ptr::null(),
    };
}

thread_local! {
    static RECENT: Cell<Recent> = const { Cell::new(Recent::NONE) };
}

/// Remembers the caller's cache in the arena that has this index and these addresses.
///
/// # Safety
/// The cache must be the calling thread's own, and live as long as the pool.
#[inline]
pub(crate) unsafe fn set(pool: PoolId, arena: usize, addresses: &Range<usize>, cache: &Cache) {
    RECENT.set(Recent {
        pool,
        arena,
        start: addresses.start,
        len: addresses.len(),
        cache,
    });
}

/// Must be called before the thread's caches pass to another thread.
pub(crate) fn forget() {
    RECENT.set(Recent::NONE);
}

/// The caller's cache in the arena with this index, if that is the remembered one.
#[inline]
pub(crate) fn of_arena(pool: &Pool, arena: usize) -> Option<&Cache> {
    cache_if(pool, |recent| recent.arena == arena)
}

/// The caller's cache in the arena that holds `block`, if that is the remembered one.
#[inline]
pub(crate) fn of_block(pool: &Pool, block: usize) -> Option<&Cache> {
    cache_if(pool, |recent| block.wrapping_sub(recent.start) < recent.len)
}

#[inline]
fn cache_if(pool: &Pool, is_wanted: impl FnOnce(Recent) -> bool) -> Option<&Cache> {
    let recent = RECENT.get();
    // SAFETY: it is a cache of this pool, which lives while it is borrowed.
    (recent.pool == pool.id && is_wanted(recent)).then(|| unsafe { &*recent.cache })
}
