//! Freed blocks that a thread keeps for its next request of their class.

#![allow(unsafe_code)]

use std::alloc::System;
use std::cell::UnsafeCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};

use allocator_api2::boxed::Box;

use crate::class::Class;
use crate::gate::Gate;
use crate::sync::ASYMMETRIC;
use crate::thread_index::{self, MOST_THREADS};
use crate::{SystemVec, lock};

/// For this many calls after an arena has run full, nothing is cached. Cached blocks cannot merge,
/// which would cost an arena that stays full a twentieth of its room.
const UNCACHED_CALLS: usize = 4096;

/// The addresses of free blocks of one class. Its capacity is its limit.
pub(crate) type Stack = SystemVec<usize>;

#[repr(C, align(128))]
pub(crate) struct Cache {
    gate: Gate,
    stacks: UnsafeCell<[Stack; Class::COUNT]>,
}

// SAFETY: the gate lets only one thread at the stacks.
unsafe impl Sync for Cache {}

/// The fast paths, for the thread that owns the cache. They give up if it is closed or needs a fence.
impl Cache {
    #[inline]
    pub(crate) fn pop(&self, class: Class) -> Option<usize> {
        let mut cache = self.enter(Gate::enter_quickly)?;
        let stack = cache.stack(class)?;
        let block = stack.pop()?;
        prefetch(stack.last().copied().unwrap_or(block));
        Some(block)
    }

    /// Keeps a block, if there is room.
    ///
    /// # Safety
    /// The cache's arena must have allocated the block in this class, and nothing may use it any
    /// more.
    #[inline]
    pub(crate) unsafe fn push(&self, class: Class, block: usize) -> Option<()> {
        let mut cache = self.enter(Gate::enter_quickly)?;
        cache.stack(class)?.push_within_capacity(block).ok()
    }

    #[inline]
    fn enter(&self, pass: impl FnOnce(&Gate) -> bool) -> Option<CacheGuard<'_>> {
        pass(&self.gate).then(|| CacheGuard(self))
    }
}

/// The caches of one arena, by thread index. They belong to the arena, so a thread that ends leaves
/// its blocks to the next thread, and a full arena can take back those of a sleeping thread.
pub(crate) struct Caches {
    by_thread: [OnceLock<Box<Cache, System>>; MOST_THREADS],
    /// The lock of the gates. Its value is one past the last cache that was opened since all were
    /// emptied. In an arena that stays full it is zero, so failing there walks through no cache.
    opened: Mutex<usize>,
    /// What is left of [`UNCACHED_CALLS`].
    uncached: AtomicUsize,
    asymmetric: bool,
}

/// A thread's use of its own cache. Meanwhile it must not enter another, or call [`Caches::close`].
pub(crate) struct CacheGuard<'a>(&'a Cache);

/// Keeps all threads from opening their caches.
pub(crate) struct Closed<'a> {
    caches: &'a Caches,
    opened: MutexGuard<'a, usize>,
}

impl Caches {
    pub(crate) fn new() -> Self {
        Self {
            by_thread: [const { OnceLock::new() }; MOST_THREADS],
            opened: Mutex::new(0),
            uncached: AtomicUsize::new(0),
            asymmetric: *ASYMMETRIC,
        }
    }

    /// The caller's cache, if it has one.
    #[inline]
    pub(crate) fn own(&self) -> Option<&Cache> {
        Some(self.by_thread.get(thread_index::current())?.get()?)
    }

    /// The caller's cache, if it may hold blocks now.
    #[inline]
    pub(crate) fn open(&self) -> Option<CacheGuard<'_>> {
        let entered = self.own().and_then(|cache| cache.enter(Gate::enter));
        entered.or_else(|| self.reopen())
    }

    #[cold]
    fn reopen(&self) -> Option<CacheGuard<'_>> {
        let count_down = |left: usize| left.checked_sub(1);
        if self
            .uncached
            .fetch_update(Relaxed, Relaxed, count_down)
            .is_ok()
        {
            return None;
        }
        let index = thread_index::claim();
        let cache = self.by_thread.get(index)?;
        let mut opened = self.opened.try_lock().ok()?;
        let new = || {
            let cache = Cache {
                gate: Gate::default(),
                stacks: UnsafeCell::new([const { Stack::new_in(System) }; Class::COUNT]),
            };
            Box::new_in(cache, System)
        };
        cache.get_or_init(new).gate.open(self.asymmetric);
        *opened = (*opened).max(index + 1);
        self.own()?.enter(Gate::enter)
    }

    /// Keeps closed caches closed for a while.
    pub(crate) fn pause(&self) {
        self.uncached.store(UNCACHED_CALLS, Relaxed);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.uncached.load(Relaxed) > 0
    }

    pub(crate) fn close(&self) -> Closed<'_> {
        Closed {
            caches: self,
            opened: lock(&self.opened),
        }
    }
}

impl CacheGuard<'_> {
    #[inline]
    pub(crate) fn stack(&mut self, class: Class) -> Option<&mut Stack> {
        // SAFETY: this thread alone has its index, and is inside the gate.
        unsafe { &mut *self.0.stacks.get() }.get_mut(class.0)
    }
}

impl Drop for CacheGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.gate.leave();
    }
}

impl Closed<'_> {
    /// Calls `visit` on each stack that holds blocks. Returns false if no cache was open.
    pub(crate) fn visit(&mut self, mut visit: impl FnMut(Class, &mut Stack)) -> bool {
        let caches = self.caches.by_thread[..*self.opened]
            .iter()
            .filter_map(OnceLock::get);
        if *self.opened == 0 || !Gate::close_all(caches.clone().map(|cache| &cache.gate)) {
            return false;
        }
        for cache in caches {
            // SAFETY: the owner is out, and cannot open the gate while `opened` is held.
            let stacks = unsafe { &mut *cache.stacks.get() }.iter_mut().enumerate();
            stacks
                .filter(|(_, stack)| !stack.is_empty())
                .for_each(|(class, stack)| visit(Class(class), stack));
        }
        true
    }

    /// As [`visit`](Self::visit), where `empty` empties each stack.
    pub(crate) fn empty(&mut self, empty: impl FnMut(Class, &mut Stack)) -> bool {
        let emptied = self.visit(empty);
        if emptied {
            *self.opened = 0;
        }
        emptied
    }
}

/// Free blocks hold no list pointers, so only this brings the next block into the CPU's cache.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch(block: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it takes any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(block));
    }
}
