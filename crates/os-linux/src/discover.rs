//! Reading a machine from its `sys/` and `proc/`, in as few system calls as possible.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, faccessat, read};
use pinfold_backend::BackendError;
use pinfold_topo_model::sysfs::FileTree;
use pinfold_topo_model::{CpuSet, Devices, Topology, limits};

use crate::listing;

/// Nearly all files lie below this directory. They are opened relative to it, which saves the
/// kernel four path lookups for each.
const CPUS: &str = "sys/devices/system/cpu/";
/// The kernel fills a buffer of this size from sysfs unless the file ends first.
const PAGE: usize = 4096;
/// NVIDIA's management library, which comes with the driver.
const NVML: &str = "libnvidia-ml.so.1";

pub(crate) fn discover(inherited: &CpuSet, devices: Devices) -> Result<Topology, BackendError> {
    let root =
        Directory::open("/").map_err(|error| BackendError::Discovery(format!("/: {error}")))?;
    Topology::from_sysfs(&root, Some(inherited), devices)
        .map_err(|error| BackendError::Discovery(error.to_string()))
}

/// A directory that holds `sys/` and `proc/`: `/` itself, or a copy from another machine.
#[derive(Debug)]
pub struct Directory {
    root: OwnedFd,
    cpus: Option<OwnedFd>,
    /// The NVML library to ask about the GPUs. A copy of another machine has none.
    nvml: Option<PathBuf>,
}

impl Directory {
    /// Opens the directory at `path`.
    ///
    /// # Errors
    /// If there is none.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let root = fcntl::open(path.as_ref(), flags, Mode::empty())?;
        let cpus = present(fcntl::openat(&root, CPUS, flags, Mode::empty()))?;
        let nvml = (path.as_ref() == Path::new("/")).then(|| NVML.into());
        Ok(Self { root, cpus, nvml })
    }

    /// Uses this NVML library to ask about the GPUs. Without the feature `nvml`, no library is
    /// loaded.
    #[must_use]
    pub fn with_nvml(mut self, library: impl Into<PathBuf>) -> Self {
        self.nvml = Some(library.into());
        self
    }

    fn open_inside(&self, path: &str, flags: OFlag) -> io::Result<Option<OwnedFd>> {
        let (base, path) = match (&self.cpus, path.strip_prefix(CPUS)) {
            (Some(cpus), Some(rest)) => (cpus, rest),
            _ => (&self.root, path.trim_start_matches('/')),
        };
        // Not blocking, so that a pipe in a copied tree cannot hang us.
        present(fcntl::openat(
            base,
            path,
            flags | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK,
            Mode::empty(),
        ))
    }
}

/// Treats most errors as an absent file, since drivers and sandboxes report absence with many
/// errnos. Running out of descriptors or memory, and a loop of links in a damaged copy, stay
/// errors: ignoring them would give a wrong machine.
fn present<T>(result: nix::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(fault @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::ELOOP)) => {
            Err(fault.into())
        }
        result => Ok(result.ok()),
    }
}

impl FileTree for Directory {
    fn read(&self, path: &str) -> io::Result<Option<String>> {
        let Some(file) = self.open_inside(path, OFlag::O_RDONLY)? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        let mut page = [0; PAGE];
        loop {
            let count = read(&file, &mut page);
            if count == Err(Errno::EINTR) {
                continue;
            }
            let Some(count) = present(count)? else {
                return Ok(None);
            };
            bytes.extend_from_slice(&page[..count]);
            if bytes.len() > limits::SYSFS_FILE_BYTES {
                let limit = limits::SYSFS_FILE_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "it is past the limit of {limit} MiB"
                )));
            }
            // `proc/` gives whole lines, so there a short read is not yet the end.
            if count == 0 || count < PAGE && !path.starts_with("proc/") {
                return Ok(Some(String::from_utf8_lossy(&bytes).into_owned()));
            }
        }
    }

    fn list(&self, path: &str) -> io::Result<Option<Vec<String>>> {
        let Some(directory) = self.open_inside(path, OFlag::O_DIRECTORY)? else {
            return Ok(None);
        };
        let mut names = Vec::new();
        let listed = listing::list(directory, &mut [0; 2 * PAGE], |name| {
            names.push(String::from_utf8_lossy(name).into_owned());
        });
        present(listed.map(|_| names))
    }

    fn link(&self, path: &str) -> Option<String> {
        fcntl::readlinkat(&self.root, path).ok()?.into_string().ok()
    }

    #[cfg(feature = "nvml")]
    fn ask_nvml(
        &self,
        gpus: &[pinfold_topo_model::PciAddress],
    ) -> Option<Vec<pinfold_topo_model::sysfs::NvmlGpu>> {
        crate::nvml::ask(self.nvml.as_ref()?.as_os_str(), gpus)
    }

    /// Uses `faccessat`, since opening the file would wake the GPU. The kernel checks the device
    /// cgroup too.
    fn may_open(&self, path: &str) -> bool {
        let ask = |path, access| faccessat(&self.root, path, access, AtFlags::empty());
        let exists = |path| ask(path, AccessFlags::F_OK).is_ok();
        match ask(path, AccessFlags::R_OK | AccessFlags::W_OK) {
            Ok(()) => true,
            _ if !exists("dev/null") => true,
            // On a host, NVIDIA's device files are made on first use, so they may be missing until
            // then. A container has only the files that it was given. `dev/kmsg` tells a host from
            // a container.
            Err(Errno::ENOENT) if path.starts_with("dev/nvidia") => {
                exists("dev/kmsg") && !exists("dev/nvidiactl")
            }
            Err(error) => ![Errno::ENOENT, Errno::EPERM, Errno::EACCES].contains(&error),
        }
    }
}
