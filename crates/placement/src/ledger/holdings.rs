//! The total of what other jobs hold on a host. The solver subtracts it from the machine.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, NodeId, NodeSet, Topology};

use super::millicpus::MillicpuRequests;
use crate::solve::memory;
use crate::{ByteSize, Charge, DeviceId, Grant, SharedJob};

/// Bytes by node and, for huge pages, page size.
pub(crate) type Bytes = BTreeMap<(NodeId, Option<ByteSize>), u64>;

/// The sum of some grants and shared jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holdings {
    pub(crate) cpus: CpuSet,
    /// The part of `cpus` that no job holds, but that must stay free for shared jobs.
    pub(crate) kept: CpuSet,
    /// The `millicpus` of fractional jobs.
    pub(super) requests: MillicpuRequests,
    /// Whether memory that was in use when the machine was read counts as free. This serves to tell
    /// whether a job could ever fit.
    pub(crate) assume_idle: bool,
    pub(crate) memory: Bytes,
    pub(crate) devices: BTreeMap<DeviceId, Hold>,
    /// For jobs that divide another job's grant, the memory of that grant.
    pub(crate) budget: Option<Bytes>,
    /// Each job's ordinary memory, keyed by its lowest CPU, which tells what cgroup it is in.
    memory_by_job: BTreeMap<CpuId, u64>,
}

/// How a device is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// By this many tasks, all of which allow sharing.
    Shared(usize),
    /// By a task that does not allow sharing.
    Exclusive,
}

impl Holdings {
    /// How a device is held, if at all. If a job holds a whole GPU that has since been partitioned,
    /// or the reverse, all of that GPU counts as held.
    pub(crate) fn hold_on(&self, id: DeviceId) -> Option<Hold> {
        let whole = DeviceId {
            partition: None,
            ..id
        };
        let (first, _) = self.devices.range(whole..).next()?;
        if first.pci == id.pci && first.partition.is_some() != id.partition.is_some() {
            return Some(Hold::Exclusive);
        }
        self.devices.get(&id).copied()
    }

    /// How much of the cgroup's memory limit is left. A job on CPUs that this cgroup does not allow
    /// must be in another cgroup, and does not count.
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

    /// The most millicpus that one more fractional job could get on `cpus`.
    pub(crate) fn millicpus_left(&self, topology: &Topology, cpus: &CpuSet) -> u64 {
        let pool = self.pool(topology);
        self.requests.left(&pool, &(cpus & &pool))
    }

    /// The nodes that a grant's memory would overfill, on top of what is held.
    pub(crate) fn nodes_too_small_for(&self, topology: &Topology, grant: &Grant) -> NodeSet {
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

    /// Whether each device of a grant is free, or can be shared with its holders.
    pub(super) fn has_devices_for(&self, grant: &Grant) -> bool {
        let open = |(device, shares)| {
            self.hold_on(device)
                .is_none_or(|hold| shares && hold != Hold::Exclusive)
        };
        device_uses(grant).all(open)
    }

    pub(crate) fn add(&mut self, grant: &Grant) {
        self.cpus |= &grant.cpus;
        self.add_memory_and_devices(grant);
    }

    pub(super) fn add_shared(&mut self, job: &SharedJob) {
        self.requests.add(job.usable_cpus(), job.grant.millicpus());
        self.add_memory_and_devices(&job.grant);
    }

    fn add_memory_and_devices(&mut self, grant: &Grant) {
        for (device, shares) in device_uses(grant) {
            let hold = self.devices.entry(device).or_insert(Hold::Shared(0));
            *hold = match *hold {
                Hold::Shared(tasks) if shares => Hold::Shared(tasks + 1),
                _ => Hold::Exclusive,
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
        self.requests
            .remove(job.usable_cpus(), job.grant.millicpus());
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

/// Each device of each task, and whether the task allows sharing it.
fn device_uses(grant: &Grant) -> impl Iterator<Item = (DeviceId, bool)> {
    let devices = grant.assigned_devices();
    devices.map(|device| (device.id(), device.fabric || grant.plan.job.share_devices))
}
