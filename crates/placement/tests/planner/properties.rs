//! Properties that must hold for any machine and any job.

use pinfold_placement::{
    Binding, Cluster, Grant, Host, JobSpec, Ledger, NodeChoice, Plan, check, plan,
};
use pinfold_topo_model::{CpuId, CpuSet, NodeId, NodeSet, Topology};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::generate::{cluster_jobs, jobs, others, shapes};
use crate::support::{job, permitted};

const LARGE: [usize; 4] = [3, 3, 3, 4];

/// Each task's CPUs by position, its nodes by index, and its devices.
fn logical(machine: &Topology, plan: &Plan) -> String {
    let positions = |cpus: &CpuSet| -> CpuSet {
        cpus.iter()
            .map(|cpu| CpuId(machine.position(cpu).unwrap() as u32))
            .collect()
    };
    let index = |id: NodeId| machine.nodes().iter().position(|node| node.id == id);
    let tasks = plan.tasks.iter().map(|task| {
        let nodes: Vec<_> = task.memory.nodes.iter().map(index).collect();
        let charges: Vec<_> = task
            .charges
            .iter()
            .map(|charge| (index(charge.node), charge.bytes))
            .collect();
        let roles: Vec<_> = task.roles.values().map(positions).collect();
        (
            task.cpus.as_ref().map(positions),
            nodes,
            charges,
            roles,
            &task.devices,
        )
    });
    format!("{:?}", tasks.collect::<Vec<_>>())
}

fn node_id(index: usize) -> u32 {
    60 + 3 * index as u32
}

fn with_scattered_nodes(mut job: JobSpec) -> JobSpec {
    let scatter = |nodes: &mut NodeSet| {
        *nodes = nodes
            .iter()
            .map(|node| NodeId(node_id(node.0 as usize)))
            .collect();
    };
    job.node_list.iter_mut().for_each(scatter);
    if let Some(NodeChoice::Listed(nodes)) =
        job.mem_policy.as_mut().map(|request| &mut request.nodes)
    {
        scatter(nodes);
    }
    job
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1500))]

    #[test]
    fn a_plan_passes_the_check_and_repeats_and_a_suggestion_fits(shape in shapes(LARGE), keys in jobs()) {
        let (machine, job) = (shape.dense(), job(&keys));
        let outcome = plan(&machine, &job);
        prop_assert_eq!(&outcome, &plan(&machine.clone(), &job.clone()));
        match outcome {
            Ok(plan) => {
                prop_assert_eq!(check(&machine, &job, &plan), Ok(()));
                prop_assert_eq!(Plan::from_json(&serde_json::to_string(&plan)?)?, plan);
            }
            Err(refusal) => for suggestion in refusal.suggestions {
                prop_assert_ne!(&suggestion.job, &job);
                let mut changed = serde_json::to_value(&job)?;
                for change in &suggestion.changes {
                    let value = change.key.as_str().split('.').fold(&mut changed, |table, key| &mut table[key]);
                    *value = serde_json::to_value(&change.value)?;
                }
                prop_assert_eq!(&JobSpec::parse(&changed.to_string())?, &suggestion.job);
                prop_assert_eq!(check(&machine, &suggestion.job, &plan(&machine, &suggestion.job)?), Ok(()));
            },
        }
    }

    #[test]
    fn a_grant_beside_other_jobs_passes_the_check_and_takes_nothing_of_theirs(shape in shapes(LARGE), others in others(), keys in jobs()) {
        let machine = shape.dense();
        let mut ledger = others.ledger(&machine);
        if let Ok(Grant { plan, .. }) = ledger.admit(&machine, "job", &job(&keys)) {
            prop_assert_eq!(check(&machine, &plan.job, plan), Ok(()));
            // Reading refuses grants that overlap.
            prop_assert_eq!(&Ledger::from_json(&serde_json::to_string(&ledger)?)?, &ledger);
        }
    }

    #[test]
    fn other_os_ids_change_nothing_logical(
        shape in shapes(LARGE),
        keys in jobs(),
        ids in Just((0..1100).collect::<Vec<u32>>()).prop_shuffle().no_shrink(),
    ) {
        let (dense, scattered) = (shape.dense(), shape.numbered(|position| ids[position], node_id));
        let outcome = |machine, job| plan(machine, &job).ok().map(|plan| logical(machine, &plan));
        prop_assert_eq!(outcome(&dense, job(&keys)), outcome(&scattered, with_scattered_nodes(job(&keys))));
    }

    #[test]
    fn a_plain_job_is_refused_only_if_it_is_too_large(shape in shapes(LARGE), keys in jobs()) {
        let (machine, job) = (shape.dense(), job(&keys));
        let mut plain = JobSpec::tasks(job.tasks.unwrap_or(1));
        (plain.cpus, plain.distribute) = (job.cpus.or(job.cores), job.distribute);
        let needed = plain.tasks.unwrap() * plain.cpus.unwrap_or(1);
        match plan(&machine, &plain) {
            Ok(plan) if plain.cpus.is_none() => {
                let used: CpuSet = plan.tasks.iter().flat_map(|task| &task.cpus).collect();
                prop_assert_eq!(used, permitted(&machine));
            }
            outcome => prop_assert_eq!(outcome.is_ok(), needed as usize <= permitted(&machine).len()),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]

    #[test]
    fn a_plan_for_a_cluster_passes_the_check(
        shapes in [shapes(LARGE), shapes(LARGE)],
        hosts in vec((0..2_usize, proptest::option::weighted(0.3, 1..=6_u32)), 2..=4),
        keys in cluster_jobs(),
    ) {
        let mut list = Host::numbered(hosts.len() as u32)?;
        list.iter_mut().zip(hosts).for_each(|(host, drawn)| (host.machine, host.slots) = drawn);
        let (cluster, job) = (Cluster::new(shapes.map(|shape| shape.dense()).into(), list)?, job(&keys));
        if let Ok(plan) = plan(&cluster, &job) {
            prop_assert_eq!(check(&cluster, &job, &plan), Ok(()));
            prop_assert_eq!(Plan::from_json(&serde_json::to_string(&plan)?)?, plan);
        }
    }

    #[test]
    fn a_ledger_grants_nothing_twice_and_loses_nothing(shape in shapes(LARGE), events in vec((0..5_u8, 0..4_u8, jobs()), 1..16)) {
        let machine = shape.dense();
        let mut ledger = Ledger::default();
        for (name, action, keys) in events {
            let (name, job, before) = (name.to_string(), job(&keys), ledger.clone());
            let failed = match action {
                0 => ledger.release(&name).is_none(),
                1 => ledger.resize(&machine, &name, &job).is_err(),
                _ => {
                    let foreseen = ledger.fit(&machine, &job).ok().filter(|_| ledger.grant(&name).is_none());
                    let granted = ledger.admit(&machine, &name, &job).ok().cloned();
                    prop_assert_eq!(&granted, &foreseen.map(|fit| fit.grant));
                    granted.is_none()
                }
            };
            prop_assert!(!failed || ledger == before);
            // Reading refuses grants that overlap, and counts what is held afresh.
            prop_assert_eq!(&Ledger::from_json(&serde_json::to_string(&ledger)?)?, &ledger);
            for node in machine.nodes() {
                let shared = ledger.shared().values().map(|job| &job.grant);
                let charges = ledger.grants().values().chain(shared).flat_map(|grant| grant.charges()).filter(|charge| charge.node == node.id);
                prop_assert!(Some(charges.map(|charge| charge.bytes).sum()) <= node.bytes);
            }
            for grant in ledger.grants().values() {
                prop_assert_eq!(check(&machine, &grant.plan.job, &grant.plan), Ok(()));
                let is_unbound = grant.plan.job.bind == Some(Binding::None);
                prop_assert!(is_unbound || grant.plan.tasks.iter().flat_map(|task| &task.cpus).all(|cpus| cpus.is_subset(&grant.cpus)));
            }
        }
        (0..5).for_each(|name| drop(ledger.release(&name.to_string())));
        prop_assert_eq!(ledger, Ledger::default());
    }
}
