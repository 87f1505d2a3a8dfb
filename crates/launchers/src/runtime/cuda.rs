//! How CUDA numbers GPUs. The whole GPUs that the process may open come first, and then one
//! instance of each GPU that is under MIG. The order is fastest first, or by PCI address under
//! `CUDA_DEVICE_ORDER=PCI_BUS_ID`.

use super::list::{OnRepeat, entries, select};
use super::{Gpu, VisibilityError};
use crate::variables::{Lookup, Variables, comma_list};

pub(super) const LIST: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const BY_ADDRESS: &str = "PCI_BUS_ID";

fn is_instance(gpu: &Gpu) -> bool {
    gpu.id.partition.is_some() || gpu.partition().is_some_and(|own| own.is_mig_instance())
}

fn numbered<'a>(gpus: &[Gpu<'a>], variable: Lookup) -> Result<Vec<Gpu<'a>>, VisibilityError> {
    let mut gpus = gpus.to_vec();
    let is_mixed = gpus
        .windows(2)
        .any(|pair| pair[0].device.product != pair[1].device.product);
    if variable(ORDER).is_some_and(|order| order == BY_ADDRESS) {
        gpus.sort_by_key(|gpu| gpu.id);
    } else if is_mixed && gpus.iter().any(|gpu| gpu.index().is_none()) {
        return Err(VisibilityError::UnknownOrder);
    }
    gpus.retain(|gpu| gpu.id.partition.unwrap_or(0) == 0);
    gpus.sort_by_key(is_instance);
    Ok(gpus)
}

pub(super) fn visible<'a>(
    gpus: &[Gpu<'a>],
    variable: Lookup,
) -> Result<Vec<Gpu<'a>>, VisibilityError> {
    let Some(list) = variable(LIST) else {
        return numbered(gpus, variable);
    };
    let has_index = entries(&list).any(|entry| entry.parse::<u32>().is_ok());
    let numbered = if has_index {
        numbered(gpus, variable)?
    } else {
        Vec::new()
    };
    select((LIST, &list), &numbered, gpus, OnRepeat::Fail)
}

/// A GPU's index in the order of PCI addresses, if CUDA and NVML agree on it. Frameworks look
/// indexes up in both. NVML counts a GPU under MIG at its address and CUDA counts it last, so they
/// disagree from the first such GPU on.
pub(super) fn index(gpus: &[Gpu], gpu: &Gpu) -> Option<usize> {
    let before = gpus.iter().filter(|other| other.id < gpu.id);
    (!is_instance(gpu) && !before.clone().any(is_instance)).then(|| before.count())
}

pub(super) fn make_visible(gpus: &[Gpu], wanted: &[Gpu], out: &mut Variables) {
    let indexes: Option<Vec<usize>> = wanted.iter().map(|gpu| index(gpus, gpu)).collect();
    let by_uuid = || comma_list(wanted.iter().filter_map(Gpu::uuid));
    out.set(LIST, indexes.map_or_else(by_uuid, comma_list));
    out.set(ORDER, BY_ADDRESS);
}
