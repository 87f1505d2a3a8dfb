//! The entry point, [`plan()`], and its result.
//!
//! [`outline`] divides the ranks among the hosts and runs the solver once for each distinct host.
//! If that fails, [`suggest`] looks for similar jobs that fit.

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
    /// The names of the hosts, by index. Empty if the plan is for a single machine.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// The tasks by rank.
    pub tasks: Vec<Task>,
    /// The arenas and banks of each distinct host, if the job asks for any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layouts: Vec<Layout>,
    /// Where the plan departs from what the job asked for. Show these to the user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
    /// The CPUs that a ledger withheld from the job. They are recorded only if the job has `bind`
    /// or an order other than `pack`, because [`check()`](crate::check()) needs them to verify
    /// those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held: CpuSet,
    /// Whether the plan comes from a resize. Tasks may then be out of order, and have memory on
    /// nodes where they no longer run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resized: bool,
    /// The size of the whole job, if this is one host's part of a gang. Each task's `rank` and
    /// `host` then refer to the whole job.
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

/// The solver's log for one distinct host.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// The first host of its kind.
    pub(crate) host: u32,
    pub(crate) log: Log,
}

/// The records, sorted by host. They are not serialized, so comparing plans ignores them.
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

    /// Sets the ranks and the host index of a one-host plan, as a part of `gang` or as a plan by
    /// itself.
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

    /// Reads a saved plan. A plan that another program wrote may lack `job`. One is then inferred,
    /// with the same number of tasks and hosts, and the first task's binding, memory policy and
    /// numbers of devices.
    ///
    /// # Errors
    /// On bad syntax, a bad value or a newer format version.
    pub fn from_json(text: &str) -> Result<Self, FileError> {
        let mut plan: Self = stored::from_json(text)?;
        if is_no_job(&plan.job) {
            plan.job = infer_job(&plan.tasks);
        }
        Ok(plan)
    }
}

/// Marks that a file has no job. No real plan has this job, since it is invalid.
fn no_job() -> JobSpec {
    JobSpec::tasks(0)
}

fn is_no_job(job: &JobSpec) -> bool {
    *job == no_job()
}

fn infer_job(tasks: &[Task]) -> JobSpec {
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
