//! The values of a job's options, and how they are written.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use pinfold_topo_model::{Level, MemoryKind, NodeSet, ParseError};
use strum::{Display, VariantArray};

use crate::MemoryPolicy;
use crate::job::text::{keyword, one_of, stored_as_text};

stored_as_text!(
    Distribution,
    Binding,
    GpuVisibility,
    MemoryRequest,
    NodeChoice
);

/// The order in which tasks get CPUs, written `pack`, `spread` or `package=cyclic,core=block`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// Into the fewest packages, then nodes, then L3s, without splitting a task needlessly.
    #[default]
    Pack,
    /// Evenly over packages, nodes, L3s and cores, with neighbouring ranks side by side.
    Spread,
    /// By an order for each named level. Other levels are ignored, so `numa=cyclic` goes round
    /// all the NUMA nodes of the machine, whichever package they are in.
    Levels(BTreeMap<Level, Order>),
}

/// The order in which tasks take CPUs from the domains of one level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Order {
    /// One domain is used up before the next.
    Block,
    /// The next domain after each task.
    Cyclic,
    /// The next domain after each core or CPU of a task.
    Fcyclic,
}

impl FromStr for Distribution {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match keyword(text).as_str() {
            "pack" => return Ok(Self::Pack),
            "spread" => return Ok(Self::Spread),
            _ => {}
        }
        let mut orders = BTreeMap::new();
        for entry in text.split(',') {
            let (level, order) = entry.split_once('=').ok_or_else(|| {
                ParseError::new(entry, "pack, spread or LEVEL=ORDER such as numa=cyclic")
            })?;
            let level = level
                .parse()
                .map_err(|_| ParseError::new(level, "a level such as package, numa, l3 or core"))?;
            if orders.insert(level, order.parse()?).is_some() {
                return Err(ParseError::new(text, "a list that names each level once"));
            }
        }
        Ok(Self::Levels(orders))
    }
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pack => f.write_str("pack"),
            Self::Spread => f.write_str("spread"),
            Self::Levels(orders) => {
                let entries: Vec<String> = orders
                    .iter()
                    .rev()
                    .map(|(level, order)| format!("{level}={order}"))
                    .collect();
                f.write_str(&entries.join(","))
            }
        }
    }
}

impl FromStr for Order {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        one_of(text, Self::VARIANTS)
    }
}

/// How far a task's affinity is widened beyond the CPUs that were assigned to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Binding {
    /// To every CPU that the job may use. If that is the inherited affinity, the task is not bound.
    None,
    /// To all CPUs that the job may use in each domain of this level where the task has a CPU.
    #[strum(transparent)]
    To(Level),
}

impl FromStr for Binding {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if keyword(text) == "none" {
            return Ok(Self::None);
        }
        let expected = "none or a level such as thread, core, l2, l3, numa, package or board";
        text.parse()
            .map(Self::To)
            .map_err(|_| ParseError::new(text, expected))
    }
}

/// Which GPUs a task's runtime sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum GpuVisibility {
    /// Only the task's own, which it knows as 0, 1 and so on. Ranks follow the order of the CPUs.
    #[default]
    Own,
    /// All of them, as peer-to-peer transfers and programs that index by local rank need. Local
    /// rank `r` is placed beside the GPU that the runtime calls `r`.
    All,
}

impl FromStr for GpuVisibility {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        one_of(text, Self::VARIANTS)
    }
}

/// A memory policy and its nodes, written `bind`, `interleave:0-3` or `prefer:hbm`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryRequest {
    /// The policy.
    pub policy: MemoryPolicy,
    /// Its nodes.
    pub nodes: NodeChoice,
}

/// Which nodes a task's memory policy names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum NodeChoice {
    /// The NUMA nodes of the task's CPUs. The nearest usable node replaces any that has no memory
    /// or is not allowed.
    #[default]
    Own,
    /// Every allowed node that has memory, except GPU memory.
    All,
    /// The nearest nodes of one kind.
    #[strum(transparent)]
    Kind(MemoryKind),
    /// Exactly these nodes.
    #[strum(transparent)]
    Listed(NodeSet),
}

pub(super) fn memory_kind(text: &str) -> Result<MemoryKind, ParseError> {
    one_of(text, MemoryKind::VARIANTS)
}

impl From<MemoryPolicy> for MemoryRequest {
    fn from(policy: MemoryPolicy) -> Self {
        Self {
            policy,
            nodes: NodeChoice::Own,
        }
    }
}

impl FromStr for MemoryRequest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.split_once(':') {
            Some((policy, nodes)) => Ok(Self {
                policy: policy.parse()?,
                nodes: nodes.parse()?,
            }),
            None => text.parse::<MemoryPolicy>().map(Self::from),
        }
    }
}

impl fmt::Display for MemoryRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.nodes {
            NodeChoice::Own => self.policy.fmt(f),
            nodes => write!(f, "{}:{nodes}", self.policy),
        }
    }
}

impl FromStr for NodeChoice {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let nodes = text.parse::<NodeSet>();
        match (keyword(text).as_str(), memory_kind(text), nodes) {
            ("own", ..) => Ok(Self::Own),
            ("all", ..) => Ok(Self::All),
            (_, Ok(kind), _) => Ok(Self::Kind(kind)),
            (.., Ok(nodes)) if !nodes.is_empty() => Ok(Self::Listed(nodes)),
            _ => Err(ParseError::new(
                text,
                "a list of nodes such as 0-1, all, or a kind such as hbm",
            )),
        }
    }
}

impl FromStr for MemoryPolicy {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match keyword(text).as_str() {
            // numactl's name for it.
            "preferred" => Ok(Self::Prefer),
            _ => one_of(text, Self::VARIANTS),
        }
    }
}
