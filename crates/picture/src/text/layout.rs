//! A host's arenas and payload banks as tables.

use pinfold_placement::{ByteSize, HugePageChoice, Layout};

use super::{ColourMode, grid};
use crate::numbers::NumberList;
use crate::table::{Row, Table};
use crate::words::{cpu_list, size};

/// The most arenas or sets of banks that are listed.
const MAX_LISTED: usize = 32;

/// A block of lines for the arenas and one for the banks, each empty if there are none.
pub(super) fn blocks(layout: &Layout, colour_mode: ColourMode) -> [Vec<String>; 2] {
    [arenas(layout, colour_mode), banks(layout, colour_mode)]
}

fn arenas(layout: &Layout, colour_mode: ColourMode) -> Vec<String> {
    let rows = layout.arenas.iter().enumerate().map(|(index, arena)| {
        let fallback = Vec::from_iter(arena.fallback.iter().map(ToString::to_string));
        [
            index.to_string(),
            arena.nodes.to_string(),
            size(arena.bytes),
            arena.shards.to_string(),
            cpu_list(&arena.cpus),
            numbers(&arena.tasks),
            if fallback.is_empty() {
                "none".to_owned()
            } else {
                fallback.join(" ")
            },
        ]
    });
    let headings = [
        "ARENA", "NODES", "SIZE", "SHARDS", "CPUS", "TASKS", "FALLBACK",
    ];
    let mut lines = list(headings, rows, colour_mode);
    if !lines.is_empty() {
        lines.push(summary(layout));
    }
    lines
}

fn summary(layout: &Layout) -> String {
    let bytes = layout.arenas.iter().map(|arena| arena.bytes);
    let parts = [
        Some(format!(
            "{} in all",
            size(bytes.fold(0, u64::saturating_add))
        )),
        layout.huge_pages.map(|pages| match pages {
            HugePageChoice::Transparent => "in transparent huge pages".to_owned(),
            HugePageChoice::Reserved(size) => format!("in reserved pages of {size}"),
        }),
        layout.strict.then(|| "strict".to_owned()),
        layout.prefault.then(|| "prefaulted".to_owned()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn banks(layout: &Layout, colour_mode: ColourMode) -> Vec<String> {
    let rows = layout.banks.iter().enumerate().map(|(index, set)| {
        [
            index.to_string(),
            set.node.to_string(),
            format!(
                "{} x {} x {}",
                set.banks,
                set.buffers,
                ByteSize(set.buffer_bytes)
            ),
            numbers(&set.tasks),
        ]
    });
    list(["BANKS", "NODE", "BUFFERS", "TASKS"], rows, colour_mode)
}

fn list<const N: usize>(
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    colour_mode: ColourMode,
) -> Vec<String> {
    let count = rows.len();
    if count == 0 {
        return Vec::new();
    }
    let row = |cells: [String; N]| Row {
        hue: None,
        cells: cells.into(),
    };
    let table = Table {
        headings: headings.map(str::to_owned).into(),
        rows: rows.take(MAX_LISTED).map(row).collect(),
    };
    let mut lines = grid::lines(&table, colour_mode);
    lines.extend((count > MAX_LISTED).then(|| format!("... and {} more", count - MAX_LISTED)));
    lines
}

fn numbers(tasks: &[u32]) -> String {
    format!("{:.24}", NumberList::from_iter(tasks.iter().copied()))
}
