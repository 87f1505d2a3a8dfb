//! Planning and pinning on one backend, with the user's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pinfold::launchers::{Variables, thread_count};
use pinfold::ledger_file::JOB_VARIABLE;
use pinfold::pin::PinError;
use pinfold::settings::BackendChoice;
use pinfold::strings::warnings;
use pinfold::{Backend, CpuId, Devices, JobSpec, OwnProcess, Pid, Place, Placement, SeeGpus, rank};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::admission::{self, Lease};
use crate::error::{Failure, Result, guarded, warn};
use crate::keywords;
use crate::machine::Topology;
use crate::plan::{Plan, Planned, Task};
use crate::simulator::Sim;
use crate::values::to_python;

/// Variables by name; `None` for one that is not set.
type Environment = BTreeMap<String, Option<String>>;

/// The settings, from the same files and variables as the command's.
#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct Settings(pinfold::settings::Settings);

#[pymethods]
impl Settings {
    #[new]
    fn new() -> Result<Self> {
        guarded(|| Ok(Self(pinfold::settings::Settings::load()?)))
    }

    #[getter]
    fn simulates(&self) -> bool {
        self.0.backend == BackendChoice::Sim
    }

    #[getter]
    fn topology(&self) -> Option<PathBuf> {
        self.0.topology.as_ref().map(PathBuf::from)
    }

    fn cite(&self, name: &str) -> Option<String> {
        self.0.cite(name)
    }
}

/// The backend, settings and environment that one call from Python works with.
#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct Host {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) settings: pinfold::settings::Settings,
    /// The original values of the variables that pins have changed. They override the environment.
    pub(crate) originals: Environment,
}

impl Host {
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        let original = self.originals.get(name).cloned();
        original.unwrap_or_else(|| std::env::var(name).ok())
    }

    /// Calls `work` with the job of `keywords` and the settings. If that fails, the error says which
    /// settings the job took, since the script does not show them.
    pub(crate) fn with_job<T>(
        &self,
        keywords: &Bound<PyDict>,
        work: impl FnOnce(JobSpec) -> Result<T>,
    ) -> Result<T> {
        guarded(|| {
            let mut job = keywords::job(keywords)?;
            let used = self.settings.fill_in(&mut job);
            let valid = job.validate().map_err(Failure::from);
            valid.and_then(|()| work(job)).map_err(|failure| {
                failure.with_lines(used.iter().filter_map(|name| self.settings.cite(name)))
            })
        })
    }

    fn place(&self, task: Task, placement: Placement, variables: &Variables) -> Result<Placed> {
        let set = (variables.set.iter()).map(|(name, value)| (name.clone(), Some(value.clone())));
        let removed = variables.removed.keys().map(|name| (name.clone(), None));
        let job = (task.planned.grant.clone()).map(|name| (JOB_VARIABLE.to_owned(), Some(name)));
        let variables = removed.chain(set).chain(job).collect();
        let Planned { topology, plan, .. } = &*task.planned;
        let threads = thread_count(topology, &plan.job, &task.task, &plan.tasks);
        let task = Python::attach(|py| Py::new(py, task))?;

        let process = OwnProcess::place(self.backend.clone(), placement)?;
        let mut notes = warnings(process.report());
        let keepers = admission::KEEPERS.load(Ordering::Relaxed);
        if let earlier @ 1.. = process.threads_without_the_policy().saturating_sub(keepers) {
            notes.push(format!(
                "the memory policy does not reach the threads that were running already ({earlier}): pin before importing torch or NumPy"
            ));
        }
        Ok(Placed {
            process: Some(process),
            task,
            variables,
            threads,
            notes,
        })
    }
}

fn placement(task: &Task) -> Result<Placement> {
    let job = &task.planned.plan.job;
    match job.max_millicpus.map(|_| PinError::Quota) {
        Some(error) if job.best_effort => Python::attach(|py| warn(py, error))?,
        Some(error) => return Err(Failure::new(error.kind(), error)),
        None => {}
    }
    if job.banks.is_some() {
        Python::attach(|py| {
            warn(
                py,
                "a pin creates no `banks`: start the job with `pinfold run`",
            )
        })?;
    }
    let placement = Placement::from(&task.task).cpus(task.cpu_set().clone());
    Ok(placement.best_effort(job.best_effort))
}

#[pymethods]
impl Host {
    #[new]
    fn new(settings: &Settings, sim: Option<&Sim>, originals: Environment) -> Self {
        Self {
            backend: sim.map_or_else(pinfold::native_backend, |sim| Arc::new(sim.0.clone())),
            settings: settings.0.clone(),
            originals,
        }
    }

    fn topology(&self) -> Result<Topology> {
        guarded(|| Ok(Topology(self.backend.topology(Devices::Read)?.into())))
    }

    /// The machine with the caller's present affinity as the inherited one.
    fn topology_within_affinity(&self) -> Result<Topology> {
        guarded(|| {
            let mut machine = self.backend.topology(Devices::Read)?.description();
            machine.inherited_cpus = Some(self.backend.affinity(self.backend.current_thread())?);
            Ok(Topology(pinfold::Topology::new(machine)?.into()))
        })
    }

    fn plan(&self, machine: Option<&Topology>, keywords: &Bound<PyDict>) -> Result<Plan> {
        self.with_job(keywords, |mut job| {
            let topology = match machine {
                Some(machine) => machine.0.clone(),
                None => self.backend.topology(job.devices())?.into(),
            };
            job.see_gpus(&topology, |name| self.variable(name))?;
            let plan = pinfold::plan(&*topology, &job)?;
            let py = keywords.py();
            plan.notes.iter().try_for_each(|note| warn(py, note))?;
            let planned = Planned {
                topology,
                plan,
                grant: None,
            };
            Plan::new(py, planned)
        })
    }

    fn pin(&self, task: &Task) -> Result<Placed> {
        guarded(|| {
            let Planned { topology, plan, .. } = &*task.planned;
            let inherited = |name: &str| self.variable(name);
            let variables = pinfold::task_variables(topology, plan, &task.task, inherited);
            let own = Task {
                planned: task.planned.clone(),
                task: task.task.clone(),
            };
            self.place(own, placement(task)?, &variables)
        })
    }

    fn pin_rank(&self, keywords: &Bound<PyDict>) -> Result<Placed> {
        self.with_job(keywords, |job| {
            let share = rank::share_in(&*self.backend, &job, |name| self.variable(name))?;
            // All ranks of a host have the same notes.
            if share.task.local_rank == 0 {
                let py = keywords.py();
                share.notes.iter().try_for_each(|note| warn(py, note))?;
                (share.plan.notes.iter()).try_for_each(|note| warn(py, note))?;
            }
            let (placement, variables) = (share.placement(), share.variables());
            let planned = Arc::new(Planned {
                topology: share.topology.into(),
                plan: share.plan,
                grant: None,
            });
            let task = share.task;
            self.place(Task { planned, task }, placement, &variables)
        })
    }

    /// Places only the calling thread, with no undo. Returns a warning for each part that failed.
    fn pin_thread(&self, task: &Task) -> Result<Vec<String>> {
        guarded(|| {
            Ok(warnings(
                self.backend.place_thread(placement(task)?)?.report(),
            ))
        })
    }

    /// Sets the affinity of every thread, with no undo.
    fn pin_cpus(&self, cpus: Vec<u32>) -> Result<()> {
        guarded(|| {
            let placement = Placement::new().cpus(cpus.into_iter().map(CpuId).collect());
            Ok(OwnProcess::place(self.backend.clone(), placement).map(drop)?)
        })
    }

    /// The bytes of this process on other nodes than the task's.
    fn stray_bytes(&self, task: &Task) -> Result<u64> {
        guarded(|| {
            let mut bytes = self
                .backend
                .resident_bytes(self.backend.current_process())?;
            bytes.retain(|node, _| !task.task.memory.nodes.contains(*node));
            Ok(bytes.values().sum())
        })
    }

    fn admit(
        &self,
        keywords: &Bound<PyDict>,
        ledger: Option<PathBuf>,
        name: Option<String>,
        program: Option<String>,
        wait: Option<f64>,
    ) -> Result<Lease> {
        if wait.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
            return Err(Failure::input("`timeout` must be 0 or more seconds"));
        }
        let wait = wait.map(|wait| Duration::try_from_secs_f64(wait).unwrap_or(Duration::MAX));
        self.with_job(keywords, |job| {
            admission::admit(keywords.py(), self, job, ledger, name, program, wait)
        })
    }

    /// The audit as dicts and lists, and the message of each finding.
    fn audit<'py>(
        &self,
        py: Python<'py>,
        processes: Vec<u32>,
        plan: Option<&Plan>,
    ) -> Result<(Bound<'py, PyAny>, Vec<String>)> {
        guarded(|| {
            let processes = Vec::from_iter(processes.into_iter().map(Pid));
            let plan = plan.map(|plan| &plan.planned.plan);
            let sleep = |time| py.detach(|| std::thread::sleep(time));
            let audit = pinfold::audit::audit(&*self.backend, &processes, plan, sleep)?;
            let lines = audit.findings.iter().map(ToString::to_string).collect();
            Ok((to_python(py, &audit)?, lines))
        })
    }
}

/// A placement that is in force, with the variables and thread count that Python must still set.
#[pyclass(module = "pinfold._native")]
pub(crate) struct Placed {
    process: Option<OwnProcess>,
    #[pyo3(get)]
    task: Py<Task>,
    #[pyo3(get)]
    variables: Environment,
    /// How many threads a pool should have.
    #[pyo3(get)]
    threads: u32,
    #[pyo3(get)]
    notes: Vec<String>,
}

#[pymethods]
impl Placed {
    fn undo(&mut self) -> Result<()> {
        guarded(|| Ok(self.process.take().map_or(Ok(()), OwnProcess::undo)?))
    }
}
