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

/// The settings of a Slurm site that affect placement. The default has Slurm's defaults.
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
    /// `AllowSpecResourcesUsage=NO`.
    pub(super) keeps_spec_cores: bool,
    /// The binding that `TaskPluginParam` names.
    pub(super) cpu_bind: Option<CpuBind>,
    pub(super) autobind: Option<Level>,
    pub(super) block_by_default: bool,
    pub(super) one_task_per_core: bool,
    pub(super) pack_nodes: bool,
    enforces_gres_binding: bool,
    /// Whether a cgroup keeps tasks on their step's CPUs.
    pub(super) confines: bool,
    nodes: Vec<NodeLine>,
    partitions: Vec<Partition>,
    gpus: Vec<GpuLine>,
    /// The indexes of those that name no node.
    gpus_of_all: Vec<usize>,
    /// Whether Slurm asks the driver for what a GPU's line leaves out.
    detects_gpus: bool,
    /// Whether any node has GPUs in its `Gres`. If none has, the file may just leave that out.
    counts_gpus: bool,
    /// For each node that the files name, the lines that name it.
    mentions: BTreeMap<String, Mentions>,
}

/// What the files say of one node, mostly as indexes into a [`Site`]'s lines.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mentions {
    node: Option<usize>,
    partitions: Vec<usize>,
    gpus: Vec<usize>,
    /// The node's own `AutoDetect`.
    detects_gpus: Option<bool>,
}

/// A `NodeName` line, over those of `NodeName=DEFAULT` before it.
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
    /// In socket, core, thread order.
    cpu_spec_list: CpuSet,
    cpu_bind: Option<CpuBind>,
    /// Each type of GPU with its count.
    gpus: Vec<(Option<String>, u32)>,
    restricted_cores: u32,
    /// In lower case.
    features: Arc<BTreeSet<String>>,
}

/// A `PartitionName` line, over those of `PartitionName=DEFAULT` before it.
#[derive(Clone, Debug, Default)]
struct Partition {
    name: String,
    is_default: bool,
    has_all_nodes: bool,
    /// It also has the nodes with any of these features.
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
    /// In socket, core order.
    cores: Option<CpuSet>,
}

impl Site {
    pub(super) fn lists_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }
}
