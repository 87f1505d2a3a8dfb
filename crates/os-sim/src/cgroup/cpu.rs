//! The cpu controller's weights and quotas. They are stored and checked, but throttle nothing.

use std::path::Path;

use pinfold_backend::kernel::Errno;

use crate::state::cgroup::Cgroups;

impl Cgroups {
    pub(super) fn default_weight(&self) -> u64 {
        if self.is_v2() { 100 } else { 1024 }
    }

    /// Version 2 refuses a weight that is out of range, and version 1 clamps it.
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

    /// Version 1 also refuses a quota that is above an ancestor's or below a descendant's.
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
