//! What the kernel granted, part by part.

use std::fmt;
use std::path::PathBuf;

use pinfold_placement::Memory;
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, ErrorKind, NodeSet};

use crate::kernel::{Call, Errno, OsError};

/// The outcome of each part of a [`Placement`](crate::Placement).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Joining the cgroup.
    pub cgroup: Outcome,
    /// The affinity.
    pub cpus: Outcome,
    /// The memory policy.
    pub memory: Outcome,
    /// For a running process, the bytes that it still has on nodes other than the placement's.
    /// `None` where they were not counted.
    pub stray_bytes: Option<u64>,
    /// Whether the placement was made on a simulator.
    pub simulated: bool,
}

impl Report {
    pub(crate) fn new(simulated: bool) -> Self {
        Self {
            cgroup: Outcome::NotNeeded,
            cpus: Outcome::NotNeeded,
            memory: Outcome::NotNeeded,
            stray_bytes: None,
            simulated,
        }
    }

    /// Each part with its outcome, in the order in which they are applied.
    pub fn parts(&self) -> [(Part, &Outcome); 3] {
        [
            (Part::Cgroup, &self.cgroup),
            (Part::Cpus, &self.cpus),
            (Part::Memory, &self.memory),
        ]
    }

    /// The parts to warn a user about: those that were dropped or are unverified.
    pub fn warnings(&self) -> impl Iterator<Item = (Part, &Outcome)> {
        self.parts()
            .into_iter()
            .filter(|(_, outcome)| !matches!(outcome, Outcome::Applied | Outcome::NotNeeded))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = if self.simulated { "(simulated) " } else { "" };
        for (part, outcome) in self.parts() {
            write!(f, "{separator}{part} {outcome}")?;
            separator = "; ";
        }
        match self.stray_bytes {
            None | Some(0) => Ok(()),
            Some(bytes) => write!(f, "; {bytes} bytes on other nodes"),
        }
    }
}

/// A part of a placement, which can succeed or fail alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Part {
    /// Membership of a cgroup.
    Cgroup,
    /// The affinity.
    Cpus,
    /// The memory policy.
    Memory,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cgroup => "cgroup",
            Self::Cpus => "CPUs",
            Self::Memory => "memory policy",
        })
    }
}

/// The outcome of one part of a placement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
pub enum Outcome {
    /// The part was set, and read back exactly as asked.
    Applied,
    /// The part was not asked for, or could change nothing.
    NotNeeded,
    /// The kernel accepted the part, but reading it back failed.
    Unverified(OsError),
    /// The part was not granted in full, and best effort went on without it.
    Dropped(Box<Shortfall>),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Applied => f.write_str("applied"),
            Self::NotNeeded => f.write_str("not needed"),
            Self::Unverified(error) => write!(f, "unverified: {error}"),
            Self::Dropped(shortfall) => write!(f, "dropped: {shortfall}"),
        }
    }
}

/// Why the kernel did not grant a part in full.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Shortfall {
    /// The kernel gives only some of the CPUs, or none.
    #[error(
        "asked for CPUs {asked}, but the kernel grants {}{}",
        or_none(granted),
        missing_cpus(asked, granted, offline)
    )]
    Cpus {
        /// What was asked for.
        asked: CpuSet,
        /// The CPUs that the kernel grants.
        granted: CpuSet,
        /// The requested CPUs that are offline or absent. Any other missing CPU is outside the
        /// cpuset.
        offline: CpuSet,
    },
    /// The kernel gives only some of the nodes, or none.
    #[error(
        "asked for {asked}, but of those nodes the kernel grants {}; the others are absent, have no memory or are outside the cpuset",
        or_none(granted)
    )]
    Nodes {
        /// What was asked for.
        asked: Memory,
        /// The nodes that the kernel grants.
        granted: NodeSet,
    },
    /// The caller lacks the permission.
    #[error("{}{}", .0, remedy(.0))]
    Denied(OsError),
    /// The system lacks the call, or the kernel lacks the policy.
    #[error("unsupported here: {0}")]
    Unsupported(OsError),
    /// A call failed for another reason.
    #[error(transparent)]
    Failed(OsError),
    /// The process is already running, and only a thread itself can set its policy.
    #[error(
        "no call sets the policy of a running process; place it as it starts, or confine it to a cgroup with those nodes"
    )]
    AlreadyRunning,
    /// The process starts threads faster than they can be bound.
    #[error("the process still had unbound new threads after {passes} passes")]
    ThreadsKeptStarting {
        /// How many times its threads were listed and bound.
        passes: u32,
    },
    /// Pages stayed on other nodes.
    #[error(
        "{pages} pages stayed on other nodes; the target is full, or they are shared or locked"
    )]
    StrayPages {
        /// How many.
        pages: usize,
    },
    /// The kernel accepted the process, but it is not in the cgroup.
    #[error("the process did not arrive in {}; it may have exited", .0.display())]
    NotMember(PathBuf),
}

impl Shortfall {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Failed(error) => error.kind(),
            Self::Denied(_) => ErrorKind::PermissionDenied,
            Self::Unsupported(_) | Self::AlreadyRunning => ErrorKind::Unsupported,
            _ => ErrorKind::NotGranted,
        }
    }
}

impl From<OsError> for Shortfall {
    fn from(error: OsError) -> Self {
        match error.errno {
            Errno::EPERM | Errno::EACCES | Errno::EROFS => Self::Denied(error),
            Errno::ENOSYS => Self::Unsupported(error),
            _ => Self::Failed(error),
        }
    }
}

fn or_none(set: &impl fmt::Display) -> String {
    Some(set.to_string())
        .filter(|list| !list.is_empty())
        .unwrap_or_else(|| "none".to_owned())
}

fn missing_cpus(asked: &CpuSet, granted: &CpuSet, offline: &CpuSet) -> String {
    let outside = &(asked - granted) - offline;
    [
        (&outside, "outside the cpuset"),
        (offline, "offline or absent"),
    ]
    .into_iter()
    .filter(|(cpus, _)| !cpus.is_empty())
    .map(|(cpus, cause)| format!(" ({cpus}: {cause})"))
    .collect()
}

fn remedy(error: &OsError) -> &'static str {
    match error.call {
        Call::GetPolicy | Call::SetPolicy | Call::BindRange => {
            "; a container's seccomp profile denies this call unless the container has CAP_SYS_NICE"
        }
        Call::SetAffinity => "; another user's process needs CAP_SYS_NICE",
        Call::Write => "; only a process that starts inside a delegated cgroup can move within it",
        _ => "",
    }
}
