//! Every setting, declared once.

use std::path::PathBuf;

use pinfold_placement::{ArenaSpec, BankSpec, Binding, ByteSize, MemoryPolicy, MemoryRequest};
use pinfold_topo_model::Location;

use super::value::{Value, path};
use super::{BackendChoice, Origin, Setting, Verbosity};
use crate::words::names;

/// Each row is `name: Type = default, valid values;` under its description.
macro_rules! settings {
    ($(#[doc = $about:literal] $name:ident: $type:ty = $default:expr, $values:expr;)*) => {
        /// The value of each setting. `None` leaves the choice to pinfold.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $(#[doc = $about] pub $name: $type,)*
            /// The origin of each value that was set. The last entry for a name counts.
            pub(super) origins: Vec<(&'static str, Origin)>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* origins: Vec::new() }
            }
        }

        impl Settings {
            pub(super) const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Every setting, with its description, its value and where that came from.
            pub fn describe(&self) -> Vec<Setting> {
                let default = Self::default();
                vec![$(Setting {
                    name: stringify!($name),
                    description: $about.trim(),
                    valid: $values.description,
                    default: $values.print(default.$name),
                    value: $values.print(self.$name.clone()),
                    origin: self.origin_of(stringify!($name)),
                }),*]
            }

            /// Sets one of `NAMES`. Empty text unsets a setting that has no default.
            pub(super) fn assign(
                &mut self, name: &str, text: &str, in_file: bool,
            ) -> Result<(), String> {
                $(if name == stringify!($name) {
                    let (values, default): (_, $type) = ($values, $default);
                    self.$name = match text.trim().is_empty() && values.print(default).is_none() {
                        true => $default,
                        false => (values.parse)(text, in_file)?.into(),
                    };
                })*
                Ok(())
            }
        }
    };
}

settings! {
    /// Whether plans are applied to Linux or to the simulator
    backend: BackendChoice = BackendChoice::Native, BackendChoice::one_of(names::<BackendChoice>());
    /// The machine to simulate, in place of this one
    topology: Option<String> = None, String::any("any source that -t takes");
    /// A private ledger to use in place of the machine's
    ledger: Option<PathBuf> = None, path();
    /// The delegated cgroup under which run --cgroup creates its cgroups
    cgroup_root: Option<PathBuf> = None, path();
    /// The slurm.conf that --srun follows, in place of a typical site's
    slurm_conf: Option<PathBuf> = None, path();
    /// The gres.conf that --srun follows
    gres_conf: Option<PathBuf> = None, path();
    /// CPUs that jobs do not use
    reserve: Option<Location> = None, Location::any("a cpulist or a location such as core:0");
    /// The level to which each task's affinity is widened
    bind: Option<Binding> = None,
        Binding::one_of(vec!["none", "thread", "core", "l2", "l3", "numa", "package", "board"]);
    /// The memory policy of each task
    mem_policy: MemoryRequest = MemoryPolicy::FirstTouch.into(), MemoryRequest::one_of(
        vec!["first-touch", "local", "bind", "prefer", "interleave", "weighted"]);
    /// The smallest shard into which an arena is split
    arena_min_shard: ByteSize = ArenaSpec::MIN_SHARD,
        ByteSize::between(ByteSize::mib(1), ByteSize::gib(1024));
    /// The number of banks in each set of banks
    bank_count: u32 = BankSpec::COUNT, u32::between(1, 1 << 10);
    /// The number of buffers in a bank
    bank_buffers: u32 = BankSpec::BUFFERS, u32::between(1, 1 << 20);
    /// The size of each buffer in a bank
    bank_buffer_size: ByteSize = BankSpec::BUFFER_SIZE,
        ByteSize::between(ByteSize(1), ByteSize::gib(1));
    /// How much the command prints on standard error
    verbosity: Verbosity = Verbosity::Normal, Verbosity::one_of(names::<Verbosity>());
}
