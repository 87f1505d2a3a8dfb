//! Location expressions.

use pinfold_topo_model::{Devices, Location, Topology};

use crate::support::{fixture, set};

#[track_caller]
fn check(machine: &Topology, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let found = text.parse().and_then(|location: Location| {
            assert_eq!(location.to_string().parse().as_ref(), Ok(&location));
            location.resolve(machine)
        });
        assert_eq!(
            found.map_or_else(|error| error.to_string(), |cpus| cpus.to_string()),
            *expected,
            "{text}"
        );
    }
}

fn two_sockets() -> Topology {
    "pack:2 [numa] l3:2 core:2 pu:2(indexes=core:pack)"
        .parse()
        .unwrap()
}

#[test]
fn steps_count_inside_each_parent() {
    check(
        &two_sockets(),
        &[
            ("core:1", "1,9"),
            ("Socket:1.Core:0-1.PU:0", "4-5"),
            ("l3:odd.core:1-", "3,7,11,15"),
            ("numa:all.pu:even", "0-7"),
            ("pack:0.core:3:2.pu:0", "0,3"),
            ("l3:1.pack:0", "2-3,10-11"),
        ],
    );
}

#[test]
fn terms_combine_from_left_to_right() {
    check(
        &two_sockets(),
        &[
            ("all ~pack:1 x0x00ff ^core:0", "1-3,8"),
            ("0-3, 8", "0-3,8"),
            ("0 - 3 , 8 ~ 1", "0,2-3,8"),
            ("core:6- 0", "0,6-7,14-15"),
            ("0-15:1/8 0xf...f,0x0", "0,8"),
            ("", ""),
        ],
    );
    assert_eq!(Location::from(set("0-3,8")), "0-3, 8".parse().unwrap());
}

#[test]
fn what_does_not_exist_is_an_error() {
    check(
        &two_sockets(),
        &[
            ("core:8", "core:8 does not exist: the last one is core:7"),
            (
                "pack:0.core:4-5",
                "pack:0.core:4-5 does not exist: the last one is core:3",
            ),
            ("all ~die:0", "~die:0 does not exist: there is no die there"),
            (
                "pack:1-2",
                "pack:1-2 does not exist: the last one is package:1",
            ),
            ("numa:2", "numa:2 does not exist: the NUMA nodes are 0-1"),
            (
                "kind:efficiency",
                "kind:efficiency does not exist: all cores are of one kind",
            ),
            (
                "os=eth0",
                "os=eth0 does not exist: no device of this machine is known",
            ),
            (
                "0-4000000000",
                "CPU 4000000000 is past the limit: ids must be below 65536",
            ),
        ],
    );
    for text in [
        "core", "core:", "core:3-1", "core:1:0", "kore:1", "core:0.", "~", "pci=1", "-1",
    ] {
        assert!(text.parse::<Location>().is_err(), "{text}");
    }
}

#[test]
fn kinds_sets_and_devices_have_names() {
    check(
        &fixture("laptop-hybrid.json"),
        &[
            ("kind:performance.core:all.pu:0", "0,2,4,6"),
            ("kind:efficiency", "8-15"),
            ("kind:0.l2:1", "12-15"),
        ],
    );
    check(
        &fixture("isolated.json"),
        &[("isolated", "2-3,10-11"), ("inherited.core:2", "4,12")],
    );
    check(
        &fixture("container.json"),
        &[("core:0", "0,16"), ("allowed.core:0", "4,20")],
    );
    check(
        &fixture("gpu8-crossed.json"),
        &[
            ("gpu:0.core:0", "24,56"),
            ("nic:2", "0-7,32-39"),
            ("os=hsn1.pu:0", "8"),
            ("pci=0000:51:00.0.core:1", "9,41"),
            (
                "os=eth9",
                "os=eth9 does not exist: the machine has no such device",
            ),
        ],
    );
    let needs_devices = |text: &str| text.parse::<Location>().unwrap().devices() != Devices::Skip;
    assert_eq!(
        ["0-3 core:1", "all ~gpu:0"].map(needs_devices),
        [false, true]
    );
}

#[test]
fn physical_indexes_are_os_ids() {
    let machine: Topology =
        "pack:2 [numa(indexes=8,0)] core:2(indexes=0,4,0,4) pu:2(indexes=core:pack)"
            .parse()
            .unwrap();
    let resolve = |text: &str| {
        text.parse::<Location>()
            .unwrap()
            .resolve_physical(&machine)
            .ok()
    };
    assert_eq!(resolve("numa:0"), Some(set("2-3,6-7")));
    assert_eq!(resolve("pack:1.core:4 pu:4"), Some(set("3-4,7")));
    assert_eq!(resolve("core:all"), Some(set("0-7")));
    assert_eq!([resolve("core:1"), resolve("numa:1")], [None, None]);
}

#[test]
fn a_node_goes_by_its_id_unless_logical_indexes_are_asked_for() {
    let hbm = fixture("xeon-hbm.json");
    for node in hbm.nodes() {
        check(
            &hbm,
            &[(&format!("numa:{}", node.id), &node.cpus.to_string())],
        );
    }
    let logical = |text: &str| text.parse::<Location>().unwrap().resolve_logical(&hbm);
    assert_eq!(logical("numa:1"), Ok(set("0-7,16-23")));
    assert_eq!(logical("pack:1.numa:0"), Ok(set("8-15,24-31")));
    check(
        &"pack:2 [numa(indexes=8,0)] core:2 pu:1".parse().unwrap(),
        &[
            ("numa:8.core:1", "1"),
            ("numa:0-8", "0-3"),
            ("numa:1", "numa:1 does not exist: the NUMA nodes are 0,8"),
            (
                "pack:0.numa:0",
                "pack:0.numa:0 does not exist: the only one is numa:8",
            ),
        ],
    );
}

#[test]
fn lists_and_ranges_mean_their_online_cpus() {
    let mut facts = Topology::from_synthetic("core:8 pu:1")
        .unwrap()
        .description();
    (facts.cpus, facts.order) = (set("0,2-6"), None);
    let machine = Topology::new(facts).unwrap();
    check(
        &machine,
        &[
            ("0-3", "0,2-3"),
            ("0xc3", "0,6"),
            ("all ~7", "0,2-6"),
            ("1", ""),
            ("core:0-7", "0,2-6"),
        ],
    );
    let location: Location = "0-3 ~7 core:1".parse().unwrap();
    assert_eq!(location.offline_cpus(&machine), set("1,7"));
}

#[test]
fn cpus_are_named_by_number_or_as_isolated() {
    let machine = fixture("isolated.json");
    for (text, named) in [
        ("all", ""),
        ("numa:0 pack:0 0xf...f", ""),
        ("core:all.pu:0", ""),
        ("all ~0-1", ""),
        ("all 2", "2"),
        ("0x6", "1-2"),
        ("numa:0.core:2.pu:all", "2,10"),
        ("pu:4", "2"),
        ("all x1-2", "1-2"),
        ("0-3 ~2 all", "0-1,3"),
        ("0-1 ^1-2", "0,2"),
        ("isolated.core:all.pu:0", "2-3"),
    ] {
        let location: Location = text.parse().unwrap();
        assert_eq!(location.named_cpus(&machine), Ok(set(named)), "{text}");
    }
}

#[test]
fn gpus_count_in_the_order_of_their_indexes() {
    let machine = |vendor: &str, first: &str| {
        let json = format!(
            r#"{{"version": 1, "cpus": "0-1", "devices": [
            {{"pci": "0000:01:00.0", "kind": "gpu", "cpus": "0", "vendor": "{vendor}", "partitions": [{first}]}},
            {{"pci": "0000:02:00.0", "kind": "gpu", "cpus": "1", "vendor": "{vendor}", "partitions": [{{"index": 0}}]}}]}}"#
        );
        Topology::from_json(&json).unwrap()
    };
    let (second, instances) = (r#"{"index": 1}"#, r#"{"uuid": "MIG-a"}, {"uuid": "MIG-b"}"#);
    check(&machine("1002", second), &[("gpu:0", "1"), ("gpu:1", "0")]);
    check(&machine("10de", second), &[("gpu:0", "0"), ("gpu:1", "1")]);
    check(
        &machine("10de", instances),
        &[("gpu:0", "0"), ("gpu:1", "1")],
    );
}
