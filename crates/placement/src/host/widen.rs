//! Widens each task's CPUs to the job's binding level.

use pinfold_topo_model::{CpuSet, Level};

use super::Context;
use crate::note::Notes;
use crate::{Binding, Note, Reason};

pub(super) fn widen(
    context: Context,
    usable: &CpuSet,
    shares: &mut [CpuSet],
    notes: &mut Notes,
) -> Result<(), Reason> {
    let Context { topology, job, .. } = context;
    let level = match job.bind {
        None | Some(Binding::To(Level::Thread)) => return Ok(()),
        Some(Binding::To(level)) if !topology.domains(level).is_empty() => level,
        // Without cores each thread is its own; without packages or boards the machine is one.
        Some(Binding::To(Level::Core)) => return Ok(()),
        Some(Binding::None | Binding::To(Level::Package | Level::Board)) => {
            shares.fill(usable.clone());
            return Ok(());
        }
        Some(Binding::To(level)) if job.best_effort => {
            notes.add(Note::DroppedLevel { level });
            return Ok(());
        }
        Some(Binding::To(level)) => return Err(Reason::NoSuchLevel(level)),
    };
    for share in shares {
        let mut widened = CpuSet::new();
        for cpu in &*share {
            if widened.insert(cpu)
                && let Some(domain) = topology.domain_of(level, cpu)
            {
                widened |= &domain.cpus;
            }
        }
        *share = &widened & usable;
    }
    Ok(())
}
