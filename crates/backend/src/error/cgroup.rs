//! The errors of the cgroup hierarchy.

use std::path::PathBuf;

use pinfold_topo_model::{CpuSet, ErrorKind, NodeSet};

use crate::kernel::OsError;
use crate::limits::Limits;

const DELEGATE: &str = "run as root, or inside a cgroup that is delegated to you with the cpuset controller (systemd: Delegate=yes; a container: a writable /sys/fs/cgroup)";

/// Why a cgroup could not be found, made, changed or removed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CgroupError {
    /// The calling process is in no mounted tree that can have cpusets.
    #[error("no mounted cgroup tree holds this process; mount cgroup2 on /sys/fs/cgroup")]
    NotMounted,
    /// The directory that was named is not in a tree that could have cpusets.
    #[error("{} is not a cgroup in a tree with cpusets; name one by its full path", .0.display())]
    NotACgroup(PathBuf),
    /// The caller may not change the tree.
    #[error("no permission to manage cgroups ({0}); {DELEGATE}")]
    Forbidden(OsError),
    /// The service manager did not give the caller a scope.
    #[error(
        "systemd owns the cgroup tree and gave no delegated scope ({0}); start under `systemd-run --scope -p Delegate=yes`, or {DELEGATE}"
    )]
    NotDelegated(OsError),
    /// The caller's cgroup has a limit, and the only cgroups that it could manage lie outside that
    /// cgroup.
    #[error(
        "the job would escape {0}; do without cgroups, or start in one that is delegated to you with the cpuset controller (systemd: Delegate=yes)"
    )]
    WouldEscape(String),
    /// The cgroup is frozen. A process that joined it would stop, so none can start there.
    #[error("{} is frozen; thaw it first", .0.display())]
    Frozen(PathBuf),
    /// The base's parent has not enabled a controller for the base.
    #[error("{} has no {controller} controller; have it enabled in the parent's cgroup.subtree_control (for a systemd user session: Delegate={controller} in user@.service), or run as root", .cgroup.display())]
    MissingController {
        /// The base.
        cgroup: PathBuf,
        /// `cpuset`, `memory` or `cpu`.
        controller: &'static str,
    },
    /// The cgroup holds processes, and so cannot have cpusets below it.
    #[error("{} holds other processes, so it cannot be divided; start in a cgroup of your own, or name an empty one", .0.display())]
    Occupied(PathBuf),
    /// The cgroup takes no processes itself. A job's processes belong in its steps, and a step's
    /// belong in its task cgroups if it has any.
    #[error("{} is divided into steps or tasks; place processes in those", .0.display())]
    Divided(PathBuf),
    /// The name cannot be part of a directory's name.
    #[error(
        "{0:?} cannot name a cgroup: use 1 to 200 bytes, without slashes or control characters"
    )]
    BadName(String),
    /// The persistent job's owner is still alive.
    #[error("{} has another owner; wait for that to end", .0.display())]
    Owned(PathBuf),
    /// A live step or task has this name.
    #[error("{} is in use", .0.display())]
    InUse(PathBuf),
    /// The job to join is not running, or the job to adopt is not persistent.
    #[error("there is no live job at {}", .0.display())]
    NoSuchJob(PathBuf),
    /// A live job has this name and other limits.
    #[error("{} is already running with {granted}", .cgroup.display())]
    OtherLimits {
        /// The job.
        cgroup: PathBuf,
        /// The running job's limits.
        granted: Limits,
    },
    /// A cgroup that pinfold did not make is in the way. It has been left unchanged.
    #[error("{} was not made by pinfold, and is left alone", .0.display())]
    Foreign(PathBuf),
    /// The limits ask for more than the parent has.
    #[error("asked for {asked}, but {} has only CPUs {cpus} and nodes {nodes}", .parent.display())]
    ExceedsParent {
        /// What was asked for.
        asked: Limits,
        /// The parent.
        parent: PathBuf,
        /// The parent's CPUs.
        cpus: CpuSet,
        /// The parent's nodes.
        nodes: NodeSet,
    },
    /// The kernel accepted the limits, but grants something else.
    #[error("asked for {asked}, but the kernel grants {} {granted}", .cgroup.display())]
    NotGranted {
        /// The cgroup.
        cgroup: PathBuf,
        /// What was asked for.
        asked: Limits,
        /// The limits that were read back.
        granted: Limits,
    },
    /// A resize would leave a step or a task without a CPU or a node.
    #[error("the new limits leave {} with no CPU or no node; resize it or end its processes first", .0.display())]
    Stranded(PathBuf),
    /// Lowering the memory limit would kill a process.
    #[error("{} uses {used} bytes, more than the new limit of {limit}", .cgroup.display())]
    BelowUsage {
        /// The cgroup.
        cgroup: PathBuf,
        /// The bytes that the cgroup uses.
        used: u64,
        /// The new limit.
        limit: u64,
    },
    /// A persistent job, or a step of one, has this name.
    #[error("{} is persistent; adopt it, or choose another name", .0.display())]
    Persistent(PathBuf),
    /// The cgroup cannot be frozen or thawed.
    #[error("{} has no freezer; that needs Linux 5.2 on cgroup version 2, and a writable tree of its own on version 1", .0.display())]
    NoFreezer(PathBuf),
    /// Freezing the cgroup would stop the caller too.
    #[error("{} holds the calling process, which cannot freeze itself", .0.display())]
    HoldsCaller(PathBuf),
    /// A weight or a quota is outside the range that the kernel accepts.
    #[error("{field} is {value}, and must be 1 to {most}")]
    OutOfRange {
        /// `millicpus` or `max_millicpus`.
        field: String,
        /// What was asked for.
        value: u32,
        /// The highest value that is accepted.
        most: u32,
    },
    /// A quota is higher than that of an ancestor.
    #[error("asked for at most {asked} millicpus, but {} has a quota of {quota}", .parent.display())]
    ExceedsQuota {
        /// What was asked for.
        asked: u32,
        /// The ancestor.
        parent: PathBuf,
        /// The ancestor's quota, in thousandths of a CPU.
        quota: u32,
    },
    /// The job cannot have its CPUs to itself.
    #[error("cannot make {} a partition: {reason}", .cgroup.display())]
    Partition {
        /// The cgroup.
        cgroup: PathBuf,
        /// The reason, in the kernel's words if it gave any.
        reason: String,
    },
    /// Another process has held the hierarchy's lock for too long.
    #[error("another process has kept {} locked for {seconds} s; it may be stopped", .cgroup.display())]
    Locked {
        /// The base.
        cgroup: PathBuf,
        /// How long the caller waited.
        seconds: u64,
    },
    /// Processes neither died nor moved in time. A later collection tries again.
    #[error("{} still has processes after {seconds} s", .cgroup.display())]
    StillPopulated {
        /// The cgroup.
        cgroup: PathBuf,
        /// How long the caller waited.
        seconds: u64,
    },
    /// A control file's text is not in the documented format.
    #[error("cannot understand {text:?} in {}", .file.display())]
    Garbled {
        /// The file.
        file: PathBuf,
        /// Its text.
        text: String,
    },
}

impl CgroupError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotACgroup(_)
            | Self::Divided(_)
            | Self::BadName(_)
            | Self::Stranded(_)
            | Self::HoldsCaller(_)
            | Self::OutOfRange { .. } => ErrorKind::InvalidInput,
            Self::ExceedsParent { .. } | Self::ExceedsQuota { .. } => ErrorKind::DoesNotFit,
            Self::NoSuchJob(_) => ErrorKind::NotFound,
            Self::InUse(_) | Self::OtherLimits { .. } | Self::Foreign(_) | Self::Persistent(_) => {
                ErrorKind::AlreadyExists
            }
            Self::Owned(_) | Self::Frozen(_) | Self::Occupied(_) | Self::BelowUsage { .. } => {
                ErrorKind::InUse
            }
            Self::Forbidden(_) | Self::NotDelegated(_) | Self::WouldEscape(_) => {
                ErrorKind::PermissionDenied
            }
            Self::NotMounted | Self::MissingController { .. } | Self::NoFreezer(_) => {
                ErrorKind::Unsupported
            }
            Self::NotGranted { .. } | Self::Partition { .. } => ErrorKind::NotGranted,
            Self::Locked { .. } | Self::StillPopulated { .. } => ErrorKind::TimedOut,
            Self::Garbled { .. } => ErrorKind::System,
        }
    }
}
