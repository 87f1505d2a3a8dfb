//! What `run` adds to its tasks' environment on request.

use std::net::{Ipv4Addr, TcpListener};

use crate::support::{Finish, pinfold};

/// Each task's line, by rank. The tasks may share a CPU, so that any machine will do.
fn echoed(flags: &[&str], inherited: &[(&str, &str)], words: &str) -> Vec<String> {
    let script = format!("echo \"{words}\"");
    let job = ["run", "-n", "2", "--cpus", "1", "--oversubscribe"];
    let mut command = pinfold([&job, flags, &["--", "sh", "-c", &script]].concat());
    command
        .env_remove("OMP_NUM_THREADS")
        .envs(inherited.iter().copied());
    let mut lines = Vec::from_iter(command.succeeds().lines().map(str::to_owned));
    lines.sort();
    lines
}

#[test]
fn torch_tasks_meet_at_a_port_that_is_free() {
    let words = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $OMP_NUM_THREADS$OMP_PLACES$TORCHELASTIC_USE_AGENT_STORE $MASTER_ADDR:$MASTER_PORT";
    let stale = [
        ("MASTER_PORT", "1"),
        ("RANK", "7"),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
    ];
    let lines = echoed(&["--torch"], &stale, words);
    let port: u16 = lines[0].rsplit(':').next().unwrap().parse().unwrap();
    assert_eq!(
        lines,
        [0, 1].map(|rank| format!("{rank} {rank} 2 2 1 127.0.0.1:{port}"))
    );
    assert!(port > 1023 && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
}

#[test]
fn templates_win_and_pass_through_no_shell() {
    let flags = [
        "--torch",
        "--openmp",
        "--env",
        "MASTER_PORT={tasks+8000}",
        "--env",
        "OMP_NUM_THREADS=3",
        "--env",
        "A=$(id) '{rank}'; *",
    ];
    assert_eq!(
        echoed(
            &flags,
            &[],
            "$A $MASTER_PORT $OMP_NUM_THREADS $OMP_PROC_BIND"
        ),
        ["$(id) '0'; * 8002 3 close", "$(id) '1'; * 8002 3 close"]
    );
    let refusal = pinfold(["run", "--env", "A={rnak}", "--", "true"]).fails(125);
    assert!(refusal.contains("{rnak} is none of {rank}"), "{refusal}");
}

#[test]
fn a_job_that_pins_its_threads_is_not_moved() {
    let is_fixed = |flags: &[&str]| {
        let show = ["--", env!("CARGO_BIN_EXE_pinfold"), "ledger", "show"];
        let listing = pinfold([&["run"], flags, &show].concat()).succeeds();
        listing.contains("cannot be moved")
    };
    assert!(!is_fixed(&["--torch"]));
    assert!(is_fixed(&["--openmp"]));
    assert!(is_fixed(&["--env", "OMP_PROC_BIND=true"]));
}
