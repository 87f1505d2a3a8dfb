//! A broadcast among pinned threads, down the tree of leaders and through payload banks.
//!
//! A message longer than a buffer goes in fragments, each of which is passed on as soon as it
//! comes. A group's leader copies it into the banks on the group's node, where the others read it.
//!
//! ```sh
//! cargo run --example broadcast
//! PINFOLD_BACKEND=sim PINFOLD_TOPOLOGY='pack:2 numa:2 core:2 pu:1' cargo run --example broadcast
//! ```

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use pinfold::{Backend, Bank, BankBuffer, BankSpec, Devices, Groups, JobSpec, Place, PoolError};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A buffer, and how much of it is filled. It goes back to its bank after its last reader.
type Fragment = Arc<(BankBuffer, usize)>;

pub(crate) fn main() -> Result<()> {
    let message = "all hands ".repeat(50_000);
    let copies = broadcast(pinfold::backend()?, 8, message.as_bytes())?;
    let intact = copies
        .iter()
        .filter(|copy| *copy == message.as_bytes())
        .count();
    println!("{intact} ranks have all {} bytes", message.len());
    Ok(())
}

/// Sends `message` from rank 0, and gives what each rank received.
pub(crate) fn broadcast(
    backend: Arc<dyn Backend>,
    ranks: u32,
    message: &[u8],
) -> Result<Vec<Vec<u8>>> {
    let machine = backend.topology(Devices::Skip)?;
    let mut job = JobSpec::tasks(ranks);
    (job.banks, job.oversubscribe, job.best_effort) = (Some(BankSpec::default()), true, true);
    let plan = pinfold::plan(&machine, &job)?;
    let layout = plan.layout(0).ok_or("no layout")?;
    let banks = Bank::of_layout(backend.clone(), layout)?;
    let tree = Groups::new(&machine, &plan).tree(2.try_into()?);

    let (senders, inboxes): (Vec<_>, Vec<_>) = tree.iter().map(|_| channel()).unzip();
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for ((task, node), inbox) in plan.tasks.iter().zip(&tree).zip(inboxes) {
            let led = layout
                .banks
                .iter()
                .position(|set| set.tasks[0] == task.rank);
            let rank = Rank {
                bank: led.map(|set| &banks[set]),
                children: node
                    .children
                    .iter()
                    .map(|&child| senders[child as usize].clone())
                    .collect(),
            };
            let backend = &backend;
            threads.push(scope.spawn(move || {
                backend.place_thread(task)?;
                match node.parent {
                    None => rank.stage(message).map(|()| message.to_vec()),
                    Some(_) => rank.relay(inbox),
                }
            }));
        }
        // A rank's message ends when its parent hangs up.
        drop(senders);
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

struct Rank<'a> {
    /// The banks of the group that it leads.
    bank: Option<&'a Bank>,
    children: Vec<Sender<Fragment>>,
}

impl Rank<'_> {
    fn relay(&self, inbox: Receiver<Fragment>) -> Result<Vec<u8>> {
        let mut message = Vec::new();
        for fragment in inbox {
            let bytes = &fragment.0[..fragment.1];
            match self.bank {
                Some(_) => self.stage(bytes)?,
                None => self.pass_on(&fragment)?,
            }
            message.extend_from_slice(bytes);
        }
        Ok(message)
    }

    /// Copies bytes into its group's buffers, waiting whenever all are on their way down.
    fn stage(&self, bytes: &[u8]) -> Result<()> {
        let bank = self.bank.ok_or("only a leader has banks")?;
        for part in bytes.chunks(bank.buffer_len()) {
            let mut buffer = loop {
                match bank.take() {
                    Err(PoolError::BankEmpty { .. }) => thread::yield_now(),
                    taken => break taken?,
                }
            };
            buffer[..part.len()].copy_from_slice(part);
            self.pass_on(&Arc::new((buffer, part.len())))?;
        }
        Ok(())
    }

    fn pass_on(&self, fragment: &Fragment) -> Result<()> {
        Ok(self
            .children
            .iter()
            .try_for_each(|child| child.send(fragment.clone()))?)
    }
}
