//! Term 1 of the cost: finds the sets of GPUs with the most link bandwidth, within each task and
//! then within the job.
//!
//! Bandwidth belongs to pairs of GPUs, so the tree knapsack cannot add it up. For one task this is
//! the heaviest k-subgraph problem. A branch and bound finds the best sets first, and
//! [`super::request`] then places the job on each of them.

use std::cmp::Reverse;

use pinfold_topo_model::{DeviceId, Level};

use super::Context;
use super::devices::Devices;

/// The search is cut off after about this many GPUs have been looked at, which keeps it under a
/// millisecond.
const MAX_STEPS: usize = 36_000;
/// How many of the best choices are returned, to be tried with CPUs.
const MAX_CHOICES: usize = 8;

/// Each task's GPUs, as indexes into the inventory.
type Sets = Vec<Vec<usize>>;

/// How good the GPUs of a job are. Fields compare in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rating {
    /// MB/s summed over the pairs of each task's GPUs, and over all pairs of the job's.
    pub(super) bandwidth: Reverse<(u64, u64)>,
    /// The packages and nodes of each task's GPUs, summed, and those of the job's.
    pub(super) span: [u32; 4],
    /// MB/s summed over the links among the job's GPUs, and from them to the free ones. Later jobs
    /// cannot use those links.
    pub(super) lost_bandwidth: u64,
}

pub(super) struct Links<'a> {
    context: Context<'a>,
    devices: &'a Devices<'a>,
    /// MB/s between each two GPUs of the inventory, row by row.
    matrix: Vec<u64>,
    width: usize,
}

impl<'a> Links<'a> {
    /// `None` where links make no difference to the job.
    pub(super) fn new(context: Context<'a>, devices: &'a Devices<'a>) -> Option<Self> {
        let Context { topology, job, .. } = context;
        let inventory = devices.gpus?;
        // A task with listed CPUs and one GPU just gets the nearest, as it would from a launcher.
        let takes_nearest = !job.cpu_list.is_empty() && inventory.per_task == 1;
        if !job.require_linked && (topology.links().is_empty() || context.any_fit || takes_nearest)
        {
            return None;
        }
        let mut ids: Vec<(DeviceId, usize)> =
            inventory.free.iter().map(|gpu| gpu.id).zip(0..).collect();
        ids.sort_unstable();
        let index = |id| Some(ids[ids.binary_search_by_key(&id, |entry| entry.0).ok()?].1);
        let width = inventory.free.len();
        let mut matrix = vec![0; width * width];
        for link in topology.links() {
            if let [Some(a), Some(b)] = link.between.map(index) {
                // No real link is this fast, and the cap keeps sums from overflowing.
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

    /// The bandwidth of each pair of `gpus`.
    fn pairs<'s>(&'s self, gpus: &'s [usize]) -> impl Iterator<Item = u64> {
        let with_earlier = move |(place, &gpu): (usize, &usize)| {
            gpus[..place].iter().map(move |&other| self.row(gpu)[other])
        };
        gpus.iter().enumerate().flat_map(with_earlier)
    }

    /// Whether all pairs of eligible GPUs have the same bandwidth, as behind one switch.
    pub(super) fn are_uniform(&self) -> bool {
        let mut pairs = self.pairs(&self.devices.eligible_gpus);
        pairs
            .next()
            .is_none_or(|first| pairs.all(|pair| pair == first))
    }

    /// Whether every two GPUs of a task are linked. With one GPU per task, every two of the job
    /// must be.
    pub(super) fn are_linked(&self, sets: &[Vec<usize>]) -> bool {
        match sets.first().map(Vec::len) {
            Some(1) => self.pairs(&distinct(sets)).all(|pair| pair > 0),
            _ => sets.iter().all(|set| self.pairs(set).all(|pair| pair > 0)),
        }
    }

    pub(super) fn rate(&self, sets: &[Vec<usize>]) -> Rating {
        let all = distinct(sets);
        let domains = |level, gpus: &[usize]| {
            let (topology, inventory) = (self.context.topology, self.devices.gpus);
            let of = |&gpu: &usize| Some(topology.index_of(level, inventory?.free[gpu].first_cpu));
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
            lost_bandwidth: all.iter().flat_map(|&gpu| self.row(gpu)).sum::<u64>() - in_job,
        }
    }

    /// The choices of GPUs with the most bandwidth, best first. Also returns whether the search
    /// proved that no choice has more.
    pub(super) fn best_sets(&self, tasks: usize, per_task: usize) -> (Vec<(Rating, Sets)>, bool) {
        let kept: Sets = (0..tasks)
            .map(|task| self.devices.fixed_gpus_of(task).to_vec())
            .collect();
        // With one GPU per task, search for a single set for the whole job.
        let (sets, size) = if per_task == 1 {
            (vec![kept.concat()], tasks)
        } else {
            (kept, per_task)
        };
        let mut search = Search::new(self, size, per_task == 1);

        // First find the best single set. That is quick, and gives a tight upper bound for every
        // set.
        if sets.len() > 1 {
            search.run(vec![Vec::new()], false, MAX_STEPS / 6);
            let bandwidth = search.best.take().filter(|_| search.steps <= search.limit);
            search.max_set_bandwidth = bandwidth.unwrap_or(u64::MAX);
            search.found.clear();
        }
        // Maximise the bandwidth within tasks, then use the remaining steps to collect ties.
        search.run(sets.clone(), false, MAX_STEPS * 3 / 4);
        let proven = search.steps <= search.limit;
        search.run(sets, true, MAX_STEPS);
        (search.found, proven)
    }
}

/// The GPUs of all `sets`, sorted and without repeats.
fn distinct(sets: &[Vec<usize>]) -> Vec<usize> {
    let mut all = sets.concat();
    all.sort_unstable();
    all.dedup();
    all
}

struct Search<'l> {
    links: &'l Links<'l>,
    /// The number of GPUs in a set.
    size: usize,
    /// Whether there is one set for the job, from which each task gets one GPU.
    one_gpu_per_task: bool,
    /// `best_link_sums[gpu][n]` is the sum of that GPU's `n` fastest links.
    best_link_sums: Vec<Vec<u64>>,
    /// The eligible GPUs, those with the fastest links first.
    order: Vec<usize>,
    max_set_bandwidth: u64,
    sets: Sets,
    /// By GPU, whether it is in a set already or need not be tried again.
    excluded: Vec<bool>,
    with_ties: bool,
    best: Option<u64>,
    found: Vec<(Rating, Sets)>,
    steps: usize,
    limit: usize,
}

impl<'l> Search<'l> {
    fn new(links: &'l Links<'l>, size: usize, one_gpu_per_task: bool) -> Self {
        let best_link_sums = |gpu| {
            let mut row = links.row(gpu).to_vec();
            row.sort_unstable_by_key(|&link| Reverse(link));
            let sums = row
                .into_iter()
                .scan(0, |sum, link| Some(std::mem::replace(sum, *sum + link)));
            sums.take(size).collect()
        };
        let best_link_sums: Vec<Vec<u64>> = (0..links.width).map(best_link_sums).collect();
        let mut order = links.devices.eligible_gpus.clone();
        order.sort_by_cached_key(|&gpu| {
            let all_links: u64 = links.row(gpu).iter().sum();
            (Reverse(best_link_sums[gpu][size - 1]), all_links)
        });
        Self {
            links,
            size,
            one_gpu_per_task,
            best_link_sums,
            order,
            max_set_bandwidth: u64::MAX,
            sets: Vec::new(),
            excluded: Vec::new(),
            with_ties: false,
            best: None,
            found: Vec::new(),
            steps: 0,
            limit: 0,
        }
    }

    /// Completes `sets` in every promising way, until the steps of all runs together pass `limit`.
    /// With `with_ties`, it also follows branches that can only equal the best so far.
    fn run(&mut self, sets: Sets, with_ties: bool, limit: usize) {
        self.excluded = vec![false; self.links.width];
        sets.iter()
            .flatten()
            .for_each(|&gpu| self.excluded[gpu] = true);
        (self.sets, self.with_ties, self.limit) = (sets, with_ties, limit);
        let bandwidth = self.sets.iter().flat_map(|set| self.links.pairs(set)).sum();
        self.begin_set(0, bandwidth);
    }

    /// Starts to fill the set with this index, or records the result after the last set.
    fn begin_set(&mut self, set: usize, bandwidth: u64) {
        let Some(members) = self.sets.get(set) else {
            return self.record(bandwidth);
        };
        let open = self.order.iter().filter(|&&gpu| !self.excluded[gpu]);
        let mut candidates: Vec<(u64, usize)> = open.map(|&gpu| (0, gpu)).collect();
        for &member in members {
            candidates = self.after_adding(member, &candidates);
        }
        self.extend(set, candidates, bandwidth);
    }

    /// The candidates that remain once `member` is in the set, each with the bandwidth that it
    /// would add.
    fn after_adding(&self, member: usize, candidates: &[(u64, usize)]) -> Vec<(u64, usize)> {
        let row = self.links.row(member);
        let strict = self.links.context.job.require_linked;
        let linked = (candidates.iter()).filter(|&&(_, gpu)| !strict || row[gpu] > 0);
        linked.map(|&(gain, gpu)| (gain + row[gpu], gpu)).collect()
    }

    /// Tries each candidate as the next GPU of a set, the most promising first.
    fn extend(&mut self, set: usize, mut candidates: Vec<(u64, usize)>, bandwidth: u64) {
        let missing = self.size - self.sets[set].len();
        if missing == 0 {
            return self.begin_set(set + 1, bandwidth);
        }
        // `best_link_sums` counts a link between two candidates from both ends. So every term of
        // the bound is twice the real bandwidth.
        let max_gain = |search: &Self, (gain, gpu): (u64, usize)| {
            2 * gain + search.best_link_sums[gpu][missing - 1]
        };
        candidates.sort_by_key(|&candidate| Reverse(max_gain(self, candidate)));
        let later = self.bound_after(set);
        self.steps += candidates.len() + 4;

        // If this set and all later ones are empty, they are interchangeable. A GPU that has been
        // tried as this set's first then need not be tried in a later set.
        let stays_excluded = self.sets[set..].iter().all(Vec::is_empty);
        let mut tried = 0;
        for best_case in candidates.windows(missing) {
            let gains = best_case.iter().map(|&next| max_gain(self, next));
            let bound = 2 * bandwidth + later + gains.sum::<u64>();
            let margin = 2 * u64::from(!self.with_ties);
            let hopeless = self.best.is_some_and(|best| bound < 2 * best + margin);
            // The limit applies only once there is an answer, unless `require_linked` may leave
            // none.
            let may_stop = self.best.is_some() || self.links.context.job.require_linked;
            if hopeless || (self.steps > self.limit && may_stop) {
                break;
            }
            let (gain, gpu) = best_case[0];
            tried += 1;
            self.excluded[gpu] = true;
            self.sets[set].push(gpu);
            let rest = if missing > 1 {
                self.after_adding(gpu, &candidates[tried..])
            } else {
                Vec::new()
            };
            self.extend(set, rest, bandwidth + gain);
            self.sets[set].pop();
            self.excluded[gpu] = stays_excluded;
        }
        candidates[..tried]
            .iter()
            .for_each(|&(_, gpu)| self.excluded[gpu] = false);
    }

    /// An upper bound on the later sets' bandwidth, with each link counted from both ends.
    fn bound_after(&self, set: usize) -> u64 {
        let later = &self.sets[set + 1..];
        let missing: usize = later.iter().map(|members| self.size - members.len()).sum();
        let open = self.order.iter().filter(|&&gpu| !self.excluded[gpu]);
        let members = later.iter().flatten().chain(open.take(missing));
        let by_gpus = members
            .map(|&gpu| self.best_link_sums[gpu][self.size - 1])
            .sum::<u64>();
        by_gpus.min(
            self.max_set_bandwidth
                .saturating_mul(2 * later.len() as u64),
        )
    }

    /// Adds the current sets to `found`, which keeps only the choices with the most bandwidth.
    fn record(&mut self, bandwidth: u64) {
        let mut sets = self.sets.clone();
        if self.one_gpu_per_task {
            let fixed = self.links.devices.fixed.concat().len();
            let mut new = sets.concat().into_iter().skip(fixed);
            let own = |task| match self.links.devices.fixed_gpus_of(task) {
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
        self.best = self.best.max(Some(bandwidth));
        let found = (self.links.rate(&sets), sets);
        if let Err(place) = self.found.binary_search(&found) {
            self.found.insert(place, found);
            let most = self.found[0].0.bandwidth;
            self.found.retain(|(rating, _)| rating.bandwidth == most);
            self.found.truncate(MAX_CHOICES);
        }
    }
}
