//! Killing the real process, as far as the simulator knows, and starting it again.

use pinfold_backend::{Exit, Pid, Signal};

use crate::Sim;
use crate::kernel::Kernel;

impl Sim {
    /// Acts as if the calling process had been killed and started again, and returns the new
    /// process's backend. The new process has a new id, is in the root cgroup, and has no placement
    /// of its own.
    ///
    /// The old process's memory is freed and its cgroup locks are released. Its children run on as
    /// orphans, except those that were to die with it.
    ///
    /// Every call through `self`, its clones and the handles made from them fails with `ESRCH`, so
    /// dropping those does nothing. Injected faults stay. The methods for tests, such as
    /// [`exit`](Self::exit) and [`state`](Self::state), work on either backend.
    #[must_use = "only the new backend can make calls"]
    pub fn restart(&self) -> Self {
        let process = self.kernel().restart();
        self.shared.unlocked.notify_all();
        Self {
            shared: self.shared.clone(),
            process,
        }
    }
}

impl Kernel {
    fn restart(&mut self) -> Pid {
        let children = self.processes.iter().filter(|(_, process)| process.awaited);
        let children: Vec<_> = children
            .map(|(&id, child)| (id, child.dies_with_parent))
            .collect();
        for (id, dies) in children {
            if dies {
                self.deliver_fatal(id, Signal::KILL);
            }
            match self.processes.get_mut(&id) {
                Some(orphan) if orphan.exit.is_none() => orphan.awaited = false,
                _ => self.reap(id),
            }
        }
        for page in std::mem::take(&mut self.space).pages.into_values() {
            self.give_back(page.node, page.bytes as u64, page.pooled);
        }
        self.release_locks();

        self.last_pid += 1;
        let old = std::mem::replace(&mut self.real_process, Pid(self.last_pid));
        self.killed.insert(old);
        self.end_process(old, Exit::Signal(Signal::KILL));
        self.boot();
        self.real_process
    }
}
