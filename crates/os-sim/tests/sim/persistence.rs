//! Jobs that outlive their owners, and ending without waiting.

use std::sync::Arc;
use std::time::Duration;

use pinfold_backend::cgroup::{CgroupError, Hierarchy, Job, Leftovers, Step};
use pinfold_backend::kernel::{Access, CgroupFs, Errno};
use pinfold_backend::{BackendError, Pid, Placement};
use pinfold_os_sim::{Sim, SimCgroups, SimFault};

use crate::support::{KERNELS, hierarchy, kernels, limits, refusal, sim_of, spawn};

/// A job with a step of two tasks, and their processes.
fn start(sim: &Sim, hierarchy: &Hierarchy) -> (Job, Step, Vec<Pid>) {
    let whole = limits("0-3", "0");
    let job = hierarchy.start_job("ann", "web-1", &whole).unwrap();
    let step = job.start_step("main", &whole).unwrap();
    let processes = ["10", "2"].map(|rank| {
        let task = step.add_task(rank, &whole).unwrap();
        spawn(sim, Placement::new().cgroup(&task)).unwrap().pid()
    });
    (job, step, processes.to_vec())
}

/// Drops handles while every call fails, as if their process had been killed.
fn dies<T>(sim: &Sim, handles: T) {
    sim.inject(SimFault::FailAll(Errno::EIO));
    drop(handles);
    sim.heal();
}

fn listed(hierarchy: &Hierarchy) -> Vec<(String, bool)> {
    let jobs = hierarchy.jobs().unwrap().into_iter();
    jobs.map(|job| (format!("{}/{}", job.user, job.name), job.is_owned))
        .collect()
}

#[test]
fn only_end_ends_a_persistent_job() {
    for (sim, is_killed) in [false, true]
        .into_iter()
        .flat_map(|kill| kernels().map(|sim| (sim, kill)))
    {
        let (first, whole) = (hierarchy(&sim), limits("0-3", "0"));
        let before = sim.state();
        let (job, step, processes) = start(&sim, &first);
        assert_eq!(listed(&first), []);
        job.persist().unwrap();
        let later = job.start_step("later", &whole).unwrap();
        assert_eq!(listed(&first), [("ann/web-1".into(), true)]);
        assert!(matches!(
            refusal(first.adopt("ann", "web-1")),
            CgroupError::Owned(_)
        ));
        let running = sim.state();
        if is_killed {
            dies(&sim, (job, step, later))
        } else {
            drop((job, step, later))
        }

        let second = hierarchy(&sim);
        assert_eq!(second.collect().unwrap(), Default::default());
        second
            .start_job("ann", "other", &whole)
            .unwrap()
            .end()
            .unwrap();
        let again = second.start_job("ann", "web-1", &whole);
        assert!(matches!(refusal(again), CgroupError::Persistent(_)));
        assert_eq!(
            (listed(&second), sim.state()),
            (vec![("ann/web-1".into(), false)], running)
        );

        let job = second.adopt("ann", "web-1").unwrap();
        assert!(matches!(
            refusal(first.adopt("ann", "web-1")),
            CgroupError::Owned(_)
        ));
        assert!(matches!(
            refusal(job.start_step("main", &whole)),
            CgroupError::Persistent(_)
        ));
        first.join_job("ann", "web-1").unwrap().end().unwrap();
        let [later, main] = <[Step; 2]>::try_from(job.adopt_steps().unwrap()).unwrap();
        assert_eq!(job.adopt_steps().unwrap().len(), 0);
        let tasks = main.tasks().unwrap();
        assert_eq!(
            [
                job.user(),
                job.name(),
                later.name(),
                main.name(),
                tasks[0].name(),
                tasks[1].name()
            ],
            ["ann", "web-1", "later", "main", "2", "10"]
        );
        assert_eq!(
            (job.processes(), tasks[1].processes()),
            (Ok(processes.clone()), Ok(vec![processes[0]]))
        );
        assert_eq!(
            [main.has_processes(), later.has_processes()],
            [Ok(true), Ok(false)]
        );
        let undivided = spawn(&sim, Placement::new().cgroup(&main));
        assert!(matches!(refusal(undivided), CgroupError::Divided(_)));

        later.end(Leftovers::Kill).unwrap();
        drop(main);
        job.end().unwrap();
        assert_eq!((listed(&second), sim.state()), (vec![], before));
    }
}

/// Afterwards the job is either collected or adopted as a whole, and each adopted step is complete.
#[test]
fn an_owner_may_die_at_any_call() {
    for (cgroups, release) in KERNELS {
        for call in 0.. {
            let sim = sim_of(cgroups, release);
            let hierarchy = hierarchy(&sim);
            let before = sim.state();
            let (job, step, processes) = start(&sim, &hierarchy);
            let small = limits("1", "0").with_memory(1 << 20);
            sim.inject_after(call, SimFault::FailAll(Errno::EIO));
            let outcome = || -> Result<(), BackendError> {
                job.persist()?;
                job.start_step("brief", &small)?.end(Leftovers::Kill)
            }();
            dies(&sim, (job, step));

            assert_eq!(hierarchy.collect().unwrap().kept, []);
            if let Ok(job) = hierarchy.adopt("ann", "web-1") {
                assert_eq!(job.processes().unwrap(), processes, "call {call}");
                let steps = job.adopt_steps().unwrap();
                assert_eq!(steps.len(), sim.child_cgroups(job.path()).unwrap().len());
                for brief in steps.iter().filter(|step| step.name() == "brief") {
                    assert_eq!(brief.granted().unwrap(), small, "call {call}");
                    spawn(&sim, Placement::new().cgroup(brief)).unwrap();
                }
                job.end().unwrap();
            }
            assert_eq!(sim.state(), before, "call {call}");
            if outcome.is_ok() {
                break;
            }
        }
    }
}

#[test]
fn under_systemd_a_job_is_adopted_from_its_last_owners_scope() {
    let sim = sim_of(SimCgroups::Systemd, (6, 12));
    let ours = hierarchy(&sim);
    let scope = ours.base().with_file_name("pinfold-1.scope");
    sim.make_cgroup(&scope, false).unwrap();
    let (job, step, processes) = start(
        &sim,
        &Hierarchy::under(Arc::new(sim.clone()), &scope).unwrap(),
    );
    job.persist().unwrap();
    dies(&sim, (job, step));

    let again = ours.start_job("ann", "web-1", &limits("0", "0"));
    assert!(matches!(refusal(again), CgroupError::Persistent(_)));
    assert_eq!(ours.collect().unwrap(), Default::default());
    assert_eq!(listed(&ours), [("ann/web-1".into(), false)]);
    let job = ours.adopt("ann", "web-1").unwrap();
    assert_eq!(job.processes(), Ok(processes));
    job.end().unwrap();
    assert_eq!(sim.child_cgroups(&scope), Ok(vec![]));
}

#[test]
fn an_ending_step_is_polled_while_another_has_the_lock() {
    for (sim, leftovers) in [Leftovers::Kill, Leftovers::MoveOut]
        .into_iter()
        .flat_map(|how| kernels().map(|sim| (sim, how)))
    {
        let hierarchy = hierarchy(&sim);
        let (job, step, _) = start(&sim, &hierarchy);
        let file = hierarchy.base().join("cgroup.procs");
        let lock = sim
            .lock_cgroup(&file, Access::Exclusive, Duration::ZERO)
            .unwrap();
        let mut ending = step.begin_end(leftovers);
        assert_eq!(
            (job.has_processes(), ending.try_finish()),
            (Ok(false), Ok(false))
        );
        drop(lock);
        assert_eq!(
            [ending.try_finish(), ending.try_finish()],
            [Ok(true), Ok(true)]
        );
        assert_eq!(sim.child_cgroups(job.path()), Ok(vec![]));
    }
}

#[test]
fn a_handle_that_is_dropped_while_another_has_the_lock_leaves_its_step_to_a_collection() {
    let sim = crate::support::sim();
    let hierarchy = hierarchy(&sim);
    let (job, step, _) = start(&sim, &hierarchy);
    job.persist().unwrap();
    let (path, file) = (
        step.path().to_owned(),
        hierarchy.base().join("cgroup.procs"),
    );
    let lock = sim
        .lock_cgroup(&file, Access::Exclusive, Duration::ZERO)
        .unwrap();
    drop(step.begin_end(Leftovers::Kill));
    drop(lock);
    assert_eq!(hierarchy.collect().unwrap().removed, [path]);
}
