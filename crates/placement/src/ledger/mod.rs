//! Who holds what of one machine.

mod holdings;
mod pool;
mod resize;

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, ErrorKind, Level, NodeSet, Topology};
use serde::{Deserialize, Serialize};

pub(crate) use self::holdings::{Bytes, Hold, Holdings};
pub use self::pool::SharedJob;
use self::resize::Before;
pub use self::resize::Repair;
use crate::plan::Record;
use crate::solve::{self, Context, SolvedHost};
use crate::stored::{self, FileError, Version};
use crate::{
    Charge, DeviceClass, DeviceId, Distribution, JobSpec, Layout, Plan, Reason, Refusal, Span, Task,
};

/// The jobs that share one machine, each with CPUs, memory and devices that no other has.
/// They share fabric NICs, and other devices only if they all set `share_devices`.
///
/// Admission is [`plan()`](crate::plan()) over what is free, so every rule of a [`JobSpec`] applies.
/// A ledger holds no topology: give each call the machine as it is now. Store it with serde.
///
/// ```
/// use pinfold_placement::{JobSpec, Ledger};
/// use pinfold_topo_model::Topology;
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
    /// The sum of the grants.
    #[serde(skip)]
    held: Holdings,
}

/// What one job holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// The CPUs that no other job gets: those of its tasks, and the idle threads of whole cores.
    pub cpus: CpuSet,
    /// Its tasks, with their memory and devices.
    pub plan: Plan,
}

/// What a job would be granted now, and how good that is.
#[derive(Clone, Debug, PartialEq, Eq)]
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
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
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
    /// A grant that is being restored is not the job's alone.
    #[error("the job {0:?} holds CPUs or devices that another job holds too")]
    Overlap(String),
    /// The memory of a grant that is being restored no longer fits.
    #[error("node {1} no longer has room for the memory of the job {0:?}")]
    NoRoom(String, NodeSet),
}

impl LedgerError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Refused(refusal) => refusal.kind(),
            Self::NameTaken(_) => ErrorKind::AlreadyExists,
            Self::NoSuchJob(_) => ErrorKind::NotFound,
            Self::Overlap(_) => ErrorKind::InUse,
            Self::NoRoom(..) => ErrorKind::DoesNotFit,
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

    /// Each job's grant, by name.
    pub fn grants(&self) -> &BTreeMap<String, Grant> {
        &self.grants
    }

    /// The CPUs that jobs hold.
    pub fn held_cpus(&self) -> &CpuSet {
        &self.held.cpus
    }

    /// Grants a job its share of what is free. One without a size takes all the CPUs that it may
    /// use or, if it has devices, their part of the CPUs around them.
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
        Ok(self.insert(name, grant))
    }

    /// Enters a grant that was made earlier, for a scheduler that keeps each with its job's record.
    ///
    /// # Errors
    /// If the name is taken, another job holds one of its CPUs or devices, or its memory no longer
    /// fits its nodes beside that of the others.
    pub fn restore(
        &mut self,
        topology: &Topology,
        name: &str,
        grant: Grant,
    ) -> Result<(), LedgerError> {
        let short = self.held.too_small_for(topology, &grant);
        if !short.is_empty() && !self.grants.contains_key(name) && self.held.admits(&grant) {
            return Err(LedgerError::NoRoom(name.to_owned(), short));
        }
        self.enter(name, grant)
    }

    /// As [`restore`](Self::restore), without the machine to judge the memory by.
    fn enter(&mut self, name: &str, grant: Grant) -> Result<(), LedgerError> {
        self.require_unused(name)?;
        if !self.held.admits(&grant) {
            return Err(LedgerError::Overlap(name.to_owned()));
        }
        self.insert(name, grant);
        Ok(())
    }

    /// Takes back what a job holds, or takes a shared job out of the pool, if there is such a job.
    pub fn release(&mut self, name: &str) -> Option<Grant> {
        self.take(name)
            .or_else(|| Some(self.shared.remove(name)?.grant))
    }

    fn take(&mut self, name: &str) -> Option<Grant> {
        let grant = self.grants.remove(name)?;
        self.held.remove(&grant);
        Some(grant)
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
            least: Span::least(
                topology,
                &solve::permitted(topology, job).unwrap_or_default(),
                cpus.len(),
            ),
            shares_core: cores.any(|core| !core.cpus.is_disjoint(&self.held.cpus)),
            grant,
        })
    }

    fn offer(&self, topology: &Topology, job: &JobSpec, before: &Before) -> Result<Grant, Refusal> {
        let attempt = |job: &JobSpec, any_fit| {
            job.validate()?;
            self.beside_pool(topology, |held| {
                Grant::solve(Context {
                    shared: true,
                    before: &before.tasks,
                    kept_arenas: &before.arenas,
                    any_fit,
                    ..Context::new(topology, job, held)
                })
            })
        };
        attempt(job, false)
            .map_err(|reason| Refusal::new(reason, job, |job| attempt(job, true).is_ok()))
    }

    fn require_unused(&self, name: &str) -> Result<(), LedgerError> {
        if self.grants.contains_key(name) || self.shared.contains_key(name) {
            return Err(LedgerError::NameTaken(name.to_owned()));
        }
        Ok(())
    }

    fn insert(&mut self, name: &str, grant: Grant) -> &Grant {
        self.held.add(&grant);
        self.grants.entry(name.to_owned()).or_insert(grant)
    }
}

impl Grant {
    fn solve(context: Context) -> Result<Self, Reason> {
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

    /// A grant that is known only by what its tasks have.
    pub fn new(cpus: CpuSet, job: JobSpec, tasks: Vec<Task>) -> Self {
        let plan = Plan::new(job, tasks, Vec::new());
        Self { cpus, plan }
    }

    /// The devices of its tasks.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.plan
            .tasks
            .iter()
            .flat_map(|task| &task.devices)
            .map(|device| device.id())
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
        let mut ledger = Self {
            shared: snapshot.shared,
            ..Self::default()
        };
        for (name, grant) in snapshot.grants {
            ledger.enter(&name, grant)?;
        }
        Ok(ledger)
    }
}
