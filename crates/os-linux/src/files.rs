//! The small text files of `/proc`, `/sys` and cgroups.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

use crate::errno::During;

/// A file's text, without its last newline.
pub(crate) fn read(path: impl AsRef<Path>) -> OsResult<String> {
    let path = path.as_ref();
    // These files report no useful size, and `take` keeps the standard library from asking for it.
    let mut bytes = Vec::with_capacity(1024);
    File::open(path)
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes))
        .during(Call::Read, path.display())?;
    Ok(String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into_owned())
}

pub(crate) fn parse<T: FromStr>(path: impl AsRef<Path>) -> OsResult<T> {
    let path = path.as_ref();
    read(path)?
        .parse()
        .map_err(|_| OsError::new(Call::Read, path.display(), Errno::EINVAL))
}

pub(crate) fn list(directory: impl AsRef<Path>) -> OsResult<Vec<DirEntry>> {
    let directory = directory.as_ref();
    fs::read_dir(directory)
        .and_then(Iterator::collect::<io::Result<_>>)
        .during(Call::List, directory.display())
}

/// Opens a control file for writing, and never creates one.
pub(crate) fn open_control(file: &Path) -> io::Result<File> {
    File::options().write(true).open(file)
}
