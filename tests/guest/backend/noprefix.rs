use std::path::Path;

use super::{command, contract};
use crate::support::eventually;

/// Mounts the cpuset tree anew. The kernel ignores the options until the old tree has gone.
fn remount(options: &str, file: &str) {
    eventually("the cpuset tree is mounted anew", || {
        let script = format!(
            "umount /sys/fs/cgroup/cpuset; sleep 1; mount -t cgroup -o {options} cgroup /sys/fs/cgroup/cpuset"
        );
        command(&["sh", "-c", &script]).status().unwrap().success()
            && Path::new("/sys/fs/cgroup/cpuset").join(file).exists()
    });
}

#[test]
fn a_tree_without_prefixes_keeps_the_contract() {
    remount("cpuset,noprefix", "cpus");
    contract::linux_keeps_the_contract();
    remount("cpuset", "cpuset.cpus");
}
