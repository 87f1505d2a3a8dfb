//! A plan as srun's flags.

use std::collections::BTreeMap;

use pinfold_placement::{HostOrder, Hosts, MemoryPolicy};
use pinfold_topo_model::{CpuSet, Id, IdSet, MaskStyle};

use super::{ExportError, Seat, command_line};
use crate::mapping::{counts_of, is_even, order_of, shortest_cycle};

pub(super) fn flags(hosts: Hosts, seats: &[Seat]) -> Result<String, ExportError> {
    let mut by_local_rank = BTreeMap::new();
    for seat in seats {
        let first: &Seat = by_local_rank.entry(seat.task.local_rank).or_insert(seat);
        let (ours, theirs) = (seat.task, first.task);
        if ours.cpus != theirs.cpus
            || (ours.memory.policy.takes_nodes() && ours.memory != theirs.memory)
        {
            return Err(ExportError::HostsDiffer(theirs.rank, ours.rank));
        }
    }
    let local: Vec<&Seat> = by_local_rank.into_values().collect();

    let mut flags = distribution(hosts, seats);
    if local.len() > local.iter().map(|seat| seat.cpus).collect::<CpuSet>().len() {
        flags.push("--overcommit".to_owned());
    }
    flags.push(if local.iter().all(|seat| seat.task.cpus.is_none()) {
        "--cpu-bind=none".to_owned()
    } else {
        format!(
            "--cpu-bind=mask_cpu:{}",
            masks(local.iter().map(|seat| seat.cpus))
        )
    });

    let mut prefix = None;
    for memory in local.iter().map(|seat| &seat.task.memory) {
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
    let nodes = local.iter().map(|seat| &seat.task.memory.nodes);
    flags.extend(prefix.map(|prefix| format!("--mem-bind={prefix}mask_mem:{}", masks(nodes))));
    Ok(command_line(flags))
}

/// Hosts are named only where no distribution gives the plan's ranks.
fn distribution(hosts: Hosts, seats: &[Seat]) -> Vec<String> {
    let by_rank: Vec<u32> = seats.iter().map(|seat| seat.task.host).collect();
    let mut counts = counts_of(&by_rank, hosts.list().len());
    let order = order_of(&by_rank, &counts);
    while counts.pop_if(|count| *count == 0).is_some() {}
    let (first, how) = match order {
        HostOrder::Block if is_even(&counts) => (format!("--nodes={}", counts.len()), "block"),
        HostOrder::Plane(1) if is_even(&counts) => (format!("--nodes={}", counts.len()), "cyclic"),
        _ => {
            let names: Vec<&str> = by_rank
                .iter()
                .map(|&host| hosts.list()[host as usize].name.as_str())
                .collect();
            (format!("--nodelist={}", names.join(",")), "arbitrary")
        }
    };
    vec![
        first,
        format!("--ntasks={}", seats.len()),
        format!("--distribution={how}"),
    ]
}

fn masks<'a, I: Id + 'a>(sets: impl Iterator<Item = &'a IdSet<I>>) -> String {
    let masks: Vec<String> = sets.map(|set| set.to_mask(MaskStyle::Taskset)).collect();
    shortest_cycle(&masks).join(",")
}
