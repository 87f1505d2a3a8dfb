//! `pinfold run --cgroup`, on both versions and under systemd.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::run::by_rank;
use crate::support::{Finish, Running, eventually, is_alive, pinfold, send};

mod systemd;

const NOBODY: u32 = 65534;

/// Leaves a daemon in a session of its own, and prints its id.
const DAEMON: &str = "setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600 >&-' &";

fn run(flags: &str, script: &str) -> Command {
    let mut command = pinfold(["run", "--cgroup"]);
    command
        .args(flags.split(' '))
        .args(["--", "sh", "-c", script]);
    command
}

/// The hierarchies that `run` has made and not removed.
fn leftovers() -> String {
    let find = [
        "/sys/fs/cgroup",
        "-ignore_readdir_race",
        "-type",
        "d",
        "-regex",
        r".*/pinfold\(-job-[^/]*\)?",
    ];
    Command::new("find").args(find).outcome().stdout
}

/// `command` for a user without privileges, who may not be able to reach the checkout.
fn as_nobody(command: &Command) -> Command {
    std::fs::copy(command.get_program(), "/run/pinfold-for-nobody").unwrap();
    let mut copy = Command::new("/run/pinfold-for-nobody");
    copy.args(command.get_args()).current_dir("/");
    copy
}

mod everywhere {
    use super::*;

    #[test]
    fn a_task_that_resets_its_affinity_cannot_leave() {
        let script = "taskset -c 0-15 grep -E '^(Cpus|Mems)_allowed_list' /proc/self/status | cut -f2 | xargs";
        let seen = |flags| by_rank(&run(flags, script).succeeds());
        assert_eq!(
            seen("--label -n 2 --mem-policy bind"),
            ["0-7 0-1", "8-15 2-3"]
        );
        assert_eq!(seen("--label -n 2 -c 1"), ["0-1 0-3", "2-3 0-3"]);
        assert_eq!(leftovers(), "");
    }

    #[test]
    fn no_descendant_outlives_a_job_that_succeeds() {
        let output = run("-n 2", &format!("{{ {DAEMON} }} | head -1")).succeeds();
        assert_eq!(output.lines().count(), 2);
        assert!(!output.lines().any(is_alive));
        assert_eq!(leftovers(), "");
    }

    #[test]
    fn no_descendant_outlives_a_launcher_that_is_killed_with_its_group() {
        let mut job =
            Running::start(run("-n 2", &format!("{DAEMON} exec sleep 600")).process_group(0));
        let daemons = job.lines(2);
        assert!(daemons.iter().all(is_alive));
        assert_ne!(leftovers(), "");
        send("KILL", format!("-{}", job.pid()));
        eventually("the daemons die", || !daemons.iter().any(is_alive));
        eventually("the cgroups go", || leftovers().is_empty());
    }

    #[test]
    fn no_descendant_outlives_a_job_whose_cpus_have_all_gone_offline() {
        let plug = |state| std::fs::write("/sys/devices/system/cpu/cpu15/online", state).unwrap();
        for signal in ["TERM", "KILL"] {
            let script = format!("{DAEMON} exec sleep 600");
            let mut job = Running::start(&mut run("-n 1 --within 15 --grace 0", &script));
            let daemon = job.lines(1).remove(0);
            plug("0");
            eventually("the daemon gets other CPUs", || {
                let status = std::fs::read_to_string(format!("/proc/{daemon}/status")).unwrap();
                !status.contains("Cpus_allowed_list:\t15\n")
            });
            send(signal, job.pid());
            eventually("the daemon dies", || !is_alive(&daemon));
            eventually("the cgroups go", || leftovers().is_empty());
            plug("1");
            eventually("the root has the CPU again", || {
                let all = Command::new("taskset").args(["-c", "15", "true"]).outcome();
                all.status == Some(0)
            });
        }
    }

    #[test]
    fn a_program_that_is_missing_leaves_nothing() {
        pinfold(["run", "--cgroup", "-n2", "no-such-program"]).fails(127);
        assert_eq!(leftovers(), "");
    }

    #[test]
    fn the_memory_limit_holds() {
        let fill = |size| {
            run(
                "-n 1 --memory-limit 32M",
                &format!("exec dd if=/dev/zero of=/dev/null bs={size} count=1"),
            )
        };
        let fits = fill("8M").outcome();
        assert!(
            fits.status == Some(0) && !fits.stderr.contains("pinfold"),
            "{fits:?}"
        );
        let report =
            "out of memory: the kernel killed 1 process of the job, whose --memory-limit is 32MiB";
        assert!(fill("64M").fails(137).contains(report));

        let survivor = "dd if=/dev/zero of=/dev/null bs=64M count=1; true";
        let outcome = run("-n 1 --memory-limit 32M", survivor).outcome();
        assert!(
            outcome.status == Some(0) && outcome.stderr.contains(report),
            "{outcome:?}"
        );
    }

    #[test]
    fn without_permission_the_error_says_what_to_do() {
        let unprivileged = |flags| {
            as_nobody(&run(flags, "echo ran"))
                .uid(NOBODY)
                .gid(NOBODY)
                .outcome()
        };
        let refused = unprivileged("-n 1");
        assert_eq!((refused.status, &*refused.stdout), (Some(125), ""));
        assert!(refused.stderr.contains("Delegate=yes"), "{refused:?}");

        let unconfined = unprivileged("-n 1 --best-effort");
        assert_eq!((unconfined.status, &*unconfined.stdout), (Some(0), "ran\n"));
        assert!(
            unconfined.stderr.contains("cgroup dropped"),
            "{unconfined:?}"
        );
    }
}

mod v2 {
    use super::*;
    use crate::support::within;

    /// Runs `test` with a group that is removed afterwards.
    fn with_group(test: impl FnOnce(&str)) {
        let group = "/sys/fs/cgroup/given";
        std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset +cpu").unwrap();
        std::fs::create_dir(group).unwrap();
        test(group);
        assert_eq!(leftovers(), "");
        Command::new("find")
            .args([group, "-depth", "-type", "d", "-delete"])
            .succeeds();
    }

    #[test]
    fn a_named_root_holds_the_job() {
        with_group(|group| {
            let path = run(
                &format!("-n 1 --cgroup-root {group}"),
                "grep ^0: /proc/self/cgroup",
            )
            .succeeds();
            assert!(
                path.starts_with("0::/given/pinfold/user-0/job-") && path.ends_with("/task-0\n"),
                "{path}"
            );
        });
        assert!(
            run("-n 1 --cgroup-root /tmp", "true")
                .fails(125)
                .contains("/tmp is not a cgroup")
        );
    }

    #[test]
    fn a_user_can_work_in_a_delegated_group_and_hears_of_its_quota() {
        with_group(|group| {
            let job = as_nobody(&run(
                "--label -n 2",
                "taskset -c 0-15 env -u OMP_NUM_THREADS nproc",
            ));
            let mut user = Command::new("setpriv");
            user.args(["--reuid=65534", "--regid=65534", "--clear-groups"])
                .arg(job.get_program())
                .args(job.get_args());
            let setup = format!(
                "cd {group}; echo 4-9 >cpuset.cpus; echo 200000 >cpu.max
                 chown {NOBODY} . cgroup.procs cgroup.subtree_control; echo $$ >cgroup.procs"
            );
            let outcome = within(&setup, &user).outcome();
            assert_eq!(by_rank(&outcome.stdout), ["4", "2"], "{outcome:?}");
            assert!(
                outcome
                    .stderr
                    .contains("6 CPUs, but a cgroup's quota gives it the time of 2.00"),
                "{outcome:?}"
            );
        });
    }

    #[test]
    fn an_exclusive_job_has_its_cpus_to_itself_while_it_runs() {
        let others = "/sys/fs/cgroup/cpuset.cpus.effective";
        assert_eq!(
            run(
                "-n 1 --within 8-15 --partition exclusive",
                &format!("cat {others}")
            )
            .succeeds(),
            "0-7\n"
        );
        let half_used_cores = "-n 1 -c 2 --smt 1 --within 8-15 --partition exclusive";
        let script = format!("echo $PINFOLD_TASK_CPUS; cat {others}");
        assert_eq!(
            run(half_used_cores, &script).succeeds(),
            "8,10\n0-7,12-15\n"
        );
        assert_eq!(std::fs::read_to_string(others).unwrap(), "0-15\n");
    }
}

mod v1 {
    use super::*;
    use crate::support::within;

    #[test]
    fn a_job_stays_in_the_callers_memory_and_freezer_groups() {
        let groups = [
            "/sys/fs/cgroup/memory/batch",
            "/sys/fs/cgroup/freezer/batch",
        ];
        let [memory, freezer] = groups;
        let setup = format!(
            "mkdir -p {memory} {freezer}; echo 64M >{memory}/memory.limit_in_bytes
             echo $$ >{memory}/cgroup.procs; echo $$ >{freezer}/cgroup.procs"
        );
        let inside = |flags| within(&setup, &run(flags, "cat /proc/self/cgroup"));
        let paths = inside("-n 1").succeeds();
        let refusal = inside("-n 1 --memory-limit 1G").fails(125);
        assert_eq!(leftovers(), "");
        for group in groups {
            std::fs::remove_dir(group).unwrap();
        }
        assert!(
            paths.contains(":memory:/batch\n") && paths.contains(":freezer:/batch/pinfold-job-"),
            "{paths}"
        );
        assert!(
            refusal.contains(&format!("would escape {memory}")),
            "{refusal}"
        );
    }
}
