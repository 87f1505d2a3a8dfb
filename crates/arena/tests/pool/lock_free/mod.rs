//! The lock-free parts, whose own source is compiled here against loom.

#![allow(unsafe_code)]

#[path = "../../../src/gate.rs"]
mod gate;
#[path = "../../../src/shared/slots.rs"]
mod slots;

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::thread;

use self::gate::Gate;
use self::slots::Slots;

mod sync {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::SeqCst;

    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};
    pub(super) use loom::thread::yield_now as wait_briefly;

    thread_local! {
        /// Whether the system has `membarrier`. All threads of a model run on one real thread.
        pub(super) static ASYMMETRIC: Cell<bool> = const { Cell::new(false) };
    }

    /// The kernel promises that the pair works as two full fences.
    pub(super) fn light_fence() {
        if ASYMMETRIC.get() {
            fence(SeqCst);
        }
    }

    pub(super) fn heavy_fence() -> bool {
        fence(SeqCst);
        true
    }
}

/// Tries every interleaving with up to three preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(run);
}

/// Plain data. loom fails a model in which two uses of it are not ordered.
#[derive(Default)]
struct Data(UnsafeCell<u32>);

impl Data {
    fn add(&self, more: u32) -> u32 {
        // SAFETY: loom checks that nothing else has it.
        self.0.with_mut(|value| unsafe {
            *value += more;
            *value
        })
    }
}

/// A gate that is opened as `asymmetric`, on a system that does or does not have `membarrier`.
fn owner_and_visitor(asymmetric: bool, has_membarrier: bool) {
    model(move || {
        sync::ASYMMETRIC.set(has_membarrier);
        let cache = Rc::new((Gate::default(), Mutex::new(()), Data::default()));
        cache.0.open(asymmetric);
        let visited = Rc::clone(&cache);
        let visitor = thread::spawn(move || {
            let (gate, lock, data) = &*visited;
            let _held = lock.lock().unwrap();
            assert!(Gate::close_all([gate].into_iter()));
            data.add(100);
        });
        let ((gate, lock, data), mut uses) = (&*cache, 0);
        for _ in 0..2 {
            if gate.enter() {
                data.add(1);
                gate.leave();
                uses += 1;
            } else if let Ok(_held) = lock.try_lock() {
                gate.open(asymmetric);
            }
        }
        visitor.join().unwrap();
        assert_eq!(data.add(0), 100 + uses);
    });
}

#[test]
fn a_cache_has_one_user_at_a_time() {
    owner_and_visitor(true, true);
    owner_and_visitor(false, false);
}

#[test]
#[should_panic = "Causality violation"]
fn the_model_finds_a_missing_fence() {
    owner_and_visitor(true, false);
}

#[derive(Default)]
struct Bank {
    words: [sync::AtomicU64; 2],
    buffers: [Data; 2],
}

impl Bank {
    fn slots(&self) -> Slots<'_> {
        Slots(&self.words)
    }

    /// Takes a buffer if there is one, writes to it and returns it.
    fn use_one(&self, member_index: u16) {
        if let Some(claim) = self.slots().take(member_index, 0) {
            self.buffers[claim.index].add(1);
            self.slots().release(claim);
        }
    }

    fn free(&self) -> usize {
        std::iter::from_fn(|| self.slots().take(9, 1)).count()
    }
}

/// Runs `work` for members 0 and 1 at once.
fn together<T: 'static>(
    bank: &Rc<Bank>,
    work: impl Fn(&Bank, u16) -> T + Copy + 'static,
) -> [T; 2] {
    let shared = Rc::clone(bank);
    let second = thread::spawn(move || work(&shared, 1));
    [work(bank, 0), second.join().unwrap()]
}

#[test]
fn a_buffer_has_one_holder_and_comes_back() {
    model(|| {
        let bank = Rc::default();
        together(&bank, Bank::use_one);
        assert_eq!(bank.free(), 2);
    });
}

#[test]
fn a_handle_opens_once_and_shows_what_the_sender_wrote() {
    model(|| {
        let bank = Rc::default();
        // The receiver guesses the handle, so that only the bank orders it after the sender, who
        // tries to take the buffer back.
        let opened = together(&bank, |bank, member_index| {
            if member_index == 0 {
                let claim = bank.slots().take(0, 0).unwrap();
                bank.buffers[0].add(7);
                assert_eq!(bank.slots().send(claim, 1), 1);
                bank.slots().release(claim);
            }
            let claim = bank.slots().open(member_index, 0, 1)?;
            Some(bank.buffers[claim.index].add(1))
        });
        assert_eq!(Vec::from_iter(opened.into_iter().flatten()), [8]);
        assert_eq!(bank.free(), 1);
    });
}

#[test]
fn recovery_frees_only_what_the_dead_still_have() {
    const DEAD: u16 = 5;
    model(|| {
        let bank = Rc::<Bank>::default();
        let generation = bank.slots().send(bank.slots().take(0, 0).unwrap(), DEAD);
        bank.slots().take(DEAD, 0).unwrap();
        let kept = together(&bank, move |bank, member_index| {
            let opened = (member_index == 0)
                .then(|| bank.slots().open(member_index, 0, generation))
                .flatten();
            bank.slots().recover(|holder| holder == DEAD);
            let claims = opened.into_iter().chain(bank.slots().take(member_index, 0));
            claims
                .map(|claim| bank.buffers[claim.index].add(1))
                .collect::<Vec<_>>()
        });
        let kept = kept.concat();
        assert!(kept.iter().all(|&holders| holders == 1));
        assert_eq!(kept.len() + bank.free(), 2);
    });
}
