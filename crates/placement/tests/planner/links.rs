//! Compares the choice of GPUs by their links with exhaustive search.

use pinfold_placement::{DeviceId, Ledger, Plan, Reason, check, plan};
use pinfold_topo_model::{Device, DeviceKind, Link, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Tally, buses, changed, job, machine, planned, refused, shares};

/// GPUs on buses 0, 1 and so on, half of them in each of two packages.
fn linked(gpus: usize, mb_per_s: impl Fn(usize, usize) -> u64) -> Topology {
    let id = |gpu: usize| format!("0000:{gpu:02x}:00.0").parse::<DeviceId>().unwrap();
    changed(&machine("pack:2 numa:1 core:40 pu:1"), |facts| {
        let device = |gpu| {
            Device::new(
                id(gpu).pci,
                DeviceKind::Gpu,
                facts.nodes[2 * gpu / gpus].cpus.clone(),
            )
        };
        facts.devices = Some((0..gpus).map(device).collect());
        let pairs = (0..gpus).flat_map(|b| (0..b).map(move |a| (a, b)));
        let link = |(a, b)| Link {
            between: [id(a), id(b)],
            mb_per_s: mb_per_s(a, b),
        };
        facts.links = pairs.map(link).filter(|link| link.mb_per_s > 0).collect();
    })
}

/// Each task's GPUs as a bit mask.
fn sets(plan: &Plan) -> Vec<u32> {
    let of_task =
        |task: &pinfold_placement::Task| task.devices.iter().map(|gpu| 1 << gpu.pci.bus).sum();
    plan.tasks.iter().map(of_task).collect()
}

/// Every way to give every task `each` of the `free` GPUs.
fn choices(free: u32, tasks: u32, each: u32) -> Vec<Vec<u32>> {
    if tasks == 0 {
        return vec![Vec::new()];
    }
    let mut all = Vec::new();
    for set in (1..=free).filter(|set| set & !free == 0 && set.count_ones() == each) {
        let above = free & !set & (u32::MAX << set.trailing_zeros());
        all.extend(
            choices(above, tasks - 1, each)
                .into_iter()
                .map(|rest| [rest, vec![set]].concat()),
        );
    }
    all
}

#[test]
fn a_job_gets_the_most_bandwidth_then_the_fewest_nodes_then_leaves_the_most() {
    let cases = (
        vec(select(&[0, 0, 25_000, 50_000][..]), 64),
        vec(prop::bool::weighted(0.2), 8),
        1..=4_u32,
        1..=4_u32,
        any::<bool>(),
        select(&["", "cores=2"][..]),
    );
    let tally = Tally::of(
        1500,
        cases,
        |(matrix, held, tasks, each, required, size), tally| {
            let machine = linked(8, |a, b| matrix[8 * a + b]);
            let (mut ledger, mut free) = (Ledger::default(), 0xff_u32);
            for gpu in (0..8).filter(|&gpu| held[gpu]) {
                let other = job(&format!(
                    "gpus=1; cores=1; gpu_list=['0000:{gpu:02x}:00.0']"
                ));
                ledger.admit(&machine, &gpu.to_string(), &other)?;
                free -= 1 << gpu;
            }
            let pairs = |set: u32| {
                let all = (0..8).flat_map(|b| (0..b).map(move |a| (a, b)));
                all.filter(move |(a, b)| set >> a & set >> b & 1 == 1)
                    .map(|(a, b)| matrix[8 * a + b])
            };
            let bandwidth = |set| pairs(set).sum::<u64>() as i64;
            let nodes = |set: u32| i64::from(set & 0x0f != 0) + i64::from(set & 0xf0 != 0);
            let cost = |sets: &Vec<u32>| {
                let (all, each) = (sets.iter().sum::<u32>(), sets.iter().copied());
                [
                    -each.clone().map(bandwidth).sum::<i64>(),
                    -bandwidth(all),
                    each.map(nodes).sum(),
                    nodes(all),
                    -bandwidth(free - all),
                ]
            };
            let is_allowed = |sets: &Vec<u32>| {
                let together = if each == 1 {
                    vec![sets.iter().sum()]
                } else {
                    sets.clone()
                };
                !required || together.into_iter().flat_map(pairs).all(|link| link > 0)
            };
            let least = choices(free, tasks, each)
                .into_iter()
                .filter(is_allowed)
                .map(|sets| cost(&sets))
                .min();

            let job = job(&format!(
                "tasks={tasks}; gpus={each}; require_linked={required}; {size}"
            ));
            let plan = ledger.fit(&machine, &job).ok().map(|fit| fit.grant.plan);
            prop_assert_eq!(plan.as_ref().map(|plan| cost(&sets(plan))), least);
            match plan {
                Some(plan) => prop_assert_eq!(check(&machine, &job, &plan), Ok(())),
                None => tally.add_if(tasks * each <= free.count_ones(), "not linked"),
            }
            tally.add_if(least.is_some() && tasks > 1 && each > 1, "several sets");
            Ok(())
        },
    );
    tally.assert_has(&["not linked", "several sets"]);
}

#[test]
fn links_come_before_cpus_and_a_task_without_a_size_has_both_its_gpus_cpus() {
    let host = linked(4, |a, b| u64::from(a + b == 3) * 100_000);
    let plan = planned(&host, "gpus=2");
    assert_eq!(buses(&plan), "00+03 01+02");
    assert_eq!(shares(&plan), "0-19,40-59 20-39,60-79");
    assert_eq!(
        buses(&planned(&host, "gpus=2; cpu_list=['0', '79']")),
        "00+03 01+02"
    );
}

#[test]
fn of_equal_sets_a_job_takes_the_one_whose_cpus_are_free() {
    let host = linked(8, |a, b| u64::from(a ^ b == 1) * 100_000);
    assert_eq!(
        buses(&planned(&host, "tasks=1; gpus=2; cores=4; reserve='0-37'")),
        "04+05"
    );
}

#[test]
fn a_task_that_grows_takes_the_gpu_that_is_linked_to_its_own() {
    let (host, mut ledger) = (
        linked(8, |a, b| u64::from(a ^ b == 6) * 100_000),
        Ledger::default(),
    );
    assert_eq!(
        buses(
            &ledger
                .admit(&host, "a", &job("tasks=1; gpus=1; cores=1"))
                .unwrap()
                .plan
        ),
        "00"
    );
    let grown = ledger
        .resize(&host, "a", &job("tasks=1; gpus=2; cores=1"))
        .unwrap();
    assert_eq!(buses(&grown.plan), "00+06");
}

#[test]
fn a_refusal_for_links_names_what_would_fit() {
    let refusal = refused(
        &linked(8, |a, b| u64::from(a ^ b == 1)),
        "tasks=1; gpus=4; require_linked=true",
    );
    assert!(matches!(
        *refusal.reason,
        Reason::NotLinked {
            sets: 1,
            size: 4,
            links: 4
        }
    ));
    assert_eq!(refusal.suggestions[0].to_string(), "`gpus = 2`");
}

#[test]
fn islands_are_found_among_72_gpus() {
    // Nine islands of eight, whose members lie nine buses apart.
    let host = linked(72, |a, b| u64::from(a % 9 == b % 9) * 50_000);
    for keys in ["gpus=8", "gpus=4", "tasks=3; gpus=8", "tasks=8; gpus=1"] {
        let job = job(&format!("{keys}; require_linked=true"));
        assert_eq!(
            check(&host, &job, &plan(&host, &job).unwrap()),
            Ok(()),
            "{keys}"
        );
    }
}
