//! Simulated children. Unless they are lasting, each ends as soon as it is waited for.

#[cfg(unix)]
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pinfold_backend::kernel::{
    Call, Errno, OsResult, Pipes, Process, Processes, Readback, Setup, Started,
};
use pinfold_backend::{Exit, Pid, Signal};

use crate::Sim;
use crate::kernel::Kernel;
use crate::state::streams::Streams;

/// Signal 0, and those that are ignored or only stop or continue a process.
const NOT_FATAL: [i32; 9] = [0, 17, 18, 19, 20, 21, 22, 23, 28];

impl Processes for Sim {
    fn start(&self, command: Command, setup: &Setup) -> OsResult<Started> {
        let mut kernel = self.kernel();
        let caller = kernel.caller(self.process);
        let child = kernel.call(caller, Call::Fork, "", |kernel| kernel.fork(caller, true))?;
        let mut started = Started::default();
        let outcome = kernel.run_child(child, &command, setup, &mut started);
        if outcome == Ok(true) {
            started.process = Some(Box::new(Child {
                sim: self.clone(),
                pid: child,
                streams: kernel.attach_streams(child),
                pipes: None,
                polled: AtomicBool::new(false),
                reaped: OnceLock::new(),
            }));
        } else {
            kernel.end_process(child, Exit::Code(1));
            kernel.reap(child);
        }
        outcome.map(|_| started)
    }

    fn signal(&self, process: Pid, signal: Signal) -> OsResult<()> {
        self.call(
            Call::Kill,
            format_args!("{process} {signal}"),
            |kernel, _| {
                let (id, process) = kernel.process_of(process)?;
                if !(0..=64).contains(&signal.0) {
                    return Err(Errno::EINVAL);
                }
                if process.foreign {
                    return Err(Errno::EPERM);
                }
                if !NOT_FATAL.contains(&signal.0) {
                    kernel.deliver_fatal(id, signal);
                }
                Ok(())
            },
        )
    }

    #[cfg(unix)]
    fn watch(&self, process: Pid) -> OsResult<OwnedFd> {
        self.call(Call::Watch, process, |kernel, _| {
            kernel.processes.get(&process).ok_or(Errno::ESRCH)?;
            kernel.watch(process)
        })
    }
}

impl Kernel {
    /// Called when a parent begins to wait for a child. The child exits with status 0, unless
    /// children are lasting.
    pub(crate) fn end_if_not_lasting(&mut self, child: Pid) {
        let is_child = self
            .processes
            .get(&child)
            .is_some_and(|child| child.awaited);
        if is_child && !self.lasting_children {
            self.end_process(child, Exit::Code(0));
        }
    }

    /// Returns whether the child went on to exec.
    fn run_child(
        &mut self,
        child: Pid,
        command: &Command,
        setup: &Setup,
        started: &mut Started,
    ) -> OsResult<bool> {
        if setup.die_with_parent {
            self.call(child, Call::DieWithParent, Signal::KILL, |_| Ok(()))?;
            self.processes
                .entry(child)
                .and_modify(|child| child.dies_with_parent = true);
        }
        if let Some(cgroups) = &setup.cgroups {
            let joined = cgroups
                .value
                .iter()
                .try_for_each(|cgroup| self.write_as(child, &cgroup.join("cgroup.procs"), "0"));
            if started.cgroups.insert(joined).is_err() && cgroups.required {
                return Ok(false);
            }
        }
        if let Some(cpus) = &setup.cpus {
            let arguments = format_args!("{child} {}", cpus.value);
            let set = self.call(child, Call::SetAffinity, arguments, |kernel| {
                kernel.set_affinity(child, &cpus.value)
            });
            let get = || {
                self.call(child, Call::GetAffinity, child, |kernel| {
                    kernel.affinity(child)
                })
            };
            if cpus.is_stopped_by(started.cpus.insert(Readback::after(set, get))) {
                return Ok(false);
            }
        }
        if let Some(memory) = &setup.memory {
            let set = self.call(child, Call::SetPolicy, &memory.value, |kernel| {
                kernel.set_policy(child, &memory.value)
            });
            let get = || self.call(child, Call::GetPolicy, "", |kernel| kernel.policy(child));
            if memory.is_stopped_by(started.memory.insert(Readback::after(set, get))) {
                return Ok(false);
            }
        }
        self.call(child, Call::Exec, command_line(command), |_| Ok(()))?;
        self.processes
            .entry(child)
            .and_modify(|process| process.program.exec(command));
        Ok(true)
    }
}

/// A word that is not plain is quoted and escaped, so that a call stays on one line.
fn command_line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let plain = |word: &str| {
        !word.is_empty()
            && word
                .chars()
                .all(|c| c.is_alphanumeric() || "-_./=:,+@%".contains(c))
    };
    let show = |word: &std::ffi::OsStr| {
        word.to_str()
            .filter(|word| plain(word))
            .map_or_else(|| format!("{word:?}"), str::to_owned)
    };
    words.map(show).collect::<Vec<_>>().join(" ")
}

#[derive(Debug)]
struct Child {
    sim: Sim,
    pid: Pid,
    streams: Arc<Streams>,
    pipes: Option<Pipes>,
    polled: AtomicBool,
    reaped: OnceLock<Exit>,
}

impl Child {
    fn poll(&self, finish: bool) -> OsResult<Option<Exit>> {
        if let Some(&exit) = self.reaped.get() {
            return Ok(Some(exit));
        }
        self.sim.call(Call::Wait, self.pid, |kernel, _| {
            if finish {
                kernel.end_if_not_lasting(self.pid);
            }
            if let Some(exit) = kernel
                .processes
                .get(&self.pid)
                .and_then(|process| process.exit)
            {
                kernel.reap(self.pid);
                self.reaped.get_or_init(|| exit);
            }
            Ok(self.reaped.get().copied())
        })
    }
}

impl Process for Child {
    fn pid(&self) -> Pid {
        self.pid
    }

    fn pipes(&mut self) -> &mut Pipes {
        self.pipes
            .get_or_insert_with(|| self.streams.take_parents_ends())
    }

    fn wait(&self) -> OsResult<Exit> {
        loop {
            if let Some(exit) = self.poll(true)? {
                return Ok(exit);
            }
            let kernel = self.sim.kernel();
            drop(Arc::clone(&kernel.ended).wait_while(kernel, |kernel| {
                kernel.real_process == self.sim.process && kernel.is_running(self.pid)
            }));
        }
    }

    /// A child that is not lasting is running at the first call and has exited at the second, so
    /// that a polling loop ends.
    fn try_wait(&self) -> OsResult<Option<Exit>> {
        self.poll(self.polled.swap(true, Ordering::Relaxed))
    }

    fn signal(&self, signal: Signal) -> OsResult<()> {
        match self.sim.signal(self.pid, signal) {
            Err(error) if error.errno == Errno::ESRCH && self.reaped.get().is_some() => Ok(()),
            result => result,
        }
    }

    #[cfg(unix)]
    fn watch(&self) -> OsResult<OwnedFd> {
        self.sim
            .call(Call::Watch, self.pid, |kernel, _| kernel.watch(self.pid))
    }
}
