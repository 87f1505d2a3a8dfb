//! Chooses hosts that the job does not tell apart: the fewest racks, then the fewest hosts, then
//! the least cost. docs/controller.md has the outline.

use std::cmp::Reverse;
use std::iter;

use super::search::{Candidate, Cost};

/// The most cells of [`Reach`]. Racks past it are left out, those with the least room first.
const MOST_CELLS: usize = 1 << 20;

/// The hosts whose room adds up to `tasks`, or `None` if that of all does not.
pub(super) fn choose(mut candidates: Vec<Candidate>, tasks: u64) -> Option<Vec<usize>> {
    candidates.sort_unstable_by_key(|c| (c.rack, Reverse(c.room), c.cost, c.host));
    let racks = candidates.chunk_by(|a, b| a.rack == b.rack);
    let mut racks = Vec::from_iter(racks.map(Rack::new));
    racks.sort_by_key(|rack| Reverse(rack.room()));
    let largest = sums(racks.iter().map(Rack::room));
    let count = largest.iter().position(|&room| room >= tasks)?;
    let others = largest[count.checked_sub(1)?];
    let useful = racks.partition_point(|rack| others + rack.room() >= tasks);
    racks.truncate(useful.min(count + MOST_CELLS / count));

    let reach = Reach::new(&racks, &largest[..=count], tasks);
    let &(hosts, most) = reach.from(0, count).first()?;
    let mut search = Search {
        reach,
        tasks,
        hosts,
        slack: most - tasks,
        trail: Vec::new(),
    };
    let cheapest = search.cheapest(&racks, count)?;
    Some(search.hosts_of(cheapest))
}

/// 0, the first number, the first two together, and so on.
fn sums(numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut sum = 0;
    let add = |number| {
        sum += number;
        sum
    };
    iter::once(0).chain(numbers).map(add).collect()
}

struct Rack<'a> {
    /// The roomiest first, and of equals the cheapest.
    hosts: &'a [Candidate],
    /// The most room that each number of them has.
    most: Vec<u64>,
}

impl<'a> Rack<'a> {
    fn new(hosts: &'a [Candidate]) -> Self {
        let most = sums(hosts.iter().map(|host| host.room.into()));
        Self { hosts, most }
    }

    fn room(&self) -> u64 {
        self.most[self.hosts.len()]
    }
}

/// Numbers of hosts, each with the most room that so many have. Both ascend.
type Frontier = Vec<(usize, u64)>;

/// What the racks from each on can add to a choice, whatever it costs.
struct Reach {
    racks: usize,
    /// By how many racks are taken, then by how many are passed over.
    cells: Vec<Vec<Frontier>>,
}

impl Reach {
    /// `largest` is the room of the first racks together, up to as many as the job needs.
    fn new(racks: &[Rack], largest: &[u64], tasks: u64) -> Self {
        let count = largest.len() - 1;
        let first = racks[..count].iter().flat_map(|rack| rack.hosts);
        let mut rooms = Vec::from_iter(first.map(|host| u64::from(host.room)));
        rooms.sort_unstable_by_key(|&room| Reverse(room));
        let most_hosts = sums(rooms.into_iter()).partition_point(|&room| room < tasks);
        let roomiest = racks.iter().map(|rack| rack.most[1]).max().unwrap_or(0);

        let mut cells = vec![vec![vec![(0, 0)]; racks.len() - count + 1]];
        let mut best = Vec::new();
        for taken in 1..=count {
            let mut row: Vec<Frontier> = Vec::new();
            for (passed, after) in cells[taken - 1].iter().enumerate() {
                let rack = &racks[racks.len() - taken - passed];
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
                let mut record = 0;
                let mut frontier = Vec::from_iter((fewest..).zip(best.iter().copied()));
                frontier.retain(|&(_, room)| {
                    room > record && {
                        record = room;
                        true
                    }
                });
                row.push(frontier);
            }
            cells.push(row);
        }
        let racks = racks.len();
        Self { racks, cells }
    }

    /// Of `taken` racks from the `first` on. What can be no part of the best choice is left out.
    fn from(&self, first: usize, taken: usize) -> &[(usize, u64)] {
        let passed = self.racks.checked_sub(first + taken);
        let cell = passed.and_then(|passed| self.cells[taken].get(passed));
        cell.map_or(&[], Vec::as_slice)
    }
}

/// A set of hosts, as a step in a trail that many sets have in common.
#[derive(Clone, Copy)]
enum Step<'a> {
    Start,
    /// An earlier step, and more hosts.
    Add(usize, &'a [Candidate]),
    /// Two earlier steps.
    Join(usize, usize),
}

#[derive(Clone, Copy)]
struct Choice<'a> {
    hosts: usize,
    room: u64,
    cost: Cost,
    step: Step<'a>,
}

const NOTHING: Choice = Choice {
    hosts: 0,
    room: 0,
    cost: 0,
    step: Step::Start,
};

/// Drops each choice for which another has as many hosts, as much room and no more cost.
fn keep_unbeaten(choices: &mut Vec<Choice>) {
    choices.sort_by_key(|choice| (choice.hosts, Reverse(choice.room), choice.cost));
    choices.dedup_by(|next, kept| next.hosts == kept.hosts && next.cost >= kept.cost);
}

struct Search<'a> {
    reach: Reach,
    tasks: u64,
    /// The fewest that have room for the tasks.
    hosts: usize,
    /// The most room that so many have to spare. It is less than that of one host, which keeps the
    /// choices few.
    slack: u64,
    trail: Vec<Step<'a>>,
}

impl<'a> Search<'a> {
    fn cheapest(&mut self, racks: &[Rack<'a>], count: usize) -> Option<Step<'a>> {
        // By the number of their racks.
        let mut choices = vec![Vec::new(); count + 1];
        choices[0].push(NOTHING);
        for (index, rack) in racks.iter().enumerate() {
            let mut inside = None;
            let fewest = (index + count).saturating_sub(racks.len());
            for taken in (fewest..count.min(index + 1)).rev() {
                let (before, after) = choices.split_at_mut(taken + 1);
                for choice in &before[taken] {
                    let rest = (index + 1, count - taken - 1);
                    self.extend(choice, rack, &mut inside, rest, &mut after[0]);
                }
                keep_unbeaten(&mut after[0]);
            }
        }
        let cheapest = choices[count].iter().min_by_key(|choice| choice.cost)?;
        Some(cheapest.step)
    }

    /// Adds hosts of `rack` to `choice` in each way that the `rest` can complete, which is so many
    /// racks from one on. `inside` is [`Self::inside`], once that has been needed.
    fn extend(
        &mut self,
        choice: &Choice<'a>,
        rack: &Rack<'a>,
        inside: &mut Option<Vec<(Choice<'a>, usize)>>,
        rest: (usize, usize),
        extended: &mut Vec<Choice<'a>>,
    ) {
        let mut own = None;
        for more in 1..=rack.hosts.len().min(self.hosts - choice.hosts) {
            let (hosts, rest) = (choice.hosts + more, self.reach.from(rest.0, rest.1));
            let fitting = rest.partition_point(|&(later, _)| hosts + later <= self.hosts);
            let Some(&(_, later)) = rest[..fitting].last() else {
                break;
            };
            let needed = self.tasks.saturating_sub(choice.room + later);
            if rack.most[more] < needed {
                continue;
            }
            let inside = inside.get_or_insert_with(|| self.inside(rack));
            let own = *own.get_or_insert_with(|| self.record(choice.step));
            let parts = inside[inside.partition_point(|(part, _)| part.hosts < more)..].iter();
            let parts = parts.take_while(|(part, _)| part.hosts == more && part.room >= needed);
            extended.extend(parts.map(|&(part, step)| Choice {
                hosts,
                room: choice.room + part.room,
                cost: choice.cost + part.cost,
                step: Step::Join(own, step),
            }));
        }
    }

    /// The unbeaten choices of a rack's hosts, each with its place in the trail.
    fn inside(&mut self, rack: &Rack<'a>) -> Vec<(Choice<'a>, usize)> {
        let mut choices = vec![NOTHING];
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
            keep_unbeaten(&mut choices);
        }
        let recorded = |choice: Choice<'a>| (choice, self.record(choice.step));
        choices.into_iter().map(recorded).collect()
    }

    fn record(&mut self, step: Step<'a>) -> usize {
        self.trail.push(step);
        self.trail.len() - 1
    }

    fn hosts_of(&self, last: Step) -> Vec<usize> {
        let (mut hosts, mut steps) = (Vec::new(), vec![last]);
        while let Some(step) = steps.pop() {
            match step {
                Step::Start => {}
                Step::Add(before, more) => {
                    hosts.extend(more.iter().map(|candidate| candidate.host));
                    steps.push(self.trail[before]);
                }
                Step::Join(one, other) => steps.extend([self.trail[one], self.trail[other]]),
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
