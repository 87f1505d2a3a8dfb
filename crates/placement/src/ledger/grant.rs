//! What one job of a ledger holds.

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, DeviceKind, Topology};

use super::{Holdings, Previous};
use crate::plan::Record;
use crate::solve::{Context, SolvedHost};
use crate::{AssignedDevice, Charge, DeviceId, Distribution, JobSpec, Layout, Plan, Reason, Task};

/// A job's allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// The CPUs that no other job gets: those of its tasks, and the idle threads of its whole
    /// cores. For a shared job, the CPUs that it currently runs on.
    pub cpus: CpuSet,
    /// Its tasks, with their memory and devices.
    pub plan: Plan,
}

impl Grant {
    /// Runs the solver on what `held` leaves free.
    pub(super) fn solve(
        topology: &Topology,
        job: &JobSpec,
        held: &Holdings,
        previous: &Previous,
        any_fit: bool,
    ) -> Result<Self, Reason> {
        job.validate()?;
        let context = Context {
            in_ledger: true,
            old_tasks: &previous.tasks,
            kept_arenas: &previous.arenas,
            any_fit,
            ..Context::new(topology, job, held)
        };
        let SolvedHost {
            tasks,
            layout,
            log,
            exclusive_cpus: cpus,
        } = context.place(context.job.tasks)?;
        // Record the number of tasks, because an implied number depends on what was free.
        let mut job = context.job.clone();
        job.tasks = Some(tasks.len() as u32);
        let mut plan = Plan::new(job, tasks, log.notes.clone());
        plan.records.0.push(Record { host: 0, log });
        plan.layouts.extend(layout);
        plan.layouts
            .iter_mut()
            .for_each(|layout| layout.add_host(0));
        plan.resized = !context.old_tasks.is_empty();
        if plan.job.distribute != Distribution::Pack || plan.job.bind.is_some() {
            plan.held = match plan.resized {
                true => context.topology.cpus() - &cpus,
                false => context.held.cpus.clone(),
            };
        }
        Ok(Self { cpus, plan })
    }

    /// Whether its job has `millicpus`, and so holds no CPUs.
    pub(super) fn is_fractional(&self) -> bool {
        self.plan.job.millicpus.is_some()
    }

    /// The `millicpus` of all its tasks together.
    pub(super) fn millicpus(&self) -> u64 {
        let Plan { job, tasks, .. } = &self.plan;
        let tasks = job.tasks.map_or(tasks.len() as u64, u64::from);
        tasks * u64::from(job.millicpus.unwrap_or(0))
    }

    /// Builds a grant from its CPUs and tasks, without planning anything.
    #[doc(hidden)]
    pub fn new(cpus: CpuSet, job: JobSpec, tasks: Vec<Task>) -> Self {
        let plan = Plan::new(job, tasks, Vec::new());
        Self { cpus, plan }
    }

    /// The devices of its tasks. A job with `task_gpus` also holds the rest of its `gpu_list`.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.assigned_devices().map(|device| device.id())
    }

    /// As [`devices`](Self::devices), with their kinds. A device appears once for each task that
    /// has it.
    #[doc(hidden)]
    pub fn assigned_devices(&self) -> impl Iterator<Item = AssignedDevice> {
        let Plan { job, tasks, .. } = &self.plan;
        let used = tasks.iter().flat_map(|task| &task.devices).copied();
        let listed = job.gpu_list.iter().filter(|_| !job.task_gpus.is_empty());
        let of_tasks = used.clone();
        let idle = (listed.flatten())
            .filter(move |&&gpu| of_tasks.clone().all(|device| device.id() != gpu))
            .map(|gpu| AssignedDevice {
                pci: gpu.pci,
                kind: DeviceKind::Gpu,
                partition: gpu.partition,
                fabric: false,
            });
        used.chain(idle)
    }

    /// The memory that is charged to it: that of its tasks, arenas and banks.
    pub fn charges(&self) -> impl Iterator<Item = Charge> {
        let own = self.plan.tasks.iter().flat_map(|task| &task.charges);
        own.copied()
            .chain(self.plan.layouts.iter().flat_map(Layout::charges))
    }
}
