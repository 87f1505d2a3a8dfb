//! Nests a machine's domains as boxes, in whatever order this machine has them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use pinfold_topo_model::{CpuSet, Device, Level, Node, NodeId, Topology};

use super::tile::{Paint, Tile, WHITE};
use super::{DETAIL, GAP, NAME, Scene, cores, devices, memory};
use crate::words::{counted, size};

pub(super) const PACKAGE: Paint = Paint {
    fill: "#f3f4f6",
    stroke: "#9ca3af",
};
const CACHE: Paint = Paint {
    fill: WHITE,
    stroke: "#d1d5db",
};
const PADDING: usize = 7;
/// What a page of a ticket shows without scaling. Only far larger machines than usual exceed it.
const WIDTH: usize = 1120;
/// Devices and titles may make a box this wide, though its cores do not.
const NARROW: usize = 340;

pub(super) fn draw(scene: &Scene) -> Tile {
    let limit = WIDTH.max(scene.seats.len().isqrt() * 36);
    inside(scene, &Part::tree(scene.topology), Vec::new(), limit)
}

/// The domains that cover one run of the logical order, and what lies in or beside them.
#[derive(Default)]
struct Part<'a> {
    span: Range<usize>,
    /// Each domain's level and index, from the outermost.
    domains: Vec<(Level, usize)>,
    parts: Vec<Part<'a>>,
    /// The nodes that are no CPU's home, and are local to this part.
    memories: Vec<&'a Node>,
    devices: Vec<&'a Device>,
}

impl<'a> Part<'a> {
    fn tree(topology: &'a Topology) -> Self {
        let mut machine = Self {
            span: 0..topology.order().len(),
            ..Self::default()
        };
        for ((start, Reverse(end)), domains) in boxes(topology) {
            machine.around(&(start..end)).parts.push(Self {
                span: start..end,
                domains,
                ..Self::default()
            });
        }
        let hull = |cpus: &CpuSet| {
            let positions = || cpus.iter().filter_map(|cpu| topology.position(cpu));
            positions().min().unwrap_or(0)..positions().max().map_or(usize::MAX, |last| last + 1)
        };
        for node in topology
            .nodes()
            .iter()
            .filter(|node| node.home_cpus.is_empty())
        {
            machine.around(&hull(&node.cpus)).memories.push(node);
        }
        for device in topology.devices().unwrap_or_default() {
            machine.around(&hull(&device.cpus)).devices.push(device);
        }
        machine
    }

    /// The smallest part that holds a run, or else this one.
    fn around(&mut self, span: &Range<usize>) -> &mut Self {
        let before = self
            .parts
            .partition_point(|part| part.span.start <= span.start);
        match before.checked_sub(1) {
            Some(index) if span.end <= self.parts[index].span.end => self.parts[index].around(span),
            _ => self,
        }
    }
}

/// The start and end of a run of CPUs, which sorts outer runs first.
type Extent = (usize, Reverse<usize>);

/// The domains that are worth a box.
fn boxes(topology: &Topology) -> BTreeMap<Extent, Vec<(Level, usize)>> {
    use Level::{Board, Cluster, Core, Die, L2, L3, Numa, Package};

    let mut boxes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for level in [Package, Numa, L3, L2, Board, Die, Cluster] {
        for (index, span) in topology.spans(level).iter().enumerate() {
            let key = (span.start, Reverse(span.end));
            let core = topology.domain_of(Core, topology.order()[span.start]);
            let groups_cores = span.len() > core.map_or(1, |core| core.cpus.len());
            let tells_more = match level {
                Package | Numa | L3 => true,
                L2 => groups_cores,
                _ => {
                    groups_cores && span.len() < topology.order().len() && !boxes.contains_key(&key)
                }
            };
            if tells_more {
                boxes.entry(key).or_default().push((level, index));
            }
        }
    }
    boxes
}

fn framed(scene: &Scene, part: &Part, limit: usize) -> Tile {
    let topology = scene.topology;
    let has = |wanted: &[Level]| part.domains.iter().any(|(level, _)| wanted.contains(level));
    let node = |&(level, index): &(Level, usize)| {
        let id = topology.domains(level)[index]
            .os_id
            .filter(|_| level == Level::Numa);
        topology.node(NodeId(id?))
    };
    let title = |domain @ &(level, index): &(Level, usize)| {
        let bytes = topology.domains(level)[index]
            .bytes
            .map(size)
            .unwrap_or_default();
        let name = level.to_string();
        let name = name[..1].to_uppercase() + &name[1..];
        match (node(domain), level) {
            (Some(node), _) => memory::title(scene, node),
            (_, Level::L2 | Level::L3) => Tile::line(&[(NAME, &name), (DETAIL, &bytes)]),
            _ => Tile::text(NAME, &format!("{name} {index}")),
        }
    };
    let home = part.domains.iter().find_map(node);
    let arenas = home
        .map(|node| memory::chips(scene, node))
        .unwrap_or_default();
    let content = inside(scene, part, arenas, limit.saturating_sub(2 * PADDING));
    let titles = Tile::flow(
        part.domains.iter().map(title),
        content.width.max(NARROW / 2),
        14,
    );
    let meter = home.map(|node| memory::meter(scene, node, content.width.max(titles.width)));
    let paint = match home {
        Some(_) => memory::NODE,
        None if has(&[Level::Package, Level::Board]) => PACKAGE,
        None => CACHE,
    };
    Tile::column([titles, meter.unwrap_or_default(), content], 5).framed(paint, PADDING)
}

/// The boxes and cores in a part, and below them its memory and devices.
fn inside(scene: &Scene, part: &Part, mut chips: Vec<Tile>, limit: usize) -> Tile {
    // Cores that lie beside boxes get one too, so that they line up.
    let loose = |span: Range<usize>| {
        let count = crate::seats::cores(scene.topology, span.clone()).len();
        let cores = cores::draw(scene, span);
        match count {
            0 => None,
            _ if part.parts.is_empty() => Some(cores),
            _ => Some(
                Tile::column([Tile::text(DETAIL, &counted(count, "core")), cores], 5)
                    .framed(CACHE, PADDING),
            ),
        }
    };
    let (mut tiles, mut next) = (Vec::new(), part.span.start);
    for inner in &part.parts {
        tiles.extend(loose(next..inner.span.start));
        tiles.push(framed(scene, inner, limit));
        next = inner.span.end;
    }
    tiles.extend(loose(next..part.span.end));
    let cpus = Tile::grid(tiles, limit, GAP);

    let limit = cpus.width.max(NARROW);
    let memories = part.memories.iter().map(|node| {
        let content = Tile::grid(memory::chips(scene, node), limit - 2 * PADDING, 5);
        let title = memory::title(scene, node);
        let meter = memory::meter(scene, node, title.width.max(content.width));
        Tile::column([title, meter, content], 5).framed(memory::NODE, PADDING)
    });
    let memories = Tile::grid(memories.collect(), limit, GAP);
    chips.extend(devices::chips(scene, &part.devices));
    Tile::column([cpus, memories, Tile::grid(chips, limit, 5)], GAP)
}
