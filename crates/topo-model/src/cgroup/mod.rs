//! The formats in which Linux describes cgroups: the mount table, `/proc/PID/cgroup` and the limit
//! files of versions 1 and 2.
//!
//! Discovery and the backends both read cgroups through this module. It opens no file itself.

mod files;
mod mounts;

pub use files::{ControlFiles, FileNames, finite_limit};
pub use mounts::{
    Membership, Mount, Version, cgroup_of, may_carry, parse_memberships, parse_mountinfo,
    parse_mounts, path_below,
};
