//! Allocating and freeing: the fast paths, and the way from arena to arena.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use crate::Pool;
use crate::cache::Cache;
use crate::class::{Class, Shape};

thread_local! {
    /// The CPU that the thread was last seen on. It is a mere hint, good for any pool, and has no
    /// destructor, so it can be read while the thread is torn down.
    static LAST_CPU: Cell<u32> = const { Cell::new(u32::MAX) };
}

impl Pool {
    /// The cache of the CPU that the caller is on. It is looked up for every allocation, so the
    /// first after a move is already on the new node.
    #[inline]
    pub(crate) fn local_cache(&self) -> &Cache {
        let cpu = self
            .estate
            .mapping
            .backend
            .current_cpu()
            .map_or(0, |cpu| cpu.0);
        LAST_CPU.set(cpu);
        let caches = &self.estate.caches;
        caches.get(cpu as usize).unwrap_or_else(|| &caches[0])
    }

    #[inline(never)]
    fn allocate_slowly(&self, cache: &Cache, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        if layout.size() == 0 {
            let dangling = std::ptr::without_provenance_mut(layout.align());
            return NonNull::new(dangling).ok_or(AllocError);
        }
        let (class, shape) = (Class::of(layout), Shape::of(layout));
        let route = self.only.as_ref().map_or(&cache.route, |(_, route)| route);
        for &(index, spills) in route.iter() {
            if let Some(block) = self.estate.arenas[index].allocate(cache, class, shape) {
                if spills {
                    self.estate.arenas[cache.home].count_spill();
                }
                return Ok(self.estate.mapping.pointer(block));
            }
        }
        Err(AllocError)
    }

    /// # Safety
    /// As [`Allocator::deallocate`].
    #[inline(never)]
    unsafe fn free_slowly(&self, block: usize, layout: Layout) {
        if let Some(index) = self.estate.arena_at(block).filter(|_| layout.size() > 0) {
            // SAFETY: the block lies in this arena, and `layout` is the one that it was made for.
            unsafe {
                self.estate.arenas[index].free(
                    self.local_cache(),
                    Class::of(layout),
                    Shape::of(layout),
                    block,
                )
            };
        }
    }

    /// Changes a block where it lies if that wastes nothing or is the only way, or else moves it.
    ///
    /// # Safety
    /// As [`Allocator::grow`] or [`Allocator::shrink`].
    unsafe fn reallocate(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let (address, from, to) = (block.addr().get(), Shape::of(old), Shape::of(new));
        let arena = self
            .estate
            .arena_at(address)
            .filter(|_| old.size() > 0 && new.size() > 0);
        let heap = arena.map(|index| &self.estate.arenas[index].heap);
        // SAFETY: the block lies in this heap, and its owner gives up what `new` leaves out.
        let reshape = || unsafe { heap.is_some_and(|heap| heap.reshape(address, from, to)) };
        let stays = Ok(NonNull::slice_from_raw_parts(block, new.size()));
        if from == to || (!to.is_small() && reshape()) {
            return stays;
        }
        let Ok(moved) = self.allocate(new) else {
            return if reshape() { stays } else { Err(AllocError) };
        };
        // SAFETY: both blocks are live and at least this long, and the caller gives up the old one.
        unsafe {
            block.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
            self.deallocate(block, old);
        }
        Ok(moved)
    }
}

// SAFETY: a block is cut from a mapping that lives as long as any handle, and stays its owner's
// until it is freed. All handles of a pool free alike. A block is returned with exactly the size
// that was asked for, so the only layout that fits it is the one that gave it its shape.
unsafe impl Allocator for Pool {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let cache = self.local_cache();
        let may_use_cache = self
            .only
            .as_ref()
            .is_none_or(|&(node, _)| cache.node == Some(node));
        let block = match Class::of(layout)
            .filter(|_| may_use_cache)
            .and_then(|class| cache.pop(class))
        {
            Some(address) => self.estate.mapping.pointer(address),
            None => self.allocate_slowly(cache, layout)?,
        };
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let address = block.addr().get();
        if let Some(class) = Class::of(layout)
            && let Some(cache) = self.estate.caches.get(LAST_CPU.get() as usize)
            && cache.addresses.contains(&address)
            && cache.push(class, address)
        {
            return;
        }
        // SAFETY: as the caller promises.
        unsafe { self.free_slowly(address, layout) };
    }

    unsafe fn grow(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as the caller promises.
        unsafe { self.reallocate(block, old, new) }
    }

    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as the caller promises.
        unsafe { self.reallocate(block, old, new) }
    }
}
