//! `--cgroup`: a cpuset for each task, which it cannot leave and which nothing outlives.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use clap::ValueEnum;
use pinfold::cgroup::{Cgroup, Hierarchy, Job, Leftovers, Limits, Partition, Step};
use pinfold::ledger_file::Move;
use pinfold::{
    ArenaSpec, Backend, BackendError, Budget, ByteSize, JobError, JobSpec, Plan, Task, Topology,
};

use crate::error::{Error, Result, note};
use crate::watchdog::Watchdog;

#[derive(clap::Args)]
#[command(next_help_heading = "Cgroups")]
pub(super) struct CgroupArgs {
    /// Confine each task to a cpuset, and kill whatever is left in it when the job ends
    #[arg(long)]
    cgroup: bool,
    /// Work under this delegated cgroup [default: our own, or a new scope of systemd's]
    #[arg(long, value_name = "DIR", requires = "cgroup")]
    cgroup_root: Option<PathBuf>,
    /// The most memory that the whole job may use
    #[arg(long, value_name = "SIZE", requires = "cgroup")]
    memory_limit: Option<ByteSize>,
    /// Take the job's CPUs away from all other processes
    #[arg(long, value_name = "KIND", requires = "cgroup", ignore_case = true)]
    partition: Option<PartitionKind>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PartitionKind {
    /// Nothing else runs there
    Exclusive,
    /// Nor does the kernel balance threads among them
    Isolated,
}

/// The cgroups of a running job. Dropping them kills what is left, too.
pub(super) struct Confinement {
    /// By rank.
    groups: Vec<Cgroup>,
    step: Step,
    job: Job,
    memory_limit: Option<ByteSize>,
    /// Last, so that it is dismissed only after the job has ended.
    _watchdog: Option<Watchdog>,
}

impl CgroupArgs {
    pub(super) fn is_partition(&self) -> bool {
        self.partition.is_some()
    }

    /// Refuses a job that needs more than `--memory-limit`, and takes a share of memory to be of that.
    pub(super) fn fit_to_limit(
        &self,
        job: &mut JobSpec,
        machine: impl FnOnce() -> Topology,
    ) -> Result<()> {
        let Some(limit) = self.memory_limit else {
            return Ok(());
        };
        if limit < ByteSize::mib(1) {
            return Err(Error::input(JobError::TooLittle {
                key: "memory_limit".into(),
                size: limit,
            }));
        }
        let mut machine = machine().description();
        machine.memory_limit = Some(limit.0.min(machine.memory_limit.unwrap_or(u64::MAX)));
        let plan = pinfold::plan(&Topology::new(machine).map_err(Error::input)?, job)?;
        if let Some(
            spec @ ArenaSpec {
                budget: Budget::Percent(_),
                ..
            },
        ) = &mut job.arenas
        {
            let arenas = plan.layouts.iter().flat_map(|layout| &layout.arenas);
            spec.budget = ByteSize(arenas.map(|arena| arena.bytes).sum()).into();
        }
        Ok(())
    }

    /// Makes the job's cgroups, if they were asked for.
    pub(super) fn confine(
        &self,
        backend: &Arc<dyn Backend>,
        topology: &Topology,
        plan: &Plan,
    ) -> Result<Option<Confinement>> {
        if !self.cgroup {
            return Ok(None);
        }
        let hierarchy = match self
            .cgroup_root
            .as_ref()
            .or(crate::settings::get().cgroup_root.as_ref())
        {
            Some(root) => Hierarchy::under(backend.clone(), root)?,
            None => Hierarchy::find(backend.clone())?,
        };
        let mut watchdog = (!backend.is_simulated())
            .then(|| Watchdog::start(hierarchy.base()))
            .transpose()?;

        let shares = Limits::covering(topology, plan, &plan.tasks);
        let mut whole = shares.clone();
        whole.memory_bytes = self.memory_limit.map(|limit| limit.0);
        whole.partition = match self.partition {
            None => Partition::Shared,
            Some(PartitionKind::Exclusive) => Partition::Exclusive,
            Some(PartitionKind::Isolated) => Partition::Isolated,
        };
        let (user, name) = names(&**backend);
        let job = hierarchy.start_job(&user, &name, &whole)?;
        if let Some(watchdog) = &mut watchdog {
            watchdog.guard(job.path())?;
        }
        let step = job.start_step("0", &shares)?;
        let group = |task: &Task| {
            step.add_task(
                &task.rank.to_string(),
                &Limits::covering(topology, plan, [task]),
            )
        };
        let groups = plan.tasks.iter().map(group).collect::<Result<_, _>>()?;
        Ok(Some(Confinement {
            groups,
            step,
            job,
            memory_limit: self.memory_limit,
            _watchdog: watchdog,
        }))
    }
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
        self.job.resize(&of_job(&new))
    }

    pub(super) fn group_of(&self, task: &Task) -> &Cgroup {
        &self.groups[task.rank as usize]
    }

    /// Kills what is left, and removes the cgroups.
    pub(super) fn end(self) -> Result<(), BackendError> {
        // A victim need not be a task, so a job that succeeded may have had one too.
        if let (Some(limit), Ok(kills @ 1..)) = (self.memory_limit, self.job.oom_kills()) {
            let processes = if kills == 1 { "process" } else { "processes" };
            note(format_args!(
                "out of memory: the kernel killed {kills} {processes} of the job, whose --memory-limit is {limit}"
            ));
        }
        self.step.end(Leftovers::Kill).and(self.job.end())
    }
}
