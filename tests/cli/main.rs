//! Tests of the `pinfold` binary that pass on any Linux machine, without privileges.

mod run;
mod support;
mod usage;
