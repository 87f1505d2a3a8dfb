//! The pure planner: from a topology and a job to a plan.
//!
//! [`plan()`] reads no file, clock or environment, so a scheduler, the node and a CI job all reach
//! the same [`Plan`]. [`check()`] judges a plan and shares no logic with the planner.
//!
//! ```
//! use pinfold::{JobSpec, Topology, check, plan};
//!
//! let machine = Topology::from_synthetic("pack:2 numa:1 core:8 pu:1")?;
//! let job = JobSpec::tasks(3);
//! let plan = plan(&machine, &job)?;
//!
//! let shares: Vec<String> = plan.tasks.iter().flat_map(|task| &task.cpus).map(|cpus| cpus.to_string()).collect();
//! assert_eq!(shares, ["0-3", "4-7", "8-15"]);
//! check(&machine, &job, &plan)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod gang;
mod job;
mod layout;
mod ledger;
mod plan;
#[cfg(feature = "schema")]
mod schema;
mod solve;
mod stored;

pub use check::{Fault, Faults, check};
pub use gang::{Fleet, Gang, GangError};
pub use job::bytes::ByteSize;
pub use job::device::{AssignedDevice, DeviceClass};
pub use job::key::{JobChange, JobKey, KeyValue, Term, with_spelling};
pub use job::{ArenaMemory, ArenaScope, ArenaSpec, BankSpec, Budget, HugePageChoice};
pub use job::{
    Binding, Distribution, GpuVisibility, HostLists, HostOrder, HostSet, JobError, JobSpec,
    MemoryRequest, NodeChoice, Order, Runs,
};
pub use layout::{Arena, BankSet, Layout, LayoutError, LayoutFault};
pub use ledger::{Availability, Fit, Free, Grant, Ledger, LedgerError, Repair, SharedJob};
pub use pinfold_topo_model::DeviceId;
pub use plan::cluster::{Cluster, ClusterError, Host, Hosts};
pub use plan::explain;
pub use plan::note::Note;
pub use plan::outline::Outline;
pub use plan::overview::{Overview, Pattern};
pub use plan::refusal::{Obstacle, Reason, Refusal, Suggestion, Unit};
pub use plan::span::Span;
pub use plan::task::{Charge, Memory, MemoryPolicy, Task};
pub use plan::{GangSize, Plan, plan};
pub use stored::FileError;
