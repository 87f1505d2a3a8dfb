//! Children that the test controls, and a restart of their parent.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use pinfold_backend::kernel::{
    Access, CgroupFs, Errno, Inspect, Paging, Processes, Region, Threads,
};
use pinfold_backend::{Backend, Exit, Pid, Place, Placement, Signal};
use pinfold_os_sim::{Sim, SimFault, SimOptions};
use pinfold_topo_model::{Devices, NodeId};

use crate::support::{MIB, hierarchy, kernels, limits, machine, on, set, sim, spawn};

fn lasting() -> Sim {
    Sim::with_options(machine(), SimOptions::default().lasting_children(true))
}

fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
}

fn text(pipe: Option<impl Read>) -> String {
    io::read_to_string(pipe.unwrap()).unwrap()
}

#[test]
fn a_lasting_child_ends_as_the_test_says_and_wakes_every_waiter() {
    let sim = lasting();
    let child = spawn(&sim, Placement::new()).unwrap();
    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| child.wait()));
        while sim.threads(sim.current_process()).unwrap().len() < 3 {
            assert_eq!(child.try_wait(), Ok(None));
        }
        assert!(!is_readable(&child));
        sim.exit(child.pid(), 7);
        assert!(is_readable(&child));
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap(), Ok(Exit::Code(7)));
        }
    });
}

#[test]
fn a_test_uses_a_childs_streams_before_or_after_its_parent_takes_them() {
    for (sim, taken_first) in [(lasting(), true), (lasting(), false), (sim(), false)] {
        let mut child = spawn(&sim, Placement::new()).unwrap();
        let pid = child.pid();
        let early = taken_first.then(|| child.take_stdin().unwrap());
        let stdin = sim.stdin_of(pid).ok();
        sim.stdout_of(pid).unwrap().write_all(b"out").unwrap();
        sim.stderr_of(pid).unwrap().write_all(b"err").unwrap();
        early
            .or(child.take_stdin())
            .unwrap()
            .write_all(b"in")
            .unwrap();
        assert_eq!(text(stdin), "in");
        sim.exit(pid, 0);
        assert_eq!(
            [text(child.take_stdout()), text(child.take_stderr())],
            ["out", "err"]
        );
        assert_eq!(sim.stdout_of(pid).unwrap_err(), Errno::ESRCH);
    }
}

#[test]
fn output_is_kept_for_a_parent_that_comes_after_the_end() {
    let sim = lasting();
    let mut child = spawn(&sim, Placement::new()).unwrap();
    sim.stdout_of(child.pid())
        .unwrap()
        .write_all(b"last words")
        .unwrap();
    sim.exit(child.pid(), 1);
    assert_eq!(child.wait(), Ok(Exit::Code(1)));
    assert_eq!(text(child.take_stdout()), "last words");
}

#[test]
fn a_child_that_is_not_lasting_never_blocks_its_parent() {
    let sim = sim();
    let mut child = spawn(&sim, Placement::new()).unwrap();
    child
        .take_stdin()
        .unwrap()
        .write_all(&vec![0; 1 << 20])
        .unwrap();
    assert_eq!(text(child.take_stdout()), "");
    assert_eq!(sim.stdout_of(child.pid()).unwrap_err(), Errno::EINVAL);
    assert!(is_readable(&child));
    assert_eq!(child.try_wait(), Ok(Some(Exit::Code(0))));

    let daemon = sim.fork(sim.current_thread()).unwrap();
    let watch = sim.watch(daemon).unwrap();
    assert!(!is_readable(&watch));
    sim.inject(SimFault::Dies(daemon));
    assert!(is_readable(&watch));
}

#[test]
fn a_child_that_cannot_be_watched_lends_a_descriptor_that_is_ready() {
    let sim = lasting();
    let child = spawn(&sim, Placement::new()).unwrap();
    sim.inject(SimFault::FailAll(Errno::ENOMEM));
    assert!(child.watch().is_err());
    assert!(is_readable(&child));
}

#[test]
fn a_restart_orphans_children_and_kills_those_that_die_with_their_parent() {
    let old = lasting();
    let start = |dies| spawn(&old, on("4-5").die_with_parent(dies)).unwrap();
    let (orphan, tied_to_parent, zombie) = (start(false), start(true), start(false));
    let daemon = old.fork(tied_to_parent.pid()).unwrap();
    old.exit(zombie.pid(), 0);
    let watches = [old.current_process(), tied_to_parent.pid()].map(|pid| old.watch(pid).unwrap());

    let new = thread::scope(|scope| {
        let waiter = scope.spawn(|| orphan.wait());
        while old.threads(old.current_process()).unwrap().len() < 2 {}
        let new = old.restart();
        assert!(waiter.join().unwrap().is_err());
        new
    });
    assert!(watches.iter().all(is_readable));
    let table = new.process_table().unwrap();
    assert_eq!(
        Vec::from_iter(table.iter().map(|entry| (entry.pid, entry.parent))),
        [orphan.pid(), daemon, new.current_process()].map(|pid| (pid, Pid(1)))
    );
    assert_eq!(new.watch(zombie.pid()).unwrap_err().errno, Errno::ESRCH);
    assert!(orphan.signal(Signal::KILL).is_err());
    assert_eq!(new.affinity(orphan.pid()), Ok(set("4-5")));

    let watch = new.watch(orphan.pid()).unwrap();
    assert!(!is_readable(&watch));
    new.exit(orphan.pid(), 0);
    assert!(is_readable(&watch));
    assert_eq!(new.watch(orphan.pid()).unwrap_err().errno, Errno::ESRCH);
}

#[test]
fn a_restarted_process_has_nothing_of_the_old_one() {
    let old = sim();
    let (machine, free) = (old.topology(Devices::Skip), old.node_memory(NodeId(0)));
    let _placed = old.place_thread(on("0")).unwrap();
    old.populate(Region::new(1 << 30, 8 * MIB as usize))
        .unwrap();
    assert_ne!(old.node_memory(NodeId(0)), free);

    let new = old.restart();
    assert_ne!(new.current_process(), old.current_process());
    assert_eq!(new.affinity(new.current_thread()), Ok(set("0-15")));
    assert_eq!(
        (new.topology(Devices::Skip), new.node_memory(NodeId(0))),
        (machine, free)
    );
    assert!(spawn(&old, Placement::new()).is_err());
    assert_eq!(
        spawn(&new.restart(), on("3")).unwrap().wait(),
        Ok(Exit::Code(0))
    );
}

#[test]
fn after_a_restart_locks_are_free_and_old_handles_do_nothing() {
    for old in kernels() {
        let limits = limits("0-1", "0");
        let job = hierarchy(&old).start_job("ann", "1", &limits).unwrap();
        let step = job.start_step("0", &limits).unwrap();
        let task = spawn(&old, Placement::new().cgroup(&step)).unwrap();

        let new = old.restart();
        let groups = [job.path(), step.path()];
        let lock = |path| {
            new.lock_cgroup(path, Access::Exclusive, Duration::ZERO)
                .unwrap()
        };
        let locks = groups.map(lock);
        let (before, _) = (new.state(), new.take_calls());
        drop((step, job));
        assert_eq!((new.state(), new.take_calls()), (before, Vec::new()));

        drop(locks);
        let watch = new.watch(task.pid()).unwrap();
        assert!(!is_readable(&watch));
        hierarchy(&new).collect().unwrap();
        assert!(is_readable(&watch));
    }
}
