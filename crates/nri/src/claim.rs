//! A claim is one container name in one pod. It owns the grant, so a container that restarts gets
//! the same CPUs.

use pinfold::{CpuSet, NodeSet};

use crate::api::{self, Number};
use crate::grants::{Cpuset, Grants};
use crate::request::Request;

/// The cgroup settings of a container that the plugin manages.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuSettings {
    /// Its CPUs.
    pub cpus: CpuSet,
    /// Its NUMA nodes; empty to leave them as they are.
    pub nodes: NodeSet,
    /// Its CPU quota; `None` to leave it as it is.
    pub quota: Option<i64>,
}

impl CpuSettings {
    /// The quota that never throttles.
    pub const NO_QUOTA: i64 = -1;

    /// These settings with `resources` applied. An empty field of `resources` changes nothing.
    pub(crate) fn with(mut self, resources: &api::Resources) -> Self {
        let Some(cpu) = &resources.cpu else {
            return self;
        };
        if !cpu.cpus.is_empty() {
            self.cpus = cpu.cpus.parse().unwrap_or_default();
        }
        if !cpu.mems.is_empty() {
            self.nodes = cpu.mems.parse().unwrap_or_default();
        }
        self.quota = Number::of(cpu.quota).or(self.quota);
        self
    }

    /// Applies the fields that `wanted` sets, and returns whether anything changed.
    pub(crate) fn update(&mut self, wanted: &Self) -> bool {
        let mut next = wanted.clone();
        if next.nodes.is_empty() {
            next.nodes.clone_from(&self.nodes);
        }
        next.quota = next.quota.or(self.quota);
        std::mem::replace(self, next) != *self
    }

    pub(crate) fn resources(&self) -> api::Resources {
        let cpu = api::Cpu {
            cpus: self.cpus.to_string(),
            mems: self.nodes.to_string(),
            quota: self.quota.map(|value| Number { value }),
            ..api::Cpu::default()
        };
        api::Resources {
            cpu: Some(cpu),
            ..api::Resources::default()
        }
    }

    pub(crate) fn is_unthrottled(&self) -> bool {
        self.quota == Some(Self::NO_QUOTA)
    }
}

/// The settings that the runtime has on record for a container.
pub(crate) fn recorded(container: &api::Container) -> CpuSettings {
    CpuSettings::default().with(&container.linux.resources)
}

/// A container that has been created and has not stopped.
pub(crate) struct Instance {
    pub(crate) id: String,
    pub(crate) cgroup: String,
    /// The settings that the runtime has on record for the container. Its cgroup may be ahead of
    /// them.
    pub(crate) recorded: CpuSettings,
}

#[derive(Default)]
pub(crate) struct Claim {
    pub(crate) container: String,
    /// Its name in the ledger.
    pub(crate) key: String,
    /// Its name in the log and the status: `NAMESPACE/POD/CONTAINER`.
    pub(crate) label: String,
    pub(crate) request: Request,
    /// The CPUs and NUMA nodes of its grant; `None` in the shared pool.
    pub(crate) cpuset: Option<Cpuset>,
    /// Why it has no grant, if it is running in the shared pool while it waits for one.
    pub(crate) refusal: Option<String>,
    pub(crate) instances: Vec<Instance>,
    /// The id of the container that stopped last.
    pub(crate) stopped: String,
}

impl Claim {
    pub(crate) fn new(pod: &api::Pod, container: &str) -> Self {
        Self {
            container: container.to_owned(),
            key: format!("{:?}/{container}", pod.id),
            label: format!("{}/{}/{container}", pod.namespace, pod.name),
            ..Self::default()
        }
    }

    /// Whether a container runs in the shared pool because there was no room for its grant.
    pub(crate) fn waits(&self) -> bool {
        self.request.exclusive && self.cpuset.is_none() && !self.instances.is_empty()
    }

    /// Whether kubelet resized the container without the plugin's knowledge. A grant sets NUMA
    /// nodes and lifts the CPU quota, and kubelet's resize sets a quota again. So a record with
    /// NUMA nodes whose quota is not lifted shows such a resize.
    pub(crate) fn was_resized(&self) -> bool {
        let mut records = self.instances.iter().map(|instance| &instance.recorded);
        records.any(|record| !record.nodes.is_empty() && !record.is_unthrottled())
    }

    /// The runtime's record of a container that has exactly the grant's CPUs, if there is one.
    pub(crate) fn record(&self) -> Option<&CpuSettings> {
        let cpus = &self.cpuset.as_ref()?.cpus;
        let mut records = self.instances.iter().map(|instance| &instance.recorded);
        records.find(|record| record.cpus == *cpus)
    }

    /// The settings that its containers' cgroups should have. `shared` is the shared pool.
    pub(crate) fn wanted(&self, shared: &Cpuset) -> CpuSettings {
        let Cpuset { cpus, nodes } = self.cpuset.as_ref().unwrap_or(shared).clone();
        let quota = match self.cpuset {
            Some(_) => Some(CpuSettings::NO_QUOTA),
            // An earlier grant may have lifted the quota, so restore it.
            None => self.request.exclusive.then_some(self.request.quota),
        };
        CpuSettings { cpus, nodes, quota }
    }

    /// As [`wanted`](Self::wanted), for the runtime's record. After a restart, the plugin takes
    /// NUMA nodes in a record as the sign of a grant. So a container in the shared pool gets nodes
    /// only if its record has some already.
    pub(crate) fn wanted_record(&self, shared: &Cpuset, recorded: &CpuSettings) -> CpuSettings {
        let mut wanted = self.wanted(shared);
        if self.cpuset.is_none() && recorded.nodes.is_empty() {
            wanted.nodes = NodeSet::new();
        }
        wanted
    }

    /// Creates, resizes or releases the grant to match a request. A new grant prefers the `vacated`
    /// CPUs. After a refusal nothing has changed.
    pub(crate) fn apply_request(
        &mut self,
        grants: &mut Grants,
        request: Request,
        vacated: &CpuSet,
    ) -> Result<(), String> {
        let cpuset = match (request.exclusive, &self.cpuset) {
            (false, _) => {
                self.release(grants, "it no longer asks for whole CPUs");
                None
            }
            (true, Some(_)) if request == self.request => None,
            (true, Some(_)) => Some(("resized to", grants.resize(&self.key, &request)?)),
            (true, None) => Some(("granted", grants.admit(&self.key, &request, vacated)?)),
        };
        (self.request, self.refusal) = (request, None);
        if let Some((verb, cpuset)) = cpuset {
            self.set_grant(grants, verb, cpuset);
        }
        Ok(())
    }

    /// Tries again for a grant, if it waits for one.
    pub(crate) fn retry(&mut self, grants: &mut Grants) {
        if self.waits()
            && let Err(refusal) = self.apply_request(grants, self.request.clone(), &CpuSet::new())
            && self.refusal.replace(refusal.clone()).is_none()
        {
            let line = format!("{}: runs on the pool for now: {refusal}", self.label);
            grants.log.push(line);
        }
    }

    /// Enters the claim's existing cpuset in a cleared ledger. Returns false if the cpuset no
    /// longer meets the request, and the claim then needs a [`repair`](Self::repair).
    pub(crate) fn adopt(&mut self, grants: &mut Grants) -> bool {
        let was_resized = self.was_resized();
        let adopt = |had| grants.adopt(&self.key, &self.request, had, was_resized);
        let adopted = self.cpuset.as_ref().and_then(adopt);
        adopted.map(|cpuset| self.cpuset = Some(cpuset)).is_some()
    }

    pub(crate) fn repair(&mut self, grants: &mut Grants) {
        match grants.resize(&self.key, &self.request) {
            Ok(cpuset) => self.set_grant(grants, "repaired to", cpuset),
            Err(_) => _ = self.release(grants, "its grant cannot be repaired"),
        }
    }

    /// Ends the grant, if there is one, and returns the CPUs that are free again.
    pub(crate) fn release(&mut self, grants: &mut Grants, reason: &str) -> CpuSet {
        if let Some(Cpuset { cpus, .. }) = self.cpuset.take() {
            let line = format!("{}: released CPUs {cpus}, as {reason}", self.label);
            grants.log.push(line);
        }
        grants.release(&self.key)
    }

    /// Stores a new or changed grant, and logs it.
    fn set_grant(&mut self, grants: &mut Grants, verb: &str, cpuset: Cpuset) {
        let (label, Cpuset { cpus, nodes }) = (&self.label, &cpuset);
        let reasons = grants.reasons(&self.key, &self.request);
        let line = format!("{label}: {verb} CPUs {cpus} and nodes {nodes}. {reasons}");
        grants.log.push(line);
        self.cpuset = Some(cpuset);
    }
}
