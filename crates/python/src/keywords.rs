//! Converting keyword arguments to a job by way of JSON, so that only the library knows the keys.

use pinfold::JobSpec;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyMapping, PySet, PyString,
};
use serde_json::{Map, Value, json};

use crate::error::{Failure, Result};

/// These limits also stop a list that contains itself, and an endless iterator.
const MAX_DEPTH: usize = 8;
const MAX_VALUES: usize = 1 << 20;

pub(crate) fn job(keywords: &Bound<PyDict>) -> Result<JobSpec> {
    let mut keys = Map::new();
    for (key, value) in keywords.iter().filter(|(_, value)| !value.is_none()) {
        let key = key.str()?.to_string();
        let value = Reader { key: &key, read: 0 }.value(&value, 0)?;
        let value = accepted_form(&key, value)?;
        keys.insert(key, value);
    }
    read(&keys.into()).map_err(Failure::input)
}

fn read(job: &Value) -> std::result::Result<JobSpec, String> {
    JobSpec::parse(&job.to_string()).map_err(|error| error.problem)
}

/// Converts a value to a form that `key` accepts. `[0, 1]` is one set for `within` but two entries
/// for `cpu_list`, so each form is tried in turn.
fn accepted_form(key: &str, value: Value) -> Result<Value> {
    let problem = match read(&json!({key: value})) {
        Ok(_) => return Ok(value),
        Err(problem) => problem,
    };
    let forms = [with_cpulists(&value), with_text_entries(&value)];
    let [as_sets, as_entries] = forms.map(|form| read(&json!({key: form})).map(|_| form));
    as_sets.or_else(|as_sets| {
        as_entries.map_err(|_| match problem {
            _ if problem.contains(&format!("unknown key {key:?}")) => Failure::input(problem),
            _ if problem.contains("invalid type: sequence") => {
                Failure::input(format!("`{key}`: {as_sets}"))
            }
            _ => Failure::input(format!("`{key}`: {problem}")),
        })
    })
}

/// Each list of numbers as text such as `0,1`.
fn with_cpulists(value: &Value) -> Value {
    match value {
        Value::Array(items) if items.iter().all(Value::is_number) => {
            Vec::from_iter(items.iter().map(Value::to_string))
                .join(",")
                .into()
        }
        Value::Array(items) => items.iter().map(with_cpulists).collect(),
        Value::Object(keys) => (keys.iter())
            .map(|(key, value)| (key, with_cpulists(value)))
            .collect(),
        other => other.clone(),
    }
}

/// Each entry of a list as the text of a set, for `node_list=[0, 1]`.
fn with_text_entries(value: &Value) -> Value {
    let text = |entry: &Value| match entry {
        Value::Number(number) => number.to_string().into(),
        other => with_cpulists(other),
    };
    match value {
        Value::Array(entries) => entries.iter().map(text).collect(),
        other => other.clone(),
    }
}

struct Reader<'a> {
    key: &'a str,
    read: usize,
}

impl Reader<'_> {
    fn value(&mut self, value: &Bound<PyAny>, depth: usize) -> Result<Value> {
        self.read += 1;
        if depth > MAX_DEPTH || self.read > MAX_VALUES {
            return Err(self.invalid(&format!(
                "it is past the limit of {MAX_VALUES} values or {MAX_DEPTH} levels"
            )));
        }
        if let Ok(text) = value.cast::<PyString>() {
            return Ok(text.to_string_lossy().into());
        }
        if let Ok(switch) = value.cast::<PyBool>() {
            return Ok(switch.is_true().into());
        }
        // This takes NumPy's integers too.
        if let Ok(number) = value.extract::<i64>() {
            return Ok(number.into());
        }
        if value.is_instance_of::<PyInt>() {
            return Err(self.invalid("it is too large"));
        }
        if let Ok(number) = value.cast::<PyFloat>().map(PyFloatMethods::value) {
            // A size such as `8e9`.
            let whole = number as u64;
            return match whole as f64 == number {
                true => Ok(whole.into()),
                false => Err(self.invalid(&format!("expected a whole number, not {number}"))),
            };
        }
        if let Ok(mapping) = value.cast::<PyMapping>() {
            let mut keys = Map::new();
            for item in mapping.items()?.iter() {
                let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
                if !value.is_none() {
                    keys.insert(key.str()?.to_string(), self.value(&value, depth + 1)?);
                }
            }
            return Ok(keys.into());
        }
        let is_bytes = value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>();
        let (Ok(iterator), false) = (value.try_iter(), is_bytes) else {
            let kind = value.get_type().name()?;
            return Err(self.invalid(&format!("a job cannot hold this {kind}")));
        };
        let mut items = Vec::new();
        for item in iterator {
            items.push(self.value(&item?, depth + 1)?);
        }
        // Sort sets: every rank must get the same job, and a set of strings iterates in a different
        // order in each process.
        if value.is_instance_of::<PySet>() || value.is_instance_of::<PyFrozenSet>() {
            items.sort_by_cached_key(|item| (item.as_u64(), item.to_string()));
        }
        Ok(items.into())
    }

    fn invalid(&self, problem: &str) -> Failure {
        Failure::input(format!("`{}`: {problem}", self.key))
    }
}
