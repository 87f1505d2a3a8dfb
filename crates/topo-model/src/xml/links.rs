//! hwloc's matrices of NVLink and xGMI.

use std::collections::BTreeSet;

use super::attributes::Attributes;
use crate::link::{Fabric, Peer};
use crate::{Link, limits};

pub(super) const NVLINK: &str = "NVLinkBandwidth";
pub(super) const XGMI: &str = "XGMIBandwidth";
const XGMI_HOPS: &str = "XGMIHops";

#[derive(Default)]
pub(super) struct Matrices(Vec<Matrix>);

struct Matrix {
    holds_hops: bool,
    count: usize,
    /// Each row's `gp_index`.
    objects: Vec<u64>,
    values: Vec<u64>,
}

impl Matrices {
    /// Starts a matrix and returns true, if the element describes NVLink or xGMI.
    pub(super) fn open(&mut self, attributes: &Attributes<'_>) -> Result<bool, String> {
        let Some(name @ (NVLINK | XGMI | XGMI_HOPS)) = attributes.raw("name") else {
            return Ok(false);
        };
        let count = attributes.number("nbobjs")?;
        let count = count.ok_or_else(|| format!("{name} has no nbobjs"))?;
        if count > limits::LINKED_DEVICES {
            let limit = limits::LINKED_DEVICES;
            return Err(format!("past the limit of {limit} linked devices"));
        }
        self.0.push(Matrix {
            holds_hops: name == XGMI_HOPS,
            count,
            objects: Vec::new(),
            values: Vec::new(),
        });
        Ok(true)
    }

    /// Takes the text of `<indexes>` or `<u64values>`. The indexes come first. In a matrix of
    /// several types of object, they are written as `OSDev:802`.
    pub(super) fn text(&mut self, text: &str) -> Result<(), String> {
        let Some(matrix) = self.0.last_mut() else {
            return Ok(());
        };
        for word in text.split_ascii_whitespace() {
            let digits = word.rsplit(':').next().unwrap_or(word);
            let number = digits.parse();
            let number =
                number.map_err(|_| format!("the links hold \"{word:.20}\", which is no number"))?;
            if matrix.objects.len() < matrix.count {
                matrix.objects.push(number);
            } else if matrix.values.len() < matrix.count.pow(2) {
                matrix.values.push(number);
            } else {
                return Err("the links have more entries than nbobjs allows".into());
            }
        }
        Ok(())
    }

    pub(super) fn close(&self) -> Result<(), String> {
        match self.0.last() {
            Some(Matrix { count, values, .. }) if values.len() != count.pow(2) => {
                Err(format!("the links are not {count} by {count}"))
            }
            _ => Ok(()),
        }
    }

    /// `peer` maps a `gp_index` to a device or switch. Links to other objects, such as a POWER
    /// processor, are left out, as are pairs that are more than one xGMI hop apart.
    pub(super) fn finish(self, peer: impl Fn(u64) -> Option<Peer>) -> Vec<Link> {
        let (mut links, mut indirect) = (Vec::new(), BTreeSet::new());
        for matrix in self.0 {
            let peers = Vec::from_iter(matrix.objects.into_iter().map(&peer));
            let mut fabric = Fabric::default();
            for (place, value) in matrix.values.into_iter().enumerate() {
                let (row, column) = (place / matrix.count, place % matrix.count);
                match (peers[row], peers[column]) {
                    (Some(Peer::Device(from)), Some(to)) if !matrix.holds_hops => {
                        fabric.add(from, to, value)
                    }
                    (Some(Peer::Device(from)), Some(Peer::Device(to))) if value > 1 => {
                        indirect.extend([[from, to], [to, from]])
                    }
                    _ => {}
                }
            }
            links.extend(fabric.into_links());
        }
        links.retain(|link| !indirect.contains(&link.between));
        links
    }
}
