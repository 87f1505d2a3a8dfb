//! Counts the memory that tasks ask for against their nodes.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, NodeId, NodeSet};

use super::Context;
use super::nodes::{Nearest, usable_nodes};
use crate::note::Notes;
use crate::{ByteSize, Charge, MemoryPolicy, NodeChoice, Note, Reason, Task};

/// The memory that is left on each node as a job's tasks take theirs.
#[derive(Clone)]
pub(super) struct Stock<'a> {
    context: Context<'a>,
    /// Where a task's memory would be, if it needs any and that depends on its CPUs.
    nearest: Option<Nearest<'a>>,
    taken: BTreeMap<(NodeId, Option<ByteSize>), u64>,
}

impl<'a> Stock<'a> {
    pub(super) fn new(context: Context<'a>) -> Self {
        let job = context.job;
        let follows_cpus = job.demands().next().is_some() && job.node_list.is_empty();
        let nearest = match job
            .mem_policy
            .as_ref()
            .map_or(&NodeChoice::Own, |request| &request.nodes)
        {
            NodeChoice::Own if follows_cpus => Some(Nearest::new(context.topology, None)),
            &NodeChoice::Kind(kind) if follows_cpus => {
                Some(Nearest::new(context.topology, Some(kind)))
            }
            _ => None,
        };
        Self {
            context,
            nearest,
            taken: BTreeMap::new(),
        }
    }

    /// Whether the choice of CPUs decides if the memory fits.
    pub(super) fn matters(&self) -> bool {
        self.nearest.is_some()
    }

    /// How many tasks' memory fits beside a CPU.
    pub(super) fn room_beside(&self, cpu: CpuId) -> f64 {
        let Some(nearest) = &self.nearest else {
            return f64::INFINITY;
        };
        let room =
            |(page_size, bytes)| self.left_on(nearest.to_cpu(cpu), page_size) as f64 / bytes as f64;
        self.context
            .job
            .demands()
            .map(room)
            .fold(f64::INFINITY, f64::min)
    }

    /// Takes what it can of the memory of a task on `cpus`.
    pub(super) fn set_aside_for(&mut self, cpus: &CpuSet) {
        let Some(nodes) = self.nearest.as_ref().map(|nearest| nearest.to_cpus(cpus)) else {
            return;
        };
        for (page_size, bytes) in self.context.job.demands() {
            self.take(&nodes, page_size, bytes, &mut Vec::new());
        }
    }

    /// A node of unknown size never runs out.
    pub(super) fn left(&self, id: NodeId, page_size: Option<ByteSize>) -> u64 {
        let Some(node) = self.context.topology.node(id) else {
            return 0;
        };
        let Some(bytes) = node.bytes else {
            return u64::MAX;
        };
        let pools = || node.huge_pages.iter();
        let key = (id, page_size);
        let held = self.context.held.memory.get(&key).copied().unwrap_or(0);
        let left = match page_size {
            None => pools()
                .fold(bytes, |bytes, pool| {
                    bytes.saturating_sub(pool.total.saturating_mul(pool.page_bytes))
                })
                .saturating_sub(held),
            // Pages that other jobs hold may or may not be in use yet, so neither count is enough.
            Some(ByteSize(size)) => {
                pools()
                    .find(|pool| pool.page_bytes == size)
                    .map_or(0, |pool| {
                        pool.free
                            .saturating_mul(size)
                            .min(pool.total.saturating_mul(size).saturating_sub(held))
                    })
            }
        };
        left.saturating_sub(self.taken.get(&key).copied().unwrap_or(0))
    }

    fn left_on(&self, nodes: &NodeSet, page_size: Option<ByteSize>) -> u64 {
        nodes
            .iter()
            .map(|node| self.left(node, page_size))
            .fold(0, u64::saturating_add)
    }

    /// Takes `bytes` from `nodes`, as evenly as they allow, and says how much is still missing.
    pub(super) fn take(
        &mut self,
        nodes: &NodeSet,
        page_size: Option<ByteSize>,
        mut bytes: u64,
        charges: &mut Vec<Charge>,
    ) -> u64 {
        let mut emptiest_first: Vec<(u64, NodeId)> = nodes
            .iter()
            .map(|node| (self.left(node, page_size), node))
            .collect();
        emptiest_first.sort_unstable();
        let page = page_size.map_or(1, |size| size.0);
        for (&(left, node), sharers) in emptiest_first
            .iter()
            .zip((1..=emptiest_first.len() as u64).rev())
        {
            let part = left.min((bytes / page).div_ceil(sharers) * page);
            if part > 0 {
                let taken = self.taken.entry((node, page_size)).or_default();
                *taken = taken.saturating_add(part);
                charges.push(Charge {
                    node,
                    bytes: part,
                    page_size,
                });
                bytes -= part;
            }
        }
        bytes
    }
}

/// Charges the memory of tasks that have their nodes.
pub(super) fn charge(
    context: Context,
    tasks: &mut [Task],
    notes: &mut Notes,
) -> Result<(), Reason> {
    let job = context.job;
    if job.demands().next().is_none() {
        return Ok(());
    }
    within_cgroup_limit(context, tasks.len())?;

    // Tasks with a choice of nodes come after those without, and spills after both.
    let mut tasks: Vec<&mut Task> = tasks.iter_mut().collect();
    tasks.sort_by_key(|task| task.memory.nodes.len());
    let mut stock = Stock::new(context);
    for (page_size, bytes) in job.demands() {
        let missing: Vec<u64> = tasks
            .iter_mut()
            .map(|task| stock.take(&task.memory.nodes, page_size, bytes, &mut task.charges))
            .collect();
        for (task, mut missing) in tasks
            .iter_mut()
            .zip(missing)
            .filter(|&(_, missing)| missing > 0)
        {
            if job.best_effort {
                missing = spill(&mut stock, task, page_size, missing, notes);
            }
            if missing > 0 {
                return Err(Reason::TooLittleMemory {
                    local_rank: task.local_rank,
                    nodes: task.memory.nodes.clone(),
                    needed: ByteSize(bytes),
                    available: ByteSize(bytes - missing),
                    page_size,
                });
            }
        }
    }
    Ok(())
}

fn within_cgroup_limit(
    Context {
        topology,
        job,
        held,
        ..
    }: Context,
    tasks: usize,
) -> Result<(), Reason> {
    let (Some(limit), Some(each)) = (topology.memory_limit(), job.memory) else {
        return Ok(());
    };
    let ordinary = held
        .memory
        .iter()
        .filter(|((_, page_size), _)| page_size.is_none());
    let available = ByteSize(ordinary.fold(limit, |left, (_, &bytes)| left.saturating_sub(bytes)));
    let needed = ByteSize(each.0.saturating_mul(tasks as u64));
    if needed > available {
        Err(Reason::MemoryLimit { needed, available })
    } else {
        Ok(())
    }
}

/// Takes what a task is `missing` from the nearest other nodes, and says how much it still is.
fn spill(
    stock: &mut Stock,
    task: &mut Task,
    page_size: Option<ByteSize>,
    missing: u64,
    notes: &mut Notes,
) -> u64 {
    let topology = stock.context.topology;
    let own = &task.memory.nodes;
    let mut others: Vec<NodeId> = usable_nodes(topology, None)
        .map(|node| node.id)
        .filter(|&id| !own.contains(id))
        .collect();
    others.sort_by_key(|&other| own.iter().map(|node| topology.distance(node, other)).min());

    let first = task.charges.len();
    let left = others.into_iter().fold(missing, |left, node| {
        stock.take(&node.into(), page_size, left, &mut task.charges)
    });
    let nodes: NodeSet = task.charges[first..]
        .iter()
        .map(|charge| charge.node)
        .collect();
    // The kernel spills from any other policy by itself, but kills a bound task.
    if task.memory.policy == MemoryPolicy::Bind {
        task.memory.nodes |= &nodes;
    }
    notes.0.push(Note::Spilled {
        local_rank: task.local_rank,
        bytes: ByteSize(missing),
        nodes,
    });
    left
}
