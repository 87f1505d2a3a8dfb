//! Who waits for what. A waiter holds up only those who want what it lacks.

use std::collections::BTreeMap;
use std::fmt;

use pinfold_placement::{ByteSize, Charge, DeviceClass, DeviceId, JobSpec, Ledger, Reason};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, DeviceKind, NodeSet, Topology};

use super::directory::Directory;
use super::record::{Record, Stake};
use super::snapshot::Snapshot;

/// What a job waits for: any of these that it could use. Later waiters get none of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wants {
    /// CPUs.
    pub cpus: CpuSet,
    /// GPUs or NICs.
    pub devices: Vec<DeviceId>,
    /// The memory of nodes.
    pub nodes: NodeSet,
}

impl Wants {
    /// What a job lacks that was refused for `reason`.
    pub(super) fn lacking(topology: &Topology, job: &JobSpec, reason: &Reason) -> Self {
        let mut wants = Self::default();
        match reason {
            Reason::TooFewDevices {
                class: DeviceClass::Gpu,
                ..
            } => {
                let all = || DeviceId::gpus(topology).map(|(id, _)| id).collect();
                wants.devices = job.gpu_list.clone().unwrap_or_else(all);
            }
            Reason::TooFewDevices { .. } => {
                let devices = topology.devices().unwrap_or_default().iter();
                let nics = devices.filter(|device| device.kind == DeviceKind::Nic);
                wants.devices.extend(nics.map(|nic| DeviceId {
                    pci: nic.pci,
                    partition: None,
                }));
            }
            Reason::TooLittleMemory { .. } | Reason::MemoryLimit { .. } | Reason::Layout(_) => {
                let reach = Ledger::reach(topology, job);
                let near = topology
                    .nodes()
                    .iter()
                    .filter(|node| !node.cpus.is_disjoint(&reach));
                wants.nodes.extend(near.map(|node| node.id));
                if let Reason::TooLittleMemory { nodes, .. } = reason {
                    wants.nodes |= nodes;
                }
            }
            _ => wants.cpus = Ledger::reach(topology, job),
        }
        wants
    }

    /// Makes these count as held for `job`.
    pub(super) fn keep_from(&self, job: &JobSpec, ledger: &mut Ledger) {
        ledger.set_aside(&self.cpus, &self.devices);
        let sizes = [None, Some(job.huge_page_size.unwrap_or(ByteSize::mib(2)))];
        let all_of = |node| {
            sizes.map(|page_size| Charge {
                node,
                bytes: u64::MAX,
                page_size,
            })
        };
        let memory = self.nodes.iter().flat_map(all_of).collect();
        ledger.count(
            &Stake {
                memory,
                ..Stake::default()
            }
            .into_grant(),
        );
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.cpus |= &other.cpus;
        self.nodes |= &other.nodes;
        self.devices.extend(&other.devices);
        self.devices.sort_unstable();
        self.devices.dedup();
    }

    /// Whether a job that wants `other` can get nothing while these are waited for.
    fn covers(&self, other: &Self) -> bool {
        *other != Self::default()
            && other.cpus.is_subset(&self.cpus)
            && other.nodes.is_subset(&self.nodes)
            && other
                .devices
                .iter()
                .all(|id| self.devices.binary_search(id).is_ok())
    }
}

impl fmt::Display for Wants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.devices[..] {
            [] if self.nodes.is_empty() => write!(f, "CPUs among {}", self.cpus),
            [] => write!(f, "memory on nodes {}", self.nodes),
            [first, rest @ ..] => {
                write!(f, "devices among {first}")?;
                rest.iter().try_for_each(|id| write!(f, ", {id}"))
            }
        }
    }
}

impl Snapshot {
    /// What those want who have waited longer than `own`, and are not stopped.
    pub(super) fn ahead_of<'a>(&'a self, own: &'a Record) -> impl Iterator<Item = &'a Wants> {
        let ahead = self
            .rivals(own)
            .filter(|other| other.awake && other.record.id < own.id);
        ahead.filter_map(|other| other.record.wants())
    }

    /// Wakes the waiters who might now get something, so that a long queue costs no more than a
    /// short one.
    pub(super) fn ring_waiters(&self, directory: &Directory) {
        let mut queues = BTreeMap::<_, Wants>::new();
        for seen in &self.entries {
            let Some(wants) = seen.record.wants() else {
                continue;
            };
            let ahead = queues
                .entry(self.parent(seen.user, &seen.record))
                .or_default();
            if !ahead.covers(wants) {
                directory.ring(seen);
            }
            if seen.awake {
                ahead.add(wants);
            }
        }
    }
}
