//! Which tasks have each CPU, and why the other CPUs have none.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use pinfold_placement::{Pattern, Task};
use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

use crate::numbers::NumberList;
use crate::palette::Hue;

/// How a picture shows a CPU.
#[derive(Clone, PartialEq)]
pub(crate) enum CpuState {
    Idle,
    Reserved,
    Isolated,
    /// Outside the cgroup, or outside the CPUs that the job is confined to.
    NotAllowed,
    Assigned(Rc<Owners>),
}

/// The tasks that have one CPU or device. There is at least one.
#[derive(PartialEq, Eq)]
pub(crate) struct Owners {
    /// The lowest of their local ranks, which picks the colour.
    local_rank: u32,
    pub(crate) ranks: NumberList,
}

impl Owners {
    pub(crate) fn new<'a>(tasks: impl Iterator<Item = &'a Task> + Clone) -> Option<Self> {
        Some(Self {
            local_rank: tasks.clone().map(|task| task.local_rank).min()?,
            ranks: tasks.map(|task| task.rank).collect(),
        })
    }

    pub(crate) fn hue(&self) -> Hue {
        Hue::of(self.local_rank)
    }

    pub(crate) fn first(&self) -> u32 {
        self.ranks.as_slice()[0]
    }

    pub(crate) fn are_several(&self) -> bool {
        self.ranks.as_slice().len() > 1
    }

    /// The first rank, and `+` if there are more.
    pub(crate) fn label(&self) -> String {
        format!(
            "{}{}",
            self.first(),
            if self.are_several() { "+" } else { "" }
        )
    }
}

impl CpuState {
    pub(crate) fn owners(&self) -> Option<&Owners> {
        match self {
            Self::Assigned(owners) => Some(owners),
            _ => None,
        }
    }
}

/// The state of each CPU of a machine without a job, in logical order.
pub(crate) fn of_machine(topology: &Topology) -> Vec<CpuState> {
    let state = |&cpu: &CpuId| {
        if !topology.allowed_cpus().contains(cpu) {
            CpuState::NotAllowed
        } else if topology.isolated_cpus().contains(cpu) {
            CpuState::Isolated
        } else {
            CpuState::Idle
        }
    };
    topology.order().iter().map(state).collect()
}

/// The state of each CPU of a pattern's first host, in logical order.
pub(crate) fn of_pattern(pattern: &Pattern) -> Vec<CpuState> {
    // Group the tasks by CPU set first. Thousands of unbound tasks then form one group.
    let mut groups: HashMap<&CpuSet, Vec<&Task>> = HashMap::new();
    for task in &pattern.tasks {
        groups.entry(pattern.cpus_of(task)).or_default().push(task);
    }
    let groups = Vec::from_iter(groups);
    let topology = pattern.topology;
    let mut groups_at = vec![Vec::new(); topology.order().len()];
    for (index, (cpus, _)) in groups.iter().enumerate() {
        for position in cpus.iter().filter_map(|cpu| topology.position(cpu)) {
            groups_at[position].push(index);
        }
    }

    let mut owners_by_groups = HashMap::new();
    let state = |(&cpu, indexes): (&CpuId, Vec<usize>)| {
        let owners = owners_by_groups
            .entry(indexes)
            .or_insert_with_key(|indexes| {
                Owners::new(indexes.iter().flat_map(|&group| &groups[group].1).copied())
                    .map(Rc::new)
            });
        match owners {
            Some(owners) => CpuState::Assigned(owners.clone()),
            None if pattern.reserved.contains(cpu) => CpuState::Reserved,
            None if pattern.permitted.contains(cpu) => CpuState::Idle,
            None => CpuState::NotAllowed,
        }
    };
    topology.order().iter().zip(groups_at).map(state).collect()
}

/// Splits a range of the logical order wherever `key` changes.
pub(crate) fn runs<K: PartialEq>(
    topology: &Topology,
    span: Range<usize>,
    key: impl Fn(CpuId) -> K,
) -> Vec<Range<usize>> {
    let mut end = span.start;
    let runs = topology.order()[span].chunk_by(|&a, &b| key(a) == key(b));
    runs.map(|run| {
        end += run.len();
        end - run.len()..end
    })
    .collect()
}

/// Splits a range of the logical order into cores. A CPU that is in no core counts as one.
pub(crate) fn cores(topology: &Topology, span: Range<usize>) -> Vec<Range<usize>> {
    runs(topology, span, |cpu| {
        topology.index_of(Level::Core, cpu).ok_or(cpu)
    })
}

/// Splits `items` into the fewest rows of at most `most` items, all of about equal length.
pub(crate) fn even_rows<T>(items: &[T], most: usize) -> std::slice::Chunks<'_, T> {
    let rows = items.len().div_ceil(most.max(1)).max(1);
    items.chunks(items.len().div_ceil(rows).max(1))
}
