//! Divides a set of CPUs among tasks as evenly as possible, for [`super::without_size`].
//!
//! It works from the top down: packages, then nodes, then kinds of core or L3s, and threads only if
//! there are more tasks than cores. At each level it makes the smallest share as large as possible,
//! because ranks that run in lockstep wait for the slowest.

use std::ops::Range;

use pinfold_topo_model::{CpuSet, Level};

use super::apportion::{Recipient, apportion, evenly};
use super::assign_cpus::CpuPicker;
use super::cores::Cores;
use super::{Context, distribution};
use crate::Unit;
use crate::explain::CpuRule;

/// Divides all of `cpus`, which must not be empty, among `count` tasks. The shares come in the
/// job's order.
pub(super) fn split(context: Context, cpus: &CpuSet, count: usize) -> (Vec<CpuSet>, CpuRule) {
    let Some(orders) = context.orders() else {
        return in_logical_order(context, cpus, count);
    };
    let cores = Cores::new(context.topology, cpus).runs.len();
    let shares = if distribution::interleaves(orders) && count <= capacity(context, cpus) {
        let (unit, units) = if count <= cores {
            (Unit::Core, cores)
        } else {
            (Unit::Cpu, cpus.len())
        };
        let sizes = evenly(0..units, count).map(|part| part.len());
        distribution::distribute_units(orders, CpuPicker::new(context, unit, cpus), sizes)
    } else {
        let (mut shares, _) = in_logical_order(context, cpus, count);
        distribution::sort_shares(context, &mut shares, |share| share);
        shares
    };
    (shares, CpuRule::Distributed(context.job.distribute.clone()))
}

/// The most tasks that can each have a part of `cpus` to themselves.
pub(super) fn capacity(context: Context, cpus: &CpuSet) -> usize {
    match context.job.whole_cores {
        true => Cores::new(context.topology, cpus).runs.len(),
        false => cpus.len(),
    }
}

/// As [`split`], but ignores the job's order.
pub(super) fn in_logical_order(
    context: Context,
    cpus: &CpuSet,
    count: usize,
) -> (Vec<CpuSet>, CpuRule) {
    let cores = Cores::new(context.topology, cpus);
    let mut splitter = Splitter {
        cores: &cores,
        whole_cores: context.job.whole_cores,
        shares: Vec::with_capacity(count),
        rule: CpuRule::WholeCores,
    };
    let all = 0..cores.runs.len();
    let packages = cores.split(all.clone(), Level::Package);
    if count > all.len() {
        splitter.rule = CpuRule::PartsOfCores;
        splitter.split_cores(&cores.split(all, Level::Numa), count);
    } else if count < packages.len() {
        splitter.group(&packages, count);
    } else {
        for (package, tasks) in tasks_per_run(packages, count) {
            splitter.split_package(package, tasks);
        }
    }
    (splitter.shares, splitter.rule)
}

/// Pairs each run of cores with its number of tasks, which is at least 1.
fn tasks_per_run(
    runs: Vec<Range<usize>>,
    count: usize,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let recipient = |run: &Range<usize>| Recipient {
        weight: run.len(),
        least: 1,
        most: run.len(),
    };
    let tasks = apportion(count, &Vec::from_iter(runs.iter().map(recipient)));
    runs.into_iter().zip(tasks)
}

struct Splitter<'a> {
    cores: &'a Cores<'a>,
    whole_cores: bool,
    shares: Vec<CpuSet>,
    rule: CpuRule,
}

impl Splitter<'_> {
    fn give(&mut self, cores: Range<usize>) {
        // Fill the set in place: moving a set that was just written stalls the processor.
        let last = self.shares.len();
        self.shares.push(CpuSet::new());
        self.shares[last].extend(self.cores.threads_of(cores).iter().copied());
    }

    /// Divides a package at the boundaries of its nodes, unless that would shrink the smallest
    /// share.
    fn split_package(&mut self, package: Range<usize>, count: usize) {
        let smallest = package.len() / count;
        // Merge neighbouring nodes into blocks that each hold at least one share. The last block
        // also takes the nodes that are left over.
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
        let slots: usize = blocks.iter().map(|block| block.len() / smallest).sum();
        if slots < count {
            blocks = vec![package];
        }
        if blocks.len() < nodes {
            self.rule = if blocks.len() == count {
                CpuRule::WholeNodes
            } else {
                CpuRule::AcrossNodes
            };
        }
        for (block, tasks) in tasks_per_run(blocks, count) {
            let mixed = |core| self.cores.slowness(core) != self.cores.slowness(block.start);
            if self.cores.topology.cpu_kinds().len() > 1 && block.clone().any(mixed) {
                self.split_kinds(block, tasks);
            } else {
                self.split_evenly(block, tasks);
            }
        }
    }

    /// Gives each task an equal number of each kind of core. Leftover cores go to the tasks that
    /// have the fewest so far. Among equal tasks they are spaced evenly, such as to every second
    /// task, so that shares end at L3 boundaries if the L3s are equal.
    fn split_kinds(&mut self, run: Range<usize>, count: usize) {
        let mut by_speed: Vec<_> = run.map(|core| (self.cores.slowness(core), core)).collect();
        by_speed.sort_unstable();
        let mut shares = vec![(0, CpuSet::new()); count];
        for kind in by_speed.chunk_by(|a, b| a.0 == b.0) {
            let extra = kind.len() % count;
            let mut sizes = vec![kind.len() / count; count];
            let mut smallest_first = Vec::from_iter(0..count);
            smallest_first.sort_by_key(|&task| (shares[task].0, task * extra % count >= extra));
            smallest_first[..extra]
                .iter()
                .for_each(|&task| sizes[task] += 1);
            let mut cores = kind
                .iter()
                .map(|&(_, core)| self.cores.threads_of(core..core + 1));
            for ((so_far, share), size) in shares.iter_mut().zip(sizes) {
                *so_far += size;
                share.extend(cores.by_ref().take(size).flatten().copied());
            }
        }
        let first = |share: &CpuSet| distribution::first_cpu(self.cores.topology, share);
        shares.sort_by_cached_key(|(_, share)| self.cores.topology.position(first(share)));
        self.shares
            .extend(shares.into_iter().map(|(_, share)| share));
    }

    /// For fewer tasks than runs: gives each task one or more adjacent runs, as evenly as possible.
    fn group(&mut self, mut runs: &[Range<usize>], count: usize) {
        self.rule = CpuRule::WholeNodes;
        for tasks in (1..=count).rev() {
            let cores = joined(runs).len();
            let unevenness =
                |&length: &usize| (joined(&runs[..length]).len() * tasks).abs_diff(cores);
            let length = (1..=runs.len() - (tasks - 1))
                .rev()
                .min_by_key(unevenness)
                .unwrap_or(1);
            self.give(joined(&runs[..length]));
            runs = &runs[length..];
        }
    }

    /// Divides a run of cores evenly. If some tasks must get one core more, it picks them so that
    /// shares end at L3 boundaries.
    fn split_evenly(&mut self, mut node: Range<usize>, mut count: usize) {
        let small = node.len() / count;
        if !node.len().is_multiple_of(count) {
            for Range { end, .. } in self.cores.split(node.clone(), Level::L3) {
                let (before, after) = (end - node.start, node.end - end);
                let divides = |cores: usize, tasks: usize| {
                    (tasks * small..=tasks * (small + 1)).contains(&cores)
                };
                let proportional = before * count / node.len();
                let fitting = [proportional, proportional + 1].into_iter().find(|&tasks| {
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

    /// For more tasks than cores: every core gets at least one task, and its tasks divide its
    /// threads.
    fn split_cores(&mut self, nodes: &[Range<usize>], count: usize) {
        let all_cores = self.cores;
        let whole_cores = self.whole_cores;
        let all = joined(nodes);
        let exclusive = !whole_cores && count <= all_cores.threads_of(all).len();
        let recipient = |cores: Range<usize>| {
            let weight = match whole_cores {
                true => cores.len(),
                false => all_cores.threads_of(cores.clone()).len(),
            };
            let least = if exclusive { cores.len() } else { weight };
            Recipient {
                weight,
                least,
                most: if exclusive { weight } else { usize::MAX },
            }
        };
        let by_node: Vec<_> = nodes.iter().cloned().map(recipient).collect();
        for (node, tasks) in nodes.iter().zip(apportion(count, &by_node)) {
            let by_core: Vec<_> = node.clone().map(|core| recipient(core..core + 1)).collect();
            for (core, tasks) in node.clone().zip(apportion(tasks, &by_core)) {
                let threads = all_cores.threads_of(core..core + 1);
                let parts = match whole_cores {
                    true => 1,
                    false => tasks.min(threads.len()),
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

/// Joins adjacent runs into one.
fn joined(runs: &[Range<usize>]) -> Range<usize> {
    runs.first().map_or(0, |run| run.start)..runs.last().map_or(0, |run| run.end)
}
