//! Derives findings from observations. Nothing here calls a backend.

use std::collections::{BTreeMap, BTreeSet};

use pinfold_placement::{MemoryPolicy, Plan, Task};
use pinfold_topo_model::{CpuId, CpuSet, NodeSet, Topology};

use super::{Finding, Process};
use crate::Pid;

/// Misplaced data is a finding from this many bytes, if it is also a tenth of the process's data.
const MIN_MISPLACED_BYTES: u64 = 4 << 20;

/// `processes` must be sorted by id.
pub(super) fn findings(
    topology: &Topology,
    processes: &[Process],
    named: &[Pid],
    plan: Option<&Plan>,
) -> Vec<Finding> {
    let analyzer = Analyzer::new(topology, processes, named, plan);
    let mut findings = analyzer.stacked();
    findings.extend(analyzer.overlaps());
    for process in processes {
        findings.extend(analyzer.far_memory(process));
        findings.extend(too_many_threads(process));
        findings.extend(analyzer.drift(process));
    }
    findings
}

pub(super) struct Analyzer<'a> {
    topology: &'a Topology,
    processes: &'a [Process],
    named: BTreeSet<Pid>,
    plan: Option<&'a Plan>,
    tasks: Option<BTreeMap<u32, &'a Task>>,
}

impl<'a> Analyzer<'a> {
    pub(super) fn new(
        topology: &'a Topology,
        processes: &'a [Process],
        named: &[Pid],
        plan: Option<&'a Plan>,
    ) -> Self {
        Self {
            topology,
            processes,
            named: named.iter().copied().collect(),
            plan,
            tasks: plan.map(|plan| plan.tasks.iter().map(|task| (task.rank, task)).collect()),
        }
    }

    pub(super) fn task(&self, process: &Process) -> Option<&Task> {
        self.tasks.as_ref()?.get(&process.rank?).copied()
    }

    fn pool_nodes(&self, process: &Process) -> NodeSet {
        let planned = self.plan.zip(self.task(process));
        planned
            .map(|(plan, task)| plan.pool_nodes(task))
            .unwrap_or_default()
    }

    /// A process's audited ancestors, nearest first. The count is limited because reused ids can
    /// form a cycle.
    pub(super) fn ancestors(&self, process: &Process) -> impl Iterator<Item = &'a Process> {
        std::iter::successors(self.parent(process), |process| self.parent(process))
            .take(self.processes.len())
    }

    fn parent(&self, process: &Process) -> Option<&'a Process> {
        let index = self
            .processes
            .binary_search_by_key(&process.parent, |other| other.pid);
        Some(&self.processes[index.ok()?])
    }

    fn stacked(&self) -> Vec<Finding> {
        let mut by_cpu = BTreeMap::<CpuId, Vec<(Pid, Pid)>>::new();
        for process in self.processes {
            for thread in process.threads.iter().filter(|thread| thread.busy) {
                if let Some(cpu) = thread.stayed_on {
                    by_cpu
                        .entry(cpu)
                        .or_default()
                        .push((process.pid, thread.tid));
                }
            }
        }
        // A process with too many threads gets one finding for that, and none for each of its CPUs.
        let crowded: BTreeSet<_> = (self.processes.iter())
            .filter(|process| process.cpus.len() > 1 && too_many_threads(process).is_some())
            .map(|process| process.pid)
            .collect();
        let is_explained = |threads: &[(Pid, Pid)]| {
            threads
                .iter()
                .all(|(pid, _)| *pid == threads[0].0 && crowded.contains(pid))
        };
        by_cpu
            .into_iter()
            .filter(|(_, threads)| threads.len() > 1 && !is_explained(threads))
            .map(|(cpu, threads)| Finding::Stacked {
                cpu,
                threads: threads.into_iter().map(|(_, tid)| tid).collect(),
            })
            .collect()
    }

    /// Whether a process is the first of a task. A process that has only inherited its rank and
    /// CPUs, as in a shell pipeline, belongs to its parent's task.
    pub(super) fn starts_a_task(&self, process: &Process) -> bool {
        let (rank, cpus) = match self.parent(process) {
            Some(parent) => (parent.rank, Some(&parent.cpus)),
            None => (None, process.parent_cpus.as_ref()),
        };
        self.named.contains(&process.pid) || rank != process.rank || cpus != Some(&process.cpus)
    }

    fn overlaps(&self) -> Vec<Finding> {
        let mut by_cpu = BTreeMap::<CpuId, Vec<&Process>>::new();
        for process in self
            .processes
            .iter()
            .filter(|p| self.topology.is_bound(&p.cpus) && self.starts_a_task(p))
        {
            for cpu in &process.cpus {
                by_cpu.entry(cpu).or_default().push(process);
            }
        }
        let mut by_tasks = BTreeMap::<Vec<Pid>, CpuSet>::new();
        for (cpu, mut holders) in by_cpu {
            // A launcher's affinity includes its tasks' CPUs, which is no overlap.
            let launchers: BTreeSet<_> = (holders.iter())
                .flat_map(|holder| self.ancestors(holder))
                .map(|process| process.pid)
                .collect();
            holders.retain(|holder| !launchers.contains(&holder.pid));
            let is_planned = |holder: &&Process| {
                let cpus = self.task(holder).and_then(|task| task.cpus.as_ref());
                cpus.is_some_and(|cpus| cpus.contains(cpu))
            };
            if holders.len() > 1 && !holders.iter().all(is_planned) {
                let pids = holders.iter().map(|holder| holder.pid).collect();
                by_tasks.entry(pids).or_default().insert(cpu);
            }
        }
        by_tasks
            .into_iter()
            .map(|(processes, cpus)| Finding::Overlap { cpus, processes })
            .collect()
    }

    fn far_memory(&self, process: &Process) -> Option<Finding> {
        let mut expected = &self.near_nodes(&process.cpus) | &self.pool_nodes(process);
        // Far nodes are expected if the process interleaves over them, or the plan asks for them.
        let interleaved = process.memory.as_ref().filter(|memory| {
            matches!(
                memory.policy,
                MemoryPolicy::Interleave | MemoryPolicy::Weighted
            )
        });
        let planned = self.task(process).map(|task| &task.memory);
        for memory in interleaved
            .into_iter()
            .chain(planned.filter(|m| m.policy.takes_nodes()))
        {
            expected |= &memory.nodes;
        }
        let (nodes, bytes) = misplaced(process, &expected).filter(|_| !process.cpus.is_empty())?;
        Some(Finding::FarMemory {
            process: process.pid,
            cpus: process.cpus.clone(),
            nodes,
            bytes,
            total_bytes: process.bytes_per_node.values().sum(),
        })
    }

    /// The nodes that are local to any of `cpus`. A node without memory is replaced by the nearest
    /// nodes that have memory.
    fn near_nodes(&self, cpus: &CpuSet) -> NodeSet {
        let nodes = self.topology.nodes();
        let mut near = NodeSet::new();
        for local in nodes.iter().filter(|node| !node.cpus.is_disjoint(cpus)) {
            if local.has_memory() {
                near.insert(local.id);
                continue;
            }
            let others = nodes
                .iter()
                .filter(|node| node.has_memory())
                .map(|node| node.id);
            let distance = |node| self.topology.distance(local.id, node);
            let least = others.clone().map(distance).min();
            near.extend(others.filter(|&node| Some(distance(node)) == least));
        }
        near
    }

    fn drift(&self, observed: &Process) -> Vec<Finding> {
        let (Some(rank), Some(_)) = (observed.rank, &self.tasks) else {
            return Vec::new();
        };
        let process = observed.pid;
        let Some(task) = self.task(observed) else {
            return vec![Finding::Unplanned { process, rank }];
        };
        let mut findings = Vec::new();
        let moved = match &task.cpus {
            Some(cpus) => *cpus != observed.cpus,
            None => !self.topology.inherited_cpus().is_subset(&observed.cpus),
        };
        if moved {
            let (planned, actual) = (task.cpus.clone(), observed.cpus.clone());
            findings.push(Finding::CpuDrift {
                process,
                rank,
                planned,
                actual,
            });
        }

        let planned = &task.memory;
        // With one NUMA node, all policies have the same effect.
        let actual = observed
            .memory
            .as_ref()
            .filter(|_| self.topology.allowed_nodes().len() > 1);
        if let Some(actual) = actual
            && (planned.policy.takes_nodes() || actual.policy.takes_nodes())
            && actual != planned
        {
            let (planned, actual) = (planned.clone(), actual.clone());
            findings.push(Finding::PolicyDrift {
                process,
                rank,
                planned,
                actual,
            });
        }
        if planned.policy.takes_nodes()
            && let Some((nodes, bytes)) =
                misplaced(observed, &(&planned.nodes | &self.pool_nodes(observed)))
        {
            findings.push(Finding::PageDrift {
                process,
                rank,
                planned: planned.clone(),
                nodes,
                bytes,
            });
        }
        findings
    }
}

fn too_many_threads(process: &Process) -> Option<Finding> {
    let busy = || process.threads.iter().filter(|thread| thread.busy);
    let cpus: CpuSet = busy().map(|thread| &thread.cpus).collect();
    let busy_threads = busy().count();
    (busy_threads > cpus.len()).then_some(Finding::TooManyThreads {
        process: process.pid,
        busy_threads,
        cpus,
    })
}

/// The nodes and bytes of a process's data outside `expected`, if that data is enough to report.
fn misplaced(process: &Process, expected: &NodeSet) -> Option<(NodeSet, u64)> {
    let outside = || {
        process
            .bytes_per_node
            .iter()
            .filter(|(node, _)| !expected.contains(**node))
    };
    let bytes: u64 = outside().map(|(_, bytes)| bytes).sum();
    let total: u64 = process.bytes_per_node.values().sum();
    (bytes >= MIN_MISPLACED_BYTES.max(total / 10))
        .then(|| (outside().map(|(node, _)| *node).collect(), bytes))
}
