//! Finds the CPUs that all ranks of a host share out, whatever the launcher bound each to.

use pinfold_backend::Backend;
use pinfold_launchers::{CommonCpus, Rank};
use pinfold_topo_model::{CpuSet, Topology};

use super::launched::Launched;
use super::launcher::launcher_of;
use super::{Error, Note};

impl Launched<'_> {
    /// The machine with those CPUs as the inherited ones.
    pub(super) fn widen(&self, topology: Topology) -> Result<(Topology, Vec<Note>), Error> {
        let Some((rank, outer)) = self.ranks.split_first() else {
            return Ok((topology, Vec::new()));
        };
        let own = topology.inherited_cpus();
        let cpus =
            common_cpus(rank, &topology, self.backend).ok_or_else(|| Error::UnknownCpus {
                own: own.clone(),
                launcher: rank.launcher,
            })?;

        let crowds = |outer: &&Rank| {
            outer.local_tasks.get() > 1
                && common_cpus(outer, &topology, self.backend)
                    .is_none_or(|all| all.is_subset(&cpus))
        };
        let notes = Vec::from_iter(
            outer
                .first()
                .filter(crowds)
                .map(|outer| Note::NestedOverlap {
                    outer: outer.launcher,
                    tasks: outer.local_tasks.get(),
                    inner: rank.launcher,
                }),
        );

        if cpus == *own {
            return Ok((topology, notes));
        }
        let mut description = topology.description();
        description.inherited_cpus = Some(cpus);
        Ok((Topology::new(description)?, notes))
    }
}

fn common_cpus(rank: &Rank, topology: &Topology, backend: &dyn Backend) -> Option<CpuSet> {
    let own = topology.inherited_cpus();
    let found = match rank.common_cpus(topology) {
        CommonCpus::Known(cpus) => Some(cpus),
        CommonCpus::OfLauncher if backend.is_simulated() => Some(own.clone()),
        CommonCpus::OfLauncher => {
            launcher_of(rank).and_then(|launcher| backend.affinity(launcher).ok())
        }
        CommonCpus::Unknown => return (rank.local_tasks.get() == 1).then(|| own.clone()),
    };
    let needs_no_other = rank.local_tasks.get() == 1 || !topology.is_bound(own);
    found
        .filter(|cpus| !cpus.is_disjoint(topology.allowed_cpus()))
        .or_else(|| needs_no_other.then(|| own.clone()))
}
