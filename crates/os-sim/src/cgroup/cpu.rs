//! The cpu controller's weights and quotas. They are kept and checked, and throttle nothing.

use std::path::Path;

use pinfold_backend::kernel::Errno;

use super::Cgroups;

#[derive(Clone, Copy, Debug)]
pub(super) struct Quota {
    pub(super) runtime_us: Option<u64>,
    pub(super) period_us: u64,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            runtime_us: None,
            period_us: 100_000,
        }
    }
}

impl Quota {
    pub(super) fn runtime(self, unlimited: &str) -> String {
        (self.runtime_us).map_or(unlimited.to_owned(), |time| time.to_string())
    }

    /// False unless both set a limit.
    fn exceeds(self, other: Self) -> bool {
        let scaled = |time: u64, period: u64| u128::from(time) * u128::from(period);
        (self.runtime_us.zip(other.runtime_us)).is_some_and(|(own, others)| {
            scaled(own, other.period_us) > scaled(others, self.period_us)
        })
    }
}

impl Cgroups {
    pub(super) fn default_weight(&self) -> u64 {
        if self.is_v2() { 100 } else { 1024 }
    }

    /// Version 2 refuses a weight that is out of range, where version 1 takes the nearest.
    pub(super) fn write_weight(&mut self, path: &Path, weight: u64) -> Result<(), Errno> {
        let weight = match self.is_v2() {
            _ if self.is_root(path) => return Err(Errno::EINVAL),
            true if !(1..=10_000).contains(&weight) => return Err(Errno::ERANGE),
            true => weight,
            false => weight.clamp(2, 1 << 18),
        };
        self.get_mut(path)?.weight = Some(weight).filter(|&own| own != self.default_weight());
        Ok(())
    }

    /// Version 1 also refuses a quota above that of a group above, or below that of one below.
    pub(super) fn write_quota(
        &mut self,
        path: &Path,
        runtime: Option<&str>,
        period: Option<&str>,
    ) -> Result<(), Errno> {
        let duration = |text: &str| {
            text.parse()
                .ok()
                .filter(|&us| us >= 1000)
                .ok_or(Errno::EINVAL)
        };
        let mut quota = self.get(path)?.quota;
        if let Some(runtime) = runtime {
            let is_limit = runtime != if self.is_v2() { "max" } else { "-1" };
            quota.runtime_us = is_limit.then(|| duration(runtime)).transpose()?;
        }
        quota.period_us = period.map_or(Ok(quota.period_us), duration)?;
        let mut above = path
            .ancestors()
            .skip(1)
            .filter_map(|above| self.groups.get(above));
        if !self.is_v2()
            && (above.any(|above| quota.exceeds(above.quota))
                || (self.descendants(path)).any(|(_, below)| below.quota.exceeds(quota)))
        {
            return Err(Errno::EINVAL);
        }
        self.get_mut(path)?.quota = quota;
        Ok(())
    }
}
