//! A [`Ledger`](crate::Ledger) kept in files. Through it, independent processes of any user avoid
//! each other's CPUs, memory and devices without a daemon.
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
//!
//! # How it works
//!
//! There is no lock on the ledger, because a process that was stopped while it held one would block
//! every job on the machine. Instead each job writes only its own *entry*, a small file that it
//! replaces atomically with `rename`. To *scan* the ledger is to read all entries.
//!
//! ## Admission
//!
//! 1. Scan, and plan the job on what the other entries leave free.
//! 2. Write an entry that *claims* the planned resources. Other jobs treat them as taken.
//! 3. Scan again. If a job that was not in the first scan may conflict with the claim, withdraw the
//!    claim, sleep for a random time, and go back to step 1.
//! 4. Wake the shared jobs, and wait up to 5 s for them to leave the claimed CPUs. If one of them
//!    reports that it cannot move, withdraw as in step 3.
//! 5. Rewrite the entry as *granted*.
//!
//! Suppose that A and B both plan to hold CPU 0 at the same time. Each writes its claim before its
//! second scan, so whichever writes last sees the other's claim and withdraws. Both may withdraw,
//! and the random sleep then separates them. They can never both keep CPU 0.
//!
//! ## Dead jobs
//!
//! Each launcher keeps a FIFO (a named pipe) open beside its entry. The kernel closes it when the
//! launcher dies, and a non-blocking open for writing then fails with `ENXIO`. This works across
//! users and pid namespaces. A scan skips the entries of dead jobs, and removes them if it may. A
//! grant can instead last as long as a given process, or until it is released: see [`Lifetime`].
//!
//! ## Waiting and waking
//!
//! A job that must wait writes an entry that says what it [`Wants`], and sleeps on its FIFO. So
//! does a running job's *keeper*, the thread that is in [`Lease::keep`]: it moves a shared job as
//! others come and go. Whoever changes the ledger wakes the waiters and the shared jobs by writing
//! a byte to their FIFOs.
//!
//! A killed job wakes nobody. So each user's oldest waiter or movable shared job also scans once a
//! second, and wakes the others if anything has changed. All such jobs touch their entries once a
//! second as a heartbeat. After 2.5 s without one a job counts as stopped, and no other waits for
//! it.
//!
//! ## Deleted entries
//!
//! A cleaner of `/dev/shm` can delete the entry of a live job. The keeper then writes it again. The
//! keeper also holds a read lock on one byte of the directory, and nobody can delete a lock. A new
//! job that finds such a lock without an entry waits up to a second for the entry to come back.

mod admission;
mod cancel;
mod directory;
mod error;
mod holder;
mod lease;
mod listing;
mod moving;
mod own_files;
mod pinning;
mod presence;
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

const MACHINE_LEDGER: &str = "/dev/shm/pinfold";
const ROOT: u32 = 0;

/// The location of a ledger. Each job has its own file there, which only its user can change.
#[derive(Clone, Debug)]
pub struct LedgerFile {
    path: PathBuf,
}

/// The options of one admission: who asks for the grant, and for how long.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The job's name; without one, `job-` and the caller's process id.
    pub name: Option<String>,
    /// The program that it runs, shown to people who find their CPUs taken. Every user can read it.
    pub program: Option<String>,
    /// The job that this one is started in, and whose grant it divides. It is ignored if that job
    /// has ended.
    pub inside: Option<String>,
    /// When the grant ends by itself.
    pub lifetime: Lifetime,
    /// How to adapt a job that lists its CPUs to those that are free.
    pub translation: Translation,
    /// The job holds no CPUs, and [joins](crate::Ledger::join) the pool. Its caller must
    /// [keep](Lease::keep) the lease.
    pub shared: bool,
    /// The shared job pins its own threads, and so cannot be moved.
    pub pinned: bool,
    /// The job's CPUs will become a cgroup partition, which hides them from other processes.
    pub partition: bool,
    /// The running processes that the grant is for. It lasts while they live, whatever `lifetime`
    /// says.
    pub(crate) pinning: Option<Pinning>,
    /// Tells a waiting job when to give up.
    pub cancel: Cancel,
}

impl Request {
    /// A request with `inside` set to this process's job, if it belongs to one.
    pub fn of_this_process() -> Self {
        Self {
            inside: std::env::var(JOB_VARIABLE).ok(),
            ..Self::default()
        }
    }
}

/// How long a grant lasts unless it is released. No grant survives a reboot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// Until the [`Lease`] is dropped, or the caller and all that inherited the lease have died.
    #[default]
    Lease,
    /// Until the given process ends. Other pid namespaces see its end only while the lease is
    /// [kept](Lease::keep).
    Process(Pid),
    /// Until [`LedgerFile::release`].
    UntilReleased,
    /// No time at all: the job is planned on what is free, but is not entered in the ledger.
    None,
}

impl LedgerFile {
    /// The ledger that all users of the machine share: the files `/dev/shm/pinfold.*`.
    ///
    /// No environment variable changes this path, since a login, a cron job and a batch job must
    /// all find the same ledger.
    pub fn machine() -> Self {
        Self::at(MACHINE_LEDGER)
    }

    /// A separate ledger at `path`, which must be on a local file system. Its jobs' files go in the
    /// same directory, so everyone who can write to that directory can share the ledger.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// The ledger's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is the [machine's](Self::machine).
    pub fn is_machine_wide(&self) -> bool {
        self.path == Path::new(MACHINE_LEDGER)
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

    /// The machine as it would be without the jobs' cgroup partitions, which hide their CPUs from
    /// the caller.
    ///
    /// # Errors
    /// If the ledger cannot be read.
    pub fn without_partitions(&self, topology: &Topology) -> Result<Topology> {
        let snapshot = Directory::of(self)?.scan()?;
        Ok(snapshot.idle_machine(topology, &[]).into_owned())
    }

    /// Admits a job to what is free now. Shared jobs get up to 5 s to leave the granted CPUs.
    ///
    /// # Errors
    /// [`LedgerFileError::NoRoom`] lists the other jobs, if this job would fit without them.
    pub fn admit(&self, topology: &Topology, job: &JobSpec, request: &Request) -> Result<Lease> {
        Admission::new(Directory::of(self)?, job, request)?.admit_now(topology)
    }

    /// As [`admit`](Self::admit), but a job that finds no room waits, behind the jobs that have
    /// waited longer for the same resources. `waiting` is called once, with the reason.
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
        Admission::new(Directory::of(self)?, job, request)?.admit_or_wait(machine, waiting)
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
        // Read the caller's affinity again too: another job's partition narrows it, but only until
        // that job ends.
        let machine = || {
            let mut machine = backend.topology(job.devices())?.description();
            machine.inherited_cpus = Some(backend.affinity(backend.current_process())?);
            Topology::new(machine).map_err(|error| BackendError::Discovery(error.to_string()))
        };
        self.wait_for(machine, job, request, waiting)
    }

    /// Releases the caller's job of that name. Root can release anyone's. The job's processes keep
    /// running.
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
        let mut snapshot = directory.scan_after_repairs()?;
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
        directory.wake(job);
        directory.scan_and_wake();
        Ok(entry)
    }
}
