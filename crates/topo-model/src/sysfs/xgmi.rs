//! AMD's xGMI links, from the kernel's compute driver.

use std::collections::BTreeMap;

use super::files::{Files, field};
use super::gpus::KFD_NODES;
use crate::{Device, DeviceId, Link, Vendor};

/// An io_link's `type`.
const XGMI: u64 = 11;
/// The `weight` of one hop. The driver also lists GPUs that are only reached through others, at a
/// multiple of this.
const HOP_WEIGHT: u64 = 15;
/// The `weight` between partitions of one GPU.
const INSIDE_WEIGHT: u64 = 13;
/// The `weight` between partitions of two GPUs: out of one, across, and into the other.
const ACROSS_WEIGHT: u64 = INSIDE_WEIGHT + HOP_WEIGHT + INSIDE_WEIGHT;
/// The bandwidth of one link of an MI200. It is assumed where the driver gives none: between
/// partitions of two GPUs, and on GPUs before the MI200.
const NOMINAL_MB_PER_S: u64 = 50_000;

/// `nodes` has the KFD node of each AMD GPU, by ROCm's index.
pub(super) fn read(files: &Files<'_>, nodes: &[u32], devices: &[Device]) -> Vec<Link> {
    let mut gpus: BTreeMap<u64, DeviceId> = BTreeMap::new();
    for device in devices {
        for (id, partition) in device.ids().zip(&device.partitions) {
            let index = partition
                .index
                .filter(|_| device.vendor != Some(Vendor::INTEL));
            let node = index.and_then(|index| nodes.get(index as usize));
            gpus.extend(node.map(|&node| (node.into(), id)));
        }
    }
    let mut links = Vec::new();
    for (node, &from) in gpus.iter().filter(|_| gpus.len() > 1) {
        let directory = format!("{KFD_NODES}/{node}/io_links");
        let link = |name: String| {
            let properties = files.text(&format!("{directory}/{name}/properties"))?;
            let number = |key| field(&properties, key)?.parse::<u64>().ok();
            let to = *gpus.get(&number("node_to")?)?;
            let is_direct = matches!(number("weight")?, 0..=HOP_WEIGHT | ACROSS_WEIGHT);
            let given = number("max_bandwidth").filter(|&bandwidth| bandwidth > 0);
            (number("type")? == XGMI && is_direct).then_some(Link {
                between: [from, to],
                mb_per_s: given.unwrap_or(NOMINAL_MB_PER_S),
            })
        };
        links.extend(
            files
                .list(&directory)
                .into_iter()
                .flatten()
                .filter_map(link),
        );
    }
    links
}
