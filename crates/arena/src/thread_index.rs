//! A small number for each live thread, by which it finds its caches in any pool.

use std::cell::Cell;
use std::sync::Mutex;

use crate::lock;

/// Threads past this many go without caches.
pub(crate) const MOST_THREADS: usize = 2048;
const UNASKED: usize = usize::MAX;

/// A bit for each index that a thread has. The lock orders its use by one thread and the next.
static TAKEN: Mutex<[u64; MOST_THREADS / 64]> = Mutex::new([0; MOST_THREADS / 64]);

thread_local! {
    /// It has no destructor, so it is quick to read, and can be while the thread is torn down.
    static INDEX: Cell<usize> = const { Cell::new(UNASKED) };
    static RETURNER: Returner = const { Returner };
}

struct Returner;

impl Drop for Returner {
    fn drop(&mut self) {
        let index = INDEX.replace(MOST_THREADS);
        if let Some(word) = lock(&TAKEN).get_mut(index / 64) {
            *word &= !(1 << (index % 64));
        }
    }
}

/// The caller's index, which no other live thread has; [`MOST_THREADS`] or more if it has none.
#[inline]
pub(crate) fn current() -> usize {
    INDEX.get()
}

/// As [`current`], but a thread that has never asked gets the lowest that is free.
pub(crate) fn claim() -> usize {
    if INDEX.get() == UNASKED {
        // Registering a destructor may allocate, and so come back here.
        INDEX.set(MOST_THREADS);
        if RETURNER.try_with(|_| ()).is_ok() {
            let mut taken = lock(&TAKEN);
            if let Some(word) = taken.iter().position(|&word| word != u64::MAX) {
                let bit = taken[word].trailing_ones() as usize;
                taken[word] |= 1 << bit;
                INDEX.set(word * 64 + bit);
            }
        }
    }
    INDEX.get()
}
