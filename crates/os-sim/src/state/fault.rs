//! The faults that a test can inject, and those that are pending.

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, Errno};
use pinfold_topo_model::{CpuId, NodeId};

/// Something that happens to a simulated machine. A fault that names a missing CPU, node or process
/// does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimFault {
    /// The next call fails, whatever it is.
    FailNext(Errno),
    /// Every call of one kind fails, until [`Sim::heal`](crate::Sim::heal).
    FailEvery(Call, Errno),
    /// Every call fails, until [`Sim::heal`](crate::Sim::heal). The caller can neither finish nor
    /// undo anything, just as if it had been killed.
    FailAll(Errno),
    /// Policy and page-moving calls are denied, as under Docker's default seccomp profile, until
    /// [`Sim::heal`](crate::Sim::heal).
    Docker,
    /// A CPU goes offline, unless it is the last allowed one.
    CpuOffline(CpuId),
    /// A CPU comes back.
    CpuOnline(CpuId),
    /// A node's memory goes offline and its pages move, unless it is the last allowed one.
    NodeOffline(NodeId),
    /// A process other than the caller is killed.
    Dies(Pid),
    /// A thread starts another.
    StartsThread(Pid),
    /// A process becomes another user's, so it may not be bound, migrated or signalled.
    OtherUsers(Pid),
}

#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) next: Option<Errno>,
    pub(crate) recurring: Vec<(Option<Call>, Errno)>,
    /// Future faults, each with the number of calls to let through first.
    pub(crate) scheduled: Vec<(u64, SimFault)>,
}
