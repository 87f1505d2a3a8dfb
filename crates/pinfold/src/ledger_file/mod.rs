//! A [`Ledger`](crate::Ledger) in files, through which independent processes of any user stay apart
//! without a daemon.
//!
//! ```
//! use pinfold::ledger_file::{LedgerFile, Request};
//! use pinfold::{JobSpec, Topology};
//!
//! # let directory = tempfile::tempdir()?;
//! let machine = Topology::from_synthetic("pack:1 core:8 pu:1")?;
//! let file = LedgerFile::at(directory.path().join("ledger.json"));
//! let job = JobSpec::tasks(1).cores(4);
//!
//! let first = file.admit(&machine, &job, &Request::default())?;
//! let second = file.admit(&machine, &job, &Request::default())?;
//! assert!(first.grant().cpus.is_disjoint(&second.grant().cpus));
//!
//! drop(first);
//! assert_eq!(file.jobs()?.len(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod cancel;
mod directory;
mod error;
mod holder;
mod lease;
mod listing;
mod mark;
mod moving;
mod pinning;
mod post;
mod queue;
mod record;
mod snapshot;
mod translation;
mod version1;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use pinfold_backend::{BackendError, Pid};
use pinfold_placement::{JobSpec, LedgerError};
use pinfold_topo_model::Topology;

use self::admission::Admission;
pub use self::cancel::Cancel;
use self::directory::Directory;
pub use self::error::LedgerFileError;
pub use self::lease::Lease;
pub use self::listing::{Damage, Entry, Listing, Waiter};
pub use self::moving::{KEEPER, Move};
pub(crate) use self::pinning::Pinning;
pub use self::queue::Wants;
pub use self::translation::Translation;

type Result<T, E = LedgerFileError> = std::result::Result<T, E>;

/// The variable that tells a task which job of the ledger it belongs to.
pub const JOB_VARIABLE: &str = "PINFOLD_JOB";

const MACHINES: &str = "/dev/shm/pinfold";
const ROOT: u32 = 0;

/// Where a ledger is kept. Each job has a file of its own there, which only its user can change.
#[derive(Clone, Debug)]
pub struct LedgerFile {
    path: PathBuf,
}

/// Who asks for a grant, and for how long.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The job's name; without one, `job-` and the caller's process id.
    pub name: Option<String>,
    /// What it runs, for people who find their CPUs taken. Every user can read it.
    pub program: Option<String>,
    /// The job that this one is started in, whose grant it divides. It is passed over if that job
    /// has ended.
    pub inside: Option<String>,
    /// When the grant ends by itself.
    pub tenure: Tenure,
    /// How the job follows what is free, if it lists its CPUs.
    pub translation: Translation,
    /// The job holds no CPUs, and [joins](crate::Ledger::join) the pool. Its caller must
    /// [keep](Lease::keep) the lease.
    pub shared: bool,
    /// The shared job pins its own threads, and so cannot be moved.
    pub pinned: bool,
    /// The job's CPUs will become a cgroup partition, which hides them from those who wait.
    pub partition: bool,
    /// The running processes that it is for. They hold the grant, whatever the tenure.
    pub(crate) pinning: Option<Pinning>,
    /// When a job that waits gives up.
    pub cancel: Cancel,
}

impl Request {
    /// A request from inside the job that this process belongs to, if it belongs to one.
    pub fn of_this_process() -> Self {
        Self {
            inside: std::env::var(JOB_VARIABLE).ok(),
            ..Self::default()
        }
    }
}

/// How long a grant lasts unless it is released. None outlasts a reboot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tenure {
    /// Until the [`Lease`] is dropped, or the caller and every process that inherited it have died.
    #[default]
    Lease,
    /// Until this process ends. Other pid namespaces see that only while the lease is
    /// [kept](Lease::keep).
    Process(Pid),
    /// Until [`LedgerFile::release`].
    UntilReleased,
    /// Not at all: the job is planned on what is free, and keeps nothing from later ones.
    None,
}

impl LedgerFile {
    /// The ledger that all users of the machine share: the files `/dev/shm/pinfold.*`.
    ///
    /// No variable moves it, since a login, a cron job and a batch job must all find the same one.
    pub fn machine() -> Self {
        Self::at(MACHINES)
    }

    /// A ledger of one's own at `path`, which must be on a local file system. Its jobs' files lie
    /// beside it, so all who can write to its directory can share it.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is the [machine's](Self::machine).
    pub fn is_machines(&self) -> bool {
        self.path == Path::new(MACHINES)
    }

    /// The jobs, the queue and the damaged entries.
    ///
    /// # Errors
    /// If the ledger cannot be read.
    pub fn list(&self) -> Result<Listing> {
        Listing::read(&Directory::of(self)?)
    }

    /// The live jobs that hold CPUs, oldest first.
    ///
    /// # Errors
    /// If the ledger cannot be read.
    pub fn jobs(&self) -> Result<Vec<Entry>> {
        Ok(self.list()?.jobs)
    }

    /// The machine as it would be without the jobs' partitions, which hide their CPUs from the caller.
    ///
    /// # Errors
    /// If the ledger cannot be read.
    pub fn without_partitions(&self, topology: &Topology) -> Result<Topology> {
        let snapshot = Directory::of(self)?.look()?;
        Ok(snapshot.undisturbed(topology, &[]).into_owned())
    }

    /// Grants a job its share of what is free now. It gives shared jobs up to 5 s to leave
    /// those CPUs.
    ///
    /// # Errors
    /// [`LedgerFileError::NoRoom`] says who has what, if the job would fit without them.
    pub fn admit(&self, topology: &Topology, job: &JobSpec, request: &Request) -> Result<Lease> {
        Admission::new(Directory::of(self)?, job, request)?.now(topology)
    }

    /// As [`admit`](Self::admit), but a job that finds no room waits for it, behind those that
    /// have waited longer for the same things. `waiting` is told why, once.
    ///
    /// It calls `machine` before each plan, and returns the machine that the grant is for.
    ///
    /// # Errors
    /// At once, if the job would not fit on the empty machine.
    pub fn wait_for(
        &self,
        machine: impl FnMut() -> Result<Topology, BackendError>,
        job: &JobSpec,
        request: &Request,
        waiting: impl FnOnce(&LedgerFileError),
    ) -> Result<(Lease, Topology)> {
        Admission::new(Directory::of(self)?, job, request)?.wait(machine, waiting)
    }

    /// As [`wait_for`](Self::wait_for), on the machine that this process runs on.
    ///
    /// # Errors
    /// As for [`wait_for`](Self::wait_for).
    pub fn wait_here(
        &self,
        job: &JobSpec,
        request: &Request,
        waiting: impl FnOnce(&LedgerFileError),
    ) -> Result<(Lease, Topology)> {
        let backend = crate::native_backend();
        // The caller's affinity is read again too, since a partition narrows it while it lasts.
        let machine = || {
            let mut machine = backend.topology(job.devices())?.description();
            machine.inherited_cpus = Some(backend.affinity(backend.current_process())?);
            Topology::new(machine).map_err(|error| BackendError::Discovery(error.to_string()))
        };
        self.wait_for(machine, job, request, waiting)
    }

    /// Takes back the grant of the caller's job of that name or, for root, of anyone's. Its
    /// processes are left alone.
    ///
    /// # Errors
    /// If there is no such job, it is another user's, or several other users have one.
    pub fn release(&self, name: &str) -> Result<Entry> {
        self.release_of(None, name)
    }

    /// As [`release`](Self::release), among the jobs of `user` if one is given.
    ///
    /// # Errors
    /// As for [`release`](Self::release).
    pub fn release_of(&self, user: Option<u32>, name: &str) -> Result<Entry> {
        let directory = Directory::of(self)?;
        let mut snapshot = directory.look_for_all()?;
        snapshot
            .entries
            .retain(|job| job.record.name != name || user.is_none_or(|user| user == job.user));
        let (named, name) = (snapshot.named(name), name.to_owned());
        let unknown = || LedgerError::NoSuchJob(name.clone());
        let job = named.first().ok_or_else(unknown)?;
        if ![job.user, ROOT].contains(&directory.user) {
            return Err(LedgerFileError::NotYours {
                name,
                user: job.user,
            });
        }
        if named.iter().any(|other| other.user != job.user) {
            let users = named.iter().map(|job| job.user).collect();
            return Err(LedgerFileError::Ambiguous { name, users });
        }
        let entry = snapshot
            .entry(job, directory.plan(&job.record))
            .ok_or_else(unknown)?;
        match job.record.version {
            1 => version1::release(&directory, &name)?,
            _ => directory
                .revoke(&job.record.id)
                .map_err(|error| match error.kind() {
                    ErrorKind::NotFound => unknown().into(),
                    _ => LedgerFileError::io(&self.path, error),
                })?,
        }
        directory.ring(job);
        directory.announce();
        Ok(entry)
    }
}
