//! Getting a grant from a ledger, and holding it.

use std::io::{self, PipeWriter, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinfold::job::Runs;
use pinfold::ledger_file::{self, Cancel, JOB_VARIABLE, LedgerFile, LedgerFileError, Request};
use pinfold::{Backend, ErrorKind, JobSpec, SeeGpus, Topology};
use pyo3::prelude::*;
use pyo3::types::PyFrozenSet;

use crate::error::{Failure, Result, guarded, warn};
use crate::host::Host;
use crate::plan::{Plan, Planned};
use crate::values;

/// A grant. It is held until `release` or the end of the process, even if Python collects this.
#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct Lease {
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    cpus: Py<PyFrozenSet>,
    #[pyo3(get)]
    plan: Py<Plan>,
    keeper: std::sync::Mutex<Option<ManuallyDrop<Keeper>>>,
}

/// A thread that owns the lease, and writes its entry again if that is removed. A forked child has
/// no such thread, so nothing there can drop the lease.
struct Keeper {
    process: u32,
    stop: PipeWriter,
    thread: JoinHandle<()>,
}

/// How many keeper threads run. The warning about earlier threads leaves them out of its count.
pub(crate) static KEEPERS: AtomicUsize = AtomicUsize::new(0);

impl Keeper {
    fn start(mut lease: ledger_file::Lease, backend: Arc<dyn Backend>) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        KEEPERS.fetch_add(1, Ordering::Relaxed);
        let keep = move || {
            lease.keep(&*backend, Some(stopped.as_fd()), |_| false);
            KEEPERS.fetch_sub(1, Ordering::Relaxed);
        };
        Ok(Self {
            process: std::process::id(),
            stop,
            thread: thread::Builder::new().name("pinfold".into()).spawn(keep)?,
        })
    }

    fn end(mut self) {
        // Closing is not enough, since forked children have the pipe too. The write fails if the
        // job was released from outside, and the thread has then ended.
        let _ = self.stop.write(&[0]);
        let _ = self.thread.join();
    }
}

#[pymethods]
impl Lease {
    fn release(&self, py: Python) -> Result<()> {
        guarded(|| {
            let keeper = self.keeper.lock().ok().and_then(|mut keeper| keeper.take());
            if let Some(keeper) = keeper.filter(|keeper| keeper.process == std::process::id()) {
                py.detach(|| ManuallyDrop::into_inner(keeper).end());
            }
            Ok(())
        })
    }
}

/// Admits a job to `ledger`, by default the one in the settings. `wait` is the longest time that it
/// may queue.
pub(crate) fn admit(
    py: Python,
    host: &Host,
    mut job: JobSpec,
    ledger: Option<PathBuf>,
    name: Option<String>,
    program: Option<String>,
    wait: Option<Duration>,
) -> Result<Lease> {
    // The caller is one process, so `gpus=1` must not take every GPU as it does for `run`.
    if job.tasks_per_host == Runs::default() && job.cpu_list.is_empty() {
        job.tasks.get_or_insert(1);
    }
    let topology = host.backend.topology(job.devices())?;
    job.see_gpus(&topology, |name| host.variable(name))?;

    let ledger = ledger.or_else(|| host.settings.ledger.clone());
    let ledger = ledger.map(std::path::absolute).transpose()?;
    let file = ledger.map_or_else(LedgerFile::machine, LedgerFile::at);
    let mut request = Request::default();
    (request.name, request.program) = (name, program);
    request.inside = host.variable(JOB_VARIABLE);
    // The keeper never moves the job, so a fractional job must keep its CPUs from later grants.
    request.pinned = true;
    let (lease, topology) = match wait {
        None => (
            py.detach(|| file.admit(&topology, &job, &request))?,
            topology,
        ),
        Some(timeout) => wait_in_queue(py, host, &file, &job, request, timeout)?,
    };

    if let [first, rest @ ..] = lease.damaged() {
        match rest.len() {
            0 => warn(py, first)?,
            more => warn(py, format_args!("{first}; so are {more} more"))?,
        }
    }
    let grant = lease.grant();
    (grant.plan.notes.iter()).try_for_each(|note| warn(py, note))?;
    let name = lease.name().unwrap_or_default().to_owned();
    let planned = Planned {
        topology: topology.into(),
        plan: grant.plan.clone(),
        grant: Some(name.clone()),
    };
    Ok(Lease {
        name,
        cpus: values::cpus(py, &grant.cpus)?.unbind(),
        plan: Py::new(py, Plan::new(py, planned)?)?,
        keeper: Some(ManuallyDrop::new(Keeper::start(
            lease,
            host.backend.clone(),
        )?))
        .into(),
    })
}

/// Waits for a grant without holding the GIL, until `timeout` has passed or Python raises.
fn wait_in_queue(
    py: Python,
    host: &Host,
    file: &LedgerFile,
    job: &JobSpec,
    mut request: Request,
    timeout: Duration,
) -> Result<(ledger_file::Lease, Topology)> {
    // An exception from a signal handler, such as KeyboardInterrupt, or from a warning filter.
    let raised = Arc::new(OnceLock::<PyErr>::new());
    let (start, exception) = (Instant::now(), raised.clone());
    request.cancel = Cancel::when(move || {
        if let Err(error) = Python::attach(|py| py.check_signals()) {
            let _ = exception.set(error);
        }
        exception.get().is_some() || start.elapsed() >= timeout
    });
    let mut cause = String::new();
    let waiting = |why: &LedgerFileError| {
        cause = why.to_string();
        if let Err(error) = Python::attach(|py| warn(py, format_args!("waiting: {why}"))) {
            let _ = raised.set(error);
        }
    };
    let machine = || Python::attach(|_| host.backend.topology(job.devices()));
    let outcome = py.detach(|| file.wait_for(machine, job, &request, waiting));
    match (raised.get(), outcome) {
        (Some(error), _) => Err(error.clone_ref(py).into()),
        (None, Err(error @ LedgerFileError::Cancelled)) => Err(Failure::new(
            ErrorKind::TimedOut,
            format!("{error}: {cause}"),
        )),
        (None, outcome) => Ok(outcome?),
    }
}
