//! Tries every placement of a problem. CPUs and GPUs with equal properties are interchangeable, so
//! it only counts them.

use pinfold_placement::Plan;

use super::problem::{Counts, Place, Problem, Properties};

/// The cost of a placement, which compares in this order. A task's terms are summed over the tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub(super) task_span: TaskSpan,
    pub(super) spilled: u64,
    pub(super) far_nics: u32,
    pub(super) uncached: u32,
    pub(super) task_l3s: u32,
    /// Packages, nodes and L3s.
    pub(super) job_span: [u32; 3],
    pub(super) slowness: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskSpan {
    pub(super) packages: u32,
    pub(super) nodes: u32,
}

impl TaskSpan {
    /// This and `count` tasks like `task`.
    fn plus(self, task: &Properties, count: u32) -> Self {
        Self {
            packages: self.packages + count * task.place.packages.count_ones(),
            nodes: self.nodes + count * task.place.nodes.count_ones(),
        }
    }
}

impl Cost {
    fn new(tasks: &[Properties], spilled: u64, far_nics: u32) -> Self {
        let job = tasks
            .iter()
            .copied()
            .fold(Properties::default(), Properties::and);
        Self {
            task_span: tasks
                .iter()
                .fold(TaskSpan::default(), |span, task| span.plus(task, 1)),
            spilled,
            far_nics,
            uncached: job.uncached,
            task_l3s: tasks.iter().map(|task| task.place.l3s.count_ones()).sum(),
            job_span: [job.place.packages, job.place.nodes, job.place.l3s].map(u32::count_ones),
            slowness: job.slowness,
        }
    }

    pub(super) fn of(problem: &Problem, plan: &Plan) -> Self {
        let (tasks, spilled, far): (Vec<_>, Vec<_>, Vec<_>) = plan
            .tasks
            .iter()
            .map(|task| problem.of_task(task))
            .collect();
        Self::new(&tasks, spilled.iter().sum(), far.iter().sum())
    }
}

/// The fewest packages, then nodes, that the tasks can be in; `None` if the job does not fit.
pub(super) fn least_span(problem: &Problem) -> Option<TaskSpan> {
    let mut cpus = Counts::new();
    for (&(properties, units), count) in &problem.cpus {
        let place = Place {
            l3s: 0,
            ..properties.place
        };
        *cpus
            .entry((
                Properties {
                    place,
                    memory: properties.memory,
                    ..Properties::default()
                },
                units,
            ))
            .or_default() += count;
    }
    let search = |gpus| Search::run(problem, &cpus, gpus, |_| true, false);
    // Any GPU will do for a task, so it is much quicker to prove without them that none fits.
    search(0)?;
    Some(search(problem.job.gpus.unwrap_or(0))?.task_span)
}

/// The least cost of a single task, or of several that each lie in one node.
pub(super) fn least_cost(problem: &Problem) -> Option<Cost> {
    let eligible = |task: &Properties| problem.tasks() == 1 || task.place.nodes.is_power_of_two();
    Search::run(
        problem,
        &problem.cpus,
        problem.job.gpus.unwrap_or(0),
        eligible,
        true,
    )
}

/// One way to serve a task: its properties, and how many it takes of each entry of the [`Counts`].
#[derive(Clone, Default)]
struct Allocation {
    properties: Properties,
    takes: Vec<u32>,
}

/// Every way to take `units` from `entries`.
fn allocations(entries: &[(&(Properties, u32), &u32)], units: u32) -> Vec<Allocation> {
    let Some((&(&(properties, each), &count), earlier)) = entries.split_last() else {
        return vec![Allocation::default(); usize::from(units == 0)];
    };
    let mut all = Vec::new();
    for taken in 0..=units.min(count * each) {
        for mut allocation in allocations(earlier, units - taken) {
            allocation.properties =
                (0..taken).fold(allocation.properties, |sum, _| sum.and(properties));
            allocation.takes.push(taken.div_ceil(each));
            all.push(allocation);
        }
    }
    all
}

struct Search<'a> {
    problem: &'a Problem<'a>,
    /// Whether placements that only tie with the best span are tried.
    whole_cost: bool,
    left: Vec<u32>,
    placed: Vec<Properties>,
    best: Option<Cost>,
}

impl<'a> Search<'a> {
    fn run(
        problem: &'a Problem,
        cpus: &Counts,
        gpus: u32,
        eligible: impl Fn(&Properties) -> bool,
        whole_cost: bool,
    ) -> Option<Cost> {
        let (tasks, job) = (problem.tasks(), problem.job);
        let (each, _) = job.size().unwrap();
        let total = |counts: &Counts| {
            counts
                .iter()
                .map(|(&(_, units), count)| units * count)
                .sum::<u32>()
        };
        let enough = tasks * each <= total(cpus)
            && tasks * gpus <= total(&problem.gpus)
            && tasks * job.nics.unwrap_or(0) <= problem.nics.len() as u32
            && problem
                .demands
                .iter()
                .all(|demand| u64::from(tasks) * demand.bytes <= demand.left.iter().sum());
        enough.then_some(())?;

        let with_gpus = allocations(&Vec::from_iter(&problem.gpus), gpus);
        let mut all = Vec::new();
        // With whole cores, a task takes none that it could do without.
        let is_lean = |allocation: &Allocation| {
            let widths = || {
                cpus.keys()
                    .zip(&allocation.takes)
                    .filter(|(_, taken)| **taken > 0)
            };
            let threads: u32 = widths().map(|(&(_, width), taken)| width * taken).sum();
            widths().all(|(&(_, width), _)| threads - width < each)
        };
        for cpus in allocations(&Vec::from_iter(cpus), each)
            .into_iter()
            .filter(is_lean)
        {
            all.extend(with_gpus.iter().map(|gpus| Allocation {
                properties: cpus.properties.and(gpus.properties),
                takes: [&cpus.takes[..], &gpus.takes].concat(),
            }));
        }
        all.retain(|allocation| eligible(&allocation.properties));
        all.sort_by_key(|allocation| TaskSpan::default().plus(&allocation.properties, 1));
        let left = cpus
            .values()
            .chain(problem.gpus.values())
            .copied()
            .collect();
        let mut search = Self {
            problem,
            whole_cost,
            left,
            placed: Vec::new(),
            best: None,
        };
        search.place_remaining(&Vec::from_iter(&all), TaskSpan::default());
        search.best
    }

    /// Gives each remaining task one of `allocations`. Tasks are interchangeable, so they take them
    /// in ascending order.
    fn place_remaining(&mut self, allocations: &[&Allocation], span: TaskSpan) {
        let spilled = self.spilled();
        if spilled > 0 && !self.problem.may_spill() {
            return;
        }
        let remaining = self.problem.tasks() - self.placed.len() as u32;
        if remaining == 0 {
            let cost = Cost::new(&self.placed, spilled, self.far_nics());
            self.best = Some(self.best.map_or(cost, |best| best.min(cost)));
            return;
        }
        for (index, allocation) in allocations.iter().enumerate() {
            // No later allocation has a smaller span than this one.
            let least = span.plus(&allocation.properties, remaining);
            if self.best.is_some_and(|best| {
                least > best.task_span || (least == best.task_span && !self.whole_cost)
            }) {
                break;
            }
            if allocation
                .takes
                .iter()
                .zip(&self.left)
                .any(|(taken, left)| taken > left)
            {
                continue;
            }
            self.left
                .iter_mut()
                .zip(&allocation.takes)
                .for_each(|(left, taken)| *left -= taken);
            self.placed.push(allocation.properties);
            self.place_remaining(&allocations[index..], span.plus(&allocation.properties, 1));
            self.placed.pop();
            self.left
                .iter_mut()
                .zip(&allocation.takes)
                .for_each(|(left, taken)| *left += taken);
        }
    }

    /// The bytes that the tasks' own nodes cannot hold. By Hall's theorem, that is the most by
    /// which any group of tasks needs more than the nodes that it reaches have.
    fn spilled(&self) -> u64 {
        let members = |mask: u32| {
            (0..u32::BITS - mask.leading_zeros()).filter(move |bit| mask >> bit & 1 == 1)
        };
        let mut spilled = 0;
        for demand in &self.problem.demands {
            let shortfall = |group: u32| {
                let nodes =
                    members(group).fold(0, |nodes, task| nodes | self.placed[task as usize].memory);
                let left = members(nodes).map(|node| demand.left[node as usize]).sum();
                (u64::from(group.count_ones()) * demand.bytes).saturating_sub(left)
            };
            spilled += (0..1 << self.placed.len()).map(shortfall).max().unwrap();
        }
        spilled
    }

    /// Localities nest, so giving out the most local NICs first leaves the fewest tasks without.
    fn far_nics(&self) -> u32 {
        let mut wanted = vec![self.problem.job.nics.unwrap_or(0); self.placed.len()];
        for nic in &self.problem.nics {
            let mut tasks = wanted.iter_mut().zip(&self.placed);
            if let Some((wanted, _)) =
                tasks.find(|(wanted, task)| **wanted > 0 && task.place.nodes & nic != 0)
            {
                *wanted -= 1;
            }
        }
        wanted.iter().sum()
    }
}
