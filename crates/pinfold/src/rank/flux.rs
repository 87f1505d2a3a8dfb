//! Finding the facts about a Flux job that its variables leave out.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use pinfold_launchers::{FluxJob, Launcher, TaskMap};

use super::process::{Process, read};
use super::{Error, Note};
use crate::environment::Lookup;

pub(super) fn job(variable: Lookup, notes: &mut Vec<Note>) -> Result<FluxJob, Error> {
    let is_rank_of = |launcher: Launcher| variable(launcher.variables()[0]).is_some();
    let mut job = FluxJob::default();
    if !is_rank_of(Launcher::Flux) {
        return Ok(job);
    }
    if Launcher::MPI.into_iter().any(is_rank_of) {
        job.under_mpi = started_with_mpi_rank(variable);
    }
    if job.under_mpi != Some(false) && FluxJob::needs_task_map(variable) {
        job.task_map = task_map(variable)?;
        notes.extend(job.task_map.is_none().then_some(Note::NoTaskMap));
    }
    Ok(job)
}

/// Whether the task that Flux started already had this process's MPI variables, so that Flux runs
/// inside the MPI job. `None` if that task is not an ancestor.
fn started_with_mpi_rank(variable: Lookup) -> Option<bool> {
    let mut task = None;
    for process in Process::ancestors() {
        if read(process.pid, "comm").trim_end().ends_with("flux-shell") {
            let mut names = Launcher::MPI.into_iter().flat_map(Launcher::variables);
            let had_all = |task: Process| names.all(|name| task.variable(name) == variable(name));
            return Some(task.is_none_or(had_all));
        }
        task = Some(process);
    }
    None
}

/// Asks `flux` for the task map, which no variable holds. If there is no `flux`, as in a container,
/// every rank of the host goes without the map and they still agree. Any other failure may hit only
/// this rank, so it is an error.
fn task_map(variable: Lookup) -> Result<Option<TaskMap>, Error> {
    let Some(job) = variable("FLUX_JOB_ID") else {
        return Ok(None);
    };
    let mut flux = Command::new("flux");
    flux.args(["job", "taskmap", &job]).stdin(Stdio::null());
    flux.envs(variable("PATH").map(|path| ("PATH", path)));
    let output = match flux.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        output => output.map_err(|error| Error::TaskMap(error.to_string()))?,
    };
    let map = TaskMap::parse(&String::from_utf8_lossy(&output.stdout));
    let failure = || match String::from_utf8_lossy(&output.stderr).trim() {
        "" => "it printed none".to_owned(),
        message => message.to_owned(),
    };
    map.map(Some).ok_or_else(|| Error::TaskMap(failure()))
}
