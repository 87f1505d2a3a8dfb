//! What a job says of itself in its file: one line of JSON, and after it the job's plan.
//!
//! Other jobs read only the first line. It is flat, so what it costs to read is bounded by its size.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use pinfold_placement::{AssignedDevice, Charge, Grant, JobSpec, SharedJob, Task};
use pinfold_topo_model::CpuSet;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::queue::Wants;

pub(super) const VERSION: u64 = 2;
pub(super) const LONGEST_RECORD: usize = 64 << 10;
pub(super) const LONGEST_NAME: usize = 255;
pub(super) const DEEPEST_NESTING: usize = 32;

/// Names a file, and so the job whose entry that is. It is the time and a random number, so ids sort by age and never recur.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Id(pub(super) String);

impl Id {
    pub(super) fn new() -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(format!("{:016x}{:016x}", now.as_nanos() as u64, random()))
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let valid = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        valid.then(|| Self(text.to_owned()))
    }
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) version: u64,
    /// Repeated here, so that a copy or a link under another name is no second job.
    pub(super) id: Id,
    pub(super) bell: Id,
    pub(super) host: String,
    pub(super) boot: String,
    pub(super) name: String,
    pub(super) program: Option<String>,
    /// The jobs that it was started in, innermost first.
    pub(super) inside: Vec<Id>,
    pub(super) holder: Holder,
    #[serde(flatten)]
    pub(super) state: State,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum State {
    Wants(Wants),
    /// Others must keep off it, but the job has yet to look whether one came at the same time.
    Claims(Stake),
    Has(Stake),
}

impl Record {
    pub(super) fn parse(line: &[u8], id: &Id) -> Result<Self, String> {
        // The parser quotes what it rejects, and that is a stranger's text.
        let at = |error: serde_json::Error| format!("it is unreadable at byte {}", error.column());
        if line.len() > LONGEST_RECORD {
            return Err(format!("it is past the limit of {LONGEST_RECORD} bytes"));
        }
        let record: Self = serde_json::from_slice(line).map_err(at)?;
        let names = [&record.name, &record.host]
            .into_iter()
            .chain(&record.program);
        if record.version != VERSION {
            Err(format!("it has format version {}", record.version))
        } else if record.inside.len() > DEEPEST_NESTING {
            Err(format!("it is inside more than {DEEPEST_NESTING} jobs"))
        } else if Id::parse(&record.bell.0).is_none() {
            Err("its bell has no valid name".into())
        } else if record.id != *id {
            Err("it is a copy of another entry".into())
        } else if names.into_iter().any(|name| name.len() > LONGEST_NAME) {
            Err(format!("a name is past the limit of {LONGEST_NAME} bytes"))
        } else {
            Ok(record)
        }
    }

    pub(super) fn stake(&self) -> Option<&Stake> {
        match &self.state {
            State::Wants(_) => None,
            State::Claims(stake) | State::Has(stake) => Some(stake),
        }
    }

    /// Its stake, unless it waits or is a shared job.
    pub(super) fn held(&self) -> Option<&Stake> {
        self.stake().filter(|stake| stake.pool.is_none())
    }

    /// Whether it stays as it is until it ends.
    pub(super) fn is_settled(&self) -> bool {
        matches!(&self.state, State::Has(stake) if stake.pool.is_none())
    }

    pub(super) fn pool_mut(&mut self) -> Option<&mut Sharing> {
        match &mut self.state {
            State::Wants(_) => None,
            State::Claims(stake) | State::Has(stake) => stake.pool.as_mut(),
        }
    }

    pub(super) fn wants(&self) -> Option<&Wants> {
        match &self.state {
            State::Wants(wants) => Some(wants),
            _ => None,
        }
    }

    /// Whether it has to hear of changes, because it waits or may have to move.
    pub(super) fn listens(&self) -> bool {
        let movable = |stake: &Stake| stake.pool.as_ref().is_some_and(|pool| pool.movable);
        self.stake().is_none_or(movable)
    }
}

/// The sum of a grant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stake {
    pub(super) cpus: CpuSet,
    pub(super) tasks: u32,
    /// For each task.
    #[serde(default)]
    pub(super) millicpus: Option<u32>,
    pub(super) memory: Vec<Charge>,
    pub(super) devices: Vec<AssignedDevice>,
    pub(super) share_devices: bool,
    /// The kernel hides its CPUs from all other processes.
    pub(super) partition: bool,
    /// Only for a shared job.
    pub(super) pool: Option<Sharing>,
}

/// As in [`SharedJob`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sharing {
    pub(super) scope: CpuSet,
    pub(super) movable: bool,
}

impl Sharing {
    pub(super) fn with(&self, grant: Grant) -> SharedJob {
        SharedJob {
            grant,
            scope: self.scope.clone(),
            movable: self.movable,
        }
    }
}

impl Stake {
    pub(super) fn of(grant: &Grant) -> Self {
        let mut memory = BTreeMap::new();
        for charge in grant.charges().filter(|charge| charge.bytes > 0) {
            let sum = memory.entry((charge.node, charge.page_size));
            let sum = sum.or_insert(Charge { bytes: 0, ..charge });
            sum.bytes = sum.bytes.saturating_add(charge.bytes);
        }
        let devices = grant.assigned_devices();
        let devices: BTreeMap<_, _> = devices.map(|device| (device.id(), device)).collect();
        Self {
            cpus: grant.cpus.clone(),
            tasks: grant.plan.tasks.len() as u32,
            millicpus: grant.plan.job.millicpus,
            memory: memory.into_values().collect(),
            devices: devices.into_values().collect(),
            share_devices: grant.plan.job.share_devices,
            ..Self::default()
        }
    }

    /// The same as a grant, whose one task has everything.
    pub(super) fn into_grant(self) -> Grant {
        let mut job = JobSpec::tasks(self.tasks);
        (job.millicpus, job.share_devices) = (self.millicpus, self.share_devices);
        let mut task = Task::new(Some(self.cpus.clone()), Default::default());
        (task.charges, task.devices) = (self.memory, self.devices);
        Grant::new(self.cpus, job, vec![task])
    }

    /// Whether two jobs that were planned without knowing of each other may not both fit.
    pub(super) fn may_clash(&self, other: &Self) -> bool {
        let both_shared = self.pool.is_some() && other.pool.is_some();
        let is_others = |own: &AssignedDevice| other.devices.iter().any(|its| its.pci == own.pci);
        !both_shared && !self.cpus.is_disjoint(&other.cpus)
            || self.millicpus.is_some() && other.millicpus.is_some()
            || self.devices.iter().any(is_others)
            || !self.memory.is_empty() && !other.memory.is_empty()
    }
}
