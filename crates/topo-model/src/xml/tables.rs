//! What hwloc's XML keeps beside the tree: distances and core kinds.

use std::collections::BTreeMap;

use super::attributes::Attributes;
use crate::classify::kinds_by_noisy_figure;
use crate::{CpuSet, Id, Node, NodeId, limits};

/// The bit in a matrix's `kind` that says that it holds latencies.
const LATENCY: u32 = 4;

/// A matrix that may hold the latencies between nodes.
pub(super) struct Matrix {
    count: usize,
    values: Vec<u32>,
    objects: Objects,
}

enum Objects {
    /// Version 1: all objects at a depth, in document order. Values are relative to `base`.
    AtDepth { depth: usize, base: f64 },
    /// The nodes with these ids.
    Listed(Vec<u32>),
}

impl Matrix {
    pub(super) fn new(element: &str, attributes: &Attributes<'_>) -> Result<Option<Self>, String> {
        let objects = if element == "distances" {
            Objects::AtDepth {
                depth: attributes.number("relative_depth")?.unwrap_or(0),
                base: attributes.number("latency_base")?.unwrap_or(1.0),
            }
        } else if attributes.raw("type") == Some("NUMANode")
            && attributes.raw("indexing") != Some("gp")
            && attributes.number("kind")?.unwrap_or(0) & LATENCY != 0
        {
            Objects::Listed(Vec::new())
        } else {
            return Ok(None);
        };
        let count = attributes
            .number("nbobjs")?
            .ok_or("the distances have no nbobjs")?;
        Ok((count <= NodeId::LIMIT as usize).then(|| Self {
            count,
            values: Vec::new(),
            objects,
        }))
    }

    pub(super) fn add_latency(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        if let (Objects::AtDepth { base, .. }, Some(value)) =
            (&self.objects, attributes.number::<f64>("value")?)
        {
            self.values.push((value * base).round() as u32);
        }
        Ok(())
    }

    pub(super) fn add_indexes(&mut self, text: &str) -> Result<(), String> {
        match &mut self.objects {
            Objects::Listed(ids) => add_numbers(ids, text, self.count),
            Objects::AtDepth { .. } => Ok(()),
        }
    }

    pub(super) fn add_values(&mut self, text: &str) -> Result<(), String> {
        add_numbers(&mut self.values, text, self.count * self.count)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let named = !matches!(&self.objects, Objects::Listed(ids) if ids.len() != self.count);
        if named && self.values.len() == self.count * self.count {
            return Ok(());
        }
        Err(format!("the distances are not {0} by {0}", self.count))
    }

    /// Whether it is a version 1 matrix for objects at another depth than the nodes'.
    pub(super) fn is_at_other_depth(&self, node_depth: usize) -> bool {
        matches!(self.objects, Objects::AtDepth { depth, .. } if depth != node_depth)
    }

    /// The rows by ascending id, if this matrix covers `nodes`.
    pub(super) fn between(&self, nodes: &[Node]) -> Option<Vec<Vec<u32>>> {
        let mut ids: Vec<u32> = nodes.iter().map(|node| node.id.0).collect();
        let columns = match &self.objects {
            Objects::AtDepth { .. } if self.count == ids.len() => ids.clone(),
            Objects::AtDepth { .. } => return None,
            Objects::Listed(columns) => columns.clone(),
        };
        ids.sort_unstable();
        let place = |id: &u32| columns.iter().position(|column| column == id);
        let places: Vec<usize> = ids.iter().map(place).collect::<Option<_>>()?;
        let row = |from: &usize| {
            places
                .iter()
                .map(|to| self.values.get(from * self.count + to).copied())
                .collect()
        };
        places
            .iter()
            .map(row)
            .collect::<Option<_>>()
            .filter(|_| !ids.is_empty())
    }
}

fn add_numbers(numbers: &mut Vec<u32>, text: &str, most: usize) -> Result<(), String> {
    for word in text.split_ascii_whitespace() {
        let number: u64 = word
            .parse()
            .map_err(|_| format!("the distances hold \"{word:.20}\", which is no number"))?;
        if numbers.len() == most {
            return Err("the distances have more entries than nbobjs allows".into());
        }
        numbers.push(number.try_into().unwrap_or(u32::MAX));
    }
    Ok(())
}

/// The `<cpukind>` elements, which run from slowest to fastest.
#[derive(Default)]
pub(super) struct Kinds(Vec<Kind>);

struct Kind {
    cpus: CpuSet,
    max_frequency: Option<u64>,
    /// The name and value of each of its other `<info>` elements.
    other_infos: Vec<[Option<String>; 2]>,
}

impl Kinds {
    pub(super) fn add(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        if self.0.len() == limits::CPU_KINDS {
            return Err(format!(
                "past the limit of {} core kinds",
                limits::CPU_KINDS
            ));
        }
        let cpus = attributes.set("cpuset")?.ok_or("a cpukind has no cpuset")?;
        self.0.push(Kind {
            cpus,
            max_frequency: None,
            other_infos: Vec::new(),
        });
        Ok(())
    }

    pub(super) fn info(&mut self, attributes: &Attributes<'_>) -> Result<(), String> {
        match (self.0.last_mut(), attributes.raw("name")) {
            (Some(kind), Some("FrequencyMaxMHz")) => {
                kind.max_frequency = attributes.number("value").ok().flatten()
            }
            (Some(kind), _) => kind
                .other_infos
                .push([attributes.text("name")?, attributes.text("value")?]),
            (None, _) => {}
        }
        Ok(())
    }

    /// hwloc makes a kind of each maximum frequency, though that varies between identical cores. So
    /// kinds that differ in nothing else are merged where their frequencies are close.
    pub(super) fn finish(self) -> Vec<CpuSet> {
        let kinds = self.0;
        let only_frequency =
            |kind: &Kind| kind.max_frequency.is_some() && kind.other_infos == kinds[0].other_infos;
        if !kinds.iter().all(only_frequency) {
            return kinds.into_iter().map(|kind| kind.cpus).collect();
        }
        let mut frequencies: BTreeMap<u64, CpuSet> = BTreeMap::new();
        for kind in kinds {
            *frequencies
                .entry(kind.max_frequency.unwrap_or(0))
                .or_default() |= &kind.cpus;
        }
        kinds_by_noisy_figure(frequencies)
    }
}
