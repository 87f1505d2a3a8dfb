//! Payload banks in a file that the tasks of a group share.
//!
//! The file holds the buffers, and after them a word for each. Its size is sealed, and its shape
//! comes from the launcher, so nothing that a member writes can lead another outside it.
//!
//! A member shows that it lives by a read lock on the byte at its index. The kernel releases that
//! lock when the member's last process ends. The launcher holds the locks of members yet to start.
//! The byte after all of those is the lock of the file's memory policy.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use pinfold_backend::Backend;
use pinfold_placement::{Arena, BankSet, Layout};
use pinfold_topo_model::{Devices, Topology};

use super::file::{self, failed};
use super::inheritance::{Inheritance, Membership, not_inherited};
use super::slots::{Claim, Slots};
use crate::PoolError;
use crate::mapping::Mapping;

const NAME: &str = "pinfold-bank";
/// The byte that a member locks while it sets the file's memory policy.
const POLICY_LOCK: usize = u16::MAX as usize + 1;
/// Multiplying by this odd number spreads consecutive numbers far apart.
const SCATTER: u32 = 0x9e37_79b9;

/// Where things are in the file.
#[derive(Clone, Copy)]
struct Geometry {
    buffers: usize,
    buffer_len: usize,
    /// The offset of the words, which starts a page.
    words: usize,
    bytes: u64,
}

impl Geometry {
    fn of(set: &BankSet) -> Result<Self, PoolError> {
        let buffers = set
            .banks
            .checked_mul(set.buffers)
            .filter(|&buffers| buffers > 0);
        let measure = |buffers: u32| {
            let words = (u64::from(buffers) * 8).next_multiple_of(Layout::BASE_PAGE);
            let bytes = set.bytes().checked_add(words)?;
            isize::try_from(bytes).ok()?;
            Some(Self {
                buffers: buffers as usize,
                buffer_len: set.buffer_bytes as usize,
                words: set.bytes() as usize,
                bytes,
            })
        };
        let fault = PoolError::Invalid("a set of banks has no buffers, or more than can be mapped");
        buffers.and_then(measure).ok_or(fault)
    }

    /// # Safety
    /// All of a bank's file must be mapped at `start` for `'a`.
    unsafe fn slots<'a>(self, start: *mut u8) -> Slots<'a> {
        // SAFETY: the words are aligned and in the file, and any bits are a value.
        Slots(unsafe {
            std::slice::from_raw_parts(start.add(self.words).cast::<AtomicU64>(), self.buffers)
        })
    }

    fn memory(self, set: &BankSet, best_effort: bool) -> Layout {
        let (mut memory, mut arena) = (Layout::default(), Arena::default());
        (arena.nodes, arena.bytes) = (set.node.into(), self.bytes);
        (memory.arenas, memory.best_effort) = (vec![arena], best_effort);
        memory
    }
}

fn lock_members(file: &File, kind: c_int, first: u16, count: usize) -> Result<(), PoolError> {
    let range = file::range(kind, first.into(), count);
    fcntl(file, FcntlArg::F_OFD_SETLK(&range))
        .map(drop)
        .map_err(failed)
}

/// Whether no other open file holds a member's lock. If the call fails, the member counts as alive.
fn has_ended(file: &File, member_index: u16) -> bool {
    let mut range = file::range(F_WRLCK, member_index.into(), 1);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut range)).is_ok() && c_int::from(range.l_type) == F_UNLCK
}

/// Runs `work` while no other member does. Placing the pages sets the file's policy several times
/// and reads it back, so two members that did so at once would fail each other's checks.
fn with_policy_lock<T>(file: &File, work: impl FnOnce() -> T) -> Result<T, PoolError> {
    let [locked, unlocked] = [F_WRLCK, F_UNLCK].map(|kind| file::range(kind, POLICY_LOCK, 1));
    file::wait_for(|| fcntl(file, FcntlArg::F_OFD_SETLKW(&locked)))?;
    let result = work();
    fcntl(file, FcntlArg::F_OFD_SETLK(&unlocked)).map_err(failed)?;
    Ok(result)
}

/// The launcher's file for a set, with every member's lock held.
pub(super) fn create(
    backend: &Arc<dyn Backend>,
    topology: &Topology,
    set: &BankSet,
    best_effort: bool,
) -> Result<File, PoolError> {
    let (geometry, file) = (Geometry::of(set)?, file::create(NAME, None)?);
    file.set_len(geometry.bytes).map_err(failed)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(failed)?;
    lock_members(&file, F_RDLCK, 0, set.tasks.len())?;
    file::map_on_node(
        backend,
        topology,
        &file,
        &geometry.memory(set, best_effort),
        false,
    )?;
    Ok(file)
}

/// Opens the file anew for a member, and moves the member's lock there from the launcher's file.
pub(super) fn admit(launchers: &File, set: &BankSet, member_index: u16) -> Result<File, PoolError> {
    let file = file::reopen(launchers.as_raw_fd(), NAME)?;
    if has_ended(&file, member_index) {
        // The task is restarted. Free the buffers of its last run, or its new lock would keep them.
        let (geometry, map) = (Geometry::of(set)?, MmapRaw::map_raw(&file).map_err(failed)?);
        // SAFETY: the file was made for this set, and its size is sealed.
        unsafe { geometry.slots(map.as_mut_ptr()) }.recover(|holder| holder == member_index);
    }
    lock_members(&file, F_RDLCK, member_index, 1)?;
    lock_members(launchers, F_UNLCK, member_index, 1)?;
    Ok(file)
}

/// The payload banks of this task's locality group: buffers of one size, on the group's node, that
/// pass from process to process without a copy. Clones share them.
///
/// Once it is mapped, no call waits for another member. What a member held when it ended, and what
/// was sent to it, comes back once no other buffer is free.
#[derive(Clone)]
pub struct SharedBank(Arc<Member>);

struct Member {
    mapping: Mapping,
    file: File,
    geometry: Geometry,
    tasks: Vec<u32>,
    member_index: u16,
    /// Mixed into handles, so that those of another bank are stale here.
    salt: u32,
    /// Where the next search for a free buffer starts.
    cursor: AtomicUsize,
}

/// Names a [`SharedBuffer`] that has been sent. Pass its number on by any means, such as a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferHandle(pub u64);

impl SharedBank {
    /// Maps the bank that this process has inherited from a [`SharedMemory`](super::SharedMemory).
    /// Members map it one at a time.
    ///
    /// # Errors
    /// If it has inherited none, or its pages cannot be had on their node.
    pub fn inherited(backend: Arc<dyn Backend>) -> Result<Self, PoolError> {
        let missing =
            || not_inherited("it names no banks; start this program with `pinfold run --banks`");
        let Membership {
            descriptor,
            set,
            member_index,
            best_effort,
        } = Inheritance::of_this_process()?.bank.ok_or_else(missing)?;
        let (geometry, file) = (Geometry::of(&set)?, file::reopen(descriptor, NAME)?);
        let facts = file.metadata().map_err(failed)?;
        if facts.len() != geometry.bytes || usize::from(member_index) >= set.tasks.len() {
            return Err(not_inherited(
                "it does not describe the banks that this process inherited",
            ));
        }
        // Lock our own descriptor too, since the program may close the inherited one.
        lock_members(&file, F_RDLCK, member_index, 1)?;
        let mut memory = geometry.memory(&set, best_effort);
        memory.prefault = true;
        let topology = backend.topology(Devices::Skip)?;
        let map = || file::map_on_node(&backend, &topology, &file, &memory, true);
        let mapping = with_policy_lock(&file, map)??;
        Ok(Self(Arc::new(Member {
            mapping,
            file,
            geometry,
            // Each member starts searching at a different buffer, so they seldom contend.
            cursor: (geometry.buffers / set.tasks.len() * usize::from(member_index)).into(),
            tasks: set.tasks,
            member_index,
            salt: (facts.ino() as u32).wrapping_mul(SCATTER),
        })))
    }

    /// The local ranks of its members, the group's leader first.
    pub fn tasks(&self) -> &[u32] {
        &self.0.tasks
    }

    /// The length of each buffer.
    pub fn buffer_len(&self) -> usize {
        self.0.geometry.buffer_len
    }

    /// Takes a buffer, which comes back when it is dropped. It holds what its last user left there.
    ///
    /// # Errors
    /// [`PoolError::BankEmpty`] if living members have them all.
    pub fn take(&self) -> Result<SharedBuffer, PoolError> {
        let Self(member) = self;
        let take = || {
            member
                .slots()
                .take(member.member_index, member.cursor.load(Relaxed))
        };
        let claim = take().or_else(|| {
            let mut living = BTreeSet::from([member.member_index]);
            member.slots().recover(|member_index| {
                let is_gone =
                    !living.contains(&member_index) && has_ended(&member.file, member_index);
                living.extend((!is_gone).then_some(member_index));
                is_gone
            });
            take()
        });
        let claim = claim.ok_or(PoolError::BankEmpty {
            buffers: member.geometry.buffers,
        })?;
        member.cursor.store(claim.index, Relaxed);
        Ok(self.buffer(claim))
    }

    /// Takes over a buffer that a member has [sent](SharedBuffer::send_to). A handle opens once,
    /// for any member that has it.
    ///
    /// # Errors
    /// [`PoolError::StaleHandle`] for any number but that of a buffer on its way.
    pub fn open(&self, handle: BufferHandle) -> Result<SharedBuffer, PoolError> {
        let (Self(member), index, generation) = (self, handle.0 as u32, (handle.0 >> 32) as u32);
        let claim = member.slots().open(
            member.member_index,
            index as usize,
            generation ^ member.handle_mask(index),
        );
        Ok(self.buffer(claim.ok_or(PoolError::StaleHandle)?))
    }

    fn buffer(&self, claim: Claim) -> SharedBuffer {
        SharedBuffer {
            claim,
            bank: self.clone(),
        }
    }
}

impl Member {
    /// What a handle's generation is XORed with. Neighbouring buffers often have the same
    /// generation, so without this a handle with a damaged index would open another message.
    fn handle_mask(&self, index: u32) -> u32 {
        self.salt ^ index.wrapping_mul(SCATTER)
    }

    fn slots(&self) -> Slots<'_> {
        // SAFETY: the mapping is of the whole file, whose size is sealed.
        unsafe {
            self.geometry
                .slots(self.mapping.pointer(self.mapping.start()).as_ptr())
        }
    }
}

impl fmt::Debug for SharedBank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBank")
            .field("tasks", &self.0.tasks)
            .field("buffer_len", &self.buffer_len())
            .finish_non_exhaustive()
    }
}

/// A buffer of a [`SharedBank`], which no other member has meanwhile.
///
/// After a `fork`, only one of the two processes may use or drop it: the first drop returns it.
#[derive(Debug)]
pub struct SharedBuffer {
    claim: Claim,
    bank: SharedBank,
}

impl SharedBuffer {
    /// Gives the buffer up to the member with this local rank, and gives the handle that
    /// [opens](SharedBank::open) it. It keeps its bytes until then, even if the sender ends, for as
    /// long as that member lives.
    ///
    /// # Errors
    /// If the rank is none of the bank's [`tasks`](SharedBank::tasks). The buffer is then returned
    /// to the bank.
    pub fn send_to(self, rank: u32) -> Result<BufferHandle, PoolError> {
        let member = &self.bank.0;
        let member_index = member
            .tasks
            .iter()
            .zip(0..=u16::MAX)
            .find(|&(&task, _)| task == rank);
        let (_, member_index) = member_index.ok_or(PoolError::Invalid(
            "a buffer can be sent only to a task of its own group",
        ))?;
        // The claim is stale from here on, so dropping it frees nothing.
        let generation = member.slots().send(self.claim, member_index);
        let index = self.claim.index as u32;
        let check = generation ^ member.handle_mask(index);
        Ok(BufferHandle(u64::from(check) << 32 | u64::from(index)))
    }

    fn bytes(&self) -> *mut [u8] {
        let Member {
            mapping, geometry, ..
        } = &*self.bank.0;
        let start = mapping.pointer(mapping.start() + self.claim.index * geometry.buffer_len);
        std::ptr::slice_from_raw_parts_mut(start.as_ptr(), geometry.buffer_len)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a claim's index is that of a buffer in the mapping, and only its holder writes there.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and only its holder reads there.
        unsafe { &mut *self.bytes() }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        self.bank.0.slots().release(self.claim);
    }
}
