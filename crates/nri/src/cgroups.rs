//! Writes the [`Node`](crate::Node)'s decisions to the cgroups directly, where NRI cannot carry
//! them.
//!
//! NRI cannot lift a pod's CPU quota. It also has no reply in which to send updates when a pod
//! stops or a CPU goes offline. Reading the files back also catches an update that the runtime
//! dropped or that systemd undid.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pinfold::{CpuSet, NodeSet};

use crate::{CpuSettings, PodCgroups};

pub(crate) struct Cgroups {
    /// The roots of the `cpu` and `cpuset` hierarchies. Under cgroup v2 they are the same
    /// directory.
    cpu: PathBuf,
    cpuset: PathBuf,
    /// The name of the CPU quota's file, and the value that means no quota.
    quota_file: (&'static str, &'static str),
    /// The pods whose sandbox has been seen to have a cgroup.
    seen: BTreeSet<String>,
    /// The errors of the last call of `enforce`. They have been logged, and are not logged again.
    errors: BTreeSet<String>,
}

impl Cgroups {
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let (cpu, cpuset, quota_file) = match root.join("cgroup.controllers").exists() {
            true => ("", "", ("cpu.max", "max")),
            false => ("cpu", "cpuset", ("cpu.cfs_quota_us", "-1")),
        };
        let (cpu, cpuset) = (root.join(cpu), root.join(cpuset));
        ensure!(
            cpu.is_dir() && cpuset.is_dir(),
            "{} is not the node's cgroup tree: name that with --cgroups",
            root.display()
        );
        let (seen, errors) = Default::default();
        Ok(Self {
            cpu,
            cpuset,
            quota_file,
            seen,
            errors,
        })
    }

    /// Writes each cgroup file whose value is wrong. Returns the errors that the last call did not
    /// have.
    pub(crate) fn enforce(&mut self, pods: &[PodCgroups]) -> Vec<String> {
        let mut errors = BTreeSet::new();
        for pod in pods {
            if let Some(path) = below_root(&pod.cgroup).filter(|_| pod.has_grant) {
                errors.extend(self.set_quota(&path, CpuSettings::NO_QUOTA).err());
            }
            for (cgroup, settings) in &pod.containers {
                let path = cgroup_path(pod, cgroup);
                errors.extend(path.and_then(|path| self.set(&path, settings).err()));
            }
        }
        let new = errors.difference(&self.errors).cloned().collect();
        self.errors = errors;
        new
    }

    /// The pods whose sandbox had a cgroup and has none now. After containerd restarts, it may not
    /// report the end of a sandbox that it started earlier.
    pub(crate) fn vanished<'a>(&mut self, pods: &'a [PodCgroups]) -> Vec<&'a str> {
        let (seen, mut vanished) = (std::mem::take(&mut self.seen), Vec::new());
        for pod in pods {
            let exists =
                cgroup_path(pod, &pod.sandbox).is_some_and(|it| self.cpu.join(it).exists());
            if exists || seen.contains(&pod.id) {
                self.seen.insert(pod.id.clone());
                vanished.extend((!exists).then_some(pod.id.as_str()));
            }
        }
        vanished
    }

    fn set(&self, cgroup: &Path, settings: &CpuSettings) -> Result<(), String> {
        let CpuSettings { cpus, nodes, quota } = settings;
        let file = |name| self.cpuset.join(cgroup).join(name);
        let has_cpus = |text: &str| text.parse::<CpuSet>().as_ref() == Ok(cpus);
        write_unless(&file("cpuset.cpus"), cpus, has_cpus)?;
        // An empty `cpuset.mems` means all NUMA nodes, which is right for a container in the shared
        // pool.
        let has_nodes = |text: &str| match text {
            "" => !settings.is_unthrottled(),
            _ => text.parse::<NodeSet>().as_ref() == Ok(nodes),
        };
        write_unless(&file("cpuset.mems"), nodes, has_nodes)?;
        quota.map_or(Ok(()), |quota| self.set_quota(cgroup, quota))
    }

    fn set_quota(&self, cgroup: &Path, quota: i64) -> Result<(), String> {
        let (file, none) = self.quota_file;
        let word = match quota {
            CpuSettings::NO_QUOTA => none.to_owned(),
            _ => quota.to_string(),
        };
        let is_current = |text: &str| text.split(' ').next() == Some(&word);
        write_unless(&self.cpu.join(cgroup).join(file), &word, is_current)
    }
}

fn write_unless(
    file: &Path,
    value: &impl ToString,
    is_current: impl Fn(&str) -> bool,
) -> Result<(), String> {
    let write = || -> io::Result<()> {
        if !is_current(fs::read_to_string(file)?.trim()) {
            let mut open = File::options().write(true).truncate(true).open(file)?;
            open.write_all(value.to_string().as_bytes())?;
        }
        Ok(())
    };
    match write() {
        // A container has no cgroup before it starts, and none once it has ended.
        Err(error) if error.kind() != ErrorKind::NotFound && file.exists() => {
            Err(format!("cannot set {}: {error}", file.display()))
        }
        _ => Ok(()),
    }
}

/// The path of a container's cgroup. Under systemd the runtime writes it as `SLICE:PREFIX:ID`.
fn cgroup_path(pod: &PodCgroups, cgroup: &str) -> Option<PathBuf> {
    match Vec::from_iter(cgroup.split(':'))[..] {
        [_, prefix, id] => below_root(&format!("{}/{prefix}-{id}.scope", pod.cgroup)),
        _ => below_root(cgroup),
    }
}

/// A cgroup's path relative to the root. `None` for the root itself, and for a path with `..`.
fn below_root(path: &str) -> Option<PathBuf> {
    let path = path.trim_matches('/');
    (!path.is_empty() && !path.split('/').any(|part| part == "..")).then(|| path.into())
}
