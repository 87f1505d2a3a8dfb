//! Placing several running processes, with their descendants, in one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;

use pinfold_placement::Memory;
use pinfold_topo_model::{CpuQuota, CpuSet, Devices, NodeSet, Topology};

use super::judge::{self, settle};
use super::process::{MOST_PASSES, Names, bind_threads, bring_pages, nodes_with_memory};
use crate::cgroup::{Allowance, Ceilings};
use crate::journal::Journal;
use crate::kernel::{Call, Errno, OsError, OsResult, ProcessEntry, unless_gone};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Report, Shortfall};

/// Any period would do, since only a quota's ratio to it counts.
const PERIOD_US: NonZero<u64> = NonZero::new(100_000).unwrap();

/// What moves with each process that is named.
#[derive(Clone, Copy, Default)]
pub struct Reach<'a> {
    /// Its descendants. One that is named itself, or lies below one that is, goes with that one.
    pub descendants: bool,
    /// Only the threads whose name this accepts.
    pub threads: Option<Names<'a>>,
    /// Its pages.
    pub pages: bool,
}

/// A process that has been placed.
#[derive(Clone, Debug)]
pub struct Member {
    /// The index of the named process that it went with.
    pub task: usize,
    /// Its id and its name.
    pub process: ProcessEntry,
    /// The threads that were bound.
    pub threads: Vec<Pid>,
    /// What the kernel granted. Only data counts as stray, as in an audit.
    pub report: Report,
    /// How much of its data was moved.
    pub moved_bytes: u64,
    /// Why no page was, where best effort went on.
    pub immovable: Option<OsError>,
}

/// The machine as `processes` may use it. Its allowed CPUs are those that any of their cpusets has,
/// and its inherited CPUs those that all have, which may be none. No affinity narrows either.
///
/// # Errors
/// If the machine cannot be read, or a process has ended.
pub fn machine(
    backend: &dyn Backend,
    processes: &[Pid],
    devices: Devices,
) -> Result<Topology, BackendError> {
    let own = backend.topology(devices)?;
    let allowances: Vec<_> = (processes.iter())
        .map(|&process| Allowance::of(backend, &own, process))
        .collect::<Result<_, _>>()?;
    let common = (allowances.iter()).fold(own.cpus().clone(), |all, one| &all & &one.cpus);
    let ordinary = &common - own.isolated_cpus();
    let nodes: NodeSet = allowances.iter().map(|one| &one.nodes).collect();
    // The limits of separate groups do not add up to one for the job.
    let mut ceilings =
        (processes.iter()).map(|&one| Ceilings::of(backend, one).unwrap_or_default());
    let first = ceilings.next().unwrap_or_default();
    let limits = |of: &Ceilings| (of.memory_bytes, of.cpu_quota);
    let shared = ceilings.all(|other| limits(&other) == limits(&first));
    let (memory_limit, quota) = if shared { limits(&first) } else { (None, None) };

    let mut machine = own.description();
    machine.allowed_cpus = Some(allowances.iter().map(|one| &one.cpus).collect());
    machine.inherited_cpus = Some(if ordinary.is_empty() {
        common
    } else {
        ordinary
    });
    machine.allowed_nodes = Some(nodes);
    machine.memory_limit = memory_limit;
    machine.cpu_quota = quota.map(|cpus| CpuQuota {
        runtime_us: (cpus * PERIOD_US.get() as f64).round() as u64,
        period_us: PERIOD_US,
    });
    Topology::new(machine).map_err(|error| BackendError::Discovery(error.to_string()))
}

/// The living processes that go with each of `named`, by its index, with the named one first. The
/// caller is among them only if it is named.
///
/// # Errors
/// If the process table cannot be read.
pub fn members(
    backend: &dyn Backend,
    named: &[Pid],
    descendants: bool,
) -> OsResult<Vec<(usize, ProcessEntry)>> {
    let table = backend.process_table()?;
    let tasks = families(table.iter().map(|entry| (entry.pid, entry.parent)), named);
    let caller = backend.current_process();
    let mut members: Vec<_> = (table.into_iter())
        .filter_map(|entry| Some((*tasks.get(&entry.pid)?, entry)))
        .filter(|(task, entry)| named[*task] == entry.pid || descendants && entry.pid != caller)
        .collect();
    members.sort_by_key(|(task, entry)| (*task, named[*task] != entry.pid));
    Ok(members)
}

/// From pairs of a process and its parent: each that is named or below one that is, with the index
/// of the nearest such.
pub(crate) fn families(
    table: impl Iterator<Item = (Pid, Pid)>,
    named: &[Pid],
) -> BTreeMap<Pid, usize> {
    let indexes: BTreeMap<Pid, usize> = named.iter().copied().zip(0..).collect();
    let (mut children, mut waiting) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (pid, parent) in table {
        match indexes.get(&pid) {
            Some(&index) => waiting.push((pid, index)),
            None => children.entry(parent).or_default().push(pid),
        }
    }
    let mut families = BTreeMap::new();
    while let Some((pid, index)) = waiting.pop() {
        families.insert(pid, index);
        let below = children.remove(&pid).unwrap_or_default();
        waiting.extend(below.into_iter().map(|child| (child, index)));
    }
    families
}

/// Gives each process its placement's CPUs, including the threads and descendants that start
/// meanwhile. Pages move last, since that cannot be taken back. A placement's cgroup is ignored.
///
/// # Errors
/// If a part is not granted to any one of them, or a named process ends. All then have the CPUs
/// that they had before.
pub fn place(
    backend: &dyn Backend,
    tasks: &[(Pid, Placement)],
    reach: Reach,
) -> Result<Vec<Member>, BackendError> {
    let named: Vec<Pid> = tasks.iter().map(|(pid, _)| *pid).collect();
    let policies: Vec<_> = (tasks.iter())
        .map(|(pid, placement)| policy(backend, *pid, placement).map_err(of(*pid)))
        .collect::<Result<_, _>>()?;
    let census = Census::take(backend, &named)?;
    let placed = Journal::transact(backend, |journal| {
        let mut members = bind(journal, tasks, &named, reach)?;
        for member in &mut members {
            if member.process.pid == named[member.task] {
                member.report.memory = policies[member.task].clone();
            }
        }
        settle_pages(backend, tasks, &mut members, reach.pages)?;
        Ok(members)
    });
    placed.inspect_err(|_| census.free_newborn(backend, tasks, &named))
}

fn of<E: Into<BackendError>>(process: Pid) -> impl Fn(E) -> BackendError {
    move |cause| BackendError::InProcess {
        process,
        cause: Box::new(cause.into()),
    }
}

/// No call sets it, so it is granted only where it is in force already.
fn policy(backend: &dyn Backend, pid: Pid, placement: &Placement) -> Result<Outcome, BackendError> {
    placement.validate()?;
    let is_in_force = |asked: &Memory| {
        judge::changes_nothing(asked, nodes_with_memory(backend).as_ref())
            || backend.footprint(pid).is_ok_and(|has| has.policy == *asked)
    };
    match placement.policy() {
        Some(asked) if !is_in_force(&asked) => {
            let verdict = judge::short(Shortfall::AlreadyRunning);
            settle(placement, Part::Memory, verdict)
        }
        _ => Ok(Outcome::NotNeeded),
    }
}

/// Reads the process table until a pass meets no process that an unbound one can have started.
fn bind(
    journal: &mut Journal,
    tasks: &[(Pid, Placement)],
    named: &[Pid],
    reach: Reach,
) -> Result<Vec<Member>, BackendError> {
    let backend = journal.backend;
    let (mut placed, mut seen) = (Vec::<Member>::new(), BTreeSet::new());
    let mut restless = None;
    for _ in 0..MOST_PASSES {
        let members = members(backend, named, reach.descendants)?;
        let living: BTreeSet<_> = members.iter().map(|(_, entry)| entry.pid).collect();
        if let Some(&ended) = named.iter().find(|pid| !living.contains(pid)) {
            let error = OsError::new(Call::SetAffinity, ended, Errno::ESRCH);
            return Err(of(ended)(error));
        }
        restless = None;
        for (task, process) in members {
            let (pid, placement) = (process.pid, &tasks[task].1);
            let Some(cpus) = placement.cpus.as_ref().filter(|_| seen.insert(pid)) else {
                continue;
            };
            let walk = match bind_threads(journal, pid, cpus, reach.threads) {
                Err(error) if error.errno == Errno::ESRCH && pid != named[task] => continue,
                walk => walk.map_err(of(pid))?,
            };
            let mut report = Report::new(backend.is_simulated());
            report.cpus = settle(placement, Part::Cpus, walk.verdict).map_err(of(pid))?;
            restless = restless.or(walk.moved.then_some(task));
            if !walk.bound.is_empty() || report.cpus != Outcome::Applied {
                placed.push(Member {
                    task,
                    process,
                    threads: walk.bound,
                    report,
                    moved_bytes: 0,
                    immovable: None,
                });
            }
        }
        if restless.is_none() {
            break;
        }
    }
    placed.sort_by_key(|member| member.task);
    if let Some(first) = (placed.iter_mut()).find(|member| Some(member.task) == restless) {
        let (pid, placement) = &tasks[first.task];
        let verdict = judge::short(Shortfall::Unsettled {
            passes: MOST_PASSES,
        });
        first.report.cpus = settle(placement, Part::Cpus, verdict).map_err(of(*pid))?;
    }
    Ok(placed)
}

/// Counts each member's data on other nodes than its task's, after moving it if `moving`.
fn settle_pages(
    backend: &dyn Backend,
    tasks: &[(Pid, Placement)],
    members: &mut [Member],
    moving: bool,
) -> Result<(), BackendError> {
    let nodes = |member: &Member| &tasks[member.task].1.memory.nodes;
    let all = nodes_with_memory(backend).unwrap_or_default();
    let moves =
        |member: &Member| moving && !nodes(member).is_empty() && !all.is_subset(nodes(member));
    // Moving from no node asks only for permission, so no page moves unless all may.
    for member in members.iter_mut().filter(|member| moves(member)) {
        let pid = member.process.pid;
        let asked = backend.migrate_pages(pid, &NodeSet::new(), nodes(member));
        // A process that is ending has no memory left, which gives EINVAL.
        match asked.err().filter(|_| backend.activity(pid, pid).is_ok()) {
            Some(error) if !tasks[member.task].1.best_effort => {
                return Err(of(pid)(BackendError::Immovable(error)));
            }
            error => member.immovable = error,
        }
    }
    for member in members
        .iter_mut()
        .filter(|member| !nodes(member).is_empty())
    {
        let (pid, nodes) = (member.process.pid, nodes(member));
        let strays = || {
            let data = backend.footprint(pid).ok()?.bytes.into_iter();
            let strays = data.filter(|(node, _)| !nodes.contains(*node));
            Some(strays.map(|(_, bytes)| bytes).sum::<u64>())
        };
        member.report.stray_bytes = strays();
        if moves(member) && member.immovable.is_none() {
            // What does not move, for whatever reason, is counted.
            let _ = bring_pages(backend, pid, nodes);
            let before = std::mem::replace(&mut member.report.stray_bytes, strays());
            let both = before.zip(member.report.stray_bytes);
            member.moved_bytes = both.map_or(0, |(before, now)| before.saturating_sub(now));
        }
    }
    Ok(())
}

/// The threads at and below the named processes before any is placed. One that starts later can
/// inherit CPUs that no journal knows of.
struct Census {
    threads: BTreeSet<Pid>,
    affinities: BTreeMap<Pid, CpuSet>,
}

impl Census {
    fn take(backend: &dyn Backend, named: &[Pid]) -> OsResult<Self> {
        let (mut threads, mut affinities) = (BTreeSet::new(), BTreeMap::new());
        for (_, ProcessEntry { pid, .. }) in members(backend, named, true)? {
            threads.extend(unless_gone(backend.threads(pid))?.unwrap_or_default());
            affinities.extend(unless_gone(backend.affinity(pid))?.map(|cpus| (pid, cpus)));
        }
        Ok(Self {
            threads,
            affinities,
        })
    }

    /// Gives the threads that were born in a place the CPUs that their process, or its parent, had.
    fn free_newborn(&self, backend: &dyn Backend, tasks: &[(Pid, Placement)], named: &[Pid]) {
        for _ in 0..MOST_PASSES {
            let mut freed = false;
            for (task, process) in members(backend, named, true).unwrap_or_default() {
                let (first, placement) = &tasks[task];
                let mut elders = [&process.pid, &process.parent, first].into_iter();
                let before = elders.find_map(|pid| self.affinities.get(pid));
                let Some(before) = before.filter(|&cpus| Some(cpus) != placement.cpus.as_ref())
                else {
                    continue;
                };
                for thread in backend.threads(process.pid).unwrap_or_default() {
                    freed |= !self.threads.contains(&thread)
                        && backend.affinity(thread).ok() == placement.cpus
                        && backend.set_affinity(thread, before).is_ok();
                }
            }
            if !freed {
                break;
            }
        }
    }
}
