//! The control files whose names or formats differ between cgroup versions.

use std::str::FromStr;

use super::{Mount, Version};
use crate::CpuQuota;

/// The names of the control files in one tree.
#[derive(Debug)]
pub struct FileNames {
    /// The CPUs that were written to a cpuset.
    pub cpus: &'static str,
    /// The NUMA nodes that were written to a cpuset.
    pub mems: &'static str,
    /// The CPUs that the kernel grants a cpuset.
    pub effective_cpus: &'static str,
    /// The NUMA nodes that the kernel grants a cpuset.
    pub effective_mems: &'static str,
    /// Whether pages follow a change of nodes. Version 2 always moves them, and has no such file.
    pub memory_migrate: Option<&'static str>,
    /// The memory limit, in bytes.
    pub memory_limit: &'static str,
    /// The memory in use, in bytes.
    pub memory_usage: &'static str,
    /// The most memory that was in use at once, in bytes.
    pub memory_peak: &'static str,
    /// The CPU weight.
    pub cpu_weight: &'static str,
    /// The CPU quota, in microseconds of each period.
    pub cpu_quota: &'static str,
    /// The quota's period. Version 2 has no such file: the period follows the quota, after a space.
    pub cpu_period: Option<&'static str>,
    /// The text that removes a memory limit or a quota.
    pub unlimited: &'static str,
}

impl FileNames {
    /// The names on version 2.
    pub const V2: Self = Self {
        cpus: "cpuset.cpus",
        mems: "cpuset.mems",
        effective_cpus: "cpuset.cpus.effective",
        effective_mems: "cpuset.mems.effective",
        memory_migrate: None,
        memory_limit: "memory.max",
        memory_usage: "memory.current",
        memory_peak: "memory.peak",
        cpu_weight: "cpu.weight",
        cpu_quota: "cpu.max",
        cpu_period: None,
        unlimited: "max",
    };

    /// The names on version 1.
    pub const V1: Self = Self {
        cpus: "cpuset.cpus",
        mems: "cpuset.mems",
        effective_cpus: "cpuset.effective_cpus",
        effective_mems: "cpuset.effective_mems",
        memory_migrate: Some("cpuset.memory_migrate"),
        memory_limit: "memory.limit_in_bytes",
        memory_usage: "memory.usage_in_bytes",
        memory_peak: "memory.max_usage_in_bytes",
        cpu_weight: "cpu.shares",
        cpu_quota: "cpu.cfs_quota_us",
        cpu_period: Some("cpu.cfs_period_us"),
        unlimited: "-1",
    };

    /// The kernel accepts `noprefix` only for a tree that has the cpuset controller alone.
    const V1_NOPREFIX: Self = Self {
        cpus: "cpus",
        mems: "mems",
        effective_cpus: "effective_cpus",
        effective_mems: "effective_mems",
        memory_migrate: Some("memory_migrate"),
        ..Self::V1
    };

    /// The names under a mount.
    pub fn of(mount: &Mount) -> &'static Self {
        match mount.version {
            Version::V2 => &Self::V2,
            _ if mount.options.iter().any(|option| option == "noprefix") => &Self::V1_NOPREFIX,
            Version::V1 => &Self::V1,
        }
    }
}

/// `None` for a number that means "no limit". Version 1 and some controllers of version 2 show
/// that as the last multiple of the page size below 2^63.
pub fn finite_limit(limit: u64) -> Option<u64> {
    (limit < 1 << 62).then_some(limit)
}

/// The control files of one cgroup. The implementor reads text, and the provided methods parse it.
pub trait ControlFiles {
    /// Why a file could not be read or understood.
    type Error;

    /// The names that the files have in this cgroup's tree.
    fn names(&self) -> &'static FileNames;

    /// A file's text without its last newline, or `None` if the cgroup has no such file.
    ///
    /// # Errors
    /// If the file exists but cannot be read.
    fn text(&self, file: &str) -> Result<Option<String>, Self::Error>;

    /// The error for a file whose text cannot be parsed.
    fn malformed(&self, file: &str, text: &str) -> Self::Error;

    /// The cgroup's own memory limit in bytes, if it has one.
    ///
    /// # Errors
    /// If the file is unreadable or malformed.
    fn memory_limit(&self) -> Result<Option<u64>, Self::Error> {
        let names = self.names();
        match self.text(names.memory_limit)? {
            Some(bytes) if bytes != names.unlimited => {
                parse(self, names.memory_limit, &bytes).map(finite_limit)
            }
            _ => Ok(None),
        }
    }

    /// The cgroup's own CPU quota, if it has one. Version 1's period is only read if it has.
    ///
    /// # Errors
    /// If a file is unreadable or malformed.
    fn cpu_quota(&self) -> Result<Option<CpuQuota>, Self::Error> {
        let names = self.names();
        let Some(text) = self.text(names.cpu_quota)?.filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let (runtime, period) = text.split_once(' ').unwrap_or((&text, ""));
        if runtime == names.unlimited {
            return Ok(None);
        }
        let runtime_us = parse(self, names.cpu_quota, runtime)?;
        let period_us = match names.cpu_period {
            None => parse(self, names.cpu_quota, period)?,
            Some(file) => match self.text(file)? {
                Some(period) => parse(self, file, &period)?,
                // The cgroup was removed between the two reads.
                None => return Ok(None),
            },
        };
        Ok(Some(CpuQuota {
            runtime_us,
            period_us,
        }))
    }
}

fn parse<T: FromStr, C: ControlFiles + ?Sized>(
    cgroup: &C,
    file: &str,
    text: &str,
) -> Result<T, C::Error> {
    text.parse().map_err(|_| cgroup.malformed(file, text))
}
