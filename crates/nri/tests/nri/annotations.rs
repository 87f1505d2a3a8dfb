//! The `pinfold/job` annotations of a pod.

use pinfold::Level;

use crate::mock::{container, pod};
use crate::model::Model;

const MACHINE: &str = "pack:2 numa:1(memory=4GiB) l3:2 core:2 pu:2";

#[test]
fn keys_constrain_a_grant_and_do_not_enlarge_it() {
    let mut model = Model::of(MACHINE);
    model.run("web", 100, "smt = 1").unwrap();
    let job = "\u{feff}smt = 1\r\nrequire-one = 'l3'\r\n[roles]\r\nio = 1\r\n";
    model.run("a", 4000, job).unwrap();
    let (a, pool) = (
        &model.running["a-main"],
        &model.running["web-main"].cgroup.cpus,
    );
    assert_eq!((a.cgroup.cpus.len(), pool.len()), (2, 12));
    assert_eq!(
        model
            .full_machine
            .indexes_in(Level::Core, &a.cgroup.cpus)
            .len(),
        2
    );
    assert_eq!(
        model
            .full_machine
            .indexes_in(Level::L3, &a.cgroup.cpus)
            .len(),
        1
    );
    assert_eq!(a.variables["PINFOLD_TASK_CPUS"], a.cgroup.cpus.to_string());
    assert_eq!(
        a.variables["PINFOLD_ROLE_IO"],
        a.cgroup.cpus.last().unwrap().to_string()
    );
    model.run("b", 2000, r#"{"whole_cores": true}"#).unwrap();
}

#[test]
fn whole_cores_skips_a_core_with_an_offline_thread() {
    let mut model = Model::of("core:4 pu:2");
    model.run("a", 4000, "whole_cores = true").unwrap();
    let lost = model.running["a-main"].cgroup.cpus.last().unwrap();
    model.switch_cpu(lost.0);
    let cgroup = &model.running["a-main"].cgroup;
    assert!(cgroup.has_grant() && cgroup.cpus.len() == 4);
    assert_eq!(
        model
            .full_machine
            .indexes_in(Level::Core, &cgroup.cpus)
            .len(),
        2
    );
}

#[test]
fn other_job_keys_are_refused() {
    for line in [
        "tasks = 2",
        "cpus = 8",
        "cores = 2",
        "millicpus = 10",
        "bind = 'package'",
        "within = '0-3'",
        "cpu_list = ['0']",
        "distribute = 'numa=fcyclic'",
        "memory = '1G'",
        "mem_policy = 'interleave:all'",
        "node_list = ['1']",
        "gpus = 1",
        "nics = 1",
        "oversubscribe = true",
        "best_effort = true",
    ] {
        let refusal = Model::of(MACHINE).run("a", 2000, line).unwrap_err();
        let key = line.split(' ').next().unwrap();
        assert!(
            refusal.contains(&format!("{key:?} cannot be set here")),
            "{refusal}"
        );
    }
}

#[test]
fn a_bad_annotation_or_a_refusal_names_the_cause_and_holds_nothing() {
    let (long, deep) = ("#".repeat(5000), format!("smt = {}", "[".repeat(4000)));
    for (millicpus, job, words) in [
        (2000, "whole_core = true", r#"the nearest is "whole_cores""#),
        (2000, "require_one = l3", "line 1: "),
        (2000, "/etc/job.toml", "not valid TOML"),
        (2000, "smt = 0", "`smt` must be from 1"),
        (2000, "roles = { 'A=B' = 1 }", "needs another name"),
        (2000, "roles = { io = 2 }", "(2 for roles and 1 for main)"),
        (3000, "whole_cores = true", "asks for 3: ask for 4"),
        (6000, "require_one = 'l3'", "none has more than 4 CPUs free"),
        (2000, &long, "past the limit of 4096 bytes"),
        (2000, &deep, "not valid TOML"),
    ] {
        let mut model = Model::of(MACHINE);
        let refusal = model.run("a", millicpus, job).unwrap_err();
        assert!(
            refusal.contains(words) && !refusal.contains("best_effort"),
            "{refusal}"
        );
        assert!(model.node.status().starts_with("no container holds CPUs"));
    }
}

#[test]
fn a_containers_own_annotation_replaces_the_pods() {
    let (mut model, mut pod) = (Model::of(MACHINE), pod("a", 4100));
    let annotations = [
        ("job", "smt = 1"),
        ("job.two", ""),
        ("job.helper", "smt = 1"),
    ];
    let annotations = annotations.map(|(key, job)| (format!("pinfold/{key}"), job.to_owned()));
    pod.annotations.extend(annotations);
    for (name, count) in [("one", 1), ("two", 2)] {
        model.create(&pod, container(&pod, name, 2000, 64)).unwrap();
        assert_eq!(model.running[&format!("a-{name}")].cgroup.cpus.len(), count);
    }
    let refusal = model.create(&pod, container(&pod, "helper", 100, 64));
    assert!(refusal.unwrap_err().contains("whole number of CPUs"));
}

#[test]
fn an_annotation_that_could_do_nothing_is_refused() {
    for (key, class, words) in [
        ("pinfold/jobs", "", "unknown annotation"),
        ("pinfold/job", "burstable/", "in a Guaranteed pod"),
    ] {
        let mut pod = pod("a", 2000);
        pod.annotations.insert(key.into(), "smt = 1".into());
        pod.linux.cgroup_parent = format!("/kubepods/{class}pod1");
        let refusal = Model::of(MACHINE).create(&pod, container(&pod, "main", 2000, 64));
        assert!(refusal.unwrap_err().contains(words));
    }
}

#[test]
fn a_running_containers_bad_annotation_is_ignored() {
    let mut model = Model::of(MACHINE);
    model.kill_plugin();
    model.run("a", 2000, "cpus = 8").unwrap();
    model.connect();
    assert_eq!(model.running["a-main"].cgroup.cpus.len(), 2);
    assert!(model.node.take_log()[0].contains("ignoring annotation pinfold/job"));
}

#[test]
fn smt_skips_the_half_core_that_an_init_container_leaves() {
    let mut model = Model::new("core:4 pu:2".parse().unwrap(), "0-1");
    let mut pod = pod("a", 2000);
    pod.annotations
        .insert("pinfold/job.main".into(), "smt = 1".into());
    model.run("filler", 4000, "").unwrap();
    model.run("other", 1000, "").unwrap();
    let core = |model: &Model, name: &str| {
        model
            .full_machine
            .indexes_in(Level::Core, &model.running[name].cgroup.cpus)
    };
    model
        .create(&pod, container(&pod, "init", 1000, 64))
        .unwrap();
    assert_eq!(core(&model, "a-init"), core(&model, "other-main"));
    model.stop("a-init");
    model.stop_pod("filler");
    model
        .create(&pod, container(&pod, "main", 2000, 64))
        .unwrap();
    assert_ne!(core(&model, "a-main"), core(&model, "other-main"));
}
