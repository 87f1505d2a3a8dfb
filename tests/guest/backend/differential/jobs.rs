//! What a scheduler does: jobs, steps and tasks that start, change and end, with processes in them.

use std::sync::Arc;

use fastrand::Rng;
use pinfold::cgroup::{
    Ceilings, Cgroup, Hierarchy, Job, Leftovers, Limits, Partition, Resized, Step,
};
use pinfold::kernel::Region;
use pinfold::{
    Backend, BackendError, Child, CpuId, CpuSet, Devices, Grant, JobSpec, MemoryPolicy, NodeSet,
    Pid, Place, Placement, Signal, Task, Topology,
};

use super::operation::{cpus, nodes, pick};
use super::{Side, show, show_placed};
use crate::backend::command;
use crate::support::eventually;

const USERS: [&str; 3] = ["ann", "ann", "bob"];
/// Step `n` belongs to job `n % 3`.
const STEPS: usize = 5;
const CHILDREN: usize = 4;

/// Jobs, steps and children are named by their slots. An operation on an empty slot does nothing.
#[derive(Debug)]
pub(super) enum Operation {
    /// Starts the job, or resizes it if it is running.
    Job(usize, Limits),
    EndJob(usize),
    /// Starts the step, or resizes it if it is running. With the flag, the limits are first cut to
    /// the job's.
    Step(usize, Limits, bool),
    AddTask(usize, Limits, bool),
    /// With the flag, ends the step by polling.
    EndStep(usize, Leftovers, bool),
    /// Starts the child in the step's latest cgroup, or moves it there if it is running. A new
    /// child is bound to those of the nodes that its cgroup has.
    Place(usize, usize, Option<CpuSet>, NodeSet, bool),
    Persist(usize),
    /// Drops the handles of a persistent job and its steps, collects, and adopts them again.
    Restart(usize),
    /// Freezes or thaws.
    Freeze(Target, bool),
    Signal(Target, Signal),
    /// Moves the job to a grant with a task on each of these sets.
    Apply(usize, [CpuSet; 2]),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    Job(usize),
    Step(usize),
    /// The step's latest cgroup.
    Task(usize),
}

pub(super) struct Jobs {
    backend: Arc<dyn Backend>,
    hierarchy: Hierarchy,
    steps: [Option<(Step, Vec<Cgroup>)>; STEPS],
    jobs: [Option<Job>; USERS.len()],
    children: [Option<Child>; CHILDREN],
    /// The grant that each job was last given.
    grants: [Option<Grant>; USERS.len()],
    topology: Topology,
}

fn limits(random: &mut Rng, cpus: CpuSet) -> Limits {
    let mut limits = Limits::new(cpus, nodes(random));
    limits.memory_bytes = pick(random, &[None, None, Some(256 << 20), Some(512 << 20)]);
    limits.millicpus = pick(random, &[None, None, Some(1), Some(200), Some(2501)]);
    limits.max_millicpus = pick(random, &[None, None, None, Some(1500), Some(4000)]);
    limits
}

fn cut(limits: &Limits, to_parent: bool, parent: Limits) -> Limits {
    let mut cut = limits.clone();
    if to_parent {
        cut.cpus &= &parent.cpus;
        cut.nodes &= &parent.nodes;
    }
    cut
}

fn grant(tasks: &[CpuSet]) -> Grant {
    let task = |(rank, cpus): (u32, &CpuSet)| {
        let mut task = Task::new(Some(cpus.clone()), Default::default());
        task.rank = rank;
        task
    };
    let job = JobSpec::tasks(tasks.len() as u32);
    Grant::new(
        tasks.iter().collect(),
        job,
        (0..).zip(tasks).map(task).collect(),
    )
}

fn show_resized(resized: &Resized) -> String {
    let pins = resized
        .repinned
        .iter()
        .map(|moved| format!("{} to {}", moved.from, moved.to));
    let pages = resized
        .migrated
        .iter()
        .map(|moved| format!("{} {}", moved.nodes, moved.stale_policy));
    Vec::from_iter(pins.chain(pages)).join("; ")
}

impl Jobs {
    fn group(&self, target: Target) -> Option<&Cgroup> {
        match target {
            Target::Job(slot) => self.jobs[slot].as_deref(),
            Target::Step(slot) => self.steps[slot].as_ref().map(|(step, _)| &**step),
            Target::Task(slot) => self.steps[slot].as_ref()?.1.last(),
        }
    }

    fn reap(&mut self, killed: &[Pid]) -> Result<(), BackendError> {
        let was_killed = |child: &mut Child| killed.contains(&child.pid());
        let mut children = self
            .children
            .iter_mut()
            .filter_map(|slot| slot.take_if(was_killed));
        children.try_for_each(|child| child.wait().map(drop))
    }

    fn restart(&mut self, slot: usize) -> Result<String, BackendError> {
        let (name, listed) = (slot.to_string(), self.hierarchy.jobs()?);
        if listed.iter().all(|job| job.name != name) {
            return Ok(format!(
                "{:?}",
                self.hierarchy.adopt(USERS[slot], &name).err()
            ));
        }
        self.jobs[slot] = None;
        (slot..STEPS)
            .step_by(USERS.len())
            .for_each(|step| self.steps[step] = None);
        let meanwhile = format!(
            "{:?} {:?}",
            self.hierarchy.collect()?,
            self.hierarchy.jobs()?
        );
        let job = self.jobs[slot].insert(self.hierarchy.adopt(USERS[slot], &name)?);
        for step in job.adopt_steps()? {
            let (slot, tasks) = (step.name().parse::<usize>().unwrap(), step.tasks()?);
            self.steps[slot] = Some((step, tasks));
        }
        Ok(meanwhile)
    }

    fn end_step(
        &mut self,
        slot: usize,
        leftovers: Leftovers,
        polls: bool,
    ) -> Result<(), BackendError> {
        let Some((step, _)) = self.steps[slot].take() else {
            return Ok(());
        };
        let inside = step.processes()?;
        if polls {
            let mut ending = step.begin_end(leftovers);
            eventually("the step has ended", || ending.try_finish().unwrap());
        } else {
            step.end(leftovers)?;
        }
        self.reap(if leftovers == Leftovers::Kill {
            &inside
        } else {
            &[]
        })
    }

    fn place(&mut self, child: usize, placement: Placement) -> String {
        let slot = &mut self.children[child];
        show_placed(match slot {
            Some(child) => self.backend.place_process(child.pid(), placement),
            None => self
                .backend
                .spawn(placement, command(&["sleep", "600"]))
                .map(|child| slot.insert(child).report().clone()),
        })
    }

    fn try_apply(&mut self, operation: &Operation) -> Result<String, BackendError> {
        match *operation {
            Operation::Job(slot, ref limits) => match &mut self.jobs[slot] {
                Some(job) => return Ok(show_resized(&job.resize(limits)?)),
                free => {
                    let name = slot.to_string();
                    *free = Some(self.hierarchy.start_job(USERS[slot], &name, limits)?);
                }
            },
            Operation::EndJob(slot) => self.jobs[slot].take().map_or(Ok(()), Job::end)?,
            Operation::Step(slot, ref limits, inside) => {
                if let Some(job) = &self.jobs[slot % USERS.len()] {
                    let limits = cut(limits, inside, job.granted()?);
                    match &mut self.steps[slot] {
                        Some((step, _)) => return Ok(show_resized(&step.resize(&limits)?)),
                        free => *free = Some((job.start_step(&slot.to_string(), &limits)?, vec![])),
                    }
                }
            }
            Operation::AddTask(slot, ref limits, inside) => {
                if let Some((step, tasks)) = &mut self.steps[slot] {
                    let limits = cut(limits, inside, step.granted()?);
                    tasks.push(step.add_task(&(tasks.len() % 2).to_string(), &limits)?);
                }
            }
            Operation::EndStep(slot, leftovers, polls) => self.end_step(slot, leftovers, polls)?,
            Operation::Persist(slot) => self.jobs[slot].iter().try_for_each(Job::persist)?,
            Operation::Restart(slot) => return self.restart(slot),
            Operation::Freeze(target, frozen) => match self.group(target) {
                Some(group) if frozen => {
                    group.freeze()?;
                    eventually("the group is frozen", || group.is_frozen().unwrap());
                }
                Some(group) => group.thaw()?,
                None => {}
            },
            Operation::Signal(target, signal) => {
                if let Some(group) = self.group(target) {
                    let (inside, was_frozen) = (group.processes()?, group.is_frozen()?);
                    group.signal(signal)?;
                    if signal == Signal::KILL {
                        self.reap(&inside)?;
                    }
                    return Ok(format!("{} {was_frozen}", inside.len()));
                }
            }
            Operation::Apply(slot, ref tasks) => {
                if let Some(job) = &self.jobs[slot] {
                    let (whole, new) = (grant(&[job.granted()?.cpus]), grant(tasks));
                    let old = self.grants[slot].as_ref().unwrap_or(&whole);
                    let resized = job.apply(&self.topology, old, &new)?;
                    self.grants[slot] = Some(new);
                    return Ok(show_resized(&resized));
                }
            }
            Operation::Place(child, step, ref cpus, ref nodes, best_effort) => {
                if let Some((step, tasks)) = &self.steps[step] {
                    let group = tasks.last().unwrap_or(step);
                    let (mut whole, nodes) = (
                        Placement::new().cgroup(group),
                        nodes & &group.granted()?.nodes,
                    );
                    if self.children[child].is_none() && !nodes.is_empty() {
                        whole = whole.memory(MemoryPolicy::Bind, nodes);
                    }
                    let placement = cpus.iter().cloned().fold(whole, Placement::cpus);
                    return Ok(self.place(child, placement.best_effort(best_effort)));
                }
            }
        }
        Ok(String::new())
    }
}

impl Side for Jobs {
    type Operation = Operation;

    fn new(backend: Arc<dyn Backend>, _: Region) -> Self {
        let everywhere = backend.online_cpus().unwrap();
        backend
            .set_affinity(backend.current_thread(), &everywhere)
            .unwrap();
        Self {
            hierarchy: Hierarchy::find(backend.clone()).unwrap(),
            topology: backend.topology(Devices::Skip).unwrap(),
            grants: Default::default(),
            backend,
            steps: Default::default(),
            jobs: Default::default(),
            children: Default::default(),
        }
    }

    fn random(random: &mut Rng) -> Operation {
        let (job, step) = (random.usize(..USERS.len()), random.usize(..STEPS));
        let (some_cpus, inside) = (cpus(random), random.u8(..8) > 0);
        let target = pick(
            random,
            &[Target::Job(job), Target::Step(step), Target::Task(step)],
        );
        match random.u8(..125) {
            0..=9 => Operation::Job(job, limits(random, some_cpus)),
            // Narrow jobs leave each other room for partitions.
            10..=24 => {
                let first = random.u32(..14);
                let cpus = (first..first + random.u32(1..4)).map(CpuId).collect();
                let kinds = [Partition::Shared, Partition::Exclusive, Partition::Isolated];
                Operation::Job(
                    job,
                    limits(random, cpus).with_partition(pick(random, &kinds)),
                )
            }
            25..=27 => Operation::EndJob(job),
            28..=54 => Operation::Step(step, limits(random, some_cpus), inside),
            55..=64 => Operation::AddTask(step, limits(random, some_cpus), inside),
            65..=72 => Operation::EndStep(
                step,
                pick(random, &[Leftovers::Kill, Leftovers::MoveOut]),
                random.bool(),
            ),
            100..=102 => Operation::Persist(job),
            103..=107 => Operation::Restart(job),
            108..=115 => Operation::Freeze(target, random.u8(..3) == 0),
            116..=118 => {
                Operation::Signal(target, pick(random, &[Signal::KILL, Signal(0), Signal(99)]))
            }
            119.. => {
                let first = random.u32(..14);
                Operation::Apply(job, [some_cpus, (first..first + 2).map(CpuId).collect()])
            }
            _ => {
                let cpus = random.bool().then_some(some_cpus);
                Operation::Place(
                    random.usize(..CHILDREN),
                    step,
                    cpus,
                    nodes(random),
                    random.bool(),
                )
            }
        }
    }

    fn apply(&mut self, operation: &Operation) -> String {
        self.try_apply(operation).unwrap_or_else(|error| {
            if let BackendError::Os(error) = error {
                return show::<()>(Err(error));
            }
            let debug = format!("{error:?}");
            let kind: Vec<_> = debug.split(['(', ')', ' ']).take(2).collect();
            format!("Err({kind:?})\n{error}")
        })
    }

    fn observe(&self, _: bool) -> Vec<String> {
        let backend = &*self.backend;
        let steps = self.steps.iter().flatten();
        let groups = steps.flat_map(|(step, tasks)| tasks.iter().chain([&**step]));
        let groups = groups.chain(self.jobs.iter().flatten().map(|job| &**job));
        let granted = groups.map(|group| {
            // The amounts of time and memory differ, so only their presence is compared.
            let usage = group.usage().unwrap();
            let known = (
                usage.cpu_time.is_some(),
                usage.peak_memory_bytes.is_some(),
                usage.oom_kills,
            );
            let state = (
                group.is_frozen(),
                group.has_processes(),
                group.processes().unwrap().len(),
            );
            format!(
                "{} {} {known:?} {state:?}",
                group.name(),
                group.granted().unwrap()
            )
        });
        let weights = ["ann", "bob"].map(|user| {
            let files = [("", "cpu.weight"), ("cpu,cpuacct", "cpu.shares")];
            let file = |(tree, name)| format!("/sys/fs/cgroup/{tree}/pinfold/user-{user}/{name}");
            format!(
                "{:?}",
                files.map(|place| backend.read_control(file(place).as_ref()).ok())
            )
        });
        let children = self.children.iter().flatten().map(Child::pid).map(|child| {
            let cgroups = backend.memberships(child).unwrap().into_iter();
            let mut cgroups: Vec<_> = cgroups.map(|tree| tree.path).collect();
            cgroups.retain(|path| path.parent().is_some());
            cgroups.sort();
            let ceilings = Ceilings::of(backend, child).unwrap();
            let ceilings = (ceilings.memory_bytes, ceilings.cpu_quota);
            let policy = backend.footprint(child).unwrap().policy;
            format!(
                "{} {policy} {ceilings:?} {cgroups:?}",
                show(backend.affinity(child))
            )
        });
        granted
            .chain(weights)
            .chain([format!("{:?}", self.hierarchy.jobs())])
            .chain(children)
            .chain([show(backend.affinity(backend.current_thread()))])
            .collect()
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        // Steps first: dropping would leave persistent ones, and a frozen child may not die.
        for (step, _) in self.steps.iter_mut().flat_map(Option::take) {
            let _ = step.end(Leftovers::Kill);
        }
        for job in self.jobs.iter_mut().flat_map(Option::take) {
            let _ = job.end();
        }
        for child in self.children.iter().flatten() {
            let _ = child.signal(Signal::KILL).and_then(|()| child.wait());
        }
    }
}
