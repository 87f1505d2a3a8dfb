//! Tests of the `pinfold` binary that pass on any Linux machine, without privileges.

mod machines;
mod odd_machines;
mod run;
mod support;
mod usage;
