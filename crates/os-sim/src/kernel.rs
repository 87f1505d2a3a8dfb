//! The simulated kernel's state, and the function that checks faults for each call and logs it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::{Arc, Condvar};

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};
use pinfold_topo_model::{CpuSet, Devices, NodeId, NodeSet, Topology, TopologyError};

use crate::log::Loggable;
use crate::state::cgroup::Cgroups;
use crate::state::fault::Faults;
use crate::state::memory::NodeState;
use crate::state::process::{Callers, Process, Thread};
use crate::state::space::AddressSpace;
use crate::state::streams::Streams;
use crate::{LoggedCall, SimOptions};

/// The id of the real process, until it restarts.
pub(crate) const FIRST_PID: Pid = Pid(100);
const LOG_LIMIT: usize = 1_000_000;

pub(crate) struct Kernel {
    /// The machine as it was at the start.
    pub(crate) machine: Topology,
    pub(crate) release: (u32, u32),
    pub(crate) online: CpuSet,
    /// The nodes that are online and have memory.
    pub(crate) memory_nodes: NodeSet,
    pub(crate) node_states: BTreeMap<NodeId, NodeState>,
    pub(crate) processes: BTreeMap<Pid, Process>,
    pub(crate) threads: BTreeMap<Pid, Thread>,
    pub(crate) callers: Callers,
    /// The simulated id of the process that the simulator runs in.
    pub(crate) real_process: Pid,
    /// The ids that it had before its restarts.
    pub(crate) killed: BTreeSet<Pid>,
    pub(crate) last_pid: u32,
    pub(crate) lasting_children: bool,
    /// Notified whenever a process ends.
    pub(crate) ended: Arc<Condvar>,
    /// The standard streams of the running children.
    pub(crate) streams: BTreeMap<Pid, Arc<Streams>>,
    /// The sockets of the running processes that have been watched.
    #[cfg(unix)]
    pub(crate) watches: BTreeMap<Pid, crate::state::watch::Watch>,
    pub(crate) space: AddressSpace,
    pub(crate) cgroups: Cgroups,
    pub(crate) faults: Faults,
    pub(crate) log: VecDeque<LoggedCall>,
}

impl Kernel {
    pub(crate) fn new(machine: Topology, options: SimOptions) -> Self {
        let with_memory = machine.nodes().iter().filter(|node| node.has_memory());
        let mut kernel = Self {
            release: options.release,
            online: machine.cpus().clone(),
            memory_nodes: with_memory.map(|node| node.id).collect(),
            node_states: NodeState::all_of(&machine),
            processes: BTreeMap::new(),
            threads: BTreeMap::new(),
            callers: Callers::default(),
            real_process: FIRST_PID,
            killed: BTreeSet::new(),
            last_pid: FIRST_PID.0,
            lasting_children: options.lasting_children,
            ended: Arc::default(),
            streams: BTreeMap::new(),
            #[cfg(unix)]
            watches: BTreeMap::new(),
            space: AddressSpace::default(),
            cgroups: Cgroups::new(options.cgroups, &machine),
            faults: Faults::default(),
            log: VecDeque::new(),
            machine,
        };
        kernel.boot();
        kernel
    }

    /// Runs `body` unless a fault intervenes, and logs the result. A killed caller makes no call.
    pub(crate) fn call<T: Loggable>(
        &mut self,
        caller: Pid,
        call: Call,
        arguments: impl fmt::Display,
        body: impl FnOnce(&mut Self) -> Result<T, Errno>,
    ) -> OsResult<T> {
        if self.killed.contains(&caller) {
            return Err(OsError::new(call, arguments, Errno::ESRCH));
        }
        let result = self.check_faults(call).and_then(|()| body(self));
        let arguments = arguments.to_string();
        if self.log.len() == LOG_LIMIT {
            self.log.pop_front();
        }
        self.log.push_back(LoggedCall {
            caller,
            call,
            arguments: arguments.clone(),
            result: result.as_ref().map(T::show).map_err(|errno| *errno),
        });
        result.map_err(|errno| OsError::new(call, arguments, errno))
    }

    /// The machine as the real process would discover it now.
    pub(crate) fn topology(&self, devices: Devices) -> Result<Topology, TopologyError> {
        let mut machine = self.machine.description();
        let cpuset = &self.processes[&self.real_process].cpuset;
        machine.devices.take_if(|_| devices == Devices::Skip);
        machine.cpus = self.online.clone();
        if let Some(order) = &mut machine.order {
            order.retain(|&cpu| self.online.contains(cpu));
        }
        if cpuset.cpus.is_disjoint(self.machine.inherited_cpus()) {
            machine.inherited_cpus = None;
        }
        let above = self.processes[&self.real_process]
            .cgroups
            .iter()
            .flat_map(|cgroup| cgroup.ancestors());
        let limits = above.filter_map(|path| self.cgroups.memory_limit(path));
        machine.memory_limit = limits.chain(machine.memory_limit).min();
        machine.allowed_cpus = Some(cpuset.cpus.clone());
        let without_memory = self
            .machine
            .nodes()
            .iter()
            .filter(|node| !node.has_memory())
            .map(|node| node.id);
        machine.allowed_nodes =
            Some(&cpuset.nodes | &(&without_memory.collect() & self.machine.allowed_nodes()));
        for node in &mut machine.nodes {
            if node.has_memory() && !self.memory_nodes.contains(node.id) {
                node.bytes = Some(0);
            }
            self.node_states[&node.id].describe(node);
        }
        Topology::new(machine)
    }
}
