//! The cpuset controller: what may be written, and what then takes effect.

use std::path::{Path, PathBuf};

use pinfold_backend::kernel::Errno;
use pinfold_topo_model::{CpuId, CpuSet, Id, IdSet, NodeSet, ParseError};

use crate::kernel::Kernel;
use crate::state::cgroup::{CpusetSettings, EffectiveCpuset};

fn parse_list<I: Id>(text: &str) -> Result<IdSet<I>, Errno> {
    text.parse()
        .map_err(|error: ParseError| match error.is_past_limit() {
            true => Errno::ERANGE,
            false => Errno::EINVAL,
        })
}

/// On version 2, a cgroup whose list shares nothing with its parent's gets all of the parent's.
fn within<I: Id>(own: &IdSet<I>, parent: IdSet<I>) -> IdSet<I> {
    if own.is_disjoint(&parent) {
        parent
    } else {
        own & &parent
    }
}

impl Kernel {
    /// The cpuset of a process that is in these cgroups, one for each mounted tree.
    pub(crate) fn cpuset_of(&self, cgroups: &[PathBuf]) -> EffectiveCpuset {
        let owner = cgroups.first().and_then(|own| {
            own.ancestors().find(|path| {
                self.cgroups.groups.contains_key(*path) && self.cgroups.has(path, "cpuset")
            })
        });
        let (cpus, nodes) = match owner {
            Some(owner) if !self.cgroups.is_root(owner) => self.effective(owner),
            _ => (
                self.machine.allowed_cpus()
                    - &owner.map(|root| self.taken_below(root)).unwrap_or_default(),
                self.root_nodes(),
            ),
        };
        EffectiveCpuset {
            migrates: self.cgroups.is_v2()
                || owner.is_some_and(|owner| self.cgroups.groups[owner].cpuset.migrate),
            owner: owner.map(Path::to_owned),
            cpus,
            nodes,
        }
    }

    fn root_nodes(&self) -> NodeSet {
        &self.memory_nodes & self.machine.allowed_nodes()
    }

    /// The CPUs and nodes that an existing cgroup really has.
    pub(super) fn effective(&self, path: &Path) -> (CpuSet, NodeSet) {
        let own = &self.cgroups.groups[path].cpuset;
        let Some(parent) = self.cgroups.parent(path) else {
            return (
                &(&self.online & self.machine.allowed_cpus()) - &self.taken_below(path),
                self.root_nodes(),
            );
        };
        let (cpus, nodes) = self.effective(parent);
        if !self.cgroups.is_v2() {
            return (&own.cpus & &cpus, &own.nodes & &nodes);
        }
        let cpus = if own.partition.is_valid() {
            &(own.exclusive_cpus() & &self.online) - &self.taken_below(path)
        } else {
            within(&own.cpus, cpus)
        };
        (cpus, within(&own.nodes, nodes))
    }

    pub(super) fn parse_cpus(&self, text: &str) -> Result<CpuSet, Errno> {
        let cpus = parse_list::<CpuId>(text)?;
        if cpus.last() > self.machine.cpus().last() {
            Err(Errno::ERANGE)
        } else {
            Ok(cpus)
        }
    }

    pub(super) fn write_cpus(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let parent = self.cgroups.parent(path).ok_or(Errno::EACCES)?;
        let cpus = self.parse_cpus(text)?;
        if !self.cgroups.is_v2() && !cpus.is_subset(&self.online) {
            return Err(Errno::EINVAL);
        }
        if cpus != self.cgroups.groups[path].cpuset.cpus {
            self.check_list(path, &cpus, &self.effective(parent).0, |settings| {
                &settings.cpus
            })?;
            self.cgroups.get_mut(path)?.cpuset.cpus = cpus;
            self.revalidate_partitions(path);
            self.apply_all_cpusets();
        }
        Ok(())
    }

    pub(super) fn write_nodes(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let parent = self.cgroups.parent(path).ok_or(Errno::EACCES)?;
        let nodes = parse_list(text)?;
        let possible = if self.cgroups.is_v2() {
            self.node_states.keys().copied().collect()
        } else {
            self.memory_nodes.clone()
        };
        if !nodes.is_subset(&possible) {
            return Err(Errno::EINVAL);
        }
        if nodes != self.cgroups.groups[path].cpuset.nodes {
            self.check_list(path, &nodes, &self.effective(parent).1, |settings| {
                &settings.nodes
            })?;
            self.cgroups.get_mut(path)?.cpuset.nodes = nodes;
            self.apply_all_cpusets();
        }
        Ok(())
    }

    fn check_list<I: Id>(
        &self,
        path: &Path,
        list: &IdSet<I>,
        parents: &IdSet<I>,
        of: impl Fn(&CpusetSettings) -> &IdSet<I>,
    ) -> Result<(), Errno> {
        if !self.cgroups.is_v2() {
            if self
                .cgroups
                .children(path)
                .any(|(_, child)| !of(&child.cpuset).is_subset(list))
            {
                return Err(Errno::EBUSY);
            }
            if !list.is_subset(parents) {
                return Err(Errno::EACCES);
            }
        }
        if list.is_empty() && self.is_populated(path) {
            Err(Errno::ENOSPC)
        } else {
            Ok(())
        }
    }

    /// Version 1 removes offline CPUs and nodes from every cpuset permanently. It moves the
    /// processes of an emptied cpuset to the nearest ancestor that is not empty.
    pub(crate) fn prune_v1_cpusets(&mut self) {
        if self.cgroups.is_v2() {
            return;
        }
        for group in self.cgroups.groups.values_mut() {
            group.cpuset.cpus &= &self.online;
            group.cpuset.nodes &= &self.memory_nodes;
        }
        let cgroups = &self.cgroups;
        let is_usable = |path: &&Path| {
            let lists = cgroups.groups.get(*path).map(|group| &group.cpuset);
            cgroups.is_root(path)
                || lists.is_some_and(|lists| !lists.cpus.is_empty() && !lists.nodes.is_empty())
        };
        for cgroup in self
            .processes
            .values_mut()
            .filter_map(|process| process.cgroups.first_mut())
        {
            if let Some(ancestor) = cgroup.ancestors().find(is_usable) {
                *cgroup = ancestor.to_owned();
            }
        }
    }
}
