//! Binds ranks on one host, each to CPUs that those before it have left free.

use pinfold_topo_model::{CpuSet, Level};

use super::MapBy;
use super::policy::Policy;
use crate::LaunchRefusal;
use crate::shape::{Shape, Span};

pub(super) struct Binder<'a> {
    policy: &'a Policy<'a>,
    shape: &'a Shape<'a>,
    /// The objects of the binding level.
    targets: Vec<Span>,
    /// By thread.
    free: Vec<bool>,
    bound: usize,
}

impl<'a> Binder<'a> {
    pub(super) fn new(policy: &'a Policy<'a>, shape: &'a Shape<'a>) -> Self {
        let targets = policy
            .bind_to
            .map(|level| shape.spans(level))
            .unwrap_or_default();
        Self {
            policy,
            shape,
            targets,
            free: vec![true; shape.threads.len()],
            bound: 0,
        }
    }

    /// Whether an object has free CPUs for so many ranks.
    pub(super) fn has_room(&self, object: &Span, ranks: usize) -> bool {
        let unit = match (self.policy.bind_to, &self.policy.map_by) {
            (_, MapBy::Ppr(..))
                if self.policy.cpu == Level::Thread && self.policy.cpus_per_rank == 1 =>
            {
                Level::Thread
            }
            (Some(level), _) if level <= Level::Core => level,
            _ => self.policy.cpu,
        };
        self.free_units(unit, object.clone())
            .nth(ranks * self.policy.cpus_per_rank - 1)
            .is_some()
    }

    /// Binds a rank that is mapped to an object, or to the whole host.
    pub(super) fn bind(&mut self, object: Option<&Span>) -> Result<Option<CpuSet>, LaunchRefusal> {
        if self.policy.bind_to.is_none() {
            return Ok(None);
        }
        let cpus = match (self.policy.cpus_per_rank, object) {
            (1, _) => self.bind_to_one(object.unwrap_or(&self.shape.whole()))?,
            (_, Some(object)) => self.bind_to_several(object)?,
            (_, None) => {
                let roomy = |package: &&Span| {
                    self.free_targets(package).count() >= self.policy.cpus_per_rank
                };
                let package = self.shape.packages.iter().find(roomy);
                self.bind_to_several(package.ok_or(LaunchRefusal::AcrossPackages {
                    local_rank: self.bound,
                })?)?
            }
        };
        self.bound += 1;
        Ok(Some(cpus))
    }

    /// The rank gets a whole target and uses up one CPU of it.
    fn bind_to_one(&mut self, object: &Span) -> Result<CpuSet, LaunchRefusal> {
        let with_cpu = |target: &Span| {
            let common = target.start.max(object.start)..target.end.min(object.end);
            Some((
                target.clone(),
                self.free_units(self.policy.cpu, common).next()?,
            ))
        };
        let found = self.targets_around(object).iter().find_map(with_cpu);
        let (target, cpu) = found.ok_or_else(|| self.exhausted())?;
        self.free[cpu].fill(false);
        if self.policy.flags.overload && !self.free.contains(&true) {
            self.free.fill(true);
        }
        Ok(self.shape.cpus(target))
    }

    fn bind_to_several(&mut self, object: &Span) -> Result<CpuSet, LaunchRefusal> {
        let threads: Vec<usize> = self
            .free_targets(object)
            .take(self.policy.cpus_per_rank)
            .flatten()
            .collect();
        if threads.is_empty() {
            return Err(self.exhausted());
        }
        threads.iter().for_each(|&thread| self.free[thread] = false);
        Ok(self.shape.cpus(threads))
    }

    fn targets_around(&self, object: &Span) -> &[Span] {
        let first = self
            .targets
            .partition_point(|target| target.end <= object.start);
        &self.targets[first
            ..self
                .targets
                .partition_point(|target| target.start < object.end)]
    }

    fn free_targets(&self, object: &Span) -> impl Iterator<Item = Span> {
        let inside = move |target: &&Span| object.start <= target.start && target.end <= object.end;
        self.targets_around(object)
            .iter()
            .filter(inside)
            .filter(|target| self.is_free(target))
            .cloned()
    }

    /// The wholly free threads or cores inside a span.
    fn free_units(&self, unit: Level, span: Span) -> impl Iterator<Item = Span> {
        let end = span.end;
        let starting_at = move |thread: usize| match unit {
            Level::Thread => Some(thread..thread + 1),
            _ => Some(self.shape.cores[self.shape.core_of[thread]].clone())
                .filter(|core| core.start == thread && core.end <= end),
        };
        span.filter(|&thread| self.free[thread])
            .filter_map(starting_at)
            .filter(|unit| self.is_free(unit))
    }

    fn is_free(&self, span: &Span) -> bool {
        !self.free[span.clone()].contains(&false)
    }

    fn exhausted(&self) -> LaunchRefusal {
        let hint = if self.policy.bind_to == Some(Level::Thread) && self.policy.cpu == Level::Core {
            "binding to hardware threads needs --use-hwthread-cpus or the HWTCPUS qualifier"
        } else {
            "use fewer ranks, a larger object to map by, or --bind-to none"
        };
        LaunchRefusal::NoFreeCpu {
            local_rank: self.bound,
            hint,
        }
    }
}
