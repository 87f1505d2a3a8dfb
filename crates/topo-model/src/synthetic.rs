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

/// Whether text was meant as a description: it has a word such as `core:8`, or starts with a count.
pub(crate) fn resembles(text: &str) -> bool {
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
    let opens = |word: &str| is_count(word) || word.starts_with(['(', '[']);
    words().next().is_none_or(opens) || words().any(typed)
}

/// One word of a description: a level, or the nodes attached to one.
struct Tier<'a> {
    word: &'a str,
    /// `None` for groups, instruction caches and the like, which only divide.
    level: Option<Level>,
    /// How many such objects the whole machine has.
    width: usize,
    bytes: Option<u64>,
    indexes: Option<&'a str>,
}

impl Tier<'_> {
    fn fault(&self, reason: impl std::fmt::Display) -> ReadError {
        fault(self.word, reason)
    }

    /// The run of threads, out of `threads`, below each object.
    fn spans(&self, threads: usize) -> impl Iterator<Item = Range<usize>> {
        let each = threads / self.width;
        (0..self.width).map(move |index| index * each..(index + 1) * each)
    }
}

fn fault(word: &str, reason: impl std::fmt::Display) -> ReadError {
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
            text.split_at(end.ok_or_else(|| fault(text, "a bracket is not closed"))?);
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

/// The types that hwloc gives to `count` bare numbers, last first.
fn implied_types(count: usize, attached: bool) -> Vec<&'static str> {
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

fn tiers(text: &str) -> Result<Vec<Tier<'_>>, ReadError> {
    let words = words(text)?;
    let bare = |word: &&&str| word.starts_with(|c: char| c.is_ascii_digit());
    let counted = words
        .iter()
        .filter(|word| !word.starts_with(['[', '(']))
        .count();
    let mut implied = Vec::new();
    if words.iter().filter(bare).count() == counted {
        implied = implied_types(counted, text.contains('['));
    } else if words.last().filter(bare).is_some() && words.iter().filter(bare).count() == 1 {
        implied.push("pu");
    }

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
            None if bare(&&head) => (
                implied
                    .pop()
                    .ok_or_else(|| fault(word, "give every level a type, or none"))?,
                head,
            ),
            None => return Err(fault(word, "expected TYPE:COUNT, such as core:8")),
        };
        let level = level_named(name).ok_or_else(|| {
            fault(word, "the type is not one of board, pack, die, group, numa, l3, cluster, l2, l1, core and pu")
        })?;
        if word.starts_with('[') && level != Some(Level::Numa) {
            return Err(fault(word, "only numa can be attached"));
        }
        if !word.starts_with('[') && level.is_some() && tiers.iter().any(|tier| tier.level == level)
        {
            return Err(fault(word, "this level is given twice"));
        }
        if !count.bytes().all(|byte| byte.is_ascii_digit())
            || count.trim_start_matches('0').is_empty()
        {
            return Err(fault(word, "the count must be a number from 1 up"));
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
        for attribute in attributes.trim_end_matches(')').split_whitespace() {
            match attribute.split_once('=') {
                Some(("memory", _)) if level != Some(Level::Numa) && !word.starts_with('(') => {
                    return Err(tier.fault("only a node has memory: add [numa(memory=...)]"));
                }
                Some(("memory" | "size", size)) => {
                    tier.bytes = Some(
                        parse_size(size)
                            .ok_or_else(|| tier.fault("the size is not one such as 32MiB"))?,
                    );
                }
                Some(("indexes", indexes)) => tier.indexes = Some(indexes),
                Some(("memorysidecachesize", _)) => {}
                _ => return Err(tier.fault("the attributes are memory=, size= and indexes=")),
            }
        }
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
        return Err(threads.fault("the last level must be pu, such as pu:1"));
    }
    let cpus = os_ids(threads, threads.width, CpuId::LIMIT, tiers)?;
    let cpus_in = |span: Range<usize>| cpus[span].iter().copied().map(CpuId).collect::<CpuSet>();
    let mut facts = Description::new(cpus_in(0..cpus.len()));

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
                let cache = [Level::L1, Level::L2, Level::L3].contains(&level);
                for (span, id) in
                    tier.spans(cpus.len())
                        .zip(os_ids(tier, tier.width, u32::MAX, tiers)?)
                {
                    let (os_id, bytes) = if cache {
                        (None, tier.bytes)
                    } else {
                        (Some(id), None)
                    };
                    facts.add(
                        level,
                        Domain {
                            cpus: cpus_in(span),
                            os_id,
                            bytes,
                        },
                    );
                }
            }
        }
    }

    if let Some(machine) = tiers
        .iter()
        .find(|tier| tier.word.starts_with('(') && tier.bytes.is_some())
    {
        if !nodes.is_empty() {
            return Err(machine.fault("memory= belongs to the nodes, where there are any"));
        }
        nodes.push((0..cpus.len(), machine));
    }
    // Nodes count across all levels, an object's own after those below it.
    nodes.sort_by_key(|(span, _)| (span.end, Reverse(span.start)));
    let numbered = nodes
        .iter()
        .map(|&(_, tier)| tier)
        .find(|tier| tier.indexes.is_some());
    let ids = match numbered {
        Some(tier) => os_ids(tier, nodes.len(), NodeId::LIMIT, tiers)?,
        None => (0..nodes.len() as u32).collect(),
    };
    for ((span, tier), id) in nodes.into_iter().zip(ids) {
        facts.nodes.push(Node {
            bytes: tier.bytes,
            ..Node::new(NodeId(id), cpus_in(span))
        });
    }
    Ok(facts)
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
        ids.ok_or_else(|| tier.fault("indexes= takes 0,2,1,3 or core:pack or 2*4:1*2"))?;
    let mut sorted = ids.clone();
    sorted.sort_unstable();
    sorted.dedup();
    // Real core numbers repeat from package to package; the kernel's ids do not.
    let must_differ = matches!(tier.level, Some(Level::Thread | Level::Numa));
    if ids.len() != count || must_differ && sorted.len() != count {
        return Err(tier.fault(format!(
            "indexes= must give each of the {count} objects an id of its own"
        )));
    }
    if sorted.last() >= Some(&limit) {
        return Err(tier.fault(format!("ids must be below {limit}")));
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
            Some((step, turns)) => (step.parse().ok()?, turns.parse().ok()?),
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
    let covered = loops
        .iter()
        .try_fold(1usize, |product, &(_, turns)| product.checked_mul(turns))?;
    loops.push((1, count.checked_div(covered)?));
    let id = |object: usize| {
        loops.iter().rev().try_fold(0, |id, &(step, turns)| {
            Some(id * turns + object.checked_div(step)?.checked_rem(turns)?)
        })
    };
    (0..count).map(|object| Some(id(object)? as u32)).collect()
}
