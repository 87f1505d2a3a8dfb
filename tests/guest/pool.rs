//! The pool on a real kernel with four nodes, which says through `move_pages` where each page is.

use std::alloc::GlobalAlloc;
use std::fs;
use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, iter, thread};

use pinfold::job::{ArenaScope, HugePageChoice};
use pinfold::kernel::{Paging, Region};
use pinfold::plan::Layout;
use pinfold::{
    ArenaSpec, Backend, Bank, BankSpec, Buffer, ByteSize, CpuId, Devices, GlobalPool, JobSpec,
    Linux, NodeId, NodeSet, Place, Placement, Pool, PoolError,
};

use crate::backend::{rerun, role};
use crate::support::{Finish, eventually, pinfold, within};

const MIB: usize = 1 << 20;

fn spec(mib: u64) -> ArenaSpec {
    ArenaSpec::new(ByteSize::mib(mib))
}

fn layout(job: JobSpec) -> Layout {
    let machine = Linux::new().topology(Devices::Skip).unwrap();
    pinfold::plan(&machine, &job).unwrap().layouts.remove(0)
}

fn make(layout: &Layout) -> Result<Pool, PoolError> {
    Pool::with_layout(Arc::new(Linux::new()), layout)
}

/// The nodes of all pages of some bytes that have been written.
fn nodes_of(bytes: &[u8]) -> String {
    let offset = bytes.as_ptr().addr() % 4096;
    let region = Region::new(bytes.as_ptr().addr() - offset, offset + bytes.len());
    let pages = Linux::new().locate(region).unwrap();
    pages
        .into_iter()
        .map(Option::unwrap)
        .collect::<NodeSet>()
        .to_string()
}

/// Runs on the CPUs of a node, with no memory policy.
fn on_cpus_of<T: Send>(node: u32, work: impl FnOnce() -> T + Send) -> T {
    let cpus = format!("{}-{}", 4 * node, 4 * node + 3).parse().unwrap();
    let placed = || {
        pinfold::place_thread(Placement::new().cpus(cpus)).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(placed).join().unwrap())
}

fn blocks(pool: &Pool) -> Vec<Buffer> {
    let sizes = [24, 700, 4096, 50_000, 200_000, MIB];
    sizes
        .repeat(2)
        .into_iter()
        .map(|size| pool.buffer(size).unwrap())
        .collect()
}

/// The node of each 2 MiB block that a pool gives until it refuses.
fn drain(pool: &Pool) -> String {
    let buffers: Vec<_> = iter::from_fn(|| pool.buffer(2 * MIB).ok()).collect();
    buffers.iter().map(|buffer| nodes_of(buffer)).collect()
}

#[test]
fn every_page_is_on_the_planned_node_whoever_touches_it() {
    let transparent = spec(16).huge_pages(HugePageChoice::Transparent);
    for spec in [
        spec(16),
        spec(16).prefault(),
        spec(16).strict(),
        transparent,
    ] {
        let pool = pinfold::pool(spec).unwrap();
        for node in 0..4 {
            let there = pool.on(NodeId(node)).unwrap();
            for (toucher, pool) in [(3 - node, &there), (node, &pool)] {
                for block in on_cpus_of(toucher, || blocks(pool)) {
                    assert_eq!(nodes_of(&block), node.to_string());
                    assert_eq!(pool.node_of(block.as_ptr()), Some(NodeId(node)));
                }
            }
        }
    }
}

#[test]
fn a_full_node_spills_to_the_nearest_and_a_strict_one_refuses() {
    let pool = pinfold::pool(spec(16)).unwrap();
    assert_eq!(on_cpus_of(3, || drain(&pool)), "33220011");
    assert_eq!(pool.usage_on(NodeId(3)).spills, 6);

    let strict = pinfold::pool(spec(16).strict()).unwrap();
    assert_eq!(on_cpus_of(3, || drain(&strict)), "33");
}

#[test]
fn trimmed_pages_go_to_the_system_and_come_back_on_their_node() {
    let pool = pinfold::pool(spec(16)).unwrap().on(NodeId(2)).unwrap();
    let region = Region::new(pool.buffer(4 * MIB).unwrap().as_ptr().addr(), 4 * MIB);
    pool.trim();
    assert!(
        Linux::new()
            .locate(region)
            .unwrap()
            .iter()
            .all(Option::is_none)
    );
    assert_eq!(on_cpus_of(0, || drain(&pool)), "22");
}

#[test]
fn interleaved_arenas_banks_and_lone_buffers_are_where_they_should_be() {
    let pool = pinfold::pool(spec(16).per(ArenaScope::Interleave)).unwrap();
    assert_eq!(nodes_of(&pool.buffer(16 * MIB).unwrap()), "0-3");

    let mut job = JobSpec::tasks(8);
    job.banks = Some(BankSpec::default());
    let banks = Bank::of_layout(Arc::new(Linux::new()), &layout(job)).unwrap();
    let nodes: String = banks
        .iter()
        .map(|bank| nodes_of(&bank.take().unwrap()))
        .collect();
    assert_eq!(nodes, "0123");

    assert_eq!(nodes_of(&pinfold::buffer_on(NodeId(3), MIB).unwrap()), "3");
}

#[test]
fn any_number_of_blocks_takes_a_mapping_for_each_arena() {
    let pool = pinfold::pool(spec(16)).unwrap();
    let _slabs: Vec<_> = (0..38_912).map(|_| pool.buffer(16).unwrap()).collect();
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert_eq!(maps.matches(" prefer").count(), 4, "{maps}");
}

#[test]
fn a_short_node_is_an_error_and_no_kill() {
    let mut layout = layout(JobSpec::tasks(1).cpus(1).arenas(spec(16).strict()));
    layout.arenas[0].bytes = 512 << 20;
    assert!(matches!(
        make(&layout),
        Err(PoolError::NodeShort {
            node: NodeId(0),
            ..
        })
    ));
}

fn reserve(node: u32, pages: u32) {
    let pool = format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB");
    fs::write(format!("{pool}/nr_hugepages"), pages.to_string()).unwrap();
}

#[test]
fn huge_pages_come_from_the_planned_pool_and_a_short_one_is_an_error() {
    reserve(1, 2);
    reserve(2, 4);
    let huge = spec(12).huge_pages(HugePageChoice::Reserved(ByteSize::mib(2)));
    let layout = layout(JobSpec::tasks(1).arenas(huge));
    let nodes = make(&layout).map(|pool| on_cpus_of(3, || drain(&pool)));
    reserve(1, 1);
    let short = make(&layout);
    (1..=2).for_each(|node| reserve(node, 0));
    assert_eq!(nodes.unwrap(), "222211");
    assert!(matches!(
        short,
        Err(PoolError::NodeShort {
            node: NodeId(1),
            ..
        })
    ));
}

/// A forked child shares the pages until it execs, so a write would need a copy of one.
#[test]
fn huge_pages_can_be_written_while_placed_children_start() {
    if role().is_none() {
        reserve(0, 2);
        let writer = rerun(&[], "writer").output().unwrap();
        reserve(0, 0);
        return assert!(writer.status.success(), "{}: {writer:?}", writer.status);
    }
    let huge = spec(4).huge_pages(HugePageChoice::Reserved(ByteSize::mib(2)));
    let pool = make(&layout(JobSpec::tasks(1).cpus(1).arenas(huge))).unwrap();
    let mut buffer = pool.buffer(4 * MIB).unwrap();
    let starter = thread::spawn(|| {
        for _ in 0..10 {
            let placement = Placement::new().cpus("8".parse().unwrap());
            let child = Linux::new().spawn(placement, Command::new("true"));
            assert!(child.unwrap().wait().unwrap().success());
        }
    });
    while !starter.is_finished() {
        black_box(&mut buffer)[0] ^= 1;
    }
    starter.join().unwrap();
}

/// Alone, it checks that there is no layout. The tests below start it with one.
#[test]
fn a_task() {
    if env::var_os("PINFOLD_RANK").is_none() {
        return assert!(
            pinfold::task_pool()
                .unwrap_err()
                .to_string()
                .contains("--arenas")
        );
    }
    match pinfold::task_pool() {
        Ok(pool) => println!("\nnodes {}.", drain(&pool)),
        Err(error) => println!("\n{error}."),
    }
}

fn run_tasks(flags: &str) -> Command {
    run_test(flags, "pool::a_task")
}

fn run_test(flags: &str, test: &str) -> Command {
    let mut command = pinfold(["run"].into_iter().chain(flags.split(' ')));
    command.arg("--").arg(env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]);
    command
}

#[test]
fn tasks_of_run_get_their_own_parts() {
    let output = run_tasks("-n 2 --within 8-15 --arenas 8M").succeeds();
    assert!(
        output.contains("nodes 22.") && output.contains("nodes 33."),
        "{output}"
    );
}

/// Alone, it checks that nothing is shared. The tests below start it as a task, which moves to node
/// 0 before it touches a page and then says where its shared pages are.
#[test]
fn a_task_that_shares() {
    let Ok(rank) = env::var("PINFOLD_RANK") else {
        return assert!(pinfold::task_bank().is_err());
    };
    let (bank, weights) = on_cpus_of(0, || {
        let weights = pinfold::task_replica(3 * MIB, |bytes| {
            bytes.fill(rank.parse().unwrap());
            Ok::<_, PoolError>(())
        });
        (pinfold::task_bank().unwrap(), weights.unwrap())
    });
    let buffer = bank.take().unwrap();
    let is_of_group = weights
        .iter()
        .step_by(4096)
        .all(|&filler| bank.tasks().contains(&filler.into()));
    assert!(is_of_group);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let inode = |name| {
        maps.lines()
            .find(|line| line.contains(name))?
            .split_whitespace()
            .nth(4)
    };
    let files = ["pinfold-bank", "pinfold-replica"].map(|name| inode(name).unwrap());
    println!(
        "\nshares {} {} {files:?}",
        nodes_of(&buffer),
        nodes_of(&weights)
    );
    if env::var_os("LINGER").is_some() {
        thread::sleep(Duration::from_secs(600));
    }
}

const SHARING: &str = "-n 4 --within 8-15 --banks --arenas 8M --arena-per replica";

#[test]
fn shared_pages_are_on_their_groups_node_whoever_touches_them() {
    (2..=3).for_each(|node| reserve(node, 2));
    let outcomes = ["", " --arena-strict", " --arena-huge-pages 2M"]
        .map(|more| run_test(&format!("{SHARING}{more}"), "pool::a_task_that_shares").outcome());
    (2..=3).for_each(|node| reserve(node, 0));
    for outcome in outcomes {
        let mut lines: Vec<_> = outcome
            .stdout
            .lines()
            .filter(|line| line.starts_with("shares"))
            .collect();
        lines.sort_unstable();
        assert!(outcome.status == Some(0) && lines.len() == 4, "{outcome:?}");
        assert!(
            lines[0] == lines[1] && lines[0].starts_with("shares 2 2 "),
            "{lines:?}"
        );
        assert!(
            lines[2] == lines[3] && lines[2].starts_with("shares 3 3 "),
            "{lines:?}"
        );
    }
}

#[test]
fn nothing_shared_outlasts_a_killed_job() {
    let shared_mib = || {
        // The kernel sums up each CPU's counts only now and then.
        fs::write("/proc/sys/vm/stat_refresh", "").unwrap();
        let meminfo = fs::read_to_string("/sys/devices/system/node/node2/meminfo").unwrap();
        let kib = meminfo
            .split_whitespace()
            .skip_while(|&word| word != "Shmem:")
            .nth(1);
        kib.unwrap().parse::<u64>().unwrap() / 1024
    };
    let before = shared_mib();
    let mut command = run_test(
        &format!("{SHARING} --bank-buffer-size 1M"),
        "pool::a_task_that_shares",
    );
    let mut job = command
        .env("LINGER", "")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(job.stdout.take().unwrap()).lines();
    let started = lines
        .filter(|line| line.as_ref().unwrap().starts_with("shares"))
        .take(4)
        .count();
    let during = shared_mib();
    job.kill().and_then(|()| job.wait()).unwrap();
    // One bank of 32 MiB and one replica of 3 MiB, for two tasks.
    assert!(
        started == 4 && (before + 33..before + 40).contains(&during),
        "{before}, then {during}"
    );
    eventually("the shared pages are free", || shared_mib() <= before + 2);
}

#[test]
fn a_global_pool_serves_each_thread_on_its_node() {
    static GLOBAL: GlobalPool = GlobalPool::new();
    // Its mappings last as long as the process, and another test counts those.
    if role().is_none() {
        let output = rerun(&[], "allocator").succeeds();
        return assert!(output.contains("1 passed"), "{output}");
    }
    GLOBAL.set(pinfold::pool(spec(16)).unwrap()).unwrap();
    let layout = std::alloc::Layout::new::<[u8; 100]>();
    // One thread visits each node, and frees there what the next allocation must not get.
    let visit = |node: u32| {
        pinfold::place_thread(Placement::new().cpus(CpuId(4 * node).into())).unwrap();
        #[allow(unsafe_code)]
        // SAFETY: the block is not empty, and is read only while it lives.
        unsafe {
            let block = GLOBAL.alloc_zeroed(layout);
            let nodes = nodes_of(std::slice::from_raw_parts(block, layout.size()));
            GLOBAL.dealloc(block, layout);
            nodes
        }
    };
    assert_eq!(
        on_cpus_of(0, || [0, 3, 1, 3, 2].map(visit).concat()),
        "03132"
    );
}

#[test]
fn prefaulting_up_to_a_cgroups_limit_is_an_error_and_no_kill() {
    let unified = fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap();
    let (group, limit) = if unified {
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
        ("/sys/fs/cgroup/pool", "memory.max")
    } else {
        ("/sys/fs/cgroup/memory/pool", "memory.limit_in_bytes")
    };
    fs::create_dir(group).unwrap();
    fs::write(format!("{group}/{limit}"), "64M").unwrap();
    // Half of the limit goes to memory that cannot be reclaimed.
    let setup = format!(
        "echo $$ >{group}/cgroup.procs; mount -t tmpfs none /mnt; head -c 32M /dev/zero >/mnt/held"
    );
    let outcome = within(
        &setup,
        &run_tasks("-n 1 -c 1 --arenas 40M --arena-prefault"),
    )
    .outcome();
    Command::new("umount").arg("/mnt").succeeds();
    fs::remove_dir(group).unwrap();
    assert!(
        outcome
            .stdout
            .contains("need 40MiB, and the cgroup leaves them"),
        "{outcome:?}"
    );
}
