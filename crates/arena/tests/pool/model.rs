//! Any sequence of calls against a list of live blocks, and how much stays usable.

use std::ops::Range;

use pinfold_placement::{ArenaSpec, ByteSize};
use pinfold_topo_model::NodeId;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{Block, KIB, MIB, assert_whole, move_to, simulated};

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        shape: (usize, usize),
        copies: usize,
    },
    Resize(Index, (usize, usize)),
    Free(Index, usize),
    MoveTo(u32),
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let near_a_power =
        (0..21_u32, 0..3_usize).prop_map(|(bits, more)| (1_usize << bits) + more - 1);
    let size = prop_oneof![0..600_usize, 0..70 * KIB, 0..MIB, near_a_power];
    let align = prop_oneof![4 => 0..5_u32, 2 => 5..13_u32, 1 => 13..20_u32]
        .prop_map(|bits| 1_usize << bits);
    let shape = (size, align);
    let copies = prop_oneof![3 => Just(1), 1 => 1..80_usize];
    prop_oneof![
        8 => (shape.clone(), copies.clone()).prop_map(|(shape, copies)| Step::Allocate { shape, copies }),
        4 => (any::<Index>(), shape).prop_map(|(block, shape)| Step::Resize(block, shape)),
        8 => (any::<Index>(), copies).prop_map(|(block, count)| Step::Free(block, count)),
        2 => (0..8_u32).prop_map(Step::MoveTo),
        1 => Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    /// A block checks its own alignment and contents.
    #[test]
    fn blocks_never_overlap_keep_their_bytes_and_all_come_back(
        mib in prop::sample::select(&[1, 3, 8, 24][..]),
        strict in prop::bool::weighted(0.2),
        steps in prop::collection::vec(step(), 0..100),
    ) {
        let mut spec = ArenaSpec::new(ByteSize::mib(mib));
        (spec.strict, spec.min_shard) = (strict, Some(ByteSize::mib(1)));
        let (sim, pool) = simulated(spec);
        let (mut live, mut node) = (Vec::<Block>::new(), NodeId(0));
        for (step, stamp) in steps.into_iter().zip(1..) {
            match step {
                Step::Allocate { shape: (size, align), copies } => for _ in 0..copies {
                    let spills = pool.usage().spills;
                    let Some(block) = Block::new(&pool, size, align, stamp) else { break };
                    let home = pool.node_of(block.addresses().start as *const u8);
                    let spilled = size > 0 && home != Some(node);
                    prop_assert_eq!(pool.usage().spills - spills, u64::from(spilled));
                    prop_assert!(!(strict && spilled));
                    live.push(block);
                },
                Step::Resize(block, (size, align)) if !live.is_empty() => {
                    block.get_mut(&mut live).resize(size, align);
                }
                Step::Free(first, count) if !live.is_empty() => {
                    let first = first.index(live.len());
                    live.drain(first..live.len().min(first + count));
                }
                Step::MoveTo(cpu) => {
                    move_to(&sim, cpu);
                    node = NodeId(cpu / 2);
                }
                Step::Trim => drop(pool.trim()),
                Step::Resize(..) | Step::Free(..) => {}
            }

            let mut ranges: Vec<_> = live.iter().map(Block::addresses).filter(|range| !range.is_empty()).collect();
            ranges.sort_by_key(|range| range.start);
            prop_assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for range in &ranges {
                let [first, last] = [range.start, range.end - 1].map(|byte| pool.arena_of(byte as *const u8));
                prop_assert!(first.is_some() && first == last);
            }
            let (held, usage) = (ranges.iter().map(Range::len).sum::<usize>() as u64, pool.usage());
            prop_assert!(held <= usage.used && usage.used <= usage.bytes && usage.bytes == mib << 20);
        }
        live.clear();
        assert_whole(&pool);
    }
}
