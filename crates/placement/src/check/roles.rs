//! Checks that each task's roles divide its CPUs as the job asks.

use pinfold_topo_model::CpuSet;

use super::{Fault, Host};
use crate::JobSpec;

pub(super) fn check(host: Host, faults: &mut Vec<Fault>) {
    let Host { job, tasks, .. } = host;
    let size = |cpus: &CpuSet| match job.cpus {
        Some(_) => cpus.len(),
        None => host.cores(cpus).len(),
    };
    let main = (!job.roles.is_empty()).then_some(JobSpec::MAIN_ROLE);
    let asked = || job.roles.keys().map(String::as_str).chain(main);
    for task in tasks {
        let mut fault = |role: &str, problem| {
            faults.push(Fault::WrongRole {
                rank: task.rank,
                role: role.to_owned(),
                problem: String::from(problem),
            })
        };
        asked()
            .filter(|&role| !task.roles.contains_key(role))
            .for_each(|role| fault(role, "is missing"));
        let mut seen = CpuSet::new();
        for (role, cpus) in &task.roles {
            if asked().all(|name| name != role) {
                fault(role, "is not one of the job's");
            } else if !cpus.is_subset(host.cpus(task)) {
                fault(role, "has CPUs that are not the task's");
            } else if !cpus.is_disjoint(&seen) {
                fault(role, "shares CPUs with another");
            } else if job
                .roles
                .get(role)
                .map_or(cpus.is_empty(), |&count| size(cpus) != count as usize)
            {
                fault(role, "has the wrong size");
            }
            seen |= cpus;
        }
    }
}
