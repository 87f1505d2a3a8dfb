//! Things that go wrong on request.

use pinfold_backend::kernel::{Call, Errno};
use pinfold_backend::{Exit, Signal};

use crate::Sim;
use crate::kernel::Kernel;
use crate::state::fault::{Faults, SimFault};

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
    pub(crate) fn check_faults(&mut self, call: Call) -> Result<(), Errno> {
        for (calls, fault) in std::mem::take(&mut self.faults.scheduled) {
            match calls.checked_sub(1) {
                Some(calls) => self.faults.scheduled.push((calls, fault)),
                None => self.inject(fault),
            }
        }
        let recurring = self
            .faults
            .recurring
            .iter()
            .find(|(kind, _)| kind.is_none_or(|kind| kind == call));
        self.faults
            .next
            .take()
            .or(recurring.map(|(_, errno)| *errno))
            .map_or(Ok(()), Err)
    }

    fn inject(&mut self, fault: SimFault) {
        match fault {
            SimFault::FailNext(errno) => self.faults.next = Some(errno),
            SimFault::FailEvery(call, errno) => self.faults.recurring.push((Some(call), errno)),
            SimFault::FailAll(errno) => self.faults.recurring.push((None, errno)),
            SimFault::Docker => {
                let denied = [
                    Call::GetPolicy,
                    Call::SetPolicy,
                    Call::BindRange,
                    Call::Locate,
                    Call::MigratePages,
                ];
                self.faults
                    .recurring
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
                let is_own = process == self.real_process;
                if let Some(process) = self.processes.get_mut(&process).filter(|_| !is_own) {
                    process.foreign = true;
                }
            }
        }
    }

    fn after_hotplug(&mut self) {
        self.prune_v1_cpusets();
        self.apply_all_cpusets();
        // When a thread whose CPUs are all offline wakes, Linux resets its affinity permanently.
        // The real process's threads count as awake.
        let whole = &self.processes[&self.real_process].cpuset.cpus;
        for thread in self.threads.values_mut() {
            if thread.process == self.real_process && thread.mask.is_disjoint(&self.online) {
                (thread.mask, thread.request) = (whole.clone(), None);
            }
        }
    }
}
