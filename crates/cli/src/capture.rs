//! `pinfold capture`: saves this machine for `-t`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::error::{Error, Result};
use crate::output::Output;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pinfold capture node7.tar.gz && pinfold topo -t node7.tar.gz")]
pub(crate) struct Args {
    /// Capture the machine whose sys/ and proc/ are in this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// The archive to write, or - for standard output
    #[arg(value_name = "FILE.tar.gz")]
    file: PathBuf,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let archive = pinfold::capture(&self.root).map_err(Error::input)?;
        if self.file.as_os_str() == "-" {
            out.write_all(&archive)?;
        } else {
            save(&self.file, &archive).map_err(|error| Error::file(&self.file, error))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Overwrites an earlier capture, but no other file, in case the user mistyped the name.
fn save(path: &Path, archive: &[u8]) -> io::Result<()> {
    let holds_data = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
    let is_capture = || {
        let mut magic = [0; 2];
        File::open(path)
            .and_then(|mut file| file.read_exact(&mut magic))
            .is_ok()
            && archive.starts_with(&magic)
            && pinfold::load(path, pinfold::Devices::Skip).is_ok()
    };
    if holds_data && !is_capture() {
        return Err(io::Error::other(
            "it exists and is not a .tar.gz of a machine, so it is left alone",
        ));
    }
    fs::write(path, archive)
}
