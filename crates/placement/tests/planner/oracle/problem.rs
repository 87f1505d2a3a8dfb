//! A job on what is free of a small machine, reduced to counts and bit masks.

use std::collections::BTreeMap;
use std::ops::BitOr;

use pinfold_placement::{ByteSize, DeviceClass, JobSpec, Ledger, MemoryPolicy, Task};
use pinfold_topo_model::{CpuId, CpuSet, Device, DeviceKind, Level, Node, Topology};

use crate::generate::HUGE_PAGE;
use crate::support::permitted;

/// Some domains, as a bit for each logical index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) packages: u32,
    pub(super) nodes: u32,
    pub(super) l3s: u32,
}

impl BitOr for Place {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            packages: self.packages | other.packages,
            nodes: self.nodes | other.nodes,
            l3s: self.l3s | other.l3s,
        }
    }
}

/// Everything that matters to the cost and the needs about a core, a CPU or a GPU, or several
/// together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Properties {
    pub(super) place: Place,
    /// The nodes that hold its memory, as a bit for each id.
    pub(super) memory: u32,
    pub(super) uncached: u32,
    pub(super) slowness: u32,
}

impl Properties {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            place: self.place | other.place,
            memory: self.memory | other.memory,
            uncached: self.uncached + other.uncached,
            slowness: self.slowness + other.slowness,
        }
    }
}

/// The number of free CPUs, cores or GPUs, by their properties and the units in each. Only a whole
/// core of a job that is sized in CPUs has more than one unit.
pub(super) type Counts = BTreeMap<(Properties, u32), u32>;

/// One kind of memory: what a task needs, and what is left by node id.
pub(super) struct Demand {
    pub(super) bytes: u64,
    pub(super) left: Vec<u64>,
}

pub(super) struct Problem<'a> {
    machine: &'a Topology,
    pub(super) job: &'a JobSpec,
    pub(super) cpus: Counts,
    pub(super) gpus: Counts,
    /// The nodes that each free NIC is local to, the most local NIC first.
    pub(super) nics: Vec<u32>,
    pub(super) demands: Vec<Demand>,
}

impl<'a> Problem<'a> {
    /// The problem of placing the job on the CPUs of `region`, with the devices local to any of
    /// them.
    pub(super) fn new(
        machine: &'a Topology,
        ledger: &Ledger,
        job: &'a JobSpec,
        region: &CpuSet,
    ) -> Self {
        let mut problem = Self {
            machine,
            job,
            cpus: Counts::new(),
            gpus: Counts::new(),
            nics: Vec::new(),
            demands: demands(machine, ledger, job),
        };
        for (cpu, units) in free_cpus(machine, ledger, job) {
            if region.contains(cpu) {
                *problem
                    .cpus
                    .entry((problem.of_cpu(cpu), units))
                    .or_default() += 1;
            }
        }
        let held: Vec<_> = ledger
            .grants()
            .values()
            .flat_map(|grant| grant.devices())
            .collect();
        for device in machine.devices().unwrap() {
            if device.cpus.is_disjoint(region) || held.iter().any(|held| held.pci == device.pci) {
                continue;
            }
            match device.kind {
                DeviceKind::Nic => problem
                    .nics
                    .push(problem.touched(Level::Numa, &device.cpus)),
                _ => *problem.gpus.entry((problem.of_gpu(device), 1)).or_default() += 1,
            }
        }
        problem.nics.sort_by_key(|nodes| nodes.count_ones());
        problem
    }

    pub(super) fn tasks(&self) -> u32 {
        self.job.tasks.unwrap()
    }

    pub(super) fn may_spill(&self) -> bool {
        self.job.best_effort || self.job.mem_policy == Some(MemoryPolicy::Prefer.into())
    }

    /// Whether each node has the memory and the devices that it uses to itself.
    pub(super) fn nodes_are_self_contained(&self) -> bool {
        let mut homes = self
            .machine
            .nodes()
            .iter()
            .filter(|node| !node.home_cpus.is_empty());
        (self.demands.is_empty() || homes.all(|node| is_usable(self.machine, node)))
            && !(self.may_spill()
                && self
                    .machine
                    .domains(Level::Numa)
                    .iter()
                    .any(|node| !self.touched(Level::Package, &node.cpus).is_power_of_two()))
            && (self.job.nics.is_none() || self.nics.iter().all(|nodes| nodes.is_power_of_two()))
            && (self.job.gpus.is_none() || self.gpus.keys().all(|(gpu, _)| gpu.place.nodes != 0))
    }

    /// A planned task's properties, the bytes that it spills, and how many of its NICs are not
    /// local.
    pub(super) fn of_task(&self, task: &Task) -> (Properties, u64, u32) {
        let cpus = task.cpus.as_ref().unwrap();
        let mut units: Vec<CpuId> = cpus.iter().collect();
        if self.job.cores.is_some() {
            units.dedup_by_key(|&mut cpu| self.machine.index_of(Level::Core, cpu));
        }
        let devices = |class| {
            let own = task.devices.iter().filter(move |own| own.class() == class);
            own.map(|own| {
                self.machine
                    .devices()
                    .unwrap()
                    .iter()
                    .find(|device| device.pci == own.pci)
                    .unwrap()
            })
        };
        let parts = units.into_iter().map(|cpu| self.of_cpu(cpu));
        let parts = parts.chain(devices(DeviceClass::Gpu).map(|gpu| self.of_gpu(gpu)));
        let properties = parts.fold(Properties::default(), Properties::and);
        let spills = task
            .charges
            .iter()
            .filter(|charge| properties.memory >> charge.node.0 & 1 == 0);
        let far = devices(DeviceClass::Nic)
            .filter(|nic| self.touched(Level::Numa, &nic.cpus) & properties.place.nodes == 0);
        (
            properties,
            spills.map(|charge| charge.bytes).sum(),
            far.count() as u32,
        )
    }

    fn of_cpu(&self, cpu: CpuId) -> Properties {
        let [packages, nodes, l3s] =
            [Level::Package, Level::Numa, Level::L3].map(|level| self.touched(level, &cpu.into()));
        let kinds = self.machine.cpu_kinds().iter();
        Properties {
            place: Place {
                packages,
                nodes,
                l3s,
            },
            memory: nearest_memory(self.machine, cpu),
            uncached: u32::from(l3s == 0 && !self.machine.domains(Level::L3).is_empty()),
            slowness: kinds.rev().position(|kind| kind.contains(cpu)).unwrap() as u32,
        }
    }

    /// A GPU that is local to several domains is in none of them.
    fn of_gpu(&self, gpu: &Device) -> Properties {
        let only =
            |level| Some(self.touched(level, &gpu.cpus)).filter(|mask| mask.is_power_of_two());
        let [packages, nodes] = [Level::Package, Level::Numa].map(|level| only(level).unwrap_or(0));
        Properties {
            place: Place {
                packages,
                nodes,
                l3s: 0,
            },
            ..Properties::default()
        }
    }

    fn touched(&self, level: Level, cpus: &CpuSet) -> u32 {
        let indexes = cpus
            .iter()
            .filter_map(|cpu| self.machine.index_of(level, cpu));
        indexes.fold(0, |mask, index| mask | 1 << index.0)
    }
}

/// One CPU of each core or thread that the job can take, and how many units that provides.
fn free_cpus(machine: &Topology, ledger: &Ledger, job: &JobSpec) -> Vec<(CpuId, u32)> {
    let permitted = permitted(machine);
    if job.cores.is_none() && !job.whole_cores {
        return (&permitted - ledger.held_cpus())
            .iter()
            .map(|cpu| (cpu, 1))
            .collect();
    }
    let cores = || {
        machine
            .domains(Level::Core)
            .iter()
            .map(|core| (core.cpus.len(), &core.cpus & &permitted))
    };
    let widest = cores().map(|(_, threads)| threads.len()).max().unwrap();
    cores()
        .filter(|(online, threads)| {
            threads.len() >= widest.min(*online) && threads.is_disjoint(ledger.held_cpus())
        })
        .filter_map(|(_, threads)| {
            Some((
                threads.first()?,
                job.cpus.map_or(1, |_| threads.len() as u32),
            ))
        })
        .collect()
}

fn is_usable(machine: &Topology, node: &Node) -> bool {
    node.has_memory() && machine.allowed_nodes().contains(node.id)
}

/// A CPU's own node or, if that has no usable memory, the nearest nodes, preferring DRAM.
fn nearest_memory(machine: &Topology, cpu: CpuId) -> u32 {
    let home = machine
        .nodes()
        .iter()
        .find(|node| node.home_cpus.contains(cpu))
        .unwrap();
    let usable = || {
        machine
            .nodes()
            .iter()
            .filter(|node| is_usable(machine, node))
    };
    let remoteness = |node: &Node| (machine.distance(home.id, node.id), node.kind);
    let least = usable().map(remoteness).min();
    usable()
        .filter(|node| Some(remoteness(node)) == least)
        .map(|node| 1 << node.id.0)
        .sum()
}

fn demands(machine: &Topology, ledger: &Ledger, job: &JobSpec) -> Vec<Demand> {
    let left = |node: &Node, page_size: Option<ByteSize>| {
        let pool = node
            .huge_pages
            .first()
            .map_or(0, |pool| pool.total * HUGE_PAGE);
        let whole = page_size.map_or(node.bytes.unwrap() - pool, |_| pool);
        let charges = ledger.grants().values().flat_map(|grant| grant.charges());
        let held = charges.filter(|charge| (charge.node, charge.page_size) == (node.id, page_size));
        if is_usable(machine, node) {
            whole - held.map(|charge| charge.bytes).sum::<u64>()
        } else {
            0
        }
    };
    let demand = |(size, page_size): (Option<ByteSize>, _)| {
        Some(Demand {
            bytes: size?.0,
            left: machine
                .nodes()
                .iter()
                .map(|node| left(node, page_size))
                .collect(),
        })
    };
    [
        (job.memory, None),
        (job.huge_memory, Some(ByteSize(HUGE_PAGE))),
    ]
    .into_iter()
    .filter_map(demand)
    .collect()
}
