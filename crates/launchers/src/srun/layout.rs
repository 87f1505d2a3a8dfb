//! Assigns a step's hardware threads to its tasks.

use pinfold_topo_model::Level;

use super::AcrossSockets;
use super::step::Step;
use crate::machine_view::ThreadRange;

/// Each task's threads. `None` if the step has too few threads for its tasks, in which case srun
/// binds every task to the whole step.
pub(super) fn lay_out(step: &Step, level: Level) -> Option<Vec<Vec<usize>>> {
    let (srun, view) = (step.node.srun, &step.node.view);
    let (threads, per_core) = (step.threads().count(), view.threads_per_core());
    let asked = step.cpus_per_task;
    if step.tasks > threads || asked * (per_core / step.node.threads_per_core()) > threads {
        return None;
    }
    let size = asked.min(threads / step.tasks);
    let one_per_core = srun
        .tasks_per_core
        .map_or(srun.site().one_task_per_core, |most| most == 1);
    // Where tasks must not share a core, srun skips this many threads after each task.
    let gap = match level == Level::Core || one_per_core {
        false => 0,
        true if size < per_core => per_core - size,
        true => size % per_core,
    };

    let mut walk = Walk::new(step, srun.layout_order());
    (0..step.tasks).map(|_| walk.task(size, gap)).collect()
}

/// One pass over the step's threads, which takes them from the sockets in the given order.
struct Walk<'a> {
    step: &'a Step<'a>,
    order: AcrossSockets,
    /// The threads of each socket that have not been visited. In block order the whole host counts
    /// as one socket.
    unvisited: Vec<ThreadRange>,
    /// The index in `unvisited` of the socket that gives the next thread.
    current: usize,
    threads_on_core: Vec<usize>,
    tasks_on_core: Vec<u32>,
    tasks_on_socket: Vec<u32>,
}

impl<'a> Walk<'a> {
    fn new(step: &'a Step<'a>, order: AcrossSockets) -> Self {
        let view = &step.node.view;
        Self {
            step,
            order,
            unvisited: if order == AcrossSockets::Block {
                vec![view.whole()]
            } else {
                view.packages.clone()
            },
            current: 0,
            threads_on_core: vec![0; view.cores.len()],
            tasks_on_core: vec![0; view.cores.len()],
            tasks_on_socket: vec![0; view.packages.len()],
        }
    }

    /// Takes `size` threads for a task, and then skips `gap` threads. If the threads run out, the
    /// walk starts over, so tasks then share threads.
    fn task(&mut self, size: usize, gap: usize) -> Option<Vec<usize>> {
        let mut threads = Vec::with_capacity(size);
        for _ in 0..size {
            threads.push(self.next_thread().or_else(|| {
                *self = Self {
                    current: self.current,
                    ..Self::new(self.step, self.order)
                };
                self.next_thread()
            })?);
            if self.order == AcrossSockets::Fcyclic {
                self.next_socket();
            }
        }
        let last = *threads.last()?;
        let socket = self.socket_of(last);
        self.tasks_on_core[self.step.node.view.core_of[last]] += 1;
        self.tasks_on_socket[socket] += 1;

        self.unvisited[self.current].start += gap;
        if self.order == AcrossSockets::Cyclic {
            self.next_socket();
        }
        Some(threads)
    }

    /// The next available thread. If there is none, `current` stays at the last socket that had
    /// threads to visit.
    fn next_thread(&mut self) -> Option<usize> {
        while self.unvisited.iter().any(|socket| !socket.is_empty()) {
            while self.unvisited[self.current].is_empty() {
                self.next_socket();
            }
            while let Some(thread) = self.unvisited[self.current].next() {
                if self.is_available(thread) {
                    self.threads_on_core[self.step.node.view.core_of[thread]] += 1;
                    return Some(thread);
                }
            }
        }
        None
    }

    fn is_available(&self, thread: usize) -> bool {
        let node = self.step.node;
        let core = node.view.core_of[thread];
        let below = |count: u32, limit: Option<u32>| limit.is_none_or(|limit| count < limit);
        self.step.has_thread[thread]
            && self.threads_on_core[core] < node.threads_per_core()
            && below(self.tasks_on_core[core], node.srun.tasks_per_core)
            && (self.order != AcrossSockets::Block
                || below(
                    self.tasks_on_socket[self.socket_of(thread)],
                    node.srun.tasks_per_socket,
                ))
    }

    fn next_socket(&mut self) {
        self.current = (self.current + 1) % self.unvisited.len();
    }

    fn socket_of(&self, thread: usize) -> usize {
        self.step
            .node
            .view
            .packages
            .partition_point(|socket| socket.end <= thread)
    }
}
