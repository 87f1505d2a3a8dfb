//! A bank for the threads of one process: reusable buffers of one size.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use pinfold_backend::Backend;
use pinfold_placement::{Arena, BankSpec, Layout};
use pinfold_topo_model::NodeId;

use crate::PAGE;
use crate::{Buffer, Pool, PoolError, lock};

/// How many buffers a [`Bank`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BankCounts {
    /// Those that it starts with.
    pub initial: usize,
    /// Those that it adds whenever all are taken.
    pub growth: usize,
    /// Those that it never goes past.
    pub max: usize,
}

/// Buffers of one size, each on cache lines of its own. Clones share them.
#[derive(Clone)]
pub struct Bank(Arc<BankInner>);

struct BankInner {
    pool: Pool,
    len: usize,
    counts: BankCounts,
    storage: Mutex<Storage>,
}

#[derive(Default)]
struct Storage {
    free: Vec<Slot>,
    /// The memory of all slots. Nothing reads or writes it but through them.
    slabs: Vec<Buffer>,
    count: usize,
}

/// The sole right to one buffer's part of a slab.
struct Slot(NonNull<u8>);

// SAFETY: it stands for bytes that nothing else reaches, as a `&mut [u8]` does.
unsafe impl Send for Slot {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Slot {}

impl Bank {
    /// A bank of buffers of `len` bytes out of `pool`; give it [`pool.on(node)`](Pool::on) to keep
    /// them on one node.
    ///
    /// # Errors
    /// If the pool has no room for the initial buffers, `len` is zero, or the counts cannot reach
    /// their maximum or start above it.
    pub fn new(pool: &Pool, len: usize, counts: BankCounts) -> Result<Self, PoolError> {
        if len == 0
            || counts.initial > counts.max
            || (counts.initial < counts.max && counts.growth == 0)
        {
            return Err(PoolError::Invalid(
                "a bank needs buffers of some length, and counts that can grow to their maximum",
            ));
        }
        let bank = BankInner {
            pool: pool.clone(),
            len,
            counts,
            storage: Mutex::default(),
        };
        bank.grow(&mut lock(&bank.storage), counts.initial)?;
        Ok(Self(Arc::new(bank)))
    }

    /// A bank for each of a layout's sets, in their order, with all of the set's buffers in place
    /// on its node. They are this process's own, for tasks that are its threads.
    ///
    /// # Errors
    /// As [`Pool::with_layout`].
    pub fn of_layout(backend: Arc<dyn Backend>, layout: &Layout) -> Result<Vec<Self>, PoolError> {
        if layout.banks.is_empty() {
            return Ok(Vec::new());
        }
        let pool = Pool::with_layout(backend, &memory_of(layout))?;
        let bank = |set: &pinfold_placement::BankSet| {
            let all = (set.banks as usize).saturating_mul(set.buffers as usize);
            Self::new(
                &pool.on(set.node)?,
                set.buffer_bytes as usize,
                BankCounts {
                    initial: all,
                    growth: 0,
                    max: all,
                },
            )
        };
        layout.banks.iter().map(bank).collect()
    }

    /// Takes a buffer, which comes back when it is dropped. It holds what its last user left there.
    ///
    /// # Errors
    /// If all are taken, and the bank is at its maximum or the pool has no room for more.
    pub fn take(&self) -> Result<BankBuffer, PoolError> {
        let Self(bank) = self;
        let mut storage = lock(&bank.storage);
        if storage.free.is_empty() {
            let mut more = bank.counts.growth.min(bank.counts.max - storage.count);
            while let Err(error) = bank.grow(&mut storage, more) {
                more = Some(more / 2).filter(|&fewer| fewer > 0).ok_or(error)?;
            }
        }
        let slot = storage.free.pop().ok_or(PoolError::BankEmpty {
            buffers: storage.count,
        })?;
        Ok(BankBuffer {
            slot,
            bank: self.clone(),
        })
    }

    /// The length of each buffer.
    pub fn buffer_len(&self) -> usize {
        self.0.len
    }

    /// How many buffers it has now, taken or not.
    pub fn count(&self) -> usize {
        lock(&self.0.storage).count
    }
}

/// The banks of a layout, as a prefaulted arena on each of their nodes.
pub(crate) fn memory_of(layout: &Layout) -> Layout {
    let mut arenas: BTreeMap<NodeId, Arena> = BTreeMap::new();
    for set in &layout.banks {
        let arena = arenas.entry(set.node).or_default();
        (arena.nodes, arena.bytes) = (set.node.into(), arena.bytes.saturating_add(set.bytes()));
    }
    let mut memory = Layout::default();
    (memory.arenas, memory.prefault, memory.best_effort) =
        (arenas.into_values().collect(), true, layout.best_effort);
    memory
}

impl BankInner {
    fn grow(&self, storage: &mut Storage, count: usize) -> Result<(), PoolError> {
        let stride = self
            .len
            .checked_next_multiple_of(BankSpec::CACHE_LINE as usize)
            .unwrap_or(usize::MAX);
        if count > 0 {
            let bytes = stride.saturating_mul(count);
            let align = if bytes < PAGE {
                BankSpec::CACHE_LINE as usize
            } else {
                PAGE
            };
            let slab = self.pool.aligned_buffer(bytes, align)?;
            // SAFETY: the slab holds `count` strides.
            let slot = |index| Slot(unsafe { slab.start().add(index * stride) });
            storage.free.extend((0..count).rev().map(slot));
            storage.slabs.push(slab);
            storage.count += count;
        }
        Ok(())
    }
}

impl fmt::Debug for Bank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bank")
            .field("len", &self.0.len)
            .field("counts", &self.0.counts)
            .finish_non_exhaustive()
    }
}

/// A buffer of a [`Bank`]. It keeps the bank alive, and may be dropped on any thread.
pub struct BankBuffer {
    slot: Slot,
    bank: Bank,
}

impl Deref for BankBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot is this long, in a slab that was zeroed and that the bank keeps.
        unsafe { std::slice::from_raw_parts(self.slot.0.as_ptr(), self.bank.0.len) }
    }
}

impl DerefMut for BankBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only this buffer has the slot.
        unsafe { std::slice::from_raw_parts_mut(self.slot.0.as_ptr(), self.bank.0.len) }
    }
}

impl Drop for BankBuffer {
    fn drop(&mut self) {
        lock(&self.bank.0.storage).free.push(Slot(self.slot.0));
    }
}

impl fmt::Debug for BankBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BankBuffer")
            .field("start", &self.slot.0)
            .field("len", &self.len())
            .finish()
    }
}
