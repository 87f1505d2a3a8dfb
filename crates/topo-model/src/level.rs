//! The kinds of thing that CPUs share.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ParseError;

/// A way in which a machine groups its CPUs.
///
/// Levels are ordered as they usually nest, smallest first, but no machine is bound to that:
/// an L3 can span packages, and any level but [`Thread`](Self::Thread) can be absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// One hardware thread, which the kernel calls a CPU.
    Thread,
    /// The hardware threads of one core.
    Core,
    /// The CPUs behind one first-level data cache.
    L1,
    /// The CPUs behind one second-level cache.
    L2,
    /// A group of cores below the last-level cache.
    Cluster,
    /// The CPUs behind one third-level cache.
    L3,
    /// One die of a package.
    Die,
    /// The CPUs whose home is one NUMA node.
    Numa,
    /// One socket.
    Package,
    /// A board or book of packages.
    Board,
}

impl Level {
    /// Every level, smallest first.
    pub const ALL: [Self; 10] = [
        Self::Thread,
        Self::Core,
        Self::L1,
        Self::L2,
        Self::Cluster,
        Self::L3,
        Self::Die,
        Self::Numa,
        Self::Package,
        Self::Board,
    ];

    /// The level's own name, then those that other tools use.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Thread => &["thread", "hwthread", "pu", "cpu"],
            Self::Core => &["core"],
            Self::L1 => &["l1", "l1d", "l1cache", "l1dcache"],
            Self::L2 => &["l2", "l2cache"],
            Self::Cluster => &["cluster"],
            Self::L3 => &["l3", "l3cache"],
            Self::Die => &["die"],
            Self::Numa => &["numa", "node", "numanode", "ldom"],
            Self::Package => &["package", "pack", "socket"],
            Self::Board => &["board", "book"],
        }
    }
}

/// Takes any letter case, plurals, and other tools' names such as `socket` and `pu`.
impl FromStr for Level {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let expected =
            "a level: use thread, core, l1, l2, cluster, l3, die, numa, package or board";
        let word = text.trim();
        let singular = word.strip_suffix(['s', 'S']).unwrap_or(word);
        Self::ALL
            .into_iter()
            .find(|level| {
                level
                    .names()
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(singular))
            })
            .ok_or_else(|| ParseError::new(word, expected))
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl Serialize for Level {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Level {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Cow::<str>::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
