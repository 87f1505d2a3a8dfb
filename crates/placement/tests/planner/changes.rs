//! Properties that must hold when a job changes, or what is free does.

use std::collections::BTreeMap;

use pinfold_placement::{ByteSize, DeviceClass, GpuVisibility, JobSpec, Ledger, Task, check};
use pinfold_topo_model::Topology;
use proptest::prelude::*;
use proptest::test_runner::TestCaseResult;

use crate::generate::{jobs_with_a_count, others, shapes};
use crate::support::{Tally, is_cut_off, is_inexact, job};

const MEDIUM: [usize; 4] = [2, 3, 2, 4];

/// Runs a test on generated jobs that fit in a partly used ledger.
#[track_caller]
fn for_jobs_that_fit(
    count: u32,
    test: impl Fn(&Topology, Ledger, &JobSpec, &Tally) -> TestCaseResult,
) -> Tally {
    Tally::of(
        count,
        (shapes(MEDIUM), others(), jobs_with_a_count()),
        |(shape, others, keys), tally| {
            let (machine, job) = (shape.dense(), job(&keys));
            let ledger = others.ledger(&machine);
            // Shrinking a failed case can remove `tasks`.
            if job.tasks.is_none()
                || is_inexact(&machine, &job)
                || ledger.fit(&machine, &job).is_err()
            {
                return Ok(());
            }
            test(&machine, ledger, &job, tally)
        },
    )
}

fn must_fit(machine: &Topology, ledger: &Ledger, job: &JobSpec, change: &str) -> TestCaseResult {
    if let Err(refusal) = ledger.fit(machine, job) {
        prop_assert!(is_cut_off(&refusal), "with {change}: {refusal}");
    }
    Ok(())
}

/// A name, whether the change applies to the job on the machine, and the change.
type Change = (
    &'static str,
    fn(&Topology, &JobSpec) -> bool,
    fn(&mut JobSpec),
);

fn changed(machine: &Topology, job: &JobSpec, &(_, applies, change): &Change) -> Option<JobSpec> {
    let mut changed = job.clone();
    change(&mut changed);
    (applies(machine, job) && changed != *job && changed.validate().is_ok()).then_some(changed)
}

#[track_caller]
fn still_fits_after(changes: &[Change]) {
    let tally = for_jobs_that_fit(1500, |machine, ledger, job, tally| {
        for change in changes {
            if let Some(changed) = changed(machine, job, change) {
                must_fit(machine, &ledger, &changed, change.0)?;
                tally.add(change.0);
            }
        }
        Ok(())
    });
    tally.assert_has(&Vec::from_iter(changes.iter().map(|change| change.0)));
}

fn always(_: &Topology, _: &JobSpec) -> bool {
    true
}

/// Arenas and banks lie on the nodes of the job's CPUs, so other CPUs may leave them no room.
fn has_no_layout(_: &Topology, job: &JobSpec) -> bool {
    job.arenas.is_none() && job.banks.is_none()
}

/// A task needs its cores to reach memory. It also needs one for each role, and one for `main`.
fn can_spare_a_core(machine: &Topology, job: &JobSpec) -> bool {
    let spills = job.best_effort || job.mem_policy == "prefer".parse().ok();
    has_no_layout(machine, job)
        && (job.memory.or(job.huge_memory).is_none() || spills)
        && job
            .size()
            .is_some_and(|(each, _)| each > job.roles.values().sum::<u32>() + 1)
}

/// Fewer CPUs can help a job: a partial core may then count as whole, or only isolated CPUs remain,
/// which the job may then use.
fn gains_from_more_cpus(machine: &Topology, job: &JobSpec) -> bool {
    has_no_layout(machine, job)
        && job.cores.is_none()
        && !job.whole_cores
        && machine.isolated_cpus().is_empty()
}

fn one_fewer(count: &mut Option<u32>) {
    *count = count.map(|count| count - 1);
}

fn halve(size: &mut Option<ByteSize>) {
    *size = size.map(|size| ByteSize(size.0 / 2));
}

#[test]
fn a_smaller_job_still_fits() {
    still_fits_after(&[
        ("fewer tasks", has_no_layout, |job| {
            one_fewer(&mut job.tasks)
        }),
        ("fewer cores", can_spare_a_core, |job| {
            one_fewer(&mut job.cores)
        }),
        ("fewer CPUs", can_spare_a_core, |job| {
            one_fewer(&mut job.cpus)
        }),
        // With one GPU for each task, `require_linked` is about the job's.
        (
            "fewer devices",
            |_, job| !job.require_linked,
            |job| {
                [&mut job.gpus, &mut job.nics]
                    .into_iter()
                    .filter(|count| **count > Some(1))
                    .for_each(one_fewer)
            },
        ),
        ("less memory", always, |job| halve(&mut job.memory)),
        ("less huge memory", always, |job| {
            halve(&mut job.huge_memory)
        }),
    ]);
}

/// Put the other way round: a job that fits still does without any one of its needs.
#[test]
fn adding_a_need_never_makes_a_refused_job_fit() {
    still_fits_after(&[
        ("no memory", always, |job| job.memory = None),
        ("no huge memory", always, |job| {
            (job.huge_memory, job.huge_page_size) = (None, None)
        }),
        ("no GPUs", always, |job| {
            (job.gpus, job.require_linked) = (None, false)
        }),
        ("no require_linked", always, |job| {
            job.require_linked = false
        }),
        ("no NICs", always, |job| job.nics = None),
        ("no roles", always, |job| job.roles.clear()),
        ("no arenas", always, |job| job.arenas = None),
        ("no banks", always, |job| job.banks = None),
        ("no require_one", always, |job| job.require_one = None),
        ("no whole_cores", has_no_layout, |job| {
            job.whole_cores = false
        }),
        ("no smt", gains_from_more_cpus, |job| job.smt = None),
        ("no reserve", gains_from_more_cpus, |job| job.reserve = None),
    ]);
}

#[test]
fn a_preference_or_a_permission_never_decides_against_a_job() {
    still_fits_after(&[
        ("pack", always, |job| job.distribute = Default::default()),
        ("spread", always, |job| {
            job.distribute = "spread".parse().unwrap()
        }),
        ("cyclic", always, |job| {
            job.distribute = "numa=cyclic".parse().unwrap()
        }),
        ("fcyclic", always, |job| {
            job.distribute = "package=fcyclic".parse().unwrap()
        }),
        ("no prefer_one", always, |job| job.prefer_one = None),
        ("prefer_one", always, |job| {
            job.prefer_one = "numa".parse().ok()
        }),
        ("oversubscribe", always, |job| job.oversubscribe = true),
        ("share_devices", always, |job| job.share_devices = true),
        ("best_effort", always, |job| job.best_effort = true),
    ]);
}

#[test]
fn freeing_something_never_makes_a_job_stop_fitting() {
    let tally = for_jobs_that_fit(1500, |machine, mut ledger, job, tally| {
        for name in ["0", "1", "2"] {
            if ledger.release(name).is_some() {
                must_fit(
                    machine,
                    &ledger,
                    job,
                    &format!("the jobs up to {name} released"),
                )?;
                tally.add("released");
            }
        }
        Ok(())
    });
    tally.assert_has(&["released"]);
}

#[test]
fn a_resize_to_the_same_job_changes_nothing() {
    let tally = for_jobs_that_fit(1000, |machine, mut ledger, job, tally| {
        let old = ledger.admit(machine, "job", job)?.clone();
        for name in ["none", "0", "1", "2"] {
            tally.add_if(ledger.release(name).is_some(), "released");
            let new = ledger.resize(machine, "job", job)?;
            prop_assert_eq!(&new.plan.tasks, &old.plan.tasks, "after releasing {}", name);
            prop_assert_eq!(
                (&new.cpus, &new.plan.layouts),
                (&old.cpus, &old.plan.layouts)
            );
            prop_assert_eq!(check(machine, job, &new.plan), Ok(()));
        }
        Ok(())
    });
    tally.assert_has(&["released"]);
}

/// If ranks follow the GPUs' order, changing `gpus` shifts the GPUs of every rank.
fn chooses_its_gpus(_: &Topology, job: &JobSpec) -> bool {
    job.gpu_list.is_none() && job.gpu_visibility != Some(GpuVisibility::All)
}

fn one_more(count: &mut Option<u32>) {
    *count = count.map(|count| count + 1);
}

/// Whether a task has all the devices and memory that it had, as far as it still asks for them.
fn keeps(old: &Task, new: &Task) -> TestCaseResult {
    for class in [DeviceClass::Gpu, DeviceClass::Nic] {
        let of = |task: &Task| {
            Vec::from_iter(
                task.devices
                    .iter()
                    .copied()
                    .filter(|device| device.class() == class),
            )
        };
        let (old, new) = (of(old), of(new));
        let kept = new.iter().filter(|device| old.contains(device)).count();
        prop_assert_eq!(
            kept,
            old.len().min(new.len()),
            "from {:?} to {:?}",
            old,
            new
        );
    }
    for huge in [false, true] {
        let of = |task: &Task| {
            let mut by_node = BTreeMap::new();
            for charge in task
                .charges
                .iter()
                .filter(|charge| charge.page_size.is_some() == huge)
            {
                *by_node.entry(charge.node).or_insert(0) += charge.bytes;
            }
            by_node
        };
        let (old, new) = (of(old), of(new));
        let kept: u64 = new
            .iter()
            .map(|(node, &bytes)| old.get(node).map_or(0, |&had| bytes.min(had)))
            .sum();
        prop_assert_eq!(
            kept,
            old.values().sum::<u64>().min(new.values().sum()),
            "from {:?} to {:?}",
            old,
            new
        );
    }
    Ok(())
}

#[test]
fn a_resize_keeps_devices_and_leaves_memory_on_its_nodes() {
    let changes: &[Change] = &[
        ("fewer tasks", always, |job| one_fewer(&mut job.tasks)),
        ("more tasks", always, |job| one_more(&mut job.tasks)),
        ("smaller tasks", always, |job| {
            [&mut job.cores, &mut job.cpus]
                .into_iter()
                .for_each(one_fewer)
        }),
        ("larger tasks", always, |job| {
            [&mut job.cores, &mut job.cpus]
                .into_iter()
                .for_each(one_more)
        }),
        ("less memory", always, |job| {
            [&mut job.memory, &mut job.huge_memory]
                .into_iter()
                .for_each(halve)
        }),
        ("more memory", always, |job| {
            job.memory = job.memory.map(|size| ByteSize(size.0 + (1 << 30)))
        }),
        ("fewer GPUs", chooses_its_gpus, |job| {
            job.gpus = job.gpus.filter(|&gpus| gpus > 1).map(|gpus| gpus - 1)
        }),
        ("more GPUs", chooses_its_gpus, |job| one_more(&mut job.gpus)),
        ("more NICs", always, |job| one_more(&mut job.nics)),
    ];
    let tally = for_jobs_that_fit(1500, |machine, mut ledger, job, tally| {
        let old = ledger.admit(machine, "job", job)?.plan.clone();
        // Free something, so that the solver has a reason to move the job.
        ledger.release("0");
        for change in changes {
            let (Some(job), mut ledger) = (changed(machine, job, change), ledger.clone()) else {
                continue;
            };
            let Ok(new) = ledger.resize(machine, "job", &job) else {
                continue;
            };
            prop_assert_eq!(check(machine, &job, &new.plan), Ok(()), "with {}", change.0);
            for (old, new) in old.tasks.iter().zip(&new.plan.tasks) {
                keeps(old, new).map_err(|why| {
                    TestCaseError::fail(format!("with {}, rank {}: {why}", change.0, old.rank))
                })?;
                tally.add_if(!old.charges.is_empty() || !old.devices.is_empty(), change.0);
            }
        }
        Ok(())
    });
    tally.assert_has(&Vec::from_iter(changes.iter().map(|change| change.0)));
}
