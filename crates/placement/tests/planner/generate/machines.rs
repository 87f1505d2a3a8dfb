//! Irregular machines.

use pinfold_topo_model::{
    CpuId, CpuSet, Description, Device, DeviceKind, Domain, HugePages, Level, Link, MemoryKind,
    Node, NodeId, Topology,
};
use proptest::bool::weighted as sometimes;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

pub(crate) const HUGE_PAGE: u64 = 2 << 20;

/// A machine without its OS ids.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    packages: Vec<Vec<NodeShape>>,
    /// Whether the first node takes in the whole of the first two packages.
    spanning_node: bool,
    /// What an L3 spans, where that is more than a group of cores; `Thread` for no L3 at all.
    l3: Option<Level>,
    /// The groups, by index, that have no L3 where the others have one each.
    uncached: Vec<usize>,
    /// Positions that are outside the cgroup, outside the inherited affinity, and isolated.
    forbidden: Vec<usize>,
    not_inherited: Vec<usize>,
    isolated: Vec<usize>,
    /// The cgroup's limit on memory.
    pub(crate) limit_gib: Option<u64>,
    /// Whether some GPUs are linked, and some NICs on a fabric or down.
    pub(crate) fabric: bool,
}

#[derive(Clone, Debug)]
struct NodeShape {
    /// The threads and the kind of each core of each group.
    groups: Vec<Vec<(usize, usize)>>,
    /// Its memory, how much of that is in huge pages, and the size of an HBM node beside it.
    gib: u64,
    huge_gib: u64,
    hbm_gib: Option<u64>,
    disallowed: bool,
    /// What each device is local to: `Numa`, `Package`, or `Board` for everything.
    gpus: Vec<Level>,
    nics: Vec<Level>,
}

/// Machines with up to `most` packages, nodes in a package, groups in a node and cores in a group.
pub(crate) fn shapes(most: [usize; 4]) -> impl Strategy<Value = Shape> {
    let threads = select(vec![1..=1_usize, 1..=1, 2..=2, 2..=2, 1..=2, 1..=4]);
    let kinds = select(vec![1_usize, 1, 2, 3]);
    // Half the machines have regular memory and devices. If each node were drawn separately, few
    // large machines would.
    let packages =
        (threads, kinds, select(vec![0.0, 0.2])).prop_flat_map(move |(threads, kinds, odd)| {
            let reach = move || {
                (sometimes(odd), select(vec![Level::Package, Level::Board]))
                    .prop_map(|(wide, level)| if wide { level } else { Level::Numa })
            };
            let node = (
                vec(vec((threads, 0..kinds), 1..=most[3]), 1..=most[2]),
                (sometimes(odd), select(vec![4, 8, 8, 16]), 0..=2_u64),
                (weighted(0.15, 2..=4_u64), sometimes(odd / 2.0)),
                (vec(reach(), 0..=3), vec(reach(), 0..=2)),
            );
            let node = node.prop_map(
                |(groups, (empty, gib, huge_gib), (hbm_gib, disallowed), (gpus, nics))| NodeShape {
                    groups,
                    gib: if empty { 0 } else { gib },
                    huge_gib: if empty { 0 } else { huge_gib },
                    hbm_gib,
                    disallowed,
                    gpus,
                    nics,
                },
            );
            vec(vec(node, 1..=most[1]), 1..=most[0])
        });
    let some_of =
        |range, odds| weighted(odds, vec(range, 1..5)).prop_map(Option::unwrap_or_default);
    let positions = 1..most.iter().product::<usize>().min(48);
    (
        packages,
        sometimes(0.1),
        weighted(
            0.4,
            select(vec![Level::Thread, Level::Numa, Level::Package]),
        ),
        some_of(0..8_usize, 0.25),
        [0.25, 0.25, 0.2].map(|odds| some_of(positions.clone(), odds)),
        weighted(0.1, 4..=24_u64),
        sometimes(0.5),
    )
        .prop_map(
            |(
                mut packages,
                spanning_node,
                l3,
                uncached,
                [forbidden, not_inherited, isolated],
                limit_gib,
                fabric,
            )| {
                let first = &mut packages[0][0];
                (first.gib, first.disallowed) = (first.gib.max(4), false);
                Shape {
                    packages,
                    spanning_node,
                    l3,
                    uncached,
                    forbidden,
                    not_inherited,
                    isolated,
                    limit_gib,
                    fabric,
                }
            },
        )
}

/// A [`NodeShape`] with its package and CPUs.
struct PlacedNode<'a> {
    shape: &'a NodeShape,
    package: usize,
    cpus: CpuSet,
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
        let (order, mut placed_nodes) = self.add_cpus(&mut facts, cpu_id);
        let at = |positions: &[usize]| -> CpuSet {
            positions
                .iter()
                .filter_map(|&position| order.get(position).copied())
                .collect()
        };
        facts.cpus = order.iter().copied().collect();
        facts.allowed_cpus = Some(&facts.cpus - &at(&self.forbidden));
        facts.inherited_cpus = Some(&facts.cpus - &at(&self.not_inherited));
        facts.isolated_cpus = at(&self.isolated);
        facts.order = Some(order);
        facts.memory_limit = self.limit_gib.map(|gib| gib << 30);

        if self.spanning_node {
            let joined = placed_nodes.partition_point(|placed| placed.package < 2);
            let cpus: CpuSet = placed_nodes[..joined]
                .iter()
                .map(|placed| &placed.cpus)
                .collect();
            placed_nodes[..joined]
                .iter_mut()
                .for_each(|placed| placed.cpus = cpus.clone());
        }
        add_devices(&mut facts, &placed_nodes);
        if self.fabric {
            add_fabric(&mut facts);
        }
        placed_nodes.dedup_by(|next, placed| next.cpus == placed.cpus);
        add_nodes(&mut facts, &placed_nodes, node_id);
        Topology::new(facts).unwrap()
    }

    /// Adds the domains and the kinds, and returns the CPUs in logical order.
    fn add_cpus(
        &self,
        facts: &mut Description,
        cpu_id: impl Fn(usize) -> u32,
    ) -> (Vec<CpuId>, Vec<PlacedNode<'_>>) {
        let (mut order, mut placed_nodes, mut kinds) =
            (Vec::new(), Vec::new(), vec![CpuSet::new(); 3]);
        let mut add = |level, cpus: &[CpuId]| {
            let cpus: CpuSet = cpus.iter().copied().collect();
            let index = facts.domains.get(&level).map_or(0, Vec::len);
            let cached = level == Level::Cluster && !self.uncached.contains(&index);
            if self.l3.map_or(cached, |l3| l3 == level) {
                facts.add(Level::L3, Domain::new(cpus.clone()));
            }
            facts.add(level, Domain::new(cpus.clone()));
            cpus
        };
        for (package, nodes) in self.packages.iter().enumerate() {
            let package_start = order.len();
            for shape in nodes {
                let node_start = order.len();
                for cores in &shape.groups {
                    let group_start = order.len();
                    for &(threads, kind) in cores {
                        let start = order.len();
                        order.extend(
                            (start..start + threads).map(|position| CpuId(cpu_id(position))),
                        );
                        kinds[kind] |= &add(Level::Core, &order[start..]);
                    }
                    add(Level::Cluster, &order[group_start..]);
                }
                let cpus = add(Level::Numa, &order[node_start..]);
                placed_nodes.push(PlacedNode {
                    shape,
                    package,
                    cpus,
                });
            }
            add(Level::Package, &order[package_start..]);
        }
        facts.cpu_kinds = kinds;
        (order, placed_nodes)
    }
}

fn add_devices(facts: &mut Description, placed_nodes: &[PlacedNode]) {
    let mut devices = Vec::new();
    for placed in placed_nodes {
        let gpus = placed
            .shape
            .gpus
            .iter()
            .map(|reach| (DeviceKind::Gpu, reach));
        let nics = placed
            .shape
            .nics
            .iter()
            .map(|reach| (DeviceKind::Nic, reach));
        for (kind, reach) in gpus.chain(nics) {
            let cpus = match reach {
                Level::Numa => placed.cpus.clone(),
                Level::Package => {
                    &placed.cpus | &facts.domains[&Level::Package][placed.package].cpus
                }
                _ => facts.cpus.clone(),
            };
            // Falling addresses, so that PCI order is not CPU order. GPUs are ff, fe and so on,
            // and NICs 7f, 7e and so on, so that a job can name them on any machine.
            let earlier = devices
                .iter()
                .filter(|device: &&Device| device.kind == kind)
                .count();
            let top = if kind == DeviceKind::Gpu { 0xff } else { 0x7f };
            let pci = format!("0000:{:02x}:00.0", top - earlier);
            devices.push(Device::new(pci.parse().unwrap(), kind, cpus));
        }
    }
    facts.devices = Some(devices);
}

/// Links GPUs irregularly, and makes every third NIC plain and every fifth down.
fn add_fabric(facts: &mut Description) {
    let mut gpus = Vec::new();
    for device in facts.devices.iter_mut().flatten() {
        let bus = device.pci.bus;
        match device.kind {
            DeviceKind::Gpu => gpus.extend(device.ids()),
            _ => (device.class, device.down) = ((bus % 3 > 0).then_some(0x0207), bus % 5 == 0),
        }
    }
    for (b, a) in (0..gpus.len()).flat_map(|b| (0..b).map(move |a| (b, a))) {
        let mb_per_s = 25_000 * ((a + b * b) % 3) as u64;
        facts.links.extend((mb_per_s > 0).then_some(Link {
            between: [gpus[a], gpus[b]],
            mb_per_s,
        }));
    }
}

/// Adds the DRAM nodes, and then the HBM nodes.
fn add_nodes(facts: &mut Description, placed_nodes: &[PlacedNode], node_id: impl Fn(usize) -> u32) {
    let dram = placed_nodes
        .iter()
        .map(|placed| (placed, MemoryKind::Dram, placed.shape.gib));
    let hbm = placed_nodes
        .iter()
        .filter_map(|placed| Some((placed, MemoryKind::Hbm, placed.shape.hbm_gib?)));
    let nodes: Vec<_> = dram.chain(hbm).collect();
    for (index, &(placed, kind, gib)) in nodes.iter().enumerate() {
        let mut node = Node::new(NodeId(node_id(index)), placed.cpus.clone());
        (node.kind, node.bytes) = (Some(kind), Some(gib << 30));
        let pages = (placed.shape.huge_gib << 30) / HUGE_PAGE;
        if kind == MemoryKind::Dram && pages > 0 {
            node.huge_pages.push(HugePages {
                page_bytes: HUGE_PAGE,
                total: pages,
                free: pages,
            });
        }
        if !placed.shape.disallowed {
            facts.allowed_nodes.get_or_insert_default().insert(node.id);
        }
        facts.nodes.push(node);
    }
    let distance = |a: usize, b: usize| match (nodes[a].0, nodes[b].0) {
        _ if a == b => 10,
        (a, b) if a.cpus == b.cpus => 11,
        (a, b) if a.package == b.package => 12,
        _ => 32,
    };
    let row = |a| (0..nodes.len()).map(|b| distance(a, b)).collect();
    facts.distances = Some((0..nodes.len()).map(row).collect());
}
