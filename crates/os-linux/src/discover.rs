//! Reading this machine.

use pinfold_backend::BackendError;
use pinfold_topo_model::{CpuSet, Description, Devices, Node, NodeSet, Topology};

use crate::files;

pub(crate) fn discover(inherited: &CpuSet, _: Devices) -> Result<Topology, BackendError> {
    let mut machine = Description::new(files::parse("/sys/devices/system/cpu/online")?);
    machine.inherited_cpus = Some(inherited.clone());
    let nodes: NodeSet = files::parse("/sys/devices/system/node/online").unwrap_or_default();
    for node in &nodes {
        let cpus = files::parse(format!("/sys/devices/system/node/node{node}/cpulist"))?;
        machine.nodes.push(Node::new(node, cpus));
    }
    Topology::new(machine).map_err(|error| BackendError::Discovery(error.to_string()))
}
