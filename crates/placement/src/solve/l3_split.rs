//! Fits tasks into the cells of one site so that they are split over as few L3s as possible. This
//! is bin packing with item fragmentation, solved by branch and bound for [`super::single_site`].
//!
//! Each cell first takes as many unsplit tasks as it holds. Further tasks are made from the cells'
//! remainders. A *group* of remainders is laid end to end and cut into tasks, which costs one split
//! for each remainder but the first. For example, remainders of 3, 3 and 2 units make two tasks of
//! 4, with two splits. The search minimises the splits, then the cells that the job would not use
//! otherwise.

use std::cmp::Reverse;

/// After this many steps the search returns the best answer so far. It never stops without one.
const MAX_STEPS: usize = 200_000;

/// For each task, its cells as indexes into `free`, and its units in each. The cells must have
/// enough units for all tasks.
pub(super) fn fit(free: &[u32], per_task: u32, tasks: u32) -> Vec<Vec<(usize, u32)>> {
    let unsplit =
        |(cell, &free): (usize, &u32)| (0..free / per_task).map(move |_| vec![(cell, per_task)]);
    let mut shares: Vec<_> = (free.iter().enumerate().flat_map(unsplit))
        .take(tasks as usize)
        .collect();
    let missing = tasks - shares.len() as u32;
    if missing == 0 {
        return shares;
    }

    let remainder = |(cell, &free): (usize, &u32)| Remainder {
        cell,
        units: free % per_task,
        unused: free < per_task,
    };
    let mut remainders: Vec<Remainder> = free.iter().enumerate().map(remainder).collect();
    remainders.retain(|remainder| remainder.units > 0);
    remainders.sort_by_key(|remainder| (Reverse(remainder.units), remainder.unused));
    let mut search = Search {
        taken: vec![false; remainders.len()],
        remainders,
        per_task,
        path: Vec::new(),
        best: None,
        steps: 0,
    };
    search.extend(None, 0, missing, (0, 0));

    let (_, path) = search.best.unwrap_or_default();
    for group in path.chunk_by(|_, &(_, starts)| !starts) {
        let mut remainders: Vec<Remainder> = group
            .iter()
            .map(|&(remainder, _)| search.remainders[remainder])
            .collect();
        remainders.sort_by_key(|remainder| remainder.cell);
        let (mut share, mut wanted) = (Vec::new(), per_task);
        for Remainder { cell, units, .. } in remainders {
            share.push((cell, units.min(wanted)));
            if units < wanted {
                wanted -= units;
            } else {
                let carried = Vec::from_iter((units > wanted).then(|| (cell, units - wanted)));
                shares.push(std::mem::replace(&mut share, carried));
                wanted = per_task - (units - wanted);
            }
        }
    }
    shares
}

/// What the unsplit tasks leave of a cell.
#[derive(Clone, Copy)]
struct Remainder {
    cell: usize,
    units: u32,
    /// Whether the cell has no unsplit task, so that using it adds an L3 to the job.
    unused: bool,
}

/// The number of splits, then of cells that the job would not use otherwise.
type Cost = (u32, u32);
/// The remainders of all groups in order, each with whether it starts a group.
type Path = Vec<(usize, bool)>;

struct Search {
    /// Largest first. Remainders within a group follow this order, and so do the groups by their
    /// first remainders. That avoids trying permutations of one answer.
    remainders: Vec<Remainder>,
    per_task: u32,
    taken: Vec<bool>,
    path: Path,
    best: Option<(Cost, Path)>,
    steps: usize,
}

impl Search {
    /// Tries each remainder as the next one, with `tasks` still to place. `carry` is the units that
    /// the current group has towards its next task; 0 starts a new group. `first` is the first
    /// remainder of the latest group.
    fn extend(&mut self, first: Option<usize>, carry: u32, tasks: u32, cost: Cost) {
        let after = first.map_or(0, |first| first + 1);
        let Some(lower_bound) = self.lower_bound(after, carry, tasks, cost) else {
            return;
        };
        let starts = carry == 0;
        let last = self.path.last().filter(|_| !starts);
        let mut tried = None;
        for index in last.map_or(after, |&(last, _)| last + 1)..self.remainders.len() {
            let hopeless =
                |(best, _): &(Cost, Path)| *best <= lower_bound || self.steps > MAX_STEPS;
            if self.best.as_ref().is_some_and(hopeless) {
                return;
            }
            let Remainder { units, unused, .. } = self.remainders[index];
            if self.taken[index] || tried.replace((units, unused)) == Some((units, unused)) {
                continue;
            }
            let first = if starts { Some(index) } else { first };
            let cost = (cost.0 + u32::from(!starts), cost.1 + u32::from(unused));
            let (done, carry) = (
                (carry + units) / self.per_task,
                (carry + units) % self.per_task,
            );
            self.taken[index] = true;
            self.path.push((index, starts));
            if done < tasks {
                if done > 0 {
                    self.extend(first, 0, tasks - done, cost);
                }
                if carry > 0 {
                    self.extend(first, carry, tasks - done, cost);
                }
            } else if self.best.as_ref().is_none_or(|(best, _)| cost < *best) {
                self.best = Some((cost, self.path.clone()));
            }
            self.path.pop();
            self.taken[index] = false;
        }
    }

    /// A lower bound on the cost after `tasks` more tasks, or `None` if the remainders from `after`
    /// on are too small for them.
    fn lower_bound(&mut self, after: usize, carry: u32, tasks: u32, cost: Cost) -> Option<Cost> {
        self.steps += self.remainders.len();
        let open = (after..self.remainders.len()).filter(|&index| !self.taken[index]);
        let open = open.map(|index| self.remainders[index]);
        let mut gathered = carry;
        let mut enough = |remainder: Remainder| {
            gathered += remainder.units;
            gathered >= tasks * self.per_task
        };
        let cells = open.clone().position(&mut enough)? as u32 + 1;
        let new_groups = tasks - u32::from(carry > 0);
        let splits_per_task = self.per_task.div_ceil(open.clone().next()?.units) - 1;
        let splits = (new_groups * splits_per_task + u32::from(carry > 0))
            .max(cells.saturating_sub(new_groups));
        let used = open.filter(|remainder| !remainder.unused).count() as u32;
        Some((cost.0 + splits, cost.1 + cells.saturating_sub(used)))
    }
}
