//! Children and other running processes.

use pinfold_backend::kernel::Errno;
use pinfold_backend::{Exit, Outcome, Pid, Place, Placement, Shortfall, Signal};
use pinfold_placement::MemoryPolicy::Bind;

use super::rig::{NO_CPU, NO_NODE, NO_PROCESS, errno, shortfall};
use super::{Checked, Rig};

checks! {
    a_child_starts_in_place,
    a_child_inherits_from_its_thread,
    a_child_that_would_be_narrowed_does_not_start,
    best_effort_keeps_a_childs_cpus_when_its_memory_is_refused,
    a_signal_ends_a_child_once,
    a_signal_goes_to_one_process,
    a_running_process_is_bound,
    a_running_process_takes_no_policy,
}

fn a_child_starts_in_place(rig: &Rig) -> Checked {
    let (cpu, before) = (rig.cpus([0])?, rig.affinity(rig.current_thread())?);
    let child = rig.child(Placement::new().cpus(cpu.clone()).die_with_parent(true))?;
    expect_eq!(
        child.report().parts().map(|(_, outcome)| outcome.clone()),
        [Outcome::NotNeeded, Outcome::Applied, Outcome::NotNeeded]
    );
    expect_eq!(rig.affinity(child.pid())?, cpu);
    expect_eq!(rig.affinity(rig.current_thread())?, before);
    Ok(())
}

fn a_child_inherits_from_its_thread(rig: &Rig) -> Checked {
    let cpu = rig.cpus([1])?;
    rig.set_affinity(rig.current_thread(), &cpu)?;
    for die_with_parent in [false, true] {
        expect_eq!(
            rig.affinity(
                rig.child(Placement::new().die_with_parent(die_with_parent))?
                    .pid()
            )?,
            cpu
        );
    }
    Ok(())
}

fn a_child_that_would_be_narrowed_does_not_start(rig: &Rig) -> Checked {
    let cpus = &rig.cpus([0])? | &NO_CPU.into();
    expect!(
        shortfall(rig.child(Placement::new().cpus(cpus))),
        Some(Shortfall::Cpus { .. })
    );
    expect!(
        shortfall(rig.child(Placement::new().memory(Bind, &rig.nodes([0])? | &NO_NODE.into()))),
        Some(_)
    );
    Ok(())
}

fn best_effort_keeps_a_childs_cpus_when_its_memory_is_refused(rig: &Rig) -> Checked {
    let cpu = rig.cpus([0])?;
    let child = rig.child(
        Placement::new()
            .cpus(cpu.clone())
            .memory(Bind, NO_NODE.into())
            .best_effort(true),
    )?;
    expect!(
        (&child.report().cpus, &child.report().memory),
        (Outcome::Applied, Outcome::Dropped(_))
    );
    expect_eq!(rig.affinity(child.pid())?, cpu);
    Ok(())
}

fn a_signal_ends_a_child_once(rig: &Rig) -> Checked {
    let child = rig.child(Placement::new())?;
    expect_eq!(child.try_wait()?, None);
    child.signal(Signal::TERMINATE)?;
    expect_eq!(child.wait()?, Exit::Signal(Signal::TERMINATE));
    child.signal(Signal::KILL)?;
    expect_eq!(child.try_wait()?, Some(Exit::Signal(Signal::TERMINATE)));
    Ok(())
}

fn a_signal_goes_to_one_process(rig: &Rig) -> Checked {
    // Signal 0 only asks whether there is anyone to signal.
    for missing in [NO_PROCESS, Pid(0), Pid(u32::MAX)] {
        expect_eq!(errno(rig.signal(missing, Signal(0))), Some(Errno::ESRCH));
    }
    Ok(())
}

fn a_running_process_is_bound(rig: &Rig) -> Checked {
    let (child, cpu) = (rig.child(Placement::new())?.pid(), rig.cpus([0])?);
    let before = rig.affinity(child)?;
    expect!(
        shortfall(rig.place_process(child, Placement::new().cpus(&cpu | &NO_CPU.into()))),
        Some(Shortfall::Cpus { .. })
    );
    expect_eq!(rig.affinity(child)?, before);
    expect_eq!(
        rig.place_process(child, Placement::new().cpus(cpu.clone()))?
            .cpus,
        Outcome::Applied
    );
    expect_eq!(rig.affinity(child)?, cpu);
    Ok(())
}

fn a_running_process_takes_no_policy(rig: &Rig) -> Checked {
    let placement = Placement::new().memory(Bind, rig.nodes([1])?);
    let child = rig.child(Placement::new())?.pid();
    expect_eq!(
        shortfall(rig.place_process(child, placement.clone())),
        Some(Shortfall::AlreadyRunning)
    );
    let report = rig.place_process(child, placement.best_effort(true))?;
    expect!(
        (report.memory, report.stray_bytes),
        (Outcome::Dropped(_), Some(_))
    );
    Ok(())
}
