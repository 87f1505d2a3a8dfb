//! What the threads do. One operation is allocating a block of a random size, writing its first byte
//! and freeing it, or parsing a document and dropping it. With several threads, each does one.

#![allow(unsafe_code)]

use std::hint::{black_box, spin_loop};
use std::iter;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::allocators::{Block, Malloc};

/// How long a thread with a CPU of its own polls for its partner. Going to sleep at once would cost
/// more than a batch does, and yielding would hand a busy process a whole time slice.
const POLLING: Duration = Duration::from_micros(100);

/// A range of sizes, and how many blocks of it a thread keeps alive. It hands over half as many at
/// a time.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub(crate) name: &'static str,
    least: f64,
    most: f64,
    live: usize,
}

pub(crate) const SMALL: Blocks = Blocks {
    name: "64 B to 4 KiB",
    least: 64.0,
    most: 4096.0,
    live: 1024,
};

pub(crate) const LARGE: Blocks = Blocks {
    name: "4 KiB to 4 MiB",
    least: 4096.0,
    most: 4_194_304.0,
    live: 64,
};

#[derive(Clone, Copy)]
pub(crate) enum Load {
    /// Each thread frees its own blocks.
    Churn(Blocks),
    /// The next thread of a ring frees them. A lone thread has a partner that does nothing else.
    Relay(Blocks),
    /// `serde_json` builds strings, vectors and maps through the global allocator.
    Json,
}

/// What a thread does with a number of operations.
pub(crate) type Work<'a> = Box<dyn FnMut(u64) + Send + 'a>;

impl Load {
    /// The work of each thread. They are `crowded` if they outnumber the CPUs.
    pub(crate) fn work(self, malloc: &Malloc, threads: usize, crowded: bool) -> Vec<Work<'_>> {
        match self {
            Self::Churn(blocks) => (0..threads)
                .map(|seed| churn(malloc, Sizes::new(blocks, seed)))
                .collect(),
            Self::Json => (0..threads)
                .map(|seed| parse(malloc, document(seed)))
                .collect(),
            Self::Relay(blocks) => {
                let link = |thread| (thread < threads).then(|| sync_channel(2)).unzip();
                let (outs, mut backs): (Vec<_>, Vec<_>) = (0..threads.max(2)).map(link).unzip();
                backs.rotate_right(1);
                let polling = if crowded { Duration::ZERO } else { POLLING };
                let ends = outs.into_iter().zip(backs).enumerate();
                ends.map(|(seed, (out, back))| {
                    relay(malloc, Sizes::new(blocks, seed), out, back, polling)
                })
                .collect()
            }
        }
    }
}

/// Replaces live blocks at random.
fn churn(malloc: &Malloc, mut sizes: Sizes) -> Work<'_> {
    let mut live: Vec<Option<Block>> = (0..sizes.live).map(|_| None).collect();
    Box::new(move |count| {
        for _ in 0..count {
            let (slot, size) = sizes.next();
            live[slot] = None;
            live[slot] = Some(Block::new(malloc, size));
        }
    })
}

/// Allocates batches for another thread, frees those of another, or both.
fn relay<'a>(
    malloc: &'a Malloc,
    mut sizes: Sizes,
    out: Option<SyncSender<Vec<Block<'a>>>>,
    back: Option<Receiver<Vec<Block<'a>>>>,
    polling: Duration,
) -> Work<'a> {
    Box::new(move |count| {
        let full = sizes.live as u64 / 2;
        for done in (0..count).step_by(full as usize) {
            if let Some(out) = &out {
                let mut batch = (0..full.min(count - done))
                    .map(|_| Block::new(malloc, sizes.next().1))
                    .collect();
                let start = Instant::now();
                while let Err(TrySendError::Full(unsent)) = out.try_send(batch) {
                    if start.elapsed() >= polling {
                        out.send(unsent).expect("a thread has failed");
                        break;
                    }
                    batch = unsent;
                    spin_loop();
                }
            }
            if let Some(back) = &back {
                let start = Instant::now();
                while back.try_recv().is_err() {
                    if start.elapsed() >= polling {
                        back.recv().expect("a thread has failed");
                        break;
                    }
                    spin_loop();
                }
            }
        }
    })
}

fn parse(malloc: &Malloc, text: String) -> Work<'_> {
    Box::new(move |count| {
        let parse = |_| assert!(black_box(serde_json::from_str::<Value>(&text)).is_ok());
        // SAFETY: each value is dropped at once, and none of its parts is aligned to more than 8.
        unsafe { malloc.serve(|| (0..count).for_each(parse)) };
    })
}

/// 2,000 records, whose 5 MB of maps and strings are far more than a thread's cache holds.
fn document(seed: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut word = move |most| {
        let len = random.usize(1..most);
        String::from_iter(iter::repeat_with(|| random.alphanumeric()).take(len))
    };
    let record = |id: usize| {
        json!({
            "id": id,
            "name": word(24),
            "text": word(280),
            "tags": Vec::from_iter((0..id % 7).map(|_| word(12))),
            "owner": {"login": word(16), "url": word(80), "admin": id.is_multiple_of(9)},
            "place": {"city": word(20), "at": [id % 90, id % 180]},
        })
    };
    Value::from_iter((0..2000).map(record)).to_string()
}

/// Random sizes, each doubling as likely as any other. Every allocator gets the same ones.
struct Sizes {
    table: Box<[u32; Self::CHOICES]>,
    live: usize,
    random: fastrand::Rng,
}

impl Sizes {
    const CHOICES: usize = 2048;

    fn new(
        Blocks {
            least, most, live, ..
        }: Blocks,
        seed: usize,
    ) -> Self {
        let size =
            |index| (least * (most / least).powf(index as f64 / (Self::CHOICES - 1) as f64)) as u32;
        Self {
            table: Box::new(std::array::from_fn(size)),
            live,
            random: fastrand::Rng::with_seed(seed as u64),
        }
    }

    /// A slot below `live`, which is a power of two, and a size.
    #[inline]
    fn next(&mut self) -> (usize, usize) {
        let bits = self.random.u64(..) as usize;
        (
            bits >> 16 & (self.live - 1),
            self.table[bits % Self::CHOICES] as usize,
        )
    }
}
