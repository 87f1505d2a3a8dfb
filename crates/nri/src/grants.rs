//! The node's ledger, and the translation of a container's request into a job for it.

use std::collections::BTreeMap;

use pinfold::explain::Warning;
use pinfold::job::{MemoryRequest, NodeChoice};
use pinfold::ledger::LedgerError;
use pinfold::machine::MemoryKind;
use pinfold::picture::{ColourMode, explanation_text, warning_text};
use pinfold::{CpuSet, Grant, JobSpec, Ledger, Level, MemoryPolicy, NodeSet, Topology};

use crate::request::Request;

/// The name of a fractional job that stands for the shared containers, so that they always keep one
/// CPU. It is up to the cluster's scheduler to see that their requests fit beside the grants.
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
    /// Log lines that have not been printed yet.
    pub(crate) log: Vec<String>,
    ledger: Ledger,
}

impl Grants {
    pub(crate) fn new(machine: &Topology, reserved: CpuSet) -> Self {
        let mut grants = Self {
            machine: unconfined(machine),
            reserved,
            log: Vec::new(),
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

    /// The NUMA nodes that are GPU memory if `of_gpus`, or else those with any other memory.
    fn nodes(&self, of_gpus: bool) -> NodeSet {
        let nodes = self.machine.nodes().iter().filter(|node| node.has_memory());
        let nodes = nodes.filter(|node| (node.kind == Some(MemoryKind::Gpu)) == of_gpus);
        nodes.map(|node| node.id).collect()
    }

    pub(crate) fn all_nodes(&self) -> NodeSet {
        &self.nodes(false) | &self.nodes(true)
    }

    /// The CPUs that a grant holds, including the hardware threads that `smt` leaves idle.
    pub(crate) fn held(&self, name: &str) -> CpuSet {
        let grant = self.ledger.grant(name);
        grant.map(|grant| grant.cpus.clone()).unwrap_or_default()
    }

    /// Ends a grant, and returns the CPUs that it held.
    pub(crate) fn release(&mut self, name: &str) -> CpuSet {
        let grant = self.ledger.release(name);
        grant.map(|grant| grant.cpus).unwrap_or_default()
    }

    /// Grants a request. It prefers the `vacated` CPUs, which the pod's init containers have just
    /// given up.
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
        let jobs = self.candidate_jobs(request, vacated)?;
        let fits = |job: &&JobSpec| self.ledger.fits(&self.machine, job);
        // If no job fits, the refusal comes from the last one, which has the fewest constraints.
        let (last, stricter) = jobs.split_last().ok_or("there is no way to place it")?;
        let job = stricter.iter().find(fits).unwrap_or(last);
        let admitted = self.ledger.admit(&self.machine, name, job).map(drop);
        admitted.map_err(|error| refusal_text(error, request))?;
        self.cpuset(name, request)
            .inspect_err(|_| _ = self.release(name))
    }

    /// Resizes a grant, and keeps as many of its CPUs as possible. After a refusal the old grant is
    /// unchanged.
    pub(crate) fn resize(&mut self, name: &str, request: &Request) -> Result<Cpuset, String> {
        let old = self.ledger.grant(name).cloned().ok_or("it has no grant")?;
        let job = self.job(request)?;
        // Left to itself, the ledger would move a running container to other CPUs just to use one
        // L3 fewer. So first try jobs that are confined to the old CPUs and any that must be added.
        let scopes = self.resize_scopes(&old.cpus, request);
        let in_scopes = scopes.iter().flat_map(|scope| {
            let job = self.within(&job, scope);
            let spilled = with_memory_spill(&job);
            [Some(job), spilled].into_iter().flatten()
        });
        let mut jobs = Vec::from_iter(in_scopes);
        jobs.extend(self.candidate_jobs(request, CpuSet::new())?);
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

    /// Enters the cpuset that a container `had` as its grant, if that still meets the request.
    /// Otherwise returns `None`, and enters the CPUs that are still free for
    /// [`resize`](Self::resize) to build on. If the container `was_resized` while the plugin was
    /// away, it also gets the NUMA nodes that its memory now needs.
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
        let held = match takes_whole_cores(&job) {
            true => self.whole_domains(&had.cpus, Level::Core),
            false => had.cpus.clone(),
        };
        let left = &(&held & &self.pool()) - &self.reserved;
        let job = self.within(&job, &left);
        if self.ledger.admit(&self.machine, name, &job).is_ok() {
            match self.cpuset(name, request) {
                Ok(mut cpuset) if cpuset.cpus == had.cpus => {
                    // The container's pages stay on its old NUMA nodes, even if the ledger now
                    // counts its memory on others.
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
        self.enter_remainder(name, job, &left);
        None
    }

    /// Enters the CPUs that are `left` of a grant, without the constraints that they no longer
    /// meet.
    fn enter_remainder(&mut self, name: &str, mut job: JobSpec, left: &CpuSet) {
        job.roles.clear();
        (job.whole_cores, job.smt, job.require_one) = (false, None, None);
        let job = self.within(&job, left);
        // Try one CPU fewer too: if the shared pool's CPUs have gone offline, it needs one of
        // these.
        let mut counts = (1..=left.len() as u32).rev().take(2);
        counts.any(|count| {
            let job = job.clone().cpus(count);
            self.ledger.admit(&self.machine, name, &job).is_ok()
        });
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

    /// Explains a grant's placement for the log, on one line.
    pub(crate) fn reasons(&self, name: &str, request: &Request) -> String {
        let Some(Grant { plan, cpus, .. }) = self.ledger.grant(name) else {
            return String::new();
        };
        let overview = plan.overview(&self.machine);
        let text = explanation_text(&overview, ColourMode::Plain);
        let before_warnings = text.split("warning:").next().unwrap_or_default();
        let choices = before_warnings.split("why:").skip(1);
        let mut reasons = Vec::from_iter(choices.map(|choice| format!("why: {choice}")));
        let explained = overview.patterns.iter().map(|it| overview.explain(it));
        // A container is not meant to fill the machine, so idle cores deserve no warning.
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

    /// The job for a request. It holds no more CPUs than were requested, counting those that `smt`
    /// leaves idle.
    fn job(&self, request: &Request) -> Result<JobSpec, String> {
        let mut job = request.annotation.clone();
        let mut count = request.cpus();
        if takes_whole_cores(&job) {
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

    /// The jobs that meet a request, best first: on the `favoured` CPUs, near the container's
    /// devices, in the devices' packages, and anywhere. The same four follow with memory that may
    /// spill to other NUMA nodes.
    fn candidate_jobs(&self, request: &Request, favoured: CpuSet) -> Result<Vec<JobSpec>, String> {
        let (anywhere, near) = (self.job(request)?, &request.near);
        let packages = self.whole_domains(near, Level::Package);
        let scopes = [favoured, near.clone(), packages];
        let scopes = scopes.iter().filter(|scope| !scope.is_empty());
        let mut jobs = Vec::from_iter(scopes.map(|scope| self.within(&anywhere, scope)));
        jobs.push(anywhere);
        jobs.extend(Vec::from_iter(jobs.iter().filter_map(with_memory_spill)));
        Ok(jobs)
    }

    /// The CPU sets to try for a resize, most compact first. A shrinking grant stays within its
    /// `old` CPUs. A growing grant gets those and the extra CPUs, taken from the same cores, L3s,
    /// NUMA nodes or packages if possible.
    fn resize_scopes(&self, old: &CpuSet, request: &Request) -> Vec<CpuSet> {
        let Ok(more @ 1..) = u32::try_from(request.cpus().saturating_sub(old.len())) else {
            return vec![old.clone()];
        };
        let mut addition = JobSpec::tasks(1).cpus(more);
        addition.whole_cores = takes_whole_cores(&request.annotation);
        let levels = [Level::Core, Level::L3, Level::Numa, Level::Package];
        let mut scopes = Vec::from_iter(levels.map(|level| self.whole_domains(old, level)));
        scopes.sort_by_key(CpuSet::len);
        scopes.push(self.machine.cpus().clone());
        scopes.dedup();
        let grown = |scope: &CpuSet| {
            let addition = self.within(&addition, &(scope - &self.reserved));
            Some(old | &self.ledger.fit(&self.machine, &addition).ok()?.grant.cpus)
        };
        scopes.iter().filter_map(grown).collect()
    }

    /// The job, limited to these CPUs.
    fn within(&self, job: &JobSpec, cpus: &CpuSet) -> JobSpec {
        let (mut job, mut cpus) = (job.clone(), cpus & self.machine.inherited_cpus());
        // A job that takes whole cores must not get a core with fewer threads than the widest,
        // because its CPUs would not add up to the request. Nor may it get a core that lies only
        // partly in `cpus`, which the ledger could take for a whole one.
        if takes_whole_cores(&job) {
            let threads = self.threads_per_core();
            let offered = &cpus | &self.reserved;
            let cores = self.machine.domains(Level::Core).iter();
            let unsuitable =
                cores.filter(|core| core.cpus.len() < threads || !core.cpus.is_subset(&offered));
            unsuitable.for_each(|core| cpus -= &core.cpus);
        }
        job.within = Some(cpus.into());
        job
    }

    fn threads_per_core(&self) -> usize {
        let cores = self.machine.domains(Level::Core).iter();
        cores.map(|core| core.cpus.len()).max().unwrap_or(1)
    }

    /// `cpus`, and the rest of each domain that they touch.
    pub(crate) fn whole_domains(&self, cpus: &CpuSet, level: Level) -> CpuSet {
        let domains = self.machine.domains(level).iter();
        let touched = domains.filter(|domain| !domain.cpus.is_disjoint(cpus));
        touched.map(|domain| &domain.cpus).chain([cpus]).collect()
    }

    /// The cpuset for a grant in the ledger. It is an error if the grant has more CPUs than the
    /// request.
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
        // A job can count huge pages of only one size. Pages of a second size may be on any NUMA
        // node, so allow them all.
        if request.huge_pages.len() > 1 {
            nodes = self.nodes(false);
        }
        // Where a GPU's memory is a NUMA node, as on Grace Hopper, the driver can allocate it only
        // if the cpuset has that node.
        if !request.near.is_empty() {
            nodes |= &self.nodes(true);
        }
        let cpus = tasks.flat_map(|task| &task.cpus).collect();
        Ok(Cpuset { cpus, nodes })
    }
}

/// The machine without the limits of the plugin's own container. All huge pages count as free,
/// because the grants account for those in use.
pub(crate) fn unconfined(machine: &Topology) -> Topology {
    let mut facts = machine.description();
    (facts.allowed_cpus, facts.inherited_cpus) = (None, None);
    (facts.allowed_nodes, facts.cpu_quota, facts.memory_limit) = (None, None, None);
    let pools = facts.nodes.iter_mut().flat_map(|node| &mut node.huge_pages);
    pools.for_each(|pool| pool.free = pool.total);
    Topology::new(facts).unwrap_or_else(|_| machine.clone())
}

fn takes_whole_cores(job: &JobSpec) -> bool {
    job.whole_cores || job.smt.is_some()
}

/// The job with memory that may spill to NUMA nodes that it does not run on; `None` under
/// `require_one`. The cluster's scheduler counts only a host's total memory, so it would never move
/// a pod that is refused because one NUMA node is too small.
fn with_memory_spill(job: &JobSpec) -> Option<JobSpec> {
    let may_spill = job.require_one.is_none();
    may_spill.then(|| job.clone().mem_policy(MemoryPolicy::Prefer))
}

/// Words a refusal, with only the suggestions that a pod can follow by changing its `resources`.
fn refusal_text(mut error: LedgerError, request: &Request) -> String {
    if let LedgerError::Refused(refusal) = &mut error {
        let is_resource = |key: &str| key == "memory" || key == "cpus";
        refusal.suggestions.retain(|suggestion| {
            let mut keys = suggestion.changes.iter().map(|change| change.key.as_str());
            !takes_whole_cores(&request.annotation) && keys.all(is_resource)
        });
    }
    error.to_string()
}
