//! The queue of waiting jobs. A waiter blocks only those later waiters that want the same
//! resources.

use std::collections::BTreeMap;
use std::fmt;

use pinfold_placement::{ByteSize, Charge, DeviceClass, DeviceId, JobSpec, Ledger, Reason};
use pinfold_topo_model::wire::{Deserialize, Serialize};
use pinfold_topo_model::{CpuSet, DeviceKind, NodeSet, Topology};

use super::directory::Directory;
use super::record::{Record, memory_grant};
use super::snapshot::Snapshot;

/// The resources that a waiting job lacks and could use. Later waiters get none of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wants {
    /// CPUs.
    pub cpus: CpuSet,
    /// GPUs or NICs.
    pub devices: Vec<DeviceId>,
    /// The memory of these NUMA nodes.
    pub nodes: NodeSet,
}

impl Wants {
    /// What `job` must wait for, given that it was refused for `reason`.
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
                let usable = Ledger::usable_cpus(topology, job);
                let near = topology
                    .nodes()
                    .iter()
                    .filter(|node| !node.cpus.is_disjoint(&usable));
                wants.nodes.extend(near.map(|node| node.id));
                if let Reason::TooLittleMemory { nodes, .. } = reason {
                    wants.nodes |= nodes;
                }
            }
            _ => wants.cpus = Ledger::usable_cpus(topology, job),
        }
        wants
    }

    /// Marks these resources as held in `ledger`, so that `job` cannot get them.
    pub(super) fn withhold_from(&self, job: &JobSpec, ledger: &mut Ledger) {
        ledger.withhold(&self.cpus, &self.devices);
        let sizes = [None, Some(job.huge_page_size.unwrap_or(ByteSize::mib(2)))];
        let all_of = |node| {
            sizes.map(|page_size| Charge {
                node,
                bytes: u64::MAX,
                page_size,
            })
        };
        ledger.count_as_held(&memory_grant(self.nodes.iter().flat_map(all_of).collect()));
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.cpus |= &other.cpus;
        self.nodes |= &other.nodes;
        self.devices.extend(&other.devices);
        self.devices.sort_unstable();
        self.devices.dedup();
    }

    /// Whether these include all of `other`, so that a later job that wants `other` can get
    /// nothing.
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
    /// The wants of the jobs that have waited longer than `own` and are not stopped.
    pub(super) fn ahead_of<'a>(&'a self, own: &'a Record) -> impl Iterator<Item = &'a Wants> {
        let ahead = self
            .siblings(own)
            .filter(|other| other.responsive && other.record.id < own.id);
        ahead.filter_map(|other| other.record.wants())
    }

    /// Wakes only the waiters that could now get something, so that a change does not make a whole
    /// long queue plan again.
    pub(super) fn wake_waiters(&self, directory: &Directory) {
        let mut queues = BTreeMap::<_, Wants>::new();
        for live in &self.entries {
            let Some(wants) = live.record.wants() else {
                continue;
            };
            let ahead = queues
                .entry(self.parent(live.user, &live.record))
                .or_default();
            if !ahead.covers(wants) {
                directory.wake(live);
            }
            if live.responsive {
                ahead.add(wants);
            }
        }
    }
}
