//! The public view of a ledger's contents. Each job, waiter and damaged entry prints as one line.

use std::fmt;
use std::path::PathBuf;

use pinfold_placement::{ByteSize, Grant};
use pinfold_topo_model::DeviceId;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::directory::Directory;
use super::holder::Holder;
use super::record::{Resources, State};
use super::snapshot::LiveEntry;
use super::{Result, Wants};

/// Everything in a ledger at one moment, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// The jobs that hold CPUs.
    pub jobs: Vec<Entry>,
    /// The shared and fractional jobs, which run on the other CPUs.
    pub shared: Vec<Entry>,
    /// The queue.
    pub waiting: Vec<Waiter>,
    /// The entries that cannot be read.
    pub damaged: Vec<Damage>,
}

/// One job of a ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, which no other job of its user has.
    pub name: String,
    /// The program that it runs, if its request named one.
    pub program: Option<String>,
    /// The id of the user who asked for it.
    pub user: u32,
    /// The job whose grant it divides.
    pub inside: Option<String>,
    pub(super) holder: Holder,
    /// For a shared job, whether it can be moved to make room for new jobs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub movable: Option<bool>,
    /// Its grant. Unless the job is the caller's or root's, the plan has one task with the totals.
    #[serde(flatten)]
    pub grant: Grant,
}

/// A job that waits for room.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiter {
    /// The name that it will have.
    pub name: String,
    /// The program that it will run, if its request named one.
    pub program: Option<String>,
    /// The id of its user.
    pub user: u32,
    /// What it lacks.
    pub wants: Wants,
    /// Whether it is stopped, as by Ctrl-Z. It then keeps its place, but blocks no later waiter.
    pub stopped: bool,
}

/// An entry that cannot be read. Whatever it may hold counts as free.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Damage {
    /// Its file.
    pub path: PathBuf,
    /// The id of the file's owner.
    pub user: u32,
    /// What is wrong with it.
    pub problem: String,
}

impl Listing {
    pub(super) fn read(directory: &Directory) -> Result<Self> {
        // A scan is not atomic, so it can show both a job that has ended and the next holder of its
        // CPUs. Entries that are the same in two scans all existed at one moment between them.
        let (first, mut second) = (directory.scan()?, directory.scan()?);
        let mut listing = Self {
            damaged: std::mem::take(&mut second.damaged),
            ..Self::default()
        };
        for live @ LiveEntry {
            user,
            record,
            responsive,
            ..
        } in &second.entries
        {
            let is_in_both = first
                .get(&record.id)
                .is_some_and(|old| old.record == *record);
            let contested = |claim: &Resources| {
                let mut held = second
                    .siblings(record)
                    .filter_map(|other| other.record.exclusive());
                held.any(|held| !held.cpus.is_disjoint(&claim.cpus))
            };
            let entry = || second.entry(live, directory.plan(record));
            match &record.state {
                State::Waiting(wants) => listing.waiting.push(Waiter {
                    name: record.name.clone(),
                    program: record.program.clone(),
                    user: *user,
                    wants: wants.clone(),
                    stopped: !responsive,
                }),
                State::Claimed(claim) if contested(claim) => {}
                _ if record.exclusive().is_none() => listing.shared.extend(entry()),
                _ if is_in_both => listing.jobs.extend(entry()),
                _ => {}
            }
        }
        Ok(listing)
    }
}

/// Writes `NAME (PROGRAM, user ID`. The names are escaped, since another user could put terminal
/// control codes in them.
fn write_heading(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    program: Option<&str>,
    user: u32,
) -> fmt::Result {
    write!(f, "{} (", name.escape_debug())?;
    program
        .iter()
        .try_for_each(|program| write!(f, "{}, ", program.escape_debug()))?;
    write!(f, "user {user}")
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(f, |device| device.to_string())
    }
}

impl Entry {
    /// Prints as the entry does, with each GPU's index and model on this machine.
    #[cfg(feature = "pictures")]
    pub fn on<'a>(&'a self, topology: &'a crate::Topology) -> impl fmt::Display {
        struct On<'a>(&'a Entry, &'a crate::Topology);
        impl fmt::Display for On<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0
                    .describe(f, |id| pinfold_picture::gpu_name(self.1, id))
            }
        }
        On(self, topology)
    }

    fn describe(
        &self,
        f: &mut fmt::Formatter<'_>,
        name: impl Fn(DeviceId) -> String,
    ) -> fmt::Result {
        write_heading(f, &self.name, self.program.as_deref(), self.user)?;
        self.inside
            .iter()
            .try_for_each(|outer| write!(f, ", inside {}", outer.escape_debug()))?;
        let verb = if self.movable.is_some() {
            "shares"
        } else {
            "holds"
        };
        write!(f, ") {verb} CPUs {}", self.grant.cpus)?;
        let bytes = self
            .grant
            .charges()
            .fold(0, |sum: u64, charge| sum.saturating_add(charge.bytes));
        if bytes > 0 {
            write!(f, ", {:#} of memory", ByteSize(bytes))?;
        }
        self.grant
            .devices()
            .try_for_each(|device| write!(f, ", {}", name(device)))?;
        match (self.movable, &self.holder) {
            (Some(false), _) => write!(f, " and cannot be moved"),
            (_, Holder::Lease) => Ok(()),
            (_, Holder::Process { pid, .. }) => write!(f, " while process {pid} lives"),
            (_, Holder::Pinned { processes, .. }) => match &processes[..] {
                [only] => write!(f, " while process {} lives", only.pid),
                _ => {
                    let (shown, rest) = processes.split_at(processes.len().min(8));
                    let pids: Vec<_> = shown
                        .iter()
                        .map(|process| process.pid.to_string())
                        .collect();
                    let more = if rest.is_empty() { "" } else { ", ..." };
                    write!(f, " while any of processes {}{more} lives", pids.join(", "))
                }
            },
            (_, Holder::Nobody) => write!(f, " until it is released"),
        }
    }
}

impl fmt::Display for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_heading(f, &self.name, self.program.as_deref(), self.user)?;
        let stopped = if self.stopped { ", and is stopped" } else { "" };
        write!(f, ") waits for {}{stopped}", self.wants)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            path,
            user,
            problem,
        } = self;
        write!(
            f,
            "the entry {} of user {user} is damaged, and passed over: {problem}",
            path.display()
        )
    }
}
