//! Memory limits.

use std::path::Path;

use pinfold_topo_model::cgroup::ControlFiles;

use super::CgroupError;
use super::tree::Tree;
use crate::error::Result;
use crate::journal::Journal;

impl Tree {
    pub(super) fn memory_limit(&self, cgroup: &Path) -> Result<Option<u64>> {
        self.files("memory", cgroup).memory_limit()
    }

    /// A cgroup's own memory limit, lowered to that of any ancestor with less. `None` if it has no
    /// limit of its own.
    pub(super) fn memory_granted(&self, cgroup: &Path) -> Result<Option<u64>> {
        let Some(own) = self.memory_limit(cgroup)? else {
            return Ok(None);
        };
        let lower = |least: u64, group| {
            Ok(self
                .memory_limit(group)?
                .map_or(least, |limit| limit.min(least)))
        };
        self.ancestors(cgroup)
            .into_iter()
            .try_fold(own, lower)
            .map(Some)
    }

    pub(super) fn set_memory_limit(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: Option<u64>,
        new: Option<u64>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        if old.is_none() {
            self.ensure_controller(journal, cgroup, "memory")?;
        }
        let (names, group) = (self.names(), self.directory("memory", cgroup));
        let used = self.read(&group.join(names.memory_usage))?;
        if let Some(limit) = new.filter(|&limit| limit < used) {
            let cgroup = cgroup.to_owned();
            return Err(CgroupError::BelowUsage {
                cgroup,
                used,
                limit,
            }
            .into());
        }
        let text = |limit: Option<u64>| {
            limit.map_or(names.unlimited.to_owned(), |bytes| bytes.to_string())
        };
        self.change(
            journal,
            group.join(names.memory_limit),
            &text(old),
            &text(new),
        )
    }
}
