//! The ledger: which job holds which CPUs, memory and devices of one machine.
//!
//! To admit a job, the ledger runs the solver with [`Holdings`], the sum of all other jobs.

mod grant;
mod holdings;
mod millicpus;
mod pool;
mod queries;
mod resize;
mod upper_bound;

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, ErrorKind, Level, NodeSet, Topology};

pub use self::grant::Grant;
pub(crate) use self::holdings::{Bytes, Hold, Holdings};
pub use self::pool::SharedJob;
pub use self::queries::{Availability, Free};
use self::resize::Previous;
pub use self::resize::Repair;
use crate::stored::{self, FileError, Version};
use crate::{DeviceClass, JobSpec, Reason, Refusal, Span};

/// The jobs on one machine, each with CPUs, memory and devices that no other has. Any jobs may
/// share a fabric NIC. They share another device only if they all set `share_devices`.
///
/// Admission is [`plan()`](crate::plan()) on what is free, so every rule of a [`JobSpec`] applies.
/// A ledger does not store the topology: pass the machine's current one to each call. Store a
/// ledger with serde.
///
/// ```
/// use pinfold::{JobSpec, Ledger, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 numa:1 core:8 pu:1")?;
/// let mut ledger = Ledger::default();
/// let job = JobSpec::tasks(1).cores(4);
///
/// assert_eq!(ledger.admit(&machine, "a", &job)?.cpus.to_string(), "0-3");
/// assert_eq!(ledger.admit(&machine, "b", &job)?.cpus.to_string(), "4-7");
/// ledger.release("a");
/// assert_eq!(ledger.resize(&machine, "b", &job.cores(6))?.cpus.to_string(), "0-1,4-7");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Snapshot")]
pub struct Ledger {
    version: Version,
    grants: BTreeMap<String, Grant>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    shared: BTreeMap<String, SharedJob>,
    /// The sum of `grants` and `shared`.
    #[serde(skip)]
    held: Holdings,
}

/// A job in a ledger.
enum Entry {
    Exclusive(Grant),
    Shared(SharedJob),
}

impl Entry {
    fn new(topology: &Topology, grant: Grant) -> Self {
        match grant.is_fractional() {
            true => Self::Shared(SharedJob::new(topology, grant)),
            false => Self::Exclusive(grant),
        }
    }

    fn grant(&self) -> &Grant {
        match self {
            Self::Exclusive(grant) | Self::Shared(SharedJob { grant, .. }) => grant,
        }
    }
}

/// The grant that a job would get now, and how good its placement is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fit {
    /// The grant.
    pub grant: Grant,
    /// How many packages, nodes and L3s its CPUs touch.
    pub span: Span,
    /// The smallest span that this many CPUs could have on the empty machine, for each level
    /// separately.
    pub least: Span,
    /// Whether another job has threads of one of its cores.
    pub shares_core: bool,
}

/// Why a ledger did not change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum LedgerError {
    /// The job does not fit in what is free.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The name is taken.
    #[error("the ledger already has a job named {0:?}")]
    NameTaken(String),
    /// No job has the name.
    #[error("the ledger has no job named {0:?}")]
    NoSuchJob(String),
    /// [`Ledger::join`] was given a job with a size.
    #[error("the job {0:?} has a size, and so holds CPUs: admit it")]
    HasSize(String),
    /// [`Ledger::resize`] was given the name of a shared job without a size.
    #[error("the job {0:?} has no size, and follows the pool: release it, and admit it with one")]
    HasNoSize(String),
    /// The grant to restore has CPUs or devices that another job holds.
    #[error("the job {0:?} holds CPUs or devices that another job holds too")]
    Overlap(String),
    /// The memory of the grant to restore no longer fits on these nodes.
    #[error("node {1} no longer has room for the memory of the job {0:?}")]
    NoRoom(String, NodeSet),
    /// Restoring the grant would leave fractional jobs short by this many millicpus.
    #[error("with the job {0:?}, the pool would lack {1} millicpus")]
    PoolTooSmall(String, u64),
}

impl LedgerError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Refused(refusal) => refusal.kind(),
            Self::NameTaken(_) => ErrorKind::AlreadyExists,
            Self::NoSuchJob(_) => ErrorKind::NotFound,
            Self::HasSize(_) | Self::HasNoSize(_) => ErrorKind::InvalidInput,
            Self::Overlap(_) => ErrorKind::InUse,
            Self::NoRoom(..) | Self::PoolTooSmall(..) => ErrorKind::DoesNotFit,
        }
    }
}

impl Ledger {
    /// Reads a snapshot that serde wrote.
    ///
    /// # Errors
    /// On bad syntax, a newer format version, or grants that overlap.
    pub fn from_json(text: &str) -> Result<Self, FileError> {
        stored::from_json(text)
    }

    /// Confines this ledger to `grant`, for jobs that divide it among themselves. Everything else
    /// on the machine counts as held. Memory is limited only if the grant has some. This limit is
    /// not serialized.
    #[doc(hidden)]
    #[must_use]
    pub fn confined_to(mut self, topology: &Topology, grant: &Grant) -> Self {
        let mut own = Holdings::default();
        own.add(grant);
        self.held.cpus |= &(topology.cpus() - &own.cpus);
        let others = DeviceClass::all_on(topology).filter(|&id| own.hold_on(id).is_none());
        self.held
            .devices
            .extend(others.map(|id| (id, Hold::Exclusive)));
        self.held.budget = Some(own.memory).filter(|memory| !memory.is_empty());
        self
    }

    /// The grant of a job, exclusive or shared.
    pub fn grant(&self, name: &str) -> Option<&Grant> {
        let shared = || Some(&self.shared.get(name)?.grant);
        self.grants.get(name).or_else(shared)
    }

    /// The grants of the jobs that hold their CPUs, by name. [`shared`](Self::shared) has the other
    /// jobs.
    pub fn grants(&self) -> &BTreeMap<String, Grant> {
        &self.grants
    }

    /// The CPUs that jobs hold.
    pub fn held_cpus(&self) -> &CpuSet {
        &self.held.cpus
    }

    /// Places a job on what is free, and records its grant. A job without a size takes all the CPUs
    /// that it may use or, if it has devices, a part of the CPUs local to them. A job with
    /// `millicpus` becomes a [`SharedJob`]. If the ledger has shared jobs, call
    /// [`reshare`](Self::reshare) afterwards.
    ///
    /// # Errors
    /// If the name is taken or the job does not fit.
    pub fn admit(
        &mut self,
        topology: &Topology,
        name: &str,
        job: &JobSpec,
    ) -> Result<&Grant, LedgerError> {
        self.require_unused(name)?;
        let grant = self.grant_for(topology, job, &Previous::default())?;
        Ok(self.insert(name, Entry::new(topology, grant)))
    }

    /// Records a grant that was made earlier, for a scheduler that stores each grant with its job.
    /// CPUs that have since gone offline are not an error: [`repairs`](Self::repairs) replaces
    /// them.
    ///
    /// # Errors
    /// If the name is taken, another job holds one of its CPUs or devices, its memory no longer
    /// fits on its nodes, or too few CPUs would be left for fractional jobs.
    pub fn restore(
        &mut self,
        topology: &Topology,
        name: &str,
        grant: Grant,
    ) -> Result<(), LedgerError> {
        let entry = Entry::new(topology, grant);
        self.require_no_overlap(name, &entry)?;
        let short = self.held.nodes_too_small_for(topology, entry.grant());
        if !short.is_empty() {
            return Err(LedgerError::NoRoom(name.to_owned(), short));
        }
        let missing = |held: &Holdings| held.requests.missing(&held.pool(topology));
        let before = missing(&self.held);
        self.insert(name, entry);
        if let lacking @ 1.. = missing(&self.held).saturating_sub(before) {
            self.take(name);
            return Err(LedgerError::PoolTooSmall(name.to_owned(), lacking));
        }
        Ok(())
    }

    /// Removes a job, exclusive or shared, and returns its grant. `None` if there is no such job.
    pub fn release(&mut self, name: &str) -> Option<Grant> {
        match self.take(name)? {
            Entry::Exclusive(grant) | Entry::Shared(SharedJob { grant, .. }) => Some(grant),
        }
    }

    /// What [`admit`](Self::admit) would grant, without changing anything.
    ///
    /// # Errors
    /// If the job does not fit.
    pub fn fit(&self, topology: &Topology, job: &JobSpec) -> Result<Fit, Refusal> {
        let grant = self.grant_for(topology, job, &Previous::default())?;
        let cpus = &grant.cpus;
        let mut cores = cpus
            .iter()
            .filter_map(|cpu| topology.domain_of(Level::Core, cpu));
        Ok(Fit {
            span: Span::of(topology, cpus),
            least: Span::least(topology, &Self::permitted(topology, job), cpus.len()),
            shares_core: cores.any(|core| !core.cpus.is_disjoint(&self.held.cpus)),
            grant,
        })
    }

    fn grant_for(
        &self,
        topology: &Topology,
        job: &JobSpec,
        previous: &Previous,
    ) -> Result<Grant, Refusal> {
        with_suggestions(job, |job, any_fit| {
            self.attempt(topology, job, previous, any_fit)
        })
    }

    /// What [`admit`](Self::admit) would grant. A refusal has no suggestions.
    pub(crate) fn try_job(
        &self,
        topology: &Topology,
        job: &JobSpec,
        any_fit: bool,
    ) -> Result<Grant, Reason> {
        self.attempt(topology, job, &Previous::default(), any_fit)
    }

    /// Records a grant that [`try_job`](Self::try_job) has just returned. The name must be unused.
    pub(crate) fn insert_grant(&mut self, topology: &Topology, name: &str, grant: Grant) {
        self.insert(name, Entry::new(topology, grant));
    }

    /// Solves the job once. See [`Context::any_fit`](crate::solve::Context::any_fit).
    fn attempt(
        &self,
        topology: &Topology,
        job: &JobSpec,
        previous: &Previous,
        any_fit: bool,
    ) -> Result<Grant, Reason> {
        if self.shared.is_empty() || job.millicpus.is_some() {
            return Grant::solve(topology, job, &self.held, previous, any_fit);
        }
        // The CPUs that shared jobs keep depend on the job's real placement, so ignore `any_fit`.
        self.place_around_shared_jobs(topology, job, |held| {
            Grant::solve(topology, job, held, previous, false)
        })
    }

    fn require_unused(&self, name: &str) -> Result<(), LedgerError> {
        match self.grant(name) {
            Some(_) => Err(LedgerError::NameTaken(name.to_owned())),
            None => Ok(()),
        }
    }

    fn require_no_overlap(&self, name: &str, entry: &Entry) -> Result<(), LedgerError> {
        self.require_unused(name)?;
        // A shared job holds no CPUs. Its grant only says where it last ran.
        let takes_cpus =
            matches!(entry, Entry::Exclusive(grant) if !grant.cpus.is_disjoint(&self.held.cpus));
        match !takes_cpus && self.held.has_devices_for(entry.grant()) {
            true => Ok(()),
            false => Err(LedgerError::Overlap(name.to_owned())),
        }
    }

    /// The name must be unused.
    fn insert(&mut self, name: &str, entry: Entry) -> &Grant {
        match entry {
            Entry::Shared(job) => &self.insert_shared(name, job).grant,
            Entry::Exclusive(grant) => {
                self.held.add(&grant);
                self.grants.entry(name.to_owned()).or_insert(grant)
            }
        }
    }

    fn insert_shared(&mut self, name: &str, job: SharedJob) -> &SharedJob {
        self.held.add_shared(&job);
        self.shared.entry(name.to_owned()).or_insert(job)
    }

    fn take(&mut self, name: &str) -> Option<Entry> {
        if let Some(grant) = self.grants.remove(name) {
            self.held.remove(&grant);
            return Some(Entry::Exclusive(grant));
        }
        let job = self.shared.remove(name)?;
        self.held.remove_shared(&job);
        Some(Entry::Shared(job))
    }
}

/// Calls `attempt` with the job. If that fails, it calls it with smaller jobs to find suggestions.
fn with_suggestions(
    job: &JobSpec,
    attempt: impl Fn(&JobSpec, bool) -> Result<Grant, Reason>,
) -> Result<Grant, Refusal> {
    attempt(job, false)
        .map_err(|reason| Refusal::new(reason, job, |job| attempt(job, true).is_ok()))
}

#[derive(Deserialize)]
struct Snapshot {
    #[serde(rename = "version")]
    _version: Version,
    grants: BTreeMap<String, Grant>,
    #[serde(default)]
    shared: BTreeMap<String, SharedJob>,
}

impl TryFrom<Snapshot> for Ledger {
    type Error = LedgerError;

    fn try_from(snapshot: Snapshot) -> Result<Self, LedgerError> {
        let mut ledger = Self::default();
        for (name, grant) in snapshot.grants {
            let entry = Entry::Exclusive(grant);
            ledger.require_no_overlap(&name, &entry)?;
            ledger.insert(&name, entry);
        }
        for (name, job) in snapshot.shared {
            ledger.rejoin(&name, job)?;
        }
        Ok(ledger)
    }
}
