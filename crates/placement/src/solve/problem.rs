//! What the solver solves: a tree, what its sites reach, and what each task needs of them.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, NodeId};

use super::cores::Cores;
use super::cost::Cost;
use super::devices::Devices;
use super::flow::Flow;
use super::pools::{Gpus, Memory, Pools};
use super::shelf::{Shelf, remoteness};
use super::tree::{self, Tree};
use super::units::Units;
use super::{Context, fragmentation, memory, nodes};
use crate::NodeChoice;

/// The distance of memory that is not a site's own, where the topology gives none.
const REMOTE: u32 = 20;

pub(super) struct Problem<'a> {
    pub(super) context: Context<'a>,
    pub(super) units: &'a Units,
    pub(super) devices: &'a Devices<'a>,
    pub(super) tree: Tree,
    /// At most three kinds: ordinary, huge, and the room for arenas and banks.
    pub(super) memory: Vec<Memory>,
    /// Empty for a job without GPUs.
    pub(super) gpus: Gpus,
    /// By site, how many more users its NICs can have; empty for a job without NICs.
    local_nics: Vec<u32>,
    /// The local ranks that are to be placed.
    pub(super) tasks: Vec<usize>,
}

/// What one task needs, beyond its units. Only fixed GPUs and a resize make tasks differ.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Demand {
    pub(super) memory: [u64; 3],
    /// The GPUs that are still to be chosen.
    pub(super) gpus: u64,
    /// The subtrees that its other GPUs put it in, with all above them.
    pub(super) subtrees: Vec<usize>,
    /// Sites in which it must have a unit, because its pages are there.
    pub(super) required: Vec<usize>,
}

impl<'a> Problem<'a> {
    /// The problem inside a run of the logical order. It has no tasks until [`pose`](Self::pose).
    pub(super) fn new(
        context: Context<'a>,
        units: &'a Units,
        devices: &'a Devices<'a>,
        positions: Range<usize>,
        usable: &CpuSet,
        spills: bool,
        tasks: usize,
    ) -> Self {
        let tree = Tree::new(context, units, positions, &devices.localities());
        let mut problem = Self {
            memory: Memory::of_tasks(context, &tree, usable, spills),
            gpus: Gpus::default(),
            local_nics: Vec::new(),
            tasks: Vec::new(),
            context,
            units,
            devices,
            tree,
        };
        problem.weigh_memory();
        problem.weigh_nics(tasks);
        problem.weigh_gpus();
        problem
    }

    /// Sets the tasks to place, and the GPUs from which they choose.
    pub(super) fn pose(&mut self, tasks: Vec<usize>, open_gpus: &[usize]) {
        let Devices { gpus, fixed, .. } = self.devices;
        self.gpus = match gpus {
            None => Gpus::default(),
            Some(shelf) if fixed.is_empty() || self.context.resizes() => {
                Gpus::free(&self.tree, shelf, open_gpus)
            }
            Some(shelf) => Gpus::fixed(&self.tree, shelf, fixed, &tasks),
        };
        self.tasks = tasks;
    }

    /// Puts sites after others whose own node is not where the task's memory will be.
    fn weigh_memory(&mut self) {
        let Context { topology, job, .. } = self.context;
        let choice = job.mem_policy.as_ref().map(|request| &request.nodes);
        for site in &self.tree.sites {
            let Some(own) = site.node else { continue };
            let distance = |node| topology.distance(own, node).unwrap_or(REMOTE);
            self.tree.subtrees[site.subtree].opening.distance += match choice {
                Some(NodeChoice::Listed(nodes)) if nodes.contains(own) => 0,
                Some(NodeChoice::Listed(nodes)) => nodes.iter().map(distance).min().unwrap_or(0),
                _ if topology
                    .node(own)
                    .is_some_and(|own| nodes::is_usable(topology, own)) =>
                {
                    0
                }
                _ => REMOTE,
            };
        }
    }

    fn weigh_nics(&mut self, tasks: usize) {
        let Some(shelf) = &self.devices.nics else {
            return;
        };
        let topology = self.context.topology;
        let nics = self.devices.open_nics.iter().map(|&nic| &shelf.free[nic]);
        let (level, _) = Shelf::level(nics.clone().map(|nic| nic.users), tasks * shelf.each, tasks);
        for site in &self.tree.sites {
            let (mut room, mut nearest, cpus) = (0, u32::MAX, site.cpu.into());
            for nic in nics.clone().filter(|nic| nic.users < level) {
                let (distance, other_node, other_package) =
                    remoteness(topology, &cpus, site.cpu, nic);
                // Beside GPUs, which cut the sites, a NIC is near enough in the same node.
                if nic.near.contains(site.cpu) || (self.devices.gpus.is_some() && !other_node) {
                    room += level - nic.users;
                }
                nearest = nearest.min(if other_node {
                    distance + u32::from(other_package)
                } else {
                    0
                });
            }
            self.local_nics.push(room.try_into().unwrap_or(u32::MAX));
            let opening = &mut self.tree.subtrees[site.subtree].opening;
            opening.distance = opening.distance.saturating_add(nearest);
        }
    }

    /// Makes jobs take GPUs where the fewest are free, unless that leaves tasks without a size
    /// under half the CPUs that they could have.
    fn weigh_gpus(&mut self) {
        let Some(shelf) = &self.devices.gpus else {
            return;
        };
        let mut free = vec![0_u32; self.tree.subtrees.len()];
        for gpus in self
            .devices
            .open_gpus
            .chunk_by(|&a, &b| shelf.free[a].near == shelf.free[b].near)
        {
            let around = self.tree.subtree_around(&shelf.free[gpus[0]].near);
            self.tree
                .path_to(around)
                .for_each(|subtree| free[subtree] += gpus.len() as u32);
        }
        for (subtree, &gpus) in self.tree.subtrees.iter_mut().zip(&free) {
            subtree.opening.fragmentation += fragmentation::FREE_GPU * u64::from(gpus);
        }
        let portion = |site: &tree::Site| site.units.checked_div(free[site.subtree]);
        let largest = self.tree.sites.iter().filter_map(portion).max();
        for site in self
            .tree
            .sites
            .iter()
            .filter(|_| self.context.job.size().is_none())
        {
            let ratio = largest
                .zip(portion(site))
                .map_or(1, |(largest, own)| largest / own.max(1));
            self.tree.subtrees[site.subtree].opening.fragmentation +=
                fragmentation::HALF_THE_CPUS * u64::from(ratio.max(1).ilog2());
        }
    }

    /// What a task needs that has nothing yet, or the one with this local rank.
    pub(super) fn demand(&self, task: Option<usize>) -> Demand {
        let mut demand = Demand::default();
        let before = task.and_then(|task| self.context.before.get(task));
        for (kind, memory) in self.memory.iter().enumerate() {
            demand.memory[kind] = memory.pools.each;
            let Some(before) = before.filter(|_| memory.total.is_none()) else {
                continue;
            };
            for charge in memory::kept(before, memory.page_size, memory.pools.each) {
                demand.memory[kind] -= charge.bytes;
                let site = self.site_beside(charge.node, &memory.pools, before.cpus.as_ref());
                demand.required.extend(site.filter(|_| !memory.spills));
            }
        }
        demand.required.sort_unstable();
        demand.required.dedup();
        demand.required.truncate(self.most_sites() as usize);
        if let Some(shelf) = &self.devices.gpus {
            let fixed = task.map_or(&[][..], |task| self.devices.fixed_for(task));
            let around = |&gpu: &usize| self.tree.subtree_around(&shelf.free[gpu].near);
            demand.subtrees = self.tree.with_ancestors(fixed.iter().map(around));
            demand.gpus = match task {
                None => self.gpus.pools.each,
                Some(_) => (shelf.each - fixed.len()) as u64,
            };
        }
        demand
    }

    /// A site with free units that reaches a node: if there is one, where the task `had` CPUs.
    fn site_beside(&self, node: NodeId, pools: &Pools, had: Option<&CpuSet>) -> Option<usize> {
        let pool = memory::index(self.context.topology, node)?;
        let sites = (0..self.tree.sites.len()).filter(|&site| pools.reach[site].contains(&pool));
        sites.min_by_key(|&site| had.is_none_or(|had| had.is_disjoint(&self.tree.cpus_of(site))))
    }

    /// Whether a task keeps pages on a node that no site reaches.
    pub(super) fn strands_pages(&self) -> bool {
        let mut charges = self.context.before.iter().flat_map(|task| &task.charges);
        let pools = self.memory.first().map(|memory| &memory.pools);
        pools.is_some_and(|pools| {
            charges.any(|charge| self.site_beside(charge.node, pools, None).is_none())
        })
    }

    /// The most sites in which a task can have a unit.
    pub(super) fn most_sites(&self) -> u32 {
        self.context
            .job
            .size()
            .map_or(u32::MAX, |_| self.units.each)
    }

    /// Every need that a task cannot go without.
    pub(super) fn hard_pools(&self) -> impl Iterator<Item = &Pools> {
        let memory = self.memory.iter().filter(|memory| !memory.spills);
        let gpus = self.devices.gpus.as_ref().map(|_| &self.gpus.pools);
        memory.map(|memory| &memory.pools).chain(gpus)
    }

    /// How many tasks a site holds whole, if it has all that it reaches to itself.
    pub(super) fn slots(&self, site: usize) -> u32 {
        let slots = self.hard_pools().map(|pools| pools.slots(site..site + 1));
        slots.fold(self.tree.sites[site].units / self.units.each, u32::min)
    }

    /// Tests that spare most hopeless searches: the totals, and that each task must find a good
    /// part of its memory in one of its sites.
    pub(super) fn may_fit(&self) -> bool {
        let (sites, tasks) = (&self.tree.sites, self.tasks.len() as u128);
        let mut kinds = self
            .memory
            .iter()
            .filter(|memory| !memory.spills && !self.context.resizes());
        kinds.all(|Memory { pools, .. }| {
            let (each, mut seats, mut reached) = (u128::from(pools.each), 0, 0);
            for (index, site) in sites.iter().enumerate() {
                let (room, units) = (
                    u128::from(pools.within(&pools.supply, index..index + 1)),
                    u128::from(site.units),
                );
                seats += units.min(room * u128::from(self.most_sites()) / each.max(1));
                reached += room.min(units * each);
            }
            seats >= tasks
                && reached >= tasks * each
                && u128::from(pools.slots(0..sites.len())) >= tasks
        })
    }

    /// Whether tasks on these CPUs would have their memory and their least size.
    pub(super) fn holds(&self, shares: &[CpuSet]) -> bool {
        let Context { topology, job, .. } = self.context;
        let shares_with_memory = if self.memory.is_empty() { &[] } else { shares };
        let sites: Vec<Vec<usize>> = shares_with_memory
            .iter()
            .map(|cpus| self.tree.sites_of(topology, cpus))
            .collect();
        let demands: Vec<Demand> = (0..sites.len())
            .map(|task| self.demand(Some(task)))
            .collect();
        let has_memory = |(kind, Memory { pools, spills, .. }): (usize, &Memory)| {
            let mut flow = Flow::new(pools.supply.clone());
            let mut tasks = sites.iter().zip(&demands);
            *spills
                || tasks.all(|(sites, demand)| {
                    flow.claim(&pools.of(sites.iter().copied()), demand.memory[kind]) == 0
                })
        };
        let has_roles =
            |cpus: &CpuSet| Cores::new(topology, cpus).runs.len() >= self.units.each as usize;
        self.memory.iter().enumerate().all(has_memory)
            && sites
                .iter()
                .zip(&demands)
                .all(|(sites, demand)| demand.required.iter().all(|site| sites.contains(site)))
            && self.has_total(sites.iter().flatten().copied())
            && (job.roles.is_empty() || job.size().is_some() || shares.iter().all(has_roles))
    }

    /// Whether the sites that a job uses reach the room for its arenas.
    pub(super) fn has_total(&self, sites: impl Iterator<Item = usize> + Clone) -> bool {
        self.memory.iter().all(|Memory { pools, total, .. }| {
            total.is_none_or(|total| {
                super::pools::sum(&pools.supply, &pools.of(sites.clone())) >= total
            })
        })
    }

    /// What it costs that the job has so many units in a site: memory that spills and far NICs.
    pub(super) fn site_cost(&self, site: usize, units: u32) -> Cost {
        let each = self.units.each;
        let spill = |Memory { pools, .. }: &Memory| {
            let wanted = u128::from(pools.each) * u128::from(units) / u128::from(each);
            let room = pools.within(&pools.supply, site..site + 1);
            u64::try_from(wanted)
                .unwrap_or(u64::MAX)
                .saturating_sub(room)
        };
        let far_nics = self.devices.nics.as_ref().map_or(0, |shelf| {
            let uses = units.div_ceil(each).saturating_mul(shelf.each as u32);
            uses.saturating_sub(self.local_nics[site])
        });
        let spilling = self.memory.iter().filter(|memory| memory.spills);
        Cost {
            spill: spilling.map(spill).fold(0, u64::saturating_add),
            far_nics,
            ..Cost::default()
        }
    }

    /// Whether a cell costs the same however much of it is taken.
    pub(super) fn is_flat(&self, cell: usize) -> bool {
        self.context.topology.cpu_kinds().len() < 2 && !self.tree.cells[cell].outside_l3
    }

    /// What it costs that the job has so many units in a cell, the fastest first.
    pub(super) fn cell_cost(&self, cell: usize, units: u32) -> Cost {
        let cell = &self.tree.cells[cell];
        let kinds = self.context.topology.cpu_kinds();
        let (mut faster, mut slowness) = (cell.units, 0);
        for slower in &kinds[..kinds.len().saturating_sub(1)] {
            faster -= self.units.count(&(slower & &cell.cpus));
            slowness += units.saturating_sub(faster);
        }
        Cost {
            outside_l3: if cell.outside_l3 { units } else { 0 },
            slowness,
            ..Cost::default()
        }
    }

    /// The distance between the homes of two CPUs; 0 where it is unknown.
    pub(super) fn distance(&self, from: CpuId, to: CpuId) -> u32 {
        let topology = self.context.topology;
        let homes = tree::home(topology, from).zip(tree::home(topology, to));
        homes
            .and_then(|(from, to)| topology.distance(from, to))
            .unwrap_or(0)
    }
}
