//! Runs the `pinfold` binary. The guest tests share this file.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

/// The binary, to be run from the repository root, with no `PINFOLD_*` variable of the caller's.
pub(crate) fn pinfold(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinfold"));
    command
        .args(args)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PINFOLD_") {
            command.env_remove(name);
        }
    }
    command
}

/// What a finished command left.
#[derive(Debug)]
pub(crate) struct Outcome {
    /// `None` if a signal ended it.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// Ways to run a command to its end.
pub(crate) trait Finish {
    fn outcome(&mut self) -> Outcome;

    /// Requires status 0, and gives standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let outcome = self.outcome();
        assert_eq!(
            outcome.status,
            Some(0),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        outcome.stdout
    }

    /// Requires `status`, and gives standard error.
    #[track_caller]
    fn fails(&mut self, status: i32) -> String {
        let outcome = self.outcome();
        assert_eq!(
            outcome.status,
            Some(status),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        outcome.stderr
    }
}

impl Finish for Command {
    fn outcome(&mut self) -> Outcome {
        let output = self.output().expect("the command starts");
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}
