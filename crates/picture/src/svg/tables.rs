//! The tables below a machine.

use std::collections::BTreeSet;

use pinfold_topo_model::{DeviceId, Node, Topology};

use super::cores::solid;
use super::tile::{Area, Font, GREY, Paint, TEXT_COLOUR, Tile, WHITE};
use super::{DETAIL, NAME, Scene};
use crate::gpus::gb_per_s;
use crate::table::{Row, Table};
use crate::words::wrap;

const CELL: Font = Font::plain(11, TEXT_COLOUR);
/// The most characters in one line of a cell.
const CELL_CHARS: usize = 44;
/// The most nodes whose distances are drawn.
const MAX_NODES: usize = 32;
/// The most GPUs whose links are drawn as a matrix. Those of more are described in words.
const MAX_GPUS: usize = 16;

/// A table, in several parts side by side if it is long and `width` has room.
pub(super) fn draw(table: &Table, width: usize) -> Tile {
    const GAP: usize = 40;
    const MIN_ROWS: usize = 4;

    let whole = part(table, &table.rows);
    let parts = ((width + GAP) / (whole.width + GAP)).max(1);
    let length = table.rows.len().div_ceil(parts).max(MIN_ROWS);
    let parts = table.rows.chunks(length).map(|rows| part(table, rows));
    Tile::flow(parts, usize::MAX, GAP)
}

fn part(table: &Table, rows: &[Row]) -> Tile {
    let heading = |heading: &String| Tile::text(Font::bold(9, GREY), heading);
    let mut cells: Vec<Tile> = table.headings.iter().map(heading).collect();
    for row in rows {
        cells.extend(row.cells.iter().enumerate().map(|(column, cell)| {
            match row.hue {
                Some(hue) if column == 0 => {
                    let font = Font::bold(10, WHITE);
                    let area = Area::new(0, 1, font.width(cell).max(20) + 8, 13);
                    let mut badge = Tile::blank(area.width, area.height + 1);
                    badge.rect(area, 2, solid(hue.strong));
                    badge.centre(area, font, cell);
                    badge
                }
                _ => Tile::column(
                    wrap(cell, CELL_CHARS)
                        .iter()
                        .map(|line| Tile::text(CELL, line)),
                    0,
                ),
            }
        }));
    }
    let widths = Tile::column_widths(&cells, table.headings.len());
    Tile::table(cells, &widths, 18, 3)
}

/// The latency between nodes.
pub(super) fn distances(topology: &Topology) -> Tile {
    let nodes = topology.nodes();
    if !(2..=MAX_NODES).contains(&nodes.len()) {
        return Tile::default();
    }
    let from = |from: &Node| {
        let distance = |to: &Node| topology.distance(from.id, to.id).map(u64::from);
        nodes.iter().map(distance).collect()
    };
    let Some(rows) = nodes.iter().map(from).collect::<Option<Vec<_>>>() else {
        return Tile::default();
    };
    let labels = Vec::from_iter(nodes.iter().map(|node| node.id.to_string()));
    let title = Tile::line(&[(NAME, "Distances"), (DETAIL, "between nodes")]);
    let matrix = matrix(&labels, rows, |distance| distance.to_string());
    Tile::column([title, matrix], 2)
}

/// The bandwidth between GPUs: in words where all pairs are alike, or too many for a matrix.
pub(super) fn links(scene: &Scene) -> Tile {
    const MAX_LINES: usize = 8;

    let links = scene.topology.links();
    let Some(first) = links.first() else {
        return Tile::default();
    };
    let linked = BTreeSet::from_iter(links.iter().flat_map(|link| link.between));
    let are_alike = links.len() == linked.len() * (linked.len() - 1) / 2
        && links.iter().all(|link| link.mb_per_s == first.mb_per_s);
    if are_alike || linked.len() > MAX_GPUS {
        let speeds = scene.gpus.links();
        let mut lines = Vec::from_iter(speeds.iter().flat_map(|speed| wrap(speed, 2 * CELL_CHARS)));
        if lines.len() > MAX_LINES {
            lines.splice(MAX_LINES - 1.., ["and more".to_owned()]);
        }
        let lines = lines.iter().map(|line| Tile::text(CELL, line));
        return Tile::column([Tile::text(NAME, "Links")].into_iter().chain(lines), 2);
    }
    let mut ids = Vec::from_iter(linked);
    ids.sort_by_cached_key(|&id| scene.gpus.label(id).parse::<u32>().ok());
    let from = |&from: &DeviceId| {
        let bandwidth = |&to: &DeviceId| {
            let pair = [from.min(to), from.max(to)];
            let found = links.binary_search_by_key(&pair, |link| link.between);
            found.map_or(0, |index| links[index].mb_per_s)
        };
        ids.iter().map(bandwidth).collect()
    };
    let labels = Vec::from_iter(ids.iter().map(|&id| scene.gpus.label(id)));
    let title = Tile::line(&[(NAME, "Links"), (DETAIL, "between GPUs, in GB/s each way")]);
    let show = |speed| {
        if speed == 0 {
            String::new()
        } else {
            gb_per_s(speed)
        }
    };
    Tile::column(
        [title, matrix(&labels, ids.iter().map(from).collect(), show)],
        2,
    )
}

/// A square of numbers, darker where they are larger.
fn matrix(labels: &[String], rows: Vec<Vec<u64>>, show: impl Fn(u64) -> String) -> Tile {
    const SHADES: [&str; 5] = [WHITE, "#e3edf9", "#c6daf2", "#a6c4e8", "#86addd"];

    let mut steps = rows.concat();
    steps.sort_unstable();
    steps.dedup();

    let (font, heading) = (Font::plain(10, TEXT_COLOUR), Font::bold(10, GREY));
    let widths = steps.iter().map(|&step| font.width(&show(step)));
    let widths = widths.chain(labels.iter().map(|label| heading.width(label)));
    let (width, height) = (widths.fold(24, usize::max) + 6, 17);
    let cell = |column: usize, row: usize| Area::new(column * width, row * height, width, height);
    let mut matrix = Tile::blank((labels.len() + 1) * width, (labels.len() + 1) * height);
    for ((label, row), index) in labels.iter().zip(rows).zip(1..) {
        for place in [cell(index, 0), cell(0, index)] {
            matrix.centre(place, heading, label);
        }
        for (value, column) in row.into_iter().zip(1..) {
            let step = steps.partition_point(|&step| step < value);
            let fill = SHADES[step * SHADES.len() / steps.len().max(SHADES.len())];
            let stroke = "#d1d5db";
            matrix.rect(cell(column, index), 0, Paint { fill, stroke });
            matrix.centre(cell(column, index), font, &show(value));
        }
    }
    matrix
}
