//! One arena: moves blocks between its heap, its depot and the caches of threads.

#![allow(unsafe_code)]

use std::alloc::System;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pinfold_topo_model::{NodeId, NodeSet};

use crate::PAGE;
use crate::cache::{Caches, Stack};
use crate::class::{Class, Shape};
use crate::heap::Heap;
use crate::refusals::Refusals;
use crate::{Padded, lock, thread_index};

/// The most blocks, and the most bytes, that a thread caches of one class.
const CLASS_BLOCKS: usize = 4096;
const CLASS_BYTES: usize = 512 << 10;
/// A class of up to a page is also limited to this fraction of a CPU's share of the arena.
const SMALL_CLASS_FRACTION: usize = 256;
/// A larger class is limited to this fraction of a thread's share. There are over 100 such classes,
/// so with a limit for each CPU, eight threads on two CPUs would cache half of the arena.
const LARGE_CLASS_FRACTION: usize = 512;
/// The depot, which all threads share, holds this many full stacks of each class.
const DEPOT_FACTOR: usize = 4;

/// Every block in a cache or the depot is unused, and was allocated by the heap in the shape of its
/// class. Locks are taken in the order: caches, depot, heap.
pub(crate) struct MappedArena {
    pub(crate) heap: Heap,
    pub(crate) nodes: NodeSet,
    /// How many allocations found this arena full and were served by another.
    pub(crate) spills: Padded<AtomicU64>,
    /// What it has refused since a block was last freed.
    refusals: Padded<Refusals>,
    pub(crate) caches: Caches,
    depot: Box<[Padded<Mutex<Stack>>]>,
    cpus: usize,
}

impl MappedArena {
    /// An arena that serves `cpus` CPUs.
    pub(crate) fn new(heap: Heap, nodes: NodeSet, cpus: usize) -> Self {
        let empty = |_| Padded(Mutex::new(Stack::new_in(System)));
        Self {
            heap,
            nodes,
            spills: Padded::default(),
            refusals: Padded(Refusals::new()),
            caches: Caches::new(),
            depot: (0..Class::COUNT).map(empty).collect(),
            cpus: cpus.max(1),
        }
    }

    /// Its node, unless it is interleaved.
    pub(crate) fn node(&self) -> Option<NodeId> {
        self.nodes.first().filter(|_| self.nodes.len() == 1)
    }

    /// Before it fails, it empties all caches and tries again.
    pub(crate) fn allocate(
        &self,
        class: Option<Class>,
        shape: Shape,
        shard: usize,
    ) -> Option<usize> {
        class
            .and_then(|class| self.refill(class, shape, shard))
            .or_else(|| self.heap.allocate(shape, shard))
            .or_else(|| {
                (shape.size <= self.heap.addresses().len()).then_some(())?;
                self.reclaim(|| self.search(shape, shard))
            })
    }

    /// The last resort, while all caches are empty and closed.
    fn search(&self, shape: Shape, shard: usize) -> Option<usize> {
        if !self.caches.is_paused() {
            // Blocks may have been freed into the caches since the last refusal.
            self.refusals.0.clear();
        }
        // A large request that does not fit a half-empty arena is no reason to stop caching.
        if shape.is_small() || !self.heap.has_spare_pages() {
            self.caches.pause();
        }
        let block = self.heap.allocate_anywhere(shape, shard);
        if block.is_none() {
            self.refusals.0.record(shape);
        }
        block
    }

    /// Whether it has refused such a block, and has got nothing back since. It is only a
    /// hint, since another thread may free a block meanwhile.
    pub(crate) fn is_too_full_for(&self, shape: Shape) -> bool {
        // Once the caches work again, blocks are freed into them without `free` being called.
        self.refusals.0.imply(shape) && self.caches.is_paused()
    }

    /// # Safety
    /// As [`Heap::resize_in_place`].
    pub(crate) unsafe fn resize_in_place(&self, block: usize, old: Shape, new: Shape) -> bool {
        if new.size < old.size {
            self.refusals.0.clear();
        }
        // SAFETY: as the caller promises.
        unsafe { self.heap.resize_in_place(block, old, new) }
    }

    /// `own_shard` is the caller's shard, if this is its CPU's home arena.
    ///
    /// # Safety
    /// This arena must have allocated the block in this class and shape, and nothing may use it any
    /// more.
    pub(crate) unsafe fn free(
        &self,
        class: Option<Class>,
        shape: Shape,
        block: usize,
        own_shard: Option<usize>,
    ) {
        self.refusals.0.clear();
        if let Some(class) = class.filter(|_| shape.size <= self.class_bytes(shape))
            && let Some(mut cache) = self.caches.open()
            && let Some(stack) = cache.stack(class)
        {
            if stack.len() == stack.capacity() {
                self.grow_stack(stack, shape);
            }
            if stack.len() == stack.capacity() {
                self.flush_half(class, shape, stack, own_shard);
            }
            stack.push(block);
        } else {
            // SAFETY: as the caller promises.
            unsafe { self.heap.free(shape, &[block], own_shard) };
        }
    }

    /// Empties all caches into the heap, and the shards' free pages into the arena. The caches stay
    /// closed until `then` has run.
    pub(crate) fn reclaim<T>(&self, then: impl FnOnce() -> T) -> T {
        let empty = |class: Class, stack: &mut Stack| {
            // SAFETY: the stack is a cache's or the depot's, and forgets its blocks here.
            unsafe { self.heap.free(class.shape(), stack, None) };
            stack.clear();
        };
        let mut caches = self.caches.close();
        if caches.empty(empty) {
            for (class, stack) in self.depot.iter().enumerate() {
                empty(Class(class), &mut lock(&stack.0));
            }
        }
        self.heap.reclaim_from_shards();
        then()
    }

    /// The footprints of the blocks in use. It is exact when no thread allocates or frees.
    pub(crate) fn used(&self) -> usize {
        let mut cached = 0;
        let mut count =
            |class: Class, stack: &mut Stack| cached += stack.len() * class.shape().footprint();
        let mut caches = self.caches.close();
        if caches.visit(&mut count) {
            for (class, stack) in self.depot.iter().enumerate() {
                count(Class(class), &mut lock(&stack.0));
            }
        }
        self.heap.allocated_bytes().saturating_sub(cached)
    }

    pub(crate) fn count_spill(&self) {
        self.spills.0.fetch_add(1, Relaxed);
    }

    /// How many bytes a thread may cache in blocks of this shape.
    fn class_bytes(&self, shape: Shape) -> usize {
        let parts = if shape.size <= PAGE {
            SMALL_CLASS_FRACTION * self.cpus
        } else {
            LARGE_CLASS_FRACTION * self.cpus.max(thread_index::count())
        };
        (self.heap.addresses().len() / parts).min(CLASS_BYTES)
    }

    /// Doubles the room in a stack, up to its limit. So a seldom used class caches few blocks.
    fn grow_stack(&self, stack: &mut Stack, shape: Shape) {
        // A new thread may have lowered the limit since the caller checked it.
        let max_blocks = (self.class_bytes(shape) / shape.size).clamp(1, CLASS_BLOCKS);
        let limit = (2 * stack.capacity()).max(1).min(max_blocks);
        stack.reserve_exact(limit.saturating_sub(stack.len()));
    }

    /// Takes a block from the caller's cache. An empty cache is first half filled.
    fn refill(&self, class: Class, shape: Shape, shard: usize) -> Option<usize> {
        (shape.size <= self.class_bytes(shape)).then_some(())?;
        let mut cache = self.caches.open()?;
        let stack = cache.stack(class)?;
        if stack.is_empty() {
            self.grow_stack(stack, shape);
            let batch = stack.capacity().div_ceil(2);
            let mut depot = lock(&self.depot[class.0].0);
            let kept = depot.len().saturating_sub(batch);
            stack.extend_from_slice(&depot[kept..]);
            depot.truncate(kept);
            drop(depot);
            if stack.is_empty() {
                self.heap
                    .allocate_batch(shape, shard, batch, |block| stack.push(block));
                // Ascending addresses suit the prefetcher.
                stack.reverse();
            }
        }
        stack.pop()
    }

    /// Moves the older half of a full stack to the depot or, if that is full too, to the heap.
    fn flush_half(&self, class: Class, shape: Shape, stack: &mut Stack, own_shard: Option<usize>) {
        let batch = stack.len().div_ceil(2);
        let mut depot = lock(&self.depot[class.0].0);
        if depot.len() + batch <= DEPOT_FACTOR * stack.capacity() {
            depot.extend_from_slice(&stack[..batch]);
        } else {
            drop(depot);
            // SAFETY: the blocks are a cache's, which forgets them next.
            unsafe { self.heap.free(shape, &stack[..batch], own_shard) };
        }
        stack.drain(..batch);
    }
}
