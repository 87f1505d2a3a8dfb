//! Chooses the hosts of a job that treats all hosts alike: the fewest racks, then the fewest hosts,
//! then the lowest cost.
//!
//! The fewest racks follow from taking the largest first. Two dynamic programs over the racks do
//! the rest. [`RoomTable`] ignores cost, and finds the fewest hosts. [`Search`] then finds the
//! cheapest choice of that many, and uses the table to drop partial choices that cannot be
//! completed.

use std::cmp::Reverse;
use std::iter;

use super::search::{Candidate, Cost};

/// The largest size of a [`RoomTable`]. Beyond it, the racks with the least room are left out.
const MAX_CELLS: usize = 1 << 20;

/// The best hosts whose room adds up to `tasks`, or `None` if all together have too little.
pub(super) fn choose(mut candidates: Vec<Candidate>, tasks: u64) -> Option<Vec<usize>> {
    candidates.sort_unstable_by_key(|c| (c.rack, Reverse(c.room), c.cost, c.host));
    let racks = candidates.chunk_by(|a, b| a.rack == b.rack);
    let mut racks = Vec::from_iter(racks.map(Rack::new));
    racks.sort_by_key(|rack| Reverse(rack.room()));
    let largest = prefix_sums(racks.iter().map(Rack::room));
    let count = largest.iter().position(|&room| room >= tasks)?;
    let others = largest[count.checked_sub(1)?];
    // A rack is of use only if it completes the job together with the `count - 1` largest.
    let useful = racks.partition_point(|rack| others + rack.room() >= tasks);
    racks.truncate(useful.min(count + MAX_CELLS / count));

    let table = RoomTable::new(&racks, &largest[..=count], tasks);
    let &(hosts, most) = table.frontier(0, count).first()?;
    let mut search = Search {
        table,
        tasks,
        hosts,
        slack: most - tasks,
        history: Vec::new(),
    };
    let cheapest = search.cheapest(&racks, count)?;
    Some(search.hosts_of(cheapest))
}

/// 0, the first number, the first two together, and so on.
fn prefix_sums(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut sum = 0;
    let add = |number| {
        sum += number;
        sum
    };
    iter::once(0).chain(numbers).map(add).collect()
}

struct Rack<'a> {
    /// Sorted by descending room, then by cost.
    hosts: &'a [Candidate],
    /// `most[n]` is the room of its `n` largest hosts.
    most: Vec<u64>,
}

impl<'a> Rack<'a> {
    fn new(hosts: &'a [Candidate]) -> Self {
        let most = prefix_sums(hosts.iter().map(|host| host.room.into()));
        Self { hosts, most }
    }

    fn room(&self) -> u64 {
        self.most[self.hosts.len()]
    }
}

/// Pairs of a number of hosts and the most room that this many hosts can have. Both numbers ascend.
type Frontier = Vec<(usize, u64)>;

/// For each suffix of the racks and each number of racks taken from it, the room that they can add.
struct RoomTable {
    racks: usize,
    /// Indexed by how many racks of the suffix are taken, then by how many are skipped.
    cells: Vec<Vec<Frontier>>,
}

impl RoomTable {
    /// `largest[n]` is the room of the `n` largest racks, up to the number that the job needs.
    fn new(racks: &[Rack], largest: &[u64], tasks: u64) -> Self {
        let count = largest.len() - 1;
        let first = racks[..count].iter().flat_map(|rack| rack.hosts);
        let mut rooms = Vec::from_iter(first.map(|host| u64::from(host.room)));
        rooms.sort_unstable_by_key(|&room| Reverse(room));
        let most_hosts = prefix_sums(rooms.into_iter()).partition_point(|&room| room < tasks);
        let roomiest = racks.iter().map(|rack| rack.most[1]).max().unwrap_or(0);

        let mut cells = vec![vec![vec![(0, 0)]; racks.len() - count + 1]];
        let mut best = Vec::new();
        for taken in 1..=count {
            let mut row: Vec<Frontier> = Vec::new();
            for (skipped, after) in cells[taken - 1].iter().enumerate() {
                let rack = &racks[racks.len() - taken - skipped];
                let without = row.last().map_or(&[][..], Vec::as_slice);
                let fewest = [without, after].into_iter().flat_map(<[_]>::first).min();
                let fewest = fewest.map_or(0, |&(hosts, _)| hosts);
                best.clear();
                let mut offer = |hosts: usize, room: u64| {
                    let by_hosts = (most_hosts - hosts) as u64 * roomiest;
                    if room + largest[count - taken].min(by_hosts) >= tasks {
                        best.resize(best.len().max(hosts - fewest + 1), 0);
                        best[hosts - fewest] = room.max(best[hosts - fewest]);
                    }
                };
                without.iter().for_each(|&(hosts, room)| offer(hosts, room));
                for &(hosts, room) in after {
                    let more = (hosts + 1..=most_hosts).zip(&rack.most[1..]);
                    more.for_each(|(hosts, more)| offer(hosts, room + more));
                }
                // Keep a number of hosts only if it has more room than every smaller number.
                let mut max = 0;
                let mut frontier = Vec::from_iter((fewest..).zip(best.iter().copied()));
                frontier.retain(|&(_, room)| {
                    let improves = room > max;
                    max = max.max(room);
                    improves
                });
                row.push(frontier);
            }
            cells.push(row);
        }
        let racks = racks.len();
        Self { racks, cells }
    }

    /// The frontier for taking `taken` racks from index `first` on. It omits entries that cannot be
    /// part of the best choice.
    fn frontier(&self, first: usize, taken: usize) -> &[(usize, u64)] {
        let skipped = self.racks.checked_sub(first + taken);
        let cell = skipped.and_then(|skipped| self.cells[taken].get(skipped));
        cell.map_or(&[], Vec::as_slice)
    }
}

/// A set of hosts. It refers to earlier sets by their indexes in [`Search::history`], so that
/// extending a set copies nothing.
#[derive(Clone, Copy)]
enum Step<'a> {
    Start,
    /// An earlier set, and more hosts.
    Add(usize, &'a [Candidate]),
    /// The union of two earlier sets.
    Join(usize, usize),
}

#[derive(Clone, Copy)]
struct Choice<'a> {
    hosts: usize,
    room: u64,
    cost: Cost,
    step: Step<'a>,
}

const NO_HOSTS: Choice = Choice {
    hosts: 0,
    room: 0,
    cost: 0,
    step: Step::Start,
};

/// Drops each choice for which another has as many hosts, as much room and no more cost.
fn keep_pareto_optimal(choices: &mut Vec<Choice>) {
    choices.sort_by_key(|choice| (choice.hosts, Reverse(choice.room), choice.cost));
    choices.dedup_by(|next, kept| next.hosts == kept.hosts && next.cost >= kept.cost);
}

struct Search<'a> {
    table: RoomTable,
    tasks: u64,
    /// The fewest hosts that have room for the tasks.
    hosts: usize,
    /// The most room that `hosts` hosts can have beyond `tasks`. It is less than one host's room,
    /// so it prunes most choices.
    slack: u64,
    history: Vec<Step<'a>>,
}

impl<'a> Search<'a> {
    fn cheapest(&mut self, racks: &[Rack<'a>], count: usize) -> Option<Step<'a>> {
        // The partial choices, indexed by their number of racks.
        let mut choices = vec![Vec::new(); count + 1];
        choices[0].push(NO_HOSTS);
        for (index, rack) in racks.iter().enumerate() {
            let mut rack_choices = None;
            let fewest = (index + count).saturating_sub(racks.len());
            for taken in (fewest..count.min(index + 1)).rev() {
                let (before, after) = choices.split_at_mut(taken + 1);
                for choice in &before[taken] {
                    let rest = (index + 1, count - taken - 1);
                    self.extend(choice, rack, &mut rack_choices, rest, &mut after[0]);
                }
                keep_pareto_optimal(&mut after[0]);
            }
        }
        let cheapest = choices[count].iter().min_by_key(|choice| choice.cost)?;
        Some(cheapest.step)
    }

    /// Extends `choice` by hosts of `rack`, in each way that later racks can complete. `rest` is
    /// the index of the next rack and the number of racks still to take. `rack_choices` caches
    /// [`Self::rack_choices`].
    fn extend(
        &mut self,
        choice: &Choice<'a>,
        rack: &Rack<'a>,
        rack_choices: &mut Option<Vec<(Choice<'a>, usize)>>,
        rest: (usize, usize),
        extended: &mut Vec<Choice<'a>>,
    ) {
        let mut own = None;
        for more in 1..=rack.hosts.len().min(self.hosts - choice.hosts) {
            let (hosts, rest) = (choice.hosts + more, self.table.frontier(rest.0, rest.1));
            let fitting = rest.partition_point(|&(later, _)| hosts + later <= self.hosts);
            let Some(&(_, later)) = rest[..fitting].last() else {
                break;
            };
            let needed = self.tasks.saturating_sub(choice.room + later);
            if rack.most[more] < needed {
                continue;
            }
            let all = rack_choices.get_or_insert_with(|| self.rack_choices(rack));
            let own = *own.get_or_insert_with(|| self.record(choice.step));
            let parts = all[all.partition_point(|(part, _)| part.hosts < more)..].iter();
            let parts = parts.take_while(|(part, _)| part.hosts == more && part.room >= needed);
            extended.extend(parts.map(|&(part, step)| Choice {
                hosts,
                room: choice.room + part.room,
                cost: choice.cost + part.cost,
                step: Step::Join(own, step),
            }));
        }
    }

    /// The Pareto-optimal choices among one rack's hosts, each with its index in `history`.
    fn rack_choices(&mut self, rack: &Rack<'a>) -> Vec<(Choice<'a>, usize)> {
        let mut choices = vec![NO_HOSTS];
        for equals in rack.hosts.chunk_by(|a, b| a.room == b.room) {
            for index in 0..choices.len() {
                let (mut choice, mut before) = (choices[index], None);
                for (last, host) in equals.iter().enumerate().take(self.hosts - choice.hosts) {
                    choice.hosts += 1;
                    choice.room += u64::from(host.room);
                    choice.cost += host.cost;
                    if choice.room + self.slack < rack.most[choice.hosts] {
                        break;
                    }
                    let before = *before.get_or_insert_with(|| self.record(choice.step));
                    choice.step = Step::Add(before, &equals[..=last]);
                    choices.push(choice);
                }
            }
            keep_pareto_optimal(&mut choices);
        }
        let recorded = |choice: Choice<'a>| (choice, self.record(choice.step));
        choices.into_iter().map(recorded).collect()
    }

    fn record(&mut self, step: Step<'a>) -> usize {
        self.history.push(step);
        self.history.len() - 1
    }

    fn hosts_of(&self, last: Step) -> Vec<usize> {
        let (mut hosts, mut steps) = (Vec::new(), vec![last]);
        while let Some(step) = steps.pop() {
            match step {
                Step::Start => {}
                Step::Add(before, more) => {
                    hosts.extend(more.iter().map(|candidate| candidate.host));
                    steps.push(self.history[before]);
                }
                Step::Join(one, other) => steps.extend([self.history[one], self.history[other]]),
            }
        }
        hosts
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_set_of_hosts_is_better(
            hosts in vec((0..5_usize, 1..9_u32, 0..20_u128), 1..11),
            tasks in 1..35_u64,
        ) {
            let rate = |chosen: Vec<usize>| {
                let chosen = || chosen.iter().map(|&host| hosts[host]);
                let racks = BTreeSet::from_iter(chosen().map(|host| host.0)).len();
                let room: u64 = chosen().map(|host| u64::from(host.1)).sum();
                (room >= tasks).then(|| (racks, chosen().count(), chosen().map(|host| host.2).sum::<Cost>()))
            };
            let subset = |mask: usize| (0..hosts.len()).filter(|host| mask >> host & 1 == 1).collect();
            let best = (0..1 << hosts.len()).map(subset).filter_map(rate).min();
            let candidate = |(host, &(rack, room, cost))| Candidate { host, rack, room, cost };
            let chosen = choose(hosts.iter().enumerate().map(candidate).collect(), tasks);
            prop_assert_eq!(chosen.map(rate), best.map(Some));
        }
    }
}
