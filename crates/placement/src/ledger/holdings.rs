//! What other jobs hold of a host.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, NodeId, NodeSet, Topology};

use super::requests::Requests;
use crate::solve::memory;
use crate::{ByteSize, Charge, DeviceId, Grant, SharedJob};

/// Bytes by node and, for huge pages, page size.
pub(crate) type Bytes = BTreeMap<(NodeId, Option<ByteSize>), u64>;

/// The sum of some grants and shared jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holdings {
    pub(crate) cpus: CpuSet,
    /// Those of `cpus` that no job holds, and that shared jobs need.
    pub(crate) kept: CpuSet,
    pub(super) requests: Requests,
    /// Whether to take memory for free that was in use when the machine was read.
    pub(crate) idle: bool,
    pub(crate) memory: Bytes,
    pub(crate) devices: BTreeMap<DeviceId, Hold>,
    /// All the memory that the jobs may have together, where they divide another's grant.
    pub(crate) budget: Option<Bytes>,
    /// Each job's ordinary memory, under the lowest of its CPUs.
    memory_by_job: BTreeMap<CpuId, u64>,
}

/// How a device is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// By so many tasks, which all share it.
    Shared(usize),
    Alone,
}

impl Holdings {
    /// How a device is held, if it is. One that was partitioned otherwise when it was granted is
    /// another's alone.
    pub(crate) fn hold_on(&self, id: DeviceId) -> Option<Hold> {
        let whole = DeviceId {
            partition: None,
            ..id
        };
        let (first, _) = self.devices.range(whole..).next()?;
        if first.pci == id.pci && first.partition.is_some() != id.partition.is_some() {
            return Some(Hold::Alone);
        }
        self.devices.get(&id).copied()
    }

    /// What the jobs leave of the cgroup's memory limit. One on CPUs that the cgroup does not
    /// permit is in another.
    pub(crate) fn left_in_cgroup(&self, topology: &Topology) -> Option<u64> {
        let jobs = self.memory_by_job.iter();
        let inside = jobs.filter(|&(&cpu, _)| topology.allowed_cpus().contains(cpu));
        Some(inside.fold(topology.memory_limit()?, |left, (_, &bytes)| {
            left.saturating_sub(bytes)
        }))
    }

    /// The CPUs that shared jobs can run on.
    pub(super) fn pool(&self, topology: &Topology) -> CpuSet {
        topology.allowed_cpus() - &self.cpus
    }

    /// What one more fractional job could ask of the pool's part of `cpus`.
    pub(crate) fn millicpus_left(&self, topology: &Topology, cpus: &CpuSet) -> u64 {
        let pool = self.pool(topology);
        self.requests.left(&pool, &(cpus & &pool))
    }

    /// The nodes that cannot hold a grant's memory beside what is held.
    pub(crate) fn too_small_for(&self, topology: &Topology, grant: &Grant) -> NodeSet {
        let mut all = self.memory.clone();
        let overfills = |charge: &Charge| {
            let sum = all.entry((charge.node, charge.page_size)).or_default();
            *sum = sum.saturating_add(charge.bytes);
            let node = topology.node(charge.node);
            *sum > node.map_or(0, |node| memory::capacity(node, charge.page_size).0)
        };
        grant
            .charges()
            .filter(overfills)
            .map(|charge| charge.node)
            .collect()
    }

    /// Whether a grant takes no device that another job keeps to itself.
    pub(super) fn has_devices_for(&self, grant: &Grant) -> bool {
        let open = |(device, shares)| {
            self.hold_on(device)
                .is_none_or(|hold| shares && hold != Hold::Alone)
        };
        uses(grant).all(open)
    }

    pub(crate) fn add(&mut self, grant: &Grant) {
        self.cpus |= &grant.cpus;
        self.add_memory_and_devices(grant);
    }

    pub(super) fn add_shared(&mut self, job: &SharedJob) {
        self.requests.add(job.range(), job.grant.millicpus());
        self.add_memory_and_devices(&job.grant);
    }

    fn add_memory_and_devices(&mut self, grant: &Grant) {
        for (device, shares) in uses(grant) {
            let hold = self.devices.entry(device).or_insert(Hold::Shared(0));
            *hold = match *hold {
                Hold::Shared(tasks) if shares => Hold::Shared(tasks + 1),
                _ => Hold::Alone,
            };
        }
        for charge in grant.charges().filter(|charge| charge.bytes > 0) {
            let held = self
                .memory
                .entry((charge.node, charge.page_size))
                .or_default();
            *held = held.saturating_add(charge.bytes);
            if let (None, Some(cpu)) = (charge.page_size, grant.cpus.first()) {
                let held = self.memory_by_job.entry(cpu).or_default();
                *held = held.saturating_add(charge.bytes);
            }
        }
    }

    pub(crate) fn remove(&mut self, grant: &Grant) {
        self.cpus -= &grant.cpus;
        self.remove_memory_and_devices(grant);
    }

    pub(super) fn remove_shared(&mut self, job: &SharedJob) {
        self.requests.remove(job.range(), job.grant.millicpus());
        self.remove_memory_and_devices(&job.grant);
    }

    fn remove_memory_and_devices(&mut self, grant: &Grant) {
        for device in grant.devices() {
            if let Some(Hold::Shared(tasks @ 2..)) = self.devices.remove(&device) {
                self.devices.insert(device, Hold::Shared(tasks - 1));
            }
        }
        for charge in grant.charges() {
            subtract(
                &mut self.memory,
                (charge.node, charge.page_size),
                charge.bytes,
            );
            if let (None, Some(cpu)) = (charge.page_size, grant.cpus.first()) {
                subtract(&mut self.memory_by_job, cpu, charge.bytes);
            }
        }
    }
}

fn subtract<K: Ord>(sums: &mut BTreeMap<K, u64>, key: K, bytes: u64) {
    if let left @ 1.. = sums.remove(&key).unwrap_or(0).saturating_sub(bytes) {
        sums.insert(key, left);
    }
}

/// Each device of each task, and whether the task shares it.
fn uses(grant: &Grant) -> impl Iterator<Item = (DeviceId, bool)> {
    let devices = grant.assigned_devices();
    devices.map(|device| (device.id(), device.fabric || grant.plan.job.share_devices))
}
