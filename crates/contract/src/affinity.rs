//! Affinity.

use std::thread;

use pinfold_backend::kernel::Errno;
use pinfold_backend::{BackendError, Outcome, Part, Pid, Place, Placement, Shortfall};
use pinfold_topo_model::{CpuSet, Devices};

use super::rig::{NO_CPU, NO_PROCESS, errno, shortfall};
use super::{Checked, Rig, Stop};

checks! {
    an_affinity_reads_back,
    absent_cpus_are_dropped_silently,
    an_affinity_without_a_usable_cpu_is_invalid,
    a_missing_thread_is_told_apart,
    an_affinity_belongs_to_one_thread,
    a_narrowed_affinity_is_refused_and_undone,
    best_effort_reports_a_narrowed_affinity,
    a_placed_thread_still_discovers_the_machine,
}

fn an_affinity_reads_back(rig: &Rig) -> Checked {
    let (me, cpu) = (rig.current_thread(), rig.cpus([0])?);
    rig.set_affinity(me, &cpu)?;
    expect_eq!(rig.affinity(me)?, cpu);
    expect_eq!(Some(rig.current_cpu()?), cpu.first());
    expect_eq!(rig.threads(rig.current_process())?.contains(&me), true);
    Ok(())
}

fn absent_cpus_are_dropped_silently(rig: &Rig) -> Checked {
    let (me, cpu) = (rig.current_thread(), rig.cpus([0])?);
    rig.set_affinity(me, &(&cpu | &NO_CPU.into()))?;
    expect_eq!(rig.affinity(me)?, cpu);
    Ok(())
}

fn an_affinity_without_a_usable_cpu_is_invalid(rig: &Rig) -> Checked {
    for cpus in [CpuSet::new(), NO_CPU.into()] {
        expect_eq!(
            errno(rig.set_affinity(rig.current_thread(), &cpus)),
            Some(Errno::EINVAL)
        );
    }
    expect!(
        rig.place_thread(Placement::new().cpus(CpuSet::new())),
        Err(BackendError::Empty(Part::Cpus))
    );
    let refused = shortfall(rig.place_thread(Placement::new().cpus(NO_CPU.into())));
    expect!(refused, Some(Shortfall::Cpus { granted, offline, .. }) if granted.is_empty() && offline.contains(NO_CPU));
    Ok(())
}

fn a_missing_thread_is_told_apart(rig: &Rig) -> Checked {
    let cpu = rig.cpus([0])?;
    for missing in [NO_PROCESS, Pid(0), Pid(u32::MAX)] {
        expect_eq!(errno(rig.affinity(missing)), Some(Errno::ESRCH));
        expect_eq!(errno(rig.set_affinity(missing, &cpu)), Some(Errno::ESRCH));
        expect_eq!(errno(rig.threads(missing)), Some(Errno::ESRCH));
        let placed = rig.place_process(
            missing,
            Placement::new().cpus(cpu.clone()).best_effort(true),
        );
        expect!(placed, Err(BackendError::Os(error)) if error.errno == Errno::ESRCH);
    }
    Ok(())
}

fn an_affinity_belongs_to_one_thread(rig: &Rig) -> Checked {
    let (backend, mine, theirs) = (&rig.backend, rig.cpus([0])?, rig.cpus([1])?);
    rig.set_affinity(rig.current_thread(), &mine)?;
    let sibling = thread::scope(|scope| {
        scope
            .spawn(|| backend.set_affinity(backend.current_thread(), &theirs))
            .join()
    });
    sibling.map_err(|_| Stop::Failed("a sibling panicked".to_owned()))??;
    expect_eq!(rig.affinity(rig.current_thread())?, mine);
    Ok(())
}

fn a_narrowed_affinity_is_refused_and_undone(rig: &Rig) -> Checked {
    let (me, granted) = (rig.current_thread(), rig.cpus([0])?);
    let (before, asked) = (rig.affinity(me)?, &granted | &NO_CPU.into());
    let refused = shortfall(rig.place_thread(Placement::new().cpus(asked.clone())));
    expect_eq!(
        refused,
        Some(Shortfall::Cpus {
            asked,
            granted,
            offline: NO_CPU.into()
        })
    );
    expect_eq!(rig.affinity(me)?, before);
    Ok(())
}

fn best_effort_reports_a_narrowed_affinity(rig: &Rig) -> Checked {
    let granted = rig.cpus([0])?;
    let placed = rig.place_thread(
        Placement::new()
            .cpus(&granted | &NO_CPU.into())
            .best_effort(true),
    )?;
    expect!(placed.report().cpus, Outcome::Dropped(_));
    expect_eq!(placed.report().simulated, rig.is_simulated());
    expect_eq!(rig.affinity(rig.current_thread())?, granted);
    Ok(())
}

fn a_placed_thread_still_discovers_the_machine(rig: &Rig) -> Checked {
    let placed = rig.place_thread(Placement::new().cpus(rig.cpus([1])?))?;
    expect_eq!(placed.report().cpus, Outcome::Applied);
    expect_eq!(
        *rig.backend.topology(Devices::Skip)?.inherited_cpus(),
        *rig.topology.inherited_cpus()
    );
    Ok(())
}
