//! A node's memory, and what a plan takes of it.

use pinfold_placement::{Arena, Charge, Layout, Pattern};
use pinfold_topo_model::Node;

use super::tile::{Area, Font, GREY, Paint, Tile, WHITE};
use super::{DETAIL, NAME, Scene, badge};
use crate::occupancy::Owners;
use crate::words::{counted, ranks, size};

pub(super) const NODE: Paint = Paint::new("#eef4fb", "#8fa9c7");
pub(super) const ARENA: Paint = Paint::new("#d5f0ea", "#2f8f7d");
pub(super) const CHARGED: &str = "#54657e";
/// More arenas than this on one node share one badge.
const MAX_LISTED: usize = 8;

/// Such as `Node 2 16GiB HBM`.
pub(super) fn title(scene: &Scene, node: &Node) -> Tile {
    let not_allowed = node.has_memory() && !scene.topology.allowed_nodes().contains(node.id);
    let facts = [
        node.bytes.map(|bytes| {
            if bytes == 0 {
                "no memory".to_owned()
            } else {
                size(bytes)
            }
        }),
        node.kind
            .filter(|_| node.has_memory())
            .map(|kind| kind.to_string()),
        not_allowed.then(|| "(not allowed)".to_owned()),
    ];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join(" ");
    Tile::line(&[(NAME, &format!("Node {}", node.id)), (DETAIL, &facts)])
}

/// A bar that shows how much of a node's memory the tasks and the arenas use, if they use any.
pub(super) fn usage_bar(scene: &Scene, node: &Node, width: usize) -> Tile {
    let Some(pattern) = scene.pattern else {
        return Tile::default();
    };
    let on_node = |sum: u64, charge: Charge| match charge.node == node.id {
        true => sum.saturating_add(charge.bytes),
        false => sum,
    };
    let charges = pattern.tasks.iter().flat_map(|task| &task.charges);
    let tasks = charges.copied().fold(0, on_node);
    let charges = pattern.layout.into_iter().flat_map(Layout::charges);
    let arenas = charges.fold(0, on_node);
    let taken = tasks.saturating_add(arenas);
    if taken == 0 {
        return Tile::default();
    }
    let label = Tile::text(Font::plain(9, GREY), &format!("{} taken", size(taken)));
    let Some(total) = node.bytes else {
        return label;
    };
    let length = width.saturating_sub(label.width + 6).max(40);
    let mut usage_bar = Tile::blank(length, label.height);
    usage_bar.rect(
        Area::new(0, 3, length, 6),
        0,
        Paint {
            fill: WHITE,
            ..NODE
        },
    );
    for (bytes, fill) in [(taken, ARENA.stroke), (tasks, CHARGED)] {
        let filled = (length as f64 * bytes as f64 / total.max(taken) as f64).ceil() as usize;
        usage_bar.rect(Area::new(0, 3, filled, 6), 0, Paint::new(fill, "none"));
    }
    usage_bar.put(length + 6, 0, label);
    usage_bar
}

/// The arenas and payload banks on a node.
pub(super) fn badges(scene: &Scene, node: &Node) -> Vec<Tile> {
    let Some((pattern, layout)) = scene
        .pattern
        .and_then(|pattern| Some((pattern, pattern.layout?)))
    else {
        return Vec::new();
    };
    let here = |arena: &Arena| arena.bytes.div_ceil(arena.nodes.len() as u64);
    let arenas: Vec<&Arena> = layout
        .arenas
        .iter()
        .filter(|arena| arena.nodes.contains(node.id))
        .collect();
    let one = |arena: &&Arena| {
        let noun = if arena.nodes.len() > 1 {
            "Interleaved arena"
        } else {
            "Arena"
        };
        badge(
            &format!("{noun} {}", size(here(arena))),
            &rank_list(pattern, &arena.tasks),
            None,
            ARENA,
        )
    };
    let mut badges: Vec<Tile> = if arenas.len() <= MAX_LISTED {
        arenas.iter().map(one).collect()
    } else {
        let bytes = arenas
            .iter()
            .map(|arena| here(arena))
            .fold(0, u64::saturating_add);
        vec![badge(
            &counted(arenas.len(), "arena"),
            &format!("{} in all", size(bytes)),
            None,
            ARENA,
        )]
    };
    let banks: Vec<_> = layout
        .banks
        .iter()
        .filter(|set| set.node == node.id)
        .collect();
    if !banks.is_empty() {
        let bytes = banks
            .iter()
            .map(|set| set.bytes())
            .fold(0, u64::saturating_add);
        let tasks = Vec::from_iter(banks.iter().flat_map(|set| &set.tasks).copied());
        badges.push(badge(
            &format!("Banks {}", size(bytes)),
            &rank_list(pattern, &tasks),
            None,
            ARENA,
        ));
    }
    badges
}

fn rank_list(pattern: &Pattern, local_ranks: &[u32]) -> String {
    let tasks = local_ranks
        .iter()
        .filter_map(|&rank| pattern.tasks.get(rank as usize).copied());
    Owners::new(tasks)
        .map(|owners| ranks(&owners.ranks))
        .unwrap_or_default()
}
