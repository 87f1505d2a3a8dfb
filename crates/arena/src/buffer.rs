//! Owned bytes in a pool.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use allocator_api2::alloc::Allocator;
use pinfold_backend::Backend;
use pinfold_placement::Arena;
use pinfold_topo_model::{Devices, NodeId};

use crate::PAGE;
use crate::inner::PoolInner;
use crate::{Pool, PoolError};

/// Bytes in a pool, zero at first. It keeps the pool alive, and may be dropped on any thread.
pub struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
    pool: Pool,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does, and a pool frees on any thread.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Buffer {}

impl Pool {
    /// Allocates `len` zero bytes, aligned to 16.
    ///
    /// # Errors
    /// [`PoolError::Exhausted`] if there is no room.
    pub fn buffer(&self, len: usize) -> Result<Buffer, PoolError> {
        self.aligned_buffer(len, 16)
    }

    /// Allocates `len` zero bytes at a multiple of `align`, which may be more than a page.
    ///
    /// # Errors
    /// If there is no room, or `align` is no power of two.
    pub fn aligned_buffer(&self, len: usize, align: usize) -> Result<Buffer, PoolError> {
        if !align.is_power_of_two() {
            return Err(PoolError::Invalid("an alignment must be a power of two"));
        }
        let exhausted = || PoolError::Exhausted { bytes: len };
        let layout = Layout::from_size_align(len, align).map_err(|_| exhausted())?;
        let start = self
            .allocate_zeroed(layout)
            .map_err(|_| exhausted())?
            .cast();
        Ok(Buffer {
            start,
            layout,
            pool: self.clone(),
        })
    }
}

impl Buffer {
    /// Page-aligned bytes in a mapping of their own, every page of which is on `node`. It costs
    /// several system calls, so many buffers are better taken from a [`Pool`].
    ///
    /// # Errors
    /// If the node is absent, not allowed or short of memory, or the kernel will not bind to it.
    pub fn on_node(backend: Arc<dyn Backend>, node: NodeId, len: usize) -> Result<Self, PoolError> {
        let topology = backend.topology(Devices::Skip)?;
        let mut layout = pinfold_placement::Layout::default();
        let mut arena = Arena::default();
        arena.nodes = node.into();
        arena.bytes = (len as u64)
            .max(1)
            .checked_next_multiple_of(layout.page_bytes())
            .ok_or(PoolError::Exhausted { bytes: len })?;
        arena.cpus = topology
            .node(node)
            .map(|node| &node.cpus & topology.inherited_cpus())
            .unwrap_or_default();
        (layout.arenas, layout.strict) = (vec![arena], true);
        Pool::of(PoolInner::new(backend, &topology, &layout)?).aligned_buffer(len, PAGE)
    }

    /// Its first byte, for a bank that lends out parts of it and so takes no reference to the whole.
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is live, this long, and was zeroed.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.layout.size()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only this buffer reaches it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this pool allocated the block with this layout.
        unsafe { self.pool.deallocate(self.start, self.layout) };
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("start", &self.start)
            .field("len", &self.len())
            .finish()
    }
}
