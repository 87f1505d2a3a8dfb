//! The `-t` flag, which names the machine to work on.

use std::ffi::OsString;

use pinfold::machine::LoadError;
use pinfold::{Devices, Topology};

use crate::error::{Error, Result};
use crate::settings;

/// The help of `-t`. Some commands declare the flag themselves, such as to take it several times.
pub(crate) const HELP: &str = "The machine: a directory that holds sys/, a tar archive of one, \
    hwloc XML, pinfold's JSON, or a description such as 'pack:2 numa:2 core:8 pu:2' \
    [default: this machine]";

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

/// The machine that `-t` names. Without the flag, the machine that the settings simulate, if they
/// choose the simulator, or else this machine.
pub(crate) fn load(flag: Option<&OsString>, devices: Devices) -> Result<Topology> {
    match settings::is_simulated() {
        true => load_simulated(flag, devices),
        false => read(flag, devices),
    }
}

/// The machine that `-t` names, or else that of the `topology` setting, or else this machine.
pub(crate) fn load_simulated(flag: Option<&OsString>, devices: Devices) -> Result<Topology> {
    let (flag, setting) = (
        flag.cloned(),
        settings::get().topology.clone().map(Into::into),
    );
    let source = settings::flag_or(&flag, "topology", &setting);
    read(source, devices).map_err(|error| error.cite_settings(&["topology"]))
}

fn read(source: Option<&OsString>, devices: Devices) -> Result<Topology> {
    let Some(source) = source else {
        return (pinfold::native_backend().topology(devices)).map_err(Error::input);
    };
    pinfold::load(source, devices).map_err(|error| match error {
        LoadError::UnknownFormat { .. } => Error::input(error).hint(FORMATS),
        _ => Error::input(error),
    })
}
