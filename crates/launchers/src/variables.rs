//! The environment variables that tell a task its devices and roles.

use std::collections::BTreeMap;
use std::process::Command;

use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, JobSpec, Task};
use pinfold_topo_model::Topology;

use crate::{nics, runtime};

pub(crate) const GPUS: &str = "PINFOLD_GPUS";

/// Looks up a variable of the environment that tasks inherit.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Changes to the environment that a task inherits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variables {
    /// The variables to set.
    pub set: BTreeMap<String, String>,
    /// The variables to remove, because they would change the meaning of those that are set. Each
    /// has a value with the same effect as removing it, for a caller that can only set variables.
    pub removed: BTreeMap<String, String>,
}

impl Variables {
    /// Makes these changes to the environment of a command.
    pub fn apply(&self, command: &mut Command) {
        command.envs(&self.set);
        for name in self.removed.keys() {
            command.env_remove(name);
        }
    }

    /// Adds the changes of `later`. Where both change a variable, `later` wins.
    pub fn extend(&mut self, later: Self) {
        self.set.retain(|name, _| !later.removed.contains_key(name));
        self.removed.retain(|name, _| !later.set.contains_key(name));
        self.set.extend(later.set);
        self.removed.extend(later.removed);
    }

    pub(crate) fn set(&mut self, name: &str, value: impl ToString) {
        self.set.insert(name.to_owned(), value.to_string());
    }

    pub(crate) fn remove(&mut self, name: &str, neutral: String) {
        self.removed.insert(name.to_owned(), neutral);
    }
}

/// The variables that tell a task and its libraries of its devices and roles.
///
/// `PINFOLD_GPUS` and `PINFOLD_NICS` list PCI addresses, and `PINFOLD_ROLE_<NAME>` lists a role's
/// CPUs. Each GPU runtime sees the task's own GPUs, or all of the job's if `gpu_visibility` says
/// so. They are named by index, and the variable that fixes the runtime's order is set too. UCX and
/// libfabric get the task's NICs. NCCL gets the NICs of `host_tasks`, which are all the job's tasks
/// on this host.
///
/// `inherited` looks up a variable of the environment that the task would otherwise have.
pub fn resource_variables<'a>(
    topology: &Topology,
    job: &JobSpec,
    task: &Task,
    host_tasks: impl IntoIterator<Item = &'a Task>,
    inherited: impl Fn(&str) -> Option<String>,
) -> Variables {
    let mut out = Variables::default();
    for (name, cpus) in &task.roles {
        out.set(&format!("PINFOLD_ROLE_{}", name.to_ascii_uppercase()), cpus);
    }
    if job.nics.is_some() {
        let nics = |task: &Task| device_ids(task, DeviceClass::Nic);
        let own = nics(task);
        let of_job = Vec::from_iter(host_tasks.into_iter().flat_map(nics));
        out.set(nics::ADDRESSES, comma_list(&own));
        nics::set_variables(topology, &own, &of_job, &inherited, &mut out);
    }
    if job.has_gpus() {
        let own = device_ids(task, DeviceClass::Gpu);
        out.set(GPUS, comma_list(&own));
        let visible = visible_gpus(topology, job, task);
        match job.gpu_visibility {
            Some(GpuVisibility::All) => {
                runtime::make_visible_if_needed(topology, &visible, &own, &inherited, &mut out)
            }
            _ => runtime::make_visible(topology, &visible, &inherited, &mut out),
        }
    }
    out
}

/// The GPUs that a task is to see, in the order in which it is to count them.
pub(crate) fn visible_gpus(topology: &Topology, job: &JobSpec, task: &Task) -> Vec<DeviceId> {
    match (job.gpu_visibility.filter(|_| job.has_gpus()), &job.gpu_list) {
        (Some(GpuVisibility::All), Some(gpus)) => gpus.clone(),
        (Some(GpuVisibility::All), None) => DeviceId::gpus(topology).map(|(id, _)| id).collect(),
        _ => device_ids(task, DeviceClass::Gpu),
    }
}

pub(crate) fn device_ids(task: &Task, class: DeviceClass) -> Vec<DeviceId> {
    let devices = task.devices.iter().filter(|device| device.class() == class);
    devices.map(|device| device.id()).collect()
}

/// Each variable as `NAME=VALUE`.
pub(crate) fn assignments(variables: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    (variables.iter()).map(|(name, value)| format!("{name}={value}"))
}

pub(crate) fn comma_list(items: impl IntoIterator<Item: ToString>) -> String {
    let items = items.into_iter().map(|item| item.to_string());
    items.collect::<Vec<_>>().join(",")
}
