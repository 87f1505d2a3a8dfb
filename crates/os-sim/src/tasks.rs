//! Processes, threads, and how their affinity follows their cpuset.

use std::collections::BTreeMap;
use std::sync::Arc;

use pinfold_backend::kernel::{Call, Errno, OsError, OsResult, Threads};
use pinfold_backend::{Exit, Pid};
use pinfold_topo_model::{CpuId, CpuSet, NodeSet};

use crate::Sim;
use crate::kernel::Kernel;
use crate::state::memory::StoredPolicy;
use crate::state::process::{Callers, Process, Program, Thread};

thread_local! {
    /// Lives as long as a real thread does.
    static ALIVE: Arc<()> = Arc::default();
}

impl Kernel {
    /// Makes the real process, with the calling thread as its first.
    pub(crate) fn boot(&mut self) {
        let cgroups = self.cgroups.roots();
        let process = Process {
            cpuset: self.cpuset_of(&cgroups),
            cgroups,
            resident: BTreeMap::new(),
            exit: None,
            awaited: false,
            dies_with_parent: false,
            foreign: false,
            program: Program::default(),
        };
        let inherited = self.machine.inherited_cpus();
        // After a restart, partitions or hotplug may have taken some of them.
        let mask = Some(inherited & &process.cpuset.cpus)
            .filter(|mask| !mask.is_disjoint(&self.online))
            .unwrap_or_else(|| process.cpuset.cpus.clone());
        let thread = Thread {
            process: self.real_process,
            request: (inherited != self.machine.allowed_cpus()).then(|| inherited.clone()),
            mask,
            policy: StoredPolicy::default(),
        };
        self.processes.insert(self.real_process, process);
        self.threads.insert(self.real_process, thread);
        let first = ALIVE.try_with(|alive| (Arc::downgrade(alive), self.real_process));
        self.callers = Callers(first.into_iter().collect());
    }

    /// The simulated id of the calling thread. A thread that calls while its thread-locals are
    /// being destroyed counts as the first thread. So does every thread of a `process` that has
    /// been killed.
    pub(crate) fn caller(&mut self, process: Pid) -> Pid {
        if process != self.real_process {
            return process;
        }
        let threads = &mut self.threads;
        self.callers.0.retain(|(alive, thread)| {
            let ended = alive.strong_count() == 0 && *thread != self.real_process;
            if ended {
                threads.remove(thread);
            }
            !ended
        });
        let Ok(alive) = ALIVE.try_with(Arc::downgrade) else {
            return self.real_process;
        };
        if let Some((_, thread)) = self
            .callers
            .0
            .iter()
            .find(|(known, _)| known.ptr_eq(&alive))
        {
            return *thread;
        }
        let thread = self
            .clone_thread(self.real_process)
            .unwrap_or(self.real_process);
        self.callers.0.push((alive, thread));
        thread
    }

    pub(crate) fn thread(&self, thread: Pid) -> Result<&Thread, Errno> {
        self.threads.get(&thread).ok_or(Errno::ESRCH)
    }

    /// The process that a process id or a thread id belongs to.
    pub(crate) fn process_of(&self, id: Pid) -> Result<(Pid, &Process), Errno> {
        let process = self.thread(id)?.process;
        Ok((process, &self.processes[&process]))
    }

    fn copy_thread(&mut self, parent: Pid) -> Result<(Pid, Thread), Errno> {
        if self.process_of(parent)?.1.exit.is_some() {
            return Err(Errno::ESRCH);
        }
        self.last_pid += 1;
        Ok((Pid(self.last_pid), self.thread(parent)?.clone()))
    }

    pub(crate) fn clone_thread(&mut self, parent: Pid) -> Result<Pid, Errno> {
        let (id, thread) = self.copy_thread(parent)?;
        self.threads.insert(id, thread);
        Ok(id)
    }

    pub(crate) fn fork(&mut self, parent: Pid, awaited: bool) -> Result<Pid, Errno> {
        let (id, thread) = self.copy_thread(parent)?;
        let process = Process {
            resident: BTreeMap::new(),
            awaited,
            dies_with_parent: false,
            program: self.processes[&thread.process]
                .program
                .forked_by(thread.process),
            ..self.processes[&thread.process].clone()
        };
        self.processes.insert(id, process);
        self.threads.insert(
            id,
            Thread {
                process: id,
                ..thread
            },
        );
        Ok(id)
    }

    /// Ends a live process other than the real one.
    pub(crate) fn end_process(&mut self, id: Pid, exit: Exit) {
        let Some(process) = self
            .processes
            .get_mut(&id)
            .filter(|process| id != self.real_process && process.exit.is_none())
        else {
            return;
        };
        process.exit = Some(exit);
        let (awaited, resident) = (process.awaited, std::mem::take(&mut process.resident));
        for (node, bytes) in resident {
            self.give_back(node, bytes, false);
        }
        self.threads
            .retain(|&tid, thread| thread.process != id || tid == id);
        if !awaited {
            self.reap(id);
        }
        if let Some(streams) = self.streams.remove(&id) {
            streams.close();
        }
        #[cfg(unix)]
        self.watches.remove(&id);
        self.ended.notify_all();
    }

    pub(crate) fn is_running(&self, process: Pid) -> bool {
        self.processes
            .get(&process)
            .is_some_and(|process| process.exit.is_none())
    }

    pub(crate) fn reap(&mut self, id: Pid) {
        self.processes.remove(&id);
        self.threads.remove(&id);
    }

    pub(crate) fn affinity(&self, thread: Pid) -> Result<CpuSet, Errno> {
        Ok(&self.thread(thread)?.mask & &self.online)
    }

    pub(crate) fn set_affinity(&mut self, id: Pid, cpus: &CpuSet) -> Result<(), Errno> {
        let (_, process) = self.process_of(id)?;
        if process.foreign {
            return Err(Errno::EPERM);
        }
        let mask = cpus & &process.cpuset.cpus;
        if mask.is_disjoint(&self.online) {
            return Err(Errno::EINVAL);
        }
        let thread = self.threads.get_mut(&id).ok_or(Errno::ESRCH)?;
        (thread.mask, thread.request) = (mask, Some(cpus.clone()));
        Ok(())
    }

    /// A thread runs on the first CPU that it may.
    pub(crate) fn cpu_of(&self, thread: Pid) -> Option<CpuId> {
        self.affinity(thread).ok()?.first()
    }

    pub(crate) fn apply_all_cpusets(&mut self) {
        let processes: Vec<Pid> = self.processes.keys().copied().collect();
        processes
            .into_iter()
            .for_each(|process| self.apply_cpuset(process));
    }

    fn rebind_policies(&mut self, id: Pid, old: &NodeSet, new: &NodeSet) {
        let threads = self
            .threads
            .values_mut()
            .filter(|thread| thread.process == id);
        threads.for_each(|thread| thread.policy.rebind(old, new));
        if id == self.real_process {
            let ranges = self.space.policies.values_mut();
            ranges.for_each(|(_, policy)| policy.rebind(old, new));
        }
    }

    /// Applies a process's cpuset to its threads, policies and pages, if the cpuset has changed.
    pub(crate) fn apply_cpuset(&mut self, id: Pid) {
        let Some(process) = self
            .processes
            .get(&id)
            .filter(|process| process.exit.is_none())
        else {
            return;
        };
        let (old, new) = (process.cpuset.clone(), self.cpuset_of(&process.cgroups));
        if (&old.owner, &old.cpus) != (&new.owner, &new.cpus) {
            let remembers = self.release >= (6, 2);
            for thread in self
                .threads
                .values_mut()
                .filter(|thread| thread.process == id)
            {
                let kept = thread
                    .request
                    .as_ref()
                    .filter(|_| remembers)
                    .map(|request| request & &new.cpus);
                thread.mask = kept
                    .filter(|kept| !kept.is_disjoint(&self.online))
                    .unwrap_or_else(|| new.cpus.clone());
            }
        }
        if old.nodes != new.nodes {
            self.rebind_policies(id, &old.nodes, &new.nodes);
        }
        if new.migrates && old.nodes != new.nodes {
            // When the cpuset itself changes, Linux moves the pages once for each thread.
            let threads = self.threads.values().filter(|thread| thread.process == id);
            let passes = if old.owner == new.owner {
                threads.count()
            } else {
                1
            };
            (0..passes).for_each(|_| self.migrate(id, &old.nodes, &new.nodes));
        }
        self.processes
            .entry(id)
            .and_modify(|process| process.cpuset = new);
    }
}

impl Threads for Sim {
    fn current_process(&self) -> Pid {
        self.process
    }

    fn current_thread(&self) -> Pid {
        self.kernel().caller(self.process)
    }

    /// This is not logged, because an allocator calls it very often.
    fn current_cpu(&self) -> OsResult<CpuId> {
        let mut kernel = self.kernel();
        let caller = kernel.caller(self.process);
        let no_cpu = || OsError::new(Call::GetCpu, "", Errno::EINVAL);
        kernel.cpu_of(caller).ok_or_else(no_cpu)
    }

    fn online_cpus(&self) -> OsResult<CpuSet> {
        self.call(Call::Read, "online CPUs", |kernel, _| {
            Ok(kernel.online.clone())
        })
    }

    fn present_cpus(&self) -> OsResult<CpuSet> {
        self.call(Call::Read, "present CPUs", |kernel, _| {
            Ok(kernel.machine.cpus().clone())
        })
    }

    fn threads(&self, process: Pid) -> OsResult<Vec<Pid>> {
        self.call(
            Call::List,
            format_args!("threads of {process}"),
            |kernel, _| {
                let (process, _) = kernel.process_of(process)?;
                let own = kernel
                    .threads
                    .iter()
                    .filter(|(_, thread)| thread.process == process);
                Ok(own.map(|(&id, _)| id).collect())
            },
        )
    }

    fn affinity(&self, thread: Pid) -> OsResult<CpuSet> {
        self.call(Call::GetAffinity, thread, |kernel, _| {
            kernel.affinity(thread)
        })
    }

    fn set_affinity(&self, thread: Pid, cpus: &CpuSet) -> OsResult<()> {
        self.call(
            Call::SetAffinity,
            format_args!("{thread} {cpus}"),
            |kernel, _| kernel.set_affinity(thread, cpus),
        )
    }
}
