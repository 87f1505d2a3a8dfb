//! `--cgroup` and the flags that go with it.

use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use pinfold::cgroup::{Hierarchy, Partition};
use pinfold::run::Run;
use pinfold::{Backend, ByteSize};

use crate::error::{Error, Result};
use crate::settings;
use crate::watchdog::Watchdog;

#[derive(clap::Args)]
#[command(next_help_heading = "Cgroups")]
pub(super) struct CgroupArgs {
    /// Confine each task to a cpuset, and kill any processes left in it when the job ends
    #[arg(long)]
    cgroup: bool,
    /// Create the cgroups under this delegated cgroup [default: pinfold's own cgroup, or a new
    /// systemd scope]
    #[arg(long, value_name = "DIR", requires = "cgroup")]
    cgroup_root: Option<PathBuf>,
    /// The most memory that the whole job may use
    #[arg(long, value_name = "SIZE", requires = "cgroup")]
    pub(super) memory_limit: Option<ByteSize>,
    /// Take the job's CPUs away from all other processes
    #[arg(long, value_name = "KIND", requires = "cgroup", ignore_case = true)]
    partition: Option<PartitionKind>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PartitionKind {
    /// No other process runs on them
    Exclusive,
    /// As exclusive, and the kernel does not balance threads among them
    Isolated,
}

impl CgroupArgs {
    pub(super) fn partition(&self) -> Partition {
        match self.partition {
            None => Partition::Shared,
            Some(PartitionKind::Exclusive) => Partition::Exclusive,
            Some(PartitionKind::Isolated) => Partition::Isolated,
        }
    }

    /// Makes the job's cgroups, if they were asked for. Drop the watchdog after the job.
    pub(super) fn confine(
        &self,
        backend: &Arc<dyn Backend>,
        run: &mut Run,
    ) -> Result<Option<Watchdog>> {
        if !self.cgroup {
            return Ok(None);
        }
        let root = settings::flag_or(
            &self.cgroup_root,
            "cgroup_root",
            &settings::get().cgroup_root,
        );
        let cite_root = |error: Error| error.cite_settings(&["cgroup_root"]);
        let hierarchy = match root {
            Some(root) => {
                Hierarchy::under(backend.clone(), root).map_err(|error| cite_root(error.into()))?
            }
            None => Hierarchy::find(backend.clone())?,
        };
        let mut watchdog = (!backend.is_simulated())
            .then(|| Watchdog::start(hierarchy.base()))
            .transpose()?;
        let job = run
            .confine(&hierarchy)
            .map_err(|error| cite_root(error.into()))?;
        if let Some(Err(error)) = watchdog.as_mut().map(|watchdog| watchdog.guard(&job)) {
            run.end()?;
            return Err(error);
        }
        Ok(watchdog)
    }
}
