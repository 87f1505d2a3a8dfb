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

/// Collects the devices while the `Bridge`, `PCIDev` and `OSDev` objects are read.
#[derive(Default)]
pub(super) struct Pci {
    /// `None` until the first bridge or PCI function is seen.
    devices: Option<BTreeMap<PciAddress, Device>>,
    open: Vec<Open>,
    /// The OS devices of the PCI functions that are open.
    os_devices: Vec<OsDevice>,
    /// The number of functions with no class, or a missing or repeated address. hwloc loads such
    /// files, so they are no error.
    unusable: usize,
}

/// An I/O object whose end tag has not been read yet.
enum Open {
    Bridge(PciAddress),
    /// A PCI function, and the index in `os_devices` of its first OS device.
    Device(PciAddress, usize),
    /// An index in `os_devices`.
    OsDevice(usize),
    Other,
}

/// hwloc's object for a device's name in the kernel or a runtime, such as `eth0` or `cuda1`.
struct OsDevice {
    name: String,
    uuid: Option<String>,
    is_rdma: bool,
    ports: Vec<RdmaPort>,
}

impl OsDevice {
    fn rdma_ports(&self) -> Vec<RdmaPort> {
        if self.is_rdma && self.ports.is_empty() {
            return vec![RdmaPort::new(&self.name, 1, None)];
        }
        self.ports.clone()
    }
}

impl Pci {
    pub(super) fn open(
        &mut self,
        kind: &str,
        attributes: &Attributes<'_>,
        local_cpus: Option<&CpuSet>,
    ) -> Result<(), String> {
        let address = attributes
            .raw("pci_busid")
            .and_then(|address| address.parse().ok());
        if kind != "osdev" {
            self.devices.get_or_insert_default();
        }
        let open = match (kind, address, self.open.last()) {
            ("bridge", Some(address), _) => Open::Bridge(address),
            ("pcidev", ..) => self.function(address, attributes, local_cpus)?,
            ("osdev", _, Some(Open::Device(..) | Open::OsDevice(_))) => {
                let name = attributes.text("name")?.unwrap_or_default();
                let os_type = attributes.raw("osdev_type").and_then(|id| id.parse().ok());
                self.os_devices.push(OsDevice {
                    name,
                    uuid: None,
                    is_rdma: matches!(os_type, Some(OPENFABRICS | 48)),
                    ports: Vec::new(),
                });
                Open::OsDevice(self.os_devices.len() - 1)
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
        local_cpus: Option<&CpuSet>,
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
            ..Device::new(pci, kind, local_cpus.cloned().unwrap_or_default())
        };
        devices.insert(pci, device);
        Ok(Open::Device(pci, self.os_devices.len()))
    }

    pub(super) fn info(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        if let (Some(Open::Device(pci, _)), Some(devices)) = (self.open.last(), &mut self.devices)
            && let Some(device) = devices.get_mut(pci)
        {
            device.hidden |= attributes.raw("name") == Some(HIDDEN);
            device.down |= attributes.raw("name") == Some(DOWN);
        }
        if let Some(&Open::OsDevice(index)) = self.open.last() {
            let OsDevice {
                name, uuid, ports, ..
            } = &mut self.os_devices[index];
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
                    ports.extend(port.map(|port| RdmaPort::new(name, port, state)));
                }
                None => {}
            }
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        if let (Some(Open::Device(pci, first)), Some(devices)) =
            (self.open.pop(), &mut self.devices)
            && let Some(device) = devices.get_mut(&pci)
        {
            let os_devices = self.os_devices.split_off(first);
            if matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accel) {
                device.partitions = partitions(&os_devices, device.kind);
            }
            device.rdma_ports = os_devices.iter().flat_map(OsDevice::rdma_ports).collect();
            device.names = os_devices.into_iter().map(|device| device.name).collect();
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

/// Hides the GPUs that their vendor's management library did not list. NVML and ROCm SMI list every
/// GPU that the driver offers, regardless of variables such as `CUDA_VISIBLE_DEVICES`.
fn hide_unmanaged(devices: &mut [Device]) {
    for (vendor, library) in [(Vendor::NVIDIA, "nvml"), (Vendor::AMD, "rsmi")] {
        let is_listed = |device: &Device| device.names.iter().any(|name| name.starts_with(library));
        if devices.iter().any(is_listed) {
            // Our own XML writes no such name for an unused integrated GPU, which is not hidden.
            let unlisted = devices.iter_mut().filter(|device| {
                !is_listed(device) && !device.computes() && !device.is_integrated()
            });
            unlisted.for_each(|device| device.hidden |= device.vendor == Some(vendor));
        }
    }
}

/// The GPUs that runtimes reported on one PCI function.
fn partitions(os_devices: &[OsDevice], kind: DeviceKind) -> Vec<GpuPartition> {
    let numbered = |prefix: &str| -> Vec<GpuPartition> {
        let partition = |device: &OsDevice| {
            let index = device.name.strip_prefix(prefix)?.parse().ok()?;
            Some(GpuPartition {
                index: Some(index),
                uuid: device.uuid.clone(),
                mig_profile: None,
            })
        };
        let mut partitions: Vec<_> = os_devices.iter().filter_map(partition).collect();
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
        // The UUID is NVML's. The index is CUDA's, since NVML numbers GPUs in another order.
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
        // hwloc names the tiles of card 1 `ze1.0` and `ze1.1`. Level Zero numbers tiles across
        // cards, so with two tiles to a card these are 2 and 3.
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
            let is_opencl = |device: &OsDevice| device.name.starts_with("opencl");
            let opencl = kind == DeviceKind::Gpu && os_devices.iter().any(is_opencl);
            vec![GpuPartition::default(); usize::from(opencl)]
        }
    }
}
