//! The safe types that own blocks: collections, buffers, replicas and banks.

use std::cell::RefCell;
use std::iter;
use std::sync::Arc;
use std::thread;

use pinfold_arena::allocator_api2::{boxed::Box, vec};
use pinfold_arena::{Bank, BankCounts, Buffer, PoolError, Replicated};
use pinfold_backend::Backend;
use pinfold_backend::kernel::{Paging, Region};
use pinfold_placement::{BankSpec, ByteSize, JobSpec, plan};
use pinfold_topo_model::{Devices, NodeId};

use crate::support::{KIB, MIB, assert_whole, four_nodes, move_to, simulated};

#[test]
fn collections_grow_shrink_and_fail_as_values() {
    let (_, pool) = simulated(ByteSize::mib(16));
    let mut numbers = vec::Vec::new_in(&pool);
    (0..400_000_u64).for_each(|number| numbers.push(number));
    assert!(numbers.try_reserve(MIB).is_err());
    numbers.truncate(10);
    numbers.shrink_to_fit();
    let sum = Box::new_in(numbers.iter().sum::<u64>(), pool.clone());
    assert_eq!((*sum, pool.arena_of(&*sum)), (45, Some(0)));
    drop((numbers, sum, Box::new_in((), &pool)));
    assert_whole(&pool);
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_zeroed_buffer_takes_no_pages_unless_the_pool_is_prefaulted() {
    use std::os::unix::fs::FileExt;

    use pinfold_placement::ArenaSpec;

    const LEN: usize = (33 << 20) + 100;
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    let page = page.unwrap().unwrap() as usize;
    // The top bit of a page's entry says that it is resident.
    let is_resident = |address: *const u8| {
        let (map, mut entry) = (std::fs::File::open("/proc/self/pagemap").unwrap(), [0; 8]);
        let offset = address.addr() / page * 8;
        map.read_exact_at(&mut entry, offset as u64).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    };
    for prefault in [false, true] {
        let mut spec = ArenaSpec::new(ByteSize::mib(4 * 34));
        spec.prefault = prefault;
        let (_, pool) = simulated(spec);
        pool.buffer(LEN).unwrap().fill(0xff);
        let buffer = pool.buffer(LEN).unwrap();
        assert_eq!(is_resident(&raw const buffer[LEN / 2]), prefault);
        assert!(*buffer == *std::vec![0; LEN]);
    }
}

#[test]
fn a_buffer_is_zero_and_has_any_alignment() {
    let (_, pool) = simulated(ByteSize::mib(64));
    for align in (0..=22).map(|bits| 1 << bits) {
        for len in [0, 1, 100, 5000, 300_000] {
            let mut buffer = pool.aligned_buffer(len, align).unwrap();
            assert_eq!(buffer.as_ptr().addr() % align, 0);
            assert!(*buffer == *std::vec![0; len]);
            buffer.fill(0xff);
        }
    }
    assert!(matches!(
        pool.aligned_buffer(1, 48),
        Err(PoolError::Invalid(_))
    ));
    assert!(matches!(
        pool.aligned_buffer(1, 1 << (usize::BITS - 2)),
        Err(PoolError::Exhausted { .. })
    ));
}

#[test]
fn a_thread_may_outlive_one_pool_and_free_another_as_it_ends() {
    thread_local!(static KEPT: RefCell<Option<Buffer>> = const { RefCell::new(None) });
    let worker = thread::spawn(|| {
        drop(simulated(ByteSize::mib(4)).1.buffer(64));
        let (sim, pool) = simulated(ByteSize::mib(4));
        KEPT.set(Some(pool.buffer(64).unwrap()));
        drop(pool);
        KEPT.with_borrow_mut(|kept| kept.as_mut().unwrap().fill(1));
        assert!(sim.state().contains("range"));
        sim
    });
    assert!(!worker.join().unwrap().state().contains("range"));
}

#[test]
fn a_reader_gets_the_replica_on_its_node() {
    let (sim, pool) = simulated(ByteSize::mib(4));
    let table = Replicated::new(&pool, |node| {
        let mut copy = node.buffer(KIB)?;
        copy.fill(7);
        Ok(copy)
    });
    let table = table.unwrap();
    for cpu in 0..8 {
        move_to(&sim, cpu);
        let nodes = [pool.node_of(&*table), pool.node_of(table.as_ptr())];
        assert_eq!((table[9], nodes), (7, [Some(NodeId(cpu / 2)); 2]));
    }
    let too_large = Replicated::new(&pool, |node| node.buffer(MIB));
    assert!(matches!(too_large, Err(PoolError::Exhausted { .. })));
}

#[test]
fn a_bank_grows_by_steps_to_its_maximum() {
    let (_, pool) = simulated(ByteSize::mib(4));
    let bank = Bank::new(
        &pool,
        100,
        BankCounts {
            initial: 2,
            growth: 3,
            max: 7,
        },
    )
    .unwrap();
    let (mut taken, counts): (Vec<_>, Vec<_>) =
        iter::from_fn(|| Some((bank.take().ok()?, bank.count()))).unzip();
    assert_eq!(counts, [2, 2, 5, 5, 5, 7, 7]);
    assert!(matches!(
        bank.take(),
        Err(PoolError::BankEmpty { buffers: 7 })
    ));

    taken
        .iter_mut()
        .zip(0..)
        .for_each(|(buffer, stamp)| buffer.fill(stamp));
    for (buffer, stamp) in taken.iter().zip(0..) {
        assert_eq!(
            (&**buffer, buffer.as_ptr().addr() % 128),
            (&[stamp; 100][..], 0)
        );
    }
    thread::scope(|scope| drop(scope.spawn(|| taken.pop().map(drop))));
    assert_eq!(bank.take().unwrap()[0], 6);
    drop((bank, taken));
    assert_whole(&pool);
}

#[test]
fn a_bank_refuses_what_it_cannot_be() {
    let (_, pool) = simulated(ByteSize::mib(4));
    let bank = |len, initial, growth, max| {
        Bank::new(
            &pool,
            len,
            BankCounts {
                initial,
                growth,
                max,
            },
        )
    };
    for nonsense in [bank(0, 1, 1, 1), bank(1, 2, 1, 1), bank(1, 1, 0, 2)] {
        assert!(matches!(nonsense, Err(PoolError::Invalid(_))));
    }
    for too_large in [
        bank(usize::MAX, 1, 1, 1),
        bank(1, usize::MAX, 1, usize::MAX),
    ] {
        assert!(matches!(too_large, Err(PoolError::Exhausted { .. })));
    }
    assert!(matches!(
        bank(2 * MIB, 0, 2, 2).unwrap().take(),
        Err(PoolError::Exhausted { .. })
    ));
}

#[test]
fn planned_banks_lie_on_their_groups_nodes() {
    let sim = four_nodes(|_| ());
    let mut job = JobSpec::tasks(8);
    job.banks = Some(BankSpec::default());
    let plan = plan(&sim.topology(Devices::Skip).unwrap(), &job).unwrap();
    let banks = Bank::of_layout(Arc::new(sim.clone()), &plan.layouts[0]).unwrap();
    assert_eq!(banks.len(), 4);
    for (bank, node) in banks.iter().zip(0..) {
        let buffers: Vec<_> = iter::from_fn(|| bank.take().ok()).collect();
        assert_eq!((buffers.len(), bank.buffer_len()), (32, 4 * KIB));
        for buffer in buffers {
            let pages = sim.locate(Region::new(buffer.as_ptr().addr(), buffer.len()));
            assert_eq!(pages.unwrap(), [Some(NodeId(node))]);
        }
    }
}
