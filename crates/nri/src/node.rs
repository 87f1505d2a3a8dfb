//! Decides each container's cgroup settings from the runtime's events. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use pinfold::{CpuSet, Level, Topology};

use crate::api;
use crate::claim::{Claim, CpuSettings, Instance, recorded};
use crate::grants::{Cpuset, Grants, unconfined};
use crate::pod::{Pod, pod_entry, unlisted_pod};
use crate::request::Locate;

/// The pods of one machine, and who holds which of its CPUs.
///
/// An event can change the settings of any container. [`take_updates`](Self::take_updates) returns
/// the changes that the runtime has not been told yet.
pub struct Node {
    pub(crate) grants: Grants,
    /// Why `pods` may be out of date. It is `None` from the runtime's listing until the connection
    /// is lost.
    pub(crate) problem: Option<String>,
    /// By the id of the sandbox.
    pods: BTreeMap<String, Pod>,
}

/// The settings that one pod's cgroups should have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PodCgroups {
    /// The id of its sandbox.
    pub id: String,
    /// Its own cgroup.
    pub cgroup: String,
    /// The cgroup of its sandbox.
    pub sandbox: String,
    /// Whether it has a grant, and so must have no quota.
    pub has_grant: bool,
    /// The cgroup of each container that has not stopped.
    pub containers: Vec<(String, CpuSettings)>,
}

impl Node {
    /// An empty node. The `reserved` CPUs are never granted, and stay in the shared pool.
    pub fn new(machine: &Topology, reserved: CpuSet) -> Self {
        Self {
            grants: Grants::new(machine, reserved),
            problem: Some("the runtime has not yet listed its containers".into()),
            pods: BTreeMap::new(),
        }
    }

    /// Rebuilds the ledger from the runtime's list of all pods and containers. Containers that
    /// started while the plugin was away are placed now.
    pub fn synchronize(
        &mut self,
        pods: &[api::Pod],
        containers: &[api::Container],
        locate: Locate,
    ) {
        let pods: BTreeMap<&str, _> = pods.iter().map(|pod| (pod.id.as_str(), pod)).collect();
        let mut live = Vec::from_iter(containers.iter().filter(|one| !has_stopped(one)));
        let ids: BTreeSet<&str> = live.iter().map(|container| container.id.as_str()).collect();
        for claim in self.pods.values_mut().flat_map(|pod| &mut pod.claims) {
            claim.instances.retain(|one| ids.contains(one.id.as_str()));
        }
        for id in Vec::from_iter(self.pods.keys().cloned()) {
            let has_ended = pods.get(id.as_str()).is_none_or(|pod| pod.pid == 0);
            if has_ended && self.pods[&id].is_empty() {
                self.forget_pod(&id);
            }
        }
        // Import the containers with a grant first. Of the containers that repeat their pod's own
        // limit, only the first gets a grant. See `Pod::request`.
        live.sort_by_key(|container| !recorded(container).is_unthrottled());
        for container in live {
            match pods.get(container.pod_id.as_str()) {
                Some(pod) => self.import_container(pod, container, locate),
                // The runtime leaves out a sandbox whose state it does not know.
                None => match self.instance(container) {
                    Some(known) => known.recorded = recorded(container),
                    None => self.import_container(&unlisted_pod(container), container, locate),
                },
            }
        }
        self.rebuild();
        self.problem = None;
        let grants = self.claims().filter(|claim| claim.cpuset.is_some()).count();
        let line = format!("synchronized: containers {}, grants {grants}", ids.len());
        self.grants.log.push(line);
    }

    /// Takes the machine as it is now, and repairs the grants that have lost CPUs.
    pub fn set_machine(&mut self, machine: &Topology) {
        let machine = unconfined(machine);
        if machine != self.grants.machine {
            let line = format!("the machine has changed, and has CPUs {}", machine.cpus());
            self.grants.log.push(line);
            self.grants.machine = machine;
            self.rebuild();
        }
    }

    /// Places a container that is about to be created.
    ///
    /// # Errors
    /// If the container is refused. The runtime then does not create it.
    pub fn create(
        &mut self,
        pod: &api::Pod,
        container: &api::Container,
        locate: Locate,
    ) -> Result<api::Adjustment, String> {
        let outcome = self.apply_request(pod, container, &api::Resources::default(), locate);
        self.grant_waiting();
        outcome?;
        let shared = self.shared();
        let claim = pod_entry(&mut self.pods, pod).claim(pod, &container.name);
        let mut instance = instance(container);
        let wanted = claim.wanted_record(&shared, &instance.recorded);
        instance.recorded.update(&wanted);
        claim.instances.push(instance);

        let variables = claim.cpuset.iter();
        let variables = variables.flat_map(|cpuset| self.grants.variables(&claim.key, cpuset));
        let resources = Some(wanted.resources());
        Ok(api::Adjustment {
            env: Vec::from_iter(variables.map(|(name, value)| api::Variable { name, value })),
            linux: Some(api::LinuxAdjustment { resources }),
        })
    }

    /// Notes that a container has started, and reads its record again. The runtime drops updates
    /// for a container that it is still creating, and the container may have been created before
    /// the plugin connected.
    pub fn started(&mut self, pod: &api::Pod, container: &api::Container, locate: Locate) {
        // The runtime can report a short-lived container's end before its start.
        if has_stopped(container) || self.claims().any(|claim| claim.stopped == container.id) {
            return;
        }
        match self.instance(container) {
            Some(instance) => instance.recorded = recorded(container),
            None => {
                self.import_container(pod, container, locate);
                self.rebuild();
            }
        }
    }

    /// Handles an in-place resize, in which the runtime is about to apply `change` to a container's
    /// resources.
    ///
    /// # Errors
    /// If the resize is refused. The container then keeps its grant.
    pub fn resize(
        &mut self,
        pod: &api::Pod,
        container: &api::Container,
        change: &api::Resources,
        locate: Locate,
    ) -> Result<(), String> {
        self.started(pod, container, locate);
        if self.instance(container).is_none() {
            return Ok(());
        }
        self.apply_request(pod, container, change, locate)?;
        if let Some(instance) = self.instance(container) {
            instance.recorded = recorded(container).with(change);
        }
        self.grant_waiting();
        Ok(())
    }

    /// Notes that a container has stopped. Its grant is kept for the pod's next container with the
    /// same name.
    pub fn stop(&mut self, container: &api::Container) {
        for claim in self.pods.values_mut().flat_map(|pod| &mut pod.claims) {
            if claim.instances.iter().any(|one| one.id == container.id) {
                claim.instances.retain(|one| one.id != container.id);
                claim.stopped.clone_from(&container.id);
            }
        }
    }

    /// Ends the grants of a pod whose sandbox has stopped.
    pub fn stop_pod(&mut self, id: &str) {
        self.forget_pod(id);
        self.grant_waiting();
    }

    /// As [`stop_pod`](Self::stop_pod), for a sandbox whose cgroup has vanished. It does nothing
    /// while the pod has running containers.
    pub fn lose_sandbox(&mut self, id: &str) {
        if self.pods.get(id).is_some_and(Pod::is_empty) {
            self.stop_pod(id);
        }
    }

    /// The updates that bring the runtime's records up to date. The node assumes that the runtime
    /// applies them.
    pub fn take_updates(&mut self) -> Vec<api::Update> {
        let shared = self.shared();
        let (mut updates, mut of_grants) = (Vec::new(), Vec::new());
        // Most updates are the shared pool, and copying its text is faster than formatting it
        // again.
        let mut formatted = (CpuSettings::default(), api::Resources::default());
        for claim in self.pods.values_mut().flat_map(|pod| &mut pod.claims) {
            for index in 0..claim.instances.len() {
                let wanted = claim.wanted_record(&shared, &claim.instances[index].recorded);
                let instance = &mut claim.instances[index];
                if !instance.recorded.update(&wanted) {
                    continue;
                }
                if formatted.0 != wanted {
                    formatted = (wanted.clone(), wanted.resources());
                }
                let resources = formatted.1.clone();
                let list = match claim.cpuset {
                    Some(_) => &mut of_grants,
                    None => &mut updates,
                };
                list.push(api::Update {
                    container_id: instance.id.clone(),
                    linux: api::LinuxUpdate { resources },
                    // The container may be exiting. That must not fail the creation of another
                    // container.
                    ignore_failure: true,
                });
            }
        }
        // The runtime applies updates in order, so shared containers leave a CPU before its new
        // holder arrives.
        updates.append(&mut of_grants);
        updates
    }

    /// The settings that every pod's cgroups should have, whether or not the runtime has been told.
    pub fn cgroups(&self) -> Vec<PodCgroups> {
        let shared = self.shared();
        let of_claim = |claim: &Claim| {
            let of_instance = |one: &Instance| (one.cgroup.clone(), claim.wanted(&shared));
            Vec::from_iter(claim.instances.iter().map(of_instance))
        };
        let of_pod = |(id, pod): (&String, &Pod)| PodCgroups {
            id: id.clone(),
            cgroup: pod.cgroup.clone(),
            sandbox: pod.sandbox_cgroup.clone(),
            has_grant: pod.claims.iter().any(|claim| claim.cpuset.is_some()),
            containers: pod.claims.iter().flat_map(of_claim).collect(),
        };
        self.pods.iter().map(of_pod).collect()
    }

    /// The lines for the log since the last call.
    pub fn take_log(&mut self) -> Vec<String> {
        mem::take(&mut self.grants.log)
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.pods.values().flat_map(|pod| &pod.claims)
    }

    fn shared(&self) -> Cpuset {
        let (cpus, nodes) = (self.grants.pool(), self.grants.all_nodes());
        Cpuset { cpus, nodes }
    }

    fn instance(&mut self, container: &api::Container) -> Option<&mut Instance> {
        let claims = self.pods.get_mut(&container.pod_id)?.claims.iter_mut();
        let mut instances = claims.flat_map(|claim| &mut claim.instances);
        instances.find(|instance| instance.id == container.id)
    }

    /// Updates a container's claim and grant to what the container requests once `change` is
    /// applied.
    fn apply_request(
        &mut self,
        api_pod: &api::Pod,
        container: &api::Container,
        change: &api::Resources,
        locate: Locate,
    ) -> Result<(), String> {
        let (pod, grants) = (pod_entry(&mut self.pods, api_pod), &mut self.grants);
        let mut request = pod.request(api_pod, container, change, locate);
        let annotated = request.annotate(api_pod, &container.name);
        let vacated = pod.end_init_containers(grants, &container.name, request.millicpus);
        let claim = pod.claim(api_pod, &container.name);
        let outcome = annotated.and_then(|()| claim.apply_request(grants, request, &vacated));
        if let Err(refusal) = &outcome {
            let line = format!("{}: refused: {refusal}", claim.label);
            grants.log.push(line);
        }
        outcome
    }

    /// Records a container that exists already, and takes its cpuset as its grant if it looks like
    /// one. The ledger must be rebuilt afterwards.
    fn import_container(&mut self, api_pod: &api::Pod, container: &api::Container, locate: Locate) {
        let record = recorded(container);
        // For a known container the claim is right and the record may be stale, since a reply can
        // be lost.
        let is_known = self.instance(container).is_some();
        let (pod, grants) = (pod_entry(&mut self.pods, api_pod), &mut self.grants);
        let mut request = pod.request(api_pod, container, &api::Resources::default(), locate);
        let annotated = request.annotate(api_pod, &container.name);
        if record.is_unthrottled() && request.annotation.smt.is_some() {
            request.count_idle_threads(&grants.whole_domains(&record.cpus, Level::Core));
        }
        pod.end_init_containers(grants, &container.name, request.millicpus);
        let claim = pod.claim(api_pod, &container.name);
        if let Err(problem) = annotated {
            let line = format!("{}: runs already, so ignoring {problem}", claim.label);
            grants.log.push(line);
        }

        // A record whose quota is lifted shows a grant. But kubelet's resize sets a quota again, so
        // NUMA nodes in the record show a grant too. The exception is a record with reserved CPUs,
        // since only the shared pool has those.
        let has_nodes = !record.nodes.is_empty();
        let shows_grant = !record.cpus.is_empty()
            && (record.is_unthrottled() || has_nodes && record.cpus.is_disjoint(&grants.reserved));
        if !request.exclusive {
            claim.release(grants, "it no longer asks for whole CPUs");
        } else if shows_grant && !is_known {
            let CpuSettings { cpus, nodes, .. } = record;
            claim.cpuset = Some(Cpuset { cpus, nodes });
        }
        claim.request = request;
        claim.instances.retain(|one| one.id != container.id);
        claim.instances.push(instance(container));
    }

    /// Enters every claim's cpuset in an empty ledger, and only then repairs the grants that no
    /// longer fit. So a repair never takes the CPUs of an intact grant.
    fn rebuild(&mut self) {
        let grants = &mut self.grants;
        grants.clear();
        let claims = self.pods.values_mut().flat_map(|pod| &mut pod.claims);
        let mut claims = Vec::from_iter(claims.filter(|claim| claim.cpuset.is_some()));
        // If two claims have the same CPU, the earlier one keeps it. So claims that kubelet has
        // resized go last. Within each group, a cpuset that the runtime has on record goes first,
        // and then the one with fewer NUMA nodes.
        claims.sort_by_cached_key(|claim| {
            let nodes = claim.cpuset.as_ref().map(|cpuset| cpuset.nodes.len());
            (claim.was_resized(), claim.record().is_none(), nodes)
        });
        claims.retain_mut(|claim| !claim.adopt(grants));
        // Repair the grants that shrink first, since they free CPUs for those that grow.
        claims.sort_by_key(|claim| claim.request.cpus() > grants.held(&claim.key).len());
        claims.into_iter().for_each(|claim| claim.repair(grants));
        self.grant_waiting();
    }

    /// Tries again to grant the requests of containers that wait in the shared pool.
    fn grant_waiting(&mut self) {
        let claims = self.pods.values_mut().flat_map(|pod| &mut pod.claims);
        claims.for_each(|claim| claim.retry(&mut self.grants));
    }

    fn forget_pod(&mut self, id: &str) {
        for mut claim in self.pods.remove(id).into_iter().flat_map(|pod| pod.claims) {
            claim.release(&mut self.grants, "its pod has stopped");
        }
    }
}

fn has_stopped(container: &api::Container) -> bool {
    container.state == api::state::STOPPED
}

fn instance(container: &api::Container) -> Instance {
    Instance {
        id: container.id.clone(),
        cgroup: container.linux.cgroups_path.clone(),
        recorded: recorded(container),
    }
}
