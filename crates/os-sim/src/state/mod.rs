//! The data that the simulated kernel consists of.
//!
//! Nothing here knows the `Kernel` that holds it. The rules that change several parts at once are
//! `impl Kernel` blocks in the modules beside this one.

pub(crate) mod cgroup;
pub(crate) mod fault;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod space;
pub(crate) mod streams;
#[cfg(unix)]
pub(crate) mod watch;
