//! The library's errors and panics as `pinfold.Error`, and its notes as warnings.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinfold::ledger::LedgerError;
use pinfold::ledger_file::LedgerFileError;
use pinfold::strings::{panic_message, with_causes};
use pinfold::{ErrorKind, Refusal, rank};
use pyo3::prelude::*;

use crate::values::to_python;

const CLASSES: &str = "pinfold._errors";

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// An exception on its way to Python.
pub(crate) struct Failure(PyErr);

impl Failure {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self::raise(kind, message.to_string(), None)
    }

    pub(crate) fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Adds lines to the message, if the exception is a `pinfold.Error`.
    pub(crate) fn with_lines(self, lines: impl Iterator<Item = String>) -> Self {
        let add = |py: Python| {
            let arguments = (self.0.value(py), Vec::from_iter(lines));
            (py.import(CLASSES)?.call_method1("add_lines", arguments)).map(drop)
        };
        Python::attach(add).map_or_else(Self, |()| self)
    }

    fn of(error: &dyn std::error::Error, kind: ErrorKind, refusal: Option<&Refusal>) -> Self {
        // An invalid job has no details or suggestions, so it raises a plain `Error`.
        let refusal = refusal.filter(|_| kind != ErrorKind::InvalidInput);
        Self::raise(kind, with_causes(error), refusal)
    }

    fn raise(kind: ErrorKind, message: String, refusal: Option<&Refusal>) -> Self {
        let make = |py: Python| {
            let (classes, kind) = (py.import(CLASSES)?, kind.as_str());
            let exception = match refusal {
                None => classes.call_method1("Error", (message, kind))?,
                Some(refusal) => {
                    classes.call_method1("Refusal", (message, kind, to_python(py, refusal)?))?
                }
            };
            Ok(PyErr::from_value(exception))
        };
        Self(Python::attach(make).unwrap_or_else(|error| error))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::of(&refusal, refusal.kind(), Some(&refusal))
    }
}

impl From<LedgerFileError> for Failure {
    fn from(error: LedgerFileError) -> Self {
        let refusal = match &error {
            LedgerFileError::NoRoom { refusal, .. }
            | LedgerFileError::KeptByOuter { refusal, .. }
            | LedgerFileError::Ledger(LedgerError::Refused(refusal)) => Some(refusal),
            _ => None,
        };
        Self::of(&error, error.kind(), refusal)
    }
}

impl From<rank::Error> for Failure {
    fn from(error: rank::Error) -> Self {
        match error {
            rank::Error::Refused(refusal) => refusal.into(),
            error => Self::of(&error, error.kind(), None),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::of(&error, error.kind().into(), None)
    }
}

macro_rules! plain_errors {
    ($($error:ty,)*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Self::of(&error, error.kind(), None)
            }
        }
    )*};
}

plain_errors! {
    pinfold::BackendError,
    pinfold::audit::AuditError,
    pinfold::job::FileError,
    pinfold::job::JobError,
    pinfold::kernel::Errno,
    pinfold::kernel::OsError,
    pinfold::launchers::VisibilityError,
    pinfold::machine::LoadError,
    pinfold::machine::LocationError,
    pinfold::machine::TopologyError,
    pinfold::settings::SettingsError,
}

/// Runs a call into the library, and turns a panic into `pinfold.Error`. PyO3 would raise a
/// `BaseException`, which passes through `except Exception` and kills a pool's worker.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(Failure::new(ErrorKind::System, panic_message(panic))))
}

/// Panics, so that a test can check that this build unwinds.
#[pyfunction]
pub(crate) fn panic(message: &str) -> Result<()> {
    guarded(|| panic!("{message}"))
}

/// Issues a `PlacementWarning`. Fails if the program has turned warnings into errors.
pub(crate) fn warn(py: Python, note: impl Display) -> PyResult<()> {
    let classes = py.import(CLASSES)?;
    classes.call_method1("warn", (note.to_string(),)).map(drop)
}
