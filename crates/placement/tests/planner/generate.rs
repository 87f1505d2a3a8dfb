//! Irregular machines, and jobs that combine every option.

use pinfold_placement::{Binding, ByteSize, Distribution, GpuVisibility, JobSpec, MemoryPolicy};
use pinfold_topo_model::{
    CpuId, CpuSet, Description, Device, DeviceKind, Domain, Level, Node, NodeId, Topology,
};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

/// A machine without its OS ids.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) packages: Vec<Vec<NodeShape>>,
    /// What an L3 spans, where that is more than a group of cores; `Thread` for no L3 at all.
    pub(crate) l3: Option<Level>,
    /// Positions that are outside the cgroup, and outside the inherited affinity.
    pub(crate) forbidden: Vec<usize>,
    pub(crate) not_inherited: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct NodeShape {
    /// The threads of each core of each group.
    pub(crate) groups: Vec<Vec<usize>>,
    pub(crate) gib: u64,
    pub(crate) gpus: u8,
    pub(crate) nics: u8,
}

/// Machines with up to `most` packages, nodes in a package, groups in a node and cores in a group.
pub(crate) fn shapes(most: [usize; 4]) -> impl Strategy<Value = Shape> {
    let threads = prop_oneof![
        Just(1..=1_usize),
        Just(2..=2),
        Just(2..=2),
        Just(1..=2),
        Just(1..=4)
    ];
    let packages = threads.prop_flat_map(move |threads| {
        let node = (
            vec(vec(threads, 1..=most[3]), 1..=most[2]),
            select(&[0, 4, 8, 8, 8, 16][..]),
            0..=2_u8,
            0..=1_u8,
        );
        let node = node.prop_map(|(groups, gib, gpus, nics)| NodeShape {
            groups,
            gib,
            gpus,
            nics,
        });
        vec(vec(node, 1..=most[1]), 1..=most[0])
    });
    let holes = || prop_oneof![2 => Just(Vec::new()), 1 => vec(1..48_usize, 1..8)];
    (
        packages,
        weighted(
            0.4,
            select(&[Level::Thread, Level::Numa, Level::Package][..]),
        ),
        holes(),
        holes(),
    )
        .prop_map(|(mut packages, l3, forbidden, not_inherited)| {
            packages[0][0].gib = packages[0][0].gib.max(4);
            Shape {
                packages,
                l3,
                forbidden,
                not_inherited,
            }
        })
}

impl Shape {
    /// The machine in which the CPU at each position has that number.
    pub(crate) fn dense(&self) -> Topology {
        self.numbered(|position| position as u32, |node| node as u32)
    }

    pub(crate) fn numbered(
        &self,
        cpu_id: impl Fn(usize) -> u32,
        node_id: impl Fn(usize) -> u32,
    ) -> Topology {
        let mut facts = Description::default();
        let mut order = Vec::new();
        let (mut devices, mut package_of) = (Vec::new(), Vec::new());
        let add = |facts: &mut Description, level, cpus: &[CpuId]| {
            let cpus: CpuSet = cpus.iter().copied().collect();
            if self.l3.unwrap_or(Level::Cluster) == level {
                facts.add(Level::L3, Domain::new(cpus.clone()));
            }
            facts.add(level, Domain::new(cpus));
        };
        for (package, nodes) in self.packages.iter().enumerate() {
            let package_start = order.len();
            for shape in nodes {
                let node_start = order.len();
                for cores in &shape.groups {
                    let group_start = order.len();
                    for threads in cores {
                        let core_start = order.len();
                        order.extend(
                            (core_start..core_start + threads)
                                .map(|position| CpuId(cpu_id(position))),
                        );
                        add(&mut facts, Level::Core, &order[core_start..]);
                    }
                    add(&mut facts, Level::Cluster, &order[group_start..]);
                }
                add(&mut facts, Level::Numa, &order[node_start..]);
                let mut node = Node::new(
                    NodeId(node_id(package_of.len())),
                    order[node_start..].iter().copied().collect(),
                );
                node.bytes = Some(shape.gib << 30);
                for kind in [(DeviceKind::Gpu, shape.gpus), (DeviceKind::Nic, shape.nics)]
                    .into_iter()
                    .flat_map(|(kind, count)| (0..count).map(move |_| kind))
                {
                    // Falling addresses, so that PCI order is not CPU order.
                    let pci = format!("0000:{:02x}:00.0", 255 - devices.len());
                    devices.push(Device::new(pci.parse().unwrap(), kind, node.cpus.clone()));
                }
                facts.nodes.push(node);
                package_of.push(package);
            }
            add(&mut facts, Level::Package, &order[package_start..]);
        }
        let nodes = || package_of.iter().enumerate();
        let distance = |a, b| {
            if a == b {
                10
            } else if package_of[a] == package_of[b] {
                12
            } else {
                32
            }
        };
        facts.distances = Some(
            nodes()
                .map(|(a, _)| nodes().map(|(b, _)| distance(a, b)).collect())
                .collect(),
        );
        let without = |holes: &[usize]| {
            (0..order.len())
                .filter(|position| !holes.contains(position))
                .map(|position| order[position])
                .collect()
        };
        facts.cpus = without(&[]);
        facts.allowed_cpus = Some(without(&self.forbidden));
        facts.inherited_cpus = Some(without(&self.not_inherited));
        facts.devices = Some(devices);
        facts.order = Some(order);
        Topology::new(facts).unwrap()
    }
}

/// Valid jobs that name no OS id, of which about half fit a machine of [`shapes`].
pub(crate) fn jobs() -> impl Strategy<Value = JobSpec> {
    fn one_of<T: std::str::FromStr<Err: std::fmt::Debug> + std::fmt::Debug>(
        odds: f64,
        texts: &'static [&str],
    ) -> impl Strategy<Value = Option<T>> {
        weighted(odds, select(texts).prop_map(|text| text.parse().unwrap()))
    }
    let rarely = || proptest::bool::weighted(0.15);
    let size = (
        weighted(0.85, prop_oneof![3 => 1..=4_u32, 1 => 5..=24_u32]),
        0..3_u8,
        1..=4_u32,
        rarely(),
        weighted(0.15, 1..=2_u32),
    );
    let orders = &[
        "spread",
        "spread",
        "numa=cyclic",
        "package=fcyclic",
        "package=cyclic,l3=fcyclic",
        "l3=cyclic,core=cyclic",
        "numa=block,core=fcyclic",
    ];
    let place = (
        one_of::<Distribution>(0.5, orders),
        one_of::<Binding>(
            0.3,
            &["none", "thread", "core", "l3", "numa", "package", "board"],
        ),
        one_of(0.15, &["all", "package:0", "core:0-3"]),
        one_of(0.2, &["core:0", "thread:0", "thread:1", "core:1"]),
        one_of(0.1, &["numa", "l3", "package"]),
        one_of(0.1, &["numa", "l3"]),
    );
    let memory = (
        weighted(0.25, 1..=9_u64),
        weighted(
            0.3,
            select(
                &[
                    MemoryPolicy::Bind,
                    MemoryPolicy::Interleave,
                    MemoryPolicy::Local,
                ][..],
            ),
        ),
    );
    let devices = (
        weighted(0.2, 1..=2_u32),
        weighted(0.1, Just(1_u32)),
        rarely(),
        rarely(),
    );
    (size, place, memory, devices, (rarely(), rarely(), rarely())).prop_map(
        |(size, place, memory, devices, (role, oversubscribe, best_effort))| {
            let mut job = JobSpec::default();
            let (unit, each);
            (job.tasks, unit, each, job.whole_cores, job.smt) = size;
            (job.cores, job.cpus) = ((unit == 1).then_some(each), (unit == 2).then_some(each));
            job.distribute = place.0.unwrap_or_default();
            (
                _,
                job.bind,
                job.within,
                job.reserve,
                job.require_one,
                job.prefer_one,
            ) = place;
            (job.memory, job.mem_policy) = (memory.0.map(ByteSize::gib), memory.1.map(Into::into));
            let all_visible;
            (job.gpus, job.nics, job.share_devices, all_visible) = devices;
            job.gpu_visibility = all_visible.then_some(GpuVisibility::All);
            job.roles.extend(role.then(|| ("comm".to_owned(), 1)));
            (job.oversubscribe, job.best_effort) = (oversubscribe, best_effort);
            job
        },
    )
}
