//! The decisions: from the runtime's events to what each container is to have. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use pinfold::{CpuSet, Level, Topology};

use crate::api;
use crate::claim::{Claim, Instance, Setting};
use crate::grants::{Cpuset, Grants, unconfined};
use crate::request::{self, Locate, Request};

/// The pods of one machine, and who holds which of its CPUs.
///
/// Each event changes what containers are to have. [`take_updates`](Self::take_updates) gives what
/// the runtime has not yet been told of that.
pub struct Node {
    pub(crate) grants: Grants,
    /// Why the pods may not be the runtime's, until it has listed them again.
    pub(crate) problem: Option<String>,
    /// By the id of the sandbox.
    pods: BTreeMap<String, Pod>,
}

#[derive(Default)]
struct Pod {
    cgroup: String,
    sandbox_cgroup: String,
    /// What it asks for: the sum over its containers, or its largest init container if that is more.
    millicpus: u64,
    /// In the order of their first creation.
    claims: Vec<Claim>,
}

/// What the cgroups of one pod are to have.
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
    pub containers: Vec<(String, Setting)>,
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

    /// Rebuilds the ledger from all that the runtime has, and places what it started meanwhile.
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
        live.sort_by_key(|container| !recorded(container).is_unthrottled());
        for container in live {
            match pods.get(container.pod_id.as_str()) {
                Some(pod) => self.observe(pod, container, locate),
                // The runtime leaves out a sandbox whose state it does not know.
                None => match self.instance(container) {
                    Some(known) => known.recorded = recorded(container),
                    None => self.observe(&unlisted_pod(container), container, locate),
                },
            }
        }
        self.rebuild();
        self.problem = None;
        let grants = self.claims().filter(|claim| claim.cpuset.is_some()).count();
        let news = format!("synchronized: containers {}, grants {grants}", ids.len());
        self.grants.news.push(news);
    }

    /// Takes the machine as it is now, and repairs the grants that have lost CPUs.
    pub fn set_machine(&mut self, machine: &Topology) {
        let machine = unconfined(machine);
        if machine != self.grants.machine {
            let news = format!("the machine has changed, and has CPUs {}", machine.cpus());
            self.grants.news.push(news);
            self.grants.machine = machine;
            self.rebuild();
        }
    }

    /// Places a container that is about to be created.
    ///
    /// # Errors
    /// Why it must not be.
    pub fn create(
        &mut self,
        pod: &api::Pod,
        container: &api::Container,
        locate: Locate,
    ) -> Result<api::Adjustment, String> {
        let asked = self.ask(pod, container, &api::Resources::default(), locate);
        self.settle();
        asked?;
        let shared = self.shared();
        let claim = enter(&mut self.pods, pod).claim(pod, &container.name);
        let mut instance = instance(container);
        let wanted = claim.to_record(&shared, &instance.recorded);
        instance.recorded.follow(&wanted);
        claim.instances.push(instance);

        let variables = claim.cpuset.iter();
        let variables = variables.flat_map(|cpuset| self.grants.variables(&claim.key, cpuset));
        let resources = Some(wanted.resources());
        Ok(api::Adjustment {
            env: Vec::from_iter(variables.map(|(name, value)| api::Variable { name, value })),
            linux: Some(api::LinuxAdjustment { resources }),
        })
    }

    /// Notes that a container runs. The runtime drops the updates of one that it is still creating,
    /// and it may have been created before the plugin connected.
    pub fn started(&mut self, pod: &api::Pod, container: &api::Container, locate: Locate) {
        // A short-lived container's end can be told before its start.
        if has_stopped(container) || self.claims().any(|claim| claim.stopped == container.id) {
            return;
        }
        match self.instance(container) {
            Some(instance) => instance.recorded = recorded(container),
            None => {
                self.observe(pod, container, locate);
                self.rebuild();
            }
        }
    }

    /// Follows an in-place resize, which is about to make `change` to a container's resources.
    ///
    /// # Errors
    /// Why it must not. The container then keeps what it has.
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
        self.ask(pod, container, change, locate)?;
        if let Some(instance) = self.instance(container) {
            instance.recorded = recorded(container).with(change);
        }
        self.settle();
        Ok(())
    }

    /// Notes that a container has stopped. Its grant stays for the next of its name.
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
        self.settle();
    }

    /// As [`stop_pod`](Self::stop_pod) for a sandbox that was found gone, once its containers are too.
    pub fn lose_sandbox(&mut self, id: &str) {
        if self.pods.get(id).is_some_and(Pod::is_empty) {
            self.stop_pod(id);
        }
    }

    /// The updates that bring the runtime's records up to date. It is taken to apply them.
    pub fn take_updates(&mut self) -> Vec<api::Update> {
        let shared = self.shared();
        let (mut updates, mut of_grants) = (Vec::new(), Vec::new());
        // Most updates are the same, and a set takes longer to print than to copy.
        let mut printed = (Setting::default(), api::Resources::default());
        for claim in self.pods.values_mut().flat_map(|pod| &mut pod.claims) {
            for index in 0..claim.instances.len() {
                let wanted = claim.to_record(&shared, &claim.instances[index].recorded);
                let instance = &mut claim.instances[index];
                if !instance.recorded.follow(&wanted) {
                    continue;
                }
                if printed.0 != wanted {
                    printed = (wanted.clone(), wanted.resources());
                }
                let resources = printed.1.clone();
                let list = match claim.cpuset {
                    Some(_) => &mut of_grants,
                    None => &mut updates,
                };
                list.push(api::Update {
                    container_id: instance.id.clone(),
                    linux: api::LinuxUpdate { resources },
                    // It may be ending, which must not fail another container's creation.
                    ignore_failure: true,
                });
            }
        }
        // Shared containers leave a CPU before its holder comes.
        updates.append(&mut of_grants);
        updates
    }

    /// What every pod's cgroups are to have, whatever the runtime has been told.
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
    pub fn take_news(&mut self) -> Vec<String> {
        mem::take(&mut self.grants.news)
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

    /// Makes a container's claim follow what it asks for after `change`.
    fn ask(
        &mut self,
        of_pod: &api::Pod,
        container: &api::Container,
        change: &api::Resources,
        locate: Locate,
    ) -> Result<(), String> {
        let (pod, grants) = (enter(&mut self.pods, of_pod), &mut self.grants);
        let mut request = pod.request(of_pod, container, change, locate);
        let annotated = request.annotate(of_pod, &container.name);
        let vacated = pod.end_init_containers(grants, &container.name, request.millicpus);
        let claim = pod.claim(of_pod, &container.name);
        let asked = annotated.and_then(|()| claim.ask(grants, request, &vacated));
        if let Err(refusal) = &asked {
            let news = format!("{}: refused: {refusal}", claim.label);
            grants.news.push(news);
        }
        asked
    }

    /// Takes in a container that exists already, with the grant that its cpuset shows. The ledger
    /// must be rebuilt afterwards.
    fn observe(&mut self, of_pod: &api::Pod, container: &api::Container, locate: Locate) {
        let record = recorded(container);
        // The cgroup of a known container has what its claim says, even if a reply was lost.
        let is_known = self.instance(container).is_some();
        let (pod, grants) = (enter(&mut self.pods, of_pod), &mut self.grants);
        let mut request = pod.request(of_pod, container, &api::Resources::default(), locate);
        let annotated = request.annotate(of_pod, &container.name);
        if record.is_unthrottled() && request.shape.smt.is_some() {
            request.count_idle_threads(&grants.around(&record.cpus, Level::Core));
        }
        pod.end_init_containers(grants, &container.name, request.millicpus);
        let claim = pod.claim(of_pod, &container.name);
        if let Err(problem) = annotated {
            let news = format!("{}: runs already, so ignoring {problem}", claim.label);
            grants.news.push(news);
        }

        // A grant comes with nodes and without a quota, but a resize puts the quota back. Only the
        // pool has reserved CPUs.
        let has_nodes = !record.nodes.is_empty();
        let shows_grant = !record.cpus.is_empty()
            && (record.is_unthrottled() || has_nodes && record.cpus.is_disjoint(&grants.reserved));
        if !request.exclusive {
            claim.release(grants, "it no longer asks for whole CPUs");
        } else if shows_grant && !is_known {
            let Setting { cpus, nodes, .. } = record;
            claim.cpuset = Some(Cpuset { cpus, nodes });
        }
        claim.request = request;
        claim.instances.retain(|one| one.id != container.id);
        claim.instances.push(instance(container));
    }

    /// Enters every claim's cpuset in an empty ledger, and only then moves those that must move.
    fn rebuild(&mut self) {
        let grants = &mut self.grants;
        grants.clear();
        let claims = self.pods.values_mut().flat_map(|pod| &mut pod.claims);
        let mut claims = Vec::from_iter(claims.filter(|claim| claim.cpuset.is_some()));
        // A request that has changed gets what the others leave. Where two name a CPU, the runtime's
        // record wins. Memory with one node is counted first.
        claims.sort_by_cached_key(|claim| {
            let nodes = claim.cpuset.as_ref().map(|cpuset| cpuset.nodes.len());
            (claim.was_resized(), claim.record().is_none(), nodes)
        });
        claims.retain_mut(|claim| !claim.adopt(grants));
        claims.sort_by_key(|claim| claim.request.cpus() > grants.held(&claim.key).len());
        claims.into_iter().for_each(|claim| claim.repair(grants));
        self.settle();
    }

    /// Grants what there now is room for to the containers that wait on the pool.
    fn settle(&mut self) {
        let claims = self.pods.values_mut().flat_map(|pod| &mut pod.claims);
        claims.for_each(|claim| claim.retry(&mut self.grants));
    }

    fn forget_pod(&mut self, id: &str) {
        for mut claim in self.pods.remove(id).into_iter().flat_map(|pod| pod.claims) {
            claim.release(&mut self.grants, "its pod has stopped");
        }
    }
}

fn enter<'a>(pods: &'a mut BTreeMap<String, Pod>, pod: &api::Pod) -> &'a mut Pod {
    let cpu = pod.linux.resources.cpu.as_ref();
    let entry = pods.entry(pod.id.clone()).or_default();
    // A pod that was not listed is known in full only from a later event.
    if entry.sandbox_cgroup.is_empty() {
        entry.cgroup.clone_from(&pod.linux.cgroup_parent);
        entry.sandbox_cgroup.clone_from(&pod.linux.cgroups_path);
        entry.millicpus = cpu.map_or(0, request::millicpus);
    }
    entry
}

/// What a container tells of its pod: its cgroup lies in the pod's, whose name shows the class.
fn unlisted_pod(container: &api::Container) -> api::Pod {
    let path = &container.linux.cgroups_path;
    let (parent, _) = path.split_once(':').or(path.rsplit_once('/')).unzip();
    let mut pod = api::Pod::default();
    (pod.id, pod.name) = (container.pod_id.clone(), container.pod_id.clone());
    pod.linux.cgroup_parent = parent.unwrap_or_default().into();
    pod
}

impl Pod {
    fn is_empty(&self) -> bool {
        self.claims.iter().all(|claim| claim.instances.is_empty())
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.claims.iter().position(|claim| claim.container == name)
    }

    fn claim(&mut self, pod: &api::Pod, name: &str) -> &mut Claim {
        let index = self.position(name).unwrap_or_else(|| {
            self.claims.push(Claim::new(pod, name));
            self.claims.len() - 1
        });
        &mut self.claims[index]
    }

    /// Where a pod has a limit of its own (`spec.resources`), kubelet repeats it for each container
    /// that has none. Only the first of those gets the pod's CPUs.
    fn request(
        &self,
        pod: &api::Pod,
        container: &api::Container,
        change: &api::Resources,
        locate: Locate,
    ) -> Request {
        let mut request = Request::read(pod, container, change, locate);
        let own = self.position(&container.name).map(|own| &self.claims[own]);
        let has_grant =
            own.is_some_and(|own| own.cpuset.is_some()) || recorded(container).is_unthrottled();
        let has_it_all = |other: &Claim| {
            // A stopped holder gives way only to a new name, as an init container does.
            let stays = !other.instances.is_empty() || own.is_some() && other.cpuset.is_some();
            let is_rival = stays && other.container != container.name;
            is_rival && other.request.exclusive && other.request.millicpus == self.millicpus
        };
        if request.millicpus == self.millicpus && !has_grant && self.claims.iter().any(has_it_all) {
            request.exclusive = false;
        }
        request
    }

    /// Ends the claims of init containers before a name's first request is met, and gives their CPUs.
    ///
    /// The runtime does not say which stopped container is an init container and which will be
    /// restarted. But a pod's other containers together ask for no more than the pod does, and init
    /// containers come first.
    fn end_init_containers(&mut self, grants: &mut Grants, name: &str, millicpus: u64) -> CpuSet {
        let mut vacated = CpuSet::new();
        // A name that has only been refused has a claim, but no request yet.
        let is_met = |claim: &Claim| claim.container == name && claim.request.millicpus > 0;
        if millicpus == 0 || self.claims.iter().any(is_met) {
            return vacated;
        }
        let requests = self.claims.iter().map(|claim| claim.request.millicpus);
        let mut sum = requests.fold(millicpus, u64::saturating_add);
        let mut is_earlier = true;
        self.claims.retain_mut(|claim| {
            is_earlier &= claim.container != name;
            let has_finished = is_earlier && sum > self.millicpus && claim.instances.is_empty();
            if has_finished {
                sum = sum.saturating_sub(claim.request.millicpus);
                vacated |= &claim.release(grants, "it was an init container");
            }
            !has_finished
        });
        vacated
    }
}

fn has_stopped(container: &api::Container) -> bool {
    container.state == api::state::STOPPED
}

fn recorded(container: &api::Container) -> Setting {
    Setting::default().with(&container.linux.resources)
}

fn instance(container: &api::Container) -> Instance {
    Instance {
        id: container.id.clone(),
        cgroup: container.linux.cgroups_path.clone(),
        recorded: recorded(container),
    }
}
