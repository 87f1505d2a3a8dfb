//! A machine's nesting as a tree in which identical siblings are one line.

use std::cmp::Reverse;
use std::iter::Peekable;
use std::ops::Range;

use pinfold_topo_model::{Domain, Level, Topology};

use crate::words::size;

/// The lines of the tree, indented.
pub(super) fn lines(topology: &Topology) -> Vec<String> {
    let mut parts = Vec::new();
    for level in Level::ALL.into_iter().rev() {
        for (span, domain) in topology.spans(level).iter().zip(topology.domains(level)) {
            parts.push((span.clone(), label(topology, level, domain)));
        }
    }
    parts.sort_by_key(|(span, _)| (span.start, Reverse(span.end)));
    let mut lines = Vec::new();
    draw(
        &fold(&mut parts.into_iter().peekable(), usize::MAX),
        0,
        &mut lines,
    );
    lines
}

/// The labels of domains with the same CPUs, and the distinct shapes inside them with their counts.
#[derive(PartialEq)]
struct Shape {
    labels: Vec<String>,
    inside: Vec<(usize, Shape)>,
}

type Part = (Range<usize>, String);

/// Consumes the parts that start before `end`, and counts those of equal shape.
fn fold(parts: &mut Peekable<impl Iterator<Item = Part>>, end: usize) -> Vec<(usize, Shape)> {
    let mut shapes: Vec<(usize, Shape)> = Vec::new();
    while let Some((span, label)) = parts.next_if(|(span, _)| span.start < end) {
        let mut labels = vec![label];
        while let Some((_, label)) = parts.next_if(|(other, _)| *other == span) {
            labels.push(label);
        }
        let shape = Shape {
            labels,
            inside: fold(parts, span.end),
        };
        match shapes.iter_mut().find(|(_, other)| *other == shape) {
            Some((count, _)) => *count += 1,
            None => shapes.push((1, shape)),
        }
    }
    shapes
}

fn draw(shapes: &[(usize, Shape)], depth: usize, lines: &mut Vec<String>) {
    for (count, shape) in shapes {
        lines.push(format!(
            "{}{count} x {}",
            "  ".repeat(depth),
            shape.labels.join(" + ")
        ));
        draw(&shape.inside, depth + 1, lines);
    }
}

fn label(topology: &Topology, level: Level, domain: &Domain) -> String {
    let kinds = topology.cpu_kinds();
    match (level, domain.bytes) {
        (Level::L1 | Level::L2 | Level::L3, bytes) => {
            let size = bytes.map(|bytes| format!(" ({})", size(bytes)));
            level.to_string().to_uppercase() + &size.unwrap_or_default()
        }
        (Level::Numa, _) => "node".to_owned(),
        (Level::Core, _) if kinds.len() > 1 => {
            match kinds.iter().position(|kind| domain.cpus.is_subset(kind)) {
                Some(kind) => format!("core (kind {kind})"),
                None => "core".to_owned(),
            }
        }
        _ => level.to_string(),
    }
}
