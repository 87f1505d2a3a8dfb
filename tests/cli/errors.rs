//! Errors in the command's words, and as JSON.

use std::process::Command;

use pinfold::Refusal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finish, pinfold};

const MACHINE: &str = "pack:2 numa:1 core:4 pu:1";

fn command(words: &str) -> Command {
    pinfold(words.split(' '))
}

#[track_caller]
fn json_error(command: &mut Command, status: i32) -> Value {
    let outcome = command.outcome();
    assert_eq!(outcome.status, Some(status), "{outcome:?}");
    let error = outcome.stdout.parse::<Value>().unwrap()["error"].take();
    let message = error["message"].as_str().unwrap();
    assert!(outcome.stderr.contains(message), "{outcome:?}");
    error
}

#[test]
fn a_refusal_reads_back_and_its_suggestions_fit_as_flags_and_as_jobs() {
    let error = json_error(command("plan -n 3 -c 4 --format json -t").arg(MACHINE), 1);
    assert_eq!(error["kind"], "does_not_fit");
    assert_eq!(error["reason"]["details"]["available"], 8);
    let message = error["message"].as_str().unwrap().to_owned();
    let flags = message.split_once("it would fit with ").unwrap().1;
    let flags = Vec::from_iter(flags.split(", or with "));
    assert_eq!(flags, ["--cores 2", "--tasks 2", "--oversubscribe"]);

    let refusal: Refusal = serde_json::from_value(error).unwrap();
    assert!(!refusal.to_string().contains("--"), "{refusal}");
    assert_eq!(refusal.suggestions.len(), flags.len());
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("job.toml");
    std::fs::write(&file, "tasks = 3\ncores = 4").unwrap();
    for (flags, suggestion) in flags.iter().zip(refusal.suggestions) {
        let mut again = command(&format!("plan --format json {flags} --job"));
        let plan: Value = again
            .arg(&file)
            .args(["-t", MACHINE])
            .succeeds()
            .parse()
            .unwrap();
        assert_eq!(plan["job"], json!(suggestion.job));
    }
}

#[test]
fn every_error_has_a_kind_and_keeps_its_status() {
    for (words, status, kind) in [
        ("plan -n 0", 2, "invalid_input"),
        ("plan --within package:7", 2, "invalid_input"),
        ("plan --no-such-flag", 2, "invalid_input"),
        ("plan --job missing.toml", 2, "not_found"),
        ("plan --srun -n99", 1, "does_not_fit"),
        ("topo -t fixtures/missing.xml", 2, "not_found"),
        ("ledger release nobody", 1, "not_found"),
        ("pin 5000000", 2, "not_found"),
    ] {
        for format in ["--format json", "--format=JSON"] {
            let error = json_error(&mut command(&format!("{words} {format}")), status);
            assert_eq!(error["kind"], kind, "{words}");
        }
        let plain = command(words).outcome();
        assert_eq!(
            (plain.status, &*plain.stdout),
            (Some(status), ""),
            "{words}"
        );
    }
}

#[test]
fn a_busy_ledger_is_told_from_a_job_that_never_fits() {
    let folder = TempDir::new().unwrap();
    let admit = |flags: &str| {
        let mut command = command(&format!("ledger admit --format json {flags} -t"));
        command
            .arg(MACHINE)
            .env("PINFOLD_LEDGER", folder.path().join("ledger.json"));
        command
    };
    admit("--name a -c 6").succeeds();
    for (flags, kind, reason) in [
        ("--name b -c 4", "in_use", json!("too_few_cpus")),
        ("--name b -c 9", "does_not_fit", json!("too_few_cpus")),
        ("--name a -c 1", "already_exists", Value::Null),
    ] {
        let error = json_error(&mut admit(flags), 1);
        assert_eq!(
            (&error["kind"], &error["reason"]["name"]),
            (&json!(kind), &reason)
        );
    }
}

#[test]
fn the_flags_of_a_wrapped_program_are_its_own() {
    let outcome = command("exec -n 0 prog --format json").outcome();
    assert_eq!((outcome.status, &*outcome.stdout), (Some(125), ""));
}

#[test]
fn keys_become_flags_and_a_users_text_stays() {
    for (flags, message) in [
        (
            "--huge-page-size 2M",
            "--huge-page-size needs --huge-memory",
        ),
        ("--arenas 5", "--arenas 5 is less than 1 MiB"),
        ("--arenas 1G --arena-min-shard 5", "--arena-min-shard 5 is"),
        ("--bank-buffers 0", "--bank-buffers must be from 1"),
        ("-c 1 --cpus 1", "--cores and --cpus cannot be combined"),
        ("--role io=1 --role io=2", "--role names \"io\" twice"),
        ("--role io=0", "--role must be from 1"),
        (
            "--mem-policy local:0",
            "--mem-policy with nodes needs one of",
        ),
        ("--role `whole_cores`=1", "the role \"`whole_cores`\" needs"),
    ] {
        let said = command(&format!("plan {flags}")).fails(2);
        assert!(said.starts_with(&format!("pinfold: {message}")), "{said}");
    }
}
