//! CPU and node sets, and the topology of a machine.
//!
//! Every reader fills in a plain [`Description`]. [`Topology::new`] validates it, resolves its
//! contradictions and orders its CPUs. Nothing here does I/O.
//!
//! ```
//! use pinfold::machine::{Description, Domain};
//! use pinfold::{CpuId, Level, Topology};
//!
//! let mut machine = Description::new("0-3".parse()?);
//! machine.add(Level::Core, Domain::new("0,2".parse()?));
//! machine.add(Level::Core, Domain::new("1,3".parse()?));
//! let topology = Topology::new(machine)?;
//!
//! assert_eq!(topology.order(), [0, 2, 1, 3].map(CpuId));
//! let core = topology.domain_of(Level::Core, CpuId(3)).unwrap();
//! assert_eq!(core.cpus.to_string(), "1,3");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

// The derives of `wire` expand to paths that start with this crate's name.
extern crate self as pinfold_topo_model;

#[doc(hidden)]
pub mod cgroup;
mod classify;
mod cpulist;
mod description;
mod device;
mod device_id;
mod error;
mod id;
mod json;
mod level;
pub mod limits;
mod link;
mod locality;
mod location;
mod mask;
mod nesting;
mod nic;
mod node;
mod normalize;
mod pci;
mod query;
mod read;
mod set;
mod synthetic;
pub mod sysfs;
mod topology;
#[doc(hidden)]
pub mod wire;
#[cfg(feature = "xml")]
mod xml;

pub use description::{CpuQuota, Description, Domain};
pub use device::{Device, DeviceKind, GpuPartition, Vendor};
pub use device_id::DeviceId;
pub use error::{ErrorKind, ParseError};
pub use id::{CpuId, Id, LogicalIndex, NodeId};
pub use level::Level;
pub use link::Link;
pub use locality::{Locality, Shared};
pub use location::{Location, LocationError};
pub use mask::MaskStyle;
pub use nic::RdmaPort;
pub use node::{HugePages, MemoryKind, Node};
pub use pci::PciAddress;
pub use read::ReadError;
pub use set::{CpuSet, IdSet, Ids, NodeSet};
pub use sysfs::Devices;
pub use topology::{Topology, TopologyError};
