//! Nests a machine's domains as boxes, in whatever order this machine has them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use pinfold_topo_model::{CpuSet, Device, Level, Node, NodeId, Topology};

use super::tile::{Paint, Tile, WHITE};
use super::{DETAIL, GAP, NAME, Scene, cores, devices, memory};
use crate::words::{counted, size};

pub(super) const PACKAGE: Paint = Paint::new("#f3f4f6", "#9ca3af");
const CACHE: Paint = Paint::new(WHITE, "#d1d5db");
const PADDING: usize = 7;
/// The width in pixels that a web page shows without scaling. It grows past about 1,000 CPUs.
const WIDTH: usize = 1120;
/// Devices and titles may widen a box to this many pixels, even if its cores need fewer.
const CONTENT_WIDTH: usize = 340;

pub(super) fn draw(scene: &Scene) -> Tile {
    let limit = WIDTH.max(scene.states.len().isqrt() * 36);
    contents(scene, &Part::tree(scene.topology), Vec::new(), limit)
}

/// One box: the domains that cover the same range of the logical order, and what they contain.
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
            machine.innermost(&(start..end)).parts.push(Self {
                span: start..end,
                domains,
                ..Self::default()
            });
        }
        let bounding_span = |cpus: &CpuSet| {
            let positions = || cpus.iter().filter_map(|cpu| topology.position(cpu));
            positions().min().unwrap_or(0)..positions().max().map_or(usize::MAX, |last| last + 1)
        };
        for node in topology
            .nodes()
            .iter()
            .filter(|node| node.home_cpus.is_empty())
        {
            machine
                .innermost(&bounding_span(&node.cpus))
                .memories
                .push(node);
        }
        for device in topology.devices().unwrap_or_default() {
            machine
                .innermost(&bounding_span(&device.cpus))
                .devices
                .push(device);
        }
        machine
    }

    /// The smallest part that contains a range, or else this part.
    fn innermost(&mut self, span: &Range<usize>) -> &mut Self {
        let before = self
            .parts
            .partition_point(|part| part.span.start <= span.start);
        match before.checked_sub(1) {
            Some(index) if span.end <= self.parts[index].span.end => {
                self.parts[index].innermost(span)
            }
            _ => self,
        }
    }
}

/// The start and end of a range of the logical order. It sorts before the ranges that it contains.
type Extent = (usize, Reverse<usize>);

/// The domains that get a box: every package, node and L3, and others if they group several cores.
fn boxes(topology: &Topology) -> BTreeMap<Extent, Vec<(Level, usize)>> {
    use Level::{Board, Cluster, Core, Die, L2, L3, Numa, Package};

    let mut boxes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for level in [Package, Numa, L3, L2, Board, Die, Cluster] {
        for (index, span) in topology.spans(level).iter().enumerate() {
            let key = (span.start, Reverse(span.end));
            let core = topology.domain_of(Core, topology.order()[span.start]);
            let groups_cores = span.len() > core.map_or(1, |core| core.cpus.len());
            let gets_box = match level {
                Package | Numa | L3 => true,
                L2 => groups_cores,
                _ => {
                    groups_cores && span.len() < topology.order().len() && !boxes.contains_key(&key)
                }
            };
            if gets_box {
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
        .map(|node| memory::badges(scene, node))
        .unwrap_or_default();
    let content = contents(scene, part, arenas, limit.saturating_sub(2 * PADDING));
    let titles = Tile::flow(
        part.domains.iter().map(title),
        content.width.max(CONTENT_WIDTH / 2),
        14,
    );
    let usage_bar =
        home.map(|node| memory::usage_bar(scene, node, content.width.max(titles.width)));
    let paint = match home {
        Some(_) => memory::NODE,
        None if has(&[Level::Package, Level::Board]) => PACKAGE,
        None => CACHE,
    };
    Tile::column([titles, usage_bar.unwrap_or_default(), content], 5).framed(paint, PADDING)
}

/// The boxes and cores in a part, and below them its memory and devices.
fn contents(scene: &Scene, part: &Part, mut badges: Vec<Tile>, limit: usize) -> Tile {
    // Cores that are drawn beside boxes get a box of their own, so that they line up.
    let unboxed_cores = |span: Range<usize>| {
        let count = crate::occupancy::cores(scene.topology, span.clone()).len();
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
        tiles.extend(unboxed_cores(next..inner.span.start));
        tiles.push(framed(scene, inner, limit));
        next = inner.span.end;
    }
    tiles.extend(unboxed_cores(next..part.span.end));
    let cpus = Tile::grid(tiles, limit, GAP);

    let limit = cpus.width.max(CONTENT_WIDTH);
    let memories = part.memories.iter().map(|node| {
        let content = Tile::grid(memory::badges(scene, node), limit - 2 * PADDING, 5);
        let title = memory::title(scene, node);
        let usage_bar = memory::usage_bar(scene, node, title.width.max(content.width));
        Tile::column([title, usage_bar, content], 5).framed(memory::NODE, PADDING)
    });
    let memories = Tile::grid(memories.collect(), limit, GAP);
    badges.extend(devices::badges(scene, &part.devices));
    Tile::column([cpus, memories, Tile::grid(badges, limit, 5)], GAP)
}
