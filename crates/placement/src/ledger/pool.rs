//! The pool: the CPUs that no job holds, and the shared jobs that run on them.

use std::collections::BTreeMap;

use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, Level, Topology};

use super::{Before, Grant, Hold, Holdings, Ledger, LedgerError, suggesting};
use crate::solve::nodes::Nearest;
use crate::{DeviceId, JobSpec, MemoryPolicy, Note, Reason};

/// How often a newcomer tries another place before it is left only what shared jobs can surely spare.
const MOST_RETRIES: usize = 8;

/// A job that holds no CPUs, and takes turns on the pool with every other shared job. With
/// `millicpus` each of its tasks runs on all of the pool in its scope; without, they share that out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedJob {
    /// Where it is now. Its memory is counted where it was when the job joined.
    pub grant: Grant,
    /// The CPUs that it may ever run on.
    pub scope: CpuSet,
    /// If not, all of its CPUs stay in the pool.
    pub movable: bool,
}

impl Ledger {
    /// Enters a job without a size or devices as a shared job. From now on no newcomer gets the
    /// last core of one of its tasks. With bound memory, arenas, banks or roles it is not movable.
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
        let grant = suggesting(job, |job, any_fit| {
            Grant::solve(topology, job, &self.held, &Before::default(), any_fit)
        })?;
        Ok(self.insert_shared(name, SharedJob::new(topology, grant)))
    }

    /// Enters a shared job that joined earlier, and was kept elsewhere.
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

    /// Shares out the pool anew, and names the shared jobs whose tasks must now be moved. Call it
    /// after grants have come or gone, or the machine has changed.
    pub fn reshare(&mut self, topology: &Topology) -> Vec<String> {
        let mut moved = Vec::new();
        for name in Vec::from_iter(self.shared.keys().cloned()) {
            let Some(mut job) = self.shared.remove(&name) else {
                continue;
            };
            self.held.remove_shared(&job);
            if job.movable && job.follow(topology, &self.held) {
                moved.push(name.clone());
            }
            self.insert_shared(&name, job);
        }
        moved
    }

    /// The CPUs that a job could get on the empty machine.
    #[doc(hidden)]
    pub fn reach(topology: &Topology, job: &JobSpec) -> CpuSet {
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

    /// Counts a grant as held without naming or judging it, so it may overlap others or exceed the
    /// machine. Like the fence of `inside`, it is not stored.
    #[doc(hidden)]
    pub fn count(&mut self, grant: &Grant) {
        self.held.add(grant);
    }

    /// Keeps CPUs and devices from every job that is planned from now on. This is not stored.
    #[doc(hidden)]
    pub fn set_aside(&mut self, cpus: &CpuSet, devices: &[DeviceId]) {
        self.held.cpus |= cpus;
        self.held
            .devices
            .extend(devices.iter().map(|&id| (id, Hold::Alone)));
    }

    /// Has `solve` place a job that will hold its CPUs, and leave shared jobs what they need.
    pub(super) fn beside_pool(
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
        let reach = Self::reach(topology, job);
        let best = match solve(&self.held) {
            Ok(best) => best,
            // The refusal is to say how many CPUs the job could really have.
            Err(Reason::TooFewCpus { .. }) => return without(&self.kept(topology, &reach)),
            Err(reason) => return Err(reason),
        };
        let kept = self.kept_beside(topology, &CpuSet::new(), &best.cpus, &reach);
        if kept.is_disjoint(&best.cpus) {
            return Ok(best);
        }
        // Keeping all of those at once could spoil the next best place too, as when the job needs
        // a whole node. So it first goes without only the CPUs that it has asked for in vain.
        let mut denied = &kept & &best.cpus;
        for _ in 0..self.held.requests.scopes().min(MOST_RETRIES) {
            let Ok(next) = without(&denied) else { break };
            let contested = &self.kept_beside(topology, &denied, &next.cpus, &reach) & &next.cpus;
            if contested.is_empty() {
                return Ok(next);
            }
            denied |= &contested;
        }
        without(&kept)
    }

    /// CPUs that meet every shared job's need, with as few as can be of those that are `wanted`.
    #[doc(hidden)]
    pub fn kept(&self, topology: &Topology, wanted: &CpuSet) -> CpuSet {
        self.kept_beside(topology, &CpuSet::new(), wanted, wanted)
    }

    /// The same if the `settled` ones stay anyway, with few in the newcomer's `reach` too.
    fn kept_beside(
        &self,
        topology: &Topology,
        settled: &CpuSet,
        wanted: &CpuSet,
        reach: &CpuSet,
    ) -> CpuSet {
        let mut kept = settled.clone();
        let fixed = self.shared.values().filter(|job| !job.movable);
        fixed.for_each(|job| kept |= &job.grant.cpus);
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

        let pool = self.held.pool(topology);
        let open = &pool - &kept;
        let rank = |cpu| {
            let core = topology.domain_of(Level::Core, cpu);
            let split = core.is_some_and(|core| !core.cpus.is_subset(&open));
            (!wanted.contains(cpu), !reach.contains(cpu), split)
        };
        let in_order = topology.order().iter().copied();
        let in_order = in_order.filter(|&cpu| open.contains(cpu));
        &kept | &self.held.requests.needed(&pool, in_order, rank)
    }
}

impl SharedJob {
    pub(super) fn new(topology: &Topology, grant: Grant) -> Self {
        let (job, notes) = (&grant.plan.job, &grant.plan.notes);
        let mut scope = Ledger::reach(topology, job);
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
        // A fractional job can always give up CPUs. It only must not get some far from its memory.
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
    pub(super) fn range(&self) -> &CpuSet {
        if self.movable {
            &self.scope
        } else {
            &self.grant.cpus
        }
    }

    /// Moves its tasks to what is not `held`, and says whether any has moved.
    fn follow(&mut self, topology: &Topology, held: &Holdings) -> bool {
        match self.grant.is_fractional() {
            true => self.run_on(topology, &self.scope & &held.pool(topology)),
            false => self.share_out(topology, held),
        }
    }

    fn run_on(&mut self, topology: &Topology, cpus: CpuSet) -> bool {
        if cpus.is_empty() || cpus == self.grant.cpus {
            return false;
        }
        let nodes = Nearest::new(topology, None).to_cpus(&cpus).into_owned();
        for task in &mut self.grant.plan.tasks {
            task.cpus = Some(cpus.clone());
            if !task.memory.policy.takes_nodes() {
                task.memory.nodes.clone_from(&nodes);
            }
        }
        (self.grant.cpus, self.grant.plan.resized) = (cpus, true);
        true
    }

    fn share_out(&mut self, topology: &Topology, held: &Holdings) -> bool {
        let mut job = self.grant.plan.job.clone();
        (job.within, job.reserve) = (Some((&self.scope & topology.allowed_cpus()).into()), None);
        let solve = |job: &JobSpec| Grant::solve(topology, job, held, &Before::default(), false);
        // It already runs, so any CPUs of the pool are better than those of another job.
        let anyhow = |_| {
            let mut job = job.clone();
            (job.memory, job.huge_memory, job.huge_page_size) = (None, None, None);
            (job.oversubscribe, job.best_effort, job.whole_cores) = (true, true, false);
            solve(&job)
        };
        let Ok(new) = solve(&job).or_else(anyhow) else {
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

/// The cores that `cpus` touch, each whole. Where there are none, each thread is its own.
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
