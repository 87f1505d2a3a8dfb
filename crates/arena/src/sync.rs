//! The atomics and fences of the lock-free parts. `tests/pool/lock_free` substitutes loom's.

#![allow(unsafe_code)]

use std::sync::LazyLock;
#[cfg(target_os = "linux")]
pub(crate) use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, fence};
use std::time::Duration;

/// Commands of `membarrier(2)`.
const PRIVATE_EXPEDITED: i32 = 1 << 3;
const REGISTER_PRIVATE_EXPEDITED: i32 = 1 << 4;

/// Whether a [`heavy_fence`] makes a full fence of every other thread's [`light_fence`].
pub(crate) static ASYMMETRIC: LazyLock<bool> =
    LazyLock::new(|| membarrier(REGISTER_PRIVATE_EXPEDITED));

/// Lets other threads run. It sleeps, since a real-time thread that only yields would never give
/// its CPU to an ordinary one.
pub(crate) fn wait_briefly() {
    std::thread::sleep(Duration::from_micros(1));
}

#[inline]
pub(crate) fn light_fence() {
    compiler_fence(SeqCst);
}

/// It fails only if the process has since blocked `membarrier`, say with seccomp.
pub(crate) fn heavy_fence() -> bool {
    fence(SeqCst);
    !*ASYMMETRIC || membarrier(PRIVATE_EXPEDITED)
}

#[cfg(target_os = "linux")]
fn membarrier(command: i32) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { nix::libc::syscall(nix::libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn membarrier(_command: i32) -> bool {
    false
}
