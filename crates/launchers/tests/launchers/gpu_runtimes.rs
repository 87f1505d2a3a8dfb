//! The variables of the GPU runtimes, read and written.

use pinfold_launchers::{
    ExportError, ExportFormat, SeeGpus, VisibilityError, export, resource_variables,
};
use pinfold_placement::{
    AssignedDevice, Cluster, DeviceId, Host, Outline, Plan, Reason, Task, plan,
};
use pinfold_topo_model::{Description, GpuPartition, Topology, Vendor};

use crate::support::{
    fixture, job, lookup, places, plan_job, plan_job_in, variables, variables_in, with_devices,
};

fn changed(machine: &Topology, change: impl FnOnce(&mut Description)) -> Topology {
    let mut description = machine.description();
    change(&mut description);
    Topology::new(description).unwrap()
}

/// Each task's PCI buses and partitions, as in `13+14 02/1`.
fn buses(plan: &Plan) -> String {
    let of_task = |task: &Task| {
        let name = |device: &AssignedDevice| {
            let partition = device.partition.map(|partition| format!("/{partition}"));
            format!("{:02x}{}", device.pci.bus, partition.unwrap_or_default())
        };
        task.devices.iter().map(name).collect::<Vec<_>>().join("+")
    };
    plan.tasks.iter().map(of_task).collect::<Vec<_>>().join(" ")
}

/// The GPUs that a job may use in an environment, in the environment's order.
fn seen(machine: &Topology, environment: &str) -> Vec<DeviceId> {
    let mut job = job("gpus=1");
    job.see_gpus(machine, lookup(environment)).unwrap();
    job.gpu_list
        .unwrap_or_else(|| DeviceId::gpus(machine).map(|(id, _)| id).collect())
}

fn seen_buses(machine: &Topology, environment: &str) -> String {
    let ids = seen(machine, environment).into_iter();
    let names = ids.map(|id| id.to_string()[5..].replace(":00.0", ""));
    names.collect::<Vec<_>>().join(" ")
}

/// Two AMD cards with these indexes, and an integrated GPU with the remaining index.
fn amd_with_integrated(indexes: [u32; 2]) -> Topology {
    let card =
        |index| format!("'kind': 'gpu', 'vendor': '1002', 'partitions': [{{'index': {index}}}]");
    let integrated = "'kind': 'gpu', 'vendor': '1002', 'product': '15bf', 'computes': false";
    with_devices(&[
        ("03", &card(indexes[0])),
        ("04", &card(indexes[1])),
        ("c4", integrated),
    ])
}

fn intel_with_integrated() -> Topology {
    let (card, integrated) = (
        "'kind': 'gpu', 'vendor': '8086'",
        "'kind': 'gpu', 'vendor': '8086', 'computes': false",
    );
    with_devices(&[("00:02", integrated), ("03", card), ("04", card)])
}

/// A GPU in two MIG instances between two whole ones.
fn under_mig() -> Topology {
    let gpu = |parts| format!("'kind': 'gpu', 'vendor': '10de', 'partitions': [{parts}]");
    with_devices(&[
        ("01", &gpu("{'uuid': 'GPU-a'}")),
        ("02", &gpu("{'uuid': 'MIG-b'}, {'uuid': 'MIG-c'}")),
        ("03", &gpu("{'uuid': 'GPU-d'}")),
    ])
}

fn amd_and_nvidia() -> Topology {
    let nvidia = "'kind': 'gpu', 'vendor': '10de', 'partitions': [{'uuid': 'GPU-a'}]";
    with_devices(&[("01", nvidia), ("02", "'kind': 'gpu', 'vendor': '1002'")])
}

/// The machine with its GPUs changed to another vendor's, without indexes or UUIDs.
fn made_by(machine: &Topology, vendor: Vendor, tiles: usize) -> Topology {
    changed(machine, |facts| {
        for device in facts
            .devices
            .iter_mut()
            .flatten()
            .filter(|device| device.computes())
        {
            (device.vendor, device.partitions) =
                (Some(vendor), vec![GpuPartition::default(); tiles]);
        }
    })
}

#[test]
fn a_reordered_list_sets_the_order_of_ranks() {
    let host = made_by(&fixture("gpu8-crossed.json"), Vendor::NVIDIA, 1);
    let plan = plan_job_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=3,6,5,4,0,7,1,2").unwrap();
    assert_eq!(buses(&plan), "52 b1 82 81 21 b2 22 51");
    assert!(places(&plan).starts_with("0:8-11,40-43 "));
    assert_eq!(
        variables(&host, &plan, 0),
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=3 PINFOLD_GPUS=0000:52:00.0"
    );
}

#[test]
fn a_subset_keeps_each_gpus_identity() {
    let host = made_by(&fixture("gpu8-crossed.json"), Vendor::NVIDIA, 1);
    assert_eq!(
        buses(&plan_job_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=3,4").unwrap()),
        "81 52"
    );
    let all = plan_job_in(
        &host,
        "gpus=1; gpu_visibility='all'",
        "CUDA_VISIBLE_DEVICES=3,4",
    )
    .unwrap();
    assert_eq!(buses(&all), "52 81");
}

#[test]
fn uuids_are_read_by_any_unique_prefix_and_written_as_indexes() {
    let host = fixture("gpu4-switched.json");
    let plan = plan_job_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=GPU-4444,gpu-2").unwrap();
    assert_eq!(buses(&plan), "d3 53");
    assert!(variables(&host, &plan, 0).contains("CUDA_VISIBLE_DEVICES=3 "));
    for list in ["GPU-", "GPU-9", "0,0", "first"] {
        let outcome = plan_job_in(&host, "gpus=1", &format!("CUDA_VISIBLE_DEVICES={list}"));
        assert!(
            matches!(outcome, Err(VisibilityError::Unknown { .. })),
            "{list}"
        );
    }
}

#[test]
fn an_empty_list_or_minus_one_hides_every_gpu() {
    let host = fixture("gpu4-switched.json");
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
fn with_all_visible_rank_r_runs_near_gpu_r_and_nothing_is_hidden() {
    let host = fixture("gpu8-crossed.json");
    let plan = plan_job(&host, "gpus=1; gpu_visibility='all'");
    assert_eq!(buses(&plan), "21 22 51 52 81 82 b1 b2");
    assert!(places(&plan).starts_with("0:24-27,56-59 0:28-31,60-63 "));
    assert_eq!(variables(&host, &plan, 1), "PINFOLD_GPUS=0000:22:00.0");
}

#[test]
fn mixed_models_need_cudas_order_to_be_named() {
    let host = changed(
        &made_by(&fixture("gpu4-switched.json"), Vendor::NVIDIA, 1),
        |facts| facts.devices.as_mut().unwrap()[1].product = Some(1),
    );
    assert_eq!(
        plan_job_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=1").unwrap_err(),
        VisibilityError::UnknownOrder
    );
    assert_eq!(
        seen_buses(&host, "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        "53"
    );
    let plan = plan_job(&host, "gpus=1; gpu_visibility='all'");
    assert_eq!(buses(&plan), "13 53 93 d3");
    assert!(
        variables(&host, &plan, 0)
            .starts_with("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,1,2,3 ")
    );
}

#[test]
fn hips_list_counts_within_rocrs_list() {
    let host = fixture("gpu8-crossed.json");
    let plan = plan_job_in(
        &host,
        "gpus=1",
        "ROCR_VISIBLE_DEVICES=2,4,6 HIP_VISIBLE_DEVICES=2",
    )
    .unwrap();
    assert_eq!(
        variables(&host, &plan, 0),
        "CUDA_VISIBLE_DEVICES=6 GPU_DEVICE_ORDINAL=6 HIP_VISIBLE_DEVICES=6 PINFOLD_GPUS=0000:b1:00.0 -ROCR_VISIBLE_DEVICES"
    );
}

#[test]
fn a_job_that_inherits_rocrs_list_without_hips_gets_only_rocrs() {
    let (host, slurm) = (
        fixture("gpu8-crossed.json"),
        "ROCR_VISIBLE_DEVICES=6 CUDA_VISIBLE_DEVICES=6",
    );
    assert_eq!(
        variables_in(
            &host,
            &plan_job_in(&host, "gpus=1", slurm).unwrap(),
            0,
            slurm
        ),
        "PINFOLD_GPUS=0000:b1:00.0 ROCR_VISIBLE_DEVICES=6 -CUDA_VISIBLE_DEVICES -GPU_DEVICE_ORDINAL -HIP_VISIBLE_DEVICES"
    );
}

#[test]
fn rocr_ends_its_list_at_a_repeat_and_hip_skips_it() {
    let host = fixture("gpu8-crossed.json");
    assert_eq!(seen_buses(&host, "ROCR_VISIBLE_DEVICES=0,0,1"), "21");
    assert_eq!(seen_buses(&host, "HIP_VISIBLE_DEVICES=0,0,1"), "21 22");
}

#[test]
fn rocm_counts_an_integrated_gpu_wherever_the_driver_has_it() {
    for (indexes, list, cards) in [
        ([1, 2], "0,1", "03"),
        ([2, 0], "1,2", "03"),
        ([0, 1], "2,1", "04"),
    ] {
        let host = amd_with_integrated(indexes);
        assert_eq!(
            seen_buses(&host, &format!("HIP_VISIBLE_DEVICES={list}")),
            cards
        );
    }
    let all = |indexes| {
        let host = amd_with_integrated(indexes);
        variables(&host, &plan_job(&host, "gpus=1; gpu_visibility='all'"), 0)
    };
    assert!(all([1, 2]).contains("HIP_VISIBLE_DEVICES=1,2 "));
    assert_eq!(all([0, 1]), "PINFOLD_GPUS=0000:03:00.0");
}

#[test]
fn level_zero_counts_tiles_or_cards() {
    let host = made_by(&fixture("gpu4-switched.json"), Vendor::INTEL, 2);
    let seen = |mask| seen_buses(&host, &format!("ZE_AFFINITY_MASK={mask}"));
    assert_eq!(seen("2,99,1,3.1"), "13/1 53/0");
    assert_eq!(seen("1 ZE_FLAT_DEVICE_HIERARCHY=COMBINED"), "13/1");
    assert_eq!(
        seen("3.1,1 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
        "53/0 53/1 d3/1"
    );
    let plan = plan_job(&host, "gpus=1");
    assert!(variables(&host, &plan, 3).ends_with(
        "ZE_AFFINITY_MASK=3 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1 ZE_FLAT_DEVICE_HIERARCHY=FLAT"
    ));
    assert!(
        variables_in(&host, &plan, 3, "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE").contains("MASK=1.1 ")
    );
}

#[test]
fn a_rank_that_sees_all_cards_finds_its_tile_by_number() {
    let host = made_by(&fixture("gpu4-switched.json"), Vendor::INTEL, 2);
    let told = |each| {
        let plan = plan_job(&host, &format!("gpus={each}; gpu_visibility='all'"));
        variables_in(&host, &plan, 1, "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE")
    };
    assert!(told(1).contains("ZE_AFFINITY_MASK=0,1,2,3,4,5,6,7 "));
    assert!(told(1).ends_with("ZE_FLAT_DEVICE_HIERARCHY=FLAT"));
    assert_eq!(told(2), "PINFOLD_GPUS=0000:53:00.0/0,0000:53:00.0/1");
}

#[test]
fn level_zero_counts_an_integrated_gpu_last_unless_told_otherwise() {
    let host = intel_with_integrated();
    assert_eq!(seen_buses(&host, "ZE_AFFINITY_MASK=1,2"), "04");
    assert_eq!(
        seen_buses(
            &host,
            "ZE_AFFINITY_MASK=0,1 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1"
        ),
        "03"
    );
    assert!(
        variables(&host, &plan_job(&host, "gpus=1"), 0)
            .contains("ZE_AFFINITY_MASK=0 ZE_ENABLE_PCI_ID_DEVICE_ORDER=0 ")
    );
}

#[test]
fn mig_instances_go_by_uuid_and_come_last_in_cudas_count() {
    let host = under_mig();
    assert_eq!(seen_buses(&host, "CUDA_VISIBLE_DEVICES=MIG-c,0"), "02/1 01");
    assert_eq!(seen_buses(&host, "CUDA_VISIBLE_DEVICES=1,2,3"), "03 02/0");
    let plan = plan_job(&host, "gpus=1");
    let list = |rank| lookup(&variables(&host, &plan, rank))("CUDA_VISIBLE_DEVICES").unwrap();
    assert_eq!([0, 1, 2, 3].map(list), ["0", "MIG-b", "MIG-c", "GPU-d"]);
}

#[test]
fn an_export_never_uses_another_hosts_uuids() {
    let exported = |machine, hosts| {
        let cluster = Cluster::new(vec![machine], Host::numbered(hosts).unwrap()).unwrap();
        let outline = Outline::new(&cluster, &job("gpus=1")).unwrap();
        export(&outline.overview(), ExportFormat::Taskset).map(|lines| lines.to_string())
    };
    assert!(exported(under_mig(), 1).unwrap().contains("=MIG-c "));
    assert_eq!(exported(under_mig(), 2), Err(ExportError::UnknownUuids(1)));
    assert!(
        !exported(fixture("gpu4-switched.json"), 2)
            .unwrap()
            .contains("GPU-")
    );
    assert!(
        exported(fixture("gpu8-crossed.json"), 2)
            .unwrap()
            .starts_with("env -u ROCR_VISIBLE_DEVICES CUDA_")
    );
}

#[test]
fn other_vendors_devices_are_named_only_by_address() {
    for device in [
        "'kind': 'accel', 'vendor': '1da3'",
        "'kind': 'accel', 'vendor': '8086'",
        "'kind': 'gpu', 'vendor': '1414'",
    ] {
        let host = with_devices(&[("01", device)]);
        let plan = plan_job_in(&host, "gpus=1", "CUDA_VISIBLE_DEVICES=").unwrap();
        assert_eq!(variables(&host, &plan, 0), "PINFOLD_GPUS=0000:01:00.0");
    }
}

/// Whether a GPU is a MIG instance. A task can have one only as its sole GPU.
fn is_instance(host: &Topology, id: DeviceId) -> bool {
    let devices = host.devices().unwrap().iter();
    let mut gpus = devices.flat_map(|device| device.ids().zip(&device.partitions));
    gpus.any(|(own, gpu)| own == id && gpu.is_mig_instance())
}

#[test]
fn a_tasks_variables_read_back_as_its_own_gpus() {
    let switched = fixture("gpu4-switched.json");
    let hosts = [
        made_by(&switched, Vendor::INTEL, 2),
        made_by(&switched, Vendor::NVIDIA, 1),
        switched,
        fixture("gpu8-crossed.json"),
        fixture("apu-partitioned.json"),
        amd_with_integrated([2, 0]),
        intel_with_integrated(),
        under_mig(),
        amd_and_nvidia(),
    ];
    let environments = [
        "",
        "CUDA_VISIBLE_DEVICES=1,0 ZE_AFFINITY_MASK=1",
        "ROCR_VISIBLE_DEVICES=2,0 CUDA_VISIBLE_DEVICES=1,0",
        "ROCR_VISIBLE_DEVICES=0,2 HIP_VISIBLE_DEVICES=1",
        "ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE ZE_ENABLE_PCI_ID_DEVICE_ORDER=1",
    ];
    for (host, outer) in hosts
        .iter()
        .flat_map(|host| environments.map(|outer| (host, outer)))
    {
        let visible = seen(host, outer);
        let whole = visible.iter().filter(|id| !is_instance(host, **id)).count();
        for each in (1..=3).take(visible.len().min(whole.max(1))) {
            let plan = plan_job_in(host, &format!("gpus={each}"), outer).unwrap();
            for task in &plan.tasks {
                let told = resource_variables(host, &plan.job, task, &plan.tasks, lookup(outer));
                let all = told.set.iter().chain(&told.removed);
                let inner: String = all
                    .map(|(name, value)| format!("{name}={value} "))
                    .collect();
                let mut found = seen(host, &(inner + outer));
                let mut own: Vec<_> = task.devices.iter().map(AssignedDevice::id).collect();
                found.sort();
                own.sort();
                assert_eq!(found, own, "{told:?} in {outer}");
            }
        }
    }
}
