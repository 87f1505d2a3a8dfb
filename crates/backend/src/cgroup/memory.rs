//! Memory limits.

use std::path::Path;

use super::CgroupError;
use super::limits::finite;
use super::tree::{Result, Tree, if_present, parse};
use crate::Backend;
use crate::journal::Journal;
use crate::kernel::Version;

/// The limit that one group of the memory controller's tree sets.
pub(super) fn read_limit(
    backend: &dyn Backend,
    version: Version,
    cgroup: &Path,
) -> Result<Option<u64>> {
    let file = cgroup.join(Files::of(version).limit);
    match if_present(backend.read_control(&file))?.as_deref() {
        None | Some("max") => Ok(None),
        Some(bytes) => parse(&file, bytes).map(finite),
    }
}

struct Files {
    limit: &'static str,
    unlimited: &'static str,
    usage: &'static str,
}

impl Files {
    fn of(version: Version) -> Self {
        match version {
            Version::V1 => Self {
                limit: "memory.limit_in_bytes",
                unlimited: "-1",
                usage: "memory.usage_in_bytes",
            },
            Version::V2 => Self {
                limit: "memory.max",
                unlimited: "max",
                usage: "memory.current",
            },
        }
    }
}

impl Tree {
    pub(super) fn memory_limit(&self, cgroup: &Path) -> Result<Option<u64>> {
        read_limit(
            &*self.backend,
            self.mount.version,
            &self.directory("memory", cgroup),
        )
    }

    /// A group's own limit, or less where a group above it has less.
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

    pub(super) fn limit_memory(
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
            self.provide(journal, cgroup, "memory")?;
        }
        let (files, group) = (
            Files::of(self.mount.version),
            self.directory("memory", cgroup),
        );
        let used = self.read(&group.join(files.usage))?;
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
            limit.map_or(files.unlimited.to_owned(), |bytes| bytes.to_string())
        };
        self.change(journal, group.join(files.limit), &text(old), &text(new))
    }
}
