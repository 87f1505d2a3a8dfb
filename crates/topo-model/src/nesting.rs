//! Nests a machine's domains by inclusion, which yields the logical order.

use std::cmp::Reverse;

use crate::{CpuId, CpuSet};

/// A tree of CPU sets. Any two of them are disjoint, or one contains the other.
pub(crate) struct Nesting {
    /// Entry 0 is the whole machine.
    entries: Vec<Entry>,
    /// The smallest entry that holds each CPU, by OS id.
    innermost: Vec<usize>,
}

struct Entry {
    parent: usize,
    len: usize,
    lowest: Option<CpuId>,
}

impl Nesting {
    pub(crate) fn new(cpus: &CpuSet) -> Self {
        Self {
            entries: vec![Entry {
                parent: 0,
                len: usize::MAX,
                lowest: None,
            }],
            innermost: vec![0; cpus.last().map_or(0, |last| last.0 as usize + 1)],
        }
    }

    /// Adds a subset of the machine's CPUs. Returns false, and adds nothing, if it overlaps an
    /// earlier set and neither contains the other.
    pub(crate) fn insert(&mut self, set: &CpuSet) -> bool {
        let len = set.len();
        // From each CPU, walk up to the first entry that is at least as large as `set`. The set
        // nests if all walks end at the same parent, and it contains all of each child passed.
        let mut parent = None;
        let (mut children, mut direct_cpus) = (Vec::new(), Vec::new());
        for cpu in set {
            let (mut child, mut entry) = (None, self.innermost[cpu.0 as usize]);
            while self.entries[entry].len < len {
                (child, entry) = (Some(entry), self.entries[entry].parent);
            }
            if *parent.get_or_insert(entry) != entry {
                return false;
            }
            match child {
                Some(child) => children.push(child),
                None => direct_cpus.push(cpu),
            }
        }
        // An empty set needs no entry, nor does one that equals its parent.
        let Some(parent) = parent.filter(|&parent| self.entries[parent].len > len) else {
            return true;
        };
        children.sort_unstable();
        children.dedup();
        let in_children: usize = children.iter().map(|&child| self.entries[child].len).sum();
        if direct_cpus.len() + in_children != len {
            return false;
        }

        let new = self.entries.len();
        self.entries.push(Entry {
            parent,
            len,
            lowest: set.first(),
        });
        for child in children {
            self.entries[child].parent = new;
        }
        for cpu in direct_cpus {
            self.innermost[cpu.0 as usize] = new;
        }
        true
    }

    /// Walks the tree depth first, taking siblings by their lowest CPU.
    pub(crate) fn order(&self, cpus: &CpuSet) -> Vec<CpuId> {
        let mut below: Vec<Vec<(Option<CpuId>, Option<usize>)>> =
            vec![Vec::new(); self.entries.len()];
        for (index, entry) in self.entries.iter().enumerate().skip(1) {
            below[entry.parent].push((entry.lowest, Some(index)));
        }
        for cpu in cpus {
            below[self.innermost[cpu.0 as usize]].push((Some(cpu), None));
        }

        let mut order = Vec::with_capacity(cpus.len());
        let mut pending = vec![(None, Some(0))];
        while let Some((lowest, entry)) = pending.pop() {
            match entry {
                Some(entry) => {
                    below[entry].sort_unstable_by_key(|&(lowest, _)| Reverse(lowest));
                    pending.append(&mut below[entry]);
                }
                None => order.extend(lowest),
            }
        }
        order
    }
}
