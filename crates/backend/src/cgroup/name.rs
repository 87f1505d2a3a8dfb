//! The names of our cgroups.

use std::path::{Path, PathBuf};

use super::CgroupError;
use crate::error::Result;

pub(super) const ROOT: &str = "pinfold";
/// The leaf that a base's processes move to, since version 2 allows processes only in leaves.
pub(super) const LAUNCHERS: &str = "pinfold-launchers";

/// A level below our root. Its cgroups are named `LEVEL-NAME`. With that prefix no name can be `..`
/// or that of a control file.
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

    /// The cgroup of this level and name below `parent`.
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

/// A cgroup's name without its level.
pub(super) fn of(cgroup: &Path) -> &str {
    let name = cgroup.file_name().and_then(|name| name.to_str());
    name.and_then(|name| name.split_once('-'))
        .map_or("", |(_, name)| name)
}

/// A cgroup's parent directory. `/` is its own parent.
pub(super) fn parent(cgroup: &Path) -> &Path {
    cgroup.parent().unwrap_or(cgroup)
}

/// Whether a cgroup is a scope that pinfold asked the service manager for.
pub(super) fn is_own_scope(cgroup: &Path) -> bool {
    let name = cgroup.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("pinfold-") && name.ends_with(".scope")
}
