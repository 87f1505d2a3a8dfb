//! Machines to test with.

use std::fs;

use pinfold_topo_model::sysfs::{Entry, Snapshot};
use pinfold_topo_model::{CpuSet, Devices, Level, MaskStyle, ReadError, Topology};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/machines");
pub(crate) const CPU: &str = "sys/devices/system/cpu";
pub(crate) const NODE: &str = "sys/devices/system/node";

pub(crate) fn fixture(file: &str) -> Topology {
    fs::read_to_string(format!("{FIXTURES}/{file}"))
        .unwrap()
        .parse()
        .unwrap()
}

pub(crate) fn fixtures() -> Vec<(String, Topology)> {
    let names = fs::read_dir(FIXTURES)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let machines: Vec<_> = names.map(|name| (name.clone(), fixture(&name))).collect();
    assert!(machines.len() >= 12);
    machines
}

pub(crate) fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// A level's cpulists in logical order, with spaces between them.
pub(crate) fn level(topology: &Topology, level: Level) -> String {
    joined(topology.domains(level).iter().map(|domain| &domain.cpus))
}

pub(crate) fn joined(items: impl IntoIterator<Item: ToString>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Builds a `sys/` and `proc/` as a kernel would show them. Sets are separated by spaces.
#[derive(Clone, Default)]
pub(crate) struct Tree(pub(crate) Snapshot);

impl Tree {
    pub(crate) fn online(cpus: &str) -> Self {
        Self::default()
            .each(cpus, "online", "1")
            .file(&format!("{CPU}/online"), cpus)
    }

    pub(crate) fn file(mut self, path: &str, text: &str) -> Self {
        self.0.insert(path, Entry::File(format!("{text}\n")));
        self
    }

    pub(crate) fn link(mut self, path: &str, target: &str) -> Self {
        self.0.insert(path, Entry::Link(target.into()));
        self
    }

    /// Gives each of `cpus` a file.
    pub(crate) fn each(self, cpus: &str, name: &str, text: &str) -> Self {
        set(cpus).iter().fold(self, |tree, cpu| {
            tree.file(&format!("{CPU}/cpu{cpu}/{name}"), text)
        })
    }

    /// Writes each CPU's set to `topology/{name}`: as a list if `name` ends in `list`, else as a
    /// mask.
    pub(crate) fn siblings(self, name: &str, sets: &str) -> Self {
        sets.split(' ').fold(self, |tree, cpus| {
            let text = if name.ends_with("list") {
                cpus.into()
            } else {
                set(cpus).to_mask(MaskStyle::Kernel)
            };
            tree.each(cpus, &format!("topology/{name}"), &text)
        })
    }

    /// `what` is the level, the type and the size, such as `1 Data 32K`.
    pub(crate) fn caches(self, index: u32, what: &str, sets: &str) -> Self {
        sets.split(' ').fold(self, |tree, cpus| {
            let files = ["level", "type", "size", "shared_cpu_list"]
                .into_iter()
                .zip(what.split(' ').chain([cpus]));
            files.fold(tree, |tree, (name, text)| {
                tree.each(cpus, &format!("cache/index{index}/{name}"), text)
            })
        })
    }

    pub(crate) fn node(self, id: u32, cpus: &str, kibibytes: u64, distances: &str) -> Self {
        self.node_file(id, "cpulist", cpus)
            .node_file(
                id,
                "meminfo",
                &format!("Node {id} MemTotal:  {kibibytes} kB"),
            )
            .node_file(id, "distance", distances)
    }

    pub(crate) fn node_file(self, id: u32, name: &str, text: &str) -> Self {
        self.file(&format!("{NODE}/node{id}/{name}"), text)
    }

    /// `path` runs from the root complex to the device; `ids` are its class, vendor and product.
    pub(crate) fn device(self, path: &str, ids: &str) -> Self {
        let address = path.rsplit('/').next().unwrap();
        let tree = self.link(
            &format!("sys/bus/pci/devices/{address}"),
            &format!("../../../devices/{path}"),
        );
        let files = ["class", "vendor", "device"]
            .into_iter()
            .zip(ids.split(' '));
        files.fold(tree, |tree, (name, id)| {
            tree.file(&format!("sys/devices/{path}/{name}"), &format!("0x{id}"))
        })
    }

    pub(crate) fn try_read(&self) -> Result<Topology, ReadError> {
        Topology::from_sysfs(&self.0, None, Devices::Read)
    }

    /// Reads the machine, and requires its capture and its JSON to read the same.
    #[track_caller]
    pub(crate) fn read(&self) -> Topology {
        let topology = self.try_read().unwrap();
        let capture = Self(Snapshot::capture(&self.0, None).unwrap());
        assert_eq!(
            capture.try_read().unwrap().description(),
            topology.description()
        );
        assert_eq!(
            Topology::from_json(&topology.to_json())
                .unwrap()
                .description(),
            topology.description()
        );
        topology
    }
}
