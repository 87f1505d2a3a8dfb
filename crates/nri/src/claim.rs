//! One container name of one pod. It outlives the containers that bear it, and so does its grant.

use pinfold::{CpuSet, NodeSet};

use crate::api::{self, Number};
use crate::grants::{Cpuset, Grants};
use crate::request::Request;

/// What the plugin sets of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setting {
    /// Its CPUs.
    pub cpus: CpuSet,
    /// Its memory nodes; none to leave them as they are.
    pub nodes: NodeSet,
    /// Its CPU quota; `None` to leave it as it is.
    pub quota: Option<i64>,
}

impl Setting {
    /// The quota that never throttles.
    pub const NO_QUOTA: i64 = -1;

    /// This setting once `resources` are applied, whose empty fields change nothing.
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

    /// Takes on what `wanted` sets, and says whether that is a change.
    pub(crate) fn follow(&mut self, wanted: &Self) -> bool {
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

/// A container that has been created and has not stopped.
pub(crate) struct Instance {
    pub(crate) id: String,
    pub(crate) cgroup: String,
    /// What the runtime has on record for it.
    pub(crate) recorded: Setting,
}

#[derive(Default)]
pub(crate) struct Claim {
    pub(crate) container: String,
    /// Its name in the ledger.
    pub(crate) key: String,
    /// Its name for people: `NAMESPACE/POD/CONTAINER`.
    pub(crate) label: String,
    pub(crate) request: Request,
    pub(crate) cpuset: Option<Cpuset>,
    /// Why it has no grant, although it runs and its request is exclusive.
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

    /// Whether it runs on the pool for want of a grant.
    pub(crate) fn waits(&self) -> bool {
        self.request.exclusive && self.cpuset.is_none() && !self.instances.is_empty()
    }

    /// Whether it was resized unseen. A grant is recorded with nodes, and a resize puts the quota back.
    pub(crate) fn was_resized(&self) -> bool {
        let mut records = self.instances.iter().map(|instance| &instance.recorded);
        records.any(|record| !record.nodes.is_empty() && !record.is_unthrottled())
    }

    /// The runtime's record that shows its grant.
    pub(crate) fn record(&self) -> Option<&Setting> {
        let cpus = &self.cpuset.as_ref()?.cpus;
        let mut records = self.instances.iter().map(|instance| &instance.recorded);
        records.find(|record| record.cpus == *cpus)
    }

    /// What its containers are to have, if the shared ones have `shared`.
    pub(crate) fn wanted(&self, shared: &Cpuset) -> Setting {
        let Cpuset { cpus, nodes } = self.cpuset.as_ref().unwrap_or(shared).clone();
        let quota = match self.cpuset {
            Some(_) => Some(Setting::NO_QUOTA),
            // An earlier grant may have lifted it.
            None => self.request.exclusive.then_some(self.request.quota),
        };
        Setting { cpus, nodes, quota }
    }

    /// The same for the runtime's record. On the pool that names nodes only to undo a grant's.
    pub(crate) fn to_record(&self, shared: &Cpuset, recorded: &Setting) -> Setting {
        let mut wanted = self.wanted(shared);
        if self.cpuset.is_none() && recorded.nodes.is_empty() {
            wanted.nodes = NodeSet::new();
        }
        wanted
    }

    /// Makes the grant follow a request. After a refusal nothing has changed.
    pub(crate) fn ask(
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
            self.hold(grants, verb, cpuset);
        }
        Ok(())
    }

    /// Tries again for a grant, if it waits for one.
    pub(crate) fn retry(&mut self, grants: &mut Grants) {
        if self.waits()
            && let Err(refusal) = self.ask(grants, self.request.clone(), &CpuSet::new())
            && self.refusal.replace(refusal.clone()).is_none()
        {
            let news = format!("{}: runs on the pool for now: {refusal}", self.label);
            grants.news.push(news);
        }
    }

    /// Enters its cpuset in a cleared ledger. If that fails, it needs a [`repair`](Self::repair).
    pub(crate) fn adopt(&mut self, grants: &mut Grants) -> bool {
        let was_resized = self.was_resized();
        let adopt = |had| grants.adopt(&self.key, &self.request, had, was_resized);
        let whole = self.cpuset.as_ref().and_then(adopt);
        whole.map(|cpuset| self.cpuset = Some(cpuset)).is_some()
    }

    pub(crate) fn repair(&mut self, grants: &mut Grants) {
        match grants.resize(&self.key, &self.request) {
            Ok(cpuset) => self.hold(grants, "repaired to", cpuset),
            Err(_) => _ = self.release(grants, "its grant cannot be repaired"),
        }
    }

    /// Ends its grant, if it has one, and gives the CPUs that are free again.
    pub(crate) fn release(&mut self, grants: &mut Grants, reason: &str) -> CpuSet {
        if let Some(Cpuset { cpus, .. }) = self.cpuset.take() {
            let news = format!("{}: released CPUs {cpus}, as {reason}", self.label);
            grants.news.push(news);
        }
        grants.release(&self.key)
    }

    fn hold(&mut self, grants: &mut Grants, verb: &str, cpuset: Cpuset) {
        let (label, Cpuset { cpus, nodes }) = (&self.label, &cpuset);
        let reasons = grants.reasons(&self.key, &self.request);
        let news = format!("{label}: {verb} CPUs {cpus} and nodes {nodes}. {reasons}");
        grants.news.push(news);
        self.cpuset = Some(cpuset);
    }
}
