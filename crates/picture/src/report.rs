//! Selects and folds what is shown of a plan. The text and SVG pictures both draw this.

use pinfold_placement::{Overview, Pattern};

use crate::gpus::Gpus;
use crate::numbers::NumberList;
use crate::table::Table;
use crate::words::{counted, join_abridged, name, ranks};

/// A plan of up to this many tasks has a table with a row for each.
const MAX_LISTED: usize = 64;
/// A larger plan has a table for each pattern of hosts. On a host with more tasks than this,
/// similar tasks share a row.
const MAX_LISTED_ON_A_HOST: usize = 16;
/// The most patterns that are drawn.
const MAX_PATTERNS: usize = 6;

pub(crate) struct Report<'a> {
    /// The table of all tasks, if there are at most [`MAX_LISTED`].
    pub(crate) listing: Option<Table>,
    pub(crate) sections: Vec<Section<'a>>,
    /// Sentences on the hosts that are not drawn: those of further patterns, and the unused ones.
    pub(crate) left_out: Vec<String>,
}

/// One pattern: a set of hosts that are filled alike.
pub(crate) struct Section<'a> {
    pub(crate) pattern: &'a Pattern<'a>,
    /// The heading that names the pattern's hosts; `None` for a plan on a single unnamed machine.
    pub(crate) hosts: Option<String>,
    /// Which ranks each host has, if there are several hosts and no `listing`.
    pub(crate) ranks: Option<String>,
    /// The tasks of the first host, if there is no `listing`.
    pub(crate) table: Option<Table>,
    /// A line for each model of GPU that the tasks have.
    pub(crate) models: Vec<String>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(overview: &'a Overview) -> Self {
        let named = !overview.hosts.is_localhost();
        let listed = tasks(&overview.patterns) <= MAX_LISTED;
        let section = |pattern: &'a Pattern| {
            let several = pattern.hosts.len() > 1;
            let each = counted(pattern.tasks.len(), "task");
            let first = host_name(overview, pattern.hosts[0]);
            let hosts = match several {
                true => format!(
                    "{}: {each} each, as on {first}",
                    host_list(overview, &pattern.hosts)
                ),
                false => format!("{first}: {each}"),
            };
            let ranks_of = |&host: &u32| {
                let own: NumberList = overview.ranks_on([host].into_iter()).flatten().collect();
                format!("{} has {}", host_name(overview, host), ranks(&own))
            };
            let devices = pattern.tasks.iter().flat_map(|task| &task.devices);
            Section {
                models: Gpus::new(pattern.topology).models(devices.map(|device| device.id())),
                pattern,
                hosts: named.then_some(hosts),
                ranks: (several && !listed).then(|| join_abridged(&pattern.hosts, "; ", ranks_of)),
                table: (!listed).then(|| Table::folded(pattern, MAX_LISTED_ON_A_HOST)),
            }
        };
        let (drawn, rest) = split(overview);
        let mut left_out = Vec::new();
        if !rest.is_empty() {
            left_out.push(format!(
                "Not drawn: {} on {}, in {}",
                counted(tasks(rest), "task"),
                counted(hosts(rest), "host"),
                counted(rest.len(), "more pattern")
            ));
        }
        if !overview.unused.is_empty() {
            left_out.push(format!(
                "No task on {}",
                host_list(overview, &overview.unused)
            ));
        }
        Self {
            listing: (listed && !drawn.is_empty()).then(|| Table::listing(overview, named)),
            sections: drawn.iter().map(section).collect(),
            left_out,
        }
    }
}

/// The patterns that are drawn, and the rest.
pub(crate) fn split<'a>(overview: &'a Overview) -> (&'a [Pattern<'a>], &'a [Pattern<'a>]) {
    overview
        .patterns
        .split_at(overview.patterns.len().min(MAX_PATTERNS))
}

pub(crate) fn hosts(patterns: &[Pattern]) -> usize {
    patterns.iter().map(|pattern| pattern.hosts.len()).sum()
}

pub(crate) fn tasks(patterns: &[Pattern]) -> usize {
    let on_all = |pattern: &Pattern| pattern.hosts.len() * pattern.tasks.len();
    patterns.iter().map(on_all).sum()
}

pub(crate) fn host_name(overview: &Overview, host: u32) -> String {
    name(&overview.hosts.list()[host as usize].name)
}

/// Hosts in Slurm's notation, such as `gpu[01-16],login (17 hosts)`.
pub(crate) fn host_list(overview: &Overview, hosts: &[u32]) -> String {
    let count = hosts.len();
    // For each run of consecutive names: the prefix, and the first and last number as written.
    let mut runs: Vec<(&str, &str, &str)> = Vec::new();
    for &host in hosts {
        let host = &overview.hosts.list()[host as usize];
        let prefix = host
            .name
            .trim_end_matches(|letter: char| letter.is_ascii_digit());
        let number = &host.name[prefix.len()..];
        match runs.last_mut() {
            Some((run_prefix, first, last))
                if *run_prefix == prefix && follows(number, last, first.len()) =>
            {
                *last = number;
            }
            _ => runs.push((prefix, number, number)),
        }
    }
    let list = join_abridged(&runs, ",", |&(prefix, first, last)| match first == last {
        true => name(&format!("{prefix}{first}")),
        false => format!("{}[{}-{}]", name(prefix), name(first), name(last)),
    });
    if count > 2 {
        format!("{list} ({count} hosts)")
    } else {
        list
    }
}

/// Whether `number` comes after `last` in a range whose numbers are padded to `width`.
fn follows(number: &str, last: &str, width: usize) -> bool {
    let next = last.parse::<u32>().map(|last| u64::from(last) + 1);
    next.is_ok_and(|next| {
        number.parse() == Ok(next) && number.len() == width.max(next.ilog10() as usize + 1)
    })
}
