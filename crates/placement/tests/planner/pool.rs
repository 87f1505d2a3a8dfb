//! Shared jobs, and the jobs that come and go beside them.

use pinfold_placement::{JobSpec, Ledger, LedgerError, Reason};
use pinfold_topo_model::{CpuSet, Level, Topology};
use proptest::prelude::*;

use crate::support::{job, machine, set, shares};

const HOST: &str = "pack:2 numa:1(memory=8GiB) core:4 pu:1";

fn admit(ledger: &mut Ledger, host: &Topology, name: &str, keys: &str) -> Option<String> {
    let grant = ledger.admit(host, name, &job(keys)).ok()?;
    Some(grant.cpus.to_string())
}

fn place(ledger: &Ledger, name: &str) -> String {
    shares(&ledger.shared()[name].grant.plan)
}

#[test]
fn a_shared_job_makes_room_and_spreads_again() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger.join(&host, "s", &job("tasks=2")).unwrap();
    assert_eq!(place(&ledger, "s"), "0-3 4-7");
    assert!(ledger.reshare(&host).is_empty());

    admit(&mut ledger, &host, "a", "cpu_list=['0-3']").unwrap();
    assert_eq!(ledger.reshare(&host), ["s"]);
    assert_eq!(place(&ledger, "s"), "4-5 6-7");

    let stored = serde_json::to_string(&ledger).unwrap();
    assert_eq!(Ledger::from_json(&stored).unwrap(), ledger);

    ledger.release("a");
    assert_eq!(ledger.reshare(&host), ["s"]);
    assert_eq!(place(&ledger, "s"), "0-3 4-7");
    assert!(ledger.release("s").is_some());
    assert_eq!(ledger, Ledger::default());
}

#[test]
fn each_task_keeps_a_core_and_not_one_that_a_newcomer_names() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger.join(&host, "s", &job("tasks=3")).unwrap();
    assert_eq!(admit(&mut ledger, &host, "a", "cores=6"), None);
    assert!(admit(&mut ledger, &host, "a", "cpu_list=['5-7']").is_some());
    assert_eq!(admit(&mut ledger, &host, "b", "tasks=1").unwrap(), "0-1");
    assert!(ledger.resize(&host, "a", &job("cores=4")).is_err());
    assert_eq!(
        ledger.resize(&host, "s", &job("cores=1")),
        Err(LedgerError::HasNoSize("s".into()))
    );
    let sized = ledger.join(&host, "t", &job("cores=1")).map(drop);
    assert_eq!(sized, Err(LedgerError::HasSize("t".into())));
}

#[test]
fn the_core_that_is_kept_is_one_that_the_job_may_use() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger.join(&host, "s", &job("within='0-1'")).unwrap();
    assert_eq!(admit(&mut ledger, &host, "a", "cores=7").unwrap(), "0,2-7");
    ledger.reshare(&host);
    assert_eq!(place(&ledger, "s"), "1");
}

#[test]
fn a_job_that_had_less_than_a_core_for_each_task_keeps_what_it_had() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    admit(&mut ledger, &host, "a", "cores=6").unwrap();
    let crowd = job("tasks=4; oversubscribe=true");
    ledger.join(&host, "s", &crowd).unwrap();
    assert_eq!(admit(&mut ledger, &host, "b", "cores=1"), None);
    assert!(ledger.resize(&host, "a", &job("cores=5")).is_ok());
}

#[test]
fn bound_memory_and_roles_keep_a_job_where_it_is() {
    for keys in [
        "mem_policy='bind'",
        "roles={io=1}",
        "arenas={budget='1GiB'}",
    ] {
        let (host, mut ledger) = (machine(HOST), Ledger::default());
        admit(&mut ledger, &host, "a", "cpu_list=['0-3']").unwrap();
        ledger.join(&host, "s", &job(keys)).unwrap();
        assert_eq!(admit(&mut ledger, &host, "b", "cores=1"), None, "{keys}");
        ledger.release("a");
        assert!(ledger.reshare(&host).is_empty(), "{keys}");
        assert_eq!(admit(&mut ledger, &host, "b", "tasks=1").unwrap(), "0-3");
    }
}

#[test]
fn the_memory_of_a_shared_job_is_counted() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    ledger.join(&host, "s", &job("memory='12GiB'")).unwrap();
    let refusal = ledger.fit(&host, &job("cores=1; memory='5GiB'"));
    assert!(matches!(
        *refusal.unwrap_err().reason,
        Reason::TooLittleMemory { .. }
    ));
    assert!(ledger.join(&host, "t", &job("memory='5GiB'")).is_err());
    ledger.release("s");
    assert!(ledger.join(&host, "t", &job("memory='5GiB'")).is_ok());
}

#[test]
fn an_unbound_job_stays_on_what_it_holds() {
    let (host, mut ledger) = (machine(HOST), Ledger::default());
    let grant = ledger
        .admit(&host, "a", &job("tasks=2; cores=1; bind='none'"))
        .unwrap();
    assert_eq!(
        (&grant.cpus, &*shares(&grant.plan)),
        (&set("0-1"), "0-1 0-1")
    );
}

proptest! {
    #[test]
    fn shared_jobs_keep_their_cores_and_end_up_off_every_grant(
        events in prop::collection::vec((0..4_u8, 0..5_u8, 1..6_u32, 0..3_usize), 1..30),
    ) {
        let (host, mut ledger) = (machine("pack:2 numa:1 core:4 pu:2"), Ledger::default());
        let cores = |cpus: &CpuSet| {
            let cores = host.domains(Level::Core).iter();
            cores.filter(|core| !core.cpus.is_disjoint(cpus)).count()
        };
        for (kind, name, size, within) in events {
            let (name, before) = (name.to_string(), ledger.shared().clone());
            let mut job = [JobSpec::tasks(size), JobSpec::tasks(1).cpus(size)][usize::from(kind > 0)].clone();
            job.within = ["all", "package:0", "4-11"][within].parse().ok();
            match kind {
                0 => drop(ledger.join(&host, &name, &job)),
                1 => drop(ledger.release(&name)),
                2 => drop(ledger.resize(&host, &name, &job)),
                _ => drop(ledger.admit(&host, &name, &job)),
            }
            let moved = ledger.reshare(&host);
            for (name, now) in ledger.shared() {
                let cpus: CpuSet = now.grant.plan.tasks.iter().flat_map(|task| &task.cpus).collect();
                prop_assert_eq!(&cpus, &(&now.scope - ledger.held_cpus()));
                if let Some(old) = before.get(name) {
                    let need = cores(&old.grant.cpus).min(old.grant.plan.tasks.len());
                    prop_assert!(cores(&cpus) >= need);
                    prop_assert_eq!(moved.contains(name), old != now);
                }
            }
        }
    }
}
