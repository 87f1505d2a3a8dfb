//! Placing several running processes, with their descendants, in one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;

use pinfold_placement::Memory;
use pinfold_topo_model::{CpuQuota, CpuSet, Devices, NodeSet, Topology};

use super::process::{MAX_PASSES, NameFilter, bind_threads, move_pages_to, nodes_with_memory};
use super::verify::{self, enforce};
use crate::cgroup::{Ceilings, CpusAndNodes};
use crate::journal::Journal;
use crate::kernel::{Call, Errno, OsError, OsResult, ProcessEntry, unless_gone};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Report, Shortfall};

/// Only the ratio of a quota to its period matters here, so any period would do.
const PERIOD_US: NonZero<u64> = NonZero::new(100_000).unwrap();

/// What moves with each process that is named.
#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    /// Its descendants. A descendant of several named processes moves with the nearest of them.
    pub descendants: bool,
    /// Only the threads whose name this accepts.
    pub threads: Option<NameFilter<'a>>,
    /// Its pages.
    pub pages: bool,
}

/// A process that has been placed.
#[derive(Clone, Debug)]
pub struct PlacedProcess {
    /// The index of the named process that it was placed with.
    pub task: usize,
    /// Its id and its name.
    pub process: ProcessEntry,
    /// The threads that were bound.
    pub threads: Vec<Pid>,
    /// What the kernel granted. As in an audit, `stray_bytes` leaves out file pages.
    pub report: Report,
    /// How much of its data was moved.
    pub moved_bytes: u64,
    /// Why its pages could not be moved, if best effort went on without moving them.
    pub immovable: Option<OsError>,
}

/// The machine as `processes` may use it, whatever their affinities are now. Its allowed CPUs are
/// the union of their cpusets. Its inherited CPUs are the intersection, which may be empty.
///
/// # Errors
/// If the machine cannot be read, or a process has ended.
pub fn machine(
    backend: &dyn Backend,
    processes: &[Pid],
    devices: Devices,
) -> Result<Topology, BackendError> {
    let own = backend.topology(devices)?;
    let cpusets: Vec<_> = (processes.iter())
        .map(|&process| CpusAndNodes::of_process(backend, &own, process))
        .collect::<Result<_, _>>()?;
    let common = (cpusets.iter()).fold(own.cpus().clone(), |all, each| &all & &each.cpus);
    let ordinary = &common - own.isolated_cpus();
    let nodes: NodeSet = cpusets.iter().map(|each| &each.nodes).collect();
    // The job has a memory limit and a quota only if all of its processes have the same ones.
    let mut ceilings =
        (processes.iter()).map(|&each| Ceilings::of(backend, each).unwrap_or_default());
    let first = ceilings.next().unwrap_or_default();
    let limits = |of: &Ceilings| (of.memory_bytes, of.cpu_quota);
    let shared = ceilings.all(|other| limits(&other) == limits(&first));
    let (memory_limit, quota) = if shared { limits(&first) } else { (None, None) };

    let mut machine = own.description();
    machine.allowed_cpus = Some(cpusets.iter().map(|each| &each.cpus).collect());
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

/// The live processes that move with each of `named`, each with the index in `named`. A named
/// process comes before its descendants. The caller is only included if it is named.
///
/// # Errors
/// If the process table cannot be read.
pub fn members(
    backend: &dyn Backend,
    named: &[Pid],
    descendants: bool,
) -> OsResult<Vec<(usize, ProcessEntry)>> {
    let table = backend.process_table()?;
    let tasks = descendants_of(table.iter().map(|entry| (entry.pid, entry.parent)), named);
    let caller = backend.current_process();
    let mut members: Vec<_> = (table.into_iter())
        .filter_map(|entry| Some((*tasks.get(&entry.pid)?, entry)))
        .filter(|(task, entry)| named[*task] == entry.pid || descendants && entry.pid != caller)
        .collect();
    members.sort_by_key(|(task, entry)| (*task, named[*task] != entry.pid));
    Ok(members)
}

/// Maps the named processes and their descendants to the index in `named` of the nearest named
/// process at or above them. `table` has pairs of a process and its parent.
pub(crate) fn descendants_of(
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
    let mut found = BTreeMap::new();
    while let Some((pid, index)) = waiting.pop() {
        found.insert(pid, index);
        let below = children.remove(&pid).unwrap_or_default();
        waiting.extend(below.into_iter().map(|child| (child, index)));
    }
    found
}

/// Gives each process its placement's CPUs, including the threads and descendants that start
/// meanwhile. Pages move last, since that cannot be undone. A placement's cgroup is ignored.
///
/// # Errors
/// If a part is not granted to any one of them, or a named process ends. All then have the CPUs
/// that they had before.
pub fn place(
    backend: &dyn Backend,
    tasks: &[(Pid, Placement)],
    reach: Scope,
) -> Result<Vec<PlacedProcess>, BackendError> {
    let named: Vec<Pid> = tasks.iter().map(|(pid, _)| *pid).collect();
    let policies: Vec<_> = (tasks.iter())
        .map(|(pid, placement)| policy(backend, *pid, placement).map_err(in_process(*pid)))
        .collect::<Result<_, _>>()?;
    let snapshot = ThreadSnapshot::take(backend, &named)?;
    let placed = Journal::transact(backend, |journal| {
        let mut members = bind(journal, tasks, &named, reach)?;
        for member in &mut members {
            if member.process.pid == named[member.task] {
                member.report.memory = policies[member.task].clone();
            }
        }
        move_and_count_pages(backend, tasks, &mut members, reach.pages)?;
        Ok(members)
    });
    placed.inspect_err(|_| snapshot.restore_new_threads(backend, tasks, &named))
}

fn in_process<E: Into<BackendError>>(process: Pid) -> impl Fn(E) -> BackendError {
    move |cause| BackendError::InProcess {
        process,
        cause: Box::new(cause.into()),
    }
}

/// No call sets another process's policy, so a policy is only granted if it is already in force.
fn policy(backend: &dyn Backend, pid: Pid, placement: &Placement) -> Result<Outcome, BackendError> {
    placement.validate()?;
    let is_in_force = |asked: &Memory| {
        verify::changes_nothing(asked, nodes_with_memory(backend).as_ref())
            || backend.footprint(pid).is_ok_and(|has| has.policy == *asked)
    };
    match placement.policy() {
        Some(asked) if !is_in_force(&asked) => {
            let verdict = verify::not_granted(Shortfall::AlreadyRunning);
            enforce(placement, Part::Memory, verdict)
        }
        _ => Ok(Outcome::NotNeeded),
    }
}

/// Binds the processes. An unbound process can fork meanwhile, so this repeats until a pass finds
/// no process to change.
fn bind(
    journal: &mut Journal,
    tasks: &[(Pid, Placement)],
    named: &[Pid],
    reach: Scope,
) -> Result<Vec<PlacedProcess>, BackendError> {
    let backend = journal.backend;
    let (mut placed, mut seen) = (Vec::<PlacedProcess>::new(), BTreeSet::new());
    let mut still_changing = None;
    for _ in 0..MAX_PASSES {
        let members = members(backend, named, reach.descendants)?;
        let living: BTreeSet<_> = members.iter().map(|(_, entry)| entry.pid).collect();
        if let Some(&ended) = named.iter().find(|pid| !living.contains(pid)) {
            let error = OsError::new(Call::SetAffinity, ended, Errno::ESRCH);
            return Err(in_process(ended)(error));
        }
        still_changing = None;
        for (task, process) in members {
            let (pid, placement) = (process.pid, &tasks[task].1);
            let Some(cpus) = placement.cpus.as_ref().filter(|_| seen.insert(pid)) else {
                continue;
            };
            let walk = match bind_threads(journal, pid, cpus, reach.threads) {
                Err(error) if error.errno == Errno::ESRCH && pid != named[task] => continue,
                walk => walk.map_err(in_process(pid))?,
            };
            let mut report = Report::new(backend.is_simulated());
            report.cpus = enforce(placement, Part::Cpus, walk.verdict).map_err(in_process(pid))?;
            still_changing = still_changing.or(walk.moved.then_some(task));
            if !walk.bound.is_empty() || report.cpus != Outcome::Applied {
                placed.push(PlacedProcess {
                    task,
                    process,
                    threads: walk.bound,
                    report,
                    moved_bytes: 0,
                    immovable: None,
                });
            }
        }
        if still_changing.is_none() {
            break;
        }
    }
    placed.sort_by_key(|member| member.task);
    if let Some(first) = (placed.iter_mut()).find(|member| Some(member.task) == still_changing) {
        let (pid, placement) = &tasks[first.task];
        let verdict = verify::not_granted(Shortfall::ThreadsKeptStarting { passes: MAX_PASSES });
        first.report.cpus = enforce(placement, Part::Cpus, verdict).map_err(in_process(*pid))?;
    }
    Ok(placed)
}

/// Counts each member's data outside its task's nodes, after moving the data if `moving`.
fn move_and_count_pages(
    backend: &dyn Backend,
    tasks: &[(Pid, Placement)],
    members: &mut [PlacedProcess],
    moving: bool,
) -> Result<(), BackendError> {
    let nodes = |member: &PlacedProcess| &tasks[member.task].1.memory.nodes;
    let all = nodes_with_memory(backend).unwrap_or_default();
    let moves = |member: &PlacedProcess| {
        moving && !nodes(member).is_empty() && !all.is_subset(nodes(member))
    };
    // Migrating from an empty set of nodes moves nothing, but checks the permission. Doing that for
    // every member first means that a refusal comes before any page has moved.
    for member in members.iter_mut().filter(|member| moves(member)) {
        let pid = member.process.pid;
        let asked = backend.migrate_pages(pid, &NodeSet::new(), nodes(member));
        // A process that is ending has no memory left, which gives EINVAL.
        match asked.err().filter(|_| backend.activity(pid, pid).is_ok()) {
            Some(error) if !tasks[member.task].1.best_effort => {
                return Err(in_process(pid)(BackendError::Immovable(error)));
            }
            error => member.immovable = error,
        }
    }
    for member in members
        .iter_mut()
        .filter(|member| !nodes(member).is_empty())
    {
        let (pid, nodes) = (member.process.pid, nodes(member));
        let misplaced = || {
            let data = backend.footprint(pid).ok()?.bytes.into_iter();
            let misplaced = data.filter(|(node, _)| !nodes.contains(*node));
            Some(misplaced.map(|(_, bytes)| bytes).sum::<u64>())
        };
        member.report.stray_bytes = misplaced();
        if moves(member) && member.immovable.is_none() {
            // A failure is not reported here, since `stray_bytes` counts the pages that stayed.
            let _ = move_pages_to(backend, pid, nodes);
            let before = std::mem::replace(&mut member.report.stray_bytes, misplaced());
            let both = before.zip(member.report.stray_bytes);
            member.moved_bytes = both.map_or(0, |(before, now)| before.saturating_sub(now));
        }
    }
    Ok(())
}

/// The threads of the named processes and their descendants, before any is placed. A thread that
/// starts later can inherit the new CPUs, and the journal has no entry to undo that.
struct ThreadSnapshot {
    threads: BTreeSet<Pid>,
    affinities: BTreeMap<Pid, CpuSet>,
}

impl ThreadSnapshot {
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

    /// After a rollback, gives each new thread that inherited the placement's CPUs the earlier
    /// affinity of its process or of an ancestor.
    fn restore_new_threads(
        &self,
        backend: &dyn Backend,
        tasks: &[(Pid, Placement)],
        named: &[Pid],
    ) {
        for _ in 0..MAX_PASSES {
            let mut restored = false;
            for (task, process) in members(backend, named, true).unwrap_or_default() {
                let (first, placement) = &tasks[task];
                let mut ancestors = [&process.pid, &process.parent, first].into_iter();
                let before = ancestors.find_map(|pid| self.affinities.get(pid));
                let Some(before) = before.filter(|&cpus| Some(cpus) != placement.cpus.as_ref())
                else {
                    continue;
                };
                for thread in backend.threads(process.pid).unwrap_or_default() {
                    restored |= !self.threads.contains(&thread)
                        && backend.affinity(thread).ok() == placement.cpus
                        && backend.set_affinity(thread, before).is_ok();
                }
            }
            if !restored {
                break;
            }
        }
    }
}
