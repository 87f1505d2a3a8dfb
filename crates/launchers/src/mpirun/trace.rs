//! What the first, second and further ranks that are mapped to one machine get.

use std::ops::RangeInclusive;

use pinfold_topo_model::{CpuSet, Level};

use super::MapBy;
use super::bind::Binder;
use super::policy::Policy;
use crate::LaunchRefusal;
use crate::shape::{Shape, Span};

/// One rank, in the order of mapping.
pub(super) struct Pick {
    /// The index of the object that it is mapped to.
    pub(super) object: usize,
    /// How many ranks were mapped there before it.
    pub(super) earlier_on_object: u32,
    pub(super) cpus: Option<CpuSet>,
}

#[derive(Default)]
pub(super) struct Trace {
    pub(super) picks: Vec<Pick>,
    /// The counts of ranks after which mapping by object moves on to the next host.
    pub(super) pauses: Vec<u32>,
    /// Why one more rank cannot be bound. Without it, mapping would not put one more here.
    pub(super) failure: Option<LaunchRefusal>,
    on_object: Vec<u32>,
}

impl Trace {
    /// Follows up to `limit` ranks.
    pub(super) fn new(policy: &Policy, shape: &Shape, limit: usize) -> Self {
        let mut trace = Self::default();
        let mut binder = Binder::new(policy, shape);
        let objects = policy
            .object()
            .map_or_else(|| vec![shape.whole()], |level| shape.spans(level));
        trace.on_object = vec![0; objects.len()];
        let outcome = match &policy.map_by {
            MapBy::Object(_) => trace.sweep(policy, &mut binder, &objects, limit),
            &MapBy::Ppr(ranks, level) => trace.per_object(
                policy,
                &mut binder,
                &objects,
                ranks as usize,
                level.is_some(),
                limit,
            ),
            MapBy::PeList(entries) => trace.by_list(policy, shape, entries, limit),
            _ => (0..limit).try_for_each(|_| binder.bind(None).map(|cpus| trace.push(0, cpus))),
        };
        trace.failure = outcome.err();
        trace
    }

    /// How many ranks mapping would put here, even if the last cannot be bound.
    pub(super) fn room(&self) -> u32 {
        if self.failure.is_some() {
            u32::MAX
        } else {
            self.picks.len() as u32
        }
    }

    pub(super) fn first(&self, count: usize) -> Result<&[Pick], LaunchRefusal> {
        let no_room = LaunchRefusal::NoRoom {
            tasks: count as u64,
            room: self.picks.len() as u64,
            limit: "the slots of their host",
        };
        self.picks
            .get(..count)
            .ok_or_else(|| self.failure.clone().unwrap_or(no_room))
    }

    fn push(&mut self, object: usize, cpus: Option<CpuSet>) {
        self.picks.push(Pick {
            object,
            earlier_on_object: self.on_object[object],
            cpus,
        });
        self.on_object[object] += 1;
    }

    fn sweep(
        &mut self,
        policy: &Policy,
        binder: &mut Binder,
        objects: &[Span],
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        loop {
            let before = self.picks.len();
            for (index, object) in objects.iter().enumerate() {
                if self.picks.len() == limit {
                    return Ok(());
                }
                if policy.flags.overload || binder.has_room(object, 1) {
                    self.push(index, binder.bind(Some(object))?);
                }
            }
            let mapped = self.picks.len() - before;
            if mapped == 0 {
                return Ok(());
            }
            if mapped < objects.len() || policy.flags.span {
                self.pauses.push(self.picks.len() as u32);
            }
        }
    }

    fn per_object(
        &mut self,
        policy: &Policy,
        binder: &mut Binder,
        objects: &[Span],
        ranks: usize,
        are_parts: bool,
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        for (index, object) in objects.iter().enumerate() {
            if policy.flags.overload || policy.bind_to.is_none() || binder.has_room(object, ranks) {
                for _ in 0..ranks.min(limit - self.picks.len()) {
                    self.push(index, binder.bind(Some(object).filter(|_| are_parts))?);
                }
            }
        }
        Ok(())
    }

    fn by_list(
        &mut self,
        policy: &Policy,
        shape: &Shape,
        entries: &[RangeInclusive<u32>],
        limit: usize,
    ) -> Result<(), LaunchRefusal> {
        let flags = policy.flags;
        let level = if flags.ordered {
            policy.bind_to.unwrap_or(policy.cpu)
        } else {
            policy.cpu
        };
        let units = shape.spans(level);
        if flags.ordered {
            for entry in entries.iter().take(limit) {
                self.push(0, Some(shape.cpus(unit(&units, level, *entry.start())?)));
            }
            return Ok(());
        }

        // CPUs that are not there are passed over, unless all are.
        let listed = |index: &u32| entries.iter().any(|entry| entry.contains(index));
        let threads: Vec<usize> = (0..)
            .zip(&units)
            .filter(|(index, _)| listed(index))
            .flat_map(|(_, unit)| unit.clone())
            .collect();
        if let ([], [first, ..]) = (&threads[..], entries) {
            unit(&units, level, *first.start())?;
        }
        if !shape
            .packages
            .iter()
            .any(|package| threads.iter().all(|thread| package.contains(thread)))
        {
            return Err(LaunchRefusal::AcrossPackages { local_rank: 0 });
        }
        let cpus = shape.cpus(threads);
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
pub(super) fn unit(units: &[Span], level: Level, index: u32) -> Result<Span, LaunchRefusal> {
    units
        .get(index as usize)
        .cloned()
        .ok_or(LaunchRefusal::NoSuchIndex {
            level,
            index,
            count: units.len(),
        })
}
