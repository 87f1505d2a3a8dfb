//! The job that a command line describes: flags, a job file, or a launcher's flags.

mod flags;
mod overrides;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;

use pinfold::launchers::SlurmSite;
use pinfold::ledger_file::Translation;
use pinfold::plan::Hosts;
use pinfold::{Devices, JobSpec, Launch, SeeGpus, Topology};

use self::flags::Given;
use crate::error::{Error, Result};
use crate::files::{MAX_JOB_FILE, read_launcher_file, read_text};
use crate::flag_values::FlagValues;
use crate::{settings, spelling};

#[derive(clap::Args)]
#[command(next_help_heading = "Job file or launcher", args = flags::all())]
pub(crate) struct JobArgs {
    /// Read the job from a TOML or JSON file; flags override it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["srun", "mpirun"])]
    job: Option<PathBuf>,
    /// Place the job as Slurm's srun would with these flags
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    #[arg(conflicts_with = "mpirun")]
    srun: Option<String>,
    /// The site's slurm.conf, or the output of scontrol show config [default: a typical site's]
    #[arg(long, value_name = "FILE", requires = "srun")]
    slurm_conf: Option<PathBuf>,
    /// The site's gres.conf, which lists the cores near each GPU [default: from the topology]
    #[arg(long, value_name = "FILE", requires = "srun")]
    gres_conf: Option<PathBuf>,
    /// Place the job as Open MPI's mpirun would with these flags
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    mpirun: Option<String>,
    #[command(flatten)]
    flags: FlagValues<Given>,
}

impl JobArgs {
    /// Reads the job file or the launcher's flags, if there is either.
    pub(crate) fn request(self) -> Result<Request> {
        self.request_in(|name| std::env::var(name).ok())
    }

    /// As [`request`](Self::request), where `variable` looks up the variables that srun reads.
    pub(crate) fn request_in(self, variable: impl Fn(&str) -> Option<String>) -> Result<Request> {
        let launch = match (&self.srun, &self.mpirun) {
            (Some(flags), _) => Launch::srun_at(&self.site()?, flags, variable, read_launcher_file),
            (_, Some(flags)) => Launch::mpirun(flags, read_launcher_file),
            _ => return Ok(Request::Job(self.own_job()?.into())),
        };
        let launch = launch.map_err(Error::input)?;
        Ok(Request::Launch(launch.into(), Overrides(self.flags.0)))
    }

    fn site(&self) -> Result<SlurmSite> {
        let defaults = settings::get();
        let [slurm_conf, gres_conf] = [
            settings::flag_or(&self.slurm_conf, "slurm_conf", &defaults.slurm_conf),
            settings::flag_or(&self.gres_conf, "gres_conf", &defaults.gres_conf),
        ]
        .map(|path| Some(path?.to_string_lossy()));
        SlurmSite::read(
            slurm_conf.as_deref(),
            gres_conf.as_deref(),
            read_launcher_file,
        )
        .map_err(|error| Error::input(error).cite_settings(&["slurm_conf", "gres_conf"]))
    }

    /// The job file, then the flags, then the settings. A launcher's job takes no settings.
    fn own_job(&self) -> Result<JobSpec> {
        let from_file = match &self.job {
            Some(path) => {
                let job = JobSpec::parse(&read_text(path, MAX_JOB_FILE)?)
                    .map_err(|error| Error::file(path, error))?;
                let flags = self.flags.0.iter().map(|given| given.flag);
                spelling::cite_job_file(path, &job, flags.collect());
                job
            }
            None => JobSpec::default(),
        };
        let mut job = overrides::apply(&self.flags.0, from_file)?;
        settings::fill_in(&mut job);
        job.validate().map_err(Error::input)?;
        Ok(job)
    }
}

/// The job flags that were given beside a launcher's. None of them moves a task.
pub(crate) struct Overrides(Vec<Given>);

impl Overrides {
    pub(crate) fn apply(&self, job: JobSpec) -> Result<JobSpec> {
        let job = overrides::apply(&self.0, job)?;
        job.validate().map_err(Error::input)?;
        Ok(job)
    }
}

/// A job as the command line gives it. A launcher's flags become a job once the hosts are known.
pub(crate) enum Request {
    Job(Box<JobSpec>),
    Launch(Box<Launch>, Overrides),
}

impl Request {
    pub(crate) fn launch(&self) -> Option<&Launch> {
        match self {
            Self::Job(_) => None,
            Self::Launch(launch, _) => Some(launch),
        }
    }

    /// How much of the machines' devices must be read.
    pub(crate) fn devices(&self) -> Devices {
        match self {
            Self::Job(job) => job.devices(),
            Self::Launch(launch, _) => Devices::read_if(launch.needs_devices()),
        }
    }

    pub(crate) fn job<'a>(&self, hosts: impl Into<Hosts<'a>>) -> Result<JobSpec> {
        match self {
            Self::Job(job) => Ok(JobSpec::clone(job)),
            Self::Launch(launch, flags) => {
                let hosts = hosts.into();
                flags.apply(with_visible_gpus(launch, hosts)?.job(hosts)?)
            }
        }
    }

    /// Why the launcher, if there is one, places the job as it does.
    pub(crate) fn reasons(&self, hosts: Hosts) -> Result<Vec<String>> {
        match self {
            Self::Job(_) => Ok(Vec::new()),
            Self::Launch(launch, _) => Ok(with_visible_gpus(launch, hosts)?.reasons(hosts)?),
        }
    }

    /// Lets a ledger translate the launcher's flags again, over the CPUs and GPUs that are free.
    pub(crate) fn translation(self) -> Translation {
        let Self::Launch(launch, flags) = self else {
            return Translation::default();
        };
        Translation::new(move |topology, first_job, held, free_gpus| {
            let launch = with_visible_gpus(&launch, topology.into()).ok()?;
            let job = launch.among_gpus(free_gpus).job_beside(topology, held);
            let mut job = flags.apply(job.ok()?).ok()?;
            see_gpus(&mut job, topology).ok()?;
            // `--memory-limit` may have turned the arenas' percentage into a size.
            job.arenas.clone_from(&first_job.arenas);
            Some(job)
        })
    }
}

/// Limits a job or a launch to the GPUs that this process's variables leave visible.
pub(crate) fn see_gpus(job: &mut impl SeeGpus, topology: &Topology) -> Result<()> {
    job.see_gpus(topology, |name| std::env::var(name).ok())
        .map_err(Error::input)
}

/// The variables describe one machine, so they are ignored if the hosts have several topologies.
fn with_visible_gpus(launch: &Launch, hosts: Hosts) -> Result<Launch> {
    let mut launch = launch.clone();
    if let [machine] = hosts.machines() {
        see_gpus(&mut launch, machine)?;
    }
    Ok(launch)
}
