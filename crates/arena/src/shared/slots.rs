//! Who has each buffer of a shared bank.
//!
//! A buffer's whole state is one word, and each step is one compare-and-swap, so a process may die
//! between any two instructions. No word is ever used as an index. `tests/pool/lock_free` checks this file.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::sync::AtomicU64;

/// From the top, a word has a generation of 32 bits, these flags, and a member's index in 16 bits.
const TAKEN: u64 = 1 << 16;
/// The buffer has been sent to that member, which has not opened it yet.
const SENT: u64 = 1 << 17;
const MEMBER_INDEX: u64 = TAKEN - 1;

fn generation(word: u64) -> u32 {
    (word >> 32) as u32
}

/// Each new holder starts a generation, which makes all earlier claims and handles stale.
fn taken_by(member_index: u16, word: u64) -> u64 {
    u64::from(generation(word).wrapping_add(1)) << 32 | TAKEN | u64::from(member_index)
}

fn freed(word: u64) -> u64 {
    u64::from(generation(word)) << 32
}

/// The sole right to a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) index: usize,
    word: u64,
}

/// A word for each buffer. Zero is free.
#[derive(Clone, Copy)]
pub(crate) struct Slots<'a>(pub(crate) &'a [AtomicU64]);

impl Slots<'_> {
    /// Takes the first free buffer from `start` on, going round.
    pub(crate) fn take(self, member_index: u16, start: usize) -> Option<Claim> {
        let start = start.min(self.0.len());
        let mut indexes = (start..self.0.len()).chain(0..start);
        indexes.find_map(|index| self.claim(index, member_index, |word| word & TAKEN == 0))
    }

    /// Takes a buffer that was sent in this generation.
    pub(crate) fn open(self, member_index: u16, index: usize, sent_in: u32) -> Option<Claim> {
        self.claim(index, member_index, |word| {
            word & SENT != 0 && generation(word) == sent_in
        })
    }

    /// Sends a buffer to a member, and returns the generation that opens it.
    pub(crate) fn send(self, claim: Claim, member_index: u16) -> u32 {
        let sent = freed(claim.word) | TAKEN | SENT | u64::from(member_index);
        self.change(claim.index, claim.word, sent);
        generation(sent)
    }

    pub(crate) fn release(self, claim: Claim) {
        self.change(claim.index, claim.word, freed(claim.word));
    }

    /// Frees the buffers of members that have ended, and those sent to them.
    pub(crate) fn recover(self, mut has_ended: impl FnMut(u16) -> bool) {
        for (index, word) in self.0.iter().map(|word| word.load(Relaxed)).enumerate() {
            if word & TAKEN != 0 && has_ended((word & MEMBER_INDEX) as u16) {
                self.change(index, word, freed(word));
            }
        }
    }

    fn claim(self, index: usize, member_index: u16, may: impl Fn(u64) -> bool) -> Option<Claim> {
        let before = self.0.get(index)?.load(Relaxed);
        let word = taken_by(member_index, before);
        (may(before) && self.change(index, before, word)).then_some(Claim { index, word })
    }

    fn change(self, index: usize, from: u64, to: u64) -> bool {
        self.0[index]
            .compare_exchange(from, to, AcqRel, Relaxed)
            .is_ok()
    }
}
