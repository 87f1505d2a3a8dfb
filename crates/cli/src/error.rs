//! Why a command failed, and the exit status that says so.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The request is sound, but this machine cannot meet it.
    #[error(transparent)]
    Refused(Cause),
    /// The request, or something that it names, makes no sense.
    #[error(transparent)]
    Input(Cause),
    /// A file cannot be read, understood or written.
    #[error("{}", path.display())]
    File { path: PathBuf, source: Cause },
    /// The command line does not parse.
    #[error(transparent)]
    Usage(clap::Error),
    /// The program given to `run` or `exec` cannot be started.
    #[error("cannot run {}", program.display())]
    Program { program: PathBuf, source: io::Error },
}

impl Error {
    pub(crate) fn refused(cause: impl Into<Cause>) -> Self {
        Self::Refused(cause.into())
    }

    pub(crate) fn input(cause: impl Into<Cause>) -> Self {
        Self::Input(cause.into())
    }

    pub(crate) fn file(path: &Path, cause: impl Into<Cause>) -> Self {
        Self::File {
            path: path.to_owned(),
            source: cause.into(),
        }
    }

    /// A subcommand that wraps a command leaves the low statuses to it, as `env` does.
    pub(crate) fn status(&self, wraps_a_command: bool) -> u8 {
        match self {
            Self::Program { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Self::Program { .. } => 126,
            _ if wraps_a_command => 125,
            Self::Refused(_) => 1,
            Self::Input(_) | Self::File { .. } | Self::Usage(_) => 2,
        }
    }

    /// Prints the error and its causes to standard error.
    pub(crate) fn report(&self) {
        if let Self::Usage(usage) = self {
            let _ = usage.print();
            return;
        }
        note(with_causes(self));
    }
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

/// Lets `?` follow a write to [`Output`](crate::output::Output), whose errors say what failed.
/// For any other file, use [`Error::file`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::input(error)
    }
}

/// Tells the user something on standard error. Unlike `eprintln!`, it cannot panic, and it writes
/// once, so that the messages of several ranks do not mix.
pub(crate) fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("pinfold: {message}\n").as_bytes());
}
