//! A launcher's command line, and the job that it stands for.

use std::io;

use pinfold_placement::{Host, Hosts, JobSpec};

use crate::mpirun::Mpirun;
use crate::srun::Srun;
use crate::{FlagError, LaunchRefusal};

/// The flags of one `srun` or `mpirun` command.
///
/// They are taken as a shell would split them, with or without the launcher's name before them
/// and a program after them. Well-known flags that do not affect placement are passed over.
#[derive(Clone, Debug)]
pub struct Launch(Flags);

#[derive(Clone, Debug)]
enum Flags {
    Srun(Srun),
    Mpirun(Mpirun),
}

impl Launch {
    /// Reads the flags of a Slurm step in an exclusive allocation. `read` gives the text of a file
    /// that they name.
    ///
    /// # Errors
    /// On a flag that is unknown, malformed, or affects placement and is not supported.
    pub fn srun(flags: &str, read: impl Fn(&str) -> io::Result<String>) -> Result<Self, FlagError> {
        Ok(Self(Flags::Srun(Srun::parse(flags, &read)?)))
    }

    /// Reads the flags of Open MPI's `mpirun`. `read` gives the text of a rankfile or hostfile.
    ///
    /// # Errors
    /// On a flag that is unknown, malformed, or affects placement and is not supported.
    pub fn mpirun(
        flags: &str,
        read: impl Fn(&str) -> io::Result<String>,
    ) -> Result<Self, FlagError> {
        Ok(Self(Flags::Mpirun(Mpirun::parse(flags, &read)?)))
    }

    /// The same flags with `-n count`.
    #[must_use]
    pub fn tasks(mut self, count: u32) -> Self {
        match &mut self.0 {
            Flags::Srun(srun) => srun.tasks = Some(count),
            Flags::Mpirun(mpirun) => mpirun.tasks = Some(count),
        }
        self
    }

    /// The hosts that the flags name, if any: an allocation that suits them.
    pub fn hosts(&self) -> Vec<Host> {
        match &self.0 {
            Flags::Srun(srun) => srun.named_hosts(),
            Flags::Mpirun(mpirun) => mpirun.named_hosts(),
        }
    }

    /// The job whose plan on these hosts is what the launcher would do.
    ///
    /// # Errors
    /// If the launcher would refuse. Memory nodes that are not there are left to the planner.
    pub fn job<'a>(&self, hosts: impl Into<Hosts<'a>>) -> Result<JobSpec, LaunchRefusal> {
        let hosts = hosts.into();
        let mapping = match &self.0 {
            Flags::Srun(srun) => srun.map(hosts),
            Flags::Mpirun(mpirun) => mpirun.map(hosts),
        };
        Ok(mapping?.into_job(hosts))
    }
}
