//! Raw calls and single placements.

use std::path::PathBuf;
use std::sync::Arc;

use pinfold::kernel::Region;
use pinfold::plan::Memory;
use pinfold::{Backend, Child, CpuSet, Pid, Place, Placement, Signal};

use super::operation::{CHILDREN, ChildOrCaller, GROUPS, OnRange, Operation};
use super::{Side, show, show_placed};
use crate::backend::{command, cpuset_root, is_v2};

const FILES: [&str; 14] = [
    "cpuset.cpus",
    "cpuset.mems",
    "cpuset.cpus.effective",
    "cpuset.mems.effective",
    "cpuset.effective_cpus",
    "cpuset.effective_mems",
    "cpuset.memory_migrate",
    "cgroup.clone_children",
    "cgroup.subtree_control",
    "cgroup.controllers",
    "cgroup.type",
    "cgroup.events",
    "memory.max",
    "cpu.max",
];

pub(super) struct Calls {
    backend: Arc<dyn Backend>,
    root: PathBuf,
    region: Region,
    children: [Option<Child>; CHILDREN],
}

fn placement(cpus: &CpuSet, memory: &Memory, best_effort: bool) -> Placement {
    Placement::new()
        .cpus(cpus.clone())
        .memory(memory.policy, memory.nodes.clone())
        .best_effort(best_effort)
}

impl Calls {
    fn path(&self, group: &str) -> PathBuf {
        self.root.join("sandbox").join(group).components().collect()
    }

    fn id(&self, who: ChildOrCaller) -> Pid {
        who.map_or_else(
            || self.backend.current_thread(),
            |slot| {
                self.children[slot]
                    .as_ref()
                    .map_or(Pid(1 << 30), Child::pid)
            },
        )
    }

    fn kill(&mut self, slot: usize) -> String {
        format!(
            "{:?}",
            self.children[slot]
                .take()
                .map(|child| (child.signal(Signal::KILL), child.wait()))
        )
    }

    fn pages(&self, region: Region) -> String {
        let pages = self.backend.locate(region).unwrap().into_iter();
        pages
            .map(|node| node.map_or('.', |node| char::from(b'0' + node.0 as u8)))
            .collect()
    }
}

impl Side for Calls {
    type Operation = Operation;

    fn new(backend: Arc<dyn Backend>, region: Region) -> Self {
        let root = cpuset_root();
        if is_v2() {
            backend
                .write_control(&root.join("cgroup.subtree_control"), "+cpuset +cpu +memory")
                .unwrap();
        }
        backend
            .set_affinity(backend.current_thread(), &backend.online_cpus().unwrap())
            .unwrap();
        Self {
            backend,
            root,
            region,
            children: Default::default(),
        }
    }

    fn random(random: &mut fastrand::Rng) -> Operation {
        Operation::random(random)
    }

    fn apply(&mut self, operation: &Operation) -> String {
        let backend = self.backend.clone();
        match operation {
            Operation::SetAffinity(who, cpus) => show(backend.set_affinity(self.id(*who), cpus)),
            Operation::SetPolicy(memory) => show(backend.set_policy(memory)),
            Operation::PlaceThread(cpus, memory, best_effort) => show_placed(
                backend
                    .place_thread(placement(cpus, memory, *best_effort))
                    .map(|placed| placed.report().clone()),
            ),
            Operation::PlaceProcess(slot, cpus, best_effort) => show_placed(backend.place_process(
                self.id(Some(*slot)),
                placement(cpus, &Memory::default(), *best_effort),
            )),
            Operation::Spawn(slot, cpus, memory, best_effort) => {
                let spawned = backend.spawn(
                    placement(cpus, memory, *best_effort),
                    command(&["sleep", "600"]),
                );
                show_placed(spawned.map(|child| {
                    self.kill(*slot);
                    self.children[*slot].insert(child).report().clone()
                }))
            }
            Operation::Kill(slot) => self.kill(*slot),
            Operation::Mkdir(group) => show(backend.make_cgroup(&self.path(group), false)),
            Operation::Rmdir(group) => show(backend.remove_cgroup(&self.path(group))),
            Operation::Write(group, file, text) => {
                show(backend.write_control(&self.path(group).join(file), text))
            }
            Operation::Attach(who, group) => {
                let cgroup = group.map_or(self.root.clone(), |group| self.path(group));
                show(
                    backend.write_control(&cgroup.join("cgroup.procs"), &self.id(*who).to_string()),
                )
            }
            Operation::OnOneCpu(nth, pages, operation) => {
                let me = backend.current_thread();
                backend
                    .set_affinity(me, &backend.online_cpus().unwrap())
                    .unwrap();
                let allowed = backend.affinity(me).unwrap();
                backend
                    .set_affinity(me, &allowed.iter().nth(nth % allowed.len()).unwrap().into())
                    .unwrap();
                let region =
                    Region::new(self.region.address + pages.start * 4096, pages.len() * 4096);
                let result = show(match operation {
                    OnRange::Bind(memory, resident) => {
                        backend.bind_range(region, memory, *resident)
                    }
                    OnRange::Populate => backend.populate(region),
                });
                format!(
                    "{result}\n{} {}",
                    show(backend.range_policy(region.address)),
                    self.pages(region)
                )
            }
        }
    }

    /// Observes the threads after every operation, and if `thorough` also every file and page.
    fn observe(&self, thorough: bool) -> Vec<String> {
        let backend = &self.backend;
        let everyone = || {
            (0..CHILDREN)
                .map(Some)
                .chain([None])
                .map(|who| self.id(who))
        };
        let mut seen: Vec<_> = everyone().map(|id| show(backend.affinity(id))).collect();
        seen.extend([show(backend.policy()), show(backend.allowed_nodes())]);
        if thorough {
            seen.push(self.pages(self.region));
            for (group, path) in GROUPS.map(|group| (group, self.path(group))) {
                if let Ok(members) = backend.read_control(&path.join("cgroup.procs")) {
                    seen.push(format!("{group} has {}", members.lines().count()));
                    seen.extend(FILES.iter().filter_map(|file| {
                        Some(format!(
                            "{file}={}",
                            backend.read_control(&path.join(file)).ok()?
                        ))
                    }));
                }
            }
        }
        seen
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        (0..CHILDREN).for_each(|slot| drop(self.kill(slot)));
        self.apply(&Operation::Attach(None, None));
        GROUPS
            .iter()
            .rev()
            .for_each(|group| drop(self.apply(&Operation::Rmdir(group))));
    }
}
