//! Allocating and freeing: the fast paths, and falling back from one arena to the next.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use crate::class::{Class, Shape};
use crate::pool::CpuSource;
use crate::route::CpuRoute;
use crate::{Pool, recent};

/// A zeroed block of this size or more gets fresh pages in place of written zeros, so the parts that
/// the program never uses take no memory. For a smaller one, the page faults would cost too much.
const FRESH_PAGES_FROM: usize = 32 << 20;

impl Pool {
    /// The route of the CPU that the caller is on.
    #[inline]
    pub(crate) fn cpu_route(&self) -> &CpuRoute {
        let cpu = match self.cpu_source {
            #[cfg(target_os = "linux")]
            // SAFETY: the call takes nothing. If it fails, its -1 is past the end of the table.
            CpuSource::Kernel => unsafe { nix::libc::sched_getcpu() as usize },
            CpuSource::Backend => self.cpu_by_backend(),
            CpuSource::None => 0,
        };
        let cpu_routes = &self.inner.cpu_routes;
        cpu_routes.get(cpu).unwrap_or_else(|| &cpu_routes[0])
    }

    #[inline(never)]
    fn cpu_by_backend(&self) -> usize {
        let cpu = self.inner.mapping.backend.current_cpu();
        cpu.map_or(0, |cpu| cpu.0 as usize)
    }

    /// Asks for the CPU at every allocation, so a thread that has just moved gets memory on its new
    /// node at once.
    #[inline(never)]
    fn allocate_on_current_cpu(&self, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        self.allocate_from(self.cpu_route().home, layout)
    }

    #[inline(always)]
    fn allocate_from(&self, first: usize, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        match Class::common(layout).and_then(|class| recent::of_arena(self, first)?.pop(class)) {
            Some(address) => Ok(self.inner.mapping.pointer(address)),
            None => self.allocate_from_own_cache(first, layout),
        }
    }

    /// Looks up the caller's cache in the arena `first`, and remembers it for the next call.
    #[inline(never)]
    fn allocate_from_own_cache(
        &self,
        first: usize,
        layout: Layout,
    ) -> Result<NonNull<u8>, AllocError> {
        let cached = || {
            let (class, arena) = (Class::common(layout)?, self.inner.arenas.get(first)?);
            let cache = arena.caches.own()?;
            // SAFETY: it is the caller's cache, which its arena keeps until it is dropped.
            unsafe { recent::set(self.id, first, arena.heap.addresses(), cache) };
            cache.pop(class)
        };
        match cached() {
            Some(address) => Ok(self.inner.mapping.pointer(address)),
            None => self.allocate_slowly(layout),
        }
    }

    /// Keeps a block in the cache that the caller remembers, if it is of that cache's arena.
    ///
    /// # Safety
    /// If the block is this pool's, as [`Allocator::deallocate`].
    #[inline(always)]
    pub(crate) unsafe fn free_quickly(&self, block: usize, layout: Layout) -> Option<()> {
        // SAFETY: the block lies in this cache's arena, and `layout` is the one that it was made for.
        unsafe { recent::of_block(self, block)?.push(Class::common(layout)?, block) }
    }

    #[inline(never)]
    fn allocate_slowly(&self, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        if layout.size() == 0 {
            let dangling = std::ptr::without_provenance_mut(layout.align());
            return NonNull::new(dangling).ok_or(AllocError);
        }
        let (class, shape, cpu) = (Class::of(layout), Shape::of(layout), self.cpu_route());
        let route = self.only.as_ref().map_or(&cpu.route, |(_, route)| route);
        // Searching a full arena takes all of its locks, so one that is known to be full is searched
        // only if no other has room.
        let may_have_room =
            |&&(index, _): &&(usize, bool)| !self.inner.arenas[index].is_too_full_for(shape);
        for &(index, spills) in route.iter().filter(may_have_room).chain(route.iter()) {
            if let Some(block) = self.inner.arenas[index].allocate(class, shape, cpu.shard) {
                if spills {
                    self.inner.arenas[cpu.home].count_spill();
                }
                return Ok(self.inner.mapping.pointer(block));
            }
        }
        Err(AllocError)
    }

    /// # Safety
    /// As [`Allocator::deallocate`].
    #[inline(never)]
    pub(crate) unsafe fn free_slowly(&self, block: usize, layout: Layout) {
        let Some(arena) = self.inner.arena_near(block).filter(|_| layout.size() > 0) else {
            return;
        };
        // SAFETY: the block lies in this arena, and `layout` is the one that it was made for.
        unsafe {
            let cached = || arena.caches.own()?.push(Class::common(layout)?, block);
            if cached().is_none() {
                let cpu = self.cpu_route();
                let is_home = std::ptr::eq(arena, &self.inner.arenas[cpu.home]);
                let own_shard = is_home.then_some(cpu.shard);
                arena.free(Class::of(layout), Shape::of(layout), block, own_shard);
            }
        }
    }

    /// Resizes a block in place if that wastes no memory, or if there is no room to move it.
    ///
    /// # Safety
    /// As [`Allocator::grow`] or [`Allocator::shrink`].
    pub(crate) unsafe fn reallocate(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let stays = Ok(NonNull::slice_from_raw_parts(block, new.size()));
        if Class::of(old).is_some_and(|class| Class::of(new) == Some(class)) {
            return stays;
        }
        let resize_in_place = || {
            let address = block.addr().get();
            let arena = self
                .inner
                .arena_near(address)
                .filter(|_| old.size() > 0 && new.size() > 0);
            // SAFETY: the block lies in this heap, and its owner gives up what `new` leaves out.
            arena.is_some_and(|arena| unsafe {
                arena.resize_in_place(address, Shape::of(old), Shape::of(new))
            })
        };
        if !Shape::exactly(new).is_small() && resize_in_place() {
            return stays;
        }
        let Ok(moved) = self.allocate(new) else {
            return if resize_in_place() {
                stays
            } else {
                Err(AllocError)
            };
        };
        // SAFETY: both blocks are live and at least this long, and the caller gives up the old one.
        unsafe {
            block.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
            self.deallocate(block, old);
        }
        Ok(moved)
    }
}

// SAFETY: a block lies in a mapping that lives as long as any handle, and stays its owner's
// until it is freed. All handles of a pool free alike. A block is returned with exactly the size
// that was asked for, so the only layout that fits it is the one that gave it its shape.
unsafe impl Allocator for Pool {
    #[inline(always)]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = match self.first {
            Some(first) => self.allocate_from(first, layout),
            None => self.allocate_on_current_cpu(layout),
        }?;
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = self.allocate(layout)?;
        let (start, len) = (block.cast::<u8>(), layout.size());
        // SAFETY: the block is this long and lies in the mapping, and nothing refers to it yet.
        unsafe {
            if len >= FRESH_PAGES_FROM && !self.inner.is_prefaulted {
                let address = start.addr().get();
                self.inner.mapping.zero_lazily(address..address + len);
            } else {
                start.write_bytes(0, len);
            }
        }
        Ok(block)
    }

    #[inline(always)]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let address = block.addr().get();
        // SAFETY: as the caller promises.
        unsafe {
            if self.free_quickly(address, layout).is_none() {
                self.free_slowly(address, layout);
            }
        }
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
