//! A runtime in memory, which calls a [`Node`] as containerd would and keeps what it answers.

use std::collections::BTreeMap;

use pinfold::{CpuId, CpuSet, NodeSet, Topology};
use pinfold_nri::api::{self, Number};
use pinfold_nri::{CpuSettings, Node};

use crate::mock;

/// What the kernel has for a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Cgroup {
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
    pub(crate) quota: i64,
}

impl Cgroup {
    pub(crate) fn of(resources: &api::Resources) -> Self {
        let cpu = resources.cpu.clone().unwrap_or_default();
        Self {
            cpus: cpu.cpus.parse().unwrap(),
            nodes: cpu.mems.parse().unwrap(),
            quota: Number::of(cpu.quota).unwrap_or(0),
        }
    }

    pub(crate) fn has_grant(&self) -> bool {
        self.quota == CpuSettings::NO_QUOTA
    }

    fn write(&mut self, new: Self) {
        if !new.cpus.is_empty() {
            self.cpus = new.cpus;
        }
        if !new.nodes.is_empty() {
            self.nodes = new.nodes;
        }
        if new.quota != 0 {
            self.quota = new.quota;
        }
    }
}

pub(crate) struct Running {
    pub(crate) record: api::Container,
    pub(crate) cgroup: Cgroup,
    pub(crate) variables: BTreeMap<String, String>,
}

impl Running {
    fn apply(&mut self, change: &api::Resources) {
        self.cgroup.write(Cgroup::of(change));
        let (record, new) = (
            &mut self.record.linux.resources,
            change.cpu.as_ref().unwrap(),
        );
        record.memory = change.memory.clone().or(record.memory.take());
        let cpu = record.cpu.get_or_insert_default();
        (cpu.shares, cpu.quota) = (new.shares.or(cpu.shares), new.quota.or(cpu.quota));
        for (old, new) in [(&mut cpu.cpus, &new.cpus), (&mut cpu.mems, &new.mems)] {
            if !new.is_empty() {
                old.clone_from(new);
            }
        }
    }
}

pub(crate) struct Model {
    pub(crate) node: Node,
    pub(crate) is_connected: bool,
    pub(crate) pods: BTreeMap<String, api::Pod>,
    /// By `POD-CONTAINER`.
    pub(crate) running: BTreeMap<String, Running>,
    /// The machine with all of its CPUs online.
    pub(crate) full_machine: Topology,
    pub(crate) offline: CpuSet,
    pub(crate) reserved: CpuSet,
    created: u32,
}

/// A container's variable `NEAR` stands for its devices.
fn locate(container: &api::Container) -> CpuSet {
    let near = container
        .env
        .iter()
        .find_map(|it| it.strip_prefix(b"NEAR="));
    near.map_or(CpuSet::new(), |cpus| {
        str::from_utf8(cpus).unwrap().parse().unwrap()
    })
}

impl Model {
    pub(crate) fn new(full_machine: Topology, reserved: &str) -> Self {
        let reserved: CpuSet = reserved.parse().unwrap();
        let mut model = Self {
            node: Node::new(&full_machine, reserved.clone()),
            is_connected: false,
            pods: BTreeMap::new(),
            running: BTreeMap::new(),
            full_machine,
            offline: CpuSet::new(),
            reserved,
            created: 0,
        };
        model.connect();
        model
    }

    pub(crate) fn of(machine: &str) -> Self {
        Self::new(machine.parse().unwrap(), "")
    }

    pub(crate) fn machine(&self) -> Topology {
        let mut facts = self.full_machine.description();
        facts.cpus -= &self.offline;
        facts.order = None;
        Topology::new(facts).unwrap()
    }

    pub(crate) fn cpus(&self, name: &str) -> String {
        self.running[name].cgroup.cpus.to_string()
    }

    /// Starts a pod whose one container is `NAME-main`.
    pub(crate) fn run(&mut self, name: &str, millicpus: i64, job: &str) -> Result<(), String> {
        let mut pod = mock::pod(name, millicpus);
        pod.annotations.insert("pinfold/job".into(), job.into());
        self.create(&pod, mock::container(&pod, "main", millicpus, 64))
    }

    pub(crate) fn create(
        &mut self,
        pod: &api::Pod,
        mut record: api::Container,
    ) -> Result<(), String> {
        self.pods.insert(pod.id.clone(), pod.clone());
        self.created += 1;
        let name = record.id.clone();
        record.id += &format!("#{}", self.created);
        let mut new = Running {
            cgroup: Cgroup::of(&record.linux.resources),
            variables: BTreeMap::new(),
            record,
        };
        if self.is_connected {
            let created = self.node.create(pod, &new.record, &locate);
            let adjustment = created.inspect_err(|_| {
                self.node.stop(&new.record);
                self.reply();
            })?;
            new.apply(&adjustment.linux.unwrap().resources.unwrap());
            let variables = adjustment.env.into_iter();
            new.variables = variables.map(|it| (it.name, it.value)).collect();
            self.reply();
            self.node.started(pod, &new.record, &locate);
        }
        self.running.insert(name, new);
        self.enforce();
        Ok(())
    }

    pub(crate) fn resize(&mut self, name: &str, millicpus: i64, mib: i64) -> Result<(), String> {
        let (one, change) = (
            self.running.get_mut(name).unwrap(),
            mock::resources(millicpus, mib),
        );
        if self.is_connected {
            let pod = &self.pods[&one.record.pod_id];
            self.node.resize(pod, &one.record, &change, &locate)?;
        }
        one.apply(&change);
        self.reply();
        Ok(())
    }

    pub(crate) fn stop(&mut self, name: &str) {
        if let Some(stopped) = self.running.remove(name).filter(|_| self.is_connected) {
            self.node.stop(&stopped.record);
            self.reply();
        }
    }

    /// The runtime goes on listing a stopped sandbox.
    pub(crate) fn stop_pod(&mut self, id: &str) {
        for name in Vec::from_iter(self.running.keys().cloned()) {
            if self.running[&name].record.pod_id == id {
                self.stop(&name);
            }
        }
        self.pods.get_mut(id).unwrap().pid = 0;
        if self.is_connected {
            self.node.stop_pod(id);
            self.enforce();
        }
    }

    pub(crate) fn switch_cpu(&mut self, cpu: u32) {
        self.offline ^= &CpuId(cpu).into();
        self.node.set_machine(&self.machine());
        self.enforce();
    }

    pub(crate) fn kill_plugin(&mut self) {
        self.node = Node::new(&self.machine(), self.reserved.clone());
        self.is_connected = false;
    }

    pub(crate) fn connect(&mut self) {
        let pods = Vec::from_iter(self.pods.values().cloned());
        let containers = Vec::from_iter(self.running.values().map(|one| one.record.clone()));
        self.node.synchronize(&pods, &containers, &locate);
        self.is_connected = true;
        self.reply();
    }

    pub(crate) fn restart_plugin(&mut self) {
        self.kill_plugin();
        self.connect();
    }

    /// Applies the updates of a reply. The runtime's records must then match the cgroups.
    fn reply(&mut self) {
        if !self.is_connected {
            return;
        }
        for update in self.node.take_updates() {
            let name = update.container_id.split('#').next().unwrap();
            self.running
                .get_mut(name)
                .unwrap()
                .apply(&update.linux.resources);
        }
        self.enforce();
        for (name, one) in &self.running {
            assert_eq!(
                Cgroup::of(&one.record.linux.resources).cpus,
                one.cgroup.cpus,
                "{name}"
            );
        }
    }

    fn enforce(&mut self) {
        for (path, settings) in self
            .node
            .cgroups()
            .into_iter()
            .flat_map(|pod| pod.containers)
        {
            let mut running = self.running.values_mut();
            let one = running.find(|one| one.record.linux.cgroups_path == path);
            if let Some(one) = one.filter(|_| self.is_connected) {
                let CpuSettings { cpus, nodes, quota } = settings;
                let quota = quota.unwrap_or(0);
                one.cgroup.write(Cgroup { cpus, nodes, quota });
            }
        }
    }
}
