//! Every setting, declared once.

use std::path::PathBuf;

use pinfold_placement::{ArenaSpec, BankSpec, Binding, ByteSize, MemoryPolicy, MemoryRequest};
use pinfold_topo_model::Location;

use super::value::{BackendChoice, Valid, Value, Verbosity};
use super::{Origin, Setting};

/// Each row is `name: Type = default, valid values;` under its description.
macro_rules! settings {
    ($(#[doc = $about:literal] $name:ident: $type:ty = $default:expr, $valid:expr;)*) => {
        /// The value of each setting. `None` leaves the choice to pinfold.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $(#[doc = $about] pub $name: $type,)*
            /// Where each value came from that is not the default.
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
                    valid: Valid::<$type>::describe(&$valid),
                    default: default.$name.show(),
                    value: self.$name.show(),
                    origin: self.origin_of(stringify!($name)),
                }),*]
            }

            /// `None` if there is no such setting. An error says what is valid.
            pub(super) fn assign(&mut self, name: &str, text: &str) -> Option<Result<(), String>> {
                match name {
                    $(stringify!($name) => Some(Valid::read(&$valid, text).map(|value| self.$name = value)),)*
                    _ => None,
                }
            }
        }
    };
}

settings! {
    /// The kernel that tasks are placed on
    backend: BackendChoice = BackendChoice::Native, ["auto", "linux", "sim"];
    /// The machine that the simulator stands in for; this one by default
    topology: Option<String> = None, "what -t takes";
    /// A ledger of one's own, in place of the machine's
    ledger: Option<PathBuf> = None, "a path";
    /// The delegated cgroup that run --cgroup works under; its own by default
    cgroup_root: Option<PathBuf> = None, "a path";
    /// The slurm.conf that --srun follows; Slurm's defaults without it
    slurm_conf: Option<PathBuf> = None, "a path";
    /// The gres.conf that --srun follows
    gres_conf: Option<PathBuf> = None, "a path";
    /// CPUs that a job never uses unless it has its own --reserve
    reserve: Option<Location> = None, "a cpulist or a location such as core:0";
    /// The level that tasks are widened to unless the job names one
    bind: Option<Binding> = None, ["none", "thread", "core", "l2", "l3", "numa", "package", "board"];
    /// The memory policy of a job that names none
    mem_policy: MemoryRequest = MemoryPolicy::FirstTouch.into(), ["first-touch", "local", "bind", "prefer", "interleave", "weighted"];
    /// The least size that an arena is cut into for contending CPUs
    arena_min_shard: ByteSize = ArenaSpec::MIN_SHARD, ByteSize::mib(1)..=ByteSize::gib(1024);
    /// Payload banks for each locality group
    bank_count: u32 = BankSpec::COUNT, 1..=1 << 10;
    /// Buffers in a payload bank
    bank_buffers: u32 = BankSpec::BUFFERS, 1..=1 << 20;
    /// The size of a payload bank's buffers
    bank_buffer_size: ByteSize = BankSpec::BUFFER_SIZE, ByteSize(1)..=ByteSize::gib(1);
    /// How much the command says on standard error
    verbosity: Verbosity = Verbosity::Normal, ["quiet", "normal", "verbose"];
}
