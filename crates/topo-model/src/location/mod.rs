//! Names for sets of CPUs, in the language of `hwloc-calc`.

mod parse;
mod resolve;

use std::fmt;
use std::str::FromStr;

use serde::{Deserializer, Serializer};

use self::resolve::Numbering;
use crate::wire::{Deserialize, Serialize};
use crate::{CpuSet, Devices, ErrorKind, Level, ParseError, PciAddress, Topology};

/// An expression for a set of CPUs, such as `package:1`, that can be resolved on any machine.
///
/// A location is a list of terms. Each adds its CPUs to those before it, unless it starts with `~`
/// (remove), `x` (intersect) or `^` (exclusive or). A term is a cpulist of OS ids, a mask that
/// starts with `0x`, or steps joined by dots, each of which looks inside the one before:
///
/// | step | CPUs |
/// | --- | --- |
/// | `LEVEL:WHICH` | of these threads, cores, caches, nodes, packages and so on |
/// | `kind:WHICH`, `kind:performance`, `kind:efficiency` | of these core kinds, slowest first |
/// | `gpu:WHICH`, `nic:WHICH`, `pci=ADDRESS`, `os=NAME` | local to these devices |
/// | `all`, `allowed`, `inherited`, `isolated` | the machine's set of that name |
///
/// `WHICH` is `N`, `FIRST-LAST`, `FIRST-`, `FIRST:COUNT`, `all`, `even` or `odd`. A node's number
/// is its id, and any other is a logical index. A cpulist or a mask means its online CPUs.
///
/// ```
/// use pinfold::{Location, Topology};
///
/// let machine = Topology::from_synthetic("pack:2 core:4 pu:2")?;
/// let location: Location = "package:1 ~core:all.pu:1".parse()?;
/// assert_eq!(location.resolve(&machine)?.to_string(), "8,10,12,14");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    terms: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    text: String,
    operator: Operator,
    operand: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operator {
    Add,
    Remove,
    Intersect,
    Xor,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Operand {
    Cpus(CpuSet),
    /// A mask that starts with `0xf...f`, and so names CPUs past the machine's last.
    InfiniteMask(CpuSet),
    Path(Vec<Step>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Select(ObjectType, Selector),
    All,
    Allowed,
    Inherited,
    Isolated,
    Performance,
    Efficiency,
    Pci(PciAddress),
    Named(String),
}

/// The kinds of object that a step can select by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ObjectType {
    Level(Level),
    Kind,
    Gpu,
    Nic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Selector {
    All,
    Parity(u32),
    /// Both ends are included.
    Range(u32, Option<u32>),
    /// Wraps around after the last object.
    Count(u32, u32),
}

/// Why a location names no set of CPUs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(tag = "name", content = "details", rename_all = "snake_case")]
#[non_exhaustive]
pub enum LocationError {
    /// A term breaks the grammar.
    #[error("{term:?} is not a location: {reason}")]
    Malformed {
        /// The term.
        term: String,
        /// What was expected.
        reason: String,
    },
    /// A cpulist or mask is not valid.
    #[error(transparent)]
    Set(#[from] ParseError),
    /// A term names something that the machine lacks.
    #[error("{term} does not exist: {reason}")]
    Missing {
        /// The term.
        term: String,
        /// What the machine has.
        reason: String,
    },
}

impl LocationError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

impl Location {
    /// The online CPUs that this means on a machine. Nodes go by their ids. Other indexes are
    /// logical, and count the whole machine, whatever the cgroup permits.
    ///
    /// # Errors
    /// [`LocationError::Missing`] if it names an object or a device that is not there.
    pub fn resolve(&self, topology: &Topology) -> Result<CpuSet, LocationError> {
        Ok(resolve::terms(&self.terms, topology, Numbering::Printed)?.cpus)
    }

    /// As [`resolve`](Self::resolve), but nodes too go by logical index, as in `hwloc-calc`.
    ///
    /// # Errors
    /// As for [`resolve`](Self::resolve).
    pub fn resolve_logical(&self, topology: &Topology) -> Result<CpuSet, LocationError> {
        Ok(resolve::terms(&self.terms, topology, Numbering::Logical)?.cpus)
    }

    /// As [`resolve`](Self::resolve), but the indexes of all levels are OS ids.
    ///
    /// # Errors
    /// As for [`resolve`](Self::resolve).
    pub fn resolve_physical(&self, topology: &Topology) -> Result<CpuSet, LocationError> {
        Ok(resolve::terms(&self.terms, topology, Numbering::Physical)?.cpus)
    }

    /// The part of [`resolve`](Self::resolve)'s result that is named explicitly: by a cpulist, a
    /// mask, the index of a core or thread, or as `isolated`. CPUs that come in only through `all`,
    /// `core:all`, a package, a node, a cache, a kind or a device are left out.
    ///
    /// # Errors
    /// As for [`resolve`](Self::resolve).
    pub fn named_cpus(&self, topology: &Topology) -> Result<CpuSet, LocationError> {
        Ok(resolve::terms(&self.terms, topology, Numbering::Printed)?.named)
    }

    /// The CPUs in its cpulists and masks that are not online, which `resolve` ignores.
    pub fn offline_cpus(&self, topology: &Topology) -> CpuSet {
        let listed = self.terms.iter().filter_map(|term| match &term.operand {
            Operand::Cpus(cpus) => Some(cpus),
            _ => None,
        });
        &listed.collect::<CpuSet>() - topology.cpus()
    }

    /// How much of a machine's devices must be read to resolve it. `gpu:N` needs
    /// [`Devices::Read`], since MIG instances can change how GPUs are counted.
    pub fn devices(&self) -> Devices {
        let steps = self.terms.iter().flat_map(|term| match &term.operand {
            Operand::Path(steps) => &steps[..],
            _ => &[],
        });
        let needs = steps.map(|step| match step {
            Step::Select(ObjectType::Gpu, _) => Devices::Read,
            Step::Pci(_) | Step::Named(_) | Step::Select(ObjectType::Nic, _) => {
                Devices::WithoutLinks
            }
            _ => Devices::Skip,
        });
        needs.fold(Devices::Skip, Devices::max)
    }
}

impl From<CpuSet> for Location {
    fn from(cpus: CpuSet) -> Self {
        let term = (!cpus.is_empty()).then(|| Term {
            text: cpus.to_string(),
            operator: Operator::Add,
            operand: Operand::Cpus(cpus),
        });
        Self {
            terms: term.into_iter().collect(),
        }
    }
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        Ok(Self {
            terms: parse::terms(text)?,
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms: Vec<_> = self.terms.iter().map(|term| term.text.as_str()).collect();
        f.pad(&terms.join(" "))
    }
}

impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Location {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a cpulist or a location, in quotes")]
        enum TextOrCpu {
            Text(String),
            Cpu(u32),
        }

        let written = match deserializer.is_human_readable() {
            true => TextOrCpu::deserialize(deserializer)?,
            false => TextOrCpu::Text(String::deserialize(deserializer)?),
        };
        match written {
            TextOrCpu::Text(text) => text.parse(),
            TextOrCpu::Cpu(id) => id.to_string().parse(),
        }
        .map_err(serde::de::Error::custom)
    }
}
