//! What the launchers' command lines have in common.

use std::collections::BTreeMap;
use std::io;

use pinfold_placement::{Hosts, JobSpec};

use crate::{FlagError, LaunchRefusal};

/// Gives the text of a file that a flag names.
pub(crate) type Read<'a> = &'a dyn Fn(&str) -> io::Result<String>;

const LAUNCHERS: [&str; 8] = [
    "srun", "salloc", "sbatch", "mpirun", "mpiexec", "prterun", "orterun", "oshrun",
];
/// Variables through which a launcher takes flags.
const SETTINGS: [&str; 6] = [
    "SLURM_",
    "SRUN_",
    "OMPI_MCA_rmaps",
    "OMPI_MCA_hwloc",
    "PRTE_MCA_rmaps",
    "PRTE_MCA_hwloc",
];

/// Splits a command line as a shell would, and drops all up to one of the launcher's `names`.
/// Of what it drops, it first gives the assignments to launchers' variables.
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
        // A line's end that was pasted as a blank.
        .replace(" \\ ", " ")
        .replace('\u{a0}', " ");
    let mut words = shlex::split(&line).ok_or(FlagError::OpenQuote)?;

    let program = |word: &str| {
        word.rsplit('/')
            .next()
            .and_then(|name| name.split('.').next())
            .unwrap_or_default()
            .to_owned()
    };
    let mut assignments = Vec::new();
    let mut before_flags = words.iter().take_while(|word| !word.starts_with('-'));
    if let Some(launcher) =
        before_flags.position(|word| LAUNCHERS.contains(&program(word).as_str()))
    {
        if !names.contains(&program(&words[launcher]).as_str()) {
            return Err(FlagError::Conflict("these are another launcher's flags"));
        }
        let prefix = words.drain(..=launcher);
        assignments
            .extend(prefix.filter(|word| SETTINGS.iter().any(|start| word.starts_with(start))));
    } else if let [first, _, ..] = &words[..]
        && !first.starts_with('-')
    {
        return Err(FlagError::Unknown(first.clone()));
    }
    if words.iter().any(|word| word == ":") {
        return Err(FlagError::Unsupported(
            "a second program after ':'".to_owned(),
        ));
    }
    // A dash that a word processor has changed would otherwise pass for the program.
    match words
        .iter()
        .find(|word| word.starts_with(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}', '\u{2212}']))
    {
        Some(word) => Err(FlagError::BadValue {
            flag: "the flags".to_owned(),
            value: word.clone(),
            expected: "written with plain hyphens",
        }),
        None => Ok((assignments, words)),
    }
}

/// The next flag, unless the program has come.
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
        let number = self
            .text
            .trim()
            .parse()
            .map_err(|_| self.is_not("a number"))?;
        if number > JobSpec::MAX_TASKS {
            Err(self.is_not("within the limit of 4194304"))
        } else {
            Ok(number)
        }
    }

    pub(crate) fn positive(self) -> Result<u32, FlagError> {
        match self.number()? {
            0 => Err(self.is_not("a number above 0")),
            number => Ok(number),
        }
    }

    /// Reads the file that it names, and parses that.
    pub(crate) fn file<T, E: ToString>(
        self,
        read: Read,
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

/// Finds hosts by name, or by `+n2` for the third. A lone host is also `localhost`.
pub(crate) fn host_finder<'a>(
    hosts: Hosts<'a>,
) -> impl Fn(&str) -> Result<usize, LaunchRefusal> + 'a {
    let indexes: BTreeMap<&str, usize> = hosts
        .list()
        .iter()
        .map(|host| host.name.as_str())
        .zip(0..)
        .collect();
    move |name| {
        let relative = || {
            name.strip_prefix("+n")?
                .parse()
                .ok()
                .filter(|&index| index < indexes.len())
        };
        let lone = || (indexes.len() == 1 && name == Hosts::LONE).then_some(0);
        indexes
            .get(name)
            .copied()
            .or_else(relative)
            .or_else(lone)
            .ok_or_else(|| LaunchRefusal::NoSuchHost(name.to_owned()))
    }
}
