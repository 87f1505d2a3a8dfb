//! Exports a container's settings for each rank, as flags of Docker and Podman or as part of an OCI
//! runtime configuration.

use std::collections::BTreeMap;

use pinfold_placement::{DeviceClass, DeviceId, GpuVisibility, MemoryPolicy, Overview};
use pinfold_topo_model::{CpuSet, Device, NodeSet, Topology, Vendor};
use serde_json::{Value, json};

use super::{ExportError, PerRank, PlacedRank, Printer, command_line, shell};
use crate::runtime::gpu_indexes;
use crate::variables::{GPUS, assignments, comma_list, device_ids, resource_variables};

/// The period of a CPU quota. It is the kernel's default.
const PERIOD_US: u64 = 100_000;
/// The major number of the kernel's render nodes.
const DRM_MAJOR: u32 = 226;

/// Whether a container can have this memory policy. `cpuset.mems` binds memory, and a container has
/// no setting for any other policy.
pub(super) fn supports_policy(policy: MemoryPolicy) -> bool {
    matches!(policy, MemoryPolicy::FirstTouch | MemoryPolicy::Bind)
}

/// Whether a container can be given this GPU.
pub(super) fn can_pass(topology: &Topology, gpu: DeviceId) -> bool {
    let mut gpus = DeviceId::gpus(topology);
    gpus.any(|(id, device)| {
        id == gpu && (vendor_names(device).is_some() || render_node(device).is_some())
    })
}

/// The GPU vendor's name in the Container Device Interface (CDI), and the variable that the
/// vendor's container runtime reads. `None` for a GPU that is passed as a render node.
fn vendor_names(device: &Device) -> Option<(&'static str, &'static str)> {
    match device.vendor? {
        Vendor::NVIDIA => Some(("nvidia.com", "NVIDIA_VISIBLE_DEVICES")),
        Vendor::AMD => Some(("amd.com", "AMD_VISIBLE_DEVICES")),
        _ => None,
    }
}

/// The minor number of a GPU's render node: 128 for `/dev/dri/renderD128`.
fn render_node(device: &Device) -> Option<u32> {
    let mut names = device.names.iter();
    names.find_map(|name| name.strip_prefix("renderD")?.parse().ok())
}

fn render_node_path(minor: &u32) -> String {
    format!("/dev/dri/renderD{minor}")
}

/// A container's environment. A container numbers its GPUs from 0, so the host's indexes are valid
/// in it only if it `has_all_gpus`. Otherwise the GPU runtimes' variables are left out.
fn variables(
    overview: &Overview,
    placed: &PlacedRank,
    has_all_gpus: bool,
) -> BTreeMap<String, String> {
    let (topology, task, mut job) = (placed.topology, placed.task, overview.job.clone());
    job.nics = None;
    if !has_all_gpus {
        (job.gpus, job.task_gpus) = (None, Vec::new());
    }
    let mut out = resource_variables(topology, &job, task, placed.host_tasks(overview), |_| None);
    if overview.job.has_gpus() {
        out.set(GPUS, comma_list(device_ids(task, DeviceClass::Gpu)));
    }
    placed.limit_threads(overview, &mut out);
    out.set
}

struct Container<'a> {
    cpus: &'a CpuSet,
    nodes: Option<&'a NodeSet>,
    memory_limit: Option<u64>,
    shares: Option<u64>,
    quota: Option<u64>,
    /// For each vendor's [`vendor_names`], the indexes or UUIDs of its GPUs.
    gpus: BTreeMap<(&'static str, &'static str), Vec<String>>,
    /// The minor numbers of the render nodes of other vendors' GPUs.
    render_nodes: Vec<u32>,
    variables: BTreeMap<String, String>,
}

impl<'a> Container<'a> {
    fn new(overview: &Overview, placed: &PlacedRank<'a>) -> Result<Self, ExportError> {
        let (job, task, topology) = (overview.job, placed.task, placed.topology);
        let own = device_ids(task, DeviceClass::Gpu);
        // A tile shares its card's render node, so a container cannot be given the tile alone.
        let is_tile = |(id, device): (DeviceId, &Device)| {
            own.contains(&id) && id.partition.is_some() && vendor_names(device).is_none()
        };
        let has_all = job.has_gpus()
            && (job.gpu_visibility == Some(GpuVisibility::All)
                || DeviceId::gpus(topology).any(is_tile));
        let mut container = Self {
            cpus: placed.cpus,
            nodes: (task.memory.policy == MemoryPolicy::Bind).then_some(&task.memory.nodes),
            memory_limit: job.memory.map(|size| size.0),
            shares: (job.millicpus).map(|count| (u64::from(count) * 1024 / 1000).clamp(2, 1 << 18)),
            quota: (job.max_millicpus).map(|count| (u64::from(count) * PERIOD_US / 1000).max(1000)),
            gpus: BTreeMap::new(),
            render_nodes: Vec::new(),
            variables: variables(overview, placed, has_all),
        };

        let indexes = gpu_indexes(topology);
        for (id, device) in DeviceId::gpus(topology).filter(|(id, _)| has_all || own.contains(id)) {
            let Some(vendor) = vendor_names(device) else {
                container.render_nodes.extend(render_node(device));
                continue;
            };
            let partition = &device.partitions[id.partition.unwrap_or(0) as usize];
            let is_nvidia = device.vendor == Some(Vendor::NVIDIA);
            let uuid =
                (partition.uuid.clone()).filter(|_| is_nvidia && placed.has_own_topology(overview));
            let is_instance = is_nvidia && (id.partition.is_some() || partition.is_mig_instance());
            let index = indexes.get(&id).filter(|_| !is_instance);
            let name = uuid.or(index.map(u32::to_string));
            let name = name.ok_or(ExportError::UnknownUuids(placed.rank))?;
            container.gpus.entry(vendor).or_default().push(name);
        }
        container.render_nodes.dedup();
        Ok(container)
    }

    fn cdi_devices(&self) -> impl Iterator<Item = String> {
        self.gpus.iter().flat_map(|((vendor, _), names)| {
            names.iter().map(move |name| format!("{vendor}/gpu={name}"))
        })
    }

    fn flags(&self) -> String {
        let mut flags = vec![format!("--cpuset-cpus={}", self.cpus)];
        flags.extend(self.nodes.map(|nodes| format!("--cpuset-mems={nodes}")));
        flags.extend(
            self.memory_limit
                .map(|memory_limit| format!("--memory={memory_limit}")),
        );
        flags.extend(self.shares.map(|shares| format!("--cpu-shares={shares}")));
        if let Some(quota) = self.quota {
            flags.push(format!("--cpu-period={PERIOD_US}"));
            flags.push(format!("--cpu-quota={quota}"));
        }
        let render_nodes = self.render_nodes.iter().map(render_node_path);
        let devices = self.cdi_devices().chain(render_nodes);
        flags.extend(devices.map(|device| format!("--device={device}")));
        flags.extend(assignments(&self.variables).map(|variable| format!("--env={variable}")));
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
            resources["cpu"]["period"] = json!(PERIOD_US);
        }
        if let Some(memory_limit) = self.memory_limit {
            resources["memory"] = json!({"limit": memory_limit});
        }
        if !self.render_nodes.is_empty() {
            let rule = |minor| json!({"allow": true, "type": "c", "major": DRM_MAJOR, "minor": minor, "access": "rw"});
            let node = |minor| json!({"path": render_node_path(minor), "type": "c", "major": DRM_MAJOR, "minor": minor});
            resources["devices"] = self.render_nodes.iter().map(rule).collect();
            entry["linux"]["devices"] = self.render_nodes.iter().map(node).collect();
        }
        if !self.gpus.is_empty() {
            entry["annotations"] = json!({"cdi.k8s.io/pinfold": comma_list(self.cdi_devices())});
        }
        let of_runtimes =
            (self.gpus.iter()).map(|((_, name), gpus)| format!("{name}={}", comma_list(gpus)));
        let variables = Vec::from_iter(of_runtimes.chain(assignments(&self.variables)));
        if !variables.is_empty() {
            entry["process"] = json!({"env": variables});
        }
        entry
    }
}

pub(super) fn docker_lines<'a>(overview: &'a Overview) -> Result<Printer<'a>, ExportError> {
    shell::lines(overview, |placed| {
        Ok(Container::new(overview, placed)?.flags())
    })
}

pub(super) fn oci_list<'a>(overview: &'a Overview) -> Result<Printer<'a>, ExportError> {
    let entries = PerRank::new(overview, |placed| {
        Ok(Container::new(overview, placed)?.configuration())
    })?;
    Ok(Box::new(move |f| {
        f.write_str("[")?;
        for (index, placed) in PlacedRank::all(overview).enumerate() {
            let mut entry = json!({"rank": placed.rank, "host": placed.host});
            for (key, value) in entries.of(&placed)?.as_object().into_iter().flatten() {
                entry[key] = value.clone();
            }
            let comma = if index > 0 { "," } else { "" };
            let indented = format!("{entry:#}").replace('\n', "\n  ");
            write!(f, "{comma}\n  {indented}")?;
        }
        f.write_str("\n]\n")
    }))
}
