//! What to give a thread or a process.

use pinfold_placement::{Memory, MemoryPolicy, Task};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, NodeId, NodeSet, Topology};

use crate::cgroup::Cgroup;
use crate::{BackendError, Part};

/// What to give a thread or a process, and how strictly. A plan's `&Task` converts into one.
///
/// A placement with a [`cgroup`](Self::cgroup) cannot be serialised, since the cgroup's handle is
/// only valid in this process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Placement {
    pub(crate) cpus: Option<CpuSet>,
    pub(crate) memory: Memory,
    #[serde(
        skip_deserializing,
        skip_serializing_if = "Option::is_none",
        serialize_with = "refuse"
    )]
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) best_effort: bool,
    pub(crate) die_with_parent: bool,
}

fn refuse<S: serde::Serializer>(_: &Option<Cgroup>, _: S) -> Result<S::Ok, S::Error> {
    Err(serde::ser::Error::custom(
        "a placement's cgroup cannot be sent: add it where the placement is applied",
    ))
}

impl Placement {
    /// A placement that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Binds to a node's memory, and to those of the node's CPUs that the process started with.
    ///
    /// # Errors
    /// If there is no such node, or no such CPU.
    pub fn on_node(topology: &Topology, node: NodeId) -> Result<Self, BackendError> {
        let local = topology.node(node).ok_or(BackendError::NoSuchNode(node))?;
        let cpus = &local.cpus & topology.inherited_cpus();
        if cpus.is_empty() {
            return Err(BackendError::NodeOutOfReach(node));
        }
        Ok(Self::new()
            .cpus(cpus)
            .memory(MemoryPolicy::Bind, node.into()))
    }

    /// Binds to these CPUs.
    pub fn cpus(mut self, cpus: CpuSet) -> Self {
        self.cpus = Some(cpus);
        self
    }

    /// Sets this memory policy.
    pub fn memory(mut self, policy: MemoryPolicy, nodes: NodeSet) -> Self {
        self.memory = Memory { policy, nodes };
        self
    }

    /// Confines the whole process to the cgroup of a step or a task. Without [`cpus`](Self::cpus)
    /// the process gets all of the cgroup's CPUs, whatever affinity it inherited.
    pub fn cgroup(mut self, cgroup: &Cgroup) -> Self {
        self.cgroup = Some(cgroup.clone());
        self
    }

    /// Accepts whatever the kernel grants, and reports the rest as dropped. By default anything
    /// less than the whole placement is an error.
    pub fn best_effort(mut self, best_effort: bool) -> Self {
        self.best_effort = best_effort;
        self
    }

    /// Has a spawned child killed when this process ends, even if this process is killed by
    /// `SIGKILL`. It does not apply to the child's own children, and the kernel cancels it if the
    /// child execs a set-user-id program.
    pub fn die_with_parent(mut self, die_with_parent: bool) -> Self {
        self.die_with_parent = die_with_parent;
        self
    }

    /// Refuses what no kernel could grant.
    pub(crate) fn validate(&self) -> Result<(), BackendError> {
        if self.cpus.as_ref().is_some_and(CpuSet::is_empty) {
            return Err(BackendError::Empty(Part::Cpus));
        }
        if self.memory.policy.takes_nodes() && self.memory.nodes.is_empty() {
            return Err(BackendError::Empty(Part::Memory));
        }
        Ok(())
    }

    /// The policy as it should read back; `None` where no call is to be made.
    pub(crate) fn policy(&self) -> Option<Memory> {
        let policy = self.memory.policy;
        let nodes = if policy.takes_nodes() {
            self.memory.nodes.clone()
        } else {
            NodeSet::new()
        };
        (policy != MemoryPolicy::FirstTouch).then_some(Memory { policy, nodes })
    }
}

impl From<&Task> for Placement {
    fn from(task: &Task) -> Self {
        Self {
            cpus: task.cpus.clone(),
            memory: task.memory.clone(),
            ..Self::default()
        }
    }
}
