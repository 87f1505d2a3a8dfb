//! A pod's claims, and the rules that need all of them: the pod's own limit, and init containers.

use std::collections::BTreeMap;

use pinfold::CpuSet;

use crate::api;
use crate::claim::{Claim, recorded};
use crate::grants::Grants;
use crate::request::{self, Locate, Request};

#[derive(Default)]
pub(crate) struct Pod {
    pub(crate) cgroup: String,
    pub(crate) sandbox_cgroup: String,
    /// The pod's CPU request: the sum over its containers, or that of its largest init container if
    /// that is more.
    millicpus: u64,
    /// In the order of their first creation.
    pub(crate) claims: Vec<Claim>,
}

/// The node's entry for a pod, which is added if it is new.
pub(crate) fn pod_entry<'a>(pods: &'a mut BTreeMap<String, Pod>, pod: &api::Pod) -> &'a mut Pod {
    let cpu = pod.linux.resources.cpu.as_ref();
    let entry = pods.entry(pod.id.clone()).or_default();
    // For a pod that the runtime did not list, these fields arrive only with a later event.
    if entry.sandbox_cgroup.is_empty() {
        entry.cgroup.clone_from(&pod.linux.cgroup_parent);
        entry.sandbox_cgroup.clone_from(&pod.linux.cgroups_path);
        entry.millicpus = cpu.map_or(0, request::millicpus);
    }
    entry
}

/// Makes up a pod that the runtime did not list. A container's cgroup lies inside its pod's, whose
/// path shows the QoS class.
pub(crate) fn unlisted_pod(container: &api::Container) -> api::Pod {
    let path = &container.linux.cgroups_path;
    let (parent, _) = path.split_once(':').or(path.rsplit_once('/')).unzip();
    let mut pod = api::Pod::default();
    (pod.id, pod.name) = (container.pod_id.clone(), container.pod_id.clone());
    pod.linux.cgroup_parent = parent.unwrap_or_default().into();
    pod
}

impl Pod {
    pub(crate) fn is_empty(&self) -> bool {
        self.claims.iter().all(|claim| claim.instances.is_empty())
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.claims.iter().position(|claim| claim.container == name)
    }

    pub(crate) fn claim(&mut self, pod: &api::Pod, name: &str) -> &mut Claim {
        let index = self.position(name).unwrap_or_else(|| {
            self.claims.push(Claim::new(pod, name));
            self.claims.len() - 1
        });
        &mut self.claims[index]
    }

    /// Reads a container's request. If the pod has a limit of its own (`spec.resources`), kubelet
    /// repeats that for each container without a limit. Only the first of those gets a grant.
    pub(crate) fn request(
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
        let holds_pod_cpus = |other: &Claim| {
            // A stopped container still holds the pod's CPUs if this one is a known sibling that
            // restarts. If this container's name is new, the stopped one may have been an init
            // container, and so does not count.
            let still_holds_cpus =
                !other.instances.is_empty() || own.is_some() && other.cpuset.is_some();
            let is_other_holder = still_holds_cpus && other.container != container.name;
            is_other_holder && other.request.exclusive && other.request.millicpus == self.millicpus
        };
        let repeats_pod_limit = request.millicpus == self.millicpus;
        if repeats_pod_limit && !has_grant && self.claims.iter().any(holds_pod_cpus) {
            request.exclusive = false;
        }
        request
    }

    /// Ends the claims of finished init containers, and returns their CPUs. It acts only until the
    /// container called `name` has had a request accepted.
    ///
    /// The runtime does not say whether a stopped container is an init container or will be
    /// restarted. But init containers come first, and the other containers together request no more
    /// than the pod. So earlier stopped claims are ended while the sum of all requests exceeds the
    /// pod's.
    pub(crate) fn end_init_containers(
        &mut self,
        grants: &mut Grants,
        name: &str,
        millicpus: u64,
    ) -> CpuSet {
        let mut vacated = CpuSet::new();
        // A name that has only been refused has a claim, but no request yet.
        let was_accepted = |claim: &Claim| claim.container == name && claim.request.millicpus > 0;
        if millicpus == 0 || self.claims.iter().any(was_accepted) {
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
