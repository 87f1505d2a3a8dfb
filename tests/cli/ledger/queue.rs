//! `--wait`.

use std::cell::Cell;
use std::fs;
use std::process::Command;

use pinfold::ledger_file::{LedgerFile, Request};
use pinfold::{CpuSet, JobSpec, Topology};

use super::{STAY, Site, everything, own_cpus, parse};
use crate::support::{Finish, Running, eventually, send};

fn cpus_of(waiter: Running) -> String {
    parse(&waiter.finish().1)["cpus"].as_str().unwrap().into()
}

#[test]
fn waiting_jobs_are_admitted_in_order() {
    let site = Site::new();
    let mut first = Running::start(&mut site.run(&everything(), STAY));
    first.lines(2);
    let order = site.0.path().join("order");
    let waiters =
        [(1, everything()), (2, everything()), (3, "--cpus 1".into())].map(|(place, size)| {
            let script = format!("echo {place} >>{}", order.display());
            site.queue(place, &mut site.run(&format!("-q --wait {size}"), &script))
        });
    let never = site
        .run(&format!("--wait --cpus {}", own_cpus().len() + 1), "true")
        .fails(125);
    assert!(
        never.contains("the job needs") && !never.contains("waiting"),
        "{never}"
    );
    let shown = site.pinfold("ledger show").succeeds();
    assert_eq!(
        shown.matches(") waits for CPUs among ").count(),
        3,
        "{shown}"
    );

    let [one, two, three] = waiters;
    drop(two);
    drop(first);
    assert!(one.finish().0.success() && three.finish().0.success());
    assert_eq!(fs::read_to_string(order).unwrap(), "1\n3\n");
    assert!(site.shown("waiting").is_empty());
}

#[test]
fn a_waiter_blocks_only_jobs_that_need_the_same_resources() {
    let site = Site::new();
    site.admit("--name a --cpu-list 0-2").succeeds();
    let big = site.queue(1, &mut site.admit("-q --wait -c 4 --within package:0"));
    assert_eq!(parse(&site.admit("--wait -c 1").succeeds())["cpus"], "4");
    let small = site.queue(2, &mut site.admit("-q --wait -c 1 --within package:0"));
    site.pinfold("ledger release a").succeeds();
    assert_eq!(cpus_of(big), "0-3");
    drop(small);

    site.admit("--name b -c 1 --memory 12G").succeeds();
    let large = site.queue(1, &mut site.admit("-q --wait -c 1 --memory 12G"));
    site.admit("--wait -c 1").succeeds();
    let little = site.queue(2, &mut site.admit("-q --wait -c 1 --memory 1G"));
    site.pinfold("ledger release b").succeeds();
    assert_ne!(cpus_of(large), cpus_of(little));
}

#[test]
fn a_job_that_waits_for_a_gpu_does_not_block_one_that_needs_cpus() {
    let site = Site::new();
    let admit = |flags| {
        site.pinfold(&format!(
            "ledger admit -q -t fixtures/machines/gpu4-switched.json -c 1 {flags}"
        ))
    };
    admit("--name a -n 3 --gpus 1").succeeds();
    let pair = site.queue(1, &mut admit("--wait -n 2 --gpus 1"));
    admit("--wait").succeeds();
    let single = site.queue(2, &mut admit("--wait -n 1 --gpus 1"));
    site.pinfold("ledger release a").succeeds();
    assert_ne!(cpus_of(pair), cpus_of(single));
}

#[test]
fn a_stopped_waiter_blocks_nobody_and_keeps_its_place() {
    let site = Site::new();
    site.admit("--name a -c 4").succeeds();
    let stopped = site.queue(1, &mut site.admit("-q --wait -c 8"));
    let behind = site.queue(2, &mut site.admit("-q --wait --name b -c 1"));
    send("STOP", stopped.pid());
    assert_eq!(cpus_of(behind), "4");
    assert!(
        site.pinfold("ledger show")
            .succeeds()
            .ends_with(", and is stopped\n")
    );

    send("CONT", stopped.pid());
    eventually("it wakes", || site.shown("waiting")[0]["stopped"] == false);
    let _later = site.queue(2, &mut site.admit("-q --wait -c 1"));
    site.pinfold("ledger release a").succeeds();
    site.pinfold("ledger release b").succeeds();
    assert_eq!(cpus_of(stopped), "0-7");
}

#[test]
fn a_waiter_notices_an_entry_that_is_removed_without_a_wakeup() {
    let site = Site::new();
    let holder = Running::start(Command::new("sleep").arg("600"));
    site.admit("-c 8").succeeds();
    let waiter = site.queue(
        1,
        &mut site.admit(&format!("-q --wait -c 8 --pid {}", holder.pid())),
    );
    fs::remove_file(&site.files(".job")[0]).unwrap();
    assert_eq!(cpus_of(waiter), "0-7");
}

#[test]
fn a_job_does_not_wait_for_the_shared_job_that_it_is_started_in() {
    let inner = format!("timeout 60 $P run --wait {} -- true", everything());
    let refusal = Site::new().run("-n 1", &inner).fails(125);
    assert!(refusal.contains("started inside that job"), "{refusal}");
}

#[test]
fn a_job_waits_for_the_cpus_that_the_shared_job_around_it_has_left() {
    let machine: Topology = "core:8 pu:1".parse().unwrap();
    let within = |cpus: &CpuSet| {
        let mut machine = machine.description();
        machine.inherited_cpus = Some(cpus.clone());
        Topology::new(machine).unwrap()
    };
    let site = Site::new();
    let file = LedgerFile::at(site.path());
    let (mut shared, mut inner) = (Request::default(), Request::default());
    shared.shared = true;
    let outer = file.admit(&machine, &JobSpec::tasks(1), &shared).unwrap();
    inner.inside = outer.name().map(Into::into);
    let job = JobSpec::tasks(1).cores(5);
    let first = file.admit(&machine, &job, &inner).unwrap();

    let left = within(&(machine.cpus() - &first.grant().cpus));
    let first = Cell::new(Some(first));
    let machine_now = || {
        let holder = first.take();
        let now = if holder.is_some() { &left } else { &machine };
        first.set(holder);
        Ok(now.clone())
    };
    let waited = file.wait_for(machine_now, &job, &inner, |_| drop(first.take()));
    assert_eq!(waited.unwrap().0.grant().cpus.len(), 5);
}

#[test]
fn the_cpus_that_a_partition_hides_count_for_the_whole_machine() {
    let machine: Topology = "core:8 pu:1".parse().unwrap();
    let site = Site::new();
    let file = LedgerFile::at(site.path());
    let mut request = Request::default();
    request.partition = true;
    let holder = file.admit(&machine, &JobSpec::tasks(1).cores(6), &request);
    let holder = holder.unwrap();
    let rest = machine.cpus() - &holder.grant().cpus;
    let mut seen = machine.description();
    (seen.allowed_cpus, seen.inherited_cpus) = (Some(rest.clone()), Some(rest.clone()));
    let seen = Topology::new(seen).unwrap();

    let whole = || file.without_partitions(&seen).unwrap();
    assert_eq!(whole().inherited_cpus(), machine.cpus());
    drop(holder);
    assert_eq!(whole().allowed_cpus(), &rest);
}

#[test]
fn a_waiter_gives_up_when_the_process_that_it_asks_for_ends() {
    let site = Site::new();
    site.admit("--name all").succeeds();
    let script = Running::start(Command::new("sleep").arg("600"));
    let flags = format!("-q --wait -c 1 --pid {}", script.pid());
    let waiter = site.queue(1, &mut site.admit(&flags));
    drop(script);
    eventually("it has left", || site.shown("waiting").is_empty());
    let (status, grant) = waiter.finish();
    assert!(!status.success() && grant.is_empty(), "{grant}");
}
