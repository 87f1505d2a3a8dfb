//! Shorthands for machines, jobs and plans, and helpers for the property tests.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use pinfold_placement::{JobSpec, Plan, Reason, Refusal, check, plan};
use pinfold_topo_model::{CpuSet, Description, Level, Topology};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, TestCaseResult, TestError, TestRunner};

pub(crate) fn fixtures(directory: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../fixtures")
        .join(directory)
}

/// A fixture's file name, or a synthetic description.
pub(crate) fn machine(source: &str) -> Topology {
    let text = if source.contains(':') {
        source.to_owned()
    } else {
        std::fs::read_to_string(fixtures("machines").join(source)).unwrap()
    };
    text.parse().unwrap()
}

pub(crate) fn changed(machine: &Topology, change: impl FnOnce(&mut Description)) -> Topology {
    let mut description = machine.description();
    change(&mut description);
    Topology::new(description).unwrap()
}

pub(crate) fn set(cpus: &str) -> CpuSet {
    cpus.parse().unwrap()
}

/// A job file on one line, with `;` between its keys.
pub(crate) fn job(keys: &str) -> JobSpec {
    JobSpec::parse(&keys.replace(';', "\n")).unwrap()
}

/// A plan that has passed the checker.
#[track_caller]
pub(crate) fn planned(machine: &Topology, keys: &str) -> Plan {
    let job = job(keys);
    let plan = plan(machine, &job).unwrap_or_else(|refusal| panic!("{refusal}"));
    check(machine, &job, &plan).unwrap_or_else(|faults| panic!("{faults}"));
    plan
}

#[track_caller]
pub(crate) fn refused(machine: &Topology, keys: &str) -> Refusal {
    plan(machine, &job(keys)).unwrap_err()
}

/// Each task's CPUs, with a space between tasks.
pub(crate) fn shares(plan: &Plan) -> String {
    let shares = plan.tasks.iter().map(|task| {
        task.cpus
            .as_ref()
            .map_or("unbound".into(), ToString::to_string)
    });
    shares.collect::<Vec<_>>().join(" ")
}

/// Each task's PCI buses and partitions, as in `13+14 02/1`.
pub(crate) fn buses(plan: &Plan) -> String {
    let of_task = |task: &pinfold_placement::Task| {
        let name = |device: &pinfold_placement::AssignedDevice| {
            let partition = device.partition.map(|partition| format!("/{partition}"));
            format!("{:02x}{}", device.pci.bus, partition.unwrap_or_default())
        };
        task.devices.iter().map(name).collect::<Vec<_>>().join("+")
    };
    plan.tasks.iter().map(of_task).collect::<Vec<_>>().join(" ")
}

/// The CPUs of a job that names none: those that it inherits, but isolated ones only if it has no
/// others.
pub(crate) fn permitted(machine: &Topology) -> CpuSet {
    let ordinary = machine.inherited_cpus() - machine.isolated_cpus();
    if ordinary.is_empty() {
        machine.inherited_cpus().clone()
    } else {
        ordinary
    }
}

/// Whether the tasks' CPUs are all in `domain`, and their devices are local to some of it.
pub(crate) fn lies_in(machine: &Topology, plan: &Plan, domain: &CpuSet) -> bool {
    let far = || {
        machine
            .devices()
            .unwrap()
            .iter()
            .filter(|device| device.cpus.is_disjoint(domain))
    };
    plan.tasks.iter().all(|task| {
        task.cpus
            .as_ref()
            .unwrap_or(machine.inherited_cpus())
            .is_subset(domain)
            && task
                .devices
                .iter()
                .all(|own| far().all(|device| device.pci != own.pci))
    })
}

/// Whether the search was cut off, so that the job may fit after all.
pub(crate) fn is_cut_off(refusal: &Refusal) -> bool {
    matches!(*refusal.reason, Reason::SearchCutOff)
}

/// Whether the solver may miss the best placement: it estimates how many whole cores hold a number
/// of CPUs where cores differ in their threads.
pub(crate) fn is_inexact(machine: &Topology, job: &JobSpec) -> bool {
    let threads = machine
        .domains(Level::Core)
        .iter()
        .map(|core| core.cpus.len());
    job.cpus.is_some()
        && job.whole_cores
        && threads.collect::<BTreeSet<_>>().len() > 1
        && [Level::Numa, Level::L3]
            .iter()
            .any(|&level| machine.domains(level).len() > 1)
}

/// Counts the generated cases of each kind, so that a property cannot pass merely because none
/// occurred.
#[derive(Debug, Default)]
pub(crate) struct Tally(RefCell<BTreeMap<&'static str, u32>>);

impl Tally {
    /// Tests `count` cases, and panics with the smallest one that fails.
    #[track_caller]
    pub(crate) fn of<S: Strategy>(
        count: u32,
        cases: S,
        test: impl Fn(S::Value, &Self) -> TestCaseResult,
    ) -> Self {
        let config = Config {
            failure_persistence: None,
            ..Config::with_cases(count)
        };
        let tally = Self::default();
        let outcome = TestRunner::new(config).run(&cases, |case| test(case, &tally));
        match outcome {
            Err(TestError::Fail(why, case)) => panic!("{why}\nfor {case:?}"),
            outcome => outcome.unwrap(),
        }
        tally
    }

    pub(crate) fn add(&self, kind: &'static str) {
        *self.0.borrow_mut().entry(kind).or_default() += 1;
    }

    pub(crate) fn add_if(&self, holds: bool, kind: &'static str) {
        if holds {
            self.add(kind);
        }
    }

    #[track_caller]
    pub(crate) fn assert_has(&self, kinds: &[&str]) {
        let counts = self.0.borrow();
        println!("{counts:?}");
        for kind in kinds {
            assert!(counts.get(kind) >= Some(&5), "too few cases of {kind:?}");
        }
    }
}
