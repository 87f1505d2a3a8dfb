//! The flags that describe a cluster: `--hosts`, and `-t` once for each kind of machine.

use std::ffi::OsString;
use std::path::Path;

use pinfold::plan::Hosts;
use pinfold::{Cluster, Devices, Host};

use crate::error::{Error, Result};
use crate::files::{MAX_JOB_FILE, read_text};
use crate::source;

#[derive(clap::Args)]
pub(crate) struct HostArgs {
    #[arg(short = 't', long, value_name = "SOURCE")]
    #[arg(help = format!("{}. Repeat it for hosts that differ", source::HELP))]
    topology: Vec<OsString>,
    /// The hosts, each used by this job alone: a count, names such as 'node[01-16]', or a hostfile
    #[arg(long, value_name = "N|NAMES|FILE")]
    hosts: Option<String>,
}

impl HostArgs {
    /// Without `--hosts`, the hosts are those that the job or plan has `named`, or else one for
    /// each `-t`.
    pub(crate) fn load(&self, devices: Devices, named: Vec<Host>) -> Result<Cluster> {
        let sources = self.topology.len();
        let mut hosts = match &self.hosts {
            Some(text) => parse(text)?,
            None if !named.is_empty() && (sources <= 1 || !are_numbered(&named)) => named,
            None if sources > 1 => Host::numbered(sources as u32).map_err(Error::input)?,
            None => vec![Host::new(Hosts::LOCALHOST)],
        };
        if sources > 1 && hosts.iter().all(|host| host.machine == 0) {
            if sources != hosts.len() {
                return Err(Error::input(format!(
                    "there are {} hosts and {sources} machines: give -t once, or once for each \
                     host, or say machine=INDEX in a hostfile",
                    hosts.len()
                )));
            }
            hosts
                .iter_mut()
                .zip(0..)
                .for_each(|(host, machine)| host.machine = machine);
        }
        let machines =
            (0..sources.max(1)).map(|index| source::load(self.topology.get(index), devices));
        Cluster::new(machines.collect::<Result<_>>()?, hosts).map_err(Error::input)
    }
}

/// Whether the hosts have the default names `n0`, `n1` and so on.
pub(crate) fn are_numbered(hosts: &[Host]) -> bool {
    (0..)
        .zip(hosts)
        .all(|(index, host): (u32, _)| host.name == format!("n{index}"))
}

/// Whether `text` looks like a file's name. A missing hostfile must be an error, and not a host.
fn looks_like_a_file(text: &str) -> bool {
    const ENDINGS: &str = "file hosts nodelist .txt .list .lst .cfg .conf .csv";
    let text = text.to_ascii_lowercase();
    ENDINGS.split(' ').any(|end| text.ends_with(end)) || text.starts_with("hostfile")
}

fn parse(text: &str) -> Result<Vec<Host>> {
    let path = Path::new(text);
    let hosts = if text.bytes().all(|byte| byte.is_ascii_digit()) && !text.is_empty() {
        Host::numbered(text.parse().unwrap_or(u32::MAX))
    } else if text.contains('/') || path.is_file() || looks_like_a_file(text) {
        return Host::parse_file(&read_text(path, MAX_JOB_FILE)?)
            .map_err(|error| Error::file(path, error));
    } else {
        Host::parse_list(text).map(Host::merge)
    };
    hosts.map_err(|error| Error::input(format!("--hosts: {error}")))
}
