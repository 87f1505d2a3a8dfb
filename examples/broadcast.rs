//! A broadcast among the processes of a job, through the payload banks that each group shares.
//!
//! The message goes in fragments, each of which is passed on as soon as it comes. Rank 0 sends one
//! copy to the leader of each other group. A leader puts it in a buffer on its group's node, which
//! then goes from member to member: only its handle is sent. The ranks find each other through
//! sockets in an empty directory.
//!
//! ```sh
//! cargo build --example broadcast
//! pinfold run -n 8 --oversubscribe --banks -- target/debug/examples/broadcast "$(mktemp -d)"
//! ```

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use pinfold::pool::BufferHandle;
use pinfold::{PoolError, SharedBank, SharedBuffer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[cfg_attr(test, allow(dead_code))]
fn main() -> Result<()> {
    let directory = env::args_os().nth(1).ok_or("name an empty directory")?;
    let message = "all hands ".repeat(50_000);
    if broadcast(Path::new(&directory), message.as_bytes())? != message.as_bytes() {
        return Err("the message is damaged".into());
    }
    println!(
        "rank {} has all {} bytes",
        variable("PINFOLD_RANK")?,
        message.len()
    );
    Ok(())
}

/// Returns what this rank received. Only rank 0 uses `message`.
pub(crate) fn broadcast(directory: &Path, message: &[u8]) -> Result<Vec<u8>> {
    let (bank, rank) = (pinfold::task_bank()?, variable("PINFOLD_LOCAL_RANK")?);
    let group = bank.tasks();
    let listener = UnixListener::bind(directory.join(rank.to_string()))?;
    let next = group.iter().skip_while(|&&task| task != rank).nth(1);
    let mut chain = Chain {
        bank: &bank,
        next: next
            .map(|&next| connect(directory, next).map(|socket| (next, socket)))
            .transpose()?,
        received: Vec::new(),
    };

    if rank == 0 {
        let (mut leaders, mut ranks) = (Vec::new(), group.len() as u64);
        while ranks < variable("PINFOLD_TASKS")?.into() {
            let (mut leader, _) = listener.accept()?;
            ranks += read_number(&mut leader)?;
            leaders.push(leader);
        }
        // An empty fragment ends the message.
        for fragment in message.chunks(bank.buffer_len()).chain([&[][..]]) {
            for leader in &mut leaders {
                write_number(leader, fragment.len() as u64)?;
                leader.write_all(fragment)?;
            }
            chain.stage(fragment.len(), fragment)?;
        }
    } else if rank == group[0] {
        let mut root = connect(directory, 0)?;
        write_number(&mut root, group.len() as u64)?;
        while chain.stage(read_number(&mut root)? as usize, &root)? {}
    } else {
        let (mut previous, _) = listener.accept()?;
        loop {
            let buffer = bank.open(BufferHandle(read_number(&mut previous)?))?;
            if !chain.pass_on(buffer, read_number(&mut previous)? as usize)? {
                break;
            }
        }
    }
    Ok(chain.received)
}

/// This rank's link in the chain of its group. Each method says whether more fragments follow.
struct Chain<'a> {
    bank: &'a SharedBank,
    next: Option<(u32, UnixStream)>,
    received: Vec<u8>,
}

impl Chain<'_> {
    /// Reads a fragment into a buffer of the bank and passes it on. Waits if no buffer is free.
    fn stage(&mut self, len: usize, mut source: impl Read) -> Result<bool> {
        let mut buffer = loop {
            match self.bank.take() {
                Err(PoolError::BankEmpty { .. }) => thread::yield_now(),
                taken => break taken?,
            }
        };
        source.read_exact(buffer.get_mut(..len).ok_or("a fragment is too long")?)?;
        self.pass_on(buffer, len)
    }

    /// The last member drops the buffer, which returns it to the bank.
    fn pass_on(&mut self, buffer: SharedBuffer, len: usize) -> Result<bool> {
        self.received
            .extend_from_slice(buffer.get(..len).ok_or("a fragment is too long")?);
        if let Some((rank, socket)) = &mut self.next {
            write_number(socket, buffer.send_to(*rank)?.0)?;
            write_number(socket, len as u64)?;
        }
        Ok(len > 0)
    }
}

/// Waits until a rank listens. If it fails first, the launcher ends the job.
fn connect(directory: &Path, rank: u32) -> Result<UnixStream> {
    loop {
        match UnixStream::connect(directory.join(rank.to_string())) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                thread::sleep(Duration::from_millis(5));
            }
            socket => return Ok(socket?),
        }
    }
}

fn read_number(socket: &mut UnixStream) -> Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}

fn write_number(socket: &mut UnixStream, number: u64) -> Result<()> {
    Ok(socket.write_all(&number.to_ne_bytes())?)
}

fn variable(name: &str) -> Result<u32> {
    Ok(env::var(name)?.parse()?)
}
