//! Reading a real kernel: its shape, and its cgroups and namespaces.

use std::fs;
use std::path::Path;
use std::process::Command;

use pinfold::{Devices, Level, Topology};

use crate::support::{Finish, pinfold};

/// Runs a shell script in which `$P` prints the machine.
fn read(script: &str) -> Topology {
    let script = format!(r#"set -e; export P="$0 topo --format json"; {script}"#);
    let json = Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_pinfold")])
        .succeeds();
    json.parse().unwrap()
}

fn level(machine: &Topology, level: Level) -> Vec<String> {
    machine
        .domains(level)
        .iter()
        .map(|domain| domain.cpus.to_string())
        .collect()
}

#[test]
fn the_topology_and_its_capture_match_the_kernel() {
    pinfold(["capture", "/tmp/guest.tar.gz"]).succeeds();
    for machine in [
        read("$P"),
        pinfold::load("/tmp/guest.tar.gz", Devices::Read).unwrap(),
    ] {
        assert_eq!(level(&machine, Level::Package), ["0-7", "8-15"]);
        assert_eq!(
            level(&machine, Level::Numa),
            ["0-3", "4-7", "8-11", "12-15"]
        );
        assert_eq!(level(&machine, Level::Core)[7], "14-15");
        let [first, .., last] = machine.nodes() else {
            panic!("four nodes")
        };
        assert!(machine.distance(first.id, last.id) > Some(10));
        assert!(last.free_bytes > Some(0) && last.free_bytes < last.bytes);
    }
}

#[test]
fn a_cgroups_limits_show_inside_and_outside_a_namespace() {
    let unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let group = if unified {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset").unwrap();
        "/sys/fs/cgroup/discovery"
    } else {
        "/sys/fs/cgroup/cpuset/discovery"
    };
    fs::create_dir(group).unwrap();
    fs::write(format!("{group}/cpuset.cpus"), "2-5").unwrap();
    fs::write(format!("{group}/cpuset.mems"), "1").unwrap();
    let machines = ["taskset -c 3 $P", "unshare --cgroup taskset -c 3 $P"]
        .map(|command| read(&format!("echo $$ >{group}/cgroup.procs; {command}")));
    fs::remove_dir(group).unwrap();
    for machine in machines {
        let sets = [
            machine.cpus(),
            machine.allowed_cpus(),
            machine.inherited_cpus(),
        ];
        assert_eq!(sets.map(ToString::to_string), ["0-15", "2-5", "3"]);
        assert_eq!(machine.allowed_nodes().to_string(), "1");
    }
}

#[test]
fn without_sys_the_affinity_is_the_machine() {
    let machine = read("unshare --mount sh -c 'mount -t tmpfs none /sys && taskset -c 2,4 $P'");
    assert_eq!(machine.cpus().to_string(), "2,4");
    assert_eq!(machine.nodes().len(), 1);
}

#[test]
fn a_parents_set_covers_children_on_both_packages() {
    let inner = [env!("CARGO_BIN_EXE_pinfold"), "run", "-n", "8", "--"];
    let output = pinfold(["run", "-n", "1", "--"])
        .args(inner)
        .args(["grep", "Cpus_allowed_list", "/proc/self/status"])
        .succeeds();
    for first in (0..16).step_by(2) {
        let line = format!("\t{first}-{}\n", first + 1);
        assert!(output.contains(&line), "{output}");
    }
}

/// The GPUs are made up, but their device files and the cgroup that denies one are real.
#[test]
fn a_device_cgroup_hides_a_gpu() {
    let machine = read(
        r#"cd "$(mktemp -d)"
        mkdir -p root/dev root/sys/devices/system/cpu controller
        echo 0 >root/sys/devices/system/cpu/online
        mknod root/dev/null c 1 3
        for n in 0 1; do
            pci=root/sys/bus/pci/devices/0000:0$n:00.0
            driver=root/proc/driver/nvidia/gpus/0000:0$n:00.0
            mkdir -p $pci $driver
            echo 0x030200 >$pci/class
            echo "Device Minor: $n" >$driver/information
            mknod root/dev/nvidia$n c 195 $n
        done
        unshare --mount sh -ec '
            mount -t cgroup -o devices none controller
            mkdir controller/job
            echo "c 195:0 rw" >controller/job/devices.deny
            sh -c "echo \$\$ >controller/job/cgroup.procs; exec $P -t root"
            rmdir controller/job'"#,
    );
    let gpus = machine.devices().unwrap().iter();
    let gpus: Vec<_> = gpus.map(|gpu| (gpu.hidden, gpu.computes())).collect();
    assert_eq!(gpus, [(true, false), (false, true)]);
}
