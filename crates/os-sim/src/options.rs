//! Which kernel to simulate.

/// Which kernel a [`Sim`](crate::Sim) simulates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimOptions {
    pub(crate) release: (u32, u32),
    pub(crate) cgroups: SimCgroups,
    pub(crate) lasting_children: bool,
}

/// How cgroups are mounted, at `/sys/fs/cgroup`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimCgroups {
    /// Version 2.
    V2,
    /// Version 2, owned by systemd, which hands out delegated scopes.
    Systemd,
    /// Version 1, with trees for `cpuset`, `memory`, `cpu,cpuacct` and `freezer`.
    V1,
    /// Version 1 without `cpu` and the freezer, and with the cpuset files named `cpus` and `mems`.
    V1NoPrefix,
    /// No cgroups are mounted.
    Unmounted,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self {
            release: (6, 12),
            cgroups: SimCgroups::V2,
            lasting_children: false,
        }
    }
}

impl SimOptions {
    /// Behaves as this release of Linux, instead of 6.12. What differs: `cgroup.kill` (from 5.14),
    /// preferring several nodes (5.15), `memory.peak` (5.19), an affinity that survives a change of
    /// cpuset (6.2), partitions below ordinary cgroups (6.7) and weighted interleave (6.9).
    #[must_use]
    pub fn release(mut self, major: u32, minor: u32) -> Self {
        self.release = (major, minor);
        self
    }

    /// Mounts cgroups this way, instead of as version 2.
    #[must_use]
    pub fn cgroups(mut self, cgroups: SimCgroups) -> Self {
        self.cgroups = cgroups;
        self
    }

    /// Has each child run until it is killed or the test calls [`Sim::exit`](crate::Sim::exit), so
    /// that waiting for it blocks. Otherwise a child exits with status 0 as soon as it is waited
    /// for, watched, or polled a second time.
    #[must_use]
    pub fn lasting_children(mut self, lasting: bool) -> Self {
        self.lasting_children = lasting;
        self
    }
}
