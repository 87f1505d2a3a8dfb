//! Finds the warnings for a pattern by inspecting its tasks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pinfold_topo_model::{CpuSet, Level, NodeSet};

use super::{Share, Warning, count_cores};
use crate::{AssignedDevice, DeviceClass, JobSpec, MemoryPolicy, Note, Pattern, Task};

pub(super) fn of(job: &JobSpec, pattern: &Pattern) -> Vec<Warning> {
    let usage = HostUsage::new(job, pattern);
    let measured = [
        (usage.across(Level::Numa).map(Warning::AcrossNodes))
            .or_else(|| usage.across(Level::Package).map(Warning::AcrossPackages)),
        usage.remote_memory(),
        usage.shared_cpus().filter(|_| job.millicpus.is_none()),
        usage.shared_cores(),
        usage.unequal_shares(),
        usage.slow_cores(),
        usage.idle_cores(),
        usage.far_devices(DeviceClass::Gpu),
        usage.far_devices(DeviceClass::Nic),
        usage.shared_devices(DeviceClass::Gpu),
        usage.shared_devices(DeviceClass::Nic),
        usage.throttled(),
    ];
    // Skip the notes on single tasks. They name no host, there can be thousands, and the warnings
    // above cover them.
    let notes = pattern
        .notes
        .iter()
        .filter(|note| !matches!(note, Note::FarDevice { .. } | Note::Spilled { .. }));
    let notes = notes.cloned().map(Warning::Noted);
    measured.into_iter().flatten().chain(notes).collect()
}

/// Which CPUs the tasks of one host use. Each method looks for one kind of warning.
struct HostUsage<'a> {
    job: &'a JobSpec,
    pattern: &'a Pattern<'a>,
    /// Each distinct set of CPUs, and the ranks that have it.
    shares: HashMap<&'a CpuSet, Vec<u32>>,
    used: CpuSet,
    /// The CPUs that several tasks have.
    common: CpuSet,
}

impl<'a> HostUsage<'a> {
    fn new(job: &'a JobSpec, pattern: &'a Pattern<'a>) -> Self {
        let (mut used, mut common) = (CpuSet::new(), CpuSet::new());
        let mut shares: HashMap<_, Vec<u32>> = HashMap::new();
        for task in &pattern.tasks {
            let cpus = pattern.cpus_of(task);
            common |= &(&used & cpus);
            used |= cpus;
            shares.entry(cpus).or_default().push(task.rank);
        }
        Self {
            job,
            pattern,
            shares,
            used,
            common,
        }
    }

    /// The ranks whose CPUs pass a test, if any do.
    fn ranks(&self, test: impl Fn(&CpuSet) -> bool) -> Option<Vec<u32>> {
        let passing = self.shares.iter().filter(|(cpus, _)| test(cpus));
        non_empty(passing.flat_map(|(_, ranks)| ranks).copied())
    }

    fn across(&self, level: Level) -> Option<Vec<u32>> {
        self.ranks(|cpus| self.pattern.topology.indexes_in(level, cpus).len() > 1)
    }

    fn remote_memory(&self) -> Option<Warning> {
        let topology = self.pattern.topology;
        let mut nodes = NodeSet::new();
        let ranks = self.pattern.tasks.iter().filter(|task| {
            // A job that interleaves has asked for remote pages.
            if let MemoryPolicy::Interleave | MemoryPolicy::Weighted = task.memory.policy {
                return false;
            }
            let cpus = self.pattern.cpus_of(task);
            let charged = task.charges.iter().map(|charge| charge.node);
            let remote: NodeSet = (task.memory.nodes.iter().chain(charged))
                .filter(|&id| {
                    topology
                        .node(id)
                        .is_some_and(|node| node.cpus.is_disjoint(cpus))
                })
                .collect();
            nodes |= &remote;
            !remote.is_empty()
        });
        let ranks = non_empty(ranks.map(|task| task.rank))?;
        Some(Warning::RemoteMemory { ranks, nodes })
    }

    fn shared_cpus(&self) -> Option<Warning> {
        let (tasks, cpus) = (self.pattern.tasks.len(), self.used.len());
        if tasks > cpus {
            return Some(Warning::Oversubscribed { tasks, cpus });
        }
        self.ranks(|cpus| !cpus.is_disjoint(&self.common))
            .map(Warning::SharedCpus)
    }

    fn shared_cores(&self) -> Option<Warning> {
        let topology = self.pattern.topology;
        let shares_a_core = |cpus: &CpuSet| {
            let mut cores = cpus
                .iter()
                .filter_map(|cpu| topology.domain_of(Level::Core, cpu));
            cores.any(|core| !(&core.cpus & &self.used).is_subset(cpus))
        };
        self.ranks(|cpus| cpus.is_disjoint(&self.common) && shares_a_core(cpus))
            .map(Warning::SharedCores)
    }

    fn unequal_shares(&self) -> Option<Warning> {
        let mut sizes: BTreeMap<_, Vec<u32>> = BTreeMap::new();
        for (cpus, ranks) in &self.shares {
            let size = (count_cores(self.pattern.topology, cpus), cpus.len());
            sizes.entry(size).or_default().extend(ranks);
        }
        let (least, most) = (sizes.pop_first()?, sizes.pop_last()?);
        let [least, most] = [least, most].map(|((cores, cpus), ranks)| Share {
            cores,
            cpus,
            ranks: ascending(ranks),
        });
        Some(Warning::UnequalShares { least, most })
    }

    fn slow_cores(&self) -> Option<Warning> {
        let kinds = self.pattern.topology.cpu_kinds();
        let fastest = kinds
            .iter()
            .rposition(|kind| !kind.is_disjoint(&self.pattern.permitted))?;
        let slower: CpuSet = kinds[..fastest].iter().collect();
        self.ranks(|cpus| !cpus.is_disjoint(&slower))
            .map(Warning::SlowCores)
    }

    fn idle_cores(&self) -> Option<Warning> {
        let Pattern {
            topology,
            permitted,
            ..
        } = self.pattern;
        let is_idle = |&cpu: &_| match topology.domain_of(Level::Core, cpu) {
            Some(core) => core.cpus.is_disjoint(&self.used),
            None => !self.used.contains(cpu),
        };
        let cpus: CpuSet = permitted.iter().filter(is_idle).collect();
        (!cpus.is_empty()).then(|| Warning::IdleCores {
            idle: count_cores(topology, &cpus),
            permitted: count_cores(topology, permitted),
            cpus,
        })
    }

    /// The CPUs that are local to a device. The job's `device_near` overrides the topology.
    fn near(&self, device: &AssignedDevice) -> Option<CpuSet> {
        let topology = self.pattern.topology;
        if let Some(location) = self.job.device_near.get(&device.pci) {
            return location.resolve(topology).ok();
        }
        let devices = topology.devices()?;
        let index = devices.binary_search_by_key(&device.pci, |device| device.pci);
        Some(devices[index.ok()?].cpus.clone())
    }

    fn far_devices(&self, class: DeviceClass) -> Option<Warning> {
        // A task is far from its devices if one of them is local to none of its CPUs, or one of its
        // CPUs is local to none of them.
        let farthest = |task: &Task| {
            let cpus = self.pattern.cpus_of(task);
            // There are often fewer NICs than GPUs, so with GPUs any NIC in the task's node is near
            // enough.
            let by_node = class == DeviceClass::Nic && self.job.gpus.is_some();
            let devices = task.devices.iter().filter(|device| device.class() == class);
            let mut devices: Vec<_> = devices
                .filter_map(|device| Some((device.id(), self.near(device)?)))
                .collect();
            if by_node {
                let nodes = |cpus| self.pattern.topology.indexes_in(Level::Numa, cpus);
                let own = nodes(cpus);
                let is_far =
                    |near| !own.is_empty() && !nodes(near).iter().any(|node| own.contains(node));
                let far = devices.iter().find(|(_, near)| is_far(near));
                return Some((task.rank, far?.clone()));
            }
            let reach: CpuSet = devices.iter().map(|(_, near)| near).collect();
            let index = devices
                .iter()
                .position(|(_, near)| near.is_disjoint(cpus))
                .or((!devices.is_empty() && !cpus.is_subset(&reach)).then_some(0))?;
            Some((task.rank, devices.swap_remove(index)))
        };
        let mut far = self.pattern.tasks.iter().copied().filter_map(farthest);
        let (first, (device, near)) = far.next()?;
        Some(Warning::FarDevices {
            ranks: ascending(far.map(|(rank, _)| rank).chain([first])),
            class,
            device,
            near,
        })
    }

    fn shared_devices(&self, class: DeviceClass) -> Option<Warning> {
        let mut users: BTreeMap<_, Vec<u32>> = BTreeMap::new();
        for task in &self.pattern.tasks {
            for device in task.devices.iter().filter(|device| device.class() == class) {
                users.entry(device.id()).or_default().push(task.rank);
            }
        }
        let ranks = non_empty(
            users
                .into_values()
                .filter(|ranks| ranks.len() > 1)
                .flatten(),
        )?;
        Some(Warning::SharedDevices { ranks, class })
    }

    fn throttled(&self) -> Option<Warning> {
        let cpus = self.used.len();
        let quota = self.pattern.topology.cpu_quota()?;
        (quota.cpus() < cpus as f64).then_some(Warning::Throttled { cpus })
    }
}

fn non_empty(ranks: impl Iterator<Item = u32>) -> Option<Vec<u32>> {
    Some(ascending(ranks)).filter(|ranks| !ranks.is_empty())
}

fn ascending(ranks: impl IntoIterator<Item = u32>) -> Vec<u32> {
    Vec::from_iter(BTreeSet::from_iter(ranks))
}
