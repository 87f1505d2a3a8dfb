//! The values of a job's options, and how they are written.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use pinfold_topo_model::{Level, MemoryKind, NodeSet, ParseError};

use crate::MemoryPolicy;
use crate::job::text::{keyword, stored_as_text};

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
    /// By an order for each named level. A level that is not named plays no part, so
    /// `numa=cyclic` goes round all the nodes of the machine.
    Levels(BTreeMap<Level, Order>),
}

/// How the domains of one level take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
        match keyword(text).as_str() {
            "block" => Ok(Self::Block),
            "cyclic" => Ok(Self::Cyclic),
            "fcyclic" => Ok(Self::Fcyclic),
            _ => Err(ParseError::new(text, "block, cyclic or fcyclic")),
        }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Block => "block",
            Self::Cyclic => "cyclic",
            Self::Fcyclic => "fcyclic",
        })
    }
}

/// How far a task may roam from the CPUs that it was dealt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Over every CPU that the job may use. Where those are the inherited ones, it is not bound.
    None,
    /// Over the job's CPUs in each domain of this level that it touches.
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

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::To(level) => level.fmt(f),
        }
    }
}

/// Which GPUs a task's runtime sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
        match keyword(text).as_str() {
            "own" => Ok(Self::Own),
            "all" => Ok(Self::All),
            _ => Err(ParseError::new(text, "own or all")),
        }
    }
}

impl fmt::Display for GpuVisibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Own => "own",
            Self::All => "all",
        })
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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeChoice {
    /// The homes of its CPUs. Where a home has no memory or is not allowed, the nearest that will do.
    #[default]
    Own,
    /// Every allowed node with memory, but for those of GPUs.
    All,
    /// The nearest nodes of one kind.
    Kind(MemoryKind),
    /// Exactly these.
    Listed(NodeSet),
}

const KINDS: [(&str, MemoryKind); 5] = [
    ("dram", MemoryKind::Dram),
    ("hbm", MemoryKind::Hbm),
    ("cxl", MemoryKind::Cxl),
    ("persistent", MemoryKind::Persistent),
    ("gpu", MemoryKind::Gpu),
];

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
        let word = keyword(text);
        match (
            word.as_str(),
            KINDS.iter().find(|(name, _)| *name == word),
            text.parse::<NodeSet>(),
        ) {
            ("own", ..) => Ok(Self::Own),
            ("all", ..) => Ok(Self::All),
            (_, Some(&(_, kind)), _) => Ok(Self::Kind(kind)),
            (.., Ok(nodes)) if !nodes.is_empty() => Ok(Self::Listed(nodes)),
            _ => Err(ParseError::new(
                text,
                "a list of nodes such as 0-1, all, or a kind such as hbm",
            )),
        }
    }
}

impl fmt::Display for NodeChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => f.write_str("own"),
            Self::All => f.write_str("all"),
            Self::Kind(kind) => kind.fmt(f),
            Self::Listed(nodes) => nodes.fmt(f),
        }
    }
}

impl FromStr for MemoryPolicy {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match keyword(text).as_str() {
            "first-touch" => Ok(Self::FirstTouch),
            "local" => Ok(Self::Local),
            "bind" => Ok(Self::Bind),
            "prefer" | "preferred" => Ok(Self::Prefer),
            "interleave" => Ok(Self::Interleave),
            "weighted" => Ok(Self::Weighted),
            _ => Err(ParseError::new(
                text,
                "first-touch, local, bind, prefer, interleave or weighted",
            )),
        }
    }
}
