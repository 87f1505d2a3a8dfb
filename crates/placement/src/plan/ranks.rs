//! Divides ranks among hosts in block, cyclic or plane order, or by a list.
//!
//! All but the list are one rule: in each round, every host with room gets `plane` consecutive
//! ranks.

use std::{iter, mem};

use crate::HostOrder;

/// How many of `total` ranks each host gets, if they go out `plane` at a time and no host gets more
/// than its limit. It bisects on the number of rounds, so it never loops over the ranks.
pub(crate) fn divide_ranks(total: u32, limits: &[u32], plane: u32) -> Vec<u32> {
    let after = |rounds: u32, limit: u32| limit.min(rounds.saturating_mul(plane));
    let given_after = |rounds| {
        limits
            .iter()
            .map(|&limit| u64::from(after(rounds, limit)))
            .sum::<u64>()
    };

    let (mut whole_rounds, mut too_many) = (0, total.div_ceil(plane) + 1);
    while too_many - whole_rounds > 1 {
        let middle = u32::midpoint(whole_rounds, too_many);
        if given_after(middle) <= total.into() {
            whole_rounds = middle;
        } else {
            too_many = middle;
        }
    }
    let mut left = total - given_after(whole_rounds) as u32;
    let last_round = |&limit: &u32| {
        let so_far = after(whole_rounds, limit);
        let more = left.min(after(whole_rounds + 1, limit) - so_far);
        left -= more;
        so_far + more
    };
    limits.iter().map(last_round).collect()
}

impl HostOrder {
    /// The host and the local rank of every rank, given how many tasks each host has. A listed
    /// order must name only hosts that `counts` has.
    pub fn places<'a>(&'a self, counts: &'a [u32]) -> impl Iterator<Item = (u32, u32)> + 'a {
        let total: usize = counts.iter().map(|&count| count as usize).sum();
        let mut given = vec![0; counts.len()];
        let mut listed = match self {
            Self::Listed(hosts) => Some(hosts.iter().cycle()),
            _ => None,
        };
        let plane = self.plane();
        let mut open: Vec<u32> = (0..)
            .zip(counts)
            .filter(|&(_, &count)| count > 0)
            .map(|(host, _)| host)
            .collect();
        let mut turn = 0;
        let next = move || {
            if turn == open.len() {
                open.retain(|&host| given[host as usize] < counts[host as usize]);
                turn = 0;
            }
            let host = match &mut listed {
                Some(hosts) => hosts.next()?,
                None => *open.get(turn)?,
            };
            let so_far = given.get_mut(host as usize)?;
            *so_far += 1;
            if listed.is_none() && (*so_far % plane == 0 || *so_far == counts[host as usize]) {
                turn += 1;
            }
            Some((host, *so_far - 1))
        };
        iter::from_fn(next).take(total)
    }

    /// One rank's entry of [`places`](Self::places), without iterating over the others.
    pub(crate) fn place(&self, counts: &[u32], rank: u32) -> Option<(u32, u32)> {
        (rank < counts.iter().sum()).then_some(())?;
        if let Self::Listed(_) = self {
            return self.places(counts).nth(rank as usize);
        }
        let (before, after) = (
            divide_ranks(rank, counts, self.plane()),
            divide_ranks(rank + 1, counts, self.plane()),
        );
        let host = before
            .iter()
            .zip(&after)
            .position(|(before, after)| before != after)?;
        Some((host as u32, before[host]))
    }

    /// The ranks of each of `hosts`, which must be in ascending order.
    pub(crate) fn ranks_on<'a>(
        &self,
        counts: &'a [u32],
        hosts: impl Iterator<Item = u32> + 'a,
    ) -> Box<dyn Iterator<Item = Vec<u32>> + 'a> {
        if let Self::Listed(_) = self {
            let places = (0..).zip(self.places(counts).map(|(host, _)| host));
            return Box::new(gather(places, counts.len(), hosts));
        }
        // A host gets one run of consecutive ranks in each round. So it is enough to track the next
        // rank of each round, in `firsts`, while going from host to host.
        let plane = self.plane();
        let runs = move |count: u32| {
            let starts = (0..count).step_by(plane as usize);
            starts.map(move |given| plane.min(count - given))
        };
        let add = move |rounds: &mut [u32], counts: &[u32]| {
            for alike in counts.chunk_by(|a, b| a == b) {
                let runs = rounds.iter_mut().zip(runs(alike[0]));
                runs.for_each(|(sum, run)| *sum += run * alike.len() as u32);
            }
        };
        let mut firsts =
            vec![0; counts.iter().max().map_or(0, |most| most.div_ceil(plane)) as usize + 1];
        add(&mut firsts[1..], counts);
        (1..firsts.len()).for_each(|round| firsts[round] += firsts[round - 1]);
        let mut passed = 0;
        Box::new(hosts.map(move |host| {
            add(
                &mut firsts,
                counts.get(passed..host as usize).unwrap_or_default(),
            );
            passed = host as usize;
            let runs = firsts
                .iter()
                .zip(runs(counts.get(passed).map_or(0, |&count| count)));
            runs.flat_map(|(&first, run)| first..first + run).collect()
        }))
    }

    /// The `plane` to pass to [`divide_ranks`]. It is 1 for block order, which makes the blocks as
    /// even as possible.
    pub(crate) fn ranks_per_turn(&self) -> u32 {
        match *self {
            Self::Plane(size) => size,
            _ => 1,
        }
    }

    /// How many consecutive ranks a host gets. Block order is the case without a limit.
    fn plane(&self) -> u32 {
        match *self {
            Self::Plane(size) => size.max(1),
            _ => u32::MAX,
        }
    }
}

/// Groups `items` by their hosts, of which there are `hosts`, and returns the groups of the
/// `wanted` ones.
pub(super) fn gather<T>(
    items: impl Iterator<Item = (T, u32)>,
    hosts: usize,
    wanted: impl Iterator<Item = u32>,
) -> std::vec::IntoIter<Vec<T>> {
    let mut by_host = Vec::from_iter(iter::repeat_with(Vec::new).take(hosts));
    for (item, host) in items {
        if let Some(items) = by_host.get_mut(host as usize) {
            items.push(item);
        }
    }
    let take = |host| by_host.get_mut(host as usize).map(mem::take);
    Vec::from_iter(wanted.map(take).map(Option::unwrap_or_default)).into_iter()
}
