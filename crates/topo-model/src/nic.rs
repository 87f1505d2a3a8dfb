//! RDMA ports, and how to tell a fabric adapter from a plain NIC.

use std::collections::BTreeMap;

use crate::wire::{Deserialize, Serialize};
use crate::{Device, DeviceKind, Vendor};

/// InfiniBand, other fabrics such as Omni-Path, and InfiniBand's older class.
const FABRIC_CLASSES: [u16; 3] = [0x0207, 0x0208, 0x0c06];

/// The prefixes that drivers and udev give to the names of RDMA devices.
const RDMA_PREFIXES: [&str; 14] = [
    "bnxt_re", "efa_", "erdma_", "hfi1_", "hns_", "ionic_", "irdma", "iwp", "mana_", "mlx4_",
    "mlx5_", "qedr", "rdmap", "roce",
];

/// The nominal rate of a Slingshot NIC, which has no RDMA port to read a rate from.
const SLINGSHOT_MB_PER_S: u64 = 25_000;

/// One port of an RDMA device, which UCX and NCCL write as `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct RdmaPort {
    /// The RDMA device's name.
    pub device: String,
    /// The port's number, from 1.
    pub port: u32,
    /// Whether it is known not to be active.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub down: bool,
    /// The rate of its link in one direction, in MB/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mb_per_s: Option<u64>,
}

impl RdmaPort {
    /// `state` is the kernel's port state. Only ACTIVE (4) and ACTIVE_DEFER (5) carry traffic, so
    /// a port that has a link but no subnet manager yet counts as down.
    pub(crate) fn new(device: &str, port: u32, state: Option<u32>) -> Self {
        const ACTIVE: [u32; 2] = [4, 5];
        Self {
            device: device.to_owned(),
            port,
            down: state.is_some_and(|state| !ACTIVE.contains(&state)),
            mb_per_s: None,
        }
    }
}

impl Device {
    /// Whether it is a NIC with an RDMA or fabric function: InfiniBand, RoCE, iWARP, EFA,
    /// Slingshot or Omni-Path. If the source lists no such function, the PCI ids decide.
    ///
    /// False for a NIC that is at most half as fast as the machine's main NICs. Many management
    /// ports speak RoCE, and a rank that used one could not reach the ranks on InfiniBand.
    pub fn is_fabric(&self) -> bool {
        let by_ids = match self.vendor {
            Some(Vendor::CRAY) => true,
            // A ConnectX that shows only an Ethernet interface has RDMA off, or is in a bond.
            Some(Vendor::MELLANOX) => self.names.iter().all(|name| name.starts_with("ib")),
            Some(Vendor::AMAZON) => matches!(self.product, Some(0xefa0..=0xefaf)),
            _ => false,
        };
        let by_class = self
            .class
            .is_some_and(|class| FABRIC_CLASSES.contains(&class));
        let by_function = !self.rdma_ports.is_empty() || self.cxi_name().is_some();
        self.kind == DeviceKind::Nic
            && (by_function || by_class || by_ids)
            && !self.too_slow_for_fabric
    }

    /// The rate of its fastest port that is up.
    fn mb_per_s(&self) -> Option<u64> {
        let up = self.rdma_ports.iter().filter(|port| !port.down);
        let is_slingshot = self.vendor == Some(Vendor::CRAY) || self.cxi_name().is_some();
        let nominal = (is_slingshot && !self.down).then_some(SLINGSHOT_MB_PER_S);
        up.filter_map(|port| port.mb_per_s).max().or(nominal)
    }

    /// Its name as a Slingshot device, such as `cxi0`.
    pub fn cxi_name(&self) -> Option<&str> {
        let mut names = self.names.iter().map(String::as_str);
        names.find(|name| name.starts_with("cxi"))
    }

    /// Makes `rdma_ports`, `down` and `names` consistent. If the source lists no ports, as a file
    /// written by hand may not, each name such as `mlx5_0` gets a port 1.
    pub(crate) fn normalize_ports(&mut self) {
        if self.kind != DeviceKind::Nic {
            self.rdma_ports.clear();
            self.down = false;
            return;
        }
        if self.rdma_ports.is_empty() {
            let is_rdma =
                |name: &&String| RDMA_PREFIXES.iter().any(|start| name.starts_with(start));
            let names = self.names.iter().filter(is_rdma);
            self.rdma_ports = names.map(|name| RdmaPort::new(name, 1, None)).collect();
        }
        self.rdma_ports.sort();
        self.down |= !self.rdma_ports.is_empty() && self.rdma_ports.iter().all(|port| port.down);
        for port in &mut self.rdma_ports {
            port.down |= self.down;
            self.names.push(port.device.clone());
        }
        self.names.sort();
        self.names.dedup();
    }
}

/// Marks the NICs that are at most half as fast as the main ones. The main rate is the one whose
/// NICs have the most bandwidth in sum, so one fast storage port does not displace eight others.
pub(crate) fn mark_too_slow_for_fabric(devices: &mut [Device]) {
    let mut sums: BTreeMap<u64, u64> = BTreeMap::new();
    for rate in devices.iter().filter_map(Device::mb_per_s) {
        let sum = sums.entry(rate).or_default();
        *sum = sum.saturating_add(rate);
    }
    let main = sums.into_iter().max_by_key(|&(_, sum)| sum);
    let half = main.map(|(rate, _)| rate / 2);
    for device in devices {
        device.too_slow_for_fabric = device.mb_per_s().is_some_and(|rate| Some(rate) <= half);
    }
}
