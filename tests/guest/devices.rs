//! NICs behind PCI expander bridges: bus 21 is on node 3 and bus 41 on node 1.

use pinfold::Devices;
use pinfold::machine::DeviceKind;

use crate::run::by_rank;
use crate::support::{Finish, pinfold};

const SHOW: &str = "echo $PINFOLD_NICS $(grep Cpus_allowed_list /proc/self/status | cut -f2)";

fn run(flags: &str) -> std::process::Command {
    let mut command = pinfold(["run", "--label"]);
    command
        .args(flags.split(' '))
        .args(["--", "sh", "-c", SHOW]);
    command
}

#[test]
fn each_nic_is_local_to_its_bridges_node() {
    let machine = pinfold::native_backend().topology(Devices::Read).unwrap();
    let devices = machine.devices().unwrap().iter();
    let nics: Vec<String> = devices
        .filter(|device| device.kind == DeviceKind::Nic)
        .map(|nic| format!("{} {}", nic.pci, nic.cpus))
        .collect();
    assert_eq!(nics, ["0000:21:00.0 12-15", "0000:41:00.0 4-7"]);
}

#[test]
fn tasks_run_beside_their_nics_in_the_order_of_cpus() {
    assert_eq!(
        by_rank(&run("-n 2 --nics 1").succeeds()),
        ["0000:41:00.0 4-7", "0000:21:00.0 12-15"]
    );
    assert_eq!(
        by_rank(&run("-c 1 --nics 1 --within package:1").succeeds()),
        ["0000:21:00.0 12-13"]
    );
    assert!(run("-n 3 --nics 1").fails(125).contains("3 NICs"));
}

#[test]
fn a_task_with_no_room_beside_its_nic_goes_next_nearest_with_a_note() {
    let outcome = run("-c 1 --nics 1 --within numa:2").outcome();
    assert_eq!(by_rank(&outcome.stdout), ["0000:21:00.0 8-9"]);
    assert!(
        outcome.stderr.contains("0000:21:00.0"),
        "{}",
        outcome.stderr
    );
}
