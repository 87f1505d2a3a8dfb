//! The cgroup file system of both versions, with the cpuset, memory, cpu and freezer controllers.

mod calls;
mod core;
mod cpu;
mod cpuset;
mod files;
mod freezer;
mod partition;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_backend::kernel::{Access, Errno, Mount, Version};
use pinfold_backend::{Pid, Signal};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use crate::SimCgroups;

pub(crate) use cpuset::Cpuset;
use partition::Partition;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// Those of version 2, in the kernel's order.
const CONTROLLERS: [&str; 3] = ["cpuset", "cpu", "memory"];

/// A group's directory or one of its files, by the group's id.
type Inode = (u64, Option<files::Control>);

#[derive(Clone, Debug, Default)]
struct Group {
    /// Never used twice: a group made again under the same name is not locked.
    id: u64,
    marked: bool,
    persistent: bool,
    /// The controllers that its children have.
    enabled: BTreeSet<&'static str>,
    cpuset: Settings,
    memory_limit: Option<u64>,
    /// In the unit of the version, unless it is the default.
    weight: Option<u64>,
    quota: cpu::Quota,
    /// Used in it and below it, ever.
    cpu_time: Duration,
    peak_memory: u64,
    /// How many of its processes were killed for lack of memory.
    oom_kills: u64,
    /// Whether it was told to freeze.
    frozen: bool,
}

/// What has been written to the cpuset controller.
#[derive(Clone, Debug, Default)]
struct Settings {
    cpus: CpuSet,
    nodes: NodeSet,
    claim: CpuSet,
    partition: Partition,
    migrate: bool,
    clone_children: bool,
}

pub(crate) struct Cgroups {
    /// The one with cpusets comes first.
    mounts: Vec<Mount>,
    groups: BTreeMap<PathBuf, Group>,
    /// What each lock is on, and its kind, by the lock's id.
    locks: BTreeMap<u64, (Inode, Access)>,
    last_id: u64,
    systemd: bool,
    /// The fatal signals that wait for version 1 to thaw their processes.
    deferred: BTreeMap<Pid, Signal>,
}

/// Those among the options of a version 1 mount.
fn controllers(options: &[impl AsRef<str>]) -> Vec<&str> {
    let options = options.iter().map(AsRef::as_ref);
    options.filter(|&option| option != "noprefix").collect()
}

impl Cgroups {
    pub(crate) fn memory_limit(&self, path: &Path) -> Option<u64> {
        self.groups.get(path)?.memory_limit
    }

    /// The roots carry the machine's limits, as those of a container do.
    pub(crate) fn new(setup: SimCgroups, machine: &Topology) -> Self {
        let mount = |version, point: PathBuf, options: &[&str]| Mount {
            point,
            root: "/".into(),
            version,
            options: options.iter().map(ToString::to_string).collect(),
        };
        let v1 = |options: &[&str]| {
            mount(
                Version::V1,
                Path::new(MOUNT_POINT).join(controllers(options).join(",")),
                options,
            )
        };
        let mounts = match setup {
            SimCgroups::V2 | SimCgroups::Systemd => {
                vec![mount(Version::V2, MOUNT_POINT.into(), &[])]
            }
            SimCgroups::V1 => vec![
                v1(&["cpuset"]),
                v1(&["memory"]),
                v1(&["cpu", "cpuacct"]),
                v1(&["freezer"]),
            ],
            SimCgroups::V1NoPrefix => vec![v1(&["cpuset", "noprefix"]), v1(&["memory"])],
            SimCgroups::Unmounted => Vec::new(),
        };
        let root = |(id, mount): (u64, &Mount)| {
            (
                mount.point.clone(),
                Group {
                    id,
                    memory_limit: machine.memory_limit(),
                    quota: machine
                        .cpu_quota()
                        .map_or_else(Default::default, |quota| cpu::Quota {
                            runtime_us: Some(quota.runtime_us),
                            period_us: quota.period_us.get(),
                        }),
                    ..Group::default()
                },
            )
        };
        Self {
            groups: (0..).zip(&mounts).map(root).collect(),
            last_id: mounts.len() as u64,
            mounts,
            locks: BTreeMap::new(),
            deferred: BTreeMap::new(),
            systemd: setup == SimCgroups::Systemd,
        }
    }

    pub(crate) fn roots(&self) -> Vec<PathBuf> {
        self.mounts
            .iter()
            .map(|mount| mount.point.clone())
            .collect()
    }

    /// A line for each group but the roots, with whatever is set in it.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.groups
            .iter()
            .filter(|(path, _)| !self.is_root(path))
            .map(|(path, group)| {
                let Settings {
                    cpus,
                    nodes,
                    claim,
                    partition,
                    ..
                } = &group.cpuset;
                let facts = [
                    ("cpus", cpus.to_string()),
                    ("mems", nodes.to_string()),
                    ("exclusive", claim.to_string()),
                    ("partition", partition.to_string().replace("member", "")),
                    (
                        "memory",
                        group
                            .memory_limit
                            .map(|bytes| bytes.to_string())
                            .unwrap_or_default(),
                    ),
                    ("weight", group.weight.iter().map(u64::to_string).collect()),
                    (
                        "quota",
                        group.quota.runtime_us.iter().map(u64::to_string).collect(),
                    ),
                    (
                        "persistent",
                        if group.persistent { "1" } else { "" }.to_owned(),
                    ),
                    ("frozen", if group.frozen { "1" } else { "" }.to_owned()),
                    (
                        "enables",
                        Vec::from_iter(group.enabled.iter().copied()).join(","),
                    ),
                ];
                let set = facts.iter().filter(|(_, value)| !value.is_empty());
                let text: String = set
                    .map(|(name, value)| format!(" {name}={value}"))
                    .collect();
                format!("cgroup {}{text}\n", path.display())
            })
    }

    /// Version 2 also counts the kill in every group above.
    pub(crate) fn count_oom_kill(&mut self, victims_cgroups: &[PathBuf]) {
        let levels = if self.is_v2() { usize::MAX } else { 1 };
        for cgroup in victims_cgroups {
            for path in cgroup.ancestors().take(levels) {
                if let Some(group) = self.groups.get_mut(path) {
                    group.oom_kills += 1;
                }
            }
        }
    }

    fn is_frozen(&self, path: &Path) -> bool {
        path.ancestors()
            .any(|above| self.groups.get(above).is_some_and(|group| group.frozen))
    }

    fn is_v2(&self) -> bool {
        self.mounts
            .first()
            .is_some_and(|mount| mount.version == Version::V2)
    }

    fn is_root(&self, path: &Path) -> bool {
        self.mounts.iter().any(|mount| mount.point == path)
    }

    /// The index of the mount that holds an existing group.
    fn tree_of(&self, path: &Path) -> usize {
        self.mounts
            .iter()
            .position(|mount| path.starts_with(&mount.point))
            .unwrap_or(0)
    }

    fn get(&self, path: &Path) -> Result<&Group, Errno> {
        self.groups.get(path).ok_or(Errno::ENOENT)
    }

    fn get_mut(&mut self, path: &Path) -> Result<&mut Group, Errno> {
        self.groups.get_mut(path).ok_or(Errno::ENOENT)
    }

    fn parent<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        path.parent().filter(|_| !self.is_root(path))
    }

    fn descendants<'c>(&'c self, path: &'c Path) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        let after = self
            .groups
            .range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
        after
            .map(|(below, group)| (below.as_path(), group))
            .take_while(move |(below, _)| below.starts_with(path))
    }

    fn children<'c>(&'c self, path: &'c Path) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        self.descendants(path)
            .filter(move |(below, _)| below.parent() == Some(path))
    }

    fn siblings<'c>(&'c self, path: &'c Path) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        let family = self
            .parent(path)
            .into_iter()
            .flat_map(|parent| self.children(parent));
        family.filter(move |(other, _)| *other != path)
    }

    /// Whether an existing group has a controller's files.
    fn has(&self, path: &Path, controller: &str) -> bool {
        if self.is_v2() {
            self.parent(path)
                .is_none_or(|parent| self.groups[parent].enabled.contains(controller))
        } else {
            controllers(&self.mounts[self.tree_of(path)].options).contains(&controller)
        }
    }
}
