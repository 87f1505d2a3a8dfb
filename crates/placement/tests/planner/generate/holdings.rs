//! What other jobs hold of a machine.

use pinfold_placement::{ByteSize, Charge, Ledger};
use pinfold_topo_model::{CpuSet, Level, Topology};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, json};

use super::HUGE_PAGE;

/// Which of the jobs `0`, `1` and `2` holds each core, device and node. A higher number means free.
/// The lists repeat on a larger machine.
#[derive(Clone, Debug)]
pub(crate) struct Others {
    /// Each core's owner, and whether the owner holds only its last thread.
    cores: Vec<(u8, bool)>,
    devices: Vec<u8>,
    /// For each node, an owner and how many quarters of its memory and of its huge pages that
    /// holds.
    nodes: Vec<(u8, u64, u64)>,
}

/// Jobs that hold between none and about half of a machine.
pub(crate) fn others() -> impl Strategy<Value = Others> {
    select(vec![3..4_u8, 0..20, 0..10, 0..6])
        .prop_flat_map(|owner| {
            (
                vec((owner.clone(), proptest::bool::weighted(0.3)), 17),
                vec(owner, 11),
                vec((0..5_u8, 0..=4_u64, 0..=4_u64), 5),
            )
        })
        .prop_map(|(cores, devices, nodes)| Others {
            cores,
            devices,
            nodes,
        })
}

impl Others {
    /// A ledger of those jobs that have a CPU. It is read from a snapshot, so the solver has no
    /// part in it.
    pub(crate) fn ledger(&self, machine: &Topology) -> Ledger {
        let mut grants = Map::new();
        for job in 0..3 {
            let cpus = self.cpus(machine, job);
            let devices = machine
                .devices()
                .unwrap()
                .iter()
                .zip(self.devices.iter().cycle());
            let devices: Vec<_> = devices
                .filter(|&(_, &owner)| owner == job)
                .map(|(device, _)| json!({"pci": device.pci, "kind": device.kind}))
                .collect();
            let task = json!({
                "rank": 0, "host": 0, "local_rank": 0,
                "cpus": cpus, "charges": self.charges(machine, job), "devices": devices,
            });
            if !cpus.is_empty() {
                let grant = json!({"cpus": cpus, "plan": {"version": 1, "tasks": [task]}});
                grants.insert(job.to_string(), grant);
            }
        }
        Ledger::from_json(&json!({"version": 1, "grants": grants}).to_string()).unwrap()
    }

    fn cpus(&self, machine: &Topology, job: u8) -> CpuSet {
        let cores = machine
            .spans(Level::Core)
            .iter()
            .zip(self.cores.iter().cycle());
        cores
            .filter(|&(_, &(owner, _))| owner == job)
            .flat_map(|(core, &(_, last))| if last { core.end - 1 } else { core.start }..core.end)
            .map(|position| machine.order()[position])
            .collect()
    }

    fn charges(&self, machine: &Topology, job: u8) -> Vec<Charge> {
        let nodes = machine.nodes().iter().zip(self.nodes.iter().cycle());
        nodes
            .filter(|&(_, &(owner, ..))| owner == job)
            .flat_map(|(node, &(_, ordinary, huge))| {
                let pool = node
                    .huge_pages
                    .first()
                    .map_or(0, |pool| pool.total * HUGE_PAGE);
                let charge = |bytes, page_size| Charge {
                    node: node.id,
                    bytes,
                    page_size,
                };
                [
                    charge((node.bytes.unwrap() - pool) / 4 * ordinary, None),
                    charge(pool / 4 * huge, Some(ByteSize(HUGE_PAGE))),
                ]
            })
            .filter(|charge| charge.bytes > 0)
            .collect()
    }
}
