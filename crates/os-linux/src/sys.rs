//! A safe function for each system call that nix lacks or leaves unsafe. Its affinity calls stop at
//! 1,024 CPUs, and its `kill` knows no real-time signal.
//!
//! None of them allocates or locks, so all may be called between `fork` and `exec`.

use std::ffi::{CStr, c_int, c_long, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};

use libc::pid_t;
use nix::sys::mman::{MmapAdvise, madvise};

use crate::mask::maxnode;

fn check(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// <https://man7.org/linux/man-pages/man2/sched_getaffinity.2.html>
pub(crate) fn sched_getaffinity(thread: pid_t, mask: &mut [c_ulong]) -> io::Result<()> {
    // SAFETY: the kernel writes at most the given size, which is the mask's.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_getaffinity,
            c_long::from(thread),
            size_of_val(mask),
            mask.as_mut_ptr(),
        )
    })
}

/// <https://man7.org/linux/man-pages/man2/sched_setaffinity.2.html>
pub(crate) fn sched_setaffinity(thread: pid_t, mask: &[c_ulong]) -> io::Result<()> {
    // SAFETY: the kernel reads at most the given size, which is the mask's.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            c_long::from(thread),
            size_of_val(mask),
            mask.as_ptr(),
        )
    })
}

/// <https://man7.org/linux/man-pages/man2/get_mempolicy.2.html>
pub(crate) fn get_mempolicy(
    mask: &mut [c_ulong],
    address: usize,
    flags: c_ulong,
) -> io::Result<c_int> {
    let mut mode: c_int = 0;
    let bits = maxnode(mask);
    // SAFETY: the kernel writes one int and the mask's words, and only looks `address` up.
    check(unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            mask.as_mut_ptr(),
            bits,
            address,
            flags,
        )
    })?;
    Ok(mode)
}

/// <https://man7.org/linux/man-pages/man2/set_mempolicy.2.html>
pub(crate) fn set_mempolicy(mode: c_int, mask: &[c_ulong]) -> io::Result<()> {
    // SAFETY: the kernel reads only the mask's words.
    check(unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            c_long::from(mode),
            mask.as_ptr(),
            maxnode(mask),
        )
    })
}

/// <https://man7.org/linux/man-pages/man2/mbind.2.html>
pub(crate) fn mbind(
    address: usize,
    len: usize,
    mode: c_int,
    mask: &[c_ulong],
    flags: c_ulong,
) -> io::Result<()> {
    // SAFETY: the kernel reads only the mask's words. The range keeps its mappings and contents.
    check(unsafe {
        libc::syscall(
            libc::SYS_mbind,
            address,
            len,
            c_long::from(mode),
            mask.as_ptr(),
            maxnode(mask),
            flags,
        )
    })
}

/// <https://man7.org/linux/man-pages/man2/move_pages.2.html>, which without targets moves nothing.
pub(crate) fn locate_pages(pages: &[usize], statuses: &mut [c_int]) -> io::Result<()> {
    let (count, targets) = (pages.len().min(statuses.len()), ptr::null::<c_int>());
    let (caller, flags): (c_long, c_long) = (0, 0);
    // SAFETY: both arrays have `count` entries or more, and the pages are only looked up.
    check(unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            caller,
            count,
            pages.as_ptr(),
            targets,
            statuses.as_mut_ptr(),
            flags,
        )
    })
}

/// <https://man7.org/linux/man-pages/man2/migrate_pages.2.html>
pub(crate) fn migrate_pages(process: pid_t, from: &[c_ulong], to: &[c_ulong]) -> io::Result<()> {
    let bits = maxnode(from).min(maxnode(to));
    // SAFETY: the kernel reads no more words than the shorter mask has.
    check(unsafe {
        libc::syscall(
            libc::SYS_migrate_pages,
            c_long::from(process),
            bits,
            from.as_ptr(),
            to.as_ptr(),
        )
    })
}

/// `madvise(MADV_POPULATE_WRITE)`, from Linux 5.14.
pub(crate) fn populate(address: usize, len: usize) -> io::Result<()> {
    let address = NonNull::new(ptr::without_provenance_mut(address)).ok_or(nix::Error::ENOMEM)?;
    // SAFETY: this advice faults pages in without changing a byte, and refuses what is not mapped.
    Ok(unsafe { madvise(address, len, MmapAdvise::MADV_POPULATE_WRITE) }?)
}

/// Has the kernel add zero to the word at `address`, which faults its page in for writing.
pub(crate) fn touch(address: usize) -> io::Result<()> {
    let (own, nobody, add_zero): (u32, c_long, c_long) = (0, 0, 1 << 28);
    let operation = c_long::from(libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: the addition is atomic and changes no value, and an address that is not writable
    // gives EFAULT. At worst a waiter on that word wakes early, which every waiter must expect.
    check(unsafe {
        libc::syscall(
            libc::SYS_futex,
            &raw const own,
            operation,
            nobody,
            nobody,
            address,
            add_zero,
        )
    })
}

pub(crate) fn kill(process: pid_t, signal: c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::kill(process, signal) })
}

/// <https://man7.org/linux/man-pages/man2/pidfd_open.2.html>, from Linux 5.3. It closes on exec.
pub(crate) fn pidfd_open(process: pid_t) -> io::Result<OwnedFd> {
    let flags: c_long = 0;
    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, c_long::from(process), flags) };
    check(fd)?;
    // SAFETY: it is open, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Fills the start of `buffer` with a directory's next entries, and returns that part.
///
/// <https://man7.org/linux/man-pages/man2/getdents.2.html>
pub(crate) fn getdents<'b>(directory: BorrowedFd, buffer: &'b mut [u8]) -> nix::Result<&'b [u8]> {
    let fd = c_long::from(directory.as_raw_fd());
    // SAFETY: the kernel writes at most the given size, which is the buffer's.
    let len = unsafe { libc::syscall(libc::SYS_getdents64, fd, buffer.as_mut_ptr(), buffer.len()) };
    nix::Error::result(len).map(|len| &buffer[..len as usize])
}

/// Whether a file has an extended attribute whose value is `1`.
pub(crate) fn xattr_is_set(path: &CStr, name: &CStr) -> bool {
    let mut value = 0u8;
    // SAFETY: both strings end in NUL, and the kernel writes at most the one byte.
    let len = unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), (&raw mut value).cast(), 1) };
    len == 1 && value == b'1'
}
