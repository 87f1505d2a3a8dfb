//! Choosing devices, and naming them to runtimes.

use pinfold_placement::{Ledger, Plan, Reason, VisibilityError, check, plan};
use pinfold_topo_model::{Partition, Topology, Vendor};

use crate::support::{buses, changed, job, machine, planned, refused, shares};

/// Plans a job in an environment written `A=1 B=2`.
fn planned_in(machine: &Topology, keys: &str, environment: &str) -> Result<Plan, VisibilityError> {
    let mut job = job(keys);
    job.see_gpus(machine, |name| {
        environment
            .split(' ')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    })?;
    let plan = plan(machine, &job).unwrap();
    check(machine, &job, &plan).unwrap();
    Ok(plan)
}

fn variables(machine: &Topology, plan: &Plan, rank: usize) -> String {
    let variables = plan.tasks[rank]
        .resource_variables(machine, &plan.job)
        .into_iter();
    variables
        .map(|(name, value)| format!("{name}={value}"))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The machine with GPUs of another vendor, of which the runtime has told nothing.
fn made_by(machine: &Topology, vendor: Vendor, tiles: usize) -> Topology {
    changed(machine, |facts| {
        for device in facts
            .devices
            .iter_mut()
            .flatten()
            .filter(|device| device.computes())
        {
            (device.vendor, device.partitions) = (Some(vendor), vec![Partition::default(); tiles]);
        }
    })
}

#[test]
fn a_reordered_list_sets_the_order_of_ranks() {
    let host = made_by(&machine("gpu8-crossed.json"), Vendor::NVIDIA, 1);
    let plan = planned_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=3,6,5,4,0,7,1,2").unwrap();
    assert_eq!(buses(&plan), "52 b1 82 81 21 b2 22 51");
    assert!(shares(&plan).starts_with("8-11,40-43 "));
    assert_eq!(
        variables(&host, &plan, 0),
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=3 PINFOLD_GPUS=0000:52:00.0"
    );
}

#[test]
fn a_subset_keeps_each_gpus_identity() {
    let host = made_by(&machine("gpu8-crossed.json"), Vendor::NVIDIA, 1);
    assert_eq!(
        buses(&planned_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=3,4").unwrap()),
        "81 52"
    );
    let all = planned_in(
        &host,
        "gpus=1; gpu_visibility='all'",
        "CUDA_VISIBLE_DEVICES=3,4",
    )
    .unwrap();
    assert_eq!(buses(&all), "52 81");
}

#[test]
fn uuids_are_read_by_any_unique_start_and_handed_on_whole() {
    let host = machine("gpu4-switched.json");
    let plan = planned_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=GPU-4444,gpu-2").unwrap();
    assert_eq!(buses(&plan), "d3 53");
    assert!(
        variables(&host, &plan, 0)
            .contains("CUDA_VISIBLE_DEVICES=GPU-44444444-4444-4444-4444-444444444444 ")
    );
    for list in ["GPU-", "GPU-9", "0,0", "first"] {
        let outcome = planned_in(&host, "gpus=1", &format!("CUDA_VISIBLE_DEVICES={list}"));
        assert!(
            matches!(outcome, Err(VisibilityError::Unknown { .. })),
            "{list}"
        );
    }
}

#[test]
fn an_empty_list_or_minus_one_hides_every_gpu() {
    let host = machine("gpu4-switched.json");
    for list in ["", "-1"] {
        let mut job = job("gpus=1");
        job.see_gpus(&host, |name| {
            (name == "CUDA_VISIBLE_DEVICES").then(|| list.to_owned())
        })
        .unwrap();
        assert!(matches!(
            *plan(&host, &job).unwrap_err().reason,
            Reason::TooFewDevices {
                available: 0,
                present: 4,
                ..
            }
        ));
    }
}

#[test]
fn with_all_visible_rank_r_sits_by_gpu_r_and_nothing_is_hidden() {
    let host = machine("gpu8-crossed.json");
    let plan = planned(&host, "gpus=1; gpu_visibility='all'");
    assert_eq!(buses(&plan), "21 22 51 52 81 82 b1 b2");
    assert!(shares(&plan).starts_with("24-27,56-59 28-31,60-63 "));
    assert_eq!(variables(&host, &plan, 1), "PINFOLD_GPUS=0000:22:00.0");
}

#[test]
fn mixed_models_need_cudas_order_to_be_named() {
    let host = changed(
        &made_by(&machine("gpu4-switched.json"), Vendor::NVIDIA, 1),
        |facts| facts.devices.as_mut().unwrap()[1].product = Some(1),
    );
    let keys = "gpus=1; gpu_visibility='all'";
    assert_eq!(
        planned_in(&host, keys, "").unwrap_err(),
        VisibilityError::UnknownOrder
    );
    assert_eq!(
        buses(&planned_in(&host, keys, "CUDA_DEVICE_ORDER=PCI_BUS_ID").unwrap()),
        "13 53 93 d3"
    );
}

#[test]
fn hips_list_indexes_what_rocrs_leaves() {
    let host = machine("gpu8-crossed.json");
    let plan = planned_in(
        &host,
        "gpus=1",
        "ROCR_VISIBLE_DEVICES=2,4,6 HIP_VISIBLE_DEVICES=2",
    )
    .unwrap();
    assert_eq!(
        variables(&host, &plan, 0),
        "CUDA_VISIBLE_DEVICES=0 HIP_VISIBLE_DEVICES=0 PINFOLD_GPUS=0000:b1:00.0 ROCR_VISIBLE_DEVICES=6"
    );
}

#[test]
fn level_zero_counts_tiles_or_cards() {
    let host = made_by(&machine("gpu4-switched.json"), Vendor::INTEL, 2);
    let seen = |environment| buses(&planned_in(&host, "gpus=1", environment).unwrap());
    assert_eq!(seen("ZE_AFFINITY_MASK=1,2"), "13/1 53/0");
    assert_eq!(
        seen("ZE_AFFINITY_MASK=1 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
        "53/0 53/1"
    );
    assert_eq!(seen("ZE_AFFINITY_MASK=3.1,0.0"), "d3/1 13/0");
    assert!(variables(&host, &planned(&host, "gpus=1"), 3).contains("ZE_AFFINITY_MASK=1.1 "));
}

#[test]
fn what_a_task_is_handed_reads_back_as_its_own_gpus() {
    let switched = machine("gpu4-switched.json");
    let hosts = [
        made_by(&switched, Vendor::INTEL, 2),
        made_by(&switched, Vendor::NVIDIA, 1),
        switched,
        machine("gpu8-crossed.json"),
        machine("apu-partitioned.json"),
    ];
    for host in hosts {
        let outer = planned(&host, "gpus=2");
        for (rank, task) in outer.tasks.iter().enumerate() {
            let inner = planned_in(&host, "gpus=2", &variables(&host, &outer, rank)).unwrap();
            assert_eq!(
                (inner.tasks.len(), &inner.tasks[0].devices),
                (1, &task.devices)
            );
        }
    }
}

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
        "the job needs 8 GPUs (8 tasks x 1) and can use 4 of the 4 here; it would fit with --tasks 4, or with --share-devices"
    );
    let plan = planned(&host, "tasks=8; gpus=1; share_devices=true");
    assert_eq!(buses(&plan), "13 13 53 53 93 93 d3 d3");
    assert!(plan.notes.is_empty());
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
    assert_eq!(
        variables(&host, &plan, 1),
        "PINFOLD_ROLE_COMM=13,29 PINFOLD_ROLE_LOADER=14-15,30-31 PINFOLD_ROLE_MAIN=8-12,24-28"
    );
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
