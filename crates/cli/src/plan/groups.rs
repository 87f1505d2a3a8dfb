//! What a plan's ranks share: groups, the tree of their leaders, and the locality of two.

use std::io::{self, Write};
use std::num::NonZeroU32;

use pinfold::{Groups, Hosts, Outline, Shared};
use serde_json::json;

use crate::error::{Error, Result};
use crate::output::Output;

#[derive(clap::Args)]
#[command(next_help_heading = "In place of the tasks")]
#[group(multiple = false)]
pub(super) struct GroupArgs {
    /// Show the ranks that share an L3, a NUMA node, a package and a host, and their leaders
    #[arg(long)]
    groups: bool,
    /// Show each rank's parent and children in the tree of leaders
    #[arg(long, value_name = "RADIX")]
    tree: Option<NonZeroU32>,
    /// Show what two ranks share
    #[arg(long, value_name = "RANK,RANK", value_parser = pair)]
    locality: Option<[u32; 2]>,
}

fn pair(text: &str) -> Result<[u32; 2], &'static str> {
    let ranks = text
        .split_once(',')
        .and_then(|(a, b)| Some([a.trim().parse().ok()?, b.trim().parse().ok()?]));
    ranks.ok_or("expected two ranks, such as 0,5")
}

impl GroupArgs {
    pub(super) fn are_given(&self) -> bool {
        self.groups || self.tree.is_some() || self.locality.is_some()
    }

    pub(super) fn write(
        &self,
        out: &mut Output,
        hosts: Hosts,
        outline: Outline,
        as_json: bool,
    ) -> Result<()> {
        if let Some(ranks) = self.locality {
            return locality(out, hosts, &outline, ranks, as_json);
        }
        let groups = Groups::new(hosts, &outline.into_plan());
        match self.tree.map(|radix| groups.tree(radix)) {
            Some(tree) if as_json => out.json(&json!({"version": 1, "tree": tree})),
            None if as_json => out.json(&json!({"version": 1, "groups": groups.all()})),
            Some(tree) => table(
                out,
                ["RANK", "PARENT", "CHILDREN"],
                tree.iter().map(|node| {
                    [
                        node.rank.to_string(),
                        ranges(node.parent.as_slice()),
                        ranges(&node.children),
                    ]
                }),
            ),
            None => table(
                out,
                ["TIER", "HOST", "LEADER", "RANKS"],
                groups.all().iter().map(|group| {
                    [
                        group.tier.to_string(),
                        hosts.list()[group.host as usize].name.clone(),
                        group.leader.to_string(),
                        ranges(&group.ranks),
                    ]
                }),
            ),
        }?;
        Ok(())
    }
}

fn locality(
    out: &mut Output,
    hosts: Hosts,
    outline: &Outline,
    ranks: [u32; 2],
    as_json: bool,
) -> Result<()> {
    let [a, b] = ranks.map(|rank| {
        outline
            .task(rank)
            .ok_or_else(|| Error::input(format!("the job has no rank {rank}")))
    });
    let (a, b) = (a?, b?);
    let locality = hosts.locality(&a, &b);
    let names = |things: Shared| -> Vec<String> {
        things
            .iter_names()
            .map(|(name, _)| name.to_lowercase().replace('_', "-"))
            .collect()
    };
    if as_json {
        out.json(&json!({"version": 1, "ranks": ranks, "shared": names(locality.shared()), "unknown": names(locality.unknown())}))?;
    } else {
        writeln!(out, "ranks {} and {} share {locality}", a.rank, b.rank)?;
    }
    Ok(())
}

/// Such as `0-3,8`.
fn ranges(ranks: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    match ranks {
        [] => "-".to_owned(),
        _ => ranks
            .chunk_by(|a, b| a + 1 == *b)
            .map(range)
            .collect::<Vec<_>>()
            .join(","),
    }
}

fn table<const N: usize>(
    out: &mut Output,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<[String; N]> = [titles.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths: Vec<usize> = (0..N - 1)
        .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0))
        .collect();
    for row in &rows {
        for (cell, width) in row.iter().zip(&widths) {
            write!(out, "{cell:width$}  ")?;
        }
        writeln!(out, "{}", row[N - 1])?;
    }
    Ok(())
}
