//! The limits of cgroups, in each layout that systems and containers have.

use std::cell::RefCell;
use std::io;

use pinfold_topo_model::cgroup::{Membership, Version, parse_memberships, parse_mountinfo};
use pinfold_topo_model::sysfs::{Entry, FileTree, Snapshot};
use pinfold_topo_model::{Devices, Topology};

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

fn version_1() -> Tree {
    let mounts = [
        "cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0",
        "cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0",
        "cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0",
        "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0",
    ];
    machine()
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
        )
}

#[test]
fn version_1_has_a_hierarchy_for_each_controller() {
    assert_eq!(limits(&version_1()), "2,4 0 Some(0.5) None");
}

/// A tree that lists the files that are read below `sys/fs/cgroup`.
struct Watched(Snapshot, RefCell<Vec<String>>);

impl FileTree for Watched {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        let control = path.strip_prefix("sys/fs/cgroup/");
        self.1.borrow_mut().extend(control.map(str::to_owned));
        self.0.read(path)
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        self.0.list(path)
    }

    fn link(&self, path: &str) -> Option<String> {
        self.0.link(path)
    }

    fn may_open(&self, path: &str) -> bool {
        self.0.may_open(path)
    }
}

/// `pinfold exec` discovers the machine at every start of a task.
#[test]
fn discovery_reads_only_the_control_files_that_it_needs() {
    let tree = Watched(version_1().0, RefCell::default());
    Topology::from_sysfs(&tree, None, Devices::Skip).unwrap();
    let expected = [
        "cpuset/job/cpuset.cpus",
        "cpuset/job/cpuset.mems",
        "cpu,cpuacct/slow/cpu.cfs_quota_us",
        "cpu,cpuacct/slow/cpu.cfs_period_us",
        "cpu,cpuacct/cpu.cfs_quota_us",
        "memory/memory.limit_in_bytes",
    ];
    assert_eq!(tree.1.into_inner(), expected);
}

#[test]
fn the_old_cpuset_file_system_has_no_prefixes() {
    let tree = machine()
        .file("proc/mounts", "none /dev/cpuset cpuset rw 0 0")
        .file("proc/self/cpuset", "/job")
        .file("dev/cpuset/job/cpus", "1")
        .file("dev/cpuset/job/mems", "0");
    assert_eq!(limits(&tree), "1 0 None None");
}

#[test]
fn a_hidden_mount_does_not_lead_into_the_tree_that_hides_it() {
    let mounts = [
        "30 22 0:26 / /sys/fs/cgroup rw - cgroup2 none rw",
        "31 30 0:26 /theirs /sys/fs/cgroup rw - cgroup2 none rw",
    ];
    let tree = unified("/", "/mine")
        .file("proc/self/mountinfo", &mounts.join("\n"))
        .file("sys/fs/cgroup/cpuset.cpus.effective", "4-5")
        .file("sys/fs/cgroup/memory.max", "4096");
    assert_eq!(limits(&tree), "0-7 0-1 None None");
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

#[test]
fn only_visible_cgroup_mounts_are_listed() {
    let mounts = parse_mountinfo(
        "20 1 0:20 / /hidden rw - cgroup2 cgroup2 rw\n\
         21 20 0:21 / /hidden rw - tmpfs tmpfs rw\n\
         22 1 0:22 /my\\040job /dev/cpu\\040set rw shared:9 - cgroup none rw,cpuset,noprefix,release_agent=/sbin/x\n\
         23 1 0:20 /../.. /sys/fs/cgroup ro - cgroup2 cgroup2 rw,nsdelegate",
    );
    let seen: Vec<_> = mounts
        .iter()
        .map(|mount| {
            (
                mount.point.to_str().unwrap(),
                mount.root.to_str().unwrap(),
                mount.version,
            )
        })
        .collect();
    assert_eq!(
        seen,
        [
            ("/dev/cpu set", "/my job", Version::V1),
            ("/sys/fs/cgroup", "/../..", Version::V2)
        ]
    );
    assert_eq!(
        mounts[0].options,
        ["cpuset", "noprefix", "release_agent", "rw"]
    );
}

#[test]
fn a_cgroups_name_may_hold_a_colon() {
    let found = parse_memberships("3:cpu,cpuacct:/a\n0::/job:7");
    assert_eq!(found[0].controllers, ["cpu", "cpuacct"]);
    assert_eq!(
        found[1],
        Membership {
            controllers: Vec::new(),
            path: "/job:7".into()
        }
    );
}
