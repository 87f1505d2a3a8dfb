//! Walks a step's threads and gives each task its own.

use pinfold_topo_model::Level;

use super::AcrossSockets;
use super::step::Step;
use crate::shape::Span;

/// Each task's threads, or `None` where they are so crowded that all get the whole step.
pub(super) fn lay_out(step: &Step, level: Level) -> Option<Vec<Vec<usize>>> {
    let (srun, shape) = (step.node.srun, &step.node.shape);
    let (threads, per_core) = (step.threads().count(), shape.threads_per_core());
    let asked = step.cpus_per_task;
    if step.tasks > threads || asked * (per_core / step.node.threads_per_core()) > threads {
        return None;
    }
    let size = asked.min(threads / step.tasks);
    let one_per_core = srun
        .tasks_per_core
        .map_or(srun.site().one_task_per_core, |most| most == 1);
    let gap = match level == Level::Core || one_per_core {
        false => 0,
        true if size < per_core => per_core - size,
        true => size % per_core,
    };

    let mut walk = Walk::new(step, srun.layout_order());
    (0..step.tasks).map(|_| walk.task(size, gap)).collect()
}

struct Walk<'a> {
    step: &'a Step<'a>,
    order: AcrossSockets,
    /// What is not yet passed of each socket; in block order the host counts as one.
    lanes: Vec<Span>,
    turn: usize,
    threads_on_core: Vec<usize>,
    tasks_on_core: Vec<u32>,
    tasks_on_socket: Vec<u32>,
}

impl<'a> Walk<'a> {
    fn new(step: &'a Step<'a>, order: AcrossSockets) -> Self {
        let shape = &step.node.shape;
        Self {
            step,
            order,
            lanes: if order == AcrossSockets::Block {
                vec![shape.whole()]
            } else {
                shape.packages.clone()
            },
            turn: 0,
            threads_on_core: vec![0; shape.cores.len()],
            tasks_on_core: vec![0; shape.cores.len()],
            tasks_on_socket: vec![0; shape.packages.len()],
        }
    }

    fn task(&mut self, size: usize, gap: usize) -> Option<Vec<usize>> {
        let mut threads = Vec::with_capacity(size);
        for _ in 0..size {
            threads.push(self.next_thread().or_else(|| {
                *self = Self {
                    turn: self.turn,
                    ..Self::new(self.step, self.order)
                };
                self.next_thread()
            })?);
            if self.order == AcrossSockets::Fcyclic {
                self.pass_turn();
            }
        }
        let last = *threads.last()?;
        let socket = self.socket_of(last);
        self.tasks_on_core[self.step.node.shape.core_of[last]] += 1;
        self.tasks_on_socket[socket] += 1;

        self.lanes[self.turn].start += gap;
        if self.order == AcrossSockets::Cyclic {
            self.pass_turn();
        }
        Some(threads)
    }

    /// Where there is none, the turn stays with the last lane that had anything to pass.
    fn next_thread(&mut self) -> Option<usize> {
        while self.lanes.iter().any(|lane| !lane.is_empty()) {
            while self.lanes[self.turn].is_empty() {
                self.pass_turn();
            }
            while let Some(thread) = self.lanes[self.turn].next() {
                if self.is_open(thread) {
                    self.threads_on_core[self.step.node.shape.core_of[thread]] += 1;
                    return Some(thread);
                }
            }
        }
        None
    }

    fn is_open(&self, thread: usize) -> bool {
        let node = self.step.node;
        let core = node.shape.core_of[thread];
        let below = |count: u32, limit: Option<u32>| limit.is_none_or(|limit| count < limit);
        self.step.held[thread]
            && self.threads_on_core[core] < node.threads_per_core()
            && below(self.tasks_on_core[core], node.srun.tasks_per_core)
            && (self.order != AcrossSockets::Block
                || below(
                    self.tasks_on_socket[self.socket_of(thread)],
                    node.srun.tasks_per_socket,
                ))
    }

    fn pass_turn(&mut self) {
        self.turn = (self.turn + 1) % self.lanes.len();
    }

    fn socket_of(&self, thread: usize) -> usize {
        self.step
            .node
            .shape
            .packages
            .partition_point(|socket| socket.end <= thread)
    }
}
