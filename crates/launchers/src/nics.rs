//! The variables that make communication libraries use given NICs.

use std::collections::BTreeMap;

use pinfold_placement::DeviceId;
use pinfold_topo_model::{Device, RdmaPort, Topology, Vendor};

use crate::variables::{Lookup, Variables, comma_list};

pub(crate) const ADDRESSES: &str = "PINFOLD_NICS";
const NCCL: &str = "NCCL_IB_HCA";
const UCX: &str = "UCX_NET_DEVICES";

/// Tells UCX and libfabric the task's `own` NICs. NCCL gets all the NICs `of_job` on this host,
/// because it needs the same list on every rank and picks the nearest NIC itself. A variable that
/// the user has set is left alone.
pub(crate) fn set_variables(
    topology: &Topology,
    own: &[DeviceId],
    of_job: &[DeviceId],
    inherited: Lookup,
    out: &mut Variables,
) {
    let devices = |ids: &[DeviceId]| -> Vec<&Device> {
        let all = topology.devices().unwrap_or_default().iter();
        all.filter(|nic| ids.iter().any(|id| id.pci == nic.pci))
            .collect()
    };
    // A value that an outer pinfold job has set is not the user's choice, so it may be replaced.
    let outer = inherited(ADDRESSES).unwrap_or_default();
    let outer: Vec<DeviceId> = outer.split(',').flat_map(str::parse).collect();
    let outer = task_variables(&devices(&outer));
    for (name, list) in task_variables(&devices(own)) {
        if inherited(name).is_none_or(|theirs| outer.get(name) == Some(&theirs)) {
            out.set(name, list);
        }
    }
    let ports = comma_list(devices(of_job).into_iter().flat_map(ports).map(port_name));
    if !ports.is_empty() && inherited(NCCL).is_none() {
        // Without the equals sign, `mlx5_1` would also select `mlx5_10`.
        out.set(NCCL, format!("={ports}"));
    }
}

/// The values of UCX's and libfabric's variables for a task with these NICs.
fn task_variables(nics: &[&Device]) -> BTreeMap<&'static str, String> {
    let mut lists: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for nic in nics {
        let ucx = for_ucx(nic).into_iter().map(|name| (UCX, name));
        for (variable, name) in ucx.chain(for_libfabric(nic)) {
            let list = lists.entry(variable).or_default();
            if list.is_empty() || !SINGLE_NIC.contains(&variable) {
                list.push(name);
            }
        }
    }
    lists
        .into_iter()
        .map(|(variable, list)| (variable, comma_list(list)))
        .collect()
}

/// UCX names an RDMA device with its port, as in `mlx5_0:1`. Given an interface's name, it uses
/// TCP.
fn for_ucx(nic: &Device) -> Vec<String> {
    let mut names: Vec<String> = ports(nic).map(port_name).collect();
    // Intel's Ethernet adapters may speak iWARP, which UCX does not.
    if nic.rdma_ports.is_empty() || (nic.vendor, nic.class) == (Some(Vendor::INTEL), Some(0x0200)) {
        names.extend(interfaces(nic).cloned());
    }
    names
}

const OMNI_PATH: &str = "FI_OPX_HFI_SELECT";
const TCP: &str = "FI_TCP_IFACE";
/// The variables that take one device and no list.
const SINGLE_NIC: [&str; 2] = [OMNI_PATH, TCP];

/// The variable of the libfabric provider that serves this NIC, and the NIC's name there.
fn for_libfabric(nic: &Device) -> Option<(&'static str, String)> {
    let rdma = ports(nic).next().map(|port| port.device.as_str());
    let unit = rdma.and_then(|name| name.strip_prefix("hfi1_"));
    let (variable, name) = match (nic.cxi_name(), unit, rdma) {
        (Some(name), ..) => ("FI_CXI_DEVICE_NAME", name),
        (_, Some(unit), _) => (OMNI_PATH, unit),
        (.., Some(name)) if nic.vendor == Some(Vendor::AMAZON) => ("FI_EFA_IFACE", name),
        (.., Some(name)) => ("FI_VERBS_DEVICE_NAME", name),
        _ => (TCP, interfaces(nic).next()?.as_str()),
    };
    Some((variable, name.to_owned()))
}

fn ports(nic: &Device) -> impl Iterator<Item = &RdmaPort> {
    nic.rdma_ports.iter().filter(|port| !port.down)
}

fn port_name(port: &RdmaPort) -> String {
    format!("{}:{}", port.device, port.port)
}

fn interfaces(nic: &Device) -> impl Iterator<Item = &String> {
    nic.names.iter().filter(|&name| {
        nic.cxi_name() != Some(name) && nic.rdma_ports.iter().all(|port| port.device != *name)
    })
}
