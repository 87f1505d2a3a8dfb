//! The third pass: divides each task's CPUs among the job's roles.

use super::cores::Cores;
use super::{Context, Log};
use crate::explain::Choice;
use crate::{JobSpec, Reason, Task};

/// Gives the named roles the last cores of each task, and `main` the rest. A job that is sized in
/// `cpus` counts threads instead of cores.
pub(super) fn assign(context: Context, tasks: &mut [Task], log: &mut Log) -> Result<(), Reason> {
    let Context { topology, job, .. } = context;
    if job.roles.is_empty() {
        return Ok(());
    }
    let needed: u64 = job.roles.values().map(|&count| u64::from(count)).sum();
    for task in tasks {
        let Some(share) = &task.cpus else { continue };
        let Cores { threads, runs, .. } = Cores::new(topology, share);
        let units = match job.cpus {
            Some(_) => Vec::from_iter((0..threads.len()).map(|thread| thread..thread + 1)),
            None => runs,
        };
        let Some(main @ 1..) = (units.len() as u64).checked_sub(needed) else {
            return Err(Reason::RolesTooLarge {
                local_rank: task.local_rank,
                needed,
                available: units.len() as u32,
            });
        };
        let mut units = units.into_iter();
        let named = (job.roles.iter()).map(|(name, &count)| (name.as_str(), count as usize));
        for (name, count) in std::iter::once((JobSpec::MAIN_ROLE, main as usize)).chain(named) {
            let own = units.by_ref().take(count).flatten();
            let cpus = own.map(|thread| threads[thread]).collect();
            task.roles.insert(name.to_owned(), cpus);
        }
    }
    log.choices.push(Choice::Roles);
    Ok(())
}
