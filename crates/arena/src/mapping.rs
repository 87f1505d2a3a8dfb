//! The address space of a pool.

#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};
use pinfold_backend::Backend;
use pinfold_backend::kernel::{PageSize, Region};
use pinfold_placement::{HugePageChoice, Layout};

use crate::PoolError;

/// One private anonymous mapping that holds all of a pool's arenas, or a file that processes share.
/// No page of it is touched or reserved until it is used.
pub(crate) struct Mapping {
    map: MmapRaw,
    /// The first address with the alignment that was asked for.
    start: usize,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) pages: PageSize,
}

impl Mapping {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        len: usize,
        align: usize,
        pages: PageSize,
    ) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.len(len.saturating_add(align)).no_reserve_swap();
        // A simulator only counts huge pages, and the real machine need not have any.
        if let (PageSize::Huge(bytes), false) = (pages, backend.is_simulated()) {
            options.huge(Some(bytes.ilog2() as u8));
        }
        let map = MmapRaw::from(options.map_anon()?);
        #[cfg(target_os = "linux")]
        if let PageSize::Transparent(_) = pages {
            // It is only advice, which a kernel without such pages declines.
            map.advise(memmap2::Advice::HugePage).ok();
        }
        let start = map.as_ptr().addr().next_multiple_of(align);
        Ok(Self {
            map,
            start,
            backend,
            pages,
        })
    }

    /// The first `len` bytes of a file with the pages of `layout`, shared with all who map it.
    #[cfg(target_os = "linux")]
    pub(crate) fn of_file(
        backend: Arc<dyn Backend>,
        file: &std::fs::File,
        len: u64,
        layout: &Layout,
    ) -> io::Result<Self> {
        let len = usize::try_from(len).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let map = MmapOptions::new()
            .len(len)
            .no_reserve_swap()
            .map_raw(file)?;
        let pages = match page_size(layout) {
            // The mapping may not be aligned to a huge page, so the backend is told of base pages.
            PageSize::Transparent(_) => {
                map.advise(memmap2::Advice::HugePage).ok();
                PageSize::Base
            }
            PageSize::Huge(_) if backend.is_simulated() => PageSize::Base,
            pages => pages,
        };
        Ok(Self {
            start: map.as_ptr().addr(),
            map,
            backend,
            pages,
        })
    }

    /// Whether forked children get the mapping. While a child shares a page, a write needs a copy
    /// of it, and the writer dies if there is no huge page or no room on a bound node.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(crate) fn let_children_inherit(&self, inherit: bool) -> Result<(), PoolError> {
        #[cfg(target_os = "linux")]
        {
            let advice = if inherit {
                memmap2::Advice::DoFork
            } else {
                memmap2::Advice::DontFork
            };
            let bytes = self.map.len() as u64;
            self.map
                .advise(advice)
                .map_err(PoolError::unmappable(bytes))?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn start(&self) -> usize {
        self.start
    }

    /// The pointer to an address in the mapping.
    #[inline]
    pub(crate) fn pointer(&self, address: usize) -> NonNull<u8> {
        let address = NonZeroUsize::new(address).unwrap_or(NonZeroUsize::MAX);
        // SAFETY: the address is not zero.
        unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().with_addr(address.get())) }
    }

    pub(crate) fn region(&self, addresses: Range<usize>) -> Region {
        Region {
            address: addresses.start,
            len: addresses.len(),
            pages: self.pages,
        }
    }

    /// Gives the system the pages that lie wholly within `addresses`, and says which those were.
    /// They keep their memory policy.
    ///
    /// # Safety
    /// The addresses must be in the mapping, and nothing may need their contents or use them
    /// meanwhile.
    pub(crate) unsafe fn discard(&self, addresses: Range<usize>) -> Option<Region> {
        // The kernel discards whole pages. A simulated page size could lose live data beside them.
        let page = Region {
            pages: self.pages,
            ..Region::new(0, 0)
        }
        .page_bytes(system_page_bytes());
        let whole = addresses.start.next_multiple_of(page)..addresses.end / page * page;
        #[cfg(unix)]
        if !whole.is_empty() {
            let offset = whole.start - self.map.as_ptr().addr();
            // SAFETY: the caller can spare these bytes, and they are whole pages.
            let advised = unsafe {
                self.map.unchecked_advise_range(
                    memmap2::UncheckedAdvice::DontNeed,
                    offset,
                    whole.len(),
                )
            };
            if advised.is_ok() {
                return Some(self.region(whole));
            }
        }
        None
    }

    /// Zeroes `addresses` by discarding their whole pages, and writing the bytes around those.
    ///
    /// # Safety
    /// As [`discard`](Self::discard), and the mapping must not be of a file.
    pub(crate) unsafe fn zero_lazily(&self, addresses: Range<usize>) {
        let Range { start, end } = addresses;
        // Only Linux promises that a discarded page reads as zeros.
        // SAFETY: as the caller promises.
        let discarded = cfg!(target_os = "linux").then(|| unsafe { self.discard(start..end) });
        let zeros = (discarded.flatten()).map_or(end..end, |it| it.address..it.address + it.len);
        for rest in [start..zeros.start, zeros.end..end] {
            // SAFETY: these bytes are among `addresses`.
            unsafe { self.pointer(rest.start).write_bytes(0, rest.len()) };
        }
    }

    /// Faults in the pages of `addresses` without changing their bytes.
    ///
    /// # Safety
    /// The addresses must be in the mapping, and nothing in this process may refer to them yet.
    pub(crate) unsafe fn touch(&self, addresses: Range<usize>) {
        for address in addresses.step_by(system_page_bytes()) {
            // SAFETY: the byte is mapped, and only another process can reach it meanwhile.
            let byte = unsafe { AtomicU8::from_ptr(self.pointer(address).as_ptr()) };
            byte.compare_exchange(0, 0, Relaxed, Relaxed).ok();
        }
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

/// The real system's page size, whatever the backend simulates. Outside Unix nothing is discarded,
/// so there the smallest size will do.
pub(crate) fn system_page_bytes() -> usize {
    #[cfg(unix)]
    if let Ok(Some(bytes)) = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE) {
        return bytes as usize;
    }
    4096
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let end = self.map.as_ptr().addr() + self.map.len();
        self.backend.note_unmapped(self.region(self.start..end));
    }
}
