//! Lets one thread use a cache without any atomic exchange, and another take it away.
//!
//! Each side raises its flag and then reads the other's, as in Dekker's algorithm. That takes a
//! fence on both sides, but the visitor's `membarrier` runs one on the owner's behalf.
//! `tests/pool/lock_free` checks this file.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicBool, AtomicU8, fence, heavy_fence, light_fence, wait_briefly};

const CLOSED: u8 = 0;
const OPEN: u8 = 1;
/// Open, on a system where the owner must run its own fence.
const FENCED: u8 = 2;

/// It starts closed. [`open`](Self::open) and [`close_all`](Self::close_all) must be called under
/// one lock.
#[derive(Default)]
pub(crate) struct Gate {
    state: AtomicU8,
    occupied: AtomicBool,
}

impl Gate {
    /// For the owner. If it returns true, the cache is the owner's until [`leave`](Self::leave).
    pub(crate) fn enter(&self) -> bool {
        self.enter_quickly() || self.enter_if(FENCED, || fence(SeqCst))
    }

    /// As [`enter`](Self::enter), but it gives up where that needs a fence.
    #[inline]
    pub(crate) fn enter_quickly(&self) -> bool {
        self.enter_if(OPEN, light_fence)
    }

    #[inline]
    fn enter_if(&self, state: u8, fence: impl FnOnce()) -> bool {
        self.occupied.store(true, Relaxed);
        fence();
        let entered = self.state.load(Relaxed) == state;
        if !entered {
            self.leave();
        }
        entered
    }

    #[inline]
    pub(crate) fn leave(&self) {
        self.occupied.store(false, Release);
    }

    /// For the owner. `asymmetric` says whether a heavy fence reaches other threads.
    pub(crate) fn open(&self, asymmetric: bool) {
        self.state
            .store(if asymmetric { OPEN } else { FENCED }, Relaxed);
    }

    /// Waits until every owner has left. If it returns true, they stay out while the caller has the
    /// lock.
    pub(crate) fn close_all<'a>(gates: impl Iterator<Item = &'a Self> + Clone) -> bool {
        gates
            .clone()
            .for_each(|gate| gate.state.store(CLOSED, Relaxed));
        if !heavy_fence() {
            return false;
        }
        for gate in gates {
            while gate.occupied.load(Acquire) {
                wait_briefly();
            }
        }
        true
    }
}
