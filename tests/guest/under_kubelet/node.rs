//! The guest as a Kubernetes node, and what its containers' own files in `/proc` say.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use pinfold::CpuSet;
use serde_json::{Value, json};

use crate::support::Finish;

pub(super) const LOG: &str = "/run/pinfold-nri.log";

/// The process of a container.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Process {
    pub(super) pid: u32,
    pub(super) cpus: CpuSet,
    pub(super) nodes: String,
    /// Whether the container or its pod has a CPU quota.
    pub(super) is_throttled: bool,
    pub(super) variables: BTreeMap<String, String>,
}

/// By the name of the container.
pub(super) type Processes = BTreeMap<String, Process>;

#[track_caller]
pub(super) fn sh(line: &str) -> String {
    let line = format!("PATH=$PWD/crates/xtask/guest:$PATH; {line}");
    Command::new("bash").args(["-c", &line]).succeeds()
}

pub(super) fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Ends the daemon whose pid is in `/run/NAME`.
pub(super) fn stop(name: &str) {
    let pid = read(format!("/run/{name}/pid"));
    sh(&format!("kill -KILL {pid}"));
    wait_for("a daemon's end", || {
        read(format!("/proc/{}/cmdline", pid.trim()))
            .is_empty()
            .then_some(())
    });
}

pub(super) fn start_plugin(args: &[&str]) -> Child {
    let log = File::options().create(true).append(true).open(LOG).unwrap();
    let mut plugin = Command::new("pinfold-nri");
    plugin.args(args).stderr(log).spawn().unwrap()
}

pub(super) fn wait_for_synchronization(count: usize) {
    let has_come = || read(LOG).matches("synchronized").count() >= count;
    wait_for("the plugin's connection", || has_come().then_some(()));
}

#[track_caller]
pub(super) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(300) {
        if let Some(found) = probe() {
            println!("{what}: after {} s", start.elapsed().as_secs());
            return found;
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    let logs = "/run/containerd/log /run/kubelet/log /var/log/pods/*/*/*";
    let logs = sh(&format!("tail -n 25 {logs} | cut -c-400"));
    let processes = processes();
    panic!(
        "waited in vain for {what}\n{processes:?}\n{}\n{logs}",
        read(LOG)
    );
}

/// A container that sleeps. Its name must be the only one on the node.
pub(super) fn container(name: &str, cpus: &str, memory: &str) -> Value {
    let resources = json!({"cpu": cpus, "memory": memory});
    json!({
        "name": name,
        "image": "localhost/busybox:1",
        "env": [{"name": "CONTAINER", "value": name}],
        "resources": {"requests": resources, "limits": resources},
    })
}

pub(super) fn pod(name: &str, containers: &[Value]) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"containers": containers, "hostNetwork": true, "terminationGracePeriodSeconds": 1},
    })
}

/// Has kubelet run a pod until [`remove`].
pub(super) fn add(pod: &Value) {
    let name = pod["metadata"]["name"].as_str().unwrap();
    fs::create_dir_all("/run/kubelet/pods").unwrap();
    fs::write("/run/kubelet/draft", pod.to_string()).unwrap();
    fs::rename("/run/kubelet/draft", format!("/run/kubelet/pods/{name}")).unwrap();
}

pub(super) fn remove(name: &str) {
    fs::remove_file(format!("/run/kubelet/pods/{name}")).unwrap();
}

pub(super) fn processes() -> Processes {
    let (mut found, mut cgroups) = (
        Processes::new(),
        vec![PathBuf::from("/sys/fs/cgroup/kubepods")],
    );
    while let Some(cgroup) = cgroups.pop() {
        let entries = fs::read_dir(&cgroup).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        cgroups.extend(below.map(|entry| entry.path()));
        let pids = read(cgroup.join("cgroup.procs"));
        found.extend(pids.lines().filter_map(|pid| process(pid, &cgroup)));
    }
    found
}

fn process(pid: &str, cgroup: &Path) -> Option<(String, Process)> {
    let environment = read(format!("/proc/{pid}/environ"));
    let pairs = environment
        .split('\0')
        .filter_map(|pair| pair.split_once('='));
    let variables = BTreeMap::from_iter(pairs.map(|(name, value)| (name.into(), value.into())));
    let name = String::clone(variables.get("CONTAINER")?);
    let status = read(format!("/proc/{pid}/status"));
    let field = |name| Some(status.lines().find_map(|it| it.strip_prefix(name))?.trim());
    let mut quotas = cgroup
        .ancestors()
        .take(2)
        .map(|it| read(it.join("cpu.max")));
    let process = Process {
        pid: pid.parse().ok()?,
        cpus: field("Cpus_allowed_list:")?.parse().ok()?,
        nodes: field("Mems_allowed_list:")?.to_owned(),
        is_throttled: quotas.any(|quota| !quota.starts_with("max")),
        variables,
    };
    Some((name, process))
}

/// Waits until each of `holders` has so many online CPUs to itself and no quota, and each of
/// `sharers` has all the rest.
#[track_caller]
pub(super) fn wait_until_placed(
    what: &str,
    holders: &[(&str, usize)],
    sharers: &[&str],
) -> Processes {
    wait_for(what, || {
        let processes = processes();
        let mut pool: CpuSet = read("/sys/devices/system/cpu/online").trim().parse().ok()?;
        for &(name, count) in holders {
            let Process {
                cpus, is_throttled, ..
            } = processes.get(name)?;
            if cpus.len() != count || !cpus.is_subset(&pool) || *is_throttled {
                return None;
            }
            pool -= cpus;
        }
        let is_on_pool = |name: &&str| processes.get(*name).is_some_and(|it| it.cpus == pool);
        sharers.iter().all(is_on_pool).then_some(processes)
    })
}
