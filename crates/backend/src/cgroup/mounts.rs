//! From the mount table and a process's memberships to directories.

use std::path::{Path, PathBuf};

use pinfold_topo_model::cgroup::{cgroup_of, may_carry, path_below};

use super::files::GroupFiles;
use crate::Backend;
use crate::kernel::{Membership, Mount, Version};

/// The mount and the directory of a process's cgroup for one controller.
pub(super) fn resolve<'m>(
    mounts: &'m [Mount],
    memberships: &[Membership],
    controller: &str,
) -> Option<(&'m Mount, PathBuf)> {
    // A controller that is mounted on version 1 is absent from version 2, so look there first.
    let (version, cgroup) = [Version::V1, Version::V2]
        .into_iter()
        .find_map(|version| Some((version, cgroup_of(memberships, version, controller)?)))?;
    let directory = |mount: &'m Mount| {
        let rest = path_below(cgroup, &mount.root)?.components();
        Some((mount, mount.point.components().chain(rest).collect()))
    };
    mounts
        .iter()
        .filter(|mount| mount.version == version && may_carry(mount, controller))
        .find_map(directory)
}

/// A process's cgroup for one controller, then its ancestors as far as the mount shows them.
pub(super) fn own_and_ancestors<'a>(
    backend: &'a dyn Backend,
    mounts: &'a [Mount],
    memberships: &[Membership],
    controller: &str,
) -> Vec<GroupFiles<'a>> {
    let Some((mount, own)) = resolve(mounts, memberships, controller) else {
        return Vec::new();
    };
    let visible = (own.ancestors()).take_while(|group| group.starts_with(&mount.point));
    let files = |directory: &Path| GroupFiles {
        backend,
        mount,
        directory: directory.to_owned(),
    };
    visible.map(files).collect()
}

/// The mount that `directory` lies under, if that can have cpusets.
pub(super) fn holding<'m>(mounts: &'m [Mount], directory: &Path) -> Option<&'m Mount> {
    mounts
        .iter()
        .filter(|mount| path_below(directory, &mount.point).is_some())
        .max_by_key(|mount| mount.point.as_os_str().len())
        .filter(|mount| may_carry(mount, "cpuset"))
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
