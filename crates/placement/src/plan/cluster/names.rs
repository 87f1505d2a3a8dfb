//! Reads lists of hosts and hostfiles.

use std::collections::BTreeMap;

use super::{Cluster, ClusterError, Host};

const LONGEST_NAME: usize = 255;

impl Host {
    /// Reads host names in Slurm's notation, separated by commas or spaces: `gpu[01-16,20],login`.
    /// `name:4` gives a host four slots. A repeated name is returned each time.
    ///
    /// # Errors
    /// On bad syntax, or past [`Cluster::MAX_HOSTS`].
    pub fn parse_list(text: &str) -> Result<Vec<Self>, ClusterError> {
        let mut hosts = Vec::new();
        let mut bracketed = false;
        let separates = |letter: char| {
            bracketed = letter == '[' || (bracketed && letter != ']');
            !bracketed && (letter == ',' || letter.is_whitespace())
        };
        for entry in text.split(separates).filter(|entry| !entry.is_empty()) {
            let (pattern, slots) = match entry.split_once(':') {
                Some((pattern, slots)) => (pattern, Some(number(slots)?)),
                None => (entry, None),
            };
            if is_count(pattern) {
                return Err(malformed(
                    pattern,
                    "a host's name; NAME:N gives a host N slots",
                ));
            }
            let names = expand(pattern, Cluster::MAX_HOSTS as usize - hosts.len())?;
            hosts.extend(names.into_iter().map(|name| Self {
                slots,
                ..Self::new(name)
            }));
        }
        Ok(hosts)
    }

    /// Reads a hostfile. A line holds a [list](Self::parse_list) with commas, and then any of
    /// `slots=N` or just `N`, `machine=INDEX` and labels such as `rack=r1`; `#` starts a comment.
    /// Repeated names are [merged](Self::merge).
    ///
    /// # Errors
    /// On bad syntax, on lines that contradict each other, or past [`Cluster::MAX_HOSTS`].
    pub fn parse_file(text: &str) -> Result<Vec<Self>, ClusterError> {
        let mut hosts = Vec::new();
        let mut seen = BTreeMap::new();
        for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let compact = remove_padding(line);
            let mut words = compact.split_whitespace();
            let Some(list) = words.next() else {
                continue;
            };
            if list.contains('=') || is_count(list) {
                return Err(malformed(line, "a line that starts with a host's name"));
            }
            let settings = settings(line, words)?;
            for mut host in Self::parse_list(list)? {
                for (key, value) in &settings {
                    let agrees = match key.as_str() {
                        "slots" => host.slots.replace(number(value)?).is_none(),
                        "machine" | "rack" | "cluster" => {
                            let subject = (host.name.clone(), key.clone());
                            seen.entry(subject).or_insert_with(|| value.clone()) == value
                        }
                        _ => true,
                    };
                    if !agrees {
                        return Err(malformed(
                            line,
                            "in keeping with what is said of the host before",
                        ));
                    }
                    match key.as_str() {
                        "slots" => {}
                        "machine" => host.machine = number(value)? as usize,
                        _ => _ = host.labels.insert(key.clone(), value.clone()),
                    }
                }
                // As in Open MPI, `max_slots` is the default for `slots`.
                if let (None, Some(most)) = (host.slots, host.labels.get("max_slots")) {
                    host.slots = Some(number(most)?);
                }
                hosts.push(host);
            }
            if hosts.len() > Cluster::MAX_HOSTS as usize {
                return Err(ClusterError::TooManyHosts);
            }
        }
        Ok(Self::merge(hosts))
    }

    /// Merges hosts with the same name, as launchers do. Each mention adds its slots, or one slot
    /// if it gives no number.
    pub fn merge(hosts: Vec<Self>) -> Vec<Self> {
        let mut places = BTreeMap::new();
        let mut merged: Vec<Self> = Vec::new();
        for mut host in hosts {
            let place = *places.entry(host.name.clone()).or_insert(merged.len());
            match merged.get_mut(place) {
                Some(first) => {
                    first.slots = Some(
                        first
                            .slots
                            .unwrap_or(1)
                            .saturating_add(host.slots.unwrap_or(1)),
                    );
                    first.machine = first.machine.max(host.machine);
                    first.labels.append(&mut host.labels);
                }
                None => merged.push(host),
            }
        }
        merged
    }
}

/// A line without the white space around its commas and equals signs.
fn remove_padding(line: &str) -> String {
    let around = |text: &str, mark| Vec::from_iter(text.split(mark).map(str::trim)).join(mark);
    around(&around(line, "="), ",")
}

/// The keys and values after a line's hosts. Any other word is an error, because it is more likely
/// a queue or an address from some table than another host.
fn settings<'a>(
    line: &str,
    words: impl Iterator<Item = &'a str>,
) -> Result<Vec<(String, String)>, ClusterError> {
    let setting = |word: &str| {
        let (key, value) = match word.split_once('=') {
            Some((key, value)) if !value.is_empty() && !value.contains('=') => (key, value),
            None if is_count(word) => ("slots", word),
            _ => {
                let expected = "like `HOST slots=N rack=NAME`; commas or lines separate hosts";
                return Err(malformed(line, expected));
            }
        };
        let key = key.to_ascii_lowercase().replace('-', "_");
        let is_typo_of = |known: &&str| strsim::damerau_levenshtein(&key, known) == 1;
        let key = match key.as_str() {
            "slot" | "cpu" | "cpus" | "count" | "np" => "slots",
            "slots_max" => "max_slots",
            _ if ["slots", "machine", "rack", "cluster"]
                .iter()
                .any(is_typo_of) =>
            {
                return Err(malformed(word, "slots=, machine=, rack= or cluster="));
            }
            key => key,
        };
        Ok((key.to_owned(), value.to_owned()))
    };
    words.map(setting).collect()
}

fn is_count(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Expands a pattern such as `rack[1-2]n[01-04]`. Fails if that gives more than `limit` names.
fn expand(pattern: &str, limit: usize) -> Result<Vec<String>, ClusterError> {
    let bad = || malformed(pattern, "a host's name such as node01 or node[01-16]");
    let plain = |text: &str| {
        text.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.@+".contains(&byte))
    };
    if pattern.is_empty() || pattern.starts_with('-') {
        return Err(bad());
    }
    let mut names = vec![String::new()];
    let mut rest = pattern;
    loop {
        let (stem, after) = rest
            .split_once('[')
            .map_or((rest, None), |(stem, after)| (stem, Some(after)));
        if !plain(stem)
            || names
                .iter()
                .any(|name| name.len() + stem.len() > LONGEST_NAME)
        {
            return Err(bad());
        }
        names.iter_mut().for_each(|name| name.push_str(stem));
        let Some(after) = after else {
            return if names.len() > limit {
                Err(ClusterError::TooManyHosts)
            } else {
                Ok(names)
            };
        };
        let ranges;
        (ranges, rest) = after.split_once(']').ok_or_else(bad)?;

        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (from, to) = range.split_once('-').unwrap_or((range, range));
            let (first, last, width) = (number(from)?, number(to)?, from.len());
            if first > last || width > LONGEST_NAME {
                return Err(bad());
            }
            if (numbers.len() as u64 + u64::from(last - first) + 1) * names.len() as u64
                > limit as u64
            {
                return Err(ClusterError::TooManyHosts);
            }
            numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")))
            .collect();
    }
}

fn number(text: &str) -> Result<u32, ClusterError> {
    text.parse().map_err(|_| malformed(text, "a number"))
}

fn malformed(text: &str, expected: &'static str) -> ClusterError {
    ClusterError::Malformed {
        text: text.to_owned(),
        expected,
    }
}
