//! Holds the table of flags to the keys of `JobSpec`, as `schemas/job.json` lists them.

use clap::Parser;
use pinfold::JobSpec;
use serde_json::{Value, json};

use super::{JobArgs, flags, overrides};
use crate::spelling::flag_name;

/// The keys that only a file can set.
const WITHOUT_A_FLAG: [&str; 4] = ["gpu_list", "host_lists", "task_gpus", "version"];

/// Each flag is tried with these until one changes the job. A new type may need a new sample.
const SAMPLES: [&str; 9] = [
    "",
    "=3",
    "=l3",
    "=all",
    "=bind",
    "=spread",
    "=hbm",
    "=io=1",
    "=0000:01:00.0=0",
];

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    job: JobArgs,
}

fn apply(words: &[&str], job: &JobSpec) -> Option<JobSpec> {
    let line = Line::try_parse_from(["pinfold"].iter().chain(words)).ok()?;
    Some(overrides::apply(&line.job.flags.0, job.clone()).unwrap())
}

/// Each key that should have a flag, such as `smt` or `arenas.per`.
fn keys() -> Vec<String> {
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/schemas/job.json");
    let schema: Value = std::fs::read_to_string(schema).unwrap().parse().unwrap();
    let tables = [
        ("", &schema),
        ("arenas.", &schema["$defs"]["ArenaSpec"]),
        ("banks.", &schema["$defs"]["BankSpec"]),
    ];
    let keys = tables.into_iter().flat_map(|(prefix, table)| {
        let keys = table["properties"].as_object().unwrap().keys();
        keys.map(move |key| format!("{prefix}{key}"))
    });
    let has_flag = |key: &String| !key.contains('-') && !WITHOUT_A_FLAG.contains(&key.as_str());
    keys.filter(has_flag).collect()
}

/// The least job that `key` can be set in.
fn job_for(key: &str) -> JobSpec {
    let text = match key.split_once('.') {
        Some(("arenas", _)) => "arenas = { budget = '1G' }",
        Some(("banks", _)) => "banks = {}",
        _ => "version = 1",
    };
    JobSpec::parse(text).unwrap()
}

#[test]
fn each_key_has_a_flag_that_sets_it_and_nothing_else() {
    // A key that is at its default must be left out: older releases would refuse it.
    assert_eq!(json!(JobSpec::default()), json!({"version": 1}));
    for key in keys() {
        let (flag, before) = (flag_name(&key), job_for(&key));
        let jobs = SAMPLES.map(|value| apply(&[&format!("--{flag}{value}")], &before));
        let after = jobs.into_iter().flatten().find(|job| *job != before);
        let after = after.unwrap_or_else(|| panic!("no flag --{flag} in flags.rs sets `{key}`"));

        // The same value in a file, with the key spelt as the flag is, must give the same job.
        let value = |job: &JobSpec| {
            key.split('.')
                .fold(json!(job), |mut table, key| table[key].take())
        };
        let mut file = json!(before);
        let (table, name) = match key.split_once('.') {
            Some((table, name)) => (&mut file[table], name),
            None => (&mut file, key.as_str()),
        };
        table[name.replace('_', "-")] = value(&after);
        assert_eq!(JobSpec::parse(&file.to_string()), Ok(after), "--{flag}");
    }
}

#[test]
fn each_flag_is_named_after_a_key() {
    let names = Vec::from_iter(keys().iter().map(|key| flag_name(key)));
    for flag in flags::all() {
        let name = flag.get_long().unwrap().trim_start_matches("no-");
        assert!(names.contains(&name.to_owned()), "no key for --{name}");
    }
}

#[test]
fn each_switch_can_be_turned_off_and_the_last_flag_wins() {
    let mut switches = 0;
    for key in keys() {
        let (on, off) = ["--", "--no-"]
            .map(|start| start.to_owned() + &flag_name(&key))
            .into();
        let unset = job_for(&key);
        let Some(set) = apply(&[&on], &unset) else {
            continue;
        };
        for file in [&set, &unset] {
            assert_eq!(apply(&[], file).as_ref(), Some(file));
            for first in [&on, &off] {
                assert_eq!(apply(&[&off], file).as_ref(), Some(&unset), "{off}");
                assert_eq!(apply(&[first, &off], file).as_ref(), Some(&unset), "{off}");
                assert_eq!(
                    apply(&[first, &off, &on], file).as_ref(),
                    Some(&set),
                    "{on}"
                );
                assert_eq!(apply(&[first, &on], file).as_ref(), Some(&set), "{on}");
            }
        }
        switches += 1;
    }
    assert!(switches >= 8);
}
