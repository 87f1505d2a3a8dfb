//! Reads the text files that a command line names.

use std::io;
use std::path::Path;

use pinfold::{ByteSize, Plan};

use crate::error::{Error, Result};

/// The limit for job files, hostfiles and the files of launchers.
pub(crate) const MAX_JOB_FILE: ByteSize = ByteSize::mib(16);
const MAX_PLAN_FILE: ByteSize = ByteSize::gib(2);

/// Reads a text file or a pipe of at most `limit`.
pub(crate) fn read_text(path: &Path, limit: ByteSize) -> Result<String> {
    pinfold::read_text(path, limit).map_err(|error| Error::file(path, error))
}

/// Reads a file that a launcher's flag names, such as a rankfile.
pub(crate) fn read_launcher_file(path: &str) -> io::Result<String> {
    pinfold::read_text(path, MAX_JOB_FILE)
}

pub(crate) fn read_plan(path: &Path) -> Result<Plan> {
    Plan::from_json(&read_text(path, MAX_PLAN_FILE)?).map_err(|error| Error::file(path, error))
}
