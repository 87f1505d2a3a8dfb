//! Generates the JSON Schemas of the stored formats from their types.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use pinfold::{JobSpec, Plan, Topology};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

pub(crate) fn write() -> Result<ExitCode> {
    for (name, schema) in all() {
        fs::write(path(name), format!("{schema:#}\n"))?;
    }
    crate::job_stub::write(&of::<JobSpec>())?;
    Ok(ExitCode::SUCCESS)
}

fn all() -> [(&'static str, Value); 3] {
    [
        ("job", of::<JobSpec>()),
        ("topology", of::<Topology>()),
        ("plan", of::<Plan>()),
    ]
}

fn path(name: &str) -> PathBuf {
    crate::root().join(format!("schemas/{name}.json"))
}

fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with_transform(RecursiveTransform(add_hyphenated_keys))
        .with_transform(RecursiveTransform(shorten_description));
    settings.into_generator().into_root_schema_for::<T>().into()
}

/// A job file's keys may be spelt as their flags are, and schemars does not see serde's aliases.
fn add_hyphenated_keys(schema: &mut Schema) {
    if schema.get("additionalProperties") == Some(&Value::Bool(false))
        && let Some(Value::Object(keys)) = schema.get_mut("properties")
    {
        for (key, value) in keys.clone() {
            keys.insert(key.replace('_', "-"), value);
        }
    }
}

/// Keeps only the first paragraph of a doc comment. The rest is about the Rust API.
fn shorten_description(schema: &mut Schema) {
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text
            .split("\n\n")
            .next()
            .unwrap_or_default()
            .replace('\n', " ");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validate(name: &str, document: &Value) -> Result<(), String> {
        let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
        let schema = compiler
            .compile(path(name).to_str().unwrap(), &mut schemas)
            .unwrap();
        schemas
            .validate(document, schema)
            .map_err(|error| format!("{error:#}"))
    }

    fn files(directory: &str) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(crate::root().join("fixtures").join(directory)).unwrap();
        entries.map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap())
    }

    #[test]
    fn the_files_are_current() {
        for (name, schema) in all() {
            let saved: Value = fs::read_to_string(path(name)).unwrap().parse().unwrap();
            assert!(saved == schema, "run `cargo xtask schemas`");
        }
    }

    #[test]
    fn every_fixture_and_its_plans_are_valid() {
        let jobs: Vec<String> = files("jobs").collect();
        for job in &jobs {
            let written = job.parse().unwrap_or_else(|_| toml::from_str(job).unwrap());
            assert_eq!(validate("job", &written), Ok(()));
        }
        for machine in files("machines") {
            let machine: Topology = machine.parse().unwrap();
            assert_eq!(validate("topology", &serde_json::json!(machine)), Ok(()));
            let plans = jobs
                .iter()
                .flat_map(|job| pinfold::plan(&machine, &JobSpec::parse(job).unwrap()));
            plans.for_each(|plan| assert_eq!(validate("plan", &serde_json::json!(plan)), Ok(())));
        }
    }

    #[test]
    fn the_samples_are_valid_and_misspellings_are_not() {
        for name in ["job", "topology", "plan"] {
            let sample = crate::root().join(format!("fixtures/formats/v1/{name}.json"));
            assert_eq!(
                validate(name, &fs::read_to_string(sample).unwrap().parse().unwrap()),
                Ok(())
            );
            assert!(
                validate(
                    name,
                    &serde_json::json!({"version": 2, "cpus": "0", "tasks": []})
                )
                .is_err()
            );
        }
        assert_eq!(
            validate("job", &serde_json::json!({"mem-policy": "bind"})),
            Ok(())
        );
        assert!(validate("job", &serde_json::json!({"mem_polcy": "bind"})).is_err());
    }
}
