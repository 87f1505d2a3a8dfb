//! What a task is told about its place.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use pinfold_launchers::{Variables, resource_variables};
use pinfold_placement::{Plan, Task};
use pinfold_topo_model::Topology;

/// The variable that holds a task's part of the layout, as JSON.
pub(crate) const LAYOUT: &str = "PINFOLD_LAYOUT";
pub(crate) const TASKS: &str = "PINFOLD_TASKS";

/// Looks up a variable of the environment that a task inherits.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The variables for one task of a plan that was made for `topology`, ready for [`Command::envs`].
///
/// | variable | value |
/// | --- | --- |
/// | `PINFOLD_RANK` | its number in the job, from 0 |
/// | `PINFOLD_TASKS` | how many tasks the job has |
/// | `PINFOLD_LOCAL_RANK` | its number on its host |
/// | `PINFOLD_TASK_CPUS` | its planned CPUs; empty for an unbound task |
/// | `PINFOLD_TASK_NODES` | the nodes that its memory should come from |
/// | `PINFOLD_LAYOUT` | its arenas and banks, for [`task_layout`](crate::task_layout); empty without any, so that an outer job's are not inherited |
///
/// A job with devices or roles adds those of [`resource_variables`], for a task that inherits this
/// process's environment. An inherited variable that would best be removed gets a value that changes
/// nothing; [`set_environment`] removes it.
///
/// [`Command::envs`]: std::process::Command::envs
pub fn environment(topology: &Topology, plan: &Plan, task: &Task) -> BTreeMap<String, String> {
    let Variables {
        mut set,
        mut removed,
        ..
    } = variables(topology, plan, task, &inherited);
    removed.retain(|name, _| env::var_os(name).is_some());
    set.append(&mut removed);
    set
}

/// Gives a command a task's [`environment`], and removes the GPU variables that some frameworks
/// refuse beside it.
pub fn set_environment(command: &mut Command, topology: &Topology, plan: &Plan, task: &Task) {
    variables(topology, plan, task, &inherited).apply(command);
}

fn inherited(name: &str) -> Option<String> {
    env::var(name).ok()
}

pub(crate) fn variables(
    topology: &Topology,
    plan: &Plan,
    task: &Task,
    inherited: Lookup,
) -> Variables {
    let cpus = task.cpus.as_ref().map(ToString::to_string);
    let layout = plan.layout(task.host);
    let layout = layout.and_then(|layout| serde_json::to_string(&layout.part_of(task)).ok());
    let place = [
        ("PINFOLD_RANK", task.rank.to_string()),
        (TASKS, plan.job_tasks().to_string()),
        ("PINFOLD_LOCAL_RANK", task.local_rank.to_string()),
        ("PINFOLD_TASK_CPUS", cpus.unwrap_or_default()),
        ("PINFOLD_TASK_NODES", task.memory.nodes.to_string()),
        (LAYOUT, layout.unwrap_or_default()),
    ];
    let host_tasks = plan.tasks.iter().filter(|other| other.host == task.host);
    let mut variables = resource_variables(topology, &plan.job, task, host_tasks, inherited);
    variables
        .set
        .extend(place.map(|(name, value)| (name.to_owned(), value)));
    variables
}
