//! The library's values as Python's own.

use pinfold::{CpuSet, NodeSet};
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;
use serde::Serialize;

use crate::error::{Failure, Result};

pub(crate) type Set<'py> = PyResult<Bound<'py, PyFrozenSet>>;

pub(crate) fn cpus<'py>(py: Python<'py>, cpus: &CpuSet) -> Set<'py> {
    PyFrozenSet::new(py, cpus.iter().map(|cpu| cpu.0))
}

pub(crate) fn nodes<'py>(py: Python<'py>, nodes: &NodeSet) -> Set<'py> {
    PyFrozenSet::new(py, nodes.iter().map(|node| node.0))
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Failure::input)
}

/// As dicts and lists.
pub(crate) fn to_python<'py>(
    py: Python<'py>,
    value: &impl Serialize,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (to_json(value)?,))
}
