//! Counts the ranks that mapping gives each host.

use pinfold_topo_model::Level;

use super::policy::Policy;
use super::trace::Trace;
use super::{MapBy, Node, RankBy};
use crate::LaunchRefusal;
use crate::mapping::total;
use crate::shape::Shape;

/// What each host adds to the size of a job without `-n`.
pub(super) fn by_default(
    policy: &Policy,
    nodes: &[Node],
    shapes: &[Shape],
) -> Result<Vec<u32>, LaunchRefusal> {
    let objects: Vec<usize> = shapes
        .iter()
        .map(|shape| policy.object().map_or(1, |level| shape.spans(level).len()))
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
            .map(|node| {
                node.slots
                    .min(ranks_that_fit(policy, &shapes[node.machine]))
            })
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

/// The ranks of each of `nodes`.
pub(super) fn count(
    policy: &Policy,
    tasks: u32,
    nodes: &[Node],
    traces: &[Trace],
) -> Result<Vec<u32>, LaunchRefusal> {
    let flags = policy.flags;
    let no_room = |room, limit| LaunchRefusal::NoRoom {
        tasks: tasks.into(),
        room,
        limit,
    };
    let slots: Vec<u32> = nodes.iter().map(|node| node.slots).collect();
    if total(&slots) < tasks.into() && !flags.oversubscribe {
        return Err(no_room(
            total(&slots),
            "the hosts' slots, without OVERSUBSCRIBE,",
        ));
    }
    let open_slots = |node: &Node| {
        if flags.oversubscribe {
            u32::MAX
        } else {
            node.slots
        }
    };
    let fitting = |node: &Node| node.slots.min(traces[node.machine].picks.len() as u32);

    let mut dealer = Dealer {
        counts: vec![0; nodes.len()],
        left: tasks,
    };
    match policy.map_by {
        MapBy::Object(_) => dealer.rounds(|index, so_far, _| {
            let (node, trace) = (&nodes[index], &traces[nodes[index].machine]);
            let pause = trace
                .pauses
                .get(trace.pauses.partition_point(|&pause| pause <= so_far));
            pause
                .map_or(trace.room(), |&pause| pause)
                .min(open_slots(node))
        }),
        MapBy::Node => dealer.rounds(|index, so_far, share| {
            so_far.saturating_add(share).min(fitting(&nodes[index]))
        }),
        MapBy::Slot => dealer.rounds(|index, _, _| fitting(&nodes[index])),
        MapBy::PeList(_) => {
            dealer.rounds(|index, _, _| traces[nodes[index].machine].room().min(nodes[index].slots))
        }
        _ => dealer.rounds(|index, _, _| {
            traces[nodes[index].machine]
                .room()
                .min(open_slots(&nodes[index]))
        }),
    }
    if flags.oversubscribe && matches!(policy.map_by, MapBy::Slot | MapBy::Node | MapBy::PeList(_))
    {
        dealer.rounds(|index, so_far, _| (so_far + 1).min(traces[nodes[index].machine].room()));
    }
    if dealer.left > 0 {
        let failure = nodes
            .iter()
            .find_map(|node| traces[node.machine].failure.clone());
        return Err(failure.unwrap_or(no_room(
            (tasks - dealer.left).into(),
            "the mapping and the free CPUs",
        )));
    }
    // An object that was started is completed, even past `-n`. Only ranking by slot keeps those ranks.
    if let (&MapBy::Ppr(ranks, Some(_)), Some(last)) = (
        &policy.map_by,
        dealer.counts.iter().rposition(|&count| count > 0),
    ) {
        let completed = dealer.counts[last]
            .next_multiple_of(ranks)
            .min(open_slots(&nodes[last]));
        traces[nodes[last].machine].first(completed as usize)?;
        if policy.rank_by == RankBy::Slot {
            dealer.counts[last] = completed;
        }
    }
    Ok(dealer.counts)
}

fn ranks_that_fit(policy: &Policy, shape: &Shape) -> u32 {
    let cpus = if policy.cpu == Level::Thread {
        shape.threads.len()
    } else {
        shape.cores.len()
    };
    (cpus / policy.cpus_per_rank) as u32
}

struct Dealer {
    counts: Vec<u32>,
    left: u32,
}

impl Dealer {
    /// Goes round the hosts for as long as any takes more. Given a host, its count and an even
    /// share of what was left when the round began, `goal` is the count that it goes up to.
    fn rounds(&mut self, goal: impl Fn(usize, u32, u32) -> u32) {
        let mut open: Vec<usize> = (0..self.counts.len()).collect();
        while self.left > 0 && !open.is_empty() {
            let share = (self.left / open.len() as u32).max(1);
            open.retain(|&host| {
                let count = &mut self.counts[host];
                let more = goal(host, *count, share)
                    .saturating_sub(*count)
                    .min(self.left);
                *count += more;
                self.left -= more;
                goal(host, *count, 1) > *count
            });
        }
    }
}
