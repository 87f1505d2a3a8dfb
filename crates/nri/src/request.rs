//! What a container asks for, read from the numbers that kubelet gives the runtime and from its
//! pod's annotations.

use pinfold::{ByteSize, CpuSet, JobSpec};

use crate::api::{self, Number};

const PREFIX: &str = "pinfold/";
const FOR_POD: &str = "pinfold/job";
const MAX_BYTES: usize = 4096;
/// The job keys that an annotation may set. They constrain a placement, but cannot enlarge it.
const ALLOWED_KEYS: [&str; 5] = ["prefer_one", "require_one", "roles", "smt", "whole_cores"];
const PER_CPU: u64 = JobSpec::MILLICPUS_PER_CPU as u64;
/// kubelet gives a container 1024 CPU shares for each CPU, up to this limit, which is 256 CPUs.
const MAX_SHARES: u64 = 1 << 18;
const DEFAULT_PERIOD: i64 = 100_000;

/// Finds the CPUs that are local to a container's GPUs or NICs. The set is empty if it has no such
/// device.
pub type Locate<'a> = &'a dyn Fn(&api::Container) -> CpuSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub(crate) millicpus: u64,
    /// Whether the request is for whole CPUs in a Guaranteed pod. If not, the fields below are
    /// unused.
    pub(crate) exclusive: bool,
    /// The quota of the request, in microseconds of the container's period.
    pub(crate) quota: i64,
    pub(crate) memory: Option<ByteSize>,
    /// Pairs of total bytes and page size, with the largest total first.
    pub(crate) huge_pages: Vec<(ByteSize, ByteSize)>,
    /// The job keys that the pod's annotation sets.
    pub(crate) annotation: JobSpec,
    /// The CPUs that are local to the container's GPUs or NICs.
    pub(crate) near: CpuSet,
}

impl Request {
    /// The request without its annotation, once `change` is made to the container's resources.
    pub(crate) fn read(
        pod: &api::Pod,
        container: &api::Container,
        change: &api::Resources,
        locate: Locate,
    ) -> Self {
        let both = [change, &container.linux.resources];
        let mut cpus = both.iter().filter_map(|resources| resources.cpu.as_ref());
        let Some(cpu) = cpus.find(|cpu| Number::of(cpu.shares).is_some()) else {
            return Self::default();
        };
        let millicpus = millicpus(cpu);
        let is_whole = millicpus > 0 && millicpus.is_multiple_of(PER_CPU);
        if !is_whole || !is_guaranteed(pod) || limit(cpu).is_some_and(|limit| limit != millicpus) {
            return Self {
                millicpus,
                ..Self::default()
            };
        }
        let at_least_a_mib = |bytes: u64| ByteSize(bytes).max(ByteSize::mib(1));
        let memory = |resources: &&api::Resources| positive(resources.memory.as_ref()?.limit);
        let huge_pages = container.linux.resources.huge_pages.iter();
        let mut huge_pages: Vec<(ByteSize, ByteSize)> = huge_pages
            .filter(|pages| pages.limit > 0)
            .filter_map(|pages| Some((at_least_a_mib(pages.limit), pages.page_size.parse().ok()?)))
            .collect();
        huge_pages.sort_by(|a, b| b.cmp(a));
        Self {
            millicpus,
            exclusive: true,
            quota: period(cpu).saturating_mul((millicpus / PER_CPU) as i64),
            memory: both.iter().find_map(memory).map(at_least_a_mib),
            huge_pages,
            annotation: JobSpec::default(),
            near: locate(container),
        }
    }

    /// The whole CPUs of an exclusive request.
    pub(crate) fn cpus(&self) -> usize {
        (self.millicpus / PER_CPU) as usize
    }

    /// Corrects a request of 256 CPUs or more, which was read from the container's cpuset. The
    /// cpuset lacks the hardware threads that `smt` leaves idle, and `cores` includes them.
    pub(crate) fn count_idle_threads(&mut self, cores: &CpuSet) {
        if self.millicpus >= MAX_SHARES / 1024 * PER_CPU {
            let cpus = self.cpus().max(cores.len());
            self.quota = (self.quota / self.cpus() as i64).saturating_mul(cpus as i64);
            self.millicpus = cpus as u64 * PER_CPU;
        }
    }

    /// Reads the annotation that applies to the container with this name.
    pub(crate) fn annotate(&mut self, pod: &api::Pod, container: &str) -> Result<(), String> {
        let is_known = |key: &str| {
            let rest = key.strip_prefix(FOR_POD);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let mut keys = pod.annotations.keys();
        if let Some(key) = keys.find(|key| key.starts_with(PREFIX) && !is_known(key)) {
            return Err(format!(
                "unknown annotation {key:?}: there are {FOR_POD} and {FOR_POD}.CONTAINER"
            ));
        }
        let find = |key: &str| pod.annotations.get_key_value(key);
        let Some((key, text)) = find(&format!("{FOR_POD}.{container}")).or(find(FOR_POD)) else {
            return Ok(());
        };
        let job = parse_annotation(text).map_err(|error| format!("annotation {key}: {error}"))?;
        // `pinfold/job` is for the whole pod, so it is no error for a sidecar in the shared pool.
        let may_be_for_another = key == FOR_POD && is_guaranteed(pod);
        if self.exclusive {
            self.annotation = job;
        } else if job != JobSpec::default() && !may_be_for_another {
            return Err(format!(
                "annotation {key}: it needs a container with a whole number of CPUs in a Guaranteed \
                 pod, one whose CPU and memory requests all equal their limits"
            ));
        }
        Ok(())
    }
}

fn parse_annotation(text: &str) -> Result<JobSpec, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is past the limit of {MAX_BYTES} bytes"));
    }
    if text.trim().is_empty() {
        return Ok(JobSpec::default());
    }
    let job = JobSpec::parse(text).map_err(|error| error.to_string())?;
    // A serialized job has only the keys that are set. Checking those against the allowed keys also
    // refuses any key that a later release adds.
    let stored = serde_json::to_value(&job).map_err(|error| error.to_string())?;
    let mut keys = stored.as_object().into_iter().flat_map(|keys| keys.keys());
    if let Some(key) = keys.find(|&key| key != "version" && !ALLOWED_KEYS.contains(&key.as_str())) {
        let allowed = ALLOWED_KEYS.join(", ");
        return Err(format!(
            "the key {key:?} cannot be set here, only {allowed}"
        ));
    }
    job.validate().map_err(|error| error.to_string())?;
    Ok(job)
}

/// kubelet puts the pods of the other classes under a cgroup that is named for the class.
fn is_guaranteed(pod: &api::Pod) -> bool {
    let (_, below) = pod.linux.cgroup_parent.split_once("kubepods").unzip();
    below.is_some_and(|path| !path.contains("burstable") && !path.contains("besteffort"))
}

/// Recovers the CPU request from the shares and the quota that kubelet derived from it.
pub(crate) fn millicpus(cpu: &api::Cpu) -> u64 {
    match positive(cpu.shares).unwrap_or(0) {
        // kubelet gives the minimum of 2 shares to a container without a request.
        ..=2 => 0,
        shares @ ..MAX_SHARES => (shares * PER_CPU).div_ceil(1024),
        // Shares stop growing at 256 CPUs, so use the quota. If a grant has lifted the quota, count
        // the grant's CPUs.
        _ => limit(cpu).unwrap_or_else(|| {
            let granted = cpu.cpus.parse().map_or(0, |cpus: CpuSet| cpus.len() as u64);
            let granted = if cpu.mems.is_empty() { 0 } else { granted };
            granted.max(MAX_SHARES / 1024) * PER_CPU
        }),
    }
}

fn limit(cpu: &api::Cpu) -> Option<u64> {
    Some(positive(cpu.quota)?.saturating_mul(PER_CPU) / period(cpu) as u64)
}

fn period(cpu: &api::Cpu) -> i64 {
    positive(cpu.period).map_or(DEFAULT_PERIOD, |period| period as i64)
}

fn positive(field: Option<Number>) -> Option<u64> {
    Number::of(field)?.try_into().ok()
}
