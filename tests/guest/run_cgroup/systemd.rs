//! `pinfold run --cgroup` under systemd. The flag must not let a job escape the limits that it was
//! started under.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{NOBODY, as_nobody, run};
use crate::support::{Finish, Running, eventually, is_alive, within};

/// Needs more than the 64 MiB that these tests allow.
const GREEDY: &str = "exec dd if=/dev/zero of=/dev/null bs=150M count=1 status=none";
const WHERE: &str = "cut -d: -f3 /proc/self/cgroup";
const NOBODYS: &str =
    "setpriv --reuid=65534 --regid=65534 --clear-groups env XDG_RUNTIME_DIR=/run/user/65534";

/// `job`, started by the words of `wrapper`.
fn behind(wrapper: &str, job: &Command) -> Command {
    within(&format!(r#"cd /; set -- {wrapper} "$@""#), job)
}

/// Starts a service manager for the user `nobody`, with the cpuset controller, and returns a job
/// for that user to run.
fn users_job(script: &str) -> Command {
    let setup = format!(
        "drop_in() {{ d=/run/systemd/system/$1.d; shift; mkdir -p $d
             printf '%s\\n' [Unit] DefaultDependencies=no [Service] \"$@\" >$d/guest.conf; }}
         systemctl -q is-active user@{NOBODY} && exit
         drop_in user@.service 'Delegate=cpuset cpu memory pids' PAMName= Environment=XDG_RUNTIME_DIR=/run/user/%i
         drop_in user-runtime-dir@.service ExecStart= 'ExecStart=/usr/bin/install -d -o %i -m 700 /run/user/%i'
         systemctl daemon-reload && systemctl start user@{NOBODY}"
    );
    Command::new("sh").args(["-fc", &setup]).succeeds();
    as_nobody(&run("-n 1", script))
}

/// `job` in a group that a batch system has made below `top`, with a limit of 64 MiB.
fn in_batch(top: &str, job: &Command) -> Command {
    let setup = format!(
        "cd /sys/fs/cgroup
         for name in $(echo {top}/job/task | tr / ' '); do
             echo +cpuset +memory >cgroup.subtree_control; mkdir -p $name; cd $name
         done
         echo 64M >../memory.max; echo $$ >cgroup.procs"
    );
    within(&setup, job)
}

fn remove(cgroup: &str) {
    let mut find = Command::new("find");
    find.arg(Path::new("/sys/fs/cgroup").join(cgroup));
    find.args(["-depth", "-type", "d", "-delete"]).succeeds();
}

#[test]
fn the_job_runs_in_a_delegated_scope_that_goes_with_it() {
    let script = "systemctl daemon-reload; taskset -c 0-15 nproc; cut -d: -f3 /proc/self/cgroup";
    let output = run("-n 1 -c 1", script).succeeds();
    let (scope, below) = output.split_once(".scope").unwrap();
    let scope = scope.strip_prefix("2\n").unwrap();
    assert!(
        scope.starts_with("/system.slice/pinfold-") && below.starts_with("/pinfold/"),
        "{output}"
    );
    eventually("systemd removes the scope", || {
        !Path::new(&format!("/sys/fs/cgroup{scope}.scope")).exists()
    });
}

#[test]
fn a_scope_that_is_delegated_already_is_used() {
    let job = run("-n 1", "cat /proc/self/cgroup");
    let mut scope = Command::new("systemd-run");
    scope
        .args(["--scope", "--unit=given", "-pDelegate=yes"])
        .arg(job.get_program())
        .args(job.get_args());
    let path = scope.succeeds();
    assert!(
        path.starts_with("0::/system.slice/given.scope/pinfold/"),
        "{path}"
    );
}

#[test]
fn in_a_batch_systems_cgroup_root_keeps_the_limit_and_a_user_is_refused() {
    let refusal = in_batch("batch", &behind(NOBODYS, &users_job(GREEDY))).fails(125);
    assert!(
        refusal.contains("no permission to manage cgroups"),
        "{refusal}"
    );
    in_batch("batch", &run("-n 1", GREEDY)).fails(137);
    remove("batch");
}

/// Before version 251, systemd marks a delegated cgroup only with an attribute that only root can
/// read.
#[test]
fn a_batch_systems_cgroup_is_respected_in_a_unit_without_a_readable_mark() {
    let unit = "system.slice/stepd.scope";
    let daemon = format!(
        "cd /sys/fs/cgroup/{unit}; mkdir daemon; echo $$ >daemon/cgroup.procs; echo; exec sleep 600"
    );
    let mut scope = Command::new("systemd-run");
    scope.args([
        "-q",
        "--scope",
        "--unit=stepd",
        "-pDelegate=yes",
        "sh",
        "-c",
        &daemon,
    ]);
    let job = users_job(GREEDY);
    let mut daemon = Running::start(&mut scope);
    daemon.lines(1);
    let unmark = format!("import os; os.removexattr('/sys/fs/cgroup/{unit}', 'user.delegate')");
    Command::new("python3").args(["-c", &unmark]).succeeds();
    in_batch(unit, &behind(NOBODYS, &job)).fails(125);
    in_batch(unit, &run("-n 1", GREEDY)).fails(137);
    drop(daemon);
    eventually("the scope goes", || {
        !Path::new("/sys/fs/cgroup").join(unit).exists()
    });
}

#[test]
fn a_users_unit_holds_the_job_if_it_is_delegated_and_else_refuses_it() {
    let in_unit = |properties, script| {
        behind(
            &format!("{NOBODYS} systemd-run --user -q --scope {properties}"),
            &users_job(script),
        )
    };
    in_unit("-pMemoryMax=64M -pDelegate=yes", GREEDY).fails(137);
    let refusal = in_unit("-pMemoryMax=64M", GREEDY).fails(125);
    assert!(
        refusal.contains("its limit memory.max=67108864"),
        "{refusal}"
    );

    let path = in_unit("--slice=work.slice", WHERE).succeeds();
    assert!(
        path.contains("/user@65534.service/work.slice/pinfold-"),
        "{path}"
    );
}

#[test]
fn a_user_gets_a_scope_from_a_login_but_not_from_a_service() {
    let login = |properties| {
        let scope = format!("systemd-run -q --scope --slice=user-{NOBODY}.slice {properties}");
        behind(&format!("{scope} {NOBODYS}"), &users_job(WHERE))
    };
    let path = login("-pTasksMax=infinity").succeeds();
    assert!(
        path.starts_with("/user.slice/user-65534.slice/user@65534.service/"),
        "{path}"
    );
    assert!(
        login("-pDevicePolicy=closed")
            .fails(125)
            .contains("DevicePolicy=closed")
    );

    let refusal = behind(NOBODYS, &users_job(WHERE)).fails(125);
    assert!(
        refusal.contains("would escape /sys/fs/cgroup/system.slice/guest.service"),
        "{refusal}"
    );
}

#[test]
fn no_kind_of_limit_is_left_behind() {
    let in_unit = |property| {
        behind(
            &format!("systemd-run -q --scope -p{property}"),
            &run("-n 1", WHERE),
        )
    };
    let limits = [
        ("MemoryHigh=1G", "memory.high"),
        ("CPUQuota=400%", "cpu.max"),
        ("AllowedCPUs=0-3", "cpuset.cpus"),
        ("TasksMax=100", "pids.max"),
        ("DeviceAllow=/dev/null", "DeviceAllow"),
        ("IPAddressDeny=any", "IPAddressDeny"),
        ("RuntimeMaxSec=1h", "RuntimeMaxUSec"),
    ];
    for (property, named) in limits {
        let refusal = in_unit(property).fails(125);
        assert!(
            refusal.contains(&format!("its limit {named}=")),
            "{refusal}"
        );
    }
    let path = in_unit("Slice=work.slice").succeeds();
    assert!(path.starts_with("/work.slice/pinfold-"), "{path}");
}

#[test]
fn stopping_or_restarting_a_service_ends_its_job() {
    for verb in ["stop", "restart"] {
        let job = run(
            "-n 1",
            "[ -e /run/task ] || { echo $$ >/run/task; exec sleep 600; }",
        );
        let service =
            r#"systemd-run -q --unit=starter -pDefaultDependencies=no sh -c '"$@"; sleep 600' sh"#;
        behind(service, &job).succeeds();
        let task = || {
            fs::read_to_string("/run/task")
                .unwrap_or_default()
                .trim()
                .to_owned()
        };
        eventually("the task starts", || !task().is_empty());
        Command::new("systemctl").args([verb, "starter"]).succeeds();
        eventually("the task dies", || !is_alive(task()));
        Command::new("systemctl")
            .args(["stop", "starter"])
            .outcome();
        fs::remove_file("/run/task").unwrap();
    }
}
