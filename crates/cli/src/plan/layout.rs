//! A plan's arenas and payload banks as tables.

use std::io::{self, Write};

use pinfold::{ByteSize, HugePageChoice, Layout};

/// Writes the tables of each layout, each after an empty line.
pub(super) fn write(out: &mut impl Write, layouts: &[Layout]) -> io::Result<()> {
    for layout in layouts {
        if layouts.len() > 1 || layout.hosts.iter().any(|run| run.end > 1) {
            let hosts = layout.hosts.iter().cloned().flatten();
            writeln!(out, "\non each of hosts {}:", runs(hosts))?;
        }
        if !layout.arenas.is_empty() {
            arenas(out, layout)?;
        }
        if !layout.banks.is_empty() {
            banks(out, layout)?;
        }
    }
    Ok(())
}

fn arenas(out: &mut impl Write, layout: &Layout) -> io::Result<()> {
    let rows = layout.arenas.iter().enumerate().map(|(index, arena)| {
        let fallback: Vec<_> = arena.fallback.iter().map(ToString::to_string).collect();
        [
            index.to_string(),
            arena.nodes.to_string(),
            format!("{:#}", ByteSize(arena.bytes)),
            arena.shards.to_string(),
            arena.cpus.to_string(),
            runs(arena.tasks.iter().copied()),
            if fallback.is_empty() {
                "none".to_owned()
            } else {
                fallback.join(" ")
            },
        ]
    });
    let titles = [
        "ARENA", "NODES", "SIZE", "SHARDS", "CPUS", "TASKS", "FALLBACK",
    ];
    table(out, titles, rows)?;

    let total = ByteSize(layout.arenas.iter().map(|arena| arena.bytes).sum());
    write!(out, "{total:#} in all")?;
    match layout.huge_pages {
        Some(HugePageChoice::Transparent) => write!(out, ", in transparent huge pages")?,
        Some(HugePageChoice::Reserved(size)) => write!(out, ", in reserved pages of {size}")?,
        None => {}
    }
    for (word, applies) in [("strict", layout.strict), ("prefaulted", layout.prefault)] {
        if applies {
            write!(out, ", {word}")?;
        }
    }
    writeln!(out)
}

fn banks(out: &mut impl Write, layout: &Layout) -> io::Result<()> {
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
            runs(set.tasks.iter().copied()),
        ]
    });
    table(out, ["BANKS", "NODE", "BUFFERS", "TASKS"], rows)
}

fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max));
    writeln!(out)?;
    for row in &rows {
        let cells = row.iter().zip(widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// Ascending numbers, written as a cpulist is.
fn runs(numbers: impl Iterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.collect();
    let runs = numbers
        .chunk_by(|one, next| one + 1 == *next)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    runs.collect::<Vec<_>>().join(",")
}
