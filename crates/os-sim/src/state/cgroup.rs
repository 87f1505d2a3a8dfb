//! The cgroup trees, and what has been written to each cgroup.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold_backend::kernel::{Access, Errno, Mount, Version};
use pinfold_backend::{Pid, Signal};
use pinfold_topo_model::{CpuSet, NodeSet, Topology};

use crate::SimCgroups;

pub(crate) const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// Those of version 2, in the kernel's order.
pub(crate) const CONTROLLERS: [&str; 3] = ["cpuset", "cpu", "memory"];

/// A cgroup's directory or one of its files, by the cgroup's id.
pub(crate) type Inode = (u64, Option<Control>);

#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    /// Like an inode number, it is never reused. So a new cgroup does not inherit the locks on an
    /// old one of the same name.
    pub(crate) id: u64,
    pub(crate) marked: bool,
    pub(crate) persistent: bool,
    /// The controllers that its children have.
    pub(crate) enabled: BTreeSet<&'static str>,
    pub(crate) cpuset: CpusetSettings,
    pub(crate) memory_limit: Option<u64>,
    /// The weight on version 2, and the shares on version 1. `None` stands for the default.
    pub(crate) weight: Option<u64>,
    pub(crate) quota: Quota,
    /// The total CPU time that it and its descendants have used.
    pub(crate) cpu_time: Duration,
    pub(crate) peak_memory: u64,
    /// How many of its processes were killed for lack of memory.
    pub(crate) oom_kills: u64,
    /// Whether it was told to freeze.
    pub(crate) frozen: bool,
}

/// What has been written to the cpuset controller.
#[derive(Clone, Debug, Default)]
pub(crate) struct CpusetSettings {
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
    pub(crate) exclusive: CpuSet,
    pub(crate) partition: Partition,
    pub(crate) migrate: bool,
    pub(crate) clone_children: bool,
}

/// The state that `cpuset.cpus.partition` shows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Partition {
    /// `root` or `isolated`; `None` for a member.
    pub(crate) kind: Option<&'static str>,
    /// Why it is invalid, in the kernel's words.
    pub(crate) invalid: Option<&'static str>,
}

impl Partition {
    pub(crate) fn is_valid(self) -> bool {
        self.kind.is_some() && self.invalid.is_none()
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.unwrap_or("member"))?;
        self.invalid
            .map_or(Ok(()), |reason| write!(f, " invalid ({reason})"))
    }
}

impl CpusetSettings {
    pub(crate) fn exclusive_cpus(&self) -> &CpuSet {
        if self.exclusive.is_empty() {
            &self.cpus
        } else {
            &self.exclusive
        }
    }
}

/// The effective cpuset of a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EffectiveCpuset {
    /// The nearest cgroup that has the controller.
    pub(crate) owner: Option<PathBuf>,
    /// In the root, offline CPUs stay among these.
    pub(crate) cpus: CpuSet,
    pub(crate) nodes: NodeSet,
    /// Whether pages follow a change of nodes.
    pub(crate) migrates: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub(crate) runtime_us: Option<u64>,
    pub(crate) period_us: u64,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            runtime_us: None,
            period_us: 100_000,
        }
    }
}

impl Quota {
    pub(crate) fn runtime(self, unlimited: &str) -> String {
        (self.runtime_us).map_or(unlimited.to_owned(), |time| time.to_string())
    }

    /// Whether this quota is higher than `other`. It is false unless both set a limit.
    pub(crate) fn exceeds(self, other: Self) -> bool {
        let scaled = |time: u64, period: u64| u128::from(time) * u128::from(period);
        (self.runtime_us.zip(other.runtime_us)).is_some_and(|(own, others)| {
            scaled(own, other.period_us) > scaled(others, self.period_us)
        })
    }
}

/// The meaning of a control file, whatever its name in a version.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Control {
    Procs,
    Controllers,
    Subtree,
    Type,
    Events,
    Kill,
    Freeze,
    FreezerState,
    CloneChildren,
    Cpus,
    Nodes,
    EffectiveCpus,
    EffectiveNodes,
    Exclusive,
    Partition,
    Migrate,
    MemoryLimit,
    MemoryUsed,
    OomKills,
    MemoryPeak,
    CpuMax,
    CpuQuota,
    CpuPeriod,
    CpuWeight,
    CpuTime,
}

pub(crate) struct Cgroups {
    /// The mount with the cpusets comes first.
    pub(crate) mounts: Vec<Mount>,
    pub(crate) groups: BTreeMap<PathBuf, Group>,
    /// What each lock is on, and its kind, by the lock's id.
    pub(crate) locks: BTreeMap<u64, (Inode, Access)>,
    pub(crate) last_id: u64,
    pub(crate) systemd: bool,
    /// The fatal signals that wait for version 1 to thaw their processes.
    pub(crate) deferred: BTreeMap<Pid, Signal>,
}

/// The controllers among the options of a version 1 mount.
pub(crate) fn controllers(options: &[impl AsRef<str>]) -> Vec<&str> {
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
                        .map_or_else(Default::default, |quota| Quota {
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

    /// A line for each cgroup but the roots, with whatever is set in it.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.groups
            .iter()
            .filter(|(path, _)| !self.is_root(path))
            .map(|(path, group)| {
                let CpusetSettings {
                    cpus,
                    nodes,
                    exclusive,
                    partition,
                    ..
                } = &group.cpuset;
                let facts = [
                    ("cpus", cpus.to_string()),
                    ("mems", nodes.to_string()),
                    ("exclusive", exclusive.to_string()),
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

    /// Version 2 also counts the kill in every cgroup above.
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

    pub(crate) fn is_frozen(&self, path: &Path) -> bool {
        path.ancestors()
            .any(|above| self.groups.get(above).is_some_and(|group| group.frozen))
    }

    pub(crate) fn is_v2(&self) -> bool {
        self.mounts
            .first()
            .is_some_and(|mount| mount.version == Version::V2)
    }

    pub(crate) fn is_root(&self, path: &Path) -> bool {
        self.mounts.iter().any(|mount| mount.point == path)
    }

    /// The index of the mount that holds an existing cgroup.
    pub(crate) fn tree_of(&self, path: &Path) -> usize {
        self.mounts
            .iter()
            .position(|mount| path.starts_with(&mount.point))
            .unwrap_or(0)
    }

    pub(crate) fn get(&self, path: &Path) -> Result<&Group, Errno> {
        self.groups.get(path).ok_or(Errno::ENOENT)
    }

    pub(crate) fn get_mut(&mut self, path: &Path) -> Result<&mut Group, Errno> {
        self.groups.get_mut(path).ok_or(Errno::ENOENT)
    }

    pub(crate) fn parent<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        path.parent().filter(|_| !self.is_root(path))
    }

    pub(crate) fn descendants<'c>(
        &'c self,
        path: &'c Path,
    ) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        let after = self
            .groups
            .range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
        after
            .map(|(below, group)| (below.as_path(), group))
            .take_while(move |(below, _)| below.starts_with(path))
    }

    pub(crate) fn children<'c>(
        &'c self,
        path: &'c Path,
    ) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        self.descendants(path)
            .filter(move |(below, _)| below.parent() == Some(path))
    }

    pub(crate) fn siblings<'c>(
        &'c self,
        path: &'c Path,
    ) -> impl Iterator<Item = (&'c Path, &'c Group)> {
        let family = self
            .parent(path)
            .into_iter()
            .flat_map(|parent| self.children(parent));
        family.filter(move |(other, _)| *other != path)
    }

    /// Whether an existing cgroup has a controller's files.
    pub(crate) fn has(&self, path: &Path, controller: &str) -> bool {
        if self.is_v2() {
            self.parent(path)
                .is_none_or(|parent| self.groups[parent].enabled.contains(controller))
        } else {
            controllers(&self.mounts[self.tree_of(path)].options).contains(&controller)
        }
    }
}
