//! Why a command failed, and the exit status that says so.

use std::io;
use std::path::Path;

use pinfold::strings::with_causes;

use crate::messages::{note, setting_origin};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The commands that exit with the status of the program that they run.
pub(crate) const WRAPPERS: [&str; 2] = ["run", "exec"];

/// The exit status of a failure. The man pages print these comments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumMessage, strum::VariantArray)]
pub(crate) enum Status {
    /// The request is valid, but the machine, the ledger or the kernel refuses it.
    /// For check and audit: they found a problem.
    Refused = 1,
    /// The command line, a setting or a file is not valid, or cannot be read or written.
    BadInput = 2,
    /// pinfold itself failed: a flag or a setting is not valid, or the job cannot be placed.
    WrapperFailed = 125,
    /// The program cannot be run.
    CannotRun = 126,
    /// The program was not found.
    NotFound = 127,
}

impl Status {
    /// The status as one of [`WRAPPERS`] gives it. Like `env`, they leave those below 125 to the
    /// program.
    pub(crate) fn of_wrapper(self) -> Self {
        match self {
            Self::Refused | Self::BadInput => Self::WrapperFailed,
            other => other,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) status: Status,
    pub(crate) message: String,
    /// The library's error, from which `--format json` takes the details.
    pub(crate) cause: Cause,
}

impl Error {
    fn new(status: Status, cause: Cause) -> Self {
        Self {
            status,
            message: with_causes(&*cause),
            cause,
        }
    }

    /// The request is valid, but this machine cannot meet it.
    pub(crate) fn refused(cause: impl Into<Cause>) -> Self {
        Self::new(Status::Refused, cause.into())
    }

    /// The request, or something that it names, is not valid.
    pub(crate) fn input(cause: impl Into<Cause>) -> Self {
        Self::new(Status::BadInput, cause.into())
    }

    /// A file cannot be read, parsed or written.
    pub(crate) fn file(path: &Path, cause: impl Into<Cause>) -> Self {
        Self::input(cause).prefixed(&path.display().to_string())
    }

    /// The program that was given to `run` or `exec` cannot be started.
    pub(crate) fn program(program: &Path, cause: io::Error) -> Self {
        let status = match cause.kind() {
            io::ErrorKind::NotFound => Status::NotFound,
            _ => Status::CannotRun,
        };
        Self::new(status, cause.into()).prefixed(&format!("cannot run {}", program.display()))
    }

    pub(crate) fn prefixed(mut self, context: &str) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Adds a line to the message, such as advice.
    pub(crate) fn hint(mut self, line: impl AsRef<str>) -> Self {
        self.message = format!("{}\n{}", self.message, line.as_ref());
        self
    }

    /// Adds a line for each of these settings that the command has used, to say where it was set.
    pub(crate) fn cite_settings(self, names: &[&str]) -> Self {
        let lines = names.iter().filter_map(|name| setting_origin(name));
        lines.fold(self, Self::hint)
    }

    /// Prints the error to standard error.
    pub(crate) fn report(&self) {
        match self.cause.downcast_ref::<clap::Error>() {
            Some(usage) => drop(usage.print()),
            None => note(&self.message),
        }
    }
}

/// Lets `?` follow a write to standard output, whose errors say what failed. For any other file,
/// use [`Error::file`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::input(error)
    }
}

impl From<clap::Error> for Error {
    fn from(usage: clap::Error) -> Self {
        // Only the first paragraph is the problem. The rest is the usage and a pointer to the help.
        let text = usage.to_string();
        let problem = text.split("\n\n").next().unwrap_or_default();
        Self {
            message: problem.trim_start_matches("error: ").trim_end().to_owned(),
            ..Self::input(usage)
        }
    }
}
