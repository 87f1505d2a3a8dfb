//! `pinfold.Topology`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pinfold::machine::DeviceId;
use pinfold::{CpuSet, Devices, Level, Location, picture};
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;

use crate::error::{Failure, Result, guarded};
use crate::values::{self, Set, to_json};

/// A machine: its CPUs, caches, nodes and devices. `pinfold.topology()` makes one.
#[pyclass(frozen, eq, module = "pinfold")]
#[derive(PartialEq)]
pub(crate) struct Topology(pub(crate) Arc<pinfold::Topology>);

/// Reads any source that the command's `-t` takes.
#[pyfunction]
pub(crate) fn load(source: PathBuf) -> Result<Topology> {
    guarded(|| Ok(Topology(pinfold::load(source, Devices::Read)?.into())))
}

/// Parses a cpulist, such as `0-3,8`.
#[pyfunction]
pub(crate) fn cpu_set<'py>(py: Python<'py>, text: &str) -> Result<Bound<'py, PyFrozenSet>> {
    let cpus: CpuSet = guarded(|| text.parse().map_err(Failure::input))?;
    Ok(values::cpus(py, &cpus)?)
}

impl Topology {
    fn domains<'py>(
        &self,
        py: Python<'py>,
        level: Level,
    ) -> PyResult<Vec<Bound<'py, PyFrozenSet>>> {
        let domains = self.0.domains(level).iter();
        domains
            .map(|domain| values::cpus(py, &domain.cpus))
            .collect()
    }
}

#[pymethods]
impl Topology {
    /// The CPUs that are online.
    #[getter]
    fn cpus<'py>(&self, py: Python<'py>) -> Set<'py> {
        values::cpus(py, self.0.cpus())
    }

    /// The CPUs that the cgroup allows.
    #[getter]
    fn allowed_cpus<'py>(&self, py: Python<'py>) -> Set<'py> {
        values::cpus(py, self.0.allowed_cpus())
    }

    /// The process's affinity before any pin. Plans stay inside these CPUs.
    #[getter]
    fn inherited_cpus<'py>(&self, py: Python<'py>) -> Set<'py> {
        values::cpus(py, self.0.inherited_cpus())
    }

    /// The CPUs of each core; empty if the machine does not say.
    #[getter]
    fn cores<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyFrozenSet>>> {
        self.domains(py, Level::Core)
    }

    /// The CPUs of each package; empty if the machine does not say.
    #[getter]
    fn packages<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyFrozenSet>>> {
        self.domains(py, Level::Package)
    }

    /// The CPUs that are local to each node, by the kernel's number.
    #[getter]
    fn nodes<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<u32, Bound<'py, PyFrozenSet>>> {
        let nodes = self.0.nodes().iter();
        (nodes.map(|node| Ok((node.id.0, values::cpus(py, &node.cpus)?)))).collect()
    }

    /// The addresses of the GPUs that a job can get.
    #[getter]
    fn gpus(&self) -> Result<Vec<String>> {
        guarded(|| Ok((DeviceId::gpus(&self.0).map(|(id, _)| id.to_string())).collect()))
    }

    /// The CPUs of a location, such as `package:1` or `gpu:0`.
    fn select<'py>(&self, py: Python<'py>, location: &str) -> Result<Bound<'py, PyFrozenSet>> {
        guarded(|| {
            let location: Location = location.parse().map_err(Failure::input)?;
            Ok(values::cpus(py, &location.resolve(&self.0)?)?)
        })
    }

    /// The machine as `pinfold topo --format json` has it.
    fn to_json(&self) -> Result<String> {
        guarded(|| to_json(&*self.0))
    }

    /// Reads what `to_json` gave.
    #[staticmethod]
    fn from_json(text: &str) -> Result<Self> {
        guarded(|| {
            let machine = pinfold::Topology::from_json(text).map_err(Failure::input)?;
            Ok(Self(machine.into()))
        })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, (String,))> {
        let from_json = py.get_type::<Self>().getattr("from_json")?;
        Ok((from_json, (self.to_json()?,)))
    }

    fn __repr__(&self) -> Result<String> {
        let machine = &self.0;
        Ok(format!(
            "<Topology packages={} nodes={} cores={} cpus={} gpus={}>",
            machine.domains(Level::Package).len(),
            machine.nodes().len(),
            machine.domains(Level::Core).len(),
            machine.cpus().len(),
            self.gpus()?.len()
        ))
    }

    fn __str__(&self) -> Result<String> {
        guarded(|| Ok(picture::machine_text(&self.0).trim_end().to_owned()))
    }

    fn _repr_svg_(&self) -> Result<String> {
        guarded(|| Ok(picture::machine_svg(&self.0)))
    }
}
