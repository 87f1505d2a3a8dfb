//! What a pin did, and what it could not do.

use std::os::fd::BorrowedFd;

use pinfold_backend::running::PlacedProcess;
use pinfold_backend::{Backend, Pid};
use pinfold_placement::{DeviceId, JobKey, MemoryPolicy, Plan};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};
use serde::Serialize;

use super::PinError;
use super::targets::Targets;
use crate::ledger_file::Lease;
use crate::run::holds_cpus;
use crate::strings;

/// The result of a pin. Dropping it leaves the processes pinned, and their grant in the ledger.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Pinned {
    /// Whether all this happened on a simulator.
    pub simulated: bool,
    /// The name of their grant in the ledger, if they hold one.
    pub grant: Option<String>,
    /// Every process that had a thread bound, by rank.
    pub processes: Vec<PinnedProcess>,
    /// A sentence for each thing that could not be done. Show them to the user.
    pub notes: Vec<String>,
    /// Their plan.
    pub plan: Plan,
    /// The pin's own lease, and one for each remainder of an earlier grant that other processes
    /// keep.
    #[serde(skip)]
    pub(super) leases: Vec<Lease>,
}

/// A task's process, or one of its descendants.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PinnedProcess {
    /// Its id.
    pub pid: Pid,
    /// Its task's rank.
    pub rank: u32,
    /// Its short name.
    pub name: String,
    /// The threads that were bound.
    pub threads: Vec<Pid>,
    /// Their CPUs, unless a note says that those were dropped.
    pub cpus: CpuSet,
    /// The nodes that its memory belongs on.
    pub nodes: NodeSet,
    /// How much of its data was moved there.
    pub moved_bytes: u64,
    /// How much is still on other nodes; `None` where that cannot be read.
    pub stray_bytes: Option<u64>,
}

impl Pinned {
    /// Whether it has written to a ledger, and so has something to [keep](Self::keep).
    pub fn is_in_a_ledger(&self) -> bool {
        !self.leases.is_empty()
    }

    /// Maintains the grant as [`Lease::keep`] does. Without this, other pid namespaces do not see
    /// the grant end. It blocks until the processes have ended or been pinned again, or `stop` is
    /// readable or closed.
    pub fn keep(&mut self, backend: &dyn Backend, stop: Option<BorrowedFd>) {
        std::thread::scope(|scope| {
            for lease in &mut self.leases {
                let keep = move || lease.keep(backend, stop, |_| true);
                // If no thread can start, the grant still ends for jobs in this pid namespace.
                let _ = std::thread::Builder::new().spawn_scoped(scope, keep);
            }
        });
    }
}

/// Converts the members to their public form. `cpus` has each task's CPUs, by rank.
pub(super) fn processes(
    members: Vec<PlacedProcess>,
    plan: &Plan,
    cpus: &[CpuSet],
) -> Vec<PinnedProcess> {
    let process = |member: PlacedProcess| PinnedProcess {
        pid: member.process.pid,
        rank: plan.tasks[member.task].rank,
        name: member.process.name,
        threads: member.threads,
        cpus: cpus[member.task].clone(),
        nodes: plan.tasks[member.task].memory.nodes.clone(),
        moved_bytes: member.moved_bytes,
        stray_bytes: member.report.stray_bytes,
    };
    members.into_iter().map(process).collect()
}

/// A note for each part of the plan that is not in force.
pub(super) fn notes(
    backend: &dyn Backend,
    topology: &Topology,
    targets: &Targets,
    members: &[PlacedProcess],
    plan: &Plan,
) -> Vec<String> {
    let mut notes = Vec::new();
    for member in members {
        let pid = member.process.pid;
        let warnings = strings::warnings(&member.report).into_iter();
        notes.extend(warnings.map(|warning| format!("process {pid}: {warning}")));
        let immovable = member.immovable.iter();
        notes.extend(immovable.map(|error| format!("process {pid}: no page was moved: {error}")));
    }
    for (rank, (process, task)) in targets.tasks.iter().zip(&plan.tasks).enumerate() {
        let pid = process.pid;
        if let Ok(policy) = backend.footprint(pid).map(|footprint| footprint.policy)
            && task.memory.policy == MemoryPolicy::FirstTouch
            && !policy.nodes.is_subset(&task.memory.nodes)
        {
            notes.push(format!(
                "process {pid} keeps its memory policy {policy}, which no call can change, so its new pages can still go to other nodes than {}",
                task.memory.nodes
            ));
        }
        let granted: Vec<DeviceId> = task.devices.iter().map(|device| device.id()).collect();
        let seen = targets.gpus(rank, &plan.job, topology).ok().flatten();
        if !granted.is_empty() && seen.as_ref() != Some(&granted) {
            let granted: Vec<_> = granted.iter().map(ToString::to_string).collect();
            notes.push(format!(
                "process {pid} is placed beside {}, but the GPU and NIC variables of a running process cannot be set, so it may use others",
                granted.join(", ")
            ));
        }
    }
    let job = &plan.job;
    notes.extend(job.max_millicpus.map(|_| PinError::Quota.to_string()));
    if !holds_cpus(job) && (job.millicpus.is_some() || job.memory.is_some()) {
        notes.push(format!(
            "a pin without whole CPUs holds nothing in the ledger, so it reserves neither {} nor {}",
            JobKey::from("millicpus"),
            JobKey::from("memory")
        ));
    }
    let needing_variables = [
        (JobKey::from("roles"), !job.roles.is_empty()),
        (JobKey::from("arenas"), job.arenas.is_some()),
        (JobKey::from("banks"), job.banks.is_some()),
    ];
    for (key, _) in needing_variables.into_iter().filter(|(_, asked)| *asked) {
        notes.push(format!(
            "the processes do not learn of {key}, since the variables of a running process cannot be set"
        ));
    }
    notes
}
