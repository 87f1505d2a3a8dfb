//! One arena: moves blocks between its heap, its depot and the caches of its CPUs.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pinfold_topo_model::{NodeId, NodeSet};

use crate::cache::{self, Cache, Stack, Stacks};
use crate::class::{Class, Shape};
use crate::heap::Heap;
use crate::{Padded, lock};

/// The most that a CPU keeps of one class, and the fraction of its share of the arena.
const CLASS_BYTES: usize = 1 << 20;
const CLASS_FRACTION: usize = 256;
/// The depot keeps this many times what one CPU does.
const DEPOT_FACTOR: usize = 4;
/// For this many calls after an arena has run full, nothing is cached. Cached blocks cannot merge,
/// which would cost an arena that stays full a twentieth of its room.
const UNCACHED_CALLS: u64 = 4096;

/// Every block in a cache or the depot is one that the heap cut in the shape of its class, and that
/// nothing uses. Locks are taken in the order: `stocked`, cache, depot, heap.
pub(crate) struct MappedArena {
    pub(crate) heap: Heap,
    pub(crate) nodes: NodeSet,
    /// How many allocations went elsewhere from here.
    pub(crate) spills: Padded<AtomicU64>,
    caches: Vec<Arc<Cache>>,
    depot: Box<[Padded<Mutex<Stack>>]>,
    class_bytes: usize,
    /// Whether a cache has been opened since they were last emptied. An arena that stays full then
    /// costs those that spill from it no walk through every cache.
    /// Whoever empties them holds it, so that none fills up again before the memory is used.
    stocked: Mutex<bool>,
    /// What is left of [`UNCACHED_CALLS`].
    uncached: AtomicU64,
}

impl MappedArena {
    /// An arena that is the home of `caches`, and serves `cpus` CPUs.
    pub(crate) fn new(heap: Heap, nodes: NodeSet, cpus: usize, caches: Vec<Arc<Cache>>) -> Self {
        let share = heap.addresses().len() / cpus.max(1);
        Self {
            heap,
            nodes,
            spills: Padded::default(),
            caches,
            depot: (0..Class::COUNT).map(|_| Padded::default()).collect(),
            class_bytes: (share / CLASS_FRACTION).min(CLASS_BYTES),
            stocked: Mutex::new(false),
            uncached: AtomicU64::new(0),
        }
    }

    /// Its node, unless it is interleaved.
    pub(crate) fn node(&self) -> Option<NodeId> {
        self.nodes.first().filter(|_| self.nodes.len() == 1)
    }

    /// Allocates for a CPU whose cache could not. It fails only if there is no room although
    /// nothing is cached.
    pub(crate) fn allocate(
        &self,
        cache: &Cache,
        class: Option<Class>,
        shape: Shape,
    ) -> Option<usize> {
        let at_home = cache.addresses == *self.heap.addresses();
        let refill = class
            .filter(|_| at_home)
            .and_then(|class| self.refill(cache, class, shape));
        refill
            .or_else(|| self.heap.cut(shape, cache.shard, 0, &mut Vec::new()))
            .or_else(|| {
                (shape.size <= self.heap.addresses().len()).then_some(())?;
                self.uncached.store(UNCACHED_CALLS, Relaxed);
                self.reclaim(|| self.heap.cut_anywhere(shape, cache.shard))
            })
    }

    /// Frees a block that a cache did not take.
    ///
    /// # Safety
    /// This arena must have allocated it in this class and shape, and nothing may use it any more.
    pub(crate) unsafe fn free(
        &self,
        cache: &Cache,
        class: Option<Class>,
        shape: Shape,
        block: usize,
    ) {
        if let Some(class) = class.filter(|_| cache.addresses == *self.heap.addresses())
            && let Some(mut stacks) = cache.try_lock()
            && let Some(stack) = self.open(&mut stacks, class)
        {
            if stack.len() == stack.capacity() {
                self.unload(class, shape, stack);
            }
            stack.push(block);
        } else {
            // SAFETY: as the caller promises.
            unsafe { self.heap.free(shape, &[block]) };
        }
    }

    /// Returns all that is cached to the heap and unused chunks to the pages, then calls `then`.
    pub(crate) fn reclaim<T>(&self, then: impl FnOnce() -> T) -> T {
        let mut stocked = lock(&self.stocked);
        if std::mem::take(&mut *stocked) {
            let empty = |class: Class, stack: &mut Stack| {
                // SAFETY: the stack is a cache's or the depot's, and forgets its blocks here.
                unsafe { self.heap.free(class.shape(), stack) };
                stack.clear();
            };
            self.caches
                .iter()
                .for_each(|cache| cache.lock().close(empty));
            for (class, stack) in self.depot.iter().enumerate() {
                empty(Class(class), &mut lock(&stack.0));
            }
        }
        self.heap.gather_chunks();
        then()
    }

    /// The footprints of the blocks in use. It is exact when no thread allocates or frees.
    pub(crate) fn used(&self) -> usize {
        let in_caches = self.caches.iter().map(|cache| cache.lock().footprint());
        let stacks = self.depot.iter().enumerate();
        let in_depot =
            stacks.map(|(class, stack)| lock(&stack.0).len() * Class(class).shape().footprint());
        let cached = in_caches.chain(in_depot).sum();
        self.heap
            .lent()
            .saturating_sub(cached)
            .min(self.heap.addresses().len())
    }

    pub(crate) fn count_spill(&self) {
        self.spills.0.fetch_add(1, Relaxed);
    }

    /// The stack of a class in a cache, if it may hold blocks now.
    fn open<'s>(&self, stacks: &'s mut Stacks, class: Class) -> Option<&'s mut Stack> {
        let depth = cache::depth(class, self.class_bytes);
        if depth == 0 {
            return None;
        }
        if !stacks.is_open() {
            let count_down = |left: u64| left.checked_sub(1);
            if self
                .uncached
                .fetch_update(Relaxed, Relaxed, count_down)
                .is_ok()
            {
                return None;
            }
            // Waiting would be against the order of locks.
            *self.stocked.try_lock().ok()? = true;
        }
        Some(stacks.open(class, depth))
    }

    /// Takes a block, and half fills the cache with more.
    fn refill(&self, cache: &Cache, class: Class, shape: Shape) -> Option<usize> {
        let mut stacks = cache.try_lock()?;
        let stack = self.open(&mut stacks, class)?;
        let batch = stack.capacity().div_ceil(2);
        if stack.is_empty() {
            let mut depot = lock(&self.depot[class.0].0);
            let kept = depot.len().saturating_sub(batch);
            stack.extend(depot.drain(kept..));
        }
        stack
            .pop()
            .or_else(|| self.heap.cut(shape, cache.shard, batch - 1, stack))
    }

    /// Moves the older half of a full stack to the depot or, if that is full too, to the heap.
    fn unload(&self, class: Class, shape: Shape, stack: &mut Stack) {
        let batch = stack.len().div_ceil(2);
        let mut depot = lock(&self.depot[class.0].0);
        if depot.len() + batch <= DEPOT_FACTOR * stack.capacity() {
            depot.extend_from_slice(&stack[..batch]);
        } else {
            drop(depot);
            // SAFETY: the blocks are a cache's, which forgets them next.
            unsafe { self.heap.free(shape, &stack[..batch]) };
        }
        stack.drain(..batch);
    }
}
