//! Getting a cgroup of our own from systemd, which must be the only writer of its units' cgroups.
//!
//! A new scope lies beside the caller's unit, not below it. So it is asked for only where the
//! caller leaves no limit behind.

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
    let giver = match user {
        0 => Manager::System,
        _ => Manager::User(user),
    };
    let Some(unit) = Unit::at(cgroup) else {
        // The machine's root is systemd's and has no limits. Any other group that is no unit was
        // made by someone else, such as a batch system.
        let is_root = !cgroup.join("cgroup.type").exists();
        return match is_root {
            true => giver.enter_scope(None, None).map(|()| true),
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

    let Some(kept) = unit.nearest_slice_for(giver) else {
        return Err(escape(cgroup, "the unit's accounting"));
    };
    for left in cgroup.ancestors().take_while(|&group| group != kept.cgroup) {
        if let Some(limit) = limit_of(left, giver, user)? {
            return Err(escape(left, &limit));
        }
    }
    let stops_its_processes = matches!(properties.get("KillMode"), "control-group" | "mixed");
    let part_of = (unit.manager == giver && stops_its_processes).then_some(unit.name);
    giver.enter_scope((kept.manager == giver).then_some(kept.name), part_of)?;
    Ok(true)
}

fn escape(cgroup: &Path, limit: &str) -> OsError {
    let subject = format_args!("{} and {limit}", cgroup.display());
    OsError::new(Call::Delegate, subject, Errno::EPERM)
}

/// A limit that a process would lose by leaving `cgroup` for a scope of `giver`'s.
fn limit_of(cgroup: &Path, giver: Manager, user: u32) -> OsResult<Option<String>> {
    for (file, value) in limits::in_files(cgroup)? {
        // Every unit has the manager's default, and so will the scope.
        if file != "pids.max" || value != giver.show(None, &[DEFAULT_TASKS])?.get(DEFAULT_TASKS) {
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
    /// Only slices lie between a unit and the top of its manager's tree.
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
    /// also `user.delegate`. A user's manager may set neither, so a unit without them must be asked.
    fn is_marked_delegated(&self) -> bool {
        let marks = [c"user.delegate", c"trusted.delegate"];
        let is_marked = |path: &CStr| marks.iter().any(|mark| sys::has_flag(path, mark));
        self.cgroup.with_nix_path(is_marked) == Ok(true)
    }

    /// None from another user's manager, which `user` cannot reach and which can attach no filter.
    fn properties(&self, user: u32) -> OsResult<Properties> {
        if matches!(self.manager, Manager::User(owner) if owner != user) {
            return Ok(Properties::default());
        }
        let names = [&["Delegate", "KillMode"], limits::PROPERTIES].concat();
        self.manager.show(Some(self.name), &names)
    }

    /// The nearest slice above that can also hold a scope of `giver`'s. A user's manager lies in
    /// the user's slice, as the user's logins do.
    fn nearest_slice_for(&self, giver: Manager) -> Option<Self> {
        self.cgroup.ancestors().skip(1).find_map(|cgroup| {
            let slice = Self::root_slice(cgroup).or_else(|| Self::at(cgroup))?;
            let holds_giver =
                matches!(giver, Manager::User(user) if slice.name == format!("user-{user}.slice"));
            (slice.manager == giver || holds_giver).then_some(slice)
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
