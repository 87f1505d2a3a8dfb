//! The contents of an entry: a record as one line of JSON, followed by the job's plan.
//!
//! Other jobs read only the record. It has totals and no tasks, so its size bounds the time that it
//! takes to read.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use pinfold_placement::{AssignedDevice, Charge, Grant, JobSpec, SharedJob, Task};
use pinfold_topo_model::CpuSet;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::queue::Wants;

pub(super) const VERSION: u64 = 2;
pub(super) const MAX_RECORD_BYTES: usize = 64 << 10;
pub(super) const MAX_NAME_BYTES: usize = 255;
pub(super) const MAX_NESTING: usize = 32;

/// The id in a file's name. An entry's id also identifies its job. It is the time followed by a
/// random number, so ids sort by age and never repeat.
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
    /// The id in the file's name, repeated so that a copy or a hard link is not taken for another
    /// job.
    pub(super) id: Id,
    /// The id in the name of the job's FIFO.
    #[serde(rename = "bell")]
    pub(super) fifo: Id,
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
pub(super) enum State {
    /// The job is in the queue.
    #[serde(rename = "wants")]
    Waiting(Wants),
    /// Other jobs must avoid these resources, but the job may still withdraw after a conflict.
    #[serde(rename = "claims")]
    Claimed(Resources),
    /// The claim is confirmed.
    #[serde(rename = "has")]
    Granted(Resources),
}

impl Record {
    pub(super) fn parse(line: &[u8], id: &Id) -> Result<Self, String> {
        // serde's message quotes the input, which another user wrote. So give only the position.
        let at = |error: serde_json::Error| format!("it is unreadable at byte {}", error.column());
        if line.len() > MAX_RECORD_BYTES {
            return Err(format!("it is past the limit of {MAX_RECORD_BYTES} bytes"));
        }
        let record: Self = serde_json::from_slice(line).map_err(at)?;
        let names = [&record.name, &record.host]
            .into_iter()
            .chain(&record.program);
        if record.version != VERSION {
            Err(format!("it has format version {}", record.version))
        } else if record.inside.len() > MAX_NESTING {
            Err(format!("it is inside more than {MAX_NESTING} jobs"))
        } else if Id::parse(&record.fifo.0).is_none() {
            Err("its named pipe has no valid name".into())
        } else if record.id != *id {
            Err("it is a copy of another entry".into())
        } else if names.into_iter().any(|name| name.len() > MAX_NAME_BYTES) {
            Err(format!(
                "a name is past the limit of {MAX_NAME_BYTES} bytes"
            ))
        } else {
            Ok(record)
        }
    }

    pub(super) fn resources(&self) -> Option<&Resources> {
        match &self.state {
            State::Waiting(_) => None,
            State::Claimed(resources) | State::Granted(resources) => Some(resources),
        }
    }

    /// The resources of an exclusive job; `None` for a waiting or a shared job.
    pub(super) fn exclusive(&self) -> Option<&Resources> {
        self.resources()
            .filter(|resources| resources.pool.is_none())
    }

    /// Whether the record will not change again before the job ends.
    pub(super) fn is_final(&self) -> bool {
        matches!(&self.state, State::Granted(resources) if resources.pool.is_none())
    }

    /// Marks a shared job as one that cannot be moved.
    pub(super) fn forbid_moves(&mut self) {
        if let State::Claimed(resources) | State::Granted(resources) = &mut self.state
            && let Some(pool) = &mut resources.pool
        {
            pool.movable = false;
        }
    }

    pub(super) fn wants(&self) -> Option<&Wants> {
        match &self.state {
            State::Waiting(wants) => Some(wants),
            _ => None,
        }
    }

    /// Whether the job must be woken when the ledger changes, because it waits or may have to move.
    pub(super) fn needs_wakeups(&self) -> bool {
        let movable =
            |resources: &Resources| resources.pool.as_ref().is_some_and(|pool| pool.movable);
        self.resources().is_none_or(movable)
    }
}

/// A grant's totals over all of its tasks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Resources {
    pub(super) cpus: CpuSet,
    pub(super) tasks: u32,
    /// For each task.
    #[serde(default)]
    pub(super) millicpus: Option<u32>,
    pub(super) memory: Vec<Charge>,
    pub(super) devices: Vec<AssignedDevice>,
    pub(super) share_devices: bool,
    /// Its CPUs are a cgroup partition, so the kernel hides them from all other processes.
    pub(super) partition: bool,
    /// Set for a shared or fractional job, and `None` for an exclusive one.
    pub(super) pool: Option<Sharing>,
}

/// The fields of a [`SharedJob`] other than its grant.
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

impl Resources {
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

    /// A grant with one task that has all of these resources.
    pub(super) fn into_grant(self) -> Grant {
        let mut job = JobSpec::tasks(self.tasks);
        (job.millicpus, job.share_devices) = (self.millicpus, self.share_devices);
        let mut task = Task::new(Some(self.cpus.clone()), Default::default());
        (task.charges, task.devices) = (self.memory, self.devices);
        Grant::new(self.cpus, job, vec![task])
    }

    /// Whether two jobs that were planned without seeing each other might not fit together. It errs
    /// towards yes, which only costs a retry.
    pub(super) fn may_conflict(&self, other: &Self) -> bool {
        let both_shared = self.pool.is_some() && other.pool.is_some();
        let is_others = |own: &AssignedDevice| other.devices.iter().any(|its| its.pci == own.pci);
        !both_shared && !self.cpus.is_disjoint(&other.cpus)
            || self.millicpus.is_some() && other.millicpus.is_some()
            || self.devices.iter().any(is_others)
            || !self.memory.is_empty() && !other.memory.is_empty()
    }
}

/// A grant of memory alone.
pub(super) fn memory_grant(memory: Vec<Charge>) -> Grant {
    let resources = Resources {
        memory,
        ..Resources::default()
    };
    resources.into_grant()
}

/// Jobs of different releases share one ledger, so the keys must never change.
#[test]
fn a_record_keeps_its_keys() {
    use serde_json::{Value, json};

    let id = Id::new();
    let resources = json!({
        "cpus": "0-1", "tasks": 1, "millicpus": null, "memory": [], "devices": [],
        "share_devices": false, "partition": false, "pool": {"scope": "0-3", "movable": true},
    });
    let wants = json!({"cpus": "0-1", "devices": [], "nodes": ""});
    for (state, details) in [
        ("wants", &wants),
        ("claims", &resources),
        ("has", &resources),
    ] {
        let line = json!({
            "version": 2, "id": id, "bell": id, "host": "h", "boot": "b", "name": "n",
            "program": null, "inside": [], "holder": {"kind": "lease"}, state: details,
        });
        let record = Record::parse(line.to_string().as_bytes(), &id).unwrap();
        assert_eq!(record.wants().is_some(), state == "wants");
        assert_eq!(matches!(record.state, State::Claimed(_)), state == "claims");
        let written: Value = serde_json::to_value(&record).unwrap();
        assert_eq!(written, line);
    }
}
