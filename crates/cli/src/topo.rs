//! `pinfold topo`: shows a machine.

use std::io::Write;
use std::process::ExitCode;

use pinfold::Devices;

use crate::error::Result;
use crate::output::Output;
use crate::source::SourceArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold topo
  pinfold topo -t 'pack:2 numa:2 l3:2 core:8 pu:2'
  pinfold topo -t node7.tar.gz --format xml > node7.xml
  pinfold topo --format svg > machine.svg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// The output format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A summary, with identical parts folded
    Text,
    /// The whole topology, which -t reads back
    Json,
    /// hwloc's XML, for lstopo and other tools
    Xml,
    /// A picture
    Svg,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let topology = self.source.load(Devices::Read)?;
        match self.format {
            Format::Text => out.write_all(pinfold::picture::machine_text(&topology).as_bytes())?,
            Format::Json => out.json(&topology)?,
            Format::Xml => out.write_all(topology.to_xml().as_bytes())?,
            Format::Svg => out.write_all(pinfold::picture::machine_svg(&topology).as_bytes())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
