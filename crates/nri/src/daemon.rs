//! The plugin's three threads. One answers the runtime, one answers `pinfold-nri status`, and the
//! main thread watches the machine and corrects the cgroups.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pinfold::{CpuSet, Devices, Location, Topology};

use crate::cgroups::Cgroups;
use crate::session::lock;
use crate::{Node, near_devices, serve};

/// How often the machine and the cgroups are checked when the runtime sends nothing.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Containers start unplaced while the plugin is disconnected, so it reconnects quickly.
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
/// The files that show a change of the machine. NUMA nodes can appear too: a GPU's memory becomes a
/// node when its driver is loaded.
const ONLINE: [&str; 2] = [
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/node/has_memory",
];

/// The flags of the plugin.
#[derive(clap::Args)]
pub struct Options {
    /// Never grant these CPUs, such as 0-1 or core:0; they stay in the shared pool
    #[arg(long, value_name = "SET")]
    reserve: Option<Location>,
    /// The runtime's NRI socket
    #[arg(long, value_name = "PATH", default_value = "/run/nri/nri.sock")]
    socket: PathBuf,
    /// The root of the node's cgroups
    #[arg(long, value_name = "DIR", default_value = "/sys/fs/cgroup")]
    cgroups: PathBuf,
    /// Where kubelet keeps cpu_manager_state and memory_manager_state
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Take the machine from this file or description, and not from the kernel
    #[arg(short, long, value_name = "SOURCE")]
    topology: Option<OsString>,
}

/// Runs the plugin. It writes its status to each client that connects to `status_socket`.
///
/// # Errors
/// If it cannot start, or kubelet turns out to manage CPUs or memory itself.
pub fn run(options: Options, status_socket: &Path) -> Result<Infallible> {
    refuse_static_policies(&options.kubelet_dir)?;
    let mut cgroups = Cgroups::open(&options.cgroups)?;
    let read_online = || ONLINE.map(|file| fs::read(file).unwrap_or_default());
    let mut online = [read_online(), read_online()];
    let machine = options.machine()?;
    let node = Arc::new(Mutex::new(Node::new(&machine, options.reserved(&machine)?)));

    let listener = listen(status_socket)
        .with_context(|| format!("cannot listen on {}", status_socket.display()))?;
    let shown = node.clone();
    thread::spawn(move || serve_status(&listener, &shown));
    let (wake, woken) = mpsc::sync_channel(1);
    let (socket, served) = (options.socket.clone(), node.clone());
    thread::spawn(move || stay_connected(&socket, &served, &wake));

    loop {
        if woken.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Disconnected) {
            bail!("the thread that answers the runtime has ended");
        }
        refuse_static_policies(&options.kubelet_dir)?;
        // The kernel lists a new CPU before its caches, so read the machine both when the files
        // change and one iteration later.
        let [earlier, last] = online;
        online = [last, read_online()];
        if earlier != online[0] || online[0] != online[1] {
            match options.machine() {
                Ok(machine) => lock(&node).set_machine(&machine),
                Err(error) => log(&format!("{error:#}")),
            }
        }
        // Do not hold the lock while writing, because a write to `cpuset.mems` waits for pages to
        // move. An event that arrives meanwhile wakes this loop again.
        let pods = lock(&node).cgroups();
        cgroups.enforce(&pods).iter().for_each(|error| log(error));
        for id in cgroups.vanished(&pods) {
            lock(&node).lose_sandbox(id);
        }
        let lines = lock(&node).take_log();
        lines.iter().for_each(|line| log(line));
    }
}

impl Options {
    fn machine(&self) -> Result<Topology> {
        let devices = (self.reserve.as_ref()).map_or(Devices::Skip, Location::devices);
        Ok(match &self.topology {
            Some(source) => pinfold::load(source, devices)?,
            None => pinfold::native_backend().topology(devices)?,
        })
    }

    /// The CPUs of `--reserve`. They are resolved once, so that `core:0` stays the same CPUs when
    /// others go offline.
    fn reserved(&self, machine: &Topology) -> Result<CpuSet> {
        let Some(location) = &self.reserve else {
            return Ok(CpuSet::new());
        };
        let online = location.resolve(machine).context("--reserve")?;
        Ok(&online | &location.offline_cpus(machine))
    }
}

fn refuse_static_policies(kubelet_dir: &Path) -> Result<()> {
    for (manager, off) in [("cpu", "none"), ("memory", "None")] {
        let file = kubelet_dir.join(format!("{manager}_manager_state"));
        let unreadable = || format!("cannot read kubelet's policy from {}", file.display());
        let text = match fs::read(&file) {
            // kubelet has not run yet.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            text => text.with_context(unreadable)?,
        };
        let state: serde_json::Value = serde_json::from_slice(&text).with_context(unreadable)?;
        let policy = state["policyName"].as_str().with_context(unreadable)?;
        ensure!(
            policy.eq_ignore_ascii_case(off),
            "kubelet has the {manager} manager policy {policy:?}, which pinfold would override: drain \
             the node, set {manager}ManagerPolicy to {off}, remove {} and restart kubelet",
            file.display()
        );
    }
    Ok(())
}

fn listen(path: &Path) -> Result<UnixListener> {
    let is_taken = UnixStream::connect(path).is_ok();
    ensure!(!is_taken, "another pinfold-nri is running");
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    // An earlier plugin leaves its socket behind. Any other file stays, and makes `bind` fail.
    if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    Ok(UnixListener::bind(path)?)
}

fn serve_status(listener: &UnixListener, node: &Mutex<Node>) {
    for mut client in listener.incoming().flatten() {
        let status = lock(node).status();
        _ = client.set_write_timeout(Some(POLL_INTERVAL));
        _ = client.write_all(status.as_bytes());
    }
}

fn stay_connected(path: &Path, node: &Mutex<Node>, wake: &SyncSender<()>) {
    let locate = |container: &_| near_devices(Path::new("/"), container);
    let mut logged = String::new();
    loop {
        let answered = || {
            logged.clear();
            _ = wake.try_send(());
        };
        let socket = UnixStream::connect(path);
        let Err(error) = socket.and_then(|socket| serve(socket, node, &locate, answered));
        let reason = match error.kind() {
            ErrorKind::UnexpectedEof => "the runtime has hung up".to_owned(),
            _ => error.to_string(),
        };
        let problem = format!("not connected to {}: {reason}", path.display());
        lock(node).problem = Some(problem.clone());
        if problem != logged {
            log(&format!("{problem}; trying again"));
            logged = problem;
        }
        thread::sleep(RECONNECT_DELAY);
    }
}

/// Logs one line. Control characters are replaced, because a pod's author chooses some of the text.
fn log(line: &str) {
    _ = writeln!(io::stderr(), "{}", line.replace(char::is_control, " "));
}
