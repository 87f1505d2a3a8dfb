//! The cost by which all placements are compared. docs/solver.md numbers its terms.

use std::ops::Add;

/// Terms 2 to 6 of the cost, for a placement or a part of one. Fields compare in order, and lower
/// is better. Term 1 is in [`Rating`](super::links::Rating).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// The packages, then the nodes, that each task is in, summed over the tasks.
    pub(super) task_packages: u32,
    pub(super) task_nodes: u32,
    /// Bytes that do not fit the nodes of their task, where the job allows that.
    pub(super) spill: u64,
    /// NICs that are not local to their task.
    pub(super) far_nics: u32,
    /// Units outside every L3, on a machine that has one.
    pub(super) outside_l3: u32,
    /// The L3s that each task is in, summed over the tasks.
    pub(super) task_l3s: u32,
    /// The packages, nodes and L3s of the whole job.
    pub(super) job_span: [u32; 3],
    /// For each unit, how many kinds of core are faster.
    pub(super) slowness: u32,
    /// NUMA distances from CPUs to their memory, their devices and each other.
    pub(super) distance: u32,
    /// In a resize, the units that tasks get and did not have before.
    pub(super) moved: u32,
    /// The bandwidth of all links that end at one of the job's GPUs. Later jobs lose it.
    pub(super) broken_links: u64,
    /// How badly the placement fragments what stays free. See [`super::fragmentation`].
    pub(super) fragmentation: u64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            task_packages: self.task_packages + other.task_packages,
            task_nodes: self.task_nodes + other.task_nodes,
            spill: self.spill.saturating_add(other.spill),
            far_nics: self.far_nics.saturating_add(other.far_nics),
            outside_l3: self.outside_l3.saturating_add(other.outside_l3),
            task_l3s: self.task_l3s + other.task_l3s,
            job_span: std::array::from_fn(|tier| self.job_span[tier] + other.job_span[tier]),
            slowness: self.slowness.saturating_add(other.slowness),
            distance: self.distance.saturating_add(other.distance),
            moved: self.moved + other.moved,
            broken_links: self.broken_links + other.broken_links,
            fragmentation: self.fragmentation + other.fragmentation,
        }
    }
}

impl Cost {
    /// The packages and nodes of the tasks, then those of the job.
    pub(super) fn packages_and_nodes(&self) -> [u32; 4] {
        let [job_packages, job_nodes, _] = self.job_span;
        [self.task_packages, self.task_nodes, job_packages, job_nodes]
    }

    /// The terms that rank between the packages and nodes of the tasks and those of the job.
    pub(super) fn spill_nics_and_l3s(&self) -> (u64, u32, u32, u32) {
        (self.spill, self.far_nics, self.outside_l3, self.task_l3s)
    }

    /// Subtracts `before` in the terms that grow with the number of units.
    pub(super) fn increase_over(self, before: Self) -> Self {
        Self {
            spill: self.spill - before.spill,
            far_nics: self.far_nics - before.far_nics,
            outside_l3: self.outside_l3 - before.outside_l3,
            slowness: self.slowness - before.slowness,
            ..self
        }
    }

    /// Turns `job_span` into the same counts for one task: `task_packages`, `task_nodes` and
    /// `task_l3s`. All other terms are 0.
    pub(super) fn as_task_span(&self) -> Self {
        let [task_packages, task_nodes, task_l3s] = self.job_span;
        Self {
            task_packages,
            task_nodes,
            task_l3s,
            ..Self::default()
        }
    }
}
