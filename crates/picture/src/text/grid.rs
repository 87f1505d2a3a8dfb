//! Sets a table in 80 columns. Cells wrap, and nothing is cut.

use super::{BOLD, Ink, WIDTH, task_style};
use crate::table::{ROLES, Table};
use crate::words::wrap;

const GAP: &str = "  ";

pub(super) fn lines(table: &Table, ink: Ink) -> Vec<String> {
    let all = table.headings.len();
    // Roles name themselves, so they can do without a column where there is no room for one.
    let natural: usize = (0..all)
        .map(|column| longest(table, column, &[]) + GAP.len())
        .sum();
    let hanging = table.headings[all - 1] == ROLES && natural > WIDTH + GAP.len();
    let widths = widths(table, all - usize::from(hanging));
    let indent = " ".repeat(widths[0] + GAP.len());

    let headings = set(&table.headings, &widths);
    let mut lines: Vec<String> = headings.iter().map(|line| ink.paint(BOLD, line)).collect();
    for row in &table.rows {
        let mut set = set(&row.cells, &widths);
        if let Some(hue) = row.hue {
            let (rank, rest) = set[0].split_at(widths[0].min(set[0].len()));
            set[0] = ink.paint(task_style(hue), rank) + rest;
        }
        lines.append(&mut set);
        for cell in &row.cells[widths.len()..] {
            lines.extend(
                wrap(cell, WIDTH - indent.len())
                    .iter()
                    .map(|line| format!("{indent}{line}")),
            );
        }
    }
    lines
}

/// The longest piece of a column, where its cells break at these characters.
fn longest(table: &Table, column: usize, breaks: &[char]) -> usize {
    let cells = table.rows.iter().map(|row| &row.cells[column]);
    let pieces = cells
        .chain([&table.headings[column]])
        .flat_map(|cell| cell.split_inclusive(breaks));
    pieces
        .map(|piece| piece.trim_end().chars().count())
        .max()
        .unwrap_or(0)
}

/// Narrows the widest of the first `count` columns until they fit, breaking words last.
fn widths(table: &Table, count: usize) -> Vec<usize> {
    let room = WIDTH - GAP.len() * (count - 1);
    let measure =
        |breaks| Vec::from_iter((0..count).map(|column| longest(table, column, breaks).min(room)));
    let (mut widths, words) = (measure(&[]), measure(&[' ', ',']));
    while widths.iter().sum::<usize>() > room {
        let slack = |&column: &usize| (widths[column] > words[column], widths[column]);
        let widest = (0..count).max_by_key(slack).unwrap_or(0);
        widths[widest] -= 1;
    }
    widths
}

/// The lines of one row.
fn set(cells: &[String], widths: &[usize]) -> Vec<String> {
    let cells: Vec<_> = cells
        .iter()
        .zip(widths)
        .map(|(cell, &width)| wrap(cell, width))
        .collect();
    let line = |index: usize| {
        let parts = cells.iter().zip(widths).map(|(lines, width)| {
            format!("{:width$}", lines.get(index).map_or("", String::as_str))
        });
        Vec::from_iter(parts).join(GAP).trim_end().to_owned()
    };
    (0..cells.iter().map(Vec::len).max().unwrap_or(0))
        .map(line)
        .collect()
}
