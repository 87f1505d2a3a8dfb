//! `--groups`, `--tree` and `--locality`, which show the hardware that a plan's ranks share.

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZeroU32;

use pinfold::plan::Hosts;
use pinfold::{Groups, Outline, Shared};
use serde::ser::{Serialize, Serializer};
use serde_json::json;

use crate::error::{Error, Result};
use crate::output::Output;

#[derive(clap::Args)]
#[command(next_help_heading = "Show groups of ranks instead")]
#[group(multiple = false)]
pub(super) struct GroupArgs {
    /// Show the ranks that share an L3, a NUMA node, a package and a host, and their leaders
    #[arg(long)]
    groups: bool,
    /// Show each rank's parent and children in the tree of leaders
    #[arg(long, value_name = "RADIX")]
    tree: Option<NonZeroU32>,
    /// Show the levels, such as L3 or host, that two ranks share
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
        outline: &Outline,
        as_json: bool,
    ) -> Result<()> {
        if let Some(ranks) = self.locality {
            return locality(out, hosts, outline, ranks, as_json);
        }
        let groups = Groups::from(outline.overview());
        match self.tree {
            Some(radix) if as_json => json_list(out, "tree", || groups.tree_nodes(radix)),
            None if as_json => json_list(out, "groups", || groups.all()),
            Some(radix) => out.table(["RANK", "PARENT", "CHILDREN"], || {
                groups.tree_nodes(radix).map(|node| {
                    [
                        node.rank.to_string(),
                        ranges(node.parent.as_slice()),
                        ranges(&node.children),
                    ]
                })
            }),
            None => out.table(["TIER", "HOST", "LEADER", "RANKS"], || {
                groups.all().map(|group| {
                    [
                        group.tier.to_string(),
                        hosts.list()[group.host as usize].name.clone(),
                        group.leader.to_string(),
                        ranges(&group.ranks),
                    ]
                })
            }),
        }?;
        Ok(())
    }
}

/// Writes a document that has one list, under `key`.
fn json_list<I: Iterator<Item: Serialize>>(
    out: &mut Output,
    key: &str,
    items: impl Fn() -> I,
) -> std::io::Result<()> {
    out.versioned_json(&BTreeMap::from([(key, List(items))]))
}

/// A list that is serialized straight from an iterator, since a job can have millions of ranks.
struct List<F>(F);

impl<I: Iterator<Item: Serialize>, F: Fn() -> I> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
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
    let locality = pinfold::launchers::locality(hosts, &a, &b);
    let names = |things: Shared| -> Vec<String> {
        things
            .iter_names()
            .map(|(name, _)| name.to_lowercase().replace('_', "-"))
            .collect()
    };
    if as_json {
        let (shared, unknown) = (names(locality.shared()), names(locality.unknown()));
        out.json(&json!({"version": 1, "ranks": ranks, "shared": shared, "unknown": unknown}))?;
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
