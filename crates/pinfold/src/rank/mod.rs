//! Placing one rank that another launcher has started, as `pinfold exec` does.
//!
//! Every rank works out the same plan for its host and takes its own task, so ranks need not talk to
//! each other. Nothing here prints, or changes the process.
//!
//! ```
//! use pinfold::{JobSpec, Place, Sim, Topology};
//!
//! let backend = Sim::new(Topology::from_synthetic("pack:2 core:4 pu:1")?);
//! let variables = [("MPI_LOCALRANKID", "1"), ("MPI_LOCALNRANKS", "2")];
//! let variable = |name: &str| Some(variables.iter().find(|(set, _)| *set == name)?.1.to_owned());
//!
//! let share = pinfold::rank::share_in(&backend, &JobSpec::default(), variable)?;
//! assert_eq!(share.task.cpus, Some("4-7".parse()?));
//! backend.place_thread(share.placement())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod common_cpus;
mod error;
mod flux;
mod gpus;
mod hydra;
mod launched;
mod process;

use std::collections::BTreeMap;
use std::fmt;

use pinfold_backend::{Backend, Placement};
use pinfold_launchers::{
    Launch, Launcher, OpenMp, Placeholders, Template, Variables, thread_count,
};
use pinfold_placement::{HostOrder, JobKey, JobSpec, Plan, Runs, Task};
use pinfold_topo_model::{Devices, Topology};

pub use self::error::Error;
use self::launched::Launched;
use crate::environment::{THREADS, chosen_variables, inherited};

/// One rank's part of its host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The machine. Its inherited CPUs are those that the host's ranks divide among them.
    pub topology: Topology,
    /// The plan of this host alone.
    pub plan: Plan,
    /// This rank's task, with the launcher's numbers.
    pub task: Task,
    /// How many ranks the whole job has, or this host if the launcher does not say.
    pub tasks: u32,
    /// Who started this process, if any launcher did.
    pub launcher: Option<Launcher>,
    /// What the user should know, besides the plan's notes. All ranks of a host get the same.
    pub notes: Vec<Note>,
    /// The task's index in `plan.tasks`.
    index: usize,
    /// The variables for its CPUs, memory and devices.
    variables: Variables,
    placeholders: Placeholders,
    /// The OpenMP variables that it gets even if the caller asks for none.
    openmp: OpenMp,
    /// The inherited OpenMP variables, without the `OMP_NUM_THREADS=1` that torchrun adds.
    inherited: BTreeMap<&'static str, String>,
}

impl Share {
    /// What to give [`place_thread`](crate::Place::place_thread), or
    /// [`place_process`](crate::Place::place_process) if threads are running already.
    pub fn placement(&self) -> Placement {
        // An unbound task gets all inherited CPUs, which undoes its launcher's binding.
        let cpus = self.task.cpus.as_ref();
        Placement::from(&self.task)
            .cpus(cpus.unwrap_or(self.topology.inherited_cpus()).clone())
            .best_effort(self.plan.job.best_effort)
    }

    /// The variables to set and to remove: those of [`environment`](crate::environment), and a
    /// thread count in place of torchrun's own 1.
    pub fn variables(&self) -> Variables {
        self.variables_with(OpenMp::AsNeeded, &[])
    }

    /// As [`variables`](Self::variables), with more of OpenMP's and with the caller's own.
    pub fn variables_with(&self, openmp: OpenMp, templates: &[Template]) -> Variables {
        let mut variables = self.variables.clone();
        variables.extend(chosen_variables(
            (&self.topology, &self.plan, self.planned()),
            openmp.max(self.openmp),
            (templates, &self.placeholders),
            &|name| self.inherited.get(name).cloned(),
        ));
        variables
    }

    /// How many threads it should compute on: the user's `OMP_NUM_THREADS`, or else its
    /// [`thread_count`]. A running process should resize its thread pools to this, since they do
    /// not read the variables again.
    pub fn threads(&self) -> u32 {
        let variables = self.variables_with(OpenMp::Count, &[]);
        let counts = variables.set.get(THREADS).or(self.inherited.get(THREADS));
        // The value can be a list for nested regions, such as `4,2`. The first is the outermost.
        let count = counts.and_then(|counts| counts.split(',').next()?.trim().parse().ok());
        count.filter(|&count| count > 0).unwrap_or_else(|| {
            thread_count(
                &self.topology,
                &self.plan.job,
                self.planned(),
                &self.plan.tasks,
            )
        })
    }

    fn planned(&self) -> &Task {
        self.plan.tasks.get(self.index).unwrap_or(&self.task)
    }
}

/// A warning that does not stop a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// Several copies of the inner launcher may be dividing up the same CPUs.
    NestedOverlap {
        /// The launcher that started them.
        outer: Launcher,
        /// How many tasks it has on this host.
        tasks: u16,
        /// This rank's launcher.
        inner: Launcher,
    },
    /// Flux cannot be asked how many tasks this host has.
    NoTaskMap,
    /// A best-effort job runs without its quota of CPU time.
    DroppedQuota,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NestedOverlap { outer, tasks, inner } => write!(
                f,
                "{outer} started {tasks} tasks on this host and did not bind them apart: if each runs {inner}, their ranks overlap"
            ),
            Self::NoTaskMap => f.write_str(
                "`flux job taskmap` cannot be run here, so the tasks are taken to be spread evenly over the hosts",
            ),
            Self::DroppedQuota => write!(
                f,
                "dropped {}, which needs a cgroup",
                JobKey::from("max_millicpus")
            ),
        }
    }
}

/// This process's share of `job`. All ranks of a host must pass the same job.
///
/// The launcher decides how many ranks there are. Without one, the process is the only rank.
///
/// # Errors
/// If the ranks could not agree on a plan, or the job does not fit the host.
pub fn share(backend: &dyn Backend, job: &JobSpec) -> Result<Share, Error> {
    share_in(backend, job, inherited)
}

/// As [`share`], but looks up environment variables with `variable`.
///
/// # Errors
/// As for [`share`].
pub fn share_in(
    backend: &dyn Backend,
    job: &JobSpec,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Share, Error> {
    let mut launched = Launched::new(backend, &variable, job.tasks)?;
    if !job.host_lists.is_empty() {
        return Err(Error::HostLists);
    }
    let mut job = job.clone();
    job.tasks = Some(launched.local_tasks().get().into());
    (job.tasks_per_host, job.host_order) = (Runs::default(), HostOrder::Block);
    let mut machine = backend.topology(job.devices())?;
    if job.within.is_none() {
        machine = launched.with_common_cpus(machine)?;
    }
    launched.share(machine, job)
}

/// As [`share_in`], for the job that srun's or mpirun's flags describe on this host. `amend` may
/// add keys that move no task, such as the job's memory.
///
/// # Errors
/// As for [`share`], and those of `amend`.
pub fn share_as<E: From<Error>>(
    backend: &dyn Backend,
    launch: &Launch,
    amend: impl FnOnce(JobSpec) -> Result<JobSpec, E>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Share, E> {
    let mut launched = Launched::new(backend, &variable, launch.tasks())?;
    let mut launch = launch.clone().on_one_host(launched.local_tasks());
    let machine = backend.topology(Devices::read_if(launch.needs_devices()));
    let machine = launched.with_common_cpus(machine.map_err(Error::from)?)?;
    launched.limit_to_visible_gpus(&mut launch, &machine)?;
    let job = amend(launch.job(&machine).map_err(Error::from)?)?;
    Ok(launched.share(machine, job)?)
}
