//! Exported properties, as systemd carries them out.

use std::process::Command;

use crate::launched::{exported, planned};
use crate::support::Finish;

/// What a service with these properties prints.
fn service(properties: &str, script: &str) -> String {
    // In a file, since systemd would expand the variables of a command line.
    std::fs::write("/run/probe", script).unwrap();
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--pipe", "--property=DefaultDependencies=no"]);
    command.args(
        properties
            .split_whitespace()
            .map(|word| format!("--property={word}")),
    );
    command
        .args(["sh", "/run/probe"])
        .succeeds()
        .trim()
        .to_owned()
}

#[test]
fn a_service_gets_its_cpus_and_memory_policy() {
    let probe = "echo n0 $(grep Cpus_allowed_list /proc/self/status | cut -f2) $(head -1 /proc/self/numa_maps | cut -d' ' -f2)";
    for policy in ["first-touch", "bind", "interleave", "prefer:1", "local"] {
        let job = ["--cpu-list", "0-1,12", "--mem-policy", policy];
        assert_eq!(
            [service(&exported("systemd", job), probe)],
            &planned(job)[..]
        );
    }
}

#[test]
fn a_service_gets_its_limits_and_variables() {
    std::fs::write(
        "/run/job.toml",
        "cores = 4\nmemory = '64M'\nmax_millicpus = 2500\nroles = {io = 1}",
    )
    .unwrap();
    let probe = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); echo $(cat memory.max cpu.max) $OMP_NUM_THREADS $PINFOLD_ROLE_IO";
    let properties = exported("systemd", ["--job", "/run/job.toml"]);
    assert_eq!(service(&properties, probe), "67108864 250000 100000 2 6-7");
}
