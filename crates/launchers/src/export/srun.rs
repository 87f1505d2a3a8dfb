//! A plan as srun's flags.

use std::collections::BTreeMap;

use pinfold_placement::{HostOrder, MemoryPolicy, Overview};
use pinfold_topo_model::{CpuSet, Id, IdSet, MaskStyle};

use super::{ExportError, PlacedRank, Printer, command_line, quoted};
use crate::mapping::{is_even, shortest_cycle};

pub(super) fn flags<'a>(overview: &'a Overview) -> Result<Printer<'a>, ExportError> {
    let local = ranks_of_any_host(overview)?;
    let mut flags = Vec::new();
    if local.len()
        > local
            .iter()
            .map(|placed| placed.cpus)
            .collect::<CpuSet>()
            .len()
    {
        flags.push("--overcommit".to_owned());
    }
    let cpus = local.iter().map(|placed| placed.cpus);
    flags.push(if local.iter().all(|placed| placed.task.cpus.is_none()) {
        "--cpu-bind=none".to_owned()
    } else {
        format!("--cpu-bind=mask_cpu:{}", masks(cpus))
    });
    flags.extend(mem_bind_flag(&local)?);

    let (flags, distribution) = (command_line(flags), distribution(overview));
    Ok(Box::new(move |f| {
        match distribution {
            Some((hosts, _)) => write!(f, "--nodes={hosts}")?,
            None => {
                let mut separator = "--nodelist=";
                for (_, host, _) in overview.ranks() {
                    let name = quoted(&overview.hosts.list()[host as usize].name);
                    write!(f, "{separator}{name}")?;
                    separator = ",";
                }
            }
        }
        let tasks = overview.ranks().count();
        let method = distribution.map_or("arbitrary", |(_, method)| method);
        write!(f, " --ntasks={tasks} --distribution={method} {flags}")
    }))
}

/// One rank for each local rank. srun uses one list of masks on every host, so all ranks with the
/// same local rank must be placed alike.
fn ranks_of_any_host<'a>(overview: &'a Overview) -> Result<Vec<PlacedRank<'a>>, ExportError> {
    let mut by_local_rank = BTreeMap::new();
    for placed in PlacedRank::of_first_hosts(overview) {
        let first = by_local_rank
            .entry(placed.task.local_rank)
            .or_insert(placed);
        let (ours, theirs) = (placed.task, first.task);
        if ours.cpus != theirs.cpus
            || (ours.memory.policy.takes_nodes() && ours.memory != theirs.memory)
        {
            return Err(ExportError::HostsDiffer(theirs.rank, ours.rank));
        }
    }
    Ok(by_local_rank.into_values().collect())
}

fn mem_bind_flag(local: &[PlacedRank]) -> Result<Option<String>, ExportError> {
    let mut prefix = None;
    for memory in local.iter().map(|placed| &placed.task.memory) {
        prefix = match memory.policy {
            MemoryPolicy::FirstTouch => None,
            MemoryPolicy::Bind => Some(""),
            MemoryPolicy::Prefer if memory.nodes.len() == 1 => Some("prefer,"),
            _ => {
                return Err(ExportError::Policy {
                    tool: "srun",
                    memory: memory.clone(),
                });
            }
        };
    }
    let nodes = local.iter().map(|placed| &placed.task.memory.nodes);
    Ok(prefix.map(|prefix| format!("--mem-bind={prefix}mask_mem:{}", masks(nodes))))
}

/// The values of `--nodes` and `--distribution` that put every rank on its planned host. `None` if
/// there are none, and `--nodelist` must name each rank's host.
pub(super) fn distribution(overview: &Overview) -> Option<(usize, &'static str)> {
    let by_rank = || overview.ranks().map(|(_, host, _)| host);
    let mut counts = vec![0; overview.hosts.list().len()];
    by_rank().for_each(|host| counts[host as usize] += 1);
    while counts.pop_if(|count| *count == 0).is_some() {}
    let (_, method) = [(HostOrder::Block, "block"), (HostOrder::Plane(1), "cyclic")]
        .into_iter()
        .find(|(order, _)| order.places(&counts).map(|(host, _)| host).eq(by_rank()))?;
    is_even(&counts).then_some((counts.len(), method))
}

/// A list of hexadecimal masks. srun repeats the list, so only its shortest cycle is written.
fn masks<'a, I: Id + 'a>(sets: impl Iterator<Item = &'a IdSet<I>>) -> String {
    let masks: Vec<String> = sets.map(|set| set.to_mask(MaskStyle::Taskset)).collect();
    shortest_cycle(&masks).join(",")
}
