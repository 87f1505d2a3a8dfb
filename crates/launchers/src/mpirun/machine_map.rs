//! Maps and binds ranks on one machine, one after another, to find the CPUs of each.

use std::ops::RangeInclusive;

use pinfold_topo_model::{CpuSet, Level};

use super::MapBy;
use super::bind::Binder;
use super::policy::Policy;
use crate::LaunchRefusal;
use crate::machine_view::{MachineView, ThreadRange};

/// One rank on the machine.
pub(super) struct MappedRank {
    /// The index of the object that it is mapped to.
    pub(super) object: usize,
    /// How many ranks were mapped there before it.
    pub(super) earlier_on_object: u32,
    pub(super) cpus: Option<CpuSet>,
}

/// The ranks that a machine would get, in the order of mapping. A host with *n* ranks has the first
/// *n*.
#[derive(Default)]
pub(super) struct MachineMap {
    pub(super) mapped: Vec<MappedRank>,
    /// The counts of ranks after which mapping by object moves on to the next host.
    pub(super) host_switches: Vec<u32>,
    /// Why one more rank cannot be bound. `None` if mapping would stop before it tried another.
    pub(super) failure: Option<LaunchRefusal>,
    /// How many ranks each object has so far.
    on_object: Vec<u32>,
}

impl MachineMap {
    /// Maps up to `limit` ranks.
    pub(super) fn new(policy: &Policy, view: &MachineView, limit: usize) -> Self {
        let mut map = Self::default();
        let mut binder = Binder::new(policy, view);
        let objects = policy
            .object()
            .map_or_else(|| vec![view.whole()], |level| view.domains(level));
        map.on_object = vec![0; objects.len()];
        let outcome = match &policy.map_by {
            MapBy::Object(_) => map.by_object(policy, &mut binder, &objects, limit),
            &MapBy::Ppr(ranks, level) => map.by_ppr(
                policy,
                &mut binder,
                &objects,
                ranks as usize,
                level.is_some(),
                limit,
            ),
            MapBy::PeList(entries) => map.by_pe_list(policy, view, entries, limit),
            _ => (0..limit).try_for_each(|_| binder.bind(None).map(|cpus| map.push(0, cpus))),
        };
        map.failure = outcome.err();
        map
    }

    /// How many ranks mapping would put here. There is no limit if binding fails first, because
    /// mpirun then fails and does not move on to another host.
    pub(super) fn capacity(&self) -> u32 {
        if self.failure.is_some() {
            u32::MAX
        } else {
            self.mapped.len() as u32
        }
    }

    /// How many ranks a host that has `so_far` will have when mapping by object next moves on to
    /// another host.
    pub(super) fn next_host_switch(&self, so_far: u32) -> u32 {
        let next = self.host_switches.partition_point(|&count| count <= so_far);
        self.host_switches
            .get(next)
            .copied()
            .unwrap_or(self.capacity())
    }

    /// The first `count` ranks, or why the machine cannot take so many.
    pub(super) fn first(&self, count: usize) -> Result<&[MappedRank], LaunchRefusal> {
        let no_room = LaunchRefusal::NoRoom {
            tasks: count as u64,
            room: self.mapped.len() as u64,
            limit: "the slots of their host",
        };
        self.mapped
            .get(..count)
            .ok_or_else(|| self.failure.clone().unwrap_or(no_room))
    }

    fn push(&mut self, object: usize, cpus: Option<CpuSet>) {
        self.mapped.push(MappedRank {
            object,
            earlier_on_object: self.on_object[object],
            cpus,
        });
        self.on_object[object] += 1;
    }

    /// `--map-by OBJECT`: each pass gives one rank to every object that has room.
    fn by_object(
        &mut self,
        policy: &Policy,
        binder: &mut Binder,
        objects: &[ThreadRange],
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        loop {
            let before = self.mapped.len();
            for (index, object) in objects.iter().enumerate() {
                if self.mapped.len() == limit {
                    return Ok(());
                }
                if policy.flags.overload || binder.has_room(object, 1) {
                    self.push(index, binder.bind(Some(object))?);
                }
            }
            let mapped = self.mapped.len() - before;
            if mapped == 0 {
                return Ok(());
            }
            if mapped < objects.len() || policy.flags.span {
                self.host_switches.push(self.mapped.len() as u32);
            }
        }
    }

    /// `--map-by ppr`: gives each object its `ranks` at once. `has_objects` is false for
    /// `ppr:N:node`.
    fn by_ppr(
        &mut self,
        policy: &Policy,
        binder: &mut Binder,
        objects: &[ThreadRange],
        ranks: usize,
        has_objects: bool,
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        for (index, object) in objects.iter().enumerate() {
            if policy.flags.overload || policy.bind_to.is_none() || binder.has_room(object, ranks) {
                for _ in 0..ranks.min(limit - self.mapped.len()) {
                    self.push(index, binder.bind(Some(object).filter(|_| has_objects))?);
                }
            }
        }
        Ok(())
    }

    /// `--map-by pe-list`: every rank gets all the listed CPUs, or with `ORDERED` one entry each.
    fn by_pe_list(
        &mut self,
        policy: &Policy,
        view: &MachineView,
        entries: &[RangeInclusive<u32>],
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        let flags = policy.flags;
        let level = if flags.ordered {
            policy.bind_to.unwrap_or(policy.cpu_level)
        } else {
            policy.cpu_level
        };
        let units = view.domains(level);
        if flags.ordered {
            for entry in entries.iter().take(limit) {
                self.push(
                    0,
                    Some(view.cpus(object_at(&units, level, *entry.start())?)),
                );
            }
            return Ok(());
        }

        // Listed CPUs that the machine lacks are ignored. It is an error if it lacks them all.
        let listed = |index: &u32| entries.iter().any(|entry| entry.contains(index));
        let threads: Vec<usize> = (0..)
            .zip(&units)
            .filter(|(index, _)| listed(index))
            .flat_map(|(_, unit)| unit.clone())
            .collect();
        if let ([], [first, ..]) = (&threads[..], entries) {
            object_at(&units, level, *first.start())?;
        }
        if !view
            .packages
            .iter()
            .any(|package| threads.iter().all(|thread| package.contains(thread)))
        {
            return Err(LaunchRefusal::AcrossPackages { local_rank: 0 });
        }
        let cpus = view.cpus(threads);
        let unlimited = flags.oversubscribe && flags.bind_to.is_none();
        let mut ranks = if unlimited {
            limit
        } else {
            limit.min(entries.len())
        };
        if flags.bind_to.is_some() && !flags.overload {
            ranks = ranks.min((0..).take(units.len()).filter(listed).count());
        }
        for _ in 0..ranks {
            self.push(0, Some(cpus.clone()));
        }
        Ok(())
    }
}

/// The object of a level with this logical index.
pub(super) fn object_at(
    units: &[ThreadRange],
    level: Level,
    index: u32,
) -> Result<ThreadRange, LaunchRefusal> {
    units
        .get(index as usize)
        .cloned()
        .ok_or(LaunchRefusal::NoSuchIndex {
            level,
            index,
            count: units.len(),
        })
}
