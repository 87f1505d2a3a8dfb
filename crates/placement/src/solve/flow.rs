//! An incremental maximum flow from *sources* to *claims*. A claim can use several sources, and a
//! source can serve several claims.
//!
//! For example, a task's memory is a claim and its NUMA nodes are the sources. When a new claim's
//! sources run out, earlier claims move to their other sources along augmenting paths
//! (Ford-Fulkerson). So a claim falls short only if no division can serve all claims. The ledger
//! uses this for `millicpus`, and gangs use it to match hosts.

use std::ops::Range;

#[derive(Default)]
pub(crate) struct Flow {
    /// By source, how much no claim uses.
    pub(crate) unclaimed: Vec<u64>,
    /// For each claim in turn, every source that it may use and how much it takes from it.
    edges: Vec<(usize, u64)>,
    /// Each claim's range of `edges`.
    claims: Vec<Range<usize>>,
    /// The sources that the current search for an augmenting path has visited.
    visited: Vec<bool>,
    /// The claims with several sources. No other claim can move.
    movable: Vec<usize>,
    even: bool,
    /// Edges visited so far. Searches limit this instead of time, so that plans repeat.
    pub(crate) steps: u64,
}

impl Flow {
    pub(crate) fn new(capacity: Vec<u64>) -> Self {
        Self {
            unclaimed: capacity,
            ..Self::default()
        }
    }

    /// A flow in which each claim takes equal amounts from its sources. By default a claim empties
    /// its smallest source first, which keeps the free amount in few sources.
    pub(super) fn even(capacity: Vec<u64>) -> Self {
        Self {
            even: true,
            ..Self::new(capacity)
        }
    }

    /// The number of claims, and so the index of the next.
    pub(crate) fn len(&self) -> usize {
        self.claims.len()
    }

    /// How much a claim takes from each of its sources.
    pub(crate) fn parts(&self, claim: usize) -> &[(usize, u64)] {
        &self.edges[self.claims[claim].clone()]
    }

    /// Adds a claim on `sources`, which must be distinct. Returns how much of it cannot be served.
    pub(crate) fn claim(&mut self, sources: &[usize], amount: u64) -> u64 {
        let edges = self.edges.len()..self.edges.len() + sources.len();
        self.edges.extend(sources.iter().map(|&source| (source, 0)));
        self.steps += sources.len() as u64 + 1;
        let parts = &mut self.edges[edges.clone()];
        let mut missing = take(&mut self.unclaimed, parts, amount, self.even);
        while missing > 0 && !self.movable.is_empty() {
            self.visited.clear();
            self.visited.resize(self.unclaimed.len(), false);
            let found = self.reroute(edges.clone(), missing);
            if found == 0 {
                break;
            }
            missing -= found;
        }
        if sources.len() > 1 {
            self.movable.push(self.claims.len());
        }
        self.claims.push(edges);
        missing
    }

    /// Removes all claims but the first `kept`. Those stay served, perhaps from other sources than
    /// at first.
    pub(crate) fn truncate(&mut self, kept: usize) {
        let Some(first) = self.claims.get(kept) else {
            return;
        };
        for (source, amount) in self.edges.drain(first.start..) {
            self.unclaimed[source] += amount;
        }
        self.claims.truncate(kept);
        self.movable
            .truncate(self.movable.partition_point(|&claim| claim < kept));
    }

    /// Finds up to `wanted` more for the claim with these `edges`, and returns how much it found.
    fn reroute(&mut self, edges: Range<usize>, wanted: u64) -> u64 {
        let mut found = 0;
        for edge in edges {
            let source = self.edges[edge].0;
            if found < wanted && !std::mem::replace(&mut self.visited[source], true) {
                let freed = self.make_room(source, wanted - found);
                self.edges[edge].1 += freed;
                found += freed;
            }
        }
        found
    }

    /// Takes up to `wanted` from a source: first what is unclaimed, then what other claims can get
    /// elsewhere. Returns how much it took.
    fn make_room(&mut self, source: usize, wanted: u64) -> u64 {
        let mut found = wanted.min(self.unclaimed[source]);
        self.unclaimed[source] -= found;
        for index in 0..self.movable.len() {
            if found == wanted {
                break;
            }
            let edges = self.claims[self.movable[index]].clone();
            self.steps += edges.len() as u64;
            let here = |&edge: &usize| self.edges[edge].0 == source && self.edges[edge].1 > 0;
            if let Some(edge) = edges.clone().find(here) {
                let moved = self.reroute(edges, self.edges[edge].1.min(wanted - found));
                self.edges[edge].1 -= moved;
                found += moved;
            }
        }
        found
    }
}

/// Takes `amount` from the sources in `parts`, and records there how much each gave. Returns how
/// much is missing.
pub(super) fn take(
    unclaimed: &mut [u64],
    parts: &mut [(usize, u64)],
    mut amount: u64,
    evenly: bool,
) -> u64 {
    parts.sort_by_key(|&(source, _)| unclaimed[source]);
    let remaining_sources = (1..=parts.len() as u64).rev();
    for ((source, part), remaining_sources) in parts.iter_mut().zip(remaining_sources) {
        *part = unclaimed[*source].min(amount.div_ceil(if evenly { remaining_sources } else { 1 }));
        unclaimed[*source] -= *part;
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
        /// Hall's theorem: all claims can be served unless some set of sources has less than is
        /// needed by the claims that can use no other source.
        #[test]
        fn claims_fall_short_only_if_no_division_serves_them(
            capacity in vec(0..12_u64, 4),
            claims in vec((1..16_usize, 1..8_u64), 1..8),
        ) {
            let sources = |mask: usize| Vec::from_iter((0..4).filter(|source| mask >> source & 1 == 1));
            let mut flow = Flow::new(capacity.clone());
            let served = claims.iter().all(|&(mask, amount)| flow.claim(&sources(mask), amount) == 0);
            let suffices = |set: usize| {
                let wanted = claims.iter().filter(|(mask, _)| mask & !set == 0).map(|claim| claim.1);
                wanted.sum::<u64>() <= sources(set).iter().map(|&source| capacity[source]).sum()
            };
            prop_assert_eq!(served, (1..16).all(suffices));
            flow.truncate(0);
            prop_assert_eq!(flow.unclaimed, capacity);
        }
    }
}
