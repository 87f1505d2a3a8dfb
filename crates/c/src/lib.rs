//! The C interface of pinfold. Rust programs use the `pinfold` crate instead.
//!
//! `include/pinfold.h` is generated from this crate, so the items' docs are written for C. The
//! comment at its top, which is in `cbindgen.toml`, has the conventions.
//!
//! ```
//! use std::ptr::null_mut;
//!
//! use pinfold_c::*;
//!
//! let mut count = 0;
//! // SAFETY: the strings end in NUL, and the other pointers are null or to live values.
//! unsafe {
//!     let machine = pinfold_topology_load(c"core:8 pu:1".as_ptr(), null_mut());
//!     let plan = pinfold_plan_new(machine.as_deref(), c"tasks = 2".as_ptr(), null_mut());
//!     pinfold_plan_task_count(plan.as_deref(), &mut count, null_mut());
//! }
//! assert_eq!(count, 2);
//! ```
//!
//! # Safety
//!
//! All functions have one contract. Each raw pointer is null or valid for the whole call: a string
//! ends in NUL, a buffer has `size` writable bytes, and an out-parameter is writable.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

#[cfg(panic = "abort")]
compile_error!(
    "a panic would abort the C program that calls this library: build it with `--profile bindings`"
);

mod arguments;
mod error;
mod ledger;
mod machine;
mod place;
mod plan;
mod task;

pub use error::*;
pub use ledger::*;
pub use machine::*;
pub use place::*;
pub use plan::*;
pub use task::*;

/// The header promises that any thread may use any handle.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(pinfold_backend, pinfold_topology, pinfold_plan)>();
    is_shareable::<(pinfold_ledger, pinfold_error)>();
};
