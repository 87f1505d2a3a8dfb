//! Places the tasks of one host, in stages: scope, CPUs, widening, memory.

mod apportion;
mod cover;
mod deal;
mod layout;
mod listed;
mod memory;
mod nodes;
mod pool;
mod regions;
mod scope;
mod select;
mod share;
mod widen;

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, NodeId, Topology};

use self::memory::Stock;
use self::pool::Pool;
use self::scope::Scope;
use crate::note::Notes;
use crate::{Binding, ByteSize, JobSpec, Layout, Note, Reason, Task, Unit};

/// What other jobs hold of a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holdings {
    pub(crate) cpus: CpuSet,
    /// Bytes by node and, for huge pages, page size.
    pub(crate) memory: BTreeMap<(NodeId, Option<ByteSize>), u64>,
}

/// One host's part of a plan.
pub(crate) struct Placed {
    /// By local rank, which is also their rank so far.
    pub(crate) tasks: Vec<Task>,
    pub(crate) layout: Option<Layout>,
    pub(crate) notes: Vec<Note>,
}

/// What every stage works from.
#[derive(Clone, Copy)]
struct Context<'a> {
    topology: &'a Topology,
    job: &'a JobSpec,
    held: &'a Holdings,
}

/// Places `count` tasks of a valid job, or as many as the job implies, beside what is `held`.
pub(crate) fn place(
    topology: &Topology,
    job: &JobSpec,
    count: Option<u32>,
    held: &Holdings,
) -> Result<Placed, Reason> {
    let context = Context {
        topology,
        job,
        held,
    };
    let count = count.unwrap_or(job.cpu_list.len().max(1) as u32);
    if count > JobSpec::MAX_PER_HOST {
        return Err(Reason::TooManyTasks { tasks: count });
    }
    let mut notes = Notes::default();
    let scope = Scope::new(context, &mut notes)?;

    let mut shares = if job.cpu_list.is_empty() {
        let mut stock = Stock::new(context);
        give_cpus(context, &scope.usable, count as usize, &mut stock)
            .ok_or_else(|| too_few(context, &scope, count))?
    } else {
        listed::give(context, &scope, count as usize, &mut notes)?
    };
    widen::widen(context, &scope.usable, &mut shares, &mut notes)?;

    let task = |(cpus, rank)| Task {
        rank,
        local_rank: rank,
        cpus: Some(cpus),
        ..Task::default()
    };
    let mut tasks: Vec<Task> = shares.into_iter().zip(0..count).map(task).collect();
    nodes::set_policies(context, &mut tasks, &mut notes)?;
    memory::charge(context, &mut tasks, &mut notes)?;
    let layout = layout::lay_out(context, &tasks, &mut notes)?;
    if job.bind == Some(Binding::None) && scope.usable == *topology.inherited_cpus() {
        tasks.iter_mut().for_each(|task| task.cpus = None);
    }
    Ok(Placed {
        tasks,
        layout,
        notes: notes.0,
    })
}

/// Gives `count` tasks their CPUs out of `usable`, if there are enough.
fn give_cpus(
    context: Context,
    usable: &CpuSet,
    count: usize,
    stock: &mut Stock,
) -> Option<Vec<CpuSet>> {
    let pool = Pool::new(context, usable);
    let most = pool.tasks_that_fit();
    if most == 0 || (most < count && !context.job.oversubscribe) {
        return None;
    }
    if context.job.size().is_none() {
        return Some(share::share_out(context, pool, count));
    }
    let shares = select::select(context, pool, count.min(most), stock);
    if shares.len() == count {
        return Some(shares);
    }
    let rounds = context.job.oversubscribe && !shares.is_empty();
    rounds.then(|| shares.iter().cycle().take(count).cloned().collect())
}

fn too_few(context: Context, scope: &Scope, tasks: u32) -> Reason {
    let pool = Pool::new(context, &scope.usable);
    let job = context.job;
    let (each, unit) = match job.size() {
        // Idle siblings count: that is what the task keeps from others.
        Some((each, Unit::Cpu)) if job.whole_cores => {
            (each.next_multiple_of(pool.widest_core() as u32), Unit::Cpu)
        }
        Some(size) => size,
        None => (1, pool.unit),
    };
    let unusable = scope.obstacles(context, context.topology.cpus());
    Reason::TooFewCpus {
        tasks,
        each,
        unit,
        available: pool.units(0..pool.cores.len()) as u32,
        unusable,
    }
}
