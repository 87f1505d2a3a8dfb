//! Choosing GPUs and NICs, and dividing a task's CPUs among roles.

use pinfold_placement::{Ledger, Reason, check};

use crate::support::{buses, changed, job, machine, planned, refused, shares};

#[test]
fn each_gpu_gets_the_nic_behind_its_own_switch() {
    let host = machine("gpu4-switched.json");
    assert_eq!(
        buses(&planned(&host, "gpus=1; nics=1")),
        "13+14 53+54 93+94 d3+d4"
    );
    assert_eq!(
        buses(&planned(&host, "gpus=2; nics=2")),
        "13+53+14+54 93+d3+94+d4"
    );
}

#[test]
fn devices_are_shared_only_when_asked() {
    let host = machine("gpu4-switched.json");
    assert_eq!(
        refused(&host, "tasks=8; gpus=1").to_string(),
        "the job needs 8 GPUs (8 tasks x 1) and can use 4 of the 4 here; it would fit with `tasks = 4`, or with `share_devices = true`"
    );
    let plan = planned(&host, "tasks=8; gpus=1; share_devices=true");
    assert_eq!(buses(&plan), "13 13 53 53 93 93 d3 d3");
    assert!(plan.notes.is_empty());
}

#[test]
fn listed_gpus_are_given_as_listed_and_kept_from_other_jobs() {
    let host = machine("gpu4-switched.json");
    let listed = |cpus: &str, gpus: &str| format!("tasks=3; cpu_list=['{cpus}']; task_gpus={gpus}");
    let keys = listed("0", "[['0000:d3:00.0'], ['0000:13:00.0', '0000:d3:00.0']]");
    let mut plan = planned(&host, &keys);
    assert_eq!(buses(&plan), "d3 13+d3 d3");
    assert_eq!(
        buses(&planned(&host, &format!("{keys}; nics=1")))
            .matches('+')
            .count(),
        4
    );
    plan.tasks[0].devices = plan.tasks[1].devices[..1].to_vec();
    assert!(check(&host, &job(&keys), &plan).is_err());

    let mut ledger = Ledger::default();
    ledger.admit(&host, "a", &job(&keys)).unwrap();
    assert!(!ledger.fits(&host, &job(&listed("1", "[['0000:13:00.0']]"))));
    let rest = ledger.admit(&host, "b", &job("tasks=1; cores=1; gpus=2"));
    assert_eq!(buses(&rest.unwrap().plan), "53+93");
    let absent = refused(&host, &listed("0", "[['0000:14:00.0']]"));
    assert!(matches!(*absent.reason, Reason::NoSuchDevice { .. }));
}

#[test]
fn on_a_shared_machine_a_gpu_comes_with_its_part_of_the_cpus() {
    let host = machine("gpu4-switched.json");
    let mut ledger = Ledger::default();
    let grants = ["a", "b", "c", "d"].map(|name| {
        let plan = &ledger
            .admit(&host, name, &job("tasks=1; gpus=1"))
            .unwrap()
            .plan;
        format!("{} {}", buses(plan), shares(plan))
    });
    assert_eq!(
        grants,
        [
            "13 0-3,16-19",
            "53 4-7,20-23",
            "93 8-11,24-27",
            "d3 12-15,28-31"
        ]
    );
}

#[test]
fn roles_are_carved_from_the_end_of_a_share() {
    let host = machine("gpu4-switched.json");
    let plan = planned(&host, "tasks=2; roles={comm=1, loader=2}");
    let roles = ["comm", "loader", "main"].map(|role| plan.tasks[1].roles[role].to_string());
    assert_eq!(roles, ["13,29", "14-15,30-31", "8-12,24-28"]);
    assert!(matches!(
        *refused(&host, "cores=3; roles={comm=1, loader=2}").reason,
        Reason::RolesTooLarge {
            needed: 3,
            available: 3,
            ..
        }
    ));
}

#[test]
fn of_gpus_that_are_all_out_of_reach_the_nearest_is_chosen() {
    let host = changed(&machine("gpu8-crossed.json"), |facts| {
        facts.distances = Some(
            (0..4)
                .map(|from| (0..4).map(|to| [10, 12, 32, 32][from ^ to]).collect())
                .collect(),
        );
        let beside_node_2 = crate::support::set("16");
        facts
            .devices
            .iter_mut()
            .for_each(|all| all.retain(|gpu| gpu.cpus.is_disjoint(&beside_node_2)));
    });
    let plan = planned(&host, "tasks=1; gpus=1; cores=1; within='numa:2'");
    assert_eq!(buses(&plan), "21");
}

#[test]
fn a_fabric_nic_in_the_next_l3_beats_a_management_port() {
    let host = changed(&machine("gpu4-switched.json"), |facts| {
        for device in facts.devices.iter_mut().flatten() {
            device.bridges.clear();
            device.cpus = crate::support::set(match device.pci.bus {
                0x13 => "0-3",
                0x14 => "4-7",
                0xf0 => "0-7",
                _ => "8-15",
            });
        }
    });
    assert_eq!(
        buses(&planned(&host, "tasks=1; gpus=1; nics=1; within='0-7'")),
        "13+14"
    );
}
