//! Copies what describes a machine, and nothing that identifies it.

use std::cell::RefCell;
use std::io;

use super::files::STATUS;
use super::gpus::NVIDIA_GPUS;
use super::snapshot::NULL_DEVICE;
use super::{Devices, Entry, FileTree, NvmlGpu, Snapshot, cpus, nvml};
use crate::cgroup::FileNames;
use crate::{CpuSet, PciAddress, ReadError, Topology};

/// The lines that discovery needs from the GPU drivers' files. Other lines hold serial numbers.
const DRIVER_LINES: [&str; 11] = [
    "Device Minor:",
    "GPU Excluded:",
    "Model:",
    "domain ",
    "drm_render_minor ",
    "location_id ",
    "max_bandwidth ",
    "node_to ",
    "simd_count ",
    "type ",
    "weight ",
];

impl Snapshot {
    /// Copies the files that [`Topology::from_sysfs`] needs to read the same machine again. The
    /// UUIDs of GPUs and MIG instances are left out, since they are serial numbers.
    ///
    /// The mount table and the cgroup's path can name hosts, users and jobs. The copy has a root
    /// cgroup with the same limits instead.
    ///
    /// # Errors
    /// If a file is malformed or unreadable, as for [`Topology::from_sysfs`].
    pub fn capture(tree: &dyn FileTree, affinity: Option<&CpuSet>) -> Result<Self, ReadError> {
        let recorder = Recorder {
            tree,
            copy: RefCell::default(),
        };
        let machine = Topology::from_sysfs(&recorder, affinity, Devices::Read)?;
        let mut copy = recorder.copy.into_inner();
        add_anonymous_cgroup(&mut copy, &machine);
        let online = format!("{}/online", cpus::DIRECTORY);
        if !copy.contains(&online) {
            copy.insert(&online, Entry::File(format!("{}\n", machine.cpus())));
        }
        Ok(copy)
    }
}

/// Adds a version 2 tree whose root has the machine's limits, and the process's affinity.
fn add_anonymous_cgroup(copy: &mut Snapshot, machine: &Topology) {
    let mut write = |path: &str, text: &str| copy.insert(path, Entry::File(format!("{text}\n")));
    let affinity = machine.inherited_cpus();
    write(STATUS, &format!("Cpus_allowed_list:\t{affinity}"));
    write("proc/self/cgroup", "0::/");
    write("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0");

    let mut control = |file: &str, text: String| write(&format!("sys/fs/cgroup/{file}"), &text);
    let names = FileNames::V2;
    control("cgroup.controllers", "cpuset cpu memory".into());
    control(names.effective_cpus, machine.allowed_cpus().to_string());
    control(names.effective_mems, machine.allowed_nodes().to_string());
    if let Some(quota) = machine.cpu_quota() {
        let text = format!("{} {}", quota.runtime_us, quota.period_us);
        control(names.cpu_quota, text);
    }
    if let Some(limit) = machine.memory_limit() {
        control(names.memory_limit, limit.to_string());
    }
}

/// A tree that keeps a copy of the hardware's description as it is read.
struct Recorder<'a> {
    tree: &'a dyn FileTree,
    copy: RefCell<Snapshot>,
}

fn describes_hardware(path: &str) -> bool {
    let kept = [
        "sys/devices/",
        "sys/bus/",
        "sys/kernel/mm/",
        "proc/meminfo",
        NVIDIA_GPUS,
        nvml::CAPABILITIES,
        nvml::CAPTURED,
    ];
    kept.iter().any(|prefix| path.starts_with(prefix))
}

impl FileTree for Recorder<'_> {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        let text = self.tree.read(path)?;
        if let Some(text) = text.as_ref().filter(|_| describes_hardware(path)) {
            let needed = |line: &&str| {
                !path.ends_with("/properties") && !path.ends_with("/information")
                    || DRIVER_LINES.iter().any(|key| line.starts_with(key))
            };
            let kept = text.split_inclusive('\n').filter(needed).collect();
            self.copy.borrow_mut().insert(path, Entry::File(kept));
        }
        Ok(text)
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        let names = self.tree.list(path)?;
        if let Some(names) = names.as_ref().filter(|_| describes_hardware(path)) {
            let mut copy = self.copy.borrow_mut();
            copy.insert(path, Entry::Directory);
            for entry in names.iter().map(|name| format!("{path}/{name}")) {
                // Discovery uses the names of links and directories, such as `cpu3`, even if it
                // reads nothing in them. A plain file is only kept once it is read.
                let is_link_or_directory = || {
                    self.tree.link(&entry).is_some()
                        || matches!(self.tree.list(&entry), Ok(Some(_)))
                };
                if !copy.contains(&entry) && is_link_or_directory() {
                    copy.insert(&entry, Entry::Directory);
                }
            }
        }
        Ok(names)
    }

    fn link(&self, path: &str) -> Option<String> {
        let target = self.tree.link(path)?;
        self.copy
            .borrow_mut()
            .insert(path, Entry::Link(target.clone()));
        Some(target)
    }

    fn may_open(&self, path: &str) -> bool {
        let permitted = self.tree.may_open(path);
        // A forbidden device is recorded as `dev/null`. A capture with that file treats every
        // missing device as forbidden.
        let recorded = if permitted { path } else { NULL_DEVICE };
        self.copy
            .borrow_mut()
            .insert(recorded, Entry::File(String::new()));
        permitted
    }

    fn ask_nvml(&self, gpus: &[PciAddress]) -> Option<Vec<NvmlGpu>> {
        let answers = self.tree.ask_nvml(gpus)?;
        let json = Entry::File(format!("{:#}\n", serde_json::json!(answers)));
        self.copy.borrow_mut().insert(nvml::CAPTURED, json);
        Some(answers)
    }
}
