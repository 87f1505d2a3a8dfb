//! A hierarchy of cpusets that confine tasks, on cgroup version 2 or 1.
//!
//! ```text
//! BASE/pinfold/user-USER/job-JOB/step-STEP[/task-TASK]
//! ```
//!
//! A [`Hierarchy`] starts [`Job`]s, which start [`Step`]s, which hold the processes. Any number of
//! processes may work in one hierarchy at once. Each locks the cgroups that it uses, and the kernel
//! releases those locks when it dies. [`Hierarchy::collect`] removes the cgroups that nobody has
//! locked. A job that [persists](Job::persist) is never collected, and waits for
//! [`Hierarchy::adopt`].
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

mod affinities;
mod ancestors;
mod apply;
mod base;
mod collect;
mod configure;
mod cpu;
mod cpuset;
mod files;
mod freezer;
mod group;
mod handles;
mod hierarchy;
mod job;
mod job_hold;
mod locks;
mod memory;
mod mounts;
mod name;
mod pages;
mod partition;
mod process_limits;
mod resize;
mod resized;
mod signal;
mod step;
mod teardown;
mod timeout;
mod tree;
mod usage;

pub use crate::error::CgroupError;
pub use crate::limits::{Limits, Partition};
pub use collect::Collected;
pub use handles::Cgroup;
pub use hierarchy::{Hierarchy, PersistentJob};
pub use job::Job;
pub use process_limits::{Ceilings, memory_headroom};
pub use resized::{Migrated, Repinned, Resized};
pub use step::{Ending, Step};
pub use teardown::Leftovers;
pub use usage::ResourceUsage;

pub(crate) use cpuset::CpusAndNodes;
pub(crate) use handles::Destination;
