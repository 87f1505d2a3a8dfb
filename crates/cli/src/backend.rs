//! The flags that choose the backend: Linux or the simulator.

use std::ffi::OsString;
use std::io::{self, Write};
use std::sync::Arc;

use clap::ValueEnum;
use pinfold::{Backend, Devices, Sim};

use crate::error::{Error, Result};
use crate::output::Output;
use crate::{settings, source};

#[derive(clap::Args)]
#[command(next_help_heading = "Simulation")]
pub(crate) struct BackendArgs {
    /// Apply the plan to Linux or to the simulator [default: the backend setting, or linux]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    backend: Option<Kind>,
    #[arg(short = 't', long, value_name = "SOURCE", help = source::HELP)]
    topology: Option<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// This machine's kernel
    #[value(alias = "auto")]
    Linux,
    /// Start nothing, and print the calls that would be made on the machine that -t names
    Sim,
}

impl BackendArgs {
    /// The backend. If it is the simulator, also a handle from which to read its calls.
    pub(crate) fn choose(&self) -> Result<(Arc<dyn Backend>, Option<Sim>)> {
        let simulated = match self.backend {
            Some(kind) => matches!(kind, Kind::Sim),
            None => settings::is_simulated(),
        };
        if !simulated && self.topology.is_some() {
            return Err(Error::input(
                "-t needs --backend sim, since real tasks can only be placed on this machine",
            ));
        }
        if !simulated {
            return Ok((pinfold::native_backend(), None));
        }
        let sim = Sim::new(source::load_simulated(
            self.topology.as_ref(),
            Devices::Read,
        )?);
        Ok((Arc::new(sim.clone()), Some(sim)))
    }
}

/// The backend that the settings name.
pub(crate) fn from_settings() -> Result<Arc<dyn Backend>> {
    Ok(match settings::is_simulated() {
        true => Arc::new(Sim::new(source::load_simulated(None, Devices::Read)?)),
        false => pinfold::native_backend(),
    })
}

/// Prints the simulated system calls that change state.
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
