//! Ending steps, and collecting what was abandoned.

use std::path::PathBuf;
use std::time::Duration;

use pinfold_backend::cgroup::{CgroupError, Leftovers};
use pinfold_backend::{Exit, Place, Placement, Shortfall, Signal};

use super::rig::{refusal, shortfall};
use super::{Checked, Rig};

checks! {
    ending_a_step_kills_what_is_left,
    ending_a_step_can_move_what_is_left,
    ending_a_step_spares_the_caller,
    a_zombie_does_not_join_a_step,
    a_foreign_group_is_never_removed,
    only_abandoned_groups_are_collected,
    an_abandoned_name_can_be_used_again,
}

fn ending_a_step_kills_what_is_left(rig: &Rig) -> Checked {
    let limits = rig.limits([0])?;
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    let child = rig.child(Placement::new().cgroup(&step))?;
    step.end(Leftovers::Kill)?;
    expect_eq!(
        (rig.has_leftovers()?, child.wait()?),
        (false, Exit::Signal(Signal::KILL))
    );
    Ok(())
}

fn ending_a_step_can_move_what_is_left(rig: &Rig) -> Checked {
    let limits = rig.limits([0])?.with_memory(64 << 20);
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    let child = rig.child(Placement::new().cgroup(&step))?;
    step.end(Leftovers::MoveOut)?;
    expect_eq!((rig.has_leftovers()?, child.try_wait()?), (false, None));
    expect_eq!(
        rig.memberships(child.pid())?,
        rig.memberships(rig.current_process())?
    );
    Ok(())
}

fn ending_a_step_spares_the_caller(rig: &Rig) -> Checked {
    let (limits, me) = (rig.limits([0])?, rig.current_process());
    let step = rig
        .hierarchy()?
        .start_job("ann", "1", &limits)?
        .start_step("0", &limits)?;
    let before = rig.memberships(me)?;
    rig.place_thread(Placement::new().cgroup(&step))?;
    expect_eq!(step.processes()?, [me]);
    step.end(Leftovers::Kill)?;
    expect_eq!(
        (rig.has_leftovers()?, rig.memberships(me)?),
        (false, before)
    );
    Ok(())
}

fn a_zombie_does_not_join_a_step(rig: &Rig) -> Checked {
    let limits = rig.limits([0])?;
    let job = rig.hierarchy()?.start_job("ann", "1", &limits)?;
    let (first, second) = (job.start_step("0", &limits)?, job.start_step("1", &limits)?);
    let zombie = rig.child(Placement::new().cgroup(&first))?.pid();
    first.end(Leftovers::Kill)?;
    expect!(
        shortfall(rig.place_process(zombie, Placement::new().cgroup(&second))),
        Some(Shortfall::NotMember(_))
    );
    Ok(())
}

fn a_foreign_group_is_never_removed(rig: &Rig) -> Checked {
    let (hierarchy, limits) = (rig.hierarchy()?, rig.limits([0])?);
    let job = hierarchy.start_job("ann", "1", &limits)?;
    let beside = rig.group(job.path().with_file_name("job-2"), &limits, false)?;
    expect_eq!(
        refusal(hierarchy.start_job("ann", "2", &limits)),
        Some(CgroupError::Foreign(beside.clone()))
    );
    let step = job.start_step("0", &limits)?;
    let inside = rig.group(step.path().join("theirs"), &limits, false)?;
    expect_eq!(
        refusal(step.end(Leftovers::Kill)),
        Some(CgroupError::Foreign(inside.clone()))
    );
    drop(job);
    expect_eq!(hierarchy.collect()?.kept.len(), 1);
    rig.remove_cgroup(&inside)?;
    expect_eq!(hierarchy.collect()?.removed.len(), 1);
    rig.remove_cgroup(&beside)?;
    rig.sleep(Duration::from_millis(50));
    hierarchy.collect()?;
    expect_eq!(rig.has_leftovers()?, false);
    Ok(())
}

/// What a killed owner leaves: a marked cgroup that nobody has locked.
fn abandoned(rig: &Rig, path: PathBuf) -> Checked<PathBuf> {
    rig.group(path, &rig.limits([0])?, true)
}

fn only_abandoned_groups_are_collected(rig: &Rig) -> Checked {
    let (hierarchy, limits) = (rig.hierarchy()?, rig.limits([0])?);
    let job = hierarchy.start_job("ann", "live", &limits)?;
    let step = job.start_step("live", &limits)?;
    let dead_job = abandoned(rig, job.path().with_file_name("job-dead"))?;
    let dead_step = abandoned(rig, job.path().join("step-dead"))?;
    let (survivor, orphan) = (
        rig.child(Placement::new().cgroup(&step))?,
        rig.child(Placement::new())?,
    );
    rig.attach(&abandoned(rig, dead_job.join("step-0"))?, orphan.pid())?;
    expect_eq!(hierarchy.collect()?.removed, [dead_job, dead_step]);
    expect_eq!(
        (orphan.wait()?, survivor.try_wait()?),
        (Exit::Signal(Signal::KILL), None)
    );
    Ok(())
}

fn an_abandoned_name_can_be_used_again(rig: &Rig) -> Checked {
    let (hierarchy, limits) = (rig.hierarchy()?, rig.limits([0, 1])?);
    let job = hierarchy.start_job("ann", "1", &limits)?;
    abandoned(rig, job.path().with_file_name("job-2"))?;
    abandoned(rig, job.path().join("step-0"))?;
    expect!(
        refusal(hierarchy.join_job("ann", "2")),
        Some(CgroupError::NoSuchJob(_))
    );
    expect_eq!(hierarchy.start_job("ann", "2", &limits)?.granted()?, limits);
    expect_eq!(job.start_step("0", &limits)?.granted()?, limits);
    Ok(())
}
