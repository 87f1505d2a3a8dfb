//! The files of a ledger, and reading those that other users have written.
//!
//! For each job of the ledger `NAME` there is an entry, `NAME.ID.job`, and while it has a launcher
//! a bell, `NAME.ID.bell`. The bell is a named pipe that only its user can read. Anyone can open it
//! for writing, which tells whether the launcher lives, and write to it, which wakes the launcher.
//!
//! Every file has an id of its own, so no other user can foresee a name and take it first.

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

use super::holder::Bell;
use super::record::{Id, LONGEST_RECORD, Record, VERSION};
use super::snapshot::{Seen, Snapshot};
use super::{Damage, LedgerFile, LedgerFileError, ROOT, Result, version1};

/// A job that listens touches its entry every second. After this long it counts as stopped.
const SILENCE: Duration = Duration::from_millis(2500);
/// How much is read of one user's entries. Each counts as at least [`LEAST_ENTRY`].
const QUOTA: usize = 16 << 20;
const LEAST_ENTRY: usize = 2 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Entry,
    Bell,
    /// Either of the others, until it is ready.
    Draft,
}

impl Part {
    const ALL: [Self; 3] = [Self::Entry, Self::Bell, Self::Draft];

    fn extension(self) -> &'static str {
        match self {
            Self::Entry => "job",
            Self::Bell => "bell",
            Self::Draft => "new",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Directory {
    /// Absolute, and no link: all who reach one ledger must find the same entries.
    pub(super) path: PathBuf,
    /// A ledger of one's own also has a file of its name, and may outlast a reboot or be on the
    /// wrong host.
    pub(super) own: bool,
    pub(super) user: u32,
    pub(super) host: String,
    pub(super) boot: String,
}

/// What there is under one id.
enum Found {
    Nothing,
    Job(Box<Seen>),
    Damaged { user: u32, problem: String },
}

impl Directory {
    pub(super) fn of(ledger: &LedgerFile) -> Result<Self> {
        let (path, own) = (ledger.path(), !ledger.is_machines());
        let resolved = own.then(|| fs::canonicalize(path).ok()).flatten();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let host = uname().map(|names| names.nodename().to_string_lossy().into_owned());
        Ok(Self {
            path: (resolved.map_or_else(|| path::absolute(path), Ok))
                .map_err(|error| LedgerFileError::io(path, error))?,
            own,
            user: nix::unistd::geteuid().as_raw(),
            host: host.unwrap_or_default(),
            boot: boot.unwrap_or_default().trim().to_owned(),
        })
    }

    pub(super) fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(super) fn file(&self, Id(id): &Id, part: Part) -> PathBuf {
        self.beside(&format!("{id}.{}", part.extension()))
    }

    /// The ledger's path with one more extension.
    pub(super) fn beside(&self, extension: &str) -> PathBuf {
        let mut name = self.path.file_name().unwrap_or_default().to_owned();
        name.push(format!(".{extension}"));
        self.path.with_file_name(name)
    }

    /// Reads the live entries, and removes what it may of the dead.
    pub(super) fn look(&self) -> Result<Snapshot> {
        self.look_again(&Snapshot::new(self.user))
    }

    /// As [`look`](Self::look), but the jobs that held CPUs `before` are not read again, since what
    /// they hold never changes. Some of them may have died meanwhile.
    pub(super) fn look_again(&self, before: &Snapshot) -> Result<Snapshot> {
        let settled = before
            .entries
            .iter()
            .filter(|seen| seen.record.is_settled());
        let settled: BTreeMap<_, _> = settled.map(|seen| (&seen.record.id, seen)).collect();
        let mut snapshot = Snapshot::new(self.user);
        if self.own {
            snapshot.entries = version1::jobs(self)?;
        }
        let mut spent = BTreeMap::new();
        let files = self.files();
        let mut files = files.map_err(|error| LedgerFileError::io(self.parent(), error))?;
        while let Some((part, id)) = files.pop_first() {
            let path = self.file(&id, part);
            if part != Part::Entry {
                self.sweep(part, &path);
                continue;
            }
            let found = match settled.get(&id) {
                Some(&seen) => {
                    *spent.entry(seen.user).or_default() += seen.cost;
                    Ok(Found::Job(Box::new(seen.clone())))
                }
                None => self.find(&id, &path, &mut spent),
            };
            match found.map_err(|error| LedgerFileError::io(&path, error))? {
                Found::Nothing => {}
                Found::Job(seen)
                    if self.is_of_this_boot(&seen.record.host, &seen.record.boot)? =>
                {
                    files.remove(&(Part::Bell, seen.record.bell.clone()));
                    snapshot.entries.push(*seen);
                }
                Found::Job(seen) => self.remove(&seen.record),
                Found::Damaged { user, problem } => {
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

    /// Containers of one machine differ in name too, so the boot is asked first.
    pub(super) fn is_of_this_boot(&self, host: &str, boot: &str) -> Result<bool> {
        match !self.own || boot == self.boot {
            false if host != self.host => Err(LedgerFileError::OtherHost {
                path: self.path.clone(),
                host: host.to_owned(),
            }),
            current => Ok(current),
        }
    }

    /// The ledger's files, entries first.
    fn files(&self) -> io::Result<BTreeSet<(Part, Id)>> {
        let stem = self.path.file_name().unwrap_or_default().as_bytes();
        let parse = |name: &[u8]| {
            let (id, extension) = str::from_utf8(name.strip_prefix(stem)?)
                .ok()?
                .rsplit_once('.')?;
            let part = Part::ALL
                .into_iter()
                .find(|part| part.extension() == extension)?;
            Some((part, Id::parse(id.strip_prefix('.')?)?))
        };
        let mut files = BTreeSet::new();
        match pinfold_os_linux::list_at_once(self.parent(), |name| files.extend(parse(name))) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(files),
        }
    }

    fn find(&self, id: &Id, path: &Path, spent: &mut BTreeMap<u32, usize>) -> io::Result<Found> {
        let damaged = |user, problem: &str| {
            Ok(Found::Damaged {
                user,
                problem: problem.to_owned(),
            })
        };
        loop {
            let file = match open(path, OFlag::O_RDONLY) {
                Ok(file) => file,
                Err(Errno::ENOENT) => return Ok(Found::Nothing),
                Err(fault) if is_ours(fault) => return Err(fault.into()),
                Err(_) => match fs::symlink_metadata(path) {
                    Ok(link) => return damaged(link.uid(), "it is not a file that all can read"),
                    Err(_) => return Ok(Found::Nothing),
                },
            };
            let metadata = file.metadata()?;
            let (user, mut line) = (metadata.uid(), Vec::new());
            let spent = spent.entry(user).or_default();
            if !metadata.is_file() {
                return damaged(user, "it is not a file that all can read");
            } else if *spent >= QUOTA {
                return damaged(user, "its user's entries are past the limit of 16 MiB");
            }
            BufReader::new((&file).take(LONGEST_RECORD as u64 + 1)).read_until(b'\n', &mut line)?;
            let cost = line.len().max(LEAST_ENTRY);
            *spent += cost;
            let record = match Record::parse(&line, id) {
                Ok(record) => record,
                Err(problem) => return damaged(user, &problem),
            };
            if record.holder.is_alive(self.bell(&record.bell, user)?) {
                let awake = is_fresh(&metadata);
                return Ok(Found::Job(Box::new(Seen {
                    user,
                    record,
                    awake,
                    cost,
                    plan: None,
                })));
            }
            // A job that needs no launcher says so in a new entry, and only then closes its bell.
            if file.metadata()?.nlink() > 0 {
                self.remove(&record);
                return Ok(Found::Nothing);
            }
        }
    }

    fn bell(&self, id: &Id, user: u32) -> io::Result<Bell> {
        match self.open_bell(id, user) {
            Ok(_) => Ok(Bell::Open),
            Err(Errno::ENXIO) => Ok(Bell::Abandoned),
            Err(fault) if is_ours(fault) => Err(fault.into()),
            Err(_) => Ok(Bell::Missing),
        }
    }

    fn open_bell(&self, id: &Id, user: u32) -> Result<File, Errno> {
        let bell = open(&self.file(id, Part::Bell), OFlag::O_WRONLY)?;
        let is_bell = |file: Metadata| file.file_type().is_fifo() && file.uid() == user;
        bell.metadata()
            .is_ok_and(is_bell)
            .then_some(bell)
            .ok_or(Errno::ENOENT)
    }

    /// Wakes a job's launcher.
    pub(super) fn ring(&self, job: &Seen) {
        // A pipe that is full has woken it already.
        let _ = self
            .open_bell(&job.record.bell, job.user)
            .map(|mut bell| bell.write(b"!"));
    }

    /// Whether a job that listens has shown a sign of life lately.
    pub(super) fn is_awake(&self, id: &Id) -> bool {
        fs::symlink_metadata(self.file(id, Part::Entry)).is_ok_and(|entry| is_fresh(&entry))
    }

    /// Removes a bell or a draft that a killed process has left. One that was only slow with its
    /// draft makes another.
    fn sweep(&self, part: Part, path: &Path) {
        let left = match part {
            Part::Bell => open(path, OFlag::O_WRONLY).is_err_and(|error| error == Errno::ENXIO),
            _ => fs::symlink_metadata(path).is_ok_and(|draft| !is_fresh(&draft)),
        };
        if left {
            let _ = fs::remove_file(path);
        }
    }

    /// Another user's files stay, until that user or root comes by.
    pub(super) fn remove(&self, record: &Record) {
        let _ = fs::remove_file(self.file(&record.id, Part::Entry));
        // An entry may name any bell, so one that is in use stays until it is abandoned.
        self.sweep(Part::Bell, &self.file(&record.bell, Part::Bell));
    }

    /// A job's whole plan. It has no bound on its cost, so only ours and root's are read.
    pub(super) fn plan(&self, record: &Record) -> Option<Plan> {
        (record.version == VERSION).then_some(())?;
        let file = open(&self.file(&record.id, Part::Entry), OFlag::O_RDONLY).ok()?;
        [self.user, ROOT]
            .contains(&file.metadata().ok()?.uid())
            .then_some(())?;
        let text = io::read_to_string(file.take(version1::LONGEST_FILE.0)).ok()?;
        Plan::from_json(text.split_once('\n')?.1).ok()
    }
}

/// Never follows a link, and never waits.
pub(super) fn open(path: &Path, access: OFlag) -> Result<File, Errno> {
    let flags = access | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    nix::fcntl::open(path, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}

/// Whether an error comes of our own state. To pass over the file then would grant its CPUs twice.
fn is_ours(error: Errno) -> bool {
    [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM, Errno::EIO].contains(&error)
}

fn is_fresh(entry: &Metadata) -> bool {
    let since = |time| {
        SystemTime::now()
            .duration_since(time)
            .unwrap_or_else(|ahead| ahead.duration())
    };
    entry.modified().is_ok_and(|time| since(time) < SILENCE)
}
