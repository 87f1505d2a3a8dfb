//! Detecting a live job whose entry has been deleted, as by a cleaner of `/dev/shm`.
//!
//! A job's keeper holds a read lock on one byte of the ledger's directory. The lock blocks nobody,
//! and nobody can delete it. A lock without an entry means that the keeper is about to write the
//! entry again, so a new job waits for that.

use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, off_t};

use super::Result;
use super::directory::Directory;
use super::record::Id;
use super::snapshot::Snapshot;

/// How long to wait for a missing entry. Its keeper may be stopped, or the file system full.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(1);
/// A lock's offset is a hash of the ledger's name followed by a hash of the job's id, each of this
/// many bits.
const HASH_BITS: u32 = off_t::BITS / 2 - 1;

/// The lock is held until this is dropped or the process dies.
#[derive(Debug)]
pub(super) struct PresenceLock {
    pub(super) id: Id,
    _directory: Option<File>,
}

impl Directory {
    /// On a file system without locks this succeeds, but no other job sees a lock.
    pub(super) fn lock_presence(&self, id: &Id) -> PresenceLock {
        let offset = self.offset(id);
        let lock = lock(libc::F_RDLCK, offset..offset + 1);
        let directory = File::open(self.parent()).ok();
        PresenceLock {
            id: id.clone(),
            _directory: directory.filter(|file| fcntl(file, FcntlArg::F_OFD_SETLK(&lock)).is_ok()),
        }
    }

    /// As [`scan`](Self::scan), but first waits up to a second for deleted entries to come back.
    pub(super) fn scan_after_repairs(&self) -> Result<Snapshot> {
        let start = Instant::now();
        loop {
            let snapshot = self.scan()?;
            if !self.has_lock_without_entry(&snapshot) || start.elapsed() >= REPAIR_TIMEOUT {
                return Ok(snapshot);
            }
            std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 4));
        }
    }

    /// Asks the kernel whether anyone holds a lock in a gap between the known entries' offsets.
    fn has_lock_without_entry(&self, snapshot: &Snapshot) -> bool {
        let Ok(directory) = File::open(self.parent()) else {
            return false;
        };
        let is_locked = |gap| {
            let mut lock = lock(libc::F_WRLCK, gap);
            fcntl(&directory, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
                && i32::from(lock.l_type) != libc::F_UNLCK
        };
        let entries = snapshot.entries.iter();
        let mut known: Vec<_> = entries.map(|live| self.offset(&live.record.id)).collect();
        known.sort_unstable();
        let Range { start, end } = self.offsets();
        let starts = [start].into_iter().chain(known.iter().map(|at| at + 1));
        let gaps = starts.zip(known.iter().chain([&end]));
        gaps.filter(|&(start, &end)| start < end)
            .any(|(start, &end)| is_locked(start..end))
    }

    /// The offsets that this ledger uses. Other ledgers may share its directory.
    fn offsets(&self) -> Range<off_t> {
        let start = hash(self.path.file_name().unwrap_or_default().as_bytes()) << HASH_BITS;
        start..start + (1 << HASH_BITS)
    }

    fn offset(&self, Id(id): &Id) -> off_t {
        self.offsets().start + hash(id.as_bytes())
    }
}

/// A hash of [`HASH_BITS`] bits that is the same in every build, unlike std's.
fn hash(bytes: &[u8]) -> off_t {
    (crc32fast::hash(bytes) >> (u32::BITS - HASH_BITS)) as off_t
}

fn lock(kind: libc::c_int, bytes: Range<off_t>) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    }
}
