//! Arenas and banks from the command line, and the examples that use them.

#[path = "../../examples/broadcast.rs"]
mod broadcast;
#[path = "../../examples/cache.rs"]
mod cache;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use pinfold::plan::Layout;
use pinfold::{Backend, ByteSize, Sim};

use crate::support::{Finish, pinfold};

const MACHINE: &str = "pack:2 numa:2(memory=8GiB) l3:2 core:2 pu:1";

fn plan(flags: &str) -> Command {
    pinfold(["plan", "-t", MACHINE].into_iter().chain(flags.split(' ')))
}

/// What follows the table of tasks.
fn tables(flags: &str) -> String {
    let output = plan(flags).succeeds();
    output[output.find("\nARENA").or(output.find("\nBANKS")).unwrap() + 1..].to_owned()
}

fn simulator() -> Arc<dyn Backend> {
    Arc::new(Sim::new(MACHINE.parse().unwrap()))
}

#[test]
fn the_table_shows_arenas_and_banks() {
    insta::assert_snapshot!(tables("-n 4 -c 2 --arenas 50% --arena-per l3 --bank-count 3 --bank-buffer-size 1000"), @r"
    ARENA  NODES  SIZE    SHARDS  CPUS  TASKS  FALLBACK
    0      0      2GiB    2       0-1   0      1
    1      0      2GiB    2       2-3   1      1
    2      1      2GiB    2       4-5   2      0
    3      1      2.0GiB  2       6-7   3      0
    8.0GiB in all

    BANKS  NODE  BUFFERS        TASKS
    0      0     4 x 16 x 1KiB  0-1
    1      1     4 x 16 x 1KiB  2-3
    ");
    insta::assert_snapshot!(tables("-n 4 --arenas 1G --arena-per Interleave --arena-huge-pages thp --arena-strict --arena-prefault --arena-min-shard 512M"), @r"
    ARENA  NODES  SIZE  SHARDS  CPUS  TASKS  FALLBACK
    0      0-3    1GiB  2       0-15  0-3    none
    1GiB in all, in transparent huge pages, strict, prefaulted
    ");
}

#[test]
fn nodes_of_nearly_one_size_get_equal_arenas() {
    let machine = r#"{"version": 1, "cpus": "0-2", "numa": [{"id": 0, "cpus": "0", "bytes": 7700000000},
        {"id": 1, "cpus": "1", "bytes": 8589934592}, {"id": 2, "cpus": "2", "bytes": 4294967296}]}"#;
    let job = pinfold::JobSpec::tasks(3).arenas(ByteSize::mib(500));
    let plan = pinfold::plan(&pinfold::Topology::from_json(machine).unwrap(), &job).unwrap();
    let sizes = plan.layouts[0].arenas.iter().map(|arena| arena.bytes >> 20);
    assert_eq!(Vec::from_iter(sizes), [200, 200, 100]);
}

#[test]
fn flags_override_a_job_file_key_by_key_and_check_reads_the_plan_back() {
    let directory = tempfile::tempdir().unwrap();
    let (job, saved) = (
        directory.path().join("job.toml"),
        directory.path().join("plan.json"),
    );
    let text =
        "tasks = 8\r\n[arenas]\r\nbudget = '1G'\r\nper = 'task'\r\n[banks]\r\nbuffers = 4\r\n";
    fs::write(&job, text).unwrap();
    let from_file = |flags| plan(flags).arg("--job").arg(&job).succeeds();
    let json = from_file("--arenas 2G --bank-per package --format json");
    let flags =
        "-n 8 --arenas 2G --arena-per task --bank-buffers 4 --bank-per package --format json";
    assert_eq!(json, plan(flags).succeeds());

    let check = |json: &str| {
        fs::write(&saved, json).unwrap();
        pinfold(["check", "-t", MACHINE]).arg(&saved).outcome()
    };
    assert_eq!(check(&json).status, Some(0));
    let damaged = check(&json.replacen("268435456", "536870912", 1));
    assert_eq!(damaged.status, Some(1));
    assert!(
        damaged
            .stdout
            .contains("the arenas hold 2304MiB, and the budget is 2GiB")
    );
}

#[test]
fn a_budget_that_does_not_fit_is_refused_with_the_numbers() {
    let refusal = plan("-n 1 -c 1 --arenas 9G").fails(1);
    let expected = "the arenas need 9GiB on node 0, where they can have 8GiB; it would fit with --arenas 8GiB, or with --best-effort";
    assert!(refusal.contains(expected), "{refusal}");
    // With a second core it reaches a second node.
    assert_eq!(plan("-n 1 -c 2 --arenas 9G").outcome().status, Some(0));
}

#[test]
fn bad_flags_name_their_cause() {
    for (flags, cause) in [
        ("--arena-strict", "--arena-strict needs a budget"),
        ("--arenas 8", "give it a unit"),
        ("--arenas 101%", "from 1 to 100"),
        ("--arenas half", "a whole percentage"),
        ("--arenas 1G --arena-per rack", "interleave or replica"),
        ("--arenas 1G --arena-kind fast", "hbm-first"),
        ("--arenas 1G --arena-huge-pages 3M", "such as 2M or 1G"),
        ("--bank-count 0", "--bank-count must be from 1"),
    ] {
        let message = plan(flags).fails(2);
        assert!(message.contains(cause), "{flags}: {message}");
    }
}

#[test]
fn run_hands_each_task_its_part_of_the_budget() {
    let run = |flags: &[&str]| {
        let mut command = pinfold(["run", "-n", "2", "--oversubscribe"]);
        let show = ["--", "sh", "-c", r#"echo "$PINFOLD_LAYOUT""#];
        command
            .args(flags)
            .args(show)
            .env("PINFOLD_LAYOUT", "of an outer job")
            .succeeds()
    };
    let output = run(&["--arenas", "16M"]);
    let parts = output
        .lines()
        .map(|line| serde_json::from_str::<Layout>(line).unwrap());
    let bytes: Vec<u64> = parts
        .map(|part| part.arenas.iter().map(|arena| arena.bytes).sum())
        .collect();
    assert!(bytes.len() == 2 && !bytes.contains(&0));
    assert_eq!(bytes[0] + bytes[1], 16 << 20);
    assert_eq!(run(&[]), "\n\n");
}

#[test]
fn the_cache_is_local_while_it_fits_and_evicts_when_it_does_not() {
    let roomy = cache::serve(simulator(), ByteSize::mib(16), 500).unwrap();
    let tallies: Vec<_> = roomy
        .iter()
        .map(|tally| (tally.hits, tally.evictions, tally.local, tally.remote))
        .collect();
    assert_eq!(tallies, [(500, 0, 500, 0); 8]);

    let tight = cache::serve(simulator(), ByteSize::mib(2), 500).unwrap();
    let kept: usize = tight.iter().map(|tally| tally.local + tally.remote).sum();
    assert!((900..=1048).contains(&kept), "{tight:?}");
    assert!(tight.iter().any(|tally| tally.evictions > 0));
}

/// Alone, it checks that there is no bank. The test below starts it as a rank.
#[test]
fn a_rank_of_the_broadcast() {
    let Some(directory) = env::var_os("SHARED_DIRECTORY") else {
        return assert!(
            pinfold::task_bank()
                .unwrap_err()
                .to_string()
                .contains("run --banks")
        );
    };
    for len in [0, 1, 4096, 4097, 300_000] {
        let directory = Path::new(&directory).join(len.to_string());
        fs::create_dir_all(&directory).unwrap();
        let message: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        let is_root = env::var("PINFOLD_RANK").unwrap() == "0";
        let copy = broadcast::broadcast(&directory, if is_root { &message } else { &[] });
        assert!(copy.unwrap() == message, "{len} bytes");
    }
}

/// Runs a test of this module as each task of a job, and counts those that passed.
fn passes(flags: &str, test: &str) -> usize {
    let directory = tempfile::tempdir().unwrap();
    let mut command = pinfold(["run", "--oversubscribe", "--best-effort"]);
    command
        .args(flags.split(' '))
        .arg("--")
        .arg(env::current_exe().unwrap());
    command.args(["--exact", &format!("arenas::{test}")]);
    command
        .env("SHARED_DIRECTORY", directory.path())
        .succeeds()
        .matches("1 passed")
        .count()
}

#[test]
fn the_broadcast_reaches_every_rank_at_any_length() {
    for (flags, ranks) in [
        ("-n 1 --banks", 1),
        ("-n 3 --bank-count 1 --bank-buffers 4 --share", 3),
        ("-n 6 --bank-per core --label", 6),
    ] {
        assert_eq!(passes(flags, "a_rank_of_the_broadcast"), ranks, "{flags}");
    }
}

/// Alone, it checks that there is no replica. The test below starts it as a task.
#[test]
fn a_task_with_weights() {
    let directory = env::var_os("SHARED_DIRECTORY");
    let weights = pinfold::task_replica(7, |bytes| {
        // A second filler on one node would fail here.
        let node = env::var("PINFOLD_TASK_NODES")?;
        fs::create_dir(Path::new(directory.as_ref().unwrap()).join(node))?;
        bytes.copy_from_slice(b"weights");
        Ok::<_, Box<dyn std::error::Error>>(())
    });
    if directory.is_none() {
        return assert!(
            weights
                .unwrap_err()
                .to_string()
                .contains("--arena-per replica")
        );
    }
    assert_eq!(*weights.unwrap(), *b"weights");
    let before = peak_kib();
    assert!(
        pinfold::task_pool()
            .unwrap_err()
            .to_string()
            .contains("either its pool or")
    );
    assert!(peak_kib() < before + (16 << 10), "the pool took its pages");
}

/// The most memory that this process has had.
fn peak_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "VmHWM:");
    words.nth(1).unwrap().parse().unwrap()
}

#[test]
fn the_tasks_of_a_node_share_one_replica() {
    assert_eq!(
        passes(
            "-n 3 --arenas 192M --arena-per replica --arena-prefault",
            "a_task_with_weights"
        ),
        3
    );
}

#[test]
fn a_job_within_a_task_is_not_told_of_its_banks() {
    let mut command = pinfold(["run", "-n", "1", "--banks", "--best-effort", "--"]);
    command.arg(env!("CARGO_BIN_EXE_pinfold"));
    command.args([
        "run",
        "-n",
        "1",
        "--",
        "sh",
        "-c",
        "echo ${PINFOLD_SHARED-none}",
    ]);
    assert_eq!(command.succeeds(), "none\n");
}

#[test]
fn exec_refuses_banks() {
    let message = pinfold(["exec", "--bank-count", "4", "--", "true"]).fails(125);
    assert!(
        message.contains("shared memory for --banks: start them with `pinfold run`"),
        "{message}"
    );
}

#[test]
fn the_cache_runs_on_this_machine() {
    cache::main().unwrap();
}

#[test]
fn a_job_must_fit_its_own_memory_limit() {
    let run = |flags: &str| {
        let mut command = pinfold([
            "run",
            "--backend",
            "sim",
            "-t",
            MACHINE,
            "-n",
            "2",
            "--cgroup",
        ]);
        command.args(flags.split(' ')).args(["--", "true"]);
        command
    };
    run("--memory-limit 1G --arenas 50%").succeeds();
    for flags in [
        "--memory-limit 1G --arenas 2G",
        "--memory-limit 1G --memory 1G",
    ] {
        assert!(run(flags).fails(125).contains("1GiB"), "{flags}");
    }
    assert!(
        run("--memory-limit 16")
            .fails(125)
            .contains("give it a unit")
    );
}

#[test]
fn a_bank_grows_until_its_pool_is_nearly_full() {
    for (len, growth) in [(4096, 256), (128, 1)] {
        let backend = Arc::new(Sim::new("core:1 pu:1".parse().unwrap()));
        let pool = pinfold::Pool::new(backend, ByteSize::mib(1)).unwrap();
        let counts = pinfold::BankCounts {
            initial: 1,
            growth,
            max: 10_000,
        };
        let bank = pinfold::Bank::new(&pool, len, counts).unwrap();
        let taken = Vec::from_iter(std::iter::from_fn(|| bank.take().ok()));
        assert!(
            taken.len() * len > 480 << 10,
            "{} of {len} bytes",
            taken.len()
        );
    }
}
