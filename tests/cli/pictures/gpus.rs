//! GPUs by index and model, and their links.

use pinfold::Topology;
use pinfold::machine::{Description, Device, DeviceId, DeviceKind, Link, Vendor};
use pinfold::picture::{machine_svg, machine_text};

use crate::support::{Finish, pinfold};

const LINKED: &str = "fixtures/machines/gpu8-linked.json";

/// `count` GPUs, each pair linked at `gb_per_s` of their indexes.
fn machine(count: u8, gb_per_s: impl Fn(u8, u8) -> u64) -> Topology {
    let id = |gpu: u8| format!("{gpu:02x}:00.0").parse::<DeviceId>().unwrap();
    let mut facts = Description::new("0-3".parse().unwrap());
    let gpu = |gpu| Device::new(id(gpu).pci, DeviceKind::Gpu, facts.cpus.clone());
    facts.devices = Some((0..count).map(gpu).collect());
    for (one, other) in (0..count).flat_map(|one| (one + 1..count).map(move |other| (one, other))) {
        facts.links.push(Link {
            between: [id(one), id(other)],
            mb_per_s: 1000 * gb_per_s(one, other),
        });
    }
    Topology::new(facts).unwrap()
}

fn links(machine: &Topology) -> Vec<String> {
    let text = machine_text(machine);
    let lines = text.split_once("Links").unwrap().1.lines();
    lines.map(|line| line.trim().to_owned()).collect()
}

#[test]
fn links_fold_into_groups() {
    assert_eq!(
        links(&machine(72, |_, _| 900)),
        ["900 GB/s among GPUs 0-71"]
    );
    assert_eq!(
        links(&machine(8, |a, b| if a / 4 == b / 4 { 819 } else { 50 })),
        [
            "819 GB/s among GPUs 0-3 and among 4-7",
            "50 GB/s between all other pairs of GPUs 0-7"
        ]
    );
    assert_eq!(
        links(&machine(4, |a, b| u64::from(b == a + 1))),
        ["1 GB/s between GPUs 0+1 1+2 2+3"]
    );
    let uneven = machine(72, |a, b| u64::from(a ^ b));
    assert_eq!(links(&uneven).len(), 6);
    assert!(machine_svg(&uneven).contains("and more"));
}

#[test]
fn gpus_of_two_makers_go_by_address_where_an_index_would_not_tell() {
    let mut facts = machine(3, |a, _| u64::from(a == 1)).description();
    let first = &mut facts.devices.as_mut().unwrap()[0];
    (first.vendor, first.product) = (Some(Vendor::AMD), Some(0x740f));
    let machine = Topology::new(facts).unwrap();
    assert_eq!(links(&machine), ["1 GB/s between GPUs 01:00.0+02:00.0"]);
    assert!(machine_text(&machine).contains("1 x GPU (AMD 740f): 0=00:00.0"));
}

#[test]
fn pictures_have_the_models_and_the_links() {
    for command in [&["topo"][..], &["plan", "--gpus", "2"]] {
        let svg = pinfold(command)
            .args(["-t", LINKED, "--format", "svg"])
            .succeeds();
        assert!(svg.contains("GPU 7") && svg.contains("NVIDIA Example 80GB"));
        assert_eq!(svg.matches(">100</text>").count(), 8);
    }
}

#[test]
fn a_plan_and_the_ledger_name_the_index_that_the_task_gets() {
    let directory = tempfile::tempdir().unwrap();
    let run = |command: &str| {
        let mut command = pinfold(command.split(' '));
        command
            .args(["-t", LINKED])
            .env("CUDA_VISIBLE_DEVICES", "5");
        command.env("PINFOLD_LEDGER", directory.path().join("ledger.json"));
        command.succeeds()
    };
    let plan = run("plan --gpus 1");
    assert!(
        plan.contains(" 5=86:00.0\n\nGPU 5: NVIDIA Example 80GB\n"),
        "{plan}"
    );
    assert!(run("ledger admit --gpus 1").contains(r#""CUDA_VISIBLE_DEVICES": "5""#));
    assert!(run("ledger show").contains(", GPU 5 (NVIDIA Example 80GB, 0000:86:00.0)"));
}

#[test]
fn run_says_how_many_tasks_the_gpus_make() {
    let said = |flags: &str| {
        let mut run = pinfold(["run", "--backend", "sim", "-t", LINKED]);
        run.args(flags.split(' '))
            .args(["--", "true"])
            .outcome()
            .stderr
    };
    assert_eq!(
        said("--gpus 2"),
        "pinfold: starting 4 tasks with 2 GPUs each; -n sets the number of tasks\n"
    );
    for quiet in [
        "--gpus 2 -n 4",
        "--gpus 2 --tasks-per-host 2",
        "--gpus 2 --quiet",
        "-c 1",
    ] {
        assert_eq!(said(quiet), "", "{quiet}");
    }
}

#[test]
fn a_list_in_place_of_a_count_points_to_what_was_meant() {
    for (flag, value, meant) in [
        ("--gpus", "0,1", "CUDA_VISIBLE_DEVICES=0,1 "),
        ("--gpus", "0-2", "CUDA_VISIBLE_DEVICES=0,1,2 "),
        ("--gpus", "device=3", "CUDA_VISIBLE_DEVICES=3 "),
        ("--gpus", "all", "--gpus 1 without -n"),
        ("--cpus", "0-3", "--within 0-3"),
        ("--cores", "0,2", "--within 0,2"),
        ("--cpus", "four", "invalid digit"),
        ("--cpus", "99999999999", "too large"),
    ] {
        let error = pinfold(["plan", flag, value]).fails(2);
        assert!(error.contains(meant), "{error}");
    }
}

#[test]
fn nics_that_are_down_are_listed_apart() {
    let json = r#"{"version": 1, "cpus": "0", "devices": [
        {"pci": "0000:01:00.0", "kind": "nic", "cpus": "0", "names": ["ib0"], "down": true},
        {"pci": "0000:02:00.0", "kind": "nic", "cpus": "0", "names": ["ib1"]}]}"#;
    let text = machine_text(&Topology::from_json(json).unwrap());
    assert!(text.contains("1 x NIC: ib1\n"), "{text}");
    assert!(text.contains("1 x NIC, down: ib0\n"), "{text}");
}
