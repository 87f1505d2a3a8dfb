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
use pinfold_backend::running::{self, Reach};
use pinfold_backend::{Backend, Pid, Placement};
use pinfold_placement::{JobSpec, Plan};
use pinfold_topo_model::{Devices, Topology};

pub use self::error::PinError;
pub use self::pinned::{Pinned, PinnedProcess};
use self::targets::Targets;
use crate::error::Result;
use crate::ledger_file::{Lease, LedgerFile, Request, Tenure, Translation};
use crate::run::{Event, holds_cpus};

/// What of the processes is pinned, and how they treat other jobs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Each process takes its descendants along, apart from those that are tasks themselves.
    pub descendants: bool,
    /// Only the threads whose name matches this pattern, with `*`, `?` and `[...]` as in a shell.
    pub threads: Option<String>,
    /// Their memory moves to their tasks' nodes.
    pub move_pages: bool,
    /// The ledger that keeps them apart from other jobs: by default the machine's. Simulated
    /// processes are in none.
    pub ledger: LedgerFile,
    /// They take no notice of other jobs, and hold nothing from now on.
    pub share: bool,
    /// Whether they queue if other jobs leave no room.
    pub wait: bool,
    /// How the job follows what is free, if it lists its CPUs.
    pub translation: Translation,
    /// Is given what the user may want to know meanwhile. By default it does nothing.
    pub tell: Arc<dyn Fn(Event) + Send + Sync>,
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
            tell: Arc::new(|_| {}),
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

/// Places `processes` as the tasks of `job`, in order, and reads each thread back.
///
/// A job with a size is held in the ledger while any of the processes lives, in place of what they
/// held before. A job without one shares out what is free now, and holds nothing.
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

    // A task that the plan leaves unbound has a binding to lose.
    let cpus = plan.tasks.iter().map(|task| task.cpus.as_ref());
    let cpus: Vec<_> =
        (cpus.map(|cpus| cpus.unwrap_or(topology.inherited_cpus()).clone())).collect();
    let placements = plan.tasks.iter().zip(&cpus).map(|(task, cpus)| {
        (Placement::from(task).cpus(cpus.clone())).best_effort(plan.job.best_effort)
    });
    let tasks: Vec<_> = processes.iter().copied().zip(placements).collect();
    let matches = |name: &str| targets.pattern.iter().all(|it| it.matches(name));
    let reach = Reach {
        descendants: options.descendants,
        threads: targets.pattern.is_some().then_some(&matches),
        pages: options.move_pages,
    };
    let members = match running::place(backend, &tasks, reach) {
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
            Ok(rests) => leases = rests,
            Err(error) if lease.is_some() => {
                notes.push(format!("an earlier grant may stay: {error}"))
            }
            // The job has needed no ledger, and one that cannot be used is no news.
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

/// Plans the job beside those of the ledger and, if it is to `hold` that, enters it there.
fn admit(
    backend: &dyn Backend,
    targets: &Targets,
    mut job: JobSpec,
    options: &Options,
    hold: bool,
) -> Result<(Topology, Plan, Option<Lease>)> {
    let processes = &targets.pinning.tasks;
    let require = |tasks: usize| match processes.len() {
        processes if processes == tasks => Ok(()),
        processes => Err(PinError::TaskCount { tasks, processes }),
    };
    require(*job.tasks.get_or_insert(processes.len() as u32) as usize)?;
    let devices = job.devices();
    let machine = || running::machine(backend, processes, devices);
    let mut topology = machine()?;
    if !job.cpu_list.is_empty() && job.within.is_none() {
        // A list may give each process CPUs that only its own cpuset has.
        job.within = "all".parse().ok();
    } else if topology.inherited_cpus().is_empty() && job.cpu_list.is_empty() {
        return Err(PinError::NoCommonCpu.into());
    }
    targets.see_gpus(&mut job, &topology)?;

    let mut lease = None;
    if !options.share && !backend.is_simulated() {
        let holders = options.ledger.jobs().unwrap_or_default();
        targets.require_one_job(backend, &holders)?;
        let outer = targets.outer_job();
        if job.within.is_none()
            && holders
                .iter()
                .any(|holder| Some(&holder.name) == outer.as_ref())
        {
            job.within = targets.given_cpus().map(Into::into);
        }
        let request = Request {
            program: Some(targets.tasks[0].name.clone()),
            inside: outer,
            tenure: if hold { Tenure::Lease } else { Tenure::None },
            translation: options.translation.clone(),
            shared: !holds_cpus(&job),
            pinning: Some(targets.pinning.clone()),
            ..Request::default()
        };
        let entered = if options.wait {
            let waiting = |why: &_| (options.tell)(Event::Waiting(why));
            let granted = options.ledger.wait_for(machine, &job, &request, waiting);
            granted.map(|(lease, now)| {
                topology = now;
                lease
            })
        } else {
            options.ledger.admit(&topology, &job, &request)
        };
        match entered {
            Err(error) if request.shared && error.is_of_the_files() => {
                (options.tell)(Event::Unlisted(&error));
            }
            entered => lease = Some(entered?),
        }
    }
    let plan = match &lease {
        Some(lease) => lease.grant().plan.clone(),
        None => pinfold_placement::plan(&topology, &job)?,
    };
    if let Some(lease) = lease.as_ref().filter(|lease| !lease.damaged().is_empty()) {
        (options.tell)(Event::Damaged(lease.damaged()));
    }
    if let Err(error) = require(plan.tasks.len()) {
        lease.into_iter().for_each(Lease::release);
        return Err(error.into());
    }
    Ok((topology, plan, lease.filter(|_| hold)))
}

/// The pin that would mend the most of an audit's findings, if one mends any. It changes nothing.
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
        // A job without a size would cost the processes the grant that they have.
        let loses_a_grant = !holds_cpus(&plan.job)
            && !backend.is_simulated()
            && (targets.pinning.replaces_any(ledger, &topology)).unwrap_or(false);
        (!loses_a_grant).then_some(plan)
    })
}
