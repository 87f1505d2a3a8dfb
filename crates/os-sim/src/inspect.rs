//! Simulated processes, as an audit sees them.

use std::collections::BTreeMap;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Activity, Call, Errno, Footprint, Inspect, OsResult, ProcessEntry};
use pinfold_topo_model::CpuId;

use crate::Sim;
use crate::kernel::Kernel;
use crate::log::Loggable;
use crate::state::process::Process;

impl Sim {
    /// Makes a thread busy or idle, as an audit sees it. Every thread starts idle.
    ///
    /// # Errors
    /// `ESRCH` if there is no such live thread.
    pub fn set_busy(&self, thread: Pid, busy: bool) -> Result<(), Errno> {
        let mut kernel = self.kernel();
        let (id, _) = kernel.living(thread)?;
        let process = kernel.processes.get_mut(&id).ok_or(Errno::ESRCH)?;
        if busy {
            process.program.busy_threads.insert(thread);
        } else {
            process.program.busy_threads.remove(&thread);
        }
        Ok(())
    }

    /// Names a thread. An unnamed thread has the name of its program.
    ///
    /// # Errors
    /// `ESRCH` if there is no such live thread.
    pub fn name_thread(&self, thread: Pid, name: &str) -> Result<(), Errno> {
        let mut kernel = self.kernel();
        let (id, _) = kernel.living(thread)?;
        let process = kernel.processes.get_mut(&id).ok_or(Errno::ESRCH)?;
        process.program.thread_names.insert(thread, name.to_owned());
        Ok(())
    }
}

impl Kernel {
    fn living(&self, thread: Pid) -> Result<(Pid, &Process), Errno> {
        Some(self.process_of(thread)?)
            .filter(|(_, process)| process.exit.is_none())
            .ok_or(Errno::ESRCH)
    }

    fn readable(&self, process: Pid) -> Result<(Pid, &Process), Errno> {
        Some(self.living(process)?)
            .filter(|(_, process)| !process.foreign)
            .ok_or(Errno::EACCES)
    }

    /// The CPU on which a perfect scheduler would run each busy thread. As on Linux, load is not
    /// balanced among isolated CPUs.
    fn schedule(&self) -> BTreeMap<Pid, CpuId> {
        let living = self
            .processes
            .values()
            .filter(|process| process.exit.is_none());
        let mut busy: Vec<_> = living
            .flat_map(|process| &process.program.busy_threads)
            .filter_map(|&thread| Some((thread, self.affinity(thread).ok()?)))
            .collect();
        busy.sort_by_key(|(_, cpus)| cpus.len());
        let mut load = BTreeMap::<CpuId, usize>::new();
        let place = |(thread, cpus): (Pid, _)| {
            let balanced = &cpus - self.machine.isolated_cpus();
            let cpu = balanced
                .iter()
                .min_by_key(|cpu| load.get(cpu))
                .or(cpus.first())?;
            *load.entry(cpu).or_default() += 1;
            Some((thread, cpu))
        };
        busy.into_iter().filter_map(place).collect()
    }
}

impl Inspect for Sim {
    fn process_table(&self) -> OsResult<Vec<ProcessEntry>> {
        self.call(Call::List, "processes", |kernel, _| {
            let living = kernel
                .processes
                .iter()
                .filter(|(_, process)| process.exit.is_none());
            let entries = living.map(|(&pid, process)| ProcessEntry {
                pid,
                parent: process
                    .program
                    .parent
                    .filter(|&parent| kernel.living(parent).is_ok())
                    .unwrap_or(Pid(1)),
                name: process.program.name.clone(),
                same_user: !process.foreign,
            });
            Ok(entries.collect())
        })
    }

    fn activity(&self, _process: Pid, thread: Pid) -> OsResult<Activity> {
        self.call(
            Call::Read,
            format_args!("state of {thread}"),
            |kernel, _| {
                kernel.living(thread)?;
                let running_on = kernel.schedule().get(&thread).copied();
                let cpu = running_on.or(kernel.cpu_of(thread)).unwrap_or(CpuId(0));
                Ok(Activity {
                    cpu,
                    runnable: running_on.is_some(),
                })
            },
        )
    }

    fn thread_name(&self, _process: Pid, thread: Pid) -> OsResult<String> {
        self.call(Call::Read, format_args!("name of {thread}"), |kernel, _| {
            let program = &kernel.living(thread)?.1.program;
            let name = program.thread_names.get(&thread);
            Ok(name.unwrap_or(&program.name).clone())
        })
    }

    fn footprint(&self, process: Pid) -> OsResult<Footprint> {
        self.call(
            Call::Read,
            format_args!("data of {process}"),
            |kernel, _| {
                let (id, _) = kernel.readable(process)?;
                Ok(Footprint {
                    policy: kernel.policy(id)?,
                    bytes: kernel.resident(id),
                })
            },
        )
    }

    fn environment(&self, process: Pid) -> OsResult<BTreeMap<String, String>> {
        self.call(
            Call::Read,
            format_args!("environment of {process}"),
            |kernel, _| Ok(kernel.readable(process)?.1.program.environment.clone()),
        )
    }
}

impl Loggable for Vec<ProcessEntry> {
    fn show(&self) -> String {
        self.iter()
            .map(|entry| entry.pid)
            .collect::<Vec<_>>()
            .show()
    }
}

impl Loggable for Activity {
    fn show(&self) -> String {
        format!(
            "{} on {}",
            if self.runnable { "running" } else { "asleep" },
            self.cpu
        )
    }
}

impl Loggable for Footprint {
    fn show(&self) -> String {
        format!("{} {}", self.policy, self.bytes.show())
    }
}

impl Loggable for BTreeMap<String, String> {
    fn show(&self) -> String {
        format!("{} variables", self.len())
    }
}
