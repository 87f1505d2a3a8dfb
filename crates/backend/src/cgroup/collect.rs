//! Finding and removing what dead owners have left.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::name::{is_own_scope, parent};
use super::tree::{Result, Tree, if_present};
use crate::BackendError;
use crate::kernel::Errno;

/// What [`Hierarchy::collect`](super::Hierarchy::collect) did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collected {
    /// The abandoned jobs and steps that it emptied and removed.
    pub removed: Vec<PathBuf>,
    /// Those that are still there, and why.
    pub kept: Vec<(PathBuf, BackendError)>,
}

impl Tree {
    /// The hierarchy must be locked.
    pub(super) fn collect(&self, collected: &mut Collected) -> Result<()> {
        if if_present(self.backend.is_marked(&self.root()))? != Some(true) {
            return Ok(());
        }
        for user in self.ours_below(&self.root())? {
            for live_job in self.reap_children(&user, collected)? {
                self.reap_children(&live_job, collected)?;
            }
            self.tidy(&user)?;
        }
        self.tidy(&self.root())
    }

    /// Reaps those children of a group that neither persist nor are held, and returns the others.
    pub(super) fn reap_children(
        &self,
        cgroup: &Path,
        collected: &mut Collected,
    ) -> Result<Vec<PathBuf>> {
        let mut live = Vec::new();
        for child in self.ours_below(cgroup)? {
            if self.is_held(&child)? || self.persists(&child)? {
                live.push(child);
                continue;
            }
            match self.reap(&child) {
                Ok(()) => collected.removed.push(child),
                Err(error) => collected.kept.push((child, error)),
            }
        }
        Ok(live)
    }

    /// Under systemd each owner has a scope of its own, which nobody would open after its death.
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
                // Someone is at work there, or systemd has removed the scope as it became empty.
                Err(BackendError::Os(error))
                    if matches!(error.errno, Errno::EAGAIN | Errno::ENOENT | Errno::ENODEV) => {}
                Err(error) => collected.kept.push((scope.base, error)),
            }
        }
        Ok(())
    }
}
