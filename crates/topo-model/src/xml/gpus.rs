//! What hwloc's XML says of GPUs beside the tree of buses: models, MIG instances, and which objects
//! stand for which GPU in a matrix.

use std::collections::BTreeMap;

use super::attributes::Attributes;
use crate::link::Peer;
use crate::{Device, DeviceKind, GpuPartition, PciAddress};

/// The `<info>` with a function's name in the PCI database. We write a GPU's model there.
pub(super) const PCI_NAME: &str = "PCIDevice";
/// Our own OS device for a partition that no runtime's name stands for, and its `<info>`, which
/// holds the partition as JSON.
pub(super) const PARTITION: &str = "PinfoldPartition";

#[derive(Default)]
pub(super) struct Gpus {
    /// The function that each open I/O object is or lies in.
    open: Vec<Option<PciAddress>>,
    /// By `gp_index`.
    objects: BTreeMap<u64, Object>,
    notes: BTreeMap<PciAddress, Notes>,
}

enum Object {
    Switch,
    /// A function, or an OS device in it with this name.
    In(PciAddress, String),
}

#[derive(Default)]
struct Notes {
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
                Object::In(pci, name.unwrap_or_default().to_owned())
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
        let notes = self.notes.entry(pci).or_default();
        let value = attributes.text("value")?.unwrap_or_default();
        if key == PARTITION {
            let partition = serde_json::from_str(&value);
            let partition = partition.map_err(|_| format!("{PARTITION} holds no partition"))?;
            notes.partitions.push(partition);
        } else if !value.trim().is_empty() && !value.starts_with("gfx") {
            // A runtime's name comes after the database's, and is better, unless it is only that
            // of AMD's instruction set.
            notes.model = Some(value);
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.open.pop();
    }

    pub(super) fn describe(&mut self, devices: &mut [Device]) {
        for device in devices {
            if let Some(notes) = self.notes.remove(&device.pci)
                && matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accel)
            {
                device.set_model(&notes.model.unwrap_or_default());
                if !notes.partitions.is_empty() {
                    (device.partitions, device.hidden) = (notes.partitions, false);
                    device.names.retain(|name| !name.starts_with(PARTITION));
                }
            }
        }
    }

    /// What the object with this `gp_index` stands for, among `devices` by address.
    pub(super) fn peer(&self, number: u64, devices: &[Device]) -> Option<Peer> {
        let Object::In(pci, name) = self.objects.get(&number)? else {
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
