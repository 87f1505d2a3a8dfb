//! Debian's Open MPI, and the plain tools that a plan is exported for.

use crate::launched::{EXEC, exported, observed, planned, probed};
use crate::support::Finish;

/// mpirun must be told to use the loopback interface, because it skips that once it has the second
/// address that Slurm needs.
pub(crate) const MPIRUN: &str =
    "mpirun --allow-run-as-root --mca plm isolated --mca oob_tcp_if_include lo";

/// Runs the command that the rankfile's first line gives.
#[track_caller]
fn rankfile_is_obeyed(job: &str) {
    let rankfile = exported("rankfile", job.split(' '));
    std::fs::write("/run/rankfile", &rankfile).unwrap();
    let line = rankfile
        .lines()
        .next()
        .unwrap()
        .replace("# mpirun", MPIRUN)
        .replace("FILE", "/run/rankfile");
    assert_eq!(observed(&line), planned(job.split(' ')), "{rankfile}");
}

mod smoke {
    use super::*;

    #[test]
    fn exec_shares_out_a_host_that_mpirun_has_bound_by_core() {
        assert_eq!(
            observed(&format!("{MPIRUN} -n 2 {EXEC} --mem-policy bind --")),
            ["n0 0-7 bind:0-1", "n0 8-15 bind:2-3"]
        );
    }

    #[test]
    fn mpirun_obeys_an_exported_rankfile() {
        rankfile_is_obeyed("-n 3 -c 2 --distribute spread");
    }
}

mod full {
    use super::*;

    #[test]
    fn exec_works_under_every_kind_of_binding() {
        let wrapper = r#"sh -c '"$@"; :' wrapper"#;
        for launch in [
            "-n 4",
            "-n 4 --bind-to none",
            "-n 4 --map-by socket --bind-to hwthread",
            &format!("-n 4 {wrapper}"),
        ] {
            assert_eq!(
                observed(&format!("{MPIRUN} {launch} {EXEC} --")),
                planned(["-n", "4"]),
                "{launch}"
            );
        }
    }

    #[test]
    fn exec_stays_within_mpiruns_own_affinity() {
        assert_eq!(
            observed(&format!("taskset -c 8-15 {MPIRUN} -n 2 {EXEC} --")),
            ["n0 8-11 default", "n0 12-15 default"]
        );
    }

    #[test]
    fn exec_stays_within_mpiruns_cpu_set() {
        assert_eq!(
            observed(&format!("{MPIRUN} -n 2 --cpu-set 2-5 {EXEC} --")),
            ["n0 4-7 default", "n0 8-11 default"]
        );
    }

    #[test]
    fn exec_refuses_several_programs() {
        let line = format!("{MPIRUN} -n 1 {EXEC} -c 2 -- true : -n 2 {EXEC} -c 1 --");
        assert!(probed(&line).fails(125).contains("several programs"));
    }

    #[test]
    fn exec_carries_sruns_flags_over() {
        let flags = "-n4 -c2 -m block:fcyclic --mem-bind=local";
        assert_eq!(
            observed(&format!("{MPIRUN} -n 4 {EXEC} --srun '{flags}' --")),
            planned(["--srun", flags])
        );
    }

    #[test]
    fn mpirun_obeys_every_kind_of_rankfile() {
        for job in [
            "-n 5 --cpus 3",
            "--cpu-list 0,9/4-5,14",
            "--cpu-list 0-1,6-9/14-15",
            "-n 3 -c 1 --bind package",
            "-n 2 --bind none",
        ] {
            rankfile_is_obeyed(job);
        }
    }

    #[test]
    fn numactl_and_taskset_obey_their_lines() {
        for (format, policy) in [
            ("taskset", "first-touch"),
            ("numactl", "bind"),
            ("numactl", "interleave"),
            ("numactl", "prefer:1"),
            ("numactl", "local"),
        ] {
            let job = ["-n", "2", "--mem-policy", policy];
            let got: Vec<String> = exported(format, job)
                .lines()
                .flat_map(|line| observed(&format!("SLURM_PROCID=0 {line}")))
                .collect();
            assert_eq!(got, planned(job));
        }
    }
}
