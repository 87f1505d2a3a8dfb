//! Real Slurm, with two nodes that are both the guest. It is Debian 12's 22.05, or in `confined`
//! Debian 13's 24.11, with cgroups and pretended GPUs.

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
                .args(std::env::var_os("GUEST_TRIXIE"))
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

/// Checks that ranks started by `launch` get what `pinfold plan` gives for the flags `ranks` and
/// `job`.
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
}

mod confined {

    use super::*;
    use crate::support::pinfold;

    const SITE: &str = "--slurm-conf /etc/slurm/slurm.conf --gres-conf /etc/slurm/gres.conf";

    /// `variables` are assignments, and `site` is our flags for the site's files.
    #[track_caller]
    fn plan_foresees(hosts: u32, site: &str, variables: &str, flags: &str) {
        let real = observed(&allocated(hosts, &format!("env {variables} srun {flags}")));
        let (hosts, line) = (hosts.to_string(), format!("{variables} srun {flags}"));
        let ours = ["--hosts", &hosts, "--srun", &line];
        assert_eq!(real, planned(site.split(' ').chain(ours)), "{line}");
    }

    #[test]
    fn exec_shares_out_the_cpus_of_the_steps_cgroup() {
        for (launch, ranks) in [
            ("srun -n5", "-n 5"),
            ("srun -n4 -c4", "-n 4 --within 0-3,8-11"),
            (
                "srun -n6 -c2 -m block:block --cpu-bind=none",
                "-n 6 --within 0-5",
            ),
            ("srun -n4 -c2 --cpu-bind=ldoms", "-n 4 --within 0-1,8-9"),
        ] {
            exec_follows_the_plan(launch, ranks, "");
        }
    }

    #[test]
    fn exec_runs_each_rank_beside_the_gpu_that_its_cgroup_leaves_it() {
        let ranks = |flags| observed(&allocated(1, &format!("srun {flags} {EXEC} --gpus 1 --")));
        assert_eq!(
            ranks("-n4 --gpus-per-task=1 --cpu-bind=none"),
            [
                "n0 8-11 default nvidia0",
                "n0 12-15 default nvidia1",
                "n0 0-3 default nvidia2",
                "n0 4-7 default nvidia3",
            ]
        );
        assert_eq!(
            ranks("-n2 -c4 --gpus-per-task=1"),
            ["n0 8-11 default nvidia0", "n0 12-15 default nvidia1"]
        );
    }

    #[test]
    fn exec_divides_the_gpus_that_all_ranks_see() {
        let show = "echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES $(grep Cpus_allowed_list /proc/self/status | cut -f2)";
        let step =
            format!("srun -n2 --gpus=2 --cpu-bind=none {EXEC} --gpus 1 -- sh -c '{show}' | sort");
        let output = Command::new("sh")
            .args(["-c", &allocated(1, &step)])
            .succeeds();
        assert_eq!(output, "0 0 8-11\n1 1 12-15\n");
    }

    #[test]
    fn exec_refuses_ranks_that_may_have_the_same_gpus() {
        let step = format!("srun -n4 -c4 --gpus=4 --gpu-bind=closest {EXEC} --gpus 1 --");
        assert!(probed(&allocated(1, &step)).fails(125).contains("GPUs"));
    }

    #[test]
    fn srun_does_what_plan_foresees() {
        for flags in [
            "-n4",
            "-n6 -c2 -m block:fcyclic",
            "-n5 -c4 -m cyclic:block --cpu-bind=cores",
            "-n6 -c3",
            "-n7 --hint=nomultithread -m plane=3",
            "--ntasks-per-node=3 -c2 --cpu-bind=ldoms --mem-bind=local",
            "-n6 --cpu-bind=map_cpu:1*2,7 --mem-bind=prefer,map_mem:3,0",
            "-w n1,n0,n1 -m arbitrary -n3 --cpu-bind=sockets",
            "-N1 -r1 -n2 --cpu-bind=threads",
            "-N1 -x n0 -n3 --cpu-bind=rank_ldom",
            "-n4 -c2 --gpus=4 --gpu-bind=closest",
        ] {
            plan_foresees(2, SITE, "", flags);
        }
    }

    #[test]
    fn srun_gives_the_gpus_that_plan_foresees() {
        for (variables, flags) in [
            ("", "-n1 -c2 --gpus-per-task=1"),
            ("", "-n4 -c4 --gpus-per-task=1"),
            ("", "-n4 --ntasks-per-gpu=2 --cpus-per-gpu=4"),
            ("", "-n3 --gres=gpu:4 --gpu-bind=mask_gpu:0xc,0x1"),
            (
                "SLURM_HINT=nomultithread",
                "-n4 --gpus=3 --gpu-bind=single:2",
            ),
            (
                "SLURM_CPU_BIND=sockets SLURM_GPUS_PER_NODE=4",
                "-n2 --tres-bind=gres/gpu:closest",
            ),
        ] {
            plan_foresees(1, SITE, variables, flags);
        }
    }

    #[test]
    fn what_scontrol_shows_serves_as_slurm_conf() {
        let show = "for what in config node partition; do scontrol show $what; done >/run/shown";
        Command::new("sh")
            .args(["-c", &format!("{} && {show}", allocated(1, "true"))])
            .succeeds();
        let flags = "-n2 -c2 --gpus=1 --cpu-bind=ldoms";
        plan_foresees(1, "--slurm-conf /run/shown", "", flags);
        let words = [
            "plan",
            "--explain",
            "--slurm-conf",
            "/run/shown",
            "--srun",
            flags,
        ];
        assert!(pinfold(words).succeeds().contains("TaskPlugin=task/cgroup"));
    }
}
