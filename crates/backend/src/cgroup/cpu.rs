//! Weights and quotas of CPU time.
//!
//! A weight is 1 to 10,000, as on version 2. Its unit is a number of thousandths of a CPU that
//! depends on the size of the machine. On version 1 it is converted to shares as the kernel does:
//! 100 is 1,024.

use std::path::Path;

use pinfold_topo_model::cgroup::ControlFiles;

use super::CgroupError;
use super::files::GroupFiles;
use super::name::{Level, parent};
use super::tree::Tree;
use crate::error::Result;
use crate::journal::Journal;
use crate::kernel::Version;

const DEFAULT_WEIGHT: u32 = 100;
const MAX_WEIGHT: u32 = 10_000;
/// The default weight in version 1's shares.
const DEFAULT_SHARES: u32 = 1024;
const PERIOD_US: u64 = 100_000;
/// In thousandths of a CPU. The kernel accepts no quota below 1 ms in a period.
const MIN_QUOTA: u32 = 10;

/// The thousandths of a CPU that a weight of 1 stands for: the smallest divisor of 1,000 with which
/// the whole machine fits the range of weights. That is 2 on 16 CPUs, 10 on 64 and 40 on 256.
pub(super) fn millicpus_per_weight(cpus: usize) -> u32 {
    let fits = |unit: &u32| 1000 % unit == 0 && cpus <= (unit * MAX_WEIGHT / 1000) as usize;
    (1..1000).find(fits).unwrap_or(1000)
}

fn divide_rounding(dividend: u64, divisor: u32) -> u32 {
    let divisor = u64::from(divisor);
    u32::try_from((dividend + divisor / 2) / divisor).unwrap_or(u32::MAX)
}

/// `None` for a cgroup without the cpu controller.
fn read_weight(group: &GroupFiles) -> Result<Option<u32>> {
    let number: Option<u32> = group.value(group.names().cpu_weight)?;
    Ok(number.map(|number| match group.mount.version {
        Version::V1 => divide_rounding(u64::from(number) * 100, DEFAULT_SHARES),
        Version::V2 => number,
    }))
}

/// The quota in thousandths of a CPU.
fn read_quota(group: &GroupFiles) -> Result<Option<u32>> {
    let quota = group.cpu_quota()?;
    Ok(quota.map(|quota| (quota.cpus() * 1000.0).round() as u32))
}

/// Whether a cgroup has a quota, or a weight below the default.
pub(super) fn is_limited(group: &GroupFiles) -> Result<bool> {
    Ok(
        read_weight(group)?.is_some_and(|weight| weight < DEFAULT_WEIGHT)
            || read_quota(group)?.is_some(),
    )
}

impl Tree {
    /// 100 is the kernel's default weight, so it reads back as no request at all. A request for 100
    /// is therefore written as 101.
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
        read_weight(&self.files("cpu", cgroup))
    }

    pub(super) fn millicpus(&self, cgroup: &Path) -> Result<Option<u32>> {
        Ok(self
            .weight(cgroup)?
            .and_then(|weight| self.to_millicpus(weight)))
    }

    pub(super) fn quota(&self, cgroup: &Path) -> Result<Option<u32>> {
        read_quota(&self.files("cpu", cgroup))
    }

    fn change_weight(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: u32,
        new: u32,
    ) -> Result<()> {
        let file = self.directory("cpu", cgroup).join(self.names().cpu_weight);
        let number = |weight: u32| match self.mount.version {
            Version::V1 => divide_rounding(u64::from(weight) * u64::from(DEFAULT_SHARES), 100),
            Version::V2 => weight,
        };
        self.change(journal, file, &number(old), &number(new))
    }

    pub(super) fn set_weight(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: Option<u32>,
        new: Option<u32>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        self.ensure_cpu_controller(journal, cgroup)?;
        self.change_weight(journal, cgroup, self.to_weight(old), self.to_weight(new))?;
        if Level::Job.is_of(cgroup) {
            self.update_user_weight(journal, parent(cgroup))?;
        }
        Ok(())
    }

    /// Sets a user's weight to the sum of its jobs' weights. The kernel divides CPU time one level
    /// at a time, so only then do jobs of different users get time in proportion.
    pub(super) fn update_user_weight(&self, journal: &mut Journal, user: &Path) -> Result<()> {
        let Some(old) = self.weight(user)? else {
            return Ok(());
        };
        let mut sum = 0_u32;
        for job in self.our_children(user)? {
            sum = sum.saturating_add(self.weight(&job)?.unwrap_or(DEFAULT_WEIGHT));
        }
        match sum {
            0 => Ok(()),
            _ => self.change_weight(journal, user, old, sum.min(MAX_WEIGHT)),
        }
    }

    /// Makes sure that a cgroup has the cpu controller. On version 2, the users' cgroups have no
    /// weight files until the first cgroup needs it. So that call also sets every user's weight.
    fn ensure_cpu_controller(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let control = self.root().join("cgroup.subtree_control");
        let is_first = self.is_v2() && !self.file_lists(&control, "cpu")?;
        self.ensure_controller(journal, cgroup, "cpu")?;
        if is_first {
            for user in self.our_children(&self.root())? {
                self.update_user_weight(journal, &user)?;
            }
        }
        Ok(())
    }

    pub(super) fn set_quota(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: Option<u32>,
        new: Option<u32>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        self.ensure_cpu_controller(journal, cgroup)?;
        let directory = self.directory("cpu", cgroup);
        if let Some(asked) = new {
            self.require_quota_within(&directory, asked)?;
        }
        let names = self.names();
        let text = |quota: Option<u32>| {
            let runtime = quota.map(|millicpus| u64::from(millicpus) * PERIOD_US / 1000);
            let runtime = runtime.map_or(names.unlimited.to_owned(), |time| time.to_string());
            match self.mount.version {
                Version::V1 => runtime,
                Version::V2 => format!("{runtime} {PERIOD_US}"),
            }
        };
        self.change(
            journal,
            directory.join(names.cpu_quota),
            &text(old),
            &text(new),
        )
    }

    /// Fails if an ancestor has a lower quota. Version 1 would refuse without a reason, and version
    /// 2 would silently grant less.
    fn require_quota_within(&self, directory: &Path, asked: u32) -> Result<()> {
        let top = self.directory("cpu", &self.mount.point);
        let upwards = directory.ancestors().skip(1);
        for above in upwards.take_while(|above| above.starts_with(&top)) {
            let quota = read_quota(&self.files_in(above.to_owned()))?;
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
