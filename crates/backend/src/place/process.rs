//! Placing every thread of a running process.

use std::collections::BTreeSet;

use pinfold_placement::MemoryPolicy;
use pinfold_topo_model::{CpuSet, Devices, NodeSet};

use super::attach::Target;
use super::judge::{self, Verdict, settle};
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, OsResult, Readback};
use crate::{Backend, BackendError, Outcome, Part, Pid, Placement, Report, Shortfall};

const MOST_PASSES: u32 = 64;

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
        let verdict = bind_threads(journal, process, asked).unwrap_or_else(judge::short);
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

/// Walks the threads until a pass meets none that an unbound thread can have started.
fn bind_threads(journal: &mut Journal, process: Pid, asked: &CpuSet) -> OsResult<Verdict> {
    let backend = journal.backend;
    let original = backend.affinity(process)?;
    let mut seen = BTreeSet::new();
    let mut verdict = Ok(Outcome::Applied);
    let mut changed = false;
    for pass in 0..MOST_PASSES {
        changed = false;
        let mut vanished = false;
        for thread in backend.threads(process)? {
            if !seen.insert(thread) {
                continue;
            }
            let (before, readback) = match bind_one(backend, thread, asked) {
                // It may have started another thread before it went.
                Err(error) if error.errno == Errno::ESRCH => {
                    vanished = true;
                    continue;
                }
                Err(error) => return Ok(judge::cpus(backend, asked, Readback::Failed(error))),
                Ok(bound) => bound,
            };
            let was_bound = matches!(&readback, Readback::Got(now) if *now == before);
            let born_bound = pass > 0 && was_bound;
            changed |= !was_bound;
            journal.record(Undo::Affinity(
                thread,
                if born_bound { original.clone() } else { before },
            ));
            match judge::cpus(backend, asked, readback) {
                Ok(Outcome::Applied) => {}
                Ok(Outcome::Unverified(error)) if error.errno == Errno::ESRCH => {}
                doubt => verdict = verdict.and(doubt),
            }
        }
        if !changed && !vanished {
            break;
        }
    }
    Ok(if changed {
        judge::short(Shortfall::Unsettled {
            passes: MOST_PASSES,
        })
    } else {
        verdict
    })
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

fn nodes_with_memory(backend: &dyn Backend) -> Option<NodeSet> {
    let topology = backend.topology(Devices::Skip).ok()?;
    let nodes = topology.nodes().iter().filter(|node| node.has_memory());
    Some(nodes.map(|node| node.id).collect())
}

fn bring_pages(backend: &dyn Backend, process: Pid, nodes: &NodeSet) -> OsResult<()> {
    let resident: NodeSet = backend.resident_bytes(process)?.into_keys().collect();
    backend.migrate_pages(process, &(&resident - nodes), nodes)
}
