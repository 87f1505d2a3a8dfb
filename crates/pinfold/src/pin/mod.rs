//! Running processes placed as the tasks of a job, as `pinfold pin` does it.
//!
//! ```
//! use std::process::Command;
//!
//! use pinfold::pin::{Options, pin};
//! use pinfold::{JobSpec, Place, Placement, Sim};
//!
//! let sim = Sim::new("pack:2 numa:1 core:4 pu:1".parse()?);
//! let start = || sim.spawn(Placement::new(), Command::new("solver"));
//! let (first, second) = (start()?, start()?);
//!
//! let processes = [first.pid(), second.pid()];
//! let pinned = pin(&sim, &processes, JobSpec::default(), &Options::default())?;
//! assert_eq!(pinned.processes[1].cpus.to_string(), "4-7");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod pinned;
mod targets;

use std::fmt;
use std::sync::Arc;

use pinfold_backend::audit::{Audit, Remedy};
use pinfold_backend::running::{self, Scope};
use pinfold_backend::{Backend, BackendError, Pid, Placement};
use pinfold_placement::{JobSpec, Plan};
use pinfold_topo_model::{Devices, Topology};

pub use self::error::PinError;
pub use self::pinned::{Pinned, PinnedProcess};
use self::targets::Targets;
use crate::error::Result;
use crate::ledger_file::{Lease, LedgerFile, Lifetime, Request, Translation};
use crate::run::{Event, holds_cpus};

/// Which parts of the processes are pinned, and how they treat other jobs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Also pins each process's descendants, except those that are named as tasks themselves.
    pub descendants: bool,
    /// Only the threads whose name matches this pattern, with `*`, `?` and `[...]` as in a shell.
    pub threads: Option<String>,
    /// Also moves their existing pages to their tasks' NUMA nodes.
    pub move_pages: bool,
    /// The ledger to admit them to: by default the machine's. Simulated processes are in none.
    pub ledger: LedgerFile,
    /// Ignores other jobs. The processes hold nothing afterwards, even if they held a grant before.
    pub share: bool,
    /// Whether they queue if other jobs leave no room.
    pub wait: bool,
    /// How to adapt a job that lists its CPUs to those that are free.
    pub translation: Translation,
    /// Called with each [`Event`], to show it to the user. By default it does nothing.
    pub on_event: Arc<dyn Fn(Event) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            descendants: false,
            threads: None,
            move_pages: false,
            ledger: LedgerFile::machine(),
            share: false,
            wait: false,
            translation: Translation::default(),
            on_event: Arc::new(|_| {}),
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("Options");
        options
            .field("ledger", &self.ledger)
            .finish_non_exhaustive()
    }
}

/// The machine that [`pin`] plans on: what the cpusets of `processes` allow, whatever their affinity
/// or the caller's.
///
/// # Errors
/// If an id is not that of a living process, or the machine cannot be read.
pub fn machine(backend: &dyn Backend, processes: &[Pid], devices: Devices) -> Result<Topology> {
    targets::identify(backend, processes)?;
    Ok(running::machine(backend, processes, devices)?)
}

/// Places `processes` as the tasks of `job`, in order, and reads back each thread's affinity.
///
/// A job with a size holds its grant while any of the processes lives. That grant replaces any that
/// they held before. A job without a size divides up what is free now, and holds nothing.
///
/// # Errors
/// If the processes do not match the job, the job does not fit, or the kernel grants less than the
/// plan. Every thread then has the CPUs that it had, and the ledger is as it was.
pub fn pin(
    backend: &dyn Backend,
    processes: &[Pid],
    job: JobSpec,
    options: &Options,
) -> Result<Pinned> {
    let targets = Targets::find(backend, processes, options)?;
    if !job.best_effort {
        targets.require_permission(backend)?;
        job.max_millicpus.map_or(Ok(()), |_| Err(PinError::Quota))?;
    }
    let _locks = (!backend.is_simulated()).then(|| targets.lock());
    let holds = holds_cpus(&job);
    let (topology, plan, lease) = admit(backend, &targets, job, options, holds)?;

    // An unbound task gets all inherited CPUs, which clears any affinity that its process has.
    let cpus = plan.tasks.iter().map(|task| task.cpus.as_ref());
    let cpus: Vec<_> =
        (cpus.map(|cpus| cpus.unwrap_or(topology.inherited_cpus()).clone())).collect();
    let placements = plan.tasks.iter().zip(&cpus).map(|(task, cpus)| {
        (Placement::from(task).cpus(cpus.clone())).best_effort(plan.job.best_effort)
    });
    let tasks: Vec<_> = processes.iter().copied().zip(placements).collect();
    let matches = |name: &str| targets.pattern.iter().all(|it| it.matches(name));
    let scope = Scope {
        descendants: options.descendants,
        threads: targets.pattern.is_some().then_some(&matches),
        pages: options.move_pages,
    };
    let members = match running::place(backend, &tasks, scope) {
        Ok(members) => members,
        Err(error) => {
            lease.into_iter().for_each(Lease::release);
            return Err(error.into());
        }
    };

    let mut notes = pinned::notes(backend, &topology, &targets, &members, &plan);
    let mut leases = Vec::new();
    if !backend.is_simulated() {
        match (targets.pinning).replace(&options.ledger, &topology, lease.as_ref()) {
            Ok(remainders) => leases = remainders,
            Err(error) if lease.is_some() => {
                notes.push(format!("an earlier grant may stay: {error}"))
            }
            // The job has no lease, so it did not need the ledger to be usable.
            Err(_) => {}
        }
    }
    let grant = lease.as_ref().and_then(Lease::name).map(str::to_owned);
    leases.extend(lease);
    Ok(Pinned {
        simulated: backend.is_simulated(),
        grant,
        processes: pinned::processes(members, &plan, &cpus),
        notes,
        plan,
        leases,
    })
}

/// Plans the job on what the ledger's jobs leave free. With `hold`, also enters it in the ledger.
fn admit(
    backend: &dyn Backend,
    targets: &Targets,
    mut job: JobSpec,
    options: &Options,
    hold: bool,
) -> Result<(Topology, Plan, Option<Lease>)> {
    let processes = &targets.pinning.tasks;
    let require_task_count = |tasks: usize| match processes.len() {
        processes if processes == tasks => Ok(()),
        processes => Err(PinError::TaskCount { tasks, processes }),
    };
    require_task_count(*job.tasks.get_or_insert(processes.len() as u32) as usize)?;
    let devices = job.devices();
    let machine = || running::machine(backend, processes, devices);
    let mut topology = machine()?;
    if !job.cpu_list.is_empty() && job.within.is_none() {
        // Plan over all CPUs, since the list may name some that only one process's cpuset has.
        job.within = "all".parse().ok();
    } else if topology.inherited_cpus().is_empty() && job.cpu_list.is_empty() {
        return Err(PinError::NoCommonCpu.into());
    }
    targets.see_gpus(&mut job, &topology)?;

    let mut lease = None;
    if !options.share && !backend.is_simulated() {
        if targets.is_inside_a_grant(backend, &options.ledger)? && job.within.is_none() {
            job.within = targets.given_cpus().map(Into::into);
        }
        lease = acquire_lease(machine, &mut topology, targets, &job, options, hold)?;
    }
    let plan = match &lease {
        Some(lease) => lease.grant().plan.clone(),
        None => pinfold_placement::plan(&topology, &job)?,
    };
    if let Some(lease) = lease.as_ref().filter(|lease| !lease.damaged().is_empty()) {
        (options.on_event)(Event::Damaged(lease.damaged()));
    }
    if let Err(error) = require_task_count(plan.tasks.len()) {
        lease.into_iter().for_each(Lease::release);
        return Err(error.into());
    }
    Ok((topology, plan, lease.filter(|_| hold)))
}

/// Admits the job to the ledger. After a wait, `topology` is replaced with the machine that the
/// grant is for. Returns `None` if the ledger cannot be used and the job is a shared one.
fn acquire_lease(
    machine: impl FnMut() -> Result<Topology, BackendError>,
    topology: &mut Topology,
    targets: &Targets,
    job: &JobSpec,
    options: &Options,
    hold: bool,
) -> Result<Option<Lease>> {
    let request = Request {
        program: Some(targets.tasks[0].name.clone()),
        inside: targets.outer_job(),
        lifetime: if hold {
            Lifetime::Lease
        } else {
            Lifetime::None
        },
        translation: options.translation.clone(),
        shared: !holds_cpus(job),
        pinning: Some(targets.pinning.clone()),
        ..Request::default()
    };
    let admitted = if options.wait {
        let waiting = |why: &_| (options.on_event)(Event::Waiting(why));
        let granted = options.ledger.wait_for(machine, job, &request, waiting);
        granted.map(|(lease, now)| {
            *topology = now;
            lease
        })
    } else {
        options.ledger.admit(topology, job, &request)
    };
    match admitted {
        Err(error) if request.shared && error.is_ledger_unusable() => {
            (options.on_event)(Event::LedgerUnusable(&error));
            Ok(None)
        }
        admitted => Ok(Some(admitted?)),
    }
}

/// The pin that would fix the most of an audit's findings, if any would. This changes nothing.
///
/// `plan` is the one that the audit was given. Each candidate is planned as [`pin`] would plan it
/// now, beside the jobs of `ledger`, after `defaults` has filled in its job.
pub fn remedy(
    backend: &dyn Backend,
    audit: &Audit,
    plan: Option<&Plan>,
    ledger: &LedgerFile,
    defaults: impl Fn(&mut JobSpec),
) -> Option<Remedy> {
    audit.remedy(backend, plan, |remedy| {
        let options = Options {
            descendants: remedy.descendants,
            ledger: ledger.clone(),
            ..Options::default()
        };
        let targets = Targets::find(backend, &remedy.processes, &options).ok()?;
        let mut job = remedy.job.clone();
        defaults(&mut job);
        let (topology, plan, _) = admit(backend, &targets, job, &options, false).ok()?;
        // A pin without a size holds nothing, and releases any grant that the processes have. Do
        // not suggest that.
        let loses_a_grant = !holds_cpus(&plan.job)
            && !backend.is_simulated()
            && (targets.pinning.replaces_any(ledger, &topology)).unwrap_or(false);
        (!loses_a_grant).then_some(plan)
    })
}
