//! hwloc's synthetic descriptions, such as `pack:2 numa:2 core:8 pu:2`.

use std::cmp::Reverse;
use std::ops::Range;

use crate::read::content;
use crate::{
    CpuId, CpuSet, Description, Domain, Id, Level, Node, NodeId, ReadError, Topology, limits,
};

impl Topology {
    /// Builds a regular machine from one of hwloc's synthetic descriptions.
    ///
    /// Each `TYPE:COUNT` divides the level before it, and the last is `pu`. `[numa]` attaches a
    /// node to each object of the level before it. In parentheses, `memory=` sizes a node, `size=`
    /// a cache, and `indexes=` gives OS ids. Sizes that are not given are unknown. `#` starts a
    /// comment.
    ///
    /// ```
    /// use pinfold::{Level, Topology};
    ///
    /// let xeon = Topology::from_synthetic("pack:2 [numa(memory=64GiB)] core:4 pu:2(indexes=core:pack)")?;
    /// assert_eq!(xeon.domains(Level::Core)[1].cpus.to_string(), "1,9");
    /// assert_eq!(xeon.nodes()[1].bytes, Some(64 << 30));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the text is not such a description, or is past the limits. The error quotes the word.
    pub fn from_synthetic(text: &str) -> Result<Self, ReadError> {
        let text = Vec::from_iter(uncommented(content(text)?)).join(" ");
        // Attributes belong to the level before them, even after a space.
        let text = Vec::from_iter(text.split('(').map(str::trim_end)).join("(");
        Ok(Self::new(describe(&tiers(&text.to_ascii_lowercase())?)?)?)
    }
}

fn uncommented(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\n', '\r']);
    lines.filter_map(|line| line.split('#').next())
}

/// Whether `text` was meant as a synthetic description: it has a word such as `core:8`, starts with
/// a count or a bracket, or is empty.
pub(crate) fn looks_synthetic(text: &str) -> bool {
    let words = || uncommented(text).flat_map(str::split_whitespace);
    let is_count = |word: &str| {
        let count = word.split(['(', '[']).next().unwrap_or_default();
        !count.is_empty() && count.bytes().all(|byte| byte.is_ascii_digit())
    };
    let typed = |word: &str| {
        word.split_once(':').is_some_and(|(name, count)| {
            count.starts_with(|c: char| c.is_ascii_digit())
                && level_named(&name.to_ascii_lowercase()).is_some()
        })
    };
    let starts_description = |word: &str| is_count(word) || word.starts_with(['(', '[']);
    words().next().is_none_or(starts_description) || words().any(typed)
}

/// One word of a description: a level, or the nodes attached to one.
struct Tier<'a> {
    word: &'a str,
    /// `None` for groups, instruction caches and the like, which add no domain.
    level: Option<Level>,
    /// How many such objects the whole machine has.
    width: usize,
    bytes: Option<u64>,
    indexes: Option<&'a str>,
}

impl<'a> Tier<'a> {
    fn error(&self, reason: impl std::fmt::Display) -> ReadError {
        error(self.word, reason)
    }

    /// The range of threads below each of its objects, on a machine with `threads` in all.
    fn spans(&self, threads: usize) -> impl Iterator<Item = Range<usize>> {
        let each = threads / self.width;
        (0..self.width).map(move |index| index * each..(index + 1) * each)
    }

    /// Reads the text in parentheses, such as `memory=64gib indexes=0,2`.
    fn read_attributes(&mut self, attributes: &'a str) -> Result<(), ReadError> {
        let has_memory = self.level == Some(Level::Numa) || self.word.starts_with('(');
        for attribute in attributes.split_whitespace() {
            match attribute.split_once('=') {
                Some(("memory", _)) if !has_memory => {
                    return Err(self.error("only a node has memory: add [numa(memory=...)]"));
                }
                Some(("memory" | "size", size)) => {
                    let malformed = || self.error("the size is not one such as 32MiB");
                    self.bytes = Some(parse_size(size).ok_or_else(malformed)?);
                }
                Some(("indexes", indexes)) => self.indexes = Some(indexes),
                Some(("memorysidecachesize", _)) => {}
                _ => return Err(self.error("the attributes are memory=, size= and indexes=")),
            }
        }
        Ok(())
    }
}

fn error(word: &str, reason: impl std::fmt::Display) -> ReadError {
    ReadError::invalid(format!("{word:.60}").escape_debug(), reason)
}

/// Splits at white space outside brackets, and around `[...]`.
fn words(mut text: &str) -> Result<Vec<&str>, ReadError> {
    let mut words = Vec::new();
    loop {
        text = text.trim_start();
        let end = match text.find(|c: char| c.is_whitespace() || "([".contains(c)) {
            _ if text.is_empty() => return Ok(words),
            Some(0) if text.starts_with('[') => text.find(']').map(|end| end + 1),
            Some(open) if text[open..].starts_with('(') => {
                text[open..].find(')').map(|end| open + end + 1)
            }
            end => Some(end.unwrap_or(text.len())),
        };
        let (word, rest) =
            text.split_at(end.ok_or_else(|| error(text, "a bracket is not closed"))?);
        if words.len() == limits::DEPTH {
            return Err(ReadError::too_large(
                "the description",
                limits::DEPTH,
                "levels",
            ));
        }
        words.push(word);
        text = rest;
    }
}

/// The types that hwloc assumes for `count` bare numbers, as in `2 4 2`, in reverse order.
fn default_types(count: usize, attached: bool) -> Vec<&'static str> {
    const BY_PRIORITY: [&str; 8] = ["pu", "numa", "pack", "core", "l2", "l1", "l3", "l1i"];
    const BY_SIZE: [&str; 8] = ["pu", "core", "l1i", "l1", "l2", "l3", "numa", "pack"];
    let wanted = BY_PRIORITY
        .into_iter()
        .filter(|&name| name != "numa" || !attached);
    let wanted: Vec<_> = wanted.take(count).collect();
    let mut types: Vec<_> = BY_SIZE
        .into_iter()
        .filter(|name| wanted.contains(name))
        .collect();
    types.resize(count, "group");
    types
}

/// `None` for an unknown type, and `Some(None)` for a type of hwloc's that is no [`Level`].
fn level_named(name: &str) -> Option<Option<Level>> {
    let stem = name.trim_end_matches("cache");
    match stem {
        "l1i" | "l2i" | "l3i" | "l4" | "l5" | "tile" | "module" => Some(None),
        "l1u" => Some(Some(Level::L1)),
        "l2d" | "l2u" => Some(Some(Level::L2)),
        "l3d" | "l3u" => Some(Some(Level::L3)),
        _ if stem.trim_end_matches(|c: char| c.is_ascii_digit()) == "group" => Some(None),
        _ => name.parse().ok().map(Some),
    }
}

fn is_bare_count(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
}

/// The types of the bare counts in `words`, from the last to the first. Either every level is a
/// bare count or only the last one is; for any other mix there are none.
fn types_of_bare_counts(words: &[&str], has_attached_nodes: bool) -> Vec<&'static str> {
    let bare = words.iter().filter(|word| is_bare_count(word)).count();
    let levels = words.iter().filter(|word| !word.starts_with(['[', '(']));
    if bare == levels.count() {
        default_types(bare, has_attached_nodes)
    } else if bare == 1 && words.last().is_some_and(|word| is_bare_count(word)) {
        vec!["pu"]
    } else {
        Vec::new()
    }
}

fn tiers(text: &str) -> Result<Vec<Tier<'_>>, ReadError> {
    let words = words(text)?;
    let mut implied = types_of_bare_counts(&words, text.contains('['));
    let mut tiers: Vec<Tier<'_>> = Vec::new();
    let mut width = 1usize;
    for word in words {
        let inner = word.trim_start_matches('[').trim_end_matches(']').trim();
        let (head, attributes) = inner.split_once('(').unwrap_or((inner, ""));
        let (name, count) = match head.split_once(':') {
            _ if word.starts_with('[') => (head, "1"),
            // Attributes of the machine itself.
            _ if head.is_empty() => ("group", "1"),
            Some(typed) => typed,
            None if is_bare_count(head) => (
                implied
                    .pop()
                    .ok_or_else(|| error(word, "give every level a type, or none"))?,
                head,
            ),
            None => return Err(error(word, "expected TYPE:COUNT, such as core:8")),
        };
        let level = level_named(name).ok_or_else(|| {
            error(word, "the type is not one of board, pack, die, group, numa, l3, cluster, l2, l1, core and pu")
        })?;
        if word.starts_with('[') && level != Some(Level::Numa) {
            return Err(error(word, "only numa can be attached"));
        }
        if !word.starts_with('[') && level.is_some() && tiers.iter().any(|tier| tier.level == level)
        {
            return Err(error(word, "this level is given twice"));
        }
        if !count.bytes().all(|byte| byte.is_ascii_digit())
            || count.trim_start_matches('0').is_empty()
        {
            return Err(error(word, "the count must be a number from 1 up"));
        }
        width = width.saturating_mul(count.parse().unwrap_or(usize::MAX));
        if width > CpuId::LIMIT as usize {
            return Err(ReadError::too_large(
                format!("{word:.60}"),
                CpuId::LIMIT as usize,
                "CPUs",
            ));
        }
        let mut tier = Tier {
            word,
            level,
            width,
            bytes: None,
            indexes: None,
        };
        tier.read_attributes(attributes.trim_end_matches(')'))?;
        tiers.push(tier);
    }
    Ok(tiers)
}

/// `GB` is decimal and `GiB` binary, as in hwloc; a bare `G` is binary, as everywhere in pinfold.
fn parse_size(size: &str) -> Option<u64> {
    let unit = size.trim_start_matches(|c: char| c.is_ascii_digit());
    let number: u64 = size[..size.len() - unit.len()].parse().ok()?;
    let scale = match unit.as_bytes() {
        [] | [b'b'] => 1,
        [prefix, suffix @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix)? as u32 + 1;
            match suffix {
                b"b" => 1000u64.pow(power),
                b"" | b"ib" => 1024u64.pow(power),
                _ => return None,
            }
        }
    };
    number.checked_mul(scale)
}

fn describe(tiers: &[Tier<'_>]) -> Result<Description, ReadError> {
    let last = tiers.iter().rfind(|tier| !tier.word.starts_with('['));
    let threads = last.ok_or_else(|| ReadError::invalid("the description", "it is empty"))?;
    if threads.level != Some(Level::Thread) {
        return Err(threads.error("the last level must be pu, such as pu:1"));
    }
    let cpus = os_ids(threads, threads.width, CpuId::LIMIT, tiers)?;
    let mut facts = Description::new(cpu_set(&cpus));

    let mut nodes = Vec::new();
    for tier in tiers {
        match tier.level {
            None | Some(Level::Thread) => {}
            Some(Level::Numa) if nodes.len() + tier.width > NodeId::LIMIT as usize => {
                return Err(ReadError::too_large(
                    format!("{:.60}", tier.word),
                    NodeId::LIMIT as usize,
                    "nodes",
                ));
            }
            Some(Level::Numa) => nodes.extend(tier.spans(cpus.len()).map(|span| (span, tier))),
            Some(level) => {
                let is_cache = [Level::L1, Level::L2, Level::L3].contains(&level);
                let ids = os_ids(tier, tier.width, u32::MAX, tiers)?;
                for (span, id) in tier.spans(cpus.len()).zip(ids) {
                    let domain = Domain {
                        cpus: cpu_set(&cpus[span]),
                        os_id: (!is_cache).then_some(id),
                        bytes: tier.bytes.filter(|_| is_cache),
                    };
                    facts.add(level, domain);
                }
            }
        }
    }

    if let Some(machine) = tiers
        .iter()
        .find(|tier| tier.word.starts_with('(') && tier.bytes.is_some())
    {
        if !nodes.is_empty() {
            return Err(machine.error("memory= belongs to the nodes, where there are any"));
        }
        nodes.push((0..cpus.len(), machine));
    }
    facts.nodes = number_nodes(nodes, &cpus, tiers)?;
    Ok(facts)
}

/// Makes a NUMA node of each range of `cpus`. As in hwloc, nodes are numbered across all levels,
/// and an object's own nodes come after those below it.
fn number_nodes(
    mut nodes: Vec<(Range<usize>, &Tier<'_>)>,
    cpus: &[u32],
    tiers: &[Tier<'_>],
) -> Result<Vec<Node>, ReadError> {
    nodes.sort_by_key(|(span, _)| (span.end, Reverse(span.start)));
    let ids = match nodes.iter().find(|(_, tier)| tier.indexes.is_some()) {
        Some((_, tier)) => os_ids(tier, nodes.len(), NodeId::LIMIT, tiers)?,
        None => (0..nodes.len() as u32).collect(),
    };
    let nodes = nodes.into_iter().zip(ids).map(|((span, tier), id)| Node {
        bytes: tier.bytes,
        ..Node::new(NodeId(id), cpu_set(&cpus[span]))
    });
    Ok(nodes.collect())
}

fn cpu_set(ids: &[u32]) -> CpuSet {
    ids.iter().copied().map(CpuId).collect()
}

/// The OS id of each of a tier's `count` objects: as listed, or interleaved.
fn os_ids(
    tier: &Tier<'_>,
    count: usize,
    limit: u32,
    tiers: &[Tier<'_>],
) -> Result<Vec<u32>, ReadError> {
    let Some(indexes) = tier.indexes else {
        return Ok((0..count as u32).collect());
    };
    let ids = if indexes
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b',')
    {
        indexes.split(',').map(|id| id.parse().ok()).collect()
    } else {
        interleave(indexes, count, tiers)
    };
    let ids: Vec<u32> =
        ids.ok_or_else(|| tier.error("indexes= takes 0,2,1,3 or core:pack or 2*4:1*2"))?;
    let mut sorted = ids.clone();
    sorted.sort_unstable();
    sorted.dedup();
    // Core numbers repeat from package to package on real machines. CPU and node ids never do.
    let must_differ = matches!(tier.level, Some(Level::Thread | Level::Numa));
    if ids.len() != count || must_differ && sorted.len() != count {
        return Err(tier.error(format!(
            "indexes= must give each of the {count} objects an id of its own"
        )));
    }
    if sorted.last() >= Some(&limit) {
        return Err(tier.error(format!("ids must be below {limit}")));
    }
    Ok(ids)
}

/// Numbers objects by nested loops, innermost first. A loop is `STEP*COUNT` or a level's name.
fn interleave(text: &str, count: usize, tiers: &[Tier<'_>]) -> Option<Vec<u32>> {
    let width = |name: &str| {
        let level = level_named(name)?;
        Some(tiers.iter().find(|tier| tier.level == level)?.width)
    };
    let terms: Vec<_> = text.split(':').take(limits::DEPTH).collect();
    let mut loops: Vec<(usize, usize)> = Vec::new();
    for term in &terms {
        loops.push(match term.split_once('*') {
            Some((step, iterations)) => (step.parse().ok()?, iterations.parse().ok()?),
            None => {
                let own = width(term)?;
                let above = terms
                    .iter()
                    .filter_map(|term| width(term))
                    .filter(|&other| other < own);
                (count / own, own / above.max().unwrap_or(1))
            }
        });
    }
    let covered = loops.iter().try_fold(1usize, |product, &(_, iterations)| {
        product.checked_mul(iterations)
    })?;
    loops.push((1, count.checked_div(covered)?));
    let id = |object: usize| {
        loops.iter().rev().try_fold(0, |id, &(step, iterations)| {
            Some(id * iterations + object.checked_div(step)?.checked_rem(iterations)?)
        })
    };
    (0..count).map(|object| Some(id(object)? as u32)).collect()
}
