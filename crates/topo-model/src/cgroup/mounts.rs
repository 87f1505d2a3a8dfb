//! Where the cgroup trees are mounted, and which cgroups a process is in.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

/// A version of the cgroup interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Each controller can have a tree of its own.
    V1,
    /// All controllers share one tree.
    V2,
}

/// A cgroup tree in the mount table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The mount point, such as `/sys/fs/cgroup`.
    pub point: PathBuf,
    /// The cgroup that appears at the mount point, as a path like that of a [`Membership`].
    pub root: PathBuf,
    /// The tree's version.
    pub version: Version,
    /// The names of the mount options. On version 1 they include the tree's controllers, and
    /// perhaps `noprefix`.
    pub options: Vec<String>,
}

/// A process's cgroup in one tree: a line of `/proc/PID/cgroup`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    /// The controllers of a version 1 tree. It is empty for version 2.
    pub controllers: Vec<String>,
    /// The cgroup's path from the root of the reader's cgroup namespace.
    pub path: PathBuf,
}

/// The cgroup mounts in `/proc/PID/mountinfo`, in the table's order. A mount that a later one on
/// the same point hides is left out.
pub fn parse_mountinfo(table: &str) -> Vec<Mount> {
    visible_cgroup_mounts(table.lines().filter_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mut mount, mut source) = (mount.split(' '), source.split(' '));
        Some([mount.nth(3)?, mount.next()?, source.next()?, source.nth(1)?])
    }))
}

/// As [`parse_mountinfo`], for `/proc/mounts`. That table does not say which cgroup a mount shows,
/// so each is taken to show the root.
pub fn parse_mounts(table: &str) -> Vec<Mount> {
    visible_cgroup_mounts(table.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some(["/", fields.nth(1)?, fields.next()?, fields.next()?])
    }))
}

fn visible_cgroup_mounts<'t>(table: impl DoubleEndedIterator<Item = [&'t str; 4]>) -> Vec<Mount> {
    let mut points = BTreeSet::new();
    let visible = table.rev().filter(|[_, point, ..]| points.insert(*point));
    let mut mounts: Vec<Mount> = visible.filter_map(cgroup_mount).collect();
    mounts.reverse();
    mounts
}

fn cgroup_mount([root, point, file_system, options]: [&str; 4]) -> Option<Mount> {
    let (version, implied): (_, &[&str]) = match file_system {
        "cgroup" => (Version::V1, &[]),
        // The cpuset file system is older than cgroups, and old kernels list no options for it.
        "cpuset" => (Version::V1, &["cpuset", "noprefix"]),
        "cgroup2" => (Version::V2, &[]),
        _ => return None,
    };
    let listed = (options.split(',')).filter_map(|option| option.split('=').next());
    let names: BTreeSet<&str> = listed.chain(implied.iter().copied()).collect();
    Some(Mount {
        point: unescape(point),
        root: unescape(root),
        version,
        options: names.into_iter().map(str::to_owned).collect(),
    })
}

/// The kernel writes four characters in octal. The backslash is decoded last, so that it cannot
/// start another escape.
fn unescape(path: &str) -> PathBuf {
    path.replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
        .into()
}

/// The lines of `/proc/PID/cgroup`.
pub fn parse_memberships(text: &str) -> Vec<Membership> {
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let controllers = controllers.split_terminator(',');
        Some(Membership {
            controllers: controllers.map(str::to_owned).collect(),
            path: path.into(),
        })
    };
    text.lines().filter_map(parse).collect()
}

/// Whether a mount can have a controller. A version 1 mount lists its controllers. Version 2 has
/// those that no version 1 tree has taken, so this is always true for it.
pub fn may_carry(mount: &Mount, controller: &str) -> bool {
    mount.version == Version::V2 || mount.options.iter().any(|option| option == controller)
}

/// A process's cgroup in the version 1 tree of `controller`, or in the version 2 tree.
pub fn cgroup_of<'m>(
    memberships: &'m [Membership],
    version: Version,
    controller: &str,
) -> Option<&'m Path> {
    let membership = memberships.iter().find(|tree| match version {
        Version::V1 => tree.controllers.iter().any(|name| name == controller),
        Version::V2 => tree.controllers.is_empty(),
    });
    Some(&membership?.path)
}

/// The rest of `path` after `top`, unless the path lies elsewhere or leaves `top` through `..`.
///
/// The path of a cgroup outside the reader's namespace starts with `/..`. Such a cgroup is only
/// visible under a mount whose root starts in the same way.
pub fn path_below<'p>(path: &'p Path, top: &Path) -> Option<&'p Path> {
    let rest = path.strip_prefix(top).ok()?;
    let is_name = |part| matches!(part, Component::Normal(_));
    rest.components().all(is_name).then_some(rest)
}
