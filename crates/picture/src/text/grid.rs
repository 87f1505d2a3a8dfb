//! Fits a table into 80 columns by wrapping its cells. Nothing is cut off.

use super::{BOLD, ColourMode, WIDTH, task_style};
use crate::columns::{GAP, line};
use crate::table::{ROLES, Table};
use crate::words::wrap;

pub(super) fn lines(table: &Table, colour_mode: ColourMode) -> Vec<String> {
    let all = table.headings.len();
    // A cell of roles, such as `io=3`, needs no heading. So if the table is too wide, the roles go
    // on a line below their row.
    let full_width: usize = (0..all)
        .map(|column| longest(table, column, &[]) + GAP.len())
        .sum();
    let roles_below = table.headings[all - 1] == ROLES && full_width > WIDTH + GAP.len();
    let widths = widths(table, all - usize::from(roles_below));
    let indent = " ".repeat(widths[0] + GAP.len());

    let headings = row_lines(&table.headings, &widths);
    let mut lines: Vec<String> = headings
        .iter()
        .map(|line| colour_mode.paint(BOLD, line))
        .collect();
    for row in &table.rows {
        let mut wrapped = row_lines(&row.cells, &widths);
        if let Some(hue) = row.hue {
            let (rank, rest) = wrapped[0].split_at(widths[0].min(wrapped[0].len()));
            wrapped[0] = colour_mode.paint(task_style(hue), rank) + rest;
        }
        lines.append(&mut wrapped);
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

/// The width that a column needs if its cells are wrapped at each of the characters `breaks`.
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

/// Narrows the widest of the first `count` columns until they fit. A word is split only when no
/// column can be narrowed otherwise.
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
fn row_lines(cells: &[String], widths: &[usize]) -> Vec<String> {
    let cells: Vec<_> = cells
        .iter()
        .zip(widths)
        .map(|(cell, &width)| wrap(cell, width))
        .collect();
    let height = cells.iter().map(Vec::len).max().unwrap_or(0);
    let parts = |index: usize| {
        let cells = cells.iter();
        cells.map(move |lines| lines.get(index).map_or("", String::as_str))
    };
    Vec::from_iter((0..height).map(|index| line(parts(index), widths)))
}
