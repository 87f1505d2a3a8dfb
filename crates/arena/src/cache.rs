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
use crate::{Books, lock};

/// For this many calls after an arena has run full, nothing is cached. Cached blocks cannot merge,
/// which would cost an arena that stays full a twentieth of its room.
const UNCACHED_CALLS: usize = 4096;

/// The addresses of free blocks of one class. Its capacity is its limit.
pub(crate) type Stack = Books<usize>;

#[repr(C, align(128))]
struct Cache {
    gate: Gate,
    stacks: UnsafeCell<[Stack; Class::COUNT]>,
}

// SAFETY: the gate lets only one thread at the stacks.
unsafe impl Sync for Cache {}

/// The caches of one arena, by thread index. They belong to the arena, so a thread that ends leaves
/// its blocks to the next, and any thread can take back those of one that sleeps.
pub(crate) struct Caches {
    by_thread: [OnceLock<Box<Cache, System>>; MOST_THREADS],
    /// The lock of the gates. It counts up to the last cache that has been opened since they were
    /// emptied, so an arena that stays full costs those that spill from it no walk through them.
    stocked: Mutex<usize>,
    /// How many caches have been made: the most threads that have used the arena at once.
    count: AtomicUsize,
    /// What is left of [`UNCACHED_CALLS`].
    uncached: AtomicUsize,
    asymmetric: bool,
}

/// A thread's use of its own cache. It must not ask for another, or [`close`](Caches::close) any.
pub(crate) struct Entered<'a>(&'a Cache);

/// Keeps all threads from opening their caches.
pub(crate) struct Closed<'a> {
    caches: &'a Caches,
    stocked: MutexGuard<'a, usize>,
}

impl Caches {
    pub(crate) fn new() -> Self {
        Self {
            by_thread: [const { OnceLock::new() }; MOST_THREADS],
            stocked: Mutex::new(0),
            count: AtomicUsize::new(0),
            uncached: AtomicUsize::new(0),
            asymmetric: *ASYMMETRIC,
        }
    }

    /// The caller's cache, if it is open and needs no fence.
    #[inline]
    pub(crate) fn enter_quickly(&self) -> Option<Entered<'_>> {
        self.enter(Gate::enter_quickly)
    }

    /// The caller's cache, if it may hold blocks now.
    #[inline]
    pub(crate) fn open(&self) -> Option<Entered<'_>> {
        self.enter(Gate::enter).or_else(|| self.reopen())
    }

    #[inline]
    fn enter(&self, pass: impl FnOnce(&Gate) -> bool) -> Option<Entered<'_>> {
        let cache = self.by_thread.get(thread_index::current())?.get()?;
        pass(&cache.gate).then(|| Entered(cache))
    }

    #[cold]
    fn reopen(&self) -> Option<Entered<'_>> {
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
        let mut stocked = self.stocked.try_lock().ok()?;
        let new = || {
            self.count.fetch_add(1, Relaxed);
            let cache = Cache {
                gate: Gate::default(),
                stacks: UnsafeCell::new([const { Stack::new_in(System) }; Class::COUNT]),
            };
            Box::new_in(cache, System)
        };
        cache.get_or_init(new).gate.open(self.asymmetric);
        *stocked = (*stocked).max(index + 1);
        self.enter(Gate::enter)
    }

    pub(crate) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Keeps closed caches closed for a while.
    pub(crate) fn pause(&self) {
        self.uncached.store(UNCACHED_CALLS, Relaxed);
    }

    pub(crate) fn close(&self) -> Closed<'_> {
        Closed {
            caches: self,
            stocked: lock(&self.stocked),
        }
    }
}

impl Entered<'_> {
    #[inline]
    pub(crate) fn stack(&mut self, class: Class) -> Option<&mut Stack> {
        // SAFETY: this thread alone has its index, and is inside the gate.
        unsafe { &mut *self.0.stacks.get() }.get_mut(class.0)
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.gate.leave();
    }
}

impl Closed<'_> {
    /// Shows `visit` each stack that holds blocks, and says whether there could be any.
    pub(crate) fn visit(&mut self, mut visit: impl FnMut(Class, &mut Stack)) -> bool {
        let caches = self.caches.by_thread[..*self.stocked]
            .iter()
            .filter_map(OnceLock::get);
        if *self.stocked == 0 || !Gate::close_all(caches.clone().map(|cache| &cache.gate)) {
            return false;
        }
        for cache in caches {
            // SAFETY: the owner is out, and cannot open the gate while `stocked` is held.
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
            *self.stocked = 0;
        }
        emptied
    }
}
