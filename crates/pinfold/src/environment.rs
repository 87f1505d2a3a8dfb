//! The environment variables that tell a task its CPUs, memory and devices.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use pinfold_launchers::{
    OpenMp, Placeholders, Template, Variables, resource_variables, thread_variables,
};
use pinfold_placement::{JobSpec, Plan, Task};
use pinfold_topo_model::Topology;

/// The variable that holds a task's part of the layout, as JSON.
pub(crate) const LAYOUT: &str = "PINFOLD_LAYOUT";
pub(crate) const TASKS: &str = "PINFOLD_TASKS";
pub(crate) const LOCAL_RANK: &str = "PINFOLD_LOCAL_RANK";
pub(crate) const TASK_CPUS: &str = "PINFOLD_TASK_CPUS";
#[cfg(feature = "launchers")]
pub(crate) const THREADS: &str = "OMP_NUM_THREADS";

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
/// | `PINFOLD_LAYOUT` | its arenas and banks, for [`task_layout`](crate::pool::task_layout); empty without any, so that an outer job's are not inherited |
/// | `OMP_NUM_THREADS` | its [`thread_count`](crate::launchers::thread_count), with roles, under a CPU quota, or in place of an outer job's |
///
/// A job with devices or roles also gets those of [`resource_variables`], assuming that the task
/// inherits this process's environment. A map cannot remove an inherited variable, so such a
/// variable gets a value that has no effect. [`set_environment`] removes it instead.
///
/// [`Command::envs`]: std::process::Command::envs
pub fn environment(topology: &Topology, plan: &Plan, task: &Task) -> BTreeMap<String, String> {
    let Variables {
        mut set,
        mut removed,
        ..
    } = task_variables(topology, plan, task, inherited);
    removed.retain(|name, _| env::var_os(name).is_some());
    set.append(&mut removed);
    set
}

/// Sets a task's [`environment`] on a command, and removes the inherited GPU variables that some
/// frameworks reject beside the new ones.
pub fn set_environment(command: &mut Command, topology: &Topology, plan: &Plan, task: &Task) {
    task_variables(topology, plan, task, inherited).apply(command);
}

pub(crate) fn inherited(name: &str) -> Option<String> {
    env::var(name).ok()
}

/// The variables that [`set_environment`] sets and removes. `inherited` looks up a variable in the
/// environment that the task starts from.
pub fn task_variables(
    topology: &Topology,
    plan: &Plan,
    task: &Task,
    inherited: impl Fn(&str) -> Option<String>,
) -> Variables {
    let mut variables = place_variables(topology, plan, &plan.job, task, &inherited);
    variables.extend(thread_variables(
        topology,
        &plan.job,
        task,
        host_tasks(plan, task),
        OpenMp::AsNeeded,
        inherited,
    ));
    variables
}

/// The tasks of `task`'s host.
fn host_tasks<'a>(plan: &'a Plan, task: &'a Task) -> impl Iterator<Item = &'a Task> {
    plan.tasks.iter().filter(|other| other.host == task.host)
}

/// A task's OpenMP variables and the user's `templates`. A template overrides any other value.
pub(crate) fn chosen_variables(
    (topology, plan, task): (&Topology, &Plan, &Task),
    openmp: OpenMp,
    (templates, placeholders): (&[Template], &Placeholders),
    inherited: Lookup,
) -> Variables {
    let mut chosen = Variables::default();
    let values = templates
        .iter()
        .map(|template| (template.name().to_owned(), template.value(placeholders)));
    chosen.set.extend(values);
    let mut variables = thread_variables(
        topology,
        &plan.job,
        task,
        host_tasks(plan, task),
        openmp,
        |name| chosen.set.get(name).cloned().or_else(|| inherited(name)),
    );
    variables.extend(chosen);
    variables
}

/// The variables for a task's CPUs, memory and devices. `job` decides which GPUs it sees.
pub(crate) fn place_variables(
    topology: &Topology,
    plan: &Plan,
    job: &JobSpec,
    task: &Task,
    inherited: Lookup,
) -> Variables {
    let cpus = task.cpus.as_ref().map(ToString::to_string);
    let layout = plan.layout(task.host);
    let layout = layout.and_then(|layout| serde_json::to_string(&layout.part_of(task)).ok());
    let place = [
        ("PINFOLD_RANK", task.rank.to_string()),
        (TASKS, plan.job_tasks().to_string()),
        (LOCAL_RANK, task.local_rank.to_string()),
        (TASK_CPUS, cpus.unwrap_or_default()),
        ("PINFOLD_TASK_NODES", task.memory.nodes.to_string()),
        (LAYOUT, layout.unwrap_or_default()),
    ];
    let mut variables = resource_variables(topology, job, task, host_tasks(plan, task), inherited);
    variables
        .set
        .extend(place.map(|(name, value)| (name.to_owned(), value)));
    variables
}
