//! Splits Slurm's configuration files, and the output of `scontrol show`, into keys and values.

use std::path::Path;

use pinfold_placement::Host;
use pinfold_topo_model::CpuSet;

use crate::FlagError;
use crate::command_line::ReadFile;

const MAX_FILES: usize = 256;
/// The most names that all lists of nodes may expand to together.
const MAX_NAMES: usize = 1 << 21;

/// A line with its continuations. It has at least one setting.
pub(super) struct Line {
    path: String,
    number: usize,
    pub(super) is_indented: bool,
    pub(super) settings: Vec<Setting>,
}

#[derive(Clone)]
pub(super) struct Setting {
    key: String,
    pub(super) value: String,
}

/// Reads the files of one site.
pub(super) struct Reader<'a> {
    read: ReadFile<'a>,
    /// What `%c` stands for in the name of an included file.
    cluster: String,
    files: usize,
    names: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(read: ReadFile<'a>) -> Self {
        Self {
            read,
            cluster: String::new(),
            files: 0,
            names: 0,
        }
    }

    /// The lines of a file and of those that it includes.
    pub(super) fn lines(&mut self, path: &str) -> Result<Vec<Line>, FlagError> {
        let mut lines = Vec::new();
        self.include(&mut vec![path.to_owned()], &mut lines)?;
        Ok(lines)
    }

    /// Reads the last of the `open` files, each of which includes the next.
    fn include(&mut self, open: &mut Vec<String>, lines: &mut Vec<Line>) -> Result<(), FlagError> {
        let path = open[open.len() - 1].clone();
        let text = (self.read)(&path).map_err(|error| FlagError::File {
            path: path.clone(),
            reason: error.to_string(),
        })?;
        let is_listing = text.contains("Configuration data as of");
        for (number, text) in logical_lines(text.trim_start_matches('\u{feff}')) {
            let line = Line {
                path: path.clone(),
                number,
                is_indented: text.starts_with(char::is_whitespace),
                settings: settings(&text),
            };
            let text = text.trim();
            let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            if word.eq_ignore_ascii_case("include") {
                let name = rest.trim().trim_matches('"').replace("%c", &self.cluster);
                let directory = Path::new(&open[0]).parent().unwrap_or(Path::new(""));
                let included = directory.join(name).to_string_lossy().into_owned();
                self.files += 1;
                if open.contains(&included) {
                    return Err(line.error(format!("{included} includes itself")));
                } else if self.files > MAX_FILES {
                    return Err(
                        line.error(format!("Include is past the limit of {MAX_FILES} files"))
                    );
                }
                open.push(included);
                self.include(open, lines)?;
                open.pop();
            } else if !line.settings.is_empty() {
                if let Some(cluster) = line.get("ClusterName") {
                    self.cluster = cluster.value.to_ascii_lowercase();
                }
                lines.push(line);
            } else if !(is_listing || text.is_empty() || is_heading(text)) {
                let start: String = text.chars().take(60).collect();
                return Err(line.error(format!("{start:?} is not KEY=VALUE")));
            }
        }
        Ok(())
    }

    /// The names that a list such as `node[01-16],login` stands for.
    pub(super) fn names(&mut self, list: &Setting) -> Result<Vec<String>, String> {
        let hosts =
            Host::parse_list(&list.value).map_err(|error| format!("{}: {error}", list.key))?;
        self.count_names(hosts.len())?;
        Ok(hosts.into_iter().map(|host| host.name).collect())
    }

    pub(super) fn count_names(&mut self, count: usize) -> Result<(), String> {
        self.names += count;
        if self.names > MAX_NAMES {
            return Err(format!(
                "the lists are past the limit of {MAX_NAMES} names in all"
            ));
        }
        Ok(())
    }
}

/// What `scontrol show config` prints between and after its settings.
fn is_heading(text: &str) -> bool {
    text.ends_with("Configuration:") || text.starts_with("Slurmctld(")
}

/// The lines without their comments, each with its number. A line that ends in a backslash is
/// joined with the next.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (line, number) in text.lines().zip(1..) {
        let mut marks = line.match_indices('#').map(|(at, _)| at);
        let comment = marks.find(|&at| !line[..at].ends_with('\\'));
        // `scontrol -o show node` has the kernel's `#1 SMP` in the middle of its line.
        let comment = comment.filter(|&at| !line[..at].contains(" OS="));
        let line = line[..comment.unwrap_or(line.len())].trim_end();
        let content = line.strip_suffix('\\').unwrap_or(line);
        match lines.last_mut().filter(|_| continues) {
            Some((_, so_far)) => so_far.push_str(content),
            None => lines.push((number, content.to_owned())),
        }
        continues = content.len() < line.len();
    }
    lines
}

/// The `KEY=VALUE` pairs of a line; none if it does not start with one. Other words are skipped,
/// such as `sec` in `MessageTimeout = 10 sec`.
fn settings(line: &str) -> Vec<Setting> {
    let mut settings = Vec::new();
    let mut rest = line.trim();
    while !rest.is_empty() {
        let end = rest.find(|letter: char| letter == '=' || letter.is_whitespace());
        let (key, after) = rest.split_at(end.unwrap_or(rest.len()));
        let Some(tail) = after.trim_start().strip_prefix('=') else {
            if settings.is_empty() {
                break;
            }
            rest = after.trim_start();
            continue;
        };
        let (mut value, mut next) = value(tail.trim_start());
        // In `Features= Gres=gpu:4`, the first key has no value.
        if !settings.is_empty() && after.starts_with("= ") && value.contains('=') {
            (value, next) = ("", tail);
        }
        settings.push(Setting {
            key: key.to_owned(),
            value: value.to_owned(),
        });
        rest = next.trim_start();
    }
    settings
}

/// Splits `text` into the value at its start and the rest. A space ends the value unless it follows
/// a comma.
fn value(text: &str) -> (&str, &str) {
    if let Some(quoted) = text.strip_prefix('"').and_then(|rest| rest.split_once('"')) {
        return quoted;
    }
    let mut after_comma = false;
    let end = text.find(|letter: char| {
        after_comma = letter == ',' || (after_comma && letter.is_whitespace());
        letter.is_whitespace() && !after_comma
    });
    text.split_at(end.unwrap_or(text.len()))
}

impl Line {
    /// The last setting with this key.
    pub(super) fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().rfind(|setting| setting.is(key))
    }

    pub(super) fn starts_with(&self, key: &str) -> bool {
        self.settings[0].is(key)
    }

    pub(super) fn error(&self, problem: String) -> FlagError {
        FlagError::File {
            path: self.path.clone(),
            reason: format!("line {}: {problem}", self.number),
        }
    }
}

impl Setting {
    pub(super) fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    /// The entries of its list, in lower case. scontrol prints an empty list as `(null)`.
    pub(super) fn words(&self) -> impl Iterator<Item = String> {
        let words = self.value.split(',').map(str::trim);
        words
            .filter(|word| !word.is_empty() && !word.starts_with("(null"))
            .map(str::to_ascii_lowercase)
    }

    pub(super) fn is_yes(&self) -> bool {
        self.words()
            .any(|word| matches!(word.as_str(), "yes" | "true" | "up" | "1"))
    }

    pub(super) fn number(&self) -> Result<u32, String> {
        self.value.parse().map_err(|_| self.is_not("a number"))
    }

    /// A list of Slurm's own numbers for CPUs or cores, such as `0-3,8`.
    pub(super) fn indexes(&self) -> Result<CpuSet, String> {
        let list = self.value.trim_matches(['[', ']']);
        list.parse()
            .map_err(|_| self.is_not("a list such as 0-3,8"))
    }

    pub(super) fn is_not(&self, expected: &str) -> String {
        format!("{}: {:?} is not {expected}", self.key, self.value)
    }

    /// `KEY=ENTRY` for a message about an unsupported setting. `ENTRY` is `word` as the file spells
    /// it, or the whole value if that has no such entry.
    pub(super) fn unsupported(&self, word: &str) -> String {
        let mut entries = self.value.split(',').map(str::trim);
        let entry = entries.find(|entry| entry.eq_ignore_ascii_case(word));
        let value = entry.unwrap_or(&self.value).escape_debug();
        format!("{}={value}", self.key)
    }
}
