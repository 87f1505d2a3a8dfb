//! The directories of one job, step or task. Version 2 has one. Version 1 has one in each tree.
//!
//! On version 1 its *mirrors* have the same path in the trees of the memory, cpu and cpuacct
//! controllers.
//!
//! Its directory in the freezer's tree lies below the caller's own cgroup there, since a batch
//! system may use that cgroup to track the caller. When a cpuset's last CPU goes offline, version 1
//! moves its processes to an ancestor. The freezer's directory then still lists them.

use std::path::{Path, PathBuf};

use pinfold_topo_model::cgroup::{ControlFiles, may_carry};

use super::name::Level;
use super::tree::{MirrorTree, Tree};
use super::{CgroupError, Limits, cpu};
use crate::error::Result;
use crate::journal::Journal;
use crate::kernel::{Errno, Mount};
use crate::{BackendError, Pid};

#[derive(Clone, Debug)]
pub(super) struct Group {
    /// The directory in the tree with the cpusets.
    pub(super) path: PathBuf,
    pub(super) mirrors: Vec<PathBuf>,
    pub(super) freezer: Option<PathBuf>,
}

impl Group {
    pub(super) fn directories(&self) -> impl Iterator<Item = &PathBuf> {
        let others = self.mirrors.iter().chain(&self.freezer);
        std::iter::once(&self.path).chain(others)
    }
}

/// Whether an optional step succeeded. A missing permission or controller gives false, and is no
/// error.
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
    /// The mirrors that exist for a cgroup.
    pub(super) fn mirrors(&self, cgroup: &Path) -> Result<Vec<PathBuf>> {
        let mut mirrors = Vec::new();
        for tree in &self.mirror_trees {
            let mirror = self.mirror_in(tree, cgroup);
            if self.is_ours(&mirror)? {
                mirrors.push(mirror);
            }
        }
        Ok(mirrors)
    }

    /// Finds the directories of an existing job or step.
    pub(super) fn locate(&self, cgroup: &Path) -> Result<Group> {
        let mut upwards = cgroup.ancestors();
        let job = upwards.find(|group| Level::Job.is_of(group));
        let job = job.unwrap_or(cgroup);
        let below = cgroup.components().skip(job.components().count());
        let freezer = self.find_freezer(job)?;
        Ok(Group {
            path: cgroup.to_owned(),
            mirrors: self.mirrors(cgroup)?,
            freezer: freezer.map(|job| job.components().chain(below).collect()),
        })
    }

    /// A descendant of `above`, with directories in the same trees.
    pub(super) fn below(&self, above: &Group, cgroup: &Path) -> Group {
        let rest = cgroup.components().skip(above.path.components().count());
        let child_in = |directory: &PathBuf| directory.components().chain(rest.clone()).collect();
        Group {
            path: cgroup.to_owned(),
            mirrors: above.mirrors.iter().map(child_in).collect(),
            freezer: above.freezer.as_ref().map(child_in),
        }
    }

    /// Makes a new job's mirrors and its freezer directory, as far as the caller may.
    pub(super) fn make_v1_directories(&self, journal: &mut Journal, job: &Path) -> Result<Group> {
        let mut mirrors = Vec::new();
        for tree in &self.mirror_trees {
            let mut path = self.ancestors(job).into_iter().chain([job]);
            let make = |group| self.make(journal, &self.mirror_in(tree, group)).map(drop);
            if tree.outer_limit.is_none() && if_permitted(path.try_for_each(make))? {
                mirrors.push(self.mirror_in(tree, job));
            }
        }
        let mut freezer = self
            .callers_freezer()
            .map(|callers_cgroup| callers_cgroup.join(self.freezer_name(job)));
        if let Some(path) = &freezer
            && !if_permitted(self.make(journal, path))?
        {
            freezer = None;
        }
        Ok(Group {
            path: job.to_owned(),
            mirrors,
            freezer,
        })
    }

    /// Gives a new step or task its other directories and its limits.
    pub(super) fn set_up_child(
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
        // The new cgroup has no processes that a wrong limit could harm. So write the limits first,
        // and compare them with the parent's only to explain a failure.
        self.write_limits(journal, cgroup, limits)
            .and_then(|()| self.verify(cgroup, limits))
            .or_else(|error| self.require_within(&parent.path, limits).and(Err(error)))?;
        Ok(group)
    }

    /// Makes sure that a cgroup has the files of a controller.
    pub(super) fn ensure_controller(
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
        let mut mounts = self.mirror_trees.iter().map(|tree| &tree.mount);
        let is_mounted = |mount| may_carry(mount, controller);
        if (is_mounted(&self.mount) || mounts.any(is_mounted)) && self.is_ours(&directory)? {
            return Ok(());
        }
        let cgroup = self.directory(controller, &self.base);
        Err(CgroupError::MissingController { cgroup, controller }.into())
    }

    /// Describes a limit of the caller's that a process would escape by joining a mirror in `tree`.
    /// A mirror's path is copied from the cpuset tree, so it need not lie below the caller's own
    /// cgroup in `tree`.
    pub(super) fn find_outer_limit(&self, tree: &MirrorTree) -> Result<Option<String>> {
        let base = self.mirror_in(tree, &self.base);
        let own = self.callers_cgroup_in(&tree.mount).into_iter();
        let upwards = own.flat_map(Path::ancestors);
        for left in upwards.take_while(|group| !base.starts_with(group)) {
            let files = self.files_in(left.to_owned());
            let resource = if files.memory_limit()?.is_some() {
                "memory"
            } else if cpu::is_limited(&files)? {
                "CPU"
            } else {
                continue;
            };
            return Ok(Some(format!("{} and its {resource} limit", left.display())));
        }
        Ok(None)
    }

    /// Fails if a process would escape a limit of the caller's by joining this mirror.
    pub(super) fn require_no_escape(&self, mirror: &Path) -> Result<()> {
        let mut trees = self.mirror_trees.iter();
        let tree = trees.find(|tree| mirror.starts_with(&tree.mount.point));
        match tree.and_then(|tree| tree.outer_limit.clone()) {
            Some(limit) => Err(CgroupError::WouldEscape(limit).into()),
            None => Ok(()),
        }
    }

    /// The processes in or below a cgroup, in ascending order. Those outside the caller's pid
    /// namespace are left out.
    pub(super) fn processes(&self, group: &Group) -> Result<Vec<Pid>> {
        let mut processes = Vec::new();
        let second_tree = group.freezer.as_ref().or(group.mirrors.first());
        for directory in std::iter::once(&group.path).chain(second_tree) {
            for cgroup in self.subtree(directory)? {
                processes.extend(self.members(&cgroup)?);
            }
        }
        processes.retain(|process| process.0 != 0);
        processes.sort_unstable();
        processes.dedup();
        Ok(processes)
    }

    fn callers_cgroup_in(&self, mount: &Mount) -> Option<&Path> {
        let mut callers = self.callers_cgroups.iter().map(PathBuf::as_path);
        callers.find(|callers_cgroup| callers_cgroup.starts_with(&mount.point))
    }

    pub(super) fn callers_freezer(&self) -> Option<&Path> {
        self.callers_cgroup_in(self.freezer_mount.as_ref()?)
    }

    /// Finds a job's freezer directory. The process that started the job may have been anywhere in
    /// that tree.
    fn find_freezer(&self, job: &Path) -> Result<Option<PathBuf>> {
        let Some(mount) = &self.freezer_mount else {
            return Ok(None);
        };
        let name = self.freezer_name(job);
        if let Some(near) = self
            .callers_freezer()
            .map(|callers_cgroup| callers_cgroup.join(&name))
            && self.is_ours(&near)?
        {
            return Ok(Some(near));
        }
        let mut groups = self.subtree(&mount.point)?.into_iter();
        Ok(groups.find(|group| group.ends_with(&name)))
    }

    /// The name has the FNV-1a hash of the job's path, since the path itself may be too long for a
    /// name.
    fn freezer_name(&self, job: &Path) -> String {
        let below = job.strip_prefix(&self.mount.point).unwrap_or(job);
        let path = self.mount.root.join(below);
        let bytes = path.as_os_str().as_encoded_bytes().iter();
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        format!("pinfold-job-{hash:016x}")
    }
}
