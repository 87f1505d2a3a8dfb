//! Banks and replicas between real processes, on simulated nodes. Each task is this binary, which
//! answers one order a line.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Arc;
use std::{env, iter, thread};

use pinfold_arena::{
    BufferHandle, PoolError, SharedBank, SharedBuffer, SharedMemory, SharedReplica,
};
use pinfold_backend::Backend;
use pinfold_backend::kernel::{Call, Errno};
use pinfold_os_sim::SimFault;
use pinfold_placement::{ArenaScope, ArenaSpec, BankSpec, ByteSize, JobSpec, Plan, plan};
use pinfold_topo_model::Devices;

use crate::support::four_nodes;

const SERVE: &str = "SERVE_ORDERS";

fn backend() -> Arc<dyn Backend> {
    Arc::new(four_nodes(|_| ()))
}

/// Alone, it checks that nothing is inherited. The tests below start it as a task.
#[test]
fn a_task() {
    if env::var_os(SERVE).is_none() {
        let bank = SharedBank::inherited(backend()).unwrap_err().to_string();
        let replica = SharedReplica::inherited::<PoolError>(backend(), 1, |_| Ok(()));
        return assert!(
            bank.contains("--banks") && replica.unwrap_err().to_string().contains("replica`")
        );
    }
    let mut held = Vec::new();
    for order in io::stdin().lines() {
        let answer = obey(&order.unwrap(), &mut held);
        eprintln!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
}

fn obey(order: &str, held: &mut Vec<SharedBuffer>) -> Result<String, PoolError> {
    let (verb, numbers) = order.split_once(' ').unwrap_or((order, ""));
    let numbers: Vec<u64> = numbers
        .split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect();
    let bank = || SharedBank::inherited(backend());
    let runs = |bytes: &[u8]| {
        let runs = bytes
            .chunk_by(u8::eq)
            .map(|run| format!("{} x {}", run.len(), run[0]));
        Vec::from_iter(runs).join(", ")
    };
    Ok(match (verb, &numbers[..]) {
        ("take", []) => {
            let bank = bank()?;
            held.extend(iter::from_fn(|| bank.take().ok()));
            held.iter_mut().for_each(|buffer| buffer.fill(0xee));
            held.len().to_string()
        }
        ("return", []) => held.drain(..).count().to_string(),
        ("send", &[rank, stamp]) => {
            let mut buffer = bank()?.take()?;
            buffer.fill(stamp as u8);
            buffer.send_to(rank as u32)?.0.to_string()
        }
        ("open", &[handle]) => runs(&bank()?.open(BufferHandle(handle))?),
        ("map-at-once", []) => {
            let sim = four_nodes(|_| ());
            let map = || SharedBank::inherited(Arc::new(sim.clone())).unwrap();
            // All are kept, so that each has an address of its own.
            let _banks = thread::scope(|scope| {
                let threads = [(); 8].map(|()| scope.spawn(|| [(); 10].map(|()| map())));
                threads.map(|thread| thread.join().unwrap())
            });
            let binds = sim.take_calls().into_iter();
            let binds = binds.filter(|logged| logged.call == Call::BindRange);
            let mut mappings = Vec::from_iter(binds.map(|logged| {
                let (address, _) = logged.arguments.split_once('+').unwrap();
                address.to_owned()
            }));
            mappings.dedup();
            format!("{} turns", mappings.len())
        }
        ("churn", &[stamp, count]) => {
            let bank = bank()?;
            for mut buffer in iter::repeat_with(|| bank.take())
                .flatten()
                .take(count as usize)
            {
                buffer.fill(stamp as u8);
                thread::yield_now();
                assert!(buffer.iter().all(|&byte| byte == stamp as u8));
            }
            "intact".into()
        }
        (_, &[len, stamp]) => {
            let replica = SharedReplica::inherited(backend(), len as usize, |bytes| {
                assert!(bytes.iter().all(|&byte| byte == 0));
                bytes.fill(stamp as u8);
                match verb {
                    "hang" => eprintln!("filling"),
                    "fork" => {
                        fork_a_sleeper();
                        return Ok(());
                    }
                    "fail" => return Err(PoolError::Invalid("no weights")),
                    _ => return Ok(()),
                }
                loop {
                    thread::park();
                }
            })?;
            runs(&replica)
        }
        _ => panic!("{order}"),
    })
}

/// Leaves a child that never execs, and that ends when the test stops giving orders.
#[allow(unsafe_code)]
fn fork_a_sleeper() {
    use nix::libc::{_exit, fork, poll, pollfd};

    let mut orders = pollfd {
        fd: 0,
        events: 0,
        revents: 0,
    };
    // SAFETY: the child makes two system calls, and the first is given one live entry.
    unsafe {
        match fork() {
            0 => _exit(poll(&raw mut orders, 1, -1)),
            child => assert!(child > 0),
        }
    }
}

/// Four tasks, of which 0 and 1 share node 0, and 2 and 3 node 1. A bank has four buffers.
struct Job(Plan, SharedMemory);

fn planned() -> Plan {
    let mut banks = BankSpec::default();
    (banks.count, banks.buffers) = (Some(1), Some(4));
    let replicas = ArenaSpec::new(ByteSize::mib(2)).per(ArenaScope::Replica);
    let mut job = JobSpec::tasks(4).cpus(1).arenas(replicas);
    (job.banks, job.within) = (Some(banks), Some("0-3".parse().unwrap()));
    plan(&backend().topology(Devices::Skip).unwrap(), &job).unwrap()
}

impl Job {
    fn new() -> Self {
        let plan = planned();
        let shared = SharedMemory::new(backend(), &plan, 0).unwrap();
        Self(plan, shared)
    }

    fn start(&self, rank: usize) -> Task {
        let mut command = Command::new(env::current_exe().unwrap());
        self.1.pass_to(&mut command, &self.0.tasks[rank]).unwrap();
        Task::start(command)
    }
}

/// Dropping it sends SIGKILL.
struct Task(Child, BufReader<ChildStderr>);

impl Task {
    fn start(mut command: Command) -> Self {
        command
            .args(["--exact", "processes::a_task", "--nocapture"])
            .env(SERVE, "");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stderr.take().unwrap());
        Self(child, answers)
    }

    fn tell(&mut self, order: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{order}").unwrap();
    }

    fn answer(&mut self) -> String {
        (&mut self.1).lines().next().unwrap().unwrap()
    }

    fn ask(&mut self, order: &str) -> String {
        self.tell(order);
        self.answer()
    }

    /// Its descriptors of shared files with this name.
    fn files(&self, name: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(format!("/proc/{}/fd", self.0.id()))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let is_named = |path: &PathBuf| {
            fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains(name))
        };
        paths.filter(is_named).collect()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// A fork in another test keeps a copy of every descriptor until it execs, and so a dead task's lock.
fn alone() -> impl Drop {
    static FORKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    FORKING
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

const STALE: &str = "the handle opens no buffer";

#[test]
fn a_buffer_passes_within_its_group_and_nowhere_else() {
    let (_alone, job) = (alone(), Job::new());
    let [mut first, mut second, mut stranger] = [0, 1, 2].map(|rank| job.start(rank));
    assert_eq!(
        [
            first.files("pinfold-bank").len(),
            first.files("pinfold-replica").len()
        ],
        [1, 1]
    );
    let open = format!("open {}", first.ask("send 1 7"));
    assert!(stranger.ask("send 3 9").parse::<u64>().is_ok());
    assert!(stranger.ask(&open).starts_with(STALE));
    assert!(first.ask("send 2 7").contains("its own group"));
    assert_eq!(first.ask("take"), "3");
    assert_eq!(
        second.ask("send 0 1"),
        "all 4 buffers of the bank are taken"
    );
    assert_eq!(second.ask(&open), "4096 x 7");
    for order in [&open, "open 0", "open 4", "open 18446744073709551615"] {
        assert!(second.ask(order).starts_with(STALE));
    }
    first.ask("return");
    assert_eq!(second.ask("take"), "4");
}

/// The policy belongs to the file, so one member's calls would change what another reads back.
#[test]
fn members_set_the_banks_policy_one_at_a_time() {
    let (_alone, job) = (alone(), Job::new());
    assert_eq!(job.start(0).ask("map-at-once"), "80 turns");
}

#[test]
fn a_handle_with_any_bit_flipped_opens_no_other_message() {
    let (_alone, job) = (alone(), Job::new());
    let mut task = job.start(0);
    let handles = [1, 2, 3, 4].map(|stamp| task.ask(&format!("send 0 {stamp}")));
    for (handle, stamp) in handles.iter().zip(1..) {
        let handle: u64 = handle.parse().unwrap();
        for damaged in (0..64).map(|bit| handle ^ 1 << bit) {
            assert!(task.ask(&format!("open {damaged}")).starts_with(STALE));
        }
        assert_eq!(
            task.ask(&format!("open {handle}")),
            format!("4096 x {stamp}")
        );
    }
}

#[test]
fn a_message_outlives_its_sender_and_waits_for_a_task_that_has_not_started() {
    let (_alone, job) = (alone(), Job::new());
    let open = format!("open {}", job.start(0).ask("send 1 7"));
    assert_eq!(job.start(0).ask("take"), "3");
    assert_eq!(job.start(1).ask(&open), "4096 x 7");
}

#[test]
fn what_a_killed_member_held_or_was_sent_comes_back() {
    let (_alone, job) = (alone(), Job::new());
    let [mut survivor, mut victim] = [0, 1].map(|rank| job.start(rank));
    drop(job);
    let open = format!("open {}", survivor.ask("send 1 7"));
    assert_eq!([victim.ask("take"), survivor.ask("take")], ["3", "0"]);
    drop(victim);
    assert_eq!(survivor.ask("take"), "4");
    assert!(survivor.ask(&open).starts_with(STALE));
}

#[test]
fn members_that_are_killed_at_any_moment_leave_the_bank_whole() {
    let (_alone, job) = (alone(), Job::new());
    let mut survivor = job.start(0);
    for _ in 0..10 {
        let mut victim = job.start(1);
        assert_eq!(victim.ask("churn 2 1"), "intact");
        victim.tell("churn 2 1000000000");
        assert_eq!(survivor.ask("churn 1 30"), "intact");
    }
    assert_eq!(survivor.ask("take"), "4");
}

#[test]
fn a_damaged_bank_leads_no_member_outside_it() {
    let (_alone, job) = (alone(), Job::new());
    let mut task = job.start(0);
    let file = File::options()
        .write(true)
        .open(&task.files("pinfold-bank")[0])
        .unwrap();
    assert!(file.set_len(0).is_err());
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    for seed in 0..10 {
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        file.write_all_at(&bytes, 0).unwrap();
        assert_eq!([task.ask("take"), task.ask("return")], ["4", "4"]);
    }
}

#[test]
fn a_task_whose_descriptors_were_closed_is_told_so() {
    let (_alone, job) = (alone(), Job::new());
    let [mut passed, mut command] = [(); 2].map(|()| Command::new(env::current_exe().unwrap()));
    job.1.pass_to(&mut passed, &job.0.tasks[0]).unwrap();
    command.envs(
        passed
            .get_envs()
            .map(|(name, value)| (name, value.unwrap())),
    );
    let mut task = Task::start(command);
    assert!(task.files("pinfold-").is_empty());
    assert!(
        task.ask("take").contains("has closed it") && task.ask("map 1 1").contains("has closed it")
    );
}

#[test]
fn a_wrapper_script_may_redirect_every_descriptor_that_a_shell_can_name() {
    let (_alone, job) = (alone(), Job::new());
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$0" "$@" 3>&1 4>&1 5>&1 6>&1 7>&1 8>&1 9>&1"#]);
    command.arg(env::current_exe().unwrap());
    job.1.pass_to(&mut command, &job.0.tasks[0]).unwrap();
    let mut task = Task::start(command);
    assert_eq!([task.ask("take"), task.ask("map 3 1")], ["4", "3 x 1"]);
}

#[test]
fn banks_that_cannot_be_bound_are_refused_before_any_task_starts() {
    let sim = four_nodes(|_| ());
    sim.inject(SimFault::FailEvery(Call::BindRange, Errno::EPERM));
    let error = SharedMemory::new(Arc::new(sim), &planned(), 0).unwrap_err();
    assert!(error.to_string().contains("mbind"), "{error}");
}

#[test]
fn each_node_fills_its_replica_once_and_nobody_can_change_it() {
    let (_alone, job) = (alone(), Job::new());
    let mut tasks = [0, 1, 2, 3].map(|rank| job.start(rank));
    for (task, stamp) in tasks.iter_mut().zip(1..) {
        task.tell(&format!("map 100000 {stamp}"));
    }
    let copies = tasks.each_mut().map(Task::answer);
    assert!(
        copies[0] == copies[1] && ["100000 x 1", "100000 x 2"].contains(&&*copies[0]),
        "{copies:?}"
    );
    assert!(
        copies[2] == copies[3] && ["100000 x 3", "100000 x 4"].contains(&&*copies[2]),
        "{copies:?}"
    );

    let file = File::options()
        .write(true)
        .open(&tasks[0].files("pinfold-replica")[0])
        .unwrap();
    assert!(file.write_at(&[9], 0).is_err() && file.set_len(0).is_err());
    assert!(tasks[1].ask("map 100001 1").contains("another length"));
}

#[test]
fn a_child_of_the_filler_keeps_neither_the_seal_nor_the_lock_from_a_replica() {
    let (_alone, job) = (alone(), Job::new());
    let [mut filler, mut other] = [0, 1].map(|rank| job.start(rank));
    assert_eq!(filler.ask("fork 5000 1"), "5000 x 1");
    assert_eq!(other.ask("map 5000 2"), "5000 x 1");
}

#[test]
fn a_replica_whose_filler_fails_or_is_killed_is_filled_by_the_next() {
    let (_alone, job) = (alone(), Job::new());
    let [mut victim, mut survivor, mut other] = [0, 1, 2].map(|rank| job.start(rank));
    assert_eq!(
        survivor.ask("map 2097152 1"),
        "the replica needs 2MiB, and the job's arena on each node has 1MiB"
    );
    assert_eq!(survivor.ask("fail 5000 1"), "no weights");
    assert_eq!(victim.ask("hang 5000 2"), "filling");
    survivor.tell("map 5000 3");
    assert_eq!(other.ask("map 0 1"), "");
    drop(victim);
    assert_eq!(survivor.answer(), "5000 x 3");
}
