//! NUMA nodes in sysfs.

use std::collections::HashSet;

use pinfold_topo_model::{Description, HugePages, Level, MemoryKind, NodeId, NodeSet, Topology};

use crate::support::{NODE, Tree, fixtures, joined, level};

fn local_cpus(machine: &Topology) -> String {
    joined(
        machine
            .nodes()
            .iter()
            .map(|node| format!("{}:{}", node.id, node.cpus)),
    )
}

fn kinds(machine: &Topology) -> Vec<Option<MemoryKind>> {
    machine.nodes().iter().map(|node| node.kind).collect()
}

#[test]
fn a_kernel_without_numa_has_one_node() {
    let machine = Tree::online("0-3")
        .file("proc/meminfo", "MemTotal:  2048 kB\nMemFree:  1024 kB")
        .read();
    assert_eq!(local_cpus(&machine), "0:0-3");
    assert_eq!(
        (machine.nodes()[0].bytes, machine.nodes()[0].free_bytes),
        (Some(2 << 20), Some(1 << 20))
    );
}

#[test]
fn distance_columns_are_the_online_nodes_in_order() {
    let online = "0-1,3-9,11-17,19-25,27-33";
    let ids: NodeSet = online.parse().unwrap();
    let distance = |from: NodeId, to: NodeId| 10 + from.0.abs_diff(to.0);
    let mut tree = Tree::online("0-33")
        .file(&format!("{NODE}/online"), online)
        .node(2, "2", 1, "10");
    for id in &ids {
        tree = tree.node(
            id.0,
            &id.to_string(),
            1,
            &joined(ids.iter().map(|to| distance(id, to))),
        );
    }
    let machine = tree.read();
    for (from, to) in ids
        .iter()
        .flat_map(|from| ids.iter().map(move |to| (from, to)))
    {
        assert_eq!(machine.distance(from, to), Some(distance(from, to)));
    }
    assert_eq!(machine.node(NodeId(2)), None);
}

#[test]
fn rows_of_the_wrong_length_are_cut_only_where_that_is_safe() {
    let read = |first, second| {
        Tree::online("0-1")
            .node(1, "0", 1, first)
            .node(2, "1", 1, second)
            .read()
    };
    assert_eq!(
        read("10 21 31", "21 10 31").distance(NodeId(1), NodeId(2)),
        Some(21)
    );
    for machine in [read("31 10 21", "31 21 10"), read("10 21", "21")] {
        assert_eq!(machine.distance(NodeId(1), NodeId(2)), None);
        assert!(machine.dropped()[0].starts_with("the distances"));
    }
}

#[test]
fn no_memory_is_not_an_unknown_size() {
    let machine = Tree::online("0-2")
        .node(0, "0", 0, "10 20")
        .node_file(1, "cpumap", "2")
        .read();
    let sizes: Vec<_> = machine
        .nodes()
        .iter()
        .map(|node| (node.bytes, node.has_memory()))
        .collect();
    assert_eq!(sizes, [(Some(0), false), (None, true)]);
    assert_eq!(level(&machine, Level::Numa), "0 1", "CPU 2 is in no node");
}

#[test]
fn free_memory_cache_and_huge_pages_are_read() {
    let meminfo = [
        "MemTotal: 9000",
        "MemFree: 100",
        "Active(anon): 7",
        "Active(file): 20",
        "Inactive(file): 3",
        "SReclaimable: 1",
    ];
    let machine = Tree::online("0")
        .node_file(0, "cpulist", "0")
        .node_file(
            0,
            "meminfo",
            &meminfo.map(|line| format!("\nNode 0 {line} kB")).concat(),
        )
        .node_file(0, "hugepages/hugepages-1048576kB/nr_hugepages", "0")
        .node_file(0, "hugepages/hugepages-2048kB/nr_hugepages", "4")
        .node_file(0, "hugepages/hugepages-2048kB/free_hugepages", "3")
        .read();
    let node = &machine.nodes()[0];
    assert_eq!(node.available_bytes(), Some(124 << 10));
    let pool = |page_bytes, total, free| HugePages {
        page_bytes,
        total,
        free,
    };
    assert_eq!(node.huge_pages, [pool(2 << 20, 4, 3), pool(1 << 30, 0, 0)]);
}

#[test]
fn hbm_is_local_to_its_initiators_and_home_to_no_cpu() {
    let mut tree = Tree::online("0-3");
    for (id, cpus, bandwidth) in [
        (0, "0-1", "100"),
        (1, "2-3", "100"),
        (2, "", "400"),
        (3, "", "400"),
    ] {
        tree = tree
            .node(id, cpus, 1, "10 10 10 10")
            .node_file(id, "access1/initiators/read_bandwidth", bandwidth)
            .link(
                &format!("{NODE}/node{id}/access1/initiators/node{}", id % 2),
                "..",
            );
    }
    let machine = tree.read();
    assert_eq!(local_cpus(&machine), "0:0-1 1:2-3 2:0-1 3:2-3");
    assert_eq!(level(&machine, Level::Numa), "0-1 2-3");
    assert_eq!(
        kinds(&machine),
        [
            MemoryKind::Dram,
            MemoryKind::Dram,
            MemoryKind::Hbm,
            MemoryKind::Hbm
        ]
        .map(Some)
    );
}

#[test]
fn other_memory_is_local_to_its_nearest_nodes_unless_all_tie() {
    let dax = |tree: Tree, name: &str, parent: &str, node| {
        tree.link(
            &format!("sys/bus/dax/devices/{name}"),
            &format!("../../../devices/{parent}/{name}"),
        )
        .file(&format!("sys/devices/{parent}/{name}/target_node"), node)
    };
    let tree = Tree::online("0-3")
        .node(0, "0-1", 1, "10 21 28 50")
        .node(1, "2-3", 1, "21 10 17 50")
        .node(2, "", 1, "28 17 10 50")
        .node(3, "", 1, "50 50 50 10");
    let tree = dax(tree, "dax0.0", "ACPI0012:00/ndbus0/region0", "2");
    let machine = dax(
        tree,
        "dax1.0",
        "platform/ACPI0017:00/root0/decoder0.0/region1/dax_region1",
        "3",
    )
    .read();
    assert_eq!(local_cpus(&machine), "0:0-1 1:2-3 2:2-3 3:");
    assert_eq!(
        kinds(&machine)[2..],
        [Some(MemoryKind::Persistent), Some(MemoryKind::Cxl)]
    );
}

#[test]
fn gpu_memory_is_local_to_its_gpu() {
    let machine = Tree::online("0-3")
        .node(0, "0-1", 1, "10 40 80")
        .node(8, "2-3", 1, "40 10 80")
        .node(255, "", 1, "80 80 10")
        .device("pci0035:00/0035:03:00.0", "030200")
        .file("sys/devices/pci0035:00/0035:03:00.0/local_cpus", "000000fc")
        .file(
            "proc/driver/nvidia/gpus/0035:03:00.0/numa_status",
            "Node:      255\nStatus:    online",
        )
        .read();
    assert_eq!(local_cpus(&machine), "0:0-1 8:2-3 255:2-3");
    assert_eq!(kinds(&machine)[2], Some(MemoryKind::Gpu));
}

#[test]
fn gpu_memory_is_found_where_the_driver_does_not_name_it() {
    let tree = Tree::online("0-3")
        .node(0, "0-1", 1, "10 40 80 80 120")
        .node(1, "2-3", 1, "40 10 120 120 80")
        .node(2, "", 1, "80 120 10 11 255")
        .node(3, "", 0, "80 120 11 10 255")
        .node(10, "", 1, "120 80 255 255 10");
    let gpu = |ids| tree.clone().device("pci0008:00/0008:01:00.0", ids);
    let under_mig = gpu("030200 10de 2941");
    let in_container = gpu("030200 10de 1db1").file(
        "proc/driver/nvidia/gpus/0008:01:00.0/numa_status",
        "Node: 2",
    );
    for tree in [under_mig, in_container] {
        let without_devices = pinfold_topo_model::Topology::from_sysfs(
            &tree.0,
            None,
            pinfold_topo_model::Devices::Skip,
        );
        for machine in [tree.read(), without_devices.unwrap()] {
            assert_eq!(kinds(&machine)[2..], [Some(MemoryKind::Gpu); 3]);
            assert_eq!(local_cpus(&machine), "0:0-1 1:2-3 2:0-1 3:0-1 10:2-3");
        }
    }

    let plain = gpu("030200 10de 2330").read();
    assert_eq!(kinds(&plain), [None; 5]);
    let stored = plain.to_json().replace("2330", "2342").parse().unwrap();
    assert_eq!(kinds(&stored)[2..], [Some(MemoryKind::Gpu); 3]);
}

#[test]
fn of_nodes_that_claim_the_same_cpus_the_first_is_their_home() {
    let machine = Tree::online("0-3")
        .node(0, "0-3", 1, "10 10")
        .node(1, "0-3", 1, "10 10")
        .read();
    assert_eq!(level(&machine, Level::Numa), "0-3");
    assert_eq!(machine.nodes().len(), 2);
    assert_eq!(machine.dropped().len(), 1);
}

#[test]
fn memory_behind_other_memory_is_local_to_the_same_cpus() {
    let machine = Tree::online("0-3")
        .node(0, "0-1", 1, "10 21 14 30")
        .node(1, "2-3", 1, "21 10 24 40")
        .node(2, "", 1, "14 24 10 20")
        .node(3, "", 1, "30 40 20 10")
        .read();
    assert_eq!(local_cpus(&machine), "0:0-1 1:2-3 2:0-1 3:0-1");
}

#[test]
fn machines_are_equal_whatever_is_free_and_differ_by_all_else() {
    let machines = Vec::from_iter(fixtures().into_iter().map(|(_, machine)| machine));
    for machine in &machines {
        let read = |free: u64, change: fn(&mut Description)| {
            let mut facts = machine.description();
            for node in &mut facts.nodes {
                (node.free_bytes, node.reclaimable_bytes) = (Some(free), Some(free));
                node.huge_pages = vec![HugePages {
                    page_bytes: 2 << 20,
                    total: 8,
                    free,
                }];
            }
            change(&mut facts);
            Topology::new(facts).unwrap()
        };
        let first = read(1, |_| ());
        assert_ne!(first.nodes(), read(2, |_| ()).nodes());
        assert!(HashSet::from([read(2, |_| ())]).contains(&first));
        assert_ne!(
            first,
            read(1, |facts| facts.nodes[0].huge_pages[0].total = 9)
        );
        assert_ne!(
            first,
            read(1, |facts| facts.nodes[0].bytes = Some(12345 << 20))
        );
        assert_ne!(first, read(1, |facts| facts.memory_limit = Some(12345)));
        for other in &machines {
            assert_eq!(
                machine == other,
                machine.description() == other.description()
            );
        }
    }
}
