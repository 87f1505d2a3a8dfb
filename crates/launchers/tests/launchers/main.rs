//! The launchers' translations, exports and variables.

mod any_input;
mod beside;
mod exports;
mod flags;
mod gpu_runtimes;
mod nics;
mod ranks;
mod recorded;
mod site;
mod srun_gpus;
mod support;
mod threads;
