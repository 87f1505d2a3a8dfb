//! The identity of a device, or of one partition of it.

use std::fmt;
use std::str::FromStr;

use crate::{Device, ParseError, PciAddress, Topology};

/// The identity of a device or of one partition of it, written `0000:3b:00.0` or `0000:3b:00.0/2`.
///
/// A GPU's index cannot identify it: each runtime numbers only the GPUs that are visible to it, and
/// in its own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    /// The device's address.
    pub pci: PciAddress,
    /// Which of its partitions, where it has several.
    pub partition: Option<u32>,
}

impl DeviceId {
    /// A machine's GPUs and GPU partitions, sorted by vendor, runtime index and address. Each comes
    /// with its PCI device.
    pub fn gpus(topology: &Topology) -> impl Iterator<Item = (Self, &Device)> {
        let mut gpus = Vec::new();
        for device in topology.devices().unwrap_or_default() {
            for (id, partition) in device.ids().zip(&device.partitions) {
                gpus.push((id, device, partition.index.unwrap_or(u32::MAX)));
            }
        }
        gpus.sort_by_key(|&(id, device, index)| (device.vendor, index, id));
        gpus.into_iter().map(|(id, device, _)| (id, device))
    }
}

impl Device {
    /// The id of each partition if the device has several, or else the device's own id.
    pub fn ids(&self) -> impl Iterator<Item = DeviceId> + use<> {
        let (pci, count) = (self.pci, self.partitions.len().max(1) as u32);
        (0..count).map(move |partition| DeviceId {
            pci,
            partition: (count > 1).then_some(partition),
        })
    }
}

impl From<PciAddress> for DeviceId {
    fn from(pci: PciAddress) -> Self {
        Self {
            pci,
            partition: None,
        }
    }
}

impl FromStr for DeviceId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let expected = "a PCI address such as 0000:3b:00.0, or 0000:3b:00.0/2 for a partition";
        let parse = || match text.split_once('/') {
            Some((pci, partition)) => Some(Self {
                pci: pci.parse().ok()?,
                partition: Some(partition.trim().parse().ok()?),
            }),
            None => text.parse::<PciAddress>().ok().map(Self::from),
        };
        parse().ok_or_else(|| ParseError::new(text, expected))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pci.fmt(f)?;
        self.partition
            .map_or(Ok(()), |partition| write!(f, "/{partition}"))
    }
}

crate::wire::serde_as_text!(DeviceId);
