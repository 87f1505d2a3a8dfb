//! The processes to pin: checking them, and reading their jobs and GPUs from their environments.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use glob::Pattern;
use nix::fcntl::{Flock, FlockArg};
use pinfold_backend::kernel::{Errno, ProcessEntry};
use pinfold_backend::{Backend, BackendError, Pid, running};
use pinfold_launchers::SeeGpus;
use pinfold_placement::{DeviceId, JobSpec};
use pinfold_topo_model::{CpuSet, Topology};

use super::{Options, PinError};
use crate::environment::TASK_CPUS;
use crate::error::Result;
use crate::ledger_file::{JOB_VARIABLE, LedgerFile, Pinning};

/// Processes that exist, each with a thread to pin.
pub(super) struct Targets {
    /// By rank.
    pub(super) tasks: Vec<ProcessEntry>,
    pub(super) pinning: Pinning,
    pub(super) pattern: Option<Pattern>,
    /// The environment of each task's process; empty if it cannot be read.
    environments: BTreeMap<Pid, BTreeMap<String, String>>,
}

/// Looks up each of `named` in the process table. The error says what a wrong id refers to.
pub(super) fn identify(backend: &dyn Backend, named: &[Pid]) -> Result<Vec<ProcessEntry>> {
    named.first().ok_or(PinError::NoProcess)?;
    let table = backend.process_table().map_err(BackendError::from)?;
    let find = |pid| table.binary_search_by_key(&pid, |entry| entry.pid).ok();
    let mut seen = BTreeSet::new();
    let entry = |&pid: &Pid| {
        if !seen.insert(pid) {
            return Err(PinError::Repeated(pid));
        } else if let Some(index) = find(pid) {
            return Ok(table[index].clone());
        }
        let siblings = backend.threads(pid).unwrap_or_default();
        Err(match siblings.into_iter().find(|&id| find(id).is_some()) {
            Some(process) => PinError::Thread {
                thread: pid,
                process,
            },
            // Kernel threads are the only live processes that the table leaves out.
            None if backend.activity(pid, pid).is_ok() => PinError::KernelThread(pid),
            None => PinError::NoSuchProcess(pid),
        })
    };
    Ok(named.iter().map(entry).collect::<Result<_, _>>()?)
}

impl Targets {
    pub(super) fn find(backend: &dyn Backend, named: &[Pid], options: &Options) -> Result<Self> {
        let parse = |pattern: &String| {
            Pattern::new(pattern).map_err(|error| PinError::Pattern {
                pattern: pattern.clone(),
                problem: error.msg,
            })
        };
        let pattern = options.threads.as_ref().map(parse).transpose()?;
        let tasks = identify(backend, named)?;
        let members = running::members(backend, named, options.descendants);
        let members = members.map_err(BackendError::from)?;
        if let Some(pattern) = &pattern {
            for family in members.chunk_by(|a, b| a.0 == b.0) {
                require_a_thread(backend, named[family[0].0], family, pattern)?;
            }
        }
        let environment = |&pid: &Pid| (pid, backend.environment(pid).unwrap_or_default());
        Ok(Self {
            tasks,
            pinning: Pinning {
                tasks: named.to_vec(),
                moved: members.iter().map(|(_, entry)| entry.pid).collect(),
                threads: options.threads.clone(),
            },
            pattern,
            environments: named.iter().map(environment).collect(),
        })
    }

    /// Checks that the caller may pin the tasks, by setting an empty affinity. That always fails,
    /// but the kernel checks the permission first.
    pub(super) fn require_permission(&self, backend: &dyn Backend) -> Result<(), PinError> {
        let is_denied = |task: &&ProcessEntry| {
            let asked = backend.set_affinity(task.pid, &CpuSet::new());
            asked.is_err_and(|error| error.errno == Errno::EPERM)
        };
        let mut others = self.tasks.iter().filter(|task| !task.same_user);
        (others.find(is_denied)).map_or(Ok(()), |task| Err(PinError::NotYours(task.pid)))
    }

    /// The job that all of the tasks were started in, if they agree on one.
    pub(super) fn outer_job(&self) -> Option<String> {
        let mut jobs = self.environments.values().map(|it| it.get(JOB_VARIABLE));
        let first = jobs.next()??;
        jobs.all(|job| job == Some(first)).then(|| first.clone())
    }

    /// The CPUs that `run` gave these tasks, if it started all of them. The rest of that job's CPUs
    /// belong to its other tasks.
    pub(super) fn given_cpus(&self) -> Option<CpuSet> {
        let given = |variables: &BTreeMap<_, String>| variables.get(TASK_CPUS)?.parse().ok();
        let lists: Vec<CpuSet> = self
            .environments
            .values()
            .map(given)
            .collect::<Option<_>>()?;
        (!lists.iter().any(CpuSet::is_empty)).then(|| lists.iter().collect())
    }

    /// Whether the [outer job](Self::outer_job) holds CPUs. Fails if a process to be moved was
    /// started in any other job that holds CPUs, since it would leave them.
    pub(super) fn is_inside_a_grant(
        &self,
        backend: &dyn Backend,
        ledger: &LedgerFile,
    ) -> Result<bool, PinError> {
        // Most processes are in no job, and then the ledger is not read.
        let holders = LazyCell::new(|| ledger.jobs().unwrap_or_default());
        let holds_cpus = |job: &String| holders.iter().any(|holder| holder.name == *job);
        let outer = self.outer_job();
        for &process in &self.pinning.moved {
            let job = match self.environments.get(&process) {
                Some(of_task) => of_task.get(JOB_VARIABLE).cloned(),
                None => (backend.environment(process).unwrap_or_default()).remove(JOB_VARIABLE),
            };
            if let Some(job) = job.filter(|job| Some(job) != outer.as_ref() && holds_cpus(job)) {
                return Err(PinError::InOtherJob { process, job });
            }
        }
        Ok(outer.as_ref().is_some_and(holds_cpus))
    }

    /// Locks the processes against concurrent pins, which would release each other's grants. The
    /// lock is on `environ`, which other users cannot open, so they cannot block a pin.
    pub(super) fn lock(&self) -> Vec<Flock<File>> {
        let lock = |pid| {
            let file = File::open(format!("/proc/{pid}/environ")).ok()?;
            Flock::lock(file, FlockArg::LockExclusive).ok()
        };
        let in_order = BTreeSet::from_iter(&self.pinning.tasks);
        in_order.into_iter().filter_map(lock).collect()
    }

    /// The GPUs that a task's variables leave visible, or `None` for all.
    pub(super) fn gpus(
        &self,
        rank: usize,
        job: &JobSpec,
        topology: &Topology,
    ) -> Result<Option<Vec<DeviceId>>, PinError> {
        let (mut job, process) = (job.clone(), self.tasks[rank].pid);
        (job.see_gpus(topology, |name| {
            self.environments[&process].get(name).cloned()
        }))
        .map_err(|cause| PinError::Gpus { process, cause })?;
        Ok(job.gpu_list)
    }

    /// Limits the job to the GPUs that the tasks see, in rank order. A task that sees only its own
    /// GPUs is then placed near those.
    pub(super) fn see_gpus(&self, job: &mut JobSpec, topology: &Topology) -> Result<(), PinError> {
        let lists = (0..self.tasks.len()).map(|rank| self.gpus(rank, job, topology));
        if let Some(lists) = lists.collect::<Result<Option<Vec<_>>, _>>()? {
            let mut seen = BTreeSet::new();
            let gpus = lists.into_iter().flatten();
            job.gpu_list = Some(gpus.filter(|&gpu| seen.insert(gpu)).collect());
        }
        Ok(())
    }
}

fn require_a_thread(
    backend: &dyn Backend,
    process: Pid,
    family: &[(usize, ProcessEntry)],
    pattern: &Pattern,
) -> Result<(), PinError> {
    let mut names = BTreeSet::new();
    for (_, ProcessEntry { pid, .. }) in family {
        let threads = backend.threads(*pid).unwrap_or_default().into_iter();
        names.extend(threads.filter_map(|thread| backend.thread_name(*pid, thread).ok()));
    }
    if names.iter().any(|name| pattern.matches(name)) {
        return Ok(());
    }
    Err(PinError::NoSuchThread {
        process,
        pattern: pattern.to_string(),
        names: names.into_iter().collect(),
    })
}
