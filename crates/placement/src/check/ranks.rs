//! Checks the numbering of ranks, and how they are divided among the hosts.

use super::Fault;
use crate::{HostOrder, Hosts, JobSpec, Task};

/// Checks the numbering, and returns each host's tasks.
pub(super) fn by_host<'a>(
    hosts: Hosts,
    tasks: &'a [Task],
    faults: &mut Vec<Fault>,
) -> Vec<Vec<&'a Task>> {
    let mut by_host = vec![Vec::new(); hosts.list().len()];
    for (task, place) in tasks.iter().zip(0..) {
        let &Task {
            rank,
            local_rank,
            host,
            ..
        } = task;
        let Some(neighbours) = by_host.get_mut(host as usize) else {
            faults.push(Fault::NoSuchHost { rank, host });
            continue;
        };
        if rank != place || local_rank as usize != neighbours.len() {
            faults.push(Fault::Misnumbered {
                place,
                rank,
                local_rank,
            });
        }
        neighbours.push(task);
    }
    by_host
}

/// Checks each host's number of tasks, and returns how many the job should have in all. `implied`
/// gives the number on a host for a job that does not state one.
pub(super) fn check_counts(
    hosts: Hosts,
    job: &JobSpec,
    by_host: &[Vec<&Task>],
    implied: impl Fn(u32) -> usize,
    faults: &mut Vec<Fault>,
) -> usize {
    if let HostOrder::Listed(listed) = &job.host_order {
        return job
            .tasks
            .map_or_else(|| listed.iter().count(), |tasks| tasks as usize);
    }
    let mut per_host = job.tasks_per_host.iter().cycle();
    let mut total = 0;
    for ((host, tasks), index) in hosts.list().iter().zip(by_host).zip(0..) {
        let slots = if job.oversubscribe && job.tasks.is_some() {
            None
        } else {
            host.slots
        };
        let limit = per_host.next().or(slots).map(|limit| limit as usize);
        let limit = limit.or_else(|| job.tasks.is_none().then(|| implied(index)));
        // On a single host, `Fault::TaskCount` already reports this.
        if let Some(limit) =
            limit.filter(|&limit| tasks.len() > limit && (by_host.len() > 1 || job.tasks.is_some()))
        {
            faults.push(Fault::CrowdedHost {
                host: index,
                limit,
                planned: tasks.len(),
            });
        }
        total += limit.unwrap_or(0);
    }
    job.tasks.map_or(total, |tasks| tasks as usize)
}

/// Finds the first rank that is not on the host whose turn it is.
pub(super) fn out_of_order(job: &JobSpec, tasks: &[Task]) -> Option<Fault> {
    let turn = |task: &Task| match job.host_order {
        HostOrder::Plane(size) => (task.local_rank / size, task.host),
        _ => (0, task.host),
    };
    let task = match &job.host_order {
        HostOrder::Listed(hosts) => {
            tasks
                .iter()
                .zip(hosts.iter().cycle())
                .find(|(task, host)| task.host != *host)?
                .0
        }
        _ => &tasks
            .windows(2)
            .find(|pair| turn(&pair[0]) > turn(&pair[1]))?[1],
    };
    Some(Fault::OutOfOrder {
        rank: task.rank,
        host: task.host,
    })
}
