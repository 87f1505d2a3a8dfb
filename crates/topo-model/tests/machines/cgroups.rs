//! The limits of cgroups, in each layout that systems and containers have.

use pinfold_topo_model::sysfs::{Entry, Snapshot};

use crate::support::Tree;

fn machine() -> Tree {
    Tree::online("0-7")
        .node(0, "0-3", 1, "10 20")
        .node(1, "4-7", 1, "20 10")
}

/// A cgroup2 mount that shows the group `root`, with this process in `group`.
fn unified(root: &str, group: &str) -> Tree {
    machine()
        .file("proc/self/cgroup", &format!("0::{group}"))
        .file(
            "proc/self/mountinfo",
            &format!("30 22 0:26 {root} /sys/fs/cgroup rw shared:9 - cgroup2 none rw"),
        )
        .file("sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory")
}

fn limits(tree: &Tree) -> String {
    let machine = tree.read();
    let quota = machine.cpu_quota().map(|quota| quota.cpus());
    format!(
        "{} {} {quota:?} {:?}",
        machine.allowed_cpus(),
        machine.allowed_nodes(),
        machine.memory_limit()
    )
}

#[test]
fn version_2_takes_the_nearest_cpuset_and_the_tightest_limits() {
    let tree = unified("/", "/a/b/c")
        .file("sys/fs/cgroup/cpuset.cpus.effective", "0-7")
        .file("sys/fs/cgroup/a/b/cpuset.cpus.effective", "2-3,6-9")
        .file("sys/fs/cgroup/a/b/cpuset.mems.effective", "1")
        .file("sys/fs/cgroup/a/cpu.max", "150000 100000")
        .file("sys/fs/cgroup/a/b/cpu.max", "20000 10000")
        .file("sys/fs/cgroup/a/b/c/cpu.max", "max 100000")
        .file("sys/fs/cgroup/a/memory.max", "8192")
        .file("sys/fs/cgroup/a/b/memory.max", "4096")
        .file("sys/fs/cgroup/a/b/c/memory.max", "max");
    assert_eq!(limits(&tree), "2-3,6-7 1 Some(1.5) Some(4096)");
    let without_cpuset = tree.file("sys/fs/cgroup/cgroup.controllers", "cpu memory");
    assert_eq!(limits(&without_cpuset), "0-7 0-1 Some(1.5) Some(4096)");
}

#[test]
fn version_1_has_a_hierarchy_for_each_controller() {
    let mounts = [
        "cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0",
        "cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0",
        "cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0",
        "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0",
    ];
    let tree = machine()
        .file("proc/mounts", &mounts.join("\n"))
        .file(
            "proc/self/cgroup",
            "4:memory:/\n3:cpu,cpuacct:/slow\n2:cpuset:/job\n0::/other",
        )
        .file("sys/fs/cgroup/cpuset/job/cpuset.cpus", "2,4")
        .file("sys/fs/cgroup/cpuset/job/cpuset.mems", "0")
        .file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1")
        .file("sys/fs/cgroup/cpu,cpuacct/slow/cpu.cfs_quota_us", "50000")
        .file("sys/fs/cgroup/cpu,cpuacct/slow/cpu.cfs_period_us", "100000")
        .file(
            "sys/fs/cgroup/memory/memory.limit_in_bytes",
            "9223372036854771712",
        );
    assert_eq!(limits(&tree), "2,4 0 Some(0.5) None");
}

#[test]
fn noprefix_and_a_space_in_the_mount_point_are_understood() {
    let tree = machine()
        .file(
            "proc/mounts",
            r"none /dev/cpu\040sets cgroup rw,cpuset,noprefix 0 0",
        )
        .file("proc/self/cpuset", "/job")
        .file("dev/cpu sets/job/cpus", "1")
        .file("dev/cpu sets/job/mems", "0");
    assert_eq!(limits(&tree), "1 0 None None");
}

#[test]
fn a_container_sees_its_own_group_at_the_mount_point() {
    // With a namespace of its own, and with only a bind mount.
    for group in ["/", "/docker/4f2a"] {
        let tree = unified(group, group)
            .file("sys/fs/cgroup/cpuset.cpus.effective", "4-5")
            .file("sys/fs/cgroup/memory.max", "4096");
        assert_eq!(limits(&tree), "4-5 0-1 None Some(4096)");
    }
}

#[test]
fn a_namespace_under_an_inherited_mount_is_found_by_its_members() {
    let tree = unified("/../..", "/")
        .file("proc/self/status", "Pid:\t12\nPPid:\t1")
        .file("sys/fs/cgroup/cpuset.cpus.effective", "0-7")
        .file("sys/fs/cgroup/pods/a/cgroup.procs", "0\n120")
        .file("sys/fs/cgroup/pods/a/cpuset.cpus.effective", "0")
        .file("sys/fs/cgroup/pods/b/cgroup.procs", "1\n12")
        .file("sys/fs/cgroup/pods/b/cpuset.cpus.effective", "6-7");
    assert_eq!(limits(&tree), "6-7 0-1 None None");
}

#[test]
fn without_a_mount_the_kernel_still_names_the_allowed_nodes() {
    let tree = machine().file(
        "proc/self/status",
        "Mems_allowed:\t2\nMems_allowed_list:\t1",
    );
    assert_eq!(limits(&tree), "0-7 1 None None");
}

#[test]
fn a_capture_names_no_host_user_or_mount() {
    let tree = unified("/", "/node17_slurmstepd.scope/alice")
        .file("proc/self/status", "Name:\talice\nCpus_allowed_list:\t2")
        .file(
            "sys/fs/cgroup/node17_slurmstepd.scope/alice/cpuset.cpus.effective",
            "2-3",
        )
        .each("0-7", "topology/ppin", "0xa11ce");
    assert_eq!(limits(&tree), "2-3 0-1 None None");
    let capture = Snapshot::capture(&tree.0, None).unwrap();
    assert!(
        capture
            .entries()
            .any(|(_, entry)| *entry == Entry::File("2-3\n".into()))
    );
    let everything = format!("{capture:?}");
    assert!(
        !["node17", "alice", "a11ce", "mountinfo"]
            .iter()
            .any(|secret| everything.contains(secret))
    );
}
