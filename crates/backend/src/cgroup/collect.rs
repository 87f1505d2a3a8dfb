//! Finding and removing the cgroups of dead owners.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::name::{is_own_scope, parent};
use super::tree::Tree;
use crate::BackendError;
use crate::error::Result;
use crate::kernel::Errno;

/// What [`Hierarchy::collect`](super::Hierarchy::collect) did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collected {
    /// The abandoned jobs and steps that it emptied and removed.
    pub removed: Vec<PathBuf>,
    /// The abandoned cgroups that could not be removed, each with the reason.
    pub kept: Vec<(PathBuf, BackendError)>,
}

impl Tree {
    /// The hierarchy must be locked.
    pub(super) fn collect(&self, collected: &mut Collected) -> Result<()> {
        if !self.is_ours(&self.root())? {
            return Ok(());
        }
        for user in self.our_children(&self.root())? {
            for live_job in self.remove_abandoned_children(&user, collected)? {
                self.remove_abandoned_children(&live_job, collected)?;
            }
            self.shrink_or_remove(&user)?;
        }
        self.shrink_or_remove(&self.root())
    }

    /// Removes the children of a cgroup that are neither persistent nor held, and returns the
    /// others.
    pub(super) fn remove_abandoned_children(
        &self,
        cgroup: &Path,
        collected: &mut Collected,
    ) -> Result<Vec<PathBuf>> {
        let mut live = Vec::new();
        for child in self.our_children(cgroup)? {
            if self.is_held(&child)? || self.persists(&child)? {
                live.push(child);
                continue;
            }
            match self.kill_and_remove(&child) {
                Ok(()) => collected.removed.push(child),
                Err(error) => collected.kept.push((child, error)),
            }
        }
        Ok(live)
    }

    /// The other `pinfold-*.scope`s in this slice. Under systemd each owner has its own scope,
    /// which nobody else would collect after that owner's death.
    pub(super) fn other_scopes(&self) -> Result<Vec<Self>> {
        if !is_own_scope(&self.base) {
            return Ok(Vec::new());
        }
        let mut bases = self.backend.child_cgroups(parent(&self.base))?;
        bases.retain(|base| *base != self.base && is_own_scope(base));
        let scope = |base| Self {
            base,
            ..self.clone()
        };
        Ok(bases.into_iter().map(scope).collect())
    }

    pub(super) fn collect_other_scopes(&self, collected: &mut Collected) -> Result<()> {
        for scope in self.other_scopes()? {
            let locked = scope.try_lock(Duration::ZERO).map_err(BackendError::from);
            match locked.and_then(|_lock| scope.collect(collected)) {
                Ok(()) => {}
                // Another process has locked the scope, or systemd has removed it because it became
                // empty.
                Err(BackendError::Os(error))
                    if matches!(error.errno, Errno::EAGAIN | Errno::ENOENT | Errno::ENODEV) => {}
                Err(error) => collected.kept.push((scope.base, error)),
            }
        }
        Ok(())
    }
}
