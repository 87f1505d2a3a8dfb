//! Chooses the step's hosts, and gives each its ranks.

use pinfold_placement::{HostOrder, Hosts, JobSpec};

use super::allocation::{Allocation, Node};
use super::{AcrossNodes, Srun};
use crate::LaunchRefusal;
use crate::command_line::host_finder;
use crate::mapping::{counts_of, fill_in_rounds, order_of, total};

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

    let (chosen, fewest) = choose_hosts(srun, size, &named, &excluded)?;
    let by_node: Vec<u32> = allocation.nodes.iter().map(Node::capacity).collect();
    let capacities = Vec::from_iter(chosen.iter().map(|&host| by_node[allocation.node_of[host]]));
    let tasks = total_tasks(srun, &capacities)?;
    let on_chosen = count_tasks(srun, tasks, capacities, fewest)?;
    let mut counts = vec![0; size];
    for (host, count) in chosen.into_iter().zip(on_chosen) {
        counts[host] = count;
    }
    Ok((counts, if size == 1 { HostOrder::Block } else { order }))
}

/// The hosts that the step may use, out of the allocation's `size`, and the fewest that it needs.
fn choose_hosts(
    srun: &Srun,
    size: usize,
    named: &[u32],
    excluded: &[u32],
) -> Result<(Vec<usize>, usize), LaunchRefusal> {
    let (times_named, times_excluded) = (counts_of(named, size), counts_of(excluded, size));
    if named.iter().any(|&host| times_excluded[host as usize] > 0) {
        return Err(LaunchRefusal::Conflict(
            "a host is in both --nodelist and --exclude",
        ));
    }
    let mut chosen: Vec<usize> = (srun.relative as usize..size)
        .filter(|&host| times_excluded[host] == 0)
        .collect();
    // The hosts of --nodelist come first, so that cutting the list short below keeps them.
    chosen.sort_by_key(|&host| times_named[host] == 0);
    let named = times_named
        .iter()
        .filter(|&&times_named| times_named > 0)
        .count();
    let (fewest, most) = match srun.nodes {
        Some((_, most)) if named > most as usize => {
            return Err(LaunchRefusal::Conflict(
                "--nodelist names more hosts than --nodes permits",
            ));
        }
        Some((fewest, most)) => (fewest as usize, most as usize),
        None if named > 0 => (named, named),
        // Without --nodes, srun asks for as many hosts as the allocation has, even if some are
        // excluded.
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
    Ok((chosen, fewest))
}

/// How many tasks the step has in all. `capacities` says how many fit on each of its hosts.
fn total_tasks(srun: &Srun, capacities: &[u32]) -> Result<u32, LaunchRefusal> {
    let hosts = capacities.len() as u64;
    let tasks = match (srun.tasks, srun.tasks_per_node, srun.cpus_per_task) {
        (Some(tasks), ..) => tasks.into(),
        (_, Some(each), _) => hosts * u64::from(each),
        // -c without a count of tasks fills the hosts.
        (.., Some(_)) => total(capacities).max(hosts),
        _ => hosts,
    };
    let tasks = tasks.max(srun.gpus.implied_tasks(capacities.len()));
    u32::try_from(tasks).map_err(|_| LaunchRefusal::TooManyTasks(tasks))
}

/// Each chosen host's count of tasks. The list is shorter than `capacities` if `Pack` needs fewer.
fn count_tasks(
    srun: &Srun,
    tasks: u32,
    mut capacities: Vec<u32>,
    fewest: usize,
) -> Result<Vec<u32>, LaunchRefusal> {
    // srun ignores --ntasks-per-node if the tasks do not fit within it.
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
    if tasks > JobSpec::MAX_TASKS {
        return Err(LaunchRefusal::TooManyTasks(tasks.into()));
    }

    // `Pack` uses as few hosts as possible. In a block distribution it also fills each host before
    // the next.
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
    let left = tasks - capacities.len() as u32;
    let left = fill_in_rounds(&mut counts, &capacities, step, left);
    // Under --overcommit, the tasks that found no room go round the hosts again.
    let (limits, step) = (vec![most; counts.len()], if packs { 1 } else { step });
    fill_in_rounds(&mut counts, &limits, step, left);
    Ok(counts)
}
