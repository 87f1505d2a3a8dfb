//! Generated orders of events, with restarts at any point.

use std::collections::BTreeMap;

use pinfold::{CpuSet, Level, NodeSet};
use pinfold_nri::api;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::mock;
use crate::model::{Cgroup, Model};

const MACHINE: &str = "pack:2 numa:2(memory=1GiB) l3:2 core:2 pu:2";
const JOBS: &[&str] = &[
    "",
    "",
    "",
    "smt = 1",
    "whole_cores = true",
    "require_one = 'l3'",
    "prefer_one = 'numa'\nroles = { io = 1 }",
];
const SIZES: &[i64] = &[100, 1500, 1000, 1000, 2000, 2000, 3000, 4000, 6000, 12000];
const MIBS: &[i64] = &[16, 16, 16, 300, 700, 1200];
const PROBE: &str = "probe-main";

#[derive(Clone, Debug)]
enum Event {
    /// A pod's init container, its other containers, its annotation and its devices.
    Pod(Option<i64>, Vec<(i64, i64)>, &'static str, &'static str),
    Crash(Index),
    Restart(Index),
    Resize(Index, i64, i64),
    StopPod(Index),
    SwitchCpu(u32),
    KillPlugin,
    KillRuntime,
    /// The plugin answers a container's restart too late, and is dropped.
    AnswerLate(Index),
    Connect,
    Reboot,
}

fn event() -> impl Strategy<Value = Event> {
    let (size, index) = (|| (select(SIZES), select(MIBS)), any::<Index>);
    let pod = (
        prop::option::weighted(0.3, select(SIZES)),
        prop::collection::vec(size(), 1..3),
        select(JOBS),
        select(&["", "", "8-15", "24-31"][..]),
    );
    prop_oneof![
        12 => pod.prop_map(|(init, sizes, job, near)| Event::Pod(init, sizes, job, near)),
        4 => index().prop_map(Event::Crash),
        4 => index().prop_map(Event::Restart),
        6 => (index(), size()).prop_map(|(index, (cpus, mib))| Event::Resize(index, cpus, mib)),
        6 => index().prop_map(Event::StopPod),
        3 => (1..32u32).prop_map(Event::SwitchCpu),
        3 => Just(Event::KillPlugin),
        2 => Just(Event::KillRuntime),
        1 => index().prop_map(Event::AnswerLate),
        10 => Just(Event::Connect),
        1 => Just(Event::Reboot),
    ]
}

struct World {
    model: Model,
    /// The containers that kubelet will restart.
    crashed: Vec<api::Container>,
    /// The grants that must not move, also of crashed containers.
    fixed_grants: BTreeMap<String, Cgroup>,
    /// Whether the plugin has died since it was last connected.
    has_died: bool,
}

impl World {
    fn new(reserved: &str) -> Self {
        let mut model = Model::new(MACHINE.parse().unwrap(), reserved);
        model.run("probe", 0, "").unwrap();
        let (crashed, fixed_grants) = Default::default();
        Self {
            model,
            crashed,
            fixed_grants,
            has_died: false,
        }
    }

    fn pick(&self, index: Index) -> Option<String> {
        let names = Vec::from_iter(self.model.running.keys().filter(|&name| name != PROBE));
        (!names.is_empty()).then(|| index.get(&names).to_string())
    }

    fn take_crashed(&mut self, index: Index) -> Option<(api::Pod, api::Container)> {
        let count = Some(self.crashed.len()).filter(|&count| count > 0)?;
        let container = self.crashed.remove(index.index(count));
        Some((self.model.pods[&container.pod_id].clone(), container))
    }

    fn stop_pod(&mut self, id: &str) {
        self.model.stop_pod(id);
        self.crashed.retain(|container| container.pod_id != id);
        self.fixed_grants
            .retain(|name, _| !name.starts_with(&format!("{id}-")));
    }

    fn play(&mut self, event: Event) -> Option<()> {
        match event {
            Event::Pod(init, sizes, job, near) => {
                let sum: i64 = sizes.iter().map(|size| size.0).sum();
                let name = format!("p{}", self.model.pods.len());
                let mut pod = mock::pod(&name, sum.max(init.unwrap_or(0)));
                pod.annotations.insert("pinfold/job".into(), job.into());
                if let Some(init) = init {
                    _ = self
                        .model
                        .create(&pod, mock::container(&pod, "init", init, 16));
                    self.model.stop(&format!("{name}-init"));
                }
                for (name, (millicpus, mib)) in ["a", "b"].into_iter().zip(sizes) {
                    let mut container = mock::container(&pod, name, millicpus, mib);
                    container.env.push(format!("NEAR={near}").into());
                    _ = self.model.create(&pod, container);
                }
            }
            Event::Crash(index) => {
                let name = self.pick(index)?;
                let mut next = self.model.running[&name].record.clone();
                let (millicpus, mib) = size(&next);
                (next.id, next.linux.resources) = (name.clone(), mock::resources(millicpus, mib));
                self.crashed.push(next);
                if self.has_died {
                    self.fixed_grants.remove(&name);
                }
                self.model.stop(&name);
            }
            Event::Restart(index) => {
                let (pod, container) = self.take_crashed(index)?;
                let must_start = self.fixed_grants.contains_key(&container.id);
                let started = self.model.create(&pod, container);
                assert!(started.is_ok() || !must_start, "{started:?}");
            }
            Event::AnswerLate(index) => {
                let (pod, container) = self.take_crashed(index)?;
                if std::mem::take(&mut self.model.is_connected) {
                    _ = self.model.node.create(&pod, &container, &|_| CpuSet::new());
                    self.model.node.take_updates();
                }
                self.model.create(&pod, container).unwrap();
            }
            Event::Resize(index, millicpus, mib) => {
                let name = self.pick(index)?;
                self.model.resize(&name, millicpus, mib).ok()?;
                let (old, new) = (self.fixed_grants.remove(&name)?, &self.model.running[&name]);
                let is_plain = self.job(&new.record).is_empty();
                if self.model.is_connected && new.cgroup.has_grant() && is_plain {
                    let kept = (&old.cpus & &new.cgroup.cpus).len();
                    assert_eq!(kept, old.cpus.len().min(new.cgroup.cpus.len()), "{name}");
                }
            }
            Event::StopPod(index) => {
                let id = self.model.running[&self.pick(index)?].record.pod_id.clone();
                self.stop_pod(&id);
            }
            Event::SwitchCpu(cpu) => {
                let held = |cpus: &CpuSet| cpus.iter().any(|own| own.0 / 2 == cpu / 2);
                // The pool takes a grant's CPU if it loses its last.
                let was_last = self.model.running[PROBE].cgroup.cpus.len() == 1;
                let stays = self.model.is_connected && !was_last;
                self.fixed_grants
                    .retain(|_, cgroup| stays && !held(&cgroup.cpus));
                self.model.switch_cpu(cpu);
            }
            Event::KillPlugin => {
                // After a restart, the plugin can recover only the grants that the runtime has on
                // record.
                let running = &self.model.running;
                self.fixed_grants.retain(|name, cgroup| {
                    let record = running.get(name).map(|one| &one.record.linux.resources);
                    record.is_some_and(|record| Cgroup::of(record) == *cgroup)
                });
                self.has_died = true;
                self.model.kill_plugin();
            }
            Event::KillRuntime => self.model.is_connected = false,
            Event::Connect => {
                self.has_died = false;
                self.model.connect();
            }
            Event::Reboot => {
                self.model.kill_plugin();
                for id in Vec::from_iter(self.model.pods.keys().cloned()) {
                    self.stop_pod(&id);
                }
                self.model.run("probe", 0, "").unwrap();
            }
        }
        Some(())
    }

    fn job(&self, container: &api::Container) -> &str {
        &self.model.pods[&container.pod_id].annotations["pinfold/job"]
    }

    fn check(&mut self) {
        let (model, machine) = (&self.model, self.model.machine());
        let (pool, mut held) = (&model.running[PROBE].cgroup.cpus, CpuSet::new());
        assert!(!pool.is_empty() && pool.is_subset(machine.cpus()));
        assert!((&model.reserved & machine.cpus()).is_subset(pool));
        let mut bound: Vec<(&NodeSet, i64)> = Vec::new();
        for (name, one) in &model.running {
            let (Cgroup { cpus, nodes, quota }, job) = (&one.cgroup, self.job(&one.record));
            let (millicpus, mib) = size(&one.record);
            if let Some(before) = self.fixed_grants.get(name) {
                assert_eq!(&one.cgroup, before, "{name} has moved");
            }
            if !one.cgroup.has_grant() {
                assert_eq!((cpus, *quota), (pool, millicpus * 100), "{name}");
                assert!(nodes.is_empty() || nodes.len() == 4, "{name}");
                let has_room = (pool - &model.reserved).len() as i64 * 1000 > millicpus;
                let is_easy = job.is_empty() && mib == 16 && self.memory_asked() < 4096;
                let is_whole = millicpus > 0 && millicpus % 1000 == 0;
                assert!(
                    !(is_whole && is_easy && has_room),
                    "{name} waits needlessly"
                );
                continue;
            }
            let threads = if job == "smt = 1" { 2 } else { 1 };
            assert_eq!(cpus.len() as i64 * threads * 1000, millicpus, "{name}");
            let mut own = cpus.clone();
            if ["smt = 1", "whole_cores = true"].contains(&job) {
                let core = |cpu| &machine.domain_of(Level::Core, cpu).unwrap().cpus;
                own = &cpus.iter().map(core).collect::<CpuSet>() - &model.reserved;
                assert!(own.len() as i64 * 1000 <= millicpus, "{name}");
            }
            if job.starts_with("require_one") {
                assert_eq!(machine.indexes_in(Level::L3, cpus).len(), 1, "{name}");
            }
            assert!(own.is_subset(machine.cpus()), "{name}");
            assert!(own.is_disjoint(pool), "{name} has CPUs of the pool");
            assert!(own.is_disjoint(&held), "{name} has CPUs of another");
            held |= &own;
            bound.push((nodes, mib));
        }
        // Every set of NUMA nodes has room for the memory of all containers that are confined to
        // it.
        for mask in 1..16u32 {
            let inside = |nodes: &NodeSet| nodes.iter().all(|node| mask >> node.0 & 1 == 1);
            let sum: i64 = bound.iter().filter(|it| inside(it.0)).map(|it| it.1).sum();
            assert!(sum <= 1024 * i64::from(mask.count_ones()), "{bound:?}");
        }
        let holders = model
            .running
            .iter()
            .filter(|(_, one)| one.cgroup.has_grant());
        let holders = holders.map(|(name, one)| (name.clone(), one.cgroup.clone()));
        self.fixed_grants.extend(holders);
    }

    /// An upper bound on the MiB that all containers request. It allows 16 MiB each for a finished
    /// init container.
    fn memory_asked(&self) -> i64 {
        let records = self.model.running.values().map(|one| &one.record);
        records.chain(&self.crashed).map(|it| size(it).1 + 16).sum()
    }
}

/// In millicpus and MiB.
fn size(container: &api::Container) -> (i64, i64) {
    let resources = container.linux.resources.clone();
    let shares = resources.cpu.unwrap().shares.unwrap().value;
    let is_its = |millicpus: &&i64| **millicpus * 1024 / 1000 == shares;
    let bytes = resources.memory.unwrap().limit.unwrap().value;
    (*SIZES.iter().find(is_its).unwrap_or(&0), bytes >> 20)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() })]

    #[test]
    fn no_cpu_is_given_twice_and_the_node_ends_empty(
        reserved in select(&["", "0-1", "0,17"][..]),
        events in prop::collection::vec(event(), 0..50),
    ) {
        let mut world = World::new(reserved);
        for event in events.into_iter().chain([Event::Connect]) {
            world.play(event);
            if world.model.is_connected {
                world.check();
            }
        }
        let ids = Vec::from_iter(world.model.pods.keys().cloned());
        ids.iter().filter(|&id| id != "probe").for_each(|id| world.stop_pod(id));
        let machine = world.model.machine();
        prop_assert_eq!(&world.model.running[PROBE].cgroup.cpus, machine.cpus());
        prop_assert!(world.model.node.status().starts_with("no container holds CPUs"));
        prop_assert_eq!(world.model.node.cgroups().len(), 1);
    }
}
