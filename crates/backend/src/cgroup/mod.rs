//! A hierarchy of cpusets that tasks cannot leave, on cgroup version 2 or 1.
//!
//! ```text
//! BASE/pinfold/user-USER/job-JOB/step-STEP[/task-TASK]
//! ```
//!
//! A [`Hierarchy`] starts [`Job`]s, which start [`Step`]s, which hold the processes. Any number of
//! processes may work in one hierarchy at once. Each holds a lock on the groups that it uses, which
//! the kernel releases when it dies, so [`Hierarchy::collect`] knows which have been abandoned. A
//! job that [persists](Job::persist) is never abandoned, and waits for [`Hierarchy::adopt`].
//!
//! ```no_run
//! use std::process::Command;
//!
//! use pinfold::cgroup::{Hierarchy, Leftovers, Limits};
//! use pinfold::{Place, Placement};
//!
//! # fn confine(backend: std::sync::Arc<dyn pinfold::Backend>) -> Result<(), Box<dyn std::error::Error>> {
//! let limits = Limits::new("2-5".parse()?, "0".parse()?);
//! let job = Hierarchy::find(backend.clone())?.start_job("alice", "42", &limits)?;
//! let step = job.start_step("0", &limits)?;
//! backend.spawn(Placement::new().cgroup(&step), Command::new("make"))?.wait()?;
//! step.end(Leftovers::Kill)?;
//! job.end()?;
//! # Ok(())
//! # }
//! ```

mod allowance;
mod apply;
mod base;
mod ceilings;
mod collect;
mod control;
mod cover;
mod cpu;
mod error;
mod group;
mod handles;
mod headroom;
mod hierarchy;
mod job;
mod limits;
mod memory;
mod mounts;
mod name;
mod pages;
mod partition;
mod patience;
mod pins;
mod resize;
mod resized;
mod step;
mod teardown;
mod tree;
mod usage;

pub(crate) use allowance::Allowance;
pub use ceilings::Ceilings;
pub use collect::Collected;
pub use error::CgroupError;
pub use handles::Cgroup;
pub use headroom::memory_headroom;
pub use hierarchy::{Hierarchy, PersistentJob};
pub use job::Job;
pub use limits::{Limits, Partition};
pub use resized::{Migrated, Repinned, Resized};
pub use step::{Ending, Step};
pub use teardown::Leftovers;
pub use usage::Usage;

pub(crate) use handles::Entrance;
pub(crate) use patience::write_patiently;
