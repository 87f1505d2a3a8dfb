//! Picks the cores that a step gets on one host.

use std::ops::Range;

use pinfold_topo_model::CpuSet;

use super::AcrossSockets;
use super::allocation::Node;
use super::site::Gpu;
use crate::LaunchRefusal;

/// A step's part of one host.
pub(super) struct Step<'a> {
    pub(super) node: &'a Node<'a>,
    pub(super) tasks: usize,
    pub(super) cpus_per_task: usize,
    pub(super) gpus: &'a [Gpu],
    /// For each thread of the node, whether it belongs to the step.
    pub(super) has_thread: Vec<bool>,
}

impl<'a> Step<'a> {
    /// Makes a step of `tasks` tasks. It gets the node's first `gpus` GPUs, wherever its tasks run.
    pub(super) fn new(
        node: &'a Node<'a>,
        tasks: usize,
        gpus: usize,
    ) -> Result<Self, LaunchRefusal> {
        let (srun, view) = (node.srun, &node.view);
        if node.threads_per_core() > view.threads_per_core() {
            return Err(LaunchRefusal::TooFewThreads {
                asked: node.threads_per_core(),
                available: view.threads_per_core(),
            });
        }
        let cpus = match srun.gpus.cpus_per_gpu {
            Some(each) if srun.tasks_per_core == Some(1) => {
                (tasks * node.threads_per_core()).max(gpus * each as usize)
            }
            Some(each) => tasks.max(gpus * each as usize),
            None => tasks * srun.cpus_per_task.unwrap_or(1) as usize,
        };
        let (room, limit) = match srun.gpus.cpus_per_gpu {
            Some(_) if cpus > node.cpus() => (0, "--cpus-per-gpu and the CPUs of their host"),
            _ => (node.capacity(), "the CPUs of their host"),
        };
        if node.cpus() == 0 || (tasks > room as usize && !srun.overcommit) {
            return Err(LaunchRefusal::NoRoom {
                tasks: tasks as u64,
                room: room.into(),
                limit,
            });
        }
        let mut step = Self {
            node,
            tasks,
            cpus_per_task: cpus / tasks,
            gpus: &node.gpus[..gpus],
            has_thread: node.usable.clone(),
        };
        // With exactly as many tasks as cores, the step gets the whole node even under --exact.
        if srun.exact && tasks != view.cores.len() {
            let chosen = step.choose_cores(cpus);
            (step.has_thread.iter_mut().zip(&view.core_of))
                .for_each(|(has_thread, &core)| *has_thread &= chosen[core]);
        }
        Ok(step)
    }

    /// For each core, whether the step gets it. The sockets take turns to give their lowest cores,
    /// until those have `cpus` CPUs. Cores near the step's GPUs are taken before all others.
    fn choose_cores(&self, mut cpus: usize) -> Vec<bool> {
        let (node, srun, view) = (self.node, self.node.srun, &self.node.view);
        let per_task = self.cpus_per_task.div_ceil(node.threads_per_core());
        let mut cores = match srun.tasks_per_core {
            None => 0,
            Some(1) => self.tasks * per_task,
            Some(most) => self.tasks.div_ceil(most as usize),
        };
        // `CR_CORE_DEFAULT_DIST_BLOCK` changes only the layout of tasks, not this choice of cores.
        let per_turn = match srun.across_sockets {
            Some(AcrossSockets::Block) => usize::MAX,
            Some(AcrossSockets::Cyclic) | None => per_task,
            Some(AcrossSockets::Fcyclic) => 1,
        };

        let near: CpuSet = self.gpus.iter().map(|gpu| &gpu.near).collect();
        let mut chosen = vec![false; view.cores.len()];
        for wants_near in [true, false] {
            let is_available = |&core: &usize| {
                let first = view.threads[view.cores[core].start];
                node.cpus_of_core(core) > 0 && near.contains(first) == wants_near
            };
            let sockets = view.packages.iter().map(|socket| view.cores_in(socket));
            let mut sockets: Vec<Range<usize>> = sockets.collect();
            let (mut turn, mut left_in_turn) = (0, per_turn);
            while (cpus > 0 || cores > 0) && sockets.iter().any(|socket| !socket.is_empty()) {
                let core = sockets[turn].find(is_available);
                if let Some(core) = core {
                    chosen[core] = true;
                    cpus = cpus.saturating_sub(node.cpus_of_core(core));
                    cores = cores.saturating_sub(1);
                    left_in_turn -= 1;
                }
                if core.is_none() || left_in_turn == 0 {
                    turn = (turn + 1) % sockets.len();
                    left_in_turn = if left_in_turn == 0 {
                        per_turn
                    } else {
                        left_in_turn
                    };
                }
            }
        }
        chosen
    }

    pub(super) fn threads(&self) -> impl Iterator<Item = usize> {
        (0..self.has_thread.len()).filter(|&thread| self.has_thread[thread])
    }

    pub(super) fn cpus(&self) -> CpuSet {
        self.node.view.cpus(self.threads())
    }
}
