//! The first term of the cost: the bandwidth of the links among a task's GPUs, then the job's.
//!
//! It belongs to a set of GPUs and is no sum over subtrees, so the best sets are found first, by a
//! branch and bound, and the rest of the solver chooses among them.

use std::cmp::Reverse;

use pinfold_topo_model::{DeviceId, Level};

use super::Context;
use super::devices::Devices;

/// The GPUs that a search may look at, which keeps it under a millisecond.
const STEPS: usize = 36_000;
/// How many of the best choices are tried with CPUs.
const KEPT: usize = 8;

/// Each task's GPUs, as indexes into the shelf.
type Sets = Vec<Vec<usize>>;

/// How good the GPUs of a job are. Fields compare in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rating {
    /// MB/s summed over the pairs of each task's GPUs, and over all pairs of the job's.
    pub(super) bandwidth: Reverse<(u64, u64)>,
    /// The packages and nodes of each task's GPUs, summed, and those of the job's.
    pub(super) span: [u32; 4],
    /// The MB/s of the links that later jobs lose.
    pub(super) broken: u64,
}

pub(super) struct Links<'a> {
    context: Context<'a>,
    devices: &'a Devices<'a>,
    /// MB/s between each two GPUs of the shelf, row by row.
    matrix: Vec<u64>,
    width: usize,
}

impl<'a> Links<'a> {
    /// `None` where links make no difference to the job.
    pub(super) fn new(context: Context<'a>, devices: &'a Devices<'a>) -> Option<Self> {
        let Context { topology, job, .. } = context;
        let shelf = devices.gpus?;
        // A task with listed CPUs and one GPU gets the nearest, as from a launcher.
        let beside_cpus = !job.cpu_list.is_empty() && shelf.each == 1;
        if !job.require_linked && (topology.links().is_empty() || context.any_fit || beside_cpus) {
            return None;
        }
        let mut ids: Vec<(DeviceId, usize)> =
            shelf.free.iter().map(|gpu| gpu.id).zip(0..).collect();
        ids.sort_unstable();
        let index = |id| Some(ids[ids.binary_search_by_key(&id, |entry| entry.0).ok()?].1);
        let width = shelf.free.len();
        let mut matrix = vec![0; width * width];
        for link in topology.links() {
            if let [Some(a), Some(b)] = link.between.map(index) {
                // No link is near this, and sums of such cannot overflow.
                let mb_per_s = link.mb_per_s.min(u32::MAX.into());
                (matrix[a * width + b], matrix[b * width + a]) = (mb_per_s, mb_per_s);
            }
        }
        Some(Self {
            context,
            devices,
            matrix,
            width,
        })
    }

    fn row(&self, gpu: usize) -> &[u64] {
        &self.matrix[gpu * self.width..][..self.width]
    }

    fn pairs<'s>(&'s self, gpus: &'s [usize]) -> impl Iterator<Item = u64> {
        let with_earlier = move |(place, &gpu): (usize, &usize)| {
            gpus[..place].iter().map(move |&other| self.row(gpu)[other])
        };
        gpus.iter().enumerate().flat_map(with_earlier)
    }

    /// Whether all sets are as good, as behind a switch.
    pub(super) fn are_uniform(&self) -> bool {
        let mut pairs = self.pairs(&self.devices.open_gpus);
        pairs
            .next()
            .is_none_or(|first| pairs.all(|pair| pair == first))
    }

    /// Whether each task's GPUs are all linked or, with one for each task, the job's.
    pub(super) fn are_linked(&self, sets: &[Vec<usize>]) -> bool {
        match sets.first().map(Vec::len) {
            Some(1) => self.pairs(&distinct(sets)).all(|pair| pair > 0),
            _ => sets.iter().all(|set| self.pairs(set).all(|pair| pair > 0)),
        }
    }

    pub(super) fn rate(&self, sets: &[Vec<usize>]) -> Rating {
        let all = distinct(sets);
        let domains = |level, gpus: &[usize]| {
            let of = |&gpu: &usize| {
                Some(
                    self.context
                        .topology
                        .index_of(level, self.devices.gpus?.free[gpu].landmark),
                )
            };
            gpus.chunk_by(|a, b| of(a) == of(b)).count() as u32
        };
        let of_tasks = |level| sets.iter().map(|set| domains(level, set)).sum();
        let in_job: u64 = self.pairs(&all).sum();
        Rating {
            bandwidth: Reverse((sets.iter().flat_map(|set| self.pairs(set)).sum(), in_job)),
            span: [
                of_tasks(Level::Package),
                of_tasks(Level::Numa),
                domains(Level::Package, &all),
                domains(Level::Numa, &all),
            ],
            broken: all.iter().flat_map(|&gpu| self.row(gpu)).sum::<u64>() - in_job,
        }
    }

    /// The choices for so many tasks that have the most bandwidth, the best first, and whether the
    /// search ran to its end.
    pub(super) fn best_sets(&self, tasks: usize, each: usize) -> (Vec<(Rating, Sets)>, bool) {
        let kept: Sets = (0..tasks)
            .map(|task| self.devices.fixed_for(task).to_vec())
            .collect();
        // With a GPU for each task, the job's are one set.
        let (sets, size) = if each == 1 {
            (vec![kept.concat()], tasks)
        } else {
            (kept, each)
        };
        let mut search = Search::new(self, size, each == 1);

        // No set is worth more than the best one, which is quick to find and a close bound.
        if sets.len() > 1 {
            search.run(vec![Vec::new()], false, STEPS / 6);
            let worth = search.best.take().filter(|_| search.steps <= search.limit);
            search.most_in_a_set = worth.unwrap_or(u64::MAX);
            search.found.clear();
        }
        // The bandwidth of the tasks first, and then as many of its ties as there is time for.
        search.run(sets.clone(), false, STEPS * 3 / 4);
        let proven = search.steps <= search.limit;
        search.run(sets, true, STEPS);
        (search.found, proven)
    }
}

/// The GPUs of some sets, each once, in the order of the shelf.
fn distinct(sets: &[Vec<usize>]) -> Vec<usize> {
    let mut all = sets.concat();
    all.sort_unstable();
    all.dedup();
    all
}

struct Search<'l> {
    links: &'l Links<'l>,
    size: usize,
    /// Whether the one set is for tasks of one GPU.
    singly: bool,
    /// By GPU, the sum of its best links to no other, one other and so on.
    potential: Vec<Vec<u64>>,
    /// The open GPUs, those with the best links first.
    order: Vec<usize>,
    most_in_a_set: u64,
    sets: Sets,
    /// The GPUs that are in a set, or that all later sets have been tried with.
    closed: Vec<bool>,
    with_ties: bool,
    best: Option<u64>,
    found: Vec<(Rating, Sets)>,
    steps: usize,
    limit: usize,
}

impl<'l> Search<'l> {
    fn new(links: &'l Links<'l>, size: usize, singly: bool) -> Self {
        let potential = |gpu| {
            let mut row = links.row(gpu).to_vec();
            row.sort_unstable_by_key(|&link| Reverse(link));
            let sums = row
                .into_iter()
                .scan(0, |sum, link| Some(std::mem::replace(sum, *sum + link)));
            sums.take(size).collect()
        };
        let potential: Vec<Vec<u64>> = (0..links.width).map(potential).collect();
        let mut order = links.devices.open_gpus.clone();
        order.sort_by_cached_key(|&gpu| {
            (
                Reverse(potential[gpu][size - 1]),
                links.row(gpu).iter().sum::<u64>(),
            )
        });
        Self {
            links,
            size,
            singly,
            potential,
            order,
            most_in_a_set: u64::MAX,
            sets: Vec::new(),
            closed: Vec::new(),
            with_ties: false,
            best: None,
            found: Vec::new(),
            steps: 0,
            limit: 0,
        }
    }

    /// Fills up `sets`, until the steps of all runs together are past `limit`.
    fn run(&mut self, sets: Sets, with_ties: bool, limit: usize) {
        self.closed = vec![false; self.links.width];
        sets.iter()
            .flatten()
            .for_each(|&gpu| self.closed[gpu] = true);
        (self.sets, self.with_ties, self.limit) = (sets, with_ties, limit);
        let worth = self.sets.iter().flat_map(|set| self.links.pairs(set)).sum();
        self.begin(0, worth);
    }

    fn begin(&mut self, set: usize, worth: u64) {
        let Some(members) = self.sets.get(set) else {
            return self.record(worth);
        };
        let open = self.order.iter().filter(|&&gpu| !self.closed[gpu]);
        let mut candidates: Vec<(u64, usize)> = open.map(|&gpu| (0, gpu)).collect();
        for &member in members {
            candidates = self.beside(member, &candidates);
        }
        self.extend(set, candidates, worth);
    }

    /// The candidates that can join a set with `member`, each with what it would then add.
    fn beside(&self, member: usize, candidates: &[(u64, usize)]) -> Vec<(u64, usize)> {
        let (row, strict) = (
            self.links.row(member),
            self.links.context.job.require_linked,
        );
        let linked = candidates
            .iter()
            .filter(|&&(_, gpu)| !strict || row[gpu] > 0);
        linked.map(|&(gain, gpu)| (gain + row[gpu], gpu)).collect()
    }

    fn extend(&mut self, set: usize, mut candidates: Vec<(u64, usize)>, worth: u64) {
        let missing = self.size - self.sets[set].len();
        if missing == 0 {
            return self.begin(set + 1, worth);
        }
        // Bounds are doubled, since a link between two candidates counts for both.
        let promise = |search: &Self, (gain, gpu): (u64, usize)| {
            2 * gain + search.potential[gpu][missing - 1]
        };
        candidates.sort_by_key(|&candidate| Reverse(promise(self, candidate)));
        let later = self.bound_after(set);
        self.steps += candidates.len() + 4;

        // Sets that are all empty are alike, so none need be tried with an earlier one's first GPU.
        let for_good = self.sets[set..].iter().all(Vec::is_empty);
        let mut tried = 0;
        for best_case in candidates.windows(missing) {
            let bound = 2 * worth
                + later
                + best_case
                    .iter()
                    .map(|&next| promise(self, next))
                    .sum::<u64>();
            let hopeless = self
                .best
                .is_some_and(|best| bound < 2 * best + 2 * u64::from(!self.with_ties));
            // A first answer is never given up on, unless there may be none.
            if hopeless
                || (self.steps > self.limit
                    && (self.best.is_some() || self.links.context.job.require_linked))
            {
                break;
            }
            let (gain, gpu) = best_case[0];
            tried += 1;
            self.closed[gpu] = true;
            self.sets[set].push(gpu);
            let rest = if missing > 1 {
                self.beside(gpu, &candidates[tried..])
            } else {
                Vec::new()
            };
            self.extend(set, rest, worth + gain);
            self.sets[set].pop();
            self.closed[gpu] = for_good;
        }
        candidates[..tried]
            .iter()
            .for_each(|&(_, gpu)| self.closed[gpu] = false);
    }

    /// Twice the most that the sets after this one can add.
    fn bound_after(&self, set: usize) -> u64 {
        let later = &self.sets[set + 1..];
        let missing: usize = later.iter().map(|members| self.size - members.len()).sum();
        let open = self
            .order
            .iter()
            .filter(|&&gpu| !self.closed[gpu])
            .take(missing);
        let members = later.iter().flatten().chain(open);
        let by_gpus = members
            .map(|&gpu| self.potential[gpu][self.size - 1])
            .sum::<u64>();
        by_gpus.min(self.most_in_a_set.saturating_mul(2 * later.len() as u64))
    }

    fn record(&mut self, worth: u64) {
        let mut sets = self.sets.clone();
        if self.singly {
            let mut new = sets
                .concat()
                .into_iter()
                .skip(self.links.devices.fixed.concat().len());
            let own = |task| match self.links.devices.fixed_for(task) {
                [] => Vec::from_iter(new.next()),
                kept => kept.to_vec(),
            };
            sets = (0..self.size).map(own).collect();
        }
        sets.iter_mut().for_each(|set| set.sort_unstable());
        if self.links.devices.fixed.is_empty() {
            sets.sort_unstable();
        }
        self.steps += 8 * sets.len() + 4 * sets.len() * sets[0].len();
        if self.links.context.job.require_linked && !self.links.are_linked(&sets) {
            return;
        }
        self.best = self.best.max(Some(worth));
        let found = (self.links.rate(&sets), sets);
        if let Err(place) = self.found.binary_search(&found) {
            self.found.insert(place, found);
            let most = self.found[0].0.bandwidth;
            self.found.retain(|(rating, _)| rating.bandwidth == most);
            self.found.truncate(KEPT);
        }
    }
}
