//! A plan as a table.

use std::io::{self, Write};

use pinfold::{Plan, Task};

type Column = (&'static str, fn(&Task) -> String);

const COLUMNS: [Column; 6] = [
    ("RANK", |task| task.rank.to_string()),
    ("CPUS", |task| {
        task.cpus
            .as_ref()
            .map_or("unbound".to_owned(), ToString::to_string)
    }),
    ("POLICY", |task| task.memory.policy.to_string()),
    ("NODES", |task| task.memory.nodes.to_string()),
    ("DEVICES", |task| {
        spaced(task.devices.iter().map(|device| device.id().to_string()))
    }),
    ("ROLES", |task| {
        spaced(
            task.roles
                .iter()
                .map(|(name, cpus)| format!("{name}={cpus}")),
        )
    }),
];

fn spaced(words: impl Iterator<Item = String>) -> String {
    words.collect::<Vec<_>>().join(" ")
}

pub(super) fn write(out: &mut impl Write, plan: &Plan) -> io::Result<()> {
    let measure = |(title, cell): Column| {
        let width = plan
            .tasks
            .iter()
            .map(|task| cell(task).len())
            .max()
            .filter(|&width| width > 0)?;
        Some((title, cell, width.max(title.len())))
    };
    let columns: Vec<_> = COLUMNS.into_iter().filter_map(measure).collect();
    let header: String = columns
        .iter()
        .map(|(title, _, width)| format!("{title:width$}  "))
        .collect();
    writeln!(out, "{}", header.trim_end())?;
    for task in &plan.tasks {
        let row: String = columns
            .iter()
            .map(|(_, cell, width)| format!("{:width$}  ", cell(task)))
            .collect();
        writeln!(out, "{}", row.trim_end())?;
    }
    Ok(())
}
