//! The PCI devices that matter to placement: GPUs, accelerators, NICs and NVMe controllers.

use std::fmt;

use crate::wire::{Deserialize, Serialize};
use crate::{CpuSet, PciAddress, RdmaPort};

/// One PCI function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Its address, which is its identity.
    pub pci: PciAddress,
    /// Its kind, by PCI class. [`computes`](Self::computes) says whether it can run GPU jobs.
    pub kind: DeviceKind,
    /// The CPUs to which it is local; all of them where the firmware does not say.
    pub cpus: CpuSet,
    /// Its PCI class and subclass, such as `0x0302`.
    pub class: Option<u16>,
    /// Who made it.
    pub vendor: Option<Vendor>,
    /// The vendor's number for the product.
    pub product: Option<u16>,
    /// A GPU's product name, such as `NVIDIA H200`.
    pub model: Option<String>,
    /// The bridges above it, from the root port down.
    pub bridges: Vec<PciAddress>,
    /// What the kernel and the runtimes call it, such as `eth0`, `mlx5_0` or `cuda1`, sorted.
    pub names: Vec<String>,
    /// The GPUs that a compute runtime sees in it: one for a whole GPU, several for a partitioned
    /// one, and none for anything else.
    pub partitions: Vec<GpuPartition>,
    /// Whether it is a GPU that the reading process cannot use: its driver does not offer it, or a
    /// device cgroup, a container or the device file's mode forbids it. It then has no partitions.
    pub hidden: bool,
    /// The ports of a NIC's RDMA devices, sorted.
    pub rdma_ports: Vec<RdmaPort>,
    /// Whether it is a NIC with no port up, or one that is passed through to a virtual machine.
    pub down: bool,
    /// Whether it is an RDMA NIC too slow to be part of its machine's fabric.
    pub(crate) too_slow_for_fabric: bool,
}

impl Device {
    /// A device with no ids, names or bridges. A [`DeviceKind::Gpu`] starts with one partition.
    pub fn new(pci: PciAddress, kind: DeviceKind, cpus: CpuSet) -> Self {
        Self {
            pci,
            kind,
            cpus,
            class: None,
            vendor: None,
            product: None,
            model: None,
            bridges: Vec::new(),
            names: Vec::new(),
            partitions: vec![GpuPartition::default(); usize::from(kind == DeviceKind::Gpu)],
            hidden: false,
            rdma_ports: Vec::new(),
            down: false,
            too_slow_for_fabric: false,
        }
    }

    /// Whether it can be assigned to a task as a GPU.
    ///
    /// True for an MI300A, though its kind is `accel`, and for another vendor's accelerator on a
    /// machine without GPUs. False for the VGA chip of a server or virtual machine, for an
    /// integrated GPU beside a discrete one, and for a [`hidden`](Self::hidden) GPU.
    pub fn computes(&self) -> bool {
        !self.partitions.is_empty()
    }

    /// Whether it is a GPU on the processor's own package.
    pub fn is_integrated(&self) -> bool {
        let pci = self.pci;
        self.kind == DeviceKind::Gpu
            && match self.vendor {
                Some(Vendor::INTEL) => (pci.domain, pci.bus, pci.device) == (0, 0, 2),
                // AMD gives the graphics of its APUs product ids in ranges of their own.
                Some(Vendor::AMD) => {
                    matches!(self.product, Some(0x1100..=0x1fff | 0x9600..=0x99ff))
                }
                _ => false,
            }
    }

    /// Sets the model, unless `name` is empty or `Unknown`, which NVIDIA's driver reports for a GPU
    /// that it has not initialized yet.
    pub(crate) fn set_model(&mut self, name: &str) {
        if !["", "Unknown"].contains(&name.trim()) {
            self.model = Some(name.trim().to_owned());
        }
    }

    /// The PCI domain and bus of the root complex above it.
    pub(crate) fn root_bus(&self) -> (u32, u8) {
        let top = self.bridges.first().unwrap_or(&self.pci);
        (top.domain, top.bus)
    }

    /// The number of PCI bridges between two devices; `None` if they are below different root
    /// complexes, so that their traffic crosses the processor's own interconnect.
    pub fn bridges_to(&self, other: &Self) -> Option<usize> {
        let pairs = self.bridges.iter().zip(&other.bridges);
        let common = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        (self.root_bus() == other.root_bus())
            .then(|| self.bridges.len() + other.bridges.len() - 2 * common)
    }
}

/// One GPU as a compute runtime sees it: a whole device or a part of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct GpuPartition {
    /// Its number in the vendor's runtime when every GPU is visible: `N` in `cudaN`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u32>,
    /// Its UUID as that runtime takes it: NVIDIA's and AMD's start with `GPU-`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// The size of a MIG instance, such as `3g.20gb`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig_profile: Option<String>,
}

impl GpuPartition {
    /// Whether it is an instance of an NVIDIA GPU in MIG mode, whose UUID starts with `MIG-`.
    pub fn is_mig_instance(&self) -> bool {
        let uuid = self.uuid.as_deref().unwrap_or_default();
        self.mig_profile.is_some() || uuid.starts_with("MIG-")
    }
}

/// What a device is, by its PCI class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[derive(strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum DeviceKind {
    /// A display or 3D controller.
    Gpu,
    /// An accelerator or coprocessor.
    Accel,
    /// A network or fabric adapter.
    Nic,
    /// An NVMe controller.
    Storage,
}

/// A PCI vendor id. It prints as the vendor's name, or as four hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Vendor(pub u16);

impl Vendor {
    /// Amazon's NICs, ENA and EFA.
    pub const AMAZON: Self = Self(0x1d0f);
    /// AMD's graphics and Instinct devices.
    pub const AMD: Self = Self(0x1002);
    /// Cray's Slingshot NICs.
    pub const CRAY: Self = Self(0x17db);
    /// Intel.
    pub const INTEL: Self = Self(0x8086);
    /// Mellanox, whose id NVIDIA's NICs keep.
    pub const MELLANOX: Self = Self(0x15b3);
    /// NVIDIA's GPUs.
    pub const NVIDIA: Self = Self(0x10de);
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match *self {
            Self::AMD => "AMD",
            Self::INTEL => "Intel",
            Self::NVIDIA => "NVIDIA",
            Self(0x1077) => "QLogic",
            Self(0x144d) => "Samsung",
            Self(0x14e4) => "Broadcom",
            Self::MELLANOX => "Mellanox",
            Self::CRAY => "Cray",
            Self(0x1af4) => "virtio",
            Self::AMAZON => "Amazon",
            Self(id) => return f.pad(&format!("{id:04x}")),
        })
    }
}
