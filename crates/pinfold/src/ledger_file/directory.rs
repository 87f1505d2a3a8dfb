//! Scanning a ledger's files. Any user may have written them, so they are untrusted input.
//!
//! | file | what it is |
//! | --- | --- |
//! | `NAME.ID.job` | a job's entry |
//! | `NAME.ID.bell` | a job's FIFO, which only its user can read and anyone can write |
//! | `NAME.ID.new` | either of those, before it is renamed into place |
//!
//! Every file has its own random id, so no other user can predict a name and create it first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::sys::utsname::uname;
use pinfold_placement::Plan;

use super::holder::FifoState;
use super::record::{Id, MAX_RECORD_BYTES, Record, VERSION};
use super::snapshot::{LiveEntry, Snapshot};
use super::{Damage, LedgerFile, LedgerFileError, ROOT, Result, version1};

/// A job whose entry has had no heartbeat for this long counts as stopped.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(2500);
/// The most bytes read of one user's entries. Each entry counts as at least [`MIN_ENTRY_BYTES`].
const MAX_BYTES_PER_USER: usize = 16 << 20;
const MIN_ENTRY_BYTES: usize = 2 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileKind {
    Entry,
    Fifo,
    /// An entry or a FIFO that has not been renamed into place yet.
    Temporary,
}

impl FileKind {
    const ALL: [Self; 3] = [Self::Entry, Self::Fifo, Self::Temporary];

    fn extension(self) -> &'static str {
        match self {
            Self::Entry => "job",
            Self::Fifo => "bell",
            Self::Temporary => "new",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Directory {
    /// The ledger's path, absolute and with links resolved, so that all its users find the same
    /// entries.
    pub(super) path: PathBuf,
    /// True for any ledger but the machine's. Such a ledger also has a file at `path` itself, and
    /// its files may survive a reboot or come from another host.
    pub(super) is_custom: bool,
    pub(super) user: u32,
    pub(super) host: String,
    pub(super) boot: String,
}

/// The result of reading one entry.
enum ReadOutcome {
    Nothing,
    Job(Box<LiveEntry>),
    Damaged { user: u32, problem: String },
}

impl Directory {
    pub(super) fn of(ledger: &LedgerFile) -> Result<Self> {
        let (path, is_custom) = (ledger.path(), !ledger.is_machine_wide());
        let resolved = is_custom.then(|| fs::canonicalize(path).ok()).flatten();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let host = uname().map(|names| names.nodename().to_string_lossy().into_owned());
        Ok(Self {
            path: (resolved.map_or_else(|| path::absolute(path), Ok))
                .map_err(|error| LedgerFileError::io(path, error))?,
            is_custom,
            user: nix::unistd::geteuid().as_raw(),
            host: host.unwrap_or_default(),
            boot: boot.unwrap_or_default().trim().to_owned(),
        })
    }

    pub(super) fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn file(&self, Id(id): &Id, kind: FileKind) -> PathBuf {
        self.beside(&format!("{id}.{}", kind.extension()))
    }

    /// The ledger's path with one more extension.
    pub(super) fn beside(&self, extension: &str) -> PathBuf {
        let mut name = self.path.file_name().unwrap_or_default().to_owned();
        name.push(format!(".{extension}"));
        self.path.with_file_name(name)
    }

    /// Reads the live entries. Removes the files of dead jobs where the caller is allowed to.
    pub(super) fn scan(&self) -> Result<Snapshot> {
        self.rescan(&Snapshot::new(self.user))
    }

    /// As [`scan`](Self::scan), but reuses the confirmed exclusive jobs of `before`, since their
    /// entries never change. Some of those jobs may have died meanwhile.
    pub(super) fn rescan(&self, before: &Snapshot) -> Result<Snapshot> {
        let unchanging = before.entries.iter().filter(|live| live.record.is_final());
        let unchanging: BTreeMap<_, _> = unchanging.map(|live| (&live.record.id, live)).collect();
        let mut snapshot = Snapshot::new(self.user);
        if self.is_custom {
            snapshot.entries = version1::jobs(self)?;
        }
        let mut bytes_read = BTreeMap::new();
        let files = self.files();
        let mut files = files.map_err(|error| LedgerFileError::io(self.parent(), error))?;
        while let Some((kind, id)) = files.pop_first() {
            let path = self.file(&id, kind);
            if kind != FileKind::Entry {
                self.remove_if_stale(kind, &path);
                continue;
            }
            let found = match unchanging.get(&id) {
                Some(&live) => {
                    *bytes_read.entry(live.user).or_default() += live.counted_bytes;
                    Ok(ReadOutcome::Job(Box::new(live.clone())))
                }
                None => self.read_entry(&id, &path, &mut bytes_read),
            };
            match found.map_err(|error| LedgerFileError::io(&path, error))? {
                ReadOutcome::Nothing => {}
                ReadOutcome::Job(live)
                    if self.is_of_this_boot(&live.record.host, &live.record.boot)? =>
                {
                    files.remove(&(FileKind::Fifo, live.record.fifo.clone()));
                    snapshot.entries.push(*live);
                }
                ReadOutcome::Job(live) => self.remove(&live.record),
                ReadOutcome::Damaged { user, problem } => {
                    snapshot.damaged.push(Damage {
                        path,
                        user,
                        problem,
                    });
                }
            }
        }
        Ok(snapshot)
    }

    /// Whether an entry was written since the last boot. Fails for an entry of another host. The
    /// boot id is compared first, since containers on one machine have different host names.
    pub(super) fn is_of_this_boot(&self, host: &str, boot: &str) -> Result<bool> {
        match !self.is_custom || boot == self.boot {
            false if host != self.host => Err(LedgerFileError::OtherHost {
                path: self.path.clone(),
                host: host.to_owned(),
            }),
            current => Ok(current),
        }
    }

    /// The ledger's files, entries first.
    fn files(&self) -> io::Result<BTreeSet<(FileKind, Id)>> {
        let stem = self.path.file_name().unwrap_or_default().as_bytes();
        let parse = |name: &[u8]| {
            let (id, extension) = str::from_utf8(name.strip_prefix(stem)?)
                .ok()?
                .rsplit_once('.')?;
            let kind = FileKind::ALL
                .into_iter()
                .find(|kind| kind.extension() == extension)?;
            Some((kind, Id::parse(id.strip_prefix('.')?)?))
        };
        let mut files = BTreeSet::new();
        match pinfold_os_linux::list_at_once(self.parent(), |name| files.extend(parse(name))) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(files),
        }
    }

    /// Reads one entry, and adds its size to its user's total in `bytes_read`.
    fn read_entry(
        &self,
        id: &Id,
        path: &Path,
        bytes_read: &mut BTreeMap<u32, usize>,
    ) -> io::Result<ReadOutcome> {
        let damaged = |user, problem: &str| {
            Ok(ReadOutcome::Damaged {
                user,
                problem: problem.to_owned(),
            })
        };
        loop {
            let file = match open(path, OFlag::O_RDONLY) {
                Ok(file) => file,
                Err(Errno::ENOENT) => return Ok(ReadOutcome::Nothing),
                Err(errno) if is_local_failure(errno) => return Err(errno.into()),
                Err(_) => match fs::symlink_metadata(path) {
                    Ok(link) => return damaged(link.uid(), "it is not a file that all can read"),
                    Err(_) => return Ok(ReadOutcome::Nothing),
                },
            };
            let metadata = file.metadata()?;
            let (user, mut line) = (metadata.uid(), Vec::new());
            let bytes_read = bytes_read.entry(user).or_default();
            if !metadata.is_file() {
                return damaged(user, "it is not a file that all can read");
            } else if *bytes_read >= MAX_BYTES_PER_USER {
                return damaged(user, "its user's entries are past the limit of 16 MiB");
            }
            BufReader::new((&file).take(MAX_RECORD_BYTES as u64 + 1))
                .read_until(b'\n', &mut line)?;
            let counted_bytes = line.len().max(MIN_ENTRY_BYTES);
            *bytes_read += counted_bytes;
            let record = match Record::parse(&line, id) {
                Ok(record) => record,
                Err(problem) => return damaged(user, &problem),
            };
            if record.holder.is_alive(self.fifo_state(&record.fifo, user)?) {
                let responsive = is_fresh(&metadata);
                return Ok(ReadOutcome::Job(Box::new(LiveEntry {
                    user,
                    record,
                    responsive,
                    counted_bytes,
                    plan: None,
                })));
            }
            // The job looks dead. But a job that outlives its launcher first replaces its entry and
            // then closes its FIFO. So if this file has been unlinked, read its replacement.
            if file.metadata()?.nlink() > 0 {
                self.remove(&record);
                return Ok(ReadOutcome::Nothing);
            }
        }
    }

    fn fifo_state(&self, id: &Id, user: u32) -> io::Result<FifoState> {
        match self.open_fifo(id, user) {
            Ok(_) => Ok(FifoState::Open),
            Err(Errno::ENXIO) => Ok(FifoState::NoReader),
            Err(errno) if is_local_failure(errno) => Err(errno.into()),
            Err(_) => Ok(FifoState::Missing),
        }
    }

    fn open_fifo(&self, id: &Id, user: u32) -> Result<File, Errno> {
        let fifo = open(&self.file(id, FileKind::Fifo), OFlag::O_WRONLY)?;
        let is_fifo = |file: Metadata| file.file_type().is_fifo() && file.uid() == user;
        fifo.metadata()
            .is_ok_and(is_fifo)
            .then_some(fifo)
            .ok_or(Errno::ENOENT)
    }

    /// Wakes a job's launcher.
    pub(super) fn wake(&self, job: &LiveEntry) {
        // If the FIFO is full, the launcher has a wakeup pending already.
        let _ = self
            .open_fifo(&job.record.fifo, job.user)
            .map(|mut fifo| fifo.write(b"!"));
    }

    /// Whether a job's entry has a recent heartbeat.
    pub(super) fn is_responsive(&self, id: &Id) -> bool {
        fs::symlink_metadata(self.file(id, FileKind::Entry)).is_ok_and(|entry| is_fresh(&entry))
    }

    /// Removes a FIFO or a temporary file that a killed process left behind. If the process was
    /// only slow, it makes a new temporary file.
    fn remove_if_stale(&self, kind: FileKind, path: &Path) {
        let is_stale = match kind {
            FileKind::Fifo => open(path, OFlag::O_WRONLY).is_err_and(|error| error == Errno::ENXIO),
            _ => fs::symlink_metadata(path).is_ok_and(|file| !is_fresh(&file)),
        };
        if is_stale {
            let _ = fs::remove_file(path);
        }
    }

    /// Removes a job's files. Those of another user stay until that user or root scans the ledger.
    pub(super) fn remove(&self, record: &Record) {
        let _ = fs::remove_file(self.file(&record.id, FileKind::Entry));
        // A forged entry can name another job's FIFO, so remove the FIFO only if it has no reader.
        self.remove_if_stale(FileKind::Fifo, &self.file(&record.fifo, FileKind::Fifo));
    }

    /// A job's whole plan. Parsing a plan can take any time, so only our own and root's are read.
    pub(super) fn plan(&self, record: &Record) -> Option<Plan> {
        (record.version == VERSION).then_some(())?;
        let file = open(&self.file(&record.id, FileKind::Entry), OFlag::O_RDONLY).ok()?;
        [self.user, ROOT]
            .contains(&file.metadata().ok()?.uid())
            .then_some(())?;
        let text = io::read_to_string(file.take(version1::MAX_FILE_SIZE.0)).ok()?;
        Plan::from_json(text.split_once('\n')?.1).ok()
    }
}

/// Opens a file without following a symbolic link or blocking on a FIFO.
pub(super) fn open(path: &Path, access: OFlag) -> Result<File, Errno> {
    let flags = access | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    nix::fcntl::open(path, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}

/// Whether an error is due to this process or the system, and not to the file. Skipping the entry
/// would then grant its CPUs twice.
fn is_local_failure(error: Errno) -> bool {
    [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM, Errno::EIO].contains(&error)
}

fn is_fresh(entry: &Metadata) -> bool {
    let since = |time| {
        SystemTime::now()
            .duration_since(time)
            .unwrap_or_else(|ahead| ahead.duration())
    };
    entry
        .modified()
        .is_ok_and(|time| since(time) < HEARTBEAT_TIMEOUT)
}
