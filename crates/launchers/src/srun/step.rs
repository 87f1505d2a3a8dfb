//! Picks the cores that a step gets on one host.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::{AcrossSockets, Srun};
use crate::LaunchRefusal;
use crate::shape::Shape;

/// A host of the allocation.
pub(super) struct Node<'a> {
    pub(super) srun: &'a Srun,
    pub(super) shape: &'a Shape<'a>,
    /// By thread: whether it is the job's, and not specialised.
    pub(super) usable: Vec<bool>,
}

/// A step's part of one host.
pub(super) struct Step<'a> {
    pub(super) node: &'a Node<'a>,
    pub(super) tasks: usize,
    /// By thread: whether the step has it.
    pub(super) held: Vec<bool>,
}

impl<'a> Node<'a> {
    pub(super) fn new(srun: &'a Srun, shape: &'a Shape<'a>) -> Self {
        // Each socket's last core, last socket first, and then the cores before those.
        let mut from_the_end: Vec<(usize, usize)> = Vec::new();
        for socket in shape.packages.iter().rev() {
            from_the_end.extend(shape.cores_in(socket).rev().enumerate());
        }
        from_the_end.sort_by_key(|&(depth, _)| depth);
        let cores = from_the_end
            .iter()
            .map(|&(_, core)| shape.cores[core].clone());

        let whole = cores.clone().take(srun.core_spec as usize).flatten();
        let single = (0..shape.threads_per_core()).flat_map(|depth| {
            cores
                .clone()
                .filter_map(move |mut core| core.nth_back(depth))
        });
        let mut usable = vec![true; shape.threads.len()];
        whole
            .chain(single.take(srun.thread_spec as usize))
            .for_each(|thread| usable[thread] = false);
        Self {
            srun,
            shape,
            usable,
        }
    }

    /// The threads of a core that tasks may use.
    pub(super) fn threads_per_core(&self) -> usize {
        self.srun
            .threads_per_core
            .map_or(self.shape.threads_per_core(), |threads| threads as usize)
    }

    /// How many CPUs a core counts for.
    fn worth(&self, core: usize) -> usize {
        let usable = self.shape.cores[core]
            .clone()
            .filter(|&thread| self.usable[thread])
            .count();
        self.srun
            .threads_per_core
            .map_or(usable, |threads| usable.min(threads as usize))
    }

    /// How many tasks it takes without overcommitting.
    pub(super) fn capacity(&self) -> u32 {
        let cpus: usize = (0..self.shape.cores.len())
            .map(|core| self.worth(core))
            .sum();
        ((cpus / self.srun.cpus_per_task()) as u32)
            .min(self.srun.gpus.capacity(self.shape.topology))
    }

    pub(super) fn step(&self, tasks: usize) -> Result<Step<'_>, LaunchRefusal> {
        let (srun, shape) = (self.srun, self.shape);
        if self.threads_per_core() > shape.threads_per_core() {
            return Err(LaunchRefusal::TooFewThreads {
                asked: self.threads_per_core(),
                available: shape.threads_per_core(),
            });
        }
        if !self.usable.contains(&true) || (tasks > self.capacity() as usize && !srun.overcommit) {
            return Err(LaunchRefusal::NoRoom {
                tasks: tasks as u64,
                room: self.capacity().into(),
                limit: "the CPUs and GPUs of their host",
            });
        }
        let mut held = self.usable.clone();
        if srun.exact && tasks != shape.cores.len() {
            let chosen = self.choose_cores(tasks);
            held.iter_mut()
                .zip(&shape.core_of)
                .for_each(|(held, &core)| *held &= chosen[core]);
        }
        Ok(Step {
            node: self,
            tasks,
            held,
        })
    }

    /// Takes the lowest cores of each socket in turn, until they are enough for the tasks.
    fn choose_cores(&self, tasks: usize) -> Vec<bool> {
        let (srun, shape) = (self.srun, self.shape);
        let mut missing = tasks * srun.cpus_per_task();
        let per_task = missing.div_ceil(self.threads_per_core()) / tasks;
        let per_turn = match srun.across_sockets {
            _ if srun.is_plane() && per_task == 0 => usize::MAX,
            AcrossSockets::Block => usize::MAX,
            AcrossSockets::Cyclic => per_task.max(1),
            AcrossSockets::Fcyclic => 1,
        };

        let mut chosen = vec![false; shape.cores.len()];
        let mut sockets: Vec<Range<usize>> = shape
            .packages
            .iter()
            .map(|socket| shape.cores_in(socket))
            .collect();
        let (mut turn, mut due) = (0, per_turn);
        while missing > 0 && sockets.iter().any(|socket| !socket.is_empty()) {
            let core = sockets[turn].find(|&core| self.worth(core) > 0);
            if let Some(core) = core {
                chosen[core] = true;
                missing = missing.saturating_sub(self.worth(core));
                due -= 1;
            }
            if core.is_none() || due == 0 {
                turn = (turn + 1) % sockets.len();
                due = if due == 0 { per_turn } else { due };
            }
        }
        chosen
    }
}

impl Step<'_> {
    pub(super) fn threads(&self) -> impl Iterator<Item = usize> {
        (0..self.held.len()).filter(|&thread| self.held[thread])
    }

    pub(super) fn cpus(&self) -> CpuSet {
        self.node.shape.cpus(self.threads())
    }
}
