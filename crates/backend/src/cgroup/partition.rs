//! Jobs that take their CPUs away from everything else.
//!
//! A job's ancestors are no partitions themselves, so each must list the job's CPUs in
//! `cpuset.cpus.exclusive` before the job can become one.

use std::path::{Path, PathBuf};

use pinfold_topo_model::CpuSet;

use super::files::{if_present, parse};
use super::tree::Tree;
use super::{CgroupError, Limits, Partition};
use crate::BackendError;
use crate::error::Result;
use crate::journal::Journal;

fn exclusive_file(cgroup: &Path) -> PathBuf {
    cgroup.join("cpuset.cpus.exclusive")
}

fn state_file(cgroup: &Path) -> PathBuf {
    cgroup.join("cpuset.cpus.partition")
}

pub(super) fn partition_error(cgroup: &Path, reason: impl ToString) -> BackendError {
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

    /// `None` if the kernel has no `cpuset.cpus.exclusive`.
    fn exclusive_cpus(&self, cgroup: &Path) -> Result<Option<CpuSet>> {
        let file = exclusive_file(cgroup);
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

    /// Makes a job a partition, if `limits` asks for that. Its cpuset must already be written.
    pub(super) fn make_partition(
        &self,
        journal: &mut Journal,
        job: &Path,
        limits: &Limits,
    ) -> Result<()> {
        let state = match limits.partition {
            Partition::Shared => return Ok(()),
            Partition::Exclusive => "root",
            Partition::Isolated => "isolated",
        };
        self.require_unshared(job, &limits.cpus)?;
        for group in self.ancestors(job).into_iter().chain([job]) {
            let old = self
                .exclusive_cpus(group)?
                .ok_or_else(|| partition_error(job, "that needs cgroup version 2 and Linux 6.7"))?;
            self.change(journal, exclusive_file(group), &old, &(&old | &limits.cpus))?;
        }
        self.change(journal, state_file(job), &"member", &state)?;
        match self.backend.read_control(&state_file(job))? {
            answer if answer == state => Ok(()),
            answer if answer.contains("unable to distribute") => Err(partition_error(
                job,
                format!(
                    "it must leave a CPU for other processes, so give the job a size (the kernel says {answer:?})"
                ),
            )),
            answer if self.base != self.mount.point => Err(partition_error(
                job,
                format!(
                    "the kernel says {answer:?}; work at the top of the tree, or have the CPUs listed in cpuset.cpus.exclusive of {} and each group above it",
                    self.base.display()
                ),
            )),
            answer => Err(partition_error(job, format!("the kernel says {answer:?}"))),
        }
    }

    /// Fails if another job has some of `cpus`, since the kernel would silently take them from that
    /// job.
    fn require_unshared(&self, job: &Path, cpus: &CpuSet) -> Result<()> {
        for user in self.our_children(&self.root())? {
            for other in self
                .our_children(&user)?
                .into_iter()
                .filter(|other| other != job)
            {
                let shared = &self.configured(&other)?.cpus & cpus;
                if !shared.is_empty() {
                    return Err(partition_error(
                        job,
                        format!("{} also has CPUs {shared}", other.display()),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Returns a partition's CPUs to other processes at once. Removing the cgroup would only do so
    /// after a delay.
    pub(super) fn release_partition(&self, journal: &mut Journal, job: &Path) -> Result<()> {
        let Some(exclusive_cpus) = self
            .exclusive_cpus(job)?
            .filter(|exclusive_cpus| !exclusive_cpus.is_empty())
        else {
            return Ok(());
        };
        let state = self.backend.read_control(&state_file(job))?;
        let state = state.split(' ').next().unwrap_or_default();
        self.change(journal, state_file(job), &state, &"member")?;
        self.change(
            journal,
            exclusive_file(job),
            &exclusive_cpus,
            &CpuSet::new(),
        )?;
        self.ancestors(job)
            .into_iter()
            .rev()
            .try_for_each(|group| self.shrink_exclusive_cpus(journal, group))
    }

    pub(super) fn shrink_exclusive_cpus(&self, journal: &mut Journal, cgroup: &Path) -> Result<()> {
        let Some(old) = self
            .exclusive_cpus(cgroup)?
            .filter(|exclusive_cpus| !exclusive_cpus.is_empty())
        else {
            return Ok(());
        };
        let mut needed = CpuSet::new();
        for child in self.backend.child_cgroups(cgroup)? {
            needed |= &self.exclusive_cpus(&child)?.unwrap_or_default();
        }
        self.change(journal, exclusive_file(cgroup), &old, &(&old & &needed))
    }
}
