//! Processes and threads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Weak;

use pinfold_backend::{Exit, Pid};
use pinfold_topo_model::{CpuSet, NodeId};

use super::cgroup::EffectiveCpuset;
use super::memory::StoredPolicy;

#[derive(Clone, Debug)]
pub(crate) struct Process {
    /// Its cgroup in each mounted tree.
    pub(crate) cgroups: Vec<PathBuf>,
    /// The cpuset that was last applied to its threads.
    pub(crate) cpuset: EffectiveCpuset,
    /// Its bytes on each node. The real process has an address space instead.
    pub(crate) resident: BTreeMap<NodeId, u64>,
    /// Set while it is a zombie.
    pub(crate) exit: Option<Exit>,
    /// Whether a `Child` handle will reap it. Any other process is reaped as soon as it ends.
    pub(crate) awaited: bool,
    pub(crate) dies_with_parent: bool,
    /// Whether it belongs to another user.
    pub(crate) foreign: bool,
    pub(crate) program: Program,
}

#[derive(Clone, Debug)]
pub(crate) struct Thread {
    pub(crate) process: Pid,
    /// The affinity that it last asked for, which Linux remembers from 6.2.
    pub(crate) request: Option<CpuSet>,
    /// Its affinity. In the root cpuset that may include offline CPUs.
    pub(crate) mask: CpuSet,
    pub(crate) policy: StoredPolicy,
}

/// The real threads that have called the simulator, each with its simulated id.
#[derive(Default)]
pub(crate) struct Callers(pub(crate) Vec<(Weak<()>, Pid)>);

/// What an audit can see of a process's program.
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub(crate) parent: Option<Pid>,
    pub(crate) name: String,
    /// Only what a `Command` set: the real environment stays out of the simulation.
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) busy_threads: BTreeSet<Pid>,
    pub(crate) thread_names: BTreeMap<Pid, String>,
}

impl Program {
    pub(crate) fn forked_by(&self, parent: Pid) -> Self {
        Self {
            parent: Some(parent),
            busy_threads: BTreeSet::new(),
            ..self.clone()
        }
    }

    pub(crate) fn exec(&mut self, command: &Command) {
        let name = Path::new(command.get_program())
            .file_name()
            .unwrap_or_default();
        self.name = name.display().to_string();
        let set = command
            .get_envs()
            .filter_map(|(name, value)| Some((name.display(), value?.display())));
        self.environment = set
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
    }
}
