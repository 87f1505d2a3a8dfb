//! What a task is told about its place.

use pinfold_placement::Task;

/// The variables for one task of a job of `tasks` tasks, ready for [`Command::envs`].
///
/// | variable | value |
/// | --- | --- |
/// | `PINFOLD_RANK` | its number in the job, from 0 |
/// | `PINFOLD_TASKS` | how many tasks the job has |
/// | `PINFOLD_LOCAL_RANK` | its number on its host |
/// | `PINFOLD_TASK_CPUS` | its planned CPUs; empty for an unbound task |
/// | `PINFOLD_TASK_NODES` | the nodes that its memory should come from |
///
/// [`Command::envs`]: std::process::Command::envs
pub fn environment(task: &Task, tasks: usize) -> Vec<(String, String)> {
    let cpus = task.cpus.as_ref().map(ToString::to_string);
    let variables = [
        ("PINFOLD_RANK", task.rank.to_string()),
        ("PINFOLD_TASKS", tasks.to_string()),
        ("PINFOLD_LOCAL_RANK", task.local_rank.to_string()),
        ("PINFOLD_TASK_CPUS", cpus.unwrap_or_default()),
        ("PINFOLD_TASK_NODES", task.memory.nodes.to_string()),
    ];
    variables
        .map(|(name, value)| (name.to_owned(), value))
        .into()
}
