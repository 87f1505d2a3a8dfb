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

use std::fmt;
use std::path::PathBuf;

use pinfold_placement::{JobSpec, MemoryRequest};
use pinfold_topo_model::ErrorKind;
use serde::Serialize;

pub use self::table::Settings;
pub use self::value::{BackendChoice, Verbosity};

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
    /// Where that came from.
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
pub enum SettingsError {
    /// There is no such setting.
    #[error("{origin}: there is no setting {name:?}; the nearest is {nearest}")]
    Unknown {
        /// Where it stands.
        origin: Origin,
        /// What was written.
        name: String,
        /// The setting that it is most like.
        nearest: String,
    },
    /// A value is not valid, or a file is not TOML.
    #[error("{origin}: {problem}")]
    Invalid {
        /// Where it stands.
        origin: Origin,
        /// What is wrong.
        problem: String,
    },
    /// A file is there, and cannot be read.
    #[error("cannot read {}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// Why not.
        source: std::io::Error,
    },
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
        let key = name.to_ascii_lowercase().replace('-', "_");
        let known = value::nearest(&key, Self::NAMES);
        match self.assign(&key, value) {
            None => Err(SettingsError::Unknown {
                origin,
                name: name.to_owned(),
                nearest: known.to_owned(),
            }),
            Some(Err(problem)) => Err(SettingsError::Invalid {
                origin,
                problem: format!("{known}: {problem}"),
            }),
            Some(Ok(())) => {
                self.origins.push((known, origin));
                Ok(())
            }
        }
    }

    /// Gives a job these settings wherever it has no value of its own.
    pub fn fill_in(&self, job: &mut JobSpec) {
        /// A default is left out, so that a saved job holds only what somebody asked for.
        fn fill<T: Clone + PartialEq>(own: &mut Option<T>, setting: &T, default: T) {
            if own.is_none() && *setting != default {
                *own = Some(setting.clone());
            }
        }

        let default = Self::default();
        job.reserve = job.reserve.take().or_else(|| self.reserve.clone());
        job.bind = job.bind.or(self.bind);
        fill(
            &mut job.mem_policy,
            &self.mem_policy,
            MemoryRequest::default(),
        );
        if let Some(arenas) = &mut job.arenas {
            fill(
                &mut arenas.min_shard,
                &self.arena_min_shard,
                default.arena_min_shard,
            );
        }
        if let Some(banks) = &mut job.banks {
            fill(&mut banks.count, &self.bank_count, default.bank_count);
            fill(&mut banks.buffers, &self.bank_buffers, default.bank_buffers);
            fill(
                &mut banks.buffer_size,
                &self.bank_buffer_size,
                default.bank_buffer_size,
            );
        }
    }

    /// The settings that name a file or a directory.
    fn paths(&self) -> [&Option<PathBuf>; 4] {
        [
            &self.ledger,
            &self.cgroup_root,
            &self.slurm_conf,
            &self.gres_conf,
        ]
    }

    /// Where a setting's value came from.
    pub fn origin_of(&self, name: &str) -> Origin {
        let last = self.origins.iter().rfind(|(set, _)| *set == name);
        last.map_or(Origin::Default, |(_, origin)| origin.clone())
    }
}
