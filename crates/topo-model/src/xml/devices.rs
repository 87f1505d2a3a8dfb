//! The bridges, PCI functions and OS devices of hwloc's XML.

use std::collections::BTreeMap;

use super::attributes::Attributes;
use crate::classify::{device_kind, mark_gpus};
use crate::{
    CpuSet, Description, Device, DeviceKind, GpuPartition, PciAddress, RdmaPort, Vendor, limits,
};

/// Our own `<info>`, with the MB/s of the port whose state comes before it.
pub(super) const PORT_RATE: &str = "PinfoldPortRate";

/// Our own `<info>` on a GPU that the exporting process could not open.
pub(super) const HIDDEN: &str = "PinfoldHidden";
/// Our own `<info>` on a NIC of which no port is up.
pub(super) const DOWN: &str = "PinfoldDown";
/// The `osdev_type` of an RDMA device in version 2. Version 3 has 48.
pub(super) const OPENFABRICS: u32 = 3;

#[derive(Default)]
pub(super) struct Pci {
    /// `None` until anything of PCI is seen.
    devices: Option<BTreeMap<PciAddress, Device>>,
    open: Vec<Open>,
    /// The names that runtimes gave the devices that are open.
    names: Vec<Name>,
    /// The functions that lack an address of their own or a class. hwloc loads such files.
    unusable: usize,
}

enum Open {
    Bridge(PciAddress),
    /// A device, and where its names start.
    Device(PciAddress, usize),
    Name(usize),
    Other,
}

struct Name {
    text: String,
    uuid: Option<String>,
    is_rdma: bool,
    ports: Vec<RdmaPort>,
}

impl Name {
    fn rdma_ports(&self) -> Vec<RdmaPort> {
        if self.is_rdma && self.ports.is_empty() {
            return vec![RdmaPort::new(&self.text, 1, None)];
        }
        self.ports.clone()
    }
}

impl Pci {
    pub(super) fn open(
        &mut self,
        kind: &str,
        attributes: &Attributes<'_>,
        near: Option<&CpuSet>,
    ) -> Result<(), String> {
        let address = attributes
            .raw("pci_busid")
            .and_then(|address| address.parse().ok());
        if kind != "osdev" {
            self.devices.get_or_insert_default();
        }
        let open = match (kind, address, self.open.last()) {
            ("bridge", Some(address), _) => Open::Bridge(address),
            ("pcidev", ..) => self.function(address, attributes, near)?,
            ("osdev", _, Some(Open::Device(..) | Open::Name(_))) => {
                let text = attributes.text("name")?.unwrap_or_default();
                let os_type = attributes.raw("osdev_type").and_then(|id| id.parse().ok());
                self.names.push(Name {
                    text,
                    uuid: None,
                    is_rdma: matches!(os_type, Some(OPENFABRICS | 48)),
                    ports: Vec::new(),
                });
                Open::Name(self.names.len() - 1)
            }
            _ => Open::Other,
        };
        self.open.push(open);
        Ok(())
    }

    fn function(
        &mut self,
        address: Option<PciAddress>,
        attributes: &Attributes<'_>,
        near: Option<&CpuSet>,
    ) -> Result<Open, String> {
        // As in "0302 [10de:2330] [10de:16c1] a1".
        let ids = attributes.raw("pci_type").unwrap_or_default();
        let mut ids = ids.split([' ', '[', ':', ']']).filter(|id| !id.is_empty());
        let mut next = || u16::from_str_radix(ids.next()?, 16).ok();
        let devices = self.devices.get_or_insert_default();
        let (Some(pci), Some(class)) = (address.filter(|pci| !devices.contains_key(pci)), next())
        else {
            self.unusable += 1;
            return Ok(Open::Other);
        };
        let (vendor, product) = (
            next().filter(|&id| id != 0 && id != u16::MAX),
            next().filter(|&id| id != 0),
        );
        let Some(kind) = device_kind(class, vendor.map(Vendor)) else {
            return Ok(Open::Other);
        };
        if devices.len() == limits::DEVICES {
            return Err(format!("past the limit of {} devices", limits::DEVICES));
        }
        let bridges = self.open.iter().filter_map(|open| match open {
            Open::Bridge(address) => Some(*address),
            _ => None,
        });
        let device = Device {
            class: Some(class),
            vendor: vendor.map(Vendor),
            product,
            bridges: bridges.collect(),
            partitions: Vec::new(),
            ..Device::new(pci, kind, near.cloned().unwrap_or_default())
        };
        devices.insert(pci, device);
        Ok(Open::Device(pci, self.names.len()))
    }

    pub(super) fn info(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        if let (Some(Open::Device(pci, _)), Some(devices)) = (self.open.last(), &mut self.devices)
            && let Some(device) = devices.get_mut(pci)
        {
            device.hidden |= attributes.raw("name") == Some(HIDDEN);
            device.down |= attributes.raw("name") == Some(DOWN);
        }
        if let Some(&Open::Name(index)) = self.open.last() {
            let Name {
                text, uuid, ports, ..
            } = &mut self.names[index];
            match attributes.raw("name") {
                Some("NVIDIAUUID" | "LevelZeroUUID") => *uuid = attributes.text("value")?,
                Some("AMDUUID") => {
                    let id = attributes
                        .raw("value")
                        .and_then(|id| u64::from_str_radix(id, 16).ok());
                    *uuid = id.filter(|&id| id != 0).map(|id| format!("GPU-{id:016x}"));
                }
                Some(PORT_RATE) => {
                    if let Some(port) = ports.last_mut() {
                        port.mb_per_s = attributes.number("value")?;
                    }
                }
                Some(key) => {
                    // As in "Port1State".
                    let port = key
                        .strip_prefix("Port")
                        .and_then(|key| key.strip_suffix("State")?.parse().ok());
                    let state = attributes.raw("value").and_then(|state| state.parse().ok());
                    ports.extend(port.map(|port| RdmaPort::new(text, port, state)));
                }
                None => {}
            }
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        if let (Some(Open::Device(pci, first_name)), Some(devices)) =
            (self.open.pop(), &mut self.devices)
            && let Some(device) = devices.get_mut(&pci)
        {
            let names = self.names.split_off(first_name);
            if matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accel) {
                device.partitions = partitions(&names, device.kind);
            }
            device.rdma_ports = names.iter().flat_map(Name::rdma_ports).collect();
            device.names = names.into_iter().map(|name| name.text).collect();
            device.names.sort();
        }
    }

    pub(super) fn finish(self, facts: &mut Description) {
        facts.devices = self.devices.map(|devices| devices.into_values().collect());
        let devices = facts.devices.as_deref_mut().unwrap_or_default();
        hide_unmanaged(devices);
        mark_gpus(devices);
        if self.unusable > 0 {
            facts.dropped.push(format!(
                "PCI functions without a class or an address of their own: {}",
                self.unusable
            ));
        }
    }
}

/// A vendor's management library lists every GPU that its driver offers, whatever the variables say.
fn hide_unmanaged(devices: &mut [Device]) {
    for (vendor, library) in [(Vendor::NVIDIA, "nvml"), (Vendor::AMD, "rsmi")] {
        let is_listed = |device: &Device| device.names.iter().any(|name| name.starts_with(library));
        if devices.iter().any(is_listed) {
            // Our own XML has no such name for an integrated GPU that is not handed out.
            let unlisted = devices.iter_mut().filter(|device| {
                !is_listed(device) && !device.computes() && !device.is_integrated()
            });
            unlisted.for_each(|device| device.hidden |= device.vendor == Some(vendor));
        }
    }
}

/// The GPUs that runtimes reported on one PCI function.
fn partitions(names: &[Name], kind: DeviceKind) -> Vec<GpuPartition> {
    let numbered = |prefix: &str| -> Vec<GpuPartition> {
        let partition = |name: &Name| {
            let index = name.text.strip_prefix(prefix)?.parse().ok()?;
            Some(GpuPartition {
                index: Some(index),
                uuid: name.uuid.clone(),
                mig_profile: None,
            })
        };
        let mut partitions: Vec<_> = names.iter().filter_map(partition).collect();
        partitions.sort_by_key(|partition| partition.index);
        partitions
    };
    let (cuda, nvml, rsmi, level_zero) = (
        numbered("cuda"),
        numbered("nvml"),
        numbered("rsmi"),
        numbered("ze"),
    );
    match (&cuda[..], &nvml[..], &level_zero[..]) {
        // NVML knows the UUID, but counts in an order of its own.
        ([] | [_], [managed], _) => {
            let index = cuda.first().and_then(|gpu| gpu.index);
            vec![GpuPartition {
                index,
                ..managed.clone()
            }]
        }
        ([_, ..], _, _) => cuda,
        _ if !rsmi.is_empty() => rsmi,
        (_, _, [_, _, ..]) => level_zero,
        // Level Zero shows each tile of a card as a device, and counts across cards.
        (
            _,
            _,
            [
                GpuPartition {
                    index: Some(card), ..
                },
            ],
        ) => {
            let mut tiles = numbered(&format!("ze{card}."));
            let before = card.checked_mul(tiles.len() as u32);
            tiles.iter_mut().for_each(|tile| {
                tile.index = before.and_then(|before| before.checked_add(tile.index?))
            });
            if tiles.is_empty() { level_zero } else { tiles }
        }
        _ => {
            // OpenCL also drives accelerators that are no GPUs.
            let opencl =
                kind == DeviceKind::Gpu && names.iter().any(|name| name.text.starts_with("opencl"));
            vec![GpuPartition::default(); usize::from(opencl)]
        }
    }
}
