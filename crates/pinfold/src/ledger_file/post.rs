//! A job's own files: writing them, keeping them there, and listening to its bell.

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

use super::directory::{Directory, Part, open};
use super::record::{Id, LONGEST_RECORD, Record};
use super::snapshot::{Seen, Snapshot};
use super::{LedgerFileError, Result, version1};

/// How often a job that listens shows that it is not stopped.
pub(super) const BEAT: Duration = Duration::from_secs(1);
/// However often its bell rings, a job answers no more often than this.
const QUIET: Duration = Duration::from_millis(5);

/// Dropping it removes the files.
#[derive(Debug)]
pub(super) struct Post {
    pub(super) directory: Directory,
    pub(super) record: Record,
    /// What follows the record in the entry.
    plan: Vec<u8>,
    /// The length of the entry.
    written: u64,
    entry: Option<File>,
    bell: Option<File>,
    /// The bell again, for children to inherit.
    heirloom: Option<OwnedFd>,
    /// The entry stays when this is dropped.
    pub(super) lasting: bool,
    released: bool,
    answered: Option<Instant>,
    beaten: Instant,
    /// The youngest older job of the same user that listens. A holder that is killed rings no bell,
    /// so the job that has none of these looks for itself and for all that follow it.
    elder: Option<Id>,
    /// The state of the ledger when it last did.
    announced: Option<u64>,
}

/// Why [`Post::listen`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heard {
    Bell,
    Stop,
    Nothing,
}

impl Post {
    /// It makes no file yet.
    pub(super) fn new(directory: Directory, record: Record) -> Self {
        Self {
            directory,
            record,
            plan: Vec::new(),
            written: 0,
            entry: None,
            bell: None,
            heirloom: None,
            lasting: false,
            released: false,
            answered: None,
            beaten: Instant::now(),
            elder: None,
            announced: None,
        }
    }

    pub(super) fn is_published(&self) -> bool {
        self.entry.is_some()
    }

    /// Replaces the entry with the record, in one step.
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
        if !self.bell.as_ref().is_some_and(has_a_name) {
            if directory.own {
                fs::create_dir_all(directory.parent())?;
            }
            (record.bell, self.written) = (Id::new(), 0);
            self.bell = Some(directory.make_bell(&record.bell)?);
        }
        if version1::is_spent(directory) {
            // Where only its owner may replace it, it does no harm as it is.
            let _ = directory.replace(&directory.path, version1::SUCCESSOR);
        }
        let line = serde_json::to_vec(record)?;
        if line.len() >= LONGEST_RECORD {
            return Err(io::Error::other(
                "the job's entry is past the limit of 64 KiB",
            ));
        }
        let text = [&line[..], b"\n", &self.plan].concat();
        let entry = directory.replace(&directory.file(&record.id, Part::Entry), &text)?;
        self.written = text.len() as u64;
        self.released = self.entry.replace(entry).as_ref().is_some_and(is_released);
        if self.released {
            directory.remove(record);
        }
        Ok(())
    }

    /// Removes the entry, and keeps the bell. The next entry will have another name.
    pub(super) fn withdraw(&mut self) {
        self.directory.remove(&self.record);
        (self.entry, self.record.id) = (None, Id::new());
    }

    /// Writes the files again if they have been removed or cut, unless the job has been released.
    fn repair(&mut self) -> io::Result<()> {
        let Some(entry) = &self.entry else {
            return Ok(());
        };
        self.released |= is_released(entry);
        let whole = |entry: fs::Metadata| entry.nlink() > 0 && entry.len() == self.written;
        if entry.metadata().is_ok_and(whole) && self.bell.as_ref().is_some_and(has_a_name) {
            return Ok(());
        }
        // What was decided while it was missing must be decided again.
        self.elder = None;
        self.announced = None;
        // Another user may have taken the name meanwhile.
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
        self.heirloom = self.bell.as_ref().map(nix::unistd::dup).transpose()?;
        Ok(())
    }

    /// Sleeps until the bell rings, `stop` is readable or `patience` has passed.
    pub(super) fn listen(&mut self, stop: Option<BorrowedFd>, patience: Duration) -> Heard {
        let bell = self
            .bell
            .iter()
            .map(|bell| PollFd::new(bell.as_fd(), PollFlags::POLLIN));
        let mut fds: Vec<_> = stop
            .iter()
            .map(|stop| PollFd::new(*stop, PollFlags::POLLIN))
            .chain(bell)
            .collect();
        let milliseconds = patience.as_nanos().div_ceil(1_000_000);
        // If it fails, a signal has cut it short.
        let _ = poll(
            &mut fds,
            milliseconds.try_into().unwrap_or(PollTimeout::NONE),
        );
        let heard = match fds.iter().position(|fd| fd.any() != Some(false)) {
            Some(0) if stop.is_some() => return Heard::Stop,
            Some(_) => Heard::Bell,
            None => Heard::Nothing,
        };
        if let (Heard::Bell, Some(mut bell)) = (heard, self.bell.as_ref()) {
            let since = self.answered.map_or(QUIET, |answered| answered.elapsed());
            std::thread::sleep(QUIET.saturating_sub(since));
            let _ = bell.read(&mut [0; 4096]);
            self.answered = Some(Instant::now());
        }
        // What fails here is tried again next time.
        let _ = self.repair();
        if self.record.listens() && self.beaten.elapsed() >= BEAT {
            self.beat();
        }
        heard
    }

    fn beat(&mut self) {
        self.beaten = Instant::now();
        self.entry
            .iter()
            .for_each(|entry| _ = entry.set_modified(SystemTime::now()));
        if self
            .elder
            .as_ref()
            .is_some_and(|elder| self.directory.is_awake(elder))
        {
            return;
        }
        let Ok(snapshot) = self.directory.look() else {
            return;
        };
        self.follow(&snapshot);
        let state = Some(snapshot.fingerprint());
        if std::mem::replace(&mut self.announced, state) != state {
            snapshot.ring_waiters(&self.directory);
            snapshot.ring_shared(&self.directory);
        }
    }

    /// Chooses the job that looks out for this one.
    pub(super) fn follow(&mut self, snapshot: &Snapshot) {
        let is_elder = |other: &&Seen| {
            let listens = other.awake && other.record.listens();
            listens && other.user == snapshot.user && other.record.id < self.record.id
        };
        let elder = snapshot.entries.iter().rfind(is_elder);
        self.elder = elder.map(|elder| elder.record.id.clone());
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        if self.bell.is_none() {
            return;
        }
        if !self.lasting {
            let _ = fs::remove_file(self.directory.file(&self.record.id, Part::Entry));
        }
        let _ = fs::remove_file(self.directory.file(&self.record.bell, Part::Bell));
        if !self.lasting {
            self.directory.announce();
        }
    }
}

impl Directory {
    /// Tells those who listen that a job has gone. Whom this misses, a beat reaches.
    pub(super) fn announce(&self) {
        if let Ok(snapshot) = self.look() {
            snapshot.ring_waiters(self);
            snapshot.ring_shared(self);
        }
    }

    /// Removes a job's entry, in a way that tells its launcher not to write it again.
    pub(super) fn revoke(&self, id: &Id) -> io::Result<()> {
        let path = self.file(id, Part::Entry);
        open(&path, OFlag::O_RDONLY)?.set_permissions(Permissions::from_mode(0o444))?;
        fs::remove_file(path)
    }

    /// It gets its name only once it is open, so it never looks abandoned.
    fn make_bell(&self, id: &Id) -> io::Result<File> {
        self.draft(&self.file(id, Part::Bell), |draft| {
            nix::unistd::mkfifo(draft, Mode::S_IRUSR | Mode::S_IWUSR)?;
            let bell = open(draft, OFlag::O_RDWR)?;
            bell.set_permissions(Permissions::from_mode(0o622))
                .map(|()| bell)
        })
    }

    /// Gives `path` the contents `text`, for all to read whatever the umask.
    pub(super) fn replace(&self, path: &Path, text: &[u8]) -> io::Result<File> {
        self.draft(path, |draft| {
            let mut file = open(draft, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(text).map(|()| file)
        })
    }

    /// Has `make` make a file, and moves that to `path`. If the caller is stopped meanwhile, the
    /// draft may be swept away, so it tries again.
    fn draft(&self, path: &Path, make: impl Fn(&Path) -> io::Result<File>) -> io::Result<File> {
        let attempt = || {
            let draft = self.file(&Id::new(), Part::Draft);
            let placed = make(&draft).and_then(|file| fs::rename(&draft, path).map(|()| file));
            placed.inspect_err(|_| _ = fs::remove_file(&draft))
        };
        let swept = |error: &io::Error| error.kind() == ErrorKind::NotFound;
        let placed = (0..8)
            .map(|_| attempt())
            .find(|made| !made.as_ref().is_err_and(swept));
        placed.unwrap_or_else(attempt)
    }
}

fn is_released(entry: &File) -> bool {
    entry
        .metadata()
        .is_ok_and(|entry| entry.nlink() == 0 && entry.permissions().readonly())
}

fn has_a_name(file: &File) -> bool {
    file.metadata().is_ok_and(|file| file.nlink() > 0)
}
