//! Admitting and resizing jobs in a ledger, and dividing a grant among inner jobs.

use pinfold_placement::{Ledger, LedgerError, Reason};
use pinfold_topo_model::{Device, DeviceKind};

use crate::support::{buses, changed, job, machine, set, shares};

#[test]
fn a_resized_job_keeps_its_cpus_and_gpus() {
    let host = machine("gpu4-switched.json");
    let mut ledger = Ledger::default();
    ledger
        .admit(&host, "first", &job("tasks=1; gpus=1; cores=1"))
        .unwrap();
    let before = ledger
        .admit(&host, "a", &job("tasks=2; gpus=1; cores=2"))
        .unwrap()
        .clone();
    ledger.release("first");

    let grown = ledger
        .resize(&host, "a", &job("tasks=3; gpus=1; cores=3"))
        .unwrap()
        .clone();
    for (old, new) in before.plan.tasks.iter().zip(&grown.plan.tasks) {
        assert!(
            old.cpus
                .as_ref()
                .unwrap()
                .is_subset(new.cpus.as_ref().unwrap())
                && old.devices == new.devices
        );
    }
    let shrunk = ledger
        .resize(&host, "a", &job("tasks=1; gpus=1; cores=1"))
        .unwrap()
        .clone();
    assert!(
        shrunk
            .cpus
            .is_subset(grown.plan.tasks[0].cpus.as_ref().unwrap())
    );

    assert!(matches!(
        ledger.resize(&host, "a", &job("cores=17")),
        Err(LedgerError::Refused(_))
    ));
    assert_eq!(ledger.grants()["a"], shrunk);
}

#[test]
fn a_fit_says_how_good_it_is_and_takes_nothing() {
    let host = machine("pack:2 numa:1 core:2 pu:2");
    let mut ledger = Ledger::default();
    ledger
        .admit(&host, "a", &job("cpu_list=['0', '4']"))
        .unwrap();
    let fit = ledger.fit(&host, &job("cpus=4")).unwrap();
    assert_eq!((fit.span.packages, fit.least.packages), (2, 1));
    assert!(ledger.fit(&host, &job("cpus=5")).unwrap().shares_core);
    assert!(!ledger.fit(&host, &job("cores=2")).unwrap().shares_core);
    assert_eq!(ledger.held_cpus(), &set("0,4"));
}

#[test]
fn whole_cores_keep_their_idle_threads_from_others() {
    let host = machine("core:2 pu:2");
    let mut ledger = Ledger::default();
    let grant = ledger
        .admit(&host, "a", &job("cpus=1; whole_cores=true"))
        .unwrap();
    assert_eq!(
        (shares(&grant.plan), &grant.cpus),
        ("0".into(), &set("0-1"))
    );
}

#[test]
fn rules_combine() {
    let host = machine("isolated.json");
    let mut ledger = Ledger::default();
    let mut admit = |name, keys| {
        ledger
            .admit(&host, name, &job(keys))
            .map(|grant| grant.cpus.to_string())
    };
    assert_eq!(admit("a", "cores=1; within='isolated'").unwrap(), "2,10");
    assert_eq!(
        admit("b", "cores=3; require_one='l3'; reserve='core:4'").unwrap(),
        "5-7,13-15"
    );
    let Err(LedgerError::Refused(refusal)) = admit("c", "cores=3; require_one='l3'") else {
        panic!("no L3 has room")
    };
    assert!(matches!(
        *refusal.reason,
        Reason::NotInOne { most_cpus: 4, .. }
    ));
    assert_eq!(
        admit("c", "cores=3; prefer_one='l3'").unwrap(),
        "0-1,4,8-9,12"
    );
}

#[test]
fn memory_sends_a_job_to_the_node_that_has_it() {
    let host = machine("pack:2 numa:1(memory=16GiB) core:8 pu:1");
    let mut ledger = Ledger::default();
    let mut admit = |name| {
        ledger
            .admit(&host, name, &job("cores=1; memory='12G'"))
            .map(|grant| grant.cpus.to_string())
    };
    assert_eq!([admit("a"), admit("b")], [Ok("0".into()), Ok("8".into())]);
    assert!(admit("c").is_err());
}

#[test]
fn only_jobs_in_the_same_cgroup_count_against_its_memory_limit() {
    let host = machine("pack:1 numa:1(memory=64GiB) core:8 pu:1");
    let cgroup = |cpus| {
        changed(&host, |facts| {
            (facts.allowed_cpus, facts.memory_limit) = (Some(set(cpus)), Some(16 << 30))
        })
    };
    let (mut ledger, job) = (Ledger::default(), job("cores=1; memory='12G'"));
    ledger.admit(&cgroup("0-3"), "a", &job).unwrap();
    assert!(matches!(
        *ledger.fit(&cgroup("0-3"), &job).unwrap_err().reason,
        Reason::MemoryLimit { .. }
    ));
    assert!(ledger.fit(&cgroup("4-7"), &job).is_ok());
}

#[test]
fn jobs_inside_a_grant_divide_only_that() {
    let host = machine("gpu4-switched.json");
    let outer = Ledger::default()
        .admit(
            &host,
            "outer",
            &job("tasks=1; gpus=2; cores=4; memory='8G'"),
        )
        .unwrap()
        .clone();
    let mut inner = Ledger::default().confined_to(&host, &outer);
    let half = job("tasks=1; gpus=1; cores=2; memory='4G'");
    let halves = ["a", "b"].map(|name| inner.admit(&host, name, &half).unwrap().clone());
    assert_eq!(&halves[0].cpus | &halves[1].cpus, outer.cpus);
    assert_eq!(
        halves.each_ref().map(|half| buses(&half.plan)).join("+"),
        buses(&outer.plan)
    );
    inner.release("a");
    for more in ["cores=3", "gpus=2; tasks=1", "cores=1; memory='5G'"] {
        assert!(inner.fit(&host, &job(more)).is_err(), "{more}");
    }
}

#[test]
fn a_snapshot_with_a_cpu_granted_twice_is_refused() {
    let mut ledger = Ledger::default();
    let grant = ledger
        .admit(&machine("core:2 pu:1"), "a", &job("cores=1"))
        .unwrap()
        .clone();
    let snapshot = serde_json::json!({"version": 1, "grants": {"a": grant, "b": grant}});
    assert!(
        Ledger::from_json(&snapshot.to_string())
            .unwrap_err()
            .to_string()
            .contains("\"b\" holds CPUs")
    );
}

#[test]
fn only_jobs_that_all_ask_share_a_device() {
    let host = changed(&machine("gpu4-switched.json"), |facts| {
        let kept = |device: &Device| device.kind != DeviceKind::Nic || device.pci.bus == 0x14;
        facts.devices.iter_mut().for_each(|all| all.retain(kept));
        // A fabric NIC would be shared even without `share_devices`.
        for nic in facts
            .devices
            .iter_mut()
            .flatten()
            .filter(|nic| nic.pci.bus == 0x14)
        {
            *nic = Device::new(nic.pci, nic.kind, nic.cpus.clone());
        }
    });
    let (sharing, alone) = (
        job("tasks=1; gpus=1; nics=1; share_devices=true"),
        job("tasks=1; cpus=1; nics=1"),
    );
    let mut ledger = Ledger::default();
    let granted = ["a", "b"].map(|name| buses(&ledger.admit(&host, name, &sharing).unwrap().plan));
    assert_eq!(granted, ["13+14", "53+14"]);
    assert_eq!(
        Ledger::from_json(&serde_json::to_string(&ledger).unwrap()),
        Ok(ledger.clone())
    );
    for name in ["a", "b"] {
        assert!(ledger.fit(&host, &alone).is_err());
        ledger.release(name);
    }
    ledger.admit(&host, "c", &alone).unwrap();
    assert!(ledger.fit(&host, &sharing).is_err());
}

#[test]
fn a_gpu_that_is_partitioned_anew_or_a_node_that_shrinks_breaks_its_grants() {
    let host = machine("apu-partitioned.json");
    let mut ledger = Ledger::default();
    let one = job("tasks=1; gpus=1; cores=1; memory='2G'; within='numa:0'");
    let part = ledger
        .admit(&host, "a", &one)
        .unwrap()
        .devices()
        .next()
        .unwrap();

    let whole = changed(&host, |facts| {
        facts
            .devices
            .iter_mut()
            .flatten()
            .for_each(|gpu| gpu.partitions.truncate(1));
    });
    assert_eq!(ledger.repairs(&whole)[0].lost_devices, [part]);
    assert!(
        ledger
            .fit(&whole, &one)
            .unwrap()
            .grant
            .devices()
            .all(|gpu| gpu.pci != part.pci)
    );

    let shrunk = changed(&host, |facts| facts.nodes[0].bytes = Some(1 << 30));
    assert_eq!(ledger.repairs(&shrunk)[0].lost_nodes.to_string(), "0");
}

#[test]
fn tasks_that_stop_sharing_get_devices_of_their_own() {
    let host = machine("gpu4-switched.json");
    let mut ledger = Ledger::default();
    ledger
        .admit(&host, "a", &job("tasks=8; gpus=1; share_devices=true"))
        .unwrap();
    let resized = ledger.resize(&host, "a", &job("tasks=4; gpus=1")).unwrap();
    assert_eq!(
        std::collections::BTreeSet::from_iter(resized.devices()).len(),
        4
    );
}
