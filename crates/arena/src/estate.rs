//! All that the handles of one pool share, and how it is set up.

#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use pinfold_backend::kernel::PageSize;
use pinfold_backend::{Backend, Outcome};
use pinfold_placement::{HugePageChoice, Layout};
use pinfold_topo_model::{CpuId, Id, Topology};

use crate::PoolError;
use crate::arena::MappedArena;
use crate::backing::{self, Site};
use crate::heap::Heap;
use crate::mapping::Mapping;
use crate::pages::{MOST_PAGES, PAGE};
use crate::route::{Station, stations};

/// The least stride, so that arenas start on a transparent huge page.
const LEAST_STRIDE: u64 = 2 << 20;
/// The stride grows until the arenas' bytes cover no more than this many.
const MOST_STRIDES: u64 = 4096;

/// The arenas of a pool, each at a multiple of a power-of-two stride in one mapping.
///
/// Its alignment keeps the count of handles, which every buffer changes, off its cache lines.
#[repr(align(128))]
pub(crate) struct Estate {
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) stations: Box<[Station]>,
    pub(crate) arenas: Box<[MappedArena]>,
    /// The index of the arena in each stride.
    by_stride: Box<[u16]>,
    stride_bits: u32,
    pub(crate) keeps_pages: bool,
    pub(crate) binding: Outcome,
}

impl Estate {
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
        // All else is no more than this, and so fits a `usize` too.
        let (len, stride) = (
            usize::try_from(len).map_err(|_| no_memory())?,
            stride as usize,
        );
        let mapping =
            Arc::new(Mapping::new(backend, len, stride, page_size(layout)).map_err(unmappable)?);
        if backing::keeps_pages(layout) {
            mapping.let_children_inherit(false)?;
        }

        let (mut sites, mut by_stride) = (Vec::new(), Vec::new());
        for (arena, index) in layout.arenas.iter().zip(0..) {
            let (start, bytes) = (
                mapping.start() + by_stride.len() * stride,
                arena.bytes as usize,
            );
            by_stride.resize(by_stride.len() + bytes.div_ceil(stride), index);
            sites.push(Site {
                arena,
                addresses: start..start + bytes,
                end: mapping.start() + by_stride.len() * stride,
            });
        }
        // SAFETY: the sites add up to `len`, and there is no heap yet.
        let binding = unsafe { backing::realise(&mapping, topology, layout, &sites) }?;

        let arena = |site: Site| {
            let shards = site.arena.shards.clamp(1, Layout::MAX_SHARDS) as u8;
            // SAFETY: sites are whole pages of the mapping and do not overlap.
            let heap = unsafe { Heap::new(Arc::clone(&mapping), site.addresses, shards) }?;
            Some(MappedArena::new(
                heap,
                site.arena.nodes.clone(),
                site.arena.cpus.len(),
            ))
        };
        let arenas = sites
            .into_iter()
            .map(arena)
            .collect::<Option<_>>()
            .ok_or_else(no_memory)?;
        Ok(Self {
            mapping,
            stations: stations(topology, layout),
            arenas,
            by_stride: by_stride.into(),
            stride_bits: stride.ilog2(),
            keeps_pages: backing::keeps_pages(layout),
            binding,
        })
    }

    /// The arena of a block, unless the block lies outside the mapping.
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

pub(crate) fn page_size(layout: &Layout) -> PageSize {
    let bytes = layout.page_bytes() as usize;
    match layout.huge_pages {
        None => PageSize::Base,
        Some(HugePageChoice::Transparent) => PageSize::Transparent(bytes),
        Some(HugePageChoice::Reserved(_)) => PageSize::Huge(bytes),
    }
}

/// A layout may come from a file, or have been changed since it was planned.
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
