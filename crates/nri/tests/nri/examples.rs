//! The rules of `Node`, one at a time.

use pinfold::machine::{HugePages, MemoryKind, Node};
use pinfold::{CpuSet, NodeId, Topology};
use pinfold_nri::api;

use crate::mock::{container, pod};
use crate::model::Model;

const TWO_NODES: &str = "pack:2 numa:1(memory=4GiB) l3:2 core:2 pu:2";

fn nodes(model: &Model, name: &str) -> String {
    model.running[name].cgroup.nodes.to_string()
}

#[test]
fn only_whole_cpus_in_a_guaranteed_pod_are_granted() {
    for (cgroup, millicpus, is_granted) in [
        ("/kubepods/pod1", 2000, true),
        ("/kubepods.slice/kubepods-pod1.slice", 1000, true),
        ("/kubepods/pod1", 1500, false),
        ("/kubepods/pod1", 999, false),
        ("/kubepods/pod1", 1001, false),
        ("/kubepods/burstable/pod1", 2000, false),
        (
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice",
            2000,
            false,
        ),
        ("/kubepods/besteffort/pod1", 0, false),
        ("", 2000, false),
    ] {
        let (mut model, mut pod) = (Model::of(TWO_NODES), pod("a", millicpus));
        pod.linux.cgroup_parent = cgroup.into();
        model
            .create(&pod, container(&pod, "main", millicpus, 64))
            .unwrap();
        let cgroup = &model.running["a-main"].cgroup;
        let count = if is_granted {
            millicpus as usize / 1000
        } else {
            16
        };
        assert_eq!((cgroup.has_grant(), cgroup.cpus.len()), (is_granted, count));
        assert_eq!(model.node.cgroups()[0].has_grant, is_granted);
    }
}

#[test]
fn the_pool_keeps_a_cpu_and_a_refusal_says_what_fits() {
    let mut model = Model::of(TWO_NODES);
    let refusal = model.run("a", 16000, "").unwrap_err();
    assert!(
        refusal.contains("needs 16 CPUs") && refusal.ends_with("`cpus = 15`"),
        "{refusal}"
    );
    model.run("b", 15000, "").unwrap();
    model.run("c", 100, "").unwrap();
    assert_eq!(model.running["c-main"].cgroup.cpus.len(), 1);
}

#[test]
fn a_request_over_256_cpus_is_read_from_the_quota_and_then_from_the_grant() {
    for (job, count) in [("", 300), ("smt = 1", 150)] {
        let mut model = Model::of("pack:2 core:96 pu:2");
        model.run("a", 300_000, job).unwrap();
        let before = model.running["a-main"].cgroup.clone();
        assert_eq!(before.cpus.len(), count);
        model.restart_plugin();
        assert_eq!(model.running["a-main"].cgroup, before);
    }
}

#[test]
fn the_plugins_own_container_does_not_limit_the_node_and_isolated_cpus_stay_out() {
    let mut facts = TWO_NODES.parse::<Topology>().unwrap().description();
    facts.allowed_cpus = Some("0-1".parse().unwrap());
    facts.allowed_nodes = Some("0".parse().unwrap());
    (facts.memory_limit, facts.isolated_cpus) = (Some(1 << 20), "15".parse().unwrap());
    let mut model = Model::new(Topology::new(facts).unwrap(), "");
    model.run("web", 100, "").unwrap();
    assert_eq!(model.cpus("web-main"), "0-14");
    model.run("a", 14000, "").unwrap();
    assert_eq!(nodes(&model, "a-main"), "0-1");
}

#[test]
fn large_memory_spreads_the_cpus_over_nodes_or_else_spills() {
    for (millicpus, mib, of_cpus, of_memory) in
        [(2000, 3000, 1, 1), (2000, 6000, 2, 2), (1000, 6000, 1, 2)]
    {
        let (mut model, pod) = (Model::of(TWO_NODES), pod("a", millicpus));
        model
            .create(&pod, container(&pod, "main", millicpus, mib))
            .unwrap();
        let cgroup = &model.running["a-main"].cgroup;
        let cpu_nodes = model
            .full_machine
            .indexes_in(pinfold::Level::Numa, &cgroup.cpus);
        assert_eq!((cpu_nodes.len(), cgroup.nodes.len()), (of_cpus, of_memory));
    }
}

#[test]
fn a_container_goes_to_the_node_with_its_huge_pages_even_if_they_are_in_use() {
    let mut facts = TWO_NODES.parse::<Topology>().unwrap().description();
    facts.nodes[1].huge_pages = vec![HugePages {
        page_bytes: 2 << 20,
        total: 512,
        free: 0,
    }];
    let (mut model, pod) = (
        Model::new(Topology::new(facts).unwrap(), ""),
        pod("a", 1000),
    );
    let mut main = container(&pod, "main", 1000, 64);
    let limit = |page_size: &str, limit| api::HugePageLimit {
        page_size: page_size.into(),
        limit,
    };
    main.linux.resources.huge_pages = vec![limit("1GB", 0), limit("2MB", 1 << 30)];
    model.create(&pod, main).unwrap();
    model.restart_plugin();
    assert_eq!(nodes(&model, "a-main"), "1");
}

#[test]
fn a_container_goes_near_its_devices_while_there_is_room() {
    let machine = "pack:2 numa:2(memory=4GiB) core:2 pu:2"
        .parse::<Topology>()
        .unwrap();
    let mut facts = machine.description();
    let mut of_gpu = Node::new(NodeId(4), CpuSet::new());
    (of_gpu.bytes, of_gpu.kind) = (Some(1 << 30), Some(MemoryKind::Gpu));
    facts.nodes.push(of_gpu);
    facts.distances = None;
    let mut model = Model::new(Topology::new(facts).unwrap(), "");
    for (name, cpus, memory) in [("a", "8-11", "2,4"), ("b", "12-15", "3-4")] {
        let pod = pod(name, 4000);
        let mut main = container(&pod, "main", 4000, 64);
        main.env.push("NEAR=8-11".into());
        model.create(&pod, main).unwrap();
        let name = format!("{name}-main");
        assert_eq!(
            (model.cpus(&name), nodes(&model, &name)),
            (cpus.into(), memory.into())
        );
    }
    let log = model.node.take_log();
    assert!(log[1].starts_with("default/a/main: granted CPUs 8-11 and nodes 2,4. why: "));
    assert!(
        log[1].ends_with("Its devices are local to CPUs 8-11"),
        "{log:?}"
    );
    assert!(
        log[2].ends_with("beside its devices, had no room for it"),
        "{log:?}"
    );
}

#[test]
fn init_containers_hand_their_cpus_on() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("a", 12000));
    model.run("before", 2000, "").unwrap();
    let mut had = Vec::new();
    for name in ["first", "second", "main"] {
        model
            .create(&pod, container(&pod, name, 12000, 64))
            .unwrap();
        had.push(model.cpus(&format!("a-{name}")));
        model.stop(&format!("a-{name}"));
        model.stop_pod("before");
    }
    assert_eq!((&had[0], &had[1]), (&had[2], &had[2]));
}

#[test]
fn a_container_that_crashes_before_its_sibling_starts_is_no_init_container() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("a", 4000));
    model
        .create(&pod, container(&pod, "one", 2000, 64))
        .unwrap();
    let had = model.cpus("a-one");
    model.stop("a-one");
    model
        .create(&pod, container(&pod, "two", 2000, 64))
        .unwrap();
    model
        .create(&pod, container(&pod, "one", 2000, 64))
        .unwrap();
    assert_eq!(model.cpus("a-one"), had);
}

#[test]
fn a_pods_own_limit_is_granted_once() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("a", 4000));
    for name in ["one", "two"] {
        model.create(&pod, container(&pod, name, 4000, 64)).unwrap();
    }
    model.restart_plugin();
    let has_grant = |name: &str| model.running[name].cgroup.has_grant();
    assert!(has_grant("a-one") && !has_grant("a-two"));
}

#[test]
fn a_container_that_started_unplaced_waits_for_room_and_then_gets_a_grant() {
    let mut model = Model::of(TWO_NODES);
    model.run("a", 12000, "").unwrap();
    model.kill_plugin();
    model.run("b", 8000, "").unwrap();
    model.connect();
    assert_eq!(model.running["b-main"].cgroup.cpus.len(), 4);
    assert!(
        model
            .node
            .status()
            .contains("default/b/main waits on the pool: the job needs 8 CPUs")
    );
    model.stop_pod("a");
    assert_eq!(model.running["b-main"].cgroup.cpus.len(), 8);
}

#[test]
fn returning_to_the_pool_undoes_a_grant_that_the_runtime_never_recorded() {
    let mut model = Model::of(TWO_NODES);
    model.run("a", 12000, "").unwrap();
    model.kill_plugin();
    model.run("b", 4000, "").unwrap();
    model.connect();
    model.stop_pod("a");
    assert!(model.running["b-main"].cgroup.has_grant());
    model.kill_plugin();
    (4..16).for_each(|cpu| model.switch_cpu(cpu));
    model.connect();
    let cgroup = &model.running["b-main"].cgroup;
    assert_eq!((cgroup.quota, cgroup.nodes.len()), (400_000, 2));
}

#[test]
fn an_update_that_the_runtime_dropped_is_sent_again() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("web", 100));
    model.run("web", 100, "").unwrap();
    let as_created = model.running["web-main"].record.clone();
    model.run("a", 8000, "").unwrap();
    assert_eq!(model.node.take_updates(), []);
    model.node.started(&pod, &as_created, &|_| CpuSet::new());
    assert_eq!(model.node.take_updates()[0].container_id, as_created.id);
}

#[test]
fn a_start_that_is_reported_after_the_stop_is_ignored() {
    let mut model = Model::of(TWO_NODES);
    model.run("a", 2000, "").unwrap();
    let record = model.running["a-main"].record.clone();
    model.stop("a-main");
    model
        .node
        .started(&pod("a", 2000), &record, &|_| CpuSet::new());
    assert!(model.node.status().contains("default/a/main (stopped)"));
}

#[test]
fn containers_that_crash_in_turn_do_not_multiply_their_pods_own_limit() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("a", 4000));
    let start = |model: &mut Model, name| model.create(&pod, container(&pod, name, 4000, 64));
    model.run("web", 100, "").unwrap();
    start(&mut model, "one").unwrap();
    start(&mut model, "two").unwrap();
    let had = model.cpus("a-one");
    model.stop("a-one");
    model.connect();
    model.stop("a-two");
    start(&mut model, "two").unwrap();
    start(&mut model, "one").unwrap();
    assert_eq!(model.running["web-main"].cgroup.cpus.len(), 12);
    assert_eq!(model.cpus("a-one"), had);
}

#[test]
fn an_init_container_hands_its_cpus_to_one_that_was_refused_before() {
    let (mut model, pod) = (Model::of(TWO_NODES), pod("a", 8000));
    let start = |model: &mut Model, name, millicpus| {
        model.create(&pod, container(&pod, name, millicpus, 64))
    };
    model.run("web", 100, "").unwrap();
    model.run("other", 9000, "").unwrap();
    start(&mut model, "init", 2000).unwrap();
    model.stop("a-init");
    start(&mut model, "one", 6000).unwrap_err();
    start(&mut model, "two", 2000).unwrap();
    model.stop_pod("other");
    start(&mut model, "one", 6000).unwrap();
    assert_eq!(model.running["web-main"].cgroup.cpus.len(), 8);
}

#[test]
fn a_grant_outlasts_a_listing_that_leaves_out_its_sandbox() {
    for (job, has_died) in [("smt = 1", false), ("", true)] {
        let mut model = Model::of(TWO_NODES);
        model.run("web", 100, "").unwrap();
        model.run("a", 4000, job).unwrap();
        let cgroups =
            |model: &Model| ["a-main", "web-main"].map(|it| model.running[it].cgroup.clone());
        let before = cgroups(&model);
        model.pods.clear();
        if has_died {
            model.kill_plugin();
        }
        model.connect();
        assert_eq!(cgroups(&model), before);
        model.stop("a-main");
        model.run("a", 4000, job).unwrap();
        assert_eq!(cgroups(&model), before);
        assert_eq!(model.node.cgroups()[0].sandbox, "/kubepods/poda/sandbox");
    }
}

#[test]
fn the_log_warns_of_a_grant_across_nodes_and_not_of_free_cores() {
    for (millicpus, warnings) in [(4000, 0), (10000, 1)] {
        let mut model = Model::of(TWO_NODES);
        model.run("a", millicpus, "").unwrap();
        let line = model.node.take_log().pop().unwrap();
        assert_eq!(line.matches("warning: ").count(), warnings, "{line}");
        assert_eq!(line.contains("across nodes"), warnings == 1, "{line}");
        assert_eq!(
            line.matches("why: ").count(),
            line.matches(". why: ").count()
        );
    }
}

#[test]
fn memory_that_grew_while_the_plugin_was_down_gets_nodes_that_hold_it() {
    let mut model = Model::of(TWO_NODES);
    model.run("a", 4000, "").unwrap();
    let had = model.cpus("a-main");
    model.kill_plugin();
    model.resize("a-main", 4000, 6000).unwrap();
    model.connect();
    assert_eq!(model.cpus("a-main"), had);
    assert_eq!(nodes(&model, "a-main"), "0-1");
}

#[test]
fn a_repair_is_kept_although_its_update_was_lost() {
    let mut model = Model::of(TWO_NODES);
    model.run("a", 4000, "require_one = 'l3'").unwrap();
    let lost = model.running["a-main"].cgroup.cpus.first().unwrap();
    model.switch_cpu(lost.0);
    let repaired = model.cpus("a-main");
    model.node.take_updates();
    model.switch_cpu(lost.0);
    model.connect();
    assert_eq!(model.cpus("a-main"), repaired);
}

#[test]
fn memory_that_grew_while_disconnected_leaves_a_stopped_container_its_memory() {
    let mut model = Model::of(TWO_NODES);
    for name in ["a", "b"] {
        let pod = pod(name, 2000);
        model
            .create(&pod, container(&pod, "main", 2000, 2000))
            .unwrap();
    }
    assert_eq!(nodes(&model, "a-main"), nodes(&model, "b-main"));
    model.stop("b-main");
    model.is_connected = false;
    model.resize("a-main", 2000, 3000).unwrap();
    model.connect();
    assert_eq!(nodes(&model, "a-main"), "0-1");
}
