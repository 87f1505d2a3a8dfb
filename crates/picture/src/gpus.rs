//! The names of GPUs, and a short description of their links.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_launchers::gpu_indexes;
use pinfold_topo_model::{Device, DeviceId, Topology};

use crate::numbers::NumberList;
use crate::words::{self, address, join_abridged};

/// Such as `GPU 2 (NVIDIA H200, 0000:93:00.0)`, or only the id if the machine has no such GPU.
pub fn gpu_name(topology: &Topology, id: DeviceId) -> String {
    let gpus = Gpus::new(topology);
    match (gpus.index(id), gpus.model(id)) {
        (Some(index), Some(model)) => format!("GPU {index} ({model}, {id})"),
        (Some(index), None) => format!("GPU {index} ({id})"),
        (None, _) => id.to_string(),
    }
}

/// A device's model, or else its vendor and product id.
pub(crate) fn model(device: &Device) -> Option<String> {
    match (&device.model, device.vendor, device.product) {
        (Some(model), ..) => Some(words::name(model)),
        (_, Some(vendor), Some(product)) => Some(format!("{vendor} {product:04x}")),
        (_, vendor, _) => vendor.map(|vendor| vendor.to_string()),
    }
}

/// Such as `25` or `26.6`.
pub(crate) fn gb_per_s(mb_per_s: u64) -> String {
    let places = if mb_per_s < 100 { 3 } else { 1 };
    let text = format!("{:.places$}", mb_per_s as f64 / 1000.0);
    text.trim_end_matches(".0").to_owned()
}

/// The GPUs of a machine.
pub(crate) struct Gpus<'a> {
    topology: &'a Topology,
    indexes: BTreeMap<DeviceId, u32>,
    /// Whether GPUs of several vendors each count from 0, so that an index is ambiguous.
    indexes_repeat: bool,
}

impl<'a> Gpus<'a> {
    pub(crate) fn new(topology: &'a Topology) -> Self {
        let indexes = gpu_indexes(topology);
        let firsts = indexes.iter().filter(|&(_, &index)| index == 0);
        Self {
            indexes_repeat: BTreeSet::from_iter(firsts.map(|(id, _)| id.pci)).len() > 1,
            topology,
            indexes,
        }
    }

    fn device(&self, id: DeviceId) -> Option<&'a Device> {
        let devices = self.topology.devices()?;
        let found = devices.binary_search_by_key(&id.pci, |device| device.pci);
        Some(&devices[found.ok()?])
    }

    fn is_mig_instance(&self, id: DeviceId) -> bool {
        let first = self.device(id).and_then(|device| device.partitions.first());
        first.is_some_and(|partition| partition.is_mig_instance())
    }

    /// Such as `2`, or `2:0` for the first MIG instance of that GPU.
    pub(crate) fn index(&self, id: DeviceId) -> Option<String> {
        let index = self.indexes.get(&id)?;
        Some(match self.is_mig_instance(id) {
            true => format!("{index}:{}", id.partition.unwrap_or(0)),
            false => index.to_string(),
        })
    }

    /// A GPU's model, followed by the profile for a MIG instance.
    pub(crate) fn model(&self, id: DeviceId) -> Option<String> {
        let device = self.device(id)?;
        let partition = device.partitions.get(id.partition.unwrap_or(0) as usize)?;
        let profile = partition.mig_profile.as_deref().map(words::name);
        let parts = [model(device), profile.map(|name| format!("MIG {name}"))];
        parts
            .into_iter()
            .flatten()
            .reduce(|a, b| format!("{a} {b}"))
    }

    /// Such as `2=93:00.0`.
    pub(crate) fn short_name(&self, id: DeviceId) -> String {
        let address = address(self.topology, id);
        match self.index(id) {
            Some(index) => format!("{index}={address}"),
            None => address,
        }
    }

    /// As [`Self::short_name`] for all of a device's partitions, such as `0-5=01:00.0`.
    pub(crate) fn short_device_name(&self, device: &Device) -> String {
        let indexes = device.ids().filter_map(|id| self.indexes.get(&id).copied());
        let indexes: NumberList = indexes.collect();
        format!(
            "{indexes:.24}={}",
            address(self.topology, device.pci.into())
        )
    }

    /// The GPU's index if that is unambiguous, or else its address.
    pub(crate) fn label(&self, id: DeviceId) -> String {
        let index = self.index(id).filter(|_| !self.indexes_repeat);
        index.unwrap_or_else(|| address(self.topology, id))
    }

    /// Such as `0-3,6`.
    fn list(&self, ids: &BTreeSet<DeviceId>) -> String {
        let numbers = ids.iter().map(|&id| self.label(id).parse::<u32>().ok());
        match numbers.collect::<Option<NumberList>>() {
            Some(numbers) => format!("{numbers:.24}"),
            None => join_abridged(&Vec::from_iter(ids), ",", |&&id| self.label(id)),
        }
    }

    /// Such as `GPUs 0-3: NVIDIA H200`, for each model among `ids`.
    pub(crate) fn models(&self, ids: impl Iterator<Item = DeviceId>) -> Vec<String> {
        let mut models: BTreeMap<String, BTreeSet<DeviceId>> = BTreeMap::new();
        for id in BTreeSet::from_iter(ids) {
            if let Some(model) = self.model(id) {
                models.entry(model).or_default().insert(id);
            }
        }
        let mut models = Vec::from_iter(models);
        models.sort_by_key(|(_, ids)| ids.first().copied());
        let line = |(model, ids): (String, BTreeSet<DeviceId>)| {
            let plural = if ids.len() == 1 { "" } else { "s" };
            format!("GPU{plural} {}: {model}", self.list(&ids))
        };
        models.into_iter().map(line).collect()
    }

    /// A line for each bandwidth, from the highest, such as `50 GB/s between GPUs 0+3 1+2` or
    /// `150 GB/s among GPUs 0-3 and among 4-7`.
    pub(crate) fn links(&self) -> Vec<String> {
        let mut speeds: BTreeMap<u64, Vec<[DeviceId; 2]>> = BTreeMap::new();
        for link in self.topology.links() {
            speeds.entry(link.mb_per_s).or_default().push(link.between);
        }
        let linked: BTreeSet<DeviceId> = speeds.values().flatten().flatten().copied().collect();
        let is_complete = self.topology.links().len() == pair_count(linked.len());
        let slowest = speeds.keys().next().copied();
        let line = |(speed, mut pairs): (u64, Vec<[DeviceId; 2]>)| {
            let gpus = if let Some(groups) = cliques(&pairs) {
                let lists = Vec::from_iter(groups.iter().map(|group| self.list(group)));
                format!("among GPUs {}", lists.join(" and among "))
            } else if is_complete && Some(speed) == slowest && pairs.len() > linked.len() {
                format!("between all other pairs of GPUs {}", self.list(&linked))
            } else {
                let index = |id: &DeviceId| self.indexes.get(id).copied();
                pairs.iter_mut().for_each(|pair| pair.sort_by_key(index));
                pairs.sort_by_key(|pair| pair.each_ref().map(index));
                let pairs = pairs
                    .iter()
                    .map(|pair| pair.map(|id| self.label(id)).join("+"));
                format!("between GPUs {}", Vec::from_iter(pairs).join(" "))
            };
            format!("{} GB/s {gpus}", gb_per_s(speed))
        };
        speeds.into_iter().rev().map(line).collect()
    }
}

fn pair_count(count: usize) -> usize {
    count * count.saturating_sub(1) / 2
}

/// The groups that `pairs` form, if they are disjoint, fully connected, and of three GPUs or more.
fn cliques(pairs: &[[DeviceId; 2]]) -> Option<BTreeSet<BTreeSet<DeviceId>>> {
    let mut neighbours: BTreeMap<DeviceId, BTreeSet<DeviceId>> = BTreeMap::new();
    for pair in pairs {
        for &id in pair {
            neighbours.entry(id).or_default().extend(pair);
        }
    }
    let count = neighbours.len();
    let groups = BTreeSet::from_iter(neighbours.into_values());
    let are_disjoint = groups.iter().map(BTreeSet::len).sum::<usize>() == count;
    (are_disjoint && groups.iter().all(|group| group.len() > 2)).then_some(groups)
}
