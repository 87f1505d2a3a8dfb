//! The input of the searches: the [`Tree`] of one region, the memory and GPUs that each site can
//! reach, and what each task needs.
//!
//! [`super::request`] builds a [`Problem`], and [`super::minimise`] solves it.

use std::ops::Range;

use pinfold_topo_model::{CpuId, CpuSet, NodeId};

use super::cores::Cores;
use super::cost::Cost;
use super::devices::Devices;
use super::flow::Flow;
use super::inventory::{balanced_load, remoteness};
use super::resources::{GpuResource, MemoryResource, Supply};
use super::tree::{self, Tree};
use super::units::Units;
use super::{Context, fragmentation, memory, memory_policy};
use crate::NodeChoice;

/// The NUMA distance to another node if the topology gives none. A node's distance to itself is 10.
const DEFAULT_REMOTE_DISTANCE: u32 = 20;

pub(super) struct Problem<'a> {
    pub(super) context: Context<'a>,
    pub(super) units: &'a Units,
    pub(super) devices: &'a Devices<'a>,
    pub(super) tree: Tree,
    /// At most three kinds: ordinary pages, huge pages, and the memory for arenas and banks.
    pub(super) memory: Vec<MemoryResource>,
    /// Empty for a job without GPUs.
    pub(super) gpus: GpuResource,
    /// By site, how many more tasks its local NICs can take. Empty for a job without NICs.
    local_nics: Vec<u32>,
    /// The local ranks that are to be placed.
    pub(super) tasks: Vec<usize>,
}

/// What one task needs besides its units. Tasks differ only if they have fixed GPUs, or in a
/// resize.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Demand {
    /// Bytes of each kind in [`Problem::memory`].
    pub(super) memory: [u64; 3],
    /// How many of its GPUs are still to be chosen.
    pub(super) gpus: u64,
    /// The subtrees that its fixed GPUs are in, and their ancestors.
    pub(super) subtrees: Vec<usize>,
    /// In a resize, the sites in which it must keep a unit because its pages are there.
    pub(super) required: Vec<usize>,
}

impl<'a> Problem<'a> {
    /// The problem for a range of the logical CPU order. Call [`set_tasks`](Self::set_tasks) before
    /// solving it.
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
            memory: MemoryResource::of_tasks(context, &tree, usable, spills),
            gpus: GpuResource::default(),
            local_nics: Vec::new(),
            tasks: Vec::new(),
            context,
            units,
            devices,
            tree,
        };
        problem.add_memory_distances();
        problem.add_nic_distances(tasks);
        problem.add_gpu_fragmentation();
        problem
    }

    /// Sets the tasks to place, and the GPUs from which they choose.
    pub(super) fn set_tasks(&mut self, tasks: Vec<usize>, eligible_gpus: &[usize]) {
        let Devices { gpus, fixed, .. } = self.devices;
        self.gpus = match gpus {
            None => GpuResource::default(),
            Some(inventory) if fixed.is_empty() || self.context.is_resize() => {
                GpuResource::free(&self.tree, inventory, eligible_gpus)
            }
            Some(inventory) => GpuResource::fixed(&self.tree, inventory, fixed, &tasks),
        };
        self.tasks = tasks;
    }

    /// Adds a distance to the cost of each site whose own node will not hold the task's memory.
    fn add_memory_distances(&mut self) {
        let Context { topology, job, .. } = self.context;
        let choice = job.mem_policy.as_ref().map(|request| &request.nodes);
        let is_usable = |node| memory_policy::is_usable(topology, node);
        for site in &self.tree.sites {
            let Some(own) = site.node else { continue };
            let distance = |node| {
                topology
                    .distance(own, node)
                    .unwrap_or(DEFAULT_REMOTE_DISTANCE)
            };
            self.tree.subtrees[site.subtree].fixed_cost.distance += match choice {
                Some(NodeChoice::Listed(nodes)) if nodes.contains(own) => 0,
                Some(NodeChoice::Listed(nodes)) => nodes.iter().map(distance).min().unwrap_or(0),
                _ if topology.node(own).is_some_and(is_usable) => 0,
                _ => DEFAULT_REMOTE_DISTANCE,
            };
        }
    }

    /// Fills in `local_nics`, and adds the distance to the nearest NIC to each site's cost. A NIC
    /// counts only while it has fewer users than even sharing would give it.
    fn add_nic_distances(&mut self, tasks: usize) {
        let Some(inventory) = &self.devices.nics else {
            return;
        };
        let topology = self.context.topology;
        let nics = (self.devices.eligible_nics.iter()).map(|&nic| &inventory.free[nic]);
        let users = nics.clone().map(|nic| nic.users);
        let (max_users, _) = balanced_load(users, tasks * inventory.per_task, tasks);
        for site in &self.tree.sites {
            let (mut room, mut nearest, cpus) = (0, u32::MAX, site.cpu.into());
            for nic in nics.clone().filter(|nic| nic.users < max_users) {
                let (distance, other_node, other_package) =
                    remoteness(topology, &cpus, site.cpu, nic);
                // With GPUs, sites follow the GPUs' locality and may be smaller than a node. A NIC
                // anywhere in the same node then counts as local.
                if nic.local_cpus.contains(site.cpu) || (self.devices.gpus.is_some() && !other_node)
                {
                    room += max_users - nic.users;
                }
                nearest = nearest.min(match other_node {
                    true => distance + u32::from(other_package),
                    false => 0,
                });
            }
            self.local_nics.push(room.try_into().unwrap_or(u32::MAX));
            let fixed_cost = &mut self.tree.subtrees[site.subtree].fixed_cost;
            fixed_cost.distance = fixed_cost.distance.saturating_add(nearest);
        }
    }

    /// Makes the job prefer the subtrees with the fewest free GPUs (best fit). A job without a size
    /// gets the CPUs around its GPUs, so it pays a larger penalty for a site that has at most half
    /// as many units per GPU as the best site.
    fn add_gpu_fragmentation(&mut self) {
        let Some(inventory) = &self.devices.gpus else {
            return;
        };
        let (tree, eligible) = (&mut self.tree, &self.devices.eligible_gpus);
        let local_cpus = |gpu: usize| &inventory.free[gpu].local_cpus;
        let mut free = vec![0_u32; tree.subtrees.len()];
        for gpus in eligible.chunk_by(|&a, &b| local_cpus(a) == local_cpus(b)) {
            for subtree in tree.path_to(tree.subtree_around(local_cpus(gpus[0]))) {
                free[subtree] += gpus.len() as u32;
            }
        }
        for (subtree, &gpus) in tree.subtrees.iter_mut().zip(&free) {
            subtree.fixed_cost.fragmentation += fragmentation::FREE_GPU * u64::from(gpus);
        }
        if self.context.job.size().is_some() {
            return;
        }
        let units_per_gpu = |site: &tree::Site| site.units.checked_div(free[site.subtree]);
        let largest = tree.sites.iter().filter_map(units_per_gpu).max();
        for site in &tree.sites {
            let both = largest.zip(units_per_gpu(site));
            let ratio = both.map_or(1, |(largest, own)| largest / own.max(1));
            tree.subtrees[site.subtree].fixed_cost.fragmentation +=
                fragmentation::HALVED_CPUS * u64::from(ratio.max(1).ilog2());
        }
    }

    /// What the task with this local rank still needs. `None` stands for any task of a new job.
    pub(super) fn demand(&self, task: Option<usize>) -> Demand {
        let mut demand = Demand::default();
        let before = task.and_then(|task| self.context.old_tasks.get(task));
        for (kind, memory) in self.memory.iter().enumerate() {
            demand.memory[kind] = memory.supply.per_task;
            let Some(before) = before.filter(|_| memory.job_total.is_none()) else {
                continue;
            };
            for charge in memory::kept(before, memory.page_size, memory.supply.per_task) {
                demand.memory[kind] -= charge.bytes;
                let site = self.site_reaching(charge.node, &memory.supply, before.cpus.as_ref());
                demand.required.extend(site.filter(|_| !memory.spills));
            }
        }
        demand.required.sort_unstable();
        demand.required.dedup();
        demand.required.truncate(self.max_sites() as usize);
        if let Some(inventory) = &self.devices.gpus {
            let fixed = task.map_or(&[][..], |task| self.devices.fixed_gpus_of(task));
            let around = |&gpu: &usize| self.tree.subtree_around(&inventory.free[gpu].local_cpus);
            demand.subtrees = self.tree.with_ancestors(fixed.iter().map(around));
            demand.gpus = match task {
                None => self.gpus.supply.per_task,
                Some(_) => (inventory.per_task - fixed.len()) as u64,
            };
        }
        demand
    }

    /// A site that can reach `node`, preferably one that has some of `old_cpus`.
    fn site_reaching(
        &self,
        node: NodeId,
        supply: &Supply,
        old_cpus: Option<&CpuSet>,
    ) -> Option<usize> {
        let source = memory::index(self.context.topology, node)?;
        let sites =
            (0..self.tree.sites.len()).filter(|&site| supply.reachable[site].contains(&source));
        sites.min_by_key(|&site| {
            old_cpus.is_none_or(|old_cpus| old_cpus.is_disjoint(&self.tree.cpus_of(site)))
        })
    }

    /// Whether a resize would leave a task's pages on a node that no site can reach.
    pub(super) fn has_unreachable_pages(&self) -> bool {
        let mut charges = self.context.old_tasks.iter().flat_map(|task| &task.charges);
        let supply = self.memory.first().map(|memory| &memory.supply);
        supply.is_some_and(|supply| {
            charges.any(|charge| self.site_reaching(charge.node, supply, None).is_none())
        })
    }

    /// The most sites in which a task can have a unit.
    pub(super) fn max_sites(&self) -> u32 {
        self.context
            .job
            .size()
            .map_or(u32::MAX, |_| self.units.per_task)
    }

    /// The resources that a task must get in full: GPUs, and memory that may not spill.
    pub(super) fn hard_supplies(&self) -> impl Iterator<Item = &Supply> {
        let memory = self.memory.iter().filter(|memory| !memory.spills);
        let gpus = self.devices.gpus.as_ref().map(|_| &self.gpus.supply);
        memory.map(|memory| &memory.supply).chain(gpus)
    }

    /// How many tasks fit inside a site, if no other site uses the memory and GPUs that it reaches.
    pub(super) fn slots(&self, site: usize) -> u32 {
        let slots = self
            .hard_supplies()
            .map(|supply| supply.slots(site..site + 1));
        slots.fold(self.tree.sites[site].units / self.units.per_task, u32::min)
    }

    /// Quick tests of memory that avoid most hopeless searches. `false` proves that the job does
    /// not fit.
    pub(super) fn may_fit(&self) -> bool {
        let (sites, tasks) = (&self.tree.sites, self.tasks.len() as u128);
        let mut kinds = self.memory.iter().filter(|memory| !memory.spills);
        let has_enough = |MemoryResource { supply, .. }: &MemoryResource| {
            let (per_task, mut max_tasks, mut max_bytes) = (u128::from(supply.per_task), 0, 0);
            for (index, site) in sites.iter().enumerate() {
                let bytes = u128::from(supply.capacity_of(index..index + 1));
                let units = u128::from(site.units);
                // A task in n sites takes at least 1/n of its memory from one of them.
                max_tasks += units.min(bytes * u128::from(self.max_sites()) / per_task.max(1));
                // A task needs a unit in a site to use that site's memory.
                max_bytes += bytes.min(units * per_task);
            }
            max_tasks >= tasks
                && max_bytes >= tasks * per_task
                && u128::from(supply.slots(0..sites.len())) >= tasks
        };
        self.context.is_resize() || kinds.all(has_enough)
    }

    /// Whether tasks on these CPUs would have their memory, and enough cores for their roles. This
    /// judges placements that were made without a search.
    pub(super) fn accepts(&self, shares: &[CpuSet]) -> bool {
        let Context { topology, job, .. } = self.context;
        let shares_with_memory = if self.memory.is_empty() { &[] } else { shares };
        let sites_of = |cpus| self.tree.sites_of(topology, cpus);
        let sites = Vec::from_iter(shares_with_memory.iter().map(sites_of));
        let demands = Vec::from_iter((0..sites.len()).map(|task| self.demand(Some(task))));
        let tasks = || sites.iter().zip(&demands);
        let has_memory =
            |(kind, MemoryResource { supply, spills, .. }): (usize, &MemoryResource)| {
                let mut flow = Flow::new(supply.capacity.clone());
                *spills
                    || tasks().all(|(sites, demand)| {
                        let nodes = supply.sources_of(sites.iter().copied());
                        flow.claim(&nodes, demand.memory[kind]) == 0
                    })
            };
        let has_roles =
            |cpus: &CpuSet| Cores::new(topology, cpus).runs.len() >= self.units.per_task as usize;
        self.memory.iter().enumerate().all(has_memory)
            && tasks()
                .all(|(sites, demand)| demand.required.iter().all(|site| sites.contains(site)))
            && self.has_layout_memory(sites.iter().flatten().copied())
            && (job.roles.is_empty() || job.size().is_some() || shares.iter().all(has_roles))
    }

    /// Whether these sites together reach enough memory for the job's arenas and banks.
    pub(super) fn has_layout_memory(&self, sites: impl Iterator<Item = usize> + Clone) -> bool {
        self.memory.iter().all(|memory| {
            let reachable = || memory.supply.capacity_of_any(sites.clone());
            memory.job_total.is_none_or(|total| reachable() >= total)
        })
    }

    /// The cost of taking `units` from a site: memory that spills, and NICs that are not local.
    pub(super) fn site_cost(&self, site: usize, units: u32) -> Cost {
        let per_task = self.units.per_task;
        let spill = |MemoryResource { supply, .. }: &MemoryResource| {
            let wanted = u128::from(supply.per_task) * u128::from(units) / u128::from(per_task);
            let room = supply.capacity_of(site..site + 1);
            u64::try_from(wanted)
                .unwrap_or(u64::MAX)
                .saturating_sub(room)
        };
        let far_nics = self.devices.nics.as_ref().map_or(0, |inventory| {
            let uses = units
                .div_ceil(per_task)
                .saturating_mul(inventory.per_task as u32);
            uses.saturating_sub(self.local_nics[site])
        });
        let spilling = self.memory.iter().filter(|memory| memory.spills);
        Cost {
            spill: spilling.map(spill).fold(0, u64::saturating_add),
            far_nics,
            ..Cost::default()
        }
    }

    /// Whether [`cell_cost`](Self::cell_cost) is the same for any number of units.
    pub(super) fn has_constant_cost(&self, cell: usize) -> bool {
        self.context.topology.cpu_kinds().len() < 2 && !self.tree.cells[cell].outside_l3
    }

    /// The cost of taking `units` from a cell, the fastest cores first.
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

    /// The distance between the NUMA nodes of two CPUs, or 0 if it is unknown.
    pub(super) fn distance(&self, from: CpuId, to: CpuId) -> u32 {
        let topology = self.context.topology;
        let nodes = tree::node_of(topology, from).zip(tree::node_of(topology, to));
        nodes
            .and_then(|(from, to)| topology.distance(from, to))
            .unwrap_or(0)
    }
}
