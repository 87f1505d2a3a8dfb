//! Distinct types for CPU ids, NUMA node ids and logical indexes, so that they cannot be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An id that the operating system gives out, and that an [`IdSet`](crate::IdSet) can hold.
pub trait Id: Copy + Ord + fmt::Display + sealed::Sealed {
    /// The word that messages put before such an id: `CPU` or `node`.
    const NOUN: &'static str;
    /// Ids in any input must be below this.
    const LIMIT: u32;

    /// The id with this number.
    fn new(number: u32) -> Self;
    /// The number that the kernel uses.
    fn get(self) -> u32;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! os_id {
    ($(#[$doc:meta])* $name:ident, $noun:literal, $limit:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl sealed::Sealed for $name {}

        impl Id for $name {
            const NOUN: &'static str = $noun;
            const LIMIT: u32 = $limit;

            #[inline]
            fn new(number: u32) -> Self {
                Self(number)
            }

            #[inline]
            fn get(self) -> u32 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

os_id!(
    /// The kernel's number for a hardware thread. Ids may be sparse and need not include 0.
    CpuId, "CPU", 65_536
);
os_id!(
    /// The kernel's number for a NUMA node. Ids may be sparse and need not include 0.
    NodeId, "node", 1_024
);

/// A domain's index within its level, counted from 0 in logical order.
///
/// It means nothing to the kernel: logical core 1 may well hold CPUs 4 and 36.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LogicalIndex(pub usize);

impl fmt::Display for LogicalIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
