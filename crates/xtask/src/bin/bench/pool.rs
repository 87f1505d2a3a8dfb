//! The pool beside other allocators. One operation is allocating a block of a random size, writing
//! its first byte and freeing it; with two threads, the time is that of one on each.

use std::alloc::System;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, channel, sync_channel};
use std::thread::{self, Scope};
use std::time::Instant;

use anyhow::{Context, Result};
use pinfold::{ByteSize, CpuId, Devices, Placement, Pool};

use crate::allocators::{Block, Malloc, Memkind, OnNode, Plain};
use crate::measure::{OURS, Report, Subject, medians};

/// A range of sizes, and how many blocks of it a thread keeps alive or hands over at a time.
#[derive(Clone, Copy)]
struct Blocks {
    name: &'static str,
    least: f64,
    most: f64,
    live: usize,
}

const BLOCKS: [Blocks; 2] = [
    Blocks {
        name: "64 B to 4 KiB",
        least: 64.0,
        most: 4096.0,
        live: 1024,
    },
    Blocks {
        name: "4 KiB to 4 MiB",
        least: 4096.0,
        most: 4_194_304.0,
        live: 64,
    },
];

#[derive(Clone, Copy)]
struct Case<'a> {
    blocks: Blocks,
    /// The threads that allocate.
    threads: usize,
    /// Whether another thread frees: a second one that does nothing else, or the other of two.
    cross: bool,
    cpus: &'a [CpuId],
}

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let backend = pinfold::native_backend();
    let cpus: Vec<CpuId> = backend
        .topology(Devices::Skip)?
        .inherited_cpus()
        .iter()
        .collect();
    let pool = Pool::new(backend, ByteSize::gib(1))?;
    let node = pool.nodes().first().context("the pool has no node")?;
    let (mimalloc, jemalloc) = (Plain::mimalloc()?, Plain::jemalloc()?);
    let (memkind, on_node) = (Memkind::regular()?, OnNode::new(node.0.try_into()?)?);

    let mut results = Vec::new();
    for blocks in BLOCKS {
        for (cross, threads) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
            let case = Case {
                blocks,
                threads,
                cross,
                cpus: &cpus,
            };
            let times = thread::scope(|scope| {
                medians([
                    case.subject(scope, OURS, &pool),
                    case.subject(scope, "mimalloc", &mimalloc),
                    case.subject(scope, "jemalloc", &jemalloc),
                    case.subject(scope, "glibc", &System),
                    case.subject(scope, "memkind", &memkind),
                    case.subject(scope, "numa_alloc_onnode", &on_node),
                ])
            });
            let (plural, frees) = (
                if threads == 1 { "" } else { "s" },
                if cross { "cross" } else { "same" },
            );
            report.record(
                &format!(
                    "pool {}, {threads} thread{plural}, {frees}-thread frees",
                    blocks.name
                ),
                &times,
            );
            results.push(times);
        }
    }
    let mean = |subject: usize| {
        let logs: f64 = results.iter().map(|times| times[subject].1.ln()).sum();
        (results[0][subject].0, (logs / results.len() as f64).exp())
    };
    report.record(
        "pool, geometric mean",
        &(0..results[0].len()).map(mean).collect::<Vec<_>>(),
    );
    Ok(())
}

/// What a thread does with a number of operations.
type Work<'a> = Box<dyn FnMut(u64) + Send + 'a>;

impl Case<'_> {
    /// The threads last for the whole case, so that no allocator pays for setting one up.
    fn subject<'s, M: Malloc>(
        self,
        scope: &'s Scope<'s, '_>,
        name: &'static str,
        malloc: &'s M,
    ) -> Subject<'static> {
        let (finish, finished) = channel();
        let start = |(mut work, &cpu): (Work<'s>, &CpuId)| {
            let (order, orders) = channel();
            let finish = finish.clone();
            scope.spawn(move || {
                pinfold::place_thread(Placement::new().cpus(cpu.into()))
                    .expect("cannot pin a thread");
                for count in orders {
                    work(count);
                    finish.send(()).ok();
                }
            });
            order
        };
        let crew: Vec<_> = self
            .work(malloc)
            .into_iter()
            .zip(self.cpus.iter().cycle())
            .map(start)
            .collect();
        Subject::timed(name, move |count| {
            let start = Instant::now();
            crew.iter()
                .for_each(|order| order.send(count).expect("a thread has failed"));
            finished.iter().take(crew.len()).for_each(drop);
            start.elapsed()
        })
    }

    fn work<'a, M: Malloc>(self, malloc: &'a M) -> Vec<Work<'a>> {
        let sizes = |seed| Sizes::new(self.blocks, seed);
        if !self.cross {
            return (0..self.threads)
                .map(|seed| churn(malloc, sizes(seed)))
                .collect();
        }
        let ((to_second, from_first), (to_first, from_second)) = (sync_channel(2), sync_channel(2));
        let both = self.threads == 2;
        vec![
            relay(
                malloc,
                sizes(0),
                Some(to_second),
                both.then_some(from_second),
            ),
            relay(malloc, sizes(1), both.then_some(to_first), Some(from_first)),
        ]
    }
}

/// Replaces live blocks at random.
fn churn<M: Malloc>(malloc: &M, mut sizes: Sizes) -> Work<'_> {
    let mut live: Vec<Option<Block<M>>> = (0..sizes.live).map(|_| None).collect();
    Box::new(move |count| {
        for _ in 0..count {
            let (slot, size) = sizes.next();
            live[slot] = None;
            live[slot] = Some(Block::new(malloc, size));
        }
    })
}

/// Allocates batches for another thread, frees those of another, or both.
fn relay<'a, M: Malloc>(
    malloc: &'a M,
    mut sizes: Sizes,
    out: Option<SyncSender<Vec<Block<'a, M>>>>,
    back: Option<Receiver<Vec<Block<'a, M>>>>,
) -> Work<'a> {
    // The threads poll, since going to sleep would cost more than a batch does.
    Box::new(move |count| {
        let full = sizes.live as u64 / 2;
        for done in (0..count).step_by(full as usize) {
            if let Some(out) = &out {
                let mut batch = (0..full.min(count - done))
                    .map(|_| Block::new(malloc, sizes.next().1))
                    .collect();
                while let Err(TrySendError::Full(unsent)) = out.try_send(batch) {
                    batch = unsent;
                    thread::yield_now();
                }
            }
            while back.as_ref().is_some_and(|back| back.try_recv().is_err()) {
                thread::yield_now();
            }
        }
    })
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
