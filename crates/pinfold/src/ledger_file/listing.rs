//! What a ledger holds, as callers see it. Each part prints as one line.

use std::fmt;
use std::path::PathBuf;

use pinfold_placement::{ByteSize, Grant};
use pinfold_topo_model::DeviceId;
use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::directory::Directory;
use super::holder::Holder;
use super::record::{Stake, State};
use super::snapshot::Seen;
use super::{Result, Wants};

/// Everything in a ledger at one moment, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// The jobs that hold CPUs.
    pub jobs: Vec<Entry>,
    /// The jobs that share the rest.
    pub shared: Vec<Entry>,
    /// The queue.
    pub waiting: Vec<Waiter>,
    /// The entries that are passed over.
    pub damaged: Vec<Damage>,
}

/// One job of a ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, which no other job of its user has.
    pub name: String,
    /// What it runs, if it said.
    pub program: Option<String>,
    /// The id of the user who asked for it.
    pub user: u32,
    /// The job whose grant it divides.
    pub inside: Option<String>,
    pub(super) holder: Holder,
    /// For a shared job, whether it makes way for newcomers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub movable: Option<bool>,
    /// What it has. Unless it is the caller's job or root's, the plan has one task with the totals.
    #[serde(flatten)]
    pub grant: Grant,
}

/// A job that waits for room.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiter {
    /// The name that it will have.
    pub name: String,
    /// What it will run, if it said.
    pub program: Option<String>,
    /// The id of its user.
    pub user: u32,
    /// What it lacks.
    pub wants: Wants,
    /// A waiter that is stopped keeps its place, and holds up nobody.
    pub stopped: bool,
}

/// An entry that cannot be read. What it may hold counts as free.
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
        // Entries are read one by one. Those that two looks agree on were all there in between.
        let (first, mut second) = (directory.look()?, directory.look()?);
        let mut listing = Self {
            damaged: std::mem::take(&mut second.damaged),
            ..Self::default()
        };
        for seen @ Seen {
            user,
            record,
            awake,
            ..
        } in &second.entries
        {
            let steady = first
                .get(&record.id)
                .is_some_and(|old| old.record == *record);
            let contested = |claim: &Stake| {
                let mut held = second
                    .rivals(record)
                    .filter_map(|other| other.record.held());
                held.any(|held| !held.cpus.is_disjoint(&claim.cpus))
            };
            let entry = || second.entry(seen, directory.plan(record));
            match &record.state {
                State::Wants(wants) => listing.waiting.push(Waiter {
                    name: record.name.clone(),
                    program: record.program.clone(),
                    user: *user,
                    wants: wants.clone(),
                    stopped: !awake,
                }),
                State::Claims(claim) if contested(claim) => {}
                _ if record.held().is_none() => listing.shared.extend(entry()),
                _ if steady => listing.jobs.extend(entry()),
                _ => {}
            }
        }
        Ok(listing)
    }
}

/// Another user may have written the names, and they must do nothing to our terminal.
fn introduce(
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
        introduce(f, &self.name, self.program.as_deref(), self.user)?;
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
                    let pids: Vec<_> = shown.iter().map(|one| one.pid.to_string()).collect();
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
        introduce(f, &self.name, self.program.as_deref(), self.user)?;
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
