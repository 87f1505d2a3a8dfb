//! `/proc/PID/stat`, and the same file of a thread.

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};
use pinfold_topo_model::CpuId;

use crate::errno::missing_process_is_esrch;
use crate::files;

/// The kernel's `PF_KTHREAD`.
const KERNEL_THREAD: u64 = 0x0020_0000;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    pub(crate) name: String,
    pub(crate) state: char,
    pub(crate) parent: Pid,
    pub(crate) is_kernel_thread: bool,
    threads: u64,
    /// In ticks since boot.
    pub(crate) started: u64,
    pub(crate) cpu: CpuId,
}

impl Stat {
    pub(crate) fn of(process: Pid) -> OsResult<Self> {
        Self::read(&format!("/proc/{process}/stat"))
    }

    pub(crate) fn read(path: &str) -> OsResult<Self> {
        let text = files::read(path).map_err(missing_process_is_esrch)?;
        Self::parse(&text).ok_or_else(|| OsError::new(Call::Read, path, Errno::EINVAL))
    }

    fn parse(text: &str) -> Option<Self> {
        // A process chooses its name, and the kernel escapes nothing in it.
        let (name, fields) = text.split_once('(')?.1.rsplit_once(") ")?;
        // Numbered as in proc_pid_stat(5), where the state is the third.
        let field = |number: usize| fields.split(' ').nth(number - 3);
        let number = |number| field(number)?.parse::<u64>().ok();
        Some(Self {
            name: name.to_owned(),
            state: field(3)?.parse().ok()?,
            parent: Pid(field(4)?.parse().ok()?),
            is_kernel_thread: number(9)? & KERNEL_THREAD != 0,
            threads: number(20)?,
            started: number(22)?,
            cpu: CpuId(field(39).and_then(|cpu| cpu.parse().ok()).unwrap_or(0)),
        })
    }

    pub(crate) fn thread_has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    /// A process goes on after its first thread has ended.
    pub(crate) fn process_has_ended(&self) -> bool {
        self.thread_has_ended() && self.threads <= 1
    }
}

/// When a process started, in clock ticks since boot. This tells it from a later process with the
/// same id. `None` if it has ended or `/proc` does not show it.
pub fn start_time(process: Pid) -> Option<u64> {
    let stat = Stat::of(process).ok()?;
    (!stat.process_has_ended()).then_some(stat.started)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_shifts_the_fields() {
        let numbered: Vec<_> = (4..=52).map(|number: u32| number.to_string()).collect();
        for name in ["solver", "", "a) Z 1 (b", ") ", "two\nlines"] {
            let text = format!("7 ({name}) S {}", numbered.join(" "));
            let expected = Stat {
                name: name.to_owned(),
                state: 'S',
                parent: Pid(4),
                is_kernel_thread: false,
                threads: 20,
                started: 22,
                cpu: CpuId(39),
            };
            assert_eq!(Stat::parse(&text), Some(expected));
            assert!((0..55).all(|cut| Stat::parse(&text[..cut]).is_none()));
        }
    }
}
