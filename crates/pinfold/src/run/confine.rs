//! A cpuset for each task, which it cannot leave and which nothing outlives.

use std::path::Path;
use std::time::SystemTime;

use pinfold_backend::cgroup::{Cgroup, Hierarchy, Job, Leftovers, Limits, Partition, Step};
use pinfold_backend::{Backend, BackendError};
use pinfold_placement::{Budget, ByteSize, JobError, JobSpec, Task};
use pinfold_topo_model::Topology;

use super::{Event, Options, Run};
use crate::error::{Error, Result};
use crate::ledger_file::Move;

/// Below this a task is killed before its program has been loaded.
const LEAST_MEMORY: ByteSize = ByteSize::mib(1);

/// The cgroups of a running job. Dropping them kills what is left, too.
pub(super) struct Confinement {
    /// By rank.
    groups: Vec<Cgroup>,
    step: Step,
    job: Job,
    memory_limit: Option<ByteSize>,
}

/// The first of the job's limits that only a cgroup enforces.
pub(super) fn needed_for(job: &JobSpec, options: &Options) -> Option<&'static str> {
    let limits = [
        ("max_millicpus", job.max_millicpus.is_some()),
        ("memory_limit", options.memory_limit.is_some()),
        ("partition", options.partition != Partition::Shared),
    ];
    let mut asked = limits.into_iter().filter(|&(_, asked)| asked);
    asked.next().map(|(limit, _)| limit)
}

/// Refuses a job that needs more than its memory limit, and takes a share of memory to be of that.
pub(super) fn fit_to_limit(
    job: &mut JobSpec,
    topology: &Topology,
    options: &Options,
) -> Result<()> {
    let Some(limit) = options.memory_limit else {
        return Ok(());
    };
    if limit < LEAST_MEMORY {
        return Err(JobError::TooLittle {
            key: "memory_limit".into(),
            size: limit,
        }
        .into());
    }
    // What is wrong with the ledger, the admission reports.
    let whole = (options.ledger.as_ref()).and_then(|file| file.without_partitions(topology).ok());
    let mut machine = whole.as_ref().unwrap_or(topology).description();
    machine.memory_limit = Some(limit.0.min(machine.memory_limit.unwrap_or(u64::MAX)));
    let machine = Topology::new(machine);
    let machine = machine.map_err(|error| BackendError::Discovery(error.to_string()))?;
    let plan = pinfold_placement::plan(&machine, job)?;
    if let Some(spec) = &mut job.arenas
        && let Budget::Percent(_) = spec.budget
    {
        let arenas = plan.layouts.iter().flat_map(|layout| &layout.arenas);
        spec.budget = ByteSize(arenas.map(|arena| arena.bytes).sum()).into();
    }
    Ok(())
}

/// The names of the user and the job. A process id alone may recur in another pid namespace.
fn names(backend: &dyn Backend) -> (String, String) {
    if backend.is_simulated() {
        return ("UID".into(), "ID".into());
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let job = format!("{}-{:x}", backend.current_process(), now.subsec_nanos());
    (nix::unistd::geteuid().to_string(), job)
}

impl Confinement {
    pub(super) fn start(run: &Run, hierarchy: &Hierarchy) -> Result<Self, BackendError> {
        let covering = |tasks: &[Task]| Limits::covering(&run.topology, &run.plan, tasks);
        let (shares, memory_limit) = (covering(&run.plan.tasks), run.options.memory_limit);
        let mut whole = shares.clone().with_partition(run.options.partition);
        whole.memory_bytes = memory_limit.map(|limit| limit.0);
        let (user, name) = names(&*run.backend);
        let job = hierarchy.start_job(&user, &name, &whole)?;
        let step = job.start_step("0", &shares)?;
        let group = |task: &[Task]| step.add_task(&task[0].rank.to_string(), &covering(task));
        let groups = run
            .plan
            .tasks
            .chunks(1)
            .map(group)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            groups,
            step,
            job,
            memory_limit,
        })
    }

    pub(super) fn path(&self) -> &Path {
        self.job.path()
    }

    /// Gives each task of a shared job its new CPUs. Meanwhile the job has both the old and the new.
    pub(super) fn follow(&self, step: &Move) -> Result<(), BackendError> {
        let covering = |tasks: &[Task]| {
            let mut limits = Limits::covering(&step.topology, &step.plan, tasks);
            limits.cpus |= &step.spared;
            limits
        };
        let of_job = |limits: &Limits| {
            let mut whole = limits.clone();
            whole.memory_bytes = self.memory_limit.map(|limit| limit.0);
            whole
        };
        let (new, mut both) = (covering(&step.plan.tasks), covering(&step.plan.tasks));
        both.cpus |= &self.step.granted()?.cpus;
        self.job.resize(&of_job(&both))?;
        self.step.resize(&both)?;
        for (group, task) in self.groups.iter().zip(step.plan.tasks.chunks(1)) {
            group.resize(&covering(task))?;
        }
        self.step.resize(&new)?;
        self.job.resize(&of_job(&new)).map(drop)
    }

    pub(super) fn group_of(&self, task: &Task) -> Result<&Cgroup> {
        let group = self.groups.get(task.rank as usize);
        group.ok_or(Error::NoSuchTask(task.rank))
    }

    /// Kills what is left, and removes the cgroups.
    pub(super) fn end(self, options: &Options) -> Result<(), BackendError> {
        // A victim need not be a task, so a job that succeeded may have had one too.
        let kills = || self.job.usage().ok()?.oom_kills;
        if let Some(limit) = self.memory_limit
            && let Some(kills @ 1..) = kills()
        {
            (options.tell)(Event::OutOfMemory { kills, limit });
        }
        self.step.end(Leftovers::Kill).and(self.job.end())
    }
}
