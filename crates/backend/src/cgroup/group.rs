//! The directories of one job, step or task. Version 2 has one. Version 1 has one in each tree.
//!
//! Its *twins* have its path in the trees of the memory, cpu and cpuacct controllers.
//!
//! Its *tracker* is in the freezer's tree, below the caller's own group, which a batch system may
//! use to track the caller. When a cpuset's last CPU goes offline, version 1 moves its processes to
//! a cpuset above; the tracker still says whose they are.

use std::path::{Path, PathBuf};

use super::name::Level;
use super::tree::{Result, Tree, if_present};
use super::{CgroupError, Limits, cpu, memory, mounts};
use crate::journal::Journal;
use crate::kernel::{Errno, Mount, Version};
use crate::{BackendError, Pid};

#[derive(Clone, Debug)]
pub(super) struct Group {
    /// In the tree with the cpusets.
    pub(super) path: PathBuf,
    pub(super) twins: Vec<PathBuf>,
    pub(super) tracker: Option<PathBuf>,
}

impl Group {
    pub(super) fn directories(&self) -> impl Iterator<Item = &PathBuf> {
        let others = self.twins.iter().chain(&self.tracker);
        std::iter::once(&self.path).chain(others)
    }
}

/// A version 1 tree that twins are made in.
#[derive(Clone, Debug)]
pub(super) struct TwinTree {
    pub(super) mount: Mount,
    /// One of its controllers.
    pub(super) controller: &'static str,
    /// A limit of the caller's that a process would escape by joining a twin.
    pub(super) outer_limit: Option<String>,
}

/// Whether something that a job can do without was made. It is no error if the caller may not.
pub(super) fn if_permitted<T>(made: Result<T>) -> Result<bool> {
    match made {
        Ok(_) => Ok(true),
        Err(BackendError::Os(error)) if error.errno == Errno::ENOENT => Ok(false),
        Err(BackendError::Cgroup(error))
            if matches!(
                *error,
                CgroupError::Forbidden(_)
                    | CgroupError::Foreign(_)
                    | CgroupError::MissingController { .. }
            ) =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

impl Tree {
    fn twin_in(&self, tree: &TwinTree, cgroup: &Path) -> PathBuf {
        let below = cgroup.strip_prefix(&self.mount.point).unwrap_or(cgroup);
        tree.mount.point.join(below)
    }

    /// Where a controller's files for a group are, if it has any.
    pub(super) fn directory(&self, controller: &str, cgroup: &Path) -> PathBuf {
        let mut trees = self.twin_trees.iter();
        let tree = trees.find(|tree| mounts::may_carry(&tree.mount, controller));
        tree.map_or_else(|| cgroup.to_owned(), |tree| self.twin_in(tree, cgroup))
    }

    /// The twins that a group has.
    pub(super) fn twins(&self, cgroup: &Path) -> Result<Vec<PathBuf>> {
        let mut twins = Vec::new();
        for tree in &self.twin_trees {
            let twin = self.twin_in(tree, cgroup);
            if if_present(self.backend.is_marked(&twin))? == Some(true) {
                twins.push(twin);
            }
        }
        Ok(twins)
    }

    /// Finds the directories of a job or a step that someone has made.
    pub(super) fn locate(&self, cgroup: &Path) -> Result<Group> {
        let mut upwards = cgroup.ancestors();
        let job = upwards.find(|group| Level::Job.is_of(group));
        let job = job.unwrap_or(cgroup);
        let below = cgroup.components().skip(job.components().count());
        let tracker = self.find_tracker(job)?;
        Ok(Group {
            path: cgroup.to_owned(),
            twins: self.twins(cgroup)?,
            tracker: tracker.map(|job| job.components().chain(below).collect()),
        })
    }

    /// A group somewhere below `above`, which has directories in the same trees.
    pub(super) fn below(&self, above: &Group, cgroup: &Path) -> Group {
        let rest = cgroup.components().skip(above.path.components().count());
        let mirror = |directory: &PathBuf| directory.components().chain(rest.clone()).collect();
        Group {
            path: cgroup.to_owned(),
            twins: above.twins.iter().map(mirror).collect(),
            tracker: above.tracker.as_ref().map(mirror),
        }
    }

    /// Gives a new job the twins and the tracker that the caller may make.
    pub(super) fn equip_job(&self, journal: &mut Journal, job: &Path) -> Result<Group> {
        let mut twins = Vec::new();
        for tree in &self.twin_trees {
            let mut path = self.ancestors(job).into_iter().chain([job]);
            let make = |group| self.make(journal, &self.twin_in(tree, group)).map(drop);
            if tree.outer_limit.is_none() && if_permitted(path.try_for_each(make))? {
                twins.push(self.twin_in(tree, job));
            }
        }
        let mut tracker = self
            .freezer_home()
            .map(|home| home.join(self.tracker_name(job)));
        if let Some(path) = &tracker
            && !if_permitted(self.make(journal, path))?
        {
            tracker = None;
        }
        Ok(Group {
            path: job.to_owned(),
            twins,
            tracker,
        })
    }

    /// Gives a new step or task its other directories and its limits.
    pub(super) fn furnish(
        &self,
        journal: &mut Journal,
        parent: &Group,
        cgroup: &Path,
        limits: &Limits,
    ) -> Result<Group> {
        let group = self.below(parent, cgroup);
        for directory in group.directories().skip(1) {
            self.make(journal, directory)?;
        }
        // The group is new and empty, so its parent need only be read to explain a failure.
        self.fill(journal, cgroup, limits)
            .and_then(|()| self.verify(cgroup, limits))
            .or_else(|error| self.require_within(&parent.path, limits).and(Err(error)))?;
        Ok(group)
    }

    /// Makes sure that a group has the files of a controller.
    pub(super) fn provide(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        controller: &'static str,
    ) -> Result<()> {
        if self.is_v2() {
            let mut path = std::iter::once(&*self.base).chain(self.ancestors(cgroup));
            return path.try_for_each(|group| self.enable(journal, group, controller));
        }
        let directory = self.directory(controller, cgroup);
        self.require_no_escape(&directory)?;
        let mut mounts = self.twin_trees.iter().map(|tree| &tree.mount);
        let is_mounted = |mount| mounts::may_carry(mount, controller);
        if (is_mounted(&self.mount) || mounts.any(is_mounted))
            && if_present(self.backend.is_marked(&directory))? == Some(true)
        {
            return Ok(());
        }
        let cgroup = self.directory(controller, &self.base);
        Err(CgroupError::MissingController { cgroup, controller }.into())
    }

    /// The twins follow the caller's cpuset, and its other groups may have other paths.
    pub(super) fn find_outer_limit(&self, tree: &TwinTree) -> Result<Option<String>> {
        let (backend, base) = (&*self.backend, self.twin_in(tree, &self.base));
        let own = self.home_in(&tree.mount).into_iter();
        let upwards = own.flat_map(Path::ancestors);
        for left in upwards.take_while(|group| !base.starts_with(group)) {
            let resource = if memory::read_limit(backend, Version::V1, left)?.is_some() {
                "memory"
            } else if cpu::is_limited(backend, left)? {
                "CPU"
            } else {
                continue;
            };
            return Ok(Some(format!("{} and its {resource} limit", left.display())));
        }
        Ok(None)
    }

    /// Fails if a process would escape a limit of the caller's by joining this twin.
    pub(super) fn require_no_escape(&self, twin: &Path) -> Result<()> {
        let mut trees = self.twin_trees.iter();
        let tree = trees.find(|tree| twin.starts_with(&tree.mount.point));
        match tree.and_then(|tree| tree.outer_limit.clone()) {
            Some(limit) => Err(CgroupError::WouldEscape(limit).into()),
            None => Ok(()),
        }
    }

    /// The processes in or below a group that the caller can name, in ascending order.
    pub(super) fn processes(&self, group: &Group) -> Result<Vec<Pid>> {
        let mut processes = Vec::new();
        let witness = group.tracker.as_ref().or(group.twins.first());
        for directory in std::iter::once(&group.path).chain(witness) {
            for cgroup in self.subtree(directory)? {
                processes.extend(self.members(&cgroup)?);
            }
        }
        processes.retain(|process| process.0 != 0);
        processes.sort_unstable();
        processes.dedup();
        Ok(processes)
    }

    fn home_in(&self, mount: &Mount) -> Option<&Path> {
        let mut homes = self.home.iter().map(PathBuf::as_path);
        homes.find(|home| home.starts_with(&mount.point))
    }

    pub(super) fn freezer_home(&self) -> Option<&Path> {
        self.home_in(self.freezer_mount.as_ref()?)
    }

    /// Whoever started the job may have been anywhere in the freezer's tree.
    fn find_tracker(&self, job: &Path) -> Result<Option<PathBuf>> {
        let Some(mount) = &self.freezer_mount else {
            return Ok(None);
        };
        let name = self.tracker_name(job);
        if let Some(near) = self.freezer_home().map(|home| home.join(&name))
            && if_present(self.backend.is_marked(&near))? == Some(true)
        {
            return Ok(Some(near));
        }
        let mut groups = self.subtree(&mount.point)?.into_iter();
        Ok(groups.find(|group| group.ends_with(&name)))
    }

    /// It has the FNV-1a hash of the job's path in its tree, which may be too long for a name.
    fn tracker_name(&self, job: &Path) -> String {
        let below = job.strip_prefix(&self.mount.point).unwrap_or(job);
        let path = self.mount.root.join(below);
        let bytes = path.as_os_str().as_encoded_bytes().iter();
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        format!("pinfold-job-{hash:016x}")
    }
}
