//! Confining each task to a cgroup. Whatever is left there at the end is killed.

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
const MIN_MEMORY_LIMIT: ByteSize = ByteSize::mib(1);

/// The cgroups of a running job. Dropping this also kills the processes that are left in them.
pub(super) struct Confinement {
    /// By rank.
    groups: Vec<Cgroup>,
    step: Step,
    job: Job,
    memory_limit: Option<ByteSize>,
}

/// The first of the job's limits that only a cgroup enforces.
pub(super) fn limit_needing_cgroup(job: &JobSpec, options: &Options) -> Option<&'static str> {
    let limits = [
        ("max_millicpus", job.max_millicpus.is_some()),
        ("memory_limit", options.memory_limit.is_some()),
        ("partition", options.partition != Partition::Shared),
    ];
    let mut asked = limits.into_iter().filter(|&(_, asked)| asked);
    asked.next().map(|(limit, _)| limit)
}

/// Refuses a job that needs more than its memory limit. An arena budget in percent becomes that
/// percentage of the limit, in bytes.
pub(super) fn apply_memory_limit(
    job: &mut JobSpec,
    topology: &Topology,
    options: &Options,
) -> Result<()> {
    let Some(limit) = options.memory_limit else {
        return Ok(());
    };
    if limit < MIN_MEMORY_LIMIT {
        return Err(JobError::TooLittle {
            key: "memory_limit".into(),
            size: limit,
        }
        .into());
    }
    // Ignore a ledger error here, since the admission reports it.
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

/// The user's and the job's names in the cgroup tree. The job's includes the time, since another
/// pid namespace can have the same process id.
fn cgroup_names(backend: &dyn Backend) -> (String, String) {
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
        if run.options.partition != Partition::Shared {
            // Without the idle threads of its cores, other processes would still run on those cores.
            whole.cpus |= &run.granted_cpus;
        }
        let (user, name) = cgroup_names(&*run.backend);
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

    /// Gives each task of a shared job its new CPUs. A cpuset must lie within its parent's, so the
    /// job's and the step's cgroups have both the old and the new CPUs until the tasks have moved.
    pub(super) fn apply_move(&self, change: &Move) -> Result<(), BackendError> {
        let covering = |tasks: &[Task]| {
            let mut limits = Limits::covering(&change.topology, &change.plan, tasks);
            limits.cpus |= &change.inner_job_cpus;
            limits
        };
        let of_job = |limits: &Limits| {
            let mut whole = limits.clone();
            whole.memory_bytes = self.memory_limit.map(|limit| limit.0);
            whole
        };
        let (new, mut both) = (covering(&change.plan.tasks), covering(&change.plan.tasks));
        both.cpus |= &self.step.granted()?.cpus;
        self.job.resize(&of_job(&both))?;
        self.step.resize(&both)?;
        for (group, task) in self.groups.iter().zip(change.plan.tasks.chunks(1)) {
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
        // The OOM killer may have chosen a task's child, so check even if the job succeeded.
        let kills = || self.job.usage().ok()?.oom_kills;
        if let Some(limit) = self.memory_limit
            && let Some(kills @ 1..) = kills()
        {
            (options.on_event)(Event::OutOfMemory { kills, limit });
        }
        self.step.end(Leftovers::Kill).and(self.job.end())
    }
}
