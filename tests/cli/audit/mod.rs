//! `pinfold audit` on real processes. Jobs are misplaced for real in the guest tests.

mod simulated;

use std::process::Command;

use pinfold::Devices;
use serde_json::{Value, json};

use crate::support::{Finish, Running, pinfold};

/// The audit without `throttled` findings, which a quota on the tests' container can cause.
fn audit_json(args: &[&str]) -> Value {
    let outcome = pinfold(["audit", "--format", "json"]).args(args).outcome();
    let mut audit: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let findings = audit["findings"].as_array_mut().unwrap();
    assert_eq!(outcome.status, Some(i32::from(!findings.is_empty())));
    findings.retain(|finding| finding["kind"] != "throttled");
    audit
}

/// A launcher whose one task, on `cpu`, has gone to sleep.
fn sleeper(cpu: &str) -> (Running, String) {
    let mut job = Running::start(&mut pinfold([
        "run",
        "-n1",
        "--within",
        cpu,
        "sh",
        "-c",
        "echo $$; exec sleep 600",
    ]));
    let task = job.lines(1).remove(0);
    (job, task)
}

fn some_cpu() -> String {
    let machine = pinfold::native_backend().topology(Devices::Skip).unwrap();
    machine.inherited_cpus().last().unwrap().to_string()
}

#[test]
fn it_shows_a_launchers_tasks_and_compares_them_with_a_plan() {
    let cpu = some_cpu();
    let (job, task) = sleeper(&cpu);
    let file = tempfile::NamedTempFile::new().unwrap();
    let against = |cpus: &str| {
        let task = json!({"rank": 0, "host": 0, "local_rank": 0, "cpus": cpus});
        std::fs::write(&file, json!({"version": 1, "tasks": [task]}).to_string()).unwrap();
        audit_json(&[
            &job.pid().to_string(),
            "--plan",
            file.path().to_str().unwrap(),
        ])
    };

    let audit = against(&cpu);
    assert_eq!(audit["findings"], json!([]));
    let pid: u32 = task.parse().unwrap();
    let seen = audit["processes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|seen| seen["pid"] == pid)
        .unwrap();
    assert_eq!(
        (&seen["rank"], &seen["threads"][0]["cpus"]),
        (&json!(0), &json!(cpu))
    );

    let audit = against("60000");
    let drift =
        json!({"kind": "cpu-drift", "process": pid, "rank": 0, "planned": "60000", "actual": cpu});
    assert_eq!(audit["findings"], json!([drift]));
}

#[test]
fn a_process_that_has_ended_is_no_error_unless_all_have() {
    let (_job, task) = sleeper(&some_cpu());
    // Past the largest id that Linux gives out.
    let audit = audit_json(&[&task, "5000000"]);
    assert_eq!(audit["gone"], json!([5_000_000]));
    assert_eq!(audit["findings"], json!([]));
    assert_eq!(
        pinfold(["audit", "5000000"]).fails(2),
        "pinfold: no such process: 5000000\n"
    );
}

#[test]
fn all_of_the_users_processes_can_be_audited_while_others_come_and_go() {
    let _churn = Running::start(Command::new("sh").args(["-c", "while :; do sleep 0.01; done"]));
    let audit = audit_json(&[]);
    assert!(
        audit["processes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|seen| seen["pid"] == std::process::id())
    );
}

#[test]
fn control_characters_in_a_process_name_are_replaced() {
    let script = r#"printf 'a) R\033[2J\n\377' >/proc/$$/comm; echo; while :; do sleep 0.1; done"#;
    let mut odd = Running::start(Command::new("sh").args(["-c", script]));
    odd.lines(1);
    let table = pinfold(["audit", &odd.pid().to_string()]).outcome().stdout;
    assert!(table.contains("  a) R?[2J?\u{fffd}  "), "{table}");
}

#[test]
fn a_simulated_audit_says_so() {
    let table = pinfold(["audit"]).env("PINFOLD_BACKEND", "sim").succeeds();
    assert!(table.starts_with("# simulated"), "{table}");
}
