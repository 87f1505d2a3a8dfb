//! Links between GPUs, from each source.

use pinfold_topo_model::{Devices, Link, Topology};
use proptest::prelude::*;

use crate::support::{Tree, joined};

const KFD: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";

/// Such as `01+02/1=50`, by bus and in GB/s.
fn links(topology: &Topology) -> String {
    joined(topology.links().iter().map(|link| {
        let ends = link
            .between
            .map(|id| id.to_string()[5..].replace(":00.0", ""));
        format!("{}={}", ends.join("+"), link.mb_per_s / 1000)
    }))
}

/// KFD node N is a GPU on `buses[N - 1]`. A link is its two nodes, type, weight and bandwidth.
fn amd(buses: &[u32], links: &[[u32; 5]]) -> Tree {
    let mut tree = Tree::online("0-3").file(&format!("{KFD}/0/properties"), "simd_count 0");
    for (node, bus) in (1..).zip(buses) {
        let path = format!("pci0000:00/0000:{bus:02x}:00.0");
        let properties = format!("simd_count 4\nlocation_id {}", bus << 8);
        tree = tree
            .device(&path, "038000 1002 740c")
            .file(&format!("sys/devices/{path}/product_name"), "Instinct ")
            .file(&format!("{KFD}/{node}/properties"), &properties);
    }
    for (number, [a, b, kind, weight, bandwidth]) in links.iter().enumerate() {
        for (from, to) in [(a, b), (b, a)] {
            tree = tree.file(
                &format!("{KFD}/{from}/io_links/{number}/properties"),
                &format!(
                    "type {kind}\nnode_from {from}\nnode_to {to}\nweight {weight}\n\
                     min_bandwidth 1\nmax_bandwidth {bandwidth}"
                ),
            );
        }
    }
    tree
}

#[test]
fn only_xgmi_of_one_hop_between_gpus_is_a_link() {
    let tree = amd(
        &[4, 3, 2, 1],
        &[
            [1, 0, 11, 15, 36_000],
            [1, 2, 11, 15, 200_000],
            [1, 3, 11, 30, 0],
            [1, 4, 2, 15, 32_000],
            [2, 3, 11, 15, 0],
            [2, 4, 11, 45, 0],
        ],
    );
    let machine = tree.read();
    assert_eq!(links(&machine), "02+03=50 03+04=200");
    assert_eq!(
        machine.devices().unwrap()[0].model.as_deref(),
        Some("Instinct")
    );
    let without = Topology::from_sysfs(&tree.0, None, Devices::WithoutLinks).unwrap();
    assert_eq!(
        (without.devices(), without.links()),
        (machine.devices(), &[][..])
    );
}

#[test]
fn partitions_are_linked_inside_a_gpu_and_across() {
    let machine = amd(&[1, 1, 2], &[[1, 2, 11, 13, 819_200], [2, 3, 11, 41, 0]]).read();
    assert_eq!(links(&machine), "01/0+01/1=819 01/1+02=50");
    assert_eq!(
        Topology::from_xml(&machine.to_xml()).unwrap().links(),
        machine.links()
    );
}

/// Objects 1 to 3 are GPUs' OS devices, 4 and 5 switches, and 6 the package.
fn hwloc(matrices: &[(&str, &str, &str)]) -> Result<Topology, String> {
    let gpu = |n| {
        format!(
            r#"<object type="PCIDev" gp_index="1{n}" pci_busid="0000:0{n}:00.0" pci_type="0302 [10de:20b0]">
            <info name="PCIDevice" value="GA100"/><object type="OSDev" gp_index="{n}" name="nvml{n}">
            <info name="GPUModel" value="{}"/></object></object>"#,
            ["", "A100 &amp; co", "", "A100"][n]
        )
    };
    let switch = |n| {
        format!(
            r#"<object type="PCIDev" gp_index="{n}" pci_busid="0000:0{n}:00.0" subtype="NVSwitch" pci_type="0000 [0000:0000]"/>"#
        )
    };
    let matrix = |&(name, objects, values): &(&str, &str, &str)| {
        let count = objects.split(' ').count();
        let element = if objects.contains(':') {
            "distances2hetero"
        } else {
            "distances2"
        };
        format!(
            r#"<{element} nbobjs="{count}" kind="9" name="{name}" indexing="gp">
            <indexes>{objects}</indexes><u64values>{values}</u64values></{element}>"#
        )
    };
    let xml = format!(
        r#"<topology version="2.0"><object type="Machine" cpuset="0x1">
        <object type="Package" gp_index="6" cpuset="0x1"><object type="PU" os_index="0" cpuset="0x1"/></object>
        {}{}</object>{}</topology>"#,
        joined((1..=3).map(gpu)),
        joined((4..=5).map(switch)),
        joined(matrices.iter().map(matrix))
    );
    Topology::from_xml(&xml).map_err(|error| error.to_string())
}

#[test]
fn hwlocs_matrices_are_read_through_switches_and_not_through_processors() {
    let direct = "1000000 50000 0  50000 1000000 25000  0 25000 1000000";
    let machine = hwloc(&[("NVLinkBandwidth", "3 1 2", direct)]).unwrap();
    assert_eq!(links(&machine), "01+02=25 01+03=50");
    let models = machine.devices().unwrap().iter().flat_map(|gpu| &gpu.model);
    assert_eq!(Vec::from_iter(models), ["A100 & co", "GA100", "A100"]);

    let objects = "OSDev:1 OSDev:2 OSDev:3 PCIDev:4 PCIDev:5 Package:6";
    let rows =
        "0 0 0 75000 75000 9000  0 0 0 0 100000 9000  0 0 0 0 0 9000".to_owned() + &" 1".repeat(18);
    assert_eq!(
        links(&hwloc(&[("NVLinkBandwidth", objects, &rows)]).unwrap()),
        "01+02=100"
    );

    let hops = ("XGMIHops", "1 2 3", "0 1 2  1 0 1  2 1 0");
    let machine = hwloc(&[hops, ("XGMIBandwidth", "3 1 2", direct)]).unwrap();
    assert_eq!(links(&machine), "01+02=25");
}

#[test]
fn a_damaged_matrix_is_refused() {
    let many = joined(0..513);
    for (objects, values, expected) in [
        ("1 2", "0 1 1", "not 2 by 2"),
        ("1 2", "0 1 1 0 0", "more entries"),
        ("1 2", "0 x 1 0", "no number"),
        (&many, "", "limit of 512"),
    ] {
        let error = hwloc(&[("XGMIBandwidth", objects, values)]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

/// GPUs on buses 1 and 2, and one of two partitions on bus 3.
fn json(vendor: &str, partitions: &str, links: &str) -> Result<Topology, String> {
    let gpu = |bus, partitions| {
        format!(
            r#"{{"pci": "0{bus}:00.0", "kind": "gpu", "cpus": "0", "vendor": "{vendor}", "partitions": [{partitions}]}}"#
        )
    };
    let devices = [gpu(1, ""), gpu(2, ""), gpu(3, partitions)].join(",");
    let json =
        format!(r#"{{"version": 1, "cpus": "0", "devices": [{devices}], "links": [{links}]}}"#);
    Topology::from_json(&json).map_err(|error| error.to_string())
}

#[test]
fn an_invalid_link_in_json_is_refused() {
    let first = r#"{"between": ["02:00.0", "01:00.0"], "mb_per_s": 25000}"#;
    let with = |other: &str, speed: u32| {
        let second = format!(r#"{{"between": ["01:00.0", "{other}"], "mb_per_s": {speed}}}"#);
        json("10de", "{}, {}", &[first, &second].join(","))
    };
    assert_eq!(links(&with("02:00.0", 25_000).unwrap()), "01+02=25");
    for (other, speed, expected) in [
        ("02:00.0", 1, "an earlier entry gives this pair 25000"),
        ("01:00.0", 1, "both ends"),
        ("09:00.0", 1, "not among"),
        ("02:00.0/0", 1, "has no partitions"),
        ("03:00.0", 1, "0000:03:00.0/0 to 0000:03:00.0/1"),
        ("03:00.0/1", 0, "is 0"),
    ] {
        let error = with(other, speed).unwrap_err();
        assert!(
            error.contains("links[1]") && error.contains(expected),
            "{error}"
        );
    }
}

proptest! {
    #[test]
    fn any_links_are_normalized_and_survive_json_and_xml(
        vendor in prop::sample::select(&["10de", "1002", "8086"][..]),
        partitions in prop::sample::select(&[
            "{}, {}",
            r#"{"index": 2}, {"index": 3}"#,
            r#"{"uuid": "MIG-<1>"}, {"mig_profile": "1g.5gb"}"#,
        ][..]),
        given in prop::collection::vec((0..5_usize, 0..5_usize, 0..4_u64), 0..12),
    ) {
        let ids = ["01:00.0", "02:00.0", "03:00.0/0", "03:00.0/1", "09:00.0"].map(|id| id.parse().unwrap());
        let mut facts = json(vendor, partitions, "").unwrap().description();
        facts.links.extend(given.iter().map(|&(a, b, mb_per_s)| Link { between: [ids[a], ids[b]], mb_per_s }));
        let machine = Topology::new(facts).unwrap();

        let expected = (0..4).flat_map(|a| (a + 1..4).map(move |b| (a, b))).filter_map(|(a, b)| {
            let own = given.iter().filter(|&&(x, y, speed)| (x.min(y), x.max(y)) == (a, b) && speed > 0);
            Some(Link { between: [ids[a], ids[b]], mb_per_s: own.map(|link| link.2).min()? })
        });
        prop_assert_eq!(machine.links(), Vec::from_iter(expected));
        prop_assert_eq!(&Topology::from_json(&machine.to_json()).unwrap(), &machine);
        let exported = Topology::from_xml(&machine.to_xml()).unwrap();
        prop_assert_eq!(exported.links(), machine.links());
    }
}
