//! Places the tasks of one host: selects, deals, shapes, and counts their memory.
//!
//! docs/solver.md explains the problem, the cost and the algorithm.

mod apportion;
mod chains;
mod cores;
mod cost;
mod deal;
mod dealer;
mod devices;
mod draft;
pub(crate) mod flow;
mod fractional;
mod fragmentation;
mod knapsack;
mod links;
mod listed;
pub(crate) mod memory;
mod minimise;
pub(crate) mod nodes;
mod ordered;
mod pairing;
mod pools;
mod problem;
mod request;
mod scope;
mod search;
mod select;
mod shape;
mod share;
mod shelf;
mod spanning;
mod tape;
mod tree;
mod units;
mod whole;
mod without_size;

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, Level, Topology};

use self::scope::Scope;
use crate::explain::Choice;
use crate::ledger::Holdings;
use crate::{Binding, Charge, Distribution, JobSpec, Layout, Note, Order, Reason, Task, layout};

/// One host's part of a plan.
pub(crate) struct SolvedHost {
    /// By local rank, which is also their rank so far.
    pub(crate) tasks: Vec<Task>,
    pub(crate) layout: Option<Layout>,
    pub(crate) log: Log,
    /// On a shared host, the CPUs that the job keeps from others.
    pub(crate) claim: CpuSet,
}

/// What the solver has to say of a host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// What the job goes without.
    pub(crate) notes: Vec<Note>,
    /// What was decided, and why.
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

/// What every stage works from.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) topology: &'a Topology,
    /// A valid one.
    pub(crate) job: &'a JobSpec,
    pub(crate) held: &'a Holdings,
    /// Whether other jobs will want what this one leaves.
    pub(crate) shared: bool,
    /// In a resize, the tasks that go on, with the charges whose pages stay where they are.
    pub(crate) before: &'a [Task],
    /// In a resize, the arenas whose pages stay where they are.
    pub(crate) kept_arenas: &'a [Charge],
    /// Whether the question is only if the job fits, so that any placement will do.
    pub(crate) any_fit: bool,
}

impl<'a> Context<'a> {
    /// A new job that has the host to itself, but for what is `held`.
    pub(crate) fn new(topology: &'a Topology, job: &'a JobSpec, held: &'a Holdings) -> Self {
        Self {
            topology,
            job,
            held,
            shared: false,
            before: &[],
            kept_arenas: &[],
            any_fit: false,
        }
    }

    /// Places `count` tasks, or as many as the job implies.
    pub(crate) fn place(mut self, count: Option<u32>) -> Result<SolvedHost, Reason> {
        let Self { topology, job, .. } = self;
        // Whether a layout fits depends on where exactly the tasks are.
        self.any_fit &= job.arenas.is_none() && job.banks.is_none();
        let mut log = Log::default();
        let scope = Scope::new(self, &mut log)?;
        let (mut tasks, mut usable) = select::select(self, &scope, count, &mut log)?;
        self = self.with_tasks(tasks.len());

        let unbound = job.bind == Some(Binding::None);
        shape::carve_roles(self, &mut tasks, &mut log)?;
        if unbound && self.shared {
            // Beside other jobs, it roams over what it holds.
            usable &= &self.claim(&scope, &tasks);
        }
        shape::widen(self, &usable, &mut tasks, &mut log)?;
        let claim = self.claim(&scope, &tasks);
        scope::note_isolated(topology, &tasks, &mut log);

        nodes::set_policies(self, &mut tasks, &mut log)?;
        memory::charge(self, &mut tasks, &mut log)?;
        let layout = layout::lay_out(self, &tasks, &mut log)?;
        if unbound && usable == *topology.inherited_cpus() {
            tasks.iter_mut().for_each(|task| task.cpus = None);
        }
        Ok(SolvedHost {
            tasks,
            layout,
            log,
            claim,
        })
    }

    /// The tasks' CPUs, with the idle threads of their cores if the job keeps those to itself.
    fn claim(self, scope: &Scope, tasks: &[Task]) -> CpuSet {
        let job = self.job;
        let cpus = tasks
            .iter()
            .take_while(|_| self.shared)
            .flat_map(|task| &task.cpus)
            .collect();
        match job.cores.is_some() || job.whole_cores || job.smt.is_some() {
            true => &shape::domains_around(self.topology, Level::Core, &cpus) & &scope.permitted,
            false => cpus,
        }
    }

    /// Tasks past the new count end, and keep nothing.
    fn with_tasks(self, count: usize) -> Self {
        let before = &self.before[..count.min(self.before.len())];
        Self { before, ..self }
    }

    fn resizes(self) -> bool {
        !self.before.is_empty()
    }

    /// The CPUs that a task had before a resize.
    fn had(self, task: usize) -> Option<&'a CpuSet> {
        self.before.get(task)?.cpus.as_ref()
    }

    fn orders(self) -> Option<&'a BTreeMap<Level, Order>> {
        match &self.job.distribute {
            Distribution::Levels(orders) => Some(orders),
            _ => None,
        }
    }

    /// Whether a job cannot name a level. Without packages or boards the machine is one.
    fn lacks(self, level: Level) -> bool {
        level < Level::Package && self.topology.domains(level).is_empty()
    }
}

/// The CPUs that a job could use on the empty host.
pub(crate) fn permitted(topology: &Topology, job: &JobSpec) -> Result<CpuSet, Reason> {
    let held = Holdings::default();
    Ok(Scope::new(Context::new(topology, job, &held), &mut Log::default())?.permitted)
}
