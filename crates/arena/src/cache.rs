//! Freed blocks that are kept for the next request of their class.

use std::ops::Range;
use std::thread;

use pinfold_topo_model::NodeId;
use try_lock::{Locked, TryLock};

use crate::class::Class;
use crate::route::Route;

/// The most blocks of one class that a CPU keeps.
const DEEPEST: usize = 64;

/// The addresses of free blocks of one class. Its capacity is its limit.
pub(crate) type Stack = Vec<usize>;

/// How many blocks of a class fit into `bytes`, as the limit of a stack.
pub(crate) fn depth(class: Class, bytes: usize) -> usize {
    (bytes / class.shape().size).min(DEEPEST)
}

/// The cache of one CPU, which holds only blocks of that CPU's home arena.
///
/// A thread may be preempted or moved at any time, so the stacks have a lock. It is hardly ever
/// contended, and whoever finds it taken goes past the cache. Since anyone can take it, the blocks
/// are never out of another thread's reach.
#[repr(align(128))]
pub(crate) struct Cache {
    stacks: TryLock<Stacks>,
    /// The home arena's addresses, node and index.
    pub(crate) addresses: Range<usize>,
    pub(crate) node: Option<NodeId>,
    pub(crate) home: usize,
    /// The shard that the CPU carves from, modulo an arena's number of them.
    pub(crate) shard: usize,
    pub(crate) route: Route,
}

/// A stack for each class, or none at all while the cache is closed. The fast paths fail on a
/// closed cache, so that the arena hears of it before it holds anything.
#[derive(Default)]
pub(crate) struct Stacks {
    open: Vec<Stack>,
    closed: Vec<Stack>,
}

impl Cache {
    pub(crate) fn new(
        addresses: Range<usize>,
        node: Option<NodeId>,
        home: usize,
        shard: usize,
        route: Route,
    ) -> Self {
        Self {
            stacks: TryLock::default(),
            addresses,
            node,
            home,
            shard,
            route,
        }
    }

    #[inline]
    pub(crate) fn pop(&self, class: Class) -> Option<usize> {
        self.stacks.try_lock()?.open.get_mut(class.0)?.pop()
    }

    /// Keeps a block of the home arena, if there is room.
    #[inline]
    pub(crate) fn push(&self, class: Class, address: usize) -> bool {
        let Some(mut stacks) = self.stacks.try_lock() else {
            return false;
        };
        let stack = stacks
            .open
            .get_mut(class.0)
            .filter(|stack| stack.len() < stack.capacity());
        stack.map(|stack| stack.push(address)).is_some()
    }

    pub(crate) fn try_lock(&self) -> Option<Locked<'_, Stacks>> {
        self.stacks.try_lock()
    }

    pub(crate) fn lock(&self) -> Locked<'_, Stacks> {
        loop {
            match self.stacks.try_lock() {
                Some(stacks) => return stacks,
                None => thread::yield_now(),
            }
        }
    }
}

impl Stacks {
    pub(crate) fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Opens the cache, and doubles the room in the stack of a class, up to `depth` blocks. A class
    /// that is seldom used so keeps few.
    pub(crate) fn open(&mut self, class: Class, depth: usize) -> &mut Stack {
        if !self.is_open() {
            self.open = std::mem::take(&mut self.closed);
            self.open.resize_with(Class::COUNT, Stack::new);
        }
        let stack = &mut self.open[class.0];
        let limit = (2 * stack.capacity()).max(1).min(depth);
        stack.reserve_exact(limit.saturating_sub(stack.len()));
        stack
    }

    /// Closes the cache. `empty` must empty each stack that it is given.
    pub(crate) fn close(&mut self, mut empty: impl FnMut(Class, &mut Stack)) {
        if self.is_open() {
            self.closed = std::mem::take(&mut self.open);
            let stacks = self
                .closed
                .iter_mut()
                .enumerate()
                .filter(|(_, stack)| !stack.is_empty());
            stacks.for_each(|(class, stack)| empty(Class(class), stack));
        }
    }

    pub(crate) fn footprint(&self) -> usize {
        let stacks = self.open.iter().enumerate();
        stacks
            .map(|(class, stack)| stack.len() * Class(class).shape().footprint())
            .sum()
    }
}
