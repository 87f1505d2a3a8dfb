//! Files that exist only in memory: making, inheriting, locking and mapping them.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use pinfold_backend::Backend;
use pinfold_placement::{ByteSize, Layout};
use pinfold_topo_model::Topology;

use super::inheritance::not_inherited;
use crate::PoolError;
use crate::backing::{self, ArenaRange};
use crate::mapping::Mapping;

/// Lower numbers are the standard streams, and those that a shell script may redirect.
const LEAST_DESCRIPTOR: i32 = 10;

pub(super) fn failed(error: impl Into<io::Error>) -> PoolError {
    PoolError::Shared(error.into())
}

/// An empty file, of reserved huge pages if a size is given.
pub(super) fn create(name: &str, huge_page: Option<ByteSize>) -> Result<File, PoolError> {
    let huge = huge_page.map_or(0, |size| {
        libc::MFD_HUGETLB | size.0.trailing_zeros() << libc::MFD_HUGE_SHIFT
    });
    let flags =
        MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING | MFdFlags::from_bits_retain(huge);
    Ok(memfd_create(name, flags).map_err(failed)?.into())
}

/// Keeps a file open across the `exec` of this command alone, and gives its number there.
pub(super) fn keep_open_in(command: &mut Command, file: &File) -> Result<i32, PoolError> {
    let descriptor = fcntl(file, FcntlArg::F_DUPFD_CLOEXEC(LEAST_DESCRIPTOR)).map_err(failed)?;
    // SAFETY: it was opened just now, and nothing else has its number.
    let copy = unsafe { OwnedFd::from_raw_fd(descriptor) };
    let keep_open = move || Ok(fcntl(&copy, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?);
    // SAFETY: it makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
    Ok(descriptor)
}

pub(super) fn path_of(descriptor: i32) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// Opens a file of [`create`] anew, so that it has locks of its own. A program in between may have
/// closed the descriptor, whose number is then another file's.
pub(super) fn reopen(descriptor: i32, name: &str) -> Result<File, PoolError> {
    let (path, expected) = (path_of(descriptor), format!("/memfd:{name} (deleted)"));
    if !fs::read_link(&path).is_ok_and(|target| target == Path::new(&expected)) {
        return Err(not_inherited(format_args!(
            "descriptor {descriptor} is not the job's shared memory: a program between the launcher and this one has closed it, or /proc is not mounted"
        )));
    }
    File::options()
        .read(true)
        .write(true)
        .open(path)
        .map_err(failed)
}

/// A lock of `kind` on `len` bytes. The kernel gives it up when its holder dies.
pub(super) fn range(kind: libc::c_int, start: usize, len: usize) -> libc::flock {
    // SAFETY: it is made of integers, and has padding fields on some targets.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    (range.l_type, range.l_whence) = (kind as _, libc::SEEK_SET as _);
    (range.l_start, range.l_len) = (start as _, len as _);
    range
}

/// Makes a call that waits for a lock, again and again if a signal interrupts it.
pub(super) fn wait_for(lock: impl Fn() -> nix::Result<libc::c_int>) -> Result<(), PoolError> {
    loop {
        match lock() {
            Err(Errno::EINTR) => {}
            result => return result.map(drop).map_err(failed),
        }
    }
}

/// Maps a file as the one arena of `memory`, and puts it on that arena's node. The policy belongs
/// to the file, so it holds for every process and outlasts the mapping.
///
/// `children_inherit` is applied before the pages are faulted in. That can take many seconds, and
/// another thread may fork meanwhile.
pub(super) fn map_on_node(
    backend: &Arc<dyn Backend>,
    topology: &Topology,
    file: &File,
    memory: &Layout,
    children_inherit: bool,
) -> Result<Mapping, PoolError> {
    let arena = &memory.arenas[0];
    let mapping = Mapping::of_file(Arc::clone(backend), file, arena.bytes, memory)
        .map_err(PoolError::unmappable(arena.bytes))?;
    mapping.let_children_inherit(children_inherit)?;
    let end = mapping.start() + arena.bytes as usize;
    let range = ArenaRange {
        arena,
        addresses: mapping.start()..end,
        end,
    };
    // SAFETY: the range is the mapping.
    unsafe { backing::bind_and_prefault(&mapping, topology, memory, &[range]) }?;
    Ok(mapping)
}
