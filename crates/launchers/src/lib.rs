//! Translates between pinfold and other tools. It reads srun's and mpirun's flags as jobs, and
//! ranks and visible GPUs from environment variables. It writes plans as other tools' flags and
//! variables, and groups ranks for collectives.
//!
//! A [`Launch`] translates a launcher's flags into a [`JobSpec`](pinfold_placement::JobSpec), so
//! its defaults and oddities reach the planner as plain data. Nothing here does I/O.
//!
//! ```
//! use pinfold::{Launch, Topology, plan};
//!
//! let machine = Topology::from_synthetic("pack:2 core:4 pu:1")?;
//! let read = |path: &str| std::fs::read_to_string(path);
//! let launch = Launch::srun("srun -n2 -c2 -m block:fcyclic ./solver", read)?;
//! let plan = plan(&machine, &launch.job(&machine)?)?;
//!
//! assert_eq!(plan.tasks[0].cpus, Some("0,4".parse()?));
//! assert_eq!(plan.tasks[1].cpus, Some("1,5".parse()?));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "flags")]
mod command_line;
#[cfg(feature = "flags")]
mod error;
#[cfg(feature = "flags")]
mod export;
#[cfg(feature = "flags")]
mod groups;
#[cfg(feature = "flags")]
mod launch;
#[cfg(feature = "flags")]
mod machine_view;
#[cfg(feature = "flags")]
mod mapping;
#[cfg(feature = "flags")]
mod mpirun;
mod nics;
#[cfg(feature = "flags")]
mod rank;
mod runtime;
#[cfg(feature = "flags")]
mod srun;
mod template;
mod threads;
mod torch;
mod variables;

#[cfg(feature = "flags")]
pub use error::{FlagError, LaunchRefusal};
#[cfg(feature = "flags")]
pub use export::{ExportError, ExportFormat, Exported, export, export_in};
#[cfg(feature = "flags")]
pub use groups::{Group, Groups, Tier, TreeNode, locality};
#[cfg(feature = "flags")]
pub use launch::Launch;
#[cfg(feature = "flags")]
pub use rank::{CommonCpus, FluxJob, GpuBinding, Launcher, Rank, RankError, TaskMap};
pub use runtime::{SeeGpus, VisibilityError, gpu_indexes};
#[cfg(feature = "flags")]
pub use srun::SlurmSite;
pub use template::{Placeholders, Template, TemplateError};
pub use threads::{OpenMp, openmp_pins, thread_count, thread_variables};
pub use torch::{torch_job, torch_variables};
pub use variables::{Variables, resource_variables};
