//! Ledgers of format version 1, which keep all jobs in the one file at the ledger's path.
//!
//! Such jobs are not converted, since their launchers may still be running and will use the file
//! again. Once they have all ended, the file is replaced with one that only says "version 2".

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::time::Duration;

use nix::fcntl::{Flock, FlockArg};
use pinfold_placement::{ByteSize, Grant};
use serde::Deserialize;
use serde_json::Value;

use super::directory::Directory;
use super::holder::{FifoState, Holder};
use super::record::{Id, Record, Resources, State, VERSION};
use super::snapshot::LiveEntry;
use super::{LedgerFileError, Result};

pub(super) const VERSION_2_FILE: &[u8] = b"{\"version\":2}\n";
pub(super) const MAX_FILE_SIZE: ByteSize = ByteSize::mib(256);

#[derive(Deserialize)]
struct Contents {
    host: String,
    boot: String,
    /// Oldest first, so that a job comes after the one that it is inside.
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    name: String,
    program: Option<String>,
    user: u32,
    inside: Option<String>,
    holder: Value,
    #[serde(flatten)]
    grant: Grant,
}

/// The live jobs of the file.
pub(super) fn jobs(directory: &Directory) -> Result<Vec<LiveEntry>> {
    let Some(file) = read(directory)?.filter(|file| file["version"] == 1) else {
        return Ok(Vec::new());
    };
    let Contents { host, boot, jobs } =
        Contents::deserialize(file).map_err(|error| damaged(directory, error))?;
    if jobs.is_empty() || !directory.is_of_this_boot(&host, &boot)? {
        return Ok(Vec::new());
    }
    let id = |name: &str| Id(format!("0:{name}"));
    let (mut all, mut live) = (Vec::<Record>::new(), Vec::new());
    for job in jobs {
        let outer = all
            .iter()
            .find(|outer| Some(&outer.name) == job.inside.as_ref());
        let inside = outer
            .into_iter()
            .flat_map(|outer| [&outer.id].into_iter().chain(&outer.inside));
        let record = Record {
            version: 1,
            id: id(&job.name),
            fifo: id(""),
            host: host.clone(),
            boot: boot.clone(),
            name: job.name,
            program: job.program,
            inside: inside.cloned().collect(),
            holder: Holder::deserialize(&job.holder).map_err(|error| damaged(directory, error))?,
            state: State::Granted(Resources::of(&job.grant)),
        };
        all.push(record.clone());
        let locked = job.holder["slot"]
            .as_u64()
            .is_some_and(|slot| is_locked(directory, slot));
        if record.holder.is_alive(if locked {
            FifoState::Open
        } else {
            FifoState::Missing
        }) {
            live.push(LiveEntry {
                user: job.user,
                record,
                responsive: false,
                counted_bytes: 0,
                plan: Some(job.grant.plan),
            });
        }
    }
    Ok(live)
}

/// Whether the file should now become [`VERSION_2_FILE`], which a version 1 release refuses to use.
pub(super) fn should_upgrade(directory: &Directory) -> bool {
    let is_old = |file: Option<Value>| file.is_none_or(|file| file["version"] == 1);
    directory.is_custom
        && read(directory).is_ok_and(is_old)
        && jobs(directory).is_ok_and(|jobs| jobs.is_empty())
}

/// Takes a job out of the file, under the lock that its writers take.
pub(super) fn release(directory: &Directory, name: &str) -> Result<()> {
    let failed = |error| LedgerFileError::io(&directory.path, error);
    let lock = directory.beside("lock");
    let lock = File::create_new(&lock)
        .or_else(|_| File::open(&lock))
        .map_err(failed)?;
    let attempt = |_| {
        let locked = Flock::lock(lock.try_clone().ok()?, FlockArg::LockExclusiveNonblock);
        locked
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
            .ok()
    };
    let _held = (0..500)
        .find_map(attempt)
        .ok_or(LedgerFileError::Contended)?;
    let mut file = read(directory)?.unwrap_or_default();
    let Some(jobs) = file.get_mut("jobs").and_then(Value::as_array_mut) else {
        return Ok(());
    };
    let Some(index) = jobs.iter().position(|job| job["name"] == name) else {
        return Ok(());
    };
    let gone = jobs.remove(index);
    let insides = jobs.iter_mut().filter_map(|job| job.get_mut("inside"));
    for inside in insides.filter(|inside| **inside == name) {
        inside.clone_from(&gone["inside"]);
    }
    directory
        .replace(&directory.path, file.to_string().as_bytes())
        .map(drop)
        .map_err(failed)
}

/// `None` for a ledger that has not been used yet, such as the empty file that `mktemp` leaves.
fn read(directory: &Directory) -> Result<Option<Value>> {
    let path = &directory.path;
    let text = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(file) if !file.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(file) if file.len() == 0 => return Ok(None),
        Ok(file) if file.len() > MAX_FILE_SIZE.0 => {
            return Err(damaged(
                directory,
                format!("it is past the limit of {MAX_FILE_SIZE}"),
            ));
        }
        _ => fs::read(path),
    };
    let text = text.map_err(|error| LedgerFileError::io(path, error))?;
    let file: Value = serde_json::from_slice(&text).map_err(|error| damaged(directory, error))?;
    match file["version"].as_u64() {
        Some(1..=VERSION) => Ok(Some(file)),
        Some(version @ 1..) => Err(LedgerFileError::Newer {
            path: path.clone(),
            version,
        }),
        _ => Err(damaged(directory, "it has no format version")),
    }
}

fn damaged(directory: &Directory, problem: impl ToString) -> LedgerFileError {
    LedgerFileError::Damaged {
        path: directory.path.clone(),
        problem: problem.to_string(),
    }
}

/// Whether a version 1 launcher holds its lock file. When in doubt, it counts as locked.
fn is_locked(directory: &Directory, slot: u64) -> bool {
    File::open(directory.beside(&format!("{slot}.lock"))).map_or_else(
        |error| error.kind() != ErrorKind::NotFound,
        |file| Flock::lock(file, FlockArg::LockSharedNonblock).is_err(),
    )
}
