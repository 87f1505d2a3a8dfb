//! PCI devices in sysfs.

use pinfold_topo_model::sysfs::Snapshot;
use pinfold_topo_model::{Device, Topology, Vendor};

use crate::support::{Tree, fixture, joined, set};

fn devices(machine: &Topology) -> &[Device] {
    machine.devices().unwrap()
}

/// The kind of each device with these ids, and a star for those that compute.
fn classify(ids: &[&str]) -> String {
    let tree = (1..).zip(ids).fold(Tree::online("0"), |tree, (slot, ids)| {
        tree.device(&format!("pci0000:00/0000:00:{slot:02x}.0"), ids)
    });
    joined(devices(&tree.read()).iter().map(|device| {
        format!(
            "{}{}",
            device.kind,
            if device.computes() { "*" } else { "" }
        )
    }))
}

#[test]
fn the_class_gives_the_kind_and_only_real_gpus_compute() {
    let (bridge, bmc, sata) = ("060400 8086 2030", "030000 1a03 2000", "010601 8086 a182");
    assert_eq!(
        classify(&[bridge, bmc, sata, "020700 15b3 101b", "010802 144d a808"]),
        "nic storage"
    );
    let (emulated, console, crypto) = ("030000 1234 1111", "030000 1002 515e", "0b4000 8086 4940");
    assert_eq!(
        classify(&[emulated, console, crypto, "120000 1da3 1020"]),
        "gpu gpu accel accel*"
    );
    assert_eq!(
        classify(&["120000 1da3 1020", "030200 10de 2330"]),
        "accel gpu*"
    );
    assert_eq!(classify(&["030200 1414 008e"; 3]), "gpu* gpu gpu");
    let (mi300a, h100, mi250x) = ("120000 1002 74a0", "030200 10de 2330", "038000 1002 7408");
    assert_eq!(classify(&[mi300a, h100, mi250x]), "accel* gpu* gpu*");
}

#[test]
fn an_integrated_gpu_computes_only_without_a_discrete_one() {
    let (radeon_780m, iris, geforce) = ("030000 1002 15bf", "030000 8086 46a6", "030000 10de 2684");
    assert_eq!(classify(&[radeon_780m]), "gpu*");
    assert_eq!(classify(&[radeon_780m, iris, geforce]), "gpu gpu gpu*");
}

#[test]
fn a_device_has_its_cpus_path_and_names() {
    let nic = "pci0000:80/0000:80:02.0/0000:81:00.0";
    let machine = Tree::online("0-3")
        .device(nic, "020700 15b3 101b")
        .file(&format!("sys/devices/{nic}/local_cpulist"), "2-5")
        .file(&format!("sys/devices/{nic}/numa_node"), "-1")
        .file(
            &format!("sys/devices/{nic}/net/ib0/address"),
            "02:00:00:00:00:01",
        )
        .file(
            &format!("sys/devices/{nic}/infiniband/mlx5_0/node_guid"),
            "1",
        )
        .device("pci10000:00/10000:00:04.0", "020000")
        .file(
            "sys/devices/pci10000:00/10000:00:04.0/virtio1/net/eth0/mtu",
            "1500",
        )
        .read();
    let [nic, virtio] = devices(&machine) else {
        panic!("two devices")
    };
    assert_eq!(
        (joined(&nic.bridges), joined(&nic.names)),
        ("0000:80:02.0".into(), "ib0 mlx5_0".into())
    );
    assert_eq!(nic.cpus, set("2-3"));
    assert_eq!(
        (virtio.pci.to_string(), joined(&virtio.names)),
        ("10000:00:04.0".into(), "eth0".into())
    );
    assert_eq!((&virtio.cpus, virtio.vendor), (machine.cpus(), None));
}

#[test]
fn drivers_give_partitions_indexes_and_uuids_but_a_capture_keeps_no_uuid() {
    let amd = |tree: Tree, node: u32, properties: &str| {
        tree.file(
            &format!("sys/devices/virtual/kfd/kfd/topology/nodes/{node}/properties"),
            properties,
        )
    };
    let tree = Tree::online("0")
        .device("pci0000:00/0000:02:00.0", "120000 1002 74a0")
        .device("pci0001:00/0001:02:00.0", "120000 1002 74a0")
        .device("pci0002:00/0002:01:00.0", "030200 10de 2330")
        .file(
            "proc/driver/nvidia/gpus/0002:01:00.0/information",
            "Model: \t H100\nGPU UUID: \t GPU-c0ffee",
        );
    let tree = amd(tree, 0, "simd_count 0\nlocation_id 0\ndomain 0");
    let tree = amd(
        tree,
        2,
        "simd_count 152\nlocation_id 512\ndomain 1\nunique_id 3735928559",
    );
    let tree = amd(tree, 9, "simd_count 152\nlocation_id 512\ndomain 0");
    let tree = amd(tree, 10, "simd_count 152\nlocation_id 513\ndomain 0");
    let gpus = |tree: &Tree| {
        let machine = tree.try_read().unwrap();
        let gpus = devices(&machine)
            .iter()
            .flat_map(|device| &device.partitions);
        joined(gpus.map(|gpu| format!("{:?}={}", gpu.index, gpu.uuid.as_deref().unwrap_or("?"))))
    };
    assert_eq!(
        gpus(&tree),
        "Some(1)=? Some(2)=? Some(0)=GPU-00000000deadbeef None=GPU-c0ffee"
    );
    assert_eq!(
        gpus(&Tree(Snapshot::capture(&tree.0, None).unwrap())),
        "Some(1)=? Some(2)=? Some(0)=? None=?"
    );
}

#[test]
fn distance_counts_bridges_below_one_root_complex() {
    let machine = fixture("gpu4-switched.json");
    let [_, gpu, own_nic, _, far_nic, ..] = devices(&machine) else {
        panic!("ten devices")
    };
    assert_eq!(gpu.vendor, Some(Vendor::NVIDIA));
    assert_eq!(
        [gpu, own_nic, far_nic].map(|other| gpu.bridges_to(other)),
        [Some(0), Some(2), None]
    );
}

/// Each device's runtime indexes (9 for a GPU without one), or `hidden`. XML must give the same.
fn offered(tree: &Tree) -> String {
    let show = |machine: &Topology| {
        joined(devices(machine).iter().map(|device| {
            let indexes = device.partitions.iter().map(|gpu| gpu.index.unwrap_or(9));
            match indexes.collect::<Vec<_>>() {
                none if device.hidden && none.is_empty() => "hidden".to_owned(),
                indexes => format!("{indexes:?}"),
            }
        }))
    };
    let machine = tree.read();
    assert_eq!(show(&machine.to_xml().parse().unwrap()), show(&machine));
    show(&machine)
}

fn with_device_files(tree: &Tree, names: &[&str]) -> Tree {
    names.iter().fold(tree.clone(), |tree, name| {
        tree.file(&format!("dev/{name}"), "")
    })
}

#[test]
fn an_nvidia_gpu_is_hidden_without_its_device_file_or_its_drivers_entry() {
    let mut tree = Tree::online("0");
    for bus in 1..=3 {
        let path = format!("pci0000:00/0000:0{bus}:00.0");
        tree = tree
            .device(&path, "030200 10de 2330")
            .file(&format!("sys/devices/{path}/drm/renderD13{bus}/dev"), "");
    }
    assert_eq!(offered(&with_device_files(&tree, &["null"])), "[9] [9] [9]");
    for (bus, minor) in [(1, 1), (2, 0)] {
        tree = tree.file(
            &format!("proc/driver/nvidia/gpus/0000:0{bus}:00.0/information"),
            &format!("Device Minor: \t {minor}"),
        );
    }
    assert_eq!(offered(&tree), "[9] [9] hidden");
    assert_eq!(
        offered(&with_device_files(&tree, &["null", "nvidia0"])),
        "hidden [9] hidden"
    );
}

#[test]
fn amd_partitions_count_only_where_their_render_node_opens() {
    let mut tree = Tree::online("0");
    for (bus, first) in [(1, 128), (2, 130)] {
        let path = format!("pci0000:00/0000:0{bus}:00.0");
        tree = tree
            .device(&path, "120000 1002 74a0")
            .file(&format!("sys/devices/{path}/drm/renderD{first}/dev"), "");
        for part in 0..2 {
            let (minor, place) = (first + part, bus * 256 + part);
            tree = tree.file(
                &format!("sys/devices/virtual/kfd/kfd/topology/nodes/{minor}/properties"),
                &format!("simd_count 152\nlocation_id {place}\ndrm_render_minor {minor}"),
            );
        }
    }
    assert_eq!(offered(&tree), "[0, 1] [2, 3]");
    assert_eq!(
        offered(&with_device_files(&tree, &["null", "dri/renderD131"])),
        "hidden [0]"
    );
}

#[test]
fn an_integrated_gpu_computes_where_the_discrete_one_is_hidden() {
    let (integrated, discrete) = ("pci0000:00/0000:00:02.0", "pci0000:00/0000:03:00.0");
    let tree = Tree::online("0")
        .device(integrated, "030000 8086 46a6")
        .file(&format!("sys/devices/{integrated}/drm/renderD128/dev"), "")
        .device(discrete, "030000 8086 56a0")
        .file(&format!("sys/devices/{discrete}/drm/renderD129/dev"), "");
    assert_eq!(offered(&tree), "[] [9]");
    assert_eq!(
        offered(&with_device_files(&tree, &["null", "dri/renderD128"])),
        "[9] hidden"
    );
}

/// Two devices with these ids, on buses 1 and 2. `more` adds files, given a device's bus and path.
fn pair(ids: &str, more: impl Fn(Tree, u32, &str) -> Tree) -> Tree {
    (1..=2).fold(Tree::online("0"), |tree, bus| {
        let path = format!("pci0000:00/0000:0{bus}:00.0");
        more(tree.device(&path, ids), bus, &format!("sys/devices/{path}"))
    })
}

#[test]
fn a_gpu_that_is_passed_through_or_has_no_driver_is_hidden() {
    let bound = |tree: Tree, path: &str, driver: &str| {
        tree.file(&format!("sys/bus/pci/drivers/{driver}/bind"), "")
            .link(
                &format!("{path}/driver"),
                &format!("../../../bus/pci/drivers/{driver}"),
            )
    };
    for ids in [
        "030200 10de 2330",
        "038000 1002 740f",
        "038000 8086 0bda",
        "120000 1da3 1020",
    ] {
        let tree = pair(ids, |tree, bus, path| {
            bound(tree, path, if bus == 1 { "vfio-pci" } else { "its_own" })
        });
        assert_eq!(offered(&tree), "hidden [9]", "{ids}");
    }
    let second_bound = |tree, bus, path: &str| {
        if bus == 2 {
            bound(tree, path, "its_own")
        } else {
            tree
        }
    };
    assert_eq!(
        offered(&pair("038000 8086 0bda", second_bound)),
        "hidden [9]"
    );
}

#[test]
fn a_gpu_that_its_driver_leaves_out_is_hidden_and_shifts_no_index() {
    let nvidia = pair("030200 10de 2330", |tree, bus, _| {
        let path = format!("proc/driver/nvidia/gpus/0000:0{bus}:00.0/information");
        tree.file(
            &path,
            if bus == 1 {
                "GPU Excluded:\t Yes"
            } else {
                "GPU Excluded:\t No"
            },
        )
    });
    assert_eq!(offered(&nvidia), "hidden [9]");
    let amd = pair("038000 1002 740f", |tree, _, _| tree).file(
        "sys/devices/virtual/kfd/kfd/topology/nodes/1/properties",
        "simd_count 104\nlocation_id 512",
    );
    assert_eq!(offered(&amd), "hidden [0]");

    let hwlocs = amd.read().to_xml().replace("PinfoldHidden", "Other");
    assert!(devices(&hwlocs.parse().unwrap())[0].hidden);
}

#[test]
fn intel_tiles_are_partitions_but_a_media_engine_is_none() {
    let with = |ids, folder: &'static str| {
        offered(&pair(ids, |tree, bus, path| {
            let folder = folder.replace('#', &bus.to_string());
            tree.file(&format!("{path}/{folder}0/id"), "0")
                .file(&format!("{path}/{folder}1/id"), "1")
        }))
    };
    assert_eq!(with("038000 8086 0bd5", "drm/card#/gt/gt"), "[0, 1] [2, 3]");
    assert_eq!(with("038000 8086 0bd5", "tile"), "[0, 1] [2, 3]");
    assert_eq!(with("030000 8086 7d55", "drm/card#/gt/gt"), "[9] [9]");
}
