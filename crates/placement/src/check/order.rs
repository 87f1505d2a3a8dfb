//! Checks that one host's tasks follow the job's `distribute` order.
//!
//! The solver may depart from an order to meet a task's memory or devices, or to keep a task in one
//! L3. So this reports only departures that cannot have such a cause.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use pinfold_topo_model::{CpuSet, Level, LogicalIndex};

use super::{Fault, Host};
use crate::{DeviceId, Distribution, GpuVisibility, Order, Task};

/// `free` is the CPUs that the job may use and that neither it nor another job has.
pub(super) fn check(host: Host, free: &CpuSet) -> Result<(), Fault> {
    let (topology, job, plan) = (host.topology, host.job, host.plan);
    if job.distribute == Distribution::Pack || plan.resized || ranks_follow_devices(host) {
        return Ok(());
    }
    // An oversubscribed job starts the order again, so only its first round is checked.
    let mut used = CpuSet::new();
    let is_new =
        |task: &&&Task| host.cpus(task).iter().all(|cpu| used.insert(cpu)) || !job.oversubscribe;
    let tasks = &host.tasks[..host.tasks.iter().take_while(is_new).count()];

    let mut levels: Vec<(Level, Order)> = match &job.distribute {
        Distribution::Levels(orders) => orders.clone().into_iter().collect(),
        _ => {
            let start = |task: &&Task| {
                host.cpus(task)
                    .iter()
                    .map(|cpu| topology.position(cpu))
                    .min()
            };
            require_ascending(tasks, &Vec::from_iter(tasks.iter().map(start)))?;
            [Level::Package, Level::Numa, Level::L3]
                .map(|level| (level, Order::Cyclic))
                .into()
        }
    };
    levels.retain(|&(level, _)| !topology.domains(level).is_empty());
    levels.sort_by_key(|&(level, _)| (topology.domains(level).len(), Reverse(level)));
    let nested = levels.windows(2).all(|pair| {
        let mut inner = topology.domains(pair[1].0).iter();
        inner.all(|domain| touched(host, pair[0].0, &domain.cpus).len() == 1)
    });
    // Under fcyclic, the shares of a job without a size differ, so one may fit where another did
    // not.
    let uneven = job.size().is_none() && levels.iter().any(|&(_, order)| order == Order::Fcyclic);
    if !nested || uneven {
        return Ok(());
    }
    // If cores differ in their threads, only some combinations of them add up to `cpus`.
    let widths = BTreeSet::from_iter(topology.spans(Level::Core).iter().map(|core| core.len()));
    let mixed_widths = job.cpus.is_some() && job.whole_cores && widths.len() > 1;
    let any_would_do =
        job.size().is_some() && !mixed_widths && host.needs_only_cpus() && tasks == host.tasks;
    let none = CpuSet::new();
    check_levels(
        host,
        &levels,
        tasks,
        if any_would_do { free } else { &none },
    )
}

fn ranks_follow_devices(Host { topology, job, .. }: Host) -> bool {
    let place = |listed| DeviceId::gpus(topology).position(|(id, _)| id == listed);
    let ranked = || {
        !job.gpu_list
            .iter()
            .flatten()
            .copied()
            .map(place)
            .is_sorted()
    };
    (job.share_devices && job.gpus.or(job.nics).is_some())
        || (job.gpus.is_some() && (job.gpu_visibility == Some(GpuVisibility::All) || ranked()))
}

/// Checks the tasks of one domain against the first of `levels`, then recurses into that level's
/// domains. `free` is the domain's unused CPUs.
fn check_levels(
    host: Host,
    levels: &[(Level, Order)],
    tasks: &[&Task],
    free: &CpuSet,
) -> Result<(), Fault> {
    let Some((&(level, order), inner)) = levels.split_first() else {
        return Ok(());
    };
    let Host { topology, job, .. } = host;
    if order == Order::Fcyclic {
        return check_fcyclic(host, level, tasks, free);
    }

    // Tasks are ordered by round, then by domain. In cyclic order a domain's nth task is in round
    // n, and in block order all are in round 0.
    let round = |earlier: usize| if order == Order::Cyclic { earlier } else { 0 };
    let (mut by_domain, mut turns) = (BTreeMap::<_, Vec<&Task>>::new(), Vec::new());
    for &task in tasks {
        let [Some(index)] = Vec::from_iter(touched(host, level, host.cpus(task)))[..] else {
            return Ok(());
        };
        let neighbours = by_domain.entry(index).or_default();
        turns.push((round(neighbours.len()), index));
        neighbours.push(task);
    }
    // `spread` renumbers its ranks afterwards, and may give a leftover task to any domain.
    let spread = job.distribute == Distribution::Spread;
    if !spread {
        require_ascending(tasks, &turns)?;
    }
    let last = turns.iter().zip(tasks).max_by_key(|&(turn, _)| turn);
    for index in with_room(host, level, free, job.size().map_or(1, |(each, _)| each)) {
        let due = (round(by_domain.get(&index).map_or(0, Vec::len)), index);
        if let Some((_, task)) =
            last.filter(|&(&turn, _)| due.0 < turn.0 || (!spread && due < turn))
        {
            return Err(passed_over(host, task, level, index, free));
        }
    }
    by_domain.iter().try_for_each(|(index, tasks)| {
        check_levels(
            host,
            inner,
            tasks,
            &(&topology.domains(level)[index.0].cpus & free),
        )
    })
}

/// Checks that no task skips a domain with a free unit while it has two units in another.
fn check_fcyclic(host: Host, level: Level, tasks: &[&Task], free: &CpuSet) -> Result<(), Fault> {
    let (job, open) = (host.job, with_room(host, level, free, 1));
    for task in tasks.iter().filter(|_| job.bind.is_none()) {
        let cpus = host.cpus(task);
        let units = match job.cores.is_some() || job.whole_cores {
            true => host.cores(cpus).len(),
            false => cpus.len(),
        };
        let touched = touched(host, level, cpus);
        let missed = open.iter().find(|&&index| !touched.contains(&Some(index)));
        if let Some(&index) = missed.filter(|_| touched.len() < units && !touched.contains(&None)) {
            return Err(passed_over(host, task, level, index, free));
        }
    }
    Ok(())
}

fn passed_over(host: Host, task: &Task, level: Level, index: LogicalIndex, free: &CpuSet) -> Fault {
    let cpus = &host.topology.domains(level)[index.0].cpus & free;
    let rank = task.rank;
    Fault::PassedOver { rank, level, cpus }
}

fn require_ascending(tasks: &[&Task], turns: &[impl Ord]) -> Result<(), Fault> {
    let late = (1..tasks.len()).find(|&place| turns[place] < turns[place - 1]);
    late.map_or(Ok(()), |place| {
        Err(Fault::OutOfTurn {
            rank: tasks[place].rank,
        })
    })
}

/// The domains that `cpus` touch, with `None` for the CPUs in no domain.
fn touched(host: Host, level: Level, cpus: &CpuSet) -> BTreeSet<Option<LogicalIndex>> {
    cpus.iter()
        .map(|cpu| host.topology.index_of(level, cpu))
        .collect()
}

/// The domains that have `units` free units inside a single package, node and L3.
fn with_room(host: Host, level: Level, free: &CpuSet, units: u32) -> BTreeSet<LogicalIndex> {
    let Host { topology, job, .. } = host;
    let whole = job.cores.is_some() || job.whole_cores || job.smt.is_some();
    let most = if job.cores.is_some() {
        1
    } else {
        job.smt.unwrap_or(u32::MAX)
    };
    let mut cells = BTreeMap::new();
    for core in host
        .cores(free)
        .iter()
        .filter(|core| !whole || core.is_subset(free))
    {
        for cpu in (core & free).iter().take(most as usize) {
            let cell = [level, Level::Package, Level::Numa, Level::L3];
            *cells
                .entry(cell.map(|level| topology.index_of(level, cpu)))
                .or_insert(0) += 1;
        }
    }
    let has_no_l3 = topology.domains(Level::L3).is_empty();
    let large_enough = cells
        .into_iter()
        .filter(|&([.., l3], count)| count >= units && (l3.is_some() || has_no_l3));
    large_enough.filter_map(|([index, ..], _)| index).collect()
}
