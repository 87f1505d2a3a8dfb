//! Gives each error of the library its exit status, advice on flags, and the settings behind it.

use pinfold::job::{Binding, NodeChoice};
use pinfold::launchers::LaunchRefusal;
use pinfold::ledger::LedgerError;
use pinfold::ledger_file::LedgerFileError;
use pinfold::place::{Part, Shortfall};
use pinfold::plan::{LayoutError, Obstacle, Reason};
use pinfold::{BackendError, ErrorKind, Refusal, rank};

use crate::error::Error;
use crate::settings;

/// The settings that can cause a refusal whose message does not name them.
fn settings_behind(reason: &Reason) -> &'static [&'static str] {
    let settings = settings::get();
    match reason {
        Reason::OnHost { reason, .. } => settings_behind(reason),
        Reason::TooFewCpus { unusable, .. } | Reason::UnusableCpus { unusable, .. }
            if unusable.iter().any(|(why, _)| *why == Obstacle::Reserved) =>
        {
            &["reserve"]
        }
        Reason::TooFewMillicpus { .. } | Reason::NotInOne { .. } | Reason::RolesTooLarge { .. } => {
            &["reserve"]
        }
        Reason::NoSuchLevel(level) if settings.bind == Some(Binding::To(*level)) => &["bind"],
        Reason::UnusableNodes { .. } => &["mem_policy"],
        Reason::TooLittleMemory { .. } if settings.mem_policy.nodes != NodeChoice::Own => {
            &["mem_policy"]
        }
        Reason::Layout(LayoutError::NoRoomForBanks { .. }) => {
            &["bank_count", "bank_buffers", "bank_buffer_size"]
        }
        _ => &[],
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let settings = settings_behind(&refusal.reason);
        match *refusal.reason {
            Reason::Invalid(_) | Reason::NoSuchLocation { .. } => Self::input(refusal),
            _ => Self::refused(refusal).cite_settings(settings),
        }
    }
}

impl From<LaunchRefusal> for Error {
    fn from(refusal: LaunchRefusal) -> Self {
        match refusal {
            LaunchRefusal::Site(_) => {
                Self::input(refusal).cite_settings(&["slurm_conf", "gres_conf"])
            }
            _ => Self::refused(refusal),
        }
    }
}

/// The part of a placement that the kernel did not grant, and why.
fn not_granted(error: &BackendError) -> Option<(Part, &Shortfall)> {
    match error {
        BackendError::InProcess { cause, .. } => not_granted(cause),
        BackendError::NotGranted { part, shortfall } => Some((*part, shortfall)),
        _ => None,
    }
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        match not_granted(&error) {
            Some((_, Shortfall::AlreadyRunning)) => {
                Self::refused(error).cite_settings(&["mem_policy"]).hint(
                    "add --best-effort to pin the process anyway, and --move-pages to move its \
                     memory to those nodes",
                )
            }
            Some((Part::Memory, _)) => Self::refused(error).cite_settings(&["mem_policy"]),
            _ if matches!(error, BackendError::Environment { .. }) => Self::input(error),
            _ => Self::refused(error),
        }
    }
}

impl From<LedgerFileError> for Error {
    fn from(error: LedgerFileError) -> Self {
        match error {
            LedgerFileError::Ledger(LedgerError::Refused(refusal)) => refusal.into(),
            LedgerFileError::NoRoom { ref refusal, .. }
            | LedgerFileError::KeptByOuter { ref refusal, .. } => {
                let settings = settings_behind(&refusal.reason);
                Self::refused(error).cite_settings(settings)
            }
            LedgerFileError::NotYours { .. } | LedgerFileError::Ledger(_) => Self::refused(error),
            _ if error.is_ledger_unusable() => Self::input(error).cite_settings(&["ledger"]),
            _ => Self::input(error),
        }
    }
}

/// The errors of `run` and `pin`, which both have `--wait`, `--share` and `--ledger`.
impl From<pinfold::Error> for Error {
    fn from(error: pinfold::Error) -> Self {
        use ErrorKind::{DoesNotFit, InUse, PermissionDenied, Unsupported};
        match error {
            pinfold::Error::Refused(refusal) => refusal.into(),
            pinfold::Error::Backend(error) => error.into(),
            pinfold::Error::Ledger(error) => with_ledger_advice(error),
            pinfold::Error::Unconfined(_) => Self::input(format!("{error}: add --cgroup")),
            pinfold::Error::Pin(ref cause)
                if matches!(
                    cause.kind(),
                    PermissionDenied | DoesNotFit | InUse | Unsupported
                ) =>
            {
                Self::refused(error)
            }
            error => Self::input(error),
        }
    }
}

fn with_ledger_advice(error: LedgerFileError) -> Error {
    let advice = match error {
        LedgerFileError::NoRoom { .. } => "add --wait to queue, or --share to ignore them",
        LedgerFileError::KeptByOuter { .. } => {
            "give the outer job a size, and this job will get a part of its CPUs"
        }
        LedgerFileError::Io { .. } => {
            "name another ledger with --ledger, or add --share to run without one"
        }
        _ => return error.into(),
    };
    Error::from(error).hint(advice)
}

impl From<rank::Error> for Error {
    fn from(error: rank::Error) -> Self {
        match error {
            rank::Error::Refused(refusal) => refusal.into(),
            rank::Error::Launch(refusal) => refusal.into(),
            error => Self::refused(error),
        }
    }
}
