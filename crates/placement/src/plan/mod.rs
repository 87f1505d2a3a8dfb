//! The planner's entry point and its result.

pub(crate) mod cluster;
pub mod explain;
pub(crate) mod note;
pub(crate) mod outline;
pub(crate) mod overview;
pub(crate) mod ranks;
pub(crate) mod refusal;
mod refusal_form;
pub(crate) mod span;
mod suggest;
pub(crate) mod task;

use pinfold_topo_model::CpuSet;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use crate::solve::Log;
use crate::stored::{self, FileError, Version, is_default};
use crate::{Binding, DeviceClass, HostOrder, Hosts, JobSpec, Layout, Note, Refusal, Task};

/// What every task of a job gets. Store it with serde; read it with [`from_json`](Self::from_json).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Plan {
    version: Version,
    /// The job that was planned.
    #[serde(default = "no_job", skip_serializing_if = "is_no_job")]
    pub job: JobSpec,
    /// The names of the hosts, by index; empty for a lone machine.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// The tasks by rank.
    pub tasks: Vec<Task>,
    /// The arenas and banks of each distinct host, if the job asks for any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layouts: Vec<Layout>,
    /// What the job named and does not get. Show these to the user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
    /// The CPUs that a ledger kept from the job, if it has a binding level or another order than
    /// `pack`. [`check()`](crate::check()) needs them to judge those two.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held: CpuSet,
    /// Whether a resize made the plan. Tasks then keep their CPUs, even against the order, and
    /// their memory, even on nodes that they have left.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resized: bool,
    /// The whole job, if this is one host's part of a gang. Tasks then have their rank and host in that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gang: Option<GangSize>,
    #[serde(skip)]
    pub(crate) records: Records,
}

/// The size of a job of which a plan is one host's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct GangSize {
    /// Its tasks on all hosts.
    pub tasks: u32,
    /// Its hosts.
    pub hosts: u32,
}

/// What the solver said of one distinct host, beyond its tasks.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// The first host of its kind.
    pub(crate) host: u32,
    pub(crate) log: Log,
}

/// The records by host. They are not stored, so plans are equal whatever theirs say.
#[derive(Clone, Debug, Default)]
pub(crate) struct Records(pub(crate) Vec<Record>);

impl Eq for Records {}

impl PartialEq for Records {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Places a job on a [`Topology`](pinfold_topo_model::Topology) or a [`Cluster`](crate::Cluster).
/// The same input always gives the same plan.
///
/// # Errors
/// A [`Refusal`] says what was needed, what there is, and the nearest requests that fit.
pub fn plan<'a>(hosts: impl Into<Hosts<'a>>, job: &JobSpec) -> Result<Plan, Refusal> {
    let hosts = hosts.into();
    Ok(outline::Solution::new(hosts, job)?.into_plan(hosts, job.clone()))
}

impl Plan {
    pub(crate) fn new(job: JobSpec, tasks: Vec<Task>, notes: Vec<Note>) -> Self {
        Self {
            version: Version,
            job,
            hosts: Vec::new(),
            tasks,
            layouts: Vec::new(),
            notes,
            held: CpuSet::new(),
            resized: false,
            gang: None,
            records: Records::default(),
        }
    }

    /// How many tasks the whole job has, also where this is one host's part of a gang.
    pub fn job_tasks(&self) -> u32 {
        self.gang.map_or(self.tasks.len() as u32, |gang| gang.tasks)
    }

    /// Gives the plan of one host its place in a gang or, without one, on its own.
    pub(crate) fn renumber(
        &mut self,
        gang: Option<GangSize>,
        host: u32,
        ranks: impl IntoIterator<Item = u32>,
    ) {
        self.gang = gang;
        for (task, rank) in self.tasks.iter_mut().zip(ranks) {
            (task.rank, task.host) = (rank, host);
        }
        for layout in &mut self.layouts {
            layout.hosts.clear();
            layout.add_host(host);
        }
        self.records
            .0
            .iter_mut()
            .for_each(|record| record.host = host);
    }

    /// Reads a saved plan. One that another program wrote may lack `job`; it is then taken for a
    /// job with as many tasks on the same hosts, each bound and equipped as the first.
    ///
    /// # Errors
    /// On bad syntax, a bad value or a newer format version.
    pub fn from_json(text: &str) -> Result<Self, FileError> {
        let mut plan: Self = stored::from_json(text)?;
        if is_no_job(&plan.job) {
            plan.job = apparent_job(&plan.tasks);
        }
        Ok(plan)
    }
}

/// Stands in for a file's missing job. No plan has this one, since it is not valid.
fn no_job() -> JobSpec {
    JobSpec::tasks(0)
}

fn is_no_job(job: &JobSpec) -> bool {
    *job == no_job()
}

fn apparent_job(tasks: &[Task]) -> JobSpec {
    let mut job = JobSpec::tasks(tasks.len() as u32);
    if !tasks.is_sorted_by_key(|task| task.host) {
        job.host_order = HostOrder::Listed(tasks.iter().map(|task| task.host).collect());
    }
    if let Some(first) = tasks.first() {
        job.mem_policy = Some(first.memory.policy.into());
        let count = |class| {
            first
                .devices
                .iter()
                .filter(|device| device.class() == class)
                .count() as u32
        };
        [job.gpus, job.nics] = [DeviceClass::Gpu, DeviceClass::Nic]
            .map(|class| Some(count(class)).filter(|&count| count > 0));
        job.bind = first.cpus.is_none().then_some(Binding::None);
    }
    job
}
