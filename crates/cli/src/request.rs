//! A job as the command line gives it, which with a launcher's flags depends on the hosts.

use std::io;

use pinfold::launchers::LaunchRefusal;
use pinfold::ledger_file::Translation;
use pinfold::plan::Hosts;
use pinfold::{Devices, JobSpec, Launch, SeeGpus};

use crate::error::{Error, Result};
use crate::job::{JobArgs, MAX_JOB_FILE, see_gpus};

pub(crate) enum Request {
    Own(Box<JobSpec>),
    /// With those of our own flags that move no task.
    Launch(Box<Launch>, Box<JobArgs>),
}

impl Request {
    pub(crate) fn launch(&self) -> Option<&Launch> {
        match self {
            Self::Own(_) => None,
            Self::Launch(launch, _) => Some(launch),
        }
    }

    /// Whether the machines' devices must be read.
    pub(crate) fn devices(&self) -> Devices {
        match self {
            Self::Own(job) => job.devices(),
            Self::Launch(launch, _) => Devices::read_if(launch.needs_devices()),
        }
    }

    pub(crate) fn job<'a>(&self, hosts: impl Into<Hosts<'a>>) -> Result<JobSpec> {
        match self {
            Self::Own(job) => Ok(JobSpec::clone(job)),
            Self::Launch(launch, flags) => {
                let hosts = hosts.into();
                flags.clone().over(seen(launch, hosts)?.job(hosts)?)
            }
        }
    }

    /// Why a launcher would place the job so.
    pub(crate) fn reasons(&self, hosts: Hosts) -> Result<Vec<String>> {
        match self {
            Self::Own(_) => Ok(Vec::new()),
            Self::Launch(launch, _) => Ok(seen(launch, hosts)?.reasons(hosts)?),
        }
    }

    /// How a launcher's `job`, as made for the empty machine, follows what a ledger has free.
    pub(crate) fn translation(self) -> Translation {
        let Self::Launch(launch, flags) = self else {
            return Translation::default();
        };
        Translation::new(move |topology, alone, held, free_gpus| {
            let launch = seen(&launch, topology.into()).ok()?.among_gpus(free_gpus);
            let mut job = flags
                .clone()
                .over(launch.job_beside(topology, held).ok()?)
                .ok()?;
            see_gpus(&mut job, topology).ok()?;
            // `--memory-limit` may have turned a share of memory into a size.
            job.arenas.clone_from(&alone.arenas);
            Some(job)
        })
    }
}

/// The launch among the GPUs that this process's variables leave visible. Those can describe only
/// one kind of machine.
fn seen(launch: &Launch, hosts: Hosts) -> Result<Launch> {
    let mut launch = launch.clone();
    if let [machine] = hosts.machines() {
        (launch.see_gpus(machine, |name| std::env::var(name).ok())).map_err(Error::input)?;
    }
    Ok(launch)
}

/// Reads a file that a launcher's flag names.
pub(crate) fn read_named(path: &str) -> io::Result<String> {
    pinfold::read_text(path, MAX_JOB_FILE)
}

impl From<LaunchRefusal> for Error {
    fn from(refusal: LaunchRefusal) -> Self {
        match refusal {
            LaunchRefusal::Site(_) => Self::input(refusal),
            _ => Self::refused(refusal),
        }
    }
}
