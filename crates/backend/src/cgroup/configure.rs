//! Checking a cgroup's limits, writing them, and reading them back.

use std::path::Path;

use pinfold_topo_model::cgroup::finite_limit;

use super::cpuset::CpusAndNodes;
use super::name::Level;
use super::partition::partition_error;
use super::tree::Tree;
use super::{CgroupError, Limits, Partition};
use crate::error::Result;
use crate::journal::Journal;
use crate::kernel::Errno;
use crate::{BackendError, Part};

impl Tree {
    /// A cgroup's limits, rounded as they will read back. An empty set of CPUs or nodes is refused,
    /// because version 2 takes it to mean all of the parent's.
    pub(super) fn validated(&self, cgroup: &Path, limits: &Limits) -> Result<Limits> {
        if limits.partition != Partition::Shared && !Level::Job.is_of(cgroup) {
            return Err(partition_error(cgroup, "only a job can be one"));
        }
        if limits.cpus.is_empty() {
            return Err(BackendError::Empty(Part::Cpus));
        }
        if limits.nodes.is_empty() {
            return Err(BackendError::Empty(Part::Memory));
        }
        let page = self.backend.page_size() as u64;
        let memory_bytes = limits.memory_bytes.and_then(finite_limit);
        Ok(Limits {
            memory_bytes: memory_bytes.map(|bytes| bytes - bytes % page),
            millicpus: self.rounded_weight(limits.millicpus)?,
            max_millicpus: Self::rounded_quota(limits.max_millicpus)?,
            ..limits.clone()
        })
    }

    fn read_cpuset(&self, cgroup: &Path, cpus: &str, nodes: &str) -> Result<CpusAndNodes> {
        Ok(CpusAndNodes {
            cpus: self.read(&cgroup.join(cpus))?,
            nodes: self.read(&cgroup.join(nodes))?,
        })
    }

    /// The cpuset that was written to a cgroup. It is empty if the cgroup has no cpuset files,
    /// because the process that made it died early.
    pub(super) fn configured(&self, cgroup: &Path) -> Result<CpusAndNodes> {
        match self.read_cpuset(cgroup, self.names().cpus, self.names().mems) {
            Err(BackendError::Os(error)) if error.errno == Errno::ENOENT => {
                Ok(CpusAndNodes::default())
            }
            cpuset => cpuset,
        }
    }

    /// The cpuset that the kernel grants a cgroup.
    pub(super) fn effective(&self, cgroup: &Path) -> Result<CpusAndNodes> {
        let names = self.names();
        self.read_cpuset(cgroup, names.effective_cpus, names.effective_mems)
    }

    pub(super) fn change_cpuset(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        old: &CpusAndNodes,
        new: &CpusAndNodes,
    ) -> Result<()> {
        self.change(
            journal,
            cgroup.join(self.names().mems),
            &old.nodes,
            &new.nodes,
        )?;
        self.change(
            journal,
            cgroup.join(self.names().cpus),
            &old.cpus,
            &new.cpus,
        )
    }

    /// Gives a new cgroup its limits, other than a partition.
    pub(super) fn write_limits(
        &self,
        journal: &mut Journal,
        cgroup: &Path,
        limits: &Limits,
    ) -> Result<()> {
        self.write(&cgroup.join(self.names().mems), &limits.nodes)?;
        self.write(&cgroup.join(self.names().cpus), &limits.cpus)?;
        if let Some(migrate) = self.names().memory_migrate {
            self.write(&cgroup.join(migrate), 1)?;
        }
        self.set_weight(journal, cgroup, None, limits.millicpus)?;
        self.set_quota(journal, cgroup, None, limits.max_millicpus)?;
        self.set_memory_limit(journal, cgroup, None, limits.memory_bytes)
    }

    pub(super) fn require_within(&self, parent: &Path, limits: &Limits) -> Result<()> {
        let available = self.effective(parent)?;
        if limits.cpuset().is_subset(&available) {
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
        let CpusAndNodes { cpus, nodes } = self.effective(cgroup)?;
        Ok(Limits {
            cpus,
            nodes,
            memory_bytes: self.memory_granted(cgroup)?,
            millicpus: self.millicpus(cgroup)?,
            max_millicpus: self.quota(cgroup)?,
            partition: self.partition(cgroup)?,
        })
    }

    /// Fails unless each limit that `asked` sets reads back.
    pub(super) fn verify(&self, cgroup: &Path, asked: &Limits) -> Result<()> {
        if self.effective(cgroup)? == asked.cpuset()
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
}
