//! Allocating and freeing: the fast paths, and the way from arena to arena.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use crate::Pool;
use crate::class::{Class, Shape};
use crate::pool::Finder;
use crate::route::Station;

impl Pool {
    /// The station of the CPU that the caller is on.
    #[inline]
    pub(crate) fn station(&self) -> &Station {
        let cpu = match self.finder {
            #[cfg(target_os = "linux")]
            // SAFETY: the call takes nothing. Its -1 for a failure is no station's index.
            Finder::Kernel => unsafe { nix::libc::sched_getcpu() as usize },
            Finder::Backend => self.cpu_by_backend(),
            Finder::Nobody => 0,
        };
        let stations = &self.estate.stations;
        stations.get(cpu).unwrap_or_else(|| &stations[0])
    }

    #[inline(never)]
    fn cpu_by_backend(&self) -> usize {
        let cpu = self.estate.mapping.backend.current_cpu();
        cpu.map_or(0, |cpu| cpu.0 as usize)
    }

    /// Where the first arena depends on the CPU, it is looked up for every allocation, so the first
    /// after a move is already on the new node.
    #[inline(never)]
    fn allocate_at_home(&self, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        self.allocate_from(self.station().home, layout)
    }

    #[inline(always)]
    fn allocate_from(&self, first: usize, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        match Class::common(layout).and_then(|class| self.estate.arenas.get(first)?.pop(class)) {
            Some(address) => Ok(self.estate.mapping.pointer(address)),
            None => self.allocate_slowly(layout),
        }
    }

    #[inline(never)]
    fn allocate_slowly(&self, layout: Layout) -> Result<NonNull<u8>, AllocError> {
        if layout.size() == 0 {
            let dangling = std::ptr::without_provenance_mut(layout.align());
            return NonNull::new(dangling).ok_or(AllocError);
        }
        let (class, shape, station) = (Class::of(layout), Shape::of(layout), self.station());
        let route = self
            .only
            .as_ref()
            .map_or(&station.route, |(_, route)| route);
        for &(index, spills) in route.iter() {
            if let Some(block) = self.estate.arenas[index].allocate(class, shape, station.shard) {
                if spills {
                    self.estate.arenas[station.home].count_spill();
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
        if let Some(arena) = self.estate.arena_near(block).filter(|_| layout.size() > 0) {
            // SAFETY: the block lies in this arena, and `layout` is the one that it was made for.
            unsafe { arena.free(Class::of(layout), Shape::of(layout), block) };
        }
    }

    /// Changes a block where it lies if that wastes nothing or is the only way, or else moves it.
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
        let reshape = || {
            let address = block.addr().get();
            let arena = self
                .estate
                .arena_near(address)
                .filter(|_| old.size() > 0 && new.size() > 0);
            // SAFETY: the block lies in this heap, and its owner gives up what `new` leaves out.
            arena.is_some_and(|arena| unsafe {
                arena.heap.reshape(address, Shape::of(old), Shape::of(new))
            })
        };
        if !Shape::exactly(new).is_small() && reshape() {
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
    #[inline(always)]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = match self.first {
            Some(first) => self.allocate_from(first, layout),
            None => self.allocate_at_home(layout),
        }?;
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    #[inline(always)]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let address = block.addr().get();
        if let Some(class) = Class::common(layout)
            && let Some(arena) = self.estate.arena_near(address)
            // SAFETY: the block lies in this arena, and `layout` is the one that it was made for.
            && unsafe { arena.push(class, address) }.is_some()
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
