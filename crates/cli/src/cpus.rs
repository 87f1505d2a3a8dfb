//! `pinfold cpus`: turns a location into a set of CPUs.

use std::io::Write;
use std::process::ExitCode;

use pinfold::machine::MaskStyle;
use pinfold::{CpuSet, Devices, Level, Location, Topology};

use crate::error::{Error, Result};
use crate::output::Output;
use crate::source::SourceArgs;

const EXAMPLES: &str = "\
Examples:
  pinfold cpus package:1.core:0-3          the first four cores of the second package
  pinfold cpus all '~core:0'               everything but the first core
  pinfold cpus core:all.pu:0 xallowed      one thread of each core that the cgroup permits
  pinfold cpus kind:performance            the fast cores of a hybrid processor
  pinfold cpus os=eth0 --format taskset    the CPUs near a NIC, as a mask
  pinfold cpus gpu:0 --os-id numa          the nodes of the CPUs near a GPU
  pinfold cpus 0 --shares 64               what two CPUs have in common";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Read the indexes in locations as OS ids
    #[arg(long, visible_alias = "pi", overrides_with = "logical_input")]
    physical_input: bool,
    /// Read them as logical indexes, as hwloc-calc does [default: OS ids for NUMA nodes, logical
    /// indexes for all else]
    #[arg(long, visible_alias = "li")]
    logical_input: bool,
    /// Keep only the lowest CPU
    #[arg(long)]
    single: bool,
    /// How to print the set
    #[arg(long, value_enum, default_value = "list", group = "answer")]
    format: Format,
    /// Print how many domains of this level have a CPU in the set
    #[arg(long, value_name = "LEVEL", group = "answer")]
    count: Option<Level>,
    /// Print the indexes of those domains, as a location takes them
    #[arg(long, value_name = "LEVEL", group = "answer")]
    index: Option<Level>,
    /// Print the OS ids of those domains
    #[arg(long, value_name = "LEVEL", group = "answer")]
    os_id: Option<Level>,
    /// Print the levels, such as L3 or package, that the set shares with another
    #[arg(long, value_name = "LOCATION", group = "answer")]
    shares: Option<Location>,
    /// A cpulist, a 0x mask, or steps such as numa:1.core:0-3. Several are added up; one that
    /// starts with ~ is subtracted, with x intersected, and with ^ toggled
    #[arg(value_name = "LOCATION", required = true)]
    locations: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A cpulist: 0-3,8
    List,
    /// A kernel mask: 0000010f
    Mask,
    /// One number: 0x10f
    Taskset,
    /// An hwloc bitmap: 0x0000010f
    Hwloc,
}

impl Args {
    pub(crate) fn run(self, out: &mut Output) -> Result<ExitCode> {
        let location: Location = self.locations.join(" ").parse().map_err(Error::input)?;
        let needs = self.shares.iter().map(Location::devices);
        let topology = self
            .source
            .load(needs.fold(location.devices(), Devices::max))?;
        let mut cpus = self.resolve(&location, &topology)?;
        if self.single {
            cpus = cpus.first().into_iter().collect();
        }
        let answer = if let Some(level) = self.count.or(self.index).or(self.os_id) {
            self.domains(level, &cpus, &topology)?
        } else if let Some(other) = &self.shares {
            let other = self.resolve(other, &topology)?;
            topology.locality_of_sets(&cpus, &other).to_string()
        } else {
            match self.format {
                Format::List => cpus.to_string(),
                Format::Mask => cpus.to_mask(MaskStyle::Kernel),
                Format::Taskset => cpus.to_mask(MaskStyle::Taskset),
                Format::Hwloc => cpus.to_mask(MaskStyle::Hwloc),
            }
        };
        writeln!(out, "{answer}")?;
        Ok(ExitCode::SUCCESS)
    }

    fn resolve(&self, location: &Location, topology: &Topology) -> Result<CpuSet> {
        let cpus = if self.physical_input {
            location.resolve_physical(topology)
        } else if self.logical_input {
            location.resolve_logical(topology)
        } else {
            location.resolve(topology)
        };
        let cpus = cpus.map_err(Error::input)?;
        if cpus.is_empty() && !location.offline_cpus(topology).is_empty() {
            return Err(Error::input(format!(
                "{location} has no online CPU: the online CPUs are {}",
                topology.cpus()
            )));
        }
        Ok(cpus)
    }

    /// The answer to `--count`, `--index` or `--os-id`.
    fn domains(&self, level: Level, cpus: &CpuSet, topology: &Topology) -> Result<String> {
        let (domains, indexes) = (topology.domains(level), topology.indexes_in(level, cpus));
        if domains.is_empty() {
            return Err(Error::input(format!("no {level} of this machine is known")));
        }
        Ok(if self.count.is_some() {
            indexes.len().to_string()
        } else if self.os_id.is_some() || (level == Level::Numa && !self.logical_input) {
            let ids = indexes.iter().map(|index| domains[index.0].os_id);
            let no_id = || Error::input(format!("this machine gives no OS id to a {level}"));
            joined(ids.collect::<Option<_>>().ok_or_else(no_id)?)
        } else if level == Level::Numa {
            // hwloc's logical indexes also count the nodes that have only memory.
            let nodes = topology.nodes_in_logical_order().into_iter().enumerate();
            let touched = nodes.filter(|(_, node)| !node.cpus.is_disjoint(cpus));
            joined(touched.map(|(index, _)| index).collect())
        } else {
            joined(indexes)
        })
    }
}

fn joined(numbers: Vec<impl ToString>) -> String {
    numbers
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}
