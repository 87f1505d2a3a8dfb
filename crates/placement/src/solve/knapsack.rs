//! Gathers a need from the subtrees of a tree at the least cost.
//!
//! Each subtree has a *frontier*: the ways to take something from it that no other way beats in
//! both amount and cost. A parent's frontier is made from those of its children.

use std::cmp::Reverse;

use super::cost::Cost;
use super::tree::Tree;

/// What a way gathers, or what is needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Amount {
    /// Whole tasks, or the units of one task.
    pub(super) count: u32,
    /// The sites that must each get one of `count`, since their goods are counted on. In a need,
    /// the most that there can be.
    pub(super) sites: u32,
    /// What comes with the sites: each kind of memory, then [`GPUS`] and [`REQUIRED`].
    pub(super) goods: [u64; 5],
}

pub(super) const GPUS: usize = 3;
/// The sites that a task must not leave.
pub(super) const REQUIRED: usize = 4;

impl Amount {
    fn covers(&self, other: &Self) -> bool {
        self.count >= other.count
            && self.sites <= other.sites
            && (self.goods.iter().zip(&other.goods)).all(|(ours, theirs)| ours >= theirs)
    }
}

/// Where a part of a way comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Cell(usize),
    /// A site as a whole, with tasks that are split over its cells.
    Site(usize),
    /// The GPUs of a subtree.
    Gpus(usize),
    /// Two ways of the trail.
    Both(u32, u32),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    pub(super) amount: Amount,
    pub(super) cost: Cost,
    source: Source,
}

impl Way {
    pub(super) fn new(source: Source, count: u32, cost: Cost) -> Self {
        let amount = Amount {
            count,
            ..Amount::default()
        };
        Self {
            amount,
            cost,
            source,
        }
    }
}

/// The ways that a frontier keeps for each number of packages and nodes, once memory of many sizes
/// has made it longer than [`LONG`].
const KEPT: usize = 4;
const LONG: usize = 192;

type Offer<'a> = dyn Fn(&mut Knapsack, usize, &mut Vec<Way>, usize) + 'a;

/// The cost of a way, and how much of the count each of its sources gives.
pub(super) type Picks = (Cost, Vec<(Source, u32)>);

pub(super) struct Knapsack {
    pub(super) need: Amount,
    /// The ways that others are made of.
    trail: Vec<Way>,
    /// Whether a frontier was thinned, so that the best way may be lost.
    pub(super) thinned: bool,
}

impl Knapsack {
    pub(super) fn new(need: Amount) -> Self {
        Self {
            need,
            trail: Vec::new(),
            thinned: false,
        }
    }

    /// The cheapest way to meet the need. For each subtree, `offer` gets the ways of its children
    /// at the end of a list, and where they start, and leaves the subtree's own there.
    pub(super) fn solve(&mut self, tree: &Tree, offer: &Offer) -> Option<Picks> {
        let mut ways = Vec::with_capacity(16);
        self.visit(tree, Tree::ROOT, &mut ways, offer);
        self.best(&ways)
    }

    fn visit(&mut self, tree: &Tree, subtree: usize, ways: &mut Vec<Way>, offer: &Offer) {
        let start = ways.len();
        for child in tree.children(subtree) {
            let middle = ways.len();
            self.visit(tree, child, ways, offer);
            self.merge(ways, start, middle);
        }
        offer(self, subtree, ways, start);
    }

    /// Adds to the frontier `ways[start..]` a cell that gives up to `most`. Of the counts with one
    /// cost only the largest is offered, and a `flat` cost is the same for all.
    pub(super) fn add_cell(
        &mut self,
        (ways, start): (&mut Vec<Way>, usize),
        (cell, most): (usize, u32),
        flat: bool,
        cost: impl Fn(u32) -> Cost,
    ) {
        let (middle, most) = (ways.len(), most.min(self.need.count));
        let counts = if flat { most.max(1) } else { 1 }..=most;
        let steps = counts.filter(|&count| count == most || cost(count) != cost(count + 1));
        ways.extend(steps.map(|count| Way::new(Source::Cell(cell), count, cost(count))));
        self.merge(ways, start, middle);
    }

    /// Adds a cost that grows with the count to the frontier `ways[start..]`, which must gather
    /// nothing else yet.
    pub(super) fn add_cost(
        &mut self,
        ways: &mut Vec<Way>,
        start: usize,
        cost: impl Fn(u32) -> Cost,
    ) {
        let most = ways[start..].last().map_or(0, |way| way.amount.count);
        let last = cost(most);
        if cost(1) == last {
            return ways[start..]
                .iter_mut()
                .for_each(|way| way.cost = way.cost + last);
        }
        let mut count = 0;
        for mut way in ways.split_off(start) {
            let (own, most) = (way.cost, way.amount.count);
            while count < most {
                count += 1;
                (way.amount.count, way.cost) = (count, own + cost(count));
                ways.push(way);
            }
        }
        self.prune(ways, start);
    }

    /// Makes one frontier of `ways[start..middle]` and `ways[middle..]`, which are those of two
    /// subtrees: take from either, or from both.
    fn merge(&mut self, ways: &mut Vec<Way>, start: usize, middle: usize) {
        if start == middle || middle == ways.len() {
            return;
        }
        let partial = |way: &&Way| !way.amount.covers(&self.need);
        let first = self.trail.len();
        self.trail
            .extend(ways[start..middle].iter().filter(partial));
        let second = self.trail.len();
        self.trail.extend(ways[middle..].iter().filter(partial));

        // Most pairs of long frontiers are beaten by the last pair with the same count.
        let pairs = (second - first) * (self.trail.len() - second);
        let mut latest = vec![
            None;
            if pairs > LONG {
                self.need.count as usize + 1
            } else {
                0
            }
        ];
        for one in first..second {
            for other in second..self.trail.len() {
                let both = self.join(one, other);
                let beats = |a: &Way, b: &Way| a.cost <= b.cost && a.amount.covers(&b.amount);
                match latest.get_mut(both.amount.count as usize) {
                    _ if both.amount.sites > self.need.sites => {}
                    Some(&mut Some(rival)) if beats(&ways[rival], &both) => {}
                    Some(&mut Some(rival)) if beats(&both, &ways[rival]) => ways[rival] = both,
                    slot => {
                        slot.into_iter().for_each(|slot| *slot = Some(ways.len()));
                        ways.push(both);
                    }
                }
            }
        }
        self.prune(ways, start);
    }

    fn join(&self, one: usize, other: usize) -> Way {
        let (a, b, need) = (&self.trail[one], &self.trail[other], &self.need);
        let good = |good: usize| a.amount.goods[good].saturating_add(b.amount.goods[good]);
        Way {
            amount: Amount {
                count: need.count.min(a.amount.count + b.amount.count),
                sites: a.amount.sites + b.amount.sites,
                goods: std::array::from_fn(|index| good(index).min(need.goods[index])),
            },
            cost: a.cost + b.cost,
            source: Source::Both(one as u32, other as u32),
        }
    }

    /// Leaves of `ways[start..]` a frontier, cheapest first. Of equal ways the first stays.
    pub(super) fn prune(&mut self, ways: &mut Vec<Way>, start: usize) {
        ways[start..].sort_by(|a, b| (&a.cost, b.amount.count).cmp(&(&b.cost, a.amount.count)));
        let (mut end, mut most) = (start, 0);
        for index in start..ways.len() {
            let amount = ways[index].amount;
            let beats = |cheaper: &Way| cheaper.amount.covers(&amount);
            if amount.count > most || !ways[start..end].iter().rev().any(beats) {
                ways[end] = ways[index];
                (end, most) = (end + 1, most.max(amount.count));
                if amount.covers(&self.need) {
                    break;
                }
            }
        }
        ways.truncate(end);
        if end - start > LONG && self.need.goods != [0; 5] {
            self.thin(ways, start);
        }
    }

    /// Keeps of each class of ways the cheapest, and those that come nearest to the need.
    fn thin(&mut self, ways: &mut Vec<Way>, start: usize) {
        let need = self.need;
        let progress = |Way { amount, .. }: &Way| {
            let goods = amount.goods.into_iter().zip(need.goods);
            (goods.chain([(amount.count.into(), need.count.into())]))
                .map(|(has, needs)| (u128::from(has) << 20) / u128::from(needs.max(1)))
                .sum::<u128>()
        };
        let class = |Way { cost, .. }: &Way| {
            [
                cost.task_packages,
                cost.task_nodes,
                cost.job[0],
                cost.job[1],
            ]
        };
        let mut all = ways.split_off(start);
        all.sort_by_key(class);
        for class in all.chunk_by_mut(|a, b| class(a) == class(b)) {
            class[1..].sort_by_cached_key(|way| Reverse(progress(way)));
            ways.extend(class.iter().take(KEPT));
        }
        ways[start..].sort_by_key(|way| way.cost);
        self.thinned = true;
    }

    fn best(&self, ways: &[Way]) -> Option<Picks> {
        let best = ways.iter().find(|way| way.amount.covers(&self.need))?;
        let mut picks = Vec::new();
        let mut pending = vec![(best, self.need.count.max(best.amount.sites))];
        while let Some((way, count)) = pending.pop() {
            let Source::Both(one, other) = way.source else {
                picks.push((way.source, count));
                continue;
            };
            let (one, other) = (&self.trail[one as usize], &self.trail[other as usize]);
            let first = first_part(count, &one.amount, &other.amount);
            pending.extend([(other, count - first), (one, first)]);
        }
        Some((best.cost, picks))
    }
}

/// How much of `count` the first of two ways gives: all that it has or, where both are there for
/// their memory, its part of that. A page lands beside the CPU that touches it.
fn first_part(count: u32, one: &Amount, other: &Amount) -> u32 {
    let (ours, theirs) = (u128::from(one.goods[0]), u128::from(other.goods[0]));
    let due = (u128::from(count) * ours + (ours + theirs) / 2).checked_div(ours + theirs);
    let least = count
        .saturating_sub(other.count.max(other.sites))
        .max(one.sites);
    let most = count
        .saturating_sub(other.sites)
        .min(one.count.max(one.sites));
    due.map_or(count, |due| due as u32).max(least).min(most)
}
