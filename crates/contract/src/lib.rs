//! The contract that every backend keeps, as checks that run against any of them.
//!
//! They cover how Linux answers each raw call, including where it silently grants less than was
//! asked. They also cover what [`Place`](pinfold_backend::Place) and the
//! [`Hierarchy`](pinfold_backend::cgroup::Hierarchy) must do with those answers.
//!
//! ```
//! use std::sync::Arc;
//!
//! use pinfold::contract::{self, Reach, Verdict};
//! use pinfold::place::Unsupported;
//!
//! let verdicts = contract::run(Arc::new(Unsupported::new(8)), Reach::OwnProcesses);
//! assert!(verdicts.iter().any(|(_, verdict)| matches!(verdict, Verdict::Failed(_))));
//! ```

#![forbid(unsafe_code)]

/// Fails the check unless two values are equal.
macro_rules! expect_eq {
    ($actual:expr, $expected:expr) => {
        match (&$actual, &$expected) {
            (actual, expected) if actual == expected => {}
            (actual, expected) => {
                let problem = format!("{} is {actual:?}, not {expected:?}", stringify!($actual));
                return Err(super::Stop::Failed(problem));
            }
        }
    };
}

/// Fails the check unless a value matches a pattern.
macro_rules! expect {
    ($actual:expr, $shape:pat $(if $guard:expr)?) => {
        match &$actual {
            $shape $(if $guard)? => {}
            other => {
                let problem = format!("{} is {other:?}, not {}", stringify!($actual), stringify!($shape));
                return Err(super::Stop::Failed(problem));
            }
        }
    };
}

/// A module's checks, each under its own name.
macro_rules! checks {
    ($($check:ident,)*) => {
        pub(super) const CHECKS: &[(&str, super::Check)] = &[$((stringify!($check), $check),)*];
    };
}

mod affinity;
mod cgroup_files;
mod children;
#[cfg(unix)]
mod descriptors;
mod hierarchy;
mod memory;
mod rig;
mod teardown;

use std::sync::Arc;
use std::thread;

use pinfold_backend::Backend;

use rig::{Check, Checked, Rig, Stop};

pub use rig::Reach;

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The backend kept the contract.
    Passed,
    /// The check was not run. The text names what the machine or the [`Reach`] lacks.
    Needs(&'static str),
    /// The backend broke the contract in this way.
    Failed(String),
}

/// Runs every check, each on a thread of its own, and returns the verdicts by name.
///
/// Children run `sleep`. Memory comes from the global allocator, which must give a block of 64 MiB
/// a new mapping, as the system's allocator does.
pub fn run(backend: Arc<dyn Backend>, reach: Reach) -> Vec<(&'static str, Verdict)> {
    let modules = [
        affinity::CHECKS,
        memory::CHECKS,
        children::CHECKS,
        #[cfg(unix)]
        descriptors::CHECKS,
        cgroup_files::CHECKS,
        hierarchy::CHECKS,
        teardown::CHECKS,
    ];
    let verdict = |check: Check| {
        let backend = backend.clone();
        let running = thread::Builder::new().spawn(move || check(&Rig::new(backend, reach)?));
        match running.map(thread::JoinHandle::join) {
            Ok(Ok(Ok(()))) => Verdict::Passed,
            Ok(Ok(Err(Stop::Needs(what)))) => Verdict::Needs(what),
            Ok(Ok(Err(Stop::Failed(problem)))) => Verdict::Failed(problem),
            Ok(Err(_)) => Verdict::Failed("the backend panicked".to_owned()),
            Err(error) => Verdict::Failed(error.to_string()),
        }
    };
    modules
        .concat()
        .into_iter()
        .map(|(name, check)| (name, verdict(check)))
        .collect()
}
