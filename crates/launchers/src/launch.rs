//! A launcher's command line, and the job that it stands for.

use std::io;
use std::num::NonZeroU16;

use pinfold_placement::{Host, Hosts, JobSpec};
use pinfold_topo_model::{CpuSet, DeviceId, Topology};

use crate::machine_view::MachineView;
use crate::mapping::Mapping;
use crate::mpirun::Mpirun;
use crate::srun::Srun;
use crate::{FlagError, LaunchRefusal, SeeGpus, SlurmSite, VisibilityError};

/// The flags of one `srun` or `mpirun` command.
///
/// The text is split into words as a shell would split it. It may start with the launcher's name
/// and end with a program. Known flags that do not affect placement are ignored.
#[derive(Clone, Debug)]
pub struct Launch(Flags);

#[derive(Clone, Debug)]
enum Flags {
    Srun(Box<Srun>),
    Mpirun(Mpirun),
}

impl Launch {
    /// Reads the flags of a Slurm step in an exclusive allocation, at a site with Slurm's default
    /// settings. `read` returns the text of a file that a flag names.
    ///
    /// # Errors
    /// On a flag that is unknown, malformed, or affects placement and is not supported.
    pub fn srun(flags: &str, read: impl Fn(&str) -> io::Result<String>) -> Result<Self, FlagError> {
        Self::srun_at(&SlurmSite::default(), flags, |_| None, read)
    }

    /// As [`srun`](Self::srun), at a site with its own settings. `variable` looks up the
    /// environment variables that srun reads, such as `SLURM_CPU_BIND`.
    ///
    /// # Errors
    /// As for [`srun`](Self::srun), also for the variables.
    pub fn srun_at(
        site: &SlurmSite,
        flags: &str,
        variable: impl Fn(&str) -> Option<String>,
        read: impl Fn(&str) -> io::Result<String>,
    ) -> Result<Self, FlagError> {
        let srun = Srun::parse(flags, site, &variable, &read)?;
        Ok(Self(Flags::Srun(srun.into())))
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

    /// The value of `-n`, if the flags have one.
    pub fn tasks(&self) -> Option<u32> {
        match &self.0 {
            Flags::Srun(srun) => srun.tasks,
            Flags::Mpirun(mpirun) => mpirun.tasks,
        }
    }

    /// Narrows the launch to one host, which has `tasks` of the job's tasks.
    #[must_use]
    pub fn on_one_host(mut self, tasks: NonZeroU16) -> Self {
        match &mut self.0 {
            Flags::Srun(srun) => srun.on_one_host(tasks.get().into()),
            Flags::Mpirun(mpirun) => mpirun.on_one_host(tasks.get().into()),
        }
        self
    }

    /// Narrows the allocation to these GPUs, such as those that a ledger has
    /// [free](pinfold_placement::Ledger::free).
    #[must_use]
    pub fn among_gpus(mut self, gpus: &[DeviceId]) -> Self {
        if let Flags::Srun(srun) = &mut self.0 {
            srun.restrict_to_gpus(gpus);
        }
        self
    }

    /// Whether [`job`](Self::job) needs topologies that were read with their devices.
    pub fn needs_devices(&self) -> bool {
        matches!(&self.0, Flags::Srun(srun) if srun.needs_devices())
    }

    /// The hosts that the flags name or count, if any. They can serve as the allocation.
    pub fn hosts(&self) -> Vec<Host> {
        match &self.0 {
            Flags::Srun(srun) => srun.named_hosts(),
            Flags::Mpirun(mpirun) => mpirun.named_hosts(),
        }
    }

    /// The job whose plan on these hosts is what the launcher would do.
    ///
    /// # Errors
    /// If the launcher would refuse. A NUMA node that does not exist is reported by the planner.
    pub fn job<'a>(&self, hosts: impl Into<Hosts<'a>>) -> Result<JobSpec, LaunchRefusal> {
        let hosts = hosts.into();
        let views = views(hosts);
        Ok(self.map(hosts, &views)?.into_job(hosts, &views))
    }

    /// As [`job`](Self::job), on a machine where other jobs hold the CPUs `held`. The
    /// allocation is then the cores that have no held CPU.
    ///
    /// # Errors
    /// If the launcher would refuse.
    pub fn job_beside(&self, topology: &Topology, held: &CpuSet) -> Result<JobSpec, LaunchRefusal> {
        let views = [MachineView::of_free_cores(topology, held)];
        if views[0].threads.is_empty() {
            return Err(LaunchRefusal::NoRoom {
                tasks: self.tasks().unwrap_or(1).into(),
                room: 0,
                limit: "the other jobs",
            });
        }
        Ok(self
            .map(topology.into(), &views)?
            .into_job(topology.into(), &views))
    }

    /// Why the launcher would place the tasks as in [`job`](Self::job). Each reason is a sentence
    /// without a full stop.
    ///
    /// # Errors
    /// If the launcher would refuse.
    pub fn reasons<'a>(&self, hosts: impl Into<Hosts<'a>>) -> Result<Vec<String>, LaunchRefusal> {
        let hosts = hosts.into();
        Ok(self.map(hosts, &views(hosts))?.reasons)
    }

    fn map(&self, hosts: Hosts, views: &[MachineView]) -> Result<Mapping, LaunchRefusal> {
        match &self.0 {
            Flags::Srun(srun) => srun.map(hosts, views),
            Flags::Mpirun(mpirun) => mpirun.map(hosts, views),
        }
    }
}

/// Narrows the allocation to the GPUs that the variables leave visible.
impl SeeGpus for Launch {
    fn see_gpus(
        &mut self,
        topology: &Topology,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(), VisibilityError> {
        if let Flags::Srun(srun) = &mut self.0
            && srun.needs_devices()
        {
            let mut any = JobSpec::default().gpus(1);
            any.see_gpus(topology, variable)?;
            if let Some(visible) = &any.gpu_list {
                srun.restrict_to_gpus(visible);
            }
        }
        Ok(())
    }
}

/// The machines of an exclusive allocation.
fn views(hosts: Hosts<'_>) -> Vec<MachineView<'_>> {
    let machines = hosts.machines().iter();
    machines
        .map(|machine| MachineView::new(machine, machine.inherited_cpus()))
        .collect()
}
