//! The names of our groups.

use std::path::{Path, PathBuf};

use super::CgroupError;
use super::tree::Result;

pub(super) const ROOT: &str = "pinfold";
/// Where the processes of a base go, since version 2 keeps processes in leaves.
pub(super) const LAUNCHERS: &str = "pinfold-launchers";

/// A level below our root. Its groups are named `LEVEL-NAME`: the prefix keeps any name clear of
/// `..` and of the control files.
#[derive(Clone, Copy)]
pub(super) enum Level {
    User,
    Job,
    Step,
    Task,
}

impl Level {
    fn prefix(self) -> &'static str {
        match self {
            Self::User => "user-",
            Self::Job => "job-",
            Self::Step => "step-",
            Self::Task => "task-",
        }
    }

    /// The group of this level and name below `parent`.
    pub(super) fn below(self, parent: &Path, name: &str) -> Result<PathBuf> {
        if !(1..=200).contains(&name.len()) || name.contains(|c: char| c == '/' || c.is_control()) {
            return Err(CgroupError::BadName(name.to_owned()).into());
        }
        Ok(parent.join(format!("{}{name}", self.prefix())))
    }

    pub(super) fn is_of(self, cgroup: &Path) -> bool {
        let name = cgroup.file_name().unwrap_or_default();
        name.as_encoded_bytes()
            .starts_with(self.prefix().as_bytes())
    }
}

/// A group's name without its level.
pub(super) fn of(cgroup: &Path) -> &str {
    let name = cgroup.file_name().and_then(|name| name.to_str());
    name.and_then(|name| name.split_once('-'))
        .map_or("", |(_, name)| name)
}

/// The group above; a mount point stands for its own parent.
pub(super) fn parent(cgroup: &Path) -> &Path {
    cgroup.parent().unwrap_or(cgroup)
}

/// Whether a group is a scope that pinfold asked the service manager for.
pub(super) fn is_own_scope(cgroup: &Path) -> bool {
    let name = cgroup.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("pinfold-") && name.ends_with(".scope")
}
