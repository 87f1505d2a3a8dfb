//! Version 2's partitions. The kernel accepts an impossible partition, which then reads back as
//! invalid.

use std::path::{Path, PathBuf};

use pinfold_backend::kernel::Errno;
use pinfold_topo_model::CpuSet;

use crate::kernel::Kernel;
use crate::state::cgroup::{CpusetSettings, Partition};

const NOT_EXCLUSIVE: &str = "Cpu list in cpuset.cpus not exclusive";

impl Kernel {
    /// The CPUs that partitions below a cgroup have taken.
    pub(super) fn taken_below(&self, path: &Path) -> CpuSet {
        let below = self
            .cgroups
            .descendants(path)
            .map(|(_, group)| &group.cpuset);
        below
            .filter(|settings| settings.partition.is_valid())
            .map(CpusetSettings::exclusive_cpus)
            .collect()
    }

    pub(super) fn write_exclusive(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let exclusive = self.parse_cpus(text)?;
        let conflicts = |other: &CpusetSettings| {
            if other.exclusive.is_empty() && !other.partition.is_valid() {
                !other.cpus.is_empty() && other.cpus.is_subset(&exclusive)
            } else {
                !other.exclusive_cpus().is_disjoint(&exclusive)
            }
        };
        if self
            .cgroups
            .siblings(path)
            .any(|(_, sibling)| conflicts(&sibling.cpuset))
        {
            return Err(Errno::EINVAL);
        }
        self.cgroups.get_mut(path)?.cpuset.exclusive = exclusive;
        self.revalidate_partitions(path);
        self.apply_all_cpusets();
        Ok(())
    }

    pub(super) fn write_partition(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let kind = ["member", "root", "isolated"]
            .into_iter()
            .find(|kind| *kind == text)
            .ok_or(Errno::EINVAL)?;
        let kind = Some(kind).filter(|kind| *kind != "member");
        let invalid = kind.and_then(|_| self.invalid_reason(path));
        self.cgroups.get_mut(path)?.cpuset.partition = Partition { kind, invalid };
        self.revalidate_partitions(path);
        self.apply_all_cpusets();
        Ok(())
    }

    /// Why a cgroup cannot be a partition, in the kernel's words.
    fn invalid_reason(&self, path: &Path) -> Option<&'static str> {
        let cgroups = &self.cgroups;
        let cpus = cgroups.groups[path].cpuset.exclusive_cpus();
        if cpus.is_empty() {
            return Some("cpuset.cpus and cpuset.cpus.exclusive are empty");
        }
        if cgroups
            .siblings(path)
            .any(|(_, sibling)| !sibling.cpuset.exclusive_cpus().is_disjoint(cpus))
        {
            return Some(NOT_EXCLUSIVE);
        }
        // The CPUs come from the nearest partition above, through each member on the way.
        let mut source = cgroups.parent(path)?;
        while let Some(above) = cgroups
            .parent(source)
            .filter(|_| !cgroups.groups[source].cpuset.partition.is_valid())
        {
            if !cpus.is_subset(&cgroups.groups[source].cpuset.exclusive) {
                return Some("Parent is not a partition root");
            }
            source = above;
        }
        let left = &self.effective(source).0 - cpus;
        let needs_cpus = cgroups.is_root(source) || !self.members(source, false).is_empty();
        (left.is_empty() && needs_cpus).then_some("Parent unable to distribute cpu downstream")
    }

    /// Invalidates the partitions that a change to `changed` has made impossible. They stay so
    /// until they are written again.
    pub(super) fn revalidate_partitions(&mut self, changed: &Path) {
        let family = self.cgroups.parent(changed).unwrap_or(changed);
        let valid = self
            .cgroups
            .descendants(family)
            .filter(|(_, group)| group.cpuset.partition.is_valid());
        let paths: Vec<PathBuf> = valid.map(|(path, _)| path.to_owned()).collect();
        for path in paths {
            let invalid = self.invalid_reason(&path);
            self.cgroups
                .groups
                .entry(path)
                .and_modify(|group| group.cpuset.partition.invalid = invalid);
        }
    }
}
