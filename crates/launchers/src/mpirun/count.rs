//! Counts the ranks that mapping gives each host.

use pinfold_topo_model::Level;

use super::machine_map::MachineMap;
use super::policy::Policy;
use super::{MapBy, Node, RankBy};
use crate::LaunchRefusal;
use crate::machine_view::MachineView;
use crate::mapping::total;

/// Numbers that add up to the job's ranks if `-n` is not given. Most mappings give one number for
/// each host.
pub(super) fn by_default(
    policy: &Policy,
    nodes: &[Node],
    views: &[MachineView],
) -> Result<Vec<u32>, LaunchRefusal> {
    let objects: Vec<usize> = views
        .iter()
        .map(|view| policy.object().map_or(1, |level| view.domains(level).len()))
        .collect();
    let counts: Vec<u32> = match &policy.map_by {
        MapBy::Sequence => vec![policy.flags.sequence.len() as u32],
        MapBy::PeList(entries) => vec![entries.len() as u32],
        MapBy::Ppr(ranks, _) => nodes
            .iter()
            .map(|node| ranks.saturating_mul(objects[node.machine] as u32))
            .collect(),
        _ => nodes
            .iter()
            .map(|node| node.slots.min(ranks_that_fit(policy, &views[node.machine])))
            .collect(),
    };
    if total(&counts) == 0 {
        return Err(LaunchRefusal::NoRoom {
            tasks: 1,
            room: 0,
            limit: "the hosts' slots and CPUs",
        });
    }
    Ok(counts)
}

/// How many of the job's `tasks` each of `nodes` gets.
pub(super) fn count(
    policy: &Policy,
    tasks: u32,
    nodes: &[Node],
    maps: &[MachineMap],
) -> Result<Vec<u32>, LaunchRefusal> {
    let no_room = |room, limit| LaunchRefusal::NoRoom {
        tasks: tasks.into(),
        room,
        limit,
    };
    let slots: u64 = nodes.iter().map(|node| u64::from(node.slots)).sum();
    if slots < tasks.into() && !policy.flags.oversubscribe {
        return Err(no_room(slots, "the hosts' slots, without OVERSUBSCRIBE,"));
    }
    let mut counts = distribute(policy, tasks, nodes, maps);
    if total(&counts) < tasks.into() {
        let failure = (nodes.iter()).find_map(|node| maps[node.machine].failure.clone());
        return Err(failure.unwrap_or(no_room(total(&counts), "the mapping and the free CPUs")));
    }
    // With `ppr`, mpirun fills the last object even past `-n`, and fails if it cannot bind those
    // extra ranks. Only `--rank-by slot` also starts them.
    if let MapBy::Ppr(ranks, Some(_)) = policy.map_by
        && let Some(last) = counts.iter().rposition(|&count| count > 0)
    {
        let limit = policy.rank_limit(nodes[last].slots);
        let filled = counts[last].next_multiple_of(ranks).min(limit);
        maps[nodes[last].machine].first(filled as usize)?;
        if policy.rank_by == RankBy::Slot {
            counts[last] = filled;
        }
    }
    Ok(counts)
}

/// How many ranks the mapping puts on each of `nodes`. The sum is below `tasks` if room runs out.
fn distribute(policy: &Policy, tasks: u32, nodes: &[Node], maps: &[MachineMap]) -> Vec<u32> {
    let map_of = |host: usize| &maps[nodes[host].machine];
    let mut counts = vec![0; nodes.len()];
    let left = add_in_rounds(&mut counts, tasks, |host, so_far, share| {
        let (slots, map) = (nodes[host].slots, map_of(host));
        let fitting = slots.min(map.mapped.len() as u32);
        match policy.map_by {
            MapBy::Object(_) => map.next_host_switch(so_far).min(policy.rank_limit(slots)),
            MapBy::Node => so_far.saturating_add(share).min(fitting),
            MapBy::Slot => fitting,
            MapBy::PeList(_) => map.capacity().min(slots),
            _ => map.capacity().min(policy.rank_limit(slots)),
        }
    });
    // These mappings fill every host's slots first, and then add one rank to each host in turn.
    let fills_slots_first = matches!(policy.map_by, MapBy::Slot | MapBy::Node | MapBy::PeList(_));
    if policy.flags.oversubscribe && fills_slots_first {
        let one_more = |host, so_far: u32, _| (so_far + 1).min(map_of(host).capacity());
        add_in_rounds(&mut counts, left, one_more);
    }
    counts
}

/// Adds `left` ranks to `counts`, going round the hosts while any takes more, and returns how many
/// are left over. In each round a host is filled up to `target(host, count, share)`, where `share`
/// is an even share of the ranks that were left when the round began.
fn add_in_rounds(
    counts: &mut [u32],
    mut left: u32,
    target: impl Fn(usize, u32, u32) -> u32,
) -> u32 {
    let mut with_room: Vec<usize> = (0..counts.len()).collect();
    while left > 0 && !with_room.is_empty() {
        let share = (left / with_room.len() as u32).max(1);
        with_room.retain(|&host| {
            let count = &mut counts[host];
            let more = target(host, *count, share).saturating_sub(*count).min(left);
            *count += more;
            left -= more;
            target(host, *count, 1) > *count
        });
    }
    left
}

fn ranks_that_fit(policy: &Policy, view: &MachineView) -> u32 {
    let cpus = if policy.cpu_level == Level::Thread {
        view.threads.len()
    } else {
        view.cores.len()
    };
    (cpus / policy.cpus_per_rank) as u32
}
