//! The pool as its users see it, on simulated nodes and on this machine.

mod churn;
mod lock_free;
mod making;
mod model;
mod nodes;
mod owners;
#[cfg(target_os = "linux")]
mod processes;
#[cfg(target_os = "linux")]
mod stress;
mod support;
