//! A cache whose workers are pinned to cores, and keep their values in a local-first pool.
//!
//! ```sh
//! cargo run --example cache
//! PINFOLD_BACKEND=sim PINFOLD_TOPOLOGY='pack:2 numa:1 core:2 pu:2' cargo run --example cache
//! ```

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread;

use pinfold::{Backend, Buffer, ByteSize, Devices, JobSpec, Place, Pool, Task};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const VALUE_BYTES: usize = 2000;

pub(crate) fn main() -> Result<()> {
    for worker in serve(pinfold::backend()?, ByteSize::mib(16), 5000)? {
        println!("{worker:?}");
    }
    Ok(())
}

/// What one worker did, and where its values were in the end.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) hits: usize,
    pub(crate) evictions: usize,
    pub(crate) local: usize,
    pub(crate) remote: usize,
}

/// Runs a worker on each of up to eight cores. Each is asked twice for `keys` keys of its own.
pub(crate) fn serve(backend: Arc<dyn Backend>, budget: ByteSize, keys: u32) -> Result<Vec<Tally>> {
    let machine = backend.topology(Devices::Skip)?;
    let workers = machine
        .indexes_in(pinfold::Level::Core, machine.inherited_cpus())
        .len()
        .clamp(1, 8);
    let mut job = JobSpec::tasks(workers as u32).arenas(budget);
    job.best_effort = true;
    let plan = pinfold::plan(&machine, &job)?;
    let pool = Pool::with_layout(backend.clone(), plan.layout(0).ok_or("no layout")?)?;

    let work = |task: &Task| -> Result<Shard> {
        backend.place_thread(task)?;
        let mut shard = Shard::default();
        for key in (0..keys).chain((0..keys).rev()) {
            let value = shard.get(&pool, key);
            if value.is_some_and(|value| value != [key as u8; VALUE_BYTES]) {
                return Err(format!("key {key} has the wrong value").into());
            }
        }
        Ok(shard)
    };
    let shards = thread::scope(|scope| {
        let workers: Vec<_> = plan
            .tasks
            .iter()
            .map(|task| scope.spawn(move || work(task)))
            .collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .collect::<Result<Vec<_>>>()
    })?;

    let count = |(
        Shard {
            values, mut tally, ..
        },
        task,
    ): (Shard, &Task)| {
        let nodes = values
            .values()
            .filter_map(|value| pool.node_of(value.as_ptr()));
        tally.local = nodes
            .filter(|&node| task.memory.nodes.contains(node))
            .count();
        tally.remote = values.len() - tally.local;
        tally
    };
    Ok(shards.into_iter().zip(&plan.tasks).map(count).collect())
}

/// One worker's part of the cache.
#[derive(Default)]
struct Shard {
    values: HashMap<u32, Buffer>,
    oldest_first: VecDeque<u32>,
    tally: Tally,
}

impl Shard {
    /// The key's value, made if it is missing. `None` if other workers have used the whole budget.
    fn get(&mut self, pool: &Pool, key: u32) -> Option<&[u8]> {
        if self.values.contains_key(&key) {
            self.tally.hits += 1;
        } else {
            let mut value = self.make_room(pool)?;
            value.fill(key as u8);
            self.values.insert(key, value);
            self.oldest_first.push_back(key);
        }
        Some(&self.values[&key])
    }

    /// The pool tries this worker's node, then the others. Only then does the cache evict.
    fn make_room(&mut self, pool: &Pool) -> Option<Buffer> {
        loop {
            if let Ok(buffer) = pool.buffer(VALUE_BYTES) {
                return Some(buffer);
            }
            self.values.remove(&self.oldest_first.pop_front()?);
            self.tally.evictions += 1;
        }
    }
}
