//! Writes GPUs' models, their links, and the partitions that have no name such as `rsmi1`.

use std::fmt;

use super::Writer;
use crate::xml::gpus::{PARTITION, PCI_NAME};
use crate::xml::links::{NVLINK, XGMI};
use crate::{Device, DeviceId, GpuPartition, Vendor, link};

impl Writer<'_, '_> {
    /// Writes the model and the unnamed partitions of the PCI function that was just opened.
    pub(super) fn gpu(&mut self, device: &Device) -> fmt::Result {
        let function = format!("PCIDev:{}", self.written);
        self.gpus.insert(device.pci.into(), function);
        if let Some(model) = &device.model {
            self.info(PCI_NAME, model)?;
        }
        let partitions = &device.partitions;
        let is_linked = || {
            let mut ends = self.topology.links().iter().flat_map(|link| link.between);
            ends.any(|id| id.pci == device.pci)
        };
        let is_unnamed = partitions.len() > 1
            && (partitions.iter().any(|partition| partition.index.is_none())
                || device.vendor != Some(Vendor::AMD) && is_linked());
        if !is_unnamed && !partitions.iter().any(GpuPartition::is_mig_instance) {
            return Ok(());
        }
        for (place, (id, partition)) in device.ids().zip(partitions).enumerate() {
            let attributes = format!(r#" name="{PARTITION}{place}" osdev_type="5""#);
            self.open_object("OSDev", attributes)?;
            self.gpus.insert(id, format!("OSDev:{}", self.written));
            self.info(PARTITION, &serde_json::json!(partition).to_string())?;
            self.close("object")?;
        }
        Ok(())
    }

    /// Records the OS device that was just opened for the matrix, if it is an AMD GPU's partition.
    pub(super) fn record_amd_partition(&mut self, device: &Device, name: &str) {
        let Some(Ok(index)) = name.strip_prefix("rsmi").map(str::parse) else {
            return;
        };
        let mut partitions = device.ids().zip(&device.partitions);
        if let Some((id, _)) = partitions.find(|(_, own)| own.index == Some(index)) {
            let object = format!("OSDev:{}", self.written);
            self.gpus.entry(id).or_insert(object);
        }
    }

    pub(super) fn links(&mut self) -> fmt::Result {
        let topology = self.topology;
        let links = topology.links();
        let mut ids = Vec::from_iter(link::linked(links));
        ids.retain(|id| self.gpus.contains_key(id));
        let Some(first) = ids.first() else {
            return Ok(());
        };
        let mut devices = topology.devices().unwrap_or_default().iter();
        let is_amd = devices.any(|own| own.pci == first.pci && own.vendor == Some(Vendor::AMD));
        let (name, count) = (if is_amd { XGMI } else { NVLINK }, ids.len());
        // Kind 25 is hwloc's flags FROM_OS (1), MEANS_BANDWIDTH (8) and HETEROGENEOUS_TYPES (16).
        self.open(format_args!(
            r#"distances2hetero nbobjs="{count}" kind="25" name="{name}""#
        ))?;
        let objects = ids.iter().map(|id| format!("{} ", self.gpus[id])).collect();
        self.row("indexes", objects)?;
        for &from in &ids {
            let bandwidth = |&to: &DeviceId| {
                let pair = [from.min(to), from.max(to)];
                let found = links.binary_search_by_key(&pair, |link| link.between);
                format!("{} ", found.map_or(0, |index| links[index].mb_per_s))
            };
            self.row("u64values", ids.iter().map(bandwidth).collect())?;
        }
        self.close("distances2hetero")
    }
}
