//! Finding and preparing the base: the cgroup in which the hierarchy is made.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use pinfold_topo_model::cgroup::may_carry;

use super::affinities::SavedAffinities;
use super::files::if_present;
use super::name::{LAUNCHERS, parent};
use super::tree::{MirrorTree, Tree};
use super::{CgroupError, cpu, mounts};
use crate::Backend;
use crate::error::Result;
use crate::journal::{Journal, Undo};
use crate::kernel::{Call, Errno, Mount, OsError, Version};

/// The caller's own cgroup, or a delegated scope where a service manager owns that.
pub(super) fn own(backend: &dyn Backend) -> Result<PathBuf> {
    let mounts = mounts(backend)?;
    let locate = || -> Result<(Version, PathBuf)> {
        let memberships = backend.memberships(backend.current_process())?;
        let (mount, own) =
            mounts::resolve(&mounts, &memberships, "cpuset").ok_or(CgroupError::NotMounted)?;
        Ok((mount.version, own))
    };
    match locate()? {
        (Version::V2, own) if own.ends_with(LAUNCHERS) => Ok(parent(&own).to_owned()),
        (Version::V2, own) if backend.seek_delegation(&own).map_err(undelegated)? => {
            Ok(locate()?.1)
        }
        (_, own) => Ok(own),
    }
}

fn undelegated(error: OsError) -> CgroupError {
    match (error.call, error.errno) {
        (Call::Delegate, Errno::EPERM) => CgroupError::WouldEscape(error.subject),
        _ => CgroupError::NotDelegated(error),
    }
}

fn mounts(backend: &dyn Backend) -> Result<Vec<Mount>> {
    backend.cgroup_mounts().map_err(|error| match error.errno {
        Errno::ENOSYS => CgroupError::NotMounted.into(),
        _ => error.into(),
    })
}

pub(super) fn open(backend: Arc<dyn Backend>, base: &Path) -> Result<Tree> {
    let mounts = mounts(&*backend)?;
    let mount = match mounts::holding(&mounts, base) {
        Some(mount) if if_present(backend.is_marked(base))?.is_some() => mount.clone(),
        _ => return Err(CgroupError::NotACgroup(base.to_owned()).into()),
    };
    // A controller's version 1 mount, unless an earlier controller is in the same tree.
    let mut taken = vec![&mount];
    let mut separate_mount = |controller: &str| {
        let has = |mount: &&Mount| may_carry(mount, controller);
        let mut legacy = mounts.iter().filter(|mount| mount.version == Version::V1);
        let own = legacy.find(has).filter(|_| !taken.iter().any(has))?;
        taken.push(own);
        Some(own.clone())
    };
    let mirror_tree = |controller| {
        Some(MirrorTree {
            mount: separate_mount(controller)?,
            controller,
            outer_limit: None,
        })
    };
    let mirror_trees = ["memory", "cpu", "cpuacct"]
        .into_iter()
        .filter_map(mirror_tree)
        .collect();
    let mut tree = Tree {
        mirror_trees,
        freezer_mount: separate_mount("freezer"),
        millicpus_per_weight: cpu::millicpus_per_weight(backend.present_cpus()?.len()),
        backend,
        mount,
        base: base.components().collect(),
        callers_cgroups: Vec::new(),
        max_wait: Duration::MAX,
    };
    if tree.is_v2() {
        let _lock = tree.lock()?;
        tree.transact(|journal| tree.prepare_base(journal))?;
    }
    tree.callers_cgroups = tree.cgroups_of(tree.backend.current_process())?;
    Ok(tree)
}

impl Tree {
    fn prepare_base(&self, journal: &mut Journal) -> Result<()> {
        if !self.file_lists(&self.base.join("cgroup.controllers"), "cpuset")? {
            let cgroup = self.base.clone();
            return Err(CgroupError::MissingController {
                cgroup,
                controller: "cpuset",
            }
            .into());
        }
        // Only the machine's root cgroup may have both processes and children. It has no
        // `cgroup.type`.
        let is_root =
            if_present(self.backend.read_control(&self.base.join("cgroup.type")))?.is_none();
        let affinities = if is_root {
            SavedAffinities::save(journal, &[self.backend.current_process()])?
        } else {
            self.move_members_to_leaf(journal)?
        };
        self.enable(journal, &self.base, "cpuset")?;
        let no_other_processes = || Ok(Vec::new());
        affinities
            .restore(journal, no_other_processes, |_, cpus| cpus.clone())
            .map(drop)
    }

    /// Moves the base's processes to a leaf. Processes other than the caller are only moved at the
    /// top of a container's tree, where nothing else manages them.
    fn move_members_to_leaf(&self, journal: &mut Journal) -> Result<SavedAffinities> {
        let occupied = || Err(CgroupError::Occupied(self.base.clone()).into());
        let members = self.members(&self.base)?;
        let caller = self.backend.current_process();
        if members
            .iter()
            .any(|&process| process != caller && (self.base != self.mount.point || process.0 == 0))
        {
            return occupied();
        }
        let affinities = SavedAffinities::save(journal, &members)?;
        let leaf = self.base.join(LAUNCHERS);
        for process in &members {
            self.make(journal, &leaf)?;
            self.attach(&leaf, *process)?;
            journal.record(Undo::Membership(*process, self.base.clone()));
        }
        if self.members(&self.base)?.is_empty() {
            Ok(affinities)
        } else {
            occupied()
        }
    }
}
