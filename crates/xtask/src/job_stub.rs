//! Generates the types of the Python package's keywords from the schema of a job.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

const HEAD: &str = "\
# `cargo xtask schemas` writes this from schemas/job.json. Only type checkers read it.
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

class Job(TypedDict, total=False):
";

/// The values that `crates/python/src/keywords.rs` also takes as collections of integers.
const SETS: [&str; 3] = ["Location", "NodeSet", "Runs"];

pub(crate) fn write(schema: &Value) -> Result<()> {
    Ok(fs::write(path(), stub(schema))?)
}

fn path() -> PathBuf {
    crate::root().join("crates/python/pinfold/_job.pyi")
}

fn stub(schema: &Value) -> String {
    let keys = schema["properties"].as_object().into_iter().flatten();
    let keys = keys.filter(|(key, _)| !key.contains('-'));
    let lines = keys.map(|(key, value)| format!("    {key}: {} | None\n", type_of(value, schema)));
    [HEAD.to_owned()].into_iter().chain(lines).collect()
}

fn type_of(value: &Value, schema: &Value) -> String {
    if let Some(options) = value["anyOf"].as_array() {
        return type_of(&options[0], schema);
    }
    if let Some((_, name)) = value["$ref"].as_str().and_then(|to| to.rsplit_once('/')) {
        return match name {
            "ByteSize" => "str | float".into(),
            _ if SETS.contains(&name) => "str | int | Iterable[int]".into(),
            _ => type_of(&schema["$defs"][name], schema),
        };
    }
    match value["type"].as_str().or(value["type"][0].as_str()) {
        Some("string") => "str".into(),
        Some("boolean") => "bool".into(),
        Some("array") => format!("Iterable[{}]", type_of(&value["items"], schema)),
        Some("object") => match &value["additionalProperties"] {
            each @ Value::Object(_) => format!("Mapping[str, {}]", type_of(each, schema)),
            _ => "Mapping[str, Any]".into(),
        },
        _ => "int".into(),
    }
}

#[test]
fn the_stub_is_current() {
    let schema = fs::read_to_string(crate::root().join("schemas/job.json")).unwrap();
    let saved = fs::read_to_string(path()).unwrap();
    assert!(
        saved == stub(&schema.parse().unwrap()),
        "run `cargo xtask schemas`"
    );
}
