//! From this architecture's error numbers to named ones.

use std::fmt::Display;
use std::io;

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

pub(crate) fn named(number: i32) -> Errno {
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

/// The standard library's own errors are about invalid input, such as a NUL in a path.
pub(crate) fn number(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(nix::Error::EINVAL as i32)
}

pub(crate) trait During<T> {
    /// Names the call that failed.
    fn during(self, call: Call, subject: impl Display) -> OsResult<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, call: Call, subject: impl Display) -> OsResult<T> {
        self.map_err(|error| OsError::new(call, subject, named(number(&error.into()))))
    }
}

/// A process's files vanish with it.
pub(crate) fn of_process(mut error: OsError) -> OsError {
    if error.errno == Errno::ENOENT {
        error.errno = Errno::ESRCH;
    }
    error
}
