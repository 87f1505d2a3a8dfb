//! The cgroup trees in `/proc/self/mountinfo`, and a process's places in them.

use std::path::PathBuf;

use pinfold_backend::kernel::{Membership, Mount, Version};

/// The cgroup mounts that no later mount on the same point hides.
pub(crate) fn cgroup_mounts(mountinfo: &str) -> Vec<Mount> {
    let mut mounts: Vec<Mount> = Vec::new();
    for [root, point, file_system, options] in mountinfo.lines().filter_map(fields) {
        let point = unescape(point);
        mounts.retain(|earlier| earlier.point != point);
        let version = match file_system {
            "cgroup" | "cpuset" => Version::V1,
            "cgroup2" => Version::V2,
            _ => continue,
        };
        let names = options
            .split(',')
            .filter_map(|option| option.split('=').next());
        let mut options: Vec<_> = names.map(str::to_owned).collect();
        options.sort();
        let root = unescape(root);
        mounts.push(Mount {
            point,
            root,
            version,
            options,
        });
    }
    mounts
}

/// A mount's root, its point, its type of file system and that file system's options.
fn fields(line: &str) -> Option<[&str; 4]> {
    let (mount, file_system) = line.split_once(" - ")?;
    let (mut mount, mut file_system) = (mount.split(' '), file_system.split(' '));
    Some([
        mount.nth(3)?,
        mount.next()?,
        file_system.next()?,
        file_system.nth(1)?,
    ])
}

/// The kernel writes four characters in octal. The backslash goes last, as it starts the others.
fn unescape(path: &str) -> PathBuf {
    let escapes = [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ];
    let text = path.to_owned();
    escapes
        .iter()
        .fold(text, |text, (octal, plain)| text.replace(octal, plain))
        .into()
}

/// The lines of `/proc/PID/cgroup`.
pub(crate) fn memberships(text: &str) -> Vec<Membership> {
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some(Membership {
            controllers: controllers
                .split_terminator(',')
                .map(str::to_owned)
                .collect(),
            path: path.into(),
        })
    };
    text.lines().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_visible_cgroup_mounts_are_listed() {
        let mounts = cgroup_mounts(
            "20 1 0:20 / /hidden rw - cgroup2 cgroup2 rw\n\
             21 20 0:21 / /hidden rw - tmpfs tmpfs rw\n\
             22 1 0:22 /my\\040job /dev/cpu\\040set rw shared:9 - cgroup none rw,cpuset,noprefix,release_agent=/sbin/x\n\
             23 1 0:20 /../.. /sys/fs/cgroup ro - cgroup2 cgroup2 rw,nsdelegate",
        );
        let seen: Vec<_> = mounts
            .iter()
            .map(|mount| {
                (
                    mount.point.to_str().unwrap(),
                    mount.root.to_str().unwrap(),
                    mount.version,
                )
            })
            .collect();
        assert_eq!(
            seen,
            [
                ("/dev/cpu set", "/my job", Version::V1),
                ("/sys/fs/cgroup", "/../..", Version::V2)
            ]
        );
        assert_eq!(
            mounts[0].options,
            ["cpuset", "noprefix", "release_agent", "rw"]
        );
    }

    #[test]
    fn a_cgroups_name_may_hold_a_colon() {
        let found = memberships("3:cpu,cpuacct:/a\n0::/job:7");
        assert_eq!(found[0].controllers, ["cpu", "cpuacct"]);
        assert_eq!(
            found[1],
            Membership {
                controllers: Vec::new(),
                path: "/job:7".into()
            }
        );
    }
}
