//! Integer division for [`super::even_split`]: tasks among packages, nodes or cores, and a range
//! into nearly equal parts.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::ops::Range;

/// Something that receives tasks, such as a package. Its weight is its cores or threads, and it
/// gets from `least` to `most` tasks.
#[derive(Clone, Copy)]
pub(super) struct Recipient {
    pub(super) weight: usize,
    pub(super) least: usize,
    pub(super) most: usize,
}

/// Divides `tasks` among recipients so that the smallest weight per task is as large as possible
/// (D'Hondt's method). Earlier recipients win ties. `tasks` must lie within their bounds.
pub(super) fn apportion(tasks: usize, recipients: &[Recipient]) -> Vec<usize> {
    let weight: usize = recipients.iter().map(|recipient| recipient.weight).sum();
    let quotas = |tasks: usize| -> Vec<usize> {
        let quota = |recipient: &Recipient| {
            (recipient.weight as u64 * tasks as u64 / weight as u64) as usize
        };
        recipients
            .iter()
            .map(|recipient| quota(recipient).clamp(recipient.least, recipient.most))
            .collect()
    };
    // Starting from the rounded-down quotas leaves only a few to hand out one by one.
    let mut counts = quotas(tasks);
    if counts.iter().sum::<usize>() > tasks {
        counts = quotas(0);
    }

    let missing = tasks - counts.iter().sum::<usize>();
    if missing == 0 {
        return counts;
    }
    let bid = |index: usize, count: usize| {
        let recipient = recipients[index];
        let (weight, tasks) = (recipient.weight as u64, count as u64 + 1);
        (count < recipient.most).then_some((Ratio { weight, tasks }, Reverse(index)))
    };
    let first_bids = (0..counts.len()).filter_map(|index| bid(index, counts[index]));
    let mut bids: BinaryHeap<_> = first_bids.collect();
    for _ in 0..missing {
        let Some((_, Reverse(winner))) = bids.pop() else {
            break;
        };
        counts[winner] += 1;
        bids.extend(bid(winner, counts[winner]));
    }
    counts
}

/// The fraction `weight / tasks`.
struct Ratio {
    weight: u64,
    tasks: u64,
}

impl Ord for Ratio {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.weight * other.tasks).cmp(&(other.weight * self.tasks))
    }
}

impl PartialOrd for Ratio {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ratio {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ratio {}

/// Cuts a run into `parts` whose lengths differ by at most one, the longer ones first.
pub(super) fn evenly(run: Range<usize>, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let (length, longer) = (run.len() / parts, run.len() % parts);
    let start = move |part: usize| run.start + part * length + part.min(longer);
    (0..parts).map(move |part| start(part)..start(part + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divide(tasks: usize, weights: &[usize]) -> Vec<usize> {
        let recipients: Vec<_> = weights
            .iter()
            .map(|&weight| Recipient {
                weight,
                least: 1,
                most: usize::MAX,
            })
            .collect();
        apportion(tasks, &recipients)
    }

    #[test]
    fn the_smallest_share_is_as_large_as_it_can_be() {
        assert_eq!(divide(3, &[8, 8]), [2, 1]);
        assert_eq!(divide(5, &[8, 16, 8, 8]), [1, 2, 1, 1]);
        assert_eq!(divide(4, &[1, 1, 30]), [1, 1, 2]);
        assert_eq!(divide(15, &[7, 8]), [7, 8]);
    }
}
