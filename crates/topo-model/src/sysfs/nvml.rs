//! NVLinks and MIG instances, which only NVIDIA's management library knows.

use serde::{Deserialize, Serialize};

use super::devices;
use super::files::{Files, field};
use super::gpus::NVIDIA_GPUS;
use crate::link::{Fabric, Peer};
use crate::{Device, GpuPartition, Link, PciAddress, Vendor};

/// Where a capture keeps the library's answers. No kernel has this file.
pub(super) const CAPTURED: &str = "proc/driver/nvidia/pinfold-nvml.json";
pub(super) const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
/// The PCI class ("other bridge") and vendor of an NVSwitch.
const NVSWITCH: (u64, u64) = (0x0680, Vendor::NVIDIA.0 as u64);

/// What NVML says of a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvmlGpu {
    /// Its address.
    pub pci: PciAddress,
    /// Its product name.
    pub name: Option<String>,
    /// Its active links.
    pub links: Vec<NvLink>,
    /// The instances that the process may use, if the GPU is in MIG mode.
    pub instances: Option<Vec<MigInstance>>,
}

/// One active NVLink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvLink {
    /// The address of its far end. A switch may have none, or `ffffffff:ff:ff.0`.
    pub remote: Option<PciAddress>,
    /// NVML's number for its generation.
    pub version: Option<u32>,
}

/// One MIG instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigInstance {
    /// Its product name, such as `NVIDIA A100-SXM4-40GB MIG 3g.20gb`.
    pub name: String,
    /// Its UUID. It identifies the card, so a capture leaves it out.
    #[serde(skip_serializing)]
    pub uuid: Option<String>,
}

impl NvLink {
    /// The nominal rate. NVML's 7 is NVLink 5, since it also numbers versions 2.2 and 3.1.
    fn mb_per_s(&self) -> u64 {
        match self.version {
            Some(1) => 20_000,
            Some(7..) => 50_000,
            _ => 25_000,
        }
    }
}

/// Makes the instances of each GPU in MIG mode its partitions, and returns the other GPUs' links.
pub(super) fn read(files: &Files<'_>, devices: &mut [Device]) -> Vec<Link> {
    let is_nvidia = |device: &&Device| device.vendor == Some(Vendor::NVIDIA) && device.computes();
    let gpus = Vec::from_iter(devices.iter().filter(is_nvidia).map(|device| device.pci));
    let has_nothing_to_add = match gpus[..] {
        [] => true,
        [only] => !has_instances(files, only),
        _ => false,
    };
    if has_nothing_to_add {
        return Vec::new();
    }
    let captured = || files.check(CAPTURED, serde_json::from_str(&files.text(CAPTURED)?));
    let answers = files.ask_nvml(&gpus).or_else(captured).unwrap_or_default();

    let mut fabric = Fabric::default();
    let mut under_mig = Vec::new();
    for gpu in answers.into_iter().filter(|gpu| gpus.contains(&gpu.pci)) {
        let Some(device) = devices.iter_mut().find(|device| device.pci == gpu.pci) else {
            continue;
        };
        if let Some(name) = &gpu.name {
            device.set_model(name);
        }
        if let Some(instances) = gpu.instances {
            device.partitions = instances.into_iter().map(partition).collect();
            device.hidden = device.partitions.is_empty();
            under_mig.push(device.pci);
        }
        for link in gpu.links {
            fabric.add(gpu.pci.into(), peer(files, link.remote), link.mb_per_s());
        }
    }
    // An instance cannot use its GPU's links.
    let is_usable = |link: &Link| !link.between.iter().any(|id| under_mig.contains(&id.pci));
    fabric.into_links().filter(is_usable).collect()
}

/// Whether the driver lists MIG instances for a GPU. Only NVML knows their UUIDs.
fn has_instances(files: &Files<'_>, gpu: PciAddress) -> bool {
    let instances = || {
        let information = files.text(&format!("{NVIDIA_GPUS}/{gpu}/information"))?;
        let minor: u32 = field(&information, "Device Minor")?.parse().ok()?;
        files.list(&format!("{CAPABILITIES}/gpu{minor}/mig"))
    };
    instances().is_some_and(|names| !names.is_empty())
}

fn partition(instance: MigInstance) -> GpuPartition {
    let profile = instance.name.rsplit("MIG ").next().map(str::to_owned);
    GpuPartition {
        index: None,
        uuid: instance.uuid,
        mig_profile: profile,
    }
}

/// A virtual machine does not see the NVSwitches, so a far end that is not on the PCI bus is taken
/// for a switch. One that is on the bus but is no GPU, such as a POWER processor, is dropped later.
fn peer(files: &Files<'_>, remote: Option<PciAddress>) -> Peer {
    let on_the_bus = || {
        let directory = files.follow(devices::DIRECTORY, &remote?.to_string());
        let id = |file| files.hexadecimal(&format!("{directory}/{file}"));
        let (class, vendor) = (id("class")? >> 8, id("vendor")?);
        remote.filter(|_| (class, vendor) != NVSWITCH)
    };
    on_the_bus().map_or(Peer::Switch, |pci| Peer::Device(pci.into()))
}
