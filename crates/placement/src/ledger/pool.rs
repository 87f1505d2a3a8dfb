//! Shared jobs, and the *pool* that they run on: the CPUs that no job holds.
//!
//! A shared job holds no CPUs, but it must never be left without any. So this file also works out
//! which CPUs to keep from a new exclusive job.

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::{Grant, Hold, Holdings, Ledger, LedgerError, Previous, with_suggestions};
use crate::solve::memory_policy::NearestNodes;
use crate::{DeviceId, JobSpec, MemoryPolicy, Note, Reason};

/// How many times a new job is solved again with only the conflicting CPUs withheld. After that,
/// all the CPUs that are kept for shared jobs are withheld at once.
const MAX_RETRIES: usize = 8;

/// A job that holds no CPUs. It runs on the pool, the CPUs that no job holds, together with all
/// other shared jobs. With `millicpus`, each of its tasks runs on all pool CPUs in its scope.
/// Without, its tasks divide those CPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedJob {
    /// Its current placement. Its memory stays charged to the nodes that it had when it joined.
    pub grant: Grant,
    /// The CPUs that it may ever run on.
    pub scope: CpuSet,
    /// Whether it can be moved to other CPUs. If not, no job is granted any of its CPUs.
    pub movable: bool,
}

impl Ledger {
    /// Adds a job without a size or devices as a shared job. Later jobs always leave it a core for
    /// each task. It is not movable if it has bound memory, arenas, banks or roles.
    ///
    /// # Errors
    /// If the name is taken, the job has a size, or the pool or the memory is too small.
    pub fn join(
        &mut self,
        topology: &Topology,
        name: &str,
        job: &JobSpec,
    ) -> Result<&SharedJob, LedgerError> {
        self.require_unused(name)?;
        if job.size().is_some() {
            return Err(LedgerError::HasSize(name.to_owned()));
        }
        let grant = with_suggestions(job, |job, any_fit| {
            Grant::solve(topology, job, &self.held, &Previous::default(), any_fit)
        })?;
        Ok(self.insert_shared(name, SharedJob::new(topology, grant)))
    }

    /// Records a shared job that joined earlier and was stored elsewhere.
    ///
    /// # Errors
    /// If the name is taken.
    pub fn rejoin(&mut self, name: &str, job: SharedJob) -> Result<&SharedJob, LedgerError> {
        self.require_unused(name)?;
        Ok(self.insert_shared(name, job))
    }

    /// Each shared job, by name.
    pub fn shared(&self) -> &BTreeMap<String, SharedJob> {
        &self.shared
    }

    /// Places the shared jobs again on the current pool, and returns the names of those whose tasks
    /// must now be moved. Call it after any grant or the machine has changed.
    pub fn reshare(&mut self, topology: &Topology) -> Vec<String> {
        let mut moved = Vec::new();
        for name in Vec::from_iter(self.shared.keys().cloned()) {
            let Some(mut job) = self.shared.remove(&name) else {
                continue;
            };
            self.held.remove_shared(&job);
            if job.movable && job.move_to_pool(topology, &self.held) {
                moved.push(name.clone());
            }
            self.insert_shared(&name, job);
        }
        moved
    }

    /// The CPUs that a job could get on the empty machine.
    #[doc(hidden)]
    pub fn usable_cpus(topology: &Topology, job: &JobSpec) -> CpuSet {
        let permitted = Self::permitted(topology, job);
        let listed = job
            .cpu_list
            .iter()
            .flat_map(|entry| entry.resolve(topology));
        match listed.reduce(|all, cpus| &all | &cpus) {
            Some(listed) => &permitted & &listed,
            None => permitted,
        }
    }

    /// Counts a grant as held, without a name or any check. It may overlap others or exceed the
    /// machine. This is not serialized.
    #[doc(hidden)]
    pub fn count_as_held(&mut self, grant: &Grant) {
        self.held.add(grant);
    }

    /// Withholds CPUs and devices from every later job. This is not serialized.
    #[doc(hidden)]
    pub fn withhold(&mut self, cpus: &CpuSet, devices: &[DeviceId]) {
        self.held.cpus |= cpus;
        self.held
            .devices
            .extend(devices.iter().map(|&id| (id, Hold::Exclusive)));
    }

    /// Places an exclusive job with `solve`, so that the shared jobs keep the CPUs that they need.
    pub(super) fn place_around_shared_jobs(
        &self,
        topology: &Topology,
        job: &JobSpec,
        solve: impl Fn(&Holdings) -> Result<Grant, Reason>,
    ) -> Result<Grant, Reason> {
        let without = |kept: &CpuSet| {
            let mut held = self.held.clone();
            held.kept = kept - &held.cpus;
            held.cpus |= kept;
            solve(&held)
        };
        let usable = Self::usable_cpus(topology, job);
        let best = match solve(&self.held) {
            Ok(best) => best,
            // Solve again without the shared jobs' CPUs, so that the refusal has the true count.
            Err(Reason::TooFewCpus { .. }) => {
                return without(&self.kept_for_shared_jobs(topology, &usable));
            }
            Err(reason) => return Err(reason),
        };
        let kept = self.kept_including(topology, &CpuSet::new(), &best.cpus, &usable);
        if kept.is_disjoint(&best.cpus) {
            return Ok(best);
        }
        // Withholding all of `kept` at once could also rule out the next best place, as when the
        // job needs a whole node. So first withhold only the CPUs that were in conflict.
        let mut denied = &kept & &best.cpus;
        for _ in 0..self.held.requests.scopes().min(MAX_RETRIES) {
            let Ok(next) = without(&denied) else { break };
            let conflicts =
                &self.kept_including(topology, &denied, &next.cpus, &usable) & &next.cpus;
            if conflicts.is_empty() {
                return Ok(next);
            }
            denied |= &conflicts;
        }
        without(&kept)
    }

    /// A set of CPUs that is enough for all shared jobs, and has as few of `wanted` as possible.
    #[doc(hidden)]
    pub fn kept_for_shared_jobs(&self, topology: &Topology, wanted: &CpuSet) -> CpuSet {
        self.kept_including(topology, &CpuSet::new(), wanted, wanted)
    }

    /// As [`kept_for_shared_jobs`](Self::kept_for_shared_jobs), but the result includes
    /// `already_kept`. `usable` is all the CPUs that the new job could use. Fractional jobs keep
    /// CPUs outside it if they can, then CPUs in it, and `wanted` ones last.
    fn kept_including(
        &self,
        topology: &Topology,
        already_kept: &CpuSet,
        wanted: &CpuSet,
        usable: &CpuSet,
    ) -> CpuSet {
        let mut kept = already_kept.clone();
        let fixed = self.shared.values().filter(|job| !job.movable);
        fixed.for_each(|job| kept |= &job.grant.cpus);
        // A movable job without `millicpus` keeps one core for each task, but no more cores than it
        // has now.
        let needs_cores = |job: &&SharedJob| job.movable && !job.grant.is_fractional();
        for job in self.shared.values().filter(needs_cores) {
            let tasks = job.grant.plan.job.tasks.unwrap_or(1) as usize;
            let need = cores(topology, &job.grant.cpus).len().min(tasks);
            let mut free = cores(topology, &(&job.scope - &self.held.cpus));
            free.reverse();
            free.sort_by_key(|core| {
                let split = !core.is_disjoint(&self.held.cpus);
                (split, !core.is_subset(&kept), !core.is_disjoint(wanted))
            });
            free.into_iter().take(need).for_each(|core| kept |= core);
        }
        if self.held.requests.scopes() == 0 {
            return kept;
        }

        // Fractional jobs keep enough CPUs for their `millicpus`.
        let pool = self.held.pool(topology);
        let open = &pool - &kept;
        let rank = |cpu| {
            let core = topology.domain_of(Level::Core, cpu);
            let split = core.is_some_and(|core| !core.cpus.is_subset(&open));
            (!wanted.contains(cpu), !usable.contains(cpu), split)
        };
        let in_order = topology.order().iter().copied();
        let in_order = in_order.filter(|&cpu| open.contains(cpu));
        &kept | &self.held.requests.needed(&pool, in_order, rank)
    }
}

impl SharedJob {
    pub(super) fn new(topology: &Topology, grant: Grant) -> Self {
        let (job, notes) = (&grant.plan.job, &grant.plan.notes);
        let mut scope = Ledger::usable_cpus(topology, job);
        let preferred = job.prefer_one.filter(|_| grant.is_fractional());
        for level in job.require_one.into_iter().chain(preferred) {
            let home = grant
                .cpus
                .first()
                .and_then(|cpu| topology.domain_of(level, cpu));
            if let Some(home) = home.filter(|_| !notes.contains(&Note::NotInOne { level })) {
                scope &= &home.cpus;
            }
        }
        let bound = job.policy() == MemoryPolicy::Bind || !grant.plan.layouts.is_empty();
        // A fractional job with bound memory can still lose CPUs, but must not gain any, since
        // those could be far from its memory.
        if bound && grant.is_fractional() {
            scope &= &grant.cpus;
        }
        let movable = grant.is_fractional() || (!bound && job.roles.is_empty());
        Self {
            grant,
            scope,
            movable,
        }
    }

    /// The CPUs that can serve its `millicpus`.
    pub(super) fn usable_cpus(&self) -> &CpuSet {
        if self.movable {
            &self.scope
        } else {
            &self.grant.cpus
        }
    }

    /// Moves its tasks to the CPUs that are not `held`. Returns whether any task moved.
    fn move_to_pool(&mut self, topology: &Topology, held: &Holdings) -> bool {
        match self.grant.is_fractional() {
            true => self.run_on(topology, &self.scope & &held.pool(topology)),
            false => self.divide_pool(topology, held),
        }
    }

    fn run_on(&mut self, topology: &Topology, cpus: CpuSet) -> bool {
        if cpus.is_empty() || cpus == self.grant.cpus {
            return false;
        }
        let nodes = NearestNodes::new(topology, None)
            .to_cpus(&cpus)
            .into_owned();
        for task in &mut self.grant.plan.tasks {
            task.cpus = Some(cpus.clone());
            if !task.memory.policy.takes_nodes() {
                task.memory.nodes.clone_from(&nodes);
            }
        }
        (self.grant.cpus, self.grant.plan.resized) = (cpus, true);
        true
    }

    fn divide_pool(&mut self, topology: &Topology, held: &Holdings) -> bool {
        let mut job = self.grant.plan.job.clone();
        (job.within, job.reserve) = (Some((&self.scope & topology.allowed_cpus()).into()), None);
        let solve = |job: &JobSpec| Grant::solve(topology, job, held, &Previous::default(), false);
        // The job is already running, so it is better to drop its requirements than to leave it on
        // another job's CPUs.
        let relaxed = |_| {
            let mut job = job.clone();
            (job.memory, job.huge_memory, job.huge_page_size) = (None, None, None);
            (job.oversubscribe, job.best_effort, job.whole_cores) = (true, true, false);
            solve(&job)
        };
        let Ok(new) = solve(&job).or_else(relaxed) else {
            return false;
        };
        let mut moved = false;
        for (task, next) in self.grant.plan.tasks.iter_mut().zip(new.plan.tasks) {
            let now = task.cpus.as_ref().unwrap_or(&self.grant.cpus);
            let cpus = next.cpus.unwrap_or_else(|| new.cpus.clone());
            if cpus != *now {
                (task.cpus, moved) = (Some(cpus), true);
                if !task.memory.policy.takes_nodes() {
                    task.memory.nodes = next.memory.nodes;
                }
            }
        }
        self.grant.cpus = new.cpus;
        moved
    }
}

/// All the CPUs of each core that `cpus` touch. On a machine without cores, each thread counts as
/// one.
fn cores<'t>(topology: &'t Topology, cpus: &CpuSet) -> Vec<&'t CpuSet> {
    let core = |&cpu| {
        topology
            .domain_of(Level::Core, cpu)
            .or(topology.domain_of(Level::Thread, cpu))
    };
    let online = topology.order().iter().filter(|&&cpu| cpus.contains(cpu));
    let mut cores: Vec<_> = online.filter_map(core).map(|core| &core.cpus).collect();
    cores.dedup();
    cores
}
