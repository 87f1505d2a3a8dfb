//! Sets as the kernel takes them: arrays of `unsigned long`, of any length.

use libc::c_ulong;
use pinfold_topo_model::{Id, IdSet};

pub(crate) const WORD_BITS: usize = c_ulong::BITS as usize;

/// A mask of at least `words` words.
pub(crate) fn from_set<I: Id>(set: &IdSet<I>, words: usize) -> Vec<c_ulong> {
    let needed = set
        .last()
        .map_or(1, |last| last.get() as usize / WORD_BITS + 1);
    let mut mask = vec![0; needed.max(words)];
    for bit in set.iter().map(|id| id.get() as usize) {
        mask[bit / WORD_BITS] |= 1 << (bit % WORD_BITS);
    }
    mask
}

pub(crate) fn to_set<I: Id>(mask: &[c_ulong]) -> IdSet<I> {
    let words = mask.iter().enumerate().filter(|(_, word)| **word != 0);
    words
        .flat_map(|(index, word)| {
            let bits = (0..WORD_BITS).filter(move |bit| word >> bit & 1 == 1);
            bits.map(move |bit| I::new((index * WORD_BITS + bit) as u32))
        })
        .collect()
}

/// The `maxnode` argument for a mask. The kernel reads one bit fewer than it is told to.
pub(crate) fn maxnode(mask: &[c_ulong]) -> c_ulong {
    (mask.len() * WORD_BITS + 1) as c_ulong
}

/// Has `fill` fill a CPU mask, which grows for as long as the kernel finds it too short.
pub(crate) fn grow_until_filled(
    mut fill: impl FnMut(&mut [c_ulong]) -> std::io::Result<()>,
) -> std::io::Result<Vec<c_ulong>> {
    let mut bits = 1024;
    loop {
        let mut mask = vec![0; bits / WORD_BITS];
        match fill(&mut mask) {
            Err(error)
                if error.raw_os_error() == Some(libc::EINVAL)
                    && bits < pinfold_topo_model::CpuId::LIMIT as usize =>
            {
                bits *= 2
            }
            filled => return filled.map(|()| mask),
        }
    }
}

#[cfg(test)]
mod tests {
    use pinfold_topo_model::{CpuSet, NodeId, NodeSet};

    use super::*;

    #[test]
    fn the_kernel_reads_the_highest_node_at_a_words_edge() {
        for node in [0, 1, 31, 32, 63, 64, 127, 1023] {
            let mask = from_set(&NodeSet::from(NodeId(node)), 0);
            let bits_read = maxnode(&mask) as usize - 1;
            assert!((node as usize) < bits_read, "node {node} is dropped");
            assert_eq!(
                bits_read,
                mask.len() * WORD_BITS,
                "the kernel reads past the mask"
            );
            assert_eq!(to_set::<NodeId>(&mask), NodeId(node).into());
        }
    }

    #[test]
    fn masks_hold_cpus_past_1024() {
        let cpus: CpuSet = "0,63-64,1023-1025,8191".parse().unwrap();
        assert_eq!(to_set(&from_set(&cpus, 16)), cpus);
    }

    #[test]
    fn the_mask_grows_until_the_kernel_accepts_it() {
        let cpus: CpuSet = "3,1919".parse().unwrap();
        let kernel_of_1920_cpus = |mask: &mut [c_ulong]| {
            if mask.len() * WORD_BITS < 1920 {
                return Err(std::io::Error::from_raw_os_error(libc::EINVAL));
            }
            mask.copy_from_slice(&from_set(&cpus, mask.len()));
            Ok(())
        };
        assert_eq!(
            to_set(&grow_until_filled(kernel_of_1920_cpus).unwrap()),
            cpus
        );
        assert!(
            grow_until_filled(|_| Err(std::io::Error::from_raw_os_error(libc::EINVAL))).is_err()
        );
    }
}
