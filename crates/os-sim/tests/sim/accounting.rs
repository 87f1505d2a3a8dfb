//! Weights and quotas, usage, signals and the freezer.

use std::path::Path;
use std::time::Duration;

use pinfold_backend::cgroup::{Ceilings, CgroupError, Job, Leftovers};
use pinfold_backend::kernel::{Call, CgroupFs, Errno};
use pinfold_backend::{Exit, Pid, Place, Placement, Signal};
use pinfold_os_sim::{Sim, SimCgroups, SimFault, SimOptions};

use crate::support::{KERNELS, MIB, hierarchy, kernels, limits, refusal, set, sim_of, spawn};

/// The kernels that have the cpu controller and a freezer.
fn full_kernels() -> impl Iterator<Item = Sim> {
    kernels().into_iter().take(3)
}

/// The part of a CPU that the kernel gives a job when every job wants it: the product of its share
/// among its user's jobs and its user's among the users.
fn part_of_a_cpu(sim: &Sim, job: &Job) -> f64 {
    let weight = |group: &Path| {
        let twin = group.to_str().unwrap().replace("/cpuset/", "/cpu,cpuacct/");
        let files = ["cpu.weight", "cpu.shares"].map(|file| Path::new(&twin).join(file));
        let text = files.iter().find_map(|file| sim.read_control(file).ok());
        text.map_or(100.0, |text| set::<f64>(&text))
    };
    let share = |group: &Path| {
        let siblings = sim.child_cgroups(group.parent().unwrap()).unwrap();
        weight(group) / siblings.iter().map(|sibling| weight(sibling)).sum::<f64>()
    };
    job.path().ancestors().take(2).map(share).product()
}

#[test]
fn weights_are_proportional_across_users_on_any_size_of_machine() {
    for (cpus, cgroups) in [4, 64, 384]
        .into_iter()
        .flat_map(|cpus| [(cpus, SimCgroups::V2), (cpus, SimCgroups::V1)])
    {
        let options = SimOptions::default().cgroups(cgroups);
        let sim = Sim::with_options(set(&format!("core:{cpus} pu:1")), options);
        let weighted = |millicpus| limits("0-3", "0").with_millicpus(millicpus);
        let mut asked = vec![
            ("ann", 200),
            ("ann", 1000),
            ("ann", 400 * cpus),
            ("bob", 300 * cpus),
            ("eve", 400),
        ];
        let start = |(index, &(user, millicpus)): (usize, &(&str, u32))| {
            hierarchy(&sim)
                .start_job(user, &index.to_string(), &weighted(millicpus))
                .unwrap()
        };
        let mut jobs: Vec<Job> = asked.iter().enumerate().map(start).collect();
        for round in 0..3 {
            let total: u32 = asked.iter().map(|(_, millicpus)| millicpus).sum();
            for (job, &(_, millicpus)) in jobs.iter().zip(&asked) {
                assert_eq!(job.granted().unwrap(), weighted(millicpus));
                let ratio = part_of_a_cpu(&sim, job) * f64::from(total) / f64::from(millicpus);
                assert!(
                    (0.98..1.02).contains(&ratio),
                    "{millicpus} of {cpus} CPUs, round {round}: {ratio}"
                );
            }
            asked.remove(0);
            jobs.remove(0).end().unwrap();
            asked[1].1 = 2000;
            jobs[1].resize(&weighted(2000)).unwrap();
        }
    }
}

#[test]
fn a_quota_covers_the_steps_and_takes_them_along() {
    for sim in full_kernels() {
        let quota = |millicpus| limits("0-3", "0").with_max_millicpus(millicpus);
        let job = hierarchy(&sim).start_job("ann", "1", &quota(1500)).unwrap();
        assert!(matches!(
            refusal(job.start_step("0", &quota(1501))),
            CgroupError::ExceedsQuota { quota: 1500, .. }
        ));
        let steps = [
            ("all", quota(1500)),
            ("part", quota(700)),
            ("none", limits("0", "0")),
        ]
        .map(|(name, limits)| job.start_step(name, &limits).unwrap());
        let processes = steps
            .each_ref()
            .map(|step| spawn(&sim, Placement::new().cgroup(step)).unwrap().pid());
        let ceilings =
            || processes.map(|process| Ceilings::of(&sim, process).unwrap().cpu_quota.unwrap());
        assert_eq!(ceilings(), [1.5, 0.7, 1.5]);
        for (millicpus, expected) in [(3000, [3.0, 0.7, 3.0]), (500, [0.5; 3]), (1, [0.01; 3])] {
            job.resize(&quota(millicpus)).unwrap();
            assert_eq!(ceilings(), expected);
        }
        for bad in [
            quota(0),
            quota(10).with_millicpus(0),
            quota(10).with_millicpus(u32::MAX),
        ] {
            assert!(matches!(
                refusal(job.resize(&bad)),
                CgroupError::OutOfRange { .. }
            ));
        }
    }
    let without = hierarchy(&sim_of(SimCgroups::V1NoPrefix, (6, 1)));
    assert!(matches!(
        refusal(without.start_job("ann", "1", &limits("0", "0").with_millicpus(500))),
        CgroupError::MissingController {
            controller: "cpu",
            ..
        }
    ));
}

#[test]
fn usage_adds_up_over_tasks_and_ended_steps() {
    for (cgroups, release) in KERNELS {
        let sim = sim_of(cgroups, release);
        let (has_time, has_peak) = (cgroups != SimCgroups::V1NoPrefix, release != (5, 10));
        let expected = |seconds, mib, kills| {
            (
                has_time.then_some(Duration::from_secs(seconds)),
                has_peak.then_some(mib * MIB),
                Some(kills),
            )
        };
        let usage = |group: &pinfold_backend::cgroup::Cgroup| {
            let usage = group.usage().unwrap();
            (usage.cpu_time, usage.peak_memory_bytes, usage.oom_kills)
        };
        let (hierarchy, free) = (hierarchy(&sim), limits("0", "0"));
        let before = sim.state();
        let job = hierarchy.start_job("ann", "1", &free).unwrap();
        for round in 1..=2 {
            let step = job.start_step("0", &free).unwrap();
            let tasks = [
                ("free", free.clone()),
                ("tight", free.clone().with_memory(4 * MIB)),
            ]
            .map(|(name, limits)| step.add_task(name, &limits).unwrap());
            for (task, seconds) in tasks.iter().zip([1, 2]) {
                let process = spawn(&sim, Placement::new().cgroup(task)).unwrap().pid();
                sim.compute(process, Duration::from_secs(seconds)).unwrap();
                let _killed = sim.touch(process, 6 * MIB);
            }
            assert_eq!(
                [usage(&tasks[0]), usage(&tasks[1]), usage(&step)],
                [expected(1, 6, 0), expected(2, 4, 1), expected(3, 10, 1)]
            );
            step.end(Leftovers::Kill).unwrap();
            assert_eq!(usage(&job), expected(3 * round, 10, round));
            assert!(tasks[0].usage().is_err());
        }
        job.end().unwrap();
        assert_eq!(sim.state(), before);
    }
}

#[test]
fn a_signal_reaches_each_process_once_and_spares_the_caller() {
    for sim in kernels() {
        let job = hierarchy(&sim)
            .start_job("ann", "1", &limits("0", "0"))
            .unwrap();
        let steps = ["a", "b"].map(|name| job.start_step(name, &limits("0", "0")).unwrap());
        let [first, second] = steps
            .each_ref()
            .map(|step| spawn(&sim, Placement::new().cgroup(step)).unwrap());
        let daemon = sim.fork(first.pid()).unwrap();
        sim.take_calls();
        job.signal(Signal(28)).unwrap();
        let kills = sim
            .take_calls()
            .into_iter()
            .filter(|call| call.call == Call::Kill);
        assert_eq!(
            Vec::from_iter(kills.map(|call| call.arguments)),
            [first.pid(), second.pid(), daemon].map(|process| format!("{process} signal 28"))
        );

        sim.inject(SimFault::OtherUsers(first.pid()));
        assert!(steps[0].signal(Signal::TERMINATE).is_err());
        assert_eq!(job.processes(), Ok(vec![first.pid(), second.pid()]));
        sim.exit(first.pid(), 0);

        sim.place_thread(Placement::new().cgroup(&steps[1]))
            .unwrap();
        assert!(matches!(refusal(job.freeze()), CgroupError::HoldsCaller(_)));
        job.signal(Signal::KILL).unwrap();
        assert_eq!(
            (job.processes(), second.wait()),
            (Ok(vec![Pid(100)]), Ok(Exit::Signal(Signal::KILL)))
        );
    }
}

#[test]
fn freezing_nests_and_what_is_frozen_can_be_ended() {
    for sim in full_kernels() {
        let (hierarchy, one) = (hierarchy(&sim), limits("0", "0"));
        let before = sim.state();
        let job = hierarchy.start_job("ann", "1", &one).unwrap();
        let steps = ["a", "b", "c"].map(|name| job.start_step(name, &one).unwrap());
        let tasks = steps
            .each_ref()
            .map(|step| step.add_task("0", &one).unwrap());
        let children = tasks
            .each_ref()
            .map(|task| spawn(&sim, Placement::new().cgroup(task)).unwrap());
        let stopped = || {
            children
                .each_ref()
                .map(|child| sim.compute(child.pid(), Duration::ZERO) == Err(Errno::EAGAIN))
        };
        let frozen = || tasks.each_ref().map(|task| task.is_frozen().unwrap());

        tasks[0].freeze().unwrap();
        assert_eq!(
            (stopped(), job.is_frozen()),
            ([true, false, false], Ok(false))
        );
        job.freeze().unwrap();
        steps[1].thaw().unwrap();
        assert_eq!([stopped(), frozen()], [[true; 3]; 2]);
        let late = job.start_step("late", &one).unwrap();
        assert!(matches!(
            refusal(spawn(&sim, Placement::new().cgroup(&late))),
            CgroupError::Frozen(_)
        ));
        job.thaw().unwrap();
        assert_eq!([stopped(), frozen()], [[true, false, false]; 2]);

        job.freeze().unwrap();
        let [a, b, c] = steps;
        a.end(Leftovers::Kill).unwrap();
        b.signal(Signal::KILL).unwrap();
        assert_eq!(
            (job.processes(), stopped()[2]),
            (Ok(vec![children[2].pid()]), true)
        );
        drop((b, c, late, job));
        assert_eq!(
            children.map(|child| child.wait().unwrap()),
            [Exit::Signal(Signal::KILL); 3]
        );
        assert_eq!(sim.state(), before);
    }
    let without = hierarchy(&sim_of(SimCgroups::V1NoPrefix, (6, 1)));
    let job = without.start_job("ann", "1", &limits("0", "0")).unwrap();
    assert!(matches!(refusal(job.freeze()), CgroupError::NoFreezer(_)));
}
