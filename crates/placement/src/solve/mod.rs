//! The solver: places the tasks of one job on one host, using only what other jobs leave free.
//!
//! [`Context::place`] runs these passes in order:
//!
//! 1. [`scope`] works out which CPUs the job may use.
//! 2. [`select`] gives each task its CPUs and devices at the lowest [`cost`]. All searching is
//!    here.
//! 3. [`roles`] divides each task's CPUs among the job's roles.
//! 4. [`binding`] widens each task's CPUs to the binding level.
//! 5. [`memory_policy`] chooses each task's NUMA nodes.
//! 6. [`memory`] charges each task's memory to those nodes.
//! 7. [`layout`] lays out the arenas and banks.
//!
//! docs/solver.md explains the problem, the cost and the algorithms.

mod apportion;
mod assign_cpus;
mod assign_devices;
mod binding;
mod cores;
mod cost;
mod devices;
mod distribution;
mod even_split;
pub(crate) mod flow;
mod fractional;
mod fragmentation;
mod inventory;
mod knapsack;
mod l3_split;
mod links;
mod listed;
pub(crate) mod memory;
pub(crate) mod memory_policy;
mod minimise;
mod multi_site;
mod multi_site_search;
mod placement;
mod problem;
mod request;
mod resources;
mod roles;
mod scope;
mod select;
mod single_site;
mod single_site_ordered;
mod tree;
mod units;
mod without_size;
mod wrap_around;

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, Level, Topology};

use self::scope::Scope;
use crate::explain::Choice;
use crate::ledger::Holdings;
use crate::{Binding, Charge, Distribution, JobSpec, Layout, Note, Order, Reason, Task, layout};

/// One host's part of a plan.
pub(crate) struct SolvedHost {
    /// Indexed by local rank. Each `rank` is still equal to the local rank.
    pub(crate) tasks: Vec<Task>,
    pub(crate) layout: Option<Layout>,
    pub(crate) log: Log,
    /// In a ledger, the CPUs that no other job may get. Otherwise empty.
    pub(crate) exclusive_cpus: CpuSet,
}

/// The solver's notes and explanations for one host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// Where the plan departs from what the job asked for.
    pub(crate) notes: Vec<Note>,
    /// The decisions that `--explain` prints.
    pub(crate) choices: Vec<Choice>,
}

impl Log {
    /// Adds a note once, however many tasks it concerns.
    pub(crate) fn note(&mut self, note: Note) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

/// The input of every pass.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) topology: &'a Topology,
    /// Must have passed [`JobSpec::validate`].
    pub(crate) job: &'a JobSpec,
    pub(crate) held: &'a Holdings,
    /// Whether the job is being admitted to a ledger, so that later jobs get what it leaves.
    pub(crate) in_ledger: bool,
    /// In a resize, the tasks as they were. They list only the charges whose pages will not move.
    pub(crate) old_tasks: &'a [Task],
    /// In a resize, the memory of the arenas whose pages will not move.
    pub(crate) kept_arenas: &'a [Charge],
    /// Whether the caller only asks if the job fits. Searches then stop at the first placement.
    pub(crate) any_fit: bool,
}

impl<'a> Context<'a> {
    /// The context of a new job outside a ledger.
    pub(crate) fn new(topology: &'a Topology, job: &'a JobSpec, held: &'a Holdings) -> Self {
        Self {
            topology,
            job,
            held,
            in_ledger: false,
            old_tasks: &[],
            kept_arenas: &[],
            any_fit: false,
        }
    }

    /// Places `count` tasks, or as many as the job implies.
    pub(crate) fn place(mut self, count: Option<u32>) -> Result<SolvedHost, Reason> {
        let Self { topology, job, .. } = self;
        // Arenas and banks may fit one placement and not another. So such a job ignores `any_fit`,
        // and is tested on the placement that it would really get.
        self.any_fit &= job.arenas.is_none() && job.banks.is_none();
        let mut log = Log::default();
        let scope = Scope::new(self, &mut log)?;
        let (mut tasks, mut usable) = select::select(self, &scope, count, &mut log)?;
        self = self.with_tasks(tasks.len());

        let unbound = job.bind == Some(Binding::None);
        roles::assign(self, &mut tasks, &mut log)?;
        if unbound && self.in_ledger {
            // In a ledger, an unbound job must still stay on the CPUs that it holds.
            usable &= &self.exclusive_cpus(&scope, &tasks);
        }
        binding::widen(self, &usable, &mut tasks, &mut log)?;
        let exclusive_cpus = self.exclusive_cpus(&scope, &tasks);
        scope::note_isolated(topology, &tasks, &mut log);

        memory_policy::set_policies(self, &mut tasks, &mut log)?;
        memory::charge(self, &mut tasks, &mut log)?;
        let layout = layout::lay_out(self, &tasks, &mut log)?;
        if unbound && usable == *topology.inherited_cpus() {
            tasks.iter_mut().for_each(|task| task.cpus = None);
        }
        Ok(SolvedHost {
            tasks,
            layout,
            log,
            exclusive_cpus,
        })
    }

    /// In a ledger, the tasks' CPUs. With `cores`, `whole_cores` or `smt`, this includes the idle
    /// threads of their cores.
    fn exclusive_cpus(self, scope: &Scope, tasks: &[Task]) -> CpuSet {
        let job = self.job;
        let tasks = tasks.iter().take_while(|_| self.in_ledger);
        let cpus = tasks.flat_map(|task| &task.cpus).collect();
        match job.cores.is_some() || job.whole_cores || job.smt.is_some() {
            true => &binding::domains_around(self.topology, Level::Core, &cpus) & &scope.permitted,
            false => cpus,
        }
    }

    /// Forgets the old tasks past `count`: a resize ends them, which frees what they had.
    fn with_tasks(self, count: usize) -> Self {
        let old_tasks = &self.old_tasks[..count.min(self.old_tasks.len())];
        Self { old_tasks, ..self }
    }

    fn is_resize(self) -> bool {
        !self.old_tasks.is_empty()
    }

    /// The CPUs that a task had before a resize.
    fn old_cpus(self, task: usize) -> Option<&'a CpuSet> {
        self.old_tasks.get(task)?.cpus.as_ref()
    }

    /// The order for each level, if the job has one such as `numa=cyclic`.
    fn orders(self) -> Option<&'a BTreeMap<Level, Order>> {
        match &self.job.distribute {
            Distribution::Levels(orders) => Some(orders),
            _ => None,
        }
    }

    /// Whether the machine lacks a level. If it lists no packages or boards, it counts as one.
    fn lacks_level(self, level: Level) -> bool {
        level < Level::Package && self.topology.domains(level).is_empty()
    }
}

/// The CPUs that a job could use on the empty host.
pub(crate) fn permitted(topology: &Topology, job: &JobSpec) -> Result<CpuSet, Reason> {
    let held = Holdings::default();
    Ok(Scope::new(Context::new(topology, job, &held), &mut Log::default())?.permitted)
}
