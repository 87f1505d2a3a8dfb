//! Arranges a machine as the single tree that hwloc needs.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::nesting::Nesting;
use crate::{CpuSet, Device, Domain, Level, Node, Topology};

/// One object with CPUs. The first of a tree is the machine, and parents precede their children.
pub(super) struct Object<'a> {
    pub(super) cpus: &'a CpuSet,
    /// `None` for the machine, and for a group that exists to hold memory or devices.
    pub(super) domain: Option<(Level, &'a Domain)>,
    pub(super) children: Vec<usize>,
    pub(super) nodes: Vec<&'a Node>,
    pub(super) devices: Vec<&'a Device>,
}

impl<'a> Object<'a> {
    fn new(cpus: &'a CpuSet, domain: Option<(Level, &'a Domain)>) -> Self {
        Self {
            cpus,
            domain,
            children: Vec::new(),
            nodes: Vec::new(),
            devices: Vec::new(),
        }
    }

    /// Whether memory and devices can be attached to it. hwloc attaches none to cores or caches.
    fn can_hold(&self) -> bool {
        self.domain.is_none_or(|(level, _)| level >= Level::Die)
    }
}

pub(super) fn build(topology: &Topology) -> Vec<Object<'_>> {
    let mut objects = unlinked_objects(topology);

    // Among objects with the same CPUs, those that can hold memory go on top.
    objects.sort_by_cached_key(|object| (Reverse(object.cpus.len()), !object.can_hold()));
    // Going from large to small, an object's parent is the last object that had its CPUs.
    let mut innermost = vec![0; topology.order().len()];
    let mut parents = vec![0; objects.len()];
    for index in 1..objects.len() {
        for position in objects[index]
            .cpus
            .iter()
            .filter_map(|cpu| topology.position(cpu))
        {
            parents[index] = std::mem::replace(&mut innermost[position], index);
        }
        objects[parents[index]].children.push(index);
    }
    let lowest: Vec<_> = objects.iter().map(|object| object.cpus.first()).collect();
    for object in &mut objects {
        object.children.sort_by_key(|&child| lowest[child]);
    }

    // The smallest object that can hold something local to `cpus`.
    let holder = |objects: &[Object<'_>], cpus: &CpuSet| {
        let start = cpus
            .first()
            .and_then(|cpu| topology.position(cpu))
            .map_or(0, |position| innermost[position]);
        let mut ancestors =
            std::iter::successors(Some(start), |&index| (index > 0).then(|| parents[index]));
        ancestors
            .find(|&index| objects[index].can_hold() && cpus.is_subset(objects[index].cpus))
            .unwrap_or(0)
    };
    for node in topology.nodes() {
        let mut index = holder(&objects, &node.cpus);
        if node.cpus.is_empty() {
            index = objects.len();
            objects.push(Object::new(&node.cpus, None));
            objects[0].children.push(index);
        }
        objects[index].nodes.push(node);
    }
    for device in topology.devices().unwrap_or_default() {
        let index = holder(&objects, &device.cpus);
        objects[index].devices.push(device);
    }
    objects
}

/// The machine and each of its domains. Where no object that can hold a node or device has exactly
/// its local CPUs, a group with those CPUs is added.
fn unlinked_objects(topology: &Topology) -> Vec<Object<'_>> {
    let mut objects = vec![Object::new(topology.cpus(), None)];
    let mut nesting = Nesting::new(topology.cpus());
    for level in Level::ALL
        .into_iter()
        .rev()
        .filter(|&level| level != Level::Numa)
    {
        for domain in topology.domains(level) {
            nesting.insert(&domain.cpus);
            objects.push(Object::new(&domain.cpus, Some((level, domain))));
        }
    }

    let devices = topology.devices().unwrap_or_default();
    let mut holders: HashSet<&CpuSet> = objects
        .iter()
        .filter(|object| object.can_hold())
        .map(|object| object.cpus)
        .collect();
    let nodes = topology.nodes().iter().map(|node| &node.cpus);
    for cpus in nodes.chain(devices.iter().map(|device| &device.cpus)) {
        if !cpus.is_empty() && holders.insert(cpus) && nesting.insert(cpus) {
            objects.push(Object::new(cpus, None));
        }
    }
    objects
}
