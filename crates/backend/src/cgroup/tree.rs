//! Making, listing and writing cgroups, in the same way on both versions.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use pinfold_topo_model::cgroup::{FileNames, may_carry};

use super::files::{GroupFiles, if_present, parse, with_permission_hint};
use super::name::{self, Level, ROOT, parent};
use super::{CgroupError, mounts};
use crate::error::Result;
use crate::journal::{Journal, Undo};
use crate::kernel::{Errno, Mount, OsResult, Version, unless_gone};
use crate::{Backend, Pid, retry};

/// The cgroup trees that one hierarchy lies in, and the base of the hierarchy in them.
#[derive(Clone, Debug)]
pub(super) struct Tree {
    pub(super) backend: Arc<dyn Backend>,
    /// The mount with the cpusets.
    pub(super) mount: Mount,
    /// Version 1's other trees that count or limit what a cgroup uses.
    pub(super) mirror_trees: Vec<MirrorTree>,
    /// Version 1's freezer, where it has a tree of its own.
    pub(super) freezer_mount: Option<Mount>,
    /// The cgroup that our root is made in. It is never removed, so the hierarchy's lock is on it.
    pub(super) base: PathBuf,
    /// The caller's cgroup in each mount, at the time when it opened the hierarchy.
    pub(super) callers_cgroups: Vec<PathBuf>,
    pub(super) millicpus_per_weight: u32,
    /// An upper bound on every timeout.
    pub(super) max_wait: Duration,
}

/// A version 1 tree that mirrors are made in.
#[derive(Clone, Debug)]
pub(super) struct MirrorTree {
    pub(super) mount: Mount,
    /// One of its controllers.
    pub(super) controller: &'static str,
    /// A limit of the caller's that a process would escape by joining a mirror.
    pub(super) outer_limit: Option<String>,
}

impl Tree {
    pub(super) fn is_v2(&self) -> bool {
        self.mount.version == Version::V2
    }

    pub(super) fn root(&self) -> PathBuf {
        self.base.join(ROOT)
    }

    pub(super) fn names(&self) -> &'static FileNames {
        FileNames::of(&self.mount)
    }

    pub(super) fn mirror_in(&self, tree: &MirrorTree, cgroup: &Path) -> PathBuf {
        let below = cgroup.strip_prefix(&self.mount.point).unwrap_or(cgroup);
        tree.mount.point.join(below)
    }

    /// The directory in which a controller's files for a cgroup would be.
    pub(super) fn directory(&self, controller: &str, cgroup: &Path) -> PathBuf {
        let mut trees = self.mirror_trees.iter();
        let tree = trees.find(|tree| may_carry(&tree.mount, controller));
        tree.map_or_else(|| cgroup.to_owned(), |tree| self.mirror_in(tree, cgroup))
    }

    /// A controller's files for a cgroup.
    pub(super) fn files(&self, controller: &str, cgroup: &Path) -> GroupFiles<'_> {
        self.files_in(self.directory(controller, cgroup))
    }

    /// The files in a directory of any of the trees, which all have one version.
    pub(super) fn files_in(&self, directory: PathBuf) -> GroupFiles<'_> {
        GroupFiles {
            backend: &*self.backend,
            mount: &self.mount,
            directory,
        }
    }

    pub(super) fn transact<T>(&self, body: impl FnOnce(&mut Journal) -> Result<T>) -> Result<T> {
        Journal::transact(&*self.backend, body)
    }

    /// A copy whose calls wait at most `max_wait` for anything.
    pub(super) fn with_max_wait(&self, max_wait: Duration) -> Self {
        Self {
            max_wait,
            ..self.clone()
        }
    }

    /// Whether a cgroup exists and pinfold made it.
    pub(super) fn is_ours(&self, cgroup: &Path) -> Result<bool> {
        Ok(if_present(self.backend.is_marked(cgroup))? == Some(true))
    }

    /// Makes a cgroup of ours, and returns false if it was already there.
    pub(super) fn make(&self, journal: &mut Journal, cgroup: &Path) -> Result<bool> {
        match self.backend.make_cgroup(cgroup, true) {
            Ok(()) => {
                journal.record(Undo::RemoveCgroup(cgroup.to_owned()));
                Ok(true)
            }
            Err(error) if error.errno != Errno::EEXIST => Err(with_permission_hint(error)),
            Err(_) if self.backend.is_marked(cgroup)? => Ok(false),
            Err(_) => Err(CgroupError::Foreign(cgroup.to_owned()).into()),
        }
    }

    /// The children that pinfold made. A cgroup that does not exist has none.
    pub(super) fn our_children(&self, cgroup: &Path) -> Result<Vec<PathBuf>> {
        let mut ours = Vec::new();
        for child in if_present(self.backend.child_cgroups(cgroup))?.unwrap_or_default() {
            if self.is_ours(&child)? {
                ours.push(child);
            }
        }
        Ok(ours)
    }

    /// Our children of one level, sorted by name. Names that are numbers come last, in numeric
    /// order.
    pub(super) fn children(&self, cgroup: &Path, level: Level) -> Result<Vec<PathBuf>> {
        let mut children = self.our_children(cgroup)?;
        children.retain(|child| level.is_of(child));
        children.sort_by_key(|child| name::of(child).parse::<u64>().ok());
        Ok(children)
    }

    /// A cgroup and all below it, parents first.
    pub(super) fn subtree(&self, cgroup: &Path) -> Result<Vec<PathBuf>> {
        let mut groups = vec![cgroup.to_owned()];
        let mut next = 0;
        while let Some(group) = groups.get(next) {
            let children = if_present(self.backend.child_cgroups(group))?;
            groups.extend(children.unwrap_or_default());
            next += 1;
        }
        Ok(groups)
    }

    pub(super) fn read<T: FromStr>(&self, file: &Path) -> Result<T> {
        parse(file, &self.backend.read_control(file)?)
    }

    pub(super) fn write(&self, file: &Path, value: impl ToString) -> Result<()> {
        let limit = retry::LIMIT.min(self.max_wait);
        retry::write(&*self.backend, file, &value.to_string(), limit).map_err(with_permission_hint)
    }

    /// Moves a process to a cgroup, unless it has ended.
    pub(super) fn attach(&self, cgroup: &Path, process: Pid) -> Result<()> {
        let file = cgroup.join("cgroup.procs");
        let written = self.backend.write_control(&file, &process.to_string());
        unless_gone(written).map(drop).map_err(with_permission_hint)
    }

    /// Changes a control file, and records its old value so that a failed transaction restores it.
    pub(super) fn change<T: PartialEq + ToString>(
        &self,
        journal: &mut Journal,
        file: PathBuf,
        old: &T,
        new: &T,
    ) -> Result<()> {
        if old != new {
            self.write(&file, new.to_string())?;
            journal.record(Undo::Write(file, old.to_string()));
        }
        Ok(())
    }

    pub(super) fn file_lists(&self, file: &Path, word: &str) -> Result<bool> {
        Ok(self
            .backend
            .read_control(file)?
            .split_whitespace()
            .any(|listed| listed == word))
    }

    /// On version 2, enables a controller for a cgroup's children. In the base this is never
    /// undone, since the base's other children may have come to rely on it.
    pub(super) fn enable(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        controller: &'static str,
    ) -> Result<()> {
        let file = cgroup.join("cgroup.subtree_control");
        if !self.is_v2() || self.file_lists(&file, controller)? {
            return Ok(());
        }
        if !self.file_lists(&cgroup.join("cgroup.controllers"), controller)? {
            let cgroup = cgroup.to_owned();
            return Err(CgroupError::MissingController { cgroup, controller }.into());
        }
        self.write(&file, format!("+{controller}"))?;
        if cgroup != self.base {
            journal.record(Undo::Write(file, format!("-{controller}")));
        }
        Ok(())
    }

    /// The cgroups from our root down to the parent of `cgroup`.
    pub(super) fn ancestors<'p>(&self, cgroup: &'p Path) -> Vec<&'p Path> {
        let mut above: Vec<_> = parent(cgroup)
            .ancestors()
            .take_while(|group| *group != self.base)
            .collect();
        above.reverse();
        above
    }

    /// The processes directly in a cgroup. One from another pid namespace is listed as 0.
    pub(super) fn members(&self, cgroup: &Path) -> Result<Vec<Pid>> {
        let file = cgroup.join("cgroup.procs");
        let text = match if_present(self.backend.read_control(&file)) {
            // A threaded cgroup lists its processes in its parent.
            Err(error) if error.errno == Errno::EOPNOTSUPP => None,
            text => text?,
        };
        text.unwrap_or_default()
            .lines()
            .map(|line| parse(&file, line).map(Pid))
            .collect()
    }

    /// A process's cgroups: first in the cpuset tree, then in the mirrors' trees and the freezer's.
    pub(super) fn cgroups_of(&self, process: Pid) -> OsResult<Vec<PathBuf>> {
        self.cgroups_in(process, |_| true)
    }

    pub(super) fn cgroups_in(
        &self,
        process: Pid,
        is_wanted: impl Fn(&Mount) -> bool,
    ) -> OsResult<Vec<PathBuf>> {
        let memberships = self.backend.memberships(process)?;
        let mirrors = self
            .mirror_trees
            .iter()
            .map(|tree| (&tree.mount, tree.controller));
        let freezer = self.freezer_mount.iter().map(|mount| (mount, "freezer"));
        let trees = std::iter::once((&self.mount, "cpuset"))
            .chain(mirrors)
            .chain(freezer);
        let wanted = trees.filter(|(mount, _)| is_wanted(mount));
        let find = |(mount, controller)| {
            Some(mounts::resolve(std::slice::from_ref(mount), &memberships, controller)?.1)
        };
        Ok(wanted.map_while(find).collect())
    }
}
