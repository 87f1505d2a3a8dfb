//! Words a job's keys in the library's messages as the user gave them: as flags, or as settings.

use pinfold::job::{JobChange, KeyValue, Term};

use crate::settings;

pub(crate) fn spell(term: Term<'_>) -> Option<String> {
    match term {
        Term::Key(key) => Some(flag_or_setting(key)),
        Term::Changes(changes) => Some(Vec::from_iter(changes.iter().map(with_value)).join(" ")),
        Term::OpenMpPinning => Some("--openmp".to_owned()),
        _ => None,
    }
}

/// The long name of a key's flag: `whole_cores` is `whole-cores`, and `arenas.per` is `arena-per`.
pub(crate) fn flag_name(key: &str) -> String {
    let name = match key.split_once('.') {
        Some((table, "budget")) => table.to_owned(),
        Some((table, key)) => format!("{}-{key}", table.trim_end_matches('s')),
        None if key == "roles" => "role".to_owned(),
        None => key.to_owned(),
    };
    name.replace('_', "-")
}

fn flag_or_setting(key: &str) -> String {
    let flag = flag_name(key);
    match settings::used(&flag.replace('-', "_")) {
        Some(setting) => format!("{} (set in {})", setting.name, setting.origin),
        None => format!("--{flag}"),
    }
}

fn with_value(change: &JobChange) -> String {
    let flag = flag_name(change.key.as_str());
    match &change.value {
        KeyValue::Switch(true) => format!("--{flag}"),
        KeyValue::Switch(false) => format!("--no-{flag}"),
        KeyValue::Count(count) => format!("--{flag} {count}"),
        KeyValue::Text(text) => format!("--{flag} {text}"),
    }
}
