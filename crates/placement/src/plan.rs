//! The planner's entry point and its result.

use pinfold_topo_model::Topology;
use serde::{Deserialize, Serialize};

use crate::host::{self, Holdings};
use crate::stored::{self, FileError, Version, is_default};
use crate::{Binding, JobSpec, Note, Refusal, Task};

/// What every task of a job gets. Store it with serde; read it with [`from_json`](Self::from_json).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PlanFile")]
#[non_exhaustive]
pub struct Plan {
    version: Version,
    /// The job that was planned.
    pub job: JobSpec,
    /// The tasks by rank.
    pub tasks: Vec<Task>,
    /// What the job named and does not get. Show these to the user.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
}

/// Places a job on a machine. The same input always gives the same plan.
///
/// # Errors
/// A [`Refusal`] says what was needed, what there is, and the nearest requests that fit.
pub fn plan(topology: &Topology, job: &JobSpec) -> Result<Plan, Refusal> {
    let attempt = |job: &JobSpec| {
        job.validate()?;
        host::place(topology, job, job.tasks, &Holdings::default())
    };
    match attempt(job) {
        Ok(placed) => Ok(Plan::new(job.clone(), placed.tasks, placed.notes)),
        Err(reason) => Err(Refusal::new(reason, job, |job| attempt(job).is_ok())),
    }
}

impl Plan {
    pub(crate) fn new(job: JobSpec, tasks: Vec<Task>, notes: Vec<Note>) -> Self {
        Self {
            version: Version,
            job,
            tasks,
            notes,
        }
    }

    /// Reads a saved plan. One that another program wrote may lack `job`; it is then taken for a
    /// job with as many tasks, and with the memory policy and binding of the first.
    ///
    /// # Errors
    /// On bad syntax, a bad value or a newer format version.
    pub fn from_json(text: &str) -> Result<Self, FileError> {
        stored::from_json(text)
    }
}

#[derive(Deserialize)]
struct PlanFile {
    version: Version,
    job: Option<JobSpec>,
    tasks: Vec<Task>,
    #[serde(default)]
    notes: Vec<Note>,
}

impl From<PlanFile> for Plan {
    fn from(
        PlanFile {
            version,
            job,
            tasks,
            notes,
        }: PlanFile,
    ) -> Self {
        let job = job.unwrap_or_else(|| apparent_job(&tasks));
        Self {
            version,
            job,
            tasks,
            notes,
        }
    }
}

fn apparent_job(tasks: &[Task]) -> JobSpec {
    let mut job = JobSpec::tasks(tasks.len() as u32);
    if let Some(first) = tasks.first() {
        job.mem_policy = Some(first.memory.policy.into());
        job.bind = first.cpus.is_none().then_some(Binding::None);
    }
    job
}
