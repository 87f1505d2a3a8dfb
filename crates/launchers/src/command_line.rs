//! Parsing that srun's and mpirun's command lines have in common.

use std::collections::BTreeMap;
use std::io;

use pinfold_placement::{Hosts, JobSpec};

use crate::{FlagError, LaunchRefusal};

/// Gives the text of a file that a flag names.
pub(crate) type ReadFile<'a> = &'a dyn Fn(&str) -> io::Result<String>;

/// Only srun's flags are read. The other two are recognised so that their lines can be refused.
const SLURM_COMMANDS: [&str; 3] = ["srun", "salloc", "sbatch"];
pub(crate) const MPI_COMMANDS: [&str; 5] = ["mpirun", "mpiexec", "prterun", "orterun", "oshrun"];
/// The prefixes of the variables through which a launcher takes flags.
const VARIABLE_PREFIXES: [&str; 6] = [
    "SLURM_",
    "SRUN_",
    "OMPI_MCA_rmaps",
    "OMPI_MCA_hwloc",
    "PRTE_MCA_rmaps",
    "PRTE_MCA_hwloc",
];

/// Splits a command line as a shell would. The launcher in it, if any, must be one of `names`.
/// Returns the assignments before the launcher, such as `SLURM_HINT=nomultithread`, and the words
/// after it.
pub(crate) fn split(line: &str, names: &[&str]) -> Result<(Vec<String>, Vec<String>), FlagError> {
    if line.contains("#SBATCH") {
        return Err(FlagError::Conflict(
            "#SBATCH lines describe the allocation: give the step's flags, and the allocation with --hosts",
        ));
    }
    let line = line
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace("\\\n", "")
        // Pasting a continued line can turn its newline into a space.
        .replace(" \\ ", " ")
        .replace('\u{a0}', " ");
    let mut words = shlex::split(&line).ok_or(FlagError::OpenQuote)?;
    let assignments = drop_launcher(&mut words, names)?;
    if words.iter().any(|word| word == ":") {
        return Err(FlagError::Unsupported(
            "a second program after ':'".to_owned(),
        ));
    }
    // A word processor turns hyphens into these dashes. Such a flag would otherwise be taken for
    // the program, and hide all later flags.
    let dashes = ['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}'];
    match words.iter().find(|word| word.starts_with(dashes)) {
        Some(word) => Err(FlagError::BadValue {
            flag: "the flags".to_owned(),
            value: word.clone(),
            expected: "written with plain hyphens",
        }),
        None => Ok((assignments, words)),
    }
}

/// Removes the words up to and including the launcher, and returns those of them that assign to a
/// launcher's variable.
fn drop_launcher(words: &mut Vec<String>, names: &[&str]) -> Result<Vec<String>, FlagError> {
    // `/usr/bin/mpirun.openmpi` is `mpirun`.
    let is_one_of = |word: &str, names: &[&str]| {
        let file = word.rsplit('/').next().unwrap_or_default();
        names.contains(&file.split('.').next().unwrap_or_default())
    };
    let mut before_flags = words.iter().take_while(|word| !word.starts_with('-'));
    let is_launcher = |word| is_one_of(word, &SLURM_COMMANDS) || is_one_of(word, &MPI_COMMANDS);
    let Some(launcher) = before_flags.position(|word| is_launcher(word.as_str())) else {
        return match &words[..] {
            [first, _, ..] if !first.starts_with('-') => Err(FlagError::Unknown(first.clone())),
            _ => Ok(Vec::new()),
        };
    };
    if !is_one_of(&words[launcher], names) {
        return Err(FlagError::Conflict("these are another launcher's flags"));
    }
    let is_assignment = |word: &String| {
        VARIABLE_PREFIXES
            .iter()
            .any(|start| word.starts_with(start))
    };
    Ok(words.drain(..=launcher).filter(is_assignment).collect())
}

/// The value that a table of keywords gives this word.
pub(crate) fn value_of<T: Copy>(table: &[(&str, T)], word: &str) -> Option<T> {
    let entry = table.iter().find(|(keyword, _)| *keyword == word);
    entry.map(|&(_, value)| value)
}

/// The first keyword that a table has for this value; empty if it has none.
pub(crate) fn keyword_of<T: PartialEq>(table: &[(&'static str, T)], value: &T) -> &'static str {
    let entry = table.iter().find(|(_, known)| known == value);
    entry.map_or("", |&(keyword, _)| keyword)
}

/// The next flag, or `None` once the program's name or the end of the line is reached.
pub(crate) fn next_flag<'a>(
    words: &mut impl Iterator<Item = &'a str>,
) -> Result<Option<&'a str>, FlagError> {
    match words.next() {
        Some(word) if word.starts_with(['$', '`']) && !word.contains('/') => {
            Err(FlagError::Unexpanded(word.to_owned()))
        }
        word => Ok(word.filter(|word| word.starts_with('-') && *word != "--")),
    }
}

/// The value of a flag, or a part of it.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    pub(crate) flag: &'a str,
    pub(crate) text: &'a str,
}

impl<'a> Value<'a> {
    pub(crate) fn part(self, text: &'a str) -> Self {
        Self { text, ..self }
    }

    pub(crate) fn keyword(self) -> String {
        self.text.trim().to_ascii_lowercase()
    }

    pub(crate) fn is_not(self, expected: &'static str) -> FlagError {
        FlagError::BadValue {
            flag: self.flag.to_owned(),
            value: self.text.to_owned(),
            expected,
        }
    }

    pub(crate) fn unsupported(self) -> FlagError {
        FlagError::Unsupported(format!("{} {}", self.flag, self.text).trim_end().to_owned())
    }

    pub(crate) fn number(self) -> Result<u32, FlagError> {
        match self.text.trim().parse::<u32>() {
            Ok(number) if number <= JobSpec::MAX_TASKS => Ok(number),
            Ok(_) => Err(self.is_not("within the limit of 4194304")),
            Err(_) => Err(self.is_not("a number")),
        }
    }

    pub(crate) fn positive(self) -> Result<u32, FlagError> {
        match self.number()? {
            0 => Err(self.is_not("a number above 0")),
            number => Ok(number),
        }
    }

    /// Reads and parses the file that this value names.
    pub(crate) fn file<T, E: ToString>(
        self,
        read: ReadFile,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, FlagError> {
        let failed = |reason| FlagError::File {
            path: self.text.to_owned(),
            reason,
        };
        let text = read(self.text).map_err(|error| failed(error.to_string()))?;
        parse(text.trim_start_matches('\u{feff}')).map_err(|error| failed(error.to_string()))
    }
}

/// Returns a function that finds a host's index by its name, or by a relative name such as `+n2`
/// for the third host. If there is only one host, `localhost` finds it too.
pub(crate) fn host_finder<'a>(
    hosts: Hosts<'a>,
) -> impl Fn(&str) -> Result<usize, LaunchRefusal> + 'a {
    let names = hosts.list().iter().map(|host| host.name.as_str());
    let indexes: BTreeMap<&str, usize> = names.zip(0..).collect();
    move |name| {
        let relative = || {
            let index = name.strip_prefix("+n")?.parse().ok()?;
            (index < indexes.len()).then_some(index)
        };
        let lone = || (indexes.len() == 1 && name == Hosts::LOCALHOST).then_some(0);
        indexes
            .get(name)
            .copied()
            .or_else(relative)
            .or_else(lone)
            .ok_or_else(|| LaunchRefusal::NoSuchHost(name.to_owned()))
    }
}
