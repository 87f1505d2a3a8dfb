//! Jobs that depend on what is free.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pinfold_placement::{JobSpec, Ledger};
use pinfold_topo_model::{CpuSet, DeviceId, Topology};

type Translate = dyn Fn(&Topology, &JobSpec, &CpuSet, &[DeviceId]) -> Option<JobSpec> + Send + Sync;

/// Makes a job anew at each attempt to admit it. A launcher's job lists its CPUs and GPUs, so
/// without this it could not move to those that are free. The default leaves the job as it is.
#[derive(Clone, Default)]
pub struct Translation(Option<Arc<Translate>>);

impl Translation {
    /// `translate` is given the machine, the job as it would be alone there, the CPUs that are held,
    /// which suit [`Launch::job_beside`](crate::Launch::job_beside), and the GPUs that are free.
    /// Where it gives no job, the one for the empty machine is tried.
    pub fn new(
        translate: impl Fn(&Topology, &JobSpec, &CpuSet, &[DeviceId]) -> Option<JobSpec>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self(Some(Arc::new(translate)))
    }

    /// The job, without the lists of CPUs and GPUs, since it could have others.
    pub(super) fn unlisted(&self, job: &JobSpec) -> JobSpec {
        let mut job = job.clone();
        if self.0.is_some() {
            job.cpu_list.clear();
            if !std::mem::take(&mut job.task_gpus).is_empty() {
                job.gpu_list = None;
            }
        }
        job
    }

    pub(super) fn beside<'a>(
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
