//! Serves claims out of pools, where a claim can draw on several and a pool can serve several.
//!
//! This is a maximum flow that grows claim by claim: when a claim's own pools run dry, earlier
//! claims move to their other pools. So a claim falls short only if no division serves them all.

use std::ops::Range;

#[derive(Default)]
pub(crate) struct Flow {
    /// What no claim has of each pool.
    pub(crate) left: Vec<u64>,
    /// Claim by claim, each pool that it can draw on and what it has of it.
    edges: Vec<(usize, u64)>,
    /// Each claim's run of `edges`.
    claims: Vec<Range<usize>>,
    /// The pools that the present search for room has been to.
    visited: Vec<bool>,
    /// The claims with several pools, which alone can move.
    movable: Vec<usize>,
    even: bool,
    /// Edges visited so far: a measure of work that does not depend on the machine that does it.
    pub(crate) steps: u64,
}

impl Flow {
    pub(crate) fn new(supply: Vec<u64>) -> Self {
        Self {
            left: supply,
            ..Self::default()
        }
    }

    /// A flow whose claims draw on their pools alike. Otherwise they empty the smallest first,
    /// which leaves the rest in few pools.
    pub(super) fn even(supply: Vec<u64>) -> Self {
        Self {
            even: true,
            ..Self::new(supply)
        }
    }

    /// The number of claims, and so the index of the next.
    pub(crate) fn len(&self) -> usize {
        self.claims.len()
    }

    /// What a claim has of each of its pools.
    pub(crate) fn parts(&self, claim: usize) -> &[(usize, u64)] {
        &self.edges[self.claims[claim].clone()]
    }

    /// Adds a claim on distinct `pools`, and says how much of it cannot be served.
    pub(crate) fn claim(&mut self, pools: &[usize], amount: u64) -> u64 {
        let edges = self.edges.len()..self.edges.len() + pools.len();
        self.edges.extend(pools.iter().map(|&pool| (pool, 0)));
        self.steps += pools.len() as u64 + 1;
        let mut missing = draw(
            &mut self.left,
            &mut self.edges[edges.clone()],
            amount,
            self.even,
        );
        while missing > 0 && !self.movable.is_empty() {
            self.visited.clear();
            self.visited.resize(self.left.len(), false);
            let found = self.reroute(edges.clone(), missing);
            if found == 0 {
                break;
            }
            missing -= found;
        }
        if pools.len() > 1 {
            self.movable.push(self.claims.len());
        }
        self.claims.push(edges);
        missing
    }

    /// Takes back all claims but the first `kept`. Those may have moved, and are still served.
    pub(crate) fn truncate(&mut self, kept: usize) {
        let Some(first) = self.claims.get(kept) else {
            return;
        };
        for (pool, amount) in self.edges.drain(first.start..) {
            self.left[pool] += amount;
        }
        self.claims.truncate(kept);
        self.movable
            .truncate(self.movable.partition_point(|&claim| claim < kept));
    }

    /// Gives a claim's `edges` up to `wanted` more, and says how much.
    fn reroute(&mut self, edges: Range<usize>, wanted: u64) -> u64 {
        let mut found = 0;
        for edge in edges {
            let pool = self.edges[edge].0;
            if found < wanted && !std::mem::replace(&mut self.visited[pool], true) {
                let freed = self.make_room(pool, wanted - found);
                self.edges[edge].1 += freed;
                found += freed;
            }
        }
        found
    }

    /// Takes up to `wanted` out of a pool: what is left, then what other claims can get elsewhere.
    fn make_room(&mut self, pool: usize, wanted: u64) -> u64 {
        let mut found = wanted.min(self.left[pool]);
        self.left[pool] -= found;
        for index in 0..self.movable.len() {
            if found == wanted {
                break;
            }
            let edges = self.claims[self.movable[index]].clone();
            self.steps += edges.len() as u64;
            let here = |&edge: &usize| self.edges[edge].0 == pool && self.edges[edge].1 > 0;
            if let Some(edge) = edges.clone().find(here) {
                let moved = self.reroute(edges, self.edges[edge].1.min(wanted - found));
                self.edges[edge].1 -= moved;
                found += moved;
            }
        }
        found
    }
}

/// Moves `amount` from the pools that `parts` name into them, and says how much is missing.
pub(super) fn draw(
    left: &mut [u64],
    parts: &mut [(usize, u64)],
    mut amount: u64,
    evenly: bool,
) -> u64 {
    parts.sort_by_key(|&(pool, _)| left[pool]);
    let sharers = (1..=parts.len() as u64).rev();
    for ((pool, part), sharers) in parts.iter_mut().zip(sharers) {
        *part = left[*pool].min(amount.div_ceil(if evenly { sharers } else { 1 }));
        left[*pool] -= *part;
        amount -= *part;
    }
    amount
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Hall's theorem: all can be served unless some pools hold less than those want who have no others.
        #[test]
        fn claims_fall_short_only_if_no_division_serves_them(
            supply in vec(0..12_u64, 4),
            claims in vec((1..16_usize, 1..8_u64), 1..8),
        ) {
            let pools = |mask: usize| Vec::from_iter((0..4).filter(|pool| mask >> pool & 1 == 1));
            let mut flow = Flow::new(supply.clone());
            let served = claims.iter().all(|&(mask, amount)| flow.claim(&pools(mask), amount) == 0);
            let suffices = |set: usize| {
                let wanted = claims.iter().filter(|(mask, _)| mask & !set == 0).map(|claim| claim.1);
                wanted.sum::<u64>() <= pools(set).iter().map(|&pool| supply[pool]).sum()
            };
            prop_assert_eq!(served, (1..16).all(suffices));
            flow.truncate(0);
            prop_assert_eq!(flow.left, supply);
        }
    }
}
