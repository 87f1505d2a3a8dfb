//! The flags that choose the kernel to place on, real or simulated.

use std::ffi::OsString;
use std::io::{self, Write};
use std::sync::Arc;

use clap::ValueEnum;
use pinfold::kernel::{Call, Errno};
use pinfold::settings::BackendChoice;
use pinfold::{Backend, BackendError, Devices, Report, Sim};

use crate::error::{Error, Result, note};
use crate::output::Output;
use crate::{settings, source};

#[derive(clap::Args)]
#[command(next_help_heading = "Simulation")]
pub(crate) struct BackendArgs {
    /// The kernel to place on [default: the setting, or this machine's]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    backend: Option<Kind>,
    #[arg(short = 't', long, value_name = "SOURCE", help = source::HELP)]
    topology: Option<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// This machine's
    #[value(alias = "auto")]
    Linux,
    /// Start nothing, and print the calls that would be made on the machine of -t
    Sim,
}

impl BackendArgs {
    /// The backend, and the same as a simulator if it is one.
    pub(crate) fn choose(&self) -> Result<(Arc<dyn Backend>, Option<Sim>)> {
        let simulated = match self.backend {
            Some(kind) => matches!(kind, Kind::Sim),
            None => settings::get().backend == BackendChoice::Sim,
        };
        if !simulated && self.topology.is_some() {
            return Err(Error::input(
                "tasks can only be placed on this machine; add --backend sim to try the one of -t",
            ));
        }
        if !simulated {
            return Ok((pinfold::native_backend(), None));
        }
        let named = || settings::get().topology.as_ref().map(OsString::from);
        let sim = Sim::new(source::load(
            self.topology.clone().or_else(named).as_ref(),
            Devices::Read,
        )?);
        Ok((Arc::new(sim.clone()), Some(sim)))
    }
}

/// The backend that the settings name.
pub(crate) fn of_settings() -> Result<Arc<dyn Backend>> {
    Ok(match settings::get().backend {
        BackendChoice::Sim => Arc::new(Sim::new(source::load(None, Devices::Read)?)),
        _ => pinfold::native_backend(),
    })
}

/// Prints the calls that would have changed something, under a line that says they were not made.
pub(crate) fn print_calls(sim: &Sim, out: &mut Output) -> io::Result<()> {
    writeln!(
        out,
        "# simulated: nothing was started, and none of these calls was made"
    )?;
    let mut changes = sim
        .take_calls()
        .into_iter()
        .filter(|logged| logged.call.changes_state());
    changes.try_for_each(|logged| writeln!(out, "{logged}"))
}

/// Tells the user what a task did not get, or may not have.
pub(crate) fn show_doubts(rank: u32, report: &Report) {
    for (part, outcome) in report.doubts() {
        note(format_args!("rank {rank}: {part} {outcome}"));
    }
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        match error {
            BackendError::Environment { .. } => Self::input(error),
            _ => Self::refused(error),
        }
    }
}

/// As `From`, for the start of `program`, whose failure to exec has statuses of its own.
pub(crate) fn start_error(error: BackendError, program: &OsString) -> Error {
    match error {
        BackendError::Os(os) if os.call == Call::Exec => {
            let kind = match os.errno {
                Errno::ENOENT => io::ErrorKind::NotFound,
                _ => io::ErrorKind::Other,
            };
            Error::Program {
                program: program.into(),
                source: io::Error::new(kind, os.errno.to_string()),
            }
        }
        error => error.into(),
    }
}
