//! Chooses the step's hosts, and gives each its ranks.

use pinfold_placement::{HostOrder, Hosts};

use super::step::Node;
use super::{AcrossNodes, Srun};
use crate::LaunchRefusal;
use crate::mapping::{counts_of, order_of, top_up, total};
use crate::words::host_finder;

/// Each host's count of tasks, and the order of their ranks. `nodes` are the distinct machines.
pub(super) fn distribute(
    srun: &Srun,
    hosts: Hosts,
    nodes: &[Node],
) -> Result<(Vec<u32>, HostOrder), LaunchRefusal> {
    let find = host_finder(hosts);
    let indexes = |names: &[String]| {
        names
            .iter()
            .map(|name| Ok(find(name)? as u32))
            .collect::<Result<Vec<u32>, _>>()
    };
    let (named, excluded) = (indexes(&srun.nodelist)?, indexes(&srun.exclude)?);
    let size = hosts.list().len();

    let order = match srun.across_nodes {
        AcrossNodes::Block => HostOrder::Block,
        AcrossNodes::Cyclic => HostOrder::Plane(1),
        AcrossNodes::Plane(size) => HostOrder::Plane(size),
        AcrossNodes::Arbitrary => {
            let tasks = srun.tasks.map_or(named.len(), |tasks| tasks as usize);
            let listed = named.get(..tasks).ok_or(LaunchRefusal::NoRoom {
                tasks: tasks as u64,
                room: named.len() as u64,
                limit: "the entries of --nodelist",
            })?;
            let counts = counts_of(listed, size);
            let order = order_of(listed, &counts);
            return Ok((counts, order));
        }
    };

    // The named hosts come first, so that they are in any choice of the first so many.
    let (mentions, exclusions) = (counts_of(&named, size), counts_of(&excluded, size));
    if mentions
        .iter()
        .zip(&exclusions)
        .any(|(&named, &excluded)| named > 0 && excluded > 0)
    {
        return Err(LaunchRefusal::Conflict(
            "a host is in both --nodelist and --exclude",
        ));
    }
    let mut chosen: Vec<usize> = (srun.relative as usize..size)
        .filter(|&host| exclusions[host] == 0)
        .collect();
    chosen.sort_by_key(|&host| mentions[host] == 0);
    let named = mentions.iter().filter(|&&mentions| mentions > 0).count();
    let (fewest, most) = match srun.nodes {
        Some((_, most)) if named > most as usize => {
            return Err(LaunchRefusal::Conflict(
                "--nodelist names more hosts than --nodes permits",
            ));
        }
        Some((fewest, most)) => (fewest as usize, most as usize),
        None if named > 0 => (named, named),
        // The allocation's size stands in for --nodes, whatever is excluded.
        None if !excluded.is_empty() => (size, size),
        None => (1, size),
    };
    let fewest = srun
        .tasks
        .map_or(fewest, |tasks| fewest.min(tasks as usize));
    if chosen.len() < fewest.max(1) {
        return Err(LaunchRefusal::TooFewHosts {
            asked: fewest,
            available: chosen.len(),
        });
    }
    chosen.truncate(most.min(srun.tasks.map_or(most, |tasks| tasks as usize)));
    chosen.sort_unstable();

    let implied = chosen.len() as u64 * u64::from(srun.tasks_per_node.unwrap_or(1));
    let tasks = srun
        .tasks
        .or(implied.try_into().ok())
        .ok_or(LaunchRefusal::TooManyTasks(implied))?;
    let capacities: Vec<u32> = chosen
        .iter()
        .map(|&host| nodes[hosts.list()[host].machine].capacity())
        .collect();
    let mut counts = vec![0; size];
    for (host, count) in chosen
        .into_iter()
        .zip(count_tasks(srun, tasks, capacities, fewest)?)
    {
        counts[host] = count;
    }
    Ok((counts, if size == 1 { HostOrder::Block } else { order }))
}

fn count_tasks(
    srun: &Srun,
    tasks: u32,
    mut capacities: Vec<u32>,
    fewest: usize,
) -> Result<Vec<u32>, LaunchRefusal> {
    let no_room = |room, limit| LaunchRefusal::NoRoom {
        tasks: tasks.into(),
        room,
        limit,
    };
    let most = srun.tasks_per_node.unwrap_or(tasks);
    let room = capacities.len() as u64 * u64::from(most);
    if room < tasks.into() {
        return Err(no_room(room, "--ntasks-per-node and the hosts"));
    }
    capacities
        .iter_mut()
        .for_each(|capacity| *capacity = most.min(*capacity));
    if !srun.overcommit && total(&capacities) < tasks.into() {
        return Err(no_room(
            total(&capacities),
            if srun.needs_devices() {
                "the hosts' CPUs and GPUs"
            } else {
                "the hosts' CPUs, without --overcommit,"
            },
        ));
    }
    if tasks > pinfold_placement::JobSpec::MAX_TASKS {
        return Err(LaunchRefusal::TooManyTasks(tasks.into()));
    }

    let packs = srun.pack && srun.across_nodes == AcrossNodes::Block;
    if packs {
        let mut room = 0;
        let enough = capacities.iter().position(|&capacity| {
            room += u64::from(capacity);
            room >= tasks.into()
        });
        capacities.truncate(enough.map_or(capacities.len(), |last| fewest.max(last + 1)));
    }
    let step = match srun.across_nodes {
        AcrossNodes::Plane(size) => size,
        _ if packs => u32::MAX,
        _ => 1,
    };
    let mut counts = vec![1; capacities.len()];
    let left = top_up(
        &mut counts,
        &capacities,
        step,
        tasks - capacities.len() as u32,
    );
    let overcommitted = vec![most; counts.len()];
    top_up(
        &mut counts,
        &overcommitted,
        if packs { 1 } else { step },
        left,
    );
    Ok(counts)
}
