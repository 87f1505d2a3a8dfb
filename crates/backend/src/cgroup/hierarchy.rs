//! Opening the hierarchy, and starting jobs in it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinfold_topo_model::wire::{Deserialize, Serialize};

use super::files::if_present;
use super::group::Group;
use super::name::{self, Level, parent};
use super::tree::Tree;
use super::{Cgroup, CgroupError, Collected, Job, Limits, base};
use crate::error::Result;
use crate::journal::Journal;
use crate::kernel::Errno;
use crate::{Backend, BackendError};

/// The cgroups of all jobs under one base.
#[derive(Clone, Debug)]
pub struct Hierarchy {
    tree: Arc<Tree>,
}

/// A job that outlives its owner, as [`Hierarchy::jobs`] lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PersistentJob {
    /// The user that it was started for.
    pub user: String,
    /// Its name.
    pub name: String,
    /// Whether a live handle owns it, in any process. If not, it can be adopted.
    pub is_owned: bool,
}

impl Hierarchy {
    /// Opens the hierarchy in the caller's own cgroup, so that jobs stay within that cgroup's
    /// limits. If systemd owns the cgroup, the calling process first moves to a delegated scope of
    /// its own, provided that it escapes no limit by moving.
    ///
    /// # Errors
    /// If there are no cpusets, the caller may not manage them, or it would escape a limit; the
    /// message says what to do.
    pub fn find(backend: Arc<dyn Backend>) -> Result<Self> {
        let base = base::own(&*backend)?;
        let mut tree = base::open(backend, &base)?;
        for index in 0..tree.mirror_trees.len() {
            tree.mirror_trees[index].outer_limit =
                tree.find_outer_limit(&tree.mirror_trees[index])?;
        }
        let tree = Arc::new(tree);
        Ok(Self { tree })
    }

    /// Opens the hierarchy in a cgroup that has been delegated to the caller.
    ///
    /// On version 2 this enables cpusets for the base's children. If the caller is in the base, it
    /// also moves to a leaf below the base. Neither change is undone later.
    ///
    /// # Errors
    /// If `base` is not a cgroup with cpusets, holds other processes, or may not be changed.
    pub fn under(backend: Arc<dyn Backend>, base: &Path) -> Result<Self> {
        Ok(Self {
            tree: Arc::new(base::open(backend, base)?),
        })
    }

    /// The cgroup that the hierarchy is made in.
    pub fn base(&self) -> &Path {
        &self.tree.base
    }

    /// Starts a user's job, or joins it if it is already running with the same limits. The user's
    /// abandoned jobs are collected first.
    ///
    /// # Errors
    /// If a name is invalid, the limits are not granted exactly, or the job runs with other limits
    /// or is persistent.
    pub fn start_job(&self, user: &str, job: &str, limits: &Limits) -> Result<Job> {
        let tree = &self.tree;
        let path = tree.job_path(user, job)?;
        let limits = tree.validated(&path, limits)?;
        for scope in tree.other_scopes()? {
            scope.require_not_persistent(&scope.job_path(user, job)?)?;
        }
        tree.collect_other_scopes(&mut Collected::default())?;
        let _lock = tree.lock()?;
        tree.require_not_persistent(&path)?;
        tree.collect_users_jobs(&path)?;
        let (group, hold) = match if_present(tree.backend.is_marked(&path))? {
            Some(false) => return Err(CgroupError::Foreign(path).into()),
            Some(true) => match tree.granted(&path)? {
                granted if granted == limits => (tree.locate(&path)?, tree.hold(&path)?),
                granted => {
                    return Err(CgroupError::OtherLimits {
                        cgroup: path,
                        granted,
                    }
                    .into());
                }
            },
            None => tree.transact(|journal| {
                Ok((tree.make_job(journal, &path, &limits)?, tree.hold(&path)?))
            })?,
        };
        Ok(Job::new(Cgroup::new(tree.clone(), group), hold, None))
    }

    /// Joins a job that another handle, in any process, keeps alive.
    ///
    /// # Errors
    /// If there is no such job.
    pub fn join_job(&self, user: &str, job: &str) -> Result<Job> {
        let tree = &self.tree;
        let path = tree.job_path(user, job)?;
        let _lock = tree.lock()?;
        if !tree.is_ours(&path)? || !tree.is_held(&path)? {
            return Err(CgroupError::NoSuchJob(path).into());
        }
        let hold = tree.hold(&path)?;
        let cgroup = Cgroup::new(tree.clone(), tree.locate(&path)?);
        Ok(Job::new(cgroup, hold, None))
    }

    /// The jobs that [persist](Job::persist), by user and name. In a scope from systemd, that
    /// includes those in the scopes of other processes in the same slice.
    ///
    /// # Errors
    /// If the hierarchy cannot be locked or walked.
    pub fn jobs(&self) -> Result<Vec<PersistentJob>> {
        let mut jobs = self.tree.persistent_jobs()?;
        for scope in self.tree.other_scopes()? {
            match scope.persistent_jobs() {
                // systemd has removed the scope as it became empty.
                Err(BackendError::Os(error))
                    if matches!(error.errno, Errno::ENOENT | Errno::ENODEV) => {}
                theirs => jobs.extend(theirs?),
            }
        }
        jobs.sort_by(|a, b| (&a.user, &a.name).cmp(&(&b.user, &b.name)));
        Ok(jobs)
    }

    /// Becomes the owner of a persistent job. [`Job::adopt_steps`] then gives its steps.
    ///
    /// # Errors
    /// If there is no such job, or it has an owner.
    pub fn adopt(&self, user: &str, job: &str) -> Result<Job> {
        let others = self.tree.other_scopes()?.into_iter().map(Arc::new);
        for tree in std::iter::once(self.tree.clone()).chain(others) {
            let path = tree.job_path(user, job)?;
            if !tree.persists(&path)? {
                continue;
            }
            let _lock = tree.lock()?;
            // Its owner may have ended it meanwhile.
            if tree.persists(&path)? {
                let (ownership, hold) = (tree.take_ownership(&path)?, tree.hold(&path)?);
                let cgroup = Cgroup::new(tree.clone(), tree.locate(&path)?);
                return Ok(Job::new(cgroup, hold, Some(ownership)));
            }
        }
        Err(CgroupError::NoSuchJob(self.tree.job_path(user, job)?).into())
    }

    /// Kills the processes of every job and step whose owners have all died, and removes its
    /// cgroups. Persistent jobs and their steps stay. In a scope from systemd, that includes the
    /// scopes of other processes in the same slice.
    ///
    /// # Errors
    /// If the hierarchy cannot be locked or read. A cgroup that cannot be removed is no error, and
    /// is listed in the result.
    pub fn collect(&self) -> Result<Collected> {
        let mut collected = Collected::default();
        self.tree.collect_other_scopes(&mut collected)?;
        let _lock = self.tree.lock()?;
        self.tree.collect(&mut collected)?;
        Ok(collected)
    }
}

impl Tree {
    fn job_path(&self, user: &str, job: &str) -> Result<PathBuf> {
        Level::Job.below(&Level::User.below(&self.root(), user)?, job)
    }

    fn require_not_persistent(&self, job: &Path) -> Result<()> {
        if self.persists(job)? {
            return Err(CgroupError::Persistent(job.to_owned()).into());
        }
        Ok(())
    }

    /// Collects the abandoned jobs of the user of `job`. It fails if `job` itself is abandoned and
    /// cannot be removed.
    fn collect_users_jobs(&self, job: &Path) -> Result<()> {
        let (user, mut collected) = (parent(job), Collected::default());
        if self.is_ours(user)? {
            self.remove_abandoned_children(user, &mut collected)?;
            if !collected.removed.is_empty() {
                self.shrink_or_remove(user)?;
                self.shrink_or_remove(&self.root())?;
            }
        }
        let failure = collected.kept.into_iter().find(|(kept, _)| kept == job);
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    fn make_job(&self, journal: &mut Journal, job: &Path, limits: &Limits) -> Result<Group> {
        self.require_within(&self.base, limits)?;
        self.widen_ancestors(journal, job, &limits.cpuset())?;
        self.make(journal, job)?;
        let group = self.make_v1_directories(journal, job)?;
        self.write_limits(journal, job, limits)?;
        self.update_user_weight(journal, parent(job))?;
        self.make_partition(journal, job, limits)?;
        self.enable(journal, job, "cpuset")?;
        let downwards = std::iter::once(&*self.base).chain(self.ancestors(job));
        for cgroup in downwards.chain([job]) {
            if !self.count_memory_below(journal, cgroup)? {
                break;
            }
        }
        self.verify(job, limits)?;
        Ok(group)
    }

    fn persistent_jobs(&self) -> Result<Vec<PersistentJob>> {
        let _lock = self.lock()?;
        let mut jobs = Vec::new();
        for user in self.children(&self.root(), Level::User)? {
            for job in self.children(&user, Level::Job)? {
                if self.persists(&job)? {
                    jobs.push(PersistentJob {
                        user: name::of(&user).to_owned(),
                        name: name::of(&job).to_owned(),
                        is_owned: self.is_owned(&job)?,
                    });
                }
            }
        }
        Ok(jobs)
    }
}
