//! The simulator, and the transactions of `pinfold-backend` on it.

mod accounting;
mod applying;
mod cgroups;
#[cfg(unix)]
mod children;
mod contract;
mod each_call_fails;
mod memory;
mod persistence;
mod placing;
mod support;
