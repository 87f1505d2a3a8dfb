//! A machine as a launcher sees it: the CPUs that it may use, in logical order.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

/// A range of indexes into a [`MachineView`]'s `threads`, such as those of one core.
pub(crate) type ThreadRange = Range<usize>;

/// The part of a machine that a launcher may use. Launchers work in logical indexes, so a "thread"
/// in their code is an index into `threads`.
#[derive(Clone)]
pub(crate) struct MachineView<'a> {
    pub(crate) topology: &'a Topology,
    /// The CPUs in logical order, in which each domain's CPUs are adjacent.
    pub(crate) threads: Vec<CpuId>,
    pub(crate) cores: Vec<ThreadRange>,
    pub(crate) packages: Vec<ThreadRange>,
    /// The index of each thread's core.
    pub(crate) core_of: Vec<usize>,
}

impl<'a> MachineView<'a> {
    /// A view of the inherited CPUs without any core that has a `held` CPU. Launchers allocate
    /// whole cores, so the rest of such a core is of no use.
    pub(crate) fn of_free_cores(topology: &'a Topology, held: &CpuSet) -> Self {
        let cores = held
            .iter()
            .filter_map(|cpu| topology.domain_of(Level::Core, cpu));
        let taken: CpuSet = cores.map(|core| &core.cpus).chain([held]).collect();
        Self::new(topology, &(topology.inherited_cpus() - &taken))
    }

    pub(crate) fn new(topology: &'a Topology, cpus: &CpuSet) -> Self {
        let mut threads = topology.order().to_vec();
        threads.retain(|&cpu| cpus.contains(cpu));
        let mut view = Self {
            topology,
            threads,
            cores: Vec::new(),
            packages: Vec::new(),
            core_of: Vec::new(),
        };
        (view.cores, view.packages) = (view.domains(Level::Core), view.domains(Level::Package));
        view.core_of = view
            .cores
            .iter()
            .enumerate()
            .flat_map(|(index, core)| core.clone().map(move |_| index))
            .collect();
        view
    }

    /// The domains of a level. If the topology has no cores, each thread counts as a core. If it
    /// has no packages or boards, the machine counts as one.
    pub(crate) fn domains(&self, level: Level) -> Vec<ThreadRange> {
        let domain = |cpu| self.topology.index_of(level, cpu);
        let together = |&a: &CpuId, &b: &CpuId| {
            domain(a) == domain(b) && (domain(a).is_some() || level > Level::Core)
        };
        let implied = matches!(level, Level::Core | Level::Package | Level::Board);
        let mut end = 0;
        let range = |run: &[CpuId]| {
            end += run.len();
            (implied || domain(run[0]).is_some()).then_some(end - run.len()..end)
        };
        self.threads.chunk_by(together).filter_map(range).collect()
    }

    pub(crate) fn whole(&self) -> ThreadRange {
        0..self.threads.len()
    }

    pub(crate) fn threads_per_core(&self) -> usize {
        self.cores.iter().map(ThreadRange::len).max().unwrap_or(1)
    }

    /// The first `count` threads of every core.
    pub(crate) fn first_threads(&self, count: usize) -> CpuSet {
        self.cpus(self.cores.iter().flat_map(|core| core.clone().take(count)))
    }

    /// The indexes of the cores that start in a span.
    pub(crate) fn cores_in(&self, range: &ThreadRange) -> Range<usize> {
        let before = |thread| self.cores.partition_point(|core| core.start < thread);
        before(range.start)..before(range.end)
    }

    pub(crate) fn cpus(&self, threads: impl IntoIterator<Item = usize>) -> CpuSet {
        threads
            .into_iter()
            .map(|thread| self.threads[thread])
            .collect()
    }
}
