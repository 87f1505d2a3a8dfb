//! `pinfold.Plan` and `pinfold.Task`.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use pinfold::picture::{self, ColourMode};
use pinfold::plan::DeviceClass;
use pinfold::strings::device_ids;
use pinfold::{CpuSet, Overview};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFrozenSet, PyTuple};

use crate::error::{Failure, Result, guarded};
use crate::machine::Topology;
use crate::values::{self, Set, to_json, to_python};

/// A plan with its machine, which is all that drawing or pinning a task needs, even after pickling.
#[derive(PartialEq)]
pub(crate) struct Planned {
    pub(crate) topology: Arc<pinfold::Topology>,
    pub(crate) plan: pinfold::Plan,
    /// Its name in the ledger.
    pub(crate) grant: Option<String>,
}

/// The arguments of `_restore`.
type Pickled = (Topology, String, Option<String>);

impl Planned {
    fn overview(&self) -> Overview<'_> {
        self.plan.overview(&*self.topology)
    }

    fn pickled(&self) -> Result<Pickled> {
        let topology = Topology(self.topology.clone());
        Ok((topology, to_json(&self.plan)?, self.grant.clone()))
    }

    fn restore(topology: &Topology, plan: &str, grant: Option<String>) -> Result<Self> {
        Ok(Self {
            topology: topology.0.clone(),
            plan: pinfold::Plan::from_json(plan)?,
            grant,
        })
    }
}

/// What every task of a job gets. `pinfold.plan()` makes one.
#[pyclass(frozen, weakref, module = "pinfold")]
pub(crate) struct Plan {
    pub(crate) planned: Arc<Planned>,
    /// The tasks by rank.
    #[pyo3(get)]
    tasks: Py<PyTuple>,
}

impl Plan {
    pub(crate) fn new(py: Python, planned: Planned) -> Result<Self> {
        Self::of(py, Arc::new(planned))
    }

    fn of(py: Python, planned: Arc<Planned>) -> Result<Self> {
        let tasks = planned.plan.tasks.iter().map(|task| Task {
            planned: planned.clone(),
            task: task.clone(),
        });
        let tasks = PyTuple::new(py, tasks)?.unbind();
        Ok(Self { planned, tasks })
    }
}

#[pymethods]
impl Plan {
    /// The machine that it is for.
    #[getter]
    fn topology(&self) -> Topology {
        Topology(self.planned.topology.clone())
    }

    /// The keys of the job that was planned.
    #[getter]
    fn job<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        guarded(|| Ok(to_python(py, &self.planned.plan.job)?))
    }

    /// Remarks on where the plan departs from what the job asked for.
    #[getter]
    fn notes(&self) -> Result<Vec<String>> {
        let notes = self.planned.plan.notes.iter();
        guarded(|| Ok(notes.map(ToString::to_string).collect()))
    }

    /// Why each choice was made, and what in the plan usually costs speed.
    fn explain(&self) -> Result<String> {
        guarded(|| {
            let text = picture::explanation_text(&self.planned.overview(), ColourMode::Plain);
            Ok(text.trim_end().to_owned())
        })
    }

    /// The plan as `pinfold plan --format json` has it.
    fn to_json(&self) -> Result<String> {
        guarded(|| to_json(&self.planned.plan))
    }

    #[staticmethod]
    fn _restore(
        py: Python,
        topology: &Topology,
        plan: &str,
        grant: Option<String>,
    ) -> Result<Self> {
        guarded(|| Self::new(py, Planned::restore(topology, plan, grant)?))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, Pickled)> {
        let restore = py.get_type::<Self>().getattr("_restore")?;
        guarded(|| Ok((restore, self.planned.pickled()?)))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.planned == other.planned
    }

    fn __repr__(&self) -> String {
        let tasks = &self.planned.plan.tasks;
        let cpus: CpuSet = tasks.iter().flat_map(|task| &task.cpus).collect();
        match cpus.is_empty() {
            true => format!("<Plan tasks={} unbound>", tasks.len()),
            false => format!("<Plan tasks={} cpus={cpus}>", tasks.len()),
        }
    }

    fn __str__(&self) -> Result<String> {
        guarded(|| {
            let text = picture::plan_text(&self.planned.overview(), ColourMode::Plain);
            Ok(text.trim_end().to_owned())
        })
    }

    fn _repr_svg_(&self) -> Result<String> {
        guarded(|| Ok(picture::plan_svg(&self.planned.overview())))
    }
}

/// One rank of a plan, and everything that it gets.
#[pyclass(frozen, eq, module = "pinfold")]
#[derive(PartialEq)]
pub(crate) struct Task {
    pub(crate) planned: Arc<Planned>,
    /// A copy of the plan's task. Under a launcher it has the launcher's rank, although the plan
    /// covers only this host.
    pub(crate) task: pinfold::Task,
}

impl Task {
    pub(crate) fn cpu_set(&self) -> &CpuSet {
        let own = self.task.cpus.as_ref();
        own.unwrap_or(self.planned.topology.inherited_cpus())
    }
}

#[pymethods]
impl Task {
    /// Its number in the job, from 0.
    #[getter]
    fn rank(&self) -> u32 {
        self.task.rank
    }

    /// Its number among the tasks of its host, from 0.
    #[getter]
    fn local_rank(&self) -> u32 {
        self.task.local_rank
    }

    /// The CPUs that it runs on. An unbound task has all that were inherited.
    #[getter]
    fn cpus<'py>(&self, py: Python<'py>) -> Set<'py> {
        values::cpus(py, self.cpu_set())
    }

    /// The nodes that its memory should come from.
    #[getter]
    fn nodes<'py>(&self, py: Python<'py>) -> Set<'py> {
        values::nodes(py, &self.task.memory.nodes)
    }

    /// How the kernel chooses among those nodes, such as `first-touch` or `bind`.
    #[getter]
    fn mem_policy(&self) -> String {
        self.task.memory.policy.to_string()
    }

    /// The addresses of its GPUs.
    #[getter]
    fn gpus(&self) -> Vec<String> {
        device_ids(&self.task, DeviceClass::Gpu)
    }

    /// The addresses of its NICs.
    #[getter]
    fn nics(&self) -> Vec<String> {
        device_ids(&self.task, DeviceClass::Nic)
    }

    /// The CPUs of each of the job's roles, and of `main` for the rest. Empty without roles.
    #[getter]
    fn roles<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<&str, Bound<'py, PyFrozenSet>>> {
        let roles = self.task.roles.iter();
        (roles.map(|(name, cpus)| Ok((name.as_str(), values::cpus(py, cpus)?)))).collect()
    }

    #[staticmethod]
    fn _restore(plan: &Plan, task: &str) -> Result<Self> {
        guarded(|| {
            Ok(Self {
                planned: plan.planned.clone(),
                task: serde_json::from_str(task).map_err(Failure::input)?,
            })
        })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        guarded(|| {
            let arguments = (self.plan(py)?, to_json(&self.task)?).into_pyobject(py)?;
            Ok((py.get_type::<Self>().getattr("_restore")?, arguments))
        })
    }

    fn __hash__(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.task.rank, &self.task.cpus).hash(&mut hasher);
        hasher.finish()
    }

    fn __repr__(&self) -> String {
        let task = &self.task;
        let (rank, cpus, memory) = (task.rank, self.cpu_set(), &task.memory);
        let mut text = format!("<Task rank={rank} cpus={cpus} memory={memory}");
        for (name, devices) in [("gpus", self.gpus()), ("nics", self.nics())] {
            if !devices.is_empty() {
                text += &format!(" {name}={}", devices.join(","));
            }
        }
        text.extend((task.roles.iter()).map(|(name, cpus)| format!(" {name}={cpus}")));
        text + ">"
    }

    fn _repr_svg_(&self) -> Result<String> {
        guarded(|| {
            let mut alone = self.planned.plan.clone();
            alone.tasks = vec![self.task.clone()];
            Ok(picture::plan_svg(&alone.overview(&*self.planned.topology)))
        })
    }
}

impl Task {
    /// The same `Plan` object for all tasks of a plan, so that pickle writes the plan only once.
    fn plan<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        static PLANS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let make = || {
            Ok::<_, PyErr>(
                py.import("weakref")?
                    .call_method0("WeakValueDictionary")?
                    .unbind(),
            )
        };
        // The cached `Plan` holds this `Arc`, so the address is not reused while the entry lives.
        let address = Arc::as_ptr(&self.planned).addr();
        let plans = PLANS.get_or_try_init(py, make)?.bind(py);
        if let Ok(plan) = plans.get_item(address) {
            return Ok(plan);
        }
        let plan = Bound::new(py, Plan::of(py, self.planned.clone())?)?.into_any();
        plans.set_item(address, &plan)?;
        Ok(plan)
    }
}
