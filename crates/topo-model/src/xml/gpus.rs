//! Reads GPUs' models and MIG instances from hwloc's XML, and finds the GPU that each row of a
//! matrix of links refers to.

use std::collections::BTreeMap;

use super::attributes::Attributes;
use crate::link::Peer;
use crate::{Device, DeviceKind, GpuPartition, PciAddress};

/// The `<info>` with a function's name in the PCI database. We write a GPU's model there.
pub(super) const PCI_NAME: &str = "PCIDevice";
/// The name of our own OS device for a partition that has no name such as `rsmi1`. Its `<info>` of
/// the same name holds the partition as JSON.
pub(super) const PARTITION: &str = "PinfoldPartition";

#[derive(Default)]
pub(super) struct Gpus {
    /// For each open I/O object, the PCI function that it is or is part of.
    open: Vec<Option<PciAddress>>,
    /// By `gp_index`.
    objects: BTreeMap<u64, Object>,
    details: BTreeMap<PciAddress, Details>,
}

enum Object {
    Switch,
    /// A PCI function (with an empty name), or the OS device with this name in it.
    Function(PciAddress, String),
}

#[derive(Default)]
struct Details {
    model: Option<String>,
    partitions: Vec<GpuPartition>,
}

impl Gpus {
    pub(super) fn open(&mut self, kind: &str, attributes: &Attributes<'_>) {
        let function = match kind {
            "pcidev" => attributes.raw("pci_busid").and_then(|pci| pci.parse().ok()),
            "osdev" => self.open.last().copied().flatten(),
            _ => None,
        };
        self.open.push(function);
        if let (Some(pci), Ok(Some(number))) = (function, attributes.number("gp_index")) {
            let object = if attributes.raw("subtype") == Some("NVSwitch") {
                Object::Switch
            } else {
                let name = attributes.raw("name").filter(|_| kind == "osdev");
                Object::Function(pci, name.unwrap_or_default().to_owned())
            };
            self.objects.insert(number, object);
        }
    }

    pub(super) fn info(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        let (Some(&Some(pci)), Some(key @ (PCI_NAME | PARTITION | "GPUModel" | "LevelZeroModel"))) =
            (self.open.last(), attributes.raw("name"))
        else {
            return Ok(());
        };
        let details = self.details.entry(pci).or_default();
        let value = attributes.text("value")?.unwrap_or_default();
        if key == PARTITION {
            let partition = serde_json::from_str(&value);
            let partition = partition.map_err(|_| format!("{PARTITION} holds no partition"))?;
            details.partitions.push(partition);
        } else if !value.trim().is_empty() && !value.starts_with("gfx") {
            // The runtime's name comes later in the file than the PCI database's, and replaces it.
            // A name such as `gfx90a` is only AMD's instruction set, and is ignored.
            details.model = Some(value);
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.open.pop();
    }

    pub(super) fn describe(&mut self, devices: &mut [Device]) {
        for device in devices {
            if let Some(details) = self.details.remove(&device.pci)
                && matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accel)
            {
                device.set_model(&details.model.unwrap_or_default());
                if !details.partitions.is_empty() {
                    (device.partitions, device.hidden) = (details.partitions, false);
                    device.names.retain(|name| !name.starts_with(PARTITION));
                }
            }
        }
    }

    /// The device or switch that has this `gp_index`. `devices` is sorted by address.
    pub(super) fn peer(&self, number: u64, devices: &[Device]) -> Option<Peer> {
        let Object::Function(pci, name) = self.objects.get(&number)? else {
            return Some(Peer::Switch);
        };
        let device = &devices[devices.binary_search_by_key(pci, |own| own.pci).ok()?];
        let numbered = |prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
        let place = match (&device.partitions[..], numbered(PARTITION)) {
            ([] | [_], _) => 0,
            (_, Some(place)) => place as usize,
            (partitions, None) => {
                let index = Some(numbered("rsmi")?);
                partitions.iter().position(|own| own.index == index)?
            }
        };
        device.ids().nth(place).map(Peer::Device)
    }
}
