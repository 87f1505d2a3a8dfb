//! Reads `slurm.conf`, or what `scontrol show` prints of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_topo_model::Level;

use super::syntax::{Line, Reader, Setting};
use super::{NodeLine, Partition, Site};
use crate::FlagError;
use crate::srun::CpuBind;

/// The keys that never belong to the node or partition on the line before.
const STARTS_ANEW: [&str; 11] = [
    "NodeName",
    "NodeSet",
    "PartitionName",
    "AllowSpecResourcesUsage",
    "ConstrainCores",
    "SchedulerParameters",
    "SelectType",
    "SelectTypeParameters",
    "SlurmdParameters",
    "TaskPlugin",
    "TaskPluginParam",
];
/// Entries of `SelectTypeParameters` that change nothing inside an exclusive allocation.
const SELECTS_ALIKE: [&str; 10] = [
    "none",
    "cr_core",
    "cr_core_memory",
    "cr_cpu",
    "cr_cpu_memory",
    "cr_lln",
    "cr_no_dist_topo_block",
    "ll_shared_gres",
    "multiple_sharing_gres_pj",
    "one_task_per_sharing_gres",
];

/// What earlier lines leave for later ones.
#[derive(Default)]
struct Defaults {
    node: NodeLine,
    partition: Partition,
    partition_nodes: Option<Setting>,
    /// The nodes that each `NodeSet` names, and the features that bring it more.
    node_sets: BTreeMap<String, (Vec<String>, Vec<String>)>,
}

impl Site {
    pub(super) fn read_slurm_conf(
        &mut self,
        path: &str,
        reader: &mut Reader,
    ) -> Result<(), FlagError> {
        self.has_slurm_conf = true;
        let lines = records(reader.lines(path)?);
        if lines.is_empty() {
            let (path, reason) = (path.to_owned(), "the file has no setting".to_owned());
            return Err(FlagError::File { path, reason });
        }
        let mut defaults = Defaults::default();
        let mut general = BTreeMap::new();
        for line in &lines {
            let outcome = if line.starts_with("NodeName") {
                self.read_node(line, &mut defaults.node, reader)
            } else if line.starts_with("NodeSet") {
                let nodes = line
                    .get("Nodes")
                    .map_or(Ok(Vec::new()), |list| reader.names(list));
                let features = line
                    .get("Feature")
                    .into_iter()
                    .flat_map(Setting::words)
                    .collect();
                let name = line.settings[0].value.clone();
                nodes.map(|nodes| drop(defaults.node_sets.insert(name, (nodes, features))))
            } else if line.starts_with("Name") || line.starts_with("AutoDetect") {
                Err("this is a line of gres.conf, not of slurm.conf".to_owned())
            } else {
                // Of a key that is given twice, the last value counts.
                let keys = STARTS_ANEW
                    .iter()
                    .filter(|_| !line.starts_with("PartitionName"));
                general.extend(keys.filter_map(|&key| Some((key, line.get(key)?))));
                Ok(())
            };
            outcome.map_err(|problem| line.error(problem))?;
        }
        // A partition may come before the sets that it names.
        for line in lines
            .iter()
            .filter(|line| line.starts_with("PartitionName"))
        {
            self.read_partition(line, &mut defaults, reader)
                .map_err(|problem| line.error(problem))?;
        }
        for (key, setting) in &general {
            self.read_general(key, setting)
                .map_err(FlagError::Unsupported)?;
        }
        // Only a whole file names the controller. What it leaves out has Slurm's default, whereas
        // an excerpt says nothing of it.
        let names_controller = |line: &Line| {
            line.get("SlurmctldHost")
                .or(line.get("ControlMachine"))
                .is_some()
        };
        if lines.iter().any(names_controller) {
            self.keeps_spec_cores |= !general.contains_key("AllowSpecResourcesUsage");
            if !general.contains_key("TaskPlugin") {
                let unset = "a slurm.conf without TaskPlugin, under which Slurm binds no task,";
                return Err(FlagError::Unsupported(unset.to_owned()));
            }
        }
        self.confines &= general.get("ConstrainCores").is_none_or(|on| on.is_yes());
        Ok(())
    }

    /// An error names what is not supported.
    fn read_general(&mut self, key: &str, setting: &Setting) -> Result<(), String> {
        let has = |wanted: &str| {
            let mut words = setting.words();
            words.any(|word| word.rsplit('/').next() == Some(wanted))
        };
        match key {
            "AllowSpecResourcesUsage" => self.keeps_spec_cores = !setting.is_yes(),
            "SchedulerParameters" => self.spec_cores_first = has("spec_cores_first"),
            "SlurmdParameters" => self.sockets = socket_level(setting),
            "SelectType" if !has("cons_tres") && !has("cons_res") => {
                return Err(setting.unsupported(""));
            }
            "TaskPlugin" if !has("affinity") => {
                return Err(setting.unsupported("") + ", without task/affinity,");
            }
            "TaskPlugin" => self.confines = has("cgroup"),
            "SelectTypeParameters" => {
                for word in setting.words() {
                    match word.as_str() {
                        "cr_core_default_dist_block" => self.block_by_default = true,
                        "cr_one_task_per_core" => self.one_task_per_core = true,
                        "cr_pack_nodes" => self.pack_nodes = true,
                        "enforce_binding_gres" => self.enforces_gres_binding = true,
                        word if SELECTS_ALIKE.contains(&word) => {}
                        word => return Err(setting.unsupported(word)),
                    }
                }
            }
            "TaskPluginParam" => {
                for word in setting.words() {
                    let automatic = word.strip_prefix("autobind=");
                    match (automatic.and_then(binding), binding(&word), word.as_str()) {
                        (Some(CpuBind::To(level)), ..) => self.autobind = Some(level),
                        (_, Some(bind), _) => self.cpu_bind = Some(bind),
                        (.., "verbose" | "sched" | "slurmdoffspec" | "oomkillstep") => {}
                        (.., word) => return Err(setting.unsupported(word)),
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_node(
        &mut self,
        line: &Line,
        default: &mut NodeLine,
        reader: &mut Reader,
    ) -> Result<(), String> {
        let mut node = default.clone();
        let counts = [
            (&["CPUs", "Procs", "CPUTot"][..], &mut node.cpus),
            (&["Boards"], &mut node.boards),
            (&["Sockets"], &mut node.sockets),
            (&["SocketsPerBoard"], &mut node.sockets_per_board),
            (&["CoresPerSocket"], &mut node.cores_per_socket),
            (&["ThreadsPerCore"], &mut node.threads_per_core),
        ];
        for (keys, count) in counts {
            if let Some(setting) = keys.iter().find_map(|key| line.get(key)) {
                *count = Some(setting.number()?);
            }
        }
        if line.get("SocketsPerBoard").is_some() {
            node.sockets = None;
        }
        if let Some(count) = line.get("CoreSpecCount") {
            (node.core_spec_count, node.cpu_spec_list) = (count.number()?, Default::default());
        }
        // scontrol prints both, and the list is what came of the count.
        if let Some(list) = line.get("CpuSpecList") {
            (node.core_spec_count, node.cpu_spec_list) = (0, list.indexes()?);
        }
        if let Some(count) = line.get("RestrictedCoresPerGPU") {
            let digits = count.value.split('(').next().unwrap_or_default();
            node.restricted_cores = digits.parse().map_err(|_| count.is_not("a number"))?;
        }
        if let Some(parameters) = line.get("Parameters") {
            node.socket_level = socket_level(parameters);
        }
        if let Some(bind) = line.get("CpuBind") {
            node.cpu_bind = default_binding(bind)?;
        }
        let features = ["Features", "Feature", "AvailableFeatures"];
        if let Some(features) = features.iter().find_map(|key| line.get(key)) {
            node.features = Arc::new(features.words().collect());
        }
        if let Some(gres) = line.get("Gres") {
            node.gpus = gpus(gres)?;
        }

        let names = &line.settings[0];
        if names.value.eq_ignore_ascii_case("default") {
            *default = node;
            return Ok(());
        }
        for name in reader.names(names)? {
            self.mentions.entry(name).or_default().node = Some(self.nodes.len());
        }
        self.counts_gpus |= !node.gpus.is_empty();
        self.nodes.push(node);
        Ok(())
    }

    fn read_partition(
        &mut self,
        line: &Line,
        defaults: &mut Defaults,
        reader: &mut Reader,
    ) -> Result<(), String> {
        let mut partition = defaults.partition.clone();
        partition.name.clone_from(&line.settings[0].value);
        if let Some(is_default) = line.get("Default") {
            partition.is_default = is_default.is_yes();
        }
        if let Some(bind) = line.get("CpuBind") {
            partition.cpu_bind = default_binding(bind)?;
        }
        let unlimited = ["unlimited", "infinite"];
        for (key, harmless) in [
            ("MaxCPUsPerNode", &unlimited[..]),
            ("MaxCPUsPerSocket", &unlimited),
            ("SelectTypeParameters", &SELECTS_ALIKE),
        ] {
            let Some(setting) = line.get(key) else {
                continue;
            };
            partition.unsupported.remove(key);
            if let Some(word) = setting
                .words()
                .find(|word| !harmless.contains(&word.as_str()))
            {
                partition
                    .unsupported
                    .insert(key, setting.unsupported(&word));
            }
        }
        let nodes = line
            .get("Nodes")
            .or(defaults.partition_nodes.as_ref())
            .cloned();
        if partition.name.eq_ignore_ascii_case("default") {
            (defaults.partition, defaults.partition_nodes) = (partition, nodes);
            return Ok(());
        }

        let mut members = Vec::new();
        let listed = nodes.filter(|list| list.words().next().is_some());
        for name in listed.map_or(Ok(Vec::new()), |list| reader.names(&list))? {
            match defaults.node_sets.get(&name) {
                Some((nodes, features)) => {
                    reader.count_names(nodes.len() + features.len())?;
                    members.extend_from_slice(nodes);
                    partition.features.extend(features.iter().cloned());
                }
                None => members.push(name),
            }
        }
        for name in members {
            if name.eq_ignore_ascii_case("all") {
                partition.has_all_nodes = true;
                continue;
            }
            let mentions = self.mentions.entry(name).or_default();
            mentions.partitions.push(self.partitions.len());
        }
        self.partitions.push(partition);
        Ok(())
    }
}

/// Joins the indented lines over which scontrol spreads a node or a partition.
fn records(lines: Vec<Line>) -> Vec<Line> {
    let mut records: Vec<Line> = Vec::new();
    // What an administrator has typed there may look like settings.
    let is_free_text = |line: &Line| {
        line.is_indented
            && ["Reason", "Comment", "Extra"]
                .iter()
                .any(|key| line.starts_with(key))
    };
    for line in lines.into_iter().filter(|line| !is_free_text(line)) {
        let goes_on = line.is_indented && !STARTS_ANEW.iter().any(|key| line.starts_with(key));
        match records.last_mut() {
            Some(last)
                if goes_on
                    && (last.starts_with("NodeName") || last.starts_with("PartitionName")) =>
            {
                last.settings.extend(line.settings);
            }
            _ => records.push(line),
        }
    }
    records
}

fn socket_level(parameters: &Setting) -> Option<Level> {
    parameters.words().find_map(|word| match word.as_str() {
        "l3cache_as_socket" => Some(Level::L3),
        "numa_node_as_socket" => Some(Level::Numa),
        _ => None,
    })
}

fn binding(word: &str) -> Option<CpuBind> {
    Some(match word.trim_end_matches('s') {
        "none" => CpuBind::None,
        "thread" => CpuBind::To(Level::Thread),
        "core" => CpuBind::To(Level::Core),
        "socket" => CpuBind::To(Level::Package),
        "ldom" => CpuBind::To(Level::Numa),
        _ => return None,
    })
}

/// A node's or a partition's `CpuBind`.
fn default_binding(setting: &Setting) -> Result<Option<CpuBind>, String> {
    let word = setting
        .words()
        .find(|word| word != "off" && word != "verbose");
    word.map(|word| {
        binding(&word).ok_or_else(|| setting.is_not("none, socket, ldom, core or thread"))
    })
    .transpose()
}

/// The GPUs of `gpu:a100:4(S:0,1),nic:2`, where scontrol has added the brackets.
fn gpus(gres: &Setting) -> Result<Vec<(Option<String>, u32)>, String> {
    let mut gpus = Vec::new();
    for entry in gres.words() {
        let entry = entry.split('(').next().unwrap_or_default();
        let parts: Vec<&str> = entry
            .split(':')
            .filter(|&part| part != "no_consume")
            .collect();
        let (kind, count) = match parts[..] {
            ["gpu"] => (None, "1"),
            ["gpu", count] if count.starts_with(|letter: char| letter.is_ascii_digit()) => {
                (None, count)
            }
            ["gpu", kind] => (Some(kind), "1"),
            ["gpu", kind, count] => (Some(kind), count),
            _ => continue,
        };
        let count = count
            .parse()
            .map_err(|_| gres.is_not("like gpu:4 or gpu:TYPE:4"))?;
        gpus.push((kind.map(str::to_owned), count));
    }
    gpus.retain(|&(_, count)| count > 0);
    Ok(gpus)
}
