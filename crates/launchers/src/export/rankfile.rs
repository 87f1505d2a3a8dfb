//! A plan as an Open MPI rankfile.

use pinfold_placement::Hosts;
use pinfold_topo_model::{CpuId, CpuSet};

use super::Seat;
use crate::shape::Shape;

/// Slots count the cores that the cgroup allows or, if any task has a part of one, the threads.
pub(super) fn lines(hosts: Hosts, seats: &[Seat]) -> String {
    let shapes: Vec<Shape> = hosts
        .machines()
        .iter()
        .map(|machine| Shape::over(machine, machine.allowed_cpus()))
        .collect();
    let shape_of = |seat: &Seat| &shapes[hosts.list()[seat.task.host as usize].machine];
    let threads_of = |seat: &Seat| -> Vec<usize> {
        let (threads, position) = (&shape_of(seat).threads, |cpu| seat.topology.position(cpu));
        seat.cpus
            .iter()
            .map(|cpu| threads.partition_point(|&other| position(other) < position(cpu)))
            .collect()
    };
    let in_cores = seats.iter().all(|seat| {
        let shape = shape_of(seat);
        let mut siblings = threads_of(seat)
            .into_iter()
            .flat_map(|thread| shape.cores[shape.core_of[thread]].clone());
        siblings.all(|thread| seat.cpus.contains(shape.threads[thread]))
    });

    let mut taken = vec![CpuSet::new(); hosts.list().len()];
    let mut overlaps = false;
    let mut lines = String::new();
    for seat in seats {
        let (rank, host) = (seat.task.rank, seat.task.host as usize);
        overlaps |= !taken[host].is_disjoint(seat.cpus);
        taken[host] |= seat.cpus;
        let slot = |thread: usize| {
            if in_cores {
                shape_of(seat).core_of[thread]
            } else {
                thread
            }
        };
        // Logical indexes, in a set only to be written as a list.
        let slots: CpuSet = threads_of(seat)
            .into_iter()
            .map(|thread| CpuId(slot(thread) as u32))
            .collect();
        let name = &hosts.list()[host].name;
        let relative = if *name == format!("n{host}") { "+" } else { "" };
        lines += &format!("rank {rank}={relative}{name} slot={slots}\n");
    }
    let unit = if in_cores { "core" } else { "hwthread" };
    let threads = if in_cores { "" } else { " --use-hwthread-cpus" };
    let sharing = if overlaps {
        format!(" --oversubscribe --bind-to {unit}:overload-allowed")
    } else {
        String::new()
    };
    format!(
        "# mpirun -n {}{threads}{sharing} --rankfile FILE\n{lines}",
        seats.len()
    )
}
