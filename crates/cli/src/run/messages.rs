//! What `run` tells its user of the library's events and errors, with the flags that would help.

use pinfold::ledger_file::LedgerFileError;
use pinfold::run::Event;
use pinfold::settings::Verbosity;

use crate::error::{Error, note, with_causes};
use crate::ledger;
use crate::settings::tell;

pub(crate) fn tell_event(event: Event) {
    match event {
        Event::Waiting(why) => ledger::tell_waiting(why),
        Event::Damaged(entries) => ledger::report(entries),
        Event::Unlisted(error) => note(format_args!(
            "the job runs outside the ledger: {}",
            with_causes(error)
        )),
        Event::Throttled { cpus, quota } => tell(
            Verbosity::Normal,
            format_args!(
                "the job has {cpus} CPUs, but a cgroup's quota gives it the time of {quota:.2}"
            ),
        ),
        Event::Immovable(error) => note(format_args!(
            "the job keeps its CPUs, since it cannot be moved: {error}"
        )),
        Event::OutOfMemory { kills, limit } => {
            let processes = if kills == 1 { "process" } else { "processes" };
            note(format_args!(
                "out of memory: the kernel killed {kills} {processes} of the job, whose --memory-limit is {limit}"
            ));
        }
        _ => {}
    }
}

impl From<pinfold::Error> for Error {
    fn from(error: pinfold::Error) -> Self {
        match error {
            pinfold::Error::Refused(refusal) => refusal.into(),
            pinfold::Error::Backend(error) => error.into(),
            pinfold::Error::Ledger(error) => with_advice(error),
            pinfold::Error::Unconfined(_) => Self::input(format!("{error}: add --cgroup")),
            error => Self::input(error),
        }
    }
}

fn with_advice(error: LedgerFileError) -> Error {
    match error {
        LedgerFileError::NoRoom { .. } => Error::refused(format!(
            "{error}\nadd --wait to queue, or --share to run on top of them"
        )),
        LedgerFileError::KeptByOuter { .. } => Error::refused(format!(
            "{error}\ngive the outer job a size, and this one gets a part of it"
        )),
        LedgerFileError::Io { ref source, .. } => Error::input(format!(
            "{error}: {source}\nname another with --ledger, or add --share to run without one"
        )),
        error => error.into(),
    }
}
