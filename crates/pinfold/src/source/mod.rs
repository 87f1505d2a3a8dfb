//! Loads a machine from anything that can describe one, and saves one for later.

mod archive;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pinfold_topo_model::sysfs::{FileTree, Snapshot};
use pinfold_topo_model::{Devices, ReadError, Topology, limits};

/// Why a machine could not be loaded or captured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// A file cannot be read, or an archive is damaged or too large.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// A file or directory does not describe a machine.
    #[error("{}: {cause}", path.display())]
    Content {
        /// The file or directory.
        path: PathBuf,
        /// Where in it, and why.
        cause: ReadError,
    },
    /// The source is a synthetic description, and not a valid one.
    #[error("synthetic machine: {0}")]
    Synthetic(ReadError),
}

/// Loads a machine from a directory that holds `sys/`, a `.tar.gz` of one, hwloc's XML, our JSON,
/// or a synthetic description, in a file or in place of a file's name.
///
/// The format is told from the content. `devices` matters only to a directory or an archive, which
/// is read in memory.
///
/// ```
/// let machine = pinfold::load("pack:2 numa:2 core:8 pu:2", pinfold::Devices::Skip)?;
/// assert_eq!(machine.nodes().len(), 4);
/// # Ok::<(), pinfold::LoadError>(())
/// ```
///
/// # Errors
/// If the source cannot be read, describes no machine, or is past the [`limits`].
pub fn load(source: impl AsRef<OsStr>, devices: Devices) -> Result<Topology, LoadError> {
    let path = Path::new(source.as_ref());
    if let Some(text) = path
        .to_str()
        .filter(|text| looks_synthetic(text) && !path.exists())
    {
        return Topology::from_synthetic(text).map_err(LoadError::Synthetic);
    }
    let machine = if path.is_dir() {
        Topology::from_sysfs(&*directory(path)?, None, devices)
    } else {
        read_file(path, devices).map_err(|cause| LoadError::io(path, cause))?
    };
    machine.map_err(|cause| LoadError::content(path, cause))
}

/// Captures the machine whose `sys/` is in `root`, which is `/` for this one, as a `.tar.gz` that
/// [`load`] reads. It holds no host name or serial number: see [`Snapshot::capture`].
///
/// # Errors
/// If the machine cannot be read.
pub fn capture(root: impl AsRef<Path>) -> Result<Vec<u8>, LoadError> {
    let root = root.as_ref();
    let snapshot = Snapshot::capture(&*directory(root)?, None);
    let snapshot = snapshot.map_err(|cause| LoadError::content(root, cause))?;
    archive::pack(&snapshot).map_err(|cause| LoadError::io(root, cause))
}

#[cfg(target_os = "linux")]
fn directory(path: &Path) -> Result<Box<dyn FileTree>, LoadError> {
    match pinfold_os_linux::Directory::open(path) {
        Ok(directory) => Ok(Box::new(directory)),
        Err(cause) => Err(LoadError::io(path, cause)),
    }
}

#[cfg(not(target_os = "linux"))]
fn directory(path: &Path) -> Result<Box<dyn FileTree>, LoadError> {
    let cause = io::Error::other("only Linux reads a directory: make a .tar.gz of it");
    Err(LoadError::io(path, cause))
}

/// Whether a name that no file has was meant as a description, rather than mistyped.
fn looks_synthetic(text: &str) -> bool {
    let numbers = text
        .split_whitespace()
        .all(|word| word.parse::<u64>().is_ok());
    numbers || text.contains([':', '[', '(']) && !text.contains('/')
}

fn read_file(path: &Path, devices: Devices) -> io::Result<Result<Topology, ReadError>> {
    let file = File::open(path)?;
    let limit = limits::DESCRIPTION_BYTES as u64;
    let mut bytes = Vec::new();
    // A pipe has no length to go by.
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        return Err(too_large("the file", limits::DESCRIPTION_BYTES));
    }
    if archive::is_archive(&bytes) {
        return Ok(Topology::from_sysfs(
            &archive::unpack(&bytes)?,
            None,
            devices,
        ));
    }
    let text = str::from_utf8(&bytes)
        .map_err(|_| io::Error::other("it is neither UTF-8 text nor a .tar.gz"))?;
    Ok(text.parse())
}

fn too_large(what: &str, limit: usize) -> io::Error {
    let message = format!("{what} is past the limit of {} MiB", limit >> 20);
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

impl LoadError {
    fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    fn content(path: &Path, cause: ReadError) -> Self {
        Self::Content {
            path: path.to_owned(),
            cause,
        }
    }
}
