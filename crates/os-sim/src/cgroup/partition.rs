//! Version 2's partitions. An impossible one is accepted, and reads back as invalid.

use std::fmt;
use std::path::{Path, PathBuf};

use pinfold_backend::kernel::Errno;
use pinfold_topo_model::CpuSet;

use super::Settings;
use crate::kernel::Kernel;

const NOT_EXCLUSIVE: &str = "Cpu list in cpuset.cpus not exclusive";

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Partition {
    /// `root` or `isolated`; `None` for a member.
    kind: Option<&'static str>,
    invalid: Option<&'static str>,
}

impl Partition {
    pub(super) fn is_valid(self) -> bool {
        self.kind.is_some() && self.invalid.is_none()
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.unwrap_or("member"))?;
        self.invalid
            .map_or(Ok(()), |reason| write!(f, " invalid ({reason})"))
    }
}

impl Settings {
    pub(super) fn exclusive_cpus(&self) -> &CpuSet {
        if self.claim.is_empty() {
            &self.cpus
        } else {
            &self.claim
        }
    }
}

impl Kernel {
    /// The CPUs that partitions below a group have taken.
    pub(super) fn taken_below(&self, path: &Path) -> CpuSet {
        let below = self
            .cgroups
            .descendants(path)
            .map(|(_, group)| &group.cpuset);
        below
            .filter(|settings| settings.partition.is_valid())
            .map(Settings::exclusive_cpus)
            .collect()
    }

    pub(super) fn write_claim(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let claim = self.parse_cpus(text)?;
        let conflicts = |other: &Settings| {
            if other.claim.is_empty() && !other.partition.is_valid() {
                !other.cpus.is_empty() && other.cpus.is_subset(&claim)
            } else {
                !other.exclusive_cpus().is_disjoint(&claim)
            }
        };
        if self
            .cgroups
            .siblings(path)
            .any(|(_, sibling)| conflicts(&sibling.cpuset))
        {
            return Err(Errno::EINVAL);
        }
        self.cgroups.get_mut(path)?.cpuset.claim = claim;
        self.review_partitions(path);
        self.refresh_all();
        Ok(())
    }

    pub(super) fn write_partition(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let kind = ["member", "root", "isolated"]
            .into_iter()
            .find(|kind| *kind == text)
            .ok_or(Errno::EINVAL)?;
        let kind = Some(kind).filter(|kind| *kind != "member");
        let invalid = kind.and_then(|_| self.obstacle(path));
        self.cgroups.get_mut(path)?.cpuset.partition = Partition { kind, invalid };
        self.review_partitions(path);
        self.refresh_all();
        Ok(())
    }

    /// Why a group cannot be a partition, in the kernel's words.
    fn obstacle(&self, path: &Path) -> Option<&'static str> {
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
        let mut donor = cgroups.parent(path)?;
        while let Some(above) = cgroups
            .parent(donor)
            .filter(|_| !cgroups.groups[donor].cpuset.partition.is_valid())
        {
            if !cpus.is_subset(&cgroups.groups[donor].cpuset.claim) {
                return Some("Parent is not a partition root");
            }
            donor = above;
        }
        let left = &self.effective(donor).0 - cpus;
        let needs_cpus = cgroups.is_root(donor) || !self.members(donor, false).is_empty();
        (left.is_empty() && needs_cpus).then_some("Parent unable to distribute cpu downstream")
    }

    /// Invalidates the partitions that a change to `changed` has made impossible. They stay so
    /// until they are written again.
    pub(super) fn review_partitions(&mut self, changed: &Path) {
        let family = self.cgroups.parent(changed).unwrap_or(changed);
        let valid = self
            .cgroups
            .descendants(family)
            .filter(|(_, group)| group.cpuset.partition.is_valid());
        let paths: Vec<PathBuf> = valid.map(|(path, _)| path.to_owned()).collect();
        for path in paths {
            let invalid = self.obstacle(&path);
            self.cgroups
                .groups
                .entry(path)
                .and_modify(|group| group.cpuset.partition.invalid = invalid);
        }
    }
}
