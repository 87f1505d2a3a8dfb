//! Who holds what of one machine.

mod bound;
mod holdings;
mod pool;
mod questions;
mod requests;
mod resize;

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, DeviceKind, ErrorKind, Level, NodeSet, Topology};

pub(crate) use self::holdings::{Bytes, Hold, Holdings};
pub use self::pool::SharedJob;
pub use self::questions::{Availability, Free};
use self::resize::Before;
pub use self::resize::Repair;
use crate::plan::Record;
use crate::solve::{Context, SolvedHost};
use crate::stored::{self, FileError, Version};
use crate::{
    AssignedDevice, Charge, DeviceClass, DeviceId, Distribution, JobSpec, Layout, Plan, Reason,
    Refusal, Span, Task,
};

/// The jobs that share one machine, each with CPUs, memory and devices that no other has.
/// They share fabric NICs, and other devices only if they all set `share_devices`.
///
/// Admission is [`plan()`](crate::plan()) over what is free, so every rule of a [`JobSpec`] applies.
/// A ledger holds no topology: give each call the machine as it is now. Store it with serde.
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
    /// The sum of both.
    #[serde(skip)]
    held: Holdings,
}

/// What one job holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// The CPUs that no other job gets: those of its tasks, and the idle threads of whole cores.
    /// For a shared job, those of the pool that it runs on.
    pub cpus: CpuSet,
    /// Its tasks, with their memory and devices.
    pub plan: Plan,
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

/// What a job would be granted now, and how good that is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fit {
    /// The grant.
    pub grant: Grant,
    /// How far its CPUs are scattered.
    pub span: Span,
    /// The least span that as many CPUs could have at each level, were the machine empty.
    pub least: Span,
    /// Whether another job has threads of one of its cores.
    pub shares_core: bool,
}

/// Why a ledger did not change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum LedgerError {
    /// The job does not fit beside the others.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The name is taken.
    #[error("the ledger already has a job named {0:?}")]
    NameTaken(String),
    /// No job has the name.
    #[error("the ledger has no job named {0:?}")]
    NoSuchJob(String),
    /// A job with a size was to join the pool.
    #[error("the job {0:?} has a size, and so holds CPUs: admit it")]
    HasSize(String),
    /// A job without a size was to be resized.
    #[error("the job {0:?} has no size, and follows the pool: release it, and admit it with one")]
    HasNoSize(String),
    /// A grant that is being restored is not the job's alone.
    #[error("the job {0:?} holds CPUs or devices that another job holds too")]
    Overlap(String),
    /// The memory of a grant that is being restored no longer fits.
    #[error("node {1} no longer has room for the memory of the job {0:?}")]
    NoRoom(String, NodeSet),
    /// With a grant that is being restored, the pool would be too small for its fractional jobs.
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

    /// A view of this ledger for jobs that divide `grant` among themselves: whatever else the
    /// machine has counts as held. Memory is fenced only if the grant has some. A snapshot keeps
    /// the grants and forgets the fence.
    #[doc(hidden)]
    #[must_use]
    pub fn inside(mut self, topology: &Topology, grant: &Grant) -> Self {
        let mut own = Holdings::default();
        own.add(grant);
        self.held.cpus |= &(topology.cpus() - &own.cpus);
        let others = DeviceClass::all_on(topology).filter(|&id| own.hold_on(id).is_none());
        self.held.devices.extend(others.map(|id| (id, Hold::Alone)));
        self.held.budget = Some(own.memory).filter(|memory| !memory.is_empty());
        self
    }

    /// The grant of a job, exclusive or shared.
    pub fn grant(&self, name: &str) -> Option<&Grant> {
        let shared = || Some(&self.shared.get(name)?.grant);
        self.grants.get(name).or_else(shared)
    }

    /// The grant of each job that holds its CPUs, by name. The rest are [`shared`](Self::shared).
    pub fn grants(&self) -> &BTreeMap<String, Grant> {
        &self.grants
    }

    /// The CPUs that jobs hold.
    pub fn held_cpus(&self) -> &CpuSet {
        &self.held.cpus
    }

    /// Grants a job its share of what is free. One without a size takes all the CPUs that it may
    /// use or, if it has devices, their part of the CPUs around them. One with `millicpus` becomes
    /// a [`SharedJob`]. If there are such jobs, call [`reshare`](Self::reshare) afterwards.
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
        let grant = self.offer(topology, job, &Before::default())?;
        Ok(self.insert(name, Entry::new(topology, grant)))
    }

    /// Enters a grant that was made earlier, for a scheduler that keeps each with its job's record.
    /// CPUs that have gone offline since are no error: [`repairs`](Self::repairs) replaces them.
    ///
    /// # Errors
    /// If the name is taken, another job holds one of its CPUs or devices, its memory no longer
    /// fits its nodes beside that of the others, or the pool would be too small for fractional jobs.
    pub fn restore(
        &mut self,
        topology: &Topology,
        name: &str,
        grant: Grant,
    ) -> Result<(), LedgerError> {
        let entry = Entry::new(topology, grant);
        self.require_apart(name, &entry)?;
        let short = self.held.too_small_for(topology, entry.grant());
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

    /// Takes back what a job holds, or takes a shared job out of the pool, if there is such a job.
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
        let grant = self.offer(topology, job, &Before::default())?;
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

    fn offer(&self, topology: &Topology, job: &JobSpec, before: &Before) -> Result<Grant, Refusal> {
        suggesting(job, |job, any_fit| {
            self.attempt(topology, job, before, any_fit)
        })
    }

    /// What [`admit`](Self::admit) would grant, without suggestions.
    pub(crate) fn try_job(
        &self,
        topology: &Topology,
        job: &JobSpec,
        any_fit: bool,
    ) -> Result<Grant, Reason> {
        self.attempt(topology, job, &Before::default(), any_fit)
    }

    /// Enters what [`try_job`](Self::try_job) has just granted, under a name that is unused.
    pub(crate) fn enter(&mut self, topology: &Topology, name: &str, grant: Grant) {
        self.insert(name, Entry::new(topology, grant));
    }

    /// `any_fit` is that of [`Context`].
    fn attempt(
        &self,
        topology: &Topology,
        job: &JobSpec,
        before: &Before,
        any_fit: bool,
    ) -> Result<Grant, Reason> {
        if self.shared.is_empty() || job.millicpus.is_some() {
            return Grant::solve(topology, job, &self.held, before, any_fit);
        }
        // What stays in the pool depends on where exactly the job would go.
        self.beside_pool(topology, job, |held| {
            Grant::solve(topology, job, held, before, false)
        })
    }

    fn require_unused(&self, name: &str) -> Result<(), LedgerError> {
        match self.grant(name) {
            Some(_) => Err(LedgerError::NameTaken(name.to_owned())),
            None => Ok(()),
        }
    }

    fn require_apart(&self, name: &str, entry: &Entry) -> Result<(), LedgerError> {
        self.require_unused(name)?;
        // The CPUs of a shared job are only where it was last.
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

/// What `attempt` grants a job, or a refusal with the nearest jobs that it does not refuse.
fn suggesting(
    job: &JobSpec,
    attempt: impl Fn(&JobSpec, bool) -> Result<Grant, Reason>,
) -> Result<Grant, Refusal> {
    attempt(job, false)
        .map_err(|reason| Refusal::new(reason, job, |job| attempt(job, true).is_ok()))
}

impl Grant {
    fn solve(
        topology: &Topology,
        job: &JobSpec,
        held: &Holdings,
        before: &Before,
        any_fit: bool,
    ) -> Result<Self, Reason> {
        job.validate()?;
        let context = Context {
            shared: true,
            before: &before.tasks,
            kept_arenas: &before.arenas,
            any_fit,
            ..Context::new(topology, job, held)
        };
        let SolvedHost {
            tasks,
            layout,
            log,
            claim: cpus,
        } = context.place(context.job.tasks)?;
        // How many tasks a job implies depends on what was free.
        let mut job = context.job.clone();
        job.tasks = Some(tasks.len() as u32);
        let mut plan = Plan::new(job, tasks, log.notes.clone());
        plan.records.0.push(Record { host: 0, log });
        plan.layouts.extend(layout);
        plan.layouts
            .iter_mut()
            .for_each(|layout| layout.add_host(0));
        plan.resized = !context.before.is_empty();
        if plan.job.distribute != Distribution::Pack || plan.job.bind.is_some() {
            plan.held = match plan.resized {
                true => context.topology.cpus() - &cpus,
                false => context.held.cpus.clone(),
            };
        }
        Ok(Self { cpus, plan })
    }

    /// Whether its job has `millicpus`, and so holds no CPUs.
    fn is_fractional(&self) -> bool {
        self.plan.job.millicpus.is_some()
    }

    /// What its tasks ask of the pool together.
    fn millicpus(&self) -> u64 {
        let Plan { job, tasks, .. } = &self.plan;
        let tasks = job.tasks.map_or(tasks.len() as u64, u64::from);
        tasks * u64::from(job.millicpus.unwrap_or(0))
    }

    /// A grant that is known only by what its tasks have.
    #[doc(hidden)]
    pub fn new(cpus: CpuSet, job: JobSpec, tasks: Vec<Task>) -> Self {
        let plan = Plan::new(job, tasks, Vec::new());
        Self { cpus, plan }
    }

    /// The devices of its tasks, and with `task_gpus` the rest of its `gpu_list`.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.assigned_devices().map(|device| device.id())
    }

    /// The same with their kinds. A device comes once for each task that has it.
    #[doc(hidden)]
    pub fn assigned_devices(&self) -> impl Iterator<Item = AssignedDevice> {
        let Plan { job, tasks, .. } = &self.plan;
        let used = tasks.iter().flat_map(|task| &task.devices).copied();
        let listed = job.gpu_list.iter().filter(|_| !job.task_gpus.is_empty());
        let of_tasks = used.clone();
        let idle = (listed.flatten())
            .filter(move |&&gpu| of_tasks.clone().all(|device| device.id() != gpu))
            .map(|gpu| AssignedDevice {
                pci: gpu.pci,
                kind: DeviceKind::Gpu,
                partition: gpu.partition,
                fabric: false,
            });
        used.chain(idle)
    }

    /// The memory that is counted for it: its tasks' own, and its arenas and banks.
    pub fn charges(&self) -> impl Iterator<Item = Charge> {
        let own = self
            .plan
            .tasks
            .iter()
            .flat_map(|task| &task.charges)
            .copied();
        own.chain(self.plan.layouts.iter().flat_map(Layout::charges))
    }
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
            ledger.require_apart(&name, &entry)?;
            ledger.insert(&name, entry);
        }
        for (name, job) in snapshot.shared {
            ledger.rejoin(&name, job)?;
        }
        Ok(ledger)
    }
}
