//! The root and each user's group have exactly what the jobs below them have.

use std::path::Path;

use super::limits::Sets;
use super::name::Level;
use super::tree::{Result, Tree};
use crate::journal::Journal;

impl Tree {
    /// Makes or widens the groups above a job, from the top down, so that it can have `sets`.
    pub(super) fn make_room(&self, journal: &mut Journal, job: &Path, sets: &Sets) -> Result<()> {
        for group in self.ancestors(job) {
            self.make(journal, group)?;
            let old = self.configured(group)?;
            self.change_sets(journal, group, &old, &old.union(sets))?;
            self.enable(journal, group, "cpuset")?;
        }
        Ok(())
    }

    /// Narrows a user's group or the root to what its children have.
    pub(super) fn tighten(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let mut needed = Sets::default();
        for child in self.backend.child_cgroups(cgroup)? {
            needed = needed.union(&self.configured(&child)?);
        }
        self.tighten_claim(journal, cgroup)?;
        if needed.lacks_a_list() {
            return Ok(());
        }
        self.change_sets(journal, cgroup, &self.configured(cgroup)?, &needed)
    }

    /// Tightens a user's group or the root, and removes it once it has no children.
    pub(super) fn tidy(&self, cgroup: &Path) -> Result<()> {
        self.transact(|journal| {
            self.tighten(journal, cgroup)?;
            match Level::User.is_of(cgroup) {
                true => self.weigh_user(journal, cgroup),
                false => Ok(()),
            }
        })?;
        if self.backend.child_cgroups(cgroup)?.is_empty() {
            self.remove_one(cgroup)?;
        }
        Ok(())
    }
}
