//! A job's own entry and FIFO: writing them, restoring them, and sleeping until the job is woken.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::Mode;
use pinfold_placement::Plan;

use super::directory::{Directory, FileKind, open};
use super::record::{Id, MAX_RECORD_BYTES, Record};
use super::snapshot::{LiveEntry, Snapshot};
use super::{LedgerFileError, Result, version1};

/// How often a sleeping job touches its entry, to show that it is not stopped.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
/// Anyone can write to a job's FIFO, so wakeups are limited to one in this time.
const MIN_WAKEUP_INTERVAL: Duration = Duration::from_millis(5);

/// One job's files in a ledger. Dropping this removes them.
#[derive(Debug)]
pub(super) struct OwnFiles {
    pub(super) directory: Directory,
    pub(super) record: Record,
    /// The plan's JSON, which follows the record in the entry.
    plan: Vec<u8>,
    /// The length of the entry as written, to detect truncation.
    entry_len: u64,
    entry: Option<File>,
    fifo: Option<File>,
    /// A duplicate of `fifo` without close-on-exec, for children to inherit.
    inheritable_fifo: Option<OwnedFd>,
    /// The entry stays when this is dropped.
    pub(super) persistent: bool,
    /// Someone has released the job from outside, so its entry must not be written again.
    released: bool,
    last_wakeup: Option<Instant>,
    last_heartbeat: Instant,
    /// The next older sleeping job of the same user. While that one has a heartbeat, this job
    /// leaves scanning to it. So only each user's oldest sleeping job scans once a second.
    watcher: Option<Id>,
    /// The ledger's fingerprint when this job last scanned it in a heartbeat.
    last_fingerprint: Option<u64>,
}

/// Why [`OwnFiles::sleep`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wakeup {
    Notified,
    Stop,
    Timeout,
}

impl OwnFiles {
    /// No file exists until [`publish`](Self::publish).
    pub(super) fn new(directory: Directory, record: Record) -> Self {
        Self {
            directory,
            record,
            plan: Vec::new(),
            entry_len: 0,
            entry: None,
            fifo: None,
            inheritable_fifo: None,
            persistent: false,
            released: false,
            last_wakeup: None,
            last_heartbeat: Instant::now(),
            watcher: None,
            last_fingerprint: None,
        }
    }

    pub(super) fn is_published(&self) -> bool {
        self.entry.is_some()
    }

    /// Atomically replaces the entry with the present record.
    pub(super) fn publish(&mut self, plan: Option<&Plan>) -> Result<()> {
        let mut write = || {
            self.plan = plan
                .map(serde_json::to_vec)
                .transpose()?
                .unwrap_or_default();
            self.write()
        };
        write().map_err(|error| LedgerFileError::io(&self.directory.path, error))
    }

    fn write(&mut self) -> io::Result<()> {
        let (directory, record) = (&self.directory, &mut self.record);
        if self.released {
            return Ok(());
        }
        if !self.fifo.as_ref().is_some_and(is_linked) {
            if directory.is_custom {
                fs::create_dir_all(directory.parent())?;
            }
            (record.fifo, self.entry_len) = (Id::new(), 0);
            self.fifo = Some(directory.make_fifo(&record.fifo)?);
        }
        if version1::should_upgrade(directory) {
            // In a sticky directory only the file's owner can do this. Failing is harmless, since
            // the old file has no live job.
            let _ = directory.replace(&directory.path, version1::VERSION_2_FILE);
        }
        let line = serde_json::to_vec(record)?;
        if line.len() >= MAX_RECORD_BYTES {
            return Err(io::Error::other(
                "the job's entry is past the limit of 64 KiB",
            ));
        }
        let text = [&line[..], b"\n", &self.plan].concat();
        let entry = directory.replace(&directory.file(&record.id, FileKind::Entry), &text)?;
        self.entry_len = text.len() as u64;
        self.released = self.entry.replace(entry).as_ref().is_some_and(is_released);
        if self.released {
            directory.remove(record);
        }
        Ok(())
    }

    /// Removes the entry and keeps the FIFO. The next entry will have a new id.
    pub(super) fn withdraw(&mut self) {
        self.directory.remove(&self.record);
        (self.entry, self.record.id) = (None, Id::new());
    }

    /// Writes the files again if they have been deleted or truncated, unless the job was released.
    fn repair(&mut self) -> io::Result<()> {
        let Some(entry) = &self.entry else {
            return Ok(());
        };
        self.released |= is_released(entry);
        let is_intact = |entry: fs::Metadata| entry.nlink() > 0 && entry.len() == self.entry_len;
        if entry.metadata().is_ok_and(is_intact) && self.fifo.as_ref().is_some_and(is_linked) {
            return Ok(());
        }
        // Other jobs did not see this one meanwhile, so make the next heartbeat scan and wake them.
        self.watcher = None;
        self.last_fingerprint = None;
        // Another user may have created a file of that name meanwhile. Use a new id next time.
        let taken = |error: &io::Error| error.kind() == ErrorKind::PermissionDenied;
        self.write().inspect_err(|error| {
            if taken(error) {
                self.record.id = Id::new();
            }
        })
    }

    pub(super) fn is_released(&self) -> bool {
        self.released
    }

    pub(super) fn keep_across_exec(&mut self) -> io::Result<()> {
        self.inheritable_fifo = self.fifo.as_ref().map(nix::unistd::dup).transpose()?;
        Ok(())
    }

    /// Sleeps until the FIFO is written to, `stop` is readable or `timeout` has passed. Then it
    /// repairs the files, and makes a heartbeat if one is due.
    pub(super) fn sleep(&mut self, stop: Option<BorrowedFd>, timeout: Duration) -> Wakeup {
        let fifo = self
            .fifo
            .iter()
            .map(|fifo| PollFd::new(fifo.as_fd(), PollFlags::POLLIN));
        let mut fds: Vec<_> = stop
            .iter()
            .map(|stop| PollFd::new(*stop, PollFlags::POLLIN))
            .chain(fifo)
            .collect();
        let milliseconds = timeout.as_nanos().div_ceil(1_000_000);
        // An error means that a signal interrupted the sleep, which counts as a timeout.
        let _ = poll(
            &mut fds,
            milliseconds.try_into().unwrap_or(PollTimeout::NONE),
        );
        let wakeup = match fds.iter().position(|fd| fd.any() != Some(false)) {
            Some(0) if stop.is_some() => return Wakeup::Stop,
            Some(_) => Wakeup::Notified,
            None => Wakeup::Timeout,
        };
        if let (Wakeup::Notified, Some(mut fifo)) = (wakeup, self.fifo.as_ref()) {
            let since = self
                .last_wakeup
                .map_or(MIN_WAKEUP_INTERVAL, |at| at.elapsed());
            std::thread::sleep(MIN_WAKEUP_INTERVAL.saturating_sub(since));
            let _ = fifo.read(&mut [0; 4096]);
            self.last_wakeup = Some(Instant::now());
        }
        // A failed repair is tried again after the next sleep.
        let _ = self.repair();
        if self.record.needs_wakeups() && self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.heartbeat();
        }
        wakeup
    }

    /// Touches the entry. A job without a watcher also scans, and wakes the others if the ledger
    /// has changed, since a killed job wakes nobody.
    fn heartbeat(&mut self) {
        self.last_heartbeat = Instant::now();
        self.entry
            .iter()
            .for_each(|entry| _ = entry.set_modified(SystemTime::now()));
        if self
            .watcher
            .as_ref()
            .is_some_and(|watcher| self.directory.is_responsive(watcher))
        {
            return;
        }
        let Ok(snapshot) = self.directory.scan() else {
            return;
        };
        self.choose_watcher(&snapshot);
        let state = Some(snapshot.fingerprint());
        if std::mem::replace(&mut self.last_fingerprint, state) != state {
            snapshot.wake_sleepers(&self.directory);
        }
    }

    /// Chooses the job that scans the ledger on behalf of this one.
    pub(super) fn choose_watcher(&mut self, snapshot: &Snapshot) {
        let can_watch = |other: &&LiveEntry| {
            let is_sleeper = other.responsive && other.record.needs_wakeups();
            is_sleeper && other.user == snapshot.user && other.record.id < self.record.id
        };
        let watcher = snapshot.entries.iter().rfind(can_watch);
        self.watcher = watcher.map(|watcher| watcher.record.id.clone());
    }
}

impl Drop for OwnFiles {
    fn drop(&mut self) {
        if self.fifo.is_none() {
            return;
        }
        if !self.persistent {
            let _ = fs::remove_file(self.directory.file(&self.record.id, FileKind::Entry));
        }
        let _ = fs::remove_file(self.directory.file(&self.record.fifo, FileKind::Fifo));
        if !self.persistent {
            self.directory.scan_and_wake();
        }
    }
}

impl Directory {
    /// Scans the ledger and wakes the jobs that a change may concern. Any job that this misses is
    /// woken after the next heartbeat.
    pub(super) fn scan_and_wake(&self) {
        if let Ok(snapshot) = self.scan() {
            snapshot.wake_sleepers(self);
        }
    }

    /// Removes a job's entry for good. Making it read-only first tells the job's keeper, which has
    /// it open, not to write it again.
    pub(super) fn revoke(&self, id: &Id) -> io::Result<()> {
        let path = self.file(id, FileKind::Entry);
        open(&path, OFlag::O_RDONLY)?.set_permissions(Permissions::from_mode(0o444))?;
        fs::remove_file(path)
    }

    /// The FIFO is opened before it gets its final name, so no scan finds it without a reader.
    fn make_fifo(&self, id: &Id) -> io::Result<File> {
        self.create_and_rename(&self.file(id, FileKind::Fifo), |temporary| {
            nix::unistd::mkfifo(temporary, Mode::S_IRUSR | Mode::S_IWUSR)?;
            let fifo = open(temporary, OFlag::O_RDWR)?;
            fifo.set_permissions(Permissions::from_mode(0o622))
                .map(|()| fifo)
        })
    }

    /// Atomically replaces `path` with a file that holds `text` and is world-readable, whatever the
    /// umask.
    pub(super) fn replace(&self, path: &Path, text: &[u8]) -> io::Result<File> {
        self.create_and_rename(path, |temporary| {
            let mut file = open(temporary, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(text).map(|()| file)
        })
    }

    /// Calls `make` with a temporary path, and renames the result to `path`. If the caller is
    /// stopped in between, a scan may remove the temporary file as stale, so this retries.
    fn create_and_rename(
        &self,
        path: &Path,
        make: impl Fn(&Path) -> io::Result<File>,
    ) -> io::Result<File> {
        let attempt = || {
            let temporary = self.file(&Id::new(), FileKind::Temporary);
            let placed =
                make(&temporary).and_then(|file| fs::rename(&temporary, path).map(|()| file));
            placed.inspect_err(|_| _ = fs::remove_file(&temporary))
        };
        let was_removed = |error: &io::Error| error.kind() == ErrorKind::NotFound;
        let placed = (0..8)
            .map(|_| attempt())
            .find(|made| !made.as_ref().is_err_and(was_removed));
        placed.unwrap_or_else(attempt)
    }
}

fn is_released(entry: &File) -> bool {
    entry
        .metadata()
        .is_ok_and(|entry| entry.nlink() == 0 && entry.permissions().readonly())
}

fn is_linked(file: &File) -> bool {
    file.metadata().is_ok_and(|file| file.nlink() > 0)
}
