//! Weights and quotas of CPU time.
//!
//! A weight is 1 to 10,000, as on version 2, and stands for a number of thousandths of a CPU that
//! depends on the size of the machine. Version 1 gets the shares that the kernel would make of it.

use std::path::{Path, PathBuf};

use super::CgroupError;
use super::ceilings;
use super::name::{Level, parent};
use super::tree::{Result, Tree, if_present, parse};
use crate::Backend;
use crate::journal::Journal;
use crate::kernel::Version;

const DEFAULT_WEIGHT: u32 = 100;
const MAX_WEIGHT: u32 = 10_000;
/// Version 1's name for the default weight.
const DEFAULT_SHARES: u32 = 1024;
const PERIOD_US: u64 = 100_000;
/// The kernel takes no quota below 1 ms in a period.
const MIN_QUOTA: u32 = 10;

/// The thousandths of a CPU that a weight of 1 stands for: the least round number with which the
/// whole machine fits the range of weights. That is 2 on 16 CPUs, 10 on 64 and 40 on 256.
pub(super) fn millicpus_per_weight(cpus: usize) -> u32 {
    let fits = |unit: &u32| 1000 % unit == 0 && cpus <= (unit * MAX_WEIGHT / 1000) as usize;
    (1..1000).find(fits).unwrap_or(1000)
}

fn divide_rounding(dividend: u64, divisor: u32) -> u32 {
    let divisor = u64::from(divisor);
    u32::try_from((dividend + divisor / 2) / divisor).unwrap_or(u32::MAX)
}

fn weight_file(version: Version, directory: &Path) -> PathBuf {
    directory.join(match version {
        Version::V1 => "cpu.shares",
        Version::V2 => "cpu.weight",
    })
}

/// `None` for a group without the controller.
fn read_weight(backend: &dyn Backend, version: Version, directory: &Path) -> Result<Option<u32>> {
    let file = weight_file(version, directory);
    let Some(text) = if_present(backend.read_control(&file))? else {
        return Ok(None);
    };
    let number: u32 = parse(&file, &text)?;
    Ok(Some(match version {
        Version::V1 => divide_rounding(u64::from(number) * 100, DEFAULT_SHARES),
        Version::V2 => number,
    }))
}

fn read_quota(backend: &dyn Backend, version: Version, directory: &Path) -> Result<Option<u32>> {
    let cpus = ceilings::quota(backend, version, directory)?;
    Ok(cpus.map(|cpus| (cpus * 1000.0).round() as u32))
}

/// Whether a version 1 group has a quota, or a weight below the default.
pub(super) fn is_limited(backend: &dyn Backend, directory: &Path) -> Result<bool> {
    let weight = read_weight(backend, Version::V1, directory)?;
    Ok(weight.is_some_and(|weight| weight < DEFAULT_WEIGHT)
        || read_quota(backend, Version::V1, directory)?.is_some())
}

impl Tree {
    /// The default weight means that none was asked for, so a request for it gets 1% more.
    fn to_weight(&self, millicpus: Option<u32>) -> u32 {
        let weight = |millicpus: u32| divide_rounding(millicpus.into(), self.millicpus_per_weight);
        match millicpus.map(weight) {
            None => DEFAULT_WEIGHT,
            Some(DEFAULT_WEIGHT) => DEFAULT_WEIGHT + 1,
            Some(weight) => weight.max(1),
        }
    }

    fn to_millicpus(&self, weight: u32) -> Option<u32> {
        match weight {
            DEFAULT_WEIGHT => None,
            _ if weight == DEFAULT_WEIGHT + 1 => Some(DEFAULT_WEIGHT * self.millicpus_per_weight),
            _ => Some(weight.saturating_mul(self.millicpus_per_weight)),
        }
    }

    /// A weight as it will read back.
    pub(super) fn rounded_weight(&self, millicpus: Option<u32>) -> Result<Option<u32>> {
        require_range(
            "millicpus",
            millicpus,
            MAX_WEIGHT * self.millicpus_per_weight,
        )?;
        Ok(self.to_millicpus(self.to_weight(millicpus)))
    }

    /// A quota as it will read back.
    pub(super) fn rounded_quota(millicpus: Option<u32>) -> Result<Option<u32>> {
        require_range("max_millicpus", millicpus, u32::MAX)?;
        Ok(millicpus.map(|millicpus| millicpus.max(MIN_QUOTA)))
    }

    fn weight(&self, cgroup: &Path) -> Result<Option<u32>> {
        let directory = self.directory("cpu", cgroup);
        read_weight(&*self.backend, self.mount.version, &directory)
    }

    pub(super) fn millicpus(&self, cgroup: &Path) -> Result<Option<u32>> {
        Ok(self
            .weight(cgroup)?
            .and_then(|weight| self.to_millicpus(weight)))
    }

    pub(super) fn quota(&self, cgroup: &Path) -> Result<Option<u32>> {
        let directory = self.directory("cpu", cgroup);
        read_quota(&*self.backend, self.mount.version, &directory)
    }

    fn change_weight(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: u32,
        new: u32,
    ) -> Result<()> {
        let version = self.mount.version;
        let file = weight_file(version, &self.directory("cpu", cgroup));
        let number = |weight: u32| match version {
            Version::V1 => divide_rounding(u64::from(weight) * u64::from(DEFAULT_SHARES), 100),
            Version::V2 => weight,
        };
        self.change(journal, file, &number(old), &number(new))
    }

    pub(super) fn weigh(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: Option<u32>,
        new: Option<u32>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        self.provide_cpu(journal, cgroup)?;
        self.change_weight(journal, cgroup, self.to_weight(old), self.to_weight(new))?;
        if Level::Job.is_of(cgroup) {
            self.weigh_user(journal, parent(cgroup))?;
        }
        Ok(())
    }

    /// The kernel shares out CPU time one level at a time, so a user weighs as much as its jobs.
    pub(super) fn weigh_user(&self, journal: &mut Journal, user: &Path) -> Result<()> {
        let Some(old) = self.weight(user)? else {
            return Ok(());
        };
        let mut sum = 0_u32;
        for job in self.ours_below(user)? {
            sum = sum.saturating_add(self.weight(&job)?.unwrap_or(DEFAULT_WEIGHT));
        }
        match sum {
            0 => Ok(()),
            _ => self.change_weight(journal, user, old, sum.min(MAX_WEIGHT)),
        }
    }

    /// On version 2 the users have no weights until the first group needs the controller.
    fn provide_cpu(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let control = self.root().join("cgroup.subtree_control");
        let is_first = self.is_v2() && !self.lists(&control, "cpu")?;
        self.provide(journal, cgroup, "cpu")?;
        if is_first {
            for user in self.ours_below(&self.root())? {
                self.weigh_user(journal, &user)?;
            }
        }
        Ok(())
    }

    pub(super) fn limit_cpu(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: Option<u32>,
        new: Option<u32>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        self.provide_cpu(journal, cgroup)?;
        let directory = self.directory("cpu", cgroup);
        if let Some(asked) = new {
            self.require_quota_within(&directory, asked)?;
        }
        let time = |millicpus: u32| u64::from(millicpus) * PERIOD_US / 1000;
        let text = |quota: Option<u32>| match (self.mount.version, quota.map(time)) {
            (Version::V1, None) => "-1".to_owned(),
            (Version::V1, Some(time)) => time.to_string(),
            (Version::V2, None) => format!("max {PERIOD_US}"),
            (Version::V2, Some(time)) => format!("{time} {PERIOD_US}"),
        };
        let name = if self.is_v2() {
            "cpu.max"
        } else {
            "cpu.cfs_quota_us"
        };
        self.change(journal, directory.join(name), &text(old), &text(new))
    }

    /// Version 1 would refuse without a reason, and version 2 would silently grant less.
    fn require_quota_within(&self, directory: &Path, asked: u32) -> Result<()> {
        let top = self.directory("cpu", &self.mount.point);
        let upwards = directory.ancestors().skip(1);
        for above in upwards.take_while(|above| above.starts_with(&top)) {
            let quota = read_quota(&*self.backend, self.mount.version, above)?;
            if let Some(quota) = quota.filter(|&quota| quota < asked) {
                let parent = above.to_owned();
                return Err(CgroupError::ExceedsQuota {
                    asked,
                    parent,
                    quota,
                }
                .into());
            }
        }
        Ok(())
    }
}

fn require_range(field: &str, value: Option<u32>, most: u32) -> Result<()> {
    match value {
        Some(value) if !(1..=most).contains(&value) => {
            let field = field.to_owned();
            Err(CgroupError::OutOfRange { field, value, most }.into())
        }
        _ => Ok(()),
    }
}
