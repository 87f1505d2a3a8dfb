//! Queries NVIDIA's management library, which is loaded for one query and then unloaded.

use std::ffi::OsStr;

use nvml_wrapper::{Device, Nvml};
use pinfold_topo_model::PciAddress;
use pinfold_topo_model::sysfs::{MigInstance, NvLink, NvmlGpu};

/// Twice the links of a Blackwell GPU. NVML gives an error for a link that does not exist.
const MAX_LINKS: u32 = 36;
const MIG_ENABLED: u32 = 1;

/// `None` without the library or its driver. A GPU that NVML does not know is left out.
pub(crate) fn ask(library: &OsStr, gpus: &[PciAddress]) -> Option<Vec<NvmlGpu>> {
    let nvml = Nvml::builder().lib_path(library).init().ok()?;
    let describe = |&pci: &PciAddress| {
        let gpu = nvml.device_by_pci_bus_id(pci.to_string()).ok()?;
        Some(NvmlGpu {
            pci,
            name: gpu.name().ok(),
            links: links(&gpu),
            instances: instances(&gpu),
        })
    };
    Some(gpus.iter().filter_map(describe).collect())
}

fn links(gpu: &Device) -> Vec<NvLink> {
    let links = (0..MAX_LINKS).map(|number| gpu.link_wrapper_for(number));
    let active = links.filter(|link| link.is_active().unwrap_or(false));
    // The wrapper's `remote_device_type` discards NVML's answer, so only the address is asked for.
    active
        .map(|link| NvLink {
            remote: (link.remote_pci_info().ok()).and_then(|remote| remote.bus_id.parse().ok()),
            version: link.version().ok(),
        })
        .collect()
}

fn instances(gpu: &Device) -> Option<Vec<MigInstance>> {
    gpu.mig_mode()
        .ok()
        .filter(|mode| mode.current == MIG_ENABLED)?;
    // A slot is empty if its instance was destroyed, or this process may not use it.
    let instance = |slot| {
        let instance = gpu.mig_device_by_index(slot).ok()?;
        Some(MigInstance {
            name: instance.name().unwrap_or_default(),
            uuid: Some(instance.uuid().ok()?),
        })
    };
    let slots = gpu.mig_device_count().unwrap_or(0);
    Some((0..slots).filter_map(instance).collect())
}
