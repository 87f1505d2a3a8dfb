//! Getting a cgroup of our own from systemd, which must be the only writer of its units' cgroups.
//!
//! A new scope lies beside the caller's unit, not below it. So pinfold only asks for one if the
//! caller would escape no limit by moving there.

mod limits;
mod manager;

use std::ffi::CStr;
use std::path::Path;

use nix::NixPath;
use pinfold_backend::kernel::{Call, Errno, OsError, OsResult};

use self::manager::{Manager, Properties};
use crate::sys;

const DEFAULT_TASKS: &str = "DefaultTasksMax";

/// Moves the caller to a delegated scope if systemd manages `cgroup`, and says whether it did.
pub(crate) fn seek_delegation(cgroup: &Path) -> OsResult<bool> {
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok(false);
    }
    let user = nix::unistd::geteuid().as_raw();
    let provider = match user {
        0 => Manager::System,
        _ => Manager::User(user),
    };
    let Some(unit) = Unit::at(cgroup) else {
        // The root cgroup belongs to systemd and has no limits. Any other cgroup that is not a unit
        // was made by someone else, such as a batch system.
        let is_root = !cgroup.join("cgroup.type").exists();
        return match is_root {
            true => provider.enter_scope(None, None).map(|()| true),
            false => Ok(false),
        };
    };
    if unit.is_marked_delegated() {
        return Ok(false);
    }
    let properties = unit.properties(user)?;
    if properties.get("Delegate") == "yes" {
        return Ok(false);
    }

    let Some(kept) = unit.nearest_slice_for(provider) else {
        return Err(would_escape(cgroup, "the unit's accounting"));
    };
    for left in cgroup.ancestors().take_while(|&group| group != kept.cgroup) {
        if let Some(limit) = limit_of(left, provider, user)? {
            return Err(would_escape(left, &limit));
        }
    }
    let stops_its_processes = matches!(properties.get("KillMode"), "control-group" | "mixed");
    let part_of = (unit.manager == provider && stops_its_processes).then_some(unit.name);
    provider.enter_scope((kept.manager == provider).then_some(kept.name), part_of)?;
    Ok(true)
}

fn would_escape(cgroup: &Path, limit: &str) -> OsError {
    let subject = format_args!("{} and {limit}", cgroup.display());
    OsError::new(Call::Delegate, subject, Errno::EPERM)
}

/// A limit that a process would lose by leaving `cgroup` for a scope from `provider`.
fn limit_of(cgroup: &Path, provider: Manager, user: u32) -> OsResult<Option<String>> {
    for (file, value) in limits::in_files(cgroup)? {
        // Every unit has the manager's default, and so will the scope.
        if file != "pids.max" || value != provider.show(None, &[DEFAULT_TASKS])?.get(DEFAULT_TASKS)
        {
            return Ok(Some(format!("its limit {file}={value}")));
        }
    }
    let Some(unit) = Unit::at(cgroup) else {
        return Ok(None);
    };
    let properties = unit.properties(user)?;
    Ok(limits::in_properties(&properties).map(|limit| format!("its limit {limit}")))
}

/// A cgroup that a manager made for one of its units.
struct Unit<'p> {
    cgroup: &'p Path,
    name: &'p str,
    manager: Manager,
}

impl<'p> Unit<'p> {
    /// The unit at a cgroup, if it is one. Only slices may lie between a unit and the top of its
    /// manager's tree.
    fn at(cgroup: &'p Path) -> Option<Self> {
        let kinds = ["service", "scope", "slice", "socket", "mount", "swap"];
        let top = cgroup
            .ancestors()
            .skip(1)
            .find(|group| !is_a(group, "slice"))?;
        let is_unit = kinds.iter().any(|kind| is_a(cgroup, kind));
        is_unit.then_some(Self {
            cgroup,
            name: name(cgroup),
            manager: Self::root_slice(top)?.manager,
        })
    }

    /// The top of a manager's tree, which has the manager itself in `init.scope`.
    fn root_slice(cgroup: &'p Path) -> Option<Self> {
        let owner = name(cgroup).strip_prefix("user@");
        let owner = owner.and_then(|rest| rest.strip_suffix(".service")?.parse().ok());
        cgroup.join("init.scope").is_dir().then_some(Self {
            cgroup,
            name: "-.slice",
            manager: owner.map_or(Manager::System, Manager::User),
        })
    }

    /// The system's manager sets `trusted.delegate`, which only root can read, and from version 251
    /// also `user.delegate`. A user's manager may set neither, so a unit without them must be
    /// asked.
    fn is_marked_delegated(&self) -> bool {
        let marks = [c"user.delegate", c"trusted.delegate"];
        let is_marked = |path: &CStr| marks.iter().any(|mark| sys::xattr_is_set(path, mark));
        self.cgroup.with_nix_path(is_marked) == Ok(true)
    }

    /// Another user's manager gives no properties: `user` cannot reach it, and it cannot attach BPF
    /// filters anyway.
    fn properties(&self, user: u32) -> OsResult<Properties> {
        if matches!(self.manager, Manager::User(owner) if owner != user) {
            return Ok(Properties::default());
        }
        let names = [&["Delegate", "KillMode"], limits::PROPERTIES].concat();
        self.manager.show(Some(self.name), &names)
    }

    /// The nearest slice above this unit that would also contain a scope from `provider`. For a
    /// user's manager that includes `user-UID.slice`, which holds both the manager and the user's
    /// logins.
    fn nearest_slice_for(&self, provider: Manager) -> Option<Self> {
        self.cgroup.ancestors().skip(1).find_map(|cgroup| {
            let slice = Self::root_slice(cgroup).or_else(|| Self::at(cgroup))?;
            let holds_provider =
                matches!(provider, Manager::User(user) if slice.name == format!("user-{user}.slice"));
            (slice.manager == provider || holds_provider).then_some(slice)
        })
    }
}

/// systemd puts an underscore before a name that could be a control file's.
fn name(cgroup: &Path) -> &str {
    let name = cgroup.file_name().and_then(|name| name.to_str());
    name.map_or("", |name| name.strip_prefix('_').unwrap_or(name))
}

fn is_a(cgroup: &Path, kind: &str) -> bool {
    cgroup.extension().is_some_and(|suffix| suffix == kind)
}
