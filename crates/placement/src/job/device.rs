//! Devices as jobs and plans name them.

use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Device, DeviceId, DeviceKind, PciAddress, Topology};

use crate::JobSpec;

/// What a job can ask for by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceClass {
    /// Something to compute on, whatever its PCI class, or a partition of it.
    Gpu,
    /// A network or fabric adapter.
    Nic,
}

impl DeviceClass {
    /// A machine's GPUs and NICs.
    pub(crate) fn all_on(topology: &Topology) -> impl Iterator<Item = DeviceId> {
        Self::Gpu.on(topology).chain(Self::Nic.on(topology))
    }

    pub(crate) fn per_task(self, job: &JobSpec) -> Option<u32> {
        match self {
            Self::Gpu => job.gpus,
            Self::Nic => job.nics,
        }
    }

    /// What a machine has to give out of this class.
    pub(crate) fn on(self, topology: &Topology) -> impl Iterator<Item = DeviceId> {
        let devices = topology.devices().unwrap_or_default().iter();
        devices.flat_map(move |device| self.ids(device))
    }

    /// What a device has to give out of this class.
    pub(crate) fn ids(self, device: &Device) -> impl Iterator<Item = DeviceId> + use<> {
        let count = match self {
            Self::Gpu => device.partitions.len(),
            Self::Nic => usize::from(device.kind == DeviceKind::Nic),
        };
        device.ids().take(count)
    }
}

impl fmt::Display for DeviceClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "GPU",
            Self::Nic => "NIC",
        })
    }
}

/// A device, or one partition of it, that a task gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct AssignedDevice {
    /// Its address.
    pub pci: PciAddress,
    /// Its kind, by PCI class.
    pub kind: DeviceKind,
    /// Which of its partitions, where it has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
    /// Whether it is a fabric NIC, which other tasks and jobs may have too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fabric: bool,
}

impl AssignedDevice {
    /// Its identity.
    pub fn id(&self) -> DeviceId {
        DeviceId {
            pci: self.pci,
            partition: self.partition,
        }
    }

    /// What the task has it as.
    pub fn class(&self) -> DeviceClass {
        if self.kind == DeviceKind::Nic {
            DeviceClass::Nic
        } else {
            DeviceClass::Gpu
        }
    }
}
