//! NUMA nodes and their memory.

use crate::wire::{Deserialize, Serialize};
use crate::{CpuSet, NodeId};

/// A NUMA node. It may lack CPUs, memory or both.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Node {
    /// The kernel's id.
    pub id: NodeId,
    /// The CPUs to which the node is local. A DRAM node and the HBM beside it list the same CPUs.
    pub cpus: CpuSet,
    /// The CPUs whose home this node is: first touch puts their pages here. A CPU has at most
    /// one home. If a description leaves this empty on every node, homes are inferred from `cpus`.
    #[serde(default)]
    pub home_cpus: CpuSet,
    /// Its size: `Some(0)` for a node without memory, `None` where the size is unknown.
    pub bytes: Option<u64>,
    /// The bytes that were free when the machine was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    /// The bytes in the kernel's caches at that time, which it would give up on demand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reclaimable_bytes: Option<u64>,
    /// Its huge-page pools, by ascending page size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub huge_pages: Vec<HugePages>,
    /// What the memory is made of, where the source says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<MemoryKind>,
}

impl Node {
    /// A node of unknown size and kind that is local to `cpus`.
    pub fn new(id: NodeId, cpus: CpuSet) -> Self {
        Self {
            id,
            cpus,
            home_cpus: CpuSet::new(),
            bytes: None,
            free_bytes: None,
            reclaimable_bytes: None,
            huge_pages: Vec::new(),
            kind: None,
        }
    }

    /// The node without its free and reclaimable memory, which change from one reading to the next.
    pub(crate) fn without_readings(&self) -> Self {
        let unused = |&pool: &HugePages| HugePages {
            free: pool.total,
            ..pool
        };
        Self {
            cpus: self.cpus.clone(),
            home_cpus: self.home_cpus.clone(),
            free_bytes: None,
            reclaimable_bytes: None,
            huge_pages: self.huge_pages.iter().map(unused).collect(),
            ..*self
        }
    }

    /// False only for a node that is known to have no memory.
    pub fn has_memory(&self) -> bool {
        self.bytes != Some(0)
    }

    /// What a program could have had when the machine was read: free memory and reclaimable cache.
    pub fn available_bytes(&self) -> Option<u64> {
        Some(
            self.free_bytes?
                .saturating_add(self.reclaimable_bytes.unwrap_or(0)),
        )
    }
}

/// A node's pool of huge pages of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct HugePages {
    /// The size of one page.
    pub page_bytes: u64,
    /// The pages in the pool.
    pub total: u64,
    /// The pages not in use when the machine was read.
    pub free: u64,
}

/// What a node's memory is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[derive(strum::Display, strum::VariantArray)]
#[strum(serialize_all = "UPPERCASE")]
pub enum MemoryKind {
    /// Ordinary memory.
    Dram,
    /// High-bandwidth memory.
    Hbm,
    /// Memory behind a CXL link.
    Cxl,
    /// Persistent memory used as RAM.
    #[strum(to_string = "persistent")]
    Persistent,
    /// A GPU's memory, which the CPUs can address.
    Gpu,
}
