//! Tests of the `pinfold` binary that pass on any Linux machine, without privileges.

mod support;
mod usage;
