//! Judges a plan from the machine, the job and the plan alone.
//!
//! Nothing here calls the planner: a rule that both need is written twice, on purpose.

mod cpus;
mod fault;
mod memory;

use pinfold_topo_model::Topology;

pub use self::fault::{Fault, Faults};
use crate::{JobSpec, Plan, Task};

/// Checks that `plan` gives `job` what it asks for on this machine, and nothing that it may not have.
///
/// It judges whether a plan is valid, not whether it is the best.
///
/// # Errors
/// Every [`Fault`] that it finds, each naming the task and what is wrong.
pub fn check(topology: &Topology, job: &JobSpec, plan: &Plan) -> Result<(), Faults> {
    let mut faults = Vec::new();
    match job.validate() {
        Ok(()) => {
            check_ranks(job, &plan.tasks, &mut faults);
            let tasks: Vec<&Task> = plan.tasks.iter().collect();
            let host = Host {
                topology,
                job,
                tasks: &tasks,
            };
            cpus::check(host, &mut faults);
            memory::check(host, &mut faults);
        }
        Err(error) => faults.push(Fault::InvalidJob(error)),
    }
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Faults(faults))
    }
}

/// One host and its tasks, by local rank.
#[derive(Clone, Copy)]
struct Host<'a> {
    topology: &'a Topology,
    job: &'a JobSpec,
    tasks: &'a [&'a Task],
}

fn check_ranks(job: &JobSpec, tasks: &[Task], faults: &mut Vec<Fault>) {
    let asked = job
        .tasks
        .map_or(job.cpu_list.len().max(1), |count| count as usize);
    if tasks.len() != asked {
        faults.push(Fault::TaskCount {
            asked,
            planned: tasks.len(),
        });
    }
    for (task, place) in tasks.iter().zip(0..) {
        if task.rank != place || task.local_rank != place {
            faults.push(Fault::Misnumbered {
                place,
                rank: task.rank,
                local_rank: task.local_rank,
            });
        }
        if task.host != 0 {
            faults.push(Fault::NoSuchHost {
                rank: task.rank,
                host: task.host,
            });
        }
    }
}
