//! Things that go wrong on request.

use pinfold_backend::kernel::{Call, Errno};
use pinfold_backend::{Exit, Pid, Signal};
use pinfold_topo_model::{CpuId, NodeId};

use crate::Sim;
use crate::kernel::Kernel;

/// Something that happens to a simulated machine. One that names a CPU, node or process that does
/// not exist does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimFault {
    /// The next call fails, whatever it is.
    FailNext(Errno),
    /// Every call of one kind fails, until [`Sim::heal`].
    FailEvery(Call, Errno),
    /// Every call fails, until [`Sim::heal`]. The caller can neither finish nor undo anything, just
    /// as if it had been killed.
    FailAll(Errno),
    /// Policy and page-moving calls are denied, as under Docker's default seccomp profile, until
    /// [`Sim::heal`].
    Docker,
    /// A CPU goes offline, unless it is the last allowed one.
    CpuOffline(CpuId),
    /// A CPU comes back.
    CpuOnline(CpuId),
    /// A node's memory goes offline and its pages move, unless it is the last allowed one.
    NodeOffline(NodeId),
    /// A process other than the caller is killed.
    Dies(Pid),
    /// A thread starts another.
    StartsThread(Pid),
    /// A process turns out to be another user's: it may not be bound, migrated or signalled.
    OtherUsers(Pid),
}

#[derive(Default)]
pub(crate) struct Faults {
    next: Option<Errno>,
    standing: Vec<(Option<Call>, Errno)>,
    /// Each with the number of calls that are to be made before it happens.
    scheduled: Vec<(u64, SimFault)>,
}

impl Sim {
    /// Makes a fault happen now.
    pub fn inject(&self, fault: SimFault) {
        self.kernel().inject(fault);
    }

    /// Lets this many more calls through, then makes a fault happen just before the next.
    pub fn inject_after(&self, calls: u64, fault: SimFault) {
        self.kernel().faults.scheduled.push((calls, fault));
    }

    /// Lets calls succeed again, and cancels the faults that have not happened yet.
    pub fn heal(&self) {
        self.kernel().faults = Faults::default();
    }
}

impl Kernel {
    pub(crate) fn pass_faults(&mut self, call: Call) -> Result<(), Errno> {
        for (calls, fault) in std::mem::take(&mut self.faults.scheduled) {
            match calls.checked_sub(1) {
                Some(calls) => self.faults.scheduled.push((calls, fault)),
                None => self.inject(fault),
            }
        }
        let standing = self
            .faults
            .standing
            .iter()
            .find(|(kind, _)| kind.is_none_or(|kind| kind == call));
        self.faults
            .next
            .take()
            .or(standing.map(|(_, errno)| *errno))
            .map_or(Ok(()), Err)
    }

    fn inject(&mut self, fault: SimFault) {
        match fault {
            SimFault::FailNext(errno) => self.faults.next = Some(errno),
            SimFault::FailEvery(call, errno) => self.faults.standing.push((Some(call), errno)),
            SimFault::FailAll(errno) => self.faults.standing.push((None, errno)),
            SimFault::Docker => {
                let denied = [
                    Call::GetPolicy,
                    Call::SetPolicy,
                    Call::BindRange,
                    Call::Locate,
                    Call::MigratePages,
                ];
                self.faults
                    .standing
                    .extend(denied.map(|call| (Some(call), Errno::EPERM)));
            }
            SimFault::CpuOffline(cpu) => {
                if &self.online & self.machine.allowed_cpus() != cpu.into()
                    && self.online.remove(cpu)
                {
                    self.after_hotplug();
                }
            }
            SimFault::CpuOnline(cpu) => {
                if self.machine.cpus().contains(cpu) && self.online.insert(cpu) {
                    self.after_hotplug();
                }
            }
            SimFault::NodeOffline(node) => {
                if &self.memory_nodes & self.machine.allowed_nodes() != node.into()
                    && self.memory_nodes.remove(node)
                {
                    self.after_hotplug();
                    self.evacuate(node);
                }
            }
            SimFault::Dies(process) => self.end_process(process, Exit::Signal(Signal::KILL)),
            SimFault::StartsThread(thread) => drop(self.clone_thread(thread)),
            SimFault::OtherUsers(process) => {
                let is_own = process == self.own;
                if let Some(process) = self.processes.get_mut(&process).filter(|_| !is_own) {
                    process.foreign = true;
                }
            }
        }
    }

    fn after_hotplug(&mut self) {
        self.prune_v1_cpusets();
        self.refresh_all();
        // A thread left without a CPU is unpinned for good when it wakes, and ours are awake.
        let whole = &self.processes[&self.own].cpuset.cpus;
        for thread in self.threads.values_mut() {
            if thread.process == self.own && thread.mask.is_disjoint(&self.online) {
                (thread.mask, thread.request) = (whole.clone(), None);
            }
        }
    }
}
