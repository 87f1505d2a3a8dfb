//! What the command tells its user on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use pinfold::job::Runs;
use pinfold::ledger_file::{Damage, LedgerFileError};
use pinfold::machine::DeviceId;
use pinfold::picture::gpu_name;
use pinfold::run::Event;
use pinfold::settings::Verbosity;
use pinfold::{JobSpec, Plan, Report, Task, Topology};

use crate::settings;

/// Prints a message at any verbosity. Unlike `eprintln!`, it cannot panic. It makes one `write`, so
/// the messages of several ranks do not mix.
pub(crate) fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("pinfold: {message}\n").as_bytes());
}

/// Prints a message if the user has asked for at least this verbosity.
pub(crate) fn tell(verbosity: Verbosity, message: impl Display) {
    if settings::get().verbosity >= verbosity {
        note(message);
    }
}

/// Such as `bind = "l3" is set in PINFOLD_BIND`, if this command has used the setting `name`.
pub(crate) fn setting_origin(name: &str) -> Option<String> {
    settings::used(name).and(settings::get().cite(name))
}

/// Reports where a plan departs from its job.
pub(crate) fn show_notes(plan: &Plan) {
    plan.notes.iter().for_each(note);
}

/// Reports the number of tasks, if only the number of GPUs decided it. `job` is as it was asked
/// for, since a ledger writes the number into the plan's own job.
pub(crate) fn show_task_count(job: &JobSpec, plan: &Plan) {
    let is_counted =
        job.tasks.is_some() || job.tasks_per_host != Runs::default() || !job.cpu_list.is_empty();
    if let (Some(gpus), false) = (job.gpus, is_counted) {
        let tasks = plan.tasks.len();
        let [s, gs] = [tasks, gpus as usize].map(|count| if count == 1 { "" } else { "s" });
        let count = format!("starting {tasks} task{s} with {gpus} GPU{gs} each");
        tell(Verbosity::Normal, count + "; -n sets the number of tasks");
    }
}

/// Reports what the kernel did not grant to a task or did not confirm, and with `-v` its placement.
pub(crate) fn show_placement(topology: &Topology, task: &Task, report: &Report) {
    let Task { rank, memory, .. } = task;
    for (part, outcome) in report.warnings() {
        note(format_args!("rank {rank}: {part} {outcome}"));
    }
    let cpus = (task.cpus.as_ref()).map_or("unbound".to_owned(), |cpus| format!("CPUs {cpus}"));
    let devices = list_devices(topology, task.devices.iter().map(|device| device.id()));
    tell(
        Verbosity::Verbose,
        format_args!("rank {rank}: {cpus}, memory {memory}{devices}"),
    );
}

/// Each device after a comma, as in `, GPU 0 (NVIDIA, 0000:13:00.0)`.
pub(crate) fn list_devices(topology: &Topology, devices: impl Iterator<Item = DeviceId>) -> String {
    String::from_iter(devices.map(|device| format!(", {}", gpu_name(topology, device))))
}

pub(crate) fn show_waiting(why: &LedgerFileError) {
    tell(Verbosity::Normal, format_args!("waiting: {why}"));
}

/// Reports damaged entries of a ledger. Any user can create any number of them, so it names five.
pub(crate) fn show_damage(entries: &[Damage]) {
    let (named, rest) = entries.split_at(entries.len().min(5));
    named.iter().for_each(note);
    if !rest.is_empty() {
        note(format_args!(
            "{} more entries are damaged; `pinfold ledger show --format json` lists them",
            rest.len()
        ));
    }
}

/// Reports an event of `run` or `pin`.
pub(crate) fn show_event(event: Event) {
    match event {
        Event::Waiting(why) => show_waiting(why),
        Event::Damaged(entries) => show_damage(entries),
        Event::LedgerUnusable(error) => {
            let problem = pinfold::strings::with_causes(error);
            let origin = setting_origin("ledger").map_or(String::new(), |line| format!("\n{line}"));
            note(format_args!(
                "the job runs outside the ledger: {problem}{origin}"
            ));
        }
        Event::Throttled { cpus, quota } => tell(
            Verbosity::Normal,
            format_args!(
                "the job has {cpus} CPUs, but a cgroup's quota gives it the time of {quota:.2}"
            ),
        ),
        Event::DroppedLimit(key) => note(format_args!("dropped {key}, which needs a cgroup")),
        Event::Immovable(error) => note(format_args!(
            "the job keeps its CPUs, since it cannot be moved: {error}"
        )),
        Event::OutOfMemory { kills, limit } => {
            let processes = if kills == 1 { "process" } else { "processes" };
            note(format_args!(
                "out of memory: the kernel killed {kills} {processes} of the job, whose \
                 --memory-limit is {limit}"
            ));
        }
        _ => {}
    }
}
