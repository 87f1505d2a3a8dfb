//! A host's packages, NUMA nodes and L3s as one tree, in whatever order they nest on this machine.
//! The knapsack runs over this tree.
//!
//! A *site* is a leaf: a largest part of one package and one node whose CPUs are all local to the
//! same devices. A *cell* is the part of a site in one L3. On most machines a site is a node and a
//! cell is an L3.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, Level, NodeId, Topology};

use super::cost::Cost;
use super::units::Units;
use super::{Context, fragmentation};

/// The levels whose domains the cost counts, the most expensive first. A *tier* is an index into
/// this array.
pub(super) const TIERS: [Level; 3] = [Level::Package, Level::Numa, Level::L3];
const L3: usize = 2;

pub(super) struct Tree {
    /// In preorder, from the root down to the sites.
    pub(super) subtrees: Vec<Subtree>,
    pub(super) sites: Vec<Site>,
    pub(super) cells: Vec<Cell>,
}

pub(super) struct Subtree {
    parent: Option<usize>,
    /// The index after its last descendant.
    end: usize,
    pub(super) sites: Range<usize>,
    /// What a job pays once if it uses any of the subtree: the domains that begin here, their
    /// fragmentation and, for a site, its distance to memory and NICs.
    pub(super) fixed_cost: Cost,
}

pub(super) struct Site {
    pub(super) subtree: usize,
    pub(super) cells: Range<usize>,
    /// Any one of its CPUs, free or not.
    pub(super) cpu: CpuId,
    pub(super) node: Option<NodeId>,
    /// Its free units.
    pub(super) units: u32,
}

pub(super) struct Cell {
    pub(super) site: usize,
    /// Its range of the logical CPU order.
    pub(super) positions: Range<usize>,
    /// The CPUs of its free units.
    pub(super) cpus: CpuSet,
    pub(super) units: u32,
    /// As [`Subtree::fixed_cost`].
    pub(super) fixed_cost: Cost,
    pub(super) outside_l3: bool,
    /// Its domain at each tier.
    domains: [Option<usize>; 3],
    /// The indexes of the device localities that contain it.
    localities: Vec<usize>,
}

impl Tree {
    pub(super) const ROOT: usize = 0;

    /// The tree over a non-empty range of the logical CPU order. Each of `localities` is the local
    /// CPUs of some devices, and no site crosses the edge of one.
    pub(super) fn new(
        context: Context,
        units: &Units,
        positions: Range<usize>,
        localities: &[&CpuSet],
    ) -> Self {
        let topology = context.topology;
        let cells = (topology.domains(Level::L3).len()).max(topology.nodes().len());
        let mut tree = Self {
            subtrees: Vec::with_capacity(2 * topology.nodes().len()),
            sites: Vec::with_capacity(topology.nodes().len()),
            cells: Vec::with_capacity(cells.min(positions.len())),
        };
        let mut start = positions.start;
        while start < positions.end {
            let cell = Cell::new(context, units, start..positions.end, localities);
            start = cell.positions.end;
            tree.cells.push(cell);
        }
        tree.add_subtree(context, 0..tree.cells.len(), None, [false; 3]);
        tree
    }

    /// Adds the subtree for a range of cells, and its descendants. `parent_inside` says for each
    /// tier whether the parent already lies inside one domain.
    fn add_subtree(
        &mut self,
        context: Context,
        cells: Range<usize>,
        parent: Option<usize>,
        parent_inside: [bool; 3],
    ) {
        let topology = context.topology;
        let members = &self.cells[cells.clone()];
        let (first, last) = (&members[0], &members[members.len() - 1]);
        // If the machine lacks a level, all cells are in the same domain of it. But on a machine
        // with L3s, cells outside them share no L3.
        let same_domain = |a: &Cell, b: &Cell, tier: usize| {
            a.domains[tier] == b.domains[tier]
                && (a.domains[tier].is_some()
                    || tier != L3
                    || topology.domains(Level::L3).is_empty())
        };
        let all_same = |tier| members.iter().all(|cell| same_domain(first, cell, tier));
        let inside: [bool; 3] = std::array::from_fn(|tier| {
            parent_inside[tier]
                || members.len() == 1
                || (same_domain(first, last, tier) && all_same(tier))
        });
        let starts_domain = std::array::from_fn(|tier| inside[tier] && !parent_inside[tier]);
        let (index, cpu) = (self.subtrees.len(), topology.order()[first.positions.start]);
        let free = members.iter().map(|cell| cell.cpus.len()).sum();
        self.subtrees.push(Subtree {
            parent,
            end: 0,
            sites: self.sites.len()..0,
            fixed_cost: fixed_cost(context, starts_domain, cpu, free),
        });

        let in_one_node = inside[0] && inside[1];
        // Above the nodes, a child is a run of cells with a domain in common. Inside a node, it is
        // a run with the same local devices.
        let together = |a: &Cell, b: &Cell| match in_one_node {
            true => a.localities == b.localities,
            false => {
                let mut open = (0..3).filter(|&tier| !inside[tier]);
                open.any(|tier| a.domains[tier].is_some() && same_domain(a, b, tier))
            }
        };
        let mut start = cells.start;
        while start < cells.end {
            let child = self.cells[start..cells.end].chunk_by(together).next();
            let end = start + child.map_or(1, <[Cell]>::len);
            match start..end {
                all if all == cells && in_one_node => {
                    self.add_site(context, all, index, inside[L3])
                }
                child => self.add_subtree(context, child, Some(index), inside),
            }
            start = end;
        }
        (self.subtrees[index].end, self.subtrees[index].sites.end) =
            (self.subtrees.len(), self.sites.len());
    }

    fn add_site(&mut self, context: Context, cells: Range<usize>, subtree: usize, in_one_l3: bool) {
        let topology = context.topology;
        for cell in &mut self.cells[cells.clone()] {
            let cpu = topology.order()[cell.positions.start];
            let starts_domain = [false, false, !in_one_l3];
            cell.site = self.sites.len();
            cell.fixed_cost =
                cell.fixed_cost + fixed_cost(context, starts_domain, cpu, cell.cpus.len());
        }
        let cpu = topology.order()[self.cells[cells.start].positions.start];
        let members = &self.cells[cells.clone()];
        self.sites.push(Site {
            subtree,
            units: members.iter().map(|cell| cell.units).sum(),
            cells,
            cpu,
            node: node_of(topology, cpu),
        });
    }

    pub(super) fn children(&self, parent: usize) -> impl Iterator<Item = usize> {
        let within = move |child: usize| (child < self.subtrees[parent].end).then_some(child);
        std::iter::successors(within(parent + 1), move |&child| {
            within(self.subtrees[child].end)
        })
    }

    /// The subtree's index among the sites, if it is a leaf.
    pub(super) fn site_of(&self, subtree: usize) -> Option<usize> {
        let Subtree { end, sites, .. } = &self.subtrees[subtree];
        (*end == subtree + 1).then_some(sites.start)
    }

    /// A subtree and its ancestors, up to the root.
    pub(super) fn path_to(&self, subtree: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(subtree), |&subtree| self.subtrees[subtree].parent)
    }

    /// Some subtrees and their ancestors, sorted and without repeats.
    pub(super) fn with_ancestors(&self, subtrees: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let paths = subtrees.into_iter().flat_map(|index| self.path_to(index));
        let mut all: Vec<usize> = paths.collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    /// How many packages and nodes a task in these subtrees is in. The list must include their
    /// ancestors.
    pub(super) fn span<'r>(&self, subtrees: impl IntoIterator<Item = &'r usize>) -> (u32, u32) {
        let costs = (subtrees.into_iter()).map(|&index| self.subtrees[index].fixed_cost.job_span);
        costs.fold((0, 0), |(packages, nodes), starts_domain| {
            (packages + starts_domain[0], nodes + starts_domain[1])
        })
    }

    /// The sites inside a device's local CPUs.
    pub(super) fn sites_in(&self, cpus: &CpuSet) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.sites.len()).filter(|&site| cpus.contains(self.sites[site].cpu))
    }

    /// The smallest subtree that contains a device's local CPUs.
    pub(super) fn subtree_around(&self, cpus: &CpuSet) -> usize {
        let sites = || self.sites_in(cpus);
        let (Some(first), Some(last)) = (sites().next(), sites().next_back()) else {
            return Self::ROOT;
        };
        let mut path = self.path_to(self.sites[first].subtree);
        path.find(|&subtree| self.subtrees[subtree].sites.contains(&last))
            .unwrap_or(Self::ROOT)
    }

    /// The sites that have some of `cpus`, which must be free CPUs of this tree.
    pub(super) fn sites_of(&self, topology: &Topology, cpus: &CpuSet) -> Vec<usize> {
        let cell = |position| {
            self.cells
                .partition_point(|cell| cell.positions.end <= position)
        };
        let positions = cpus.iter().filter_map(|cpu| topology.position(cpu));
        let mut sites: Vec<usize> = positions
            .map(|position| self.cells[cell(position)].site)
            .collect();
        sites.sort_unstable();
        sites.dedup();
        sites
    }

    /// The CPUs of a site's free units.
    pub(super) fn cpus_of(&self, site: usize) -> CpuSet {
        let cells = &self.cells[self.sites[site].cells.clone()];
        cells.iter().map(|cell| &cell.cpus).collect()
    }
}

/// The NUMA node that a CPU belongs to.
pub(super) fn node_of(topology: &Topology, cpu: CpuId) -> Option<NodeId> {
    topology.domain_of(Level::Numa, cpu)?.os_id.map(NodeId)
}

fn fixed_cost(context: Context, starts_domain: [bool; 3], cpu: CpuId, free: usize) -> Cost {
    Cost {
        job_span: starts_domain.map(u32::from),
        fragmentation: fragmentation::of_domains(context, starts_domain, cpu, free),
        ..Cost::default()
    }
}

impl Cell {
    /// The first cell of a range of the logical order. It ends where the package, the node, the L3
    /// or the set of local devices changes.
    fn new(context: Context, units: &Units, run: Range<usize>, localities: &[&CpuSet]) -> Self {
        let topology = context.topology;
        let (order, start) = (topology.order(), run.start);
        let domains = TIERS.map(|tier| topology.index_of(tier, order[start]).map(|index| index.0));
        let (mut end, mut smallest) = (run.end, None);
        for (tier, domain) in TIERS.into_iter().zip(domains) {
            let spans = topology.spans(tier);
            let next = || spans.get(spans.partition_point(|span| span.start < start));
            let limit = domain.map_or_else(
                || next().map_or(end, |span| span.start),
                |own| spans[own].end,
            );
            if limit <= end {
                (end, smallest) = (
                    limit,
                    domain.map(|own| (&spans[own], &topology.domains(tier)[own].cpus)),
                );
            }
        }
        let mut inside = Vec::new();
        for (index, locality) in localities.iter().enumerate() {
            let is_local = locality.contains(order[start]);
            inside.extend(is_local.then_some(index));
            let alike = |(_, cpus): (_, &CpuSet)| match is_local {
                true => cpus.is_subset(locality),
                false => cpus.is_disjoint(locality),
            };
            if !smallest.is_some_and(alike) {
                let differs = |&position: &usize| locality.contains(order[position]) != is_local;
                end = (start..end).find(differs).unwrap_or(end);
            }
        }
        // Most cells are a whole domain, whose CPUs need not be collected one by one.
        let cpus = match smallest {
            Some((span, cpus)) if *span == (start..end) => cpus & &units.cpus,
            _ => (order[start..end].iter().copied())
                .filter(|&cpu| units.cpus.contains(cpu))
                .collect(),
        };
        Self {
            site: 0,
            positions: start..end,
            units: units.count(&cpus),
            fixed_cost: Cost {
                fragmentation: fragmentation::of_cell(context, units, &cpus, start..end),
                ..Cost::default()
            },
            cpus,
            outside_l3: domains[L3].is_none() && !topology.domains(Level::L3).is_empty(),
            domains,
            localities: inside,
        }
    }
}
