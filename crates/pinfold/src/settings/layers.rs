//! Reads settings from files and variables.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use pinfold_placement::ByteSize;
use toml::Spanned;

use super::value::nearest;
use super::{Origin, Settings, SettingsError};
use crate::read_text;

const PREFIX: &str = "PINFOLD_";
const MAX_FILE: ByteSize = ByteSize::mib(1);

impl Settings {
    /// The defaults, under each of [`files`](Self::files) that is there, under the `PINFOLD_*`
    /// variables.
    ///
    /// # Errors
    /// On an unknown key, a variable that is all but a setting's, or a bad value.
    pub fn load() -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for path in Self::files() {
            // A home that is closed to us, as after `su`, is not ours to take settings from.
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

    /// The system's file, then the user's: `/etc/pinfold/config.toml` unless `PINFOLD_SYSTEM_CONFIG`
    /// names another, and `pinfold/config.toml` under `XDG_CONFIG_HOME` or `~/.config`.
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

    /// Lays a TOML file over these settings.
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
            line: 1 + text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count(),
        };
        let invalid = |offset, problem| SettingsError::Invalid {
            origin: at(offset),
            problem,
        };
        let table: BTreeMap<Spanned<String>, Spanned<toml::Value>> = toml::from_str(&text)
            .map_err(|error| {
                invalid(
                    error.span().map_or(0, |span| span.start),
                    error.message().to_owned(),
                )
            })?;

        let mut lines: Vec<_> = table
            .iter()
            .map(|(key, value)| (key.span().start, key.get_ref(), value))
            .collect();
        lines.sort_by_key(|&(offset, ..)| offset);
        for (offset, key, value) in lines {
            let before = self.paths().map(Clone::clone);
            match value.get_ref() {
                toml::Value::String(text) => self.set(key, text, at(offset))?,
                // `reserve = 0x3` is a mask, and not CPU 3.
                toml::Value::Integer(_) if text[value.span()].starts_with("0x") => {
                    self.set(key, &text[value.span()], at(offset))?
                }
                toml::Value::Integer(number) => self.set(key, &number.to_string(), at(offset))?,
                other => {
                    if let Err(unknown @ SettingsError::Unknown { .. }) =
                        self.set(key, "", at(offset))
                    {
                        return Err(unknown);
                    }
                    return Err(invalid(
                        offset,
                        format!(
                            "{key}: expected text or a whole number, not a TOML {}",
                            other.type_str()
                        ),
                    ));
                }
            }
            // A path that moved with the working directory would give each directory its own ledger.
            let mut paths = self.paths().into_iter().zip(before);
            if paths.any(|(now, before)| {
                *now != before && now.as_ref().is_some_and(|path| path.is_relative())
            }) {
                return Err(invalid(
                    offset,
                    format!("{key}: the path must start with /"),
                ));
            }
        }
        Ok(())
    }

    /// Variables that are nothing like a setting's are other people's, or meant for tasks.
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
