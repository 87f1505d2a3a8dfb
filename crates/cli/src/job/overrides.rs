//! Applies the job flags of a command line to a job from a file or a launcher.

use std::collections::BTreeSet;

use pinfold::JobSpec;
use pinfold::job::{MemoryRequest, NodeChoice};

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
    // The policy's nodes can be given in two ways, and a flag for either replaces the file's.
    if any_of(&["node-list"]) {
        job.node_list.clear();
        (job.mem_policy.iter_mut()).for_each(|request| request.nodes = NodeChoice::Own);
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
    let takes_list = |it: &MemoryRequest| it.policy.takes_nodes() && it.nodes == NodeChoice::Own;
    if any_of(&["mem-policy"]) && !any_of(&["node-list"]) && !job.mem_policy.iter().all(takes_list)
    {
        job.node_list.clear();
    }
    Ok(job)
}
