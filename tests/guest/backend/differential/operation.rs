//! Random operations, aimed at the edges: sets inside, across and outside what is allowed.

use std::ops::Range;

use fastrand::Rng;
use pinfold::MemoryPolicy::{Bind, FirstTouch, Interleave, Local, Prefer, Weighted};
use pinfold::kernel::Resident;
use pinfold::machine::{Id, IdSet};
use pinfold::plan::Memory;
use pinfold::{CpuSet, NodeSet};

use crate::backend::is_v2;

pub(super) const PAGES: usize = 2048;
pub(super) const CHILDREN: usize = 3;
/// Paths below the sandbox. The first is the sandbox itself.
pub(super) const GROUPS: [&str; 6] = ["", "a", "b", "a/x", "a/y", "a/x/z"];

/// A child by its slot, which may be empty, or else the caller.
pub(super) type ChildOrCaller = Option<usize>;

#[derive(Debug)]
pub(super) enum Operation {
    SetAffinity(ChildOrCaller, CpuSet),
    SetPolicy(Memory),
    PlaceThread(CpuSet, Memory, bool),
    PlaceProcess(usize, CpuSet, bool),
    Spawn(usize, CpuSet, Memory, bool),
    Kill(usize),
    Mkdir(&'static str),
    Rmdir(&'static str),
    Write(&'static str, &'static str, String),
    /// Moves the process to a cgroup, or to the root for `None`.
    Attach(ChildOrCaller, Option<&'static str>),
    /// These run on one CPU, as first touch depends on it.
    OnOneCpu(usize, Range<usize>, OnRange),
}

#[derive(Debug)]
pub(super) enum OnRange {
    Bind(Memory, Resident),
    Populate,
}

/// A random set of ids below `count`. One time in 16 it also has an id that the machine lacks.
fn ids<I: Id>(random: &mut Rng, count: u32) -> IdSet<I> {
    let first = random.u32(..count);
    let mut set: IdSet<I> = match random.u8(..16) {
        0 => IdSet::new(),
        1..=3 => (0..count).map(I::new).collect(),
        4..=6 => I::new(first).into(),
        7..=10 => (first..=random.u32(first..count)).map(I::new).collect(),
        _ => (0..count).filter(|_| random.bool()).map(I::new).collect(),
    };
    set.extend((random.u8(..16) == 0).then(|| I::new([count, 63, 64, 1023][random.usize(..4)])));
    set
}

pub(super) fn cpus(random: &mut Rng) -> CpuSet {
    ids(random, 16)
}

pub(super) fn nodes(random: &mut Rng) -> NodeSet {
    ids(random, 4)
}

pub(super) fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub(super) fn memory(random: &mut Rng) -> Memory {
    let policy = pick(
        random,
        &[
            FirstTouch, Local, Bind, Bind, Prefer, Prefer, Interleave, Weighted,
        ],
    );
    Memory {
        policy,
        nodes: nodes(random),
    }
}

fn setting(random: &mut Rng) -> (&'static str, String) {
    let controls = [
        "+cpuset",
        "+cpuset",
        "+cpuset",
        "+cpuset",
        "-cpuset",
        "+memory",
        "-memory",
        "+cpu -memory",
        "-cpu",
        "+none",
    ];
    match (random.u8(..10), is_v2()) {
        (0..=3, _) => ("cpuset.cpus", cpus(random).to_string()),
        (4..=6, _) => ("cpuset.mems", nodes(random).to_string()),
        (7..=8, true) => ("cgroup.subtree_control", pick(random, &controls).to_owned()),
        (_, true) => (
            "memory.max",
            pick(random, &["max", "4000000001", "8589934592", "much"]).to_owned(),
        ),
        (7, false) => ("cpuset.memory_migrate", random.u8(..2).to_string()),
        (_, false) => ("cgroup.clone_children", random.u8(..2).to_string()),
    }
}

fn on_range(random: &mut Rng) -> OnRange {
    match random.u8(..6) {
        0..=2 => {
            let memory = memory(random);
            // Interleaved pages are not moved, since the node that a moved page gets differs
            // between releases.
            let ways = if [Bind, Prefer, Local].contains(&memory.policy) {
                4
            } else {
                2
            };
            OnRange::Bind(
                memory,
                pick(
                    random,
                    &[
                        Resident::Leave,
                        Resident::Refuse,
                        Resident::Move,
                        Resident::MoveOrFail,
                    ][..ways],
                ),
            )
        }
        _ => OnRange::Populate,
    }
}

impl Operation {
    pub(super) fn random(random: &mut Rng) -> Self {
        let (slot, group, best_effort) = (
            random.usize(..CHILDREN),
            pick(random, &GROUPS),
            random.bool(),
        );
        let who = (random.u8(..3) > 0).then_some(slot);
        match random.u8(..100) {
            0..=9 => Self::SetAffinity(who, cpus(random)),
            10..=15 => Self::SetPolicy(memory(random)),
            16..=20 => Self::PlaceThread(cpus(random), memory(random), best_effort),
            21..=24 => Self::PlaceProcess(slot, cpus(random), best_effort),
            25..=27 => Self::Spawn(slot, cpus(random), memory(random), best_effort),
            28 => Self::Kill(slot),
            29..=35 => Self::Mkdir(group),
            36..=38 => Self::Rmdir(group),
            39..=68 => {
                let (file, text) = setting(random);
                Self::Write(group, file, text)
            }
            69..=80 => Self::Attach(who, (random.u8(..8) > 0).then_some(group)),
            _ => {
                let first = random.usize(..PAGES);
                Self::OnOneCpu(
                    random.usize(..16),
                    first..PAGES.min(first + random.usize(..48)),
                    on_range(random),
                )
            }
        }
    }
}
