//! Finds the lines that describe a host, and applies them to its machine.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, Device, DeviceId, Level, Topology};

use super::{ENFORCE_BINDING, GpuLine, NodeEntry, NodeLine, Partition, Site};
use crate::machine_view::MachineView;
use crate::srun::{CpuBind, Srun};

/// What the site says of one host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::srun) struct HostSettings {
    pub(in crate::srun) sockets: Level,
    pub(in crate::srun) core_spec_count: u32,
    /// The CPUs of the cores that `CpuSpecList` touches.
    pub(in crate::srun) spec_cpus: CpuSet,
    pub(in crate::srun) node_bind: Option<CpuBind>,
    pub(in crate::srun) partition_bind: Option<CpuBind>,
    /// The host's GPUs in Slurm's order. Empty if the step asks for no GPU.
    pub(in crate::srun) gpus: Vec<Gpu>,
    /// Whether `gres.conf` lists the host's GPUs.
    pub(in crate::srun) lists_gpus: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::srun) struct Gpu {
    pub(in crate::srun) id: DeviceId,
    pub(in crate::srun) near: CpuSet,
    /// The GPU's type, such as `a100`. `None` if no file says, and empty if the files give it no
    /// type.
    pub(in crate::srun) kind: Option<String>,
}

impl Site {
    /// The lines that name a host, if the site has such a node.
    pub(in crate::srun) fn entry_of(&self, name: &str) -> Option<&NodeEntry> {
        let entry = self.node_entries.get(name);
        entry.filter(|entry| entry.node.is_some() || !self.lists_nodes())
    }

    /// The settings of the node with this name. An error says why there are none.
    pub(in crate::srun) fn settings_of(
        &self,
        (name, entry): (&str, &NodeEntry),
        srun: &Srun,
        topology: &Topology,
    ) -> Result<HostSettings, String> {
        let machine = MachineView::new(topology, topology.cpus());
        let settings = self.on_machine(entry, srun, &machine);
        let settings = settings.map_err(|problem| format!("node {name} {problem}"))?;
        self.with_partition(settings, (name, entry), srun, &machine)
    }

    /// The settings for a host whose name the site does not know, and the name of the node that
    /// they come from. They are the settings of the site's nodes that match the machine, which must
    /// all agree.
    pub(in crate::srun) fn settings_like(
        &self,
        srun: &Srun,
        topology: &Topology,
    ) -> Result<(HostSettings, Option<&str>), String> {
        let asked = self.asked_partition(srun)?;
        let kinds = self.kinds_of_node(asked, srun.constraint.as_deref());
        if kinds.is_empty() {
            let unnamed = ("of this machine", &NodeEntry::default());
            return Ok((self.settings_of(unnamed, srun, topology)?, None));
        }

        let machine = MachineView::new(topology, topology.cpus());
        let (mut matching, mut first_mismatch) = (Vec::new(), None);
        for (entry, name) in kinds {
            match self.on_machine(entry, srun, &machine) {
                Ok(settings) => matching.push((name, entry, settings)),
                Err(problem) => _ = first_mismatch.get_or_insert(format!("{name} {problem}")),
            }
        }
        // Slurm sends a step to nodes that have the GPUs that it asks for, and among those to the
        // default partition.
        prefer(&mut matching, |(.., settings)| !settings.gpus.is_empty());
        if let Some(default) = self.default_partition().filter(|_| asked.is_none()) {
            prefer(&mut matching, |(_, entry, _)| {
                self.is_in_partition(default, entry)
            });
        }
        let mut matching = matching.into_iter().map(|(name, entry, settings)| {
            let settings = self.with_partition(settings, (name, entry), srun, &machine);
            (name, settings)
        });
        let Some((name, settings)) = matching.next() else {
            let first_mismatch = first_mismatch.unwrap_or_default();
            return Err(format!(
                "no node of the site is like this machine: {first_mismatch}"
            ));
        };
        match matching.find(|(_, others)| *others != settings) {
            Some((other, _)) => Err(format!(
                "this machine could be the site's node {name} or {other}, whose settings differ: give the host's name, or srun's --partition"
            )),
            None => Ok((settings?, Some(name))),
        }
    }

    /// The distinct entries of the nodes that `-p` and `-C` select, each with one node's name.
    fn kinds_of_node(
        &self,
        partition: Option<usize>,
        constraint: Option<&str>,
    ) -> Vec<(&NodeEntry, &str)> {
        let mut kinds = BTreeMap::new();
        for name in self.node_entries.keys() {
            if let Some(entry) = self.entry_of(name) {
                kinds.entry(entry).or_insert(name.as_str());
            }
        }
        let mut kinds = Vec::from_iter(kinds);
        if let Some(partition) = partition {
            kinds.retain(|(entry, _)| self.is_in_partition(partition, entry));
        }
        // A plugin can add features that the files lack, so a constraint that no node meets is
        // ignored.
        if let Some(constraint) = constraint {
            prefer(&mut kinds, |(entry, _)| self.meets(constraint, entry));
        }
        kinds
    }

    /// Applies a node's lines to the machine. An error says how the node differs from the machine.
    fn on_machine(
        &self,
        entry: &NodeEntry,
        srun: &Srun,
        machine: &MachineView,
    ) -> Result<HostSettings, String> {
        let unlisted = NodeLine::default();
        let node = entry.node.map_or(&unlisted, |node| &self.nodes[node]);
        let level = self.sockets.or(node.socket_level).unwrap_or(Level::Package);
        node.check_counts(level, machine)?;

        let spec_core = |index: usize| Some(machine.cores[*machine.core_of.get(index)?].clone());
        let spec_cores = node
            .cpu_spec_list
            .iter()
            .map(|cpu| spec_core(cpu.0 as usize));
        let spec_cores: Vec<_> = spec_cores.collect::<Option<_>>().ok_or_else(|| {
            let (list, cpus) = (&node.cpu_spec_list, machine.threads.len());
            format!("has CpuSpecList={list}, and the machine has {cpus} CPUs")
        })?;
        let lines = self.gpus_of_all.iter().chain(&entry.gpus);
        let lines = lines.filter(|_| srun.needs_devices());
        let lines: Vec<&GpuLine> = lines.map(|&line| &self.gpus[line]).collect();
        let is_detected = entry.detects_gpus.unwrap_or(self.detects_gpus);
        let has_no_gpus = self.counts_gpus && node.gpus.is_empty() && lines.is_empty();
        Ok(HostSettings {
            sockets: level,
            core_spec_count: node.core_spec_count,
            spec_cpus: machine.cpus(spec_cores.into_iter().flatten()),
            node_bind: node.cpu_bind.clone(),
            partition_bind: None,
            gpus: match srun.needs_devices() && !has_no_gpus {
                true => gpus(node, &lines, is_detected, machine)?,
                false => Vec::new(),
            },
            lists_gpus: !lines.is_empty(),
        })
    }

    /// Adds the partition's settings, and refuses any setting that is not modelled.
    fn with_partition(
        &self,
        mut settings: HostSettings,
        (name, entry): (&str, &NodeEntry),
        srun: &Srun,
        machine: &MachineView,
    ) -> Result<HostSettings, String> {
        let refused =
            |setting: String| Err(format!("{setting} affects placement and is not supported"));
        if self.enforces_gres_binding && srun.needs_devices() {
            return refused(format!("SelectTypeParameters={ENFORCE_BINDING}"));
        }
        if let Some(node) = entry.node.map(|node| &self.nodes[node]) {
            if node.restricted_cores > 0 {
                return refused(format!("RestrictedCoresPerGPU={}", node.restricted_cores));
            }
            if let Some(cpus) = node
                .cpus
                .filter(|&cpus| cpus as usize != machine.threads.len())
            {
                return refused(format!(
                    "CPUs={cpus}, which counts a node's cores and not its threads,"
                ));
            }
        }

        let is_unnamed = *entry == NodeEntry::default();
        let has_node = |&partition: &usize| is_unnamed || self.is_in_partition(partition, entry);
        let chosen = self
            .asked_partition(srun)?
            .or(self.default_partition().filter(has_node));
        let possible = (0..self.partitions.len()).filter(|partition| {
            chosen.map_or_else(|| has_node(partition), |chosen| chosen == *partition)
        });
        let mut possible = possible.map(|partition| &self.partitions[partition]);
        let Some(first) = possible.next() else {
            return Ok(settings);
        };
        let differs = |other: &&Partition| {
            (&other.cpu_bind, &other.unsupported) != (&first.cpu_bind, &first.unsupported)
        };
        if let Some(other) = possible.find(differs) {
            let (first, other) = (first.name.escape_debug(), other.name.escape_debug());
            return Err(format!(
                "node {name} is in the partitions {first} and {other}, whose settings differ: give srun's --partition"
            ));
        }
        if let Some(setting) = first.unsupported.values().next() {
            return refused(format!("the partition's {setting}"));
        }
        settings.partition_bind.clone_from(&first.cpu_bind);
        Ok(settings)
    }

    /// The first partition of `--partition` that the site has. If the files list no partitions, any
    /// name is accepted.
    fn asked_partition(&self, srun: &Srun) -> Result<Option<usize>, String> {
        let Some(names) = &srun.partition else {
            return Ok(None);
        };
        let find = |name| self.partitions.iter().position(|known| known.name == name);
        let found = names.split(',').find_map(find);
        if found.is_none() && !self.partitions.is_empty() {
            return Err(format!("the site has no partition {names:?}"));
        }
        Ok(found)
    }

    fn default_partition(&self) -> Option<usize> {
        self.partitions
            .iter()
            .rposition(|partition| partition.is_default)
    }

    fn is_in_partition(&self, partition: usize, entry: &NodeEntry) -> bool {
        let Partition {
            has_all_nodes,
            features,
            ..
        } = &self.partitions[partition];
        *has_all_nodes
            || entry.partitions.contains(&partition)
            || features.iter().any(|feature| self.may_have(feature, entry))
    }

    /// A node without a `NodeName` line could have any feature.
    fn may_have(&self, feature: &str, entry: &NodeEntry) -> bool {
        (entry.node).is_none_or(|node| self.nodes[node].features.contains(feature))
    }

    /// Whether a node meets a `--constraint` such as `gpu&hbm80g|cpu`.
    fn meets(&self, constraint: &str, entry: &NodeEntry) -> bool {
        let mut choices = constraint.split('|').map(|choice| choice.split(['&', ',']));
        choices.any(|mut features| features.all(|feature| self.may_have(feature, entry)))
    }
}

/// Keeps only the items that are preferred, unless none is.
fn prefer<T>(items: &mut Vec<T>, is_preferred: impl Fn(&T) -> bool) {
    if items.iter().any(&is_preferred) {
        items.retain(is_preferred);
    }
}

impl NodeLine {
    /// Fails if the line's counts of sockets, cores or threads are not the machine's. A domain of
    /// `level` counts as a socket.
    fn check_counts(&self, level: Level, machine: &MachineView) -> Result<(), String> {
        let sockets = machine.domains(level);
        if sockets.iter().map(ExactSizeIterator::len).sum::<usize>() != machine.threads.len() {
            return Err(format!(
                "counts each {level} as a socket, and the machine has CPUs outside any"
            ));
        }
        let per_board = self.sockets_per_board;
        let of_boards = per_board.map(|sockets| sockets.saturating_mul(self.boards.unwrap_or(1)));
        // `CPUs=` may count a node's cores. Such a node still matches, and `with_partition` refuses
        // it if it is chosen.
        let cpus = self
            .cpus
            .filter(|&cpus| cpus as usize != machine.cores.len());
        for (key, stated, real) in [
            ("Sockets", self.sockets.or(of_boards), sockets.len()),
            (
                "CoresPerSocket",
                self.cores_per_socket,
                machine.cores.len() / sockets.len().max(1),
            ),
            (
                "ThreadsPerCore",
                self.threads_per_core,
                machine.threads_per_core(),
            ),
            ("CPUs", cpus, machine.threads.len()),
        ] {
            if let Some(stated) = stated.filter(|&stated| stated as usize != real) {
                return Err(format!("has {key}={stated}, and the machine has {real}"));
            }
        }
        Ok(())
    }
}

/// The machine's GPUs that a node has, given its `lines` of `gres.conf`. Slurm numbers GPUs by PCI
/// address, which is also the order of their device files.
fn gpus(
    node: &NodeLine,
    lines: &[&GpuLine],
    is_detected: bool,
    machine: &MachineView,
) -> Result<Vec<Gpu>, String> {
    // A GPU that a cgroup hides still takes up a number. It has no partitions.
    let mut present: Vec<(DeviceId, &Device)> = Vec::new();
    for device in machine.topology.devices().unwrap_or_default() {
        if !device.partitions.is_empty() || (device.hidden && !device.is_integrated()) {
            present.extend(device.ids().map(|id| (id, device)));
        }
    }
    let node_kind = match &node.gpus[..] {
        [(kind, _)] => Some(kind.clone().unwrap_or_default()),
        _ => None,
    };
    let mut gpus = Vec::new();
    let mut add = |(id, device): (DeviceId, &Device), near, kind: Option<String>| {
        let kind = kind.or_else(|| node_kind.clone());
        gpus.extend((!device.partitions.is_empty()).then_some(Gpu { id, near, kind }));
    };
    let differs = |count| format!("has {count} GPUs, and the machine has {}", present.len());

    if lines.is_empty() {
        let counted: u64 = node.gpus.iter().map(|&(_, count)| u64::from(count)).sum();
        if counted > 0 && counted != present.len() as u64 {
            return Err(differs(counted));
        } else if node.gpus.len() > 1 {
            return Err("has GPUs of several types, and no gres.conf says which is which".into());
        }
        (present.iter()).for_each(|&(id, device)| add((id, device), device.cpus.clone(), None));
    }
    let mut previous = None;
    for (index, file, line) in device_files(lines, present.len()) {
        let listed = || lines.iter().map(|line| line.files.len() as u64).sum();
        let &(id, device) = present.get(index).ok_or_else(|| differs(listed()))?;
        if previous.replace(id) == Some(id) {
            return Err(format!("has the GPU with number {file} twice"));
        }
        let near = match &line.cores {
            Some(cores) => cpus_of_cores(cores, machine)?,
            None if is_detected => device.cpus.clone(),
            None => machine.topology.cpus().clone(),
        };
        add((id, device), near, line.kind.clone());
    }
    Ok(gpus)
}

/// The device files of `lines` in ascending order: each one's index among the machine's `present`
/// GPUs, its own number, and its line.
fn device_files<'a>(lines: &[&'a GpuLine], present: usize) -> Vec<(usize, u32, &'a GpuLine)> {
    let of_line = |&line: &&'a GpuLine| line.files.iter().map(move |&file| (file, line));
    let mut files = Vec::from_iter(lines.iter().flat_map(of_line).take(present + 1));
    files.sort_by_key(|&(file, _)| file);
    // Normally the n-th file is the n-th GPU. If the lines leave a GPU out, say for a repair, the
    // file's own number is the index instead: `/dev/nvidia3` is GPU 3.
    let has_gaps = files.len() < present;
    let index = |position, file: u32| if has_gaps { file as usize } else { position };
    let files = files.into_iter().enumerate();
    Vec::from_iter(files.map(|(position, (file, line))| (index(position, file), file, line)))
}

/// The CPUs of a GPU's `Cores=`, which counts the machine's cores in logical order.
fn cpus_of_cores(cores: &CpuSet, machine: &MachineView) -> Result<CpuSet, String> {
    let threads = (cores.iter()).map(|core| machine.cores.get(core.0 as usize).cloned());
    let threads: Vec<_> = threads.collect::<Option<_>>().ok_or_else(|| {
        let count = machine.cores.len();
        format!("has a GPU with Cores={cores}, and the machine has {count} cores")
    })?;
    Ok(machine.cpus(threads.into_iter().flatten()))
}
