//! The levels of a machine, such as core, L3 and package.

use std::str::FromStr;

use strum::{EnumMessage, VariantArray};

use crate::ParseError;

/// A way in which a machine groups its CPUs.
///
/// Levels are ordered as they usually nest, smallest first, but a machine can differ:
/// an L3 can span packages, and any level but [`Thread`](Self::Thread) can be absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
// A level prints as its `to_string`. Each `serialize` is another tool's name for it.
#[derive(strum::Display, EnumMessage, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// One hardware thread, which the kernel calls a CPU.
    #[strum(to_string = "thread")]
    #[strum(serialize = "hwthread", serialize = "pu", serialize = "cpu")]
    Thread,
    /// The hardware threads of one core.
    Core,
    /// The CPUs behind one first-level data cache.
    #[strum(to_string = "l1")]
    #[strum(serialize = "l1d", serialize = "l1cache", serialize = "l1dcache")]
    L1,
    /// The CPUs behind one second-level cache.
    #[strum(to_string = "l2", serialize = "l2cache")]
    L2,
    /// A group of cores below the last-level cache.
    #[strum(to_string = "cluster", serialize = "core-cluster")]
    Cluster,
    /// The CPUs behind one third-level cache.
    #[strum(to_string = "l3", serialize = "l3cache")]
    L3,
    /// One die of a package.
    Die,
    /// The CPUs whose home is one NUMA node.
    #[strum(to_string = "numa")]
    #[strum(serialize = "node", serialize = "numanode", serialize = "ldom")]
    Numa,
    /// One socket.
    #[strum(to_string = "package", serialize = "pack", serialize = "socket")]
    Package,
    /// A board or book of packages.
    #[strum(to_string = "board", serialize = "book")]
    Board,
}

impl Level {
    /// Every level, smallest first.
    pub const ALL: [Self; 10] = *Self::VARIANTS.first_chunk().unwrap();

    /// What a sentence calls one of its domains, such as `node` or `L3`.
    pub fn noun(self) -> String {
        match self {
            Self::Numa => "node".to_owned(),
            Self::L1 | Self::L2 | Self::L3 => self.to_string().to_uppercase(),
            _ => self.to_string(),
        }
    }
}

const _: () = assert!(Level::ALL.len() == Level::VARIANTS.len());

/// Takes any letter case, plurals, and other tools' names such as `socket` and `pu`.
impl FromStr for Level {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let word = text.trim();
        let singular = word.strip_suffix(['s', 'S']).unwrap_or(word);
        let is_named = |level: &Self| {
            let mut names = level.get_serializations().iter();
            names.any(|name| name.eq_ignore_ascii_case(singular))
        };
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            let [names @ .., last] = Self::ALL.map(|level| level.to_string());
            ParseError::new(
                word,
                &format!("a level: use {} or {last}", names.join(", ")),
            )
        })
    }
}

crate::wire::serde_as_text!(Level);
