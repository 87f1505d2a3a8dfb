//! The control files of one tree, the same on both versions.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::group::TwinTree;
use super::limits::Sets;
use super::name::{self, Level, ROOT, parent};
use super::pins::if_alive;
use super::{CgroupError, Limits, Partition, mounts, patience};
use crate::journal::{Journal, Undo};
use crate::kernel::{Access, CgroupLock, Errno, Mount, OsError, OsResult, Version};
use crate::{Backend, BackendError, Pid};

pub(super) type Result<T> = std::result::Result<T, BackendError>;

#[derive(Clone, Debug)]
pub(super) struct Tree {
    pub(super) backend: Arc<dyn Backend>,
    /// The mount with the cpusets.
    pub(super) mount: Mount,
    /// Version 1's other trees that count or limit what a group uses.
    pub(super) twin_trees: Vec<TwinTree>,
    /// Version 1's freezer, where it has a tree of its own.
    pub(super) freezer_mount: Option<Mount>,
    /// The group that our root is made in. It is never removed, so it carries the lock.
    pub(super) base: PathBuf,
    /// Where the caller was before it started anything, in each mount.
    pub(super) home: Vec<PathBuf>,
    pub(super) millicpus_per_weight: u32,
    /// Cuts every wait short.
    pub(super) longest_wait: Duration,
}

/// `None` for a file or a group that does not exist, or no longer does.
pub(super) fn if_present<T>(result: OsResult<T>) -> OsResult<Option<T>> {
    match result {
        Err(error) if matches!(error.errno, Errno::ENOENT | Errno::ENODEV) => Ok(None),
        result => result.map(Some),
    }
}

/// Gives advice with a change that was not permitted.
pub(super) fn explain(error: OsError) -> BackendError {
    match error.errno {
        Errno::EACCES | Errno::EPERM | Errno::EROFS => CgroupError::Forbidden(error).into(),
        _ => error.into(),
    }
}

pub(super) fn parse<T: FromStr>(file: &Path, text: &str) -> Result<T> {
    text.parse().map_err(|_| {
        let (file, text) = (file.to_owned(), text.to_owned());
        CgroupError::Garbled { file, text }.into()
    })
}

/// The number of a `KEY NUMBER` line; `None` if the file or the line is absent.
pub(super) fn read_counter(backend: &dyn Backend, file: &Path, key: &str) -> Result<Option<u64>> {
    let text = if_present(backend.read_control(file))?.unwrap_or_default();
    let mut lines = text.lines();
    let number = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    number.map(|number| parse(file, number)).transpose()
}

impl Tree {
    pub(super) fn is_v2(&self) -> bool {
        self.mount.version == Version::V2
    }

    pub(super) fn root(&self) -> PathBuf {
        self.base.join(ROOT)
    }

    pub(super) fn transact<T>(&self, body: impl FnOnce(&mut Journal) -> Result<T>) -> Result<T> {
        Journal::transact(&*self.backend, body)
    }

    /// The same tree for a caller that waits no longer than this for anything.
    pub(super) fn hurried(&self, longest_wait: Duration) -> Self {
        Self {
            longest_wait,
            ..self.clone()
        }
    }

    /// Every change to the shape of the tree, and every look at who holds a group, happens under
    /// this lock.
    pub(super) fn lock(&self) -> Result<Box<dyn CgroupLock>> {
        let patience = patience::LOCK.min(self.longest_wait);
        self.try_lock(patience).map_err(|error| match error.errno {
            Errno::EAGAIN => CgroupError::Locked {
                cgroup: self.base.clone(),
                seconds: patience.as_secs(),
            }
            .into(),
            _ => explain(error),
        })
    }

    /// The lock is on a file, since the base may be a step whose owner holds the directory.
    pub(super) fn try_lock(&self, patience: Duration) -> OsResult<Box<dyn CgroupLock>> {
        let file = self.base.join("cgroup.procs");
        self.backend.lock_cgroup(&file, Access::Exclusive, patience)
    }

    /// Marks a group as in use for as long as the result lives.
    pub(super) fn hold(&self, cgroup: &Path) -> Result<Box<dyn CgroupLock>> {
        Ok(self
            .backend
            .lock_cgroup(cgroup, Access::Shared, patience::BRIEF)?)
    }

    pub(super) fn is_held(&self, cgroup: &Path) -> Result<bool> {
        match self
            .backend
            .lock_cgroup(cgroup, Access::Exclusive, Duration::ZERO)
        {
            Ok(_) => Ok(false),
            Err(error) if error.errno == Errno::EAGAIN => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Takes the lock of a persistent job's one owner. The hierarchy must be locked.
    pub(super) fn own(&self, job: &Path) -> Result<Box<dyn CgroupLock>> {
        let file = job.join("cgroup.procs");
        let lock = self
            .backend
            .lock_cgroup(&file, Access::Exclusive, Duration::ZERO);
        lock.map_err(|error| match error.errno {
            Errno::EAGAIN => CgroupError::Owned(job.to_owned()).into(),
            _ => error.into(),
        })
    }

    /// The hierarchy must be locked.
    pub(super) fn is_owned(&self, job: &Path) -> Result<bool> {
        self.is_held(&job.join("cgroup.procs"))
    }

    /// Whether a job or a step stays when nobody holds it. A step needs its job's mark too.
    pub(super) fn persists(&self, cgroup: &Path) -> Result<bool> {
        let has_mark = if_present(self.backend.is_persistent(cgroup))? == Some(true);
        Ok(has_mark && (Level::Job.is_of(cgroup) || self.persists(parent(cgroup))?))
    }

    pub(super) fn set_persistent(&self, cgroup: &Path, persistent: bool) -> Result<()> {
        self.backend
            .set_persistent(cgroup, persistent)
            .map_err(explain)
    }

    /// Makes a group of ours, and returns false if it was already there.
    pub(super) fn make(&self, journal: &mut Journal, cgroup: &Path) -> Result<bool> {
        match self.backend.make_cgroup(cgroup, true) {
            Ok(()) => {
                journal.record(Undo::RemoveCgroup(cgroup.to_owned()));
                Ok(true)
            }
            Err(error) if error.errno != Errno::EEXIST => Err(explain(error)),
            Err(_) if self.backend.is_marked(cgroup)? => Ok(false),
            Err(_) => Err(CgroupError::Foreign(cgroup.to_owned()).into()),
        }
    }

    /// The groups of ours directly below one, which need not exist.
    pub(super) fn ours_below(&self, cgroup: &Path) -> Result<Vec<PathBuf>> {
        let mut ours = Vec::new();
        for child in if_present(self.backend.child_cgroups(cgroup))?.unwrap_or_default() {
            if if_present(self.backend.is_marked(&child))? == Some(true) {
                ours.push(child);
            }
        }
        Ok(ours)
    }

    /// Those of one level, by name, with numbers in their order.
    pub(super) fn children(&self, cgroup: &Path, level: Level) -> Result<Vec<PathBuf>> {
        let mut children = self.ours_below(cgroup)?;
        children.retain(|child| level.is_of(child));
        children.sort_by_key(|child| name::of(child).parse::<u64>().ok());
        Ok(children)
    }

    /// A group and all below it, parents first.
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
        let limit = patience::BRIEF.min(self.longest_wait);
        patience::write_within(&*self.backend, file, &value.to_string(), limit).map_err(explain)
    }

    /// Moves a process to a group, unless it has ended.
    pub(super) fn attach(&self, cgroup: &Path, process: Pid) -> Result<()> {
        let file = cgroup.join("cgroup.procs");
        let written = self.backend.write_control(&file, &process.to_string());
        if_alive(written).map(drop).map_err(explain)
    }

    /// Changes a file that outlives a failed transaction.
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

    /// The cpuset controller's file of this name.
    pub(super) fn file(&self, cgroup: &Path, name: &str) -> PathBuf {
        if self.mount.options.iter().any(|option| option == "noprefix") {
            cgroup.join(name)
        } else {
            cgroup.join(format!("cpuset.{name}"))
        }
    }

    fn read_sets(&self, cgroup: &Path, [cpus, nodes]: [&str; 2]) -> Result<Sets> {
        Ok(Sets {
            cpus: self.read(&self.file(cgroup, cpus))?,
            nodes: self.read(&self.file(cgroup, nodes))?,
        })
    }

    /// What has been written to a group. One whose maker died early may have no cpuset at all.
    pub(super) fn configured(&self, cgroup: &Path) -> Result<Sets> {
        match self.read_sets(cgroup, ["cpus", "mems"]) {
            Err(BackendError::Os(error)) if error.errno == Errno::ENOENT => Ok(Sets::default()),
            sets => sets,
        }
    }

    /// What the kernel gives a group.
    pub(super) fn effective(&self, cgroup: &Path) -> Result<Sets> {
        match self.mount.version {
            Version::V1 => self.read_sets(cgroup, ["effective_cpus", "effective_mems"]),
            Version::V2 => self.read_sets(cgroup, ["cpus.effective", "mems.effective"]),
        }
    }

    pub(super) fn change_sets(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: &Sets,
        new: &Sets,
    ) -> Result<()> {
        self.change(journal, self.file(cgroup, "mems"), &old.nodes, &new.nodes)?;
        self.change(journal, self.file(cgroup, "cpus"), &old.cpus, &new.cpus)
    }

    /// Gives a new group its limits, other than a partition.
    pub(super) fn fill(&self, journal: &mut Journal, cgroup: &Path, limits: &Limits) -> Result<()> {
        self.write(&self.file(cgroup, "mems"), &limits.nodes)?;
        self.write(&self.file(cgroup, "cpus"), &limits.cpus)?;
        if !self.is_v2() {
            // Version 2 always moves a process's pages to its nodes.
            self.write(&self.file(cgroup, "memory_migrate"), 1)?;
        }
        self.weigh(journal, cgroup, None, limits.millicpus)?;
        self.limit_cpu(journal, cgroup, None, limits.max_millicpus)?;
        self.limit_memory(journal, cgroup, None, limits.memory_bytes)
    }

    pub(super) fn require_within(&self, parent: &Path, limits: &Limits) -> Result<()> {
        let available = self.effective(parent)?;
        if limits.sets().is_subset(&available) {
            return Ok(());
        }
        Err(CgroupError::ExceedsParent {
            asked: limits.clone(),
            parent: parent.to_owned(),
            cpus: available.cpus,
            nodes: available.nodes,
        }
        .into())
    }

    pub(super) fn granted(&self, cgroup: &Path) -> Result<Limits> {
        let Sets { cpus, nodes } = self.effective(cgroup)?;
        Ok(Limits {
            cpus,
            nodes,
            memory_bytes: self.memory_granted(cgroup)?,
            millicpus: self.millicpus(cgroup)?,
            max_millicpus: self.quota(cgroup)?,
            partition: self.partition(cgroup)?,
        })
    }

    /// Reads back what `asked` sets.
    pub(super) fn verify(&self, cgroup: &Path, asked: &Limits) -> Result<()> {
        if self.effective(cgroup)? == asked.sets()
            && (asked.memory_bytes.is_none() || self.memory_granted(cgroup)? == asked.memory_bytes)
            && (asked.millicpus.is_none() || self.millicpus(cgroup)? == asked.millicpus)
            && (asked.max_millicpus.is_none() || self.quota(cgroup)? == asked.max_millicpus)
            && (asked.partition == Partition::Shared || self.partition(cgroup)? == asked.partition)
        {
            return Ok(());
        }
        Err(CgroupError::NotGranted {
            cgroup: cgroup.to_owned(),
            asked: asked.clone(),
            granted: self.granted(cgroup)?,
        }
        .into())
    }

    pub(super) fn lists(&self, file: &Path, word: &str) -> Result<bool> {
        Ok(self
            .backend
            .read_control(file)?
            .split_whitespace()
            .any(|listed| listed == word))
    }

    /// On version 2, gives a group's children a controller. That is never taken back in the base,
    /// whose other children may have come to rely on it.
    pub(super) fn enable(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        controller: &'static str,
    ) -> Result<()> {
        let file = cgroup.join("cgroup.subtree_control");
        if !self.is_v2() || self.lists(&file, controller)? {
            return Ok(());
        }
        if !self.lists(&cgroup.join("cgroup.controllers"), controller)? {
            let cgroup = cgroup.to_owned();
            return Err(CgroupError::MissingController { cgroup, controller }.into());
        }
        self.write(&file, format!("+{controller}"))?;
        if cgroup != self.base {
            journal.record(Undo::Write(file, format!("-{controller}")));
        }
        Ok(())
    }

    /// The groups from our root down to the parent of `cgroup`.
    pub(super) fn ancestors<'p>(&self, cgroup: &'p Path) -> Vec<&'p Path> {
        let mut above: Vec<_> = parent(cgroup)
            .ancestors()
            .take_while(|group| *group != self.base)
            .collect();
        above.reverse();
        above
    }

    /// The processes directly in a group. One from another pid namespace is listed as 0.
    pub(super) fn members(&self, cgroup: &Path) -> Result<Vec<Pid>> {
        let file = cgroup.join("cgroup.procs");
        let text = match if_present(self.backend.read_control(&file)) {
            // A threaded group lists its processes in its parent.
            Err(error) if error.errno == Errno::EOPNOTSUPP => None,
            text => text?,
        };
        text.unwrap_or_default()
            .lines()
            .map(|line| parse(&file, line).map(Pid))
            .collect()
    }

    /// A process's group in the cpuset tree, then in those of the twins and the freezer.
    pub(super) fn whereabouts(&self, process: Pid) -> OsResult<Vec<PathBuf>> {
        self.whereabouts_in(process, |_| true)
    }

    pub(super) fn whereabouts_in(
        &self,
        process: Pid,
        is_wanted: impl Fn(&Mount) -> bool,
    ) -> OsResult<Vec<PathBuf>> {
        let memberships = self.backend.memberships(process)?;
        let twins = self
            .twin_trees
            .iter()
            .map(|tree| (&tree.mount, tree.controller));
        let freezer = self.freezer_mount.iter().map(|mount| (mount, "freezer"));
        let trees = std::iter::once((&self.mount, "cpuset"))
            .chain(twins)
            .chain(freezer);
        let wanted = trees.filter(|(mount, _)| is_wanted(mount));
        let find = |(mount, controller)| {
            Some(mounts::resolve(std::slice::from_ref(mount), &memberships, controller)?.1)
        };
        Ok(wanted.map_while(find).collect())
    }
}
