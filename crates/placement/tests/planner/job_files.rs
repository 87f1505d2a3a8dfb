//! Each job of `fixtures/jobs` on each machine of `fixtures/machines`, and job files as people
//! type them.

use std::fmt::Write;
use std::fs;

use pinfold_placement::{JobSpec, Task, check, plan};

use crate::support::{fixtures, machine};

fn names(directory: &str) -> Vec<String> {
    let entries = fs::read_dir(fixtures(directory)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn row(task: &Task) -> String {
    let cpus = task
        .cpus
        .as_ref()
        .map_or("unbound".into(), ToString::to_string);
    let mut row = format!(
        "{}  cpus {cpus}  {} {}",
        task.rank, task.memory.policy, task.memory.nodes
    );
    task.devices
        .iter()
        .for_each(|device| row += &format!("  {}", device.id()));
    task.roles
        .iter()
        .for_each(|(role, cpus)| row += &format!("  {role} {cpus}"));
    row
}

#[test]
fn every_job_on_every_machine() {
    let machines: Vec<_> = names("machines")
        .into_iter()
        .map(|name| (machine(&name), name))
        .collect();
    for file in names("jobs") {
        let text = fs::read_to_string(fixtures("jobs").join(&file)).unwrap();
        let job = JobSpec::parse(&text).unwrap();
        let mut shown = text;
        for (machine, name) in machines.iter().filter(|(machine, _)| {
            !job.needs_devices() || machine.devices().is_some_and(|all| !all.is_empty())
        }) {
            writeln!(shown, "\n{name}").unwrap();
            match plan(machine, &job) {
                Ok(plan) => {
                    check(machine, &job, &plan).unwrap();
                    plan.tasks
                        .iter()
                        .for_each(|task| writeln!(shown, "  {}", row(task)).unwrap());
                    plan.notes
                        .iter()
                        .for_each(|note| writeln!(shown, "  note: {note}").unwrap());
                }
                Err(refusal) => writeln!(shown, "  refused: {refusal}").unwrap(),
            }
        }
        insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
            insta::assert_snapshot!(file.split('.').next().unwrap(), shown);
        });
    }
}

#[test]
fn spellings_and_line_ends_make_no_difference() {
    let clean = "tasks = 2\nmemory = '4G'\ndistribute = 'package=cyclic'\nwithin = '0-3,8'\nmem_policy = 'bind'\nbind = 'package'";
    let typed = [
        format!("\u{feff}\r\n{}\r\n\r\n", clean.replace('\n', "\r\n")),
        "tasks = 2\nmemory = '4096M'\ndistribute = 'Socket = Cyclic'\nwithin = '0-3, 8'\nmem-policy = 'BIND'\nbind = 'sockets'".into(),
        "\u{feff} {\"tasks\": 2, \"memory\": \"4GiB\", \"distribute\": \"package=cyclic\", \"within\": \"0-3,8\",\r\n\"mem_policy\": \"bind\", \"bind\": \"package\"}".into(),
    ];
    let host = machine("pack:2 numa:1 core:8 pu:1");
    let tasks = |text: &str| plan(&host, &JobSpec::parse(text).unwrap()).unwrap().tasks;
    typed
        .iter()
        .for_each(|text| assert_eq!(tasks(text), tasks(clean), "{text}"));
}

#[test]
fn an_empty_file_is_no_job() {
    let error = JobSpec::parse("\u{feff}\r\n").unwrap_err();
    assert_eq!(error.to_string(), "the file is empty");
}

#[test]
fn a_misspelt_key_or_a_newer_version_is_named_with_its_line() {
    let cases = [
        ("tasks = 2\ncoers = 4", r#""coers"; the nearest is "cores""#),
        ("tasks = 2\ncores = '4'", "expected a whole number"),
        ("tasks = 2\ncores: 4", "not valid TOML"),
        ("{\"tasks\": 2,\n}", "not valid JSON"),
        ("{\"tasks\": 2,\n\"coers\": 4}", "coers"),
        ("[arenas]\nbudgte = '1G'", "budgte"),
        ("tasks = 2\nversion = 2", "format version 2"),
        ("tasks = 2\nmemory = '4 gigs'", "4 gigs"),
    ];
    for (text, cause) in cases {
        let message = JobSpec::parse(text).unwrap_err().to_string();
        assert!(
            message.contains(cause) && message.contains("line 2"),
            "{message}"
        );
    }
}
