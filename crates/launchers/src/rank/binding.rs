//! How a launcher has bound its ranks, and so which CPUs they have in common.

use pinfold_topo_model::{CpuId, CpuSet, Level, Topology};

use super::{Launcher, Rank, torch};
use crate::command_line::Value;
use crate::srun::CpuBind;
use crate::variables::Lookup;

/// What the variables say of how the launcher has bound the ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Binding {
    /// The launcher binds no rank, so all have the same affinity.
    Inherited,
    /// The variables do not say. The launcher may have bound each rank to a part of its own
    /// affinity.
    Unspecified,
    /// Slurm's `SLURM_CPU_BIND`.
    Slurm(String),
    /// Open MPI's `--cpu-set`: logical indexes at a level.
    CpuSet(Level, String),
}

/// The CPUs that all ranks of a host divide among themselves, or where a [`Rank`] can find them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommonCpus {
    /// The launcher's variables or this process's affinity give these CPUs.
    Known(CpuSet),
    /// The affinity of the launcher's process on this host: the nearest ancestor that lacks this
    /// process's [variables](Launcher::variables).
    OfLauncher,
    /// The rank cannot find them.
    Unknown,
}

impl Rank {
    /// The CPUs that this host's ranks divide among themselves. Every rank gets the same answer,
    /// however the launcher has bound it. `topology` is the machine as this process sees it.
    pub fn common_cpus(&self, topology: &Topology) -> CommonCpus {
        let own = topology.inherited_cpus();
        let text = match &self.binding {
            Binding::Inherited => return CommonCpus::Known(own.clone()),
            Binding::Unspecified => return CommonCpus::OfLauncher,
            Binding::CpuSet(level, list) => {
                let cpus = by_index(topology, *level, list)
                    .filter(|cpus| own.is_subset(cpus) || !topology.is_bound(own));
                return cpus.map_or(CommonCpus::Unknown, CommonCpus::Known);
            }
            Binding::Slurm(text) => text,
        };
        let Some(masks) = self.slurm_masks(text, topology) else {
            return CommonCpus::Known(own.clone());
        };
        // If the list is wrong about this rank's affinity, it may be wrong about the other ranks
        // too.
        if masks.get(self.local_rank as usize) == Some(own) {
            CommonCpus::Known(masks.iter().collect())
        } else {
            CommonCpus::Unknown
        }
    }

    /// The CPUs that the launcher says it has bound this rank to.
    pub fn given_cpus(&self, topology: &Topology) -> Option<CpuSet> {
        let Binding::Slurm(text) = &self.binding else {
            return None;
        };
        let masks = self.slurm_masks(text, topology)?;
        masks.into_iter().nth(self.local_rank as usize)
    }

    /// Whether another rank of this host is bound to some of this one's CPUs, if the launcher says.
    pub fn overlaps_another(&self, topology: &Topology) -> Option<bool> {
        let Binding::Slurm(text) = &self.binding else {
            return None;
        };
        let masks = self.slurm_masks(text, topology)?;
        let own = masks.get(self.local_rank as usize)?;
        Some(masks.iter().filter(|mask| !mask.is_disjoint(own)).count() > 1)
    }

    /// Each local rank's CPUs according to `text`, the value of `SLURM_CPU_BIND`. The list is empty
    /// for a binding such as `cores`, which names no CPUs, and `None` if the ranks are unbound.
    fn slurm_masks(&self, text: &str, topology: &Topology) -> Option<Vec<CpuSet>> {
        let (tasks, allowed) = (self.local_tasks.get().into(), topology.allowed_cpus());
        let flag = "SLURM_CPU_BIND";
        let list = match CpuBind::parse(Value { flag, text }) {
            Ok(None | Some(CpuBind::None)) => return None,
            Ok(Some(bind)) => bind.list(topology, allowed, tasks),
            Err(_) => None,
        };
        let masks = list.iter().flatten().cycle().take(tasks);
        Some(masks.map(|mask| mask & allowed).collect())
    }
}

impl Binding {
    pub(super) fn of(launcher: Launcher, variable: Lookup) -> Self {
        let hwloc = |name| variable(&format!("OMPI_MCA_hwloc_base_{name}"));
        match launcher {
            Launcher::Slurm => {
                let list = || variable("SLURM_CPU_BIND_LIST").unwrap_or_default();
                let in_parts = variable("SLURM_CPU_BIND_TYPE").map(|kind| kind + &list());
                in_parts
                    .or_else(|| variable("SLURM_CPU_BIND"))
                    .map_or(Self::Inherited, Self::Slurm)
            }
            // A script or an unknown launcher has set `LOCAL_RANK`. The manual asks it to bind
            // nothing.
            Launcher::Torchrun if !torch::is_torchrun(variable) => Self::Inherited,
            Launcher::OpenMpi => {
                let threads =
                    hwloc("use_hwthreads_as_cpus").is_some_and(|on| on != "0" && on != "false");
                let level = if threads { Level::Thread } else { Level::Core };
                let list = hwloc("cpu_list").or_else(|| hwloc("cpu_set"));
                list.map_or(Self::Unspecified, |list| Self::CpuSet(level, list))
            }
            _ => Self::Unspecified,
        }
    }
}

/// The CPUs of the domains with the listed logical indexes. The indexes count only domains that the
/// cgroup allows.
fn by_index(topology: &Topology, level: Level, list: &str) -> Option<CpuSet> {
    let permitted = topology
        .domains(level)
        .iter()
        .map(|domain| &domain.cpus & topology.allowed_cpus());
    let domains: Vec<CpuSet> = permitted.filter(|cpus| !cpus.is_empty()).collect();
    let indexes: CpuSet = list.parse().ok()?;
    indexes
        .iter()
        .map(|CpuId(index)| domains.get(index as usize))
        .collect()
}
