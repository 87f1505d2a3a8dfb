//! The same seeded random operations on Linux and on a simulator of the same machine must give the
//! same results and errors.

mod operation;
mod side;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pinfold::{Backend, Devices, Linux, Sim, SimCgroups, SimOptions};

use super::{Tuned, is_v2, untouched};
use operation::{Operation, PAGES};
use side::Side;

pub(super) fn like_this_kernel() -> SimOptions {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split('.').map(|number| number.parse().unwrap());
    let cgroups = if is_v2() {
        SimCgroups::V2
    } else {
        SimCgroups::V1
    };
    SimOptions::default()
        .release(numbers.next().unwrap(), numbers.next().unwrap())
        .cgroups(cgroups)
}

/// Runs one sequence from a clean state, and returns the errors that came up.
fn compare(seed: u64, operations: usize) -> BTreeSet<String> {
    let linux = Linux::new();
    let sim = Sim::with_options(linux.topology(Devices::Skip).unwrap(), like_this_kernel());
    let (_block, region) = untouched(PAGES * 4096);
    let (mut real, mut simulated) = (
        Side::new(Arc::new(linux), region),
        Side::new(Arc::new(sim), region),
    );
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut history, mut errors) = (VecDeque::new(), BTreeSet::new());
    for index in 0..operations {
        let operation = Operation::random(&mut random);
        let (mut truth, claim) = (real.apply(&operation), simulated.apply(&operation));
        // A removed cpuset lingers for a moment, and the simulator has no such moments.
        for _ in 0..40 {
            if truth != claim && truth.contains("EBUSY") {
                thread::sleep(Duration::from_millis(50));
                truth = real.apply(&operation);
            }
        }
        errors.extend(
            truth
                .lines()
                .find(|line| line.starts_with("Err("))
                .map(str::to_owned),
        );
        history.truncate(25);
        history.push_front(format!("{operation:?} -> {truth}"));
        let thorough = index % 25 == 0;
        assert_eq!(
            (claim, simulated.observe(thorough)),
            (truth, real.observe(thorough)),
            "simulated and real, at operation {index} of seed {seed}; the latest first: {history:#?}"
        );
    }
    errors
}

fn agree(seeds: std::ops::Range<u64>, operations: usize) -> BTreeSet<String> {
    // Both would move pages at moments of their own choosing.
    let _huge_pages = Tuned::new(
        "/sys/kernel/mm/transparent_hugepage/enabled",
        "never",
        "always",
    );
    let _balancing = Tuned::new("/proc/sys/kernel/numa_balancing", "0", "1");
    let each = seeds.map(|seed| thread::spawn(move || compare(seed, operations)).join());
    let (agreed, differed): (Vec<_>, Vec<_>) = each.partition(Result::is_ok);
    assert_eq!(differed.len(), 0, "sequences differed");
    agreed.into_iter().flatten().flatten().collect()
}

mod long {
    #[test]
    fn twelve_thousand_operations_agree() {
        let errors = super::agree(0..12, 1000);
        assert!(
            errors.len() >= 15,
            "too few kinds of error came up: {errors:#?}"
        );
    }
}

mod short {
    #[test]
    fn five_hundred_operations_agree() {
        assert!(super::agree(100..101, 500).len() >= 8);
    }
}
