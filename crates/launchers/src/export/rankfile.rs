//! A plan as an Open MPI rankfile.

use pinfold_placement::{Host, Overview, Pattern};
use pinfold_topo_model::{CpuId, CpuSet};

use super::{PlacedRank, Printer};
use crate::machine_view::MachineView;

/// A slot is a core, or a hardware thread if any task has only part of a core. mpirun numbers only
/// those that the cgroup allows.
pub(super) fn lines<'a>(overview: &'a Overview) -> Printer<'a> {
    let hosts = overview.hosts.list();
    let views: Vec<MachineView> = (overview.hosts.machines().iter())
        .map(|machine| MachineView::new(machine, machine.allowed_cpus()))
        .collect();
    let in_cores = PlacedRank::of_first_hosts(overview).all(|placed| {
        let view = &views[hosts[placed.host as usize].machine];
        let mut siblings = thread_indexes(view, placed.cpus)
            .flat_map(|thread| view.cores[view.core_of[thread]].clone());
        siblings.all(|thread| placed.cpus.contains(view.threads[thread]))
    });
    let unit = if in_cores { "core" } else { "hwthread" };
    let counting = if in_cores { "" } else { " --use-hwthread-cpus" };
    let sharing = if overview.patterns.iter().any(overlaps) {
        format!(" --oversubscribe --bind-to {unit}:overload-allowed")
    } else {
        String::new()
    };

    Box::new(move |f| {
        let count = overview.ranks().count();
        writeln!(f, "# mpirun -n {count}{counting}{sharing} --rankfile FILE")?;
        for placed in PlacedRank::all(overview) {
            let (rank, host) = (placed.rank, placed.host);
            let Host { name, machine, .. } = &hosts[host as usize];
            let view = &views[*machine];
            let slot = |thread| match in_cores {
                true => view.core_of[thread],
                false => thread,
            };
            // These are logical indexes, not CPUs. The `CpuSet` only prints them, as in `0-3,8`.
            let slots: CpuSet = thread_indexes(view, placed.cpus)
                .map(|thread| CpuId(slot(thread) as u32))
                .collect();
            let relative = if *name == format!("n{host}") { "+" } else { "" };
            writeln!(f, "rank {rank}={relative}{name} slot={slots}")?;
        }
        Ok(())
    })
}

/// Each CPU's index in `view.threads`.
fn thread_indexes(view: &MachineView, cpus: &CpuSet) -> impl Iterator<Item = usize> {
    let position = |cpu| view.topology.position(cpu);
    cpus.iter().map(move |cpu| {
        view.threads
            .partition_point(|&other| position(other) < position(cpu))
    })
}

/// Whether any two tasks of a host share a CPU.
fn overlaps(pattern: &Pattern) -> bool {
    let sizes = pattern.tasks.iter().map(|task| pattern.cpus_of(task).len());
    sizes.sum::<usize>() > pattern.used_cpus().len()
}
