//! The JSON form of an error, for `--format json`.

use std::io;

use pinfold::audit::AuditError;
use pinfold::launchers::{FlagError, LaunchRefusal};
use pinfold::ledger::LedgerError;
use pinfold::ledger_file::LedgerFileError;
use pinfold::machine::LoadError;
use pinfold::plan::{Reason, Suggestion};
use pinfold::settings::SettingsError;
use pinfold::{BackendError, ErrorKind, Refusal};
use serde::Serialize;

use crate::error::{Error, Status};

#[derive(Serialize)]
pub(crate) struct Document<'a> {
    error: Body<'a>,
}

/// For a job that the planner refuses, this reads back as a [`Refusal`].
#[derive(Serialize)]
struct Body<'a> {
    kind: ErrorKind,
    message: &'a str,
    #[serde(flatten)]
    refusal: Option<Refused<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Refused<'a> {
    ByPlanner {
        reason: &'a Reason,
        suggestions: &'a [Suggestion],
    },
    ByLauncher {
        reason: &'a LaunchRefusal,
        suggestions: [Suggestion; 0],
    },
}

type Cause = dyn std::error::Error + 'static;

impl<'a> Document<'a> {
    pub(crate) fn new(error: &'a Error) -> Self {
        let default_kind = match error.status {
            Status::Refused => ErrorKind::DoesNotFit,
            _ => ErrorKind::InvalidInput,
        };
        let error = Body {
            kind: kind(&*error.cause).unwrap_or(default_kind),
            message: &error.message,
            refusal: refusal(&*error.cause),
        };
        Self { error }
    }
}

/// The kind that the library gives this error, if it is one of the library's.
fn kind(cause: &Cause) -> Option<ErrorKind> {
    let of_io = |error: &io::Error| error.kind().into();
    (cause.downcast_ref().map(of_io))
        .or_else(|| cause.downcast_ref().map(AuditError::kind))
        .or_else(|| cause.downcast_ref().map(BackendError::kind))
        .or_else(|| cause.downcast_ref().map(FlagError::kind))
        .or_else(|| cause.downcast_ref().map(LaunchRefusal::kind))
        .or_else(|| cause.downcast_ref().map(LedgerFileError::kind))
        .or_else(|| cause.downcast_ref().map(LoadError::kind))
        .or_else(|| cause.downcast_ref().map(pinfold::Error::kind))
        .or_else(|| cause.downcast_ref().map(Refusal::kind))
        .or_else(|| cause.downcast_ref().map(SettingsError::kind))
}

fn refusal(cause: &Cause) -> Option<Refused<'_>> {
    if let Some(reason) = cause.downcast_ref() {
        let suggestions = [];
        return Some(Refused::ByLauncher {
            reason,
            suggestions,
        });
    }
    let refusal = match cause.downcast_ref() {
        Some(
            LedgerFileError::NoRoom { refusal, .. }
            | LedgerFileError::KeptByOuter { refusal, .. }
            | LedgerFileError::Ledger(LedgerError::Refused(refusal)),
        ) => refusal,
        _ => cause.downcast_ref::<Refusal>()?,
    };
    Some(Refused::ByPlanner {
        reason: &refusal.reason,
        suggestions: &refusal.suggestions,
    })
}

/// Whether the command line has `--format json`, even if it does not parse.
pub(crate) fn is_asked_for() -> bool {
    let words = std::env::args_os().take_while(|word| word != "--");
    let words = Vec::from_iter(words);
    words.windows(2).any(|pair| {
        pair[0] == "--format" && pair[1].eq_ignore_ascii_case("json")
            || pair[1].eq_ignore_ascii_case("--format=json")
    })
}
