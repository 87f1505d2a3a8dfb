//! Variables whose value differs from task to task.

use std::fmt::{self, Write};
use std::str::FromStr;

use pinfold_placement::{DeviceClass, Task};
use pinfold_topo_model::{ErrorKind, Topology};

use crate::runtime::gpu_indexes;
use crate::variables::{comma_list, device_ids};

/// The placeholders, in the order of [`Placeholders`]: three numbers, and then three lists.
const NAMES: [&str; 6] = ["rank", "local_rank", "tasks", "cpus", "nodes", "gpus"];

/// `NAME=VALUE`, where the value may hold `{rank}`, `{local_rank}`, `{tasks}`, `{cpus}`, `{nodes}`
/// and `{gpus}`.
///
/// The first three can have a number added, as in `{rank+8000}`. `{{rank}}` is the text `{rank}`.
/// Braces around anything but a word, as in JSON, are text too.
///
/// ```
/// use pinfold::launchers::Template;
/// use pinfold::{JobSpec, Topology, plan};
/// use pinfold_launchers::Placeholders;
///
/// let machine = Topology::from_synthetic("core:4 pu:1")?;
/// let plan = plan(&machine, &JobSpec::tasks(2))?;
/// let template: Template = "FLAGS=--port {rank+8000} --cpus {cpus}".parse()?;
/// let value = template.value(&Placeholders::new(&machine, &plan.tasks[1], 2));
/// assert_eq!((template.name(), &*value), ("FLAGS", "--port 8001 --cpus 2-3"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    text: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    /// An index into `Placeholders::numbers`, and the number to add.
    Number(usize, u32),
    /// An index into `Placeholders::lists`.
    List(usize),
}

/// Text that is not a [`Template`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TemplateError {
    /// The text does not start with a variable's name and an equals sign.
    #[error("it must be NAME=VALUE, with a name of letters, digits and underscores")]
    NoName,
    /// The value has a NUL character, which no variable can hold.
    #[error("a variable cannot hold a NUL character")]
    Nul,
    /// A word in braces is no placeholder.
    #[error(
        "{{{0}}} is none of {{rank}}, {{local_rank}}, {{tasks}}, {{cpus}}, {{nodes}}, {{gpus}} or a sum such as {{rank+8000}}; write {{{{{0}}}}} to keep it as text"
    )]
    Unknown(String),
}

impl TemplateError {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// What a [`Template`]'s placeholders stand for in one task.
#[derive(Clone, Debug)]
pub struct Placeholders {
    numbers: [u32; 3],
    lists: [String; 3],
}

impl Placeholders {
    /// The values for one task of a job with `tasks` tasks. `{gpus}` lists its GPUs'
    /// [`gpu_indexes`].
    pub fn new(topology: &Topology, task: &Task, tasks: u32) -> Self {
        let (indexes, gpus) = (gpu_indexes(topology), device_ids(task, DeviceClass::Gpu));
        let cpus = task.cpus.as_ref().unwrap_or(topology.inherited_cpus());
        let gpus = comma_list(gpus.iter().filter_map(|gpu| indexes.get(gpu)));
        Self {
            numbers: [task.rank, task.local_rank, tasks],
            lists: [cpus.to_string(), task.memory.nodes.to_string(), gpus],
        }
    }
}

impl Template {
    /// The variable that it sets.
    pub fn name(&self) -> &str {
        self.text.split('=').next().unwrap_or_default()
    }

    /// Its value in one task.
    pub fn value(&self, task: &Placeholders) -> String {
        let mut value = String::new();
        for part in &self.parts {
            let _ = match *part {
                Part::Text(ref text) => value.write_str(text),
                Part::List(index) => value.write_str(&task.lists[index]),
                Part::Number(index, added) => {
                    let sum = u64::from(task.numbers[index]) + u64::from(added);
                    write!(value, "{sum}")
                }
            };
        }
        value
    }
}

impl FromStr for Template {
    type Err = TemplateError;

    fn from_str(text: &str) -> Result<Self, TemplateError> {
        let is_name = |name: &str| starts_like_a_name(name) && name.chars().all(is_name_character);
        let assignment = text.split_once('=').filter(|(name, _)| is_name(name));
        let (_, mut rest) = assignment.ok_or(TemplateError::NoName)?;
        if rest.contains('\0') {
            return Err(TemplateError::Nul);
        }
        let mut parts = Vec::new();
        while let Some((before, after)) = rest.split_once('{') {
            parts.push(Part::Text(before.to_owned()));
            let doubled = after.strip_prefix('{').and_then(word_and_brace);
            let doubled = doubled.and_then(|(word, after)| Some((word, after.strip_prefix('}')?)));
            let part;
            (part, rest) = match (doubled, word_and_brace(after)) {
                (Some((word, after)), _) => (Part::Text(format!("{{{word}}}")), after),
                (None, Some((word, after))) => {
                    let unknown = || TemplateError::Unknown(word.to_owned());
                    (placeholder(word).ok_or_else(unknown)?, after)
                }
                (None, None) => (Part::Text("{".to_owned()), after),
            };
            parts.push(part);
        }
        parts.push(Part::Text(rest.to_owned()));
        let text = text.to_owned();
        Ok(Self { text, parts })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

fn is_name_character(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn starts_like_a_name(text: &str) -> bool {
    text.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_')
}

/// Splits `rank+1} more` at its brace, if what comes before may be meant as a placeholder.
fn word_and_brace(text: &str) -> Option<(&str, &str)> {
    // `{rank:02}` is meant as a placeholder with a format, and `{a:1}` is not.
    let has_format = (NAMES.iter()).any(|name| {
        text.strip_prefix(name)
            .is_some_and(|rest| rest.starts_with([':', '+']))
    });
    let others = if has_format { "+-* :<>" } else { "+-* " };
    let end = text.find(|letter| !is_name_character(letter) && !others.contains(letter))?;
    let (word, rest) = (&text[..end], text[end..].strip_prefix('}')?);
    word.contains(|letter: char| letter.is_ascii_alphabetic())
        .then_some((word, rest))
}

fn placeholder(word: &str) -> Option<Part> {
    let index = |name: &str| NAMES.iter().position(|known| *known == name.trim());
    let sum = |name, added: &str| {
        let index = index(name).filter(|&index| index < 3)?;
        Some(Part::Number(index, added.trim().parse().ok()?))
    };
    match word.split_once('+') {
        Some((left, right)) => sum(left, right).or_else(|| sum(right, left)),
        None => sum(word, "0").or_else(|| Some(Part::List(index(word)? - 3))),
    }
}
