//! From this architecture's error numbers to named ones.

use std::fmt::Display;
use std::io;

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

pub(crate) fn named(number: i32) -> Errno {
    macro_rules! by_name {
        ($($name:ident)*) => {
            match number {
                $(libc::$name => Errno::$name,)*
                other => Errno::Other(other),
            }
        };
    }
    by_name!(EACCES EAGAIN EBUSY EEXIST EFAULT EINVAL EIO ENODEV ENOENT ENOMEM ENOSPC ENOSYS EOPNOTSUPP EPERM ERANGE EROFS ESRCH)
}

/// The standard library's own errors are about invalid input, such as a NUL in a path.
pub(crate) fn number(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

pub(crate) trait During<T> {
    /// Names the call that failed.
    fn during(self, call: Call, subject: impl Display) -> OsResult<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, call: Call, subject: impl Display) -> OsResult<T> {
        self.map_err(|error| OsError::new(call, subject, named(number(&error))))
    }
}

/// A process's files vanish with it.
pub(crate) fn of_process(mut error: OsError) -> OsError {
    if error.errno == Errno::ENOENT {
        error.errno = Errno::ESRCH;
    }
    error
}
