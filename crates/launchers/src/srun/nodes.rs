//! Chooses the step's hosts, and gives each its ranks.

use pinfold_placement::{HostOrder, Hosts};

use super::allocation::{Allocation, Node};
use super::{AcrossNodes, Srun};
use crate::LaunchRefusal;
use crate::mapping::{counts_of, order_of, top_up, total};
use crate::words::host_finder;

/// Each host's count of tasks, and the order of their ranks.
pub(super) fn distribute(
    srun: &Srun,
    hosts: Hosts,
    allocation: &Allocation,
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
        None => (1, srun.allocation.map_or(size, |hosts| hosts as usize)),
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

    let by_node: Vec<u32> = allocation.nodes.iter().map(Node::capacity).collect();
    let capacities = chosen.iter().map(|&host| by_node[allocation.node_of[host]]);
    let capacities: Vec<u32> = capacities.collect();
    let tasks = match (srun.tasks, srun.tasks_per_node, srun.cpus_per_task) {
        (Some(tasks), ..) => tasks.into(),
        (_, Some(each), _) => chosen.len() as u64 * u64::from(each),
        // -c alone fills the hosts.
        (.., Some(_)) => total(&capacities).max(chosen.len() as u64),
        _ => chosen.len() as u64,
    };
    let tasks = tasks.max(srun.gpus.implied_tasks(chosen.len()));
    let tasks = u32::try_from(tasks).map_err(|_| LaunchRefusal::TooManyTasks(tasks))?;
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
    // srun drops a limit that leaves too little room.
    let has_room = |&most: &u32| capacities.len() as u64 * u64::from(most) >= tasks.into();
    let most = srun.tasks_per_node.filter(has_room).unwrap_or(tasks);
    capacities
        .iter_mut()
        .for_each(|capacity| *capacity = most.min(*capacity));
    if !srun.overcommit && total(&capacities) < tasks.into() {
        return Err(LaunchRefusal::NoRoom {
            tasks: tasks.into(),
            room: total(&capacities),
            limit: "the hosts' CPUs, without --overcommit,",
        });
    }
    if tasks > pinfold_placement::JobSpec::MAX_TASKS {
        return Err(LaunchRefusal::TooManyTasks(tasks.into()));
    }

    // Pack takes the fewest hosts, and under block fills each before the next.
    let is_block = srun.across_nodes == AcrossNodes::Block;
    let packs = is_block && srun.pack.unwrap_or(srun.site().pack_nodes);
    if packs || srun.pack == Some(true) {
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
