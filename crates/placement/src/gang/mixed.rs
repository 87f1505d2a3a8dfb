//! Chooses the hosts of a job that needs several kinds of host, such as `tasks_per_host = "1,3"`.
//!
//! For a given set of racks this is a bipartite matching of hosts to kinds. Taking hosts in order
//! of cost, each if it can still be matched, gives the cheapest one. Sets of racks are tried from
//! the smallest up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::search::{Candidate, Cost};
use crate::solve::flow::Flow;

/// After this many steps the search returns the best choice so far.
const MAX_STEPS: u64 = 2_000_000;

/// Hosts, each with its kind.
pub(super) type Matching = Vec<(usize, usize)>;

/// Chooses `wanted[kind]` hosts of each kind. Each candidate comes with the kinds that it has room
/// for. If there are too few, the error is a maximum matching.
pub(super) fn choose(
    mut candidates: Vec<(Candidate, Vec<usize>)>,
    wanted: &[u64],
) -> Result<Matching, Matching> {
    candidates.sort_by_key(|(candidate, _)| candidate.cost);
    let mut sizes = BTreeMap::new();
    for (candidate, _) in &candidates {
        *sizes.entry(candidate.rack).or_insert(0) += 1;
    }
    let mut racks = Vec::from_iter(sizes);
    racks.sort_by_key(|&(_, hosts)| Reverse(hosts));
    let mut search = Search {
        open: vec![false; racks.iter().map(|&(rack, _)| rack + 1).max().unwrap_or(0)],
        racks: &racks,
        candidates: &candidates,
        wanted,
        hosts: wanted.iter().sum::<u64>() as usize,
        best: None,
        steps: 0,
    };

    // Get a first answer from the largest racks, by bisecting on how many it takes.
    search.try_largest(racks.len())?;
    let counts = Vec::from_iter(0..racks.len());
    let enough = counts.partition_point(|&count| search.try_largest(count).is_err());
    search.open.fill(false);
    for count in 1..=enough {
        search.try_all(0, count, 0);
        if matches!(search.best, Some(((racks, _), _)) if racks <= count) {
            break;
        }
    }
    search.best.map(|(_, best)| best).ok_or_else(Vec::new)
}

struct Search<'a> {
    /// Each rack and how many candidates it has, the largest first.
    racks: &'a [(usize, usize)],
    /// By rack, whether its hosts may be taken.
    open: Vec<bool>,
    candidates: &'a [(Candidate, Vec<usize>)],
    wanted: &'a [u64],
    hosts: usize,
    /// The best matching so far, with its number of racks and its cost.
    best: Option<((usize, Cost), Matching)>,
    steps: u64,
}

impl Search<'_> {
    fn try_largest(&mut self, count: usize) -> Result<(), Matching> {
        for (index, &(rack, _)) in self.racks.iter().enumerate() {
            self.open[rack] = index < count;
        }
        self.try_open()
    }

    /// Tries every way to open `more` further racks from index `first` on. The racks that are open
    /// already have `hosts` candidates.
    fn try_all(&mut self, first: usize, more: usize, hosts: usize) {
        if more == 0 {
            return drop(self.try_open());
        }
        for (next, largest) in (first + 1..).zip(self.racks[first..].windows(more)) {
            let most: usize = largest.iter().map(|&(_, hosts)| hosts).sum();
            self.steps += more as u64;
            if hosts + most < self.hosts || self.steps > MAX_STEPS {
                return;
            }
            let (rack, own) = largest[0];
            self.open[rack] = true;
            self.try_all(next, more - 1, hosts + own);
            self.open[rack] = false;
        }
    }

    /// Finds the cheapest matching in the open racks, and keeps it if it is the best so far.
    fn try_open(&mut self) -> Result<(), Matching> {
        let (mut flow, mut taken) = (Flow::new(self.wanted.to_vec()), Vec::new());
        for (candidate, kinds) in self.candidates {
            if self.open[candidate.rack] && taken.len() < self.hosts {
                match flow.claim(kinds, 1) {
                    0 => taken.push(candidate),
                    _ => flow.truncate(taken.len()),
                }
            }
        }
        self.steps += flow.steps + self.candidates.len() as u64;

        let with_kind = |(claim, candidate): (usize, &&Candidate)| {
            let &(kind, _) = flow.parts(claim).iter().find(|&&(_, hosts)| hosts > 0)?;
            Some((candidate.host, kind))
        };
        let matching = Vec::from_iter(taken.iter().enumerate().filter_map(with_kind));
        if matching.len() < self.hosts {
            return Err(matching);
        }
        let racks = BTreeSet::from_iter(taken.iter().map(|candidate| candidate.rack));
        let rating = (
            racks.len(),
            taken.iter().map(|candidate| candidate.cost).sum(),
        );
        if self.best.as_ref().is_none_or(|(best, _)| rating < *best) {
            self.best = Some((rating, matching));
        }
        Ok(())
    }
}
