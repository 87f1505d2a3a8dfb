//! Errors, and the guard that every entry point runs under.

use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinfold::job::FileError;
use pinfold::launchers::VisibilityError;
use pinfold::ledger::LedgerError;
use pinfold::ledger_file::LedgerFileError;
use pinfold::machine::LoadError;
use pinfold::strings::{panic_message, with_causes};
use pinfold::{BackendError, ErrorKind, Refusal};

use self::pinfold_status::*;
use crate::arguments::store;

pub(crate) type Result<T> = std::result::Result<T, pinfold_error>;

/// Success, or the kind of an error. The numbers never change. A later release may add some: treat
/// those as `PINFOLD_SYSTEM`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum pinfold_status {
    /// No error.
    PINFOLD_OK = 0,
    /// An argument, or a file that it names, is invalid.
    PINFOLD_INVALID_INPUT = 1,
    /// There are too few CPUs or devices, or too little memory.
    PINFOLD_DOES_NOT_FIT = 2,
    /// A job, process or file is not there.
    PINFOLD_NOT_FOUND = 3,
    /// The name is taken.
    PINFOLD_ALREADY_EXISTS = 4,
    /// Something else holds it for now.
    PINFOLD_IN_USE = 5,
    /// The caller lacks the permission.
    PINFOLD_PERMISSION_DENIED = 6,
    /// This kernel or machine cannot do it.
    PINFOLD_UNSUPPORTED = 7,
    /// The kernel gave something other than what was asked for.
    PINFOLD_NOT_GRANTED = 8,
    /// A wait or a search reached its limit.
    PINFOLD_TIMED_OUT = 9,
    /// Any other failure of the system, or a bug in pinfold.
    PINFOLD_SYSTEM = 10,
}

impl From<ErrorKind> for pinfold_status {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput => PINFOLD_INVALID_INPUT,
            ErrorKind::DoesNotFit => PINFOLD_DOES_NOT_FIT,
            ErrorKind::NotFound => PINFOLD_NOT_FOUND,
            ErrorKind::AlreadyExists => PINFOLD_ALREADY_EXISTS,
            ErrorKind::InUse => PINFOLD_IN_USE,
            ErrorKind::PermissionDenied => PINFOLD_PERMISSION_DENIED,
            ErrorKind::Unsupported => PINFOLD_UNSUPPORTED,
            ErrorKind::NotGranted => PINFOLD_NOT_GRANTED,
            ErrorKind::TimedOut => PINFOLD_TIMED_OUT,
            _ => PINFOLD_SYSTEM,
        }
    }
}

/// Why a call failed.
#[derive(Debug)]
pub struct pinfold_error {
    kind: pinfold_status,
    message: CString,
}

impl pinfold_error {
    pub(crate) fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        // A message can quote a file that has a NUL in it.
        let message = message.as_ref().replace('\0', "\\0");
        Self {
            kind: kind.into(),
            message: CString::new(message).unwrap_or_default(),
        }
    }

    pub(crate) fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }
}

macro_rules! convert {
    ($($source:ty),*) => {$(
        impl From<$source> for pinfold_error {
            fn from(error: $source) -> Self {
                Self::new(error.kind(), with_causes(&error))
            }
        }
    )*};
}

convert!(
    BackendError,
    FileError,
    LedgerError,
    LedgerFileError,
    LoadError,
    Refusal,
    VisibilityError
);

/// Runs the body of an entry point, and stores its failure or its panic in `error`.
unsafe fn guard<T>(
    error: *mut *mut pinfold_error,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, pinfold_status> {
    // Unwinding is safe: the only mutable state behind a handle is a ledger or a simulator, and
    // each has its own lock.
    let result = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(pinfold_error::new(ErrorKind::System, panic_message(panic))));
    result.map_err(|failure| {
        let kind = failure.kind;
        // SAFETY: the crate's contract.
        unsafe { store(error, || Box::into_raw(Box::new(failure))) };
        kind
    })
}

/// Runs an entry point that returns a status.
pub(crate) unsafe fn status(
    error: *mut *mut pinfold_error,
    body: impl FnOnce() -> Result<()>,
) -> pinfold_status {
    // SAFETY: the crate's contract.
    unsafe { guard(error, body) }.err().unwrap_or(PINFOLD_OK)
}

/// Runs an entry point that returns a new handle.
pub(crate) unsafe fn new_handle<T>(
    error: *mut *mut pinfold_error,
    body: impl FnOnce() -> Result<T>,
) -> Option<Box<T>> {
    // SAFETY: the crate's contract.
    unsafe { guard(error, body) }.ok().map(Box::new)
}

/// Frees a handle. A panic is discarded, since a `_free` function has no way to report it.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
}

/// The error's kind; `PINFOLD_OK` for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_error_kind(error: Option<&pinfold_error>) -> pinfold_status {
    error.map_or(PINFOLD_OK, |error| error.kind)
}

/// The error's message in UTF-8, valid until the error is freed; an empty string for NULL.
///
/// It is for people: it may have several lines, and changes between releases.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_error_message(error: Option<&pinfold_error>) -> *const c_char {
    error.map_or(c"", |error| &error.message).as_ptr()
}

/// Frees an error.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_error_free(error: Option<Box<pinfold_error>>) {
    free(error);
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;

    #[test]
    fn every_kind_has_a_status_of_its_name() {
        for &kind in ErrorKind::ALL {
            let name = format!("PINFOLD_{}", kind.as_str().to_uppercase());
            assert_eq!(format!("{:?}", pinfold_status::from(kind)), name);
        }
    }

    #[test]
    fn a_panic_becomes_an_error() {
        let bodies: [fn() -> Result<()>; 2] =
            [|| panic!("a\0b"), || panic!("a\0{}", String::from("b"))];
        for body in bodies {
            let mut error = null_mut();
            // SAFETY: the out-parameters are null or writable, and a failure stores a box.
            let error = unsafe {
                assert!(new_handle(null_mut(), body).is_none());
                assert_eq!(status(&mut error, body), PINFOLD_SYSTEM);
                Box::from_raw(error)
            };
            assert_eq!(error.message.as_c_str(), c"a bug in pinfold: a\\0b");
        }
    }

    #[test]
    fn a_panic_while_freeing_stays_inside() {
        struct Faulty;
        impl Drop for Faulty {
            fn drop(&mut self) {
                panic!("while freeing");
            }
        }
        assert!(catch_unwind(|| free(Some(Box::new(Faulty)))).is_ok());
    }
}
