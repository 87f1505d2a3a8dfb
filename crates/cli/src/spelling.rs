//! Words a job's keys in the library's messages as the user gave them: as flags, as keys of a job
//! file, or as settings.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use pinfold::JobSpec;
use pinfold::job::{JobChange, KeyValue, Term};
use serde_json::Value;

use crate::settings;

/// This invocation's job file, if it has one.
static JOB_FILE: OnceLock<JobFile> = OnceLock::new();

struct JobFile {
    path: PathBuf,
    /// Its job, which has only the keys that the file sets.
    job: Value,
    /// The flags that were given beside it, and so override it.
    flags: Vec<&'static str>,
}

impl JobFile {
    fn sets(&self, key: &str) -> bool {
        let value = key
            .split('.')
            .try_fold(&self.job, |table, key| table.get(key));
        value.is_some() && !self.flags.contains(&&*flag_name(key))
    }
}

/// Makes later messages cite `path` for each key of `job` that none of `flags` overrides.
pub(crate) fn cite_job_file(path: &Path, job: &JobSpec, flags: Vec<&'static str>) {
    JOB_FILE.get_or_init(|| JobFile {
        path: path.to_owned(),
        job: serde_json::to_value(job).unwrap_or_default(),
        flags,
    });
}

pub(crate) fn spell(term: Term<'_>) -> Option<String> {
    match term {
        Term::Key(key) => Some(as_given(key)),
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

fn as_given(key: &str) -> String {
    if let Some(file) = JOB_FILE.get().filter(|file| file.sets(key)) {
        return format!("{key} (set in {})", file.path.display());
    }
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
