//! Whether MPICH's `mpiexec` starts several programs. No variable says so, but its arguments do.

use std::io::ErrorKind;
use std::path::Path;

use pinfold_backend::Pid;
use pinfold_placement::ByteSize;

use super::process;
use crate::read_text;

const MAX_CONFIG_FILE: ByteSize = ByteSize::mib(16);

/// False if the process is not an `mpiexec`.
pub(super) fn starts_several_programs(mpiexec: Pid) -> bool {
    let directory = format!("/proc/{mpiexec}/cwd");
    command_has_several_programs(&process::read(mpiexec, "cmdline"), Path::new(&directory))
}

/// `command` has a NUL after each word, and runs in `directory`.
fn command_has_several_programs(command: &str, directory: &Path) -> bool {
    let mut words = command.split('\0');
    let program = words.next().and_then(|path| path.rsplit('/').next());
    let is_mpiexec = |name: &str| name.starts_with("mpiexec") || name.starts_with("mpirun");
    let is_flag = |word: &&str| ["-configfile", "--configfile"].contains(word);
    let file = words.clone().skip_while(|word| !is_flag(word)).nth(1);
    program.is_some_and(is_mpiexec)
        && (words.any(|word| word == ":")
            || file.is_some_and(|file| config_file_has_several_programs(&directory.join(file))))
}

/// A `-configfile` has one program on each line, or several with ` : ` between them.
fn config_file_has_several_programs(path: &Path) -> bool {
    // `mpiexec` has drained a pipe, and reading it again could block.
    if !path.is_file() {
        return false;
    }
    match read_text(path, MAX_CONFIG_FILE) {
        Ok(text) => {
            let lines = text.lines().filter_map(|line| line.split('#').next());
            let programs = lines.flat_map(|line| line.split(" : "));
            programs.filter(|words| !words.trim().is_empty()).count() > 1
        }
        // The command line of one program cannot be that long.
        Err(error) => error.kind() == ErrorKind::FileTooLarge,
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    fn has_several(command: &str, directory: &Path) -> bool {
        command_has_several_programs(&command.replace(' ', "\0"), directory)
    }

    #[test]
    fn only_a_colon_among_mpiexecs_arguments_separates_programs() {
        for (command, several) in [
            ("/opt/bin/mpiexec.hydra -n 1 a : -n 2 b", true),
            ("mpirun -n 2 a --host=h:2", false),
            ("sh -c : a", false),
            ("mpiexec -configfile", false),
            ("", false),
        ] {
            assert_eq!(has_several(command, Path::new("")), several, "{command}");
        }
    }

    #[test]
    fn a_config_file_counts_its_programs_however_it_was_saved() {
        let directory = tempfile::tempdir().unwrap();
        for (text, several) in [
            ("# a : b\n\n-n 2 a # c : d\n", false),
            ("-n 1 a\n-n 2 b\n", true),
            ("-n 1 a : -n 2 b", true),
        ] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let latin1 = [b"# caf\xe9\n", text.as_bytes()].concat();
            for bytes in [text.into(), windows.into_bytes(), utf16, latin1] {
                fs::write(directory.path().join("job"), &bytes).unwrap();
                for command in ["mpiexec -configfile job", "mpirun -l --configfile job"] {
                    assert_eq!(has_several(command, directory.path()), several, "{bytes:?}");
                }
            }
        }
    }

    #[test]
    fn a_config_file_past_the_limit_counts_as_several_and_a_missing_one_does_not() {
        let directory = tempfile::tempdir().unwrap();
        let has_several = || has_several("mpiexec -configfile job", directory.path());
        assert!(!has_several());
        let file = File::create(directory.path().join("job")).unwrap();
        file.set_len(MAX_CONFIG_FILE.0 + 1).unwrap();
        assert!(has_several());
    }
}
