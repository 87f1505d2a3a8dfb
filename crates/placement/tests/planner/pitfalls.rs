//! Faults that users of other placement tools have met.

use pinfold_placement::{Budget, ByteSize, JobSpec, Ledger, Note, Reason, Span};
use pinfold_topo_model::{
    CpuSet, Device, DeviceKind, GpuPartition, HugePages, Level, Node, NodeId, Topology,
};

use crate::support::{buses, changed, job, machine, planned, refused, set, shares};

/// The machine with `each` GPUs on every node.
fn with_gpus(machine: &Topology, each: usize) -> Topology {
    changed(machine, |facts| {
        let homes = facts
            .nodes
            .iter()
            .flat_map(|node| vec![&node.cpus; each])
            .enumerate();
        let gpu = |(bus, cpus): (usize, &CpuSet)| {
            Device::new(
                format!("0000:{bus:02x}:00.0").parse().unwrap(),
                DeviceKind::Gpu,
                cpus.clone(),
            )
        };
        facts.devices = Some(homes.map(gpu).collect());
    })
}

fn admitted(ledger: &mut Ledger, machine: &Topology, keys: &str) -> CpuSet {
    let name = ledger.grants().len().to_string();
    ledger
        .admit(machine, &name, &job(keys))
        .unwrap()
        .cpus
        .clone()
}

#[test]
fn whole_core_mode_gives_no_half_cores() {
    let machine = machine("pack:1 core:6 pu:2(indexes=core:pack)");
    let refusal = refused(&machine, "cpus=10; whole_cores=true; reserve='1,6'");
    assert!(
        matches!(*refusal.reason, Reason::TooFewCpus { available: 8, .. }),
        "{refusal}"
    );
    assert_eq!(
        shares(&planned(
            &machine,
            "cpus=8; whole_cores=true; reserve='1,6'"
        )),
        "2-5,8-11"
    );
}

#[test]
fn each_core_has_its_own_thread_count() {
    let laptop = machine("laptop-hybrid.json");
    assert_eq!(
        shares(&planned(&laptop, "tasks=4; cores=3")),
        "0-5 6-9 10-12 13-15"
    );
    assert_eq!(
        shares(&planned(&laptop, "tasks=12")),
        "0-1 2-3 4-5 6-7 8 9 10 11 12 13 14 15"
    );
}

#[test]
fn cores_are_chosen_by_kind() {
    let laptop = machine("laptop-hybrid.json");
    assert_eq!(
        shares(&planned(&laptop, "tasks=2; within='kind:performance'")),
        "0-3 4-7"
    );
    assert_eq!(
        shares(&planned(&laptop, "cores=2; within='kind:efficiency'")),
        "8-9"
    );
}

#[test]
fn a_job_takes_one_l3_where_one_has_room() {
    let machine = machine("pack:1 l3:2 core:4 pu:2(indexes=core:pack)");
    let mut ledger = Ledger::default();
    admitted(&mut ledger, &machine, "cpu_list=['0-2,4,6,8-10']");
    let cpus = admitted(&mut ledger, &machine, "cpus=5");
    assert!(
        cpus.len() == 5 && cpus.is_subset(&set("5,7,12-15")),
        "{cpus}"
    );
}

#[test]
fn options_that_are_combined_still_keep_to_one_socket() {
    let machine = machine("pack:2 numa:4 core:16 pu:2");
    for rules in [
        "",
        "whole_cores=true",
        "whole_cores=true; prefer_one='numa'",
    ] {
        let plan = planned(
            &machine,
            &format!("cpus=120; reserve='0-1,128-129'; {rules}"),
        );
        let span = Span::of(&machine, plan.tasks[0].cpus.as_ref().unwrap());
        assert_eq!((span.packages, span.nodes), (1, 4), "{rules}");
    }
}

#[test]
fn counts_are_exact_and_the_rest_stays_idle() {
    let host = with_gpus(&machine("pack:2 numa:2 core:24 pu:1"), 1);
    let cluster =
        pinfold_placement::Cluster::new(vec![host], pinfold_placement::Host::numbered(2).unwrap())
            .unwrap();
    let plan = pinfold_placement::plan(&cluster, &job("tasks=7; gpus=1; cores=24")).unwrap();
    let sizes: Vec<_> = plan
        .tasks
        .iter()
        .map(|task| (task.cpus.as_ref().unwrap().len(), task.devices.len()))
        .collect();
    assert_eq!(sizes, [(24, 1); 7]);
}

#[test]
fn a_gpu_cpus_memory_and_huge_pages_come_from_one_node_of_many() {
    // At 64 nodes a search through their subsets would never end.
    for packages in [2, 16] {
        let host = with_gpus(
            &machine(&format!("pack:{packages} numa:4(memory=64GiB) core:8 pu:2")),
            1,
        );
        let host = changed(&host, |facts| {
            facts.nodes[5].huge_pages.push(HugePages {
                page_bytes: 2 << 20,
                total: 1024,
                free: 1024,
            })
        });
        let plan = planned(
            &host,
            "tasks=1; gpus=1; cpus=4; memory='8G'; huge_memory='1G'",
        );
        assert_eq!((shares(&plan), buses(&plan)), ("80-83".into(), "05".into()));
        assert!(
            plan.tasks[0]
                .charges
                .iter()
                .all(|charge| charge.node == NodeId(5))
        );
    }
}

#[test]
fn many_nodes_without_cpus_cost_nothing() {
    let host = changed(
        &with_gpus(&machine("pack:2 numa:1(memory=64GiB) core:72 pu:1"), 1),
        |facts| {
            facts
                .nodes
                .extend((2..34).map(|id| Node::new(NodeId(id), CpuSet::new())));
            facts.distances = None;
        },
    );
    let plan = planned(&host, "tasks=1; gpus=1; cores=8; memory='8G'");
    assert_eq!(
        (shares(&plan), plan.tasks[0].memory.nodes.to_string()),
        ("0-7".into(), "0".into())
    );
}

#[test]
fn spreading_whole_cores_ends_when_each_node_has_a_thread_left_over() {
    let machine = machine("pack:2 numa:1 core:3 pu:2");
    let rules = "whole_cores=true; distribute='spread'; reserve='0,6'";
    assert_eq!(
        shares(&planned(&machine, &format!("tasks=4; cpus=2; {rules}"))),
        "2-3 4-5 8-9 10-11"
    );
    assert!(matches!(
        *refused(&machine, &format!("tasks=5; cpus=2; {rules}")).reason,
        Reason::TooFewCpus { available: 8, .. }
    ));
}

#[test]
fn gpus_are_paired_with_cpus_by_locality() {
    let plan = planned(&machine("gpu8-crossed.json"), "gpus=1");
    assert_eq!(buses(&plan), "81 82 51 52 b1 b2 21 22");
    assert!(shares(&plan).starts_with("0-3,32-35 4-7,36-39 8-11,40-43"));
}

#[test]
fn partitions_are_separate_devices() {
    let plan = planned(&machine("apu-partitioned.json"), "gpus=1");
    let ids: std::collections::BTreeSet<_> =
        plan.tasks.iter().map(|task| task.devices[0].id()).collect();
    assert_eq!(ids.len(), 12);
    assert!(
        shares(&plan).starts_with("0-1,24-25 2-3,26-27 4-5,28-29 6-7,30-31")
            && plan.notes.is_empty()
    );
}

#[test]
fn a_nic_of_unknown_locality_can_be_told_where_it_is() {
    let host = changed(&machine("gpu4-switched.json"), |facts| {
        facts
            .devices
            .as_mut()
            .unwrap()
            .retain(|device| device.pci.bus == 0xf0)
    });
    assert_eq!(shares(&planned(&host, "nics=1; cores=1")), "0,16");
    assert_eq!(
        shares(&planned(
            &host,
            "nics=1; cores=1; device_near={'0000:f0:00.0'='numa:1'}"
        )),
        "8,24"
    );
}

#[test]
fn on_a_flat_pci_tree_the_nic_on_the_gpus_root_complex_wins() {
    let host = changed(&machine("pack:1 core:8 pu:1"), |facts| {
        let device = |(pci, port, kind): (&str, &str, _)| {
            let mut device = Device::new(pci.parse().unwrap(), kind, set("0-7"));
            device.bridges.push(port.parse().unwrap());
            device
        };
        let devices = [
            ("0000:11:00.0", "0000:10:01.0", DeviceKind::Nic),
            ("0000:41:00.0", "0000:40:01.0", DeviceKind::Gpu),
            ("0000:42:00.0", "0000:40:02.0", DeviceKind::Nic),
        ];
        facts.devices = Some(devices.map(device).into());
    });
    assert_eq!(buses(&planned(&host, "gpus=1; nics=1")), "41+42");
}

#[test]
fn a_gpu_whose_cpus_are_not_allowed_gets_the_nearest_that_are() {
    let host = changed(
        &with_gpus(&machine("pack:2 numa:2 core:4 pu:1"), 1),
        |facts| {
            facts.devices.as_mut().unwrap().drain(..3);
            facts.allowed_cpus = Some(set("0-11"));
        },
    );
    for (size, cpus) in [("", "8-11"), ("cores=2", "8-9")] {
        let plan = planned(&host, &format!("gpus=1; {size}"));
        assert_eq!(shares(&plan), cpus);
        assert!(matches!(
            plan.notes[..],
            [Note::FarDevice { local_rank: 0, .. }]
        ));
    }
}

#[test]
fn a_second_job_avoids_the_first_jobs_cores() {
    let machine = machine("pack:2 numa:1 l3:16 core:8 pu:2");
    let mut ledger = Ledger::default();
    let [first, second] = [(); 2].map(|()| admitted(&mut ledger, &machine, "tasks=64; cores=1"));
    assert!(first.is_disjoint(&second) && first.len() == 128 && second.len() == 128);
}

#[test]
fn two_small_jobs_lie_side_by_side() {
    let machine = machine("pack:2 numa:1 core:8 pu:1");
    let mut ledger = Ledger::default();
    assert_eq!(
        [(); 2].map(|()| admitted(&mut ledger, &machine, "cores=4").to_string()),
        ["0-3", "4-7"]
    );
}

#[test]
fn each_rank_computes_its_own_node_independently() {
    let machine = machine("pack:2 numa:2 core:4 pu:1");
    let own = |rank| {
        pinfold_placement::Outline::new(&machine, &JobSpec::tasks(4))
            .unwrap()
            .task(rank)
            .unwrap()
            .memory
            .nodes
            .to_string()
    };
    assert_eq!([0, 1, 2, 3].map(own), ["0", "1", "2", "3"]);
}

#[test]
fn choosing_a_node_and_taking_it_are_one_step() {
    let machine = machine("pack:2 numa:1(memory=16GiB) core:8 pu:1");
    let mut pod = JobSpec::tasks(1).cores(5).memory(ByteSize::gib(1));
    pod.require_one = "numa".parse().ok();
    let mut ledger = Ledger::default();
    let outcomes = ["a", "b", "c"].map(|name| {
        ledger
            .admit(&machine, name, &pod)
            .map(|grant| Span::of(&machine, &grant.cpus).nodes)
            .ok()
    });
    assert_eq!(outcomes, [Some(1), Some(1), None]);
}

#[test]
fn grants_on_a_node_that_has_gone_are_named_and_offered_anew() {
    let before = machine("pack:2 numa:1 core:4 pu:1");
    let mut ledger = Ledger::default();
    admitted(&mut ledger, &before, "cpus=3; mem_policy='bind'");
    admitted(&mut ledger, &before, "cpu_list=['7']");
    let mut ledger = Ledger::from_json(&serde_json::to_string(&ledger).unwrap()).unwrap();
    let after = changed(&before, |facts| {
        (facts.cpus, facts.order, facts.distances) = (set("4-7"), None, None);
        facts.nodes.remove(0);
    });

    let [repair] = &ledger.repairs(&after)[..] else {
        panic!("one grant is broken")
    };
    assert_eq!(
        (
            &*repair.name,
            &repair.lost_cpus,
            repair.lost_nodes.to_string()
        ),
        ("0", &set("0-2"), "0".into())
    );
    let offer = repair.offer.as_ref().unwrap();
    assert_eq!(offer.cpus, set("4-6"));
    assert_eq!(ledger.resize(&after, "0", &offer.plan.job), Ok(offer));
    assert!(ledger.repairs(&after).is_empty());
}

#[test]
fn a_sized_job_gets_the_fastest_cores_that_hold_it() {
    let phone = changed(&machine("core:8 pu:1"), |facts| {
        facts.cpu_kinds = ["0-3", "4-6", "7"].map(set).into();
    });
    for (cores, expected) in [(1, "7"), (3, "4-5,7"), (5, "0,4-7")] {
        assert_eq!(
            shares(&planned(&phone, &format!("cores={cores}"))),
            expected
        );
    }
}

#[test]
fn a_missing_cache_level_gives_a_refusal_or_a_note() {
    let host = machine("pack:2 numa:1 core:4 pu:1");
    let reason = refused(&host, "cores=2; require_one='l3'").reason;
    assert_eq!(*reason, Reason::NoSuchLevel(Level::L3));
    for keys in ["prefer_one='l3'", "distribute='l3=cyclic'"] {
        assert_eq!(
            planned(&host, keys).notes,
            [Note::DroppedLevel { level: Level::L3 }]
        );
    }
}

#[test]
fn memory_that_one_node_lacks_divides_a_task_or_spills_but_never_to_a_node_that_may_be_a_gpus() {
    let host = changed(
        &machine("pack:2 numa:1(memory=8GiB) core:8 pu:1"),
        |facts| {
            let mut unknown = Node::new(NodeId(255), CpuSet::new());
            unknown.bytes = Some(16 << 30);
            facts.nodes.push(unknown);
        },
    );
    assert_eq!(shares(&planned(&host, "cores=6; memory='12G'")), "0-2,8-10");
    let preferred = planned(&host, "cores=6; memory='12G'; mem_policy='prefer'");
    assert_eq!(shares(&preferred), "0-5");
    assert!(matches!(preferred.notes[..], [Note::Spilled { .. }]));
    for keys in ["memory='20G'", "arenas.budget='20G'"] {
        refused(&host, &format!("best_effort=true; {keys}"));
    }
}

#[test]
fn tasks_that_nearly_fill_the_memory_lie_end_to_end() {
    for (packages, nodes, tasks, gib) in [
        (2, 4, 9, 56),
        (2, 4, 13, 39),
        (4, 4, 25, 40),
        (8, 8, 315, 13),
    ] {
        let host = machine(&format!(
            "pack:{packages} numa:{nodes}(memory=64GiB) core:16 pu:1"
        ));
        for size in ["", "cores=2", "cores=3"] {
            let plan = planned(&host, &format!("tasks={tasks}; memory='{gib}G'; {size}"));
            // Each border between two nodes cuts one task at most.
            let charges = plan.tasks.iter().flat_map(|task| &task.charges);
            assert!(
                charges.count() < tasks + packages * nodes,
                "{}",
                shares(&plan)
            );
        }
    }
}

#[test]
fn arenas_that_no_placement_holds_are_cut_to_the_most_that_one_does() {
    let host = machine("pack:2 numa:4(memory=16GiB) core:4 pu:1");
    let with = |size| format!("tasks=4; cores=2; arenas={{budget='{size}'}}");
    planned(&host, &with("100G"));
    let refusal = refused(&host, &with("200G"));
    let most = refusal.suggestions[0].job.arenas.as_ref().unwrap().budget;
    assert!(
        matches!(most, Budget::Bytes(most) if most >= ByteSize::gib(100)),
        "{refusal}"
    );
}

#[test]
fn a_task_too_narrow_for_its_memory_is_told_to_widen() {
    let host = machine("numa:4(memory=16GiB) core:4 pu:1");
    let refusal = refused(&host, "cores=1; memory='40G'");
    assert!(
        refusal
            .suggestions
            .iter()
            .any(|other| other.to_string() == "`cores = 3`"),
        "{refusal}"
    );
}

#[test]
fn a_preference_does_not_make_tasks_share() {
    let host = machine("gpu4-switched.json");
    for keys in [
        "tasks=4; cores=1; gpus=1; share_devices=true",
        "tasks=12; cores=1; oversubscribe=true",
    ] {
        let preferring = planned(&host, &format!("{keys}; prefer_one='numa'"));
        assert_eq!(preferring.tasks, planned(&host, keys).tasks);
    }
}

#[test]
fn a_release_elsewhere_does_not_keep_a_job_from_the_gpus_of_its_node() {
    let (host, mut ledger) = (machine("gpu4-switched.json"), Ledger::default());
    let sharing = "tasks=1; cores=1; gpus=1; share_devices=true";
    for _ in 0..4 {
        admitted(&mut ledger, &host, sharing);
    }
    let confined = job(&format!("{sharing}; within='numa:1'; require_one='numa'"));
    for name in ["0", "1", "2", "3"] {
        ledger.release(name);
        assert!(ledger.fit(&host, &confined).is_ok(), "without {name}");
    }
}

#[test]
fn a_tasks_gpus_are_of_one_model_and_not_mig_instances() {
    let plain = with_gpus(&machine("numa:2 core:8 pu:1"), 3);
    let mixed = changed(&plain, |facts| {
        for (gpu, product) in facts.devices.iter_mut().flatten().zip([1, 2, 2, 2, 1, 2]) {
            gpu.product = Some(product);
        }
    });
    assert_eq!(buses(&planned(&mixed, "tasks=1; gpus=2")), "01+02");
    assert_eq!(buses(&planned(&mixed, "gpus=2")), "00+04 01+02 03+05");

    let with_mig = changed(&plain, |facts| {
        let mut instance = GpuPartition::default();
        instance.mig_profile = Some("3g.40gb".into());
        facts.devices.as_mut().unwrap()[0].partitions = vec![instance; 2];
    });
    assert_eq!(planned(&with_mig, "gpus=1").tasks.len(), 7);
    assert_eq!(buses(&planned(&with_mig, "gpus=2")), "01+02 03+04");
}

#[test]
fn a_preferred_domain_without_room_for_the_arenas_is_passed_over() {
    let host = machine("pack:1 numa:2(memory=4GiB) core:2 pu:1");
    for size in ["", "cores=1", "millicpus=100"] {
        let keys = format!("tasks=2; {size}; prefer_one='numa'; arenas={{budget='6G'}}");
        assert_eq!(planned(&host, &keys).layouts[0].arenas.len(), 2, "{size}");
    }
}
