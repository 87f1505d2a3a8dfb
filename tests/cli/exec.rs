//! `pinfold exec` under launchers' variables.

use std::process::Command;

use crate::support::{Finish, pinfold};

/// With these variables and no other launcher's.
fn exec(variables: &str, flags: &[&str]) -> Command {
    let mut command = pinfold([&["exec"], flags].concat());
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command.envs(
        variables
            .split_whitespace()
            .map(|variable| variable.split_once('=').unwrap()),
    );
    command
}

fn simulated(machine: &str, variables: &str, job: &str) -> Command {
    let flags: Vec<&str> = ["--backend", "sim", "-t", machine]
        .into_iter()
        .chain(job.split_whitespace())
        .chain(["--", "true"])
        .collect();
    exec(variables, &flags)
}

const MACHINE: &str = "pack:2 numa:1 core:4 pu:1";
const GPUS: &str = "fixtures/machines/gpu8-crossed.json";

#[test]
fn it_execs_the_command_with_the_tasks_variables() {
    let script = "echo $PINFOLD_RANK/$PINFOLD_TASKS $OMP_NUM_THREADS; [ $PINFOLD_TASK_CPUS = $(grep Cpus_allowed_list /proc/self/status | cut -f2) ] && exit 7";
    let outcome = exec(
        "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 RANK=3 WORLD_SIZE=4",
        &["--cpus", "1", "--openmp", "--", "sh", "-c", script],
    )
    .outcome();
    assert_eq!(
        (outcome.status, outcome.stdout.as_str()),
        (Some(7), "3/4 1\n"),
        "{}",
        outcome.stderr
    );
    assert_eq!(
        exec("", &["--", "sh", "-c", "echo $PINFOLD_TASKS${OMP_PLACES}"]).succeeds(),
        "1\n"
    );
}

#[test]
fn a_quota_is_refused_or_dropped_with_a_note() {
    let message = simulated(MACHINE, "", "--max-millicpus 500").fails(125);
    assert!(
        message.contains("cannot enforce --max-millicpus"),
        "{message}"
    );
    let outcome = simulated(MACHINE, "", "--max-millicpus 500 --best-effort").outcome();
    assert_eq!(outcome.status, Some(0));
    assert!(outcome.stderr.contains("dropped --max-millicpus"));
}

#[test]
fn without_a_total_only_fewer_tasks_than_the_hosts_contradict_the_launcher() {
    let rank = |job| simulated(MACHINE, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", job);
    assert!(rank("-n 1").fails(125).contains("started 2"));
    assert_eq!(rank("-n 2").succeeds(), rank("-n 8").succeeds());
}

#[test]
fn messages_name_gpus_by_index() {
    let said = simulated(GPUS, "", "-v --gpus 1").outcome().stderr;
    assert!(said.ends_with(", GPU 4 (AMD, 0000:81:00.0)\n"), "{said}");
}

#[test]
fn failures_have_the_statuses_of_env() {
    exec("", &["--", "./no-such-program"]).fails(127);
    exec("", &["--", "/"]).fails(126);
    assert!(
        exec("", &["-n", "4", "--", "true"])
            .fails(125)
            .contains("pinfold run")
    );
    assert!(
        exec("PMIX_RANK=1", &["--", "true"])
            .fails(125)
            .contains("LOCAL_RANK")
    );
    assert!(
        simulated(
            MACHINE,
            "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 WORLD_SIZE=4",
            "-n 3"
        )
        .fails(125)
        .contains("torchrun started 4")
    );
}

#[test]
fn each_rank_takes_its_own_share() {
    for (rank, cpus) in ["0-1", "2-3", "4-7"].into_iter().enumerate() {
        let calls = simulated(
            MACHINE,
            &format!("OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE=3"),
            "",
        )
        .succeeds();
        assert!(calls.contains(cpus), "{calls}");
    }
}

#[test]
fn under_torchrun_a_rank_sits_beside_the_gpu_with_its_number() {
    let calls = simulated(GPUS, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=8", "--gpus 1").succeeds();
    assert!(calls.contains("24-27,56-59"), "{calls}");
    let calls = simulated(
        GPUS,
        "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 CUDA_VISIBLE_DEVICES=2,0",
        "--gpus 1",
    )
    .succeeds();
    assert!(calls.contains("8-15,40-47"), "{calls}");
}

#[test]
fn ranks_that_could_overlap_are_refused_or_warned() {
    let slurm = "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2";
    assert!(
        simulated(
            MACHINE,
            &format!("{slurm} SLURM_CPU_BIND_TYPE=mask_cpu:"),
            ""
        )
        .fails(125)
        .contains("--cpu-bind=none")
    );
    assert!(
        simulated(GPUS, &format!("{slurm} SLURM_GPUS_PER_TASK=2"), "--gpus 1")
            .fails(125)
            .contains("--gpu-bind=none")
    );
    let nested = simulated(
        MACHINE,
        &format!("{slurm} LOCAL_RANK=0 LOCAL_WORLD_SIZE=4"),
        "",
    )
    .outcome();
    assert!(
        nested.stdout.contains("0-1") && nested.stderr.contains("overlap"),
        "{nested:?}"
    );
}

#[test]
fn several_programs_are_refused() {
    let variables = "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=3 OMPI_NUM_APP_CTX=2";
    assert!(
        simulated(MACHINE, variables, "-c 2")
            .fails(125)
            .contains("several programs")
    );
}

#[test]
fn torchruns_one_thread_is_replaced_and_the_users_is_not() {
    // The shell stands for torchrun. With one CPU, only `PINFOLD_OPENMP` shows who set the count.
    let worker = "TORCHELASTIC_RUN_ID=none LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 OMP_NUM_THREADS=1 \"$0\" exec \
        --cpus 1 --oversubscribe --env 'A={local_rank}' -- sh -c 'echo $A $PINFOLD_OPENMP'; :";
    let torchrun = |variables: &[(&str, &str)]| {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", worker, env!("CARGO_BIN_EXE_pinfold")])
            .env_clear();
        shell.env("PATH", std::env::var_os("PATH").unwrap());
        shell.envs(variables.iter().copied()).succeeds()
    };
    assert_eq!(torchrun(&[]), "1 OMP_NUM_THREADS=1\n");
    assert_eq!(torchrun(&[("OMP_NUM_THREADS", "1")]), "1\n");
}

#[test]
fn flux_is_asked_how_it_has_packed_the_tasks() {
    let directory = tempfile::tempdir().unwrap();
    let rank = |job: &str, local: u32, rank: u32| {
        let variables = format!(
            "FLUX_JOB_ID={job} FLUX_JOB_SIZE=10 FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID={local} FLUX_TASK_RANK={rank}"
        );
        simulated(MACHINE, &variables, "")
            .env("PATH", directory.path())
            .outcome()
    };
    assert!(rank("f1", 0, 0).stderr.contains("spread evenly"));

    // A shell writes it, since a file that this process has open for writing cannot be run.
    let flux = r#"#!/bin/sh
        [ "$*" = "job taskmap f1" ] && echo '[[0,1,8,1],[1,1,2,1]]' || { echo no such job >&2; exit 1; }"#;
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf %s "$0" >flux; chmod +x flux"#, flux]);
    write.current_dir(&directory).succeeds();
    assert!(rank("f1", 7, 7).stdout.ends_with(" 7\n"));
    assert!(rank("f1", 1, 9).stdout.ends_with(" 4-7\n"));
    let refused = rank("f2", 0, 0);
    assert!(
        refused.status == Some(125) && refused.stderr.contains("no such job"),
        "{refused:?}"
    );
}

#[test]
fn a_task_that_flux_started_ignores_an_outer_launchers_variables() {
    let directory = tempfile::tempdir().unwrap();
    let flux_shell = directory.path().join("flux-shell");
    std::os::unix::fs::symlink("/bin/sh", &flux_shell).unwrap();
    let flux = "FLUX_TASK_LOCAL_ID=3 FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1";
    let mpirun = "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    let exec = format!(
        "{} exec --backend sim -t \"{MACHINE}\" -- true",
        env!("CARGO_BIN_EXE_pinfold")
    );
    for (outer, inner, cpus) in [(mpirun, "", " 6-7\n"), ("", mpirun, " 0-3\n")] {
        let task = format!("{flux} {outer} sh -c '{inner} {exec}; :'; :");
        let calls = Command::new(&flux_shell).args(["-c", &task]).succeeds();
        assert!(calls.ends_with(cpus), "{calls}");
    }
}

#[test]
fn a_rank_of_run_torch_keeps_its_share_and_its_gpu() {
    let variables = "PINFOLD_TORCH=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 RANK=1 WORLD_SIZE=2";
    let calls = simulated(MACHINE, variables, "").succeeds();
    assert_eq!(calls, simulated(MACHINE, "", "").succeeds());
    let calls = simulated(GPUS, variables, "--gpus 1").succeeds();
    assert_eq!(
        calls,
        simulated(GPUS, "ROCR_VISIBLE_DEVICES=1", "--gpus 1").succeeds()
    );
}

#[test]
fn a_local_rank_that_is_zero_for_all_is_no_launcher() {
    let hydra = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
    let alone = simulated(MACHINE, hydra, "").succeeds();
    for constant in ["LOCAL_RANK=0", "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"] {
        let calls = simulated(MACHINE, &format!("{hydra} {constant}"), "").succeeds();
        assert_eq!(calls, alone, "{constant}");
    }
}

#[test]
fn the_launcher_that_started_inside_a_rank_is_the_inner_one() {
    let hydra = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
    let rank = simulated(MACHINE, "", "");
    // The shell stands for an mpiexec that mpirun started.
    let mut mpiexec = Command::new("sh");
    mpiexec.args(["-c", &format!("{hydra} \"$@\"; exit"), "sh"]);
    mpiexec.arg(rank.get_program()).args(rank.get_args());
    mpiexec.envs([
        ("OMPI_COMM_WORLD_LOCAL_RANK", "0"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "1"),
    ]);
    assert_eq!(mpiexec.succeeds(), simulated(MACHINE, hydra, "").succeeds());
}

#[test]
fn copies_of_a_launcher_that_share_cpus_get_a_warning() {
    for (masks, overlap) in [
        ("0xff,0xff,0xff00,0xff00", true),
        ("0xff,0x100,0x200,0x400", false),
    ] {
        let variables = format!(
            "SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=4 SLURM_CPU_BIND=mask_cpu:{masks} LOCAL_RANK=0 LOCAL_WORLD_SIZE=2"
        );
        let outcome = simulated("core:16 pu:1", &variables, "").outcome();
        assert_eq!(outcome.stderr.contains("overlap"), overlap, "{outcome:?}");
    }
}
