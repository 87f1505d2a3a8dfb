//! A machine as a launcher sees it: the CPUs that it may use, in logical order.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

/// A run of a [`Shape`]'s threads.
pub(crate) type Span = Range<usize>;

#[derive(Clone)]
pub(crate) struct Shape<'a> {
    pub(crate) topology: &'a Topology,
    pub(crate) threads: Vec<CpuId>,
    pub(crate) cores: Vec<Span>,
    pub(crate) packages: Vec<Span>,
    /// The index of each thread's core.
    pub(crate) core_of: Vec<usize>,
}

impl<'a> Shape<'a> {
    /// The inherited CPUs, less every core with a `held` thread, since launchers count in cores.
    pub(crate) fn beside(topology: &'a Topology, held: &CpuSet) -> Self {
        let cores = held
            .iter()
            .filter_map(|cpu| topology.domain_of(Level::Core, cpu));
        let taken: CpuSet = cores.map(|core| &core.cpus).chain([held]).collect();
        Self::over(topology, &(topology.inherited_cpus() - &taken))
    }

    pub(crate) fn over(topology: &'a Topology, cpus: &CpuSet) -> Self {
        let mut threads = topology.order().to_vec();
        threads.retain(|&cpu| cpus.contains(cpu));
        let mut shape = Self {
            topology,
            threads,
            cores: Vec::new(),
            packages: Vec::new(),
            core_of: Vec::new(),
        };
        (shape.cores, shape.packages) = (shape.spans(Level::Core), shape.spans(Level::Package));
        shape.core_of = shape
            .cores
            .iter()
            .enumerate()
            .flat_map(|(index, core)| core.clone().map(move |_| index))
            .collect();
        shape
    }

    /// The objects of a level. Without cores each thread is one, and without packages or boards
    /// the machine is.
    pub(crate) fn spans(&self, level: Level) -> Vec<Span> {
        let domain = |cpu| self.topology.index_of(level, cpu);
        let together = |&a: &CpuId, &b: &CpuId| {
            domain(a) == domain(b) && (domain(a).is_some() || level > Level::Core)
        };
        let implied = matches!(level, Level::Core | Level::Package | Level::Board);
        let mut end = 0;
        let span = |run: &[CpuId]| {
            end += run.len();
            (implied || domain(run[0]).is_some()).then_some(end - run.len()..end)
        };
        self.threads.chunk_by(together).filter_map(span).collect()
    }

    pub(crate) fn whole(&self) -> Span {
        0..self.threads.len()
    }

    pub(crate) fn threads_per_core(&self) -> usize {
        self.cores.iter().map(Span::len).max().unwrap_or(1)
    }

    /// The first `count` threads of every core.
    pub(crate) fn first_threads(&self, count: usize) -> CpuSet {
        self.cpus(self.cores.iter().flat_map(|core| core.clone().take(count)))
    }

    /// The indexes of the cores that start in a span.
    pub(crate) fn cores_in(&self, span: &Span) -> Range<usize> {
        let before = |thread| self.cores.partition_point(|core| core.start < thread);
        before(span.start)..before(span.end)
    }

    pub(crate) fn cpus(&self, threads: impl IntoIterator<Item = usize>) -> CpuSet {
        threads
            .into_iter()
            .map(|thread| self.threads[thread])
            .collect()
    }
}
