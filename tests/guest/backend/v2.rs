//! Version 2 without root, in a container, and under a quota.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use pinfold::cgroup::{Ceilings, Hierarchy, Leftovers, Partition};
use pinfold::kernel::{Errno, Processes, Setup, SetupStep, Threads};
use pinfold::{Linux, Pid, Place, Placement};

use super::{command, hierarchy, limits, passes, rerun, role, set};
use crate::support::eventually;

const BASE: &str = "/sys/fs/cgroup/delegated";
const AS_NOBODY: [&str; 4] = [
    "setpriv",
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
];

/// Reruns the test behind `wrapper`, in a cgroup with CPUs 4-7 that `prepare` has changed.
fn in_own_group(prepare: &str, wrapper: &[&str]) {
    hierarchy();
    let script = format!(
        "cd {BASE} && echo 4-7 >cpuset.cpus && {prepare} && echo 0 >cgroup.procs && exec \"$@\""
    );
    fs::create_dir(BASE).unwrap();
    passes(rerun(
        &[&["sh", "-c", &script, "sh"], wrapper].concat(),
        "inside",
    ));
    assert!(!Path::new(BASE).join("pinfold").exists());
    assert!(
        command(&["find", BASE, "-type", "d", "-delete"])
            .status()
            .unwrap()
            .success()
    );
}

fn runs_a_job(hierarchy: &Hierarchy) {
    let linux = Linux::new();
    let step = hierarchy
        .start_job("ann", "1", &limits("4-5", "1"))
        .unwrap()
        .start_step("0", &limits("5", "1"))
        .unwrap();
    let child = linux
        .spawn(Placement::new().cgroup(&step), command(&["sleep", "600"]))
        .unwrap();
    assert_eq!(
        (step.processes().unwrap(), linux.affinity(child.pid())),
        (vec![child.pid()], Ok(set("5")))
    );
    step.end(Leftovers::Kill).unwrap();
    assert!(!child.wait().unwrap().success());
}

#[test]
fn a_user_works_inside_a_delegated_group() {
    if role().is_none() {
        return in_own_group(
            "chown 65534 . cgroup.procs cgroup.subtree_control",
            &AS_NOBODY,
        );
    }
    for hierarchy in [hierarchy(), hierarchy()] {
        assert_eq!(hierarchy.base(), Path::new(BASE));
        runs_a_job(&hierarchy);
    }
    let refused = |limits| {
        hierarchy()
            .start_job("ann", "1", &limits)
            .unwrap_err()
            .to_string()
    };
    assert!(refused(limits("3-4", "1")).contains("has only CPUs 4-7"));
    assert!(
        refused(limits("5", "1").with_partition(Partition::Exclusive)).contains("root invalid")
    );
}

#[test]
fn a_user_without_a_delegation_is_told_what_to_do() {
    if role().is_none() {
        return in_own_group("true", &AS_NOBODY);
    }
    let linux = Arc::new(Linux::new());
    let at_the_top = Hierarchy::under(linux.clone(), Path::new("/sys/fs/cgroup")).unwrap();
    for error in [
        Hierarchy::find(linux.clone()).unwrap_err(),
        at_the_top
            .start_job("ann", "1", &limits("4", "1"))
            .unwrap_err(),
    ] {
        assert!(
            error
                .to_string()
                .contains("run as root, or inside a cgroup that is delegated"),
            "{error}"
        );
    }
    let roots_process = linux.place_process(Pid(1), Placement::new().cpus(set("4")));
    assert!(
        roots_process
            .unwrap_err()
            .to_string()
            .contains("CAP_SYS_NICE")
    );
}

#[test]
fn a_container_makes_room_at_the_top_of_its_own_tree() {
    if role().is_none() {
        // The shell stays in the cgroup, as a container's first process does.
        let enter =
            "cd / && umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && \"$@\"; exit";
        for option in ["nsdelegate", "rw"] {
            in_own_group(
                &format!("mount --options-mode=ignore -o remount,{option} /sys/fs/cgroup"),
                &["unshare", "--cgroup", "--mount", "sh", "-c", enter, "sh"],
            );
        }
        return;
    }
    assert_eq!(hierarchy().base(), Path::new("/sys/fs/cgroup"));
    runs_a_job(&hierarchy());
}

#[test]
fn a_shared_group_is_not_taken_over() {
    if role().is_none() {
        return in_own_group("true", &["sh", "-c", "\"$@\"; exit", "sh"]);
    }
    let error = Hierarchy::find(Arc::new(Linux::new())).unwrap_err();
    assert!(
        error.to_string().contains("holds other processes"),
        "{error}"
    );
    assert_eq!(
        fs::read_to_string("/proc/self/cgroup").unwrap(),
        "0::/delegated\n"
    );
}

#[test]
fn a_quota_that_throttles_is_reported() {
    if role().is_none() {
        return in_own_group(
            "echo +cpu >../cgroup.subtree_control && echo 50000 100000 >cpu.max",
            &[],
        );
    }
    let linux = Linux::new();
    let ceilings = || Ceilings::of(&linux, linux.current_process()).unwrap();
    assert_eq!(
        (ceilings().cpu_quota, linux.affinity(linux.current_thread())),
        (Some(0.5), Ok(set("4-7")))
    );
    let mut spinner = command(&["sh", "-c", "while :; do :; done"])
        .spawn()
        .unwrap();
    eventually("the group is throttled", || {
        ceilings().throttled_periods > 0
    });
    spinner.kill().unwrap();
    spinner.wait().unwrap();
}

/// `start` is what `spawn` calls once it has seen the step thawed.
#[test]
fn a_child_that_is_frozen_before_it_execs_is_ended() {
    let limits = limits("4", "1");
    let job = hierarchy().start_job("ann", "1", &limits).unwrap();
    let step = job.start_step("0", &limits).unwrap();
    fs::write(job.path().join("cgroup.freeze"), "1").unwrap();
    for die_with_parent in [false, true] {
        let setup = Setup {
            die_with_parent,
            cgroups: Some(SetupStep {
                value: vec![step.path().to_owned()],
                required: true,
            }),
            ..Setup::default()
        };
        let error = Linux::new().start(command(&["true"]), &setup).unwrap_err();
        assert_eq!((error.errno, step.processes()), (Errno::EBUSY, Ok(vec![])));
    }
}
