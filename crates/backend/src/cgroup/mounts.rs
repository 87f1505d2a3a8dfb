//! From the mount table and a process's memberships to directories.

use std::path::{Component, Path, PathBuf};

use crate::kernel::{Membership, Mount, Version};

/// Whether `mount` may carry a controller: version 2 has those that no version 1 tree has taken.
pub(super) fn may_carry(mount: &Mount, controller: &str) -> bool {
    mount.version == Version::V2 || mount.options.iter().any(|option| option == controller)
}

/// The mount and the directory of a process's cgroup for one controller.
pub(super) fn resolve<'m>(
    mounts: &'m [Mount],
    memberships: &[Membership],
    controller: &str,
) -> Option<(&'m Mount, PathBuf)> {
    let legacy = memberships
        .iter()
        .find(|tree| tree.controllers.iter().any(|name| name == controller));
    let (version, membership) = match legacy {
        Some(membership) => (Version::V1, membership),
        None => (
            Version::V2,
            memberships
                .iter()
                .find(|tree| tree.controllers.is_empty())?,
        ),
    };
    mounts
        .iter()
        .filter(|mount| mount.version == version && may_carry(mount, controller))
        .find_map(|mount| Some((mount, directory(mount, &membership.path)?)))
}

/// Where a cgroup appears under a mount. One outside the reader's namespace, whose path has `..`
/// in it, appears only under a mount that starts as far out.
pub(super) fn directory(mount: &Mount, cgroup: &Path) -> Option<PathBuf> {
    let below = cgroup.strip_prefix(&mount.root).ok()?;
    is_plain(below).then(|| mount.point.components().chain(below.components()).collect())
}

/// The mount with cpusets that `directory` lies under.
pub(super) fn holding<'m>(mounts: &'m [Mount], directory: &Path) -> Option<&'m Mount> {
    mounts
        .iter()
        .filter(|mount| directory.strip_prefix(&mount.point).is_ok_and(is_plain))
        .max_by_key(|mount| mount.point.as_os_str().len())
        .filter(|mount| may_carry(mount, "cpuset"))
}

fn is_plain(path: &Path) -> bool {
    path.components()
        .all(|component| matches!(component, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(point: &str, root: &str, options: &[&str]) -> Mount {
        Mount {
            point: point.into(),
            root: root.into(),
            version: if options.is_empty() {
                Version::V2
            } else {
                Version::V1
            },
            options: options.iter().map(ToString::to_string).collect(),
        }
    }

    fn cpuset_of(mounts: &[Mount], trees: &[(&[&str], &str)]) -> Option<PathBuf> {
        let membership = |(controllers, path): &(&[&str], &str)| Membership {
            controllers: controllers.iter().map(ToString::to_string).collect(),
            path: path.into(),
        };
        let memberships: Vec<_> = trees.iter().map(membership).collect();
        resolve(mounts, &memberships, "cpuset").map(|(_, directory)| directory)
    }

    #[test]
    fn a_hybrid_system_has_its_cpusets_on_version_1() {
        let mounts = [
            mount("/cg/unified", "/", &[]),
            mount("/cg/cpu", "/", &["cpu"]),
            mount("/cg/cpuset", "/", &["rw", "cpuset"]),
        ];
        let found = cpuset_of(
            &mounts,
            &[(&[], "/a"), (&["cpu"], "/b"), (&["cpuset"], "/c")],
        );
        assert_eq!(found, Some("/cg/cpuset/c".into()));
    }

    #[test]
    fn a_container_sees_its_own_group_at_the_mount_point() {
        let mounts = [mount("/cg", "/docker/1f", &[])];
        assert_eq!(
            cpuset_of(&mounts, &[(&[], "/docker/1f/x")]),
            Some("/cg/x".into())
        );
        assert_eq!(cpuset_of(&mounts, &[(&[], "/docker/1f0")]), None);
    }

    #[test]
    fn a_namespace_resolves_only_what_its_mounts_show() {
        let (inherited, own) = (mount("/old", "/../..", &[]), mount("/cg", "/", &[]));
        assert_eq!(
            cpuset_of(std::slice::from_ref(&inherited), &[(&[], "/")]),
            None
        );
        assert_eq!(
            cpuset_of(std::slice::from_ref(&own), &[(&[], "/../../other")]),
            None
        );
        let both = [inherited, own];
        assert_eq!(cpuset_of(&both, &[(&[], "/")]), Some("/cg".into()));
        assert_eq!(
            cpuset_of(&both, &[(&[], "/../../other")]),
            Some("/old/other".into())
        );
    }

    #[test]
    fn a_named_base_cannot_climb_out_of_its_mount() {
        let mounts = [mount("/cg", "/", &[])];
        assert!(holding(&mounts, Path::new("/cg/mine")).is_some());
        for outside in ["/cg/../etc", "/tmp", "cg/mine", "/cgroup"] {
            assert!(holding(&mounts, Path::new(outside)).is_none(), "{outside}");
        }
    }
}
