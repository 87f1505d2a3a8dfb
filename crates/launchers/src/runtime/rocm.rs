//! ROCr counts GPUs in the order of the kernel's compute driver, integrated ones included. HIP and
//! OpenCL count within what ROCr shows: with ROCr's `2,3`, HIP's `0` is GPU 2.

use super::list::{OnRepeat, indexes, select};
use super::{Gpu, GpuGroup, VisibilityError, cuda};
use crate::variables::{Lookup, Variables, comma_list};

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";

pub(super) fn numbered<'a>(group: &GpuGroup<'a>) -> Vec<Gpu<'a>> {
    let mut gpus = group.gpus.clone();
    for &integrated in &group.integrated {
        // An integrated GPU has the first index that the other GPUs skip. If they have no indexes,
        // it goes by its PCI address.
        let comes_later = |(place, gpu): (usize, &Gpu)| match gpu.index() {
            Some(index) => index > place,
            None => gpu.id > integrated.id,
        };
        let place = gpus.iter().enumerate().position(comes_later);
        gpus.insert(place.unwrap_or(gpus.len()), integrated);
    }
    gpus
}

pub(super) fn visible<'a>(
    group: &GpuGroup<'a>,
    variable: Lookup,
) -> Result<Vec<Gpu<'a>>, VisibilityError> {
    let mut gpus = numbered(group);
    let rocr = variable(ROCR);
    if let Some(list) = &rocr {
        gpus = select((ROCR, list), &gpus, &gpus, OnRepeat::EndList)?;
    }
    // HIP reads `CUDA_VISIBLE_DEVICES` if its own variable is not set.
    let mut lists = [HIP, cuda::LIST].into_iter();
    let Some((name, list)) = lists.find_map(|name| Some((name, variable(name)?))) else {
        return Ok(gpus);
    };
    match select((name, &list), &gpus, &gpus, OnRepeat::Skip) {
        // A launcher that does not know the vendor writes the same list into every variable.
        // Applying `2,3` within ROCr's `2,3` would hide both GPUs, so apply it only once.
        Ok(within) if within.len() < gpus.len() && rocr.as_ref() == Some(&list) => Ok(gpus),
        // The list has UUIDs of the machine's NVIDIA GPUs, and so names none of AMD's.
        Err(_) if name == cuda::LIST && group.machine_has_cuda => Ok(Vec::new()),
        within => within,
    }
}

/// Frameworks refuse `ROCR_VISIBLE_DEVICES` together with the other lists, and some refuse it even
/// alone. So it is set only for a job that inherited it without `HIP_VISIBLE_DEVICES`. Such a job
/// may not use HIP at all.
pub(super) fn make_visible(
    group: &GpuGroup,
    wanted: &[Gpu],
    inherited: Lookup,
    out: &mut Variables,
) {
    let numbered = numbered(group);
    let list = match &indexes(&numbered, wanted)[..] {
        // Older versions of HIP treat an empty list as unset, and would show every GPU.
        [] => "-1".to_owned(),
        indexes => comma_list(indexes),
    };
    let within_rocr = [HIP, OPENCL, cuda::LIST].into_iter();
    let within_rocr = within_rocr.filter(|&name| name != cuda::LIST || !group.machine_has_cuda);
    if inherited(ROCR).is_some() && inherited(HIP).is_none() && !group.machine_has_cuda {
        out.set(ROCR, list);
        within_rocr.for_each(|name| out.remove(name, comma_list(0..wanted.len())));
    } else {
        within_rocr.for_each(|name| out.set(name, &list));
        out.remove(ROCR, comma_list(0..numbered.len()));
    }
}
