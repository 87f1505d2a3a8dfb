//! What a child does between `fork` and `exec`.
//!
//! The parent allocates all buffers and opens all files. The child only sets its placement, reads
//! it back, and writes a report to a pipe. So it neither allocates nor locks, which is unsafe after
//! a fork in a process with threads.

use std::ffi::{c_int, c_ulong};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;
use std::sync::OnceLock;

use nix::fcntl::OFlag;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, gettid, pipe2};
use pinfold_backend::kernel::{Call, OsError, OsResult, Readback, Setup, SetupStep, Started};

use crate::errno::{During, from_number, number};
use crate::policy::{NODE_WORDS, Policy};
use crate::{files, mask, sys};

/// The index of each field in a report, which is an array of words. The affinity mask takes all
/// words from `CPUS` on.
mod word {
    pub(super) const GAVE_UP: usize = 0;
    pub(super) const CGROUPS: usize = 1;
    pub(super) const FAILED_CGROUP: usize = 3;
    pub(super) const AFFINITY: usize = 4;
    pub(super) const POLICY: usize = 6;
    pub(super) const MODE: usize = 8;
    pub(super) const NODES: usize = 9;
    pub(super) const CPUS: usize = NODES + super::NODE_WORDS;
}

/// Each step has two words in the report: one of these states, then its errno.
mod state {
    pub(super) const FAILED: super::c_ulong = 1;
    pub(super) const UNREAD: super::c_ulong = 2;
    pub(super) const DONE: super::c_ulong = 3;
}

/// The steps that the child runs, with the buffers and files that they need.
pub(crate) struct ChildSteps {
    parent: Option<u32>,
    cgroups: Option<SetupStep<Vec<Result<File, i32>>>>,
    cpus: Option<SetupStep<Vec<c_ulong>>>,
    memory: Option<SetupStep<Result<Policy, i32>>>,
    report: Vec<c_ulong>,
    bytes: Vec<u8>,
    pipe: File,
}

/// The parent's end of the pipe.
pub(crate) struct ReportReader {
    pipe: File,
    child: OnceLock<Pid>,
    words: usize,
}

pub(crate) fn prepare(setup: &Setup) -> OsResult<(ChildSteps, ReportReader)> {
    fn convert<T, U>(
        step: &Option<SetupStep<T>>,
        convert: impl FnOnce(&T) -> U,
    ) -> Option<SetupStep<U>> {
        step.as_ref().map(|step| SetupStep {
            value: convert(&step.value),
            required: step.required,
        })
    }
    let width = mask::grow_until_filled(|mask| sys::sched_getaffinity(0, mask))
        .map_or(0, |mask| mask.len());
    let cpus = convert(&setup.cpus, |cpus| mask::from_set(cpus, width));
    let words = word::CPUS + cpus.as_ref().map_or(0, |cpus| cpus.value.len());
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).during(Call::Fork, "")?;
    let open = |cgroup: &std::path::PathBuf| {
        files::open_control(&cgroup.join("cgroup.procs")).map_err(|error| number(&error))
    };
    let steps = ChildSteps {
        parent: setup.die_with_parent.then(std::process::id),
        cgroups: convert(&setup.cgroups, |cgroups| cgroups.iter().map(open).collect()),
        cpus,
        memory: convert(&setup.memory, |memory| {
            Policy::encode(memory).map_err(|error| number(&error))
        }),
        report: vec![0; words],
        bytes: vec![0; words * size_of::<c_ulong>()],
        pipe: writer.into(),
    };
    Ok((
        steps,
        ReportReader {
            pipe: reader.into(),
            child: OnceLock::new(),
            words,
        },
    ))
}

impl ChildSteps {
    /// Has the child of `command` run these steps between `fork` and `exec`.
    #[allow(unsafe_code)]
    pub(crate) fn install(mut self, command: &mut Command) {
        // SAFETY: `run` only makes system calls on buffers and files that the parent prepared. It
        // neither allocates, locks nor panics.
        unsafe { command.pre_exec(move || self.run()) };
    }

    fn run(&mut self) -> io::Result<()> {
        if let Some(parent) = self.parent {
            set_pdeathsig(Signal::SIGKILL)?;
            // The parent may have died before that call. A parent in another pid namespace shows as
            // 0.
            if ![parent, 0].contains(&parent_id()) {
                return Err(nix::Error::ESRCH.into());
            }
        }
        self.pipe.write_all(&gettid().as_raw().to_ne_bytes())?;
        let proceeds = self.join_cgroups() && self.bind_cpus() && self.bind_memory();
        self.report[word::GAVE_UP] = (!proceeds).into();
        for (bytes, word) in self.bytes.as_chunks_mut().0.iter_mut().zip(&self.report) {
            *bytes = word.to_ne_bytes();
        }
        self.pipe.write_all(&self.bytes)?;
        if proceeds {
            Ok(())
        } else {
            Err(nix::Error::ECANCELED.into())
        }
    }

    fn join_cgroups(&mut self) -> bool {
        let Some(SetupStep {
            value: files,
            required,
        }) = &mut self.cgroups
        else {
            return true;
        };
        for (index, file) in files.iter_mut().enumerate() {
            let opened = file
                .as_mut()
                .map_err(|errno| io::Error::from_raw_os_error(*errno));
            if let Err(error) = opened.and_then(|file| file.write_all(b"0\n")) {
                self.report[word::FAILED_CGROUP] = index as c_ulong;
                record_error(&mut self.report, word::CGROUPS, state::FAILED, &error);
                return !*required;
            }
        }
        self.report[word::CGROUPS] = state::DONE;
        true
    }

    fn bind_cpus(&mut self) -> bool {
        let Some(SetupStep {
            value: asked,
            required,
        }) = &self.cpus
        else {
            return true;
        };
        if let Err(error) = sys::sched_setaffinity(0, asked) {
            record_error(&mut self.report, word::AFFINITY, state::FAILED, &error);
            return !required;
        }
        if let Err(error) = sys::sched_getaffinity(0, &mut self.report[word::CPUS..]) {
            record_error(&mut self.report, word::AFFINITY, state::UNREAD, &error);
            return true;
        }
        self.report[word::AFFINITY] = state::DONE;
        !required || self.report[word::CPUS..] == *asked
    }

    fn bind_memory(&mut self) -> bool {
        let Some(SetupStep {
            value: asked,
            required,
        }) = self.memory
        else {
            return true;
        };
        let encoded = asked.map_err(io::Error::from_raw_os_error);
        if let Err(error) =
            encoded.and_then(|policy| sys::set_mempolicy(policy.mode, &policy.nodes))
        {
            record_error(&mut self.report, word::POLICY, state::FAILED, &error);
            return !required;
        }
        match Policy::read(None) {
            Ok(granted) => {
                self.report[word::POLICY] = state::DONE;
                self.report[word::MODE] = granted.mode as c_ulong;
                self.report[word::NODES..word::CPUS].copy_from_slice(&granted.nodes);
                !required || asked == Ok(granted)
            }
            Err(error) => {
                record_error(&mut self.report, word::POLICY, state::UNREAD, &error);
                true
            }
        }
    }
}

fn record_error(report: &mut [c_ulong], step: usize, state: c_ulong, error: &io::Error) {
    report[step] = state;
    report[step + 1] = number(error) as c_ulong;
}

impl ReportReader {
    /// The child's id, once the child has sent it. It does so before it joins a cgroup.
    pub(crate) fn child(&self) -> Option<Pid> {
        self.child.get().copied().or_else(|| {
            let mut id = [0; size_of::<i32>()];
            (&self.pipe).read_exact(&mut id).ok()?;
            Some(
                *self
                    .child
                    .get_or_init(|| Pid::from_raw(i32::from_ne_bytes(id))),
            )
        })
    }

    /// Reads the child's report after it has exec'd or ended, with whether it gave up before
    /// `exec`. `None` if it died before it could report.
    pub(crate) fn read_report(mut self, setup: &Setup) -> Option<(Started, bool)> {
        self.child()?;
        let mut bytes = vec![0; self.words * size_of::<c_ulong>()];
        self.pipe.read_exact(&mut bytes).ok()?;
        let report: Vec<c_ulong> = bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(c_ulong::from_ne_bytes)
            .collect();

        let cgroups = setup.cgroups.as_ref().and_then(|cgroups| {
            let file = cgroups
                .value
                .get(report[word::FAILED_CGROUP] as usize)?
                .join("cgroup.procs");
            match readback(
                &report,
                word::CGROUPS,
                [Call::Write; 2],
                file.display(),
                || Ok(()),
            )? {
                Readback::Got(()) => Some(Ok(())),
                Readback::Failed(error) | Readback::Unread(error) => Some(Err(error)),
            }
        });
        let calls = [Call::SetAffinity, Call::GetAffinity];
        let cpus = readback(&report, word::AFFINITY, calls, "", || {
            Ok(mask::to_set(&report[word::CPUS..]))
        });
        let granted = Policy {
            mode: report[word::MODE] as c_int,
            nodes: std::array::from_fn(|index| report[word::NODES + index]),
        };
        let calls = [Call::SetPolicy, Call::GetPolicy];
        let memory = setup.memory.as_ref().and_then(|asked| {
            readback(&report, word::POLICY, calls, &asked.value, || {
                granted.decode()
            })
        });
        let started = Started {
            process: None,
            cgroups,
            cpus,
            memory,
        };
        Some((started, report[word::GAVE_UP] != 0))
    }
}

fn readback<T>(
    report: &[c_ulong],
    step: usize,
    [set, get]: [Call; 2],
    subject: impl std::fmt::Display,
    value: impl FnOnce() -> io::Result<T>,
) -> Option<Readback<T>> {
    let errno = from_number(report[step + 1] as i32);
    match report[step] {
        state::FAILED => Some(Readback::Failed(OsError::new(set, subject, errno))),
        state::UNREAD => Some(Readback::Unread(OsError::new(get, "", errno))),
        state::DONE => Some(Readback::after(Ok(()), || value().during(get, ""))),
        _ => None,
    }
}
