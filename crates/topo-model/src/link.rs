//! Links between devices, such as NVLink and xGMI.

use std::collections::{BTreeMap, BTreeSet};

use crate::wire::{Deserialize, Serialize};
use crate::{Description, Device, DeviceId, TopologyError, limits};

/// Two devices that reach each other directly, or through a switch of their own fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Link {
    /// The two devices.
    pub between: [DeviceId; 2],
    /// The bandwidth in one direction, in MB/s.
    pub mb_per_s: u64,
}

/// The far end of a GPU's link.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Device(DeviceId),
    Switch,
}

/// Sums the physical links that a source lists into one [`Link`] for each pair of GPUs.
///
/// No source shows how switches are wired to each other, so all switches of a machine count as one.
#[derive(Default)]
pub(crate) struct Fabric {
    direct: BTreeMap<[DeviceId; 2], u64>,
    switched: BTreeMap<DeviceId, u64>,
}

impl Fabric {
    pub(crate) fn add(&mut self, from: DeviceId, to: Peer, mb_per_s: u64) {
        if mb_per_s > 0 {
            let sum = match to {
                Peer::Device(to) => self.direct.entry([from, to]).or_default(),
                Peer::Switch => self.switched.entry(from).or_default(),
            };
            *sum = sum.saturating_add(mb_per_s);
        }
    }

    pub(crate) fn into_links(mut self) -> impl Iterator<Item = Link> {
        // The pairs grow quadratically. One GPU past the limit already makes `normalize` refuse.
        let switched = || self.switched.iter().take(limits::LINKED_DEVICES + 1);
        for (&from, &ours) in switched() {
            for (&to, &theirs) in switched() {
                self.direct.entry([from, to]).or_insert(ours.min(theirs));
            }
        }
        let pairs = self.direct.into_iter();
        pairs.map(|(between, mb_per_s)| Link { between, mb_per_s })
    }
}

/// The devices that have a link.
pub(crate) fn linked(links: &[Link]) -> BTreeSet<DeviceId> {
    links.iter().flat_map(|link| link.between).collect()
}

/// The ids of all devices and partitions, which are the valid ends of a link.
pub(crate) fn valid_ends(facts: &Description) -> BTreeSet<DeviceId> {
    let devices = facts.devices.iter().flatten();
    devices.flat_map(Device::ids).collect()
}

/// Sorts the links and keeps each pair once, at the lowest bandwidth given for it. Drops links with
/// no bandwidth, from a device to itself, or to an unknown device.
pub(crate) fn normalize(facts: &mut Description) -> Result<(), TopologyError> {
    if facts.links.is_empty() {
        return Ok(());
    }
    let valid_ends = valid_ends(facts);
    facts.links.retain_mut(|Link { between, mb_per_s }| {
        between.sort_unstable();
        *mb_per_s > 0
            && between[0] != between[1]
            && between.iter().all(|id| valid_ends.contains(id))
    });
    facts.links.sort_unstable();
    facts.links.dedup_by_key(|link| link.between);
    if linked(&facts.links).len() > limits::LINKED_DEVICES {
        return Err(TopologyError::TooManyLinked);
    }
    Ok(())
}
