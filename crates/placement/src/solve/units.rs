//! The *unit* that the searches count: a whole core or a hardware thread, depending on the job.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

use super::Context;
use super::cores::Cores;
use crate::{JobSpec, Unit};

pub(super) struct Units {
    pub(super) unit: Unit,
    /// The units of one task. For a job without a size, the fewest that a task can run on.
    pub(super) per_task: u32,
    /// The CPUs that units are made of.
    pub(super) cpus: CpuSet,
    /// One CPU of each unit, so that counting units is counting bits.
    pub(super) representatives: CpuSet,
    /// Used only for `cpus` with `whole_cores` where cores differ in their number of threads, so
    /// that a task has no fixed number of cores. Cores are then bundled into tasks beforehand. Each
    /// bundle is one unit, keyed by its first CPU.
    bundles: BTreeMap<CpuId, CpuSet>,
}

impl Units {
    pub(super) fn new(context: Context, usable: &CpuSet, tasks: usize) -> Self {
        let Context { topology, job, .. } = context;
        let roles = job.roles.values().copied().fold(0, u32::saturating_add);
        let (per_task, unit) = job.size().unwrap_or(match job.whole_cores || roles > 0 {
            true => (roles.saturating_add(1), Unit::Core),
            false => (1, Unit::Cpu),
        });
        let mut units = Self {
            unit,
            per_task,
            cpus: usable.clone(),
            representatives: usable.clone(),
            bundles: BTreeMap::new(),
        };
        if unit == Unit::Cpu && !job.whole_cores {
            return units;
        }

        let cores = Cores::new(topology, usable);
        let widths = || cores.runs.iter().map(|run| per_task.min(run.len() as u32));
        if unit == Unit::Cpu && widths().min() != widths().max() {
            let levels = [Level::L3, Level::Numa, Level::Package];
            units.bundles = bundle_cores(topology, &cores, per_task, &levels);
            if units.bundles.len() < tasks {
                units.bundles = bundle_cores(topology, &cores, per_task, &[]);
            }
            units.representatives = units.bundles.keys().copied().collect();
            (units.per_task, units.cpus) = (1, units.representatives.clone());
            return units;
        }
        if unit == Unit::Cpu {
            (units.unit, units.per_task) =
                (Unit::Core, per_task.div_ceil(widths().max().unwrap_or(1)));
        }
        units.representatives = (0..cores.runs.len())
            .map(|core| cores.first(core))
            .collect();
        units
    }

    /// The number of units in a subset of [`cpus`](Self::cpus).
    pub(super) fn count(&self, cpus: &CpuSet) -> u32 {
        match self.unit {
            Unit::Core => (cpus & &self.representatives).len() as u32,
            Unit::Cpu => cpus.len() as u32,
        }
    }

    /// How many tasks there are units for.
    pub(super) fn slots(&self) -> usize {
        self.representatives.len() / self.per_task as usize
    }

    /// Whether there are enough units for `tasks`. An oversubscribed job needs only one task's.
    pub(super) fn suffice(&self, job: &JobSpec, tasks: usize) -> bool {
        self.slots() >= if job.oversubscribe { 1 } else { tasks }
    }

    /// For a refusal: a task's size, its unit, and how many of that unit there are. With `cpus` and
    /// `whole_cores` the unit is CPUs, as the job asked, and the size is rounded up to whole cores.
    pub(super) fn for_refusal(&self, context: Context, usable: &CpuSet) -> (u32, Unit, u32) {
        let Some(size) = context.job.cpus.filter(|_| context.job.whole_cores) else {
            return (self.per_task, self.unit, self.representatives.len() as u32);
        };
        let cores = Cores::new(context.topology, usable);
        let widest = cores.runs.iter().map(|run| run.len() as u32).max();
        let size = size.next_multiple_of(widest.unwrap_or(1));
        (size, Unit::Cpu, usable.len() as u32)
    }

    /// The CPUs to bind a task to, given its `assigned` units. With `cpus` and `whole_cores`, the
    /// threads beyond the task's size stay idle.
    pub(super) fn bound_cpus(&self, context: Context, assigned: CpuSet) -> CpuSet {
        let Context { topology, job, .. } = context;
        let Some(size) = job.cpus.filter(|_| job.whole_cores) else {
            return assigned;
        };
        let bundle = assigned
            .first()
            .and_then(|representative| self.bundles.get(&representative));
        let cores = Cores::new(topology, bundle.unwrap_or(&assigned));
        cores.threads.into_iter().take(size as usize).collect()
    }
}

/// Greedily bundles cores into tasks of `per_task` threads. It bundles inside each domain of the
/// first level, then the leftover cores inside each domain of the next, and finally anywhere.
fn bundle_cores(
    topology: &Topology,
    cores: &Cores,
    per_task: u32,
    levels: &[Level],
) -> BTreeMap<CpuId, CpuSet> {
    let mut bundles = BTreeMap::new();
    let mut left = Vec::from_iter(0..cores.runs.len());
    let width = |core: usize| cores.runs[core].len();
    for level in levels.iter().copied().map(Some).chain([None]) {
        let domain = |&core: &usize| level.map(|level| topology.index_of(level, cores.first(core)));
        for group in std::mem::take(&mut left).chunk_by(|a, b| domain(a) == domain(b)) {
            let mut group = group.to_vec();
            while group.iter().map(|&core| width(core)).sum::<usize>() >= per_task as usize {
                let mut cpus = CpuSet::new();
                while let Some(missing @ 1..) = (per_task as usize).checked_sub(cpus.len()) {
                    // The widest core that wastes no thread, or else the one that wastes fewest.
                    let waste =
                        |core: usize| (width(core) > missing, width(core).abs_diff(missing));
                    let best = (0..group.len()).min_by_key(|&index| waste(group[index]));
                    let core = group.remove(best.unwrap_or_default());
                    cpus.extend(cores.threads_of(core..core + 1).iter().copied());
                }
                let representative = cpus.iter().min_by_key(|&cpu| topology.position(cpu));
                bundles.extend(representative.map(|representative| (representative, cpus)));
            }
            left.append(&mut group);
        }
    }
    bundles
}
