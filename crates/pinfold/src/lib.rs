//! Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.

#![forbid(unsafe_code)]

mod source;

pub use pinfold_placement::*;
pub use pinfold_topo_model::*;
pub use source::{LoadError, capture, load};
