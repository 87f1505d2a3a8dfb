//! Tests of the `pinfold` binary that pass on any Linux machine, without privileges.

mod agent;
mod agent_runs;
mod arenas;
mod audit;
mod clusters;
mod docs;
mod errors;
mod exec;
mod files;
mod formats;
mod gpus;
mod ledger;
mod machines;
mod nvml;
mod odd_machines;
mod pictures;
mod pin;
mod ranks;
mod run;
mod scheduler;
mod settings;
mod support;
mod translated;
mod usage;
mod variables;
