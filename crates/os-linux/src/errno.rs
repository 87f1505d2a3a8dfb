//! Converts this architecture's error numbers to named errors.

use std::fmt::Display;
use std::io;

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

pub(crate) fn from_number(number: i32) -> Errno {
    macro_rules! by_name {
        ($($name:ident)*) => {
            match nix::Error::from_raw(number) {
                $(nix::Error::$name => Errno::$name,)*
                _ => Errno::Other(number),
            }
        };
    }
    by_name!(EACCES EAGAIN EBUSY EEXIST EFAULT EINVAL EIO ENODEV ENOENT ENOMEM ENOSPC ENOSYS EOPNOTSUPP EPERM ERANGE EROFS ESRCH)
}

/// An error without an errno comes from the standard library and means invalid input, such as a NUL
/// in a path. It becomes `EINVAL`.
pub(crate) fn number(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(nix::Error::EINVAL as i32)
}

pub(crate) trait During<T> {
    /// Names the call that failed.
    fn during(self, call: Call, subject: impl Display) -> OsResult<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, call: Call, subject: impl Display) -> OsResult<T> {
        self.map_err(|error| OsError::new(call, subject, from_number(number(&error.into()))))
    }
}

/// Turns `ENOENT` for a file in `/proc/PID` into `ESRCH`, since the file is missing if the process
/// is.
pub(crate) fn missing_process_is_esrch(mut error: OsError) -> OsError {
    if error.errno == Errno::ENOENT {
        error.errno = Errno::ESRCH;
    }
    error
}
