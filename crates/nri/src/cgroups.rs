//! Keeps the cgroups at what the [`Node`](crate::Node) wants, where the runtime cannot.
//!
//! NRI has no way to lift a pod's quota, and no reply to carry updates when a pod stops or a CPU goes
//! offline. Reading back also catches an update that the runtime dropped, or that systemd undid.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pinfold::{CpuSet, NodeSet};

use crate::{PodCgroups, Setting};

pub(crate) struct Cgroups {
    /// The trees of the two controllers, which under cgroup v2 are one.
    cpu: PathBuf,
    cpuset: PathBuf,
    /// The file of the quota, and its word for none.
    quota: (&'static str, &'static str),
    /// The pods whose sandbox has been seen to have a cgroup.
    seen: BTreeSet<String>,
    /// What failed in the last round, and so has been logged.
    faults: BTreeSet<String>,
}

impl Cgroups {
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let (cpu, cpuset, quota) = match root.join("cgroup.controllers").exists() {
            true => ("", "", ("cpu.max", "max")),
            false => ("cpu", "cpuset", ("cpu.cfs_quota_us", "-1")),
        };
        let (cpu, cpuset) = (root.join(cpu), root.join(cpuset));
        ensure!(
            cpu.is_dir() && cpuset.is_dir(),
            "{} is not the node's cgroup tree: name that with --cgroups",
            root.display()
        );
        let (seen, faults) = Default::default();
        Ok(Self {
            cpu,
            cpuset,
            quota,
            seen,
            faults,
        })
    }

    /// Writes what differs, and gives the faults that are new.
    pub(crate) fn enforce(&mut self, pods: &[PodCgroups]) -> Vec<String> {
        let mut faults = BTreeSet::new();
        for pod in pods {
            if let Some(path) = below_root(&pod.cgroup).filter(|_| pod.has_grant) {
                faults.extend(self.set_quota(&path, Setting::NO_QUOTA).err());
            }
            for (cgroup, setting) in &pod.containers {
                let path = locate(pod, cgroup);
                faults.extend(path.and_then(|path| self.set(&path, setting).err()));
            }
        }
        let new = faults.difference(&self.faults).cloned().collect();
        self.faults = faults;
        new
    }

    /// The pods whose sandbox had a cgroup and has none now. After a restart, containerd may not tell
    /// of the end of a sandbox that it started before.
    pub(crate) fn vanished<'a>(&mut self, pods: &'a [PodCgroups]) -> Vec<&'a str> {
        let (seen, mut vanished) = (std::mem::take(&mut self.seen), Vec::new());
        for pod in pods {
            let exists = locate(pod, &pod.sandbox).is_some_and(|it| self.cpu.join(it).exists());
            if exists || seen.contains(&pod.id) {
                self.seen.insert(pod.id.clone());
                vanished.extend((!exists).then_some(pod.id.as_str()));
            }
        }
        vanished
    }

    fn set(&self, cgroup: &Path, setting: &Setting) -> Result<(), String> {
        let Setting { cpus, nodes, quota } = setting;
        let file = |name| self.cpuset.join(cgroup).join(name);
        let has_cpus = |text: &str| text.parse::<CpuSet>().as_ref() == Ok(cpus);
        write_unless(&file("cpuset.cpus"), cpus, has_cpus)?;
        // An empty file stands for all nodes, which is right on the pool.
        let has_nodes = |text: &str| match text {
            "" => !setting.is_unthrottled(),
            _ => text.parse::<NodeSet>().as_ref() == Ok(nodes),
        };
        write_unless(&file("cpuset.mems"), nodes, has_nodes)?;
        quota.map_or(Ok(()), |quota| self.set_quota(cgroup, quota))
    }

    fn set_quota(&self, cgroup: &Path, quota: i64) -> Result<(), String> {
        let (file, none) = self.quota;
        let word = match quota {
            Setting::NO_QUOTA => none.to_owned(),
            _ => quota.to_string(),
        };
        let has_it = |text: &str| text.split(' ').next() == Some(&word);
        write_unless(&self.cpu.join(cgroup).join(file), &word, has_it)
    }
}

fn write_unless(
    file: &Path,
    value: &impl ToString,
    has_it: impl Fn(&str) -> bool,
) -> Result<(), String> {
    let write = || -> io::Result<()> {
        if !has_it(fs::read_to_string(file)?.trim()) {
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
fn locate(pod: &PodCgroups, cgroup: &str) -> Option<PathBuf> {
    match Vec::from_iter(cgroup.split(':'))[..] {
        [_, prefix, id] => below_root(&format!("{}/{prefix}-{id}.scope", pod.cgroup)),
        _ => below_root(cgroup),
    }
}

fn below_root(path: &str) -> Option<PathBuf> {
    let path = path.trim_matches('/');
    (!path.is_empty() && !path.split('/').any(|part| part == "..")).then(|| path.into())
}
