//! Real MPICH, on two packages of two cores with two threads each.

use crate::launched::EXEC;
use crate::support::Finish;
use crate::under_torch::{shell, sorted_lines};

/// An MPI program, which prints its CPUs as they are after `MPI_Init`.
const PROGRAM: &str = r#"python -c 'import ctypes, os
mpi = ctypes.CDLL("libmpi.so")
assert mpi.MPI_Init(None, None) == 0
line = os.environ["PMI_RANK"] + f" {sorted(os.sched_getaffinity(0))}\n"
os.write(1, line.encode())
assert mpi.MPI_Finalize() == 0'"#;
const PROBE: &str =
    "sh -c 'echo $PMI_RANK$OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2)'";

#[test]
fn an_mpi_program_stays_in_its_share() {
    let line = format!("mpiexec -n 2 -bind-to core {EXEC} -- {PROGRAM}");
    assert_eq!(sorted_lines(&line), ["0 [0, 1, 2, 3]", "1 [4, 5, 6, 7]"]);
}

#[test]
fn exec_shares_out_mpiexecs_own_cpus_under_every_kind_of_binding() {
    for binding in ["none", "hwthread", "core", "socket"] {
        let line = format!("mpiexec -n 3 -bind-to {binding} {EXEC} -c 1 -- {PROBE}");
        assert_eq!(
            sorted_lines(&line),
            ["0 0-1", "1 2-3", "2 4-5"],
            "{binding}"
        );
    }
    let line = format!("taskset -c 4-7 mpiexec -n 2 {EXEC} -- {PROBE}");
    assert_eq!(sorted_lines(&line), ["0 4-5", "1 6-7"]);
}

#[test]
fn several_programs_are_refused() {
    let line = format!("mpiexec -n 1 {EXEC} -c 1 -- {PROBE} : -n 2 {EXEC} --cpus 1 -- {PROBE}");
    let outcome = shell(&line).outcome();
    assert!(
        outcome.status != Some(0) && outcome.stderr.contains("several programs"),
        "{outcome:?}"
    );
}
