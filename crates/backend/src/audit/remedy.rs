//! The `pin` command that would mend an audit's findings.
//!
//! Each candidate is planned, played through on what was observed, and judged again. The first that
//! clears the most findings, and causes none, is the remedy.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::mem::{Discriminant, discriminant};

use pinfold_placement::{JobSpec, Plan};
use pinfold_topo_model::{CpuId, CpuSet, Devices, Location, Topology};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::judge::{self, Judge};
use super::{Audit, Finding, Process};
use crate::cgroup::Allowance;
use crate::running::{families, machine};
use crate::{Backend, Pid};

/// A way to pin audited processes. It prints as the command line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Remedy {
    /// The processes, in the order of their tasks.
    pub processes: Vec<Pid>,
    /// Their job.
    pub job: JobSpec,
    /// Whether their descendants go with them.
    pub descendants: bool,
    /// Whether their pages do.
    pub move_pages: bool,
    /// The findings that it clears, by their index in the audit.
    pub mends: Vec<usize>,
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
        remedy.serialize_field("mends", &self.mends)?;
        remedy.end()
    }
}

/// A kind of finding, and a process that has it.
type Ailment = (Discriminant<Finding>, Pid);

impl Audit {
    /// The pin that would mend the most findings, if one mends any. `plan` is the audit's own, and
    /// `foresee` gives the plan that a candidate would get. `pinfold::pin::remedy` supplies that.
    #[doc(hidden)]
    pub fn remedy(
        &self,
        backend: &dyn Backend,
        plan: Option<&Plan>,
        foresee: impl Fn(&Remedy) -> Option<Plan>,
    ) -> Option<Remedy> {
        let is_mendable = |(_, finding): &(usize, &Finding)| {
            use Finding::{PolicyDrift, Throttled, Unplanned};
            !matches!(
                finding,
                Throttled { .. } | PolicyDrift { .. } | Unplanned { .. }
            )
        };
        let mendable: Vec<_> = (self.findings.iter().enumerate().filter(is_mendable))
            .map(|(index, finding)| (index, self.ailments(finding)))
            .collect();
        let ailing = mendable.iter().flat_map(|(_, ailments)| ailments);
        let ailing: BTreeSet<Pid> = ailing.map(|(_, pid)| *pid).collect();
        ailing.first()?;
        let topology = &backend.topology(Devices::Skip).ok()?;
        let judge = Judge::new(topology, &self.processes, &self.named, plan);
        let all = |findings: &[Finding]| -> HashSet<Ailment> {
            (findings.iter().flat_map(|finding| self.ailments(finding))).collect()
        };
        let present = all(&self.findings);

        let mut best: Option<Remedy> = None;
        for mut remedy in self.candidates(backend, topology, &judge, &ailing) {
            let Some(planned) = foresee(&remedy) else {
                continue;
            };
            let moved = self.moved(&remedy.processes, remedy.descendants);
            let may_go = |(&pid, &task): (&Pid, &usize)| {
                let cpus = planned.tasks.get(task).and_then(|task| task.cpus.as_ref());
                let allowance = Allowance::of(backend, topology, pid).ok();
                cpus.is_some_and(|cpus| allowance.is_none_or(|it| cpus.is_subset(&it.cpus)))
            };
            if !moved.iter().all(may_go) {
                continue;
            }
            for move_pages in [false, true] {
                let after = self.after(topology, &moved, &planned, move_pages);
                let left = all(&judge::findings(topology, &after, &self.named, plan));
                let is_mended = |(_, ailments): &&(usize, Vec<Ailment>)| {
                    ailments.iter().any(|(_, pid)| moved.contains_key(pid))
                        && !ailments.iter().any(|ailment| left.contains(ailment))
                };
                remedy.move_pages = move_pages;
                remedy.mends = mendable.iter().filter(is_mended).map(|it| it.0).collect();
                let most = best.as_ref().map_or(0, |best| best.mends.len());
                if left.is_subset(&present) && remedy.mends.len() > most {
                    best = Some(remedy.clone());
                }
            }
            if (best.as_ref()).is_some_and(|best| best.mends.len() == mendable.len()) {
                break;
            }
        }
        best
    }

    fn ailments(&self, finding: &Finding) -> Vec<Ailment> {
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
        let mut moved = families(table, named);
        moved.retain(|pid, task| descendants || named[*task] == *pid);
        moved
    }

    /// First the tasks that the ailing processes belong to, whole, and then those processes alone.
    fn candidates(
        &self,
        backend: &dyn Backend,
        topology: &Topology,
        judge: &Judge,
        ailing: &BTreeSet<Pid>,
    ) -> Vec<Remedy> {
        let alone: Vec<_> = (self.processes.iter())
            .filter(|process| ailing.contains(&process.pid))
            .collect();
        // An unbound process owes its place to nobody, and its first ancestor may be a whole login.
        let whole = alone.iter().map(|&process| {
            let mut upwards = [process].into_iter().chain(judge.ancestors(process));
            let first = upwards.find(|it| !topology.is_bound(&it.cpus) || judge.starts_a_task(it));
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
            let jobs = self.jobs(topology, &machine, judge, &tasks, &moved);
            candidates.extend(jobs.into_iter().map(|job| Remedy {
                processes: processes.clone(),
                job,
                descendants,
                move_pages: false,
                mends: Vec::new(),
            }));
        }
        candidates
    }

    /// Those that disturb the least come first. `machine` is what the `tasks` may use.
    fn jobs(
        &self,
        topology: &Topology,
        machine: &Topology,
        judge: &Judge,
        tasks: &[&Process],
        moved: &BTreeMap<Pid, usize>,
    ) -> Vec<JobSpec> {
        let location = |cpus: &CpuSet| cpus.to_string().parse().ok().filter(|_| !cpus.is_empty());
        let listed = |sets: Vec<CpuSet>| {
            let mut job = JobSpec::default();
            job.cpu_list = sets.iter().map(location).collect::<Option<_>>()?;
            Some(job)
        };
        let planned = tasks.iter().map(|&process| match judge.task(process) {
            Some(task) => task.cpus.as_ref().unwrap_or(machine.inherited_cpus()),
            None => &process.cpus,
        });
        let as_planned = listed(planned.cloned().collect());
        if tasks.iter().any(|task| judge.task(task).is_some()) {
            return Vec::from_iter(as_planned);
        }

        // A launcher covers its tasks, and keeps nothing from them.
        let launchers = self
            .processes
            .iter()
            .filter(|it| topology.is_bound(&it.cpus));
        let launchers =
            launchers.filter(|it| moved.contains_key(&it.pid) || judge.starts_a_task(it));
        let launchers: BTreeSet<_> =
            (launchers.flat_map(|it| judge.ancestors(it).map(|above| above.pid))).collect();
        let stays = |it: &&Process| !moved.contains_key(&it.pid) && !launchers.contains(&it.pid);
        let taken: CpuSet = (self.processes.iter().filter(stays))
            .filter(|it| topology.is_bound(&it.cpus) && judge.starts_a_task(it))
            .map(|it| &it.cpus)
            .collect();
        let free = machine.inherited_cpus() - &taken;

        let present = &tasks.iter().map(|task| &task.cpus).collect::<CpuSet>() - &taken;
        let mut among_themselves = JobSpec::default();
        among_themselves.within = location(&present).filter(|_| present != free);
        let mut anywhere = JobSpec::default();
        anywhere.reserve = location(&(&taken & machine.inherited_cpus()));

        let mut needs = vec![0; tasks.len()];
        for process in &self.processes {
            if let Some(&task) = moved.get(&process.pid) {
                needs[task] += process.threads.iter().filter(|thread| thread.busy).count();
            }
        }
        let mut spare = machine.order().iter().filter(|&&cpu| free.contains(cpu));
        let by_need = needs
            .iter()
            .map(|&need| spare.by_ref().take(need.max(1)).copied().collect());
        let among_themselves = Some(among_themselves).filter(|job| job.within.is_some());
        let by_need = listed(by_need.collect());
        // With their CPUs to themselves, only their threads or their pages are misplaced.
        let shares: usize = tasks.iter().map(|task| task.cpus.len()).sum();
        let jobs = if tasks.len() > 1 && shares == present.len() {
            [as_planned, among_themselves, Some(anywhere), by_need]
        } else {
            [among_themselves, Some(anywhere), as_planned, by_need]
        };
        jobs.into_iter().flatten().collect()
    }

    /// The processes as they would be, under a scheduler that balances all but isolated CPUs.
    fn after(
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
                let strays = data.iter().filter(|(node, _)| !nodes.contains(**node));
                let strays: u64 = strays.map(|(_, bytes)| bytes).sum();
                data.retain(|node, _| nodes.contains(*node));
                *data.entry(target).or_default() += strays;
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
