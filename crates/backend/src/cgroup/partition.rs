//! Jobs that take their CPUs away from everything else.
//!
//! The groups above a job are ordinary members, so each must claim the job's CPUs in
//! `cpuset.cpus.exclusive` before the job can become a partition.

use std::path::{Path, PathBuf};

use pinfold_topo_model::CpuSet;

use super::tree::{Result, Tree, if_present, parse};
use super::{CgroupError, Limits, Partition};
use crate::BackendError;
use crate::journal::Journal;

fn claim_file(cgroup: &Path) -> PathBuf {
    cgroup.join("cpuset.cpus.exclusive")
}

fn state_file(cgroup: &Path) -> PathBuf {
    cgroup.join("cpuset.cpus.partition")
}

pub(super) fn refusal(cgroup: &Path, reason: impl ToString) -> BackendError {
    let (cgroup, reason) = (cgroup.to_owned(), reason.to_string());
    CgroupError::Partition { cgroup, reason }.into()
}

impl Tree {
    fn read_if_v2(&self, file: &Path) -> Result<Option<String>> {
        if !self.is_v2() {
            return Ok(None);
        }
        Ok(if_present(self.backend.read_control(file))?)
    }

    /// `None` where the kernel has no claims.
    fn claim(&self, cgroup: &Path) -> Result<Option<CpuSet>> {
        let file = claim_file(cgroup);
        self.read_if_v2(&file)?
            .map(|text| parse(&file, &text))
            .transpose()
    }

    /// A partition that the kernel has invalidated is shared again.
    pub(super) fn partition(&self, cgroup: &Path) -> Result<Partition> {
        Ok(match self.read_if_v2(&state_file(cgroup))?.as_deref() {
            Some("root") => Partition::Exclusive,
            Some("isolated") => Partition::Isolated,
            _ => Partition::Shared,
        })
    }

    /// Makes a job that has its CPUs the partition that `limits` asks for, if any.
    pub(super) fn promote(&self, journal: &mut Journal, job: &Path, limits: &Limits) -> Result<()> {
        let state = match limits.partition {
            Partition::Shared => return Ok(()),
            Partition::Exclusive => "root",
            Partition::Isolated => "isolated",
        };
        self.require_unshared(job, &limits.cpus)?;
        for group in self.ancestors(job).into_iter().chain([job]) {
            let old = self
                .claim(group)?
                .ok_or_else(|| refusal(job, "that needs cgroup version 2 and Linux 6.7"))?;
            self.change(journal, claim_file(group), &old, &(&old | &limits.cpus))?;
        }
        self.change(journal, state_file(job), &"member", &state)?;
        match self.backend.read_control(&state_file(job))? {
            answer if answer == state => Ok(()),
            answer if answer.contains("unable to distribute") => Err(refusal(
                job,
                format!(
                    "it must leave a CPU for other processes, so give the job a size (the kernel says {answer:?})"
                ),
            )),
            answer if self.base != self.mount.point => Err(refusal(
                job,
                format!(
                    "the kernel says {answer:?}; work at the top of the tree, or have the CPUs listed in cpuset.cpus.exclusive of {} and each group above it",
                    self.base.display()
                ),
            )),
            answer => Err(refusal(job, format!("the kernel says {answer:?}"))),
        }
    }

    /// The kernel would silently take the CPUs from the other job.
    fn require_unshared(&self, job: &Path, cpus: &CpuSet) -> Result<()> {
        for user in self.ours_below(&self.root())? {
            for other in self
                .ours_below(&user)?
                .into_iter()
                .filter(|other| other != job)
            {
                let shared = &self.configured(&other)?.cpus & cpus;
                if !shared.is_empty() {
                    return Err(refusal(
                        job,
                        format!("{} also has CPUs {shared}", other.display()),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Gives a job's CPUs back at once. Removing it would do so only some time later.
    pub(super) fn demote(&self, journal: &mut Journal, job: &Path) -> Result<()> {
        let Some(claim) = self.claim(job)?.filter(|claim| !claim.is_empty()) else {
            return Ok(());
        };
        let state = self.backend.read_control(&state_file(job))?;
        let state = state.split(' ').next().unwrap_or_default();
        self.change(journal, state_file(job), &state, &"member")?;
        self.change(journal, claim_file(job), &claim, &CpuSet::new())?;
        self.ancestors(job)
            .into_iter()
            .rev()
            .try_for_each(|group| self.tighten_claim(journal, group))
    }

    pub(super) fn tighten_claim(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let Some(old) = self.claim(cgroup)?.filter(|claim| !claim.is_empty()) else {
            return Ok(());
        };
        let mut needed = CpuSet::new();
        for child in self.backend.child_cgroups(cgroup)? {
            needed |= &self.claim(&child)?.unwrap_or_default();
        }
        self.change(journal, claim_file(cgroup), &old, &(&old & &needed))
    }
}
