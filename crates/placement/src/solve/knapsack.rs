//! A knapsack over the [`Tree`]: collects a needed amount from its subtrees at the lowest cost.
//! [`super::single_site`] uses it to collect tasks, and [`super::multi_site`] the units of one
//! task.
//!
//! It is dynamic programming over Pareto *frontiers* (Nemhauser-Ullmann). A subtree's frontier
//! lists the candidates that no other candidate beats in both amount and cost. A parent's frontier
//! is merged from its children's. All frontiers in progress lie on one stack, and `stack[start..]`
//! is the top one.

use std::cmp::Reverse;

use super::cost::Cost;
use super::tree::Tree;

/// What a candidate provides, or what is needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Amount {
    /// A number of tasks, or of units of one task.
    pub(super) count: u32,
    /// How many sites provide `resources`. Each of them must provide at least 1 of `count`, since a
    /// task reaches a site's memory only through a CPU there. In [`Knapsack::need`], this is the
    /// most sites that a solution may use.
    pub(super) sites: u32,
    /// The three kinds of memory, then [`GPUS`] and [`REQUIRED`].
    pub(super) resources: [u64; 5],
}

pub(super) const GPUS: usize = 3;
/// Counts the sites in which a resized task must keep a unit.
pub(super) const REQUIRED: usize = 4;

impl Amount {
    fn is_at_least(&self, other: &Self) -> bool {
        self.count >= other.count
            && self.sites <= other.sites
            && (self.resources.iter().zip(&other.resources)).all(|(ours, theirs)| ours >= theirs)
    }
}

/// Where a candidate takes its amount from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Origin {
    Cell(usize),
    /// A whole site, with some tasks split over its cells.
    Site(usize),
    /// The GPUs of a subtree.
    Gpus(usize),
    /// The union of two candidates, by their indexes in [`Knapsack::history`].
    Both(u32, u32),
}

/// A partial solution: one choice of what to take from a subtree.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) amount: Amount,
    pub(super) cost: Cost,
    origin: Origin,
}

impl Candidate {
    pub(super) fn new(origin: Origin, count: u32, cost: Cost) -> Self {
        let amount = Amount {
            count,
            ..Amount::default()
        };
        Self {
            amount,
            cost,
            origin,
        }
    }
}

/// Nodes with many different amounts of memory can make a frontier grow exponentially. Past this
/// length it is thinned, as in a beam search.
const MAX_FRONTIER: usize = 192;
/// How many candidates thinning keeps for each number of packages and nodes.
const KEPT_PER_CLASS: usize = 4;

/// Called for each subtree, with the knapsack, the subtree's index, the stack and `start`. On entry
/// `stack[start..]` is the merged frontier of the subtree's children. The visitor turns it into the
/// subtree's own frontier.
type Visitor<'a> = dyn Fn(&mut Knapsack, usize, &mut Vec<Candidate>, usize) + 'a;

/// A solution: its cost, and how much of the count each origin provides.
pub(super) type Picks = (Cost, Vec<(Origin, u32)>);

pub(super) struct Knapsack {
    pub(super) need: Amount,
    /// The candidates that others were made from, for tracing the solution back.
    history: Vec<Candidate>,
    /// Whether a frontier was thinned, so that the best solution may be lost.
    pub(super) thinned: bool,
}

impl Knapsack {
    pub(super) fn new(need: Amount) -> Self {
        Self {
            need,
            history: Vec::new(),
            thinned: false,
        }
    }

    /// The cheapest solution that meets the need. It calls `visitor` on each subtree, children
    /// first.
    pub(super) fn solve(&mut self, tree: &Tree, visitor: &Visitor) -> Option<Picks> {
        let mut stack = Vec::with_capacity(16);
        self.visit(tree, Tree::ROOT, &mut stack, visitor);
        self.best(&stack)
    }

    fn visit(
        &mut self,
        tree: &Tree,
        subtree: usize,
        stack: &mut Vec<Candidate>,
        visitor: &Visitor,
    ) {
        let start = stack.len();
        for child in tree.children(subtree) {
            let middle = stack.len();
            self.visit(tree, child, stack, visitor);
            self.merge(stack, start, middle);
        }
        visitor(self, subtree, stack, start);
    }

    /// Merges a cell that provides up to `most` into the top frontier. Of several counts with the
    /// same cost only the largest is listed. `is_constant` says that all counts cost the same.
    pub(super) fn add_cell(
        &mut self,
        (stack, start): (&mut Vec<Candidate>, usize),
        (cell, most): (usize, u32),
        is_constant: bool,
        cost: impl Fn(u32) -> Cost,
    ) {
        let (middle, most) = (stack.len(), most.min(self.need.count));
        let counts = if is_constant { most.max(1) } else { 1 }..=most;
        let steps = counts.filter(|&count| count == most || cost(count) != cost(count + 1));
        stack.extend(steps.map(|count| Candidate::new(Origin::Cell(cell), count, cost(count))));
        self.merge(stack, start, middle);
    }

    /// Adds a cost that grows with the count to the top frontier, whose candidates must have no
    /// resources yet.
    pub(super) fn add_cost(
        &mut self,
        stack: &mut Vec<Candidate>,
        start: usize,
        cost: impl Fn(u32) -> Cost,
    ) {
        let most = stack[start..]
            .last()
            .map_or(0, |candidate| candidate.amount.count);
        let last = cost(most);
        if cost(1) == last {
            let candidates = stack[start..].iter_mut();
            return candidates.for_each(|candidate| candidate.cost = candidate.cost + last);
        }
        let mut count = 0;
        for mut candidate in stack.split_off(start) {
            let (own, most) = (candidate.cost, candidate.amount.count);
            while count < most {
                count += 1;
                (candidate.amount.count, candidate.cost) = (count, own + cost(count));
                stack.push(candidate);
            }
        }
        self.prune(stack, start);
    }

    /// Merges the frontiers of two subtrees, `stack[start..middle]` and `stack[middle..]`. A
    /// candidate of the result takes from either subtree or from both.
    fn merge(&mut self, stack: &mut Vec<Candidate>, start: usize, middle: usize) {
        if start == middle || middle == stack.len() {
            return;
        }
        let partial = |candidate: &&Candidate| !candidate.amount.is_at_least(&self.need);
        let first = self.history.len();
        self.history
            .extend(stack[start..middle].iter().filter(partial));
        let second = self.history.len();
        self.history.extend(stack[middle..].iter().filter(partial));

        // With long frontiers, most pairs are beaten by the latest pair with the same count.
        // Dropping those at once keeps the list to sort short.
        let pairs = (second - first) * (self.history.len() - second);
        let counts = self.need.count as usize + 1;
        let mut latest = vec![None; if pairs > MAX_FRONTIER { counts } else { 0 }];
        for one in first..second {
            for other in second..self.history.len() {
                let both = self.join(one, other);
                let beats = |a: &Candidate, b: &Candidate| {
                    a.cost <= b.cost && a.amount.is_at_least(&b.amount)
                };
                match latest.get_mut(both.amount.count as usize) {
                    _ if both.amount.sites > self.need.sites => {}
                    Some(&mut Some(known)) if beats(&stack[known], &both) => {}
                    Some(&mut Some(known)) if beats(&both, &stack[known]) => stack[known] = both,
                    slot => {
                        slot.into_iter().for_each(|slot| *slot = Some(stack.len()));
                        stack.push(both);
                    }
                }
            }
        }
        self.prune(stack, start);
    }

    fn join(&self, one: usize, other: usize) -> Candidate {
        let (a, b, need) = (&self.history[one], &self.history[other], &self.need);
        let sum = |kind: usize| a.amount.resources[kind].saturating_add(b.amount.resources[kind]);
        Candidate {
            amount: Amount {
                count: need.count.min(a.amount.count + b.amount.count),
                sites: a.amount.sites + b.amount.sites,
                resources: std::array::from_fn(|kind| sum(kind).min(need.resources[kind])),
            },
            cost: a.cost + b.cost,
            origin: Origin::Both(one as u32, other as u32),
        }
    }

    /// Removes the beaten candidates from `stack[start..]`, and sorts the rest by cost. Of equal
    /// candidates the first stays.
    pub(super) fn prune(&mut self, stack: &mut Vec<Candidate>, start: usize) {
        stack[start..].sort_by(|a, b| (&a.cost, b.amount.count).cmp(&(&b.cost, a.amount.count)));
        let (mut end, mut most) = (start, 0);
        for index in start..stack.len() {
            let amount = stack[index].amount;
            let beats = |cheaper: &Candidate| cheaper.amount.is_at_least(&amount);
            if amount.count > most || !stack[start..end].iter().rev().any(beats) {
                stack[end] = stack[index];
                (end, most) = (end + 1, most.max(amount.count));
                if amount.is_at_least(&self.need) {
                    break;
                }
            }
        }
        stack.truncate(end);
        if end - start > MAX_FRONTIER && self.need.resources != [0; 5] {
            self.thin(stack, start);
        }
    }

    /// Shortens the top frontier. For each number of packages and nodes, it keeps the cheapest
    /// candidate and those that come closest to the need.
    fn thin(&mut self, stack: &mut Vec<Candidate>, start: usize) {
        let need = self.need;
        let progress = |Candidate { amount, .. }: &Candidate| {
            let resources = amount.resources.into_iter().zip(need.resources);
            (resources.chain([(amount.count.into(), need.count.into())]))
                .map(|(has, needs)| (u128::from(has) << 20) / u128::from(needs.max(1)))
                .sum::<u128>()
        };
        let class = |candidate: &Candidate| candidate.cost.packages_and_nodes();
        let mut all = stack.split_off(start);
        all.sort_by_key(class);
        for class in all.chunk_by_mut(|a, b| class(a) == class(b)) {
            class[1..].sort_by_cached_key(|candidate| Reverse(progress(candidate)));
            stack.extend(class.iter().take(KEPT_PER_CLASS));
        }
        stack[start..].sort_by_key(|candidate| candidate.cost);
        self.thinned = true;
    }

    /// Traces the cheapest candidate that meets the need back to its origins.
    fn best(&self, stack: &[Candidate]) -> Option<Picks> {
        let best = stack
            .iter()
            .find(|candidate| candidate.amount.is_at_least(&self.need))?;
        let mut picks = Vec::new();
        let mut pending = vec![(best, self.need.count.max(best.amount.sites))];
        while let Some((candidate, count)) = pending.pop() {
            let Origin::Both(one, other) = candidate.origin else {
                picks.push((candidate.origin, count));
                continue;
            };
            let (one, other) = (&self.history[one as usize], &self.history[other as usize]);
            let first = first_count(count, &one.amount, &other.amount);
            pending.extend([(other, count - first), (one, first)]);
        }
        Some((best.cost, picks))
    }
}

/// How much of `count` the first of two joined candidates provides. Normally that is all it has. If
/// both provide memory, the count is split in the same proportion, because first touch puts a page
/// on the node of the CPU that writes it.
fn first_count(count: u32, one: &Amount, other: &Amount) -> u32 {
    let (ours, theirs) = (u128::from(one.resources[0]), u128::from(other.resources[0]));
    let proportional = (u128::from(count) * ours + (ours + theirs) / 2).checked_div(ours + theirs);
    let least = count
        .saturating_sub(other.count.max(other.sites))
        .max(one.sites);
    let most = count
        .saturating_sub(other.sites)
        .min(one.count.max(one.sites));
    proportional
        .map_or(count, |proportional| proportional as u32)
        .max(least)
        .min(most)
}
