//! The checker: verifies a plan from the machine, the job and the plan alone.
//!
//! Nothing here calls the solver. A rule that both need is written twice on purpose, so that a
//! mistake in one is caught by the other.

mod cpus;
mod devices;
mod fault;
mod layout;
mod memory;
mod order;
mod ranks;
mod roles;

use pinfold_topo_model::{CpuSet, Level, Topology};

pub use self::fault::{Fault, Faults};
use crate::{Hosts, JobSpec, Plan, Task};

/// Checks that `plan` gives `job` what it asks for on this machine or cluster, and nothing that it
/// may not have.
///
/// It checks that the plan is valid and follows the job's order, not that it is the cheapest. One
/// host's part of a gang is checked on that host alone, and its faults name local ranks.
///
/// # Errors
/// Every [`Fault`] that it finds, each naming the task and what is wrong.
pub fn check<'a>(hosts: impl Into<Hosts<'a>>, job: &JobSpec, plan: &Plan) -> Result<(), Faults> {
    let mut faults = Vec::new();
    let alone = plan.gang.map(|_| {
        let mut alone = plan.clone();
        alone.renumber(None, 0, 0..);
        alone
    });
    let plan = alone.as_ref().unwrap_or(plan);
    match job.validate() {
        Ok(()) => check_hosts(hosts.into(), job, plan, &mut faults),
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
    plan: &'a Plan,
}

impl<'a> Host<'a> {
    /// The CPUs that a task can run on.
    fn cpus(self, task: &'a Task) -> &'a CpuSet {
        task.cpus.as_ref().unwrap_or(self.topology.inherited_cpus())
    }

    /// Whether the job needs nothing but CPUs, so that any free ones would do.
    fn needs_only_cpus(self) -> bool {
        let job = self.job;
        job.gpus.or(job.nics).is_none()
            && job.memory.or(job.huge_memory).is_none()
            && job.require_one.or(job.prefer_one).is_none()
            && job.arenas.is_none()
            && job.banks.is_none()
    }

    /// The cores that `cpus` touch. A CPU that belongs to no core counts as a core by itself.
    fn cores(self, cpus: &CpuSet) -> Vec<CpuSet> {
        let mut seen = CpuSet::new();
        let mut cores = Vec::new();
        for cpu in cpus {
            if !seen.contains(cpu) {
                let core = self.topology.domain_of(Level::Core, cpu);
                cores.push(core.map_or_else(|| cpu.into(), |core| core.cpus.clone()));
                seen.extend(cores.last().into_iter().flatten());
            }
        }
        cores
    }
}

fn check_hosts(hosts: Hosts, job: &JobSpec, plan: &Plan, faults: &mut Vec<Fault>) {
    let tasks = &plan.tasks;
    let by_host = ranks::by_host(hosts, tasks, faults);
    let listed_jobs = job.by_host_lists();
    let host = |index: u32| {
        let entry = job
            .host_lists
            .iter()
            .rposition(|lists| lists.hosts.contains(index));
        Host {
            topology: &hosts.machines()[hosts.list()[index as usize].machine],
            job: entry.map_or(job, |entry| &listed_jobs[entry]),
            tasks: &by_host[index as usize],
            plan,
        }
    };

    let asked = ranks::check_counts(
        hosts,
        job,
        &by_host,
        |index| implied_tasks(host(index)),
        faults,
    );
    if tasks.len() != asked {
        faults.push(Fault::TaskCount {
            asked,
            planned: tasks.len(),
        });
    }
    faults.extend(ranks::out_of_order(job, tasks));
    for host in (0..by_host.len() as u32)
        .map(host)
        .filter(|host| !host.tasks.is_empty())
    {
        cpus::check(host, faults);
        memory::check(host, faults);
        devices::check(host, faults);
        roles::check(host, faults);
        layout::check(host, faults);
    }
}

/// The number of tasks on a host, for a job that does not state one.
fn implied_tasks(host: Host) -> usize {
    let Host { topology, job, .. } = host;
    let implied = match job.gpus {
        Some(each) if job.cpu_list.is_empty() => {
            let devices = topology.devices().unwrap_or_default().iter();
            let gpus = devices.flat_map(|device| device.ids().zip(&device.partitions));
            let usable = gpus.filter(|(id, gpu)| {
                job.gpu_list
                    .as_ref()
                    .is_none_or(|listed| listed.contains(id))
                    && (each == 1 || !gpu.is_mig_instance())
            });
            usable.count() / each as usize
        }
        _ => job.cpu_list.len(),
    };
    implied.max(1)
}
