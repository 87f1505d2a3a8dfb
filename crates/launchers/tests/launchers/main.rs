//! The launchers' translations, exports and variables.

mod any_input;
mod beside;
mod exports;
mod flags;
mod ranks;
mod recorded;
mod runtimes;
mod site;
mod srun_gpus;
mod support;
mod threads;
