//! Reads `slurm.conf`, or what `scontrol show` prints of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_topo_model::Level;

use super::syntax::{Line, Reader, Setting};
use super::{
    BLOCK_BY_DEFAULT, ENFORCE_BINDING, NodeLine, ONE_TASK_PER_CORE, PACK_NODES, Partition,
    SOCKET_LEVELS, SPEC_CORES_FIRST, Site,
};
use crate::FlagError;
use crate::command_line::value_of;
use crate::srun::{BINDING_UNITS, CpuBind};

/// Keys that start a new record. Even on an indented line, they do not continue the node or
/// partition before it.
const RECORD_KEYS: [&str; 11] = [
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
const IGNORED_SELECT_PARAMETERS: [&str; 10] = [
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

/// The `DEFAULT` lines and the `NodeSet`s that have been read so far.
#[derive(Default)]
struct Defaults {
    node: NodeLine,
    partition: Partition,
    partition_nodes: Option<Setting>,
    /// For each `NodeSet`, the nodes that it names and the features that add further nodes to it.
    node_sets: BTreeMap<String, (Vec<String>, Vec<String>)>,
}

impl Defaults {
    fn read_node_set(&mut self, line: &Line, reader: &mut Reader) -> Result<(), String> {
        let nodes = line.get("Nodes").map(|list| reader.names(list));
        let nodes = nodes.transpose()?.unwrap_or_default();
        let features = line.get("Feature").into_iter().flat_map(Setting::words);
        let name = line.settings[0].value.clone();
        self.node_sets.insert(name, (nodes, features.collect()));
        Ok(())
    }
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
                defaults.read_node_set(line, reader)
            } else if line.starts_with("Name") || line.starts_with("AutoDetect") {
                Err("this is a line of gres.conf, not of slurm.conf".to_owned())
            } else {
                // If a key is given twice, the last value counts.
                let keys = RECORD_KEYS
                    .iter()
                    .filter(|_| !line.starts_with("PartitionName"));
                general.extend(keys.filter_map(|&key| Some((key, line.get(key)?))));
                Ok(())
            };
            outcome.map_err(|problem| line.error(problem))?;
        }
        // A partition may come before the `NodeSet`s that it names, so partitions are read last.
        for line in lines
            .iter()
            .filter(|line| line.starts_with("PartitionName"))
        {
            self.read_partition(line, &mut defaults, reader)
                .map_err(|problem| line.error(problem))?;
        }
        self.read_all_general(&general, &lines)
            .map_err(FlagError::Unsupported)
    }

    /// Reads the `general` settings, which hold for the whole site. An error names an unsupported
    /// one.
    fn read_all_general(
        &mut self,
        general: &BTreeMap<&str, &Setting>,
        lines: &[Line],
    ) -> Result<(), String> {
        for (key, setting) in general {
            self.read_general(key, setting)?;
        }
        // A file that names the controller is taken to be complete, so a key that it lacks has
        // Slurm's default. Any other file may be an excerpt, in which a missing key means nothing.
        let has = |key| lines.iter().any(|line| line.get(key).is_some());
        if has("SlurmctldHost") || has("ControlMachine") {
            self.ignores_spec_flags |= !general.contains_key("AllowSpecResourcesUsage");
            if !general.contains_key("TaskPlugin") {
                let unset = "a slurm.conf without TaskPlugin, under which Slurm binds no task,";
                return Err(unset.to_owned());
            }
        }
        self.constrains_cores &= general.get("ConstrainCores").is_none_or(|on| on.is_yes());
        Ok(())
    }

    /// An error names what is not supported.
    fn read_general(&mut self, key: &str, setting: &Setting) -> Result<(), String> {
        let has = |wanted: &str| {
            let mut words = setting.words();
            words.any(|word| word.rsplit('/').next() == Some(wanted))
        };
        match key {
            "AllowSpecResourcesUsage" => self.ignores_spec_flags = !setting.is_yes(),
            "SchedulerParameters" => self.spec_cores_first = has(SPEC_CORES_FIRST),
            "SlurmdParameters" => self.sockets = socket_level(setting),
            "SelectType" if !has("cons_tres") && !has("cons_res") => {
                return Err(setting.unsupported(""));
            }
            "TaskPlugin" if !has("affinity") => {
                return Err(setting.unsupported("") + ", without task/affinity,");
            }
            "TaskPlugin" => self.constrains_cores = has("cgroup"),
            "SelectTypeParameters" => {
                for word in setting.words() {
                    let is = |keyword: &str| word.eq_ignore_ascii_case(keyword);
                    match word.as_str() {
                        _ if is(BLOCK_BY_DEFAULT) => self.block_by_default = true,
                        _ if is(ONE_TASK_PER_CORE) => self.one_task_per_core = true,
                        _ if is(PACK_NODES) => self.pack_nodes = true,
                        _ if is(ENFORCE_BINDING) => self.enforces_gres_binding = true,
                        word if IGNORED_SELECT_PARAMETERS.contains(&word) => {}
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
        node.read(line)?;
        let names = &line.settings[0];
        if names.value.eq_ignore_ascii_case("default") {
            *default = node;
            return Ok(());
        }
        for name in reader.names(names)? {
            self.node_entries.entry(name).or_default().node = Some(self.nodes.len());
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
        partition.read(line)?;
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
            let entry = self.node_entries.entry(name).or_default();
            entry.partitions.push(self.partitions.len());
        }
        self.partitions.push(partition);
        Ok(())
    }
}

impl NodeLine {
    /// Overrides the settings that `line` has.
    fn read(&mut self, line: &Line) -> Result<(), String> {
        let counts = [
            (&["CPUs", "Procs", "CPUTot"][..], &mut self.cpus),
            (&["Boards"], &mut self.boards),
            (&["Sockets"], &mut self.sockets),
            (&["SocketsPerBoard"], &mut self.sockets_per_board),
            (&["CoresPerSocket"], &mut self.cores_per_socket),
            (&["ThreadsPerCore"], &mut self.threads_per_core),
        ];
        for (keys, count) in counts {
            if let Some(setting) = keys.iter().find_map(|key| line.get(key)) {
                *count = Some(setting.number()?);
            }
        }
        if line.get("SocketsPerBoard").is_some() {
            self.sockets = None;
        }
        if let Some(count) = line.get("CoreSpecCount") {
            (self.core_spec_count, self.cpu_spec_list) = (count.number()?, Default::default());
        }
        // scontrol prints both keys, and the list has the CPUs that Slurm chose for the count.
        if let Some(list) = line.get("CpuSpecList") {
            (self.core_spec_count, self.cpu_spec_list) = (0, list.indexes()?);
        }
        if let Some(count) = line.get("RestrictedCoresPerGPU") {
            let digits = count.value.split('(').next().unwrap_or_default();
            self.restricted_cores = digits.parse().map_err(|_| count.is_not("a number"))?;
        }
        if let Some(parameters) = line.get("Parameters") {
            self.socket_level = socket_level(parameters);
        }
        if let Some(bind) = line.get("CpuBind") {
            self.cpu_bind = default_binding(bind)?;
        }
        let features = ["Features", "Feature", "AvailableFeatures"];
        if let Some(features) = features.iter().find_map(|key| line.get(key)) {
            self.features = Arc::new(features.words().collect());
        }
        if let Some(gres) = line.get("Gres") {
            self.gpus = gpus(gres)?;
        }
        Ok(())
    }
}

impl Partition {
    /// Overrides the settings that `line` has, except for its nodes.
    fn read(&mut self, line: &Line) -> Result<(), String> {
        self.name.clone_from(&line.settings[0].value);
        if let Some(is_default) = line.get("Default") {
            self.is_default = is_default.is_yes();
        }
        if let Some(bind) = line.get("CpuBind") {
            self.cpu_bind = default_binding(bind)?;
        }
        let unlimited = ["unlimited", "infinite"];
        for (key, ignored) in [
            ("MaxCPUsPerNode", &unlimited[..]),
            ("MaxCPUsPerSocket", &unlimited),
            ("SelectTypeParameters", &IGNORED_SELECT_PARAMETERS),
        ] {
            let Some(setting) = line.get(key) else {
                continue;
            };
            self.unsupported.remove(key);
            if let Some(word) = setting
                .words()
                .find(|word| !ignored.contains(&word.as_str()))
            {
                self.unsupported.insert(key, setting.unsupported(&word));
            }
        }
        Ok(())
    }
}

/// Joins the indented lines over which scontrol spreads a node or a partition.
fn records(lines: Vec<Line>) -> Vec<Line> {
    let mut records: Vec<Line> = Vec::new();
    // These keys hold free text, which may look like settings: `Reason=bad Sockets=3`.
    let is_free_text = |line: &Line| {
        line.is_indented
            && ["Reason", "Comment", "Extra"]
                .iter()
                .any(|key| line.starts_with(key))
    };
    for line in lines.into_iter().filter(|line| !is_free_text(line)) {
        let continues = line.is_indented && !RECORD_KEYS.iter().any(|key| line.starts_with(key));
        match records.last_mut() {
            Some(last)
                if continues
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
    (parameters.words()).find_map(|word| value_of(&SOCKET_LEVELS, &word))
}

fn binding(word: &str) -> Option<CpuBind> {
    match word.trim_end_matches('s') {
        "none" => Some(CpuBind::None),
        unit => value_of(&BINDING_UNITS, unit).map(CpuBind::To),
    }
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
