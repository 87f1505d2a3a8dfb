//! Finds the `pin` command that would fix an audit's findings.
//!
//! Each candidate is planned, applied to a copy of the observations, and analyzed again. The remedy
//! is the first candidate that clears the most findings and causes no new one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::mem::{Discriminant, discriminant};

use pinfold_placement::{JobSpec, Plan};
use pinfold_topo_model::{CpuId, CpuSet, Devices, Location, Topology};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::analyze::{self, Analyzer};
use super::{Audit, Finding, Process};
use crate::cgroup::CpusAndNodes;
use crate::running::{descendants_of, machine};
use crate::{Backend, Pid};

/// A way to pin audited processes. It prints as the command line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Remedy {
    /// The processes, in the order of their tasks.
    pub processes: Vec<Pid>,
    /// The job that they are pinned as.
    pub job: JobSpec,
    /// Whether their descendants are pinned with them.
    pub descendants: bool,
    /// Whether their pages move to their new nodes.
    pub move_pages: bool,
    /// The findings that it clears, by their index in the audit.
    pub fixes: Vec<usize>,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("pinfold pin")?;
        (self.processes.iter()).try_for_each(|pid| write!(f, " {pid}"))?;
        let job = &self.job;
        for (flag, sets) in [
            ("within", job.within.as_slice()),
            ("reserve", job.reserve.as_slice()),
            ("cpu-list", &job.cpu_list),
        ] {
            if !sets.is_empty() {
                let sets: Vec<_> = sets.iter().map(Location::to_string).collect();
                write!(f, " --{flag} {}", sets.join("/"))?;
            }
        }
        let switches = [
            (self.descendants, " --descendants"),
            (self.move_pages, " --move-pages"),
        ];
        let mut given = switches.into_iter().filter(|(given, _)| *given);
        given.try_for_each(|(_, flag)| f.write_str(flag))
    }
}

impl Serialize for Remedy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut remedy = serializer.serialize_struct("Remedy", 2)?;
        remedy.serialize_field("command", &self.to_string())?;
        remedy.serialize_field("fixes", &self.fixes)?;
        remedy.end()
    }
}

/// A kind of finding, and a process that has it.
type Symptom = (Discriminant<Finding>, Pid);

impl Audit {
    /// The pin that would clear the most findings, if any pin clears one. `plan` is the plan that
    /// the audit was given. `plan_for` gives the plan that a candidate would get, and
    /// `pinfold::pin::remedy` supplies it.
    #[doc(hidden)]
    pub fn remedy(
        &self,
        backend: &dyn Backend,
        plan: Option<&Plan>,
        plan_for: impl Fn(&Remedy) -> Option<Plan>,
    ) -> Option<Remedy> {
        let fixable: Vec<_> = (self.findings.iter().enumerate())
            .filter(|(_, finding)| can_be_fixed(finding))
            .map(|(index, finding)| (index, self.symptoms(finding)))
            .collect();
        let affected = fixable.iter().flat_map(|(_, symptoms)| symptoms);
        let affected: BTreeSet<Pid> = affected.map(|(_, pid)| *pid).collect();
        affected.first()?;
        let topology = &backend.topology(Devices::Skip).ok()?;
        let analyzer = Analyzer::new(topology, &self.processes, &self.named, plan);
        let symptoms_of = |findings: &[Finding]| -> HashSet<Symptom> {
            (findings.iter().flat_map(|finding| self.symptoms(finding))).collect()
        };
        let present = symptoms_of(&self.findings);

        let mut best: Option<Remedy> = None;
        for mut remedy in self.candidates(backend, topology, &analyzer, &affected) {
            let Some(planned) = plan_for(&remedy) else {
                continue;
            };
            let moved = self.moved(&remedy.processes, remedy.descendants);
            if !fits_cpusets(backend, topology, &moved, &planned) {
                continue;
            }
            for move_pages in [false, true] {
                let after = self.simulate_pin(topology, &moved, &planned, move_pages);
                let left = symptoms_of(&analyze::findings(topology, &after, &self.named, plan));
                let is_fixed = |(_, symptoms): &&(usize, Vec<Symptom>)| {
                    symptoms.iter().any(|(_, pid)| moved.contains_key(pid))
                        && !symptoms.iter().any(|symptom| left.contains(symptom))
                };
                remedy.move_pages = move_pages;
                remedy.fixes = fixable.iter().filter(is_fixed).map(|it| it.0).collect();
                let most = best.as_ref().map_or(0, |best| best.fixes.len());
                if left.is_subset(&present) && remedy.fixes.len() > most {
                    best = Some(remedy.clone());
                }
            }
            if (best.as_ref()).is_some_and(|best| best.fixes.len() == fixable.len()) {
                break;
            }
        }
        best
    }

    fn symptoms(&self, finding: &Finding) -> Vec<Symptom> {
        let processes = match finding {
            Finding::Stacked { threads, .. } => (self.processes.iter())
                .filter(|process| process.threads.iter().any(|it| threads.contains(&it.tid)))
                .map(|process| process.pid)
                .collect(),
            Finding::Overlap { processes, .. } | Finding::Throttled { processes, .. } => {
                processes.clone()
            }
            Finding::FarMemory { process, .. }
            | Finding::TooManyThreads { process, .. }
            | Finding::CpuDrift { process, .. }
            | Finding::PolicyDrift { process, .. }
            | Finding::PageDrift { process, .. }
            | Finding::Unplanned { process, .. } => vec![*process],
        };
        let kind = discriminant(finding);
        processes.into_iter().map(|pid| (kind, pid)).collect()
    }

    /// The processes that a pin of `named` would move, each with its task.
    fn moved(&self, named: &[Pid], descendants: bool) -> BTreeMap<Pid, usize> {
        let table = self.processes.iter().map(|it| (it.pid, it.parent));
        let mut moved = descendants_of(table, named);
        moved.retain(|pid, task| descendants || named[*task] == *pid);
        moved
    }

    /// The pins to try: first of the whole tasks that the affected processes belong to, then of
    /// those processes alone.
    fn candidates(
        &self,
        backend: &dyn Backend,
        topology: &Topology,
        analyzer: &Analyzer,
        affected: &BTreeSet<Pid>,
    ) -> Vec<Remedy> {
        let alone: Vec<_> = (self.processes.iter())
            .filter(|process| affected.contains(&process.pid))
            .collect();
        // The search for a task's first process stops at an unbound process, whose ancestors may be
        // a whole login session.
        let whole = alone.iter().map(|&process| {
            let mut upwards = [process].into_iter().chain(analyzer.ancestors(process));
            let first =
                upwards.find(|it| !topology.is_bound(&it.cpus) || analyzer.starts_a_task(it));
            first.unwrap_or(process)
        });
        let mut candidates = Vec::<Remedy>::new();
        for (mut tasks, descendants) in [(whole.collect(), true), (alone, false)] {
            tasks.sort_by_key(|task| (task.rank, task.cpus.first(), task.pid));
            tasks.dedup_by_key(|task| task.pid);
            let processes: Vec<_> = tasks.iter().map(|task| task.pid).collect();
            let moved = self.moved(&processes, descendants);
            let descendants = moved.len() > processes.len();
            let is_known = |it: &Remedy| it.processes == processes && it.descendants == descendants;
            if candidates.iter().any(is_known) {
                continue;
            }
            let Ok(machine) = machine(backend, &processes, Devices::Skip) else {
                continue;
            };
            let jobs = self.jobs(topology, &machine, analyzer, &tasks, &moved);
            candidates.extend(jobs.into_iter().map(|job| Remedy {
                processes: processes.clone(),
                job,
                descendants,
                move_pages: false,
                fixes: Vec::new(),
            }));
        }
        candidates
    }

    /// The jobs to try, least disruptive first. `machine` has what the `tasks` may use.
    fn jobs(
        &self,
        topology: &Topology,
        machine: &Topology,
        analyzer: &Analyzer,
        tasks: &[&Process],
        moved: &BTreeMap<Pid, usize>,
    ) -> Vec<JobSpec> {
        let location = |cpus: &CpuSet| cpus.to_string().parse().ok().filter(|_| !cpus.is_empty());
        let listed = |sets: Vec<CpuSet>| {
            let mut job = JobSpec::default();
            job.cpu_list = sets.iter().map(location).collect::<Option<_>>()?;
            Some(job)
        };
        let planned = tasks.iter().map(|&process| match analyzer.task(process) {
            Some(task) => task.cpus.as_ref().unwrap_or(machine.inherited_cpus()),
            None => &process.cpus,
        });
        let as_planned = listed(planned.cloned().collect());
        if tasks.iter().any(|task| analyzer.task(task).is_some()) {
            return Vec::from_iter(as_planned);
        }

        let taken = self.cpus_of_other_tasks(topology, analyzer, moved);
        let free = machine.inherited_cpus() - &taken;

        let present = &tasks.iter().map(|task| &task.cpus).collect::<CpuSet>() - &taken;
        let mut among_themselves = JobSpec::default();
        among_themselves.within = location(&present).filter(|_| present != free);
        let mut anywhere = JobSpec::default();
        anywhere.reserve = location(&(&taken & machine.inherited_cpus()));

        let among_themselves = Some(among_themselves).filter(|job| job.within.is_some());
        let by_need = listed(self.cpu_per_busy_thread(machine, &free, tasks.len(), moved));
        // If the tasks share no CPU, only their threads or pages can be misplaced. So first try the
        // job that leaves each task on its CPUs.
        let shares: usize = tasks.iter().map(|task| task.cpus.len()).sum();
        let jobs = if tasks.len() > 1 && shares == present.len() {
            [as_planned, among_themselves, Some(anywhere), by_need]
        } else {
            [among_themselves, Some(anywhere), as_planned, by_need]
        };
        jobs.into_iter().flatten().collect()
    }

    /// The CPUs of the bound tasks that stay where they are. A launcher's affinity includes its
    /// tasks' CPUs, so launchers do not count.
    fn cpus_of_other_tasks(
        &self,
        topology: &Topology,
        analyzer: &Analyzer,
        moved: &BTreeMap<Pid, usize>,
    ) -> CpuSet {
        let bound = || (self.processes.iter()).filter(|it| topology.is_bound(&it.cpus));
        let launchers: BTreeSet<_> = bound()
            .filter(|it| moved.contains_key(&it.pid) || analyzer.starts_a_task(it))
            .flat_map(|it| analyzer.ancestors(it).map(|above| above.pid))
            .collect();
        bound()
            .filter(|it| !moved.contains_key(&it.pid) && !launchers.contains(&it.pid))
            .filter(|it| analyzer.starts_a_task(it))
            .map(|it| &it.cpus)
            .collect()
    }

    /// For each task, one `free` CPU for each of its busy threads, and at least one.
    fn cpu_per_busy_thread(
        &self,
        machine: &Topology,
        free: &CpuSet,
        tasks: usize,
        moved: &BTreeMap<Pid, usize>,
    ) -> Vec<CpuSet> {
        let mut needs = vec![0; tasks];
        for process in &self.processes {
            if let Some(&task) = moved.get(&process.pid) {
                needs[task] += process.threads.iter().filter(|thread| thread.busy).count();
            }
        }
        let mut spare = machine.order().iter().filter(|&&cpu| free.contains(cpu));
        let take = |need: usize| spare.by_ref().take(need.max(1)).copied().collect();
        needs.into_iter().map(take).collect()
    }

    /// The processes as they would be after a pin, if the scheduler balances threads over all CPUs
    /// but the isolated ones.
    fn simulate_pin(
        &self,
        topology: &Topology,
        moved: &BTreeMap<Pid, usize>,
        plan: &Plan,
        move_pages: bool,
    ) -> Vec<Process> {
        let mut processes = self.processes.clone();
        for process in &mut processes {
            let Some(task) = moved.get(&process.pid).map(|&task| &plan.tasks[task]) else {
                continue;
            };
            process.cpus = task.cpus.clone().unwrap_or_default();
            for thread in &mut process.threads {
                thread.cpus.clone_from(&process.cpus);
            }
            let nodes = &task.memory.nodes;
            if let Some(target) = nodes.first().filter(|_| move_pages) {
                let data = &mut process.bytes_per_node;
                let misplaced = data.iter().filter(|(node, _)| !nodes.contains(**node));
                let misplaced: u64 = misplaced.map(|(_, bytes)| bytes).sum();
                data.retain(|node, _| nodes.contains(*node));
                *data.entry(target).or_default() += misplaced;
            }
        }
        let threads = processes.iter_mut().flat_map(|it| &mut it.threads);
        let mut busy: Vec<_> = threads.filter(|thread| thread.busy).collect();
        busy.sort_by_key(|thread| thread.cpus.len());
        let mut load = BTreeMap::<CpuId, usize>::new();
        for thread in busy {
            let balanced = &thread.cpus - topology.isolated_cpus();
            let idlest = balanced.iter().min_by_key(|cpu| load.get(cpu).copied());
            thread.stayed_on = idlest.or(thread.cpus.first());
            (thread.stayed_on.iter()).for_each(|&cpu| *load.entry(cpu).or_default() += 1);
        }
        processes
    }
}

/// A pin changes neither a quota, a memory policy nor a rank.
fn can_be_fixed(finding: &Finding) -> bool {
    use Finding::{PolicyDrift, Throttled, Unplanned};
    !matches!(
        finding,
        Throttled { .. } | PolicyDrift { .. } | Unplanned { .. }
    )
}

/// Whether the plan binds each moved process to CPUs that its cpuset allows.
fn fits_cpusets(
    backend: &dyn Backend,
    topology: &Topology,
    moved: &BTreeMap<Pid, usize>,
    plan: &Plan,
) -> bool {
    moved.iter().all(|(&pid, &task)| {
        let cpus = plan.tasks.get(task).and_then(|task| task.cpus.as_ref());
        let cpuset = CpusAndNodes::of_process(backend, topology, pid).ok();
        cpus.is_some_and(|cpus| cpuset.is_none_or(|cpuset| cpus.is_subset(&cpuset.cpus)))
    })
}
