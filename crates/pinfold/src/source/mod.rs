//! Loading a topology from any supported source, and capturing a machine as an archive.

#[cfg(feature = "archives")]
mod archive;
#[cfg(feature = "archives")]
mod compressed;
mod text;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use pinfold_topo_model::sysfs::FileTree;
use pinfold_topo_model::{Devices, ErrorKind, ReadError, Topology, limits};

pub use text::read_text;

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
    /// The source is in no supported format. The output of `lscpu` is an example.
    #[error("{} is in no format of a machine", path.as_ref().map_or("the text".into(), |path| path.to_string_lossy()))]
    UnknownFormat {
        /// The file, unless the source is the text itself.
        path: Option<PathBuf>,
    },
}

/// Loads a machine from a directory that holds `sys/`, a tar archive of one, hwloc's XML, our JSON,
/// or a synthetic description, in a file or in place of a file's name. A file may be compressed
/// with gzip, bzip2 or xz.
///
/// The format is detected from the content. `devices` matters only for a directory or an archive.
/// An archive is read in memory.
///
/// ```
/// let machine = pinfold::load("pack:2 numa:2 core:8 pu:2", pinfold::Devices::Skip)?;
/// assert_eq!(machine.nodes().len(), 4);
/// # Ok::<(), pinfold::machine::LoadError>(())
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
        return text.parse().map_err(|cause| match cause {
            ReadError::UnknownFormat => LoadError::UnknownFormat { path: None },
            cause => LoadError::Synthetic(cause),
        });
    }
    let machine = if path.is_dir() {
        Topology::from_sysfs(&*directory(path)?, None, devices)
    } else {
        read_file(path, devices).map_err(|cause| LoadError::io(path, cause))?
    };
    machine.map_err(|cause| LoadError::content(path, cause))
}

/// Captures the machine whose `sys/` is in `root`, which is `/` for this one, as a `.tar.gz` that
/// [`load`] reads. It holds no host name or serial number.
///
/// # Errors
/// If the machine cannot be read.
#[cfg(feature = "archives")]
pub fn capture(root: impl AsRef<Path>) -> Result<Vec<u8>, LoadError> {
    let root = root.as_ref();
    let snapshot = pinfold_topo_model::sysfs::Snapshot::capture(&*directory(root)?, None);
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

/// Whether a source that names no file is meant as a synthetic description, and not a mistyped
/// path.
fn looks_synthetic(text: &str) -> bool {
    let numbers = text
        .split_whitespace()
        .all(|word| word.parse::<u64>().is_ok());
    numbers || text.contains('\n') || text.contains([':', '[', '(']) && !text.contains('/')
}

fn read_file(path: &Path, devices: Devices) -> io::Result<Result<Topology, ReadError>> {
    let limit = limits::DESCRIPTION_BYTES as u64;
    let bytes = text::read_bytes(path, limit)?;
    read_packed(&bytes, limit, devices)
}

#[cfg(feature = "archives")]
fn read_packed(
    bytes: &[u8],
    limit: u64,
    devices: Devices,
) -> io::Result<Result<Topology, ReadError>> {
    if archive::is_archive(bytes) {
        let root = archive::unpack(bytes)?.into_machine_root();
        return Ok(root.and_then(|root| Topology::from_sysfs(&root, None, devices)));
    }
    let Some(unpacked) = compressed::decompress(bytes) else {
        return Ok(text::decode(bytes).parse());
    };
    let content = text::read_at_most(unpacked, "the unpacked file", limit);
    Ok(text::decode(&content.map_err(compressed::damaged)?).parse())
}

#[cfg(not(feature = "archives"))]
fn read_packed(bytes: &[u8], _: u64, _: Devices) -> io::Result<Result<Topology, ReadError>> {
    match text::decode(bytes).parse() {
        Err(ReadError::UnknownFormat) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "it is in no format of a machine, or is an archive and takes pinfold's feature `archives`",
        )),
        machine => Ok(machine),
    }
}

impl LoadError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { cause, .. } => cause.kind().into(),
            _ => ErrorKind::InvalidInput,
        }
    }

    fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    fn content(path: &Path, cause: ReadError) -> Self {
        let path = path.to_owned();
        match cause {
            ReadError::UnknownFormat => Self::UnknownFormat { path: Some(path) },
            cause => Self::Content { path, cause },
        }
    }
}
