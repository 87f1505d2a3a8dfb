//! The same seeded random operations on Linux and on a simulator of the same machine must give the
//! same results and errors.

mod calls;
mod jobs;
mod operation;

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Debug;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pinfold::kernel::{OsResult, Region, Threads};
use pinfold::place::{Outcome, Shortfall};
use pinfold::{Backend, BackendError, Devices, Linux, Report, Sim, SimCgroups, SimOptions};

use super::{KernelSetting, is_v2, untouched};
use calls::Calls;
use jobs::Jobs;
use operation::PAGES;

/// One backend's half of a comparison. Its results contain no process ids, so the two halves can be
/// compared as text.
trait Side {
    type Operation: Debug;

    fn new(backend: Arc<dyn Backend>, region: Region) -> Self;
    fn random(random: &mut fastrand::Rng) -> Self::Operation;
    /// A line that starts with `Err(` names a kind of error.
    fn apply(&mut self, operation: &Self::Operation) -> String;
    fn observe(&self, thorough: bool) -> Vec<String>;
}

fn show<T: Debug>(result: OsResult<T>) -> String {
    format!("{:?}", result.map_err(|error| (error.call, error.errno)))
}

fn show_placed(result: Result<Report, BackendError>) -> String {
    let why = |shortfall: &Shortfall| match shortfall {
        Shortfall::Denied(error) | Shortfall::Unsupported(error) | Shortfall::Failed(error) => {
            show::<()>(Err(error.clone()))
        }
        other => other.to_string(),
    };
    match result {
        Ok(report) => {
            let parts = report.parts().map(|(_, outcome)| match outcome {
                Outcome::Dropped(shortfall) => why(shortfall),
                other => other.to_string(),
            });
            parts.join("; ")
        }
        Err(BackendError::NotGranted { part, shortfall }) => {
            format!("{part} refused: {}", why(&shortfall))
        }
        Err(BackendError::Os(error)) => format!("Err({:?})", error.errno),
        Err(error) => error.to_string(),
    }
}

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
fn compare<S: Side>(seed: u64, operations: usize) -> BTreeSet<String> {
    let linux = Linux::new();
    let sim = Sim::with_options(linux.topology(Devices::Skip).unwrap(), like_this_kernel());
    // How often Linux moves a process's pages depends on its threads.
    for _ in 1..std::fs::read_dir("/proc/self/task").unwrap().count() {
        sim.start_thread(sim.current_thread()).unwrap();
    }
    let (_block, region) = untouched(PAGES * 4096);
    let (mut real, mut simulated) = (
        S::new(Arc::new(linux), region),
        S::new(Arc::new(sim), region),
    );
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut history, mut errors) = (VecDeque::new(), BTreeSet::new());
    for index in 0..operations {
        let operation = S::random(&mut random);
        let (mut on_linux, on_sim) = (real.apply(&operation), simulated.apply(&operation));
        // Linux takes a moment to finish removing a cpuset, and answers EBUSY meanwhile. The
        // simulator does not.
        for _ in 0..40 {
            if on_linux != on_sim && on_linux.contains("EBUSY") {
                thread::sleep(Duration::from_millis(50));
                on_linux = real.apply(&operation);
            }
        }
        errors.extend(
            on_linux
                .lines()
                .find(|line| line.starts_with("Err("))
                .map(str::to_owned),
        );
        history.truncate(25);
        history.push_front(format!("{operation:?} -> {on_linux}"));
        let thorough = index % 25 == 0;
        assert_eq!(
            (on_sim, simulated.observe(thorough)),
            (on_linux, real.observe(thorough)),
            "simulated and real, at operation {index} of seed {seed}; the latest first: {history:#?}"
        );
    }
    errors
}

fn agree<S: Side>(seeds: std::ops::Range<u64>, operations: usize) -> BTreeSet<String> {
    // Both features would move pages at unpredictable moments.
    let _huge_pages = KernelSetting::new(
        "/sys/kernel/mm/transparent_hugepage/enabled",
        "never",
        "always",
    );
    let _balancing = KernelSetting::new("/proc/sys/kernel/numa_balancing", "0", "1");
    let each = seeds.map(|seed| thread::spawn(move || compare::<S>(seed, operations)).join());
    let (agreed, differed): (Vec<_>, Vec<_>) = each.partition(Result::is_ok);
    assert_eq!(differed.len(), 0, "sequences differed");
    agreed.into_iter().flatten().flatten().collect()
}

mod long {
    #[test]
    fn twelve_thousand_calls_agree() {
        let errors = super::agree::<super::Calls>(0..12, 1000);
        assert!(
            errors.len() >= 15,
            "too few kinds of error came up: {errors:#?}"
        );
    }

    #[test]
    fn three_thousand_operations_on_jobs_agree() {
        let errors = super::agree::<super::Jobs>(0..10, 300);
        assert!(
            errors.len() >= 6,
            "too few kinds of error came up: {errors:#?}"
        );
    }
}

mod short {
    #[test]
    fn five_hundred_calls_agree() {
        assert!(super::agree::<super::Calls>(100..101, 500).len() >= 8);
    }

    #[test]
    fn a_hundred_operations_on_jobs_agree() {
        assert!(super::agree::<super::Jobs>(100..101, 100).len() >= 2);
    }
}
