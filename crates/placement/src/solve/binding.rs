//! The fourth pass: widens each task's CPUs to the job's binding level. With `bind = "numa"`, a
//! task that was assigned one core may run on all usable CPUs of that core's node.

use pinfold_topo_model::{CpuSet, Level, Topology};

use super::{Context, Log};
use crate::explain::Choice;
use crate::{Binding, Note, Reason, Task};

pub(super) fn widen(
    context: Context,
    usable: &CpuSet,
    tasks: &mut [Task],
    log: &mut Log,
) -> Result<(), Reason> {
    match context.job.bind {
        None | Some(Binding::To(Level::Thread)) => {}
        Some(Binding::To(level)) if level > Level::Core && context.lacks_level(level) => {
            match context.job.best_effort {
                true => log.note(Note::DroppedLevel { level }),
                false => return Err(Reason::NoSuchLevel(level)),
            }
        }
        Some(binding) => {
            for share in tasks.iter_mut().flat_map(|task| &mut task.cpus) {
                *share = widened(context, usable, std::mem::take(share));
            }
            log.choices.push(Choice::Widened(binding));
        }
    }
    Ok(())
}

/// The CPUs that a task may run on after widening, if it was assigned `cpus`.
pub(super) fn widened(context: Context, usable: &CpuSet, cpus: CpuSet) -> CpuSet {
    match context.job.bind {
        _ if cpus.is_empty() => cpus,
        Some(Binding::To(level)) if !context.topology.domains(level).is_empty() => {
            &domains_around(context.topology, level, &cpus) & usable
        }
        // A machine that lists no packages or boards counts as one.
        Some(Binding::None | Binding::To(Level::Package | Level::Board)) => usable.clone(),
        _ => cpus,
    }
}

/// `cpus` and the rest of each domain that they touch.
pub(super) fn domains_around(topology: &Topology, level: Level, cpus: &CpuSet) -> CpuSet {
    let mut widened = CpuSet::new();
    for cpu in cpus {
        if widened.insert(cpu)
            && let Some(domain) = topology.domain_of(level, cpu)
        {
            widened |= &domain.cpus;
        }
    }
    widened
}
