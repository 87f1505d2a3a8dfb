//! `plan` and `check` with hosts, launchers' flags, exports and groups.

use std::fs;

use pinfold::Plan;

use crate::support::{Finish, pinfold};

const SMALL: &str = "pack:1 numa:1 core:2 pu:1";
const LARGE: &str = "pack:2 numa:1 core:2 pu:1";

fn places(flags: &[&str]) -> String {
    let plan =
        Plan::from_json(&pinfold([&["plan", "--format", "json"], flags].concat()).succeeds())
            .unwrap();
    let place = |task: &pinfold::Task| {
        format!(
            "{}:{}",
            plan.hosts[task.host as usize],
            task.cpus.as_ref().unwrap()
        )
    };
    plan.tasks.iter().map(place).collect::<Vec<_>>().join(" ")
}

#[test]
fn hosts_are_a_count_a_list_a_file_or_the_machines() {
    assert_eq!(
        places(&["-t", SMALL, "--hosts", "2", "-n", "3"]),
        "n0:0 n0:1 n1:0-1"
    );
    assert_eq!(
        places(&[
            "-t",
            SMALL,
            "--hosts",
            "gpu[09-10]",
            "-n",
            "3",
            "--host-order",
            "cyclic"
        ]),
        "gpu09:0 gpu10:0-1 gpu09:1"
    );
    assert_eq!(
        places(&["-t", SMALL, "-t", LARGE, "--tasks-per-host", "1,2"]),
        "n0:0-1 n1:0-1 n1:2-3"
    );
    assert_eq!(
        places(&["-t", SMALL, "--mpirun", "-H a:2,b -n 3 --bind-to core"]),
        "a:0 a:1 b:0"
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        "\u{feff}# two kinds\r\nbig slots=1 machine=1\r\n\r\nsmall[1-2] slots=1\r\n",
    )
    .unwrap();
    assert_eq!(
        places(&[
            "-t",
            SMALL,
            "-t",
            LARGE,
            "--hosts",
            file.path().to_str().unwrap()
        ]),
        "big:0-3 small1:0-1 small2:0-1"
    );
}

#[test]
fn refusals_and_bad_flags_have_their_statuses() {
    let fails =
        |flags: &[&str], status| pinfold([&["plan", "-t", SMALL], flags].concat()).fails(status);
    assert!(fails(&["--srun", "-n3"], 1).contains("--overcommit"));
    assert!(fails(&["--hosts", "1", "--srun", "-N2"], 1).contains("--hosts"));
    assert!(fails(&["--srun", "--accel-bind=g"], 2).contains("not supported"));
    assert!(fails(&["--srun", "-n2", "-c", "1"], 2).contains("cannot be used with"));
    assert!(fails(&["--mpirun", "--rankfile no/such"], 2).contains("no/such"));
    assert!(fails(&["--hosts", "99999999999"], 2).contains("limit"));
    assert!(fails(&["--hosts", "0"], 2).contains("no host"));
    assert!(fails(&["-t", LARGE, "--hosts", "3"], 2).contains("3 hosts and 2 machines"));
    assert!(fails(&["--locality", "0,9"], 2).contains("no rank 9"));
}

#[test]
fn check_judges_a_plan_against_each_host() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        pinfold([
            "plan",
            "-t",
            SMALL,
            "-t",
            LARGE,
            "--srun",
            "-n6 --mem-bind=local",
            "--format",
            "json",
        ])
        .succeeds(),
    )
    .unwrap();
    let check = |first, second| {
        pinfold([
            "check",
            "-t",
            first,
            "-t",
            second,
            file.path().to_str().unwrap(),
        ])
        .outcome()
        .status
    };
    assert_eq!(
        (check(SMALL, LARGE), check(LARGE, SMALL)),
        (Some(0), Some(1))
    );
}

#[test]
fn an_export_says_what_it_leaves_out() {
    let outcome = pinfold([
        "plan",
        "-t",
        LARGE,
        "-n",
        "2",
        "--mem-policy",
        "bind",
        "--format",
        "taskset",
    ])
    .outcome();
    assert_eq!(
        outcome.stdout,
        "taskset --cpu-list 0-1\ntaskset --cpu-list 2-3\n"
    );
    assert!(outcome.stderr.contains("leaves out the memory policy"));
}

#[test]
fn groups_the_tree_and_locality_come_as_json() {
    let json = |flags: &[&str]| -> serde_json::Value {
        serde_json::from_str(
            &pinfold(
                [
                    &[
                        "plan", "-t", LARGE, "--hosts", "2", "-n", "8", "--format", "json",
                    ],
                    flags,
                ]
                .concat(),
            )
            .succeeds(),
        )
        .unwrap()
    };
    assert_eq!(
        json(&["--groups"])["groups"][9],
        serde_json::json!({"tier": "host", "host": 1, "leader": 4, "ranks": [4, 5, 6, 7]})
    );
    assert_eq!(
        json(&["--tree", "2"])["tree"][4],
        serde_json::json!({"rank": 4, "parent": 0, "children": [5, 6]})
    );
    assert_eq!(
        json(&["--locality", "0,1"])["shared"],
        serde_json::json!(["numa", "package", "host", "rack", "cluster"])
    );
}
