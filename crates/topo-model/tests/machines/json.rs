//! Our own JSON.

use pinfold_topo_model::{Level, Topology};

use crate::support::{fixtures, joined, level};

const BY_HAND: &str = r#"{"version": 1, "cpus": "0-3", "allowed_cpus": "0-2", "allowed_nodes": "0-1",
 "packages": [{"id": 0, "cpus": "0,2"}, {"id": 1, "cpus": "1,3"}], "l3": [], "l2": [], "cores": [],
 "numa": [{"id": 0, "cpus": "0,2", "bytes": 4096}, {"id": 1, "cpus": "1,3", "bytes": null}],
 "distances": [[10, 21], [21, 10]], "cpu_kinds": [{"cpus": "0-3"}],
 "devices": [{"pci": "0000:3b:00.0", "kind": "gpu", "cpus": "1,3"}]}"#;

#[test]
fn every_fixture_reads_back_exactly() {
    for (name, machine) in fixtures() {
        assert_eq!(
            Topology::from_json(&machine.to_json())
                .unwrap()
                .description(),
            machine.description(),
            "{name}"
        );
        assert_eq!(
            Topology::new(machine.description()).unwrap().description(),
            machine.description(),
            "{name}"
        );
    }
}

#[test]
fn the_fixed_keys_are_enough() {
    let machine: Topology = format!("\u{feff}\r\n{BY_HAND}\r\n").parse().unwrap();
    assert_eq!(joined(machine.order()), "0 2 1 3");
    assert_eq!(level(&machine, Level::Numa), "0,2 1,3");
    assert!(machine.nodes()[1].has_memory());
    assert!(machine.devices().unwrap()[0].computes());
}

#[test]
fn an_error_names_its_line_or_key() {
    let error = |from, to: &str| {
        Topology::from_json(&BY_HAND.replacen(from, to, 1))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error(r#""version": 1"#, r#""version": 2"#),
        "line 1 column 13: this is version 2, and only version 1 is known"
    );
    assert_eq!(
        error("1,3", "1-3"),
        "packages[1]: CPU 2 is in an earlier entry too"
    );
    assert_eq!(
        error("1,3", "1,9"),
        r#"packages[1]: CPU 9 is not among the machine's "cpus""#
    );
    assert_eq!(
        error("0-2", "0-9"),
        r#"allowed_cpus: CPU 4 is not among the machine's "cpus""#
    );
    assert_eq!(
        error(r#"1, "cpus": "1,3", "b"#, r#"0, "cpus": "1,3", "b"#),
        "node 0 is described twice"
    );
    assert!(error(r#""l3": []"#, r#""l3": [{"cpus": "0-1"}]"#).contains("l3 with CPUs 0-1"));
    assert!(error("[21, 10]", "[21]").contains("the distances, which are not 2 by 2"));
    assert!(error("0-3", "0-4000000000").contains("past the limit"));
    assert!(
        error("[10,", &format!("[{}", "10,".repeat(2000)))
            .contains("past the limit of 1024 entries")
    );
}

#[test]
fn a_comment_or_fence_above_the_json_is_reported() {
    for above in ["// node7", "```json"] {
        let text = format!("{above}\n{{\"version\": 1, \"cpus\": \"0\"}}");
        assert_eq!(
            text.parse::<Topology>().unwrap_err().to_string(),
            "line 2: JSON or XML starts here, so remove the lines above"
        );
    }
}

#[test]
fn a_machine_whose_every_node_splits_a_core_reads_back() {
    let mut facts = Topology::from_synthetic("numa:2 core:1 pu:2")
        .unwrap()
        .description();
    for (node, cpus) in facts.nodes.iter_mut().zip(["0,2", "1,3"]) {
        node.cpus = cpus.parse().unwrap();
        node.home_cpus = node.cpus.clone();
    }
    let machine = Topology::new(facts).unwrap();
    assert_eq!(machine.dropped().len(), 2);
    assert_eq!(
        Topology::from_json(&machine.to_json())
            .unwrap()
            .description(),
        machine.description()
    );
}

#[test]
fn a_new_key_is_ignored_and_a_typo_is_reported() {
    let with = |key: &str| {
        Topology::from_json(&format!(r#"{{"version": 1, "cpus": "0-3", "{key}": []}}"#))
    };
    assert!(with("comment").is_ok() && with("l4").is_ok());
    for (key, meant) in [
        ("alowed_cpus", "allowed_cpus"),
        ("Cores", "cores"),
        ("nodes", "numa"),
    ] {
        let message = with(key).unwrap_err().to_string();
        assert!(
            message.contains(key) && message.contains(meant),
            "{message}"
        );
    }
}

#[test]
fn a_nic_is_no_gpu_whatever_the_file_says() {
    let nic = BY_HAND.replace(
        r#""kind": "gpu""#,
        r#""kind": "nic", "partitions": [{"index": 0}]"#,
    );
    assert!(!Topology::from_json(&nic).unwrap().devices().unwrap()[0].computes());
}

#[test]
fn a_near_miss_of_a_known_key_is_an_error() {
    for (key, meant) in [
        ("NUMA", "numa"),
        ("L3", "l3"),
        ("die", "dies"),
        ("gpus", "devices"),
    ] {
        let text = format!(r#"{{"version": 1, "cpus": "0", "{key}": []}}"#);
        let error = Topology::from_json(&text).unwrap_err().to_string();
        assert!(
            error.ends_with(&format!("the nearest is {meant:?}")),
            "{error}"
        );
    }
}
