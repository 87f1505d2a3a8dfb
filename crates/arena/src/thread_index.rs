//! A small number for each live thread, by which it finds its caches in any pool.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{lock, recent};

/// Threads past this many go without caches.
pub(crate) const MOST_THREADS: usize = 2048;
const UNCLAIMED: usize = usize::MAX;

/// A bit for each index in use. The lock also orders one thread's use of a cache before the next's.
static TAKEN: Mutex<[u64; MOST_THREADS / 64]> = Mutex::new([0; MOST_THREADS / 64]);
/// The number of bits in [`TAKEN`], to be read without its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// It has no destructor, so it is quick to read, even while the thread is exiting.
    static INDEX: Cell<usize> = const { Cell::new(UNCLAIMED) };
    static RELEASE_ON_EXIT: ReleaseOnExit = const { ReleaseOnExit };
}

struct ReleaseOnExit;

impl Drop for ReleaseOnExit {
    fn drop(&mut self) {
        recent::forget();
        let index = INDEX.replace(MOST_THREADS);
        if let Some(word) = lock(&TAKEN).get_mut(index / 64) {
            *word &= !(1 << (index % 64));
            COUNT.fetch_sub(1, Relaxed);
        }
    }
}

/// How many live threads have an index.
pub(crate) fn count() -> usize {
    COUNT.load(Relaxed)
}

/// The caller's index, which no other live thread has; [`MOST_THREADS`] or more if it has none.
#[inline]
pub(crate) fn current() -> usize {
    INDEX.get()
}

/// As [`current`], but a thread that has never asked gets the lowest that is free.
pub(crate) fn claim() -> usize {
    if INDEX.get() == UNCLAIMED {
        // Registering a destructor may allocate, and so come back here.
        INDEX.set(MOST_THREADS);
        if RELEASE_ON_EXIT.try_with(|_| ()).is_ok() {
            let mut taken = lock(&TAKEN);
            if let Some(word) = taken.iter().position(|&word| word != u64::MAX) {
                let bit = taken[word].trailing_ones() as usize;
                taken[word] |= 1 << bit;
                COUNT.fetch_add(1, Relaxed);
                INDEX.set(word * 64 + bit);
            }
        }
    }
    INDEX.get()
}
