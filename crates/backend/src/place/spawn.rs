//! Placing a child before it execs.

use std::process::Command;

use super::attach::Target;
use super::verify::{self, enforce};
use crate::kernel::{Call, Errno, OsError, Process, Setup, SetupStep};
use crate::{Backend, BackendError, Child, Outcome, Part, Placement, Report};

pub(super) fn spawn(
    backend: &dyn Backend,
    placement: &Placement,
    command: Command,
) -> Result<Child, BackendError> {
    Child::start(|| start(backend, placement, command))
}

fn start(
    backend: &dyn Backend,
    placement: &Placement,
    command: Command,
) -> Result<(Box<dyn Process>, Report), BackendError> {
    let target = Target::thawed(placement)?;
    let required = !placement.best_effort;
    let policy = placement.policy();
    let allowed = policy
        .as_ref()
        .and_then(|_| target.allowed_nodes(backend, &Outcome::Applied));
    let setup = Setup {
        die_with_parent: placement.die_with_parent,
        cgroups: target.destination.as_ref().map(|destination| SetupStep {
            value: destination.cgroups.clone(),
            required,
        }),
        cpus: target
            .cpus
            .clone()
            .map(|value| SetupStep { value, required }),
        memory: policy.map(|value| SetupStep {
            required: required && !verify::changes_nothing(&value, allowed.as_ref()),
            value,
        }),
    };
    let started = backend.start(command, &setup)?;

    let mut report = Report::new(backend.is_simulated());
    if let Some(joined) = started.cgroups {
        let verdict = joined.map_or_else(verify::not_granted, |()| Ok(Outcome::Applied));
        report.cgroup = enforce(placement, Part::Cgroup, verdict)?;
    }
    if let Some((asked, readback)) = setup.cpus.zip(started.cpus) {
        report.cpus = enforce(
            placement,
            Part::Cpus,
            verify::cpus(backend, &asked.value, readback),
        )?;
    }
    if let Some((asked, readback)) = setup.memory.zip(started.memory) {
        let allowed = match report.cgroup {
            Outcome::Dropped(_) => backend.allowed_nodes().ok(),
            _ => allowed,
        };
        let verdict = verify::memory(&asked.value, allowed.as_ref(), readback);
        report.memory = enforce(placement, Part::Memory, verdict)?;
    }
    let process = started
        .process
        .ok_or_else(|| OsError::new(Call::Fork, "", Errno::ESRCH))?;
    Ok((process, report))
}
