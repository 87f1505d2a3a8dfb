//! No option is silently ignored: it takes effect, is refused, or has a note.
//!
//! `check` verifies most options in every generated plan. This file tests those that it cannot, and
//! that no option makes the solver ignore another.

use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, JobSpec, Note, plan};
use pinfold_topo_model::{Device, DeviceKind, HugePages, Location, Topology};
use proptest::prelude::*;
use proptest::sample::select;

use crate::generate::{HUGE_PAGE, jobs, shapes};
use crate::support::{Tally, changed, job, lies_in, machine};

const MEDIUM: [usize; 4] = [2, 3, 2, 4];

#[test]
fn a_job_that_is_not_in_one_domain_has_a_note() {
    let levels = select(&["package", "numa", "l3"][..]);
    let tally = Tally::of(
        600,
        (shapes(MEDIUM), jobs(), levels),
        |(shape, keys, level), tally| {
            let (machine, mut job) = (shape.dense(), job(&keys));
            job.prefer_one = level.parse().ok();
            job.device_near.clear();
            let Ok(plan) = plan(&machine, &job) else {
                return Ok(());
            };
            for level in job.require_one.into_iter().chain(job.prefer_one) {
                let inside = machine
                    .domains(level)
                    .iter()
                    .any(|domain| lies_in(&machine, &plan, &domain.cpus));
                let notes = [Note::NotInOne { level }, Note::DroppedLevel { level }];
                prop_assert!(
                    inside || notes.iter().any(|note| plan.notes.contains(note)),
                    "{level}"
                );
                tally.add(if inside { "inside" } else { "noted" });
            }
            Ok(())
        },
    );
    tally.assert_has(&["inside", "noted"]);
}

#[test]
fn device_near_plans_as_if_the_firmware_had_said_so() {
    let places = select(&["package:0", "numa:0", "numa:1", "all"][..]);
    let tally = Tally::of(
        400,
        (shapes(MEDIUM), jobs(), places, any::<prop::sample::Index>()),
        |(shape, keys, place, index), tally| {
            let (machine, mut job) = (shape.dense(), job(&keys));
            let (devices, place) = (machine.devices().unwrap(), place.parse::<Location>()?);
            let (Ok(cpus), false) = (place.resolve(&machine), devices.is_empty()) else {
                return Ok(());
            };
            let index = index.index(devices.len());
            let corrected = changed(&machine, |facts| {
                facts.devices.as_mut().unwrap()[index].cpus = cpus
            });
            let tasks = |machine, job: &JobSpec| plan(machine, job).ok().map(|plan| plan.tasks);

            job.gpus.get_or_insert(1);
            job.device_near.clear();
            let (expected, uncorrected) = (tasks(&corrected, &job), tasks(&machine, &job));
            job.device_near.insert(devices[index].pci, place);
            tally.add_if(expected != uncorrected, "it matters");
            prop_assert_eq!(tasks(&machine, &job), expected);
            Ok(())
        },
    );
    tally.assert_has(&["it matters"]);
}

#[test]
fn a_rank_that_sees_every_gpu_has_those_of_its_number() {
    let tally = Tally::of(400, (shapes(MEDIUM), jobs()), |(shape, keys), tally| {
        let (machine, mut job) = (shape.dense(), job(&keys));
        job.gpus.get_or_insert(1);
        (job.gpu_visibility, job.share_devices) = (Some(GpuVisibility::All), false);
        let Ok(plan) = plan(&machine, &job) else {
            return Ok(());
        };
        let all = job
            .gpu_list
            .unwrap_or_else(|| DeviceId::gpus(&machine).map(|(id, _)| id).collect());
        let devices = plan.tasks.iter().flat_map(|task| &task.devices);
        let given: Vec<_> = devices
            .filter(|device| device.class() == DeviceClass::Gpu)
            .map(|gpu| gpu.id())
            .collect();
        prop_assert!(all.starts_with(&given), "{given:?}");
        tally.add_if(given.len() > 1, "several GPUs");
        Ok(())
    });
    tally.assert_has(&["several GPUs"]);
}

#[test]
fn an_option_on_devices_has_a_note_in_a_job_without_them() {
    for (option, value) in [
        ("gpu-list", "['0000:ff:00.0']"),
        ("gpu-visibility", "'all'"),
        ("device-near", "{'0000:ff:00.0'='numa:1'}"),
        ("share-devices", "true"),
    ] {
        let notes = plan(&equipped(), &job(&format!("{option}={value}")))
            .unwrap()
            .notes;
        assert_eq!(
            notes,
            [Note::NoEffect {
                option: option.into()
            }]
        );
    }
}

/// Two packages of two nodes, each with two L3s of three cores, huge pages, two GPUs and two NICs.
fn equipped() -> Topology {
    changed(
        &machine("pack:2 numa:2(memory=16GiB) l3:2 core:3 pu:2"),
        |facts| {
            let mut devices = Vec::new();
            for node in &mut facts.nodes {
                node.huge_pages = vec![HugePages {
                    page_bytes: HUGE_PAGE,
                    total: 1024,
                    free: 1024,
                }];
                for kind in [
                    DeviceKind::Gpu,
                    DeviceKind::Gpu,
                    DeviceKind::Nic,
                    DeviceKind::Nic,
                ] {
                    let pci = format!("0000:{:02x}:00.0", 0xff - devices.len());
                    devices.push(Device::new(pci.parse().unwrap(), kind, node.cpus.clone()));
                }
            }
            facts.devices = Some(devices);
        },
    )
}

const OPTIONS: &[&str] = &[
    "cpu_list=['core:0-1', 'core:3-4', 'core:12-13']",
    "whole_cores=true",
    "smt=1",
    "distribute='spread'",
    "distribute='numa=cyclic'",
    "distribute='l3=fcyclic'",
    "bind='l3'",
    "within='all ~core:0'",
    "reserve='core:1'",
    "memory='6G'",
    "huge_memory='1G'",
    "mem_policy='prefer'",
    "mem_policy='bind'; node_list=['1', '0']",
    "gpus=1",
    "gpus=1; gpu_visibility='all'",
    "gpus=1; gpu_list=['0000:fa:00.0', '0000:fb:00.0', '0000:fe:00.0', '0000:ff:00.0']",
    "nics=1",
    "roles={comm=1}",
    "require_one='package'",
    "arenas={budget='1G'}",
    "banks={}",
];

/// These change only jobs that would otherwise be refused, and another option may leave no such
/// job.
const PERMISSIONS: &[&str] = &[
    "oversubscribe=true",
    "share_devices=true",
    "best_effort=true",
];

/// An option need not change every job. But combined with any other option, it must change at least
/// one.
#[test]
fn no_option_is_ignored_beside_another() {
    let machine = equipped();
    let sizes = ["", "cores=2", "cpus=3", "cores=7"];
    let bases =
        [2, 3, 4, 6, 28, 50].map(|tasks| sizes.map(|size| format!("tasks={tasks}; {size}")));
    let outcome = |keys: String| {
        let job = JobSpec::parse(&keys.replace(';', "\n"))
            .ok()
            .filter(|job| job.validate().is_ok())?;
        Some(
            plan(&machine, &job)
                .ok()
                .map(|plan| (plan.tasks, plan.layouts, plan.notes)),
        )
    };
    let mut ignored = Vec::new();
    for option in OPTIONS {
        for other in OPTIONS.iter().chain(PERMISSIONS) {
            let mut changes = bases
                .as_flattened()
                .iter()
                .filter_map(|base| {
                    Some(
                        outcome(format!("{base}; {other}; {option}"))?
                            != outcome(format!("{base}; {other}"))?,
                    )
                })
                .peekable();
            // Ranks that follow the GPUs leave an order nothing to decide.
            let overruled = option.starts_with("distribute") && other.contains("gpu_");
            // One thread of each core leaves none to share.
            let overruled = overruled || (*option, *other) == ("whole_cores=true", "smt=1");
            if !overruled && changes.peek().is_some() && !changes.any(|changes| changes) {
                ignored.push(format!("{option} beside {other}"));
            }
        }
    }
    assert_eq!(ignored, [""; 0]);
}
