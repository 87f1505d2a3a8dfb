//! Real PyTorch, on two packages of two cores with two threads each.

use std::process::Command;

use crate::launched::EXEC;
use crate::support::Finish;

const RUN: &str = concat!(env!("CARGO_BIN_EXE_pinfold"), " run");
const TORCHRUN: &str = "torchrun --master-addr 127.0.0.1 --nproc-per-node 2 --no-python";
const TRAIN: &str = "python tests/guest/train.py";
/// Used in place of `TRAIN` where a test does not need torch, which is slow to import here.
const PROBE: &str =
    r#"sh -c 'echo $RANK $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2)'"#;

/// A shell line that finds the boot's own packages first.
pub(crate) fn shell(line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!(
            "PATH=$GUEST_PACKAGES/bin:$PATH; echo 127.0.0.1 localhost guest >/etc/hosts; {line}"
        ),
    ]);
    shell
}

#[track_caller]
pub(crate) fn sorted_lines(line: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(shell(line).succeeds().lines().map(str::to_owned));
    lines.sort();
    lines
}

const TRAINED: [&str; 2] = [
    "rank 0: sum 3, 2 threads on [(0, 1, 2, 3)], 2 workers on [(0, 1, 2, 3)]",
    "rank 1: sum 3, 2 threads on [(4, 5, 6, 7)], 2 workers on [(4, 5, 6, 7)]",
];

#[test]
fn torchruns_ranks_compute_and_load_on_all_their_cores() {
    assert_eq!(
        sorted_lines(&format!("{TORCHRUN} {EXEC} -- {TRAIN}")),
        TRAINED
    );
}

#[test]
fn run_takes_the_place_of_torchrun() {
    assert_eq!(
        sorted_lines(&format!("{RUN} --torch -n 2 -- {TRAIN}")),
        TRAINED
    );
}

#[test]
fn virtual_local_ranks_are_apart_and_the_users_one_thread_stays() {
    let line = format!("OMP_NUM_THREADS=1 {TORCHRUN} --virtual-local-rank {EXEC} -- {PROBE}");
    assert_eq!(sorted_lines(&line), ["0 1 0-3", "1 1 4-7"]);
}

#[test]
fn a_launcher_that_openmp_has_pinned_does_not_shrink_the_job() {
    let line = format!("env OMP_PROC_BIND=spread OMP_PLACES=cores {TORCHRUN} {EXEC} -- {PROBE}");
    let refusal = shell(&line).fails(1);
    assert!(
        refusal.contains("OpenMP has pinned") && refusal.contains("--within"),
        "{refusal}"
    );
    assert_eq!(
        sorted_lines(&format!("{RUN} --within 4-7 -- {line}")),
        ["0 1 4-5", "1 1 6-7"]
    );
}

/// Puts only the installed `pinfold` package on the path. The rest of its virtual environment is
/// for another Python.
const WITH_PACKAGE: &str = "export PYTHONPATH=/tmp/package; mkdir -p $PYTHONPATH; \
    ln -sfn $PWD/target/python/lib/python*/site-packages/pinfold $PYTHONPATH/";

#[test]
fn a_pin_after_importing_torch_moves_and_resizes_its_pool() {
    let line = format!("{WITH_PACKAGE}; {TORCHRUN} {TRAIN} --pin-rank");
    assert_eq!(sorted_lines(&line), TRAINED);
}

#[test]
fn the_manuals_loader_keeps_its_workers_on_their_role() {
    let page = std::fs::read_to_string("docs/python.md").unwrap();
    let mut blocks = page
        .split("```")
        .filter_map(|part| part.strip_prefix("python\n"));
    let block = blocks.find(|block| block.contains("from torch")).unwrap();
    assert!(!blocks.any(|block| block.contains(" torch")), "run it too");

    // The appended code continues inside the `if` of the manual's block.
    let places = "
    import os, torch
    place = lambda _: str(sorted(os.sched_getaffinity(0)))
    loader = DataLoader(range(2), num_workers=2, collate_fn=place, worker_init_fn=on_role, multiprocessing_context='fork')
    print('workers', *set(loader))
    print('threads', torch.get_num_threads())
    print('role', os.environ['PINFOLD_ROLE_LOADER'])";
    std::fs::write("/tmp/loader.py", format!("{block}{places}")).unwrap();
    assert_eq!(
        sorted_lines(&format!("{WITH_PACKAGE}; python /tmp/loader.py")),
        [
            "role 6-7",
            "tensor([0, 1, 2, 3])",
            "tensor([4, 5, 6, 7])",
            "threads 3",
            "workers [6, 7]"
        ]
    );
}
