//! What a site's `slurm.conf` and `gres.conf` say about placement.

mod gres_conf;
mod host;
mod slurm_conf;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use pinfold_topo_model::{CpuSet, Level};

pub(super) use self::host::{Gpu, HostSettings};
use self::syntax::Reader;
use super::CpuBind;
use crate::FlagError;

/// The entries of `SlurmdParameters` that make another level count as a socket.
pub(super) const SOCKET_LEVELS: [(&str, Level); 2] = [
    ("l3cache_as_socket", Level::L3),
    ("numa_node_as_socket", Level::Numa),
];
/// An entry of `SchedulerParameters`.
pub(super) const SPEC_CORES_FIRST: &str = "spec_cores_first";
// Entries of `SelectTypeParameters`, spelt as in Slurm's manual.
pub(super) const BLOCK_BY_DEFAULT: &str = "CR_CORE_DEFAULT_DIST_BLOCK";
pub(super) const ONE_TASK_PER_CORE: &str = "CR_ONE_TASK_PER_CORE";
pub(super) const PACK_NODES: &str = "CR_Pack_Nodes";
const ENFORCE_BINDING: &str = "ENFORCE_BINDING_GRES";

/// The settings of a Slurm site that affect placement. The default is a typical site's.
#[derive(Clone, Debug, Default)]
pub struct SlurmSite(pub(super) Arc<Site>);

impl SlurmSite {
    /// Reads the files at these paths, and those that they include. `read` gives a file's text.
    ///
    /// `slurm_conf` may also hold the output of `scontrol show config`, `scontrol show node` and
    /// `scontrol show partition`.
    ///
    /// # Errors
    /// If a file cannot be read or understood, or has a setting for the whole site that affects
    /// placement and is not supported.
    pub fn read(
        slurm_conf: Option<&str>,
        gres_conf: Option<&str>,
        read: impl Fn(&str) -> io::Result<String>,
    ) -> Result<Self, FlagError> {
        let (mut site, mut reader) = (Site::default(), Reader::new(&read));
        if let Some(path) = slurm_conf {
            site.read_slurm_conf(path, &mut reader)?;
        }
        if let Some(path) = gres_conf {
            site.read_gres_conf(path, &mut reader)?;
        }
        Ok(Self(Arc::new(site)))
    }
}

#[derive(Debug, Default)]
pub(super) struct Site {
    pub(super) has_slurm_conf: bool,
    /// What counts as a socket, if not a package.
    sockets: Option<Level>,
    pub(super) spec_cores_first: bool,
    /// `AllowSpecResourcesUsage=NO`: `--core-spec` and `--thread-spec` are ignored.
    pub(super) ignores_spec_flags: bool,
    /// The binding that `TaskPluginParam` names.
    pub(super) cpu_bind: Option<CpuBind>,
    pub(super) autobind: Option<Level>,
    pub(super) block_by_default: bool,
    pub(super) one_task_per_core: bool,
    pub(super) pack_nodes: bool,
    enforces_gres_binding: bool,
    /// Whether a cgroup keeps tasks on their step's CPUs.
    pub(super) constrains_cores: bool,
    nodes: Vec<NodeLine>,
    partitions: Vec<Partition>,
    gpus: Vec<GpuLine>,
    /// The indexes in `gpus` of the lines without `NodeName`, which apply to every node.
    gpus_of_all: Vec<usize>,
    /// `AutoDetect`: whether Slurm asks the driver for what a GPU's line leaves out.
    detects_gpus: bool,
    /// Whether any node has GPUs in its `Gres`. If none has, the file may be an excerpt, so the
    /// machine's GPUs are used.
    counts_gpus: bool,
    /// For each node that the files name, the lines that name it.
    node_entries: BTreeMap<String, NodeEntry>,
}

/// What the files say of one node, mostly as indexes into a [`Site`]'s lines.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeEntry {
    node: Option<usize>,
    partitions: Vec<usize>,
    gpus: Vec<usize>,
    /// The node's own `AutoDetect`.
    detects_gpus: Option<bool>,
}

/// A `NodeName` line, with the defaults of the `NodeName=DEFAULT` lines before it.
#[derive(Clone, Debug, Default)]
struct NodeLine {
    cpus: Option<u32>,
    boards: Option<u32>,
    sockets: Option<u32>,
    sockets_per_board: Option<u32>,
    cores_per_socket: Option<u32>,
    threads_per_core: Option<u32>,
    socket_level: Option<Level>,
    core_spec_count: u32,
    /// Logical indexes of threads, counted by socket, then core, then thread.
    cpu_spec_list: CpuSet,
    cpu_bind: Option<CpuBind>,
    /// Each type of GPU with its count.
    gpus: Vec<(Option<String>, u32)>,
    restricted_cores: u32,
    /// In lower case.
    features: Arc<BTreeSet<String>>,
}

/// A `PartitionName` line, with the defaults of the `PartitionName=DEFAULT` lines before it.
#[derive(Clone, Debug, Default)]
struct Partition {
    name: String,
    is_default: bool,
    has_all_nodes: bool,
    /// A node with any of these features belongs to the partition too, through a `NodeSet`.
    features: BTreeSet<String>,
    cpu_bind: Option<CpuBind>,
    /// By key, the settings that are an error for a step in this partition.
    unsupported: BTreeMap<&'static str, String>,
}

/// A `Name=gpu` line.
#[derive(Debug)]
struct GpuLine {
    kind: Option<String>,
    /// For each GPU, the number at the end of its device file's name.
    files: Vec<u32>,
    /// `Cores=`: logical indexes of cores, counted by socket and then core.
    cores: Option<CpuSet>,
}

impl Site {
    pub(super) fn lists_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }
}
