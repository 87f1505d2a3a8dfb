//! Placing every thread of a running process.

use std::collections::BTreeSet;

use pinfold_placement::MemoryPolicy;
use pinfold_topo_model::{CpuSet, Devices, NodeSet};

use super::attach::Target;
use super::verify::{self, Verdict, enforce};
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsResult, Readback, unless_gone};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Report, Shortfall};

pub(super) const MAX_PASSES: u32 = 64;

pub(super) fn place(
    journal: &mut Journal,
    process: Pid,
    placement: &Placement,
) -> Result<Report, BackendError> {
    let backend = journal.backend;
    let target = Target::of(placement)?;
    let mut report = Report::new(backend.is_simulated());
    report.cgroup = target.attach(journal, process, placement)?;

    if let Some(asked) = &target.cpus {
        let walk = bind_threads(journal, process, asked, None);
        let verdict = walk.map_or_else(verify::not_granted, |walk| walk.verdict);
        report.cpus = enforce(placement, Part::Cpus, verdict)?;
    }

    let nodes = &placement.memory.nodes;
    if let Some(asked) = placement.policy() {
        let verdict = match &target.destination {
            Some(destination)
                if report.cgroup == Outcome::Applied
                    && verify::changes_nothing(&asked, Some(&destination.nodes)) =>
            {
                Ok(Outcome::Applied)
            }
            _ if verify::changes_nothing(&asked, nodes_with_memory(backend).as_ref()) => {
                Ok(Outcome::NotNeeded)
            }
            _ => verify::not_granted(Shortfall::AlreadyRunning),
        };
        report.memory = enforce(placement, Part::Memory, verdict)?;
        if matches!(report.memory, Outcome::Dropped(_)) && asked.policy != MemoryPolicy::Local {
            // A failure is not reported here, since `stray_bytes` counts the pages that stayed.
            let _ = move_pages_to(backend, process, nodes);
        }
    }
    if !nodes.is_empty() {
        report.stray_bytes = backend.resident_bytes(process).ok().map(|resident| {
            let misplaced = resident.iter().filter(|(node, _)| !nodes.contains(**node));
            misplaced.map(|(_, bytes)| bytes).sum()
        });
    }
    Ok(report)
}

/// Selects threads by their names.
pub(super) type NameFilter<'a> = &'a dyn Fn(&str) -> bool;

/// The result of binding the threads of one process.
pub(super) struct BoundThreads {
    pub(super) verdict: Verdict,
    /// The threads whose affinity was set.
    pub(super) bound: Vec<Pid>,
    /// Whether any of them had other CPUs before.
    pub(super) moved: bool,
}

/// Binds a process's threads. An unbound thread can start another meanwhile, so this repeats until
/// a pass finds no thread to change.
pub(super) fn bind_threads(
    journal: &mut Journal,
    process: Pid,
    asked: &CpuSet,
    names: Option<NameFilter>,
) -> OsResult<BoundThreads> {
    let backend = journal.backend;
    let original = backend.affinity(process)?;
    let mut seen = BTreeSet::new();
    let mut walk = BoundThreads {
        verdict: Ok(Outcome::Applied),
        bound: Vec::new(),
        moved: false,
    };
    let mut changed = false;
    for pass in 0..MAX_PASSES {
        changed = false;
        let mut vanished = false;
        for thread in backend.threads(process)? {
            // A thread gets its name after it has started, so threads that were not selected are
            // checked again in each pass.
            if seen.contains(&thread) || !is_selected(backend, process, thread, names)? {
                continue;
            }
            seen.insert(thread);
            let (before, readback) = match bind_one(backend, thread, asked) {
                // The thread may have started another before it ended.
                Err(error) if error.errno == Errno::ESRCH => {
                    vanished = true;
                    continue;
                }
                Err(error) => {
                    walk.verdict = verify::cpus(backend, asked, Readback::Failed(error));
                    return Ok(walk);
                }
                Ok(bound) => bound,
            };
            let was_bound = matches!(&readback, Readback::Got(now) if *now == before);
            let inherited_binding = pass > 0 && was_bound;
            changed |= !was_bound;
            walk.moved |= changed;
            walk.bound.push(thread);
            journal.record(Undo::Affinity(
                thread,
                if inherited_binding {
                    original.clone()
                } else {
                    before
                },
            ));
            match verify::cpus(backend, asked, readback) {
                Ok(Outcome::Applied) => {}
                Ok(Outcome::Unverified(error)) if error.errno == Errno::ESRCH => {}
                other => walk.verdict = walk.verdict.and(other),
            }
        }
        if !changed && !vanished {
            break;
        }
    }
    if changed {
        walk.verdict = verify::not_granted(Shortfall::ThreadsKeptStarting { passes: MAX_PASSES });
    }
    Ok(walk)
}

fn is_selected(
    backend: &dyn Backend,
    process: Pid,
    thread: Pid,
    names: Option<NameFilter>,
) -> OsResult<bool> {
    let Some(names) = names else {
        return Ok(true);
    };
    let name = unless_gone(backend.thread_name(process, thread))?;
    Ok(name.is_some_and(|name| names(&name)))
}

/// Returns the thread's affinity before and after.
fn bind_one(
    backend: &dyn Backend,
    thread: Pid,
    cpus: &CpuSet,
) -> OsResult<(CpuSet, Readback<CpuSet>)> {
    let before = backend.affinity(thread)?;
    backend.set_affinity(thread, cpus)?;
    Ok((before, Readback::after(Ok(()), || backend.affinity(thread))))
}

pub(super) fn nodes_with_memory(backend: &dyn Backend) -> Option<NodeSet> {
    let topology = backend.topology(Devices::Skip).ok()?;
    let nodes = topology.nodes().iter().filter(|node| node.has_memory());
    Some(nodes.map(|node| node.id).collect())
}

/// Moves a process's pages to `nodes`, as far as possible. Linux sends the pages of each old node
/// to only one new node, so the pages that stay are then tried on each of `nodes` in turn.
pub(super) fn move_pages_to(backend: &dyn Backend, process: Pid, nodes: &NodeSet) -> OsResult<()> {
    let singly = nodes.iter().filter(|_| nodes.len() > 1).map(NodeSet::from);
    for (attempt, target) in [nodes.clone()].into_iter().chain(singly).enumerate() {
        let resident: NodeSet = backend.resident_bytes(process)?.into_keys().collect();
        let misplaced = &resident - nodes;
        if misplaced.is_empty() {
            break;
        }
        match backend.migrate_pages(process, &misplaced, &target) {
            Err(error) if attempt == 0 && error.errno != Errno::ENOMEM => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
