//! What the reading process's cgroup permits, under version 1, version 2 or both.

use super::files::{Files, STATUS, field};
use crate::{CpuQuota, Description, Id, IdSet, limits};

/// Version 1 writes "no limit" as the largest multiple of the page size.
const UNLIMITED: u64 = 1 << 62;
/// The most groups that are searched for one that a namespace hides.
const SEARCHED_GROUPS: usize = 4096;

pub(super) fn describe(files: &Files<'_>, facts: &mut Description) {
    let hierarchies = Hierarchies {
        files,
        mounts: mounts(files),
        memberships: files.text("proc/self/cgroup").unwrap_or_default(),
    };
    match hierarchies.group("cpuset", files.text("proc/self/cpuset").as_deref()) {
        Some(group) if group.has_cpuset(files) => {
            facts.allowed_cpus = group
                .cpuset(files, "cpus")
                .filter(|cpus| !cpus.is_disjoint(&facts.cpus));
            facts.allowed_nodes = group.cpuset(files, "mems");
        }
        // The limits are out of sight, but the kernel still tells their effect on nodes.
        _ if facts.nodes.len() > 1 => facts.allowed_nodes = files.status("Mems_allowed_list"),
        _ => {}
    }
    facts.cpu_quota = hierarchies
        .group("cpu", None)
        .and_then(|group| group.quota(files));
    facts.memory_limit = hierarchies
        .group("memory", None)
        .and_then(|group| group.memory_limit(files));
}

struct Mount {
    /// Relative to the tree's root.
    point: String,
    /// The group that shows at `point`.
    root: String,
    unified: bool,
    options: Vec<String>,
}

impl Mount {
    fn new(root: &str, point: &str, kind: &str, options: &str) -> Option<Self> {
        let options = match kind {
            "cgroup" | "cgroup2" => options,
            "cpuset" => "cpuset,noprefix",
            _ => return None,
        };
        Some(Self {
            point: unescape(point.trim_start_matches('/')),
            root: unescape(root),
            unified: kind == "cgroup2",
            options: options.split(',').map(str::to_owned).collect(),
        })
    }

    fn has(&self, option: &str) -> bool {
        self.options.iter().any(|given| given == option)
    }
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
}

/// Only `mountinfo` says which group a mount shows, but many dumps have just `mounts`.
fn mounts(files: &Files<'_>) -> Vec<Mount> {
    let from_mountinfo = |line: &str| {
        let (mount, source) = line.split_once(" - ")?;
        let (mut mount, mut source) = (mount.split(' '), source.split(' '));
        Mount::new(mount.nth(3)?, mount.next()?, source.next()?, source.nth(1)?)
    };
    let from_mounts = |line: &str| {
        let mut fields = line.split(' ');
        Mount::new("/", fields.nth(1)?, fields.next()?, fields.next()?)
    };
    let mut mounts: Vec<Mount> = match files.text("proc/self/mountinfo") {
        Some(table) => table.lines().filter_map(from_mountinfo).collect(),
        None => files
            .text("proc/mounts")
            .iter()
            .flat_map(|table| table.lines())
            .filter_map(from_mounts)
            .collect(),
    };
    // A later mount on the same point hides an earlier one.
    mounts.reverse();
    mounts.retain(|mount| !climbs(&mount.point));
    mounts.truncate(limits::DEPTH);
    mounts
}

fn climbs(path: &str) -> bool {
    path.split('/').any(|part| part == "..")
}

struct Hierarchies<'a> {
    files: &'a Files<'a>,
    mounts: Vec<Mount>,
    memberships: String,
}

impl Hierarchies<'_> {
    /// The group that a controller puts us in, if it shows under any mount.
    fn group(&self, controller: &str, path: Option<&str>) -> Option<Group<'_>> {
        let membership = |wanted: &str| {
            self.memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers
                    .split(',')
                    .any(|name| name == wanted)
                    .then_some(path)
            })
        };
        // A controller that version 1 holds is absent from version 2.
        let unified = !self.mounts.iter().any(|mount| mount.has(controller));
        let path = path.or_else(|| membership(if unified { "" } else { controller }))?;
        let mut mounts = self.mounts.iter().filter(|mount| {
            if unified {
                mount.unified
            } else {
                mount.has(controller)
            }
        });
        mounts.find_map(|mount| {
            Some(Group {
                mount,
                directory: self.directory(mount, path)?,
            })
        })
    }

    fn directory(&self, mount: &Mount, path: &str) -> Option<String> {
        let (root, path) = (mount.root.trim_end_matches('/'), path.trim_end_matches('/'));
        match path.strip_prefix(root) {
            _ if path.split('/').count() > limits::DEPTH => None,
            Some(rest) if !climbs(rest) && (rest.is_empty() || rest.starts_with('/')) => {
                Some(format!("{}{rest}", mount.point))
            }
            _ if root.ends_with("/..") && !climbs(path) => {
                self.search(mount, root.matches("/..").count(), path)
            }
            _ => None,
        }
    }

    /// A mount from outside our cgroup namespace tells only how deep the namespace's root lies.
    /// Of the groups at that depth, ours is the one that lists this process.
    fn search(&self, mount: &Mount, depth: usize, path: &str) -> Option<String> {
        let status = self.files.text(STATUS)?;
        let pid = field(&status, "Pid")?;
        let mut directories = vec![mount.point.clone()];
        for _ in 0..depth.min(limits::DEPTH) {
            let below = directories.iter().flat_map(|directory| {
                let names = self.files.list(directory).unwrap_or_default();
                names
                    .into_iter()
                    .map(move |name| format!("{directory}/{name}"))
            });
            let groups = below.filter(|entry| self.files.list(entry).is_some());
            directories = groups.take(SEARCHED_GROUPS).collect();
        }
        directories
            .into_iter()
            .map(|root| root + path)
            .find(|directory| {
                let members = self.files.text(&format!("{directory}/cgroup.procs"));
                members.is_some_and(|members| members.lines().any(|member| member == pid))
            })
    }
}

struct Group<'a> {
    mount: &'a Mount,
    directory: String,
}

impl Group<'_> {
    /// The group's directory, then those above it as far as the mount shows them.
    fn lineage(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self.directory.as_str()), |directory| {
            Some(
                directory
                    .rsplit_once('/')
                    .filter(|_| directory.len() > self.mount.point.len())?
                    .0,
            )
        })
    }

    fn has_cpuset(&self, files: &Files<'_>) -> bool {
        let controllers = || files.text(&format!("{}/cgroup.controllers", self.mount.point));
        !self.mount.unified
            || controllers().is_some_and(|names| names.split(' ').any(|name| name == "cpuset"))
    }

    /// A group without a set of its own has that of the nearest one above it.
    fn cpuset<I: Id>(&self, files: &Files<'_>, which: &str) -> Option<IdSet<I>> {
        let name = match (self.mount.unified, self.mount.has("noprefix")) {
            (true, _) => format!("cpuset.{which}.effective"),
            (false, false) => format!("cpuset.{which}"),
            (false, true) => which.to_owned(),
        };
        let read = |directory| files.cpulist(&format!("{directory}/{name}"));
        self.lineage().filter_map(read).find(|set| !set.is_empty())
    }

    fn quota(&self, files: &Files<'_>) -> Option<CpuQuota> {
        let read = |directory| {
            if self.mount.unified {
                let text = files.text(&format!("{directory}/cpu.max"))?;
                let (runtime, period) = text.split_once(' ')?;
                return Some(CpuQuota {
                    runtime_us: runtime.parse().ok()?,
                    period_us: period.parse().ok()?,
                });
            }
            Some(CpuQuota {
                runtime_us: files.number(&format!("{directory}/cpu.cfs_quota_us"))?,
                period_us: files.number(&format!("{directory}/cpu.cfs_period_us"))?,
            })
        };
        self.lineage()
            .filter_map(read)
            .min_by(|a, b| a.cpus().total_cmp(&b.cpus()))
    }

    fn memory_limit(&self, files: &Files<'_>) -> Option<u64> {
        let name = if self.mount.unified {
            "memory.max"
        } else {
            "memory.limit_in_bytes"
        };
        let limits = self
            .lineage()
            .filter_map(|directory| files.number(&format!("{directory}/{name}")));
        limits.min().filter(|&limit| limit < UNLIMITED)
    }
}
