//! A read-only copy of some data on each node, which all tasks there map.
//!
//! Whoever has the file's lock and finds it unsealed fills it, and then seals it. The seal both
//! says that the copy is whole and makes the kernel refuse every write.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use memmap2::{Mmap, MmapOptions};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc::F_WRLCK;
use pinfold_backend::Backend;
use pinfold_placement::{ByteSize, Layout};
use pinfold_topo_model::Devices;

use super::file::{self, failed};
use super::inheritance::{Inheritance, not_inherited};
use crate::{PoolError, backing, inner, lock};

const NAME: &str = "pinfold-replica";

/// The file's lock belongs to a process, so that no forked child keeps it after the filler dies.
/// That lock does not exclude threads of the same process, so this one does.
static OPENING: Mutex<()> = Mutex::new(());

pub(super) fn create(backend: &dyn Backend, layout: &Layout) -> Result<File, PoolError> {
    file::create(
        NAME,
        layout.reserved_page().filter(|_| !backend.is_simulated()),
    )
}

/// Bytes that never change, of which the job has one copy on each of its nodes.
#[derive(Debug)]
pub struct SharedReplica {
    /// Of the whole file.
    map: Mmap,
    len: usize,
}

impl SharedReplica {
    /// Maps the copy on the caller's node, out of those that this process has inherited from a
    /// [`SharedMemory`](super::SharedMemory). Every task must give the same `len`.
    ///
    /// The first caller on each node is given `len` zero bytes to `fill`, and the others wait. If
    /// it fails or dies, the next one fills them. Later calls get the same bytes, and do not call
    /// `fill`. `fill` must not close the job's inherited descriptors or copies of them, since that
    /// releases the lock that the others wait for.
    ///
    /// # Errors
    /// Those of `fill`; or if nothing was inherited, `len` is more than the node's arena or not that
    /// of the copy, or the pages cannot be had on the node.
    pub fn inherited<E: From<PoolError>>(
        backend: Arc<dyn Backend>,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let (descriptor, mut memory) = nearest(&*backend)?;
        let (needed, available) = (ByteSize(len as u64), ByteSize(memory.arenas[0].bytes));
        if needed > available {
            return Err(PoolError::PastArena { needed, available }.into());
        }
        let in_pages = needed.0.max(1).next_multiple_of(memory.page_bytes());
        memory.arenas[0].bytes = in_pages;
        // A file of huge pages cannot end within one.
        let file_len = memory.reserved_page().map_or(needed.0, |_| in_pages);

        let _opening = lock(&OPENING);
        let file = file::reopen(descriptor, NAME)?;
        let whole_file = file::range(F_WRLCK, 0, 0);
        file::wait_for(|| fcntl(&file, FcntlArg::F_SETLKW(&whole_file)))?;
        let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
        let sealed = fcntl(&file, FcntlArg::F_GET_SEALS).map_err(failed)?;
        if !SealFlag::from_bits_retain(sealed).contains(seals) {
            // An earlier filler may have left something.
            file.set_len(0).map_err(failed)?;
            let topology = backend.topology(Devices::Skip).map_err(PoolError::from)?;
            backing::require_room(&*backend, &topology, &memory)?;
            file.set_len(in_pages).map_err(failed)?;
            // A file cannot be sealed while any process has a mapping that could write it.
            let mapping = file::map_on_node(&backend, &topology, &file, &memory, false)?;
            // SAFETY: the bytes are mapped, and others touch the file only under its lock.
            fill(unsafe {
                std::slice::from_raw_parts_mut(mapping.pointer(mapping.start()).as_ptr(), len)
            })?;
            drop(mapping);
            file.set_len(file_len).map_err(failed)?;
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(failed)?;
        }
        if file.metadata().map_err(failed)?.len() != file_len {
            return Err(PoolError::Invalid(
                "the job has one replica on each node, and an earlier call gave it another length",
            )
            .into());
        }
        // Before Linux 6.7, a sealed file can be mapped as shared only if it was opened to read.
        let file = File::open(file::path_of(descriptor)).map_err(failed)?;
        // SAFETY: the seals keep the file from changing or shrinking.
        let map = unsafe { MmapOptions::new().populate().map(&file) };
        Ok(Self {
            map: map.map_err(PoolError::unmappable(in_pages))?,
            len,
        })
    }
}

/// The replica whose arena serves the caller's CPU, or else the task's first.
fn nearest(backend: &dyn Backend) -> Result<(i32, Layout), PoolError> {
    let (replicas, cpu) = (
        Inheritance::of_this_process()?.replicas,
        backend.current_cpu().ok(),
    );
    let is_far = |(_, memory): &(i32, Layout)| {
        !(memory.arenas.iter()).any(|arena| cpu.is_some_and(|cpu| arena.cpus.contains(cpu)))
    };
    let nearest = replicas.into_iter().min_by_key(is_far).ok_or_else(|| {
        not_inherited("it names no replica; start this program with `pinfold run --arenas SIZE --arena-per replica`")
    })?;
    inner::validate(&nearest.1)?;
    Ok(nearest)
}

impl Deref for SharedReplica {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[..self.len]
    }
}

impl AsRef<[u8]> for SharedReplica {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
