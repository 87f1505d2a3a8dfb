//! Keeps the cpusets of our root and of each user equal to the union of the jobs below them.

use std::path::Path;

use super::cpuset::CpusAndNodes;
use super::name::Level;
use super::tree::Tree;
use crate::error::Result;
use crate::journal::Journal;

impl Tree {
    /// Makes or widens a job's ancestors, from the top down, so that the job can have `cpuset`.
    pub(super) fn widen_ancestors(
        &self,
        journal: &mut Journal,
        job: &Path,
        cpuset: &CpusAndNodes,
    ) -> Result<()> {
        for group in self.ancestors(job) {
            self.make(journal, group)?;
            let old = self.configured(group)?;
            self.change_cpuset(journal, group, &old, &old.union(cpuset))?;
            self.enable(journal, group, "cpuset")?;
        }
        Ok(())
    }

    /// Narrows a user's cgroup or the root to what its children have.
    pub(super) fn shrink_to_children(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let mut needed = CpusAndNodes::default();
        for child in self.backend.child_cgroups(cgroup)? {
            needed = needed.union(&self.configured(&child)?);
        }
        self.shrink_exclusive_cpus(journal, cgroup)?;
        if needed.has_empty_list() {
            return Ok(());
        }
        self.change_cpuset(journal, cgroup, &self.configured(cgroup)?, &needed)
    }

    /// Shrinks a user's cgroup or the root, and removes it if it has no children.
    pub(super) fn shrink_or_remove(&self, cgroup: &Path) -> Result<()> {
        self.transact(|journal| {
            self.shrink_to_children(journal, cgroup)?;
            match Level::User.is_of(cgroup) {
                true => self.update_user_weight(journal, cgroup),
                false => Ok(()),
            }
        })?;
        if self.backend.child_cgroups(cgroup)?.is_empty() {
            self.remove_one(cgroup)?;
        }
        Ok(())
    }
}
