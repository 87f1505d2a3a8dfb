//! Asks a backend which processes there are and what they do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{AuditError, Process, Thread};
use crate::kernel::{Activity, Errno, OsResult, ProcessEntry, unless_gone};
use crate::running::families;
use crate::{Backend, BackendError, Pid};

const LOOKS: usize = 5;
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// Where launchers put a task's rank. Those that run inside others come first.
pub(super) const RANK_VARIABLES: [&str; 7] = [
    "PINFOLD_RANK",
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
];

/// The processes to audit, by ascending id.
pub(super) fn select(
    backend: &dyn Backend,
    named: &[Pid],
) -> Result<Vec<ProcessEntry>, AuditError> {
    let mut table = backend.process_table().map_err(BackendError::from)?;
    if named.is_empty() {
        table.retain(|entry| entry.is_users);
    } else {
        let family = families(table.iter().map(|entry| (entry.pid, entry.parent)), named);
        table.retain(|entry| family.contains_key(&entry.pid));
        if table.is_empty() {
            return Err(AuditError::NoSuchProcess(named.to_vec()));
        }
    }
    let caller = backend.current_process();
    table.retain(|entry| entry.pid != caller || named.contains(&caller));
    Ok(table)
}

/// The rank of each process that has one.
///
/// All are read from one variable, since a launcher has the rank that an outer launcher gave it.
/// Without any, a plan's `tasks` are the named processes in order.
pub(super) fn ranks(
    backend: &dyn Backend,
    entries: &[ProcessEntry],
    named: &[Pid],
    tasks: Option<usize>,
) -> Result<BTreeMap<Pid, u32>, AuditError> {
    let mut by_variable = RANK_VARIABLES.map(|_| BTreeMap::new());
    for entry in entries {
        let environment = backend.environment(entry.pid).unwrap_or_default();
        for (name, ranks) in RANK_VARIABLES.iter().zip(&mut by_variable) {
            let rank = environment.get(*name).and_then(|rank| rank.parse().ok());
            ranks.extend(rank.map(|rank| (entry.pid, rank)));
        }
    }
    let found = by_variable.into_iter().find(|ranks| !ranks.is_empty());
    // Processes started by hand in a batch script all inherit its rank.
    let tells_apart = |ranks: &BTreeMap<Pid, u32>| {
        let first = ranks.values().next();
        named.len() < 2 || ranks.values().any(|rank| Some(rank) != first)
    };
    match (found, tasks) {
        (found, Some(tasks))
            if tasks == named.len() && !found.as_ref().is_some_and(tells_apart) =>
        {
            Ok(named.iter().copied().zip(0..).collect())
        }
        (None, Some(tasks)) => Err(AuditError::NoRanks { tasks }),
        (found, _) => Ok(found.unwrap_or_default()),
    }
}

/// Looks at every thread several times, and then at the processes that are left.
pub(super) fn sample(
    backend: &dyn Backend,
    entries: Vec<ProcessEntry>,
    ranks: &BTreeMap<Pid, u32>,
    mut sleep: impl FnMut(Duration),
) -> OsResult<Vec<Process>> {
    let mut histories = vec![BTreeMap::<Pid, Vec<Activity>>::new(); entries.len()];
    for look in 0..LOOKS {
        if look > 0 {
            sleep(BETWEEN_LOOKS);
        }
        for (entry, history) in entries.iter().zip(&mut histories) {
            let mut earlier = std::mem::take(history);
            for tid in unless_gone(backend.threads(entry.pid))?.unwrap_or_default() {
                if let Some(activity) = unless_gone(backend.activity(entry.pid, tid))? {
                    let mut looks = earlier.remove(&tid).unwrap_or_default();
                    looks.push(activity);
                    history.insert(tid, looks);
                }
            }
        }
    }

    let mut processes = Vec::new();
    for (entry, history) in entries.into_iter().zip(histories) {
        let pid = entry.pid;
        let mut threads = Vec::new();
        for (tid, looks) in history {
            threads.extend(unless_gone(backend.affinity(tid))?.map(|cpus| Thread {
                tid,
                cpus,
                busy: looks.iter().filter(|look| look.runnable).count() >= LOOKS - 1,
                stayed_on:
                    Some(looks[0].cpu).filter(|&cpu| looks.iter().all(|look| look.cpu == cpu)),
            }));
        }
        let footprint = match backend.footprint(pid) {
            Ok(footprint) => Some(footprint),
            Err(error) if error.errno == Errno::ESRCH => continue,
            Err(error) if matches!(error.errno, Errno::EACCES | Errno::EPERM | Errno::ENOSYS) => {
                None
            }
            Err(error) => return Err(error),
        };
        // A parent in another namespace has the id 0, which would mean the caller.
        let parent = Some(entry.parent).filter(|&parent| parent != Pid(0));
        let parent_cpus = parent.and_then(|parent| backend.affinity(parent).ok());
        if !threads.is_empty() {
            processes.push(Process {
                pid,
                parent: entry.parent,
                parent_cpus,
                name: entry.name,
                rank: ranks.get(&pid).copied(),
                cpus: threads.iter().map(|thread| &thread.cpus).collect(),
                threads,
                memory: footprint.as_ref().map(|footprint| footprint.policy.clone()),
                bytes_per_node: footprint.unwrap_or_default().bytes,
            });
        }
    }
    Ok(processes)
}
