//! Writes version 2 of hwloc's XML, which every hwloc from 2.0 on reads.

mod gpus;

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use quick_xml::escape::escape;

use super::confinement;
use super::devices::{DOWN, HIDDEN, OPENFABRICS, PORT_RATE};
use super::tree::{self, Object};
use crate::{
    CpuSet, Device, DeviceId, DeviceKind, Domain, Level, MaskStyle, MemoryKind, Node, NodeSet,
    PciAddress, Topology, Vendor,
};

pub(super) struct Document<'a>(pub(super) &'a Topology);

impl Display for Document<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(f, r#"<!DOCTYPE topology SYSTEM "hwloc2.dtd">"#)?;
        let objects = tree::build(self.0);
        let mut writer = Writer {
            f,
            topology: self.0,
            objects: &objects,
            depth: 0,
            written: 0,
            gpus: BTreeMap::new(),
        };
        writer.open(r#"topology version="2.0""#)?;
        writer.object(0, &NodeSet::new())?;
        writer.distances()?;
        writer.links()?;
        writer.kinds()?;
        writer.close("topology")
    }
}

struct Writer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    topology: &'a Topology,
    objects: &'a [Object<'a>],
    depth: usize,
    /// The number of objects written so far, which is also the last one's `gp_index`.
    written: usize,
    /// How a matrix refers to each device and partition, such as `OSDev:12`.
    gpus: BTreeMap<DeviceId, String>,
}

impl Writer<'_, '_> {
    fn line(&mut self, text: impl Display) -> fmt::Result {
        writeln!(self.f, "{:1$}{text}", "", 2 * self.depth)
    }

    fn open(&mut self, tag: impl Display) -> fmt::Result {
        self.line(format_args!("<{tag}>"))?;
        self.depth += 1;
        Ok(())
    }

    fn close(&mut self, name: &str) -> fmt::Result {
        self.depth -= 1;
        self.line(format_args!("</{name}>"))
    }

    fn info(&mut self, name: &str, value: &str) -> fmt::Result {
        let value = escaped(value);
        self.line(format_args!(r#"<info name="{name}" value="{value}"/>"#))
    }

    fn open_object(&mut self, kind: &str, attributes: impl Display) -> fmt::Result {
        self.written += 1;
        let number = self.written;
        self.open(format_args!(
            r#"object type="{kind}" gp_index="{number}"{attributes}"#
        ))
    }

    fn object(&mut self, index: usize, above: &NodeSet) -> fmt::Result {
        let object = &self.objects[index];
        let (kind, mut attributes) = match object.domain {
            Some((level, domain)) => describe_domain(level, domain),
            None if index > 0 => ("Group", r#" kind="1001" subkind="0""#.to_owned()),
            None => {
                let cpus = self.topology.allowed_cpus().to_mask(MaskStyle::Hwloc);
                let nodes = self.topology.allowed_nodes().to_mask(MaskStyle::Hwloc);
                (
                    "Machine",
                    format!(r#" os_index="0" allowed_cpuset="{cpus}" allowed_nodeset="{nodes}""#),
                )
            }
        };
        attributes += &sets(object.cpus, &(above | &self.nodes_from(index)));
        self.open_object(kind, attributes)?;
        if index == 0 {
            for (name, value) in confinement::infos(self.topology) {
                self.info(name, &value)?;
            }
        }
        let mut above = above.clone();
        for node in &object.nodes {
            above.insert(node.id);
            self.node(node, object.cpus)?;
        }
        for &child in &object.children {
            self.object(child, &above)?;
        }
        self.root_complexes(&object.devices)?;
        self.close("object")
    }

    /// The nodes that are attached to an object or to any object below it.
    fn nodes_from(&self, index: usize) -> NodeSet {
        let mut nodes: NodeSet = self.objects[index]
            .nodes
            .iter()
            .map(|node| node.id)
            .collect();
        for &child in &self.objects[index].children {
            nodes |= &self.nodes_from(child);
        }
        nodes
    }

    fn node(&mut self, node: &Node, cpus: &CpuSet) -> fmt::Result {
        let subtype = node.kind.map(|kind| match kind {
            MemoryKind::Dram => "DRAM",
            MemoryKind::Hbm => "HBM",
            MemoryKind::Cxl => "CXL-DRAM",
            MemoryKind::Persistent => "NVM",
            MemoryKind::Gpu => "GPUMemory",
        });
        let attributes = [
            optional("os_index", Some(node.id)),
            sets(cpus, &node.id.into()),
            optional("subtype", subtype),
            optional("local_memory", node.bytes),
        ];
        self.open_object("NUMANode", attributes.concat())?;
        if !node.huge_pages.is_empty() {
            // Readers take the smallest size for the ordinary pages.
            let huge = node
                .huge_pages
                .iter()
                .map(|pool| pool.total.saturating_mul(pool.page_bytes));
            let count = huge.fold(node.bytes.unwrap_or(0), u64::saturating_sub) / 4096;
            self.line(format_args!(r#"<page_type size="4096" count="{count}"/>"#))?;
        }
        for pool in &node.huge_pages {
            self.line(format_args!(
                r#"<page_type size="{}" count="{}"/>"#,
                pool.page_bytes, pool.total
            ))?;
        }
        self.close("object")
    }

    fn root_complexes(&mut self, devices: &[&Device]) -> fmt::Result {
        let mut devices = devices.to_vec();
        devices.sort_by_key(|device| (device.root_bus(), &device.bridges, device.pci));
        for complex in devices.chunk_by(|a, b| a.root_bus() == b.root_bus()) {
            let buses = buses(complex, complex[0].root_bus());
            self.open_object(
                "Bridge",
                format_args!(r#" bridge_type="0-1" depth="0"{buses}"#),
            )?;
            self.bus(complex, 0)?;
            self.close("object")?;
        }
        Ok(())
    }

    /// Writes devices that have their first `depth` bridges in common.
    fn bus(&mut self, devices: &[&Device], depth: usize) -> fmt::Result {
        for branch in devices.chunk_by(|a, b| {
            a.bridges
                .get(depth)
                .is_some_and(|ours| b.bridges.get(depth) == Some(ours))
        }) {
            let Some(bridge) = branch[0].bridges.get(depth) else {
                self.device(branch[0])?;
                continue;
            };
            let below: &PciAddress = branch[0].bridges.get(depth + 1).unwrap_or(&branch[0].pci);
            let (level, buses) = (depth + 1, buses(branch, (below.domain, below.bus)));
            let function = function(*bridge, 0x0604, None, None);
            self.open_object(
                "Bridge",
                format_args!(r#" bridge_type="1-1" depth="{level}"{buses}{function}"#),
            )?;
            self.bus(branch, depth + 1)?;
            self.close("object")?;
        }
        Ok(())
    }

    fn device(&mut self, device: &Device) -> fmt::Result {
        let (usual_class, os_type) = match device.kind {
            DeviceKind::Gpu if device.computes() || device.hidden => (0x0302, 1),
            DeviceKind::Gpu => (0x0300, 1),
            DeviceKind::Accel => (0x1200, 5),
            DeviceKind::Nic => (0x0200, 2),
            DeviceKind::Storage => (0x0108, 0),
        };
        let class = device.class.unwrap_or(usual_class);
        self.open_object(
            "PCIDev",
            function(device.pci, class, device.vendor, device.product),
        )?;
        for (name, is_set) in [(HIDDEN, device.hidden), (DOWN, device.down)] {
            if is_set {
                self.info(name, "1")?;
            }
        }
        self.gpu(device)?;
        self.os_devices(device, os_type)?;
        self.close("object")
    }

    /// Writes an OS device for each of a device's names, with its RDMA ports or its UUID.
    fn os_devices(&mut self, device: &Device, os_type: u32) -> fmt::Result {
        // hwloc shows partitions only as OS devices with a runtime's name.
        let (prefix, key) = match device.vendor {
            Some(Vendor::AMD) => ("rsmi", "AMDUUID"),
            Some(Vendor::INTEL) => ("ze", "LevelZeroUUID"),
            _ => ("cuda", "NVIDIAUUID"),
        };
        let mut names: BTreeMap<String, Option<&str>> = device
            .names
            .iter()
            .map(|name| (name.clone(), None))
            .collect();
        let tiled = device.names.iter().any(|name| name.starts_with("ze"));
        for partition in device.partitions.iter().filter(|_| !tiled) {
            let managed = device
                .names
                .iter()
                .find(|name| name.starts_with("nvml"))
                .cloned();
            if let Some(name) = managed.or(partition.index.map(|index| format!("{prefix}{index}")))
            {
                names.insert(name, partition.uuid.as_deref());
            }
        }
        for (name, uuid) in names {
            let ports = device.rdma_ports.iter().filter(|port| port.device == name);
            let os_type = ports.clone().next().map_or(os_type, |_| OPENFABRICS);
            self.open_object(
                "OSDev",
                format_args!(r#" name="{}" osdev_type="{os_type}""#, escaped(&name)),
            )?;
            self.record_amd_partition(device, &name);
            for port in ports {
                let state = if port.down { "1" } else { "4" };
                self.info(&format!("Port{}State", port.port), state)?;
                if let Some(rate) = port.mb_per_s {
                    self.info(PORT_RATE, &rate.to_string())?;
                }
            }
            if let Some(uuid) = uuid {
                let uuid = if prefix == "rsmi" {
                    uuid.trim_start_matches("GPU-")
                } else {
                    uuid
                };
                self.info(key, uuid)?;
            }
            self.close("object")?;
        }
        Ok(())
    }

    fn distances(&mut self) -> fmt::Result {
        let topology = self.topology;
        let ids = || topology.nodes().iter().map(|node| node.id);
        let values = ids().flat_map(|from| ids().map(move |to| topology.distance(from, to)));
        let Some(values) = values.collect::<Option<Vec<u32>>>() else {
            return Ok(());
        };
        let ids: Vec<u32> = ids().map(|id| id.0).collect();
        let count = ids.len();
        self.open(format_args!(r#"distances2 type="NUMANode" nbobjs="{count}" kind="5" name="NUMALatency" indexing="os""#))?;
        for (element, numbers) in [("indexes", ids), ("u64values", values)] {
            for row in numbers.chunks(count) {
                self.row(
                    element,
                    row.iter().map(|number| format!("{number} ")).collect(),
                )?;
            }
        }
        self.close("distances2")
    }

    fn row(&mut self, element: &str, row: String) -> fmt::Result {
        let length = row.len();
        self.line(format_args!(
            r#"<{element} length="{length}">{row}</{element}>"#
        ))
    }

    fn kinds(&mut self) -> fmt::Result {
        let kinds = self.topology.cpu_kinds();
        for (rank, cpus) in kinds.iter().enumerate().filter(|_| kinds.len() > 1) {
            let cpus = cpus.to_mask(MaskStyle::Hwloc);
            self.line(format_args!(
                r#"<cpukind cpuset="{cpus}" forced_efficiency="{rank}"/>"#
            ))?;
        }
        Ok(())
    }
}

fn describe_domain(level: Level, domain: &Domain) -> (&'static str, String) {
    let cache = |depth, kind| {
        format!(
            r#" cache_size="{}" depth="{depth}" cache_type="{kind}""#,
            domain.bytes.unwrap_or(0)
        )
    };
    let (kind, attributes) = match level {
        Level::Thread => ("PU", String::new()),
        Level::Core => ("Core", String::new()),
        Level::L1 => ("L1Cache", cache(1, 1)),
        Level::L2 => ("L2Cache", cache(2, 0)),
        Level::L3 => ("L3Cache", cache(3, 0)),
        Level::Cluster => (
            "Group",
            r#" subtype="Cluster" kind="222" subkind="0""#.to_owned(),
        ),
        Level::Die => ("Die", String::new()),
        Level::Package => ("Package", String::new()),
        Level::Board | Level::Numa => (
            "Group",
            r#" subtype="Book" kind="110" subkind="0""#.to_owned(),
        ),
    };
    (kind, optional("os_index", domain.os_id) + &attributes)
}

fn optional(name: &str, value: Option<impl Display>) -> String {
    value
        .map(|value| format!(r#" {name}="{value}""#))
        .unwrap_or_default()
}

fn sets(cpus: &CpuSet, nodes: &NodeSet) -> String {
    let (cpus, nodes) = (
        cpus.to_mask(MaskStyle::Hwloc),
        nodes.to_mask(MaskStyle::Hwloc),
    );
    format!(
        r#" cpuset="{cpus}" complete_cpuset="{cpus}" nodeset="{nodes}" complete_nodeset="{nodes}""#
    )
}

/// The range of buses below a bridge, from `first` to the last that `devices` are on.
fn buses(devices: &[&Device], (domain, first): (u32, u8)) -> String {
    let last = devices
        .iter()
        .map(|device| device.pci.bus)
        .fold(first, u8::max);
    format!(r#" bridge_pci="{domain:04x}:[{first:02x}-{last:02x}]""#)
}

fn function(pci: PciAddress, class: u16, vendor: Option<Vendor>, product: Option<u16>) -> String {
    let (vendor, product) = (vendor.map_or(0, |vendor| vendor.0), product.unwrap_or(0));
    format!(
        r#" pci_busid="{pci}" pci_type="{class:04x} [{vendor:04x}:{product:04x}] [0000:0000] 00""#
    )
}

/// Escapes text for an attribute. Control characters are replaced, since XML cannot hold most.
fn escaped(name: &str) -> String {
    escape(name.replace(char::is_control, "\u{fffd}")).into_owned()
}
