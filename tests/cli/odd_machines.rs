//! Jobs on machines whose ids are sparse, whose nodes are odd, or of which little is allowed.

use pinfold::{CpuSet, Devices, Place, Placement, Plan};

use crate::support::{Finish, pinfold};

fn source(machine: &str) -> String {
    format!("fixtures/machines/{machine}")
}

fn plan(source: &str, flags: &str) -> Plan {
    let json = pinfold(["plan", "--format=json", "-t", source])
        .args(flags.split(' '))
        .succeeds();
    serde_json::from_str(&json).unwrap()
}

fn sets(source: &str, flags: &str) -> Vec<CpuSet> {
    plan(source, flags)
        .tasks
        .iter()
        .map(|task| task.cpus.clone().unwrap())
        .collect()
}

fn lists(source: &str, flags: &str) -> String {
    sets(source, flags)
        .iter()
        .map(CpuSet::to_string)
        .collect::<Vec<_>>()
        .join(" ")
}

fn nodes(source: &str, flags: &str) -> Vec<String> {
    plan(source, flags)
        .tasks
        .iter()
        .map(|task| task.memory.nodes.to_string())
        .collect()
}

/// A machine of 8 CPUs with these further keys.
fn restricted(keys: &str, flags: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!(r#"{{"version": 1, "cpus": "0-7", {keys}}}"#)).unwrap();
    lists(file.path().to_str().unwrap(), flags)
}

#[test]
fn only_the_usable_cpus_of_an_a64fx_are_shared_out() {
    assert_eq!(
        lists(&source("a64fx.json"), "-n 4"),
        "12-23 24-35 36-47 48-59"
    );
}

#[test]
fn core_numbers_with_gaps_never_reach_a_task() {
    let machine = "pack:1 core:14(indexes=0,1,2,3,4,5,6,8,9,10,11,12,13,14) pu:2(indexes=core)";
    let expected: Vec<_> = (0..14)
        .map(|core| format!("{core},{}", core + 14))
        .collect();
    assert_eq!(lists(machine, "-n 14 -c 1"), expected.join(" "));
}

#[test]
fn a_policy_names_only_nodes_that_exist() {
    let machine = source("sparse-nodes.json");
    assert_eq!(nodes(&machine, "-n 1 --mem-policy interleave"), ["4-7"]);
    assert_eq!(
        nodes(&machine, "-n 5 --mem-policy bind"),
        ["4", "4", "5", "6", "7"]
    );
}

#[test]
fn ranks_go_on_the_nodes_that_have_cpus() {
    let machine = source("xeon-hbm.json");
    assert_eq!(lists(&machine, "-n 2"), "0-7,16-23 8-15,24-31");
    assert_eq!(nodes(&machine, "-n 2 --mem-policy bind"), ["0", "1"]);
    assert_eq!(nodes(&machine, "-n 2 --mem-policy bind:hbm"), ["2", "3"]);
}

#[test]
fn a_machine_without_numa_takes_a_binding() {
    assert_eq!(
        nodes(&source("flat-vm.txt"), "-n 2 --mem-policy bind"),
        ["0", "0"]
    );
}

#[test]
fn what_is_granted_is_divided_and_never_widened() {
    assert_eq!(restricted(r#""allowed_cpus": "2,4""#, "-n 1 --cpus 1"), "2");
    assert_eq!(restricted(r#""allowed_cpus": "4-7""#, "-n 2"), "4-5 6-7");
    assert_eq!(
        restricted(r#""inherited_cpus": "0-3""#, "-n 2 --distribute spread"),
        "0-1 2-3"
    );
    assert_eq!(restricted(r#""inherited_cpus": "0-31""#, "-n 2"), "0-3 4-7");
}

#[test]
fn an_isolated_cpu_is_given_only_within() {
    let machine = source("isolated.json");
    assert_eq!(lists(&machine, "-n 1 --within 2"), "2");
    let refusal = pinfold(["plan", "-t", &machine, "--cpu-list", "2"]).fails(1);
    assert!(refusal.contains("--within"), "{refusal}");
}

#[test]
fn cpus_past_1023_are_used_like_any_others() {
    let sets = sets(&source("big-2048.txt"), "-n 16");
    assert_eq!(sets.iter().collect::<CpuSet>().to_string(), "0-2047");
    assert_eq!(sets[15].to_string(), "960-1023,1984-2047");
}

#[test]
fn a_pinned_thread_still_finds_the_whole_machine() {
    let backend = pinfold::native_backend();
    let before = backend.topology(Devices::Skip).unwrap();
    let cpu = before.inherited_cpus().first().unwrap();
    let pinned = backend
        .place_thread(Placement::new().cpus(cpu.into()))
        .unwrap();
    let after = backend.topology(Devices::Skip).unwrap();
    pinned.undo().unwrap();
    assert_eq!(after.cpus(), before.cpus());
    assert_eq!(after.inherited_cpus(), before.inherited_cpus());
}
