//! Places a job without a size, whose tasks divide up the free CPUs.
//!
//! If [`even_split`] gives every task its memory, that is the answer. Otherwise, and for every job
//! with devices, [`minimise()`] first places tasks of the smallest possible size. That chooses
//! their GPUs and the nodes for their memory. Each task then grows to its part of the CPUs around
//! those.

use pinfold_topo_model::CpuSet;

use super::devices::Devices;
use super::minimise::{Failure, Solution, minimise};
use super::problem::Problem;
use super::{Context, assign_devices, even_split};
use crate::Distribution;
use crate::explain::{Choice, CpuRule};

pub(super) fn place<'a>(
    context: Context,
    usable: &CpuSet,
    devices: &Devices,
    count: usize,
    new_problem: impl Fn() -> Problem<'a>,
) -> Result<(Solution, CpuRule), Failure> {
    let (job, primary) = (context.job, devices.primary());
    let needs_only_cpus = job.demands().next().is_none()
        && job.roles.is_empty()
        && job.arenas.is_none()
        && job.banks.is_none();
    if needs_only_cpus && primary.is_none() {
        let (shares, rule) = even_split::split(context, usable, count);
        return Ok((Solution::on(shares), rule));
    }

    let mut problem = new_problem();
    let with_memory = cpus_with_memory(&problem, count);
    // Allow spilling only if the tasks do not fit without it.
    for memory in &mut problem.memory {
        memory.spills &= with_memory.is_none();
    }
    if primary.is_none() {
        let cpus = with_memory.as_ref().unwrap_or(usable);
        let (shares, rule) = even_split::split(context, cpus, count);
        if problem.accepts(&shares) {
            let mut solution = Solution::on(shares);
            let left_out = (cpus != usable).then(|| Choice::WithoutMemory(usable - cpus));
            solution.choices.extend(left_out);
            return Ok((solution, rule));
        }
    }

    let order = match &job.distribute {
        Distribution::Pack if primary.is_none() => &Distribution::Spread,
        order => order,
    };
    // Solving uses up a problem's memory, and `accepts` below needs all of it. So solve a copy.
    let mut copy = (!problem.memory.is_empty()).then(new_problem);
    let mut solution = minimise(copy.as_mut().unwrap_or(&mut problem), count, order)?;
    if let Some(shares) = grown_shares(&problem, usable, &solution) {
        solution.cpus = shares;
        if devices.fixed.is_empty() && !context.is_resize() {
            solution.sort(context);
        }
    }
    let rule = primary.map_or(CpuRule::ByMemory, |devices| {
        CpuRule::NearDevices(devices.class)
    });
    Ok((solution, rule))
}

/// Grows the smallest possible tasks of `seeds` over the CPUs local to their devices or, if that
/// fails, over their sites.
fn grown_shares(problem: &Problem, usable: &CpuSet, seeds: &Solution) -> Option<Vec<CpuSet>> {
    let (context, devices, tree) = (problem.context, problem.devices, &problem.tree);
    let nics = devices.nics.filter(|_| devices.gpus.is_none());
    let nics = nics
        .map(|nics| assign_devices::nearest_to(context, nics, &devices.eligible_nics, &seeds.cpus));
    let by_devices = devices.primary().map(|inventory| {
        let local_cpus = |&device: &usize| &*inventory.free[device].local_cpus & usable;
        let by_task = nics.as_ref().unwrap_or(&seeds.gpus).iter();
        Vec::from_iter(by_task.map(|own| Vec::from_iter(own.iter().map(local_cpus))))
    });
    let by_sites = std::iter::once_with(|| {
        let sites = |seed| tree.sites_of(context.topology, seed).into_iter();
        let claims = |seed| Vec::from_iter(sites(seed).map(|site| tree.cpus_of(site)));
        Vec::from_iter(seeds.cpus.iter().map(claims))
    });
    let spare = cpus_of_spare_gpus(context, devices, &seeds.gpus, usable);
    let attempts = by_devices.into_iter().chain(by_sites);
    let mut grown = attempts.filter_map(|claims| grow(context, &claims, &spare));
    grown.find(|shares| problem.accepts(shares))
}

/// The CPUs of the sites with enough memory for at least one task, if those sites hold all tasks.
fn cpus_with_memory(problem: &Problem, count: usize) -> Option<CpuSet> {
    let (mut cpus, mut room) = (CpuSet::new(), 0_usize);
    let sites = problem.tree.sites.iter().enumerate();
    for (index, site) in sites.filter(|(_, site)| site.units > 0) {
        let by_cpus = match problem.context.job.oversubscribe {
            true => u32::MAX,
            false => site.units,
        };
        let by_memory = (problem.memory.iter()).map(|memory| memory.supply.slots(index..index + 1));
        if let slots @ 1.. = by_memory.fold(by_cpus, u32::min) {
            cpus |= &problem.tree.cpus_of(index);
            room = room.saturating_add(slots as usize);
        }
    }
    (room >= count).then_some(cpus)
}

/// In a ledger, the usable CPUs that are local to each GPU that stays free. Later jobs need a part
/// of them.
fn cpus_of_spare_gpus(
    context: Context,
    devices: &Devices,
    chosen: &[Vec<usize>],
    usable: &CpuSet,
) -> Vec<CpuSet> {
    let Some(inventory) = devices.gpus.filter(|_| context.in_ledger) else {
        return Vec::new();
    };
    let is_chosen = |id| {
        chosen
            .iter()
            .flatten()
            .any(|&gpu| inventory.free[gpu].id == id)
    };
    let spare = inventory
        .class
        .on(context.topology)
        .filter(|&id| context.held.hold_on(id).is_none() && !is_chosen(id));
    let local_cpus = spare.filter_map(|id| super::inventory::local_cpus(context, id.pci).ok());
    local_cpus
        .map(|local_cpus| &*local_cpus & usable)
        .filter(|local_cpus| !local_cpus.is_empty())
        .collect()
}

/// A set of CPUs, and the tasks that claim it. A task with two GPUs here has two claims.
struct Locality<'a> {
    cpus: &'a CpuSet,
    tasks: Vec<(usize, usize)>,
}

impl Locality<'_> {
    fn claims(&self) -> usize {
        self.tasks.iter().map(|&(_, claims)| claims).sum()
    }
}

/// Groups each task's `claims` by their CPUs, the smallest set first.
fn localities(claims: &[Vec<CpuSet>]) -> Vec<Locality<'_>> {
    let mut localities: Vec<Locality> = Vec::new();
    for (task, sets) in claims.iter().enumerate() {
        for cpus in sets {
            match localities.iter_mut().rfind(|known| known.cpus == cpus) {
                Some(Locality { tasks, .. }) => match tasks.last_mut() {
                    Some((last, claims)) if *last == task => *claims += 1,
                    _ => tasks.push((task, 1)),
                },
                None => localities.push(Locality {
                    cpus,
                    tasks: vec![(task, 1)],
                }),
            }
        }
    }
    localities.sort_by_key(|locality| locality.cpus.len());
    localities
}

/// Gives each task an equal part of every set of CPUs that it claims. `spare` has the local CPUs of
/// each GPU that stays free. If those lie inside a claimed set, one part of that set is left for
/// the GPU's later job. Returns `None` if a task would get nothing.
fn grow(context: Context, claims: &[Vec<CpuSet>], spare: &[CpuSet]) -> Option<Vec<CpuSet>> {
    let localities = localities(claims);
    let mut free: CpuSet = localities.iter().map(|locality| locality.cpus).collect();
    let mut shares = vec![CpuSet::new(); claims.len()];
    for (index, locality) in localities.iter().enumerate() {
        let here = locality.cpus & &free;
        if here.is_empty() {
            continue;
        }
        let spare_here = spare.iter().filter(|cpus| cpus.is_subset(locality.cpus));
        let parts = claimed_parts(locality, &localities[index + 1..], &free) + spare_here.count();
        for (task, cpus) in split_among_tasks(context, locality, here, parts)? {
            shares[task] |= &cpus;
            free -= &cpus;
        }
    }
    let all_served = shares.iter().all(|share| !share.is_empty());
    all_served.then_some(shares)
}

/// How many parts to cut the free CPUs of `locality` into. Each of its own claims gets a part. The
/// claims on `larger` sets that overlap it get parts too, in proportion to the CPUs that lie here.
/// `locality` must have a free CPU.
fn claimed_parts(locality: &Locality, larger: &[Locality], free: &CpuSet) -> usize {
    let here = locality.cpus & free;
    let overlapping = larger.iter().filter(|it| !it.cpus.is_disjoint(&here));
    let sets = overlapping.clone().map(|larger| larger.cpus);
    let contested: CpuSet = sets.chain([&here]).collect();
    let all_claims = locality.claims() + overlapping.map(Locality::claims).sum::<usize>();
    let proportional = (all_claims * here.len()).div_ceil((&contested & free).len());
    proportional.max(locality.claims())
}

/// Divides `cpus` into `parts`, and gives each task of `locality` one for each of its claims.
/// Returns `None` if there are too few CPUs.
fn split_among_tasks(
    context: Context,
    locality: &Locality,
    cpus: CpuSet,
    parts: usize,
) -> Option<Vec<(usize, CpuSet)>> {
    // If every task has two claims, say, give each one part of twice the size. Cutting fewer parts
    // splits fewer cores.
    let (capacity, first) = (even_split::capacity(context, &cpus), locality.tasks[0].1);
    let are_equal = locality.tasks.iter().all(|&(_, claims)| claims == first);
    let one_each = (are_equal && parts.is_multiple_of(first)) || locality.claims() > capacity;
    let parts_for = |claims: usize| if one_each { 1 } else { claims };
    let own: usize = locality.tasks.iter().map(|task| parts_for(task.1)).sum();
    if own > capacity && !context.job.oversubscribe {
        return None;
    }
    let parts = (parts * own).div_ceil(locality.claims());
    let pieces = match parts.min(capacity).max(own) {
        1 => vec![cpus],
        parts => even_split::in_logical_order(context, &cpus, parts).0,
    };
    let mut pieces = pieces.iter();
    let share = |&(task, claims): &(usize, usize)| {
        (task, pieces.by_ref().take(parts_for(claims)).collect())
    };
    Some(locality.tasks.iter().map(share).collect())
}
