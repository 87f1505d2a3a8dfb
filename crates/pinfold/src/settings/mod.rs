//! Defaults that a site or a user sets once. Nothing in the library reads them unless asked.
//!
//! ```
//! use pinfold::JobSpec;
//! use pinfold::settings::{Origin, Settings};
//!
//! let mut settings = Settings::default(); // or Settings::load()?
//! settings.set("reserve", "core:0", Origin::Flag)?;
//!
//! let mut job = JobSpec::tasks(4);
//! settings.fill_in(&mut job);
//! assert_eq!(job.reserve, Some("core:0".parse()?));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod layers;
mod table;
mod value;

use std::path::PathBuf;
use std::{fmt, io};

use pinfold_placement::JobSpec;
use pinfold_topo_model::ErrorKind;
use serde::Serialize;

pub use self::table::Settings;
pub use crate::backend::BackendChoice;
use crate::words::none_of;

/// How much the command prints on standard error, besides errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
// Parsed and printed by name.
#[derive(strum::Display, strum::EnumString, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = none_of::<Verbosity>)]
pub enum Verbosity {
    /// Only what a job asked for and does not get.
    Quiet,
    /// Also what the job waits for, and what may slow it down.
    Normal,
    /// Also where each task is placed.
    Verbose,
}

/// One setting, for showing to people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its key in a file. Its variable is `PINFOLD_` and the same in capitals.
    pub name: &'static str,
    /// What it sets.
    pub description: &'static str,
    /// The values that it takes.
    pub valid: String,
    /// Its default, if it has one.
    pub default: Option<String>,
    /// Its value, if it has one.
    pub value: Option<String>,
    /// Where the value came from.
    pub origin: Origin,
}

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "layer", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A line of a file.
    File {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
    },
    /// An environment variable.
    Variable {
        /// Its name.
        name: String,
    },
    /// The command line.
    Flag,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Variable { name } => f.write_str(name),
            Self::Flag => f.write_str("flag"),
        }
    }
}

/// Why settings cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum SettingsError {
    /// There is no such setting.
    #[error("{origin}: there is no setting {name:?}; the nearest is {nearest}")]
    Unknown {
        origin: Origin,
        name: String,
        nearest: String,
    },
    /// A value is not valid, or a file is not TOML.
    #[error("{origin}: {problem}")]
    Invalid { origin: Origin, problem: String },
    /// A file exists, but cannot be read.
    #[error("cannot read {}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

impl SettingsError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { source, .. } => source.kind().into(),
            _ => ErrorKind::InvalidInput,
        }
    }
}

impl Settings {
    /// Sets one setting from text. Its name may have any letter case, and `-` for `_`.
    ///
    /// # Errors
    /// If there is no such setting, or the value is not valid.
    pub fn set(&mut self, name: &str, value: &str, origin: Origin) -> Result<(), SettingsError> {
        let name = known_name(name, &origin)?;
        if let Err(problem) = self.assign(name, value, matches!(origin, Origin::File { .. })) {
            let problem = format!("{name}: {problem}");
            return Err(SettingsError::Invalid { origin, problem });
        }
        self.origins.push((name, origin));
        Ok(())
    }

    /// Gives a job these settings wherever it has no value of its own, and returns their names.
    ///
    /// A setting that is at its default is left out, so a saved job has only what was asked for.
    pub fn fill_in(&self, job: &mut JobSpec) -> Vec<&'static str> {
        let (default, mut used) = (Self::default(), Vec::new());
        macro_rules! fill {
            ($key:expr, $setting:ident) => {
                if $key.is_none() && self.$setting != default.$setting {
                    $key = self.$setting.clone().into();
                    used.push(stringify!($setting));
                }
            };
        }

        fill!(job.reserve, reserve);
        // `bind` would make a fractional job invalid.
        if job.millicpus.is_none() {
            fill!(job.bind, bind);
        }
        fill!(job.mem_policy, mem_policy);
        if let Some(arenas) = &mut job.arenas {
            fill!(arenas.min_shard, arena_min_shard);
        }
        if let Some(banks) = &mut job.banks {
            fill!(banks.count, bank_count);
            fill!(banks.buffers, bank_buffers);
            fill!(banks.buffer_size, bank_buffer_size);
        }
        used
    }

    /// A line for an error message, such as `bind = "l3" is set in PINFOLD_BIND`. `None` if nothing
    /// has set the setting `name`.
    pub fn cite(&self, name: &str) -> Option<String> {
        let mut set = self.describe().into_iter();
        let Setting { value, origin, .. } =
            set.find(|setting| setting.name == name && setting.origin != Origin::Default)?;
        Some(format!("{name} = {:?} is set in {origin}", value?))
    }

    /// Where a setting's value came from.
    pub fn origin_of(&self, name: &str) -> Origin {
        let last = self.origins.iter().rfind(|(set, _)| *set == name);
        last.map_or(Origin::Default, |(_, origin)| origin.clone())
    }
}

/// The setting that `name` stands for, in any letter case and with `-` for `_`.
fn known_name(name: &str, origin: &Origin) -> Result<&'static str, SettingsError> {
    let key = name.to_ascii_lowercase().replace('-', "_");
    match value::nearest(&key, Settings::NAMES) {
        nearest if nearest == key => Ok(nearest),
        nearest => Err(SettingsError::Unknown {
            origin: origin.clone(),
            name: name.to_owned(),
            nearest: nearest.to_owned(),
        }),
    }
}
