//! Memory policies, and where pages really are.

use std::collections::BTreeMap;
use std::fmt;

use pinfold_placement::Memory;
use pinfold_topo_model::{HugePages, NodeId, NodeSet};

use super::error::unsupported;
use super::{Call, OsResult};
use crate::Pid;

/// A range of the caller's address space. No call reads or changes the bytes in the range, so any
/// value is safe to pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its first byte, which must start a page.
    pub address: usize,
    /// Its length in bytes. Calls round it up to whole pages.
    pub len: usize,
    /// The pages that back it.
    pub pages: PageSize,
}

/// The pages that back a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageSize {
    /// The system's ordinary pages.
    Base,
    /// Transparent huge pages of this many bytes, which come out of ordinary memory.
    Transparent(usize),
    /// Pages of this many bytes from the nodes' huge-page pools.
    Huge(usize),
}

impl Region {
    /// A range of ordinary pages.
    pub fn new(address: usize, len: usize) -> Self {
        Self {
            address,
            len,
            pages: PageSize::Base,
        }
    }

    /// The size of each of its pages, on a system whose ordinary pages have `base` bytes.
    pub fn page_bytes(&self, base: usize) -> usize {
        match self.pages {
            PageSize::Base => base,
            PageSize::Transparent(bytes) | PageSize::Huge(bytes) => bytes.max(base),
        }
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}+{}", self.address, self.len)
    }
}

/// What [`Paging::bind_range`] does about pages that are already on other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resident {
    /// The pages stay where they are.
    Leave,
    /// The call fails with `EIO` and the policy is unchanged (`MPOL_MF_STRICT`).
    Refuse,
    /// The pages that can be moved are moved (`MPOL_MF_MOVE`).
    Move,
    /// As `Move`, but if the target is full the call fails with `EIO`, having changed the policy.
    /// Pages shared with another process stay all the same.
    MoveOrFail,
}

/// A node's memory at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeMemory {
    /// The bytes that are free or held by cache that the kernel can reclaim; `None` if unknown.
    pub available_bytes: Option<u64>,
    /// Its huge-page pools, by ascending page size.
    pub huge_pages: Vec<HugePages>,
}

/// Memory policies and page placement.
///
/// As a raw policy, first touch is the kernel's default, so setting it removes any other policy. It
/// reads back without nodes, as the local policy does. When a cpuset's nodes change, the kernel
/// remaps a bind or an interleave by position: if nodes 0-1 become 1-2, `bind:1` reads back as
/// `bind:2`.
pub trait Paging {
    /// The bytes in an ordinary page.
    fn page_size(&self) -> usize {
        4096
    }

    /// The nodes that the calling thread may take memory from.
    ///
    /// # Errors
    /// If the system cannot say.
    fn allowed_nodes(&self) -> OsResult<NodeSet> {
        unsupported(Call::Read)
    }

    /// A node's free memory and huge pages.
    ///
    /// # Errors
    /// `ENOENT` if there is no such node.
    fn node_memory(&self, _node: NodeId) -> OsResult<NodeMemory> {
        unsupported(Call::Read)
    }

    /// The calling thread's policy.
    ///
    /// # Errors
    /// `EPERM` where seccomp denies the call, `ENOSYS` without NUMA support.
    fn policy(&self) -> OsResult<Memory> {
        unsupported(Call::GetPolicy)
    }

    /// Sets the calling thread's policy, silently leaving out nodes that are not allowed.
    ///
    /// # Errors
    /// `EINVAL` if that leaves none or the kernel lacks the policy; else as
    /// [`policy`](Self::policy).
    fn set_policy(&self, _memory: &Memory) -> OsResult<()> {
        unsupported(Call::SetPolicy)
    }

    /// The policy of the range that holds `address`.
    ///
    /// # Errors
    /// `EFAULT` if nothing is mapped there; else as [`policy`](Self::policy).
    fn range_policy(&self, _address: usize) -> OsResult<Memory> {
        unsupported(Call::GetPolicy)
    }

    /// Sets a range's policy, silently leaving out nodes that are not allowed.
    ///
    /// # Errors
    /// `EINVAL` if it is unaligned, `EFAULT` over a hole, `EIO` as [`Resident`] says; else as
    /// [`set_policy`](Self::set_policy).
    fn bind_range(&self, _region: Region, _memory: &Memory, _resident: Resident) -> OsResult<()> {
        unsupported(Call::BindRange)
    }

    /// Gives memory to every page of a writable range, keeping its contents.
    ///
    /// If the range is bound to nodes that are full, Linux kills a process instead of failing. To
    /// get an error instead, prefer the nodes, populate the range, and then bind it with
    /// [`Resident::Refuse`].
    ///
    /// # Errors
    /// `EFAULT` if a huge-page pool is short, `ENOMEM` over a hole. The simulator also answers
    /// `ENOMEM` where Linux would kill.
    fn populate(&self, _region: Region) -> OsResult<()> {
        unsupported(Call::Populate)
    }

    /// The node of each page of a range; `None` for a page that has no memory yet.
    ///
    /// # Errors
    /// `EPERM` where seccomp denies the call, `ENOSYS` without NUMA support.
    fn locate(&self, _region: Region) -> OsResult<Vec<Option<NodeId>>> {
        unsupported(Call::Locate)
    }

    /// The bytes that a process has on each node.
    ///
    /// # Errors
    /// `ESRCH` if there is no such process, `EACCES` for another user's.
    fn resident_bytes(&self, _process: Pid) -> OsResult<BTreeMap<NodeId, u64>> {
        unsupported(Call::Read)
    }

    /// Moves a process's pages from one set of nodes to another. Pages that cannot move stay.
    ///
    /// # Errors
    /// `ESRCH` if there is no such process, `EPERM` if it is denied, `EINVAL` if no target is
    /// allowed.
    fn migrate_pages(&self, _process: Pid, _from: &NodeSet, _to: &NodeSet) -> OsResult<()> {
        unsupported(Call::MigratePages)
    }

    /// Tells a simulator that the caller has discarded a range's pages (`MADV_DONTNEED`). The range
    /// keeps its policy.
    fn note_discarded(&self, _region: Region) {}

    /// Tells a simulator that the caller is unmapping a range, which also removes the range's
    /// policy.
    fn note_unmapped(&self, _region: Region) {}
}
