//! Listing a directory with a buffer of our own choosing, which `readdir` does not allow.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::sys;

/// The offsets of the length and the name in a `linux_dirent64`.
const LENGTH: usize = 16;
const NAME: usize = 19;

/// Calls `visit` with each name but `.` and `..`, and returns how many system calls gave entries.
pub(crate) fn list(
    directory: impl AsFd,
    buffer: &mut [u8],
    mut visit: impl FnMut(&[u8]),
) -> nix::Result<usize> {
    let mut calls = 0;
    loop {
        let mut records = match sys::getdents(directory.as_fd(), buffer) {
            Err(nix::Error::EINTR) => continue,
            // The directory has been removed.
            Err(nix::Error::ENOENT) => return Ok(calls),
            Ok([]) => return Ok(calls),
            records => records?,
        };
        calls += 1;
        while let Some((name, rest)) = split_first(records) {
            if !matches!(name, b"." | b"..") {
                visit(name);
            }
            records = rest;
        }
    }
}

fn split_first(records: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = u16::from_ne_bytes(*records.get(LENGTH..)?.first_chunk()?);
    let (record, rest) = records.split_at_checked(length.into())?;
    let name = CStr::from_bytes_until_nul(record.get(NAME..)?).ok()?;
    Some((name.to_bytes(), rest))
}

/// Calls `visit` with each name in a directory, perhaps more than once.
///
/// A listing can miss a file that is being replaced, unless one system call reads it all: the
/// kernel locks the directory for that call. So this lists again with a larger buffer, of up to 128
/// MiB, until one call is enough.
///
/// # Errors
/// If the directory cannot be read.
pub fn list_at_once(directory: &Path, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    for doublings in 0..12 {
        let directory = open(
            directory,
            OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        if list(directory, &mut vec![0; 64 << 10 << doublings], &mut visit)? <= 1 {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn any_buffer_gives_the_names_that_std_does() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
        let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_vec();
        let expected: BTreeSet<_> = fs::read_dir(path).unwrap().map(name).collect();
        for (bytes, at_once) in [(64, false), (100, false), (1 << 16, true)] {
            let (directory, mut names) = (fs::File::open(path).unwrap(), BTreeSet::new());
            let visit = |name: &[u8]| assert!(names.insert(name.to_vec()));
            let calls = list(directory, &mut vec![0; bytes], visit).unwrap();
            assert_eq!((&names, calls == 1), (&expected, at_once));
        }
    }
}
