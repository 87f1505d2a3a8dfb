//! How messages name a job's keys.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use pinfold_topo_model::wire::{Deserialize, Serialize};

/// A key of a job file, such as `whole_cores` or `arenas.budget`. It prints as a [`Term`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobKey(Cow<'static, str>);

impl JobKey {
    /// The key as it is written in a job file.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&'static str> for JobKey {
    fn from(key: &'static str) -> Self {
        Self(key.into())
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Term::Key(&self.0).fmt(f)
    }
}

/// A key of a job with a new value. It prints as a [`Term`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobChange {
    /// The key.
    pub key: JobKey,
    /// Its value.
    pub value: KeyValue,
}

impl JobChange {
    /// Sets `key` to `value`.
    pub fn new(key: &'static str, value: KeyValue) -> Self {
        let key = key.into();
        Self { key, value }
    }

    /// Sets `key` to the text of `value`.
    pub fn text(key: &'static str, value: impl fmt::Display) -> Self {
        Self::new(key, KeyValue::Text(value.to_string()))
    }
}

impl fmt::Display for JobChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Term::Changes(std::slice::from_ref(self)).fmt(f)
    }
}

/// The value of a key. It prints as in a job file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum KeyValue {
    /// On or off.
    Switch(bool),
    /// A number.
    Count(u32),
    /// A size, a location or a keyword.
    Text(String),
}

impl fmt::Display for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Switch(on) => on.fmt(f),
            Self::Count(count) => count.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

/// A part of a message that names an option.
///
/// It prints as in a job file. A program that has other names for options, such as flags, uses
/// [`with_spelling`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Term<'a> {
    /// A key of a job.
    Key(&'a str),
    /// Keys with values, to be set together.
    Changes(&'a [JobChange]),
    /// The option that makes OpenMP pin each thread.
    OpenMpPinning,
}

type Spelling = fn(Term<'_>) -> Option<String>;

thread_local! {
    // Thread-local, because `Display` cannot pass an argument down through errors that wrap ours.
    static SPELLING: Cell<Spelling> = const { Cell::new(|_| None) };
}

/// Runs `work`, and meanwhile lets `spell` word the [`Term`]s in every message that is formatted on
/// this thread. Where `spell` returns `None`, a term prints as usual. The rest of a message, such
/// as a name or a path, does not change.
///
/// ```
/// use pinfold::JobSpec;
/// use pinfold::job::{Term, with_spelling};
///
/// let error = JobSpec::tasks(0).validate().unwrap_err();
/// assert!(error.to_string().starts_with("`tasks` must be from 1"));
///
/// let in_yaml = |term: Term| match term {
///     Term::Key(key) => Some(format!("spec.{key}")),
///     _ => None,
/// };
/// assert!(with_spelling(in_yaml, || error.to_string()).starts_with("spec.tasks must be from 1"));
/// ```
pub fn with_spelling<T>(spell: fn(Term<'_>) -> Option<String>, work: impl FnOnce() -> T) -> T {
    struct Restore(Spelling);

    impl Drop for Restore {
        fn drop(&mut self) {
            SPELLING.set(self.0);
        }
    }

    let _outer = Restore(SPELLING.replace(spell));
    work()
}

impl fmt::Display for Term<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(text) = SPELLING.get()(*self) {
            return f.write_str(&text);
        }
        match self {
            Self::Key(key) => write!(f, "`{key}`"),
            Self::Changes(changes) => changes.iter().enumerate().try_for_each(|(index, change)| {
                let and = if index == 0 { "" } else { " and " };
                write!(f, "{and}`{} = {}`", change.key.0, change.value)
            }),
            Self::OpenMpPinning => f.write_str("OMP_PROC_BIND"),
        }
    }
}
