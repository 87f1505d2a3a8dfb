//! The simulator, and the transactions of `pinfold-backend` on it.

mod cgroups;
mod contract;
mod each_call_fails;
mod memory;
mod placing;
mod support;
