//! Groups a set of CPUs by core, in logical order.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

pub(super) struct Cores<'a> {
    pub(super) topology: &'a Topology,
    pub(super) threads: Vec<CpuId>,
    /// Each core's range of `threads`. A CPU that belongs to no core counts as a core by itself.
    pub(super) runs: Vec<Range<usize>>,
}

impl<'a> Cores<'a> {
    pub(super) fn new(topology: &'a Topology, cpus: &CpuSet) -> Self {
        let count = cpus.len();
        let mut threads = Vec::with_capacity(count);
        if count * 4 < topology.order().len() {
            threads.extend(cpus);
            threads.sort_unstable_by_key(|&cpu| topology.position(cpu));
        } else {
            threads.extend(topology.order().iter().filter(|&&cpu| cpus.contains(cpu)));
        }

        let mut runs = Vec::with_capacity(count);
        let mut previous = None;
        for (index, &cpu) in threads.iter().enumerate() {
            let core = topology.index_of(Level::Core, cpu);
            match runs.last_mut() {
                Some(Range { end, .. }) if core.is_some() && core == previous => *end += 1,
                _ => runs.push(index..index + 1),
            }
            previous = core;
        }
        Self {
            topology,
            threads,
            runs,
        }
    }

    /// A core's first thread, which serves to look up the core's domains.
    pub(super) fn first(&self, core: usize) -> CpuId {
        self.threads[self.runs[core].start]
    }

    /// The threads of one or more adjacent cores.
    pub(super) fn threads_of(&self, cores: Range<usize>) -> &[CpuId] {
        &self.threads[self.runs[cores.start].start..self.runs[cores.end - 1].end]
    }

    /// How many kinds of core are faster than this one's.
    pub(super) fn slowness(&self, core: usize) -> usize {
        let mut kinds = self.topology.cpu_kinds().iter().rev();
        kinds
            .position(|kind| kind.contains(self.first(core)))
            .unwrap_or(0)
    }

    /// Splits a range of cores wherever their domain at `level` changes.
    pub(super) fn split(&self, mut cores: Range<usize>, level: Level) -> Vec<Range<usize>> {
        let domain = |run: &Range<usize>| self.topology.index_of(level, self.threads[run.start]);
        let mut parts = Vec::new();
        while let [first, ..] = &self.runs[cores.clone()] {
            let rest = &self.runs[cores.clone()];
            let length = match domain(first) {
                None => rest.iter().take_while(|run| domain(run).is_none()).count(),
                own => rest.partition_point(|run| domain(run) == own),
            };
            parts.push(cores.start..cores.start + length);
            cores.start += length;
        }
        parts
    }
}
