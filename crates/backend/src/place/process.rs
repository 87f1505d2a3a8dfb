//! Placing every thread of a running process.

use std::collections::BTreeSet;

use pinfold_placement::MemoryPolicy;
use pinfold_topo_model::{CpuSet, Devices, NodeSet};

use super::attach::Target;
use super::judge::{self, Verdict, settle};
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsResult, Readback, unless_gone};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Report, Shortfall};

pub(super) const MOST_PASSES: u32 = 64;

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
        let verdict = walk.map_or_else(judge::short, |walk| walk.verdict);
        report.cpus = settle(placement, Part::Cpus, verdict)?;
    }

    let nodes = &placement.memory.nodes;
    if let Some(asked) = placement.policy() {
        let verdict = match &target.entrance {
            Some(entrance)
                if report.cgroup == Outcome::Applied
                    && judge::changes_nothing(&asked, Some(&entrance.nodes)) =>
            {
                Ok(Outcome::Applied)
            }
            _ if judge::changes_nothing(&asked, nodes_with_memory(backend).as_ref()) => {
                Ok(Outcome::NotNeeded)
            }
            _ => judge::short(Shortfall::AlreadyRunning),
        };
        report.memory = settle(placement, Part::Memory, verdict)?;
        if matches!(report.memory, Outcome::Dropped(_)) && asked.policy != MemoryPolicy::Local {
            // What does not move, for whatever reason, is counted below.
            let _ = bring_pages(backend, process, nodes);
        }
    }
    if !nodes.is_empty() {
        report.stray_bytes = backend.resident_bytes(process).ok().map(|resident| {
            let strays = resident.iter().filter(|(node, _)| !nodes.contains(**node));
            strays.map(|(_, bytes)| bytes).sum()
        });
    }
    Ok(report)
}

/// Says whether a thread of this name is meant.
pub(super) type Names<'a> = &'a dyn Fn(&str) -> bool;

/// What came of binding the threads of one process.
pub(super) struct Walk {
    pub(super) verdict: Verdict,
    /// The threads that took the call.
    pub(super) bound: Vec<Pid>,
    /// Whether any of them had other CPUs before.
    pub(super) moved: bool,
}

/// Walks the threads until a pass meets none that an unbound thread can have started.
pub(super) fn bind_threads(
    journal: &mut Journal,
    process: Pid,
    asked: &CpuSet,
    names: Option<Names>,
) -> OsResult<Walk> {
    let backend = journal.backend;
    let original = backend.affinity(process)?;
    let mut seen = BTreeSet::new();
    let mut walk = Walk {
        verdict: Ok(Outcome::Applied),
        bound: Vec::new(),
        moved: false,
    };
    let mut changed = false;
    for pass in 0..MOST_PASSES {
        changed = false;
        let mut vanished = false;
        for thread in backend.threads(process)? {
            // A thread takes its name after it has started, so the others are asked at each pass.
            if seen.contains(&thread) || !is_meant(backend, process, thread, names)? {
                continue;
            }
            seen.insert(thread);
            let (before, readback) = match bind_one(backend, thread, asked) {
                // It may have started another thread before it went.
                Err(error) if error.errno == Errno::ESRCH => {
                    vanished = true;
                    continue;
                }
                Err(error) => {
                    walk.verdict = judge::cpus(backend, asked, Readback::Failed(error));
                    return Ok(walk);
                }
                Ok(bound) => bound,
            };
            let was_bound = matches!(&readback, Readback::Got(now) if *now == before);
            let born_bound = pass > 0 && was_bound;
            changed |= !was_bound;
            walk.moved |= changed;
            walk.bound.push(thread);
            journal.record(Undo::Affinity(
                thread,
                if born_bound { original.clone() } else { before },
            ));
            match judge::cpus(backend, asked, readback) {
                Ok(Outcome::Applied) => {}
                Ok(Outcome::Unverified(error)) if error.errno == Errno::ESRCH => {}
                doubt => walk.verdict = walk.verdict.and(doubt),
            }
        }
        if !changed && !vanished {
            break;
        }
    }
    if changed {
        walk.verdict = judge::short(Shortfall::Unsettled {
            passes: MOST_PASSES,
        });
    }
    Ok(walk)
}

fn is_meant(
    backend: &dyn Backend,
    process: Pid,
    thread: Pid,
    names: Option<Names>,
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

/// Moves what can move. Linux sends each node's pages to one of `nodes` only, so what is left is
/// offered to each of the others.
pub(super) fn bring_pages(backend: &dyn Backend, process: Pid, nodes: &NodeSet) -> OsResult<()> {
    let singly = nodes.iter().filter(|_| nodes.len() > 1).map(NodeSet::from);
    for (attempt, target) in [nodes.clone()].into_iter().chain(singly).enumerate() {
        let resident: NodeSet = backend.resident_bytes(process)?.into_keys().collect();
        let strays = &resident - nodes;
        if strays.is_empty() {
            break;
        }
        match backend.migrate_pages(process, &strays, &target) {
            Err(error) if attempt == 0 && error.errno != Errno::ENOMEM => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
