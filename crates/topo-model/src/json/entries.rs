//! The entries of the lists in our JSON.

use serde::{Deserialize, Serialize};

use super::list::List;
use crate::{
    CpuSet, Device, DeviceKind, Domain, GpuPartition, PciAddress, RdmaPort, Vendor, limits,
};

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub(super) struct DomainEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) id: Option<u32>,
    /// A cpulist of OS ids.
    // Kept as text until the entry is checked: `0-65535` parses to 8 KiB, so a small file of many
    // such entries could otherwise fill memory.
    pub(super) cpus: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bytes: Option<u64>,
}

impl DomainEntry {
    pub(super) fn new(domain: &Domain) -> Self {
        Self {
            id: domain.os_id,
            cpus: domain.cpus.to_string(),
            bytes: domain.bytes,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub(super) struct KindEntry {
    pub(super) cpus: CpuSet,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub(super) struct DeviceEntry {
    pci: PciAddress,
    kind: DeviceKind,
    cpus: CpuSet,
    #[serde(skip_serializing_if = "Option::is_none")]
    class: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vendor: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    product: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[serde(default, skip_serializing_if = "List::is_empty")]
    bridges: List<PciAddress, { limits::DEPTH }>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    computes: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<GpuPartition>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    hidden: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rdma_ports: Vec<RdmaPort>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    down: bool,
}

impl DeviceEntry {
    pub(super) fn new(device: Device) -> Self {
        Self {
            computes: Some(device.computes()),
            pci: device.pci,
            kind: device.kind,
            cpus: device.cpus,
            class: device.class.map(Hex),
            vendor: device.vendor.map(|vendor| Hex(vendor.0)),
            product: device.product.map(Hex),
            model: device.model,
            bridges: List(device.bridges),
            names: device.names,
            partitions: device.partitions,
            hidden: device.hidden,
            rdma_ports: device.rdma_ports,
            down: device.down,
        }
    }

    pub(super) fn into_device(mut self) -> Device {
        let by_default = self.kind == DeviceKind::Gpu || !self.partitions.is_empty();
        if !self.computes.unwrap_or(by_default) {
            self.partitions.clear();
        } else if self.partitions.is_empty() {
            self.partitions.push(GpuPartition::default());
        }
        self.names.sort();
        Device {
            pci: self.pci,
            kind: self.kind,
            cpus: self.cpus,
            class: self.class.map(|class| class.0),
            vendor: self.vendor.map(|vendor| Vendor(vendor.0)),
            product: self.product.map(|product| product.0),
            model: self.model,
            bridges: self.bridges.0,
            names: self.names,
            partitions: self.partitions,
            hidden: self.hidden,
            rdma_ports: self.rdma_ports,
            down: self.down,
            too_slow_for_fabric: false,
        }
    }
}

/// A PCI id, written as `lspci -n` writes it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Hex(u16);

impl From<Hex> for String {
    fn from(id: Hex) -> Self {
        format!("{:04x}", id.0)
    }
}

impl TryFrom<String> for Hex {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        u16::from_str_radix(text.trim_start_matches("0x"), 16)
            .map(Self)
            .map_err(|_| format!("{text:?} is not a PCI id such as \"10de\""))
    }
}
