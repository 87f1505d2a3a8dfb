//! What a node's agent needs: jobs that outlive it, weights, accounting, the freezer and new
//! grants.

use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use pinfold::cgroup::{Cgroup, Leftovers, Limits};
use pinfold::kernel::{Inspect, Threads};
use pinfold::{Backend, Child, Devices, Exit, JobSpec, Ledger, Linux, Place, Placement, Signal};

use super::{command, cpuset_root, hierarchy, limits, rerun, role, set};
use crate::support::{eventually, is_alive};

const MIB: u64 = 1 << 20;
const SPIN: &str = "while :; do :; done";

fn shell(group: &Cgroup, script: &str) -> Child {
    let placement = Placement::new().cgroup(group);
    Linux::new()
        .spawn(placement, command(&["sh", "-c", script]))
        .unwrap()
}

fn cpu_time(group: &Cgroup) -> Duration {
    group.usage().unwrap().cpu_time.unwrap()
}

fn assert_nothing_is_left() {
    let trees = fs::read_dir("/sys/fs/cgroup")
        .unwrap()
        .map(|tree| tree.unwrap().path());
    for directory in trees.filter(|tree| tree.is_dir()).chain([cpuset_root()]) {
        let names = fs::read_dir(&directory)
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        let ours = |name: &std::ffi::OsString| name.to_string_lossy().starts_with("pinfold");
        assert_eq!(names.into_iter().find(ours), None, "in {directory:?}");
    }
}

mod short {
    use super::*;

    #[test]
    fn a_persistent_job_survives_its_killed_owner_and_is_adopted() {
        const READY: &str = "/run/pinfold-persisted";
        let whole = limits("4-5", "0-3")
            .with_memory(64 * MIB)
            .with_millicpus(500);
        if role().is_some() {
            let job = hierarchy().start_job("ann", "web", &whole).unwrap();
            let early = job.start_step("early", &whole).unwrap();
            let _first = shell(&early.add_task("0", &whole).unwrap(), "exec sleep 600");
            job.persist().unwrap();
            let late = job.start_step("late", &whole).unwrap();
            let _second = shell(&late, "exec sleep 600");
            late.freeze().unwrap();
            fs::write(READY, "").unwrap();
            loop {
                thread::park();
            }
        }
        let mut owner = rerun(&[], "owner").stdout(Stdio::null()).spawn().unwrap();
        eventually("the owner has started its job", || {
            fs::exists(READY).unwrap()
        });
        let hierarchy = hierarchy();
        let owned = || Vec::from_iter(hierarchy.jobs().unwrap().iter().map(|job| job.is_owned));
        assert_eq!(
            (owned(), hierarchy.adopt("ann", "web").is_ok()),
            (vec![true], false)
        );
        owner.kill().unwrap();
        owner.wait().unwrap();

        assert_eq!(
            (owned(), hierarchy.collect()),
            (vec![false], Ok(Default::default()))
        );
        assert!(hierarchy.start_job("ann", "web", &whole).is_err());
        hierarchy
            .start_job("ann", "other", &whole)
            .unwrap()
            .end()
            .unwrap();
        let job = hierarchy.adopt("ann", "web").unwrap();
        let (steps, processes) = (job.adopt_steps().unwrap(), job.processes().unwrap());
        assert_eq!(
            Vec::from_iter(steps.iter().map(|step| step.name())),
            ["early", "late"]
        );
        assert_eq!(
            steps[0].tasks().unwrap()[0].processes().unwrap(),
            processes[..1]
        );
        assert_eq!((processes.len(), job.granted()), (2, Ok(whole)));
        eventually("the step is frozen", || steps[1].is_frozen().unwrap());
        drop(steps);
        assert_eq!(job.processes().unwrap(), processes);
        job.end().unwrap();
        eventually("the tasks have gone", || {
            !processes.iter().any(|pid| is_alive(pid.0))
        });
        assert_nothing_is_left();
    }

    #[test]
    fn a_job_counts_the_time_memory_and_oom_kills_of_its_ended_steps() {
        let free = limits("4-5", "0-3");
        let job = hierarchy().start_job("ann", "1", &free).unwrap();
        let fill = "exec dd if=/dev/zero of=/dev/null bs=24M count=1 status=none";
        let mut total = Duration::ZERO;
        for (limit, exit, kills) in [
            (None, Exit::Code(0), 0),
            (Some(8 * MIB), Exit::Signal(Signal::KILL), 1),
        ] {
            let step = job.start_step("0", &free).unwrap();
            let own = limit.into_iter().fold(free.clone(), Limits::with_memory);
            let task = step.add_task("0", &own).unwrap();
            assert_eq!(shell(&task, fill).wait(), Ok(exit));
            for usage in [task.usage().unwrap(), step.usage().unwrap()] {
                let (peak, expected) =
                    (usage.peak_memory_bytes.unwrap(), limit.unwrap_or(24 * MIB));
                assert!((expected - MIB..2 * expected).contains(&peak), "{usage:?}");
                assert!(
                    usage.oom_kills == Some(kills) && usage.cpu_time > Some(Duration::ZERO),
                    "{usage:?}"
                );
            }
            total += cpu_time(&step);
            let mut ending = step.begin_end(Leftovers::Kill);
            eventually("the step has ended", || ending.try_finish().unwrap());
        }
        let usage = job.usage().unwrap();
        assert_eq!(usage.oom_kills, Some(1));
        assert!(
            usage.cpu_time >= Some(total) && usage.peak_memory_bytes >= Some(24 * MIB),
            "{usage:?}"
        );
        job.end().unwrap();
        assert_nothing_is_left();
    }

    #[test]
    fn a_frozen_job_uses_no_time_and_its_steps_can_be_killed_and_ended() {
        let all = limits("4-7", "0-3");
        let job = hierarchy().start_job("ann", "1", &all).unwrap();
        let [ended, killed, spared] =
            ["a", "b", "c"].map(|name| job.start_step(name, &all).unwrap());
        let children = [
            shell(&ended, "exec sleep 600"),
            shell(&killed, "exec sleep 600"),
            shell(&spared, SPIN),
        ];
        job.freeze().unwrap();
        eventually("the job is frozen", || job.is_frozen().unwrap());
        thread::sleep(Duration::from_millis(100));
        let before = cpu_time(&spared);
        ended.end(Leftovers::Kill).unwrap();
        killed.signal(Signal::KILL).unwrap();
        for child in &children[..2] {
            assert_eq!(child.wait(), Ok(Exit::Signal(Signal::KILL)));
        }
        thread::sleep(Duration::from_millis(200));
        assert_eq!((spared.is_frozen(), cpu_time(&spared)), (Ok(true), before));
        job.thaw().unwrap();
        eventually("the step runs again", || cpu_time(&spared) > before);
        job.freeze().unwrap();
        drop((killed, spared));
        job.end().unwrap();
        assert_eq!(children[2].wait(), Ok(Exit::Signal(Signal::KILL)));
        assert_nothing_is_left();
    }
}

mod long {
    use super::*;

    /// Each cgroup's CPU time, as a part of the time that passed while the first used two seconds.
    fn parts<const N: usize>(groups: [&Cgroup; N]) -> [f64; N] {
        let (start, before) = (std::time::Instant::now(), groups.map(cpu_time));
        while cpu_time(groups[0]) - before[0] < Duration::from_secs(2) {
            thread::sleep(Duration::from_millis(200));
        }
        let used = |index: usize| cpu_time(groups[index]) - before[index];
        std::array::from_fn(|index| used(index).div_duration_f64(start.elapsed()))
    }

    #[test]
    fn weights_share_out_a_cpu_across_users_and_a_quota_caps_it() {
        let weighted = |millicpus| limits("5", "0-3").with_millicpus(millicpus);
        let asked = [("ann", 500), ("bob", 100), ("ann", 400)];
        let jobs = asked.map(|(user, millicpus)| {
            hierarchy()
                .start_job(user, &millicpus.to_string(), &weighted(millicpus))
                .unwrap()
        });
        let steps = jobs
            .each_ref()
            .map(|job| job.start_step("0", &limits("5", "0-3")).unwrap());
        let children = steps.each_ref().map(|step| shell(step, SPIN));
        let shares = parts(jobs.each_ref().map(|job| &**job));
        for (share, (_, millicpus)) in shares.iter().zip(asked) {
            let ratio = share / shares.iter().sum::<f64>() * 1000.0 / f64::from(millicpus);
            assert!((0.75..1.33).contains(&ratio), "{shares:?}");
        }

        jobs[1..]
            .iter()
            .for_each(|job| job.signal(Signal::KILL).unwrap());
        jobs[0]
            .resize(&weighted(250).with_max_millicpus(250))
            .unwrap();
        let [share] = parts([&jobs[0]]);
        assert!(share < 0.3, "{share}");
        drop((steps, jobs));
        for child in children {
            child.wait().unwrap();
        }
        assert_nothing_is_left();
    }

    #[test]
    fn a_signal_reaches_processes_that_fork_and_exit_all_the_time() {
        let all = limits("4-7", "0-3");
        let job = hierarchy().start_job("ann", "1", &all).unwrap();
        for signal in [Signal::TERMINATE, Signal::KILL].repeat(3) {
            let step = job.start_step("0", &all).unwrap();
            // 57 is fork. Perl's own blocks signals meanwhile, and would fork once more after ours.
            let runner = "perl -e 'for (1 .. 100000) { exit if syscall 57 }'";
            shell(&step, &[runner; 3].join(";")).wait().unwrap();
            assert_eq!(step.has_processes(), Ok(true));
            step.signal(signal).unwrap();
            eventually("the step is empty", || {
                let before = cpu_time(&step);
                thread::sleep(Duration::from_millis(200));
                !step.has_processes().unwrap() && cpu_time(&step) == before
            });
            assert_eq!(step.is_frozen(), Ok(false));
        }
    }

    #[test]
    fn a_new_grant_moves_groups_pins_and_pages() {
        let (linux, mut ledger) = (Linux::new(), Ledger::default());
        let machine = linux.topology(Devices::Skip).unwrap();
        let on = |cpus: &str, mib| {
            JobSpec::parse(&format!(
                "tasks = 2\ncpus = 2\nmemory = '{mib}M'\nwithin = '{cpus}'"
            ))
            .unwrap()
        };
        let old = ledger.admit(&machine, "a", &on("4-7", 32)).unwrap().clone();
        let new = ledger
            .migrate(&machine, "a", &on("12-15", 48))
            .unwrap()
            .clone();
        for divided in [true, false] {
            let whole = Limits::of(&machine, &old);
            let job = hierarchy().start_job("ann", "1", &whole).unwrap();
            let step = job.start_step("0", &whole).unwrap();
            let start = |task: &pinfold::Task| {
                let own = Limits::covering(&machine, &old.plan, [task]);
                let group = divided.then(|| step.add_task(&task.rank.to_string(), &own).unwrap());
                let placement = Placement::from(task).cgroup(group.as_ref().unwrap_or(&step));
                let program = command(&["perl", "-e", "$held = 'x'; $held x= 8 << 20; sleep 600"]);
                linux.spawn(placement, program).unwrap()
            };
            let children: Vec<_> = old.plan.tasks.iter().map(start).collect();
            let bytes_on = |child: &Child, node| {
                let bytes = linux.footprint(child.pid()).unwrap().bytes;
                bytes.get(&pinfold::NodeId(node)).copied().unwrap_or(0)
            };
            eventually("the tasks have their memory", || {
                children.iter().all(|child| bytes_on(child, 1) >= 8 * MIB)
            });
            linux.set_affinity(children[1].pid(), &set("7")).unwrap();

            let resized = job.apply(&machine, &old, &new).unwrap();
            let affinities = children
                .iter()
                .map(|child| linux.affinity(child.pid()).unwrap());
            assert_eq!(Vec::from_iter(affinities), ["12-13", "15"].map(set));
            let pinned = resized.repinned.last().unwrap();
            assert_eq!(
                (pinned.thread, &pinned.from, &pinned.to),
                (children[1].pid(), &set("7"), &set("15"))
            );
            assert_eq!(
                [job.granted(), step.granted()],
                [&new; 2].map(|new| Ok(Limits::of(&machine, new)))
            );
            assert!(children.iter().all(|child| bytes_on(child, 3) >= 8 * MIB));
            let strays = resized
                .migrated
                .iter()
                .map(|moved| moved.stray_bytes.unwrap() < MIB);
            assert_eq!(Vec::from_iter(strays), [true; 2], "{resized:?}");
            drop((step, job));
            for child in children {
                child.wait().unwrap();
            }
        }
    }
}
