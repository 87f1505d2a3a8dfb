//! The hosts of the allocation, with the site's settings and the flags applied.

use std::collections::BTreeMap;

use pinfold_placement::Hosts;
use pinfold_topo_model::{CpuSet, Level};

use super::site::{Gpu, HostSettings};
use super::{CpuBind, Srun};
use crate::LaunchRefusal;
use crate::machine_view::MachineView;

pub(super) struct Allocation<'a> {
    /// One entry for each distinct pair of machine and settings.
    pub(super) nodes: Vec<Node<'a>>,
    /// For each host, its index in `nodes`.
    pub(super) node_of: Vec<usize>,
    /// The site's nodes whose settings are assumed for hosts that the site does not know by name.
    pub(super) assumed_nodes: Vec<&'a str>,
}

/// A host of the allocation, which Slurm calls a node.
pub(super) struct Node<'a> {
    pub(super) srun: &'a Srun,
    pub(super) machine: usize,
    /// Its packages are what the site counts as sockets.
    pub(super) view: MachineView<'a>,
    pub(super) settings: HostSettings,
    /// For each thread, whether tasks may use it. Specialised CPUs are kept for the system.
    pub(super) usable: Vec<bool>,
    /// The GPUs that the step can have, in Slurm's order.
    pub(super) gpus: Vec<Gpu>,
}

impl<'a> Allocation<'a> {
    pub(super) fn new(
        srun: &'a Srun,
        hosts: Hosts,
        views: &[MachineView<'a>],
    ) -> Result<Self, LaunchRefusal> {
        let site = srun.site();
        let mut allocation = Self {
            nodes: Vec::new(),
            node_of: Vec::with_capacity(hosts.list().len()),
            assumed_nodes: Vec::new(),
        };
        let mut known = BTreeMap::new();
        for host in hosts.list() {
            let name = match &srun.this_node {
                Some(name) if host.name == Hosts::LOCALHOST => name,
                _ => &host.name,
            };
            let (entry, view) = (site.entry_of(name), &views[host.machine]);
            if let Some(&node) = known.get(&(host.machine, entry)) {
                allocation.node_of.push(node);
                continue;
            }
            let settings = match entry {
                Some(entry) => site.settings_of((name, entry), srun, view.topology),
                None => site
                    .settings_like(srun, view.topology)
                    .map(|(settings, assumed)| {
                        allocation.assumed_nodes.extend(assumed);
                        settings
                    }),
            };
            let settings = settings.map_err(LaunchRefusal::Site)?;
            let nodes = &mut allocation.nodes;
            let is_alike =
                |node: &Node| (node.machine, &node.settings) == (host.machine, &settings);
            let node = nodes.iter().position(is_alike).unwrap_or(nodes.len());
            if node == nodes.len() {
                nodes.push(Node::new(srun, host.machine, view, settings));
            }
            known.insert((host.machine, entry), node);
            allocation.node_of.push(node);
        }
        Ok(allocation)
    }

    pub(super) fn node(&self, host: usize) -> &Node<'a> {
        &self.nodes[self.node_of[host]]
    }

    /// The nodes' `CpuBind` setting. srun follows it only if all nodes have the same.
    pub(super) fn common_bind(&self) -> Option<&CpuBind> {
        let mut binds = self
            .nodes
            .iter()
            .map(|node| node.settings.node_bind.as_ref());
        let first = binds.next()?;
        first.filter(|_| binds.all(|bind| bind == first))
    }
}

impl<'a> Node<'a> {
    fn new(srun: &'a Srun, machine: usize, view: &MachineView<'a>, settings: HostSettings) -> Self {
        let specialised = specialised(srun, view, &settings);
        let usable = view.threads.iter().map(|&cpu| !specialised.contains(cpu));
        let mut gpus = settings.gpus.clone();
        gpus.retain(|gpu| {
            let kinds = srun.gpus.kind.as_ref().zip(gpu.kind.as_ref());
            kinds.is_none_or(|(asked, kind)| asked == kind)
                && (srun.among_gpus.as_ref()).is_none_or(|free| free.contains(&gpu.id))
        });
        Self {
            srun,
            machine,
            usable: usable.collect(),
            view: with_sockets(view.clone(), settings.sockets),
            settings,
            gpus,
        }
    }

    /// The threads of a core that tasks may use.
    pub(super) fn threads_per_core(&self) -> usize {
        self.srun
            .threads_per_core
            .map_or(self.view.threads_per_core(), |threads| threads as usize)
    }

    /// How many CPUs srun counts for a core: its usable threads, up to `--threads-per-core`.
    pub(super) fn cpus_of_core(&self, core: usize) -> usize {
        let usable = self.view.cores[core]
            .clone()
            .filter(|&thread| self.usable[thread])
            .count();
        self.srun
            .threads_per_core
            .map_or(usable, |threads| usable.min(threads as usize))
    }

    pub(super) fn cpus(&self) -> usize {
        (0..self.view.cores.len())
            .map(|core| self.cpus_of_core(core))
            .sum()
    }

    /// How many tasks fit on the node without `--overcommit`.
    pub(super) fn capacity(&self) -> u32 {
        let each = self.srun.cpus_per_task.unwrap_or(1) as usize;
        // For `--ntasks-per-core`, srun counts the specialised cores too.
        let cores = self.view.cores.len();
        let by_cores = match self.srun.tasks_per_core {
            None => usize::MAX,
            Some(1) => cores / each.div_ceil(self.threads_per_core()),
            Some(tasks) => cores.saturating_mul(tasks as usize),
        };
        (self.cpus() / each).min(by_cores) as u32
    }
}

fn with_sockets(view: MachineView, level: Level) -> MachineView {
    MachineView {
        packages: view.domains(level),
        ..view
    }
}

/// The CPUs that are kept for the system. They are counted on the whole machine, so that they do
/// not move when the allocation has only a part.
fn specialised(srun: &Srun, view: &MachineView, settings: &HostSettings) -> CpuSet {
    let (cores, threads) = match srun.spec_counts() {
        Some(counts) => counts,
        None if settings.core_spec_count == 0 => return settings.spec_cpus.clone(),
        None => (settings.core_spec_count, 0),
    };
    let machine = MachineView::new(view.topology, view.topology.cpus());
    let machine = with_sockets(machine, settings.sockets);
    // Slurm takes the last core of each socket, starting at the last socket, then the last but one
    // of each, and so on. With `spec_cores_first` it starts at the first core of the first socket.
    let mut in_order: Vec<(usize, usize)> = Vec::new();
    if srun.site().spec_cores_first {
        let sockets = machine.packages.iter();
        in_order.extend(sockets.flat_map(|socket| machine.cores_in(socket).enumerate()));
    } else {
        let sockets = machine.packages.iter().rev();
        in_order.extend(sockets.flat_map(|socket| machine.cores_in(socket).rev().enumerate()));
    }
    in_order.sort_by_key(|&(depth, _)| depth);
    let in_order = in_order
        .iter()
        .map(|&(_, core)| machine.cores[core].clone());

    let whole = in_order.clone().take(cores as usize).flatten();
    let single = (0..machine.threads_per_core()).flat_map(|depth| {
        in_order
            .clone()
            .filter_map(move |mut core| core.nth_back(depth))
    });
    machine.cpus(whole.chain(single.take(threads as usize)))
}
