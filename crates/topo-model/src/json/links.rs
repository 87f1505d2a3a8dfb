//! Validates the `links` of a JSON file.

use std::collections::BTreeMap;

use crate::{Description, Link, ReadError, link};

/// Refuses a link that [`Topology::new`](crate::Topology::new) would leave out or change.
pub(super) fn check(facts: &Description) -> Result<(), ReadError> {
    let ends = link::valid_ends(facts);
    let mut seen = BTreeMap::new();
    for (index, &Link { between, mb_per_s }) in facts.links.iter().enumerate() {
        let [one, other] = between;
        let earlier = seen.insert((one.min(other), one.max(other)), mb_per_s);
        let reason = if let Some(id) = between.iter().find(|id| !ends.contains(id)) {
            match ends.iter().rfind(|end| end.pci == id.pci) {
                None => format!("{id} is not among the machine's \"devices\""),
                Some(last) if last.partition.is_none() => format!("{last} has no partitions"),
                Some(last) => format!("{id} is none of the partitions {}/0 to {last}", id.pci),
            }
        } else if one == other {
            format!("both ends are {one}")
        } else if mb_per_s == 0 {
            "\"mb_per_s\" is 0; leave out a pair that has no link".to_owned()
        } else if let Some(earlier) = earlier.filter(|&earlier| earlier != mb_per_s) {
            format!("an earlier entry gives this pair {earlier} MB/s")
        } else {
            continue;
        };
        return Err(ReadError::invalid(format!("links[{index}]"), reason));
    }
    Ok(())
}
