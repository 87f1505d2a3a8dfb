//! Applies the job flags of a command line to a job from a file or a launcher.

use std::collections::BTreeSet;

use pinfold::JobSpec;

use super::flags::Given;
use crate::error::{Error, Result};

/// Returns `job` with the value of each of `flags`. The result is not yet validated.
pub(super) fn apply(flags: &[Given], mut job: JobSpec) -> Result<JobSpec> {
    let any_of = |names: &[&str]| flags.iter().any(|given| names.contains(&given.flag));
    // There are four ways to give a size. A flag for any of them replaces the file's way.
    if any_of(&["cores", "cpus", "millicpus", "cpu-list"]) {
        (job.cores, job.cpus, job.millicpus) = (None, None, None);
        job.cpu_list.clear();
    }
    // The file's `node_list` belongs to the file's policy.
    if any_of(&["mem-policy", "node-list"]) {
        job.node_list.clear();
    }
    let has_budget = job.arenas.is_some() || any_of(&["arenas"]);
    let mut roles = BTreeSet::new();
    for Given { flag, text, set } in flags {
        if flag.starts_with("arena-") && !has_budget {
            // For a job without arenas, `--no-arena-strict` has nothing to turn off.
            if text == "false" {
                continue;
            }
            let problem = format!("--{flag} needs a budget, such as --arenas 8G");
            return Err(Error::input(problem));
        }
        if let ("role", Some((role, _))) = (*flag, text.split_once('='))
            && !roles.insert(role.trim())
        {
            return Err(Error::input(format!(
                "--role names {:?} twice",
                role.trim()
            )));
        }
        set(&mut job);
    }
    Ok(job)
}
