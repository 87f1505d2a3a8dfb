//! The node's ledger, and how a container's request becomes a job of it.

use std::collections::BTreeMap;

use pinfold::explain::Warning;
use pinfold::job::{MemoryRequest, NodeChoice};
use pinfold::ledger::LedgerError;
use pinfold::machine::MemoryKind;
use pinfold::picture::{Ink, explanation_text, warning_text};
use pinfold::{CpuSet, Grant, JobSpec, Ledger, Level, MemoryPolicy, NodeSet, Topology};

use crate::request::Request;

/// A fractional job that stands for the shared containers, so that they always keep a CPU. That
/// their requests fit beside the grants is for the cluster's scheduler to see to.
const POOL: &str = "pool";

/// The cpuset of a container that has a grant.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cpuset {
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
}

pub(crate) struct Grants {
    pub(crate) machine: Topology,
    pub(crate) reserved: CpuSet,
    /// Lines for the log.
    pub(crate) news: Vec<String>,
    ledger: Ledger,
}

impl Grants {
    pub(crate) fn new(machine: &Topology, reserved: CpuSet) -> Self {
        let mut grants = Self {
            machine: unconfined(machine),
            reserved,
            news: Vec::new(),
            ledger: Ledger::default(),
        };
        grants.clear();
        grants
    }

    pub(crate) fn clear(&mut self) {
        self.ledger = Ledger::default();
        // An empty machine always has room for this.
        let pool = JobSpec::tasks(1).millicpus(1);
        _ = self.ledger.admit(&self.machine, POOL, &pool);
    }

    /// The CPUs of the shared containers.
    pub(crate) fn pool(&self) -> CpuSet {
        self.machine.inherited_cpus() - self.ledger.held_cpus()
    }

    /// The nodes that have memory, of GPUs or not.
    fn nodes(&self, of_gpus: bool) -> NodeSet {
        let nodes = self.machine.nodes().iter().filter(|node| node.has_memory());
        let nodes = nodes.filter(|node| (node.kind == Some(MemoryKind::Gpu)) == of_gpus);
        nodes.map(|node| node.id).collect()
    }

    pub(crate) fn all_nodes(&self) -> NodeSet {
        &self.nodes(false) | &self.nodes(true)
    }

    /// The CPUs that a grant keeps from others, with the threads that `smt` leaves idle.
    pub(crate) fn held(&self, name: &str) -> CpuSet {
        let grant = self.ledger.grant(name);
        grant.map(|grant| grant.cpus.clone()).unwrap_or_default()
    }

    /// Gives the CPUs that the grant held.
    pub(crate) fn release(&mut self, name: &str) -> CpuSet {
        let grant = self.ledger.release(name);
        grant.map(|grant| grant.cpus).unwrap_or_default()
    }

    /// Grants a request, out of the `vacated` CPUs if they will do.
    pub(crate) fn admit(
        &mut self,
        name: &str,
        request: &Request,
        vacated: &CpuSet,
    ) -> Result<Cpuset, String> {
        let vacated = match request.near.is_empty() {
            true => vacated.clone(),
            false => vacated & &request.near,
        };
        let jobs = self.choices(request, vacated)?;
        let fits = |job: &&JobSpec| self.ledger.fits(&self.machine, job);
        // The last and loosest choice also words the refusal.
        let (last, stricter) = jobs.split_last().ok_or("there is no way to place it")?;
        let job = stricter.iter().find(fits).unwrap_or(last);
        let admitted = self.ledger.admit(&self.machine, name, job).map(drop);
        admitted.map_err(|error| refusal_text(error, request))?;
        self.cpuset(name, request)
            .inspect_err(|_| _ = self.release(name))
    }

    /// Changes a grant and keeps all the CPUs that it can. After a refusal the old grant stands.
    pub(crate) fn resize(&mut self, name: &str, request: &Request) -> Result<Cpuset, String> {
        let old = self.ledger.grant(name).cloned().ok_or("it has no grant")?;
        let job = self.job(request)?;
        // The ledger by itself would move a running container to save an L3.
        let scopes = self.keeping(&old.cpus, request);
        let keeping = scopes.iter().flat_map(|scope| {
            let job = self.within(&job, scope);
            [spilling(&job), Some(job)].into_iter().rev().flatten()
        });
        let mut jobs = Vec::from_iter(keeping);
        jobs.extend(self.choices(request, CpuSet::new())?);
        let mut result = Ok(());
        for job in &jobs {
            result = self.ledger.resize(&self.machine, name, job).map(drop);
            if result.is_ok() {
                break;
            }
        }
        result.map_err(|error| refusal_text(error, request))?;
        self.cpuset(name, request).inspect_err(|_| {
            self.release(name);
            _ = self.ledger.restore(&self.machine, name, old);
        })
    }

    /// Enters a grant that a container has already, if it still meets the request. If not, what is
    /// left of it is entered, for [`resize`](Self::resize) to build on. One that `was_resized` while
    /// the plugin was away gets the further nodes that its memory now needs.
    pub(crate) fn adopt(
        &mut self,
        name: &str,
        request: &Request,
        had: &Cpuset,
        was_resized: bool,
    ) -> Option<Cpuset> {
        let mut job = self.job(request).ok()?;
        let mut policy = MemoryRequest::from(MemoryPolicy::Prefer);
        let nodes = &had.nodes & &self.nodes(false);
        if !nodes.is_empty() {
            policy.nodes = NodeChoice::Listed(nodes);
        }
        job.mem_policy = Some(policy);
        let held = match takes_cores(&job) {
            true => self.around(&had.cpus, Level::Core),
            false => had.cpus.clone(),
        };
        let left = &(&held & &self.pool()) - &self.reserved;
        let mut job = self.within(&job, &left);
        if self.ledger.admit(&self.machine, name, &job).is_ok() {
            match self.cpuset(name, request) {
                Ok(mut cpuset) if cpuset.cpus == had.cpus => {
                    // Its pages are where they are, even if they are now counted elsewhere.
                    if !had.nodes.is_empty() && had.nodes.is_subset(&self.all_nodes()) {
                        cpuset.nodes = match was_resized {
                            true => &had.nodes | &cpuset.nodes,
                            false => had.nodes.clone(),
                        };
                    }
                    return Some(cpuset);
                }
                _ => _ = self.release(name),
            }
        }
        job.roles.clear();
        (job.whole_cores, job.smt, job.require_one) = (false, None, None);
        let job = self.within(&job, &left);
        // The pool may need one of them, if its own have gone offline.
        let mut counts = (1..=left.len() as u32).rev().take(2);
        counts.any(|count| {
            let job = job.clone().cpus(count);
            self.ledger.admit(&self.machine, name, &job).is_ok()
        });
        None
    }

    /// The variables that tell a container of its grant.
    pub(crate) fn variables(&self, name: &str, cpuset: &Cpuset) -> BTreeMap<String, String> {
        let Some(Grant { plan, .. }) = self.ledger.grant(name) else {
            return BTreeMap::new();
        };
        let of_task = |task: &pinfold::Task| {
            let mut task = task.clone();
            task.memory.nodes = &cpuset.nodes & &self.nodes(false);
            pinfold::task_variables(&self.machine, plan, &task, |_| None).set
        };
        plan.tasks.first().map(of_task).unwrap_or_default()
    }

    /// Why a grant lies where it does, on one line.
    pub(crate) fn reasons(&self, name: &str, request: &Request) -> String {
        let Some(Grant { plan, cpus, .. }) = self.ledger.grant(name) else {
            return String::new();
        };
        let overview = plan.overview(&self.machine);
        let text = explanation_text(&overview, Ink::Plain);
        let choices = text
            .split("warning:")
            .take(1)
            .flat_map(|it| it.split("why:"));
        let mut reasons = Vec::from_iter(choices.skip(1).map(|choice| format!("why: {choice}")));
        let explained = overview.patterns.iter().map(|it| overview.explain(it));
        // A container is not meant to fill the machine.
        let warnings = explained.flat_map(|it| it.warnings);
        let warnings = warnings.filter(|it| !matches!(it, Warning::IdleCores { .. }));
        reasons.extend(warnings.map(|it| format!("warning: {}", warning_text(&it))));
        let near = &request.near;
        if !near.is_empty() {
            reasons.push(match cpus.is_subset(near) {
                true => format!("why: Its devices are local to CPUs {near}"),
                false => format!("warning: CPUs {near}, beside its devices, had no room for it"),
            });
        }
        let on_one_line = |text: &String| Vec::from_iter(text.split_whitespace()).join(" ");
        Vec::from_iter(reasons.iter().map(on_one_line)).join(". ")
    }

    /// The job that holds no more CPUs than the request.
    fn job(&self, request: &Request) -> Result<JobSpec, String> {
        let mut job = request.shape.clone();
        let mut count = request.cpus();
        if takes_cores(&job) {
            let threads = self.threads_per_core();
            if !count.is_multiple_of(threads) {
                return Err(format!(
                    "`whole_cores` and `smt` take whole cores, which have {threads} CPUs here, \
                     and the container asks for {count}: ask for {}",
                    count.next_multiple_of(threads)
                ));
            }
            count = count / threads * job.smt.map_or(threads, |smt| threads.min(smt as usize));
            job = self.within(&job, self.machine.cpus());
        }
        (job.tasks, job.memory) = (Some(1), request.memory);
        (job.huge_memory, job.huge_page_size) = request.huge_pages.first().copied().unzip();
        job.reserve = (!self.reserved.is_empty()).then(|| self.reserved_online().into());
        Ok(job.cpus(count.try_into().unwrap_or(u32::MAX)))
    }

    pub(crate) fn reserved_online(&self) -> CpuSet {
        &self.reserved & self.machine.cpus()
    }

    /// The jobs that meet a request, the best first: on the `favoured` CPUs, beside its devices, in
    /// their packages, or anywhere, and then the same with memory that spills to other nodes.
    fn choices(&self, request: &Request, favoured: CpuSet) -> Result<Vec<JobSpec>, String> {
        let (anywhere, near) = (self.job(request)?, &request.near);
        let scopes = [favoured, near.clone(), self.around(near, Level::Package)];
        let scopes = scopes.iter().filter(|scope| !scope.is_empty());
        let mut jobs = Vec::from_iter(scopes.map(|scope| self.within(&anywhere, scope)));
        jobs.push(anywhere);
        jobs.extend(Vec::from_iter(jobs.iter().filter_map(spilling)));
        Ok(jobs)
    }

    /// Sets of CPUs inside which a resize keeps the most of the `old` ones, the most compact first.
    fn keeping(&self, old: &CpuSet, request: &Request) -> Vec<CpuSet> {
        let Ok(more @ 1..) = u32::try_from(request.cpus().saturating_sub(old.len())) else {
            return vec![old.clone()];
        };
        let mut addition = JobSpec::tasks(1).cpus(more);
        addition.whole_cores = takes_cores(&request.shape);
        let levels = [Level::Core, Level::L3, Level::Numa, Level::Package];
        let mut scopes = Vec::from_iter(levels.map(|level| self.around(old, level)));
        scopes.sort_by_key(CpuSet::len);
        scopes.push(self.machine.cpus().clone());
        scopes.dedup();
        let grown = |scope: &CpuSet| {
            let addition = self.within(&addition, &(scope - &self.reserved));
            Some(old | &self.ledger.fit(&self.machine, &addition).ok()?.grant.cpus)
        };
        scopes.iter().filter_map(grown).collect()
    }

    fn within(&self, job: &JobSpec, cpus: &CpuSet) -> JobSpec {
        let (mut job, mut cpus) = (job.clone(), cpus & self.machine.inherited_cpus());
        // With a narrower core among them, whole cores would not add up to the request. And the
        // ledger takes the part of a core that lies within them for all of it.
        if takes_cores(&job) {
            let threads = self.threads_per_core();
            let covered = &cpus | &self.reserved;
            let cores = self.machine.domains(Level::Core).iter();
            let unfit =
                cores.filter(|core| core.cpus.len() < threads || !core.cpus.is_subset(&covered));
            unfit.for_each(|core| cpus -= &core.cpus);
        }
        job.within = Some(cpus.into());
        job
    }

    fn threads_per_core(&self) -> usize {
        let cores = self.machine.domains(Level::Core).iter();
        cores.map(|core| core.cpus.len()).max().unwrap_or(1)
    }

    /// `cpus`, and the rest of each domain that they touch.
    pub(crate) fn around(&self, cpus: &CpuSet, level: Level) -> CpuSet {
        let domains = self.machine.domains(level).iter();
        let touched = domains.filter(|domain| !domain.cpus.is_disjoint(cpus));
        touched.map(|domain| &domain.cpus).chain([cpus]).collect()
    }

    fn cpuset(&self, name: &str, request: &Request) -> Result<Cpuset, String> {
        let grant = self.ledger.grant(name).ok_or("it has no grant")?;
        if grant.cpus.len() > request.cpus() {
            return Err(format!(
                "the cores that fit it have {} CPUs, and it asks for {}",
                grant.cpus.len(),
                request.cpus()
            ));
        }
        let tasks = grant.plan.tasks.iter();
        let mut nodes: NodeSet = tasks.clone().map(|task| &task.memory.nodes).collect();
        nodes.extend(grant.charges().map(|charge| charge.node));
        // A job counts huge pages of one size, so those of another could be anywhere.
        if request.huge_pages.len() > 1 {
            nodes = self.nodes(false);
        }
        // Where a GPU's memory is a node, as on Grace Hopper, the driver allocates it in the cpuset.
        if !request.near.is_empty() {
            nodes |= &self.nodes(true);
        }
        let cpus = tasks.flat_map(|task| &task.cpus).collect();
        Ok(Cpuset { cpus, nodes })
    }
}

/// The machine as the node's containers have it. The limits of the plugin's own container do not
/// count, and neither does the use of huge pages, which the grants account for.
pub(crate) fn unconfined(machine: &Topology) -> Topology {
    let mut facts = machine.description();
    (facts.allowed_cpus, facts.inherited_cpus) = (None, None);
    (facts.allowed_nodes, facts.cpu_quota, facts.memory_limit) = (None, None, None);
    let pools = facts.nodes.iter_mut().flat_map(|node| &mut node.huge_pages);
    pools.for_each(|pool| pool.free = pool.total);
    Topology::new(facts).unwrap_or_else(|_| machine.clone())
}

fn takes_cores(job: &JobSpec) -> bool {
    job.whole_cores || job.smt.is_some()
}

/// The job with memory on more nodes than it runs on. The scheduler counts only the machine's sum,
/// so it would never move a pod that is refused for the size of a node.
fn spilling(job: &JobSpec) -> Option<JobSpec> {
    let may_spill = job.require_one.is_none();
    may_spill.then(|| job.clone().mem_policy(MemoryPolicy::Prefer))
}

/// Keeps only the suggestions that a pod can follow.
fn refusal_text(mut error: LedgerError, request: &Request) -> String {
    if let LedgerError::Refused(refusal) = &mut error {
        let is_resource = |key: &str| key == "memory" || key == "cpus";
        refusal.suggestions.retain(|suggestion| {
            let mut keys = suggestion.changes.iter().map(|change| change.key.as_str());
            !takes_cores(&request.shape) && keys.all(is_resource)
        });
    }
    error.to_string()
}
