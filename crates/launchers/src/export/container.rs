//! What a container for one rank needs: as flags of Docker and Podman, and as parts of OCI runtime
//! configurations.

use std::collections::BTreeMap;

use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, MemoryPolicy, Overview};
use pinfold_topo_model::{CpuSet, Device, NodeSet, Topology, Vendor};
use serde_json::{Value, json};

use super::{ExportError, Seat, Text, by_seat, command_line, shell};
use crate::runtime::gpu_indexes;
use crate::threads::thread_count;
use crate::variables::{GPUS, ids, listed, resource_variables};

/// The period of a quota, in microseconds. It is the kernel's default.
const PERIOD: u64 = 100_000;
/// The major number of the kernel's render nodes.
const DRM: u32 = 226;

/// A cpuset's nodes are a binding, and it has no other policy.
pub(super) fn holds(policy: MemoryPolicy) -> bool {
    matches!(policy, MemoryPolicy::FirstTouch | MemoryPolicy::Bind)
}

/// Whether a container can be given this GPU.
pub(super) fn can_pass(topology: &Topology, gpu: DeviceId) -> bool {
    let mut gpus = DeviceId::gpus(topology);
    gpus.any(|(id, device)| id == gpu && (maker(device).is_some() || render_node(device).is_some()))
}

/// The maker's name in the Container Device Interface, and the variable of its own runtime.
fn maker(device: &Device) -> Option<(&'static str, &'static str)> {
    match device.vendor? {
        Vendor::NVIDIA => Some(("nvidia.com", "NVIDIA_VISIBLE_DEVICES")),
        Vendor::AMD => Some(("amd.com", "AMD_VISIBLE_DEVICES")),
        _ => None,
    }
}

fn render_node(device: &Device) -> Option<u32> {
    let mut names = device.names.iter();
    names.find_map(|name| name.strip_prefix("renderD")?.parse().ok())
}

struct Container<'a> {
    cpus: &'a CpuSet,
    nodes: Option<&'a NodeSet>,
    bytes: Option<u64>,
    shares: Option<u64>,
    quota: Option<u64>,
    /// GPUs by their [`maker`], each with the name that it has there.
    gpus: BTreeMap<(&'static str, &'static str), Vec<String>>,
    /// The minor numbers of other GPUs.
    render_nodes: Vec<u32>,
    variables: BTreeMap<String, String>,
}

impl<'a> Container<'a> {
    fn new(overview: &Overview, seat: &Seat<'a>) -> Result<Self, ExportError> {
        let (job, task, topology) = (overview.job, seat.task, seat.topology);
        let host_tasks = || seat.host_tasks(overview);
        let own = ids(task, DeviceClass::Gpu);
        // A container numbers from 0 the GPUs that it has. With all of them, the host's numbers hold.
        let is_tile = |(id, device): (DeviceId, &Device)| {
            own.contains(&id) && id.partition.is_some() && maker(device).is_none()
        };
        let has_all = job.has_gpus()
            && (job.gpu_visibility == Some(GpuVisibility::All)
                || DeviceId::gpus(topology).any(is_tile));

        let mut told = job.clone();
        told.nics = None;
        if !has_all {
            (told.gpus, told.task_gpus) = (None, Vec::new());
        }
        let mut variables = resource_variables(topology, &told, task, host_tasks(), |_| None).set;
        variables.extend(job.has_gpus().then(|| (GPUS.to_owned(), listed(&own))));
        if job.max_millicpus.is_some() {
            let threads = thread_count(topology, job, task, host_tasks());
            variables.insert("OMP_NUM_THREADS".to_owned(), threads.to_string());
        }
        let mut container = Self {
            cpus: seat.cpus,
            nodes: (task.memory.policy == MemoryPolicy::Bind).then_some(&task.memory.nodes),
            bytes: job.memory.map(|size| size.0),
            shares: (job.millicpus).map(|count| (u64::from(count) * 1024 / 1000).clamp(2, 1 << 18)),
            quota: (job.max_millicpus).map(|count| (u64::from(count) * PERIOD / 1000).max(1000)),
            gpus: BTreeMap::new(),
            render_nodes: Vec::new(),
            variables,
        };

        let indexes = gpu_indexes(topology);
        for (id, device) in DeviceId::gpus(topology).filter(|(id, _)| has_all || own.contains(id)) {
            let Some(maker) = maker(device) else {
                container.render_nodes.extend(render_node(device));
                continue;
            };
            let partition = &device.partitions[id.partition.unwrap_or(0) as usize];
            let is_nvidia = device.vendor == Some(Vendor::NVIDIA);
            let uuid = (partition.uuid.clone())
                .filter(|_| is_nvidia && seat.has_own_description(overview));
            let is_instance = is_nvidia && (id.partition.is_some() || partition.is_mig_instance());
            let index = indexes
                .get(&id)
                .filter(|_| !is_instance)
                .map(u32::to_string);
            let name = uuid.or(index).ok_or(ExportError::UnknownUuids(seat.rank))?;
            container.gpus.entry(maker).or_default().push(name);
        }
        container.render_nodes.dedup();
        Ok(container)
    }

    fn cdi_devices(&self) -> impl Iterator<Item = String> {
        let of_maker = self.gpus.iter();
        of_maker.flat_map(|((maker, _), names)| {
            names.iter().map(move |name| format!("{maker}/gpu={name}"))
        })
    }

    fn flags(&self) -> String {
        let mut flags = vec![format!("--cpuset-cpus={}", self.cpus)];
        flags.extend(self.nodes.map(|nodes| format!("--cpuset-mems={nodes}")));
        flags.extend(self.bytes.map(|bytes| format!("--memory={bytes}")));
        flags.extend(self.shares.map(|shares| format!("--cpu-shares={shares}")));
        if let Some(quota) = self.quota {
            flags.extend([
                format!("--cpu-period={PERIOD}"),
                format!("--cpu-quota={quota}"),
            ]);
        }
        let nodes = self
            .render_nodes
            .iter()
            .map(|minor| format!("/dev/dri/renderD{minor}"));
        flags.extend(
            self.cdi_devices()
                .chain(nodes)
                .map(|device| format!("--device={device}")),
        );
        flags.extend(
            self.variables
                .iter()
                .map(|(name, value)| format!("--env={name}={value}")),
        );
        command_line(flags)
    }

    fn configuration(&self) -> Value {
        let mut entry = json!({"linux": {"resources": {"cpu": {"cpus": self.cpus}}}});
        let resources = &mut entry["linux"]["resources"];
        if let Some(nodes) = self.nodes {
            resources["cpu"]["mems"] = json!(nodes);
        }
        if let Some(shares) = self.shares {
            resources["cpu"]["shares"] = json!(shares);
        }
        if let Some(quota) = self.quota {
            resources["cpu"]["quota"] = json!(quota);
            resources["cpu"]["period"] = json!(PERIOD);
        }
        if let Some(bytes) = self.bytes {
            resources["memory"] = json!({"limit": bytes});
        }
        if !self.render_nodes.is_empty() {
            let rule = |minor| json!({"allow": true, "type": "c", "major": DRM, "minor": minor, "access": "rw"});
            let node = |minor| json!({"path": format!("/dev/dri/renderD{minor}"), "type": "c", "major": DRM, "minor": minor});
            resources["devices"] = self.render_nodes.iter().map(rule).collect();
            entry["linux"]["devices"] = self.render_nodes.iter().map(node).collect();
        }
        if !self.gpus.is_empty() {
            entry["annotations"] = json!({"cdi.k8s.io/pinfold": listed(self.cdi_devices())});
        }
        let of_runtimes =
            (self.gpus.iter()).map(|((_, name), gpus)| format!("{name}={}", listed(gpus)));
        let variables = self
            .variables
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let variables = Vec::from_iter(of_runtimes.chain(variables));
        if !variables.is_empty() {
            entry["process"] = json!({"env": variables});
        }
        entry
    }
}

pub(super) fn docker_lines<'a>(overview: &'a Overview) -> Result<Text<'a>, ExportError> {
    shell::lines(overview, |seat| Ok(Container::new(overview, seat)?.flags()))
}

pub(super) fn oci_list<'a>(overview: &'a Overview) -> Result<Text<'a>, ExportError> {
    let entries = by_seat(overview, |seat| {
        Ok(Container::new(overview, seat)?.configuration())
    })?;
    Ok(Box::new(move |f| {
        f.write_str("[")?;
        for (index, seat) in Seat::all(overview).enumerate() {
            let mut entry = json!({"rank": seat.rank, "host": seat.host});
            for (key, value) in entries.of(&seat)?.as_object().into_iter().flatten() {
                entry[key] = value.clone();
            }
            let comma = if index > 0 { "," } else { "" };
            write!(
                f,
                "{comma}\n  {}",
                format!("{entry:#}").replace('\n', "\n  ")
            )?;
        }
        f.write_str("\n]\n")
    }))
}
