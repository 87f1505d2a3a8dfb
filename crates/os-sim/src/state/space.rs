//! The real process's address space: the policy of each range, and the node of each page.

use std::collections::BTreeMap;
use std::ops::Range;

use pinfold_topo_model::NodeId;

use super::memory::StoredPolicy;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    pub(crate) node: NodeId,
    pub(crate) bytes: usize,
    /// Whether it came from a huge-page pool.
    pub(crate) pooled: bool,
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    /// Maps the start of each range to its end and its policy. The ranges are disjoint.
    pub(crate) policies: BTreeMap<usize, (usize, StoredPolicy)>,
    /// By address.
    pub(crate) pages: BTreeMap<usize, Page>,
}

impl AddressSpace {
    pub(crate) fn policy_at(&self, address: usize) -> Option<&StoredPolicy> {
        let (_, (end, policy)) = self.policies.range(..=address).next_back()?;
        (address < *end).then_some(policy)
    }

    pub(crate) fn set_policy(&mut self, range: Range<usize>, policy: StoredPolicy) {
        if range.is_empty() {
            return;
        }
        self.split(range.start);
        self.split(range.end);
        while let Some((&start, _)) = self.policies.range(range.clone()).next() {
            self.policies.remove(&start);
        }
        if policy != StoredPolicy::default() {
            self.policies.insert(range.start, (range.end, policy));
        }
    }

    fn split(&mut self, at: usize) {
        if let Some((_, (end, policy))) = self.policies.range_mut(..at).next_back()
            && *end > at
        {
            let upper = (std::mem::replace(end, at), policy.clone());
            self.policies.insert(at, upper);
        }
    }

    pub(crate) fn page_at(&self, address: usize) -> Option<(usize, Page)> {
        let (&start, &page) = self.pages.range(..=address).next_back()?;
        (address - start < page.bytes).then_some((start, page))
    }

    /// The pages that overlap a range.
    pub(crate) fn pages_in(&self, range: Range<usize>) -> Vec<(usize, Page)> {
        if range.is_empty() {
            return Vec::new();
        }
        let first = self
            .page_at(range.start)
            .map_or(range.start, |(start, _)| start);
        self.pages
            .range(first..range.end)
            .map(|(&start, &page)| (start, page))
            .collect()
    }
}
