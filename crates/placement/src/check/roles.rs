//! Checks that each task's roles divide its CPUs as the job asks.

use std::collections::BTreeSet;

use pinfold_topo_model::{CpuSet, Level};

use super::{Fault, Host};
use crate::JobSpec;

pub(super) fn check(
    Host {
        topology,
        job,
        tasks,
    }: Host,
    faults: &mut Vec<Fault>,
) {
    let size = |cpus: &CpuSet| match job.cpus {
        Some(_) => cpus.len(),
        None => cpus
            .iter()
            .map(|cpu| topology.index_of(Level::Core, cpu).ok_or(cpu))
            .collect::<BTreeSet<_>>()
            .len(),
    };
    let main = (!job.roles.is_empty()).then_some(JobSpec::MAIN_ROLE);
    let asked = || job.roles.keys().map(String::as_str).chain(main);
    for task in tasks {
        let mut fault = |role: &str, problem| {
            faults.push(Fault::WrongRole {
                rank: task.rank,
                role: role.to_owned(),
                problem,
            })
        };
        asked()
            .filter(|&role| !task.roles.contains_key(role))
            .for_each(|role| fault(role, "is missing"));
        let mut seen = CpuSet::new();
        for (role, cpus) in &task.roles {
            if asked().all(|name| name != role) {
                fault(role, "is not one of the job's");
            } else if !cpus.is_subset(task.cpus.as_ref().unwrap_or(topology.inherited_cpus())) {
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
