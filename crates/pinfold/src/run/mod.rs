//! One job on this machine from start to end, as `pinfold run` does it: admitted to the machine's
//! ledger, confined if asked, started and supervised.
//!
//! ```
//! use pinfold::ledger_file::LedgerFile;
//! use pinfold::run::{Options, Run};
//! use pinfold::{Devices, JobSpec};
//!
//! # let directory = tempfile::tempdir()?;
//! let backend = pinfold::backend()?;
//! let machine = backend.topology(Devices::Skip)?;
//! let mut options = Options::default();
//! options.ledger = Some(LedgerFile::at(directory.path().join("ledger.json")));
//!
//! let job = JobSpec::tasks(1).cpus(1);
//! let run = Run::admit(backend, machine, job, ["true"], options)?;
//! assert_eq!(run.wait()?, None);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admit;
mod confine;
mod options;
mod port;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io, thread};

#[cfg(feature = "pool")]
use pinfold_arena::SharedMemory;
use pinfold_backend::cgroup::{Ceilings, Hierarchy};
use pinfold_backend::{Backend, BackendError, Child, Pid, Place, Placement};
use pinfold_launchers::{OpenMp, Placeholders, Variables, torch_job, torch_variables};
use pinfold_placement::{JobSpec, Plan, Task};
use pinfold_topo_model::{CpuSet, Topology};

pub(crate) use self::admit::holds_cpus;
use self::confine::Confinement;
pub use self::options::{Event, Options};
use crate::environment::{chosen_variables, inherited, place_variables};
use crate::error::{Error, Result};
use crate::ledger_file::{Lease, Move};
use crate::supervisor::{Failure, Supervisor};

/// A job that has been granted its part of the machine. Dropping it releases the grant, and kills
/// any processes that are left in its cgroups.
///
/// [`wait`](Self::wait) starts and supervises the tasks. A caller with a loop of its own uses
/// [`command`](Self::command), [`spawn`](Self::spawn), [`keep`](Self::keep) and [`end`](Self::end).
pub struct Run {
    backend: Arc<dyn Backend>,
    topology: Topology,
    plan: Plan,
    granted_cpus: CpuSet,
    /// Never empty.
    command: Vec<OsString>,
    /// `PINFOLD_LEDGER` and `PINFOLD_JOB`, so that a job started by a task divides this job's
    /// grant.
    variables: Vec<(&'static str, OsString)>,
    /// Where rank 0 listens, under torch.distributed.
    master: Option<SocketAddr>,
    options: Options,
    /// The banks and replicas that the tasks share; `None` for a simulated job, which runs nothing.
    #[cfg(feature = "pool")]
    shared: Option<SharedMemory>,
    confinement: Mutex<Option<Confinement>>,
    /// Declared last, so that the grant is released only after the cgroups have been emptied.
    lease: Option<Mutex<Lease>>,
}

impl Run {
    /// Plans `job` beside the other jobs of the ledger, and enters it there. Every task will run
    /// `command`, which is a program and its arguments.
    ///
    /// A job without a size holds no CPUs, so it still runs if the ledger's files cannot be used. A
    /// simulated job is planned as if the ledger were empty, and is not entered in it.
    ///
    /// # Errors
    /// If the job does not fit, the ledger cannot be used, the job's banks cannot be made, or
    /// `command` is empty.
    pub fn admit(
        backend: Arc<dyn Backend>,
        mut topology: Topology,
        mut job: JobSpec,
        command: impl IntoIterator<Item = impl Into<OsString>>,
        mut options: Options,
    ) -> Result<Self> {
        let command: Vec<OsString> = command.into_iter().map(Into::into).collect();
        let program = command.first().ok_or(Error::NoProgram)?;
        let simulates_ledger = options.ledger.take_if(|_| backend.is_simulated()).is_some();
        confine::apply_memory_limit(&mut job, &topology, &options)?;
        let admitted = admit::admit(&mut topology, &job, program, &options, simulates_ledger)?;
        // Choose the port only now, since it stays reserved for just a minute and the job may have
        // waited longer.
        let master = (options.torch && !backend.is_simulated()).then(port::free_address);
        Ok(Self {
            master: master.transpose()?,
            #[cfg(feature = "pool")]
            shared: (!backend.is_simulated())
                .then(|| SharedMemory::new(Arc::clone(&backend), &admitted.plan, 0))
                .transpose()?,
            backend,
            topology,
            plan: admitted.plan,
            granted_cpus: admitted.granted_cpus,
            command,
            variables: admitted.variables,
            options,
            confinement: Mutex::default(),
            lease: admitted.lease.map(Mutex::new),
        })
    }

    /// The machine that the plan is for.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The plan as it was admitted. It does not follow a shared job's later moves.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Whether it has an entry in a ledger, which must be [kept](Self::keep).
    pub fn is_in_a_ledger(&self) -> bool {
        self.lease.is_some()
    }

    /// Makes a cgroup for each task, which limits any affinity that the task sets. Whatever is still
    /// in it when the job ends is killed. Returns the directory of the job's cgroup.
    ///
    /// # Errors
    /// If the kernel does not grant the limits exactly.
    pub fn confine(&mut self, hierarchy: &Hierarchy) -> Result<PathBuf, BackendError> {
        let confinement = Confinement::start(self, hierarchy)?;
        let path = confinement.path().to_owned();
        *locked(&self.confinement) = Some(confinement);
        self.warn_of_quota();
        Ok(path)
    }

    /// Warns if the CPU quota of an ancestor cgroup gives the job less time than its CPUs have.
    fn warn_of_quota(&self) {
        let cpus: CpuSet = self.plan.tasks.iter().flat_map(|task| &task.cpus).collect();
        let ceilings = Ceilings::of(&*self.backend, self.backend.current_process());
        let quota = ceilings.ok().and_then(|ceilings| ceilings.cpu_quota);
        if let Some(quota) = quota.filter(|&quota| quota < cpus.len() as f64) {
            let cpus = cpus.len();
            (self.options.on_event)(Event::Throttled { cpus, quota });
        }
    }

    /// A task's command, with its variables. Only rank 0 gets the caller's standard input, since
    /// several readers would race for it.
    pub fn command(&self, task: &Task) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command.envs(self.variables.iter().cloned());
        self.variables_of(task).apply(&mut command);
        if task.rank != 0 {
            command.stdin(Stdio::null());
        }
        command
    }

    fn variables_of(&self, task: &Task) -> Variables {
        let (topology, plan, options) = (&self.topology, &self.plan, &self.options);
        let for_torch = options.torch.then(|| torch_job(topology, plan));
        let job = for_torch.as_ref().unwrap_or(&plan.job);
        let mut variables = place_variables(topology, plan, job, task, &inherited);
        if let Some(master) = self.master {
            variables.extend(torch_variables(topology, plan, task, master));
        }
        let at_least = if options.torch {
            OpenMp::Count
        } else {
            OpenMp::AsNeeded
        };
        let placeholders = Placeholders::new(topology, task, plan.tasks.len() as u32);
        variables.extend(chosen_variables(
            (topology, plan, task),
            options.openmp.max(at_least),
            (&options.env, &placeholders),
            &inherited,
        ));
        variables
    }

    /// Starts a task with its CPUs, memory policy and cgroup, and passes it the shared banks and
    /// replicas. The task is killed if the calling process dies.
    ///
    /// # Errors
    /// If the program cannot be run, the kernel refuses the placement, or the job has a limit that
    /// only a cgroup enforces and is not [confined](Self::confine).
    pub fn spawn(&self, task: &Task, command: Command) -> Result<Child> {
        #[cfg(feature = "pool")]
        let command = {
            let mut command = command;
            if let Some(shared) = &self.shared {
                shared.pass_to(&mut command, task)?;
            }
            command
        };
        let job = &self.plan.job;
        let mut placement = Placement::from(task)
            .best_effort(job.best_effort)
            .die_with_parent(true);
        let confinement = locked(&self.confinement);
        match (
            confinement.as_ref(),
            confine::limit_needing_cgroup(job, &self.options),
        ) {
            (Some(confinement), _) => placement = placement.cgroup(confinement.group_of(task)?),
            (None, Some(limit)) if !job.best_effort => return Err(Error::Unconfined(limit.into())),
            (None, Some(limit)) if task.rank == 0 => {
                (self.options.on_event)(Event::DroppedLimit(&limit.into()));
            }
            (None, _) => {}
        }
        Ok(self.backend.spawn(placement, command)?)
    }

    /// Maintains the job's entry in the ledger, and moves a shared job as other jobs come and go.
    /// It blocks until `stop` is readable or closed, so call it on a thread of its own.
    ///
    /// `tasks` are in rank order. A move applies to them and their descendants. Set `adopted` if
    /// the caller is the subreaper of the job's orphans: all of its other children then move too.
    pub fn keep(&self, tasks: &[Pid], adopted: bool, stop: BorrowedFd) {
        let Some(lease) = &self.lease else { return };
        let reaper = adopted.then(|| self.backend.current_process());
        let mut warned = false;
        locked(lease).keep(&*self.backend, Some(stop), |change| {
            let moved = self.relocate(change, reaper, tasks);
            if let Err(error) = &moved
                && !std::mem::replace(&mut warned, true)
            {
                (self.options.on_event)(Event::Immovable(error));
            }
            moved.is_ok()
        });
    }

    fn relocate(
        &self,
        change: &Move,
        reaper: Option<Pid>,
        tasks: &[Pid],
    ) -> Result<(), BackendError> {
        if let Some(confinement) = &*locked(&self.confinement) {
            confinement.apply_move(change)?;
        }
        change.apply(&*self.backend, reaper, tasks)
    }

    /// Kills any processes that are left in the job's cgroups, and removes the cgroups. Call it
    /// once the tasks have ended.
    ///
    /// # Errors
    /// If processes remain. A later garbage collection of the cgroups tries again.
    pub fn end(&self) -> Result<(), BackendError> {
        let confinement = locked(&self.confinement).take();
        confinement.map_or(Ok(()), |confinement| confinement.end(&self.options))
    }

    /// Starts every task, blocks until all have ended, and returns the first failure. That failure
    /// ends the other tasks, as in a [`Supervisor`].
    ///
    /// # Errors
    /// As [`spawn`](Self::spawn) and [`end`](Self::end). The tasks that had started are killed.
    pub fn wait(self) -> Result<Option<Failure>> {
        let mut tasks = Supervisor::new(self.options.grace);
        for task in &self.plan.tasks {
            tasks.add(task.rank, self.spawn(task, self.command(task))?);
        }
        let pids: Vec<Pid> = tasks.running().collect();
        let (stop, keep_going) = io::pipe()?;
        let failure = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || self.keep(&pids, false, stop.as_fd()))?;
            let failure = tasks.wait();
            drop(keep_going);
            Ok::<_, Error>(failure?)
        })?;
        self.end()?;
        Ok(failure)
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut run = f.debug_struct("Run");
        run.field("command", &self.command).finish_non_exhaustive()
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
