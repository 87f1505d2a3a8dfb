//! Replays a `console` block.

use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{Finish, pinfold, within};

/// A scratch directory that has the repository's `fixtures/`, so that commands can write files.
pub(super) struct Shell(TempDir);

impl Shell {
    pub(super) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
        symlink(fixtures, directory.path().join("fixtures")).unwrap();
        Self(directory)
    }

    /// Runs the `$ ` lines of `transcript` in one shell, and gives them with what they printed.
    pub(super) fn replay(&self, transcript: &str) -> String {
        // `prompt` keeps the last status, for `echo $?`.
        let mut script = String::from(
            r#"exec 2>&1; PATH=${1%/*}:$PATH; export LC_ALL=C
            prompt() { status=$?; printf '$ %s\n' "$1"; return $status; }
            "#,
        );
        let mut lines = transcript.lines();
        while let Some(first) = lines.find_map(|line| line.strip_prefix("$ ")) {
            let mut command = first.to_owned();
            while command.ends_with('\\') {
                command = format!("{command}\n{}", lines.next().unwrap());
            }
            script += &format!(
                "prompt {}\n{command}\n",
                shlex::try_quote(&command).unwrap()
            );
        }
        // The script ends before it would become the binary, which only lends its environment.
        let printed = within(&(script + "exit 0"), &pinfold(["help"]))
            .current_dir(&self.0)
            .succeeds();
        let lines = printed.lines().map(|line| format!("{}\n", line.trim_end()));
        lines.collect()
    }
}

#[test]
fn a_replay_has_both_streams_the_status_and_earlier_files() {
    let shell = Shell::new();
    shell.replay("$ pinfold cpus -t 'core:2 pu:2' core:1 >saved\n");
    assert_eq!(
        shell.replay("$ cat \\\n  saved\nstale\n$ echo \"it's\" >&2; false\n$ echo $?\n"),
        "$ cat \\\n  saved\n2-3\n$ echo \"it's\" >&2; false\nit's\n$ echo $?\n1\n"
    );
}
