//! Picks the actual CPUs, once a search has decided how many units each task gets in each cell.
//! Faster cores go first, and a task gets whole cores where it can.

use std::ops::Range;

use pinfold_topo_model::{CpuSet, Level};

use super::cores::Cores;
use super::placement::Share;
use super::problem::Problem;
use super::{Context, binding, distribution};
use crate::{Distribution, Unit};

/// One share's units in one cell or, under `fcyclic`, in one site. Fields compare in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    cell_or_site: usize,
    /// The share's first and last cell. Sorting by these puts a task that spans two cells at the
    /// end of one and the start of the next, so that its CPUs are adjacent.
    cell_range: Option<(usize, usize)>,
    share: usize,
    units: usize,
}

/// Gives each share its CPUs: first those that it had before a resize, then in the job's order.
pub(super) fn assign(problem: &Problem, shares: &mut [Share]) {
    let (context, tree, unit) = (problem.context, &problem.tree, problem.units.unit);
    let orders = context.orders().filter(|_| !context.is_resize());
    // Under `fcyclic` a task takes from several domains in turn, so it may use its whole site.
    let by_site = orders.is_some_and(distribution::interleaves);
    let mut parts = sorted_parts(problem, shares, by_site);
    for parts in parts.chunk_by_mut(|a, b| a.cell_or_site == b.cell_or_site) {
        let mut free = match by_site {
            true => tree.cpus_of(parts[0].cell_or_site),
            false => tree.cells[parts[0].cell_or_site].cpus.clone(),
        };
        for part in parts.iter_mut() {
            let share = &mut shares[part.share];
            let Some(old) = share.task.and_then(|task| context.old_cpus(task)) else {
                continue;
            };
            let own = match unit {
                Unit::Core => &free & &binding::domains_around(context.topology, Level::Core, old),
                Unit::Cpu => &free & old,
            };
            part.units -= CpuPicker::new(context, unit, &own).take(part.units, &mut share.cpus);
            free -= &share.cpus;
        }
        let mut picker = CpuPicker::new(context, unit, &free);
        if let Some(orders) = orders {
            let sizes = parts.iter().map(|part| part.units);
            let picked = distribution::distribute_units(orders, picker, sizes);
            for (part, cpus) in parts.iter().zip(picked) {
                shares[part.share].cpus |= &cpus;
            }
        } else {
            for part in parts {
                picker.take(part.units, &mut shares[part.share].cpus);
            }
        }
    }
}

/// The parts of all shares, with at most one for a share in each cell or site.
fn sorted_parts(problem: &Problem, shares: &[Share], by_site: bool) -> Vec<Part> {
    let (cells, mut all) = (&problem.tree.cells, Vec::with_capacity(shares.len()));
    for (share, Share { parts, .. }) in shares.iter().enumerate() {
        let own_cells = || parts.iter().map(|&(cell, _)| cell);
        let cell_range = own_cells().min().zip(own_cells().max());
        all.extend(parts.iter().map(|&(cell, units)| Part {
            cell_or_site: if by_site { cells[cell].site } else { cell },
            cell_range,
            share,
            units: units as usize,
        }));
    }
    all.sort_unstable();
    all.dedup_by(|next, first| {
        let same = (next.cell_or_site, next.share) == (first.cell_or_site, first.share);
        first.units += if same { next.units } else { 0 };
        same
    });
    all
}

/// Hands out a set of CPUs, one unit at a time.
pub(super) struct CpuPicker<'a> {
    pub(super) cores: Cores<'a>,
    unit: Unit,
    packs: bool,
    /// Each core's threads that are left. Taking some shortens it from the front.
    left: Vec<Range<usize>>,
    /// Pairs of a slowness and a core, the fastest first.
    by_speed: Vec<(usize, usize)>,
    /// How many cores at the start of `by_speed` have no thread left.
    used_up: usize,
}

impl<'a> CpuPicker<'a> {
    pub(super) fn new(context: Context<'a>, unit: Unit, cpus: &CpuSet) -> Self {
        let cores = Cores::new(context.topology, cpus);
        let mut by_speed: Vec<_> = (0..cores.runs.len())
            .map(|core| (cores.slowness(core), core))
            .collect();
        by_speed.sort_unstable();
        Self {
            left: cores.runs.clone(),
            packs: context.job.distribute != Distribution::Spread,
            used_up: 0,
            by_speed,
            cores,
            unit,
        }
    }

    /// How many units a core has left.
    pub(super) fn units(&self, core: usize) -> usize {
        match self.unit {
            Unit::Core => self.left[core].len().min(1),
            Unit::Cpu => self.left[core].len(),
        }
    }

    /// Moves up to `units` from one core into `share`, and returns how many it moved.
    pub(super) fn take_from(&mut self, core: usize, units: usize, share: &mut CpuSet) -> usize {
        let (left, taken) = (self.left[core].clone(), units.min(self.units(core)));
        let threads = if self.unit == Unit::Core && taken > 0 {
            left.len()
        } else {
            taken
        };
        share.extend(self.cores.threads[left][..threads].iter().copied());
        self.left[core].start += threads;
        taken
    }

    /// Moves up to `units` from the best cores into `share`, and returns how many it moved.
    fn take(&mut self, units: usize, share: &mut CpuSet) -> usize {
        let mut missing = units;
        while missing > 0 {
            let Some(core) = self.best_core(missing) else {
                break;
            };
            missing -= self.take_from(core, missing, share);
        }
        units - missing
    }

    /// The core to take from next, out of the fastest kind that is left. In order of preference:
    ///
    /// 1. An entirely free core, if the task needs all of its threads.
    /// 2. When packing, a core that this job has started on.
    /// 3. Any entirely free core, since a busy sibling thread slows a task and an idle one does
    ///    not.
    /// 4. The core with the fewest unavailable threads.
    fn best_core(&mut self, missing: usize) -> Option<usize> {
        let is_open = |&&(_, core): &&(usize, usize)| !self.left[core].is_empty();
        self.used_up += self.by_speed[self.used_up..]
            .iter()
            .position(|core| is_open(&core))?;
        let (fastest, first) = self.by_speed[self.used_up];
        if self.unit == Unit::Core {
            return Some(first);
        }
        let of_that_kind = self.by_speed[self.used_up..]
            .iter()
            .take_while(|core| core.0 == fastest);
        let open = of_that_kind.filter(is_open).map(|&(_, core)| core);
        let is_started = |core: usize| self.packs && self.left[core] != self.cores.runs[core];
        let whole = open.clone().find(|&core| self.missing_threads(core) == 0);
        (whole.filter(|&core| self.left[core].len() <= missing))
            .or_else(|| open.clone().find(|&core| is_started(core)))
            .or(whole)
            .or_else(|| open.min_by_key(|&core| self.missing_threads(core)))
    }

    /// How many threads of a core are assigned, held by another job or outside the job's scope.
    fn missing_threads(&self, core: usize) -> usize {
        let topology = self.cores.topology;
        let index = topology.index_of(Level::Core, self.cores.first(core));
        index.map_or(1, |index| topology.spans(Level::Core)[index.0].len()) - self.left[core].len()
    }
}
