//! Accounts for the `millicpus` of fractional jobs.
//!
//! Each job can run only on the CPUs of its scope, and scopes may overlap in any way. Whether the
//! pool is large enough is therefore a maximum flow between CPUs and requests.

use std::collections::HashMap;

use pinfold_topo_model::{CpuId, CpuSet};

use crate::JobSpec;
use crate::solve::flow::Flow;

const PER_CPU: u64 = JobSpec::MILLICPUS_PER_CPU as u64;

/// The requested millicpus, summed by scope. No result depends on the map's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MillicpuRequests(HashMap<CpuSet, u64>);

/// The result of serving the requests from a pool as far as possible.
struct Served {
    /// The pool, split so that each part is entirely inside or outside every scope. The parts are
    /// the flow's sources.
    parts: Vec<CpuSet>,
    flow: Flow,
    missing: u64,
}

impl MillicpuRequests {
    /// How many different sets of CPUs have requests.
    pub(super) fn scopes(&self) -> usize {
        self.0.len()
    }

    pub(super) fn add(&mut self, scope: &CpuSet, millicpus: u64) {
        if millicpus > 0 {
            let sum = self.0.entry(scope.clone()).or_default();
            *sum = sum.saturating_add(millicpus);
        }
    }

    pub(super) fn remove(&mut self, scope: &CpuSet, millicpus: u64) {
        let sum = self.0.remove(scope).unwrap_or(0);
        self.add(scope, sum.saturating_sub(millicpus));
    }

    /// How much of the requests a pool cannot serve.
    pub(super) fn missing(&self, pool: &CpuSet) -> u64 {
        self.serve(pool, pool).missing
    }

    /// The most that one more job could ask of `cpus`, which are a part of `pool`.
    pub(super) fn left(&self, pool: &CpuSet, cpus: &CpuSet) -> u64 {
        let all = cpus.len() as u64 * PER_CPU;
        if self.0.is_empty() {
            return all;
        }
        let mut served = self.serve(pool, cpus);
        all - served.claim(cpus, all)
    }

    /// The `candidates` that the requests cannot do without. It greedily gives up each CPU that it
    /// can: those with the lowest `rank` first, and of those the ones in the fewest scopes.
    pub(super) fn needed<R: Ord>(
        &self,
        pool: &CpuSet,
        candidates: impl Iterator<Item = CpuId>,
        rank: impl Fn(CpuId) -> R,
    ) -> CpuSet {
        let Served {
            parts, mut flow, ..
        } = self.serve(pool, pool);
        let scopes = |part: &CpuSet| self.0.keys().filter(|&scope| part.is_subset(scope)).count();
        let scopes = Vec::from_iter(parts.iter().map(scopes));
        let with_part = |cpu| Some((cpu, parts.iter().position(|part| part.contains(cpu))?));
        let mut candidates = Vec::from_iter(candidates.filter_map(with_part));
        candidates.sort_by_cached_key(|&(cpu, part)| (rank(cpu), scopes[part]));

        let mut exhausted = vec![false; parts.len()];
        let is_needed = |&(_, part): &(CpuId, usize)| {
            let claims = flow.len();
            if !exhausted[part] && flow.claim(&[part], PER_CPU) > 0 {
                flow.truncate(claims);
                exhausted[part] = true;
            }
            exhausted[part]
        };
        let needed = candidates.into_iter().filter(is_needed);
        needed.map(|(cpu, _)| cpu).collect()
    }

    /// Serves all requests from `pool`. The parts are also split along `extra`, so that the caller
    /// can add a claim on it.
    fn serve(&self, pool: &CpuSet, extra: &CpuSet) -> Served {
        let mut parts = vec![pool.clone()];
        for scope in self.0.keys().chain([extra]) {
            for index in 0..parts.len() {
                if !parts[index].is_subset(scope) && !parts[index].is_disjoint(scope) {
                    parts.push(&parts[index] - scope);
                    parts[index] &= scope;
                }
            }
        }
        let supply = parts.iter().map(|part| part.len() as u64 * PER_CPU);
        let mut served = Served {
            flow: Flow::new(supply.collect()),
            parts,
            missing: 0,
        };
        for (scope, &millicpus) in &self.0 {
            served.missing = served
                .missing
                .saturating_add(served.claim(scope, millicpus));
        }
        served
    }
}

impl Served {
    /// Adds a request, and returns how much of it cannot be served.
    fn claim(&mut self, scope: &CpuSet, millicpus: u64) -> u64 {
        let parts = (0..self.parts.len()).filter(|&part| self.parts[part].is_subset(scope));
        self.flow.claim(&Vec::from_iter(parts), millicpus)
    }
}
