//! Real Slurm, with two nodes that are both the guest.

use std::process::Command;
use std::sync::Once;

use crate::launched::{EXEC, exported, observed, planned, probed};
use crate::support::Finish;
use crate::under_mpirun::MPIRUN;

/// A line that runs `step` in an exclusive allocation.
fn allocated(hosts: u32, step: &str) -> String {
    static START: Once = Once::new();
    START.call_once(|| {
        assert!(
            Command::new("crates/xtask/guest/start-slurm")
                .status()
                .unwrap()
                .success()
        )
    });
    format!("salloc --quiet --exclusive -N{hosts} {step}")
}

#[track_caller]
fn export_is_obeyed(job: &str) {
    let flags = || ["--hosts", "2"].into_iter().chain(job.split(' '));
    let step = format!("srun {}", exported("srun", flags()));
    assert_eq!(observed(&allocated(2, &step)), planned(flags()), "{step}");
}

/// `launch` starts the ranks that `ranks` describes to `plan`.
#[track_caller]
fn exec_follows_the_plan(launch: &str, ranks: &str, job: &str) {
    let flags = format!("--hosts 2 {ranks} {job}");
    assert_eq!(
        observed(&allocated(2, &format!("{launch} {EXEC} {job} --"))),
        planned(flags.split_whitespace()),
        "{launch}"
    );
}

mod smoke {
    use super::*;

    #[test]
    fn exec_shares_out_hosts_that_srun_has_bound_by_socket() {
        exec_follows_the_plan("srun -n4", "-n 4", "-c 2 --mem-policy bind");
    }

    #[test]
    fn srun_obeys_exported_masks() {
        export_is_obeyed("-n 6 -c 1 --distribute spread --mem-policy bind");
    }
}

mod full {
    use super::*;

    #[test]
    fn exec_works_under_every_kind_of_binding() {
        for (launch, ranks) in [
            ("srun -n5", "-n 5"),
            ("srun -n16", "-n 16"),
            (
                "srun -n5 -m cyclic --cpu-bind=none",
                "-n 5 --host-order cyclic",
            ),
            ("srun -n4 -c8", "-n 4"),
            ("srun -n8 --cpu-bind=rank_ldom", "-n 8"),
            ("srun -n4 --cpu-bind=cores", "-n 4 --within 0-1,8-9"),
            ("srun -n6 --cpu-bind=map_cpu:9,2,5", "-n 6 --within 2,5,9"),
            (
                "srun -n4 --cpu-bind=mask_cpu:0xf0,0xf00,0x1",
                "-n 4 --within 4-11",
            ),
        ] {
            exec_follows_the_plan(launch, ranks, "");
        }
    }

    #[test]
    fn exec_refuses_a_binding_that_is_not_sruns() {
        let line = |job| allocated(1, &format!("srun -n2 taskset -c 3 {EXEC} {job} --"));
        assert!(probed(&line("")).fails(125).contains("--cpu-bind=none"));
        assert_eq!(
            observed(&line("--within 4-7")),
            ["n0 4-5 default", "n0 6-7 default"]
        );
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let mpirun = format!("srun -n1 -c16 {MPIRUN} --mca ras ^slurm -n 4");
        assert_eq!(
            observed(&allocated(1, &format!("{mpirun} {EXEC} --"))),
            planned(["-n", "4"])
        );
    }

    #[test]
    fn srun_obeys_every_kind_of_export() {
        for job in [
            "-n 6 --cpus 1 --host-order cyclic",
            "-n 4 --mem-policy prefer -c 1",
            "--host-order 1,0,0,1,1 -c 1",
            "-n 2 --bind none",
            "-n 36 --cpus 1 --oversubscribe",
        ] {
            export_is_obeyed(job);
        }
    }

    #[test]
    fn srun_does_what_plan_foresees() {
        for flags in [
            "-n4",
            "-n6 -c2 -m block:fcyclic",
            "-n5 -c4 -m cyclic:block --cpu-bind=cores",
            "-n7 --hint=nomultithread -m plane=3",
            "--ntasks-per-node=3 --cpu-bind=ldoms --mem-bind=local",
            "-n6 --cpu-bind=map_cpu:1*2,7 --mem-bind=prefer,map_mem:3,0",
            "-w n1,n0,n1 -m arbitrary -n3 --cpu-bind=sockets",
            "-N1 -r1 -n2 --cpu-bind=threads",
            "-N1 -x n0 -n3 --cpu-bind=rank_ldom",
        ] {
            assert_eq!(
                observed(&allocated(2, &format!("srun {flags}"))),
                planned(["--hosts", "2", "--srun", flags]),
                "{flags}"
            );
        }
    }
}
