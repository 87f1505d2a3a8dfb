//! Runs the `pinfold` binary. The guest tests share this file.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// The binary, to be run from the repository root, with none of the caller's settings or its
/// GPU and Slurm variables, and with a ledger of its own.
pub(crate) fn pinfold(args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinfold"));
    command
        .args(args)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        let prefixes = ["PINFOLD_", "CUDA_", "ROCR_", "HIP_", "ZE_", "SLURM"];
        if prefixes
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            command.env_remove(name);
        }
    }
    static COMMANDS: AtomicU32 = AtomicU32::new(0);
    let number = COMMANDS.fetch_add(1, Ordering::Relaxed);
    let own = format!(
        "{}/commands/{}-{number}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let _ = std::fs::remove_dir_all(&own);
    command
        .env("PINFOLD_LEDGER", format!("{own}/ledger.json"))
        .env("PINFOLD_SYSTEM_CONFIG", format!("{own}/config.toml"))
        .env("XDG_CONFIG_HOME", own);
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

/// `command`, started by a shell that runs `setup` and then becomes it.
pub(crate) fn within(setup: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("{setup}\nexec \"$@\""), "sh"])
        .stdin(Stdio::null());
    shell.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}

/// A command in the background, killed when this is dropped.
pub(crate) struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .spawn()
            .expect("the command starts");
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self { child, stdout }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for its next `count` lines.
    #[track_caller]
    pub(crate) fn lines(&mut self, count: usize) -> Vec<String> {
        let lines: Vec<_> = (&mut self.stdout)
            .lines()
            .take(count)
            .map(Result::unwrap)
            .collect();
        assert_eq!(lines.len(), count, "the output ended after {lines:?}");
        lines
    }

    /// Waits for its end, and gives the rest of its output.
    pub(crate) fn finish(mut self) -> (ExitStatus, String) {
        let rest = std::io::read_to_string(&mut self.stdout).unwrap();
        (self.child.wait().unwrap(), rest)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Sends a signal, named as `TERM` is, to a process that the test started.
#[track_caller]
pub(crate) fn send(signal: &str, pid: impl Display) {
    Command::new("sh")
        .args(["-c", &format!("kill -{signal} {pid}")])
        .succeeds();
}

/// False for a zombie too.
pub(crate) fn is_alive(pid: impl Display) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Waits for `condition`, and fails after a time that only a hang can reach.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "waited in vain until {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}
