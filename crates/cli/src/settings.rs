//! The settings of this invocation, and which of them it has used.
//!
//! An error that a setting may have caused says where that setting was set. A setting that a flag
//! or the job file overrides is never marked as used, so no error cites it.

use std::sync::{Mutex, OnceLock};

use pinfold::JobSpec;
use pinfold::settings::{BackendChoice, Origin, Setting, Settings, SettingsError};

static LOADED: OnceLock<Settings> = OnceLock::new();
static USED: Mutex<Vec<&str>> = Mutex::new(Vec::new());

/// Reads the files and variables. `verbosity` is the value that `-q` or `-v` gives.
pub(crate) fn load(verbosity: Option<&str>) -> Result<(), SettingsError> {
    let mut settings = Settings::load()?;
    verbosity.map_or(Ok(()), |word| settings.set("verbosity", word, Origin::Flag))?;
    LOADED.get_or_init(|| settings);
    Ok(())
}

pub(crate) fn get() -> &'static Settings {
    LOADED.get_or_init(Settings::default)
}

pub(crate) fn mark_used(name: &'static str) {
    let _ = USED.lock().map(|mut used| used.push(name));
}

/// The setting `name`, if the user has set it and this command has used it.
pub(crate) fn used(name: &str) -> Option<Setting> {
    USED.lock().ok()?.contains(&name).then_some(())?;
    let mut settings = get().describe().into_iter();
    settings.find(|setting| setting.name == name && setting.origin != Origin::Default)
}

/// The flag's value, or else that of the setting `name`.
pub(crate) fn flag_or<'a, T>(
    flag: &'a Option<T>,
    name: &'static str,
    setting: &'a Option<T>,
) -> Option<&'a T> {
    flag.as_ref()
        .or_else(|| setting.as_ref().inspect(|_| mark_used(name)))
}

pub(crate) fn fill_in(job: &mut JobSpec) {
    get().fill_in(job).into_iter().for_each(mark_used);
}

pub(crate) fn is_simulated() -> bool {
    get().backend == BackendChoice::Sim
}
