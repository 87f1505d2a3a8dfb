//! Compares a ledger's read-only queries with `admit` and with brute force.

use pinfold_placement::{Availability, ByteSize, Cluster, Host, Hosts, JobSpec, Ledger};
use pinfold_topo_model::{HugePages, Topology};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::generate::{HUGE_PAGE, jobs, shapes};
use crate::support::{Tally, changed, job, machine, permitted};

const MEDIUM: [usize; 4] = [2, 3, 2, 4];

fn admits(machine: &Topology, ledger: &Ledger, job: &JobSpec) -> bool {
    ledger.clone().admit(machine, "new", job).is_ok()
}

/// A ledger of up to four jobs, exclusive, fractional and joined, and their names.
fn filled(machine: &Topology, jobs: &[(String, bool)]) -> (Ledger, Vec<String>) {
    let (mut ledger, mut names) = (Ledger::default(), Vec::new());
    for (index, (keys, joins)) in jobs.iter().enumerate() {
        let (name, job) = (index.to_string(), job(keys));
        let entered = match *joins && job.size().is_none() && !job.needs_devices() {
            _ if names.len() == 4 || !ledger.fits(machine, &job) => false,
            true => ledger.join(machine, &name, &job).is_ok(),
            false => ledger.admit(machine, &name, &job).is_ok(),
        };
        names.extend(entered.then_some(name));
    }
    (ledger, names)
}

fn existing_jobs() -> impl Strategy<Value = Vec<(String, bool)>> {
    let small = prop::sample::select(
        &[
            "cpus=1",
            "cores=1; memory='1G'",
            "millicpus=700",
            "millicpus=1200; memory='1G'",
            "tasks=1; gpus=1; cpus=1",
            "tasks=1",
        ][..],
    );
    vec(
        (
            prop_oneof![1 => jobs(), 3 => small.prop_map(str::to_owned)],
            prop::bool::weighted(0.7),
        ),
        0..8,
    )
}

#[test]
fn fits_and_availability_agree_with_admit() {
    let tally = Tally::of(
        600,
        (shapes(MEDIUM), existing_jobs(), jobs()),
        |(shape, existing_jobs, keys), tally| {
            let (machine, job) = (shape.dense(), job(&keys));
            let (ledger, _) = filled(&machine, &existing_jobs);
            let (kind, expected) =
                match [&ledger, &Ledger::default()].map(|ledger| admits(&machine, ledger, &job)) {
                    [true, _] => ("now", Availability::Now),
                    [false, true] => ("busy", Availability::Busy),
                    [false, false] => ("never", Availability::Never),
                };
            tally.add(kind);
            prop_assert_eq!(ledger.fits(&machine, &job), expected == Availability::Now);
            prop_assert_eq!(ledger.availability(&machine, &job), expected);
            Ok(())
        },
    );
    tally.assert_has(&["now", "busy", "never"]);
}

#[test]
fn victims_are_the_set_that_spares_the_latest_candidates() {
    let tally = Tally::of(
        400,
        (shapes([2, 2, 1, 3]), existing_jobs(), jobs()),
        |(shape, existing_jobs, keys), tally| {
            let (machine, job) = (shape.dense(), job(&keys));
            let (ledger, names) = filled(&machine, &existing_jobs);
            let subset = |mask: usize| -> Vec<String> {
                let chosen = names
                    .iter()
                    .enumerate()
                    .filter(|(bit, _)| mask >> bit & 1 == 1);
                chosen.map(|(_, name)| name.clone()).collect()
            };
            let makes_room = |mask| {
                let mut rest = ledger.clone();
                subset(mask)
                    .iter()
                    .for_each(|name| drop(rest.release(name)));
                rest.fits(&machine, &job)
            };
            let works = Vec::from_iter((0..1 << names.len()).map(makes_room));
            let candidates = ["gone"]
                .into_iter()
                .chain(names.iter().flat_map(|name| [&**name; 2]));
            let victims = ledger.victims(&machine, &job, candidates);

            let bits = || (0..names.len()).map(|bit| 1 << bit);
            if let Some(victims) = &victims {
                let mask = (0..works.len())
                    .find(|&mask| subset(mask) == *victims)
                    .unwrap();
                prop_assert!(
                    works[mask] && bits().all(|bit| mask & bit == 0 || !works[mask ^ bit])
                );
                tally.add(["fits", "one", "several"][victims.len().min(2)]);
            }
            // A job without `tasks` grows when GPUs are freed, and may then no longer fit.
            if (0..works.len()).all(|mask| !works[mask] || bits().all(|bit| works[mask | bit])) {
                tally.add_if(victims.is_none(), "none");
                prop_assert_eq!(victims, works.iter().position(|&works| works).map(subset));
            }
            Ok(())
        },
    );
    tally.assert_has(&["fits", "one", "several", "none"]);
}

#[test]
fn what_is_free_can_be_had_and_no_more() {
    let tally = Tally::of(
        300,
        (shapes(MEDIUM), existing_jobs()),
        |(shape, existing_jobs), tally| {
            let machine = shape.dense();
            let (ledger, names) = filled(&machine, &existing_jobs);
            let free = ledger.free(&machine);
            prop_assert_eq!(&free.cpus, &(&permitted(&machine) - ledger.held_cpus()));
            tally.add_if(
                (1..free.cpus.len()).contains(&(free.spare_cpus as usize)),
                "kept",
            );
            let one = || JobSpec::tasks(1);
            // A shared job may manage with a core that has fewer threads than the one counted for
            // it.
            let is_exact = ledger
                .shared()
                .values()
                .all(|job| job.grant.plan.job.millicpus.is_some());
            for more in 0..=u32::from(is_exact) {
                let mut asks = vec![
                    (free.spare_cpus, one().cpus(free.spare_cpus + more)),
                    (
                        free.millicpus as u32,
                        one().millicpus(free.millicpus as u32 + more),
                    ),
                ];
                if free.millicpus > 100 {
                    let gpus = free.gpus.len() as u32;
                    asks.push((gpus, JobSpec::tasks(gpus + more).gpus(1).millicpus(1)));
                }
                for (_, job) in asks.iter().filter(|(count, _)| count + more > 0) {
                    prop_assert_eq!(admits(&machine, &ledger, job), more == 0, "{:?}", job);
                }
            }
            for (&id, &left) in &free.memory {
                let charges = names
                    .iter()
                    .flat_map(|name| ledger.grant(name).unwrap().charges());
                let held: u64 = charges
                    .filter(|charge| charge.node == id)
                    .map(|charge| charge.bytes)
                    .sum();
                let huge = free.huge_memory.iter().filter(|pool| pool.node == id);
                let huge: u64 = huge.map(|pool| pool.bytes).sum();
                prop_assert_eq!(Some(held + left.0 + huge), machine.node(id).unwrap().bytes);
                tally.add_if(held > 0, "memory");
            }
            Ok(())
        },
    );
    tally.assert_has(&["kept", "memory"]);
}

fn with_free(bytes: ByteSize, pages: u64) -> Topology {
    changed(&machine("numa:1(memory=8GiB) core:4 pu:1"), |facts| {
        facts.nodes[0].free_bytes = Some(bytes.0);
        facts.nodes[0].huge_pages = vec![HugePages {
            page_bytes: HUGE_PAGE,
            total: 1024,
            free: pages,
        }];
    })
}

#[test]
fn memory_that_is_in_use_is_only_busy() {
    let (used, ledger) = (with_free(ByteSize::gib(1), 1), Ledger::default());
    for (keys, expected) in [
        ("huge_memory='2M'", Availability::Now),
        ("huge_memory='2G'", Availability::Busy),
        ("huge_memory='3G'", Availability::Never),
        ("arenas={budget='4G'}", Availability::Busy),
        ("arenas={budget='7G'}", Availability::Never),
    ] {
        assert_eq!(ledger.availability(&used, &job(keys)), expected, "{keys}");
    }
}

#[test]
fn equal_machines_with_other_free_memory_are_planned_apart() {
    let machines = vec![
        with_free(ByteSize::gib(6), 1024),
        with_free(ByteSize::gib(6), 0),
    ];
    assert_eq!(machines[0], machines[1]);
    let mut hosts = Host::numbered(2).unwrap();
    hosts[1].machine = 1;
    let cluster = Cluster::new(machines, hosts).unwrap();
    assert_eq!(Hosts::from(&cluster).machines().len(), 2);
    let plan = pinfold_placement::plan(&cluster, &job("tasks=2; huge_memory='512M'")).unwrap();
    assert!(plan.tasks.iter().all(|task| task.host == 0));
}
