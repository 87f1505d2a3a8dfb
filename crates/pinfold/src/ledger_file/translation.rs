//! Rebuilding a job that lists its CPUs and GPUs, so that it lists free ones.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pinfold_placement::{JobSpec, Ledger};
use pinfold_topo_model::{CpuSet, DeviceId, Topology};

type Translate = dyn Fn(&Topology, &JobSpec, &CpuSet, &[DeviceId]) -> Option<JobSpec> + Send + Sync;

/// Rebuilds a job at each attempt to admit it. A job made from srun's or mpirun's flags lists its
/// CPUs and GPUs, so it could not otherwise move to free ones. The default leaves the job as it is.
#[derive(Clone, Default)]
pub struct Translation(Option<Arc<Translate>>);

impl Translation {
    /// `translate` gets the machine, the job as built for the empty machine, the held CPUs (to pass
    /// to [`Launch::job_beside`](crate::Launch::job_beside)) and the free GPUs. If it returns
    /// `None`, the job is tried unchanged.
    pub fn new(
        translate: impl Fn(&Topology, &JobSpec, &CpuSet, &[DeviceId]) -> Option<JobSpec>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self(Some(Arc::new(translate)))
    }

    /// The job without its lists of CPUs and GPUs, if rebuilding it could give other lists.
    pub(super) fn without_lists(&self, job: &JobSpec) -> JobSpec {
        let mut job = job.clone();
        if self.0.is_some() {
            job.cpu_list.clear();
            if !std::mem::take(&mut job.task_gpus).is_empty() {
                job.gpu_list = None;
            }
        }
        job
    }

    pub(super) fn apply<'a>(
        &self,
        topology: &Topology,
        job: &'a JobSpec,
        held: &CpuSet,
        ledger: &Ledger,
    ) -> Cow<'a, JobSpec> {
        let moved = self
            .0
            .as_ref()
            .and_then(|translate| translate(topology, job, held, &ledger.free(topology).gpus));
        moved.map_or(Cow::Borrowed(job), Cow::Owned)
    }
}

impl fmt::Debug for Translation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Translation").finish_non_exhaustive()
    }
}
