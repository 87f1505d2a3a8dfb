//! Admitting a run to the ledger.

use std::ffi::{OsStr, OsString};
use std::path::{self, Path};

use pinfold_backend::cgroup::Partition;
use pinfold_launchers::{OpenMp, Placeholders, openmp_pins};
use pinfold_placement::{Grant, JobSpec, Ledger, Plan, Task};
use pinfold_topo_model::{CpuSet, Topology};

use super::{Event, Options};
use crate::environment::inherited;
use crate::error::Result;
use crate::ledger_file::{JOB_VARIABLE, Lease, LedgerFile, LedgerFileError, Lifetime, Request};

/// A job's plan and, if it is in a ledger, its lease and the variables that name it.
pub(super) struct Admitted {
    pub(super) plan: Plan,
    /// The CPUs of its grant, which include the idle hardware threads of its whole cores. Empty if
    /// it was only planned.
    pub(super) granted_cpus: CpuSet,
    pub(super) variables: Vec<(&'static str, OsString)>,
    pub(super) lease: Option<Lease>,
}

impl Admitted {
    fn planned(plan: Plan) -> Self {
        Self {
            plan,
            granted_cpus: CpuSet::new(),
            variables: Vec::new(),
            lease: None,
        }
    }

    fn granted(grant: &Grant) -> Self {
        Self {
            granted_cpus: grant.cpus.clone(),
            ..Self::planned(grant.plan.clone())
        }
    }
}

/// Plans the job and enters it in the ledger, if there is one. After a wait, `topology` is replaced
/// with the machine that the plan is for. `simulates_ledger` plans as an empty ledger would.
pub(super) fn admit(
    topology: &mut Topology,
    job: &JobSpec,
    program: &OsStr,
    options: &Options,
    simulates_ledger: bool,
) -> Result<Admitted> {
    let alone = |topology: &Topology| pinfold_placement::plan(topology, job).map(Admitted::planned);
    let partition = options.partition != Partition::Shared;
    let file = match &options.ledger {
        Some(file) => file,
        // A partition holds CPUs as a grant does, even if it is in no ledger.
        None if partition || (simulates_ledger && holds_cpus(job)) => {
            let mut empty = Ledger::default();
            let grant = empty.admit(topology, "", job);
            return Ok(Admitted::granted(grant.map_err(LedgerFileError::from)?));
        }
        None => return Ok(alone(topology)?),
    };
    let mut request = Request {
        program: (Path::new(program).file_name()).map(|name| name.to_string_lossy().into_owned()),
        translation: options.translation.clone(),
        shared: !holds_cpus(job) && !partition,
        pinned: openmp_pins_threads(topology, options),
        partition,
        ..Request::of_this_process()
    };
    let mut lease = match acquire_lease(file, topology, job, &request, options) {
        Err(error) if request.shared && error.is_ledger_unusable() => {
            // A shared job holds nothing, so it can run without an entry. It still avoids the other
            // jobs' CPUs if the ledger can at least be read.
            (options.on_event)(Event::LedgerUnusable(&error));
            request.lifetime = Lifetime::None;
            return Ok(
                match acquire_lease(file, topology, job, &request, options) {
                    Err(error) if error.is_ledger_unusable() => alone(topology)?,
                    free => Admitted::granted(free?.grant()),
                },
            );
        }
        lease => lease?,
    };
    if !request.shared {
        lease.make_inheritable()?;
    }

    let mut variables = vec![("PINFOLD_LEDGER", path::absolute(file.path())?.into())];
    variables.extend(lease.name().map(|name| (JOB_VARIABLE, name.into())));
    let granted = Admitted::granted(lease.grant());
    Ok(Admitted {
        variables,
        lease: Some(lease),
        ..granted
    })
}

/// Whether the job holds CPUs for itself. Any other job is a shared one.
pub(crate) fn holds_cpus(job: &JobSpec) -> bool {
    job.size().is_some() || !job.cpu_list.is_empty() || job.gpus.or(job.nics).is_some()
}

fn acquire_lease(
    file: &LedgerFile,
    topology: &mut Topology,
    job: &JobSpec,
    request: &Request,
    options: &Options,
) -> Result<Lease, LedgerFileError> {
    let lease;
    if options.wait {
        let waiting = |why: &_| (options.on_event)(Event::Waiting(why));
        (lease, *topology) = file.wait_here(job, request, waiting)?;
    } else {
        lease = file.admit(topology, job, request)?;
    }
    if !lease.damaged().is_empty() {
        (options.on_event)(Event::Damaged(lease.damaged()));
    }
    Ok(lease)
}

/// Whether the tasks' OpenMP runtime will pin its threads. It reads the affinity once and pins
/// every later thread to those CPUs, so such a job cannot be moved.
fn openmp_pins_threads(topology: &Topology, options: &Options) -> bool {
    let any_task = Placeholders::new(topology, &Task::default(), 1);
    let chosen = |name: &str| options.env.iter().rfind(|template| template.name() == name);
    let variable = |name: &str| {
        chosen(name)
            .map(|template| template.value(&any_task))
            .or_else(|| inherited(name))
    };
    options.openmp == OpenMp::Pin || openmp_pins(variable).is_some()
}
