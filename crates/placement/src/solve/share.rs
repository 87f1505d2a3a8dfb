//! Cuts a set of CPUs into even shares.

use std::ops::Range;

use pinfold_topo_model::{CpuSet, Level};

use super::apportion::{Party, apportion, evenly};
use super::cores::Cores;
use super::deal::Deck;
use super::{Context, dealer};
use crate::Unit;
use crate::explain::CpuRule;

/// Gives `count` tasks the whole of `cpus`, which must not be empty, in the job's order.
pub(super) fn share_out(context: Context, cpus: &CpuSet, count: usize) -> (Vec<CpuSet>, CpuRule) {
    let Some(orders) = context.orders() else {
        return in_order(context, cpus, count);
    };
    let cores = Cores::new(context.topology, cpus).runs.len();
    let shares = if dealer::interleaves(orders) && count <= capacity(context, cpus) {
        let (unit, units) = if count <= cores {
            (Unit::Core, cores)
        } else {
            (Unit::Cpu, cpus.len())
        };
        let sizes = evenly(0..units, count).map(|part| part.len());
        dealer::deal_units(orders, Deck::new(context, unit, cpus), sizes)
    } else {
        let (mut shares, _) = in_order(context, cpus, count);
        dealer::sort(context, &mut shares, |share| share);
        shares
    };
    (shares, CpuRule::Dealt(context.job.distribute.clone()))
}

/// The most tasks that can each have a part of `cpus` to themselves.
pub(super) fn capacity(context: Context, cpus: &CpuSet) -> usize {
    match context.job.whole_cores {
        true => Cores::new(context.topology, cpus).runs.len(),
        false => cpus.len(),
    }
}

/// The shares in logical order.
pub(super) fn in_order(context: Context, cpus: &CpuSet, count: usize) -> (Vec<CpuSet>, CpuRule) {
    let cores = Cores::new(context.topology, cpus);
    let mut sharing = Sharing {
        cores: &cores,
        whole_cores: context.job.whole_cores,
        shares: Vec::with_capacity(count),
        rule: CpuRule::WholeCores,
    };
    let all = 0..cores.runs.len();
    let packages = cores.split(all.clone(), Level::Package);
    if count > all.len() {
        sharing.rule = CpuRule::PartsOfCores;
        sharing.split_cores(&cores.split(all, Level::Numa), count);
    } else if count < packages.len() {
        sharing.group(&packages, count);
    } else {
        for (package, tasks) in divide(packages, count) {
            sharing.split_package(package, tasks);
        }
    }
    (sharing.shares, sharing.rule)
}

/// Gives each run of cores at least one task, so that the smallest share is as large as it can be.
fn divide(runs: Vec<Range<usize>>, count: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let party = |run: &Range<usize>| Party {
        weight: run.len(),
        least: 1,
        most: run.len(),
    };
    let tasks = apportion(count, &Vec::from_iter(runs.iter().map(party)));
    runs.into_iter().zip(tasks)
}

struct Sharing<'a> {
    cores: &'a Cores<'a>,
    whole_cores: bool,
    shares: Vec<CpuSet>,
    rule: CpuRule,
}

impl Sharing<'_> {
    fn give(&mut self, cores: Range<usize>) {
        // In place: moving a set that was just written stalls the processor.
        let last = self.shares.len();
        self.shares.push(CpuSet::new());
        self.shares[last].extend(self.cores.threads_of(cores).iter().copied());
    }

    /// Cuts a package where its nodes end, unless that makes the smallest share smaller.
    fn split_package(&mut self, package: Range<usize>, count: usize) {
        let smallest = package.len() / count;
        // The fewest nodes that hold a share are one block, and the last takes those that are left.
        let mut blocks = self.cores.split(package.clone(), Level::Numa);
        let nodes = blocks.len();
        blocks.dedup_by(|next, block| {
            let joins = block.len() < smallest || package.end - next.start < smallest;
            block.end = if joins { next.end } else { block.end };
            joins
        });
        if blocks.len() > count {
            return self.group(&blocks, count);
        }
        if blocks
            .iter()
            .map(|block| block.len() / smallest)
            .sum::<usize>()
            < count
        {
            blocks = vec![package];
        }
        if blocks.len() < nodes {
            self.rule = if blocks.len() == count {
                CpuRule::WholeNodes
            } else {
                CpuRule::AcrossNodes
            };
        }
        for (block, tasks) in divide(blocks, count) {
            let mixed = |core| self.cores.slowness(core) != self.cores.slowness(block.start);
            if self.cores.topology.cpu_kinds().len() > 1 && block.clone().any(mixed) {
                self.split_kinds(block, tasks);
            } else {
                self.split_evenly(block, tasks);
            }
        }
    }

    /// Gives tasks equal shares of each kind of core. What does not divide goes to those that have
    /// the least so far, and among those is spaced evenly, so that shares end where equal L3s do.
    fn split_kinds(&mut self, run: Range<usize>, count: usize) {
        let mut by_speed: Vec<_> = run.map(|core| (self.cores.slowness(core), core)).collect();
        by_speed.sort_unstable();
        let mut shares = vec![(0, CpuSet::new()); count];
        for kind in by_speed.chunk_by(|a, b| a.0 == b.0) {
            let extra = kind.len() % count;
            let mut sizes = vec![kind.len() / count; count];
            let mut neediest = Vec::from_iter(0..count);
            neediest.sort_by_key(|&task| (shares[task].0, task * extra % count >= extra));
            neediest[..extra].iter().for_each(|&task| sizes[task] += 1);
            let mut cores = kind
                .iter()
                .map(|&(_, core)| self.cores.threads_of(core..core + 1));
            for ((so_far, share), size) in shares.iter_mut().zip(sizes) {
                *so_far += size;
                share.extend(cores.by_ref().take(size).flatten().copied());
            }
        }
        let first = |share: &CpuSet| dealer::first_cpu(self.cores.topology, share);
        shares.sort_by_cached_key(|(_, share)| self.cores.topology.position(first(share)));
        self.shares
            .extend(shares.into_iter().map(|(_, share)| share));
    }

    /// Gives each task one or more adjacent runs, cutting where the shares come out most even.
    fn group(&mut self, mut runs: &[Range<usize>], count: usize) {
        self.rule = CpuRule::WholeNodes;
        for tasks in (1..=count).rev() {
            let cores = span(runs).len();
            let unevenness =
                |&length: &usize| (span(&runs[..length]).len() * tasks).abs_diff(cores);
            let length = (1..=runs.len() - (tasks - 1))
                .rev()
                .min_by_key(unevenness)
                .unwrap_or(1);
            self.give(span(&runs[..length]));
            runs = &runs[length..];
        }
    }

    /// Gives tasks equal shares of a run of cores. Where some must get one core more, it chooses them so
    /// that shares end where L3s do.
    fn split_evenly(&mut self, mut node: Range<usize>, mut count: usize) {
        let small = node.len() / count;
        if !node.len().is_multiple_of(count) {
            for Range { end, .. } in self.cores.split(node.clone(), Level::L3) {
                let (before, after) = (end - node.start, node.end - end);
                let divides = |cores: usize, tasks: usize| {
                    (tasks * small..=tasks * (small + 1)).contains(&cores)
                };
                let due = before * count / node.len();
                let fitting = [due, due + 1].into_iter().find(|&tasks| {
                    after > 0
                        && tasks < count
                        && divides(before, tasks)
                        && divides(after, count - tasks)
                });
                if let Some(tasks) = fitting {
                    evenly(node.start..end, tasks).for_each(|cores| self.give(cores));
                    (node.start, count) = (end, count - tasks);
                }
            }
        }
        evenly(node, count).for_each(|cores| self.give(cores));
    }

    /// With more tasks than cores, every core gets at least one, and they divide its threads.
    fn split_cores(&mut self, nodes: &[Range<usize>], count: usize) {
        let all_cores = self.cores;
        let whole_cores = self.whole_cores;
        let all = span(nodes);
        let exclusive = !whole_cores && count <= all_cores.threads_of(all).len();
        let party = |cores: Range<usize>| {
            let weight = if whole_cores {
                cores.len()
            } else {
                all_cores.threads_of(cores.clone()).len()
            };
            let least = if exclusive { cores.len() } else { weight };
            Party {
                weight,
                least,
                most: if exclusive { weight } else { usize::MAX },
            }
        };
        let by_node: Vec<_> = nodes.iter().cloned().map(party).collect();
        for (node, tasks) in nodes.iter().zip(apportion(count, &by_node)) {
            let by_core: Vec<_> = node.clone().map(|core| party(core..core + 1)).collect();
            for (core, tasks) in node.clone().zip(apportion(tasks, &by_core)) {
                let threads = all_cores.threads_of(core..core + 1);
                let parts = if whole_cores {
                    1
                } else {
                    tasks.min(threads.len())
                };
                for (part, sharers) in evenly(0..threads.len(), parts).zip(evenly(0..tasks, parts))
                {
                    self.shares.extend(
                        sharers.map(|_| CpuSet::from_iter(threads[part.clone()].iter().copied())),
                    );
                }
            }
        }
    }
}

/// The run that adjacent runs make together.
fn span(runs: &[Range<usize>]) -> Range<usize> {
    runs.first().map_or(0, |run| run.start)..runs.last().map_or(0, |run| run.end)
}
