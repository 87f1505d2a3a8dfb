//! The `-t` flag, which names the machine to work on.

use std::ffi::OsString;

use pinfold::machine::LoadError;
use pinfold::settings::BackendChoice;
use pinfold::{Devices, Topology};

use crate::error::{Error, Result};
use crate::settings;

/// The help of `-t`, for commands that declare it themselves in order to take several.
pub(crate) const HELP: &str = "A directory that holds sys/, a tar archive of one, hwloc XML, pinfold's JSON, \
    or a description such as 'pack:2 numa:2 core:8 pu:2' [default: this machine]";

const FORMATS: &str = "\
-t takes a directory that holds sys/, a tar archive of one (plain, gzip, bzip2 or xz), hwloc XML,
pinfold's JSON, or a description such as 'pack:2 numa:2 core:8 pu:2'. It does not take what lscpu,
numactl or nvidia-smi print. Run `pinfold capture FILE.tar.gz` on the machine, and give -t that file.";

#[derive(clap::Args)]
pub(crate) struct SourceArgs {
    #[arg(short = 't', long, value_name = "SOURCE", help = HELP)]
    topology: Option<OsString>,
}

impl SourceArgs {
    pub(crate) fn is_given(&self) -> bool {
        self.topology.is_some()
    }

    pub(crate) fn load(&self, devices: Devices) -> Result<Topology> {
        load(self.topology.as_ref(), devices)
    }
}

/// The machine that `source` describes, or else the simulated one of the settings, or else this one.
pub(crate) fn load(source: Option<&OsString>, devices: Devices) -> Result<Topology> {
    let settings = settings::get();
    let simulated = settings
        .topology
        .as_ref()
        .filter(|_| settings.backend == BackendChoice::Sim);
    match source.cloned().or(simulated.map(OsString::from)) {
        Some(source) => pinfold::load(source, devices).map_err(|error| match error {
            LoadError::UnknownFormat { .. } => Error::input(format!("{error}\n{FORMATS}")),
            _ => Error::input(error),
        }),
        None => pinfold::native_backend()
            .topology(devices)
            .map_err(Error::input),
    }
}
