//! The grammar of locations.

use super::{LocationError, ObjectType, Operand, Operator, Selector, Step, Term};
use crate::{CpuSet, ParseError, limits};

pub(super) fn terms(text: &str) -> Result<Vec<Term>, LocationError> {
    // White space separates terms, except inside a cpulist such as `0 - 3, 8`.
    let mut words: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match words.last_mut() {
            Some(last) if continues(last, word) => last.push_str(word),
            _ => words.push(word.to_owned()),
        }
    }
    words.into_iter().map(term).collect()
}

/// Whether `word` belongs to the term `last`, although white space separates them.
fn continues(last: &str, word: &str) -> bool {
    let lone_operator = ["~", "x", "^"].contains(&last);
    let open_list = last.ends_with([',', '-']) && is_set(split_operator(last).1) && is_set(word);
    lone_operator || open_list || word.starts_with([',', '-'])
}

fn is_set(operand: &str) -> bool {
    operand.starts_with(|c: char| c.is_ascii_digit())
}

fn split_operator(term: &str) -> (Operator, &str) {
    match term.split_at_checked(1) {
        Some(("~", rest)) => (Operator::Remove, rest),
        Some(("x" | "X", rest)) => (Operator::Intersect, rest),
        Some(("^", rest)) => (Operator::Xor, rest),
        _ => (Operator::Add, term),
    }
}

fn term(mut text: String) -> Result<Term, LocationError> {
    let (operator, body) = split_operator(&text);
    let operand = if body.starts_with("0xf...f") {
        Operand::InfiniteMask(CpuSet::from_mask(body)?)
    } else if body.starts_with("0x") || body.starts_with("0X") {
        Operand::Cpus(CpuSet::from_mask(body)?)
    } else if is_set(body) {
        let cpus: CpuSet = body.parse()?;
        text = format!("{}{cpus}", &text[..text.len() - body.len()]);
        Operand::Cpus(cpus)
    } else {
        Operand::Path(path(body).map_err(|reason| LocationError::Malformed {
            term: text.clone(),
            reason,
        })?)
    };
    Ok(Term {
        text,
        operator,
        operand,
    })
}

fn path(text: &str) -> Result<Vec<Step>, String> {
    // A dot before a digit belongs to a PCI address or to a name such as `eth0.100`.
    let ends = text
        .match_indices('.')
        .map(|(dot, _)| dot)
        .filter(|dot| !is_set(&text[dot + 1..]));
    let mut steps = Vec::new();
    let mut start = 0;
    for end in ends.chain([text.len()]) {
        if steps.len() == limits::DEPTH {
            return Err(format!("it is past the limit of {} steps", limits::DEPTH));
        }
        steps.push(step(&text[start..end])?);
        start = end + 1;
    }
    Ok(steps)
}

fn step(text: &str) -> Result<Step, String> {
    if let Some((key, value)) = text.split_once('=') {
        return match key.to_ascii_lowercase().as_str() {
            "pci" => value
                .parse()
                .map(Step::Pci)
                .map_err(|error| error.to_string()),
            "os" => Ok(Step::Named(value.to_owned())),
            _ => Err("a device is pci=ADDRESS or os=NAME".to_owned()),
        };
    }
    let text = text.to_ascii_lowercase();
    let Some((name, indexes)) = text.split_once(':') else {
        return match text.as_str() {
            "all" | "root" | "machine" => Ok(Step::All),
            "allowed" => Ok(Step::Allowed),
            "inherited" => Ok(Step::Inherited),
            "isolated" => Ok(Step::Isolated),
            _ => Err(
                "expected a cpulist such as 0-3,8, a level and an index such as core:0, \
                      or all, allowed, inherited or isolated"
                    .to_owned(),
            ),
        };
    };
    let object_type = match (name, indexes) {
        ("machine", "0" | "all") => return Ok(Step::All),
        ("kind" | "cpukind", "performance" | "p") => return Ok(Step::Performance),
        ("kind" | "cpukind", "efficiency" | "e") => return Ok(Step::Efficiency),
        ("kind" | "cpukind", _) => ObjectType::Kind,
        ("gpu", _) => ObjectType::Gpu,
        ("nic", _) => ObjectType::Nic,
        _ => ObjectType::Level(
            name.parse()
                .map_err(|error: ParseError| error.to_string())?,
        ),
    };
    let selector = selector(indexes).ok_or_else(|| {
        let kinds = if object_type == ObjectType::Kind {
            "performance, efficiency, "
        } else {
            ""
        };
        format!("after {name}: comes {kinds}N, FIRST-LAST, FIRST-, FIRST:COUNT, all, even or odd")
    })?;
    Ok(Step::Select(object_type, selector))
}

fn selector(text: &str) -> Option<Selector> {
    Some(match text {
        "all" => Selector::All,
        "even" => Selector::Parity(0),
        "odd" => Selector::Parity(1),
        _ => match (
            text.split_once(':'),
            text.split_once('-').unwrap_or((text, text)),
        ) {
            (Some((first, count)), _) => Selector::Count(
                first.parse().ok()?,
                count.parse().ok().filter(|&count| count > 0)?,
            ),
            (None, (first, "")) => Selector::Range(first.parse().ok()?, None),
            (None, (first, last)) => {
                let first = first.parse().ok()?;
                Selector::Range(
                    first,
                    Some(last.parse().ok().filter(|&last| last >= first)?),
                )
            }
        },
    })
}
