//! Reading control files, and interpreting the errors of calls on them.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use pinfold_topo_model::cgroup::{ControlFiles, FileNames};

use super::CgroupError;
use crate::error::Result;
use crate::kernel::{Errno, Mount, OsError, OsResult};
use crate::{Backend, BackendError};

/// The control files in one cgroup's directory.
pub(super) struct GroupFiles<'a> {
    pub(super) backend: &'a dyn Backend,
    /// The mount, which decides the files' names and formats.
    pub(super) mount: &'a Mount,
    pub(super) directory: PathBuf,
}

impl GroupFiles<'_> {
    /// The value in a file, or `None` if the file is absent.
    pub(super) fn value<T: FromStr>(&self, file: &str) -> Result<Option<T>> {
        let parse = |text: String| parse(&self.directory.join(file), &text);
        self.text(file)?.map(parse).transpose()
    }
}

impl ControlFiles for GroupFiles<'_> {
    type Error = BackendError;

    fn names(&self) -> &'static FileNames {
        FileNames::of(self.mount)
    }

    fn text(&self, file: &str) -> Result<Option<String>> {
        let text = self.backend.read_control(&self.directory.join(file));
        Ok(if_present(text)?)
    }

    fn malformed(&self, file: &str, text: &str) -> BackendError {
        garbled(&self.directory.join(file), text)
    }
}

/// `None` for a file or a cgroup that does not exist, or no longer does.
pub(super) fn if_present<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENODEV) => Ok(None),
        result => result.map(Some),
    }
}

/// Turns a permission error into one that tells the user how to get the permission.
pub(super) fn with_permission_hint(error: OsError) -> BackendError {
    match error.errno {
        Errno::EACCES | Errno::EPERM | Errno::EROFS => CgroupError::Forbidden(error).into(),
        _ => error.into(),
    }
}

pub(super) fn parse<T: FromStr>(file: &Path, text: &str) -> Result<T> {
    text.parse().map_err(|_| garbled(file, text))
}

fn garbled(file: &Path, text: &str) -> BackendError {
    let (file, text) = (file.to_owned(), text.to_owned());
    CgroupError::Garbled { file, text }.into()
}

/// The number of a `KEY NUMBER` line; `None` if the file or the line is absent.
pub(super) fn read_counter(backend: &dyn Backend, file: &Path, key: &str) -> Result<Option<u64>> {
    let text = if_present(backend.read_control(file))?.unwrap_or_default();
    let mut lines = text.lines();
    let number = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    number.map(|number| parse(file, number)).transpose()
}
