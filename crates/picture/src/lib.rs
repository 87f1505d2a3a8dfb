//! Pictures of machines and plans, as SVG and as text for a terminal. Nothing here does I/O.
//!
//! ```
//! use pinfold::picture::{ColourMode, plan_svg, plan_text};
//! use pinfold::{JobSpec, Topology, plan};
//!
//! let machine = Topology::from_synthetic("pack:2 numa:1 core:4 pu:2")?;
//! let plan = plan(&machine, &JobSpec::tasks(3).cores(2))?;
//! let overview = plan.overview(&machine);
//!
//! assert!(plan_text(&overview, ColourMode::Plain).contains(" 2 2 . ."));
//! assert!(plan_svg(&overview).starts_with("<svg"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod columns;
mod gpus;
mod numbers;
mod occupancy;
mod palette;
mod reasons;
mod report;
mod svg;
mod table;
mod text;
mod warnings;
mod words;

pub use columns::table_lines;
pub use gpus::gpu_name;
pub use svg::{machine_svg, plan_svg};
pub use text::{ColourMode, explanation_text, machine_text, map_text, plan_text, reasons_text};
pub use warnings::warning_text;
