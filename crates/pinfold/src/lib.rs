//! Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.
//!
//! Describe a job with [`JobSpec`], [`plan()`] it on a [`Topology`], and start each [`Task`] in its
//! place with [`Place::spawn`]:
//!
//! ```
//! use std::process::Command;
//!
//! use pinfold::{Devices, JobSpec, Place};
//!
//! let backend = pinfold::backend()?;
//! let machine = backend.topology(Devices::Skip)?;
//! let plan = pinfold::plan(&machine, &JobSpec::tasks(1).cpus(1))?;
//! for task in &plan.tasks {
//!     let child = backend.spawn(task, Command::new("true"))?;
//!     assert!(child.wait()?.success());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! | --- | --- |
//! | read another machine | [`load`] |
//! | share a machine among jobs | [`Ledger`] |
//! | place a thread or a running process | [`Place`] |
//! | do all that `pinfold run` does | [`run`] |
//! | do all that `pinfold pin` does | [`pin`] |
//! | wait for a job's tasks | [`Supervisor`] |
//! | confine them | [`cgroup`] |
//! | find what is misplaced | [`audit`] |
//! | test without the machine | [`Sim`] |
//!
//! The features `archives`, `contract`, `launchers`, `pictures`, `pool`, `settings`, `sim`, `toml` and
//! `xml` are on by default. Planning, the ledger, placing and cgroups need none of them.

#![forbid(unsafe_code)]

mod backend;
mod environment;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
pub mod ledger_file;
mod own_process;
#[cfg(target_os = "linux")]
pub mod pin;
#[cfg(feature = "pool")]
mod pools;
#[cfg(feature = "launchers")]
pub mod rank;
mod replay;
#[cfg(target_os = "linux")]
pub mod run;
#[cfg(feature = "settings")]
pub mod settings;
mod source;
#[doc(hidden)]
pub mod strings;
mod supervisor;
mod words;
mod workers;

pub use backend::{backend, bind_to_node, native_backend, place_thread};
pub use environment::{environment, set_environment, task_variables};
#[cfg(target_os = "linux")]
pub use error::Error;
pub use own_process::OwnProcess;
#[cfg(feature = "pool")]
pub use pinfold_arena::{
    Bank, BankBuffer, BankCounts, Buffer, GlobalPool, Pool, PoolError, Replicated, allocator_api2,
};
#[cfg(all(feature = "pool", target_os = "linux"))]
pub use pinfold_arena::{SharedBank, SharedBuffer, SharedMemory, SharedReplica};
pub use pinfold_backend::{
    Backend, BackendError, Child, Exit, Pid, Place, Placement, Report, Signal, audit, cgroup,
    kernel,
};
#[cfg(feature = "contract")]
pub use pinfold_contract as contract;
pub use pinfold_launchers::SeeGpus;
#[cfg(feature = "launchers")]
pub use pinfold_launchers::{Groups, Launch};
#[cfg(target_os = "linux")]
pub use pinfold_os_linux::Linux;
#[cfg(feature = "sim")]
pub use pinfold_os_sim::{Sim, SimCgroups, SimFault, SimOptions};
#[cfg(feature = "pictures")]
pub use pinfold_picture as picture;
pub use pinfold_placement::{
    ArenaSpec, BankSpec, ByteSize, Cluster, Fleet, Grant, Host, JobSpec, Ledger, MemoryPolicy,
    Outline, Overview, Plan, Refusal, Task, check, explain, plan,
};
pub use pinfold_topo_model::{
    CpuId, CpuSet, Devices, ErrorKind, Level, Location, LogicalIndex, NodeId, NodeSet, Shared,
    Topology,
};
#[cfg(feature = "pool")]
pub use pools::{buffer_on, pool, task_pool};
#[cfg(all(feature = "pool", target_os = "linux"))]
pub use pools::{task_bank, task_replica};
#[cfg(feature = "archives")]
pub use source::capture;
pub use source::{load, read_text};
pub use supervisor::Supervisor;
pub use workers::Workers;

/// The parts of a [`Topology`], and how to describe a machine by hand.
pub mod machine {
    pub use pinfold_topo_model::{
        CpuQuota, Description, Device, DeviceId, DeviceKind, Domain, GpuPartition, HugePages, Id,
        IdSet, Ids, Link, Locality, LocationError, MaskStyle, MemoryKind, Node, ParseError,
        PciAddress, RdmaPort, ReadError, TopologyError, Vendor, limits,
    };

    pub use crate::source::LoadError;
}

/// The values of a [`JobSpec`]'s keys.
pub mod job {
    pub use pinfold_placement::{
        ArenaMemory, ArenaScope, Binding, Budget, Distribution, FileError, GpuVisibility,
        HostLists, HostOrder, HostSet, HugePageChoice, JobChange, JobError, JobKey, KeyValue,
        MemoryRequest, NodeChoice, Order, Runs, Term, with_spelling,
    };
}

/// The parts of a [`Plan`] and of a [`Refusal`], and what [`check()`] finds.
pub mod plan {
    pub use pinfold_placement::{
        Arena, AssignedDevice, BankSet, Charge, ClusterError, DeviceClass, Fault, Faults, GangSize,
        Hosts, Layout, LayoutError, LayoutFault, Memory, Note, Obstacle, Pattern, Reason, Span,
        Suggestion, Unit,
    };
}

/// The results and errors of a [`Ledger`].
pub mod ledger {
    pub use pinfold_placement::{
        Availability, Fit, Free, Gang, GangError, LedgerError, Repair, SharedJob,
    };

    pub use crate::replay::{Replay, ReplayedGrant, replay};
}

/// The results of [placing](Place) a thread or a process, and of [supervising](Supervisor) tasks.
pub mod place {
    pub use pinfold_backend::{Capabilities, Outcome, Part, Placed, Shortfall, Unsupported};
    #[cfg(feature = "sim")]
    pub use pinfold_os_sim::LoggedCall;

    pub use crate::supervisor::Failure;
}

/// Working with other launchers: their flags, their variables, and plans in their formats.
pub mod launchers {
    #[cfg(feature = "launchers")]
    pub use pinfold_launchers::{
        ExportError, ExportFormat, Exported, FlagError, Group, LaunchRefusal, Launcher, RankError,
        SlurmSite, Tier, TreeNode, export, export_in, locality,
    };
    pub use pinfold_launchers::{OpenMp, Template, TemplateError, thread_count};
    pub use pinfold_launchers::{Variables, VisibilityError, resource_variables};
}

/// What a [`Pool`] reports, a shared buffer's handle, and the layout that this process was given.
#[cfg(feature = "pool")]
pub mod pool {
    pub use pinfold_arena::ArenaUsage;
    #[cfg(target_os = "linux")]
    pub use pinfold_arena::BufferHandle;

    pub use crate::pools::task_layout;
}
