//! `pinfold-nri` under real containerd and kubelet, on two nodes with CPUs 0-5 and 6-11. A start
//! takes minutes, so each boot has one long test.

mod node;

use std::fs;
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::support::Finish;
use node::*;

/// The NIC that this boot puts behind a PCI bridge on NUMA node 1.
const NIC: &str = "0000:21:00.0";

mod containerd_1 {
    use super::*;

    #[test]
    fn grants_last_through_restarts_and_the_static_policy_is_refused() {
        let mut plugin = life_of_a_node("$GUEST_TRIXIE", &[]);

        stop("kubelet");
        fs::remove_file("/var/lib/kubelet/cpu_manager_state").unwrap();
        sh("start-kubelet --cpu-manager-policy=static --reserved-cpus=0");
        let status = wait_for("the plugin's end", || plugin.try_wait().unwrap());
        assert_eq!(status.code(), Some(1));
        let refusal = Command::new("pinfold-nri").fails(1);
        assert!(refusal.contains(r#"policy "static""#), "{refusal}");
    }
}

mod containerd_2 {
    use super::*;

    #[test]
    fn grants_last_through_restarts_and_the_daemonset_resizes_pods() {
        let mut plugin = life_of_a_node("$GUEST_SID", &["--reserve", "core:0"]);
        plugin.kill().unwrap();
        plugin.wait().unwrap();
        stop("kubelet");
        sh("import-image localhost/pinfold-nri:0.2.0 $(command -v pinfold-nri) && start-apiserver");
        start_daemonset();
        resize_in_place();
    }
}

/// Leaves the plugin running, and the shared container `web`.
fn life_of_a_node(containerd: &str, args: &[&str]) -> Child {
    // The plugin starts first, and waits for the runtime.
    let mut plugin = start_plugin(args);
    sh(&format!("start-containerd {containerd}"));
    wait_for_synchronization(1);
    add_first_pods();
    sh("start-kubelet");
    let (mut holders, sharers) = (vec![("db", 2), ("router", 2)], ["web", "helper"]);
    let first = wait_until_placed("the first pods", &holders, &sharers);
    check_first_pods(&first, !args.is_empty());

    sh(&format!("kill -KILL {}", first["db"].pid));
    let restarted = wait_for("a container's restart", || {
        processes()
            .remove("db")
            .filter(|db| db.pid != first["db"].pid)
    });
    assert_eq!(restarted.cpus, first["db"].cpus);
    assert_eq!(restarted.variables, first["db"].variables);

    // This pod has more memory than one NUMA node, and starts while the plugin is down.
    plugin.kill().unwrap();
    plugin.wait().unwrap();
    add(&pod("late", &[container("late", "1", "1700Mi")]));
    let unplaced = wait_for("an unplaced pod", || processes().remove("late"));
    assert_eq!(unplaced.cpus.to_string(), "0-11");
    assert!(unplaced.is_throttled);
    let plugin = start_plugin(args);
    holders.push(("late", 1));
    let placed = wait_until_placed("the plugin's return", &holders, &sharers);
    assert_eq!(
        (&placed["db"], &placed["router"]),
        (&restarted, &first["router"])
    );
    assert_eq!(placed["late"].nodes, "0-1");

    stop("containerd");
    sh(&format!("start-containerd {containerd}"));
    wait_for_synchronization(3);
    assert_eq!(
        wait_until_placed("containerd's return", &holders, &sharers),
        placed
    );

    let (kept, lost) = (placed["router"].cpus.first(), placed["router"].cpus.last());
    let switch = format!("/sys/devices/system/cpu/cpu{}/online", lost.unwrap());
    fs::write(&switch, "0").unwrap();
    let repaired = wait_until_placed("a repair", &holders, &sharers);
    assert!(repaired["router"].cpus.contains(kept.unwrap()));
    fs::write(&switch, "1").unwrap();
    assert_eq!(
        wait_until_placed("a CPU's return", &holders, &sharers)["router"],
        repaired["router"]
    );

    remove("router");
    holders.retain(|&(name, _)| name != "router");
    wait_until_placed("a pod's end", &holders, &sharers);

    let status = sh("pinfold-nri status");
    println!("{status}");
    let row = status
        .lines()
        .find(|row| row.ends_with("default/db-guest/db"));
    assert!(row.unwrap().contains(&restarted.cpus.to_string()));

    remove("db");
    remove("late");
    wait_until_placed("an empty node", &[], &["web"]);
    assert!(sh("pinfold-nri status").starts_with("no container holds CPUs"));
    println!("{}", read(LOG));
    plugin
}

fn add_first_pods() {
    let mut web = container("web", "100m", "32Mi");
    web["resources"]["limits"] = Value::Null;
    add(&pod("web", &[web]));

    let helper = container("helper", "100m", "32Mi");
    let mut db = pod("db", &[container("db", "2", "64Mi"), helper]);
    let mut init = container("init", "2", "64Mi");
    init["command"] = json!(["busybox", "grep", "Cpus_allowed_list", "/proc/self/status"]);
    db["spec"]["initContainers"] = json!([init]);
    let job = "require_one = 'l3'\nwhole_cores = true\nroles = { io = 1 }";
    db["metadata"]["annotations"] = json!({"pinfold/job.db": job});
    add(&db);

    let mut router = container("router", "2", "64Mi");
    let nic = json!({"name": "PCIDEVICE_EXAMPLE_COM_NIC", "value": NIC});
    router["env"].as_array_mut().unwrap().push(nic);
    add(&pod("router", &[router]));

    let mut slip = pod("slip", &[container("slip", "1", "32Mi")]);
    slip["metadata"]["annotations"] = json!({"pinfold/job": "whole_core = true"});
    add(&slip);
}

fn check_first_pods(first: &Processes, reserves_core_0: bool) {
    let (db, router) = (&first["db"], &first["router"]);
    assert!(
        router.cpus.is_subset(&"6-11".parse().unwrap()),
        "{router:?}"
    );
    assert_eq!(router.nodes, "1");
    let lowest = db.cpus.first().unwrap().0;
    assert_eq!(
        db.cpus.to_string(),
        format!("{}-{}", lowest / 2 * 2, lowest + 1)
    );
    assert_eq!(db.nodes, (lowest / 6).to_string());
    assert!(!reserves_core_0 || lowest > 1);
    assert_eq!(db.variables["PINFOLD_TASK_CPUS"], db.cpus.to_string());
    assert_eq!(db.variables["PINFOLD_TASK_NODES"], db.nodes);
    assert_eq!(db.variables["PINFOLD_ROLE_IO"], (lowest + 1).to_string());
    assert!(first["helper"].is_throttled);
    assert_eq!(first["web"].nodes, "0-1");

    let init = sh("cat /var/log/pods/default_db-*/init/0.log");
    assert!(init.ends_with(&format!("\t{}\n", db.cpus)), "{init}");

    let slip =
        r#"pinfold: annotation pinfold/job: line 1: unknown key \"whole_core\"; the nearest is"#;
    wait_for("the error in a pod's status", || {
        let pods = sh("busybox wget -Y off -qO- http://127.0.0.1:10255/pods");
        pods.contains(slip).then_some(())
    });
    assert!(!processes().contains_key("slip"));
    remove("slip");
}

fn kubectl(args: &str) -> String {
    sh(&format!(
        "GOMAXPROCS=2 $GUEST_PACKAGES/bin/kubectl --kubeconfig /run/kubernetes/config {args}"
    ))
}

/// Has the API server validate the DaemonSet, and creates its pod as the DaemonSet controller
/// would.
fn start_daemonset() {
    let stored =
        kubectl("create --validate=strict --warnings-as-errors -f deploy/daemonset.yaml -o json");
    let mut stored: Value = serde_json::from_str(&stored).unwrap();
    let mut plugin = pod("pinfold-nri", &[]);
    plugin["spec"] = stored["spec"]["template"]["spec"].take();
    // The guest has no network for pods.
    plugin["spec"]["hostNetwork"] = true.into();

    let mut pods = [plugin, pod("cache", &[container("cache", "2", "64Mi")])];
    for pod in &mut pods {
        pod["spec"]["nodeName"] = "guest".into();
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": pods});
    fs::write("/run/pods.json", list.to_string()).unwrap();
    kubectl("create --validate=false -f /run/pods.json");
    sh("start-kubelet --kubeconfig /run/kubernetes/config --node-labels pinfold/nri=on");
}

fn resize_in_place() {
    let resize = |cpus: &str| {
        let resources = &container("cache", cpus, "64Mi")["resources"];
        let patch = json!({"spec": {"containers": [{"name": "cache", "resources": resources}]}});
        kubectl(&format!(
            "patch pod cache --subresource resize -p '{patch}'"
        ));
    };
    let sized = |what, count| {
        wait_until_placed(what, &[("cache", count)], &["web"])
            .remove("cache")
            .unwrap()
    };
    let before = sized("the DaemonSet's first grant", 2);
    resize("4");
    let grown = sized("a larger container", 4);
    assert!(before.cpus.is_subset(&grown.cpus), "{grown:?}");
    resize("1");
    let shrunk = sized("a smaller container", 1);
    assert!(shrunk.cpus.is_subset(&grown.cpus), "{shrunk:?}");
    // kubelet lowers the pod's quota last, when the plugin has answered.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(sized("no quota on the pod", 1), shrunk);
    resize("500m");
    let shared = &wait_until_placed("a container without a grant", &[], &["web", "cache"])["cache"];
    assert!(shared.is_throttled);
    assert_eq!((shared.pid, shared.nodes.as_str()), (before.pid, "0-1"));

    let log = sh("cat /var/log/pods/default_pinfold-nri_*/*/*");
    println!("{log}");
    assert!(log.contains("resized to") && !log.contains("cannot"));
}
