//! The tables below a machine.

use pinfold_topo_model::{Node, Topology};

use super::cores::solid;
use super::tile::{Area, Font, GREY, INK, Paint, Tile, WHITE};
use super::{DETAIL, NAME};
use crate::table::{Row, Table};
use crate::words::wrap;

const CELL: Font = Font::plain(11, INK);
/// The letters in a line of a cell.
const LETTERS: usize = 44;
/// The distances of more nodes are left out.
const NODES: usize = 32;

/// A table, in several parts side by side if it is long and `width` has room.
pub(super) fn draw(table: &Table, width: usize) -> Tile {
    const APART: usize = 40;
    const SHORT: usize = 4;

    let whole = part(table, &table.rows);
    let parts = ((width + APART) / (whole.width + APART)).max(1);
    let length = table.rows.len().div_ceil(parts).max(SHORT);
    let parts = table.rows.chunks(length).map(|rows| part(table, rows));
    Tile::flow(parts, usize::MAX, APART)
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
                    wrap(cell, LETTERS)
                        .iter()
                        .map(|line| Tile::text(CELL, line)),
                    0,
                ),
            }
        }));
    }
    let columns = table.headings.len();
    let widest = |column| {
        cells
            .iter()
            .skip(column)
            .step_by(columns)
            .map(|cell| cell.width)
            .max()
    };
    let widths = Vec::from_iter((0..columns).filter_map(widest));
    Tile::table(cells, &widths, 18, 3)
}

/// The latency between nodes, darker where it is longer.
pub(super) fn distances(topology: &Topology) -> Tile {
    const SHADES: [&str; 5] = [WHITE, "#e3edf9", "#c6daf2", "#a6c4e8", "#86addd"];

    let nodes = topology.nodes();
    if !(2..=NODES).contains(&nodes.len()) {
        return Tile::default();
    }
    let from = |from: &Node| {
        nodes
            .iter()
            .map(|to| topology.distance(from.id, to.id))
            .collect()
    };
    let Some(rows) = nodes.iter().map(from).collect::<Option<Vec<Vec<u32>>>>() else {
        return Tile::default();
    };
    let mut steps = rows.concat();
    steps.sort_unstable();
    steps.dedup();

    let font = Font::plain(10, INK);
    let widest = steps
        .last()
        .map_or(0, |longest| font.width(&longest.to_string()));
    let (width, height) = (widest.max(24) + 6, 17);
    let cell = |column: usize, row: usize| Area::new(column * width, row * height, width, height);
    let mut matrix = Tile::blank((nodes.len() + 1) * width, (nodes.len() + 1) * height);
    for ((node, row), index) in nodes.iter().zip(rows).zip(1..) {
        for place in [cell(index, 0), cell(0, index)] {
            matrix.centre(place, Font::bold(10, GREY), &node.id.to_string());
        }
        for (distance, column) in row.into_iter().zip(1..) {
            let step = steps.partition_point(|&step| step < distance);
            let fill = SHADES[step * SHADES.len() / steps.len().max(SHADES.len())];
            matrix.rect(
                cell(column, index),
                0,
                Paint {
                    fill,
                    stroke: "#d1d5db",
                },
            );
            matrix.centre(cell(column, index), font, &distance.to_string());
        }
    }
    let title = Tile::line(&[(NAME, "Distances"), (DETAIL, "between nodes")]);
    Tile::column([title, matrix], 2)
}
