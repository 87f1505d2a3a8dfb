//! The pool as the allocator of a whole program, which so needs a binary of its own.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::{env, thread};

use pinfold_arena::{GlobalPool, Pool, PoolError};
use pinfold_backend::Backend;
use pinfold_os_sim::Sim;
use pinfold_placement::{ArenaSpec, ByteSize, HugePageChoice, JobSpec, plan};
use pinfold_topo_model::{Devices, HugePages, Topology};

#[global_allocator]
static ALLOCATOR: GlobalPool = GlobalPool::new();

fn simulator() -> Arc<dyn Backend> {
    Arc::new(Sim::new("pack:2 numa:1 core:2 pu:1".parse().unwrap()))
}

/// A program can be given one pool, so each test goes on in a process of its own.
fn is_in_own_process() -> bool {
    if env::var_os("OWN_PROCESS").is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    let output = command.env("OWN_PROCESS", "").output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{output:?}"
    );
    false
}

fn serve_a_program(backend: Arc<dyn Backend>, spec: ArenaSpec) {
    let mut job = JobSpec::tasks(1).arenas(spec);
    // A container may deny binding.
    job.best_effort = true;
    let plan = plan(&backend.topology(Devices::Skip).unwrap(), &job).unwrap();
    let pool = Pool::with_layout(backend, &plan.layouts[0]).unwrap();
    let is_pooled = |bytes: &[u8]| pool.arena_of(bytes.as_ptr()).is_some();

    let (early, mut moving) = (vec![1_u8; 100], vec![2_u8; 100]);
    ALLOCATOR.set(pool.clone()).unwrap();
    assert!(ALLOCATOR.set(pool.clone()).is_err());
    assert!(!is_pooled(&early) && !is_pooled(&moving));
    drop(early);
    moving.resize(300_000, 2);
    assert!(is_pooled(&moving) && moving.iter().all(|&byte| byte == 2));
    drop(moving);
    assert!(vec![0_u8; 300_000].iter().all(|&byte| byte == 0));
    assert!(Vec::<u8>::new().try_reserve(33 << 20).is_err());

    let before = pool.usage().used;
    for _ in 0..3 {
        let (sender, maps) = channel::<BTreeMap<u32, String>>();
        thread::scope(|scope| {
            for sender in vec![sender; 4] {
                let map = || {
                    (0..1500)
                        .map(|key| (key, "x".repeat(key as usize + 1)))
                        .collect()
                };
                scope.spawn(move || sender.send(map()).unwrap());
            }
            for map in maps {
                pool.trim();
                assert!(pool.usage().used > 1 << 20);
                assert!(map.iter().all(
                    |(&key, text)| is_pooled(text.as_bytes()) && text.len() == key as usize + 1
                ));
            }
        });
    }
    assert!(pool.usage().used < before + (64 << 10));

    #[cfg(unix)]
    {
        use std::os::unix::process::CommandExt;

        // The closure makes it fork, and the child then reads its arguments from the heap.
        let mut command = Command::new("true");
        // SAFETY: it does nothing.
        unsafe { command.pre_exec(|| Ok(())) };
        assert!(command.status().unwrap().success());
    }
}

#[test]
fn it_serves_a_program_on_the_simulator() {
    if is_in_own_process() {
        serve_a_program(simulator(), ByteSize::mib(32).into());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn it_serves_a_program_on_this_machine_out_of_strict_arenas() {
    if is_in_own_process() {
        let spec = ArenaSpec::new(ByteSize::mib(32)).strict();
        serve_a_program(Arc::new(pinfold_os_linux::Linux::new()), spec);
    }
}

#[test]
fn only_a_panicking_thread_may_exceed_the_budget() {
    if is_in_own_process() {
        let pool = Pool::new(simulator(), ByteSize::mib(4)).unwrap();
        ALLOCATOR.set(pool.clone()).unwrap();
        // A new block, and one of the pool that grows.
        let can_exceed = || [vec![], vec![7_u8]].map(|mut it| it.try_reserve(8 << 20).is_ok());
        let (sender, in_the_hook) = channel();
        std::panic::set_hook(Box::new(move |_| sender.send(can_exceed()).unwrap()));
        assert!(std::panic::catch_unwind(|| panic!()).is_err());
        drop(std::panic::take_hook());
        assert_eq!(
            [in_the_hook.recv().unwrap(), can_exceed()],
            [[true; 2], [false; 2]]
        );
    }
}

#[test]
fn it_refuses_reserved_huge_pages_and_goes_on_with_the_system() {
    let mut facts = Topology::from_synthetic("numa:1(memory=1GiB) core:2 pu:1")
        .unwrap()
        .description();
    facts.nodes[0].huge_pages = vec![HugePages {
        page_bytes: 2 << 20,
        total: 2,
        free: 2,
    }];
    let spec =
        ArenaSpec::new(ByteSize::mib(4)).huge_pages(HugePageChoice::Reserved(ByteSize::mib(2)));
    let pool = Pool::new(Arc::new(Sim::new(Topology::new(facts).unwrap())), spec).unwrap();
    assert!(matches!(
        ALLOCATOR.set(pool.clone()),
        Err(PoolError::Invalid(_))
    ));
    assert_eq!(pool.arena_of(&*Box::new(1)), None);
}
