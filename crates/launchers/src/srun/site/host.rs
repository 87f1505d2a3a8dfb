//! Finds the lines that describe a host, and applies them to its machine.

use std::collections::BTreeMap;

use pinfold_topo_model::{CpuSet, Device, DeviceId, Level, Topology};

use super::{GpuLine, Mentions, NodeLine, Partition, Site};
use crate::shape::Shape;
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
    /// In Slurm's order. None is listed for a step that asks for none.
    pub(in crate::srun) gpus: Vec<Gpu>,
    /// Whether `gres.conf` lists them.
    pub(in crate::srun) lists_gpus: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::srun) struct Gpu {
    pub(in crate::srun) id: DeviceId,
    pub(in crate::srun) near: CpuSet,
    /// `None` if no file says, and empty if it has no type.
    pub(in crate::srun) kind: Option<String>,
}

impl Site {
    /// The lines that name a host, if the site has such a node.
    pub(in crate::srun) fn mentions_of(&self, name: &str) -> Option<&Mentions> {
        let mentions = self.mentions.get(name);
        mentions.filter(|mentions| mentions.node.is_some() || !self.lists_nodes())
    }

    /// The settings of the node with this name. An error says why there are none.
    pub(in crate::srun) fn settings_of(
        &self,
        (name, mentions): (&str, &Mentions),
        srun: &Srun,
        topology: &Topology,
    ) -> Result<HostSettings, String> {
        let machine = Shape::over(topology, topology.cpus());
        let settings = self.on_machine(mentions, srun, &machine);
        let settings = settings.map_err(|problem| format!("node {name} {problem}"))?;
        self.completed(settings, (name, mentions), srun, &machine)
    }

    /// The settings of a host whose name the site does not know: those of its nodes that are like
    /// the machine, with the name of one.
    pub(in crate::srun) fn settings_like(
        &self,
        srun: &Srun,
        topology: &Topology,
    ) -> Result<(HostSettings, Option<&str>), String> {
        let mut kinds = BTreeMap::new();
        for name in self.mentions.keys() {
            if let Some(mentions) = self.mentions_of(name) {
                kinds.entry(mentions).or_insert(name.as_str());
            }
        }
        let asked = self.asked_partition(srun)?;
        if let Some(partition) = asked {
            kinds.retain(|mentions, _| self.has(partition, mentions));
        }
        // The files may lack a feature that a plugin adds.
        if let Some(constraint) = &srun.constraint
            && kinds
                .keys()
                .any(|mentions| self.meets(constraint, mentions))
        {
            kinds.retain(|mentions, _| self.meets(constraint, mentions));
        }
        if kinds.is_empty() {
            let unnamed = ("of this machine", &Mentions::default());
            return Ok((self.settings_of(unnamed, srun, topology)?, None));
        }

        let machine = Shape::over(topology, topology.cpus());
        let (mut alike, mut misfit) = (Vec::new(), None);
        for (mentions, name) in kinds {
            match self.on_machine(mentions, srun, &machine) {
                Ok(settings) => alike.push((name, mentions, settings)),
                Err(problem) => _ = misfit.get_or_insert(format!("{name} {problem}")),
            }
        }
        // A step goes to the nodes that have its GPUs, and of those to the default partition's.
        if alike.iter().any(|(.., node)| !node.gpus.is_empty()) {
            alike.retain(|(.., node)| !node.gpus.is_empty());
        }
        if let Some(default) = self.default_partition().filter(|_| asked.is_none())
            && alike
                .iter()
                .any(|(_, mentions, _)| self.has(default, mentions))
        {
            alike.retain(|(_, mentions, _)| self.has(default, mentions));
        }
        let mut alike = alike.into_iter().map(|(name, mentions, settings)| {
            (
                name,
                self.completed(settings, (name, mentions), srun, &machine),
            )
        });
        let Some((name, settings)) = alike.next() else {
            let misfit = misfit.unwrap_or_default();
            return Err(format!(
                "no node of the site is like this machine: {misfit}"
            ));
        };
        match alike.find(|(_, others)| *others != settings) {
            Some((other, _)) => Err(format!(
                "this machine could be the site's node {name} or {other}, whose settings differ: give the host's name, or srun's --partition"
            )),
            None => Ok((settings?, Some(name))),
        }
    }

    /// An error says how the node differs from the machine.
    fn on_machine(
        &self,
        mentions: &Mentions,
        srun: &Srun,
        machine: &Shape,
    ) -> Result<HostSettings, String> {
        let unlisted = NodeLine::default();
        let node = mentions.node.map_or(&unlisted, |node| &self.nodes[node]);
        let level = self.sockets.or(node.socket_level).unwrap_or(Level::Package);
        let sockets = machine.spans(level);
        if sockets.iter().map(ExactSizeIterator::len).sum::<usize>() != machine.threads.len() {
            return Err(format!(
                "counts each {level} as a socket, and the machine has CPUs outside any"
            ));
        }
        let per_board = node.sockets_per_board;
        let of_boards = per_board.map(|sockets| sockets.saturating_mul(node.boards.unwrap_or(1)));
        // A node may count its cores as CPUs, which is an error only if it turns out to be the host.
        let cpus = node
            .cpus
            .filter(|&cpus| cpus as usize != machine.cores.len());
        for (key, said, real) in [
            ("Sockets", node.sockets.or(of_boards), sockets.len()),
            (
                "CoresPerSocket",
                node.cores_per_socket,
                machine.cores.len() / sockets.len().max(1),
            ),
            (
                "ThreadsPerCore",
                node.threads_per_core,
                machine.threads_per_core(),
            ),
            ("CPUs", cpus, machine.threads.len()),
        ] {
            if let Some(said) = said.filter(|&said| said as usize != real) {
                return Err(format!("has {key}={said}, and the machine has {real}"));
            }
        }

        let spec_core = |index: usize| Some(machine.cores[*machine.core_of.get(index)?].clone());
        let spec_cores = node
            .cpu_spec_list
            .iter()
            .map(|cpu| spec_core(cpu.0 as usize));
        let spec_cores: Vec<_> = spec_cores.collect::<Option<_>>().ok_or_else(|| {
            let (list, cpus) = (&node.cpu_spec_list, machine.threads.len());
            format!("has CpuSpecList={list}, and the machine has {cpus} CPUs")
        })?;
        let lines = self.gpus_of_all.iter().chain(&mentions.gpus);
        let lines = lines.filter(|_| srun.needs_devices());
        let lines: Vec<&GpuLine> = lines.map(|&line| &self.gpus[line]).collect();
        let is_detected = mentions.detects_gpus.unwrap_or(self.detects_gpus);
        let is_without = self.counts_gpus && node.gpus.is_empty() && lines.is_empty();
        Ok(HostSettings {
            sockets: level,
            core_spec_count: node.core_spec_count,
            spec_cpus: machine.cpus(spec_cores.into_iter().flatten()),
            node_bind: node.cpu_bind.clone(),
            partition_bind: None,
            gpus: match srun.needs_devices() && !is_without {
                true => gpus(node, &lines, is_detected, machine)?,
                false => Vec::new(),
            },
            lists_gpus: !lines.is_empty(),
        })
    }

    /// Adds what the partition says, and refuses what is not modelled.
    fn completed(
        &self,
        mut settings: HostSettings,
        (name, mentions): (&str, &Mentions),
        srun: &Srun,
        machine: &Shape,
    ) -> Result<HostSettings, String> {
        let refused =
            |setting: String| Err(format!("{setting} affects placement and is not supported"));
        if self.enforces_gres_binding && srun.needs_devices() {
            return refused("SelectTypeParameters=ENFORCE_BINDING_GRES".to_owned());
        }
        if let Some(node) = mentions.node.map(|node| &self.nodes[node]) {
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

        let is_unnamed = *mentions == Mentions::default();
        let has_node = |&partition: &usize| is_unnamed || self.has(partition, mentions);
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

    /// The first of srun's partitions that the site has. Where the files list none, any name will do.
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

    fn has(&self, partition: usize, mentions: &Mentions) -> bool {
        let Partition {
            has_all_nodes,
            features,
            ..
        } = &self.partitions[partition];
        *has_all_nodes
            || mentions.partitions.contains(&partition)
            || features
                .iter()
                .any(|feature| self.may_have(feature, mentions))
    }

    /// A node without a line could have any feature.
    fn may_have(&self, feature: &str, mentions: &Mentions) -> bool {
        (mentions.node).is_none_or(|node| self.nodes[node].features.contains(feature))
    }

    /// Whether a node meets a `--constraint` such as `gpu&hbm80g|cpu`.
    fn meets(&self, constraint: &str, mentions: &Mentions) -> bool {
        let mut choices = constraint.split('|').map(|choice| choice.split(['&', ',']));
        choices.any(|mut features| features.all(|feature| self.may_have(feature, mentions)))
    }
}

/// The machine's GPUs that a node has. Slurm numbers them by PCI address, as their files are.
fn gpus(
    node: &NodeLine,
    lines: &[&GpuLine],
    is_detected: bool,
    machine: &Shape,
) -> Result<Vec<Gpu>, String> {
    // A GPU that a cgroup hides keeps its number.
    let mut present: Vec<(DeviceId, &Device)> = Vec::new();
    for device in machine.topology.devices().unwrap_or_default() {
        if !device.partitions.is_empty() || (device.hidden && !device.is_integrated()) {
            present.extend(device.ids().map(|id| (id, device)));
        }
    }
    let kind = match &node.gpus[..] {
        [(kind, _)] => Some(kind.clone().unwrap_or_default()),
        _ => None,
    };
    let counted: u64 = node.gpus.iter().map(|&(_, count)| u64::from(count)).sum();
    let differs = |count| format!("has {count} GPUs, and the machine has {}", present.len());

    let mut gpus = Vec::new();
    if lines.is_empty() {
        if counted > 0 && counted != present.len() as u64 {
            return Err(differs(counted));
        }

        if node.gpus.len() > 1 {
            return Err(
                "has GPUs of several types, and no gres.conf says which is which".to_owned(),
            );
        }
        gpus.extend(
            present
                .iter()
                .map(|&(id, device)| (id, device, device.cpus.clone(), kind.clone())),
        );
    }
    let files = lines
        .iter()
        .flat_map(|&line| line.files.iter().map(move |&file| (file, line)));
    let mut files: Vec<(u32, &GpuLine)> = files.take(present.len() + 1).collect();
    files.sort_by_key(|&(file, _)| file);
    for (place, &(file, line)) in files.iter().enumerate() {
        // Where a GPU is left out, as for a repair, the others keep their numbers.
        let index = if files.len() < present.len() {
            file as usize
        } else {
            place
        };
        let &(id, device) = present
            .get(index)
            .ok_or_else(|| differs(lines.iter().map(|line| line.files.len() as u64).sum()))?;
        if gpus.last().is_some_and(|last| last.0 == id) {
            return Err(format!("has the GPU with number {file} twice"));
        }
        let near = match &line.cores {
            Some(cores) => {
                let spans = cores
                    .iter()
                    .map(|core| machine.cores.get(core.0 as usize).cloned());
                let spans: Vec<_> = spans.collect::<Option<_>>().ok_or_else(|| {
                    format!(
                        "has a GPU with Cores={cores}, and the machine has {} cores",
                        machine.cores.len()
                    )
                })?;
                machine.cpus(spans.into_iter().flatten())
            }
            None if is_detected => device.cpus.clone(),
            None => machine.topology.cpus().clone(),
        };
        let kind = line.kind.clone().or_else(|| kind.clone());
        gpus.push((id, device, near, kind));
    }
    let usable = gpus
        .into_iter()
        .filter(|(_, device, ..)| !device.partitions.is_empty());
    Ok(usable
        .map(|(id, _, near, kind)| Gpu { id, near, kind })
        .collect())
}
