//! Implements the orders of `distribute`: block, cyclic or fcyclic at each level.
//!
//! A [`Distributor`] is a tree with one layer for each level that the job names, and each of its
//! nodes does a round robin over its children. The solver uses it to choose slots, to pick CPUs and
//! to number ranks.

use std::collections::BTreeMap;
use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

use super::Context;
use super::assign_cpus::CpuPicker;
use crate::Order;

/// Whether a task takes its units from several domains in turn.
pub(super) fn interleaves(orders: &BTreeMap<Level, Order>) -> bool {
    orders.values().any(|&order| order == Order::Fcyclic)
}

/// A share's first CPU in logical order, which stands for its position.
pub(super) fn first_cpu(topology: &Topology, share: &CpuSet) -> CpuId {
    let first = share.iter().min_by_key(|&cpu| topology.position(cpu));
    first.unwrap_or(topology.order()[0])
}

/// Distributes a picker's units to tasks of the given sizes. The picker must have enough.
pub(super) fn distribute_units(
    orders: &BTreeMap<Level, Order>,
    mut picker: CpuPicker,
    sizes: impl Iterator<Item = usize>,
) -> Vec<CpuSet> {
    let bin = |core| (picker.cores.first(core), picker.units(core));
    let bins: Vec<Bin> = (0..picker.cores.runs.len()).map(bin).collect();
    let mut distributor = Distributor::new(picker.cores.topology, orders, &bins);
    let next_share = |size| {
        let mut share = CpuSet::new();
        distributor.distribute(size, &mut |core, units| {
            (
                picker.take_from(core, units, &mut share),
                picker.units(core),
            )
        });
        share
    };
    sizes.map(next_share).collect()
}

/// Offers items to `take` in the given order, until it has accepted `count`. `firsts` has each
/// item's first CPU, in logical order. A domain keeps its turn until one of its items is accepted.
pub(super) fn visit_in_order(
    topology: &Topology,
    orders: &BTreeMap<Level, Order>,
    firsts: &[CpuId],
    count: usize,
    mut take: impl FnMut(usize) -> bool,
) {
    let bins: Vec<Bin> = firsts.iter().map(|&cpu| (cpu, 1)).collect();
    let mut distributor = Distributor::new(topology, orders, &bins);
    for _ in 0..count {
        distributor.distribute(1, &mut |item, _| (usize::from(take(item)), 0));
    }
}

/// Sorts shares into the job's order or, if it has none, into logical order.
pub(super) fn sort_shares<T: Default>(
    context: Context,
    shares: &mut Vec<T>,
    cpus: impl Fn(&T) -> &CpuSet,
) {
    let topology = context.topology;
    let first = |share: &T| first_cpu(topology, cpus(share));
    shares.sort_by_cached_key(|share| topology.position(first(share)));
    if let Some(orders) = context.orders() {
        let firsts: Vec<CpuId> = shares.iter().map(first).collect();
        let mut unsorted = std::mem::take(shares);
        visit_in_order(topology, orders, &firsts, firsts.len(), |share| {
            shares.push(std::mem::take(&mut unsorted[share]));
            true
        });
    }
}

/// Items that lie in one place, such as the threads of a core: a CPU there, and their number.
type Bin = (CpuId, usize);

/// Given a bin's index and a count, takes up to that many items. Returns how many it took and how
/// many are left.
type Take<'a> = dyn FnMut(usize, usize) -> (usize, usize) + 'a;

/// Hands out the items of a range of bins. It has a child for each domain of the outermost level.
struct Distributor {
    left: usize,
    contents: Contents,
}

enum Contents {
    Bin(usize),
    Domains {
        order: Order,
        children: Vec<Distributor>,
        turn: usize,
    },
}

impl Distributor {
    fn new(topology: &Topology, orders: &BTreeMap<Level, Order>, bins: &[Bin]) -> Self {
        let levels = orders.iter().rev().map(|(&level, &order)| (level, order));
        let mut levels = Vec::from_iter(levels);
        // Levels nest differently on different machines, so the one with fewer domains is the outer
        // one. Cores always come last.
        levels.sort_by_key(|&(level, _)| (level <= Level::Core, topology.domains(level).len()));
        Self::over(topology, &levels, bins, 0..bins.len())
    }

    fn over(
        topology: &Topology,
        levels: &[(Level, Order)],
        bins: &[Bin],
        run: Range<usize>,
    ) -> Self {
        let (order, children): (Order, Vec<Self>) = match levels.split_first() {
            None => (
                Order::Block,
                run.map(|bin| Self {
                    left: bins[bin].1,
                    contents: Contents::Bin(bin),
                })
                .collect(),
            ),
            Some((&(level, order), inner)) => {
                let together = |&(a, _): &Bin, &(b, _): &Bin| {
                    let domain = topology.index_of(level, a);
                    domain == topology.index_of(level, b)
                        && (domain.is_some() || level > Level::Core)
                };
                let mut end = run.start;
                let child = |domain: &[Bin]| {
                    end += domain.len();
                    Self::over(topology, inner, bins, end - domain.len()..end)
                };
                (order, bins[run].chunk_by(together).map(child).collect())
            }
        };
        Self {
            left: children.iter().map(|child| child.left).sum(),
            contents: Contents::Domains {
                order,
                children,
                turn: 0,
            },
        }
    }

    /// Gives one task `wanted` items, or all that are left. Returns how many it gave.
    fn distribute(&mut self, wanted: usize, take: &mut Take) -> usize {
        let (order, children, turn) = match &mut self.contents {
            Contents::Domains {
                order,
                children,
                turn,
            } => (*order, children, turn),
            Contents::Bin(bin) => {
                let taken;
                (taken, self.left) = take(*bin, wanted);
                return taken;
            }
        };
        let count = children.len();
        if order == Order::Cyclic {
            // A task is split only if no domain has room for all of it.
            let mut from_turn = (*turn..count).chain(0..*turn);
            *turn = from_turn
                .find(|&next| children[next].left >= wanted)
                .unwrap_or(*turn);
        }
        let mut taken = 0;
        while taken < wanted && self.left > 0 {
            let child = &mut children[*turn];
            let before = child.left;
            if before > 0 {
                let at_once = match order {
                    Order::Fcyclic => 1,
                    _ => wanted - taken,
                };
                taken += child.distribute(at_once, take);
                self.left -= before - child.left;
            }
            if order != Order::Block || child.left == 0 {
                *turn = (*turn + 1) % count;
            }
        }
        taken
    }
}
