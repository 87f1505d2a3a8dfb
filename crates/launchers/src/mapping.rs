//! A launcher's placement of every task, and its conversion to a job that lists those placements.

use std::collections::BTreeMap;

use pinfold_placement::{Binding, DeviceId, HostLists, HostOrder, Hosts, JobSpec, MemoryPolicy};
use pinfold_topo_model::{CpuSet, Location, NodeSet};

use crate::LaunchRefusal;
use crate::machine_view::MachineView;

/// The tasks of one or more equal hosts.
#[derive(Default)]
pub(crate) struct Pattern {
    pub(crate) machine: usize,
    /// By local rank; `None` for an unbound task. Either all are bound or none is.
    pub(crate) cpus: Vec<Option<CpuSet>>,
    /// By local rank, the NUMA nodes of the memory policy. Empty if each task uses its local nodes.
    pub(crate) nodes: Vec<NodeSet>,
    /// By local rank; empty without GPUs.
    pub(crate) task_gpus: Vec<Vec<DeviceId>>,
    /// The GPUs that the job holds on the host, even if no task is bound to them.
    pub(crate) gpus: Vec<DeviceId>,
}

/// Where a launcher would put every task of a job.
#[derive(Default)]
pub(crate) struct Mapping {
    pub(crate) patterns: Vec<Pattern>,
    /// For each host, its index in `patterns`; `None` for a host without tasks.
    pub(crate) pattern_of: Vec<Option<usize>>,
    pub(crate) order: HostOrder,
    pub(crate) policy: Option<MemoryPolicy>,
    /// Tasks use only so many threads of each core, and the others are to stay idle.
    pub(crate) smt: Option<u32>,
    /// Why the launcher places the tasks this way, in sentences without a full stop.
    pub(crate) reasons: Vec<String>,
}

impl Mapping {
    /// Builds a mapping from each host's count of tasks. `pattern(host, count)` is called once for
    /// each distinct pair of `kind(host)` and count, and the other hosts with that pair share the
    /// result.
    pub(crate) fn by_count<Kind: Ord>(
        counts: &[u32],
        order: HostOrder,
        kind: impl Fn(usize) -> Kind,
        mut pattern: impl FnMut(usize, usize) -> Result<Pattern, LaunchRefusal>,
    ) -> Result<Self, LaunchRefusal> {
        check_task_limits(counts)?;
        let mut mapping = Self {
            order,
            ..Self::default()
        };
        let mut known = BTreeMap::new();
        for (host, &count) in counts.iter().enumerate() {
            let next = mapping.patterns.len();
            let index = (count > 0).then(|| *known.entry((kind(host), count)).or_insert(next));
            if index == Some(next) {
                mapping.patterns.push(pattern(host, count as usize)?);
            }
            mapping.pattern_of.push(index);
        }
        Ok(mapping)
    }

    /// The job whose plan on these hosts is this mapping.
    pub(crate) fn into_job(self, hosts: Hosts, views: &[MachineView]) -> JobSpec {
        let count = |pattern: &Option<usize>| {
            pattern.map_or(0, |pattern| self.patterns[pattern].cpus.len() as u32)
        };
        let counts: Vec<u32> = self.pattern_of.iter().map(count).collect();

        let mut job = JobSpec::default();
        let mut patterns = self.patterns.iter();
        if patterns.clone().any(|pattern| pattern.cpus.contains(&None)) {
            job.bind = Some(Binding::None);
            job.oversubscribe =
                patterns.any(|pattern| pattern.cpus.len() > views[pattern.machine].threads.len());
        }
        self.add_lists(&mut job);
        job.smt = self.smt;
        job.tasks = Some(counts.iter().sum());
        job.mem_policy = self.policy.map(Into::into);

        let is_spread_evenly =
            matches!(self.order, HostOrder::Block | HostOrder::Plane(1)) && is_even(&counts);
        let has_slots = hosts.list().iter().any(|host| host.slots.is_some());
        if !matches!(self.order, HostOrder::Listed(_)) && (has_slots || !is_spread_evenly) {
            job.tasks_per_host = shortest_cycle(&counts).iter().copied().collect();
        }
        job.host_order = self.order;
        job
    }

    /// The pattern with the most tasks gives the job its lists of CPUs, NUMA nodes and GPUs. Hosts
    /// that need other lists get an entry in `host_lists`.
    fn add_lists(&self, job: &mut JobSpec) {
        let Some(longest) = self
            .patterns
            .iter()
            .max_by_key(|pattern| pattern.cpus.len())
        else {
            return;
        };
        let cpu_list = |pattern: &Pattern| -> Vec<Location> {
            let listed = shortest_cycle(&pattern.cpus).iter().flatten();
            listed.cloned().map(Location::from).collect()
        };
        job.cpu_list = cpu_list(longest);
        job.node_list = shortest_cycle(&longest.nodes).to_vec();
        // An entry of `host_lists` can replace the job's GPU list but cannot empty it. So the job
        // gets one only if every host has GPUs.
        let all_have_gpus = self.patterns.iter().all(|pattern| !pattern.gpus.is_empty());
        if all_have_gpus {
            job.gpu_list = Some(longest.gpus.clone());
            job.task_gpus = shortest_cycle(&longest.task_gpus).to_vec();
        }

        let mut pattern_hosts = vec![Vec::new(); self.patterns.len()];
        for (host, pattern) in (0..).zip(&self.pattern_of) {
            pattern
                .iter()
                .for_each(|&pattern| pattern_hosts[pattern].push(host));
        }
        for (pattern, pattern_hosts) in self.patterns.iter().zip(pattern_hosts) {
            let mut lists = HostLists::default();
            if !all_have_gpus
                || (&pattern.gpus, &pattern.task_gpus) != (&longest.gpus, &longest.task_gpus)
            {
                lists.gpu_list.clone_from(&pattern.gpus);
                lists.task_gpus = shortest_cycle(&pattern.task_gpus).to_vec();
            }
            if !longest.cpus.starts_with(&pattern.cpus) {
                lists.cpu_list = cpu_list(pattern);
            }
            if !longest.nodes.starts_with(&pattern.nodes) {
                lists.node_list = shortest_cycle(&pattern.nodes).to_vec();
            }
            if lists != HostLists::default() {
                lists.hosts = pattern_hosts.into_iter().collect();
                job.host_lists.push(lists);
            }
        }
    }
}

/// Whether the counts differ by at most one, with the larger ones first, as in 3, 3, 2.
pub(crate) fn is_even(counts: &[u32]) -> bool {
    counts.is_sorted_by(|a, b| a >= b)
        && counts
            .first()
            .zip(counts.last())
            .is_none_or(|(most, least)| most - least <= 1)
}

/// The shortest prefix that gives the whole list when it is repeated: `a b` for `a b a b a`.
pub(crate) fn shortest_cycle<T: PartialEq>(list: &[T]) -> &[T] {
    // The longest border of each prefix, as in Knuth, Morris and Pratt's search.
    let mut borders = vec![0; list.len()];
    for end in 1..list.len() {
        let mut border = borders[end - 1];
        while border > 0 && list[end] != list[border] {
            border = borders[border - 1];
        }
        borders[end] = border + usize::from(list[end] == list[border]);
    }
    &list[..list.len() - borders.last().unwrap_or(&0)]
}

/// The simplest `HostOrder` that puts each rank on its host.
pub(crate) fn order_of(hosts_by_rank: &[u32], counts: &[u32]) -> HostOrder {
    let first_run = hosts_by_rank
        .chunk_by(|a, b| a == b)
        .next()
        .map_or(1, <[u32]>::len);
    [HostOrder::Block, HostOrder::Plane(first_run as u32)]
        .into_iter()
        .find(|order| {
            order
                .places(counts)
                .map(|(host, _)| host)
                .eq(hosts_by_rank.iter().copied())
        })
        .unwrap_or_else(|| {
            HostOrder::Listed(shortest_cycle(hosts_by_rank).iter().copied().collect())
        })
}

/// How many ranks each of `hosts` hosts has.
pub(crate) fn counts_of(hosts_by_rank: &[u32], hosts: usize) -> Vec<u32> {
    let mut counts = vec![0; hosts];
    hosts_by_rank
        .iter()
        .for_each(|&host| counts[host as usize] += 1);
    counts
}

pub(crate) fn total(counts: &[u32]) -> u64 {
    counts.iter().copied().map(u64::from).sum()
}

pub(crate) fn check_task_limits(counts: &[u32]) -> Result<(), LaunchRefusal> {
    let tasks = total(counts);
    if tasks > JobSpec::MAX_TASKS.into()
        || counts.iter().any(|&count| count > JobSpec::MAX_PER_HOST)
    {
        return Err(LaunchRefusal::TooManyTasks(tasks));
    }
    Ok(())
}

/// Adds `tasks` to `counts` in rounds, and returns how many are left over. Round *n* fills each
/// host up to *n* times `step`, or up to its limit.
pub(crate) fn fill_in_rounds(counts: &mut [u32], limits: &[u32], step: u32, mut tasks: u32) -> u32 {
    let mut with_room: Vec<usize> = (0..counts.len()).collect();
    let mut target = 0_u32;
    while tasks > 0 && !with_room.is_empty() {
        target = target.saturating_add(step);
        with_room.retain(|&host| {
            let more = target
                .min(limits[host])
                .saturating_sub(counts[host])
                .min(tasks);
            counts[host] += more;
            tasks -= more;
            counts[host] < limits[host]
        });
    }
    tasks
}
