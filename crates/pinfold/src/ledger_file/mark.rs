//! A sign of a kept job that no cleaner can remove: a read lock on one byte of the ledger's
//! directory. It excludes nobody. A mark without an entry says that the entry is about to be
//! written again, so a newcomer waits for that.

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

/// How long a missing entry is waited for. Its keeper may be stopped, or the file system full.
const PATIENCE: Duration = Duration::from_secs(1);
/// The high half of a mark's offset stands for the ledger, and the low half for the job.
const HALF: u32 = off_t::BITS / 2 - 1;

/// It lasts until it is dropped, or its process has died.
#[derive(Debug)]
pub(super) struct Mark {
    pub(super) id: Id,
    _directory: Option<File>,
}

impl Directory {
    /// Where the file system has no locks, the mark is seen by nobody.
    pub(super) fn mark(&self, id: &Id) -> Mark {
        let offset = self.offset(id);
        let lock = lock(libc::F_RDLCK, offset..offset + 1);
        let directory = File::open(self.parent()).ok();
        Mark {
            id: id.clone(),
            _directory: directory.filter(|file| fcntl(file, FcntlArg::F_OFD_SETLK(&lock)).is_ok()),
        }
    }

    /// As [`look`](Self::look), once the entries that have just been removed are back.
    pub(super) fn look_for_all(&self) -> Result<Snapshot> {
        let start = Instant::now();
        loop {
            let snapshot = self.look()?;
            if !self.has_a_mark_without_entry(&snapshot) || start.elapsed() >= PATIENCE {
                return Ok(snapshot);
            }
            std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 4));
        }
    }

    fn has_a_mark_without_entry(&self, snapshot: &Snapshot) -> bool {
        let Ok(directory) = File::open(self.parent()) else {
            return false;
        };
        let is_marked = |gap| {
            let mut lock = lock(libc::F_WRLCK, gap);
            fcntl(&directory, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
                && i32::from(lock.l_type) != libc::F_UNLCK
        };
        let entries = snapshot.entries.iter();
        let mut known: Vec<_> = entries.map(|seen| self.offset(&seen.record.id)).collect();
        known.sort_unstable();
        let Range { start, end } = self.offsets();
        let starts = [start].into_iter().chain(known.iter().map(|at| at + 1));
        let gaps = starts.zip(known.iter().chain([&end]));
        gaps.filter(|&(start, &end)| start < end)
            .any(|(start, &end)| is_marked(start..end))
    }

    /// Those of this ledger, which may share its directory with others.
    fn offsets(&self) -> Range<off_t> {
        let start = hash(self.path.file_name().unwrap_or_default().as_bytes()) << HALF;
        start..start + (1 << HALF)
    }

    fn offset(&self, Id(id): &Id) -> off_t {
        self.offsets().start + hash(id.as_bytes())
    }
}

/// [`HALF`] bits that every build agrees on.
fn hash(bytes: &[u8]) -> off_t {
    (crc32fast::hash(bytes) >> (u32::BITS - HALF)) as off_t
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
