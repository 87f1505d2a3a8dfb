//! Devices as jobs and plans name them.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{Device, DeviceId, DeviceKind, PciAddress, Topology};

use crate::JobSpec;

/// The kinds of device that a job can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum DeviceClass {
    /// A GPU or other accelerator, whatever its PCI class, or one partition of it.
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

    /// A machine's devices and partitions of this class.
    pub(crate) fn on(self, topology: &Topology) -> impl Iterator<Item = DeviceId> {
        let devices = topology.devices().unwrap_or_default().iter();
        devices.flat_map(move |device| self.ids(device))
    }

    /// The ids under which `device` can be assigned as this class: one per partition for a GPU.
    pub(crate) fn ids(self, device: &Device) -> impl Iterator<Item = DeviceId> + use<> {
        let count = match self {
            Self::Gpu => device.partitions.len(),
            Self::Nic => usize::from(device.kind == DeviceKind::Nic),
        };
        device.ids().take(count)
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

    /// Whether the task gets it as a GPU or as a NIC.
    pub fn class(&self) -> DeviceClass {
        if self.kind == DeviceKind::Nic {
            DeviceClass::Nic
        } else {
            DeviceClass::Gpu
        }
    }
}
