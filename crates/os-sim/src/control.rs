//! Methods with which a test acts for simulated programs and inspects the simulator. They are not
//! kernel calls, so they are not logged and no fault affects them.

use std::fmt::Write;

use pinfold_backend::kernel::Errno;
use pinfold_backend::{Exit, Pid};
use pinfold_placement::Memory;
use pinfold_topo_model::NodeId;

use crate::Sim;

impl Sim {
    /// Has a thread start another, which inherits its placement.
    ///
    /// # Errors
    /// `ESRCH` if there is no such live thread.
    pub fn start_thread(&self, parent: Pid) -> Result<Pid, Errno> {
        self.kernel().clone_thread(parent)
    }

    /// Has a thread fork a process that detaches, as a daemon does, and runs until it is ended.
    ///
    /// # Errors
    /// `ESRCH` if there is no such live thread.
    pub fn fork(&self, parent: Pid) -> Result<Pid, Errno> {
        self.kernel().fork(parent, false)
    }

    /// Has a thread of a simulated process touch new memory under its policy. If its nodes or its
    /// cgroup's limit are too small, the process is killed, as on Linux.
    ///
    /// # Errors
    /// `ENOMEM` if it was killed, `ESRCH` if there is no such live thread.
    pub fn touch(&self, thread: Pid, bytes: u64) -> Result<(), Errno> {
        let mut kernel = self.kernel();
        let (id, process) = kernel.process_of(thread)?;
        if id == kernel.real_process || process.exit.is_some() {
            return Err(Errno::ESRCH);
        }
        let fits = kernel.grow(thread, bytes)?;
        kernel.note_peak_memory(id);
        if fits {
            return Ok(());
        }
        kernel.oom_kill(id);
        Err(Errno::ENOMEM)
    }

    /// Has a simulated process exit with this status, if it is still running.
    pub fn exit(&self, process: Pid, status: u8) {
        self.kernel().end_process(process, Exit::Code(status));
    }

    /// Sets how many pages in a row the weighted policy puts on a node. 0 means the default, 1.
    pub fn set_interleave_weight(&self, node: NodeId, weight: u8) {
        self.kernel()
            .node_states
            .entry(node)
            .and_modify(|state| state.weight = weight.max(1));
    }

    /// The memory policy of any thread. On Linux, `get_mempolicy` only gives the caller's own.
    ///
    /// # Errors
    /// `ESRCH` if there is no such thread.
    pub fn policy_of(&self, thread: Pid) -> Result<Memory, Errno> {
        self.kernel().policy(thread)
    }

    /// A line for every live thread, cgroup and range policy, for a snapshot or to compare two
    /// moments. The nodes of pages are left out.
    pub fn state(&self) -> String {
        let mut kernel = self.kernel();
        kernel.caller(self.process);
        let mut text = String::new();
        for (&id, thread) in &kernel.threads {
            let process = &kernel.processes[&thread.process];
            if let (None, Ok(cpus)) = (process.exit, kernel.affinity(id)) {
                let policy = &thread.policy.memory;
                let _ = write!(
                    text,
                    "thread {id} of {}: CPUs {cpus}, {policy}",
                    thread.process
                );
                text.extend(
                    process
                        .cgroups
                        .iter()
                        .map(|cgroup| format!(", in {}", cgroup.display())),
                );
                text.push('\n');
            }
        }
        text.extend(kernel.cgroups.describe());
        let mut ranges = kernel.space.policies.iter().peekable();
        while let Some((start, (end, policy))) = ranges.next() {
            let mut end = *end;
            while let Some((_, (further, _))) =
                ranges.next_if(|(next, (_, same))| **next == end && same == policy)
            {
                end = *further;
            }
            let _ = writeln!(text, "range {start:#x}-{end:#x}: {}", policy.memory);
        }
        text
    }
}
