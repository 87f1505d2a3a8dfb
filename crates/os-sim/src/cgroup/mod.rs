//! The cgroup file system of both versions, with the cpuset, memory, cpu and freezer controllers.

mod calls;
mod cpu;
mod cpuset;
mod files;
mod freezer;
mod groups;
mod partition;
mod usage;
