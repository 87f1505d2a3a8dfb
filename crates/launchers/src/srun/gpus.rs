//! Gives a step's tasks GPUs. The step has all those of its hosts, and they do not move its CPUs.

use pinfold_placement::{DeviceId, Hosts};
use pinfold_topo_model::{CpuSet, Topology};

use crate::mapping::{Gpus, Mapping};
use crate::words::Value;
use crate::{FlagError, LaunchRefusal};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct GpuFlags {
    pub(super) in_all: Option<u32>,
    per_node: Option<u32>,
    per_task: Option<u32>,
    bind: Option<GpuBind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum GpuBind {
    None,
    Closest,
    PerTask(u32),
}

impl GpuFlags {
    pub(super) fn read(&mut self, name: &str, value: Value) -> Result<(), FlagError> {
        let keyword = value.keyword();
        // A type, as in `a100:2`, chooses the allocation's hosts.
        let count = || match keyword.rsplit(':').next() {
            Some(count) if !keyword.contains(',') => value
                .part(count)
                .number()
                .map(|count| Some(count).filter(|&count| count > 0)),
            _ => Err(value.unsupported()),
        };
        match (name, keyword.as_str()) {
            ("gpus", _) => self.in_all = count()?,
            ("gpus-per-node", _) => self.per_node = count()?,
            ("gpus-per-task", _) => self.per_task = count()?,
            ("gres", "none") => self.per_node = None,
            ("gres", "gpu") => self.per_node = Some(1),
            ("gres", gres) if gres.starts_with("gpu:") => self.per_node = count()?,
            ("gpu-bind", bind) => {
                self.bind = Some(match bind.trim_start_matches("verbose,") {
                    "verbose" => return Ok(()),
                    "none" => GpuBind::None,
                    "closest" => GpuBind::Closest,
                    "single:1" => GpuBind::PerTask(1),
                    bind => GpuBind::PerTask(
                        value
                            .part(
                                bind.strip_prefix("per_task:")
                                    .ok_or_else(|| value.unsupported())?,
                            )
                            .positive()?,
                    ),
                });
            }
            _ => return Err(value.unsupported()),
        }
        Ok(())
    }

    /// How many tasks a host has GPUs for.
    pub(super) fn capacity(&self, topology: &Topology) -> u32 {
        self.per_task
            .map_or(u32::MAX, |each| gpus(topology).count() as u32 / each)
    }

    pub(super) fn bind(
        &self,
        hosts: Hosts,
        mapping: &Mapping,
    ) -> Result<Option<Gpus>, LaunchRefusal> {
        let present = mapping
            .patterns
            .iter()
            .map(|pattern| gpus(&hosts.machines()[pattern.machine]).count() as u64);
        let present: Vec<u64> = present.collect();
        let in_all = mapping
            .pattern_of
            .iter()
            .flatten()
            .map(|&pattern| present[pattern])
            .sum();
        let requests = present
            .iter()
            .map(|&available| (self.per_node, available))
            .chain([(self.in_all, in_all)]);
        let mut has_all = true;
        for (asked, available) in requests {
            let asked = asked.map_or(available, u64::from);
            if asked > available {
                return Err(LaunchRefusal::TooFewGpus { asked, available });
            }
            has_all &= asked == available;
        }

        match (self.bind, self.per_task) {
            (None, None) | (Some(GpuBind::None), _) => Ok(None),
            (Some(GpuBind::PerTask(each)), _) | (_, Some(each)) => {
                Ok(Some(Gpus { each, shared: None }))
            }
            (Some(GpuBind::Closest), None) if has_all => closest(hosts, mapping).map(Some),
            (Some(GpuBind::Closest), None) => Err(LaunchRefusal::Unsupported(
                "--gpu-bind=closest on a part of the GPUs, without --gpus-per-task,",
            )),
        }
    }
}

/// Each task gets every GPU that is local to one of its CPUs.
fn closest(hosts: Hosts, mapping: &Mapping) -> Result<Gpus, LaunchRefusal> {
    let is_local = |near: &CpuSet, cpus: &CpuSet| !near.is_disjoint(cpus);
    let (mut counts, mut shared) = (Vec::new(), Vec::new());
    for pattern in &mapping.patterns {
        let topology = &hosts.machines()[pattern.machine];
        let tasks = pattern.cpus.iter().flatten();
        counts.extend(tasks.clone().map(|cpus| {
            gpus(topology)
                .filter(|(_, near)| is_local(near, cpus))
                .count()
        }));
        let used: CpuSet = tasks.collect();
        shared.push(
            gpus(topology)
                .filter(|(_, near)| is_local(near, &used))
                .map(|(id, _)| id)
                .collect(),
        );
    }
    counts.dedup();
    match counts[..] {
        [each] if each > 0 => Ok(Gpus {
            each: each as u32,
            shared: Some(shared),
        }),
        [0] => Err(LaunchRefusal::TooFewGpus {
            asked: 1,
            available: 0,
        }),
        _ => Err(LaunchRefusal::Unsupported(
            "--gpu-bind=closest that gives tasks different numbers of GPUs, without --gpus-per-task,",
        )),
    }
}

/// A machine's GPUs with their local CPUs.
fn gpus(topology: &Topology) -> impl Iterator<Item = (DeviceId, &CpuSet)> {
    DeviceId::gpus(topology).map(|(id, device)| (id, &device.cpus))
}
