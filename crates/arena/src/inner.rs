//! The state that all handles of one pool share, and how it is set up.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use pinfold_backend::{Backend, Outcome};
use pinfold_placement::Layout;
use pinfold_topo_model::{CpuId, Id, Topology};

use crate::PAGE;
use crate::PoolError;
use crate::arena::MappedArena;
use crate::backing::{self, ArenaRange};
use crate::heap::Heap;
use crate::mapping::{Mapping, page_size};
use crate::pages::MOST_PAGES;
use crate::route::{CpuRoute, cpu_routes};

/// The least stride, so that arenas start on a transparent huge page.
const LEAST_STRIDE: u64 = 2 << 20;
/// The stride grows until the arenas' bytes cover no more than this many.
const MOST_STRIDES: u64 = 4096;

/// The arenas of a pool, each at a multiple of a power-of-two stride in one mapping.
///
/// Every `Buffer` changes the `Arc`'s reference count. The alignment puts that count on another
/// cache line than these fields, which every allocation reads.
#[repr(align(128))]
pub(crate) struct PoolInner {
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) cpu_routes: Box<[CpuRoute]>,
    pub(crate) arenas: Box<[MappedArena]>,
    /// The index of the arena in each stride.
    by_stride: Box<[u16]>,
    stride_bits: u32,
    pub(crate) keeps_pages: bool,
    pub(crate) is_prefaulted: bool,
    pub(crate) binding: Outcome,
}

impl PoolInner {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        topology: &Topology,
        layout: &Layout,
    ) -> Result<Self, PoolError> {
        validate(layout)?;
        backing::require_room(&*backend, topology, layout)?;

        let bytes: u64 = layout.arenas.iter().map(|arena| arena.bytes).sum();
        let unmappable = PoolError::unmappable(bytes);
        let no_memory = || unmappable(io::ErrorKind::OutOfMemory.into());
        let stride = (bytes / MOST_STRIDES)
            .max(LEAST_STRIDE)
            .max(layout.page_bytes())
            .next_power_of_two();
        let len: u64 = layout
            .arenas
            .iter()
            .map(|arena| arena.bytes.next_multiple_of(stride))
            .sum();
        // The stride and each arena are at most `len`, so they fit a `usize` too.
        let (len, stride) = (
            usize::try_from(len).map_err(|_| no_memory())?,
            stride as usize,
        );
        let mapping =
            Arc::new(Mapping::new(backend, len, stride, page_size(layout)).map_err(unmappable)?);
        if backing::keeps_pages(layout) {
            mapping.let_children_inherit(false)?;
        }

        let (mut ranges, mut by_stride) = (Vec::new(), Vec::new());
        for (arena, index) in layout.arenas.iter().zip(0..) {
            let (start, bytes) = (
                mapping.start() + by_stride.len() * stride,
                arena.bytes as usize,
            );
            by_stride.resize(by_stride.len() + bytes.div_ceil(stride), index);
            ranges.push(ArenaRange {
                arena,
                addresses: start..start + bytes,
                end: mapping.start() + by_stride.len() * stride,
            });
        }
        // SAFETY: the ranges add up to `len`, and there is no heap yet.
        let binding = unsafe { backing::bind_and_prefault(&mapping, topology, layout, &ranges) }?;

        let arena = |range: ArenaRange| {
            let shards = range.arena.shards.clamp(1, Layout::MAX_SHARDS) as u8;
            // SAFETY: ranges are whole pages of the mapping and do not overlap.
            let heap = unsafe { Heap::new(Arc::clone(&mapping), range.addresses, shards) }?;
            Some(MappedArena::new(
                heap,
                range.arena.nodes.clone(),
                range.arena.cpus.len(),
            ))
        };
        let arenas = ranges
            .into_iter()
            .map(arena)
            .collect::<Option<_>>()
            .ok_or_else(no_memory)?;
        Ok(Self {
            mapping,
            cpu_routes: cpu_routes(topology, layout),
            arenas,
            by_stride: by_stride.into(),
            stride_bits: stride.ilog2(),
            keeps_pages: backing::keeps_pages(layout),
            is_prefaulted: backing::prefaults(layout),
            binding,
        })
    }

    /// The arena whose strides hold an address. That includes the gap after the arena's end.
    #[inline]
    pub(crate) fn arena_near(&self, block: usize) -> Option<&MappedArena> {
        self.arenas.get(self.index_near(block)?)
    }

    #[inline]
    fn index_near(&self, address: usize) -> Option<usize> {
        let stride = address.wrapping_sub(self.mapping.start()) >> self.stride_bits;
        self.by_stride.get(stride).copied().map(usize::from)
    }

    /// The index of the arena that holds an address.
    #[inline]
    pub(crate) fn arena_at(&self, address: usize) -> Option<usize> {
        let index = self.index_near(address)?;
        self.arenas[index]
            .heap
            .addresses()
            .contains(&address)
            .then_some(index)
    }
}

/// Checks a layout, which may come from a file or have been changed since it was planned.
pub(crate) fn validate(layout: &Layout) -> Result<(), PoolError> {
    let (arenas, page) = (&layout.arenas, layout.page_bytes());
    let faults = [
        (arenas.is_empty(), "the layout has no arena"),
        (
            arenas.len() > Layout::MAX_ARENAS,
            "the layout has more than 4,096 arenas",
        ),
        (
            !page.is_power_of_two(),
            "the size of the layout's pages is no power of two",
        ),
        (
            arenas.iter().any(|arena| arena.nodes.is_empty()),
            "an arena has no node",
        ),
        (
            arenas
                .iter()
                .any(|arena| arena.bytes == 0 || !arena.bytes.is_multiple_of(page)),
            "an arena is not one or more whole pages",
        ),
        (
            arenas
                .iter()
                .any(|arena| arena.bytes / PAGE as u64 > MOST_PAGES as u64),
            "an arena is past the limit of 8 TiB",
        ),
        (
            arenas
                .iter()
                .filter_map(|arena| arena.cpus.last())
                .any(|cpu| cpu.0 >= CpuId::LIMIT),
            "an arena names a CPU past the limit of 65,535",
        ),
    ];
    match faults.into_iter().find(|&(found, _)| found) {
        Some((_, fault)) => Err(PoolError::Invalid(fault)),
        None => Ok(()),
    }
}
