//! `pinfold-nri` beside a mock runtime, with plain files for cgroups.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pinfold_nri::api;
use tempfile::TempDir;

use crate::mock::{self, Runtime, container, pod, subject};
use crate::model::Cgroup;

const PROGRAM: &str = env!("CARGO_BIN_EXE_pinfold-nri");

struct Rig {
    directory: TempDir,
    plugin: Option<Child>,
}

impl Rig {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            directory,
            plugin: None,
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.directory.path().join(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn command(&self) -> Command {
        let machine = "pack:2 numa:1(memory=4GiB) core:2 pu:2";
        mock::plugin(Path::new(PROGRAM), self.directory.path(), machine)
    }

    fn start(&mut self, mut command: Command) {
        let log = fs::File::create(self.path("log")).unwrap();
        self.plugin = Some(command.stderr(log).spawn().unwrap());
    }

    /// A runtime that has just started.
    fn runtime(&self) -> Runtime {
        _ = fs::remove_file(self.path("nri.sock"));
        Runtime::accept(&UnixListener::bind(self.path("nri.sock")).unwrap())
    }

    fn status(&self) -> String {
        let mut command = Command::new(PROGRAM);
        command
            .args(["status", "--status-socket"])
            .arg(self.path("status.sock"));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    }

    #[track_caller]
    fn wait_for(&self, path: &str, words: &str) {
        let start = Instant::now();
        let read = || fs::read_to_string(self.path(path)).unwrap();
        while !read().contains(words) {
            assert!(start.elapsed().as_secs() < 60, "{path} has {}", read());
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(plugin) = &mut self.plugin {
            _ = plugin.kill();
            _ = plugin.wait();
        }
    }
}

#[track_caller]
fn refusal(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

fn synchronize(runtime: &mut Runtime, pod: &api::Pod, more: bool) -> api::Updates {
    let listing = api::SynchronizeRequest {
        pods: vec![pod.clone()],
        containers: vec![container(pod, "main", 100, 64)],
        more,
    };
    runtime.call("Synchronize", &listing).unwrap()
}

#[test]
fn the_plugin_waits_for_the_runtime_answers_it_and_reconnects() {
    let mut rig = Rig::new();
    let mut command = rig.command();
    command.args(["--reserve", "core:0"]);
    rig.start(command);
    rig.wait_for("log", "not connected to nri.sock");
    assert!(rig.status().starts_with("warning: not connected"));
    assert!(refusal(&mut rig.command()).contains("another pinfold-nri is running"));

    let mut runtime = rig.runtime();
    let first_part = synchronize(&mut runtime, &pod("web", 100), true);
    assert!(first_part.more && first_part.updates.is_empty());
    assert_eq!(
        synchronize(&mut runtime, &pod("dns", 100), false)
            .updates
            .len(),
        2
    );

    let db = pod("db", 4000);
    let mut main = container(&db, "main", 4000, 1024);
    let created = runtime.create(&db, &main).unwrap();
    let granted = created.adjustment.linux.unwrap().resources.unwrap();
    assert_eq!(Cgroup::of(&granted).cpus.to_string(), "4-7");
    assert_eq!(
        Cgroup::of(&created.updates[1].linux.resources)
            .cpus
            .to_string(),
        "0-3"
    );
    rig.wait_for(
        "log",
        "default/db/main: granted CPUs 4-7 and nodes 1. why: ",
    );
    let status = rig.status();
    let manual = include_str!("../../../../docs/kubernetes.md");
    assert!(
        manual.contains(&format!("```text\n{status}```")),
        "{status}"
    );

    let large = pod("large", 3000);
    let (_, error) = runtime
        .create(&large, &container(&large, "main", 3000, 64))
        .unwrap_err();
    assert!(
        error.starts_with("pinfold: the job needs 3 CPUs"),
        "{error}"
    );
    assert_eq!(runtime.call::<()>("StopPodSandbox", &()).unwrap_err().0, 12);

    main.linux.resources.cpu.as_mut().unwrap().cpus = "4-7".into();
    let mut resize = subject(&db, &main);
    resize.resources = mock::resources(2000, 1024);
    let resized: api::Updates = runtime.call("UpdateContainer", &resize).unwrap();
    let own = Cgroup::of(&resized.updates[2].linux.resources);
    assert!(own.has_grant() && own.cpus.len() == 2);

    drop(runtime);
    synchronize(&mut rig.runtime(), &pod("web", 100), false);
    assert!(rig.status().contains("no container holds CPUs"));
}

#[test]
fn cgroups_of_either_version_and_driver_are_written_without_a_reply() {
    for (is_v2, is_systemd) in [(true, false), (true, true), (false, false)] {
        let mut rig = Rig::new();
        let command = rig.command();
        let (cpu, cpuset, quota, none) = match is_v2 {
            true => ("cgroup", "cgroup", "cpu.max", "max"),
            false => ("cgroup/cpu", "cgroup/cpuset", "cpu.cfs_quota_us", "-1"),
        };
        if !is_v2 {
            fs::remove_file(rig.path("cgroup/cgroup.controllers")).unwrap();
        }
        let (web, db) = (pod("web", 100), pod("db", 4000));
        let (mut shared, main) = (
            container(&web, "main", 100, 64),
            container(&db, "main", 4000, 64),
        );
        let mut leaf = "main";
        if is_systemd {
            shared.linux.cgroups_path = "podweb.slice:cri-containerd:1".into();
            leaf = "cri-containerd-1.scope";
        }
        let pool = format!("{cpuset}/kubepods/podweb/{leaf}/cpuset.cpus");
        let [web_quota, db_quota] =
            ["web", "db"].map(|it| format!("{cpu}/kubepods/pod{it}/{quota}"));
        let sandbox = rig.path(&format!("{cpu}/kubepods/poddb/sandbox"));
        fs::create_dir_all(&sandbox).unwrap();
        for (file, text) in [(&pool, "\n"), (&web_quota, "10000"), (&db_quota, "400000")] {
            rig.write(file, text);
        }
        rig.start(command);
        let mut runtime = rig.runtime();
        runtime.call::<()>("Synchronize", &()).unwrap();
        runtime.create(&web, &shared).unwrap();

        for is_told in [true, false] {
            rig.write(&db_quota, "400000");
            runtime.create(&db, &main).unwrap();
            rig.wait_for(&db_quota, none);
            runtime
                .call::<()>("StopContainer", &subject(&db, &main))
                .unwrap();
            rig.wait_for(&web_quota, "10000");
            assert!(rig.status().contains("default/db/main (stopped)"));
            assert_ne!(fs::read_to_string(rig.path(&pool)).unwrap(), "0-7");
            match is_told {
                true => runtime.stop_pod(&db),
                false => fs::remove_dir(&sandbox).unwrap(),
            }
            rig.wait_for(&pool, "0-7");
        }
    }
}

#[test]
fn the_plugin_refuses_kubelets_static_policies() {
    for (manager, off, on) in [("cpu", "none", "static"), ("memory", "None", "Static")] {
        let (mut rig, file) = (Rig::new(), format!("{manager}_manager_state"));
        rig.write(&file, &format!(r#"{{"policyName":"{off}","checksum":1}}"#));
        rig.start(rig.command());
        rig.wait_for("log", "not connected");
        rig.write("new", &format!(r#"{{"policyName":"{on}","checksum":1}}"#));
        fs::rename(rig.path("new"), rig.path(&file)).unwrap();
        rig.wait_for("log", &format!("set {manager}ManagerPolicy to {off}"));
        assert_eq!(rig.plugin.as_mut().unwrap().wait().unwrap().code(), Some(1));
        assert!(refusal(&mut rig.command()).contains("which pinfold would override"));
        rig.write(&file, "");
        assert!(refusal(&mut rig.command()).contains("cannot read kubelet's policy"));
    }
}

#[test]
fn bad_flags_are_refused_at_the_start() {
    let rig = Rig::new();
    assert!(refusal(rig.command().args(["--reserve", "numa:7"])).contains("--reserve: "));
    rig.write("status.sock", "somebody's file");
    assert!(refusal(&mut rig.command()).contains("cannot listen on status.sock"));
    let mut command = rig.command();
    fs::remove_file(rig.path("cgroup/cgroup.controllers")).unwrap();
    assert!(refusal(&mut command).contains("not the node's cgroup tree"));
}
