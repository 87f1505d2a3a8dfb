//! Reads settings from files and variables.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use pinfold_placement::ByteSize;
use toml::{Spanned, Value};

use super::value::nearest;
use super::{Origin, Settings, SettingsError, known_name};
use crate::read_text;

const PREFIX: &str = "PINFOLD_";
const MAX_FILE: ByteSize = ByteSize::mib(1);

impl Settings {
    /// Starts from the defaults, and reads each of [`files`](Self::files) that exists and then the
    /// `PINFOLD_*` variables. A later value overrides an earlier one.
    ///
    /// # Errors
    /// On an unknown key, a variable that looks like a misspelt setting, or a bad value.
    pub fn load() -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for path in Self::files() {
            // This also skips a file in a directory that we cannot enter, such as `$HOME` after
            // `su`.
            if path.exists() {
                settings.read_file(&path)?;
            }
        }
        for (name, value) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) && !value.is_empty() {
                settings.read_variable(&name.to_string_lossy(), value.to_str())?;
            }
        }
        Ok(settings)
    }

    /// The system's file, then the user's: `/etc/pinfold/config.toml` unless
    /// `PINFOLD_SYSTEM_CONFIG` names another, and `pinfold/config.toml` under `XDG_CONFIG_HOME` or
    /// `~/.config`.
    pub fn files() -> Vec<PathBuf> {
        let path = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let system =
            path("PINFOLD_SYSTEM_CONFIG").unwrap_or_else(|| "/etc/pinfold/config.toml".into());
        let user = path("XDG_CONFIG_HOME").or_else(|| Some(path("HOME")?.join(".config")));
        [system]
            .into_iter()
            .chain(user.map(|directory| directory.join("pinfold/config.toml")))
            .collect()
    }

    /// Reads a TOML file, whose values override the current ones.
    ///
    /// # Errors
    /// If it cannot be read, or has an unknown key or a bad value.
    pub fn read_file(&mut self, path: &Path) -> Result<(), SettingsError> {
        let text = read_text(path, MAX_FILE).map_err(|source| SettingsError::Io {
            path: path.to_owned(),
            source,
        })?;
        let at = |offset: usize| Origin::File {
            path: path.to_owned(),
            line: text.get(..offset).unwrap_or(&text).split('\n').count(),
        };
        let table: BTreeMap<Spanned<String>, Spanned<Value>> =
            toml::from_str(&text).map_err(|error| SettingsError::Invalid {
                origin: at(error.span().map_or(0, |span| span.start)),
                problem: error.message().to_owned(),
            })?;

        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        for (key, value) in entries {
            let (origin, written) = (at(key.span().start), &text[value.span()]);
            let name = known_name(key.get_ref(), &origin)?;
            match value.get_ref() {
                Value::String(text) => self.set(name, text, origin)?,
                // `reserve = 0x3` is a mask, and not CPU 3.
                Value::Integer(_) if written.starts_with("0x") => {
                    self.set(name, written, origin)?
                }
                Value::Integer(number) => self.set(name, &number.to_string(), origin)?,
                other => {
                    let kind = other.type_str();
                    let problem =
                        format!("{name}: expected text or a whole number, not a TOML {kind}");
                    return Err(SettingsError::Invalid { origin, problem });
                }
            }
        }
        Ok(())
    }

    /// Refuses a name within one typo per five letters of a setting's. Ignores other names, such as
    /// `PINFOLD_RANK`, which is meant for tasks.
    fn read_variable(&mut self, variable: &str, value: Option<&str>) -> Result<(), SettingsError> {
        let key = variable[PREFIX.len()..].to_ascii_lowercase();
        let known = nearest(&key, Self::NAMES);
        let origin = Origin::Variable {
            name: variable.to_owned(),
        };
        match (strsim::damerau_levenshtein(&key, known), value) {
            (0, Some(value)) => self.set(known, value, origin),
            (0, None) => Err(SettingsError::Invalid {
                origin,
                problem: "the value is not UTF-8".into(),
            }),
            (typos, _) if typos * 5 <= known.len() => Err(SettingsError::Unknown {
                origin,
                name: key,
                nearest: format!("{PREFIX}{}", known.to_ascii_uppercase()),
            }),
            _ => Ok(()),
        }
    }
}
