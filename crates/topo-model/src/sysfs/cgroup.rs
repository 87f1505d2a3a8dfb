//! What the reading process's cgroups permit, under version 1, version 2 or both.

use std::path::Path;

use super::files::{Files, STATUS, field};
use crate::cgroup::{self, ControlFiles, FileNames, Membership, Mount, Version};
use crate::{Description, Id, IdSet, limits};

/// The most cgroups that are searched for the one that a namespace hides.
const SEARCHED_GROUPS: usize = 4096;

pub(super) fn describe(files: &Files<'_>, facts: &mut Description) {
    let trees = Trees {
        files,
        mounts: mounts(files),
        memberships: cgroup::parse_memberships(&files.text("proc/self/cgroup").unwrap_or_default()),
    };
    match trees.own_group("cpuset", files.text("proc/self/cpuset").as_deref()) {
        Some(group) if group.has_cpuset() => {
            let names = group.names();
            // Old kernels have no `effective` files on version 1.
            let (cpus, mems) = match group.mount.version {
                Version::V1 => (names.cpus, names.mems),
                Version::V2 => (names.effective_cpus, names.effective_mems),
            };
            facts.allowed_cpus = (group.cpuset(cpus)).filter(|cpus| !cpus.is_disjoint(&facts.cpus));
            facts.allowed_nodes = group.cpuset(mems);
        }
        // The cpuset is not visible, but the process's status still lists its allowed nodes.
        _ if facts.nodes.len() > 1 => facts.allowed_nodes = files.status("Mems_allowed_list"),
        _ => {}
    }
    facts.cpu_quota = trees.own_group("cpu", None).and_then(|own| {
        let quotas = own.ancestors().filter_map(|group| group.cpu_quota().ok()?);
        quotas.min_by(|a, b| a.cpus().total_cmp(&b.cpus()))
    });
    facts.memory_limit = trees.own_group("memory", None).and_then(|own| {
        let limits = (own.ancestors()).filter_map(|group| group.memory_limit().ok()?);
        limits.min()
    });
}

/// The cgroup mounts, newest first. Many dumps lack `mountinfo` and have only `mounts`.
fn mounts(files: &Files<'_>) -> Vec<Mount> {
    let mut mounts = match files.text("proc/self/mountinfo") {
        Some(table) => cgroup::parse_mountinfo(&table),
        None => cgroup::parse_mounts(&files.text("proc/mounts").unwrap_or_default()),
    };
    mounts.reverse();
    mounts.retain(|mount| !climbs(mount_point(mount)));
    mounts.truncate(limits::DEPTH);
    mounts
}

/// A mount point as a path of the file tree, which has no leading slash.
fn mount_point(mount: &Mount) -> &str {
    let point = mount.point.to_str().unwrap_or_default();
    point.trim_start_matches('/')
}

fn climbs(path: &str) -> bool {
    path.split('/').any(|part| part == "..")
}

/// The mounted cgroup trees, and the reading process's cgroup in each.
struct Trees<'a> {
    files: &'a Files<'a>,
    mounts: Vec<Mount>,
    memberships: Vec<Membership>,
}

impl Trees<'_> {
    /// This process's cgroup for a controller, if any mount shows it. A `path` that is given takes
    /// the place of the one in `proc/self/cgroup`.
    fn own_group(&self, controller: &str, path: Option<&str>) -> Option<Group<'_>> {
        let mounts_of = |version| {
            (self.mounts.iter()).filter(move |mount| {
                mount.version == version && cgroup::may_carry(mount, controller)
            })
        };
        // A controller that version 1 holds is absent from version 2.
        let version = match mounts_of(Version::V1).next() {
            Some(_) => Version::V1,
            None => Version::V2,
        };
        let listed = || cgroup::cgroup_of(&self.memberships, version, controller)?.to_str();
        let path = path.or_else(listed)?.trim_end_matches('/');
        if path.split('/').count() > limits::DEPTH {
            return None;
        }
        mounts_of(version).find_map(|mount| {
            Some(Group {
                files: self.files,
                mount,
                directory: self.directory(mount, path)?,
            })
        })
    }

    /// `path` has no slash at its end, so it is empty for the root.
    fn directory(&self, mount: &Mount, path: &str) -> Option<String> {
        let (point, root) = (mount_point(mount), mount.root.to_str()?);
        match cgroup::path_below(&Path::new("/").join(path), &mount.root).and_then(Path::to_str) {
            Some("") => Some(point.to_owned()),
            Some(rest) => Some(format!("{point}/{rest}")),
            None if root.ends_with("/..") && !climbs(path) => {
                self.search(point, root.matches("/..").count(), path)
            }
            None => None,
        }
    }

    /// A mount from outside our cgroup namespace tells only how deep the namespace's root lies:
    /// `/../..` means two levels. Of the cgroups at that depth, ours lists this process.
    fn search(&self, point: &str, depth: usize, path: &str) -> Option<String> {
        let status = self.files.text(STATUS)?;
        let pid = field(&status, "Pid")?;
        let mut directories = vec![point.to_owned()];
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

#[derive(Clone)]
struct Group<'a> {
    files: &'a Files<'a>,
    mount: &'a Mount,
    directory: String,
}

impl Group<'_> {
    /// This cgroup, then those above it as far as the mount shows them.
    fn ancestors(&self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self.clone()), |group| {
            let (parent, _) = group.directory.rsplit_once('/')?;
            (group.directory.len() > mount_point(group.mount).len()).then(|| Self {
                directory: parent.to_owned(),
                ..*group
            })
        })
    }

    fn has_cpuset(&self) -> bool {
        let point = mount_point(self.mount);
        let controllers = || self.files.text(&format!("{point}/cgroup.controllers"));
        self.mount.version == Version::V1
            || controllers().is_some_and(|names| names.split(' ').any(|name| name == "cpuset"))
    }

    /// A cgroup without a set of its own has that of its nearest ancestor with one.
    fn cpuset<I: Id>(&self, file: &str) -> Option<IdSet<I>> {
        let read = |group: Self| self.files.cpulist(&format!("{}/{file}", group.directory));
        (self.ancestors().filter_map(read)).find(|set| !set.is_empty())
    }
}

/// Discovery ignores a malformed limit, and `Files` itself keeps the first error of a read.
impl ControlFiles for Group<'_> {
    type Error = ();

    fn names(&self) -> &'static FileNames {
        FileNames::of(self.mount)
    }

    fn text(&self, file: &str) -> Result<Option<String>, ()> {
        Ok(self.files.text(&format!("{}/{file}", self.directory)))
    }

    fn malformed(&self, _file: &str, _text: &str) {}
}
