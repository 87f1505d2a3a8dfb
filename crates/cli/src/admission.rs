//! What the commands that use a ledger have in common.

use std::ffi::CString;
use std::path::PathBuf;

use pinfold::Linux;
use pinfold::ledger_file::{KEEPER, LedgerFile};
use pinfold::settings::Origin;

use crate::error::{Error, Result};
use crate::messages::note;
use crate::settings;

#[derive(clap::Args)]
#[command(next_help_heading = "Other jobs")]
pub(crate) struct AdmitArgs {
    /// If other jobs leave no room, wait in a queue
    #[arg(long, conflicts_with = "share")]
    pub(crate) wait: bool,
    /// Bypass the ledger: ignore other jobs, and hold no CPUs against them
    #[arg(long)]
    pub(crate) share: bool,
    #[command(flatten)]
    pub(crate) ledger: LedgerArgs,
}

#[derive(Default, clap::Args)]
pub(crate) struct LedgerArgs {
    /// Use a private ledger [default: the machine's, in /dev/shm]
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
}

impl LedgerArgs {
    pub(crate) fn for_this_machine(&self) -> LedgerFile {
        let named = settings::flag_or(&self.ledger, "ledger", &settings::get().ledger);
        named.map_or_else(LedgerFile::machine, LedgerFile::at)
    }

    /// The ledger, for a command that may work on another machine by `-t` or on the simulator.
    /// Such a machine must not use the ledger of real jobs: the default, or that of a settings
    /// file.
    pub(crate) fn for_source(&self, has_source: bool) -> Result<LedgerFile> {
        let file = self.for_this_machine();
        let from_a_file = self.ledger.is_none()
            && matches!(settings::get().origin_of("ledger"), Origin::File { .. });
        if (from_a_file || file.is_machine_wide()) && (has_source || settings::is_simulated()) {
            settings::mark_used("backend");
            let problem = "a machine given by -t or a simulated machine needs a private ledger: \
                           name one with --ledger";
            return Err(Error::input(problem).cite_settings(&["backend", "ledger"]));
        }
        Ok(file)
    }
}

/// Forks a keeper that runs `keep`, which returns when the grant's processes have ended.
///
/// Jobs in other PID namespaces cannot see those processes. They can see the keeper end.
pub(crate) fn keep_in_the_background<T>(mut grant: T, keep: impl FnOnce(&mut T, &Linux)) {
    let linux = Linux::new();
    match linux.fork() {
        Ok(Some(_)) => std::mem::forget(grant),
        Ok(None) => {
            name_this_process_keeper();
            let _ = linux.detach();
            keep(&mut grant, &linux);
        }
        Err(error) => note(format_args!(
            "jobs in other PID namespaces will not see this grant end: {error}"
        )),
    }
}

pub(crate) fn name_this_process_keeper() {
    let _ = CString::new(KEEPER).map(|name| nix::sys::prctl::set_name(&name));
}
