//! The control files: which a cgroup has, and their text.

use std::path::Path;

use pinfold_backend::Pid;
use pinfold_backend::kernel::{Call, Errno, OsResult};

use crate::kernel::Kernel;
use crate::state::cgroup::{CONTROLLERS, Control};
use crate::state::memory::PAGE;

/// What version 1 shows for no memory limit.
const UNLIMITED: u64 = i64::MAX as u64 / PAGE as u64 * PAGE as u64;

impl Kernel {
    /// The cgroup and the meaning of an existing file.
    pub(super) fn control<'p>(&self, file: &'p Path) -> Result<(&'p Path, Control), Errno> {
        let (path, name) = file
            .parent()
            .zip(file.file_name().and_then(|name| name.to_str()))
            .ok_or(Errno::ENOENT)?;
        self.cgroups.get(path)?;
        let mount = &self.cgroups.mounts[self.cgroups.tree_of(path)];
        let (controller, name) = match name.split_once('.') {
            Some(("cgroup", name)) => ("cgroup", name),
            // Version 2 counts CPU time without the controller.
            Some(("cpu", "stat")) if self.cgroups.is_v2() => ("cgroup", "cpu.stat"),
            _ if mount.options.iter().any(|option| option == "noprefix") => ("cpuset", name),
            split => split.ok_or(Errno::ENOENT)?,
        };
        if controller != "cgroup" && !self.cgroups.has(path, controller) {
            return Err(Errno::ENOENT);
        }
        let control = if self.cgroups.is_v2() {
            self.v2_control(controller, name, self.cgroups.is_root(path))
        } else {
            v1_control(controller, name)
        };
        Ok((path, control.ok_or(Errno::ENOENT)?))
    }

    fn v2_control(&self, controller: &str, name: &str, is_root: bool) -> Option<Control> {
        Some(match (controller, name) {
            ("cgroup", "procs") => Control::Procs,
            ("cgroup", "controllers") => Control::Controllers,
            ("cgroup", "subtree_control") => Control::Subtree,
            ("cpuset", "cpus.effective") => Control::EffectiveCpus,
            ("cpuset", "mems.effective") => Control::EffectiveNodes,
            ("memory", "max") if !is_root || self.machine.memory_limit().is_some() => {
                Control::MemoryLimit
            }
            ("cpu", "max") if !is_root || self.machine.cpu_quota().is_some() => Control::CpuMax,
            ("cgroup", "cpu.stat") => Control::CpuTime,
            _ if is_root => return None,
            ("cgroup", "type") => Control::Type,
            ("cgroup", "events") => Control::Events,
            ("cgroup", "kill") if self.release >= (5, 14) => Control::Kill,
            ("cgroup", "freeze") if self.release >= (5, 2) => Control::Freeze,
            ("cpuset", "cpus") => Control::Cpus,
            ("cpuset", "mems") => Control::Nodes,
            ("cpuset", "cpus.exclusive") if self.release >= (6, 7) => Control::Exclusive,
            ("cpuset", "cpus.partition") => Control::Partition,
            ("memory", "current") => Control::MemoryUsed,
            ("memory", "peak") if self.release >= (5, 19) => Control::MemoryPeak,
            ("cpu", "weight") => Control::CpuWeight,
            ("memory", "events") => Control::OomKills,
            _ => return None,
        })
    }

    pub(super) fn read_file(&self, file: &Path) -> Result<String, Errno> {
        let (path, control) = self.control(file)?;
        let group = self.cgroups.get(path)?;
        let is_root = self.cgroups.is_root(path);
        let listing = |listed: &dyn Fn(&str) -> bool| {
            CONTROLLERS
                .into_iter()
                .filter(|name| listed(name))
                .collect::<Vec<_>>()
                .join(" ")
        };
        Ok(match control {
            Control::Procs => self
                .members(path, false)
                .iter()
                .map(Pid::to_string)
                .collect::<Vec<_>>()
                .join("\n"),
            Control::Controllers => listing(&|name| self.cgroups.has(path, name)),
            Control::Subtree => listing(&|name| group.enabled.contains(name)),
            Control::Type => self.type_of(path).to_owned(),
            Control::Events => format!(
                "populated {}\nfrozen {}",
                u8::from(self.is_populated(path)),
                u8::from(self.cgroups.is_frozen(path))
            ),
            Control::Freeze => u8::from(group.frozen).to_string(),
            Control::FreezerState if self.cgroups.is_frozen(path) => "FROZEN".to_owned(),
            Control::FreezerState => "THAWED".to_owned(),
            Control::OomKills => format!("oom_kill {}", group.oom_kills),
            Control::Kill => return Err(Errno::EINVAL),
            Control::CloneChildren => u8::from(group.cpuset.clone_children).to_string(),
            Control::Cpus if !is_root => group.cpuset.cpus.to_string(),
            Control::Nodes if !is_root => group.cpuset.nodes.to_string(),
            Control::Cpus | Control::EffectiveCpus => self.effective(path).0.to_string(),
            Control::Nodes | Control::EffectiveNodes => self.effective(path).1.to_string(),
            Control::Exclusive => group.cpuset.exclusive.to_string(),
            Control::Partition => group.cpuset.partition.to_string(),
            Control::Migrate => u8::from(group.cpuset.migrate).to_string(),
            Control::MemoryLimit if group.memory_limit.is_none() && self.cgroups.is_v2() => {
                "max".to_owned()
            }
            Control::MemoryLimit => group.memory_limit.unwrap_or(UNLIMITED).to_string(),
            Control::MemoryUsed => self.memory_used(path).to_string(),
            Control::MemoryPeak => group.peak_memory.to_string(),
            Control::CpuMax => format!("{} {}", group.quota.runtime("max"), group.quota.period_us),
            Control::CpuQuota => group.quota.runtime("-1"),
            Control::CpuPeriod => group.quota.period_us.to_string(),
            Control::CpuWeight => group
                .weight
                .unwrap_or(self.cgroups.default_weight())
                .to_string(),
            Control::CpuTime if self.cgroups.is_v2() => {
                format!("usage_usec {}", group.cpu_time.as_micros())
            }
            Control::CpuTime => group.cpu_time.as_nanos().to_string(),
        })
    }

    /// One logged write by a thread.
    pub(crate) fn write_as(&mut self, writer: Pid, file: &Path, text: &str) -> OsResult<()> {
        let arguments = format_args!("{text:?} to {}", file.display());
        self.call(writer, Call::Write, arguments, |kernel| {
            kernel.write_file(writer, file, text.trim())
        })
    }

    fn write_file(&mut self, writer: Pid, file: &Path, text: &str) -> Result<(), Errno> {
        let (path, control) = self.control(file)?;
        let number = || text.parse::<u64>().map_err(|_| Errno::EINVAL);
        match control {
            Control::Procs => self.attach(writer, path, text)?,
            Control::Subtree => self.control_subtree(path, text)?,
            Control::Kill if number()? == 1 => self.kill_all(path),
            Control::Kill => return Err(Errno::ERANGE),
            Control::Freeze if number()? > 1 => return Err(Errno::ERANGE),
            Control::Freeze => self.set_frozen(path, number()? == 1)?,
            Control::FreezerState if !["FROZEN", "THAWED"].contains(&text) => {
                return Err(Errno::EINVAL);
            }
            Control::FreezerState => self.set_frozen(path, text == "FROZEN")?,
            Control::CloneChildren => {
                self.cgroups.get_mut(path)?.cpuset.clone_children = number()? != 0
            }
            Control::Cpus => self.write_cpus(path, text)?,
            Control::Nodes => self.write_nodes(path, text)?,
            Control::Exclusive => self.write_exclusive(path, text)?,
            Control::Partition => self.write_partition(path, text)?,
            Control::Migrate => self.cgroups.get_mut(path)?.cpuset.migrate = number()? != 0,
            Control::MemoryLimit if self.cgroups.is_root(path) => return Err(Errno::EINVAL),
            Control::MemoryLimit if text == if self.cgroups.is_v2() { "max" } else { "-1" } => {
                self.limit_memory(path, None)?
            }
            Control::MemoryLimit => {
                let bytes = number()? / PAGE as u64 * PAGE as u64;
                self.limit_memory(path, Some(bytes).filter(|&bytes| bytes < UNLIMITED))?;
            }
            Control::CpuMax => {
                let (runtime, period) = text.split_once(' ').unzip();
                self.cgroups
                    .write_quota(path, Some(runtime.unwrap_or(text)), period)?;
            }
            Control::CpuQuota => self.cgroups.write_quota(path, Some(text), None)?,
            Control::CpuPeriod => self.cgroups.write_quota(path, None, Some(text))?,
            Control::CpuWeight => self.cgroups.write_weight(path, number()?)?,
            Control::Controllers
            | Control::Type
            | Control::Events
            | Control::EffectiveCpus
            | Control::EffectiveNodes
            | Control::OomKills
            | Control::MemoryPeak
            | Control::CpuTime
            | Control::MemoryUsed => {
                return Err(Errno::EINVAL);
            }
        }
        Ok(())
    }
}

fn v1_control(controller: &str, name: &str) -> Option<Control> {
    Some(match (controller, name) {
        ("cgroup", "procs") => Control::Procs,
        ("cgroup", "clone_children") => Control::CloneChildren,
        ("cpuset", "cpus") => Control::Cpus,
        ("cpuset", "mems") => Control::Nodes,
        ("cpuset", "effective_cpus") => Control::EffectiveCpus,
        ("cpuset", "effective_mems") => Control::EffectiveNodes,
        ("cpuset", "memory_migrate") => Control::Migrate,
        ("memory", "limit_in_bytes") => Control::MemoryLimit,
        ("memory", "usage_in_bytes") => Control::MemoryUsed,
        ("memory", "oom_control") => Control::OomKills,
        ("memory", "max_usage_in_bytes") => Control::MemoryPeak,
        ("cpu", "shares") => Control::CpuWeight,
        ("cpu", "cfs_quota_us") => Control::CpuQuota,
        ("cpu", "cfs_period_us") => Control::CpuPeriod,
        ("cpuacct", "usage") => Control::CpuTime,
        ("freezer", "state") => Control::FreezerState,
        _ => return None,
    })
}
