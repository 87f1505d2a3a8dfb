//! Tests of the `pinfold` binary that pass on any Linux machine, without privileges.

mod arenas;
mod audit;
mod docs;
mod clusters;
mod exec;
mod machines;
mod odd_machines;
mod pictures;
mod run;
mod scheduler;
mod support;
mod usage;
