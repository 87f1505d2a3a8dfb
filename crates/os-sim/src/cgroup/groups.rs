//! Cgroups, their processes and their controllers.

use std::path::Path;

use pinfold_backend::kernel::Errno;
use pinfold_backend::{Exit, Pid, Signal};

use crate::kernel::Kernel;
use crate::state::cgroup::{CONTROLLERS, CpusetSettings, Group};

impl Kernel {
    /// The live processes in a cgroup, and if `deep` below it.
    pub(super) fn members(&self, path: &Path, deep: bool) -> Vec<Pid> {
        let inside =
            |cgroup: &std::path::PathBuf| cgroup == path || deep && cgroup.starts_with(path);
        let members = self
            .processes
            .iter()
            .filter(|(_, process)| process.exit.is_none() && process.cgroups.iter().any(inside));
        members.map(|(&id, _)| id).collect()
    }

    pub(super) fn is_populated(&self, path: &Path) -> bool {
        !self.members(path, true).is_empty()
    }

    pub(super) fn mkdir(&mut self, path: &Path, marked: bool) -> Result<(), Errno> {
        if self.cgroups.groups.contains_key(path) || self.control(path).is_ok() {
            return Err(Errno::EEXIST);
        }
        let name = path.file_name().ok_or(Errno::ENOENT)?;
        let parent_path = path.parent().ok_or(Errno::ENOENT)?;
        let cloned = self
            .cgroups
            .get(parent_path)?
            .cpuset
            .clone_children
            .then(|| self.effective(parent_path));
        if name.as_encoded_bytes().contains(&b'\n') {
            return Err(Errno::EINVAL);
        }
        self.cgroups.last_id += 1;
        let mut group = Group {
            id: self.cgroups.last_id,
            marked,
            ..Group::default()
        };
        if let Some((cpus, nodes)) = cloned {
            group.cpuset = CpusetSettings {
                cpus,
                nodes,
                clone_children: true,
                ..CpusetSettings::default()
            };
        }
        self.cgroups.groups.insert(path.to_owned(), group);
        Ok(())
    }

    pub(super) fn rmdir(&mut self, path: &Path) -> Result<(), Errno> {
        self.cgroups.get(path)?;
        if self.cgroups.is_root(path)
            || self.is_populated(path)
            || self.cgroups.children(path).next().is_some()
        {
            return Err(Errno::EBUSY);
        }
        if self
            .cgroups
            .groups
            .remove(path)
            .is_some_and(|group| group.cpuset.partition.is_valid())
        {
            self.apply_all_cpusets();
        }
        Ok(())
    }

    /// Whether a version 2 cgroup could take processes although its children have controllers.
    fn can_be_thread_root(&self, path: &Path) -> bool {
        let cgroups = &self.cgroups;
        cgroups.is_root(path)
            || !cgroups.groups[path].enabled.contains("memory")
                && !cgroups
                    .children(path)
                    .any(|(child, _)| self.is_populated(child))
    }

    fn is_thread_root(&self, path: &Path) -> bool {
        let has_threaded_controller = self.cgroups.groups[path]
            .enabled
            .iter()
            .any(|&controller| controller != "memory");
        has_threaded_controller
            && !self.cgroups.is_root(path)
            && !self.members(path, false).is_empty()
    }

    fn is_valid_domain(&self, path: &Path) -> bool {
        self.cgroups
            .parent(path)
            .is_none_or(|parent| !self.is_thread_root(parent) && self.is_valid_domain(parent))
    }

    pub(super) fn type_of(&self, path: &Path) -> &'static str {
        match (self.is_valid_domain(path), self.is_thread_root(path)) {
            (false, _) => "domain invalid",
            (true, true) => "domain threaded",
            (true, false) => "domain",
        }
    }

    pub(super) fn attach(&mut self, writer: Pid, path: &Path, text: &str) -> Result<(), Errno> {
        let named = text
            .parse::<i32>()
            .ok()
            .and_then(|id| u32::try_from(id).ok())
            .ok_or(Errno::EINVAL)?;
        let (id, process) = self.process_of(if named == 0 { writer } else { Pid(named) })?;
        if self.cgroups.is_v2() {
            if !self.is_valid_domain(path) {
                return Err(Errno::EOPNOTSUPP);
            }
            if !self.can_be_thread_root(path) && !self.cgroups.groups[path].enabled.is_empty() {
                return Err(Errno::EBUSY);
            }
        }
        let tree = self.cgroups.tree_of(path);
        if process.exit.is_some() || process.cgroups[tree] == path {
            return Ok(());
        }
        let target = self.cpuset_of(&[path.to_owned()]);
        if tree == 0 && (target.cpus.is_empty() || target.nodes.is_empty()) {
            return Err(Errno::ENOSPC);
        }
        self.processes
            .entry(id)
            .and_modify(|process| process.cgroups[tree] = path.to_owned());
        self.apply_cpuset(id);
        self.deliver_deferred();
        Ok(())
    }

    pub(super) fn control_subtree(&mut self, path: &Path, text: &str) -> Result<(), Errno> {
        let before = self.cgroups.groups[path].enabled.clone();
        let mut after = before.clone();
        for word in text.split_whitespace() {
            let (sign, name) = word.split_at_checked(1).ok_or(Errno::EINVAL)?;
            let controller = CONTROLLERS
                .into_iter()
                .find(|known| *known == name)
                .ok_or(Errno::EINVAL)?;
            match sign {
                "+" => after.insert(controller),
                "-" => after.remove(controller),
                _ => return Err(Errno::EINVAL),
            };
        }
        for controller in CONTROLLERS {
            let needed_below = || {
                self.cgroups
                    .children(path)
                    .any(|(_, child)| child.enabled.contains(controller))
            };
            match (before.contains(controller), after.contains(controller)) {
                (false, true) if !self.cgroups.has(path, controller) => return Err(Errno::ENOENT),
                (true, false) if needed_below() => return Err(Errno::EBUSY),
                _ => {}
            }
        }
        if !after.is_subset(&before) {
            self.check_enabling(path, (&after - &before).contains("memory"))?;
        }
        for (_, child) in self
            .cgroups
            .groups
            .iter_mut()
            .filter(|(child, _)| child.parent() == Some(path))
        {
            for controller in &before - &after {
                match controller {
                    "cpuset" => child.cpuset = CpusetSettings::default(),
                    "memory" => (child.memory_limit, child.peak_memory) = (None, 0),
                    _ => (child.weight, child.quota) = Default::default(),
                }
            }
        }
        self.cgroups.get_mut(path)?.enabled = after;
        self.apply_all_cpusets();
        Ok(())
    }

    /// Version 2 enables a controller only for the children of a cgroup without processes. The
    /// threaded controllers, cpuset and cpu, are exempt if the cgroup can become a thread root.
    fn check_enabling(&self, path: &Path, memory: bool) -> Result<(), Errno> {
        if !self.is_valid_domain(path) || memory && self.is_thread_root(path) {
            return Err(Errno::EOPNOTSUPP);
        }
        let exempt = self.cgroups.is_root(path) || !memory && self.can_be_thread_root(path);
        if exempt || self.members(path, false).is_empty() {
            Ok(())
        } else {
            Err(Errno::EBUSY)
        }
    }

    pub(super) fn kill_all(&mut self, path: &Path) {
        for process in self.members(path, true) {
            self.end_process(process, Exit::Signal(Signal::KILL));
        }
    }

    pub(super) fn memory_used(&self, path: &Path) -> u64 {
        let resident = self
            .members(path, true)
            .into_iter()
            .flat_map(|process| self.resident(process).into_values());
        resident.fold(0, u64::saturating_add)
    }

    pub(crate) fn exceeds_memory_limit(&self, process: Pid) -> bool {
        let mut above = self.processes[&process]
            .cgroups
            .iter()
            .flat_map(|cgroup| cgroup.ancestors());
        above.any(|path| {
            let limit = self.cgroups.memory_limit(path);
            limit.is_some_and(|limit| self.memory_used(path) > limit)
        })
    }

    pub(crate) fn oom_kill(&mut self, process: Pid) {
        self.cgroups
            .count_oom_kill(&self.processes[&process].cgroups);
        self.end_process(process, Exit::Signal(Signal::KILL));
    }

    /// Version 1 refuses a limit below the memory in use. Version 2 kills processes until the limit
    /// is met.
    pub(super) fn limit_memory(&mut self, path: &Path, limit: Option<u64>) -> Result<(), Errno> {
        let exceeded = |kernel: &Self| limit.is_some_and(|limit| kernel.memory_used(path) > limit);
        if !self.cgroups.is_v2() && exceeded(self) {
            return Err(Errno::EBUSY);
        }
        self.cgroups.get_mut(path)?.memory_limit = limit;
        let mut victims = self.members(path, true);
        victims.sort_by_key(|&process| self.resident(process).values().sum::<u64>());
        while let Some(largest) = victims.pop().filter(|_| exceeded(self)) {
            self.oom_kill(largest);
        }
        Ok(())
    }
}
